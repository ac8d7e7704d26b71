//! Chooses among the sources that hold the same tile of a merged value.

use std::collections::HashSet;

use tensorway_proto::identity::PeerId;

use super::shards::Merged;
use crate::runtime::random;
use crate::{Ref, host};

/// What earlier attempts at a get have learnt about its sources.
#[derive(Clone, Debug, Default)]
pub struct Failover {
    /// Sources that have failed or been slow. They are asked only for what no other has.
    pub avoided: HashSet<PeerId>,
    /// Those of them that have failed in this very get, and are not asked again.
    pub lost: HashSet<PeerId>,
    /// Whether to give up early on any other source that does not answer.
    pub hasty: bool,
}

impl Failover {
    /// Whether the source of `reference` is among [`Self::avoided`].
    pub fn avoids(&self, reference: &Ref) -> bool {
        self.avoided.contains(&reference.0.source.id)
    }

    pub(crate) fn has_lost(&self, reference: &Ref) -> bool {
        self.lost.contains(&reference.0.source.id)
    }

    fn health(&self, reference: &Ref) -> Health {
        match (self.has_lost(reference), self.avoids(reference)) {
            (true, _) => Health::Lost,
            (false, true) => Health::Avoided,
            (false, false) => Health::Fine,
        }
    }
}

/// From the best source to read to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Fine,
    /// Another shard of its copy of a tensor is on a source that is avoided or lost.
    Incomplete,
    Avoided,
    Lost,
}

impl Merged {
    /// The healthiest source of each group that has the same metadata. Theirs together describe
    /// the whole.
    pub fn describers(&self, failover: &Failover) -> Vec<usize> {
        let health = |source: &&usize| failover.health(&self.refs[**source]);
        self.groups.iter().filter_map(|group| group.iter().min_by_key(health)).copied().collect()
    }
}

pub(crate) struct Chooser {
    health: Vec<Health>,
    /// Whether each source is on this host.
    near: Vec<bool>,
    /// The bytes planned for each.
    load: Vec<usize>,
    /// Settles ties, so that readers start on different sources.
    rotation: usize,
}

impl Chooser {
    pub fn new(Merged { refs, index, .. }: &Merged, failover: &Failover, relays: bool) -> Self {
        let mut health: Vec<_> = refs.iter().map(|each| failover.health(each)).collect();
        if !failover.avoided.is_empty() {
            for source in index.companions(|source| failover.avoids(&refs[source as usize])) {
                health[source as usize] = health[source as usize].max(Health::Incomplete);
            }
        }
        // Readers that relay must all choose alike, to want the same sequence of bytes.
        let here = host::id();
        Self {
            health,
            near: refs.iter().map(|each| !relays && each.0.source.host == here).collect(),
            load: vec![0; refs.len()],
            rotation: if relays { 0 } else { usize::from_ne_bytes(random::bytes()) },
        }
    }

    /// One of `owners`, which are two or more. Unless they are known to be `equal` it is the first
    /// healthy one, so that every tensor and every reader has the bytes of the same replica.
    pub fn choose(&mut self, owners: &[u32], equal: bool, bytes: usize) -> u32 {
        let chosen = if equal {
            let rotated =
                owners.iter().cycle().skip(self.rotation % owners.len()).take(owners.len());
            rotated.min_by_key(|&&owner| {
                let owner = owner as usize;
                (self.health[owner].max(Health::Incomplete), !self.near[owner], self.load[owner])
            })
        } else {
            owners.iter().min_by_key(|&&owner| self.health[owner as usize])
        };
        let chosen = chosen.map_or(owners[0], |&owner| owner);
        self.load[chosen as usize] += bytes;
        chosen
    }
}
