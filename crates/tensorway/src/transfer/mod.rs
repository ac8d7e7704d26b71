//! Moves ranges of values from many sources at once, each by its best path.

pub(crate) mod plan;
mod ranges;
mod reference;
mod remote_read;
mod source;
mod stream_read;
mod to_device;

use std::sync::Arc;
use std::time::Duration;

use tensorway_sys::sync::RwLock;

pub(crate) use ranges::{Ranges, read_ranges};
pub use reference::Ref;
pub(crate) use source::SourceBatch;

use crate::Wait;
use crate::memory::{Pool, Workers};
use crate::peer::Network;
use crate::runtime::wait::Deadline;
use crate::stats::TransferLog;

/// What moving bytes needs of a node.
pub(crate) struct TransferContext {
    // Declared first, so that the threads end before what they use.
    pub network: Arc<Network>,
    pub pool: Arc<Pool>,
    pub workers: Workers,
    pub log: Arc<TransferLog>,
    /// The limit of a call that has none of its own.
    pub timeout: RwLock<Duration>,
}

impl TransferContext {
    pub fn deadline(&self, wait: Wait) -> Deadline {
        wait.start(*self.timeout.read())
    }
}
