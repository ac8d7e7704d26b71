//! A collective that the caller offers to carry out by other means, such as NCCL.
//!
//! The group still checks that the ranks agree, keeps the order of calls and watches for failures.
//! If every rank has offered, the engine stands still at that call until the caller has had its turn.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// How a caller's turn has ended. It must be the same on every rank.
#[derive(Clone, Debug)]
pub enum OffloadResult {
    /// The outputs hold the result, which came by this path.
    Done(&'static str),
    /// Nothing has been written, for this reason, and the group is to move the bytes itself.
    Declined(String),
}

#[derive(Default)]
pub(super) struct Offload {
    has_come: AtomicBool,
    pub result: OnceLock<OffloadResult>,
}

impl Offload {
    pub fn has_come(&self) -> bool {
        self.has_come.load(Ordering::Acquire)
    }

    /// False if it had come already.
    pub fn grant(&self) -> bool {
        !self.has_come.swap(true, Ordering::AcqRel)
    }
}
