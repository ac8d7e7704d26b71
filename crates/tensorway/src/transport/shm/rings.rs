//! A source's rings, each lent to one get at a time.

use std::sync::{Arc, Weak};
use std::time::Instant;

use tensorway_proto::message::FileId;
use tensorway_sys::mapping::{HUGE_PAGE, SharedFile};
use tensorway_sys::sync::Mutex;

use crate::memory::{Cache, MIN_RETENTION, Trimmer, new_file_id, note_file_dropped};
use crate::runtime::descriptors;
use crate::{Error, ErrorKind, Result};

/// One huge page, in slots of about 256 KiB.
pub(super) const RING_LEN: usize = HUGE_PAGE;
/// Bounds a source's ring memory, however many peers it has.
const MAX_RINGS: usize = 16;

struct RingFile {
    id: FileId,
    file: SharedFile,
}

impl Drop for RingFile {
    fn drop(&mut self) {
        note_file_dropped();
    }
}

#[derive(Default)]
struct FreeList {
    /// Each with the time when it came back, or `None` once its memory has been freed.
    idle: Vec<(RingFile, Option<Instant>)>,
    lent: usize,
}

struct Shared {
    free_list: Mutex<FreeList>,
    trimmer: Trimmer,
}

impl Shared {
    /// Closes the idle rings, and gives the bytes that each held.
    fn close(&self) -> Vec<usize> {
        let idle = std::mem::take(&mut self.free_list.lock().idle);
        idle.iter().for_each(|(ring, _)| ring.file.discard());
        idle.iter().map(|(_, since)| since.map_or(0, |_| RING_LEN)).collect()
    }
}

impl Cache for Shared {
    /// The files stay open, since closing one makes every reader map all its files anew.
    fn expire(&self, now: Instant) -> bool {
        let mut free_list = self.free_list.lock();
        for (ring, since) in &mut free_list.idle {
            if since.take_if(|since| now - *since >= MIN_RETENTION).is_some() {
                ring.file.discard();
            }
        }
        free_list.idle.iter().any(|(_, since)| since.is_some())
    }
}

impl descriptors::Idle for Shared {
    fn close_idle(&self) -> bool {
        !self.close().is_empty()
    }
}

pub(super) struct Rings(Arc<Shared>);

impl Default for Rings {
    fn default() -> Self {
        let shared = Arc::new_cyclic(|shared: &Weak<Shared>| Shared {
            free_list: Mutex::default(),
            trimmer: Trimmer::new(shared.clone()),
        });
        descriptors::register(Arc::downgrade(&shared));
        Self(shared)
    }
}

impl Rings {
    pub fn lend(&self) -> Result<RingLease> {
        let mut free_list = self.0.free_list.lock();
        if free_list.lent >= MAX_RINGS {
            let message = format!("all {MAX_RINGS} of the source's rings are in use");
            return Err(Error::new(ErrorKind::Capacity, message));
        }
        free_list.lent += 1;
        let (idle, mut lease) =
            (free_list.idle.pop(), RingLease { ring: None, owner: self.0.clone() });
        drop(free_list);
        let (ring, warm_since) = match idle {
            Some(idle) => idle,
            None => {
                let create = || Ok(SharedFile::create("tensorway-ring", RING_LEN)?);
                (RingFile { file: descriptors::retry_with_room(create)?, id: new_file_id() }, None)
            }
        };
        if warm_since.is_none() {
            ring.file.commit(0, RING_LEN)?;
        }
        lease.ring = Some(ring);
        Ok(lease)
    }

    pub fn trim(&self) -> usize {
        self.0.close().iter().sum()
    }
}

/// A lent ring. Unless it is given back, it is never used again: its reader may still be in it.
pub(super) struct RingLease {
    ring: Option<RingFile>,
    owner: Arc<Shared>,
}

impl RingLease {
    pub fn file(&self) -> (FileId, &SharedFile) {
        let ring = self.ring.as_ref().expect("a lease has its ring until it ends");
        (ring.id, &ring.file)
    }

    /// Call once the reader has said that it has finished.
    pub fn give_back(mut self) {
        let ring = self.ring.take().map(|ring| (ring, Some(Instant::now())));
        self.owner.free_list.lock().idle.extend(ring);
        self.owner.trimmer.wake();
    }
}

impl Drop for RingLease {
    fn drop(&mut self) {
        self.owner.free_list.lock().lent -= 1;
    }
}
