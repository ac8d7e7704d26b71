//! Runs one collective: the agreement that all ranks make the same call, and the schedules.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::call::{Call, Kind, Note, Whereabouts, read_note, write_note};
use tensorway_proto::collective::notice::Lane;
use tensorway_proto::collective::plan::{Planner, Shape, Tuning};
use tensorway_proto::collective::schedule::{Action, Buffer, Cursor, Ready, Schedule};
use tensorway_proto::collective::topology::{Topology, Word};
use tensorway_sys::copy::fence;

use super::fused::Fused;
use super::mesh::Mesh;
use super::moves::{Buffers, Mover};
use super::operation::{Collective, Section, unfit};
use super::overlap::Detached;
use super::pipe::{MAX_RIDER, Trouble};
use super::staging::{Windows, is_one_window};
use super::turn::Verdict;
use super::work::Job;
use crate::Error;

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
    /// The latest of those, and the latest call that was described. A small collective takes little
    /// longer than finding the one or writing the other.
    planned: Option<(Shape, usize, Arc<Schedule>)>,
    described: (Call, Note),
    cursor: Cursor,
    mover: Mover,
    has_had_turn: bool,
}

/// A collective that is under way.
pub(super) struct Run {
    collective: Collective,
    /// How many words of the agreement are done.
    agreed: usize,
    /// The strangers who have yet to be told, and to be heard.
    untold: BTreeSet<Rank>,
    unheard: BTreeSet<Rank>,
    /// Those of the ranks that have been heard of, and this one.
    whereabouts: Whereabouts,
    /// In place of the collective's sections, once those are known to need staging.
    windows: Option<Box<Windows>>,
    active: Option<Active>,
    pub touched: bool,
}

struct Active {
    buffers: Buffers,
    way: Way,
}

enum Way {
    Scheduled(Arc<Schedule>),
    Fused(Fused),
}

impl Run {
    /// The device that holds the call up, if any may.
    pub fn awaited(&self) -> Option<&str> {
        self.windows.as_ref().filter(|_| self.active.is_none())?.awaited()
    }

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
            mover: Mover::new(topology.size()),
            topology,
            plans: HashMap::new(),
            planned: None,
            described: (barrier, write_note(&barrier)),
            cursor: Cursor::default(),
            has_had_turn: false,
        }
    }

    pub fn begin(&mut self, mut collective: Collective, job: &Job) -> Run {
        collective.detached.drain(..).for_each(Detached::fill);
        let strangers = if collective.calls.is_empty() { &[][..] } else { &self.strangers };
        let untold: BTreeSet<_> = strangers.iter().copied().collect();
        let whereabouts = Whereabouts {
            in_windows: collective.needs_windows(),
            all_offer: job.outcome.turn.is_some(),
        };
        let (unheard, windows, active) = (untold.clone(), None, None);
        Run { collective, agreed: 0, unheard, untold, whereabouts, windows, active, touched: false }
    }

    pub fn is_finished(&self, run: &Run) -> bool {
        self.has_agreed(run)
            && run.active.is_none()
            && run.collective.sections.is_empty()
            && !run.whereabouts.all_offer
            && run.windows.as_ref().is_none_or(|windows| windows.is_finished())
    }

    /// Whether `rank` cannot have finished the call, since it has yet to hear from this one.
    pub fn holds_up(&self, run: &Run, rank: Rank) -> bool {
        run.whereabouts.all_offer && self.has_agreed(run)
            || self.agreement[run.agreed..].contains(&Word::Tell(rank))
    }

    fn has_agreed(&self, run: &Run) -> bool {
        run.agreed == self.agreement.len() && run.untold.is_empty() && run.unheard.is_empty()
    }

    /// Does what can be done without waiting, and says whether there was anything.
    pub fn step(&mut self, run: &mut Run, job: &Job, mesh: &mut Mesh) -> Result<bool, Trouble> {
        let (mut moved, has_agreed) = (false, self.has_agreed(run));
        if has_agreed && run.whereabouts.all_offer {
            return self.await_turn(run, job, mesh);
        }
        if run.active.is_none()
            && let Some(section) = self.next_section(run, mesh)?
        {
            run.active = Some(self.activate(section, mesh));
            moved = true;
        }
        moved |= !has_agreed && self.agree(run, mesh)?;
        let Some(mut active) = run.active.take() else { return Ok(moved) };
        let stepped = match &mut active.way {
            Way::Scheduled(schedule) => self.follow(schedule, &active.buffers, run, mesh),
            Way::Fused(fused) => {
                run.touched = true;
                fused.step(&active.buffers, &self.mover, mesh)
            }
        };
        match &active.way {
            Way::Scheduled(_) if self.cursor.is_finished() => fence(),
            Way::Fused(fused) if fused.is_finished() => fence(),
            _ => run.active = Some(active),
        }
        Ok(stepped? || moved)
    }

    fn await_turn(&mut self, run: &mut Run, job: &Job, mesh: &Mesh) -> Result<bool, Trouble> {
        job.outcome.grant_turn();
        let verdict = job.outcome.turn.as_ref().and_then(|turn| turn.verdict.get());
        run.touched = !matches!(verdict, Some(Verdict::Declined(_)));
        let Some(verdict) = verdict else { return Ok(false) };
        if !std::mem::replace(&mut self.has_had_turn, true) {
            mesh.record(verdict)?;
        }
        if let Verdict::Done(_) = verdict {
            run.collective.sections.clear();
            // The ranks agree once more, so that none finishes while another is in its turn. A rank
            // that exits during a turn has then surely died.
            run.agreed = 0;
        }
        run.whereabouts.all_offer = false;
        Ok(true)
    }

    /// What to run next, if that is known and on the host.
    fn next_section(&self, run: &mut Run, mesh: &Mesh) -> Result<Option<Section>, Trouble> {
        let (has_agreed, ranks) = (self.has_agreed(run), self.topology.size());
        let sections = &mut run.collective.sections;
        if !run.whereabouts.in_windows {
            // Only an agreement shows what both channels are, and that no rank works in windows.
            let may_start_early =
                |section: &Section| !Fused::suits(section, ranks) && is_one_window(section, ranks);
            return Ok(sections.pop_if(|section| has_agreed || may_start_early(section)));
        }
        if !run.whereabouts.all_offer && !sections.is_empty() {
            run.windows = Some(Box::new(Windows::new(std::mem::take(sections), ranks)));
        }
        match &mut run.windows {
            Some(windows) if has_agreed => Ok(windows.next(mesh.waker())?),
            _ => Ok(None),
        }
    }

    /// Tries each of a schedule's channels once.
    fn follow(
        &mut self,
        schedule: &Schedule,
        buffers: &Buffers,
        run: &mut Run,
        mesh: &mut Mesh,
    ) -> Result<bool, Trouble> {
        let (has_agreed, mut moved, mut queue) = (self.has_agreed(run), false, 0);
        while queue < self.cursor.queues() {
            if let Some(ready) = self.cursor.ready(schedule, queue)
                && (has_agreed || self.may_go_early(run, ready.action, schedule))
                && let done @ 1.. = self.mover.perform(ready, buffers, mesh)?
            {
                self.cursor.advance(schedule, queue, done);
                run.touched |= !matches!(ready.action, Action::Send { .. });
                moved = true;
            }
            queue += 1;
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
            // What came with this note may make the bytes that can go with the next.
            if matches!(word, Word::Hear(_)) {
                return Ok(moved);
            }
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

    /// Describes the call to `rank`. A small send that is only waiting for that goes along.
    fn tell(&mut self, rank: Rank, run: &Run, mesh: &mut Mesh) -> Result<bool, Trouble> {
        let note = run.whereabouts.stamp(*self.describe(run.call_for(rank)));
        let outlet = mesh.outlet(rank)?;
        let Some(Active { buffers, way: Way::Scheduled(schedule) }) = &run.active else {
            return Ok(outlet.send_note(&note, None)?.is_some());
        };
        let next = (0..self.cursor.queues()).find_map(|queue| {
            let Ready { action, len, .. } = self.cursor.ready(schedule, queue)?;
            let Action::Send { to, from } = action else { return None };
            (to == rank).then_some((queue, from, len))
        });
        let rider = next.filter(|&(.., len)| len <= MAX_RIDER).map(|(_, from, len)| {
            (self.mover.source(buffers, from.buffer), from.offset..from.offset + len)
        });
        let sent = outlet.send_note(&note, rider)?;
        if let (Some(len @ 1..), Some((queue, ..))) = (sent, next) {
            self.cursor.advance(schedule, queue, len);
        }
        Ok(sent.is_some())
    }

    fn exchange(&mut self, word: Word, run: &mut Run, mesh: &mut Mesh) -> Result<bool, Trouble> {
        let rank = match word {
            Word::Tell(rank) => return self.tell(rank, run, mesh),
            Word::Hear(rank) => rank,
        };
        let Some(inlet) = mesh.inlet(Lane::Collectives, rank) else { return Ok(false) };
        let Some(note) = inlet.receive_note()? else { return Ok(false) };
        let (note, ours) = (run.whereabouts.absorb(note), run.call_for(rank));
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

    fn activate(&mut self, section: Section, mesh: &mut Mesh) -> Active {
        let way = match Fused::new(&section, self.me, self.topology.size(), mesh) {
            Some(fused) => Way::Fused(fused),
            None => Way::Scheduled(self.schedule(&section)),
        };
        Active { buffers: Buffers { written: section.output.read_only(), section }, way }
    }

    fn schedule(&mut self, section: &Section) -> Arc<Schedule> {
        let schedule = match &self.planned {
            Some((shape, item, plan)) if (shape, *item) == (&section.shape, section.item) => plan,
            _ => {
                let plan = self.plan(section);
                &self.planned.insert((section.shape.clone(), section.item, plan)).2
            }
        };
        self.mover.reserve_scratch(schedule.scratch);
        self.cursor.rewind(schedule);
        schedule.clone()
    }

    fn plan(&mut self, section: &Section) -> Arc<Schedule> {
        if self.plans.len() >= MAX_PLANS {
            self.plans.clear();
        }
        let (me, item) = (self.me, section.item);
        let planner = Planner { topology: &self.topology, me, item, tuning: Tuning::DEFAULT };
        let plan = self.plans.entry((section.shape.clone(), item));
        plan.or_insert_with(|| Arc::new(planner.plan(&section.shape))).clone()
    }
}
