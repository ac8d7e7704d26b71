//! How a rank passes the time while it waits for the others, before it sleeps.

use std::time::{Duration, Instant};

use crate::runtime::wait::yield_core;

/// How long to spin without giving up the core, if every rank of the host can have one.
const EAGER_SPIN: Duration = Duration::from_micros(20);
/// A yield that finds nobody else to run is shorter than this.
const CONTEXT_SWITCH: Duration = Duration::from_micros(3);

pub(crate) struct SpinPolicy {
    eager_spin: Duration,
    /// Whether the latest yield went to someone, who is probably the peer that is waited for.
    /// Linux often wakes a rank on the core of the one that woke it. Not spinning then took a small
    /// allreduce from 75 µs to 34 on an EPYC.
    shares_core: bool,
    was_contended: bool,
}

impl SpinPolicy {
    /// For one of so many ranks on a host.
    pub fn new(neighbours: usize) -> Self {
        let is_crowded =
            std::thread::available_parallelism().is_ok_and(|cores| cores.get() < neighbours);
        let eager_spin = if is_crowded { Duration::ZERO } else { EAGER_SPIN };
        Self { eager_spin, shares_core: false, was_contended: false }
    }

    /// Lets a moment pass. False if it is better to sleep.
    pub fn spin(&mut self, now: Instant, still_for: Duration) -> bool {
        if still_for <= if self.shares_core { Duration::ZERO } else { self.eager_spin } {
            return true;
        }
        let (was_sharing, has_yielded) = (self.shares_core, yield_core());
        self.shares_core = has_yielded && now.elapsed() >= CONTEXT_SWITCH;
        self.was_contended |= self.shares_core || !has_yielded;
        has_yielded || was_sharing
    }

    /// Whether another thread has needed this core since the last call.
    pub fn take_contention(&mut self) -> bool {
        std::mem::take(&mut self.was_contended)
    }
}
