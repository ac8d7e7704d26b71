//! The two ends of a call that is under way: the engine's job, and the caller's handle on it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::call::{Call, Summary};
use tensorway_sys::fork::ProcessLocal;
use tensorway_sys::sync::{Condvar, Mutex};

use super::control::Control;
use super::offload::{Offload, OffloadResult};
use super::operation::Task;
use crate::runtime::wait::{Attempt, Deadline, FOREVER, TICK, spin_then_sleep};
use crate::{Error, ErrorKind, Result, Wait};

/// About the time that another thread takes to wake and run a small collective.
const SPIN_TIME: Duration = Duration::from_micros(100);

/// What a call is, for errors.
#[derive(Clone, Copy)]
pub(super) enum CallName {
    Collective(Call),
    Send(Summary, Rank, i64),
    Receive(Summary, Option<Rank>, i64),
}

impl fmt::Display for CallName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(call) => call.fmt(f),
            Self::Send(summary, to, tag) => write!(f, "send({summary}, tag={tag}) to {to}"),
            Self::Receive(summary, None, tag) => {
                write!(f, "recv({summary}, tag={tag}) from any rank")
            }
            Self::Receive(summary, Some(from), tag) => {
                write!(f, "recv({summary}, tag={tag}) from {from}")
            }
        }
    }
}

pub(super) struct Outcome {
    name: CallName,
    /// A call that failed without an error of its own has the group's.
    end: OnceLock<Result<Option<Rank>, Option<Box<Error>>>>,
    /// How many threads wait for it with no limit of their own, and since when.
    waiters: Mutex<Option<(usize, Instant)>>,
    touched: AtomicBool,
    is_cancelled: AtomicBool,
    has_sleeper: Mutex<bool>,
    ended: Condvar,
    /// If the caller has offered to carry it out.
    pub offload: Option<Offload>,
}

impl Outcome {
    pub fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }

    /// Waits for the end, unless `deadline` stops that first.
    pub fn wait(&self, deadline: Option<&Deadline>) -> Result<()> {
        self.wait_until(deadline, || self.has_ended())
    }

    /// Has a message end as if its time were up. False for a collective, which cannot end alone.
    pub fn cancel(&self) -> bool {
        let is_message = !matches!(self.name, CallName::Collective(_));
        self.is_cancelled.store(is_message, Ordering::Relaxed);
        is_message
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    pub fn grant_turn(&self) {
        if self.offload.as_ref().is_some_and(Offload::grant) {
            self.wake();
        }
    }

    fn wake(&self) {
        if *self.has_sleeper.lock() {
            self.ended.notify_all();
        }
    }

    fn wait_until(&self, deadline: Option<&Deadline>, is_over: impl Fn() -> bool) -> Result<()> {
        let attempt = |_: &mut ()| match is_over() {
            true => Ok(Attempt::Done(())),
            false => deadline.map_or(Ok(()), Deadline::check).map(|()| Attempt::Blocked),
        };
        spin_then_sleep(SPIN_TIME, &mut (), attempt, |_| {
            let sleep_time = deadline.map_or(TICK, |deadline| deadline.left().min(TICK));
            let mut has_sleeper = self.has_sleeper.lock();
            *has_sleeper = true;
            drop(self.ended.wait_while(has_sleeper, sleep_time, |_| !is_over()));
            deadline.into_iter().filter(|_| !is_over()).for_each(Deadline::note_stall);
            Ok(None)
        })
    }

    fn count_waiter(&self, change: isize) {
        let mut waiters = self.waiters.lock();
        let (count, since) = waiters.unwrap_or_else(|| (0, Instant::now()));
        *waiters =
            Some((count.saturating_add_signed(change), since)).filter(|&(count, _)| count > 0);
    }

    /// Call once it has ended.
    pub fn result(&self, control: &Control) -> Result<Option<usize>> {
        let error = match self.end.get() {
            Some(Ok(sender)) => return Ok(sender.map(Rank::index)),
            Some(Err(Some(error))) => {
                // The program did need a rank that has died, and other ranks may be waiting for
                // this one. A rank that has left in good order concerns only those who ask for it.
                let has_died = || control.state().members.gone().values().any(|how| !how.announced);
                if error.kind() == ErrorKind::PeerLost && has_died() {
                    control.fail(error);
                }
                Error::clone(error)
            }
            _ => control.error(),
        };
        let error = error.during(format_args!("{} on {control}", self.name));
        Err(if self.touched.load(Ordering::Relaxed) { error.with_touched(true) } else { error })
    }
}

/// Dropping a job fails it.
pub(super) struct Job {
    pub outcome: Arc<Outcome>,
    pub timeout: Duration,
    /// `None` if the timeout counts only while a thread waits for the call.
    due: Option<Instant>,
}

impl Job {
    pub fn new(
        task: &Task,
        timeout: Duration,
        due: Option<Instant>,
        offload: Option<Offload>,
    ) -> Self {
        let name = match task {
            Task::Collective(collective) => CallName::Collective(collective.call),
            Task::Send(to, message) => CallName::Send(message.summary, *to, message.tag),
            Task::Receive(from, message) => CallName::Receive(message.summary, *from, message.tag),
        };
        let (end, waiters, touched, is_cancelled, has_sleeper, ended) = Default::default();
        let outcome = Arc::new(Outcome {
            name,
            end,
            waiters,
            touched,
            is_cancelled,
            has_sleeper,
            ended,
            offload,
        });
        Self { outcome, timeout, due }
    }

    /// For a call whose caller waits for it.
    pub fn blocking(task: &Task, deadline: &Deadline) -> Self {
        let (timeout, due) = deadline.limits();
        Self::new(task, timeout, Some(due), None)
    }

    /// How much time the call has left.
    pub fn left(&self, now: Instant) -> Duration {
        if self.outcome.is_cancelled() {
            return Duration::ZERO;
        }
        let waited_for = || self.outcome.waiters.lock().map(|(_, since)| since + self.timeout);
        self.due.or_else(waited_for).map_or(FOREVER, |due| due.saturating_duration_since(now))
    }

    pub fn name(&self) -> CallName {
        self.outcome.name
    }

    /// Notes that the output may have been written.
    pub fn touch(&self) {
        self.outcome.touched.store(true, Ordering::Relaxed);
    }

    pub fn succeed(self, sender: Option<Rank>) {
        let _ = self.outcome.end.set(Ok(sender));
    }

    /// Fails this call alone.
    pub fn fail(self, error: Error) {
        let _ = self.outcome.end.set(Err(Some(Box::new(error))));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.outcome.end.set(Err(None));
        self.outcome.wake();
    }
}

/// A call that [runs in the background](crate::Group::start). Dropping this does not stop it.
pub struct Work(ProcessLocal<(Arc<Outcome>, Arc<Control>)>);

impl Work {
    pub(super) fn new(outcome: Arc<Outcome>, control: Arc<Control>) -> Self {
        Self(ProcessLocal::new((outcome, control)))
    }

    /// Whether the call has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.0.0.has_ended()
    }

    /// For a call that was [offered](crate::Group::offer): waits until it is the caller's turn, and
    /// says so, or until the call has ended without that.
    #[doc(hidden)]
    pub fn wait_for_turn(&self) -> bool {
        let outcome = &self.0.0;
        let has_come = || outcome.offload.as_ref().is_some_and(Offload::has_come);
        let _ = outcome.wait_until(None, || outcome.has_ended() || has_come());
        !outcome.has_ended()
    }

    /// Lets the group go on.
    #[doc(hidden)]
    pub fn end_turn(&self, result: OffloadResult) {
        let (outcome, control) = &*self.0;
        outcome.offload.iter().for_each(|offload| _ = offload.result.set(result.clone()));
        control.notify();
    }

    /// Waits for the call, and gives what [`Group::run`](crate::Group::run) would. If `wait`
    /// runs out first, the call goes on. By default only the call's own time limits the wait.
    pub fn wait(&self, wait: Wait) -> Result<Option<usize>> {
        if self.0.is_inherited() {
            return Err(Error::new(ErrorKind::Config, "this call belongs to the parent process"));
        }
        let (outcome, control) = &*self.0;
        let deadline = wait.start(FOREVER);
        let waiter = isize::from(deadline.limits().0 == FOREVER);
        outcome.count_waiter(waiter);
        let waited = outcome.wait(Some(&deadline));
        outcome.count_waiter(-waiter);
        waited.map_err(|error| {
            error.during(format_args!("wait for {} on {control}", outcome.name))
        })?;
        outcome.result(control)
    }
}
