//! Groups of processes, and the collectives and tagged messages between them.
//!
//! `control` forms a group and spreads notices of failures, from the reactor, so it works whatever
//! the program is doing. Bytes move on the channels of `mesh`, driven by whichever thread holds the
//! `engine`: the caller's own for a blocking call, so that a small one wakes no thread.

mod bootstrap;
mod control;
mod engine;
mod group;
mod kernels;
mod mesh;
mod offload;
mod operation;
mod overlap;
mod work;

pub use bootstrap::rendezvous::{KeyValueStore, Rendezvous};
use std::sync::Arc;

use tensorway_sys::region::Owner;

pub use group::{Group, GroupOptions};
pub(crate) use mesh::Groups;
pub use offload::OffloadResult;
pub use operation::{Input, Operation, Output, Tensor};
pub use work::Work;

use crate::peer::Network;
use crate::stats::TransferLog;

/// What a group needs of its node.
#[derive(Clone)]
pub(crate) struct GroupContext {
    pub network: Arc<Network>,
    pub log: Arc<TransferLog>,
    pub groups: Arc<Groups>,
    /// A node lives for as long as any of its groups does.
    pub _node: Owner,
}
