//! Keys to values, in the memory of one or more processes.
//!
//! The protocol is in `tensorway_proto::store`. This folder gives it connections, memory and a disk.
//!
//! | Module | Job |
//! |---|---|
//! | `client` | a call: finds the units, and moves the bytes |
//! | `unit` | holds blobs and a part of the directory, and serves them |
//! | `authority` | pings the units, and tells clients the view |
//! | `outbox` | a unit's or the authority's connection to another unit |

pub(crate) mod authority;
pub(crate) mod client;
mod outbox;
pub(crate) mod unit;

use std::borrow::Borrow;
use std::collections::HashMap;
use std::sync::Arc;

use tensorway_proto::identity::ObjectId;
use tensorway_proto::store::{Extent, Usage};
use tensorway_sys::sync::Mutex;

pub(crate) use authority::AuthorityServer;
pub use client::get::check_apart;
pub use client::map::{Mapping, Mappings};
pub(crate) use unit::UnitServer;

use authority::Authority;
use client::StoreClient;
use unit::Unit;

use crate::memory::ScatterList;
use crate::object::Objects;
use crate::transfer::TransferContext;
use crate::{Error, ErrorKind, Region, Result};

/// Up to this many bytes travel in a message, which saves the further round trips.
const INLINE_BUDGET: usize = 64 << 10;
/// So much of a unit's index is not counted, so that a few values may fill its capacity exactly.
pub(crate) const FREE_INDEX: u64 = 32 << 10;

/// What a call on a store needs of a node.
pub(crate) struct StoreContext {
    pub transfers: Arc<TransferContext>,
    pub objects: Arc<Objects>,
    pub stores: Arc<Stores>,
}

/// The units and authorities that a node runs, and the stores that it has called.
#[derive(Default)]
pub(crate) struct Stores {
    units: Mutex<HashMap<ObjectId, Arc<Unit>>>,
    authorities: Mutex<HashMap<ObjectId, Arc<Authority>>>,
    clients: Mutex<HashMap<ObjectId, Arc<StoreClient>>>,
}

impl Stores {
    pub fn unit(&self, id: ObjectId) -> Option<Arc<Unit>> {
        self.units.lock().get(&id).cloned()
    }

    /// How full each of the node's own units is.
    pub fn usages(&self) -> Vec<Usage> {
        let units: Vec<_> = self.units.lock().values().cloned().collect();
        units.iter().map(|unit| unit.usage()).collect()
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Released, "the store has been closed")
}

pub(crate) fn over_a_limit(why: String) -> Error {
    Error::new(ErrorKind::Capacity, why)
}

fn total(extents: &[Extent]) -> u64 {
    extents.iter().fold(0, |sum, extent| sum.saturating_add(extent.len))
}

/// Lays extents of a memory of `size` bytes end to end. `slice` takes an offset and a length.
fn scatter_over<R: Borrow<Region> + Clone>(
    extents: &[Extent],
    size: usize,
    slice: impl Fn(usize, usize) -> R,
) -> Result<ScatterList<R>> {
    if extents.iter().any(|extent| extent.end() > size as u64) {
        return Err(Error::protocol("a range outside its memory"));
    }
    let views =
        extents.iter().map(|extent| slice(extent.start as usize, extent.len as usize).into());
    Ok(ScatterList::of(views))
}
