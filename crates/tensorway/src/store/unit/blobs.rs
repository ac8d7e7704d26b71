//! The blobs of one unit, and the account of its memory.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tensorway_proto::store::{
    BlobId, Cells, Column, Extent, Found, Holder, ON_DISK, Shortage, UnitId, Usage,
};

use super::blob::{Blob, index_bytes_for};
use super::leases::Leases;
use super::space::Space;
use super::spill::Spilled;
use crate::store::FREE_INDEX;

/// While other units have room, a unit leaves this fraction of its own to its part of the directory.
const SPARE: u64 = 16;

/// Ranges of spilled blobs that a reader has yet to load, in order.
pub(super) type OnDisk = VecDeque<(Arc<Spilled>, Extent)>;

/// A blob that the unit is to copy from another.
pub(super) struct PendingCopy {
    pub holders: Vec<UnitId>,
    pub lacks_room: bool,
    kept: Vec<Range<u32>>,
    freed: Vec<Range<u32>>,
    values: u64,
}

/// Why a unit does not have some values.
pub(super) enum MissReason {
    Freed,
    NotYet(Vec<BlobId>),
}

/// Sums over some blobs.
#[derive(Default)]
struct Totals {
    memory: u64,
    disk: u64,
    index: u64,
    values: u64,
}

impl Totals {
    /// Adds or subtracts a blob.
    fn count(&mut self, blob: &Blob, change: fn(u64, u64) -> u64) {
        let bytes = if blob.spilled.is_some() { &mut self.disk } else { &mut self.memory };
        *bytes = change(*bytes, blob.bytes);
        self.index = change(self.index, blob.index_bytes);
        self.values = change(self.values, if blob.is_claimed { blob.values } else { 0 });
    }
}

pub(super) struct Blobs {
    capacity: u64,
    spills: bool,
    blobs: HashMap<BlobId, Blob>,
    pub missing: HashMap<BlobId, PendingCopy>,
    /// The blobs that the disk has not given back whole, and that are to be copied again.
    pub damaged: HashSet<BlobId>,
    pub space: Space,
    pub leases: Leases,
    totals: Totals,
    clock: u64,
    /// When each pin was made. What older blobs lose meanwhile is `deferred`.
    pins: Vec<u64>,
    deferred: Vec<Cells>,
}

impl Blobs {
    /// `memory` is more than `capacity` if the unit spills, to load values into.
    pub fn new(capacity: u64, memory: u64) -> Self {
        let (blobs, missing, damaged, leases, totals, clock, pins, deferred) = Default::default();
        let (spills, space) = (memory > capacity, Space::new(memory));
        Self {
            capacity,
            spills,
            blobs,
            missing,
            damaged,
            space,
            leases,
            totals,
            clock,
            pins,
            deferred,
        }
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// The memory that describes the blobs.
    pub fn index_bytes(&self) -> u64 {
        self.totals.index
    }

    /// The bytes of the values, in memory or on disk.
    pub fn bytes(&self) -> u64 {
        self.totals.memory + self.totals.disk
    }

    fn used(&self, other_index: u64) -> u64 {
        self.totals.memory
            + self.totals.index.saturating_add(other_index).saturating_sub(FREE_INDEX)
    }

    /// By how many bytes `values` do not fit, beside a directory of `directory` bytes.
    pub fn excess(&self, values: &Column, bytes: u64, directory: u64) -> u64 {
        let used = self.used(directory.saturating_add(index_bytes_for(values)));
        used.saturating_add(bytes).saturating_sub(self.capacity)
    }

    /// Takes memory from the space, if need be from readers that have had their time.
    pub fn take(&mut self, bytes: u64) -> Option<Vec<Extent>> {
        self.space.take(bytes).or_else(|| {
            self.leases.revoke_overdue(Instant::now(), &mut self.space);
            self.space.take(bytes)
        })
    }

    /// Adds an unclaimed blob, and says where its `bytes` are to be written. `directory` is what the
    /// directory takes now, and what it may grow by.
    pub fn stage(
        &mut self,
        (id, values, bytes): (BlobId, &Column, u64),
        directory: (u64, u64),
        leaves_spare: bool,
    ) -> Result<Vec<Extent>, Shortage> {
        let spare = if leaves_spare { self.capacity / SPARE } else { 0 };
        let fits = !self.blobs.contains_key(&id)
            && self.excess(values, bytes + spare, directory.0.saturating_add(directory.1)) == 0;
        let Some(extents) = fits.then(|| self.take(bytes)).flatten() else {
            let is_transient = fits || !self.deferred.is_empty() && bytes <= self.capacity;
            return Err(Shortage { usage: self.usage(directory.0), is_transient, cause: None });
        };
        let blob = Blob::new(values.clone(), &extents, self.tick());
        self.totals.count(&blob, u64::wrapping_add);
        self.blobs.insert(id, blob);
        Ok(extents)
    }

    pub fn unstage(&mut self, id: BlobId) {
        if self.blobs.get(&id).is_some_and(|blob| !blob.is_claimed) {
            self.free_now(id, std::slice::from_ref(&(0..u32::MAX)));
        }
    }

    /// Changes a blob, keeps the totals right, and drops it once it has no value.
    fn change<T>(&mut self, id: BlobId, change: impl FnOnce(&mut Blob) -> T) -> Option<T> {
        let blob = self.blobs.get_mut(&id)?;
        self.totals.count(blob, u64::wrapping_sub);
        let result = change(blob);
        if blob.values > 0 {
            self.totals.count(blob, u64::wrapping_add);
        } else if self.blobs.remove(&id).is_some() && self.blobs.len() < self.blobs.capacity() / 8 {
            self.blobs.shrink_to((2 * self.blobs.len()).max(64));
        }
        Some(result)
    }

    fn free_now(&mut self, id: BlobId, ranges: &[Range<u32>]) {
        let garbage = self.change(id, |blob| {
            let places = blob.free(ranges);
            let Some(spilled) = &mut blob.spilled else { return places };
            // A reader may still load them, and then they go with the blob.
            Arc::get_mut(spilled).into_iter().for_each(|spilled| spilled.discard(&places));
            Vec::new()
        });
        self.leases.free(garbage.unwrap_or_default(), &mut self.space);
    }

    /// Makes a staged blob the copy that the unit was missing.
    pub fn adopt(&mut self, id: BlobId) {
        if let Some(PendingCopy { kept, mut freed, .. }) = self.missing.remove(&id) {
            self.claim(id);
            freed.extend(all_but(kept));
            self.free(Cells { blob: id, ranges: freed });
        }
    }

    /// Puts the staged blob `copy` in the place of a damaged one.
    pub fn replace(&mut self, id: BlobId, copy: BlobId) {
        let Some(old) = self.blobs.get(&id) else { return };
        let (made_at, mut freed) = (old.made_at, Cells::none(id));
        (0..old.count())
            .filter(|&cell| old.value(cell).is_none())
            .for_each(|cell| freed.push(cell));
        self.free_now(id, std::slice::from_ref(&(0..u32::MAX)));
        self.claim(copy);
        if let Some(mut blob) = self.blobs.remove(&copy) {
            blob.made_at = made_at;
            self.blobs.insert(id, blob);
            self.free_now(id, &freed.ranges);
        }
    }

    /// Keeps every value that is here now, until the result is given to [`Self::unpin`].
    pub fn pin(&mut self) -> u64 {
        let now = self.tick();
        self.pins.push(now);
        now
    }

    pub fn unpin(&mut self, pin: u64) {
        self.pins.retain(|&other| other != pin);
        std::mem::take(&mut self.deferred).into_iter().for_each(|cells| self.free(cells));
    }

    /// Describes some values. With `is_whole`, those that have been freed are no error.
    pub fn find(
        &mut self,
        wanted: &[Cells],
        is_whole: bool,
    ) -> Result<(Found, OnDisk), MissReason> {
        if !self.missing.is_empty()
            && let lacking @ [_, ..] = &*self.lacking(wanted)
        {
            return Err(MissReason::NotYet(lacking.to_vec()));
        }
        let now = self.tick();
        wanted
            .iter()
            .for_each(|cells| _ = self.blobs.get_mut(&cells.blob).map(|blob| blob.used_at = now));
        let (mut found, mut on_disk, mut loaded) = (Found::default(), OnDisk::new(), ON_DISK);
        let Found { values: Column { forms, form_of, lens }, extents, .. } = &mut found;
        let (mut known, mut latest, mut parts) = (HashMap::new(), None, Vec::new());
        for Cells { blob: id, ranges } in wanted {
            let blob =
                self.blobs.get(id).filter(|blob| blob.is_claimed).ok_or(MissReason::Freed)?;
            let end = if is_whole { blob.count() } else { u32::MAX };
            for cell in ranges.iter().flat_map(|range| range.start..range.end.min(end)) {
                let (form, part) = match blob.value(cell) {
                    Some((form, part)) => {
                        let (_, index) =
                            latest.filter(|(of, _)| *of == (id, form)).unwrap_or_else(|| {
                                let index = known.entry(&blob.form(form).0).or_insert_with(|| {
                                    forms.push(blob.form(form).clone());
                                    forms.len() as u32 - 1
                                });
                                *latest.insert(((id, form), *index))
                            });
                        (index, part)
                    }
                    None if is_whole => (Column::FREED, Extent::default()),
                    None => return Err(MissReason::Freed),
                };
                form_of.push(form);
                lens.push(part.len);
                part.append_to(&mut parts);
            }
            blob.locate(&parts, |place| match &blob.spilled {
                None => place.append_to(extents),
                Some(spilled) => {
                    Extent { start: loaded, len: place.len }.append_to(extents);
                    loaded += place.len;
                    on_disk.push_back((spilled.clone(), place));
                }
            });
            parts.clear();
        }
        Ok((found, on_disk))
    }

    fn lacking(&self, wanted: &[Cells]) -> Vec<BlobId> {
        wanted.iter().map(|cells| cells.blob).filter(|id| self.missing.contains_key(id)).collect()
    }

    /// The blobs that were used longest ago, with at least `bytes` of memory if there is that much.
    /// With each come its live parts, and where those lie.
    pub fn coldest(&self, bytes: u64) -> Vec<(BlobId, Vec<Extent>, Vec<Extent>)> {
        let in_memory = |blob: &Blob| blob.is_claimed && blob.spilled.is_none() && blob.bytes > 0;
        let mut blobs: Vec<_> = self.blobs.iter().filter(|(_, blob)| in_memory(blob)).collect();
        blobs.sort_unstable_by_key(|(_, blob)| blob.used_at);
        let mut sum = 0;
        let enough = blobs.into_iter().take_while(|(_, blob)| {
            sum += blob.bytes;
            sum - blob.bytes < bytes
        });
        let describe = |(&id, blob): (&BlobId, &Blob)| {
            let (parts, mut places) = (blob.live(), Vec::new());
            blob.locate(&parts, |place| place.append_to(&mut places));
            (id, parts, places)
        };
        enough.map(describe).collect()
    }

    /// Frees the memory of a blob, whose `parts` have been written to disk.
    pub fn move_to_disk(&mut self, id: BlobId, spilled: Spilled, parts: &[Extent], since: u64) {
        let mut garbage = Vec::new();
        self.change(id, |blob| {
            // The blob may have gone meanwhile, and come back as another copy.
            if blob.made_at <= since {
                blob.locate(&blob.live(), |place| place.append_to(&mut garbage));
                blob.move_to(spilled, parts);
            }
        });
        self.leases.free(garbage, &mut self.space);
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }
}

/// The values that are in none of `ranges`.
fn all_but(mut ranges: Vec<Range<u32>>) -> Vec<Range<u32>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.push(u32::MAX..u32::MAX);
    let mut end = 0;
    let before = |range: Range<u32>| {
        let gap = end..range.start;
        end = end.max(range.end);
        (!gap.is_empty()).then_some(gap)
    };
    ranges.into_iter().filter_map(before).collect()
}

impl Holder for Blobs {
    fn usage(&self, directory: u64) -> Usage {
        Usage {
            used: self.used(directory),
            capacity: self.capacity,
            values: self.totals.values,
            spilled: self.totals.disk,
            missing: self.missing.values().map(|missing| missing.values).sum(),
            disk_free: 0,
        }
    }

    /// In a unit that spills, the next put makes the room.
    fn has_room(&self, directory: u64, is_shared: bool) -> bool {
        // Otherwise one unit that is full of values would fail nearly every put to the others.
        let most = self.capacity + if is_shared { self.capacity / SPARE } else { 0 };
        self.used(directory) - if self.spills { self.totals.memory } else { 0 } <= most
    }

    fn refused(&self) -> Vec<BlobId> {
        self.missing.iter().filter(|(_, missing)| missing.lacks_room).map(|(&id, _)| id).collect()
    }

    fn claim(&mut self, id: BlobId) -> bool {
        self.change(id, |blob| !std::mem::replace(&mut blob.is_claimed, true)) == Some(true)
    }

    fn free(&mut self, cells: Cells) {
        if let Some(missing) = self.missing.get_mut(&cells.blob) {
            missing.values = missing.values.saturating_sub(cells.count());
            missing.freed.extend(cells.ranges);
            if missing.values == 0 {
                self.missing.remove(&cells.blob);
            }
        } else if let Some(blob) = self.blobs.get(&cells.blob).filter(|blob| blob.is_claimed) {
            if self.pins.iter().any(|&pin| blob.made_at < pin) {
                return self.deferred.push(cells);
            }
            self.free_now(cells.blob, &cells.ranges);
        }
    }

    fn keep_only(&mut self, kept: Vec<(Cells, Vec<UnitId>)>) {
        let mut wanted = HashMap::new();
        for (cells, holders) in kept {
            let none = PendingCopy {
                holders,
                lacks_room: false,
                kept: Vec::new(),
                freed: Vec::new(),
                values: 0,
            };
            let missing = wanted.entry(cells.blob).or_insert(none);
            missing.values += cells.count();
            missing.kept.extend(cells.ranges);
        }
        self.missing.clear();
        // Whatever is still to be freed is not among those to keep, and so is deferred anew.
        self.deferred.clear();
        let claimed = self.blobs.iter().filter(|(_, blob)| blob.is_claimed);
        for blob in claimed.map(|(&id, _)| id).collect::<Vec<_>>() {
            let ranges = all_but(wanted.remove(&blob).map_or(Vec::new(), |wanted| wanted.kept));
            self.free(Cells { blob, ranges });
        }
        self.missing = wanted;
    }
}
