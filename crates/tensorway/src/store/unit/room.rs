//! Finds room in a unit's memory, for a new blob or for what it loads from disk. It spills if it may.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tensorway_proto::store::{BlobId, Column, Extent, Shortage, StoreReply, Usage};
use tensorway_proto::units::Size;
use tensorway_sys::mapping::HUGE_PAGE;
use tensorway_sys::sync::Mutex;

use super::blobs::OnDisk;
use super::leases::LeaseId;
use super::spill::PIECE;
use super::{LOADING_ROOM, Unit};
use crate::memory::Workers;
use crate::runtime::wait::Deadline;
use crate::store::over_a_limit;
use crate::{Result, host};

/// A spill frees at least this fraction of the capacity, since each waits for the disk.
const SPILL_SHARE: u64 = 16;
/// So much is loaded from disk for a reader at a time.
const WINDOW: u64 = LOADING_ROOM as u64 / 4;

/// A blob that is to be staged.
pub(super) struct Wanted<'a> {
    pub blob: BlobId,
    pub values: &'a Column,
    pub bytes: u64,
    /// What the directory may grow by when it is claimed.
    pub index_bytes: u64,
    pub is_optional: bool,
}

/// A blob that has its room. Dropping this frees it, unless it has been claimed.
pub(super) struct Staged {
    unit: Arc<Unit>,
    blob: BlobId,
    pub extents: Vec<Extent>,
    /// The huge pages that need memory before it is written.
    pub cold: Vec<usize>,
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.unit.blobs(|blobs| blobs.unstage(self.blob));
    }
}

/// Keeps some memory in place for a reader until it is dropped.
pub(super) struct Lease(pub Arc<Unit>, pub Option<LeaseId>);

impl Lease {
    /// Ends it, and says whether it has held.
    pub fn end(&mut self) -> bool {
        let end = |id| self.0.blobs(|blobs| blobs.leases.end(id, &mut blobs.space));
        self.1.take().is_some_and(end) && !self.0.is_closed()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.end();
    }
}

impl Unit {
    /// Takes room that is free now. It never blocks.
    pub(super) fn stage(self: &Arc<Self>, wanted: &Wanted) -> Result<Staged, Shortage> {
        let protocol = &mut self.state.lock().protocol;
        let directory = (protocol.index_bytes(), wanted.index_bytes);
        let blob = (wanted.blob, wanted.values, wanted.bytes);
        let extents = protocol.holder.stage(blob, directory, wanted.is_optional)?;
        let cold = protocol.holder.space.cold_pages(&extents);
        Ok(Staged { unit: self.clone(), blob: wanted.blob, extents, cold })
    }

    /// Like [`Self::stage`], but it spills until there is room, or nothing more can be spilled.
    pub(super) fn make_room(self: &Arc<Self>, wanted: &Wanted) -> Result<Staged, Shortage> {
        let Some((_, lock)) = self.spill.as_ref().filter(|_| !wanted.is_optional) else {
            return self.stage(wanted);
        };
        let (_alone, mut cause) = (lock.lock(), None);
        loop {
            let shortage = match self.stage(wanted) {
                Ok(staged) => return Ok(staged),
                Err(shortage) => shortage,
            };
            let state = self.state.lock();
            let (blobs, Usage { capacity, spilled, .. }) = (&state.protocol.holder, shortage.usage);
            let directory = state.protocol.index_bytes().saturating_add(wanted.index_bytes);
            let excess = blobs.excess(wanted.values, wanted.bytes, directory);
            if cause.is_some() || excess == 0 || excess + spilled > blobs.bytes() {
                return Err(Shortage { cause, is_transient: excess == 0, ..shortage });
            }
            drop(state);
            match self.spill(excess.max(capacity / SPILL_SHARE)) {
                Ok(true) => {}
                // What is in the way belongs to other puts, and can be spilled once they have ended.
                Ok(false) => return Err(Shortage { is_transient: true, ..shortage }),
                Err(error) => cause = Some(error.to_string()),
            }
        }
    }

    /// Moves at least `bytes` to disk, and says whether it has moved any.
    fn spill(self: &Arc<Self>, bytes: u64) -> Result<bool> {
        let Some((file, _)) = &self.spill else { return Ok(false) };
        let (victims, since, lease) = self.blobs(|blobs| {
            let victims = blobs.coldest(bytes);
            let places = victims.iter().flat_map(|(.., places)| places).copied().collect();
            (victims, blobs.clock(), blobs.leases.start(places, None))
        });
        let _lease = Lease(self.clone(), Some(lease));
        file.collect_garbage();
        let (mut written, mut failure) = (Vec::new(), Ok(()));
        for (blob, parts, places) in &victims {
            match file.write(*blob, &self.bytes_at(places)?.read_only()) {
                Ok(spilled) => written.push((spilled, parts)),
                Err(error) => failure = Err(error),
            }
        }
        let failed =
            |error| over_a_limit(format!("cannot spill to {}: {error}", file.folder.display()));
        file.sync(written.iter().map(|(spilled, _)| spilled)).map_err(failed)?;
        for (spilled, parts) in written {
            self.blobs(|blobs| blobs.move_to_disk(spilled.blob, spilled, parts, since));
        }
        failure.map(|()| !victims.is_empty()).map_err(failed)
    }

    /// Backs huge pages with memory, so that running out is an error and not a SIGBUS.
    pub(super) fn warm(
        &self,
        pages: &[usize],
        workers: &Workers,
        deadline: &Deadline,
    ) -> Result<()> {
        let wanted = pages.len() * HUGE_PAGE;
        if wanted == 0 {
            return Ok(());
        } else if let Some(free) = host::memory::available_memory().filter(|&free| free < wanted) {
            let (wanted, free) = (Size(wanted as u64), Size(free as u64));
            return Err(over_a_limit(format!(
                "it needs {wanted} more memory, and its host has only {free} free"
            )));
        }
        workers.each(pages.len(), deadline, |index| {
            deadline.check()?;
            let at = pages[index] * HUGE_PAGE;
            Ok(self.segment.file.commit(at, HUGE_PAGE.min(self.memory().len() - at))?)
        })?;
        let mut state = self.state.lock();
        state.protocol.holder.space.set_warm(pages);
        state.retention.grew(wanted, Instant::now());
        Ok(())
    }

    /// Loads the start of `on_disk` into memory that only the lease holds.
    pub(super) fn load(
        self: &Arc<Self>,
        on_disk: &mut OnDisk,
        workers: &Workers,
        deadline: &Deadline,
    ) -> Result<(Lease, StoreReply)> {
        let (mut pieces, mut len) = (Vec::new(), 0);
        while len < WINDOW
            && let Some((spilled, left)) = on_disk.front_mut()
        {
            let part =
                Extent { start: left.start, len: left.len.min(PIECE as u64).min(WINDOW - len) };
            pieces.push((spilled.clone(), part, len as usize));
            (*left, len) = (Extent { start: part.end(), len: left.len - part.len }, len + part.len);
            if left.len == 0 {
                on_disk.pop_front();
            }
        }
        // The disk works on the next windows while the reader copies this one.
        let mut ahead = 2 * WINDOW;
        for (spilled, part) in on_disk.iter() {
            spilled.prefetch(Extent { start: part.start, len: part.len.min(ahead) });
            ahead = ahead.saturating_sub(part.len);
            if ahead == 0 {
                break;
            }
        }
        let (extents, cold) = loop {
            let take = |blobs: &mut super::Blobs| {
                blobs.take(len).map(|it| (blobs.space.cold_pages(&it), it))
            };
            if let Some((cold, extents)) = self.blobs(take) {
                break (extents, cold);
            }
            deadline.poll_for(&mut [], Duration::from_millis(1))?;
        };
        let (into, damage, buffers) =
            (self.bytes_at(&extents), Mutex::new(None), Mutex::new(Vec::new()));
        let loaded = self.warm(&cold, workers, deadline).and(into).and_then(|into| {
            workers.each(pieces.len(), deadline, |index| {
                let ((spilled, part, at), mut buffer) =
                    (&pieces[index], buffers.lock().pop().unwrap_or_default());
                if let Err(error) = spilled.read(*part, (&into, *at), &mut buffer) {
                    if !spilled.is_damaged.swap(true, Ordering::Relaxed) {
                        log::warn!("a store cannot read values that it has spilled: {error}");
                        self.blobs(|blobs| blobs.damaged.insert(spilled.blob));
                    }
                    *damage.lock() = Some(StoreReply::Damaged(spilled.blob, error.to_string()));
                }
                buffers.lock().push(buffer);
                Ok(())
            })
        });
        self.repair_if_needed(&mut self.state.lock());
        let lease = self.blobs(|blobs| {
            let lease = blobs.leases.start(extents.clone(), Some(Instant::now()));
            blobs.leases.free(extents.clone(), &mut blobs.space);
            lease
        });
        let lease = Lease(self.clone(), Some(lease));
        loaded.map(|()| (lease, damage.into_inner().unwrap_or(StoreReply::Loaded(extents))))
    }
}
