//! Spreads one get over a connection's lanes, as one-sided reads with many in flight.
//!
//! Each lane takes the next chunk whenever it has room, so a slow link just takes fewer. Reads can
//! be repeated, so the chunks of a lane that fails go back in the queue for the others.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_proto::rdma::{Extent, MAX_LANES, RdmaReply, RdmaRequest};
use tensorway_sys::verbs::{Device, Failure, Registered, Remote};

use super::pairing::Pair;
use super::staging::{STAGE, StagingBuffer};
use super::{Control, Lanes, PathError};
use crate::memory::{ArenaMemory, ScatterList};
use crate::runtime::wait::{self, spin_then_sleep};
use crate::transport::{Outcome, Read};
use crate::{Error, RegionMut, Result};

// None of these is tuned on hardware.
/// The bytes in one read into the pool. A read of the least keeps a 400 Gbit/s link busy for
/// longer than it takes to post the next.
const CHUNK: Range<usize> = 64 << 10..1 << 20;
/// The bytes in one read into the caller's memory, which is registered for that read alone.
const FOREIGN_CHUNK: Range<usize> = 1 << 20..8 << 20;
/// And into a GPU's, where a registration costs more.
const GPU_CHUNK: Range<usize> = 4 << 20..64 << 20;
/// Shorter buffers in the pool are read together into a staging buffer, and copied from there.
const MIN_POOLED: usize = 16 << 10;
const STAGE_SLOTS: usize = 8;
const SLOT: usize = STAGE / STAGE_SLOTS;
/// The most bytes in flight on a lane: what a dead link holds up, and what stays pinned.
const MAX_IN_FLIGHT: usize = 16 << 20;
/// A small read ends sooner than a thread could sleep and wake.
const SPIN_TIME: Duration = Duration::from_micros(30);
const BUSY_RETRY: Duration = Duration::from_millis(2);
/// How long to wait for a source's packing buffers if TCP could do the work instead.
const BUSY_LIMIT: Duration = Duration::from_secs(1);

impl Read<'_> {
    /// Fills `range`, which shrinks to what is still missing.
    /// Nothing is written once this has returned.
    pub(super) fn run_on_lanes(
        &self,
        lanes: &mut Lanes,
        control: &mut dyn Control,
        range: &mut Range<usize>,
        outcome: &mut Outcome,
    ) -> Result<(), PathError> {
        let (mut tried, mut refusals) = (Vec::new(), 0);
        while range.start < range.end {
            lanes.prepare(control, &mut tried, self.last_resort, self.deadline)?;
            control.grant(range);
            let share = range.len() / (4 * lanes.mask().count_ones().max(1) as usize);
            let mut attempt = Attempt {
                read: self,
                lanes,
                tried: &mut tried,
                outcome,
                share,
                end: range.end,
                leased: [range.start; 2],
                waiting: VecDeque::new(),
                flights: Default::default(),
                arena: None,
                unpinnable: false,
                refused: false,
            };
            let result = attempt.run(control);
            let landed = attempt.landed();
            refusals += u8::from(attempt.refused);
            drop(attempt);
            if landed > std::mem::replace(&mut range.start, landed) {
                tried.clear();
            }
            result?;
            // One refusal means that the value was released, which the next request will report.
            if refusals > 1 {
                return Err(PathError::unusable(
                    "the peer's device refuses the keys that it gave out",
                ));
            }
        }
        outcome.fallback = lanes.degraded().or(outcome.fallback.take());
        Ok(())
    }
}

/// Leased bytes, and where they belong in the destination.
#[derive(Clone, Copy)]
struct ReadChunk {
    at: usize,
    len: usize,
    address: u64,
    keys: [u32; MAX_LANES],
}

/// What one lane has in flight.
#[derive(Default)]
struct InFlight {
    /// Oldest first, each with the slot of the staging buffer that it lands in, if any.
    chunks: VecDeque<(ReadChunk, Option<Registered>)>,
    bytes: usize,
    stage: Option<(StagingBuffer, Registered)>,
    /// How many reads into the staging buffer have been posted, and how many have ended.
    staged: (usize, usize),
    carried: bool,
}

/// The reading of one grant, for as long as any of its lanes lasts.
struct Attempt<'a> {
    read: &'a Read<'a>,
    lanes: &'a mut Lanes,
    tried: &'a mut Vec<Pair>,
    outcome: &'a mut Outcome,
    /// A length that gives each lane a few reads.
    share: usize,
    end: usize,
    /// Where the lease before the latest ends, and where the latest does.
    leased: [usize; 2],
    waiting: VecDeque<ReadChunk>,
    flights: [InFlight; MAX_LANES],
    /// The arena that the latest chunk landed in.
    arena: Option<Arc<ArenaMemory>>,
    /// Set once a registration has failed, after which everything is staged.
    unpinnable: bool,
    refused: bool,
}

impl Attempt<'_> {
    /// Everything before this is in place.
    fn landed(&self) -> usize {
        let in_flight =
            self.flights.iter().flat_map(|flight| &flight.chunks).map(|(chunk, _)| chunk);
        in_flight.chain(&self.waiting).map(|chunk| chunk.at).min().unwrap_or(self.leased[1])
    }

    fn run(&mut self, control: &mut dyn Control) -> Result<(), PathError> {
        let armed = Cell::new(false);
        let attempt = |this: &mut Self| {
            let attempt = this.step(control)?;
            armed.set(armed.get() && matches!(attempt, wait::Attempt::Blocked));
            Ok(attempt)
        };
        spin_then_sleep(SPIN_TIME, self, attempt, |this| {
            if armed.take() {
                this.lanes.sleep(this.read.deadline)?;
            } else {
                // Look once more before sleeping: work that has just ended raises no event.
                armed.set(this.lanes.arm(this.tried));
            }
            Ok(None)
        })
    }

    fn step(&mut self, control: &mut dyn Control) -> Result<wait::Attempt<()>, PathError> {
        self.read.deadline.check()?;
        let mut moved = self.lanes.check_probes(self.tried);
        for slot in 0..MAX_LANES {
            moved |= self.reap(slot);
            moved |= self.post(slot)?;
        }
        if self.refused || !self.lanes.any_proved() {
            return Ok(wait::Attempt::Done(()));
        }
        if self.waiting.is_empty() {
            let landed = self.landed();
            if landed == self.end {
                return Ok(wait::Attempt::Done(()));
            }
            // The source keeps two leases, so it prepares one while the NICs read the other.
            if self.leased[1] < self.end && landed >= self.leased[0] {
                self.lease(control)?;
                moved = true;
            }
        }
        Ok(if moved { wait::Attempt::Progress } else { wait::Attempt::Blocked })
    }

    fn lease(&mut self, control: &mut dyn Control) -> Result<(), PathError> {
        let (deadline, started) = (self.read.deadline, Instant::now());
        let (extents, fallback) = loop {
            match control.ask(RdmaRequest::Lease { lanes: self.lanes.mask() }, deadline)? {
                RdmaReply::Leased { extents, fallback } if !extents.is_empty() => {
                    break (extents, fallback);
                }
                RdmaReply::Busy if self.read.last_resort || started.elapsed() < BUSY_LIMIT => {
                    deadline.poll_for(&mut [], BUSY_RETRY)?
                }
                RdmaReply::Busy => {
                    return Err(PathError::unusable(
                        "other readers hold all of the peer's packing buffers",
                    ));
                }
                other => return Err(PathError::answered(other)),
            };
        };
        self.leased[0] = self.leased[1];
        for Extent { address, len, keys } in extents {
            let at = self.leased[1];
            let fits = |&len: &usize| {
                (1..=self.end - at).contains(&len) && address.checked_add(len as u64).is_some()
            };
            let len = usize::try_from(len)
                .ok()
                .filter(fits)
                .ok_or_else(|| Error::protocol("a lease that does not fit"))?;
            self.waiting.push_back(ReadChunk { at, len, address, keys });
            self.leased[1] += len;
        }
        if let Some(why) = fallback {
            self.outcome.fallback.get_or_insert_with(|| format!("at the peer, {why}"));
        }
        Ok(())
    }

    /// Takes the reads that have ended on a lane, and says whether anything changed.
    fn reap(&mut self, slot: usize) -> bool {
        let (flight, mut moved) = (&mut self.flights[slot], false);
        while !flight.chunks.is_empty() {
            let Some(lane) = &mut self.lanes.slots[slot] else {
                flight.chunks.drain(..).rev().for_each(|(chunk, _)| self.waiting.push_front(chunk));
                return true;
            };
            match lane.end.pair.poll() {
                Ok(None) => break,
                Ok(Some(_)) => {
                    let Some((chunk, staged)) = flight.chunks.pop_front() else { break };
                    if let Some(bytes) = staged {
                        self.read.into.write(chunk.at, bytes.span(), self.read.hint);
                        flight.staged.1 += 1;
                    }
                    flight.bytes -= chunk.len;
                    if !std::mem::replace(&mut flight.carried, true)
                        && !self.outcome.ports.contains(&lane.pair.ours.0)
                    {
                        self.outcome.ports.push(lane.pair.ours.0.clone());
                    }
                }
                Err(error) if Failure::of(&error).is_some_and(Failure::is_refusal) => {
                    self.refused = self.lanes.close(slot).is_some();
                }
                Err(error) => self.lanes.lose(slot, &error, self.tried),
            }
            moved = true;
        }
        moved
    }

    /// Posts one read on a lane if it has room, and says whether anything changed.
    fn post(&mut self, slot: usize) -> Result<bool, PathError> {
        let ready =
            self.lanes.slots[slot].as_ref().filter(|lane| lane.proved && lane.end.pair.has_room());
        let (Some(lane), Some(&next)) = (ready, self.waiting.front()) else { return Ok(false) };
        let InFlight { bytes, chunks, .. } = &self.flights[slot];
        if *bytes >= MAX_IN_FLIGHT && chunks.len() > 1 {
            return Ok(false);
        }
        let (device, most) = (lane.end.device.clone(), next.len.min(lane.end.pair.max_message()));
        let range = next.at..next.at + most;
        let in_place = match self.on_gpu(&device, range.clone()) {
            Some(registered) => Some(registered.map_err(PathError::unusable)?),
            None => self.in_place(&device, range),
        };
        let (target, staged) = match in_place {
            Some(target) => (target, None),
            None => match self.stage(slot, &device, most).map_err(PathError::Unusable)? {
                Some(target) => (target.clone(), Some(target)),
                None => return Ok(false),
            },
        };
        let len = target.len();
        self.waiting.pop_front();
        if len < next.len {
            self.waiting.push_front(ReadChunk {
                at: next.at + len,
                len: next.len - len,
                address: next.address + len as u64,
                ..next
            });
        }
        self.flights[slot].chunks.push_back((ReadChunk { len, ..next }, staged));
        self.flights[slot].bytes += len;
        self.outcome.touched = true;
        let from = Remote { address: next.address, key: next.keys[slot] };
        if let Some(Err(error)) =
            self.lanes.slots[slot].as_mut().map(|lane| lane.end.pair.read(target, from))
        {
            self.lanes.lose(slot, &error, self.tried);
        }
        Ok(true)
    }

    /// Like [`Self::in_place`] if `range` starts on a GPU, which no staging buffer could be copied
    /// to.
    fn on_gpu(&self, nic: &Arc<Device>, range: Range<usize>) -> Option<Result<Registered, String>> {
        let (view, part, _) = self.read.into.parts(range).next()?;
        let len = part.len().min(self.share.clamp(GPU_CHUNK.start, GPU_CHUNK.end));
        let memory = (&**view.device()?, view.region().slice(part.start, len));
        Some(self.lanes.fabric.pin_gpu(nic, memory))
    }

    /// The start of `range` of the destination, registered where it lies, if that pays and works.
    fn in_place(&mut self, device: &Arc<Device>, range: Range<usize>) -> Option<Registered> {
        let (view, part, _) = self.read.into.parts(range.clone()).next()?;
        if self.unpinnable || !view.layout().is_contiguous() {
            return None;
        }
        let bytes = view.region().span().slice(part.start, part.len());
        let known = self.arena.take().filter(|arena| arena.locate(bytes).is_some());
        self.arena = known.or_else(|| self.read.pool.backing(bytes));
        let chunk =
            |limits: Range<usize>| range.len().min(self.share.clamp(limits.start, limits.end));
        let registered = match &self.arena {
            Some(arena) => {
                let (run, blocks) =
                    run_in(arena, self.read.into, range.start..range.start + chunk(CHUNK))?;
                if view.len().max(run.len()) < MIN_POOLED && run.len() < range.len() {
                    return None;
                }
                let pin = |start, len| device.pin_arena(&arena.arena, start, len);
                let pinned = arena.registrations.get(device, arena.arena.addresses(), run, pin);
                pinned.map(|pinned| pinned.holding(blocks)).transpose()?
            }
            None if part.len() < FOREIGN_CHUNK.start => return None,
            None => {
                let len = chunk(FOREIGN_CHUNK).min(part.len());
                device.pin(view.region().slice(part.start, len), true).map_err(|error| (error, len))
            }
        };
        let note = |(error, len)| {
            self.unpinnable = true;
            self.outcome.fallback = Some(self.lanes.fabric.copied_because(device, &error, len));
        };
        registered.map_err(note).ok()
    }

    /// Up to `len` bytes of the lane's staging buffer, unless all its slots are in flight.
    fn stage(
        &mut self,
        slot: usize,
        device: &Arc<Device>,
        len: usize,
    ) -> Result<Option<Registered>> {
        let InFlight { stage, staged: (posted, ended), .. } = &mut self.flights[slot];
        if *posted - *ended == STAGE_SLOTS {
            return Ok(None);
        }
        let (_, whole) = match stage {
            Some(stage) => stage,
            None => {
                let new = self.lanes.fabric.stages.landing()?;
                let whole = new.on(device)?;
                stage.insert((new, whole))
            }
        };
        let start = *posted % STAGE_SLOTS * SLOT;
        *posted += 1;
        Ok(Some(whole.slice(start, len.min(SLOT))))
    }
}

/// Where the start of `range` lies in `arena`, for as far as its buffers follow each other there,
/// with those buffers.
fn run_in(
    arena: &ArenaMemory,
    into: &ScatterList<RegionMut>,
    range: Range<usize>,
) -> Option<(Range<usize>, Vec<RegionMut>)> {
    let (mut run, mut blocks) = (None::<Range<usize>>, Vec::new());
    for (view, part, _) in into.parts(range).take_while(|(view, ..)| view.layout().is_contiguous())
    {
        let block = view.region().slice(part.start, part.len());
        match (&mut run, arena.locate(block.span())) {
            (None, first @ Some(_)) => run = first,
            (Some(run), Some(next)) if next.start == run.end => run.end = next.end,
            _ => break,
        }
        blocks.push(block);
    }
    Some((run?, blocks))
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        // Destroying its queue pair is the only way to stop a read.
        for slot in (0..MAX_LANES).filter(|&slot| !self.flights[slot].chunks.is_empty()) {
            self.lanes.close(slot);
        }
    }
}
