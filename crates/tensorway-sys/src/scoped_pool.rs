//! Threads that help a caller with borrowed work.
//!
//! The calling thread runs any task that no pool thread has picked up. So a call makes progress
//! even when other calls have every helper blocked on a frozen peer, which a general-purpose pool
//! does not promise. A task that [is blocked](note_blocked) lets the pool grow for as long as it
//! lasts, so that the other tasks of its call do not wait behind it either.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::sync::{Condvar, Mutex, MutexGuard};

/// The helpers that a blocked task adds. With two, they double each time that all turn out blocked.
const EXTRA_THREADS: usize = 2;
const MAX_EXTRA_THREADS: usize = 1024;

thread_local! {
    static IS_POOL_THREAD: Cell<bool> = const { Cell::new(false) };
    /// The job whose task this thread is running, until that task has said that it is blocked.
    static RUNNING: RefCell<Option<Arc<Job>>> = const { RefCell::new(None) };
}

/// Says that the task which this thread is running, if any, is waiting for a peer.
pub fn note_blocked() {
    let Some(job) = RUNNING.take() else { return };
    let mut state = job.pool.state.lock();
    state.blocked += 1;
    // Read under the lock with which the caller withdraws its offers, so none is made after that.
    let unstarted = job.count.saturating_sub(job.next.load(Ordering::Relaxed));
    job.pool.offer(state, &job, unstarted.min(EXTRA_THREADS));
}

/// Whether this thread belongs to a pool.
pub fn is_pool_thread() -> bool {
    IS_POOL_THREAD.get()
}

/// A bounded set of threads, each started when it is first needed.
pub struct ScopedPool {
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    limit: usize,
    state: Mutex<State>,
    offered: Condvar,
}

#[derive(Default)]
struct State {
    offers: VecDeque<Arc<Job>>,
    threads: usize,
    busy: usize,
    /// The running tasks that have said that they are blocked.
    blocked: usize,
    closed: bool,
}

struct Job {
    /// Not truly static: valid while an offer is queued or `progress` counts a helper.
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    next: AtomicUsize,
    pool: Arc<Shared>,
    progress: Mutex<Progress>,
    finished: Condvar,
}

#[derive(Default)]
struct Progress {
    helpers: usize,
    panicked: bool,
}

// SAFETY: `task` points to a `Sync` closure, and is used only as its comment says.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// Runs tasks until all have been started, and says whether one panicked.
    fn work(self: &Arc<Self>, task: &(dyn Fn(usize) + Sync)) -> bool {
        let (outer, mut panicked) = (RUNNING.replace(Some(self.clone())), false);
        while let index = self.next.fetch_add(1, Ordering::Relaxed)
            && index < self.count
        {
            panicked |= catch_unwind(AssertUnwindSafe(|| task(index))).is_err();
            if RUNNING.with_borrow(Option::is_none) {
                RUNNING.set(Some(self.clone()));
                self.pool.state.lock().blocked -= 1;
                // A helper that is now too many can end.
                self.pool.offered.notify_all();
            }
        }
        RUNNING.set(outer);
        panicked
    }
}

impl ScopedPool {
    /// A pool of at most `limit` helpers, besides those that stand in for blocked ones.
    pub fn new(limit: usize) -> Self {
        Self { shared: Arc::new(Shared { limit, ..Shared::default() }) }
    }

    /// Calls `task` once with each index below `count`, on this thread and up to `width - 1`
    /// helpers. While it only waits for helpers, this thread calls `idle` every `tick`.
    pub fn run(
        &self,
        count: usize,
        width: usize,
        task: &(dyn Fn(usize) + Sync),
        (tick, idle): (Duration, &dyn Fn()),
    ) {
        let helpers = count.min(width).saturating_sub(1).min(self.shared.limit);
        if helpers == 0 {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes. Before returning, even from a panic, we withdraw the
        // offers and wait for every helper that took one.
        let erased = unsafe {
            std::mem::transmute::<&(dyn Fn(usize) + Sync), &'static (dyn Fn(usize) + Sync)>(task)
        };
        let job = Arc::new(Job {
            task: erased,
            count,
            next: AtomicUsize::new(0),
            pool: self.shared.clone(),
            progress: Mutex::default(),
            finished: Condvar::default(),
        });
        self.shared.offer(self.shared.state.lock(), &job, helpers);
        let mut panicked = job.work(task);

        self.shared.state.lock().offers.retain(|offer| !Arc::ptr_eq(offer, &job));
        loop {
            let progress = job.finished.wait_while(job.progress.lock(), tick, |it| it.helpers > 0);
            if progress.helpers == 0 {
                return assert!(!panicked && !progress.panicked, "a transfer task panicked");
            }
            drop(progress);
            panicked |= catch_unwind(AssertUnwindSafe(idle)).is_err();
        }
    }
}

impl Shared {
    fn most_threads(&self, state: &State) -> usize {
        self.limit + (EXTRA_THREADS * state.blocked).min(MAX_EXTRA_THREADS)
    }

    fn offer(self: &Arc<Self>, mut state: MutexGuard<'_, State>, job: &Arc<Job>, helpers: usize) {
        state.offers.extend(std::iter::repeat_n(job, helpers).cloned());
        while state.threads < self.most_threads(&state).min(state.busy + state.offers.len()) {
            let shared = self.clone();
            if crate::thread::spawn("tensorway-copy", move || shared.help()).is_err() {
                break;
            }
            state.threads += 1;
        }
        drop(state);
        for _ in 0..helpers {
            self.offered.0.notify_one();
        }
    }

    fn help(&self) {
        IS_POOL_THREAD.set(true);
        let mut state = self.state.lock();
        while !state.closed {
            let Some(job) = state.offers.pop_front() else {
                if state.threads > self.most_threads(&state) {
                    state.threads -= 1;
                    return;
                }
                state =
                    self.offered.0.wait(state).unwrap_or_else(std::sync::PoisonError::into_inner);
                continue;
            };
            // Counted under the lock with which the caller withdraws its offers.
            job.progress.lock().helpers += 1;
            state.busy += 1;
            drop(state);
            // SAFETY: the caller waits for as long as we are counted.
            let panicked = job.work(unsafe { &*job.task });
            state = self.state.lock();
            state.busy -= 1;
            let mut progress = job.progress.lock();
            progress.helpers -= 1;
            progress.panicked |= panicked;
            job.finished.notify_all();
        }
    }
}

impl Drop for ScopedPool {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.offered.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;

    const QUIET: (Duration, &(dyn Fn() + Sync)) = (Duration::from_secs(1), &|| ());

    #[test]
    fn every_task_starts_however_many_before_it_are_blocked() {
        let all = Barrier::new(50);
        let block = |_| _ = (note_blocked(), all.wait());
        ScopedPool::new(1).run(50, 2, &block, (QUIET.0, QUIET.1));
    }

    #[test]
    fn a_call_finishes_while_another_has_every_pool_thread_blocked() {
        let pool = ScopedPool::new(1);
        let (blocked, freed) = (Barrier::new(3), Barrier::new(3));
        std::thread::scope(|scope| {
            let block = |_| _ = (blocked.wait(), freed.wait());
            let pool = &pool;
            scope.spawn(move || pool.run(2, 2, &block, (QUIET.0, QUIET.1)));
            blocked.wait();
            let sum = AtomicUsize::new(0);
            pool.run(5, 2, &|i| _ = sum.fetch_add(1 << i, Ordering::Relaxed), (QUIET.0, QUIET.1));
            assert_eq!(sum.into_inner(), 0b11111);
            freed.wait();
        });
    }
}
