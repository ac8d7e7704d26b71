//! One process's share of a store: its memory, and the index of what lies there.
//!
//! The memory is one file, as large as the capacity and backed by pages only as far as it has been
//! used. It is also a value of the node, so a remote reader gets ranges of it like those of any
//! other.

mod leases;
mod server;
mod space;
mod table;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Instant, SystemTime};

use tensorway_proto::identity::ObjectId;
use tensorway_proto::store::{Batch, Extent, Found, Listing, Measure, Names, Usage, Version, Want};
use tensorway_proto::units::Size;
use tensorway_sys::arena::Arena;
use tensorway_sys::mapping::HUGE_PAGE;
use tensorway_sys::sync::Mutex;

use crate::runtime::blocking::BlockingPool;
use crate::transfer::TransferContext;
use leases::{LeaseId, Leases};
pub(crate) use server::UnitServer;
use space::Space;
use table::Table;

use super::{INLINE_BUDGET, scatter_over};
use crate::host;
use crate::memory::{ArenaMemory, Segment, Workers, new_file_id};
use crate::runtime::random;
use crate::runtime::wait::Deadline;
use crate::{Error, ErrorKind, Region, RegionMut, Result};

/// Memory is warmed this far ahead at most, so that a run of small puts seldom has to wait.
const WARM_AHEAD: usize = 32 << 20;

struct State {
    table: Table,
    space: Space,
    leases: Leases,
    /// The room for the forms of puts that are under way.
    promised: u64,
    clock: u64,
}

impl State {
    fn free(&mut self, garbage: Vec<Extent>) {
        self.leases.free(garbage, &mut self.space);
    }

    /// What a put can have at once.
    fn room(&self) -> u64 {
        self.space.free().saturating_sub(self.table.totals.forms + self.promised)
    }
}

pub(crate) struct Unit {
    pub id: ObjectId,
    pub segment: Arc<Segment>,
    transfers: Weak<TransferContext>,
    /// Sets this unit's versions apart from those of the others.
    tiebreak: u64,
    state: Mutex<State>,
    /// How many of the first bytes have pages. Only the holder of `warming` raises it.
    warm: AtomicUsize,
    warming: Mutex<()>,
    blocking: BlockingPool,
    closed: AtomicBool,
}

impl Unit {
    pub fn new(transfers: &Arc<TransferContext>, capacity: usize) -> Result<Arc<Self>> {
        let (arena, file) = Arena::shared("tensorway-store", capacity)?;
        let segment = Segment { id: new_file_id(), file, backing: ArenaMemory::new(&arena, false) };
        Ok(Arc::new(Self {
            id: ObjectId(random::bytes()),
            segment: Arc::new(segment),
            transfers: Arc::downgrade(transfers),
            tiebreak: u64::from_le_bytes(random::bytes()),
            state: Mutex::new(State {
                table: Table::default(),
                space: Space::new(capacity as u64),
                leases: Leases::default(),
                promised: 0,
                clock: 0,
            }),
            warm: 0.into(),
            warming: Mutex::default(),
            blocking: BlockingPool::default(),
            closed: false.into(),
        }))
    }

    pub fn memory(&self) -> &RegionMut {
        self.segment.file.bytes()
    }

    fn usage_of(&self, state: &State) -> Usage {
        let capacity = self.memory().len() as u64;
        let bytes = capacity - state.space.free() - state.leases.parked();
        let used = bytes + state.table.totals.forms + state.promised;
        Usage { used, capacity, values: state.table.totals.values, clock: state.clock }
    }

    fn usage(&self) -> Usage {
        self.usage_of(&self.state.lock())
    }

    fn reserve(self: &Arc<Self>, measure: Measure) -> Result<Reservation, Usage> {
        let state = &mut *self.state.lock();
        let usage = self.usage_of(state);
        if measure.room() > state.room() && measure.room() <= usage.capacity - usage.used {
            state.leases.revoke_overdue(Instant::now(), &mut state.space);
        }
        let fits = measure.room() <= state.room();
        let extents = fits.then(|| state.space.take(measure.bytes)).flatten().ok_or(usage)?;
        state.promised += measure.forms;
        Ok(Reservation { unit: self.clone(), extents, forms: measure.forms })
    }

    fn supersede(&self, names: &Names, version: Version) {
        let mut state = self.state.lock();
        state.clock = state.clock.max(version.time);
        let garbage = state.table.supersede(names, version);
        state.free(garbage);
    }

    fn delete(&self, keys: &[String]) -> Vec<bool> {
        let mut state = self.state.lock();
        let (garbage, had) = state.table.delete(keys);
        state.free(garbage);
        had
    }

    fn list(&self) -> Vec<Listing> {
        self.state.lock().table.list()
    }

    fn find(&self, names: &Names, want: Want) -> Result<(Found, Option<LeaseId>)> {
        let mut state = self.state.lock();
        let mut found = state.table.find(names, want != Want::Presence);
        let len = found.extents.iter().fold(0u64, |sum, extent| sum.saturating_add(extent.len));
        if len > 0 && (want != Want::Bytes || len > INLINE_BUDGET as u64) {
            let lease = state.leases.start(found.extents.clone(), Instant::now());
            return Ok((found, Some(lease)));
        }
        let memory: &Region = self.memory();
        let bytes = scatter_over(&found.extents, memory.len(), |at, len| memory.slice(at, len))?;
        found.bytes = Some(bytes.to_vec(0..bytes.len()));
        found.extents = vec![Extent { start: 0, len }];
        Ok((found, None))
    }

    /// False if the lease had been revoked.
    fn end_lease(&self, id: LeaseId) -> bool {
        let State { leases, space, .. } = &mut *self.state.lock();
        leases.end(id, space)
    }

    fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// Frees the memory at once, whoever still has it mapped. No read is confirmed from now on.
    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        self.segment.file.discard();
    }
}

/// Room for one put. Dropping it gives the room back.
struct Reservation {
    unit: Arc<Unit>,
    extents: Vec<Extent>,
    forms: u64,
}

impl Reservation {
    fn end(&self) -> usize {
        self.extents.iter().map(|extent| extent.end() as usize).max().unwrap_or(0)
    }

    fn is_warm(&self) -> bool {
        self.end() <= self.unit.warm.load(Ordering::Acquire)
    }

    /// Backs the room with pages, so that running out of memory is an error and not a SIGBUS.
    fn warm(&self, workers: &Workers, deadline: &Deadline) -> Result<()> {
        if self.is_warm() {
            return Ok(());
        }
        let (unit, _alone) = (&self.unit, self.unit.warming.lock());
        let start = unit.warm.load(Ordering::Acquire);
        if self.end() <= start {
            return Ok(());
        }
        let end = self.end().max(start + (start / 4).min(WARM_AHEAD));
        let end = end.next_multiple_of(HUGE_PAGE).min(unit.memory().len());
        if let Some(free) = host::memory::available_memory().filter(|&free| free < end - start) {
            let (wanted, free) = (Size((end - start) as u64), Size(free as u64));
            let message =
                format!("it needs {wanted} more memory, and its host has only {free} free");
            return Err(Error::new(ErrorKind::Capacity, message));
        }
        workers.each((end - start).div_ceil(HUGE_PAGE), deadline, |page| {
            deadline.check()?;
            let at = start + page * HUGE_PAGE;
            Ok(unit.segment.file.commit(at, HUGE_PAGE.min(end - at))?)
        })?;
        unit.warm.store(end, Ordering::Release);
        Ok(())
    }

    /// Stores `batch`, whose bytes are in place, as newer than all that came before and `after`.
    fn commit(mut self, batch: Batch, after: u64) -> Version {
        let mut state = self.unit.state.lock();
        // The wall clock matters only for a unit that could not be asked for its own.
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        state.clock = state.clock.max(after).saturating_add(1).max(now);
        let version = Version { time: state.clock, unit: self.unit.tiebreak };
        state.promised -= std::mem::take(&mut self.forms);
        let garbage = state.table.insert(batch, &std::mem::take(&mut self.extents), version);
        state.free(garbage);
        version
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.unit.state.lock();
        state.promised -= self.forms;
        self.extents.iter().for_each(|&extent| state.space.give_back(extent));
    }
}
