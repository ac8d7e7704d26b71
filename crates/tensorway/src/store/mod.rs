//! Keys to values, in the memory of one or more processes.
//!
//! There is no directory. A put lands whole on the nearest unit with room, under a version that is
//! newer than any before it, and then tells the other units to drop what it has superseded. A get
//! asks every unit and takes the newest of what they have.

pub(crate) mod client;
pub(crate) mod unit;

use std::borrow::Borrow;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use tensorway_proto::identity::{HostId, ObjectId};
use tensorway_proto::store::Extent;
use tensorway_sys::sync::Mutex;

pub use client::get::check_apart;

use client::UnitClient;
use unit::Unit;
pub(crate) use unit::UnitServer;

use crate::memory::ScatterList;
use crate::object::Objects;
use crate::transfer::TransferContext;
use crate::{Error, Ref, Region, Result};

/// Up to this many bytes travel in a message, which saves the further round trips.
const INLINE_BUDGET: usize = 64 << 10;

/// What a call on a store needs of a node.
pub(crate) struct StoreContext {
    pub transfers: Arc<TransferContext>,
    pub objects: Arc<Objects>,
    pub stores: Arc<Stores>,
}

/// The units that a node runs, and its connections to those that it has used.
#[derive(Default)]
pub(crate) struct Stores {
    pub units: Mutex<HashMap<ObjectId, Arc<Unit>>>,
    clients: Mutex<HashMap<ObjectId, Arc<UnitClient>>>,
    host: OnceLock<HostId>,
}

impl Stores {
    pub fn unit(&self, id: ObjectId) -> Option<Arc<Unit>> {
        self.units.lock().get(&id).cloned()
    }

    pub fn clients(&self, units: &[Ref]) -> Vec<Arc<UnitClient>> {
        let mut known = self.clients.lock();
        let clients = |unit: &Ref| {
            known.entry(unit.0.object).or_insert_with(|| UnitClient::new(unit)).clone()
        };
        units.iter().map(clients).collect()
    }

    fn close(&self, unit: &Unit, objects: &Objects) {
        self.units.lock().remove(&unit.id);
        unit.close();
        objects.release(unit.id);
    }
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
