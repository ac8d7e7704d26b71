//! What a group's ranks know of each other: who has come, who has gone, and why it is broken.
//!
//! Every rank keeps one connection, its control link, to rank 0, which passes news on to all. The
//! reactor serves the control links, so a rank answers whatever its program is doing. Once rank 0
//! has gone, a rank opens a control link to each rank that it waits for, and news spreads along
//! those.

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

use super::mesh::pipe::Pipe;
use super::operation::RankInfo;
use crate::link::Link;
use crate::runtime::reactor::{self, Next, Task, Waker};
use crate::runtime::wait::{TICK, timespec};
use crate::{Error, ErrorKind, Result};

/// How long a rank has to answer a roll call before it is taken to be stopped.
pub(super) const ROLL_CALL: Duration = Duration::from_millis(500);
pub(super) const UNIQUE_NAMES_HINT: &str = "groups that form at the same time need different names";
/// The most ranks that one message names.
const MAX_NAMED: usize = 8;

/// The other rank, and whether it has dialled to watch this one. Two ranks may watch each other.
type LinkKey = (Rank, bool);

struct ControlLink {
    link: Link,
    /// Tells it from a control link that the same rank had before.
    serial: u64,
    waker: Option<Waker>,
}

impl ControlLink {
    fn say(&mut self, notice: &Notice) {
        self.link.queue(notice);
        // A broken control link shows when it is read.
        if !self.link.try_flush().unwrap_or(true) {
            self.waker.iter().for_each(Waker::wake);
        }
    }
}

impl Drop for ControlLink {
    fn drop(&mut self) {
        self.waker.iter().for_each(Waker::wake);
    }
}

/// A rank that is no longer there.
#[derive(Clone, Copy)]
pub(super) struct Departure {
    /// Whether it announced that it was leaving.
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
    links: BTreeMap<LinkKey, ControlLink>,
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
    /// Whether a thread is opening control links.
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

    pub fn peer_lost_error(&self, rank: Rank) -> Error {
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
        self.gone.contains_key(&Rank::COORDINATOR)
            && !self.gone.contains_key(&rank)
            && !self.links.contains_key(&(rank, false))
    }

    fn tell(&mut self, rank: Rank, notice: &Notice) {
        self.links
            .get_mut(&(rank, false))
            .into_iter()
            .for_each(|control_link| control_link.say(notice));
    }

    fn tell_all(&mut self, notice: &Notice) {
        self.links.values_mut().for_each(|control_link| control_link.say(notice));
    }
}

pub(super) struct Control {
    pub info: RankInfo,
    name: String,
    state: Mutex<State>,
    /// Set, and `notifier` signalled, whenever the thread that drives the group should read the
    /// state again.
    changed: AtomicBool,
    pub notifier: Fd,
    /// Counts of this rank's collectives.
    pub entered: AtomicU64,
    pub begun: AtomicU64,
    pub completed: AtomicU64,
}

/// Reads `rank 2 of group 'trainers'`.
impl fmt::Display for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of group '{}'", self.info.me, self.name.escape_debug())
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
    pub fn new(info: RankInfo, name: &str) -> Result<Arc<Self>> {
        let (state, changed, entered, begun, completed) = Default::default();
        let (name, notifier) = (name.to_owned(), reactor::new_notifier()?);
        Ok(Arc::new(Self { info, name, state, changed, notifier, entered, begun, completed }))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn announce(&self) {
        self.changed.store(true, Ordering::Release);
        reactor::notify(&self.notifier);
    }

    pub fn take_changed(&self) -> bool {
        self.changed.load(Ordering::Relaxed) && self.changed.swap(false, Ordering::Acquire)
    }

    /// Call after sleeping on the notifier, and before looking at the news.
    pub fn clear_notifier(&self) {
        let _ = rustix::io::read(&self.notifier, &mut [0; 8]);
    }

    /// Waits until `is_settled`, for at most `longest`. Only the driving thread may call it.
    pub fn wait_until(&self, longest: Duration, is_settled: impl Fn(&State) -> bool) {
        let until = Instant::now() + longest;
        loop {
            self.clear_notifier();
            let mut state = self.state();
            self.conclude_roll_call(&mut state);
            let left = until.saturating_duration_since(Instant::now());
            if left.is_zero() || is_settled(&state) {
                return;
            }
            drop(state);
            let sleep_time = timespec(left.min(TICK));
            let _ = rustix::event::poll(
                &mut [PollFd::new(&self.notifier, PollFlags::IN)],
                Some(&sleep_time),
            );
        }
    }

    /// Why the group is broken.
    pub fn error(&self) -> Error {
        let Some(Failure { cause, message, .. }) = self.state().failure.clone() else {
            return Error::new(ErrorKind::System, "the call was dropped");
        };
        let kind = CAUSES.iter().find(|(known, _)| *known == cause).map(|&(_, kind)| kind);
        Error::new(kind.unwrap_or(ErrorKind::System), message)
    }

    fn failure(&self, error: &Error) -> Failure {
        let cause = CAUSES.iter().find(|(_, kind)| *kind == error.kind()).map(|&(cause, _)| cause);
        Failure {
            cause: cause.unwrap_or(Cause::Other),
            message: error.to_string(),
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
        match state.links.get_mut(&(Rank::COORDINATOR, false)) {
            Some(control_link) => control_link.say(&Notice::Overdue(overdue)),
            None if self.info.me == Rank::COORDINATOR => self.call_roll(&mut state, overdue),
            None => {}
        }
        drop(state);
        let coordinator_has_gone = |state: &State| state.gone.contains_key(&Rank::COORDINATOR);
        self.wait_until(2 * ROLL_CALL, |state| {
            state.failure.is_some() || coordinator_has_gone(state)
        });
        let state = self.state();
        let error = match coordinator_has_gone(&state) {
            true => state.noting_exits(error, None),
            false => {
                error.noting(format_args!("; {} does not answer", state.name(Rank::COORDINATOR)))
            }
        };
        drop(state);
        self.fail(&error);
    }

    /// Leaves the group. Collectives that this rank has completed can still finish on the others.
    pub fn leave(&self) {
        let (mut state, completed) = (self.state(), self.completed.load(Ordering::Relaxed));
        let departure = Departure { announced: true, completed };
        state.tell_all(&departure.notice(self.info.me));
        if state.failure.is_none() {
            state.gone.insert(self.info.me, departure);
        }
        let message = "the group has been closed".to_owned();
        state.failure.get_or_insert(Failure { cause: Cause::Other, message, completed });
        state.has_given_up = true;
        state.links.clear();
        state.arrivals.clear();
        state.opened.clear();
        self.announce();
    }

    /// On rank 0: counts a rank in, itself included, and gives the task that serves its control
    /// link.
    pub fn admit(
        self: &Arc<Self>,
        (rank, size): (Rank, usize),
        contact: Arc<Contact>,
        link: Option<Link>,
    ) -> Option<impl Task + use<>> {
        let mut state = self.state();
        if self.info.me != Rank::COORDINATOR || !state.roster.is_empty() || state.failure.is_some()
        {
            return None;
        }
        let twin = state
            .joined
            .get(&rank)
            .filter(|known| known.id != contact.id || rank == Rank::COORDINATOR);
        let complaint = match twin {
            Some(twin) => Some(format!(
                "{} and {} both claim to be {rank}; {UNIQUE_NAMES_HINT}",
                twin.name, contact.name
            )),
            None if size != self.info.size || rank.index() >= size => Some(format!(
                "rank 0 has world_size={}, but {rank} ({}) has world_size={size}",
                self.info.size, contact.name
            )),
            None => None,
        };
        if let Some(complaint) = complaint {
            let failure = self.failure(&Error::new(ErrorKind::Mismatch, complaint));
            if let Some(link) = link {
                ControlLink { link, serial: 0, waker: None }.say(&Notice::Failed(failure.clone()));
            }
            self.spread(&mut state, failure);
            self.announce();
            return None;
        }
        state.joined.insert(rank, contact);
        let task = link.map(|link| self.add_link(&mut state, (rank, false), link));
        state.tell(rank, &Notice::Welcome);
        self.announce();
        task
    }

    /// On rank 0: whether every rank has come.
    pub fn is_full(&self) -> bool {
        self.state().joined.len() == self.info.size
    }

    /// On rank 0: forms the group, if it is full and has not failed.
    pub fn seal(&self) {
        let mut state = self.state();
        if state.joined.len() == self.info.size && state.failure.is_none() {
            let roster: Vec<_> = std::mem::take(&mut state.joined).into_values().collect();
            state.tell_all(&Notice::Roster(roster.clone()));
            state.roster = roster;
        }
    }

    /// Tells a rank that has dialled to watch this one all the news so far, and gives the task that
    /// serves its control link.
    pub fn add_watcher(self: &Arc<Self>, rank: Rank, mut link: Link) -> impl Task + use<> {
        let mut state = self.state();
        // The failure that a closed group gives its own calls is no news for others.
        let failure = state.failure.iter().filter(|_| !state.gone.contains_key(&self.info.me));
        failure.for_each(|failure| link.queue(&Notice::Failed(failure.clone())));
        state.gone.iter().for_each(|(&rank, departure)| link.queue(&departure.notice(rank)));
        self.add_link(&mut state, (rank, true), link)
    }

    /// Gives the task that serves a control link.
    pub fn add_link(
        self: &Arc<Self>,
        state: &mut State,
        key: LinkKey,
        link: Link,
    ) -> impl Task + use<> {
        state.serials += 1;
        let (control, serial): (Weak<Self>, _) = (Arc::downgrade(self), state.serials);
        state.links.insert(key, ControlLink { link, serial, waker: None });
        move |waker: &Waker| {
            Ok(control.upgrade().map_or(Next::Done, |c| c.serve(key, serial, waker)))
        }
    }

    fn serve(&self, key @ (rank, _): LinkKey, serial: u64, waker: &Waker) -> Next {
        let mut state = self.state();
        loop {
            let Some(control_link) =
                state.links.get_mut(&key).filter(|control_link| control_link.serial == serial)
            else {
                return Next::Done;
            };
            control_link.waker.get_or_insert_with(|| waker.clone());
            let received = control_link.link.try_receive().and_then(|notice| {
                if notice.is_none() {
                    let unsent = if control_link.link.try_flush()? {
                        EventFlags::empty()
                    } else {
                        EventFlags::OUT
                    };
                    waker.wake_on(control_link.link.socket(), EventFlags::IN | unsent)?;
                }
                Ok(notice)
            });
            match received {
                Ok(Some(notice)) => self.hear(&mut state, rank, notice),
                Ok(None) => break,
                Err(_) => {
                    state.links.remove(&key);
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
            Notice::Roster(roster) if roster.len() == self.info.size && state.roster.is_empty() => {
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
        if is_known || rank == self.info.me || !state.joined.is_empty() {
            return;
        }
        let departure = Departure { completed, ..heard };
        state.gone.insert(rank, departure);
        let forwards_notices =
            self.info.me == Rank::COORDINATOR || state.gone.contains_key(&Rank::COORDINATOR);
        if forwards_notices || completed < heard.completed {
            state.tell_all(&departure.notice(rank));
        }
    }

    fn call_roll(&self, state: &mut State, mut overdue: Failure) {
        if state.roster.is_empty() {
            let missing = Rank::all(self.info.size).filter(|rank| !state.joined.contains_key(rank));
            overdue.message += &format!("; not joined: {}", state.names(missing));
            return self.spread(state, overdue);
        }
        if state.roll_call.is_none() {
            let entered = [(self.info.me, self.entered.load(Ordering::Relaxed))].into();
            state.roll_call =
                Some(RollCall { overdue, until: Instant::now() + ROLL_CALL, entered });
            state.tell_all(&Notice::RollCall);
        }
    }

    fn conclude_roll_call(&self, state: &mut State) {
        let is_over = |roll: &mut RollCall| {
            roll.entered.len() == self.info.size || Instant::now() >= roll.until
        };
        let Some(RollCall { mut overdue, entered, .. }) = state.roll_call.take_if(is_over) else {
            return;
        };
        let late = entered.iter().filter(|(_, count)| **count <= overdue.completed);
        let late = state.names(late.map(|(&rank, _)| rank));
        let silent =
            state.names(Rank::all(self.info.size).filter(|rank| !entered.contains_key(rank)));
        if !late.is_empty() {
            overdue.message += &format!("; not called by: {late}");
        }
        if !silent.is_empty() {
            overdue.message += &format!("; not answering, as if stopped: {silent}");
        }
        if late.is_empty() && silent.is_empty() {
            overdue.message += "; every rank has called it, so a link is slow or cut";
        }
        self.spread(state, overdue);
        self.announce();
    }
}
