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

use super::descriptors;
use super::wait::timespec;
use crate::{Error, ErrorKind, Result};

const NOTIFIER_TOKEN: u64 = 0;
/// Longer timeouts need a newer kernel.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 3600);
/// Idle connections may take this fraction of `ulimit -n`.
const IDLE_SHARE: usize = 4;
/// So many stay even when descriptors are scarce, so that a steady loop need not reconnect.
const MIN_IDLE: usize = 4;
/// After a new connection, the excess is closed at intervals that double from one to the other.
const EVICTION_DELAYS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(60));

/// A state machine that never blocks. It may be polled when nothing has happened.
pub(crate) trait Task: Send {
    /// An error ends the task.
    fn poll(&mut self, waker: &Waker) -> Result<Next>;

    /// For a connection that could be closed with no loss, from when on it may be.
    fn idle_since(&self) -> Option<Instant> {
        None
    }

    /// Says whether the task is still idle. If so, it is dropped next.
    fn retire(&mut self) -> bool {
        self.idle_since().is_some_and(|since| since <= Instant::now())
    }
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
    /// While a task is closing idle connections, how many it keeps and how long it sleeps next.
    eviction: Option<(usize, Duration)>,
    evictor: u64,
}

struct Shared {
    epoll: Fd,
    notifier: Fd,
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
        let notifier = new_notifier()?;
        epoll::add(
            &epoll,
            &notifier,
            EventData::new_u64(NOTIFIER_TOKEN),
            EventFlags::IN | EventFlags::ET,
        )?;
        let shared = Arc::new(Shared { epoll, notifier, state: Mutex::default() });
        descriptors::register(Arc::downgrade(&shared));
        Ok(Self { shared, threads: Mutex::default() })
    }

    /// Makes sure that at least `count` threads run.
    pub fn ensure_threads(&self, count: usize) -> Result<()> {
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
        self.spawn_boxed(Box::new(task));
    }

    pub fn spawn_boxed(&self, task: Box<dyn Task>) {
        self.shared.spawn(task);
    }

    /// Closes all but a few idle connections, and says whether there were any more.
    pub fn close_surplus(&self) -> bool {
        self.shared.evict(MIN_IDLE).0 > 0
    }

    /// See [`Waker::note_connection`].
    pub fn note_connection(&self, socket: &Fd) {
        self.shared.note_connection(socket);
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        notify(&self.shared.notifier);
        for thread in self.threads.get_mut().drain(..) {
            let _ = thread.join();
        }
        let slots = std::mem::take(&mut self.shared.state.lock().slots);
        drop(slots);
    }
}

/// An eventfd, which becomes readable when [`notify`] is called on it.
pub(crate) fn new_notifier() -> io::Result<Fd> {
    Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
}

pub(crate) fn notify(notifier: &impl AsFd) {
    // It fails only when the count is full, and then the eventfd is readable anyway.
    let _ = rustix::io::write(notifier, &1u64.to_ne_bytes());
}

impl descriptors::Idle for Shared {
    fn close_idle(&self) -> bool {
        self.evict(0).0 > 0
    }
}

impl Shared {
    /// Closes the connections that have been idle longest, until `keep` are left. Says how many it
    /// has closed, and how many more it would have if they could be closed yet.
    fn evict(&self, keep: usize) -> (usize, usize) {
        let cells: Vec<_> = self
            .state
            .lock()
            .slots
            .iter()
            .map(|(&token, slot)| (token, slot.task.clone()))
            .collect();
        // A task that is locked is being polled, perhaps by this very thread.
        let mut idle: Vec<_> = cells
            .iter()
            .filter_map(|(token, cell)| {
                Some((cell.try_lock()?.as_ref()?.idle_since()?, token, cell))
            })
            .collect();
        idle.sort_unstable_by_key(|(since, ..)| *since);
        idle.truncate(idle.len().saturating_sub(keep));
        let mut closed = 0;
        for (_, token, cell) in &idle {
            if cell.try_lock().and_then(|mut task| task.take_if(|task| task.retire())).is_some() {
                self.state.lock().slots.remove(token);
                closed += 1;
            }
        }
        (closed, idle.len() - closed)
    }

    fn note_connection(self: &Arc<Self>, socket: &Fd) -> bool {
        let (open, share) = (descriptors::open_before(socket), descriptors::limit() / IDLE_SHARE);
        let scarce = descriptors::are_scarce(open);
        if open < share && !scarce {
            return false;
        }
        // Connections that are busy now become idle later, so one look is not enough.
        let keep = if scarce { MIN_IDLE } else { share };
        let mut state = self.state.lock();
        match state.eviction.replace((keep, EVICTION_DELAYS.0)) {
            // It is about to run anyway.
            Some((_, delay)) if delay <= 2 * EVICTION_DELAYS.0 => drop(state),
            Some(_) => {
                let evictor = state.evictor;
                drop(state);
                self.wake(evictor);
            }
            None => {
                drop(state);
                self.spawn(Box::new(evict_excess));
            }
        }
        scarce && self.evict(MIN_IDLE).1 > 0
    }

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
        notify(&self.notifier);
    }

    /// Alternates between sockets and tasks that are ready already, so that neither starves.
    fn run(self: Arc<Self>) {
        loop {
            let sleep = {
                let state = self.state.lock();
                if state.closed {
                    return notify(&self.notifier);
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
            notify(&self.notifier);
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

/// The task that [`Shared::note_connection`] starts.
fn evict_excess(waker: &Waker) -> Result<Next> {
    let Some(shared) = waker.shared.upgrade() else { return Ok(Next::Done) };
    let mut state = shared.state.lock();
    let Some((keep, delay)) = state.eviction else { return Ok(Next::Done) };
    let again = delay < EVICTION_DELAYS.1;
    (state.eviction, state.evictor) = (again.then_some((keep, 2 * delay)), waker.token);
    drop(state);
    shared.evict(keep);
    Ok(if again { Next::Sleep(Some(Instant::now() + delay)) } else { Next::Done })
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
    pub fn callback(&self) -> impl Fn() + Clone + Send + Sync + use<> {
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

    /// Has idle connections make way for a new one, if there are too many. Says whether descriptors
    /// are scarce and more can be closed in a moment.
    pub fn note_connection(&self, socket: &Fd) -> bool {
        self.shared.upgrade().is_some_and(|shared| shared.note_connection(socket))
    }

    pub fn spawn(&self, task: Box<dyn Task>) {
        if let Some(shared) = self.shared.upgrade() {
            shared.spawn(task);
        }
    }
}
