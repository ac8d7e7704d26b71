//! Spreads a call's copies and streams over threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensorway_sys::copy::{Stores, fence};
use tensorway_sys::crew::Crew;
use tensorway_sys::sync::Mutex;

use super::{Chain, Feed};
use crate::deadline::{Deadline, TICK};
use crate::{Error, ErrorKind, Region, RegionMut, Result};

/// From here on a result no longer fits in the cache that is left to it.
const STREAM_FROM: usize = 4 << 20;
/// Waking a thread takes about as long as copying this much.
const MIN_SHARE: usize = 512 << 10;
/// Large enough that two threads rarely fault in the same huge page.
const MAX_SHARE: usize = 8 << 20;

/// How to write a result of `len` bytes.
pub(crate) fn stores_for(len: usize) -> Stores {
    if len >= STREAM_FROM { Stores::Streaming } else { Stores::Cached }
}

pub(crate) struct Workers {
    threads: AtomicUsize,
    crew: OnceLock<Crew>,
}

impl Workers {
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.into(), crew: OnceLock::new() }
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
        let crew = self.crew.get_or_init(|| Crew::new(self.streams()));
        crew.run(count, width, &run, (TICK, &|| drop(deadline.check())));
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Copies one chain to another of the same length, which is on the host.
    pub fn copy(
        &self,
        to: &Chain<RegionMut>,
        from: &Chain<Region>,
        deadline: &Deadline,
    ) -> Result<()> {
        if from.is_on_device() {
            return self.copy_from_device(to, from, deadline);
        }
        let (len, stores) = (to.len(), stores_for(to.len()));
        let share = (len / (2 * self.threads())).clamp(MIN_SHARE, MAX_SHARE);
        self.each(len.div_ceil(share), deadline, |index| {
            if index > 0 {
                deadline.check()?;
            }
            to.copy_from(from, index * share..len.min((index + 1) * share), stores);
            fence();
            Ok(())
        })
    }

    fn copy_from_device(
        &self,
        to: &Chain<RegionMut>,
        from: &Chain<Region>,
        deadline: &Deadline,
    ) -> Result<()> {
        let (mut feed, mut left) = (Feed::default(), 0..to.len());
        while !left.is_empty() {
            deadline.check()?;
            feed.wait(from, left.clone(), deadline)?;
            let (window, range) = feed.ready(left.clone());
            let (mut part, mut host) = (Chain::default(), Chain::default());
            part.push_range(to, left.start..left.start + range.len());
            host.push_range(window, range);
            self.copy(&part, &host, deadline)?;
            left.start += part.len();
        }
        Ok(())
    }
}
