//! A few threads that run every connection's state machine, so that threads are bounded by cores
//! and a frozen peer holds none.
//!
//! The threads share one epoll. Whichever is woken does a bounded piece of the task's work on the
//! spot: a hand-over to another thread would double the latency of a small get.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use tensorway_sys::fork::Fd;
use tensorway_sys::sync::Mutex;

use crate::deadline::timespec;
use crate::{Error, ErrorKind, Result};

const BELL: u64 = 0;
/// Longer timeouts need a newer kernel.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 3600);

/// A state machine that never blocks. It may be polled when nothing has happened.
pub(crate) trait Task: Send {
    /// An error ends the task.
    fn poll(&mut self, waker: &Waker) -> Result<Next>;
}

impl<F: FnMut(&Waker) -> Result<Next> + Send> Task for F {
    fn poll(&mut self, waker: &Waker) -> Result<Next> {
        self(waker)
    }
}

/// When a task wants to be polled again.
pub(crate) enum Next {
    /// When it is woken, or at the given time.
    Sleep(Option<Instant>),
    /// Once the others have had a turn.
    Again,
    Done,
}

struct Slot {
    task: Arc<Mutex<Option<Box<dyn Task>>>>,
    timer: Option<Instant>,
}

#[derive(Default)]
struct State {
    slots: HashMap<u64, Slot>,
    last_token: u64,
    ready: VecDeque<u64>,
    timers: BTreeSet<(Instant, u64)>,
    closed: bool,
}

struct Shared {
    epoll: Fd,
    bell: Fd,
    state: Mutex<State>,
}

/// Owns the threads. Dropping it ends them and every task.
pub(crate) struct Reactor {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let epoll = Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let bell = new_bell()?;
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            shared: Arc::new(Shared { epoll, bell, state: Mutex::default() }),
            threads: Mutex::default(),
        })
    }

    /// Makes sure that at least `count` threads run.
    pub fn staff(&self, count: usize) -> Result<()> {
        let mut threads = self.threads.lock();
        while threads.len() < count {
            let shared = self.shared.clone();
            let thread = tensorway_sys::thread::spawn("tensorway-serve", move || shared.run());
            threads.push(thread.map_err(|error| {
                Error::new(ErrorKind::Capacity, format!("cannot start a thread: {error}"))
            })?);
        }
        Ok(())
    }

    pub fn spawn(&self, task: impl Task + 'static) {
        self.shared.spawn(Box::new(task));
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        ring(&self.shared.bell);
        for thread in self.threads.get_mut().drain(..) {
            let _ = thread.join();
        }
        let slots = std::mem::take(&mut self.shared.state.lock().slots);
        drop(slots);
    }
}

/// A descriptor that becomes readable when it is rung.
pub(crate) fn new_bell() -> io::Result<Fd> {
    Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
}

pub(crate) fn ring(bell: &Fd) {
    // It fails only when the count is full, and then the bell is ringing anyway.
    let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
}

impl Shared {
    fn spawn(&self, task: Box<dyn Task>) {
        let mut state = self.state.lock();
        state.last_token += 1;
        let token = state.last_token;
        state.slots.insert(token, Slot { task: Arc::new(Mutex::new(Some(task))), timer: None });
        drop(state);
        self.wake(token);
    }

    fn wake(&self, token: u64) {
        self.state.lock().ready.push_back(token);
        ring(&self.bell);
    }

    /// Takes turns between sockets and tasks that are ready already, so that neither starves.
    fn run(self: Arc<Self>) {
        loop {
            let sleep = {
                let state = self.state.lock();
                if state.closed {
                    return ring(&self.bell);
                }
                match state.timers.first() {
                    _ if !state.ready.is_empty() => Some(Duration::ZERO),
                    next => next.map(|(at, _)| {
                        at.saturating_duration_since(Instant::now()).min(LONGEST_SLEEP)
                    }),
                }
            };
            let mut events = [MaybeUninit::uninit()];
            if let Ok(([event], _)) =
                epoll::wait(&self.epoll, &mut events, sleep.map(timespec).as_ref())
            {
                self.poll(event.data.u64());
            }
            if let Some(token) = self.next_ready() {
                self.poll(token);
            }
        }
    }

    fn next_ready(&self) -> Option<u64> {
        let mut state = self.state.lock();
        while let Some(&(at, token)) = state.timers.first()
            && at <= Instant::now()
        {
            state.timers.pop_first();
            state.ready.push_back(token);
        }
        let token = state.ready.pop_front();
        if !state.ready.is_empty() {
            ring(&self.bell);
        }
        token
    }

    fn poll(self: &Arc<Self>, token: u64) {
        let Some(cell) = self.state.lock().slots.get(&token).map(|slot| slot.task.clone()) else {
            return;
        };
        let mut cell = cell.lock();
        let Some(task) = cell.as_mut() else { return };
        let waker = Waker { shared: Arc::downgrade(self), token };
        let next = match catch_unwind(AssertUnwindSafe(|| task.poll(&waker))) {
            Ok(Ok(next)) => next,
            Ok(Err(error)) => {
                log::debug!("dropped a connection: {error}");
                Next::Done
            }
            Err(_) => Next::Done,
        };
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let Some(slot) = state.slots.get_mut(&token) else { return };
        if let Some(at) = slot.timer.take() {
            state.timers.remove(&(at, token));
        }
        match next {
            Next::Sleep(timer) => {
                slot.timer = timer;
                state.timers.extend(timer.map(|at| (at, token)));
            }
            Next::Again => state.ready.push_back(token),
            Next::Done => {
                state.slots.remove(&token);
                drop(guard);
                *cell = None;
            }
        }
    }
}

/// A task's handle on its reactor.
#[derive(Clone)]
pub(crate) struct Waker {
    shared: Weak<Shared>,
    token: u64,
}

impl Waker {
    /// Has the task polled soon. Any thread may call it.
    pub fn wake(&self) {
        self.shared.upgrade().inspect(|shared| shared.wake(self.token));
    }

    /// A function that calls [`Self::wake`].
    pub fn alarm(&self) -> impl Fn() + Clone + Send + Sync + use<> {
        let waker = self.clone();
        move || waker.wake()
    }

    /// Has the task polled once, when `fd` shows one of `events` or hangs up.
    pub fn wake_on(&self, fd: impl AsFd, events: EventFlags) -> Result<()> {
        let Some(shared) = self.shared.upgrade() else { return Ok(()) };
        let (data, events) = (EventData::new_u64(self.token), events | EventFlags::ONESHOT);
        match epoll::modify(&shared.epoll, &fd, data, events) {
            Err(Errno::NOENT) => Ok(epoll::add(&shared.epoll, &fd, data, events)?),
            result => Ok(result?),
        }
    }

    pub fn spawn(&self, task: Box<dyn Task>) {
        if let Some(shared) = self.shared.upgrade() {
            shared.spawn(task);
        }
    }
}
