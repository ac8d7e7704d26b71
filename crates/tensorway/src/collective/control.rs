//! What a group's ranks know of each other: who has come, who has gone, and why it is broken.
//!
//! Every rank keeps one connection, its line, to rank 0, which passes news on to all. The reactor
//! serves the lines, so a rank answers whatever its program is doing. Once rank 0 has gone, a rank
//! opens a line to each rank that it waits for, and news spreads along those.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags};
use tensorway_proto::collective::Rank;
use tensorway_proto::collective::notice::{Cause, Failure, Lane, Notice};
use tensorway_proto::identity::Contact;
use tensorway_sys::fork::Fd;
use tensorway_sys::sync::{Mutex, MutexGuard};

use super::operation::Seat;
use super::pipe::Pipe;
use crate::deadline::{TICK, timespec};
use crate::peer::Link;
use crate::reactor::{self, Next, Task, Waker};
use crate::{Error, ErrorKind, Result};

/// How long a rank has to answer a roll call before it is taken to be stopped.
pub(super) const ROLL_CALL: Duration = Duration::from_millis(500);
pub(super) const ONE_NAME_EACH: &str = "groups that form at the same time need different names";
/// The most ranks that one message names.
const MAX_NAMED: usize = 8;

/// The other rank, and whether it has dialled to watch this one. Two ranks may watch each other.
type LineKey = (Rank, bool);

struct Line {
    link: Link,
    /// Tells it from a line that the same rank had before.
    serial: u64,
    waker: Option<Waker>,
}

impl Line {
    fn say(&mut self, notice: &Notice) {
        self.link.queue(notice);
        // A broken line shows when it is read.
        if !self.link.try_flush().unwrap_or(true) {
            self.waker.iter().for_each(Waker::wake);
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.waker.iter().for_each(Waker::wake);
    }
}

/// A rank that is no longer there.
#[derive(Clone, Copy)]
pub(super) struct Departure {
    /// Whether it said goodbye.
    pub announced: bool,
    /// It cannot have taken part in any collective after this many.
    pub completed: u64,
}

impl Departure {
    fn notice(self, rank: Rank) -> Notice {
        match self.announced {
            true => Notice::Gone { rank, completed: Some(self.completed) },
            false => Notice::Exited { rank, completed: self.completed },
        }
    }
}

struct RollCall {
    overdue: Failure,
    until: Instant,
    entered: BTreeMap<Rank, u64>,
}

#[derive(Default)]
pub(super) struct State {
    lines: BTreeMap<LineKey, Line>,
    serials: u64,
    /// On rank 0, those who have come, until all have.
    joined: BTreeMap<Rank, Arc<Contact>>,
    roll_call: Option<RollCall>,
    /// Empty until the group has formed.
    pub roster: Vec<Arc<Contact>>,
    pub welcomed: bool,
    pub gone: BTreeMap<Rank, Departure>,
    pub failure: Option<Failure>,
    /// Whether this rank itself has failed or left, rather than heard of a failure.
    pub has_given_up: bool,
    /// Channels that other ranks have opened, for the engine to collect.
    pub arrivals: Vec<(Lane, Rank, Pipe)>,
    /// The same for the channels of messages that this rank has opened, or has failed to.
    pub opened: Vec<(Rank, Result<Pipe>)>,
    /// Whether a thread is opening lines.
    pub is_dialling: bool,
}

impl State {
    /// Reads `rank 2 (node-4 pid 811)`.
    pub fn name(&self, rank: Rank) -> String {
        match self.roster.get(rank.index()) {
            Some(contact) => format!("{rank} ({})", contact.name),
            None => rank.to_string(),
        }
    }

    pub fn names(&self, ranks: impl IntoIterator<Item = Rank>) -> String {
        let mut ranks = ranks.into_iter();
        let named: Vec<_> = ranks.by_ref().take(MAX_NAMED).map(|rank| self.name(rank)).collect();
        match ranks.count() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }

    pub fn obituary(&self, rank: Rank) -> Error {
        let announced = self.gone.get(&rank).is_some_and(|departure| departure.announced);
        let how = if announced { "has left the group" } else { "has exited" };
        Error::new(ErrorKind::PeerLost, format!("{} {how}", self.name(rank)))
    }

    /// Adds the ranks that have exited without leaving, one of which may be the real cause.
    pub fn noting_exits(&self, error: Error, except: Option<Rank>) -> Error {
        let exited =
            self.gone.iter().filter(|&(&rank, how)| !how.announced && Some(rank) != except);
        match self.names(exited.map(|(&rank, _)| rank)) {
            names if names.is_empty() => error,
            names => error.noting(format_args!("; exited before: {names}")),
        }
    }

    /// Whether `rank` could go, or fail, without this one hearing of it.
    pub fn is_out_of_touch(&self, rank: Rank) -> bool {
        self.gone.contains_key(&Rank::HUB)
            && !self.gone.contains_key(&rank)
            && !self.lines.contains_key(&(rank, false))
    }

    fn tell(&mut self, rank: Rank, notice: &Notice) {
        self.lines.get_mut(&(rank, false)).into_iter().for_each(|line| line.say(notice));
    }

    fn tell_all(&mut self, notice: &Notice) {
        self.lines.values_mut().for_each(|line| line.say(notice));
    }
}

pub(super) struct Control {
    pub seat: Seat,
    name: String,
    state: Mutex<State>,
    /// Set, and `bell` rung, whenever the thread that drives the group should look up.
    news: AtomicBool,
    pub bell: Fd,
    /// Counts of this rank's collectives.
    pub entered: AtomicU64,
    pub begun: AtomicU64,
    pub completed: AtomicU64,
}

/// Reads `rank 2 of group 'trainers'`.
impl fmt::Display for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of group '{}'", self.seat.me, self.name.escape_debug())
    }
}

const CAUSES: [(Cause, ErrorKind); 5] = [
    (Cause::PeerLost, ErrorKind::PeerLost),
    (Cause::Unreachable, ErrorKind::Unreachable),
    (Cause::Deadline, ErrorKind::Deadline),
    (Cause::Capacity, ErrorKind::Capacity),
    (Cause::Mismatch, ErrorKind::Mismatch),
];

impl Control {
    pub fn new(seat: Seat, name: &str) -> Result<Arc<Self>> {
        let (state, news, entered, begun, completed) = Default::default();
        let (name, bell) = (name.to_owned(), reactor::new_bell()?);
        Ok(Arc::new(Self { seat, name, state, news, bell, entered, begun, completed }))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn announce(&self) {
        self.news.store(true, Ordering::Release);
        reactor::ring(&self.bell);
    }

    pub fn take_news(&self) -> bool {
        self.news.load(Ordering::Relaxed) && self.news.swap(false, Ordering::Acquire)
    }

    /// Call after sleeping on the bell, and before looking at the news.
    pub fn silence_bell(&self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }

    /// Waits until `is_settled`, for at most `longest`. Only the driving thread may call it.
    pub fn wait_until(&self, longest: Duration, is_settled: impl Fn(&State) -> bool) {
        let until = Instant::now() + longest;
        loop {
            self.silence_bell();
            let mut state = self.state();
            self.conclude_roll_call(&mut state);
            let left = until.saturating_duration_since(Instant::now());
            if left.is_zero() || is_settled(&state) {
                return;
            }
            drop(state);
            let nap = timespec(left.min(TICK));
            let _ = rustix::event::poll(&mut [PollFd::new(&self.bell, PollFlags::IN)], Some(&nap));
        }
    }

    /// Why the group is broken.
    pub fn error(&self) -> Error {
        let Some(Failure { cause, story, .. }) = self.state().failure.clone() else {
            return Error::new(ErrorKind::System, "the call was dropped");
        };
        let kind = CAUSES.iter().find(|(known, _)| *known == cause).map(|&(_, kind)| kind);
        Error::new(kind.unwrap_or(ErrorKind::System), story)
    }

    fn failure(&self, error: &Error) -> Failure {
        let cause = CAUSES.iter().find(|(_, kind)| *kind == error.kind()).map(|&(cause, _)| cause);
        Failure {
            cause: cause.unwrap_or(Cause::Other),
            story: error.to_string(),
            completed: self.completed.load(Ordering::Relaxed),
        }
    }

    /// Breaks the group on every rank, unless it is broken already.
    pub fn fail(&self, error: &Error) {
        let mut state = self.state();
        state.has_given_up = true;
        self.spread(&mut state, self.failure(error));
        self.announce();
    }

    fn spread(&self, state: &mut State, failure: Failure) {
        if state.failure.is_none() {
            state.tell_all(&Notice::Failed(failure.clone()));
            state.failure = Some(failure);
        }
    }

    /// Breaks the group because a collective, or its forming, is late, and names who is missing.
    pub fn report_overdue(&self, error: Error) {
        let (mut state, overdue) = (self.state(), self.failure(&error));
        match state.lines.get_mut(&(Rank::HUB, false)) {
            Some(line) => line.say(&Notice::Overdue(overdue)),
            None if self.seat.me == Rank::HUB => self.call_roll(&mut state, overdue),
            None => {}
        }
        drop(state);
        let hub_has_gone = |state: &State| state.gone.contains_key(&Rank::HUB);
        self.wait_until(2 * ROLL_CALL, |state| state.failure.is_some() || hub_has_gone(state));
        let state = self.state();
        let error = match hub_has_gone(&state) {
            true => state.noting_exits(error, None),
            false => error.noting(format_args!("; {} does not answer", state.name(Rank::HUB))),
        };
        drop(state);
        self.fail(&error);
    }

    /// Says goodbye. Collectives that this rank has completed can still finish on the others.
    pub fn leave(&self) {
        let (mut state, completed) = (self.state(), self.completed.load(Ordering::Relaxed));
        let departure = Departure { announced: true, completed };
        state.tell_all(&departure.notice(self.seat.me));
        if state.failure.is_none() {
            state.gone.insert(self.seat.me, departure);
        }
        let story = "the group has been closed".to_owned();
        state.failure.get_or_insert(Failure { cause: Cause::Other, story, completed });
        state.has_given_up = true;
        state.lines.clear();
        state.arrivals.clear();
        state.opened.clear();
        self.announce();
    }

    /// On rank 0: counts a rank in, itself included, and gives the task that serves its line.
    pub fn admit(
        self: &Arc<Self>,
        (rank, size): (Rank, usize),
        contact: Arc<Contact>,
        link: Option<Link>,
    ) -> Option<impl Task + use<>> {
        let mut state = self.state();
        if self.seat.me != Rank::HUB || !state.roster.is_empty() || state.failure.is_some() {
            return None;
        }
        let twin =
            state.joined.get(&rank).filter(|known| known.id != contact.id || rank == Rank::HUB);
        let complaint = match twin {
            Some(twin) => Some(format!(
                "{} and {} both claim to be {rank}; {ONE_NAME_EACH}",
                twin.name, contact.name
            )),
            None if size != self.seat.size || rank.index() >= size => Some(format!(
                "rank 0 has world_size={}, but {rank} ({}) has world_size={size}",
                self.seat.size, contact.name
            )),
            None => None,
        };
        if let Some(complaint) = complaint {
            let failure = self.failure(&Error::new(ErrorKind::Mismatch, complaint));
            if let Some(link) = link {
                Line { link, serial: 0, waker: None }.say(&Notice::Failed(failure.clone()));
            }
            self.spread(&mut state, failure);
            self.announce();
            return None;
        }
        state.joined.insert(rank, contact);
        let task = link.map(|link| self.add_line(&mut state, (rank, false), link));
        state.tell(rank, &Notice::Welcome);
        self.announce();
        task
    }

    /// On rank 0: whether every rank has come.
    pub fn is_full(&self) -> bool {
        self.state().joined.len() == self.seat.size
    }

    /// On rank 0: forms the group, if it is full and has not failed.
    pub fn seal(&self) {
        let mut state = self.state();
        if state.joined.len() == self.seat.size && state.failure.is_none() {
            let roster: Vec<_> = std::mem::take(&mut state.joined).into_values().collect();
            state.tell_all(&Notice::Roster(roster.clone()));
            state.roster = roster;
        }
    }

    /// Tells a rank that has dialled to watch this one all the news so far, and gives the task that
    /// serves its line.
    pub fn add_watcher(self: &Arc<Self>, rank: Rank, mut link: Link) -> impl Task + use<> {
        let mut state = self.state();
        // The failure that a closed group gives its own calls is no news for others.
        let failure = state.failure.iter().filter(|_| !state.gone.contains_key(&self.seat.me));
        failure.for_each(|failure| link.queue(&Notice::Failed(failure.clone())));
        state.gone.iter().for_each(|(&rank, departure)| link.queue(&departure.notice(rank)));
        self.add_line(&mut state, (rank, true), link)
    }

    /// Gives the task that serves a line.
    pub fn add_line(
        self: &Arc<Self>,
        state: &mut State,
        key: LineKey,
        link: Link,
    ) -> impl Task + use<> {
        state.serials += 1;
        let (control, serial): (Weak<Self>, _) = (Arc::downgrade(self), state.serials);
        state.lines.insert(key, Line { link, serial, waker: None });
        move |waker: &Waker| {
            Ok(control.upgrade().map_or(Next::Done, |c| c.serve(key, serial, waker)))
        }
    }

    fn serve(&self, key @ (rank, _): LineKey, serial: u64, waker: &Waker) -> Next {
        let mut state = self.state();
        loop {
            let Some(line) = state.lines.get_mut(&key).filter(|line| line.serial == serial) else {
                return Next::Done;
            };
            line.waker.get_or_insert_with(|| waker.clone());
            let received = line.link.try_receive().and_then(|notice| {
                if notice.is_none() {
                    let unsent =
                        if line.link.try_flush()? { EventFlags::empty() } else { EventFlags::OUT };
                    waker.wake_on(line.link.socket(), EventFlags::IN | unsent)?;
                }
                Ok(notice)
            });
            match received {
                Ok(Some(notice)) => self.hear(&mut state, rank, notice),
                Ok(None) => break,
                Err(_) => {
                    state.lines.remove(&key);
                    // Until the group has formed, a rank may come again.
                    if state.joined.remove(&rank).is_none() {
                        self.note_exit(&mut state, rank);
                    }
                }
            }
        }
        self.conclude_roll_call(&mut state);
        Next::Sleep(state.roll_call.as_ref().map(|roll_call| roll_call.until))
    }

    fn hear(&self, state: &mut State, from: Rank, notice: Notice) {
        match notice {
            Notice::Welcome => state.welcomed = true,
            Notice::Roster(roster) if roster.len() == self.seat.size && state.roster.is_empty() => {
                state.roster = roster;
            }
            Notice::Roster(_) => {}
            Notice::Failed(failure) => self.spread(state, failure),
            Notice::Gone { rank, completed } => {
                let (announced, completed) = (completed.is_some(), completed.unwrap_or(u64::MAX));
                self.note_departure(state, rank, Departure { announced, completed });
            }
            Notice::Exited { rank, completed } => {
                self.note_departure(state, rank, Departure { announced: false, completed });
            }
            Notice::Overdue(overdue) => self.call_roll(state, overdue),
            Notice::RollCall => {
                let present = Notice::Present { entered: self.entered.load(Ordering::Relaxed) };
                state.tell(from, &present);
            }
            Notice::Present { entered } => {
                state.roll_call.iter_mut().for_each(|roll| _ = roll.entered.insert(from, entered));
            }
        }
        self.announce();
    }

    pub fn note_exit(&self, state: &mut State, rank: Rank) {
        self.hear(state, rank, Notice::Gone { rank, completed: None });
    }

    fn note_departure(&self, state: &mut State, rank: Rank, heard: Departure) {
        // No rank completes a collective before every other has begun it. So a rank that is late
        // for one can tell the others that the rank which has gone did not finish it.
        let completed = heard.completed.min(self.begun.load(Ordering::SeqCst));
        let is_known = state.gone.get(&rank).is_some_and(|known| known.completed <= completed);
        if is_known || rank == self.seat.me || !state.joined.is_empty() {
            return;
        }
        let departure = Departure { completed, ..heard };
        state.gone.insert(rank, departure);
        let passes_news_on = self.seat.me == Rank::HUB || state.gone.contains_key(&Rank::HUB);
        if passes_news_on || completed < heard.completed {
            state.tell_all(&departure.notice(rank));
        }
    }

    fn call_roll(&self, state: &mut State, mut overdue: Failure) {
        if state.roster.is_empty() {
            let missing = Rank::all(self.seat.size).filter(|rank| !state.joined.contains_key(rank));
            overdue.story += &format!("; not joined: {}", state.names(missing));
            return self.spread(state, overdue);
        }
        if state.roll_call.is_none() {
            let entered = [(self.seat.me, self.entered.load(Ordering::Relaxed))].into();
            state.roll_call =
                Some(RollCall { overdue, until: Instant::now() + ROLL_CALL, entered });
            state.tell_all(&Notice::RollCall);
        }
    }

    fn conclude_roll_call(&self, state: &mut State) {
        let is_over = |roll: &mut RollCall| {
            roll.entered.len() == self.seat.size || Instant::now() >= roll.until
        };
        let Some(RollCall { mut overdue, entered, .. }) = state.roll_call.take_if(is_over) else {
            return;
        };
        let late = entered.iter().filter(|(_, count)| **count <= overdue.completed);
        let late = state.names(late.map(|(&rank, _)| rank));
        let silent =
            state.names(Rank::all(self.seat.size).filter(|rank| !entered.contains_key(rank)));
        if !late.is_empty() {
            overdue.story += &format!("; not called by: {late}");
        }
        if !silent.is_empty() {
            overdue.story += &format!("; not answering, as if stopped: {silent}");
        }
        if late.is_empty() && silent.is_empty() {
            overdue.story += "; every rank has called it, so a link is slow or cut";
        }
        self.spread(state, overdue);
        self.announce();
    }
}
