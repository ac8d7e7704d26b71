//! Drives a rank's calls, one collective after another and tagged messages beside them, and
//! decides when and why they fail.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use tensorway_proto::collective::Rank;
use tensorway_proto::collective::notice::Lane;
use tensorway_proto::collective::topology::Topology;
use tensorway_proto::identity::GroupId;

use super::control::{Control, State};
use super::mesh::{Mesh, host_key};
use super::messages::Messages;
use super::operation::{Collective, Task};
use super::pipe::Trouble;
use super::run::{Run, Runner};
use super::work::{Job, Title};
use crate::deadline::{Deadline, TICK, timespec};
use crate::{Error, ErrorKind, Node, Result, Wait};

/// How long a call may stand still after bad news that need not concern it: a rank may exit, or
/// fail in its next call, while slower ranks are finishing this one.
const GRACE: Duration = Duration::from_millis(500);
/// How long to wait to hear why a channel has closed. Its rank may only be passing a failure on.
const INQUEST: Duration = Duration::from_millis(500);
/// About a round trip on a fast network.
const MIN_PATIENCE: Duration = Duration::from_micros(50);

pub(super) struct Engine {
    control: Arc<Control>,
    mesh: Mesh,
    runner: Runner,
    running: Option<(Run, Job)>,
    queued: VecDeque<(Collective, Job)>,
    messages: Messages,
    /// Whether any rank has gone or failed, so that each call has to be looked into.
    is_uneasy: bool,
    is_broken: bool,
}

/// The thread that drives the engine, if it is a caller's.
pub(super) struct Caller<'a> {
    pub deadline: &'a Deadline,
    pub has_ended: &'a dyn Fn() -> bool,
}

impl Engine {
    pub fn new(node: Arc<Node>, id: GroupId, control: Arc<Control>) -> Self {
        let me = control.seat.me;
        let topology =
            Topology::new(control.state().roster.iter().map(|contact| host_key(contact)));
        let neighbours = topology.neighbours(me).len();
        Self {
            mesh: Mesh::new(node, id, control.clone(), neighbours),
            control,
            runner: Runner::new(me, topology),
            running: None,
            queued: VecDeque::new(),
            messages: Messages::new(me),
            is_uneasy: false,
            is_broken: false,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.running.is_some() || !self.queued.is_empty() || self.messages.is_busy()
    }

    pub fn add(&mut self, task: Task, job: Job) {
        if self.is_broken {
            return;
        }
        match task {
            Task::Collective(collective) => self.queued.push_back((collective, job)),
            Task::Send(to, message) => {
                self.messages.send(to, message, job);
                self.check_receiver(to);
            }
            Task::Receive(from, message) => {
                if self.control.state().failure.is_some() {
                    return;
                }
                if let Err(trouble) = self.messages.receive(from, message, job) {
                    self.give_up(trouble);
                }
            }
        }
    }

    /// A small message needs no receiver, so it would seem to reach one that has gone.
    fn check_receiver(&mut self, to: Rank) {
        let state = self.control.state();
        let gone = state.gone.contains_key(&to).then(|| state.obituary(to));
        let is_broken = state.failure.is_some();
        drop(state);
        if is_broken || gone.is_some() {
            self.give_up(gone.unwrap_or_else(|| self.control.error()).into());
        }
    }

    /// Runs until the caller's own call has ended, or else until all have. `collect` adds the
    /// calls that other threads have made.
    pub fn drive(&mut self, caller: Option<Caller<'_>>, collect: &dyn Fn(&mut Self)) {
        if let Err(trouble) = self.try_drive(caller.as_ref(), collect) {
            self.give_up(trouble);
        }
    }

    fn try_drive(
        &mut self,
        caller: Option<&Caller<'_>>,
        collect: &dyn Fn(&mut Self),
    ) -> Result<(), Trouble> {
        let has_ended = |this: &Self| caller.map_or(!this.is_busy(), |caller| (caller.has_ended)());
        // When anything last moved, and when the deadlines and the peers were last looked at.
        let (mut moved_at, mut checked_at) = (None, None);
        loop {
            if self.control.take_news() {
                collect(self);
                self.read_news()?;
            }
            let moved = match self.step() {
                Err(Trouble::Unopened(lane, to)) => self.open(lane, to, caller).map(|()| true)?,
                moved => moved?,
            };
            if has_ended(self) {
                return Ok(());
            }
            let now = Instant::now();
            if moved {
                moved_at = None;
            }
            let still_for = now - *moved_at.get_or_insert(now);
            let is_idle = still_for >= MIN_PATIENCE && still_for >= self.mesh.patience()
                || !self.mesh.pace.spin(now, still_for);
            if is_idle || now - *checked_at.get_or_insert(now) >= TICK {
                checked_at = Some(now);
                let left = self.check(caller, now, still_for)?;
                // Even with no time to sleep, getting ready for it finds the peers that have died.
                self.sleep(if is_idle { left.min(TICK) } else { Duration::ZERO })?;
            }
        }
    }

    fn step(&mut self) -> Result<bool, Trouble> {
        let mut moved = self.messages.is_busy() && self.messages.step(&mut self.mesh)?;
        if self.running.is_none()
            && let Some((collective, job)) = self.queued.pop_front()
        {
            self.running = Some((self.runner.begin(collective, &job), job));
            self.control.begun.fetch_add(1, Ordering::SeqCst);
            if self.is_uneasy {
                self.read_news()?;
            }
        }
        let Some((run, job)) = &mut self.running else { return Ok(moved) };
        moved |= self.runner.step(run, job, &mut self.mesh)?;
        if let Some((run, job)) = self.running.take_if(|(run, _)| self.runner.is_finished(run)) {
            drop(run);
            self.control.completed.fetch_add(1, Ordering::Relaxed);
            job.succeed(None);
            moved = true;
        }
        Ok(moved)
    }

    fn open(&mut self, lane: Lane, to: Rank, caller: Option<&Caller<'_>>) -> Result<(), Trouble> {
        let (control, started) = (self.control.clone(), Instant::now());
        let is_hopeless = move || {
            let state = control.state();
            started.elapsed() >= GRACE && (state.failure.is_some() || state.first_dead().is_some())
        };
        let wait = caller.map_or_else(Wait::default, |caller| caller.deadline.interrupt());
        let due = self.jobs().map(|(_, job)| job.due).min().unwrap_or(started);
        let deadline = wait.or_interrupt(is_hopeless).start(due.saturating_duration_since(started));
        self.mesh.open(lane, to, &deadline).map_err(|error| Trouble::Link(to, error))
    }

    fn jobs(&self) -> impl Iterator<Item = (Option<Rank>, &Job)> {
        let running = self.running.iter().map(|(_, job)| job);
        let collectives = running.chain(self.queued.iter().map(|(_, job)| job));
        collectives.map(|job| (None, job)).chain(self.messages.jobs())
    }

    /// Fails if the running collective cannot finish, whatever is still on its way.
    fn read_news(&mut self) -> Result<()> {
        self.mesh.collect();
        let state = self.control.state();
        self.is_uneasy = state.failure.is_some() || !state.gone.is_empty();
        let (has_given_up, doomed) = (state.has_given_up, self.doom(&state));
        drop(state);
        match doomed {
            _ if has_given_up => Err(self.control.error()),
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    fn doom(&self, state: &State) -> Option<Error> {
        let index =
            self.running.as_ref().map(|_| self.control.completed.load(Ordering::Relaxed))?;
        if let Some(failure) = state.failure.as_ref().filter(|failure| failure.completed <= index) {
            return Some(Error::new(ErrorKind::System, &failure.story));
        }
        let missing = state.gone.iter().filter(|(_, departure)| departure.completed <= index);
        let (&rank, _) = missing.min_by_key(|(_, departure)| departure.announced)?;
        Some(state.obituary(rank))
    }

    /// Looks for a reason to stop, and gives the time until the next deadline.
    fn check(
        &mut self,
        caller: Option<&Caller<'_>>,
        now: Instant,
        still_for: Duration,
    ) -> Result<Duration> {
        if let Some(caller) = caller {
            caller.deadline.check_interrupt().map_err(|_| interruption(&self.control))?;
        }
        // A peer may have finished and exited while this rank waits only for its own device.
        let awaits_device = self.running.as_ref().is_some_and(|(run, _)| run.awaited().is_some());
        if self.is_uneasy && still_for >= GRACE && !awaits_device {
            self.suspect()?;
        }
        let Some((_, job)) = self.jobs().min_by_key(|(_, job)| job.due) else { return Ok(TICK) };
        if job.due <= now {
            return Err(self.overdue());
        }
        Ok(job.due - now)
    }

    /// Fails if the bad news explains why nothing moves.
    fn suspect(&mut self) -> Result<()> {
        let needed: Vec<_> = self.messages.jobs().map(|(rank, _)| rank).collect();
        let state = self.control.state();
        if let Some(failure) = &state.failure {
            return Err(Error::new(ErrorKind::System, &failure.story));
        }
        // What a rank sent before it left is still to come, unless its channel has ended.
        let mut is_spent = |rank: Rank| {
            state.gone.contains_key(&rank)
                && self.mesh.inlet(Lane::Messages, rank).is_none_or(|inlet| inlet.has_ended())
        };
        let others = Rank::all(self.control.seat.size).filter(|&rank| rank != self.control.seat.me);
        let lost = needed.into_iter().find_map(|rank| match rank {
            Some(rank) => is_spent(rank).then_some(rank),
            None => others.clone().next().filter(|_| others.clone().all(&mut is_spent)),
        });
        state.first_dead().or(lost).map_or(Ok(()), |rank| Err(state.obituary(rank)))
    }

    /// Breaks the group for the call whose time is up.
    fn overdue(&self) -> Error {
        let Some((peer, job)) = self.jobs().min_by_key(|(_, job)| job.due) else {
            return self.control.error();
        };
        let (me, title) = (self.control.seat.me, job.title());
        let mut story = format!("{me} timed out after {:.1?} in {title}", job.timeout);
        if let Some(device) = self.running.as_ref().and_then(|(run, _)| run.awaited()) {
            story += &format!(", with work still queued on {device}");
        }
        let error = Error::new(ErrorKind::Deadline, story);
        if let Title::Collective(_) = title {
            self.control.report_overdue(error.clone());
        }
        let awaited = |peer| match peer == me {
            true => "earlier work on its own device".to_owned(),
            false => self.control.state().name(peer),
        };
        match peer.map(awaited) {
            Some(peer) => error.noting(format_args!("; it was waiting for {peer}")),
            None => error,
        }
    }

    fn sleep(&mut self, longest: Duration) -> Result<()> {
        let in_use = [self.running.is_some(), self.messages.is_busy()];
        let Some(alarms) = self.mesh.prepare_to_sleep(in_use) else { return Ok(()) };
        let mut fds = vec![PollFd::new(&self.control.bell, PollFlags::IN)];
        fds.extend(alarms.into_iter().map(|(fd, events)| PollFd::from_borrowed_fd(fd, events)));
        match rustix::event::poll(&mut fds, Some(&timespec(longest))) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if !fds[0].revents().is_empty() {
            self.control.silence_bell();
        }
        Ok(())
    }

    /// Breaks the group, fails every call, and closes the channels.
    pub fn give_up(&mut self, trouble: Trouble) {
        let error = match trouble {
            Trouble::Link(rank, error) => self.blame(rank, error),
            Trouble::Unopened(..) => unreachable!("the driver opens channels"),
            Trouble::Other(error) => error,
        };
        self.control.fail(&error);
        self.is_broken = true;
        if let Some((run, job)) = self.running.take() {
            if run.touched {
                job.touch();
            }
            // No device may be writing when the caller hears of it.
            drop(run);
        }
        self.queued.clear();
        self.messages = Messages::new(self.control.seat.me);
        self.mesh.close();
    }

    /// Why the channel to or from `rank` has failed.
    fn blame(&self, rank: Rank, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Deadline => return self.overdue(),
            ErrorKind::PeerLost => self.control.wait_until(INQUEST, |state| {
                let has_gone = |rank| state.gone.contains_key(&rank);
                state.failure.is_some() || has_gone(rank) || has_gone(Rank::HUB)
            }),
            _ => {}
        }
        let state = self.control.state();
        let gone = state.first_dead().or(state.gone.contains_key(&rank).then_some(rank));
        self.doom(&state).or(gone.map(|rank| state.obituary(rank))).unwrap_or_else(|| {
            if error.kind() == ErrorKind::Interrupted {
                return interruption(&self.control);
            }
            error.during(format_args!("between {} and {}", self.control.seat.me, state.name(rank)))
        })
    }
}

/// What the other ranks hear when this one's caller is interrupted.
pub(super) fn interruption(control: &Control) -> Error {
    Error::new(ErrorKind::PeerLost, format!("{} was interrupted", control.seat.me))
}
