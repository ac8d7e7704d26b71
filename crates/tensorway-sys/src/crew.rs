//! Threads that help a caller with borrowed work.
//!
//! The caller always works too, and takes back whatever no helper has started. So a call makes
//! progress even when other calls have every helper blocked on a frozen peer, which a
//! general-purpose pool does not promise.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

thread_local!(static IS_HELPER: Cell<bool> = const { Cell::new(false) });

/// Whether this thread belongs to a crew.
pub fn is_helper() -> bool {
    IS_HELPER.get()
}

/// The standard locks are bare futexes. Helpers are nearly always asleep, and a lock that lists its
/// sleepers in a global table would leave a forked child with pointers to threads that it lacks.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A bounded set of threads, each started when it is first needed.
pub struct Crew {
    shared: Arc<Shared>,
    limit: usize,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    offered: Condvar,
}

#[derive(Default)]
struct State {
    offers: VecDeque<Arc<Job>>,
    threads: usize,
    busy: usize,
    closed: bool,
}

struct Job {
    /// Not truly static: valid while an offer is queued or `progress` counts a helper.
    work: *const (dyn Fn() + Sync),
    progress: Mutex<Progress>,
    finished: Condvar,
}

#[derive(Default)]
struct Progress {
    helpers: usize,
    panicked: bool,
}

// SAFETY: `work` points to a `Sync` closure, and is used only as its comment says.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Crew {
    /// A crew of at most `limit` helpers.
    pub fn new(limit: usize) -> Self {
        Self { shared: Arc::default(), limit }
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
        let helpers = count.min(width).saturating_sub(1).min(self.limit);
        if helpers == 0 {
            return (0..count).for_each(task);
        }
        let next = AtomicUsize::new(0);
        let work = || {
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
                .take_while(|&i| i < count)
                .for_each(task);
        };
        let work: &(dyn Fn() + Sync) = &work;
        // SAFETY: only the lifetime changes. Before returning, even from a panic, we withdraw the
        // offers and wait for every helper that took one.
        let erased =
            unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
        let job =
            Arc::new(Job { work: erased, progress: Mutex::default(), finished: Condvar::new() });
        self.offer(&job, helpers);
        let mut panicked = catch_unwind(AssertUnwindSafe(work)).is_err();

        lock(&self.shared.state).offers.retain(|offer| !Arc::ptr_eq(offer, &job));
        loop {
            let (progress, _) = job
                .finished
                .wait_timeout_while(lock(&job.progress), tick, |progress| progress.helpers > 0)
                .unwrap_or_else(PoisonError::into_inner);
            if progress.helpers == 0 {
                return assert!(!panicked && !progress.panicked, "a transfer task panicked");
            }
            drop(progress);
            panicked |= catch_unwind(AssertUnwindSafe(idle)).is_err();
        }
    }

    fn offer(&self, job: &Arc<Job>, helpers: usize) {
        let mut state = lock(&self.shared.state);
        state.offers.extend(std::iter::repeat_n(job, helpers).cloned());
        while state.threads < self.limit.min(state.busy + state.offers.len()) {
            let shared = self.shared.clone();
            if crate::thread::spawn("tensorway-copy", move || shared.help()).is_err() {
                break;
            }
            state.threads += 1;
        }
        drop(state);
        for _ in 0..helpers {
            self.shared.offered.notify_one();
        }
    }
}

impl Shared {
    fn help(&self) {
        IS_HELPER.set(true);
        let mut state = lock(&self.state);
        while !state.closed {
            let Some(job) = state.offers.pop_front() else {
                state = self.offered.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            // Counted under the lock with which the caller withdraws its offers.
            lock(&job.progress).helpers += 1;
            state.busy += 1;
            drop(state);
            // SAFETY: the caller waits for as long as we are counted.
            let panicked = catch_unwind(AssertUnwindSafe(unsafe { &*job.work })).is_err();
            state = lock(&self.state);
            state.busy -= 1;
            let mut progress = lock(&job.progress);
            progress.helpers -= 1;
            progress.panicked |= panicked;
            job.finished.notify_one();
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        lock(&self.shared.state).closed = true;
        self.shared.offered.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;

    const QUIET: (Duration, &(dyn Fn() + Sync)) = (Duration::from_secs(1), &|| ());

    #[test]
    fn a_call_finishes_while_another_has_every_helper_blocked() {
        let crew = Crew::new(1);
        let (blocked, freed) = (Barrier::new(3), Barrier::new(3));
        std::thread::scope(|scope| {
            let block = |_| _ = (blocked.wait(), freed.wait());
            let crew = &crew;
            scope.spawn(move || crew.run(2, 2, &block, (QUIET.0, QUIET.1)));
            blocked.wait();
            let sum = AtomicUsize::new(0);
            crew.run(5, 2, &|i| _ = sum.fetch_add(1 << i, Ordering::Relaxed), (QUIET.0, QUIET.1));
            assert_eq!(sum.into_inner(), 0b11111);
            freed.wait();
        });
    }
}
