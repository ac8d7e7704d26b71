//! Runs a rank's [`Membership`] on its control links.
//!
//! The reactor serves those, so a rank answers whatever its program is doing.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags};
use tensorway_proto::collective::Rank;
use tensorway_proto::collective::membership::{Membership, Progress, ROLL_CALL, Transmit};
use tensorway_proto::collective::notice::{Cause, Failure, Lane, Notice};
use tensorway_proto::identity::Contact;
use tensorway_sys::fork::Fd;
use tensorway_sys::sync::{Mutex, MutexGuard};

use super::mesh::pipe::Pipe;
use super::operation::RankInfo;
use crate::link::{Handler, Handover, Link, Session};
use crate::runtime::reactor::{self, Next, Task, Waker};
use crate::runtime::wait::{Deadline, TICK};
use crate::{Error, ErrorKind, Result, Wait};

/// The other rank, and whether it has dialled to watch this one. Two ranks may watch each other.
type LinkKey = (Rank, bool);

/// The sending half of a control link. Any thread sends on it directly, so that a rank's last
/// notice is out before its process exits.
struct ControlLink {
    link: Link,
    /// Tells it from a control link that the same rank had before.
    serial: u64,
    waker: Option<Waker>,
}

impl ControlLink {
    fn send(&mut self, notice: &Notice) {
        self.link.queue(notice);
        if !self.flush() {
            self.waker.iter().for_each(Waker::wake);
        }
    }

    fn flush(&mut self) -> bool {
        // A broken control link shows when it is read, after the notices that are still in it.
        self.link.try_flush().unwrap_or(true)
    }
}

impl Drop for ControlLink {
    fn drop(&mut self) {
        self.waker.iter().for_each(Waker::wake);
    }
}

pub(super) struct State {
    pub members: Membership,
    links: BTreeMap<LinkKey, ControlLink>,
    serials: u64,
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
    pub fn peer_lost_error(&self, rank: Rank) -> Error {
        let announced = self.members.gone().get(&rank).is_some_and(|departure| departure.announced);
        let how = if announced { "has left the group" } else { "has exited" };
        let message = format!("{} {how}", self.members.name(rank));
        Error::new(ErrorKind::PeerLost, message).about_ranks([rank])
    }

    /// Adds the ranks that have exited without leaving, one of which may be the real cause.
    pub fn with_exits(&self, error: Error, except: Option<Rank>) -> Error {
        let exited = self.members.gone().iter().filter(|(_, how)| !how.announced);
        let exited = exited.map(|(&rank, _)| rank).filter(|&rank| Some(rank) != except);
        match self.members.names(exited.clone()) {
            names if names.is_empty() => error,
            names => error.noting(format_args!("; exited before: {names}")).about_ranks(exited),
        }
    }

    /// Whether `rank` could go, or fail, without this one hearing of it.
    pub fn is_unwatched(&self, rank: Rank) -> bool {
        self.members.gone().contains_key(&Rank::COORDINATOR)
            && !self.members.gone().contains_key(&rank)
            && !self.links.contains_key(&(rank, false))
    }

    /// Sends what the membership has to say.
    fn transmit(&mut self) {
        while let Some(Transmit { to, notice }) = self.members.poll_transmit() {
            let keys = to
                .map_or((Rank(0), false)..=(Rank(u32::MAX), true), |to| (to, false)..=(to, false));
            self.links.range_mut(keys).for_each(|(_, control_link)| control_link.send(&notice));
        }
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
        let (links, serials, has_given_up, arrivals, opened, is_dialling) = Default::default();
        let members = Membership::new(info.me, info.size);
        let state = State { members, links, serials, has_given_up, arrivals, opened, is_dialling };
        let (state, (changed, entered, begun, completed)) = (Mutex::new(state), Default::default());
        let (name, notifier) = (name.to_owned(), reactor::new_notifier()?);
        Ok(Arc::new(Self { info, name, state, changed, notifier, entered, begun, completed }))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn notify(&self) {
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

    /// Waits until `is_settled`. Only the driving thread may call it.
    pub fn wait(&self, deadline: &Deadline, is_settled: impl Fn(&State) -> bool) -> Result<()> {
        loop {
            self.clear_notifier();
            let mut state = self.state();
            self.check_timeout(&mut state);
            if is_settled(&state) {
                return Ok(());
            }
            drop(state);
            deadline.check()?;
            deadline.poll_for(&mut [PollFd::new(&self.notifier, PollFlags::IN)], TICK)?;
        }
    }

    /// Why the group is broken.
    pub fn error(&self) -> Error {
        let Some(Failure { cause, message, ranks, .. }) = self.state().members.failure().cloned()
        else {
            return Error::new(ErrorKind::System, "the call was dropped");
        };
        let kind = CAUSES.iter().find(|(known, _)| *known == cause).map(|&(_, kind)| kind);
        Error::new(kind.unwrap_or(ErrorKind::System), message).about_ranks(ranks)
    }

    fn failure(&self, error: &Error) -> Failure {
        let cause = CAUSES.iter().find(|(_, kind)| *kind == error.kind()).map(|&(cause, _)| cause);
        Failure {
            cause: cause.unwrap_or(Cause::Other),
            message: error.to_string(),
            ranks: error.ranks().iter().map(|&rank| Rank(rank as u32)).collect(),
            completed: self.completed.load(Ordering::Relaxed),
        }
    }

    /// Breaks the group on every rank, unless it is broken already.
    pub fn fail(&self, error: &Error) {
        let mut state = self.state();
        state.has_given_up = true;
        self.update(&mut state, |members, _| members.fail(self.failure(error)));
    }

    /// Changes the membership, sends what comes of that, and wakes the thread that drives the group.
    fn update(&self, state: &mut State, change: impl FnOnce(&mut Membership, Progress)) {
        let [entered, begun, completed] =
            [&self.entered, &self.begun, &self.completed].map(|count| count.load(Ordering::SeqCst));
        change(&mut state.members, Progress { entered, begun, completed });
        state.transmit();
        self.notify();
    }

    fn check_timeout(&self, state: &mut State) {
        if state.members.handle_timeout(Instant::now()) {
            self.update(state, |_, _| {});
        }
    }

    /// Breaks the group because a collective, or its forming, is late, and names who is missing.
    pub fn report_overdue(&self, error: Error) {
        self.update(&mut self.state(), |members, progress| {
            members.report_overdue(self.failure(&error), progress, Instant::now())
        });
        let coordinator_has_gone =
            |state: &State| state.members.gone().contains_key(&Rank::COORDINATOR);
        let _ = self.wait(&Wait::default().start(2 * ROLL_CALL), |state| {
            state.members.failure().is_some() || coordinator_has_gone(state)
        });
        let state = self.state();
        let name = state.members.name(Rank::COORDINATOR);
        let error = match coordinator_has_gone(&state) {
            true => state.with_exits(error, None),
            false => error
                .noting(format_args!("; {name} does not answer"))
                .about_ranks([Rank::COORDINATOR]),
        };
        drop(state);
        self.fail(&error);
    }

    /// Leaves the group. Collectives that this rank has completed can still finish on the others.
    pub fn leave(&self) {
        let mut state = self.state();
        state.has_given_up = true;
        self.update(&mut state, Membership::leave);
        state.links.clear();
        state.arrivals.clear();
        state.opened.clear();
    }

    /// On rank 0: counts a rank in, itself included, and gives the task that serves its control
    /// link.
    pub fn admit(
        self: &Arc<Self>,
        (rank, size): (Rank, usize),
        contact: Arc<Contact>,
        link: Option<Link>,
    ) -> Option<Box<dyn Task>> {
        let mut state = self.state();
        let task = match (state.members.admit(rank, size, contact), link) {
            (Ok(()), Some(link)) => Some(self.add_link(&mut state, (rank, false), link)),
            (Err(Some(failure)), Some(link)) => {
                ControlLink { link, serial: 0, waker: None }.send(&Notice::Failed(failure));
                None
            }
            _ => None,
        };
        self.update(&mut state, |_, _| {});
        task
    }

    /// On rank 0: forms the group, if it is full and has not failed.
    pub fn seal(&self) {
        self.update(&mut self.state(), |members, _| members.seal());
    }

    /// Tells a rank that has dialled to watch this one all the news so far, and gives the task that
    /// serves its control link.
    pub fn add_watcher(self: &Arc<Self>, rank: Rank, link: Link) -> Box<dyn Task> {
        let state = &mut *self.state();
        let task = self.add_link(state, (rank, true), link);
        if let Some(watcher) = state.links.get_mut(&(rank, true)) {
            state.members.history().for_each(|notice| watcher.send(&notice));
        }
        task
    }

    /// Gives the task that serves a control link. Release `state` before dropping that.
    pub fn add_link(
        self: &Arc<Self>,
        state: &mut State,
        key: LinkKey,
        link: Link,
    ) -> Box<dyn Task> {
        state.serials += 1;
        let (control, serial) = (Arc::downgrade(self), state.serials);
        state.links.insert(key, ControlLink { link: link.sending_half(), serial, waker: None });
        Session::task(link, NoticeHandler { control, key, serial })
    }

    pub fn note_exit(&self, state: &mut State, rank: Rank) {
        self.update(state, |members, progress| members.handle_disconnect(rank, progress));
    }
}

/// Receives the notices of one control link.
struct NoticeHandler {
    control: Weak<Control>,
    key: LinkKey,
    serial: u64,
}

impl NoticeHandler {
    /// Runs `work`, unless the group has dropped this link or replaced it.
    fn with_state<T>(&self, work: impl FnOnce(&Control, &mut State) -> T) -> Option<T> {
        let control = self.control.upgrade()?;
        let mut state = control.state();
        let is_current = state.links.get(&self.key)?.serial == self.serial;
        is_current.then(|| work(&control, &mut state))
    }
}

impl Handler for NoticeHandler {
    type Request = Notice;

    fn handle(&mut self, notice: Notice, _: &mut Link, _: &Waker) -> Result<Option<Handover>> {
        self.with_state(|control, state| {
            control.update(state, |members, progress| {
                members.handle(self.key.0, notice, progress, Instant::now())
            })
        });
        Ok(None)
    }

    /// Sends what other threads could not, and keeps the time of a roll call.
    fn send(&mut self, waker: &Waker) -> Result<Option<Next>> {
        let next = self.with_state(|control, state| {
            control.check_timeout(state);
            let Some(sender) = state.links.get_mut(&self.key) else { return Ok(Next::Done) };
            sender.waker.get_or_insert_with(|| waker.clone());
            let unsent = if sender.flush() { EventFlags::empty() } else { EventFlags::OUT };
            sender.link.wake_on(waker, EventFlags::IN | unsent)?;
            Ok(Next::Sleep(state.members.poll_timeout()))
        });
        next.unwrap_or(Ok(Next::Done)).map(Some)
    }
}

/// The session ends when the other rank hangs up.
impl Drop for NoticeHandler {
    fn drop(&mut self) {
        self.with_state(|control, state| {
            state.links.remove(&self.key);
            control.note_exit(state, self.key.0);
        });
    }
}
