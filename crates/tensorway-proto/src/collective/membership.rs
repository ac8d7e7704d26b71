//! What one rank knows of its group: who has come, who has gone, and why the group is broken.
//!
//! Every rank keeps a control link to rank 0, which passes news on to all. Once rank 0 has gone, a
//! rank opens a control link to each rank that it waits for, and news spreads along those.
//!
//! This is a state machine with no I/O. Its caller reports what arrives and what time it is, and
//! sends whatever [`Membership::poll_transmit`] gives.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Rank;
use super::notice::{Cause, Departure, Failure, Notice};
use crate::identity::Contact;

/// How long a rank has to answer a roll call before it is taken to be stopped.
pub const ROLL_CALL: Duration = Duration::from_millis(500);
/// The remedy when two groups have met under one name.
pub const UNIQUE_NAMES_HINT: &str = "groups that form at the same time need different names";
/// The most ranks that one message names.
const MAX_NAMED: usize = 8;

/// How many collectives this rank has called, started to run, and finished.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Progress {
    pub entered: u64,
    pub begun: u64,
    pub completed: u64,
}

/// A notice to send.
#[derive(Clone, Debug)]
pub struct Transmit {
    /// One rank, or else every rank that this one has a control link with.
    pub to: Option<Rank>,
    #[allow(missing_docs)]
    pub notice: Notice,
}

struct RollCall {
    overdue: Failure,
    until: Instant,
    entered: BTreeMap<Rank, u64>,
}

/// One rank's view of its group.
pub struct Membership {
    me: Rank,
    size: usize,
    /// On rank 0, those who have come, until all have.
    joined: BTreeMap<Rank, Arc<Contact>>,
    roster: Vec<Arc<Contact>>,
    welcomed: bool,
    gone: BTreeMap<Rank, Departure>,
    failure: Option<Failure>,
    roll_call: Option<RollCall>,
    outbox: VecDeque<Transmit>,
}

impl Membership {
    /// For rank `me` of `size`, before the group has formed.
    pub fn new(me: Rank, size: usize) -> Self {
        let (joined, roster, welcomed, gone, failure, roll_call, outbox) = Default::default();
        Self { me, size, joined, roster, welcomed, gone, failure, roll_call, outbox }
    }

    /// Every rank. It is empty until the group has formed.
    pub fn roster(&self) -> &[Arc<Contact>] {
        &self.roster
    }

    /// Whether rank 0 has counted this rank in.
    pub fn is_welcomed(&self) -> bool {
        self.welcomed
    }

    /// The ranks that are known to have left or died.
    pub fn gone(&self) -> &BTreeMap<Rank, Departure> {
        &self.gone
    }

    /// Why the group is broken, if it is.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// Reads `rank 2 (node-4 pid 811)`.
    pub fn name(&self, rank: Rank) -> String {
        match self.roster.get(rank.index()) {
            Some(contact) => format!("{rank} ({})", contact.name),
            None => rank.to_string(),
        }
    }

    /// Names the first few, and counts the rest.
    pub fn names(&self, ranks: impl IntoIterator<Item = Rank>) -> String {
        let mut ranks = ranks.into_iter();
        let named: Vec<_> = ranks.by_ref().take(MAX_NAMED).map(|rank| self.name(rank)).collect();
        match ranks.count() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }

    /// The next notice to send.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.outbox.pop_front()
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.roll_call.as_ref().map(|roll_call| roll_call.until)
    }

    /// On rank 0: counts a rank in, itself included. The error is the failure to tell that rank of,
    /// or `None` if the group is not forming.
    pub fn admit(
        &mut self,
        rank: Rank,
        size: usize,
        contact: Arc<Contact>,
    ) -> Result<(), Option<Failure>> {
        if self.me != Rank::COORDINATOR || !self.roster.is_empty() || self.failure.is_some() {
            return Err(None);
        }
        let is_another = |known: &&Arc<Contact>| known.id != contact.id || rank == self.me;
        let message = if let Some(first) = self.joined.get(&rank).filter(is_another) {
            let (first, second) = (&first.name, &contact.name);
            format!("{first} and {second} both claim to be {rank}; {UNIQUE_NAMES_HINT}")
        } else if size != self.size || rank.index() >= size {
            let (ours, name) = (self.size, &contact.name);
            format!("rank 0 has world_size={ours}, but {rank} ({name}) has world_size={size}")
        } else {
            self.joined.insert(rank, contact);
            if rank != self.me {
                self.send(Some(rank), Notice::Welcome);
            }
            return Ok(());
        };
        self.fail(Failure { cause: Cause::Mismatch, message, ranks: vec![rank], completed: 0 });
        Err(self.failure.clone())
    }

    /// On rank 0: whether every rank has come.
    pub fn is_full(&self) -> bool {
        self.joined.len() == self.size
    }

    /// On rank 0: forms the group, if it is full and has not failed.
    pub fn seal(&mut self) {
        if self.is_full() && self.failure.is_none() {
            self.roster = std::mem::take(&mut self.joined).into_values().collect();
            self.send(None, Notice::Roster(self.roster.clone()));
        }
    }

    /// Breaks the group on every rank, unless it is broken already.
    pub fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.send(None, Notice::Failed(failure.clone()));
            self.failure = Some(failure);
        }
    }

    /// Has rank 0 find out who is missing from a late collective, or from the forming, and then
    /// break the group.
    pub fn report_overdue(&mut self, overdue: Failure, progress: Progress, now: Instant) {
        match self.me {
            Rank::COORDINATOR => self.call_roll(overdue, progress, now),
            _ => self.send(Some(Rank::COORDINATOR), Notice::Overdue(overdue)),
        }
    }

    /// Leaves the group. Collectives that this rank has completed can still finish on the others.
    pub fn leave(&mut self, Progress { completed, .. }: Progress) {
        let departure = Departure { announced: true, completed };
        self.send(None, Notice::Gone(self.me, departure));
        if self.failure.is_none() {
            self.gone.insert(self.me, departure);
            let message = "the group has been closed".to_owned();
            let ranks = Vec::new();
            self.failure = Some(Failure { cause: Cause::Other, message, ranks, completed });
        }
    }

    /// All the news so far, for a rank that has just opened a control link to this one.
    pub fn history(&self) -> impl Iterator<Item = Notice> {
        // The failure that a closed group gives its own calls is no news for others.
        let failure = self.failure.iter().filter(|_| !self.gone.contains_key(&self.me));
        let departures = self.gone.iter().map(|(&rank, &departure)| Notice::Gone(rank, departure));
        failure.cloned().map(Notice::Failed).chain(departures)
    }

    /// Takes in a notice that has come from a rank.
    pub fn handle(&mut self, from: Rank, notice: Notice, progress: Progress, now: Instant) {
        match notice {
            Notice::Welcome => self.welcomed = true,
            Notice::Roster(roster) if roster.len() == self.size && self.roster.is_empty() => {
                self.roster = roster;
            }
            Notice::Roster(_) => {}
            Notice::Failed(failure) => self.fail(failure),
            Notice::Gone(rank, departure) => self.note_departure(rank, departure, progress),
            Notice::Overdue(overdue) => self.call_roll(overdue, progress, now),
            Notice::RollCall => {
                self.send(Some(from), Notice::Present { entered: progress.entered })
            }
            Notice::Present { entered } => {
                if let Some(roll_call) = &mut self.roll_call {
                    roll_call.entered.insert(from, entered);
                }
            }
        }
        self.handle_timeout(now);
    }

    /// Takes in that a rank's control link has closed, or that nothing listens where it was.
    pub fn handle_disconnect(&mut self, rank: Rank, progress: Progress) {
        // Until the group has formed, a rank may come again.
        if self.joined.remove(&rank).is_none() {
            let departure = Departure { announced: false, completed: u64::MAX };
            self.note_departure(rank, departure, progress);
        }
    }

    /// Ends the roll call if everyone has answered or its time is up, and says whether it has.
    pub fn handle_timeout(&mut self, now: Instant) -> bool {
        let is_over = |roll: &mut RollCall| roll.entered.len() == self.size || now >= roll.until;
        let Some(RollCall { mut overdue, entered, .. }) = self.roll_call.take_if(is_over) else {
            return false;
        };
        let completed = overdue.completed;
        let late = entered.iter().filter(|(_, count)| **count <= completed);
        let any_is_late = self.blame(&mut overdue, "not called by", late.map(|(&rank, _)| rank));
        let silent = Rank::all(self.size).filter(|rank| !entered.contains_key(rank));
        if !self.blame(&mut overdue, "not answering, as if stopped", silent) && !any_is_late {
            overdue.message += "; every rank has called it, so a link is slow or cut";
        }
        self.fail(overdue);
        true
    }

    /// Adds `ranks` to a failure, if there are any, and says whether there were.
    fn blame(&self, failure: &mut Failure, why: &str, ranks: impl Iterator<Item = Rank>) -> bool {
        let ranks: Vec<_> = ranks.collect();
        if !ranks.is_empty() {
            failure.message += &format!("; {why}: {}", self.names(ranks.iter().copied()));
        }
        failure.ranks.extend(&ranks);
        !ranks.is_empty()
    }

    fn send(&mut self, to: Option<Rank>, notice: Notice) {
        self.outbox.push_back(Transmit { to, notice });
    }

    fn note_departure(&mut self, rank: Rank, heard: Departure, progress: Progress) {
        // No rank completes a collective before every other has begun it. So a rank that is late
        // for one can tell the others that the rank which has gone did not finish it.
        let completed = heard.completed.min(progress.begun);
        let is_known = self.gone.get(&rank).is_some_and(|known| known.completed <= completed);
        if is_known || rank == self.me || !self.joined.is_empty() {
            return;
        }
        let departure = Departure { completed, ..heard };
        self.gone.insert(rank, departure);
        let forwards = self.me == Rank::COORDINATOR || self.gone.contains_key(&Rank::COORDINATOR);
        if forwards || completed < heard.completed {
            self.send(None, Notice::Gone(rank, departure));
        }
    }

    fn call_roll(&mut self, mut overdue: Failure, progress: Progress, now: Instant) {
        if self.roster.is_empty() {
            let missing = Rank::all(self.size).filter(|rank| !self.joined.contains_key(rank));
            self.blame(&mut overdue, "not joined", missing);
            self.fail(overdue);
        } else if self.roll_call.is_none() {
            let entered = [(self.me, progress.entered)].into();
            self.roll_call = Some(RollCall { overdue, until: now + ROLL_CALL, entered });
            self.send(None, Notice::RollCall);
        }
    }
}
