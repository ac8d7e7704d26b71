//! Values: putting, getting and releasing them.
//!
//! A source keeps no state for a reader between requests, so no reader can hold its memory.
//! Instead a reader copies first and then confirms that the value is still live. Ids are never
//! reused and memory is freed only after release, so a confirmed read is a right one.

pub(crate) mod cuda_ipc;
mod delta;
mod fingerprint;
pub(crate) mod get;
pub(crate) mod lifetime;
pub(crate) mod put;
pub(crate) mod relay;
mod server;
pub(crate) mod slot;
mod subscription;
mod table;

mod watch;

use std::sync::Arc;

use cuda_ipc::import::Imports;
pub use get::replicas::Failover;
pub use get::shards::Merged;
pub use get::{Get, Value};
pub use put::PutOptions;
pub(crate) use server::ObjectServer;
pub use subscription::{Position, Positions, Subscription};
pub(crate) use table::Objects;
pub use watch::Watch;

use crate::transfer::TransferContext;

/// What gets, puts and releases need of a node.
pub(crate) struct ObjectContext {
    pub transfers: Arc<TransferContext>,
    pub objects: Arc<Objects>,
    pub imports: Imports,
}
