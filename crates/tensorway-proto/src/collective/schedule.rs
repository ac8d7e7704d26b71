//! One rank's part in a collective, as data.
//!
//! A schedule is a list of moves whose result is as if they ran in order. They really run at the
//! same time: a move follows an earlier one over the same bytes as closely as it can, byte by
//! byte. So `receive; send` is a pipeline, and no algorithm has to spell out its own chunks.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Rank;

/// The memory that a collective works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Buffer {
    /// The caller's, only read.
    Input,
    /// The caller's, read and written.
    Output,
    /// The group's own, [`Schedule::scratch`] bytes long.
    Scratch,
}

impl Buffer {
    /// The place `offset` bytes in.
    pub fn at(self, offset: usize) -> Location {
        Location { buffer: self, offset }
    }
}

/// Where a move's bytes start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Location {
    pub buffer: Buffer,
    pub offset: usize,
}

impl Location {
    pub(super) fn plus(self, len: usize) -> Self {
        Self { offset: self.offset + len, ..self }
    }
}

/// What a move does with its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Action {
    Send {
        to: Rank,
        from: Location,
    },
    Receive {
        from: Rank,
        into: Location,
    },
    /// Reduces what arrives with the bytes at `with`. `counts` says how many ranks' elements
    /// have gone into the bytes at `with`, and into those that arrive.
    Combine {
        from: Rank,
        with: Location,
        into: Location,
        counts: [u32; 2],
    },
    Copy {
        from: Location,
        into: Location,
    },
}

impl Action {
    /// The location that it reads and the location that it writes.
    fn locations(self) -> (Option<Location>, Option<Location>) {
        match self {
            Self::Send { from, .. } => (Some(from), None),
            Self::Receive { into, .. } => (None, Some(into)),
            Self::Combine { with: from, into, .. } | Self::Copy { from, into } => {
                (Some(from), Some(into))
            }
        }
    }

    /// Moves that share a channel run one after another.
    fn channel(self) -> (u8, Option<Rank>) {
        match self {
            Self::Send { to, .. } => (0, Some(to)),
            Self::Copy { .. } => (1, None),
            Self::Receive { from, .. } | Self::Combine { from, .. } => (2, Some(from)),
        }
    }
}

/// A move may not enter `range` of its own bytes ahead of the `earlier` move, which reaches the
/// start of that range once it has done `lead` bytes.
#[derive(Clone, Debug)]
struct Hazard {
    earlier: usize,
    range: Range<usize>,
    lead: usize,
}

#[derive(Clone, Debug)]
struct Move {
    action: Action,
    len: usize,
    hazards: Vec<Hazard>,
    /// Whether a later move reads what this one writes.
    reread: bool,
}

/// Moves that are repeated over consecutive segments of the input and the output, so that a
/// segment stays in the cache and scratch memory does not grow with the message.
#[derive(Clone, Debug)]
pub(super) struct Pass {
    moves: Vec<Move>,
    /// The moves of each channel, in order.
    queues: Vec<Vec<usize>>,
    span: Range<usize>,
    segment: usize,
}

impl Pass {
    /// `actions`, each with its length, cover the first `segment` bytes of `span`.
    pub fn new(actions: Vec<(Action, usize)>, span: Range<usize>, segment: usize) -> Self {
        let mut moves: Vec<_> = actions
            .into_iter()
            .filter(|&(_, len)| len > 0)
            .map(|(action, len)| Move { action, len, hazards: Vec::new(), reread: false })
            .collect();
        find_hazards(&mut moves);
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for (index, step) in moves.iter().enumerate() {
            queues.entry(step.action.channel()).or_default().push(index);
        }
        // By first use, since an algorithm may stagger its peers on purpose.
        let mut queues: Vec<_> = queues.into_values().collect();
        queues.sort_by_key(|queue| queue[0]);
        Self { moves, queues, span, segment }
    }

    fn scratch(&self) -> usize {
        let ends =
            self.moves.iter().filter_map(|step| Some(step.action.locations().1?.plus(step.len)));
        ends.filter(|end| end.buffer == Buffer::Scratch).map(|end| end.offset).max().unwrap_or(0)
    }
}

/// Cuts the buffers wherever a move starts or ends, and tracks who last used each piece.
fn find_hazards(moves: &mut [Move]) {
    /// A move, and the offset at which it starts.
    type Use = (usize, usize);
    let mut cuts: Vec<Location> = moves
        .iter()
        .flat_map(|step| {
            <[_; 2]>::from(step.action.locations()).map(|location| (location, step.len))
        })
        .flat_map(|(location, len)| {
            location.into_iter().flat_map(move |location| [location, location.plus(len)])
        })
        .collect();
    cuts.sort_unstable();
    cuts.dedup();
    let mut pieces: Vec<(Option<Use>, Vec<Use>)> = vec![(None, Vec::new()); cuts.len()];
    for index in 0..moves.len() {
        let ((reads, writes), len) = (moves[index].action.locations(), moves[index].len);
        for (location, is_write) in [(reads, false), (writes, true)] {
            let Some(location) = location else { continue };
            let find = |location| cuts.partition_point(|&cut| cut < location);
            for piece in find(location)..find(location.plus(len)) {
                let (start, end) = (cuts[piece].offset, cuts[piece + 1].offset);
                let (writer, readers) = &mut pieces[piece];
                let mut before: Vec<Use> = writer.iter().copied().collect();
                if is_write {
                    before.append(readers);
                    *writer = Some((index, location.offset));
                } else {
                    readers.push((index, location.offset));
                    writer.inspect(|&(writer, _)| moves[writer].reread = true);
                }
                let range = start - location.offset..end - location.offset;
                let hazards = before.into_iter().filter(|&(earlier, _)| earlier != index).map(
                    |(earlier, from)| Hazard { earlier, range: range.clone(), lead: start - from },
                );
                moves[index].hazards.extend(hazards);
            }
        }
    }
}

/// All that one rank does in one collective, once it has described its call to the others.
#[derive(Clone, Debug)]
pub struct Schedule {
    passes: Vec<Pass>,
    item: usize,
    /// The scratch bytes that it needs.
    pub scratch: usize,
    /// Whether it follows the agreement's own pattern, and so need not wait for its end.
    pub fits_in_agreement: bool,
}

impl Schedule {
    pub(super) fn new(mut passes: Vec<Pass>, item: usize, fits_in_agreement: bool) -> Self {
        passes.retain(|pass| !pass.moves.is_empty());
        let scratch = passes.iter().map(Pass::scratch).max().unwrap_or(0);
        Self { passes, item, scratch, fits_in_agreement }
    }
}

/// Part of a move that may be done now.
#[derive(Clone, Copy, Debug)]
pub struct Ready {
    /// The move, with its locations advanced to the first byte that has not been done.
    pub action: Action,
    /// The most bytes that may be done. They end on an element.
    pub len: usize,
    /// Whether another move uses the same bytes, so that they belong in the cache.
    pub cached: bool,
}

/// How far a schedule has got.
#[derive(Debug, Default)]
pub struct Cursor {
    pass: usize,
    /// Where the present segment starts.
    start: usize,
    done: Vec<usize>,
    /// How many moves of each queue have finished.
    heads: Vec<usize>,
    unfinished: usize,
}

impl Cursor {
    /// Goes to the start of `schedule`, which every later call must be given.
    pub fn rewind(&mut self, schedule: &Schedule) {
        self.enter(schedule, 0, 0);
    }

    fn enter(&mut self, schedule: &Schedule, pass: usize, start: usize) {
        self.done.clear();
        self.heads.clear();
        (self.pass, self.start) = (pass, start);
        if let Some(pass) = schedule.passes.get(pass) {
            self.start = start.max(pass.span.start);
            self.done.resize(pass.moves.len(), 0);
            self.heads.resize(pass.queues.len(), 0);
        }
        self.unfinished = self.done.len();
    }

    /// Whether every move has been done.
    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// How many channels there are to try. It may change on [`Self::advance`].
    pub fn queues(&self) -> usize {
        self.heads.len()
    }

    /// What `queue` may do now, if anything.
    #[inline]
    pub fn ready(&self, schedule: &Schedule, queue: usize) -> Option<Ready> {
        let pass = &schedule.passes[self.pass];
        let index = *pass.queues[queue].get(self.heads[queue])?;
        let (step, done) = (&pass.moves[index], self.done[index]);
        let mut limit = step.len;
        for Hazard { earlier, range, lead } in &step.hazards {
            let reached = range.start + self.done[*earlier].saturating_sub(*lead);
            if reached < range.end {
                limit = limit.min(reached - reached % schedule.item);
            }
        }
        let shift = |location: Location| {
            location.plus(done + if location.buffer == Buffer::Scratch { 0 } else { self.start })
        };
        (limit > done).then(|| Ready {
            action: match step.action {
                Action::Send { to, from } => Action::Send { to, from: shift(from) },
                Action::Receive { from, into } => Action::Receive { from, into: shift(into) },
                Action::Combine { from, with, into, counts } => {
                    Action::Combine { from, with: shift(with), into: shift(into), counts }
                }
                Action::Copy { from, into } => {
                    Action::Copy { from: shift(from), into: shift(into) }
                }
            },
            len: limit - done,
            cached: step.reread || !step.hazards.is_empty(),
        })
    }

    /// Notes that `len` of the bytes that were ready on `queue` have been done.
    #[inline]
    pub fn advance(&mut self, schedule: &Schedule, queue: usize, len: usize) {
        let pass = &schedule.passes[self.pass];
        let index = pass.queues[queue][self.heads[queue]];
        self.done[index] += len;
        if self.done[index] < pass.moves[index].len {
            return;
        }
        self.heads[queue] += 1;
        self.unfinished -= 1;
        if self.unfinished == 0 {
            let next = self.start + pass.segment;
            self.enter(schedule, self.pass + usize::from(next >= pass.span.end), next);
        }
    }
}
