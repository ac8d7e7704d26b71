//! The handle on the authority that joins units into one store.

use std::sync::Arc;
use std::time::Duration;

use tensorway_proto::store::{self, Status};

use super::Store;
use crate::store::{authority, closed};
use crate::{Error, ErrorKind, Node, Ref, Result, Wait};

/// A handle names this many units too, so that a new client does not depend on the authority.
const CONTACTS: usize = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Makes one store of units in many processes, and decides which are its members.
///
/// It expels a unit that has not answered for three seconds, and takes it back once it does. It runs on
/// its node's threads until the store is closed. While no unit fails, no call needs it.
pub struct Authority(Arc<authority::Authority>);

impl Authority {
    /// Starts a store with no unit yet, that keeps each value on `copies` units.
    pub fn new(node: &Node, copies: u32) -> Result<Self> {
        Self::with_tick(node, copies, store::Authority::TICK)
    }

    /// Like [`Self::new`], with the time between pings, in which all its time limits are counted.
    #[doc(hidden)]
    pub fn with_tick(node: &Node, copies: u32, tick: Duration) -> Result<Self> {
        if copies == 0 {
            return Err(Error::new(ErrorKind::Config, "copies must be at least 1"));
        }
        authority::Authority::start(node.stores()?, copies, tick).map(Self)
    }

    /// Makes units of empty stores that [`Store::new`] has made, and returns once an epoch has them.
    pub fn add(&self, node: &Node, units: &[Store], wait: Wait) -> Result<()> {
        let (deadline, mut count) = (node.stores()?.transfers.deadline(wait), 0);
        self.0.change(|authority| {
            authority.add(units.iter().map(|unit| unit.contacts[0].0.clone()));
            count = authority.units().count();
        });
        while self.0.view().ok_or_else(closed)?.units.len() < count {
            deadline
                .poll_for(&mut [], POLL_INTERVAL)
                .map_err(|error| error.during("joining units into a store"))?;
        }
        Ok(())
    }

    /// Says that a unit has gone for good. Otherwise that shows only if its host still answers.
    pub fn remove(&self, unit: &Store) {
        self.0.change(|authority| {
            let id = authority.units().position(|ticket| *ticket == unit.contacts[0].0);
            id.into_iter().for_each(|id| authority.remove(id as u32));
        });
    }

    /// Whether a unit that was added is known to have exited.
    pub fn has_lost(&self, unit: &Store) -> bool {
        let dead = (unit.contacts[0].0.clone(), Status::Dead);
        self.0.view().is_some_and(|view| view.units.contains(&dead))
    }

    /// A handle on the store. `None` once that has been closed.
    pub fn store(&self) -> Option<Store> {
        let view = self.0.view()?;
        let members =
            view.members().iter().take(CONTACTS).map(|&unit| &view.units[unit as usize].0);
        Some(Store {
            contacts: [&self.0.ticket].into_iter().chain(members).cloned().map(Ref).collect(),
        })
    }
}
