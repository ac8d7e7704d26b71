//! Registered buffers, for bytes that are too scattered to read in place or cannot be registered.

use std::sync::Arc;
use std::time::Instant;

use tensorway_sys::sync::Mutex;
use tensorway_sys::verbs::{self, Device, Registered};

use super::devices::retry_with_room;
use crate::memory::{Cache, MIN_RETENTION, Registrations, Trimmer};
use crate::{RegionMut, Result};

/// The length of each.
pub(super) const STAGE: usize = 2 << 20;
/// Bounds those that a source lends to its readers, however many it has.
const MAX_LENT: usize = 24;
const MAX_IDLE: usize = 16;

#[derive(Clone)]
struct Buffer {
    memory: RegionMut,
    registrations: Arc<Registrations>,
    /// Whether peers read it, rather than our own reads landing in it.
    exposed: bool,
}

#[derive(Default)]
struct FreeList {
    /// Each with the time when it came back.
    idle: Vec<(Buffer, Instant)>,
    lent: usize,
}

impl Cache for Mutex<FreeList> {
    fn expire(&self, now: Instant) -> bool {
        let mut free_list = self.lock();
        let due = free_list.idle.partition_point(|&(_, since)| now - since >= MIN_RETENTION);
        let (expired, more) =
            (free_list.idle.drain(..due).collect::<Vec<_>>(), !free_list.idle.is_empty());
        drop((free_list, expired));
        more
    }
}

/// A process's free list of them.
pub(super) struct StagingBuffers(Arc<Mutex<FreeList>>, Trimmer);

impl Default for StagingBuffers {
    fn default() -> Self {
        let free_list = Arc::<Mutex<FreeList>>::default();
        let trimmer = Trimmer::new(Arc::downgrade(&free_list));
        Self(free_list, trimmer)
    }
}

impl StagingBuffers {
    /// One for our own reads to land in.
    pub fn landing(&self) -> Result<StagingBuffer> {
        self.take(&mut self.0.lock(), false)
    }

    /// Two for a peer to read, unless other peers have them all.
    pub fn packing(&self) -> Result<Option<[StagingBuffer; 2]>> {
        let mut free_list = self.0.lock();
        if free_list.lent >= MAX_LENT {
            return Ok(None);
        }
        let both = (self.take(&mut free_list, true), self.take(&mut free_list, true));
        drop(free_list);
        Ok(Some([both.0?, both.1?]))
    }

    fn take(&self, free_list: &mut FreeList, exposed: bool) -> Result<StagingBuffer> {
        let buffer = match free_list.idle.iter().rposition(|(idle, _)| idle.exposed == exposed) {
            Some(index) => free_list.idle.remove(index).0,
            None => Buffer {
                memory: verbs::unforked(STAGE)?,
                registrations: Registrations::new(false),
                exposed,
            },
        };
        free_list.lent += usize::from(exposed);
        Ok(StagingBuffer { buffer, free_list: self.0.clone(), trimmer: self.1.clone() })
    }

    /// Frees the idle ones, and says how many bytes.
    pub fn trim(&self) -> usize {
        let idle = std::mem::take(&mut self.0.lock().idle);
        idle.len() * STAGE
    }
}

/// One buffer, which goes back to the free list when dropped.
pub(super) struct StagingBuffer {
    buffer: Buffer,
    free_list: Arc<Mutex<FreeList>>,
    trimmer: Trimmer,
}

impl StagingBuffer {
    pub fn memory(&self) -> &RegionMut {
        &self.buffer.memory
    }

    /// The whole buffer, registered on `device`.
    pub fn on(&self, device: &Arc<Device>) -> Result<Registered> {
        let Buffer { memory, registrations, exposed } = &self.buffer;
        let register = |_, _| match exposed {
            true => device.expose(memory.clone().into(), false),
            false => device.pin(memory.clone(), false),
        };
        retry_with_room(device, STAGE, || {
            registrations
                .get(device, memory.addresses(), 0..STAGE, register)
                .map_err(|(error, _)| error)
        })
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        let mut free_list = self.free_list.lock();
        free_list.lent -= usize::from(self.buffer.exposed);
        if free_list.idle.len() < MAX_IDLE {
            free_list.idle.push((self.buffer.clone(), Instant::now()));
            self.trimmer.wake();
        }
    }
}
