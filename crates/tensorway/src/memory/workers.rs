//! Spreads a call's copies and streams over threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensorway_sys::copy::StoreHint;
use tensorway_sys::scoped_pool::ScopedPool;
use tensorway_sys::sync::Mutex;

use super::{DeviceReader, ScatterList};
use crate::runtime::wait::{Deadline, TICK};
use crate::{Error, ErrorKind, Region, RegionMut, Result};

/// From here on a result no longer fits in the cache that is left to it.
const STREAM_FROM: usize = 4 << 20;
/// Waking a thread takes about as long as copying this much.
const MIN_SHARE: usize = 512 << 10;
/// Large enough that two threads rarely fault in the same huge page.
const MAX_SHARE: usize = 8 << 20;

/// How to write a result of `len` bytes.
pub(crate) fn store_hint(len: usize) -> StoreHint {
    if len >= STREAM_FROM { StoreHint::Streaming } else { StoreHint::Cached }
}

pub(crate) struct Workers {
    threads: AtomicUsize,
    pool: OnceLock<ScopedPool>,
}

impl Workers {
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.into(), pool: OnceLock::new() }
    }

    /// The threads for work that keeps a core busy.
    pub fn threads(&self) -> usize {
        self.threads.load(Ordering::Relaxed).max(1)
    }

    pub fn set_threads(&self, threads: usize) {
        self.threads.store(threads, Ordering::Relaxed);
    }

    /// The threads for work that also waits for peers.
    pub fn streams(&self) -> usize {
        (2 * self.threads()).max(4)
    }

    /// Runs `task` for each index below `count`, on [`Self::threads`] threads.
    pub fn each(
        &self,
        count: usize,
        deadline: &Deadline,
        task: impl Fn(usize) -> Result<()> + Sync,
    ) -> Result<()> {
        self.each_on(self.threads(), count, deadline, task)
    }

    /// Runs `task` for each index below `count`, on up to `width` threads. The first failure
    /// stops the deadline, and so the others. No task is running when this returns.
    pub fn each_on(
        &self,
        width: usize,
        count: usize,
        deadline: &Deadline,
        task: impl Fn(usize) -> Result<()> + Sync,
    ) -> Result<()> {
        if count <= 1 {
            return (0..count).try_for_each(task);
        }
        let failure = Mutex::new(None::<Error>);
        let run = |index| {
            if failure.lock().is_none()
                && let Err(error) = task(index)
            {
                // A nested call may have stopped the deadline before its own error got here.
                let mut failure = failure.lock();
                if failure.as_ref().is_none_or(|first| first.kind() == ErrorKind::Interrupted) {
                    *failure = Some(error);
                }
                deadline.stop();
            }
        };
        let pool = self.pool.get_or_init(|| ScopedPool::new(self.streams()));
        pool.run(count, width, &run, (TICK, &|| drop(deadline.check())));
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Copies one scatter list to another of the same length, which is on the host.
    pub fn copy(
        &self,
        to: &ScatterList<RegionMut>,
        from: &ScatterList<Region>,
        deadline: &Deadline,
    ) -> Result<()> {
        if from.is_on_device() {
            return self.copy_from_device(to, from, deadline);
        }
        let (len, hint) = (to.len(), store_hint(to.len()));
        let share = (len / (2 * self.threads())).clamp(MIN_SHARE, MAX_SHARE);
        self.each(len.div_ceil(share), deadline, |index| {
            if index > 0 {
                deadline.check()?;
            }
            to.copy_from(from, index * share..len.min((index + 1) * share), hint);
            Ok(())
        })
    }

    fn copy_from_device(
        &self,
        to: &ScatterList<RegionMut>,
        from: &ScatterList<Region>,
        deadline: &Deadline,
    ) -> Result<()> {
        let (mut device_reader, mut left) = (DeviceReader::default(), 0..to.len());
        while !left.is_empty() {
            deadline.check()?;
            device_reader.wait(from, left.clone(), deadline)?;
            let (window, range) = device_reader.ready(left.clone());
            let (mut part, mut host) = (ScatterList::default(), ScatterList::default());
            part.push_range(to, left.start..left.start + range.len());
            host.push_range(window, range);
            self.copy(&part, &host, deadline)?;
            left.start += part.len();
        }
        Ok(())
    }
}
