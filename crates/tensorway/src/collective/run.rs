//! Runs one collective: the agreement that all ranks make the same call, and the schedules.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::call::{Call, Kind, Note, read_note, write_note};
use tensorway_proto::collective::notice::Lane;
use tensorway_proto::collective::plan::{Planner, Shape, Tuning};
use tensorway_proto::collective::schedule::{Action, Buffer, Cursor, Ready, Schedule, Spot};
use tensorway_proto::collective::topology::{Topology, Word};
use tensorway_sys::copy::{Stores, fence};
use tensorway_sys::region::Span;

use super::mesh::Mesh;
use super::operation::{Collective, Section, unfit};
use super::pipe::{Staging, Trouble};
use crate::memory::{Chain, stores_for};
use crate::{Error, Region, RegionMut};

/// Bytes from a socket are reduced this many at a time, which stay in the cache.
const BOUNCE: usize = 256 << 10;
/// Strided elements are packed this many bytes at a time.
const PACKED: usize = 16 << 10;
/// A local copy takes turns with the channels, so that it keeps no peer waiting.
const COPY_TURN: usize = 256 << 10;
/// More than the distinct calls of a training step.
const MAX_PLANS: usize = 256;

/// What a rank keeps from one collective to the next.
pub(super) struct Runner {
    me: Rank,
    topology: Topology,
    agreement: Vec<Word>,
    /// The ranks that the agreement leaves out. Only an alltoall describes itself to those.
    strangers: Vec<Rank>,
    plans: HashMap<(Shape, usize), Arc<Schedule>>,
    /// The latest call that was described, since a small collective takes little longer than that.
    described: (Call, Note),
    cursor: Cursor,
    scratch: Staging,
    bounce: Staging,
    packed: Staging,
}

/// A collective that is under way.
pub(super) struct Run {
    collective: Collective,
    /// How many words of the agreement are done.
    agreed: usize,
    /// The strangers who have yet to be told, and to be heard.
    untold: BTreeSet<Rank>,
    unheard: BTreeSet<Rank>,
    active: Option<Active>,
    pub touched: bool,
}

struct Active {
    section: Section,
    schedule: Arc<Schedule>,
    /// The output, for reading.
    written: Chain<Region>,
}

impl Run {
    fn call_for(&self, rank: Rank) -> Call {
        *self.collective.calls.get(rank.index()).unwrap_or(&self.collective.call)
    }
}

impl Runner {
    pub fn new(me: Rank, topology: Topology) -> Self {
        let agreement = topology.agreement(me);
        let barrier = Collective::bare(Kind::Barrier).call;
        let is_stranger = |&rank: &Rank| rank != me && !agreement.contains(&Word::Tell(rank));
        Self {
            me,
            strangers: Rank::all(topology.size()).filter(is_stranger).collect(),
            agreement,
            topology,
            plans: HashMap::new(),
            described: (barrier, write_note(&barrier)),
            cursor: Cursor::default(),
            scratch: Staging::new(0),
            bounce: Staging::new(BOUNCE),
            packed: Staging::new(PACKED),
        }
    }

    pub fn begin(&mut self, collective: Collective) -> Run {
        let strangers = if collective.calls.is_empty() { &[][..] } else { &self.strangers };
        let untold: BTreeSet<_> = strangers.iter().copied().collect();
        Run { collective, agreed: 0, unheard: untold.clone(), untold, active: None, touched: false }
    }

    pub fn is_finished(&self, run: &Run) -> bool {
        self.has_agreed(run) && run.active.is_none() && run.collective.sections.is_empty()
    }

    fn has_agreed(&self, run: &Run) -> bool {
        run.agreed == self.agreement.len() && run.untold.is_empty() && run.unheard.is_empty()
    }

    /// Does what can be done without waiting, and says whether there was anything.
    pub fn step(&mut self, run: &mut Run, mesh: &mut Mesh) -> Result<bool, Trouble> {
        let mut moved = !self.has_agreed(run) && self.agree(run, mesh)?;
        if run.active.is_none() {
            let Some(section) = run.collective.sections.pop() else { return Ok(moved) };
            run.active = Some(self.activate(section));
            moved = true;
        }
        let has_agreed = self.has_agreed(run);
        let Some(Active { schedule, .. }) = &run.active else { return Ok(moved) };
        let mut queue = 0;
        while queue < self.cursor.queues() {
            if let Some(ready) = self.cursor.ready(schedule, queue)
                && (has_agreed || self.may_go_early(run, ready.action, schedule))
                && let Some(active) = &run.active
                && let done @ 1.. = self.perform(ready, active, mesh)?
            {
                self.cursor.advance(schedule, queue, done);
                run.touched |= !matches!(ready.action, Action::Send { .. });
                moved = true;
            }
            queue += 1;
        }
        if self.cursor.is_finished() {
            run.active = None;
            fence();
        }
        Ok(moved)
    }

    fn agree(&mut self, run: &mut Run, mesh: &mut Mesh) -> Result<bool, Trouble> {
        let mut moved = false;
        while let Some(&word) = self.agreement.get(run.agreed) {
            if !self.exchange(word, run, mesh)? {
                return Ok(moved);
            }
            run.agreed += 1;
            moved = true;
        }
        if self.has_agreed(run) {
            return Ok(moved);
        }
        let (tell, hear) = (run.untold.iter().copied(), run.unheard.iter().copied());
        for word in tell.map(Word::Tell).chain(hear.map(Word::Hear)).collect::<Vec<_>>() {
            if self.exchange(word, run, mesh)? {
                moved |= match word {
                    Word::Tell(rank) => run.untold.remove(&rank),
                    Word::Hear(rank) => run.unheard.remove(&rank),
                };
            }
        }
        Ok(moved)
    }

    fn describe(&mut self, call: Call) -> &Note {
        if self.described.0 != call {
            self.described = (call, write_note(&call));
        }
        &self.described.1
    }

    fn exchange(&mut self, word: Word, run: &Run, mesh: &mut Mesh) -> Result<bool, Trouble> {
        let rank = match word {
            Word::Tell(rank) => {
                let note = self.describe(run.call_for(rank));
                return mesh.outlet(Lane::Collectives, rank)?.send_note(note);
            }
            Word::Hear(rank) => rank,
        };
        let Some(inlet) = mesh.inlet(Lane::Collectives, rank) else { return Ok(false) };
        let Some(note) = inlet.receive_note()? else { return Ok(false) };
        let ours = run.call_for(rank);
        if note != *self.describe(ours.mirrored()) {
            let theirs: Call = read_note(&note).map_err(Error::from)?;
            let mut both = [(self.me, ours), (rank, theirs)];
            both.sort_by_key(|&(rank, _)| rank);
            let [(a, first), (b, second)] = both;
            return Err(unfit(format!("{a} called {first}, but {b} called {second}")).into());
        }
        Ok(true)
    }

    /// Before all have agreed, bytes may follow the description that vouches for them, and only
    /// the smallest collectives act on what arrives.
    fn may_go_early(&self, run: &Run, action: Action, schedule: &Schedule) -> bool {
        let is_said = |word| !self.agreement[run.agreed..].contains(&word);
        match action {
            Action::Send { to, .. } => is_said(Word::Tell(to)) && !run.untold.contains(&to),
            _ if !schedule.rides_on_agreement => false,
            Action::Receive { from, .. } | Action::Combine { from, .. } => {
                is_said(Word::Hear(from))
            }
            Action::Copy { into, .. } => into.buffer == Buffer::Scratch,
        }
    }

    fn activate(&mut self, section: Section) -> Active {
        if self.plans.len() >= MAX_PLANS {
            self.plans.clear();
        }
        let (me, item) = (self.me, section.item);
        let planner = Planner { topology: &self.topology, me, item, tuning: Tuning::DEFAULT };
        let plan = self.plans.entry((section.shape.clone(), item));
        let schedule = plan.or_insert_with(|| Arc::new(planner.plan(&section.shape))).clone();
        if self.scratch.bytes.len() < schedule.scratch {
            self.scratch = Staging::new(schedule.scratch);
        }
        self.cursor.rewind(&schedule);
        Active { written: section.output.read_only(), section, schedule }
    }

    fn source<'a>(&'a self, active: &'a Active, buffer: Buffer) -> &'a Chain<Region> {
        match buffer {
            Buffer::Input => &active.section.input,
            Buffer::Output => &active.written,
            Buffer::Scratch => &self.scratch.source,
        }
    }

    fn target<'a>(&'a self, active: &'a Active, buffer: Buffer) -> &'a Chain<RegionMut> {
        if buffer == Buffer::Scratch { &self.scratch.target } else { &active.section.output }
    }

    /// Does a bounded part of a move, and says how many bytes.
    fn perform(&self, ready: Ready, active: &Active, mesh: &mut Mesh) -> Result<usize, Trouble> {
        let range = |spot: Spot| spot.offset..spot.offset + ready.len;
        let stores =
            if ready.cached { Stores::Cached } else { stores_for(active.section.output.len()) };
        match ready.action {
            Action::Send { to, from } => mesh
                .outlet(Lane::Collectives, to)?
                .send(self.source(active, from.buffer), range(from)),
            Action::Receive { from, into } => match mesh.inlet(Lane::Collectives, from) {
                Some(inlet) => inlet.receive(self.target(active, into.buffer), range(into), stores),
                None => Ok(0),
            },
            Action::Combine { from, with, into, last } => {
                let Some(inlet) = mesh.inlet(Lane::Collectives, from) else { return Ok(0) };
                inlet.receive_elements((active.section.item, ready.len), &self.bounce, |arrived| {
                    self.combine(active, arrived, (with, into), last)
                })
            }
            Action::Copy { from, into } => {
                let (source, target) =
                    (self.source(active, from.buffer), self.target(active, into.buffer));
                let len = ready.len.min(COPY_TURN);
                let Some(span) = source.run_at(from.offset..from.offset + len) else {
                    let packed = self.packed.bytes.span_mut().slice(0, len.min(PACKED));
                    source.read(from.offset, packed, Stores::Cached);
                    target.write(into.offset, *packed, stores);
                    return Ok(packed.len());
                };
                let there = target.run_at(into.offset..into.offset + span.len());
                if there.is_none_or(|there| {
                    (there.as_ptr(), there.len()) != (span.as_ptr(), span.len())
                }) {
                    target.write(into.offset, span, stores);
                }
                Ok(span.len())
            }
        }
    }

    fn combine(&self, active: &Active, arrived: Span<'_>, (with, into): (Spot, Spot), last: bool) {
        let Some(kernel) = active.section.kernel else { return };
        let (source, target) = (self.source(active, with.buffer), self.target(active, into.buffer));
        let mut done = 0;
        while done < arrived.len() {
            let rest =
                |spot: Spot| -> Range<usize> { spot.offset + done..spot.offset + arrived.len() };
            let direct = source.run_at(rest(with)).zip(target.run_at(rest(into)));
            let (own, result) = direct.unwrap_or_else(|| {
                let packed = self.packed.bytes.span_mut().slice(0, rest(with).len().min(PACKED));
                source.read(rest(with).start, packed, Stores::Cached);
                (*packed, packed)
            });
            let result = result.slice(0, own.len().min(result.len()));
            (kernel.combine)(result, own.slice(0, result.len()), arrived.slice(done, result.len()));
            if let Some(divide) = kernel.divide.filter(|_| last) {
                divide(result, self.topology.size());
            }
            if direct.is_none() {
                target.write(rest(into).start, *result, Stores::Cached);
            }
            done += result.len();
        }
    }
}
