//! How a rank passes the time while it waits for the others, before it sleeps.

use std::time::{Duration, Instant};

use crate::deadline::make_way;

/// How long to spin without giving up the core, if every rank of the host can have one.
const EAGER_SPIN: Duration = Duration::from_micros(20);
/// A yield that finds nobody else to run is shorter than this.
const ANOTHERS_TURN: Duration = Duration::from_micros(3);

pub(super) struct Pace {
    eager_spin: Duration,
    /// Whether the latest yield went to someone, who is probably the peer that is waited for.
    /// Linux often wakes a rank on the core of the one that woke it. Not spinning then took a small
    /// allreduce from 75 µs to 34 on an EPYC.
    shares_core: bool,
    has_given_way: bool,
}

impl Pace {
    /// For one of so many ranks on a host.
    pub fn new(neighbours: usize) -> Self {
        let is_crowded =
            std::thread::available_parallelism().is_ok_and(|cores| cores.get() < neighbours);
        let eager_spin = if is_crowded { Duration::ZERO } else { EAGER_SPIN };
        Self { eager_spin, shares_core: false, has_given_way: false }
    }

    /// Lets a moment pass. False if it is better to sleep.
    pub fn spin(&mut self, now: Instant, still_for: Duration) -> bool {
        if still_for <= if self.shares_core { Duration::ZERO } else { self.eager_spin } {
            return true;
        }
        let (was_sharing, has_yielded) = (self.shares_core, make_way());
        self.shares_core = has_yielded && now.elapsed() >= ANOTHERS_TURN;
        self.has_given_way |= self.shares_core || !has_yielded;
        has_yielded || was_sharing
    }

    /// Whether another has needed this core since the last call.
    pub fn take_contest(&mut self) -> bool {
        std::mem::take(&mut self.has_given_way)
    }
}
