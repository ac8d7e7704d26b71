//! Keys to values, in the memory of one or more processes.
//!
//! There is no directory. A put lands whole on the nearest unit with room, under a version that is
//! newer than any before it, and then tells the other units to drop what it has superseded. A get
//! asks every unit and takes the newest of what they have.

mod choice;
mod get;
mod handle;
mod lines;
mod put;
mod round;
mod unit;

use std::borrow::Borrow;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use tensorway_proto::identity::{HostId, ObjectId};
use tensorway_proto::store::Extent;
use tensorway_sys::sync::Mutex;

pub use get::check_apart;
pub use handle::{Store, UnitUsage};
use lines::Lines;
pub(crate) use unit::Session;
use unit::Unit;

use crate::memory::Chain;
use crate::object::Objects;
use crate::{Error, Ref, Region, Result};

/// Up to this many bytes travel in a message, which saves the further round trips.
const INLINE_BUDGET: usize = 64 << 10;

/// The units that a node runs, and its connections to those that it has used.
#[derive(Default)]
pub(crate) struct Stores {
    units: Mutex<HashMap<ObjectId, Arc<Unit>>>,
    lines: Mutex<HashMap<ObjectId, Arc<Lines>>>,
    host: OnceLock<HostId>,
}

impl Stores {
    pub fn unit(&self, id: ObjectId) -> Option<Arc<Unit>> {
        self.units.lock().get(&id).cloned()
    }

    fn lines(&self, units: &[Ref]) -> Vec<Arc<Lines>> {
        let mut known = self.lines.lock();
        let lines =
            |unit: &Ref| known.entry(unit.0.object).or_insert_with(|| Lines::new(unit)).clone();
        units.iter().map(lines).collect()
    }

    fn close(&self, unit: &Unit, objects: &Objects) {
        self.units.lock().remove(&unit.id);
        unit.close();
        objects.release(unit.id);
    }
}

/// Lays extents of a memory of `size` bytes end to end. `slice` takes an offset and a length.
fn chain_over<R: Borrow<Region> + Clone>(
    extents: &[Extent],
    size: usize,
    slice: impl Fn(usize, usize) -> R,
) -> Result<Chain<R>> {
    if extents.iter().any(|extent| extent.end() > size as u64) {
        return Err(Error::protocol("a range outside its memory"));
    }
    let views =
        extents.iter().map(|extent| slice(extent.start as usize, extent.len as usize).into());
    Ok(Chain::of(views))
}
