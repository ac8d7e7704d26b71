//! Shares a waiting thread's core with whoever needs it, or moves the thread to a free one.
//!
//! Linux often wakes a thread on the core of the one that woke it, above all in a virtual machine,
//! where an idle core looks taken. Two ranks that yield to each other then both count as warm in that
//! core's cache, so the scheduler leaves them there, and each call takes several times as long.

use std::cell::Cell;
use std::io::Read;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// A yield that finds nobody else to run is shorter than this.
const CONTEXT_SWITCH: Duration = Duration::from_micros(3);
/// A peer gives the core back sooner than this, and a busy unrelated process does not.
const TIME_SLICE: Duration = Duration::from_micros(700);
const LONGEST_YIELD_PAUSE: Duration = Duration::from_millis(100);
/// Reading the load takes about 5 µs. While the core stays shared, the time between two readings
/// doubles from the first of these to the second.
const LOAD_INTERVALS: (Duration, Duration) = (Duration::from_micros(40), Duration::from_millis(2));

/// Whether a waiting thread should have a core to itself, and how it gets one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    /// It need not. With more ranks than cores, the load is low only because some are asleep.
    Any,
    /// Of two threads that wait for each other one stays, or both would change cores.
    Stays,
    Moves,
}

/// What a thread has learnt of its core by yielding it.
#[derive(Clone, Copy, Default)]
struct Core {
    /// How many yields in a row have gone to another thread. One may be chance.
    shared_yields: u32,
    /// Set after a yield went to a busy unrelated process, which keeps the core for a whole time
    /// slice. Until then it is better to sleep, as a thread that wakes runs at once.
    no_yield_until: Option<Instant>,
    was_contended: bool,
    /// When the load was last read, and how long that holds.
    load_read: Option<(Instant, Duration)>,
}

thread_local!(static CORE: Cell<Core> = Cell::default());

/// Whether the latest yield went to someone, who is probably the peer that is waited for. Yielding
/// at once then took a small allreduce from 75 µs to 34 on an EPYC.
pub(super) fn is_shared() -> bool {
    CORE.get().shared_yields > 0 || CORE.get().no_yield_until.is_some()
}

/// Whether another thread has needed this one's core since the last call.
pub(crate) fn take_contention() -> bool {
    CORE.replace(Core { was_contended: false, ..CORE.get() }).was_contended
}

/// Lets the peer run, since it may be waiting for this very core. False if it is better to sleep.
pub(super) fn yield_core(now: Instant, placement: Placement) -> bool {
    let mut core = CORE.get();
    let finds_spare = |core: &mut Core, now| placement != Placement::Any && core.finds_spare(now);
    let may_yield =
        core.no_yield_until.is_none_or(|until| now >= until) || finds_spare(&mut core, now);
    if may_yield {
        std::thread::yield_now();
        let lost = now.elapsed();
        let is_shared = lost >= CONTEXT_SWITCH;
        core.shared_yields = if is_shared { core.shared_yields.saturating_add(1) } else { 0 };
        core.was_contended |= core.shared_yields > 1 || lost >= TIME_SLICE;
        let wants_to_move = placement == Placement::Moves && core.shared_yields > 1;
        let has_spare = (wants_to_move || lost >= TIME_SLICE) && finds_spare(&mut core, now + lost);
        if has_spare && wants_to_move && move_away().is_ok() {
            (core.shared_yields, core.was_contended) = (0, false);
        }
        // The pause is so long that trying again costs a few percent at most.
        let pause = (32 * lost).min(LONGEST_YIELD_PAUSE);
        core.no_yield_until = (lost >= TIME_SLICE && !has_spare).then(|| now + pause);
    } else {
        (core.shared_yields, core.was_contended) = (0, true);
    }
    CORE.set(core);
    may_yield
}

impl Core {
    /// Whether every thread that wants to run could have a core. False if it is too soon to look.
    fn finds_spare(&mut self, now: Instant) -> bool {
        let interval = match self.load_read {
            Some((at, interval)) if now < at + interval => return false,
            Some((at, interval)) if now < at + 4 * interval => (2 * interval).min(LOAD_INTERVALS.1),
            _ => LOAD_INTERVALS.0,
        };
        self.load_read = Some((now, interval));
        let cores = sched_getaffinity(None).map_or(0, |allowed| allowed.count());
        cores > 1 && runnable_threads().is_some_and(|threads| threads <= cores)
    }
}

/// On the whole machine, just now.
fn runnable_threads() -> Option<u32> {
    let mut line = [0; 128];
    let len = std::fs::File::open("/proc/loadavg").ok()?.read(&mut line).ok()?;
    str::from_utf8(&line[..len]).ok()?.split([' ', '/']).nth(3)?.parse().ok()
}

/// Moves this thread to another of the cores that it may use, and leaves it free to use them all.
fn move_away() -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let (mut others, mut all) = (allowed, CpuSet::new());
    others.unset(sched_getcpu());
    sched_setaffinity(None, &others)?;
    // Linux remembers the mask that was asked for, and would keep to it when a container is given
    // more cores. So a thread that had no mask of its own gets the full one.
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    if sched_setaffinity(None, &all).and_then(|()| sched_getaffinity(None)) != Ok(allowed) {
        sched_setaffinity(None, &allowed)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_leaves_the_threads_affinity_as_it_was() {
        let mut allowed = sched_getaffinity(None).unwrap();
        while allowed.count() > 0 {
            sched_setaffinity(None, &allowed).unwrap();
            assert_eq!(move_away().is_ok(), allowed.count() > 1);
            assert_eq!(sched_getaffinity(None), Ok(allowed));
            allowed.unset(sched_getcpu());
        }
    }

    #[test]
    fn the_thread_that_asks_counts_as_runnable() {
        assert!(runnable_threads().unwrap() >= 1);
    }
}
