//! Every wait ends: by its deadline, by an interrupt, or because the rest of its call failed.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;
use tensorway_proto::identity::PeerId;
use tensorway_sys::sync::Mutex;

use super::cpu::{self, Placement};
use crate::{Error, ErrorKind, Result};

/// The longest that a waiting thread goes without looking for a reason to stop.
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// Longer than any run, and short enough to add to a clock.
pub(crate) const FOREVER: Duration = Duration::from_secs(1 << 32);

/// How long to spin on a core that others want: about what sleeping and waking cost.
const CONTENDED_SPIN: Duration = Duration::from_micros(20);

type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;
type OnStall = Arc<dyn Fn(Option<PeerId>) + Send + Sync>;

thread_local!(static AWAITED: Cell<Option<PeerId>> = const { Cell::new(None) });

/// Names the peer that this thread's waits are for, until the result is dropped.
pub(crate) fn awaiting(peer: PeerId) -> impl Sized {
    struct Restore(Option<PeerId>);
    impl Drop for Restore {
        fn drop(&mut self) {
            AWAITED.set(self.0);
        }
    }
    Restore(AWAITED.replace(Some(peer)))
}

/// How long a call may take, and what else may stop it.
#[derive(Clone, Default)]
pub struct Wait {
    timeout: Option<Duration>,
    interrupt: Option<Interrupt>,
    on_stall: Option<OnStall>,
}

impl Wait {
    /// Allows the whole call `timeout`, in place of [`Config::timeout`](crate::Config::timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Stops the call once `stop` returns true. The calling thread asks about every 50 ms.
    pub fn interrupt(self, stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { interrupt: Some(Arc::new(stop)), ..self }
    }

    /// Calls `stalled` each time that a thread of the call has waited 50 ms in vain, with the peer
    /// that owes it an answer, if one does.
    #[doc(hidden)]
    pub fn on_stall(self, stalled: impl Fn(Option<PeerId>) + Send + Sync + 'static) -> Self {
        Self { on_stall: Some(Arc::new(stalled)), ..self }
    }

    /// Adds a second reason to stop.
    pub(crate) fn or_interrupt(self, stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let first = self.interrupt.clone();
        self.interrupt(move || stop() || first.as_ref().is_some_and(|first| first()))
    }

    pub(crate) fn start(self, default: Duration) -> Deadline {
        let (started, timeout) = (Instant::now(), self.timeout.unwrap_or(default).min(FOREVER));
        Deadline {
            started,
            timeout,
            interrupt: self.interrupt,
            on_stall: self.on_stall,
            asked: Mutex::new(started),
            stopped: AtomicBool::new(false),
        }
    }
}

/// The limits of one call, shared by the threads that work on it.
pub(crate) struct Deadline {
    started: Instant,
    timeout: Duration,
    interrupt: Option<Interrupt>,
    on_stall: Option<OnStall>,
    asked: Mutex<Instant>,
    stopped: AtomicBool,
}

impl Deadline {
    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn left(&self) -> Duration {
        self.timeout.saturating_sub(self.elapsed())
    }

    /// The time allowed, and when it ends.
    pub fn limits(&self) -> (Duration, Instant) {
        (self.timeout, self.started + self.timeout)
    }

    /// The same interrupt, for a wait that has a time of its own.
    pub fn interrupt(&self) -> Wait {
        Wait { timeout: None, interrupt: self.interrupt.clone(), on_stall: self.on_stall.clone() }
    }

    /// The limits of one step of this call, which may fail without the call failing.
    pub fn within(&self, time: Duration) -> Self {
        let step = self.interrupt().start(time.min(self.left()));
        // The step inherits the time of the last check. Otherwise a run of short steps would never
        // check for an interrupt.
        let asked = *self.asked.lock();
        *step.asked.lock() = asked;
        if asked.elapsed() >= TICK {
            *self.asked.lock() = Instant::now();
        }
        step
    }

    /// The same limits, for a step that may fail by itself, and that `stop` can interrupt too.
    pub fn unless(&self, stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let step = self.interrupt().or_interrupt(stop).start(self.timeout);
        Self { started: self.started, asked: Mutex::new(*self.asked.lock()), ..step }
    }

    /// Makes every later check fail, on all threads.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        self.check_interrupt()?;
        if self.elapsed() >= self.timeout {
            let message = format!("timed out after {:.1?}", self.timeout);
            return Err(Error::new(ErrorKind::Deadline, message));
        }
        Ok(())
    }

    pub fn check_interrupt(&self) -> Result<()> {
        if let Some(interrupt) = &self.interrupt
            && !tensorway_sys::scoped_pool::is_pool_thread()
            && self.asked.lock().elapsed() >= TICK
        {
            if interrupt() {
                self.stop();
            }
            *self.asked.lock() = Instant::now();
        }
        if self.stopped.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Interrupted, "interrupted"));
        }
        Ok(())
    }

    /// Call when this thread has waited a whole [`TICK`] in vain.
    pub fn note_stall(&self) {
        tensorway_sys::scoped_pool::note_blocked();
        self.on_stall.iter().for_each(|stalled| stalled(AWAITED.get()));
    }

    /// Sleeps until one of `fds` is ready, or for at most `longest`. Says whether one is.
    pub fn poll_for(&self, fds: &mut [PollFd<'_>], longest: Duration) -> Result<bool> {
        let sleep_time = longest.min(TICK).min(self.left());
        match rustix::event::poll(fds, Some(&timespec(sleep_time))) {
            Ok(0) if sleep_time == TICK => {
                self.note_stall();
                self.check().map(|()| false)
            }
            Ok(0) | Err(Errno::INTR) => self.check().map(|()| false),
            Ok(_) => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// Sleeps until one of `fds` is ready.
    pub fn poll(&self, fds: &mut [PollFd<'_>]) -> Result<()> {
        while !self.poll_for(fds, TICK)? {}
        Ok(())
    }
}

pub(crate) fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs() as _, tv_nsec: duration.subsec_nanos() as _ }
}

/// How long a blocked thread retries before it sleeps.
#[derive(Clone, Copy)]
pub(crate) struct SpinTime {
    /// For this long it keeps its core, unless the peer seems to need that.
    pub without_yield: Duration,
    /// The time in all if a yield would lose the core to a busy unrelated process.
    pub contended: Duration,
    pub total: Duration,
    pub placement: Placement,
}

impl From<Duration> for SpinTime {
    fn from(total: Duration) -> Self {
        Self {
            without_yield: Duration::ZERO,
            contended: CONTENDED_SPIN,
            total,
            placement: Placement::Any,
        }
    }
}

impl SpinTime {
    /// Lets a moment pass in a wait that began at `since`. False once it is time to sleep instead.
    fn spin(self, since: &mut Option<Instant>) -> bool {
        let now = Instant::now();
        let waited = now - *since.get_or_insert(now);
        waited < self.total
            && (waited < self.without_yield && !cpu::is_shared()
                || cpu::yield_core(now, self.placement)
                || waited < self.contended)
    }
}

/// How one attempt of [`spin_then_sleep`] went.
pub(crate) enum Attempt<T> {
    Done(T),
    Progress,
    Blocked,
}

/// Repeats `attempt` until it is done. Once it has been blocked for `spin_time`, each further
/// blocked attempt is followed by `sleep`, which may end the wait with a result of its own.
pub(crate) fn spin_then_sleep<S: ?Sized, T, E>(
    spin_time: impl Into<SpinTime>,
    state: &mut S,
    mut attempt: impl FnMut(&mut S) -> Result<Attempt<T>, E>,
    mut sleep: impl FnMut(&mut S) -> Result<Option<T>, E>,
) -> Result<T, E> {
    let (spin_time, mut blocked_since) = (spin_time.into(), None);
    loop {
        match attempt(state)? {
            Attempt::Done(result) => return Ok(result),
            Attempt::Progress => blocked_since = None,
            Attempt::Blocked if spin_time.spin(&mut blocked_since) => {}
            Attempt::Blocked => {
                if let Some(result) = sleep(state)? {
                    return Ok(result);
                }
            }
        }
    }
}
