//! Who is a member of a store in one epoch, and which of them are the homes of a key.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::ticket::Ticket;

/// A unit's place in [`View::units`], which it keeps in every epoch.
pub type UnitId = u32;

/// Keys are hashed to this many shards, and all keys of a shard have the same homes.
pub(super) const SHARDS: u16 = 1024;

pub(super) fn hash(key: &str) -> u64 {
    xxh3_64(key.as_bytes())
}

pub(super) fn shard(key: &str) -> u16 {
    hash(key) as u16 % SHARDS
}

/// What a unit is to the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    /// It has a part of the directory, and takes new blobs.
    Member,
    /// It has stopped answering. A blob never changes, so those that it holds may still be read.
    Expelled,
    /// Its process has exited.
    Dead,
}

/// The membership of one epoch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// Counts the changes of membership.
    pub epoch: u64,
    /// How many copies of each value are wanted.
    pub wanted_copies: u32,
    /// Every unit that the store has had.
    pub units: Vec<(Ticket, Status)>,
    /// The shards whose homes have all died at once, in order. A key that they lack may be lost.
    pub lost_shards: Vec<u16>,
    #[serde(skip)]
    pub(super) cache: OnceLock<Cache>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Cache {
    members: Vec<UnitId>,
    /// Those of each shard in turn.
    homes: Vec<UnitId>,
}

impl View {
    /// The view of a store that has one unit and no authority.
    pub fn alone(unit: Ticket) -> Self {
        Self { wanted_copies: 1, units: vec![(unit, Status::Member)], ..Self::default() }
    }

    fn cache(&self) -> &Cache {
        self.cache.get_or_init(|| {
            let is_member = |&unit: &UnitId| self.status(unit) == Status::Member;
            let members: Vec<_> = (0..self.units.len() as UnitId).filter(is_member).collect();
            let count = members.len().min(self.wanted_copies.max(2) as usize);
            let best = |shard| ranked(&members, shard).take(count);
            Cache { homes: (0..u64::from(SHARDS)).flat_map(best).collect(), members }
        })
    }

    /// A unit that this view does not know has joined later, and so counts as no member.
    pub fn status(&self, unit: UnitId) -> Status {
        self.units.get(unit as usize).map_or(Status::Expelled, |(_, status)| *status)
    }

    /// In order.
    pub fn members(&self) -> &[UnitId] {
        &self.cache().members
    }

    /// How many copies a put makes.
    pub fn copies(&self) -> usize {
        self.members().len().min(self.wanted_copies as usize)
    }

    /// How many homes each key has. It is two even for one copy, so that a lost key is known by name.
    pub fn replicas(&self) -> usize {
        self.cache().homes.len() / SHARDS as usize
    }

    pub(super) fn homes(&self, shard: u16) -> &[UnitId] {
        &self.cache().homes[(shard % SHARDS) as usize * self.replicas()..][..self.replicas()]
    }

    /// The units that keep the record of `key`.
    pub fn homes_of(&self, key: &str) -> &[UnitId] {
        if self.members().len() == 1 { self.members() } else { self.homes(shard(key)) }
    }

    /// Whether the record of `key` would have been lost, if it had one.
    pub fn may_have_lost(&self, key: &str) -> bool {
        !self.lost_shards.is_empty() && self.lost_shards.binary_search(&shard(key)).is_ok()
    }
}

/// Rendezvous hashing: a unit that comes or goes changes the order of no others.
pub(super) fn ranked(units: &[UnitId], seed: u64) -> impl Iterator<Item = UnitId> + use<> {
    let mut units = units.to_vec();
    units.sort_by_cached_key(|unit| xxh3_64_with_seed(&unit.to_le_bytes(), seed));
    units.into_iter()
}
