//! Runs a rank's [`Membership`] on its control links.
//!
//! The reactor serves those, so a rank answers whatever its program is doing.

mod links;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use tensorway_proto::collective::Rank;
use tensorway_proto::collective::membership::{Membership, Progress, ROLL_CALL};
use tensorway_proto::collective::notice::{Cause, Failure, Lane};
use tensorway_proto::identity::GroupId;
use tensorway_sys::fork::Fd;
use tensorway_sys::sync::{Mutex, MutexGuard};

use super::mesh::pipe::Pipe;
use super::operation::RankInfo;
use crate::peer::Network;
use crate::runtime::reactor;
use crate::runtime::wait::{Deadline, TICK};
use crate::{Error, ErrorKind, Result, Wait};
use links::{ControlLink, LinkKey};

/// How long a rank that leaves waits for its relay to pass that on, and how often it looks.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(250);
const LEAVE_POLL: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct State {
    pub members: Membership,
    links: BTreeMap<LinkKey, ControlLink>,
    serials: u64,
    /// Whether this rank itself has failed or left, rather than heard of a failure.
    pub has_given_up: bool,
    has_left: bool,
    /// Channels that other ranks have opened, for the engine to collect.
    pub arrivals: Vec<(Lane, Rank, Pipe)>,
    /// The same for the channels of messages that this rank has opened, or has failed to.
    pub opened: Vec<(Rank, Result<Pipe>)>,
    /// The ranks to which a thread is opening a control link.
    dialling: BTreeSet<Rank>,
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
}

pub(super) struct Control {
    pub id: GroupId,
    pub info: RankInfo,
    name: String,
    this: Weak<Self>,
    /// Weak, since the reactor may drop this, and the network waits for the reactor when it is dropped.
    network: Weak<Network>,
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
    pub fn new(
        id: GroupId,
        info: RankInfo,
        name: &str,
        network: &Arc<Network>,
    ) -> Result<Arc<Self>> {
        let state = State { members: Membership::new(info.me, info.size), ..State::default() };
        let (changed, entered, begun, completed) = Default::default();
        let (name, notifier) = (name.to_owned(), reactor::new_notifier()?);
        let (network, state) = (Arc::downgrade(network), Mutex::new(state));
        Ok(Arc::new_cyclic(|this| {
            let this = this.clone();
            Self {
                id,
                info,
                name,
                this,
                network,
                state,
                changed,
                notifier,
                entered,
                begun,
                completed,
            }
        }))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn notify(&self) {
        self.changed.store(true, Ordering::Release);
        reactor::notify(&self.notifier);
    }

    pub fn take_changed(&self) -> bool {
        self.has_changed() && self.changed.swap(false, Ordering::Acquire)
    }

    pub fn has_changed(&self) -> bool {
        self.changed.load(Ordering::Relaxed)
    }

    /// Call after sleeping on the notifier, and before looking at the news.
    pub fn clear_notifier(&self) {
        let _ = rustix::io::read(&self.notifier, &mut [0; 8]);
    }

    /// Waits until `is_settled`. Only the driving thread may call it.
    pub fn wait(&self, deadline: &Deadline, is_settled: impl Fn(&State) -> bool) -> Result<()> {
        loop {
            self.clear_notifier();
            self.check_relay();
            if is_settled(&self.state()) {
                return Ok(());
            }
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
        change(&mut state.members, self.progress());
        self.run_commands(state);
        self.notify();
    }

    fn progress(&self) -> Progress {
        let [entered, begun, completed] =
            [&self.entered, &self.begun, &self.completed].map(|count| count.load(Ordering::SeqCst));
        Progress { entered, begun, completed }
    }

    fn check_timeout(&self, state: &mut State) {
        if state.members.handle_timeout(Instant::now()) {
            self.update(state, |_, _| {});
        }
    }

    /// See [`Membership::check_relay`].
    pub fn check_relay(&self) {
        let mut state = self.state();
        state.members.check_relay(Instant::now());
        self.run_commands(&mut state);
        self.check_timeout(&mut state);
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
        if state.has_left {
            return;
        }
        state.has_given_up = true;
        self.update(&mut state, Membership::leave);
        let started = Instant::now();
        while state.members.is_leaving() && started.elapsed() < LEAVE_TIMEOUT {
            drop(state);
            // The notifier belongs to the thread that drives the group, which this may not be.
            std::thread::sleep(LEAVE_POLL);
            state = self.state();
        }
        state.has_left = true;
        state.links.clear();
        state.arrivals.clear();
        state.opened.clear();
    }

    /// On rank 0: forms the group, if it is full and has not failed.
    pub fn seal(&self) {
        self.update(&mut self.state(), |members, _| members.seal());
    }
}
