//! The two ends of a call that is under way: the engine's job, and the caller's handle on it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::call::{Call, Summary};
use tensorway_sys::fork::Local;
use tensorway_sys::sync::{Condvar, Mutex};

use super::control::Control;
use super::operation::Task;
use super::turn::{Turn, Verdict};
use crate::deadline::{Deadline, FOR_EVER, Spin, TICK};
use crate::{Error, ErrorKind, Result, Wait};

/// About the time that another thread takes to wake and run a small collective.
const PATIENCE: Duration = Duration::from_micros(100);

/// What a call is, for errors.
#[derive(Clone, Copy)]
pub(super) enum Title {
    Collective(Call),
    Send(Summary, Rank, i64),
    Receive(Summary, Option<Rank>, i64),
}

impl fmt::Display for Title {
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
    title: Title,
    /// Whether it succeeded. If not, the group's failure says why.
    end: OnceLock<Result<Option<Rank>, ()>>,
    touched: AtomicBool,
    has_sleeper: Mutex<bool>,
    ended: Condvar,
    /// If the caller has offered to carry it out.
    pub turn: Option<Turn>,
}

impl Outcome {
    pub fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }

    /// Waits for the end, unless `deadline` stops that first.
    pub fn wait(&self, deadline: Option<&Deadline>) -> Result<()> {
        self.wait_until(deadline, || self.has_ended())
    }

    pub fn grant_turn(&self) {
        if self.turn.as_ref().is_some_and(Turn::grant) {
            self.wake();
        }
    }

    fn wake(&self) {
        if *self.has_sleeper.lock() {
            self.ended.notify_all();
        }
    }

    fn wait_until(&self, deadline: Option<&Deadline>, is_over: impl Fn() -> bool) -> Result<()> {
        let mut spin = Spin::new(PATIENCE);
        while !is_over() {
            deadline.map_or(Ok(()), Deadline::check)?;
            if !spin.again() {
                let nap = deadline.map_or(TICK, |deadline| deadline.left().min(TICK));
                let mut has_sleeper = self.has_sleeper.lock();
                *has_sleeper = true;
                drop(self.ended.wait_while(has_sleeper, nap, |_| !is_over()));
            }
        }
        Ok(())
    }

    /// Call once it has ended.
    pub fn result(&self, control: &Control) -> Result<Option<usize>> {
        match self.end.get() {
            Some(Ok(sender)) => Ok(sender.map(Rank::index)),
            _ => {
                let error = control.error().during(format_args!("{} on {control}", self.title));
                let touched = self.touched.load(Ordering::Relaxed);
                Err(if touched { error.with_touched(true) } else { error })
            }
        }
    }
}

/// Dropping a job fails it.
pub(super) struct Job {
    pub outcome: Arc<Outcome>,
    pub timeout: Duration,
    pub due: Instant,
}

impl Job {
    pub fn new(task: &Task, deadline: &Deadline, turn: Option<Turn>) -> Self {
        let title = match task {
            Task::Collective(collective) => Title::Collective(collective.call),
            Task::Send(to, message) => Title::Send(message.summary, *to, message.tag),
            Task::Receive(from, message) => Title::Receive(message.summary, *from, message.tag),
        };
        let (end, touched, has_sleeper, ended) = Default::default();
        let outcome = Arc::new(Outcome { title, end, touched, has_sleeper, ended, turn });
        let (timeout, due) = deadline.limits();
        Self { outcome, timeout, due }
    }

    pub fn title(&self) -> Title {
        self.outcome.title
    }

    /// Notes that the output may have been written.
    pub fn touch(&self) {
        self.outcome.touched.store(true, Ordering::Relaxed);
    }

    pub fn succeed(self, sender: Option<Rank>) {
        let _ = self.outcome.end.set(Ok(sender));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.outcome.end.set(Err(()));
        self.outcome.wake();
    }
}

/// A call that [runs in the background](crate::Group::start). Dropping this does not stop it.
pub struct Work(Local<(Arc<Outcome>, Arc<Control>)>);

impl Work {
    pub(super) fn new(outcome: Arc<Outcome>, control: Arc<Control>) -> Self {
        Self(Local::new((outcome, control)))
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
        let has_come = || outcome.turn.as_ref().is_some_and(Turn::has_come);
        let _ = outcome.wait_until(None, || outcome.has_ended() || has_come());
        !outcome.has_ended()
    }

    /// Lets the group go on.
    #[doc(hidden)]
    pub fn end_turn(&self, verdict: Verdict) {
        let (outcome, control) = &*self.0;
        outcome.turn.iter().for_each(|turn| _ = turn.verdict.set(verdict.clone()));
        control.announce();
    }

    /// Waits for the call, and gives what [`Group::run`](crate::Group::run) would. If `wait`
    /// runs out first, the call goes on. By default only the call's own time limits the wait.
    pub fn wait(&self, wait: Wait) -> Result<Option<usize>> {
        if self.0.is_inherited() {
            return Err(Error::new(ErrorKind::Config, "this call belongs to the parent process"));
        }
        let (outcome, control) = &*self.0;
        let waited = outcome.wait(Some(&wait.start(FOR_EVER)));
        waited.map_err(|error| {
            error.during(format_args!("wait for {} on {control}", outcome.title))
        })?;
        outcome.result(control)
    }
}
