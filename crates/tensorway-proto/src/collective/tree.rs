//! Rank 0's record of the tree along which notices travel.
//!
//! The first rank to come from a host is its relay, and the parent of the host's other ranks. The
//! relays hang under rank 0 and under each other, so no rank's links grow with the group.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::Rank;
use super::topology::HostKey;
use crate::identity::Contact;

/// The most relays under one rank. It keeps 1,056 hosts within two hops of rank 0, and what a relay
/// sends of a roster of 8,192 ranks under 40 MiB.
pub(super) const FAN_OUT: usize = 32;

struct Node {
    contact: Arc<Contact>,
    parent: Rank,
    /// Some may have moved under rank 0 since.
    children: Vec<Rank>,
}

#[derive(Default)]
pub(super) struct Tree {
    nodes: BTreeMap<Rank, Node>,
    relay_by_host: HashMap<HostKey, Rank>,
    /// In the order in which they came, so rank 0 is the first.
    relays: Vec<Rank>,
    /// The ranks that have no link to their parent yet.
    pub unattached: BTreeSet<Rank>,
}

impl Tree {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn contact(&self, rank: Rank) -> Option<&Arc<Contact>> {
        self.nodes.get(&rank).map(|node| &node.contact)
    }

    /// In the order of the ranks.
    pub fn contacts(&self) -> impl Iterator<Item = &Arc<Contact>> {
        self.nodes.values().map(|node| &node.contact)
    }

    pub fn parent(&self, rank: Rank) -> Option<Rank> {
        self.nodes.get(&rank).map(|node| node.parent)
    }

    /// Whether any rank is further than one hop from rank 0.
    pub fn is_deep(&self) -> bool {
        self.nodes.values().any(|node| node.parent != Rank::COORDINATOR)
    }

    /// Adds a rank that is not in the tree, and gives its parent. Rank 0 must come first.
    pub fn insert(&mut self, rank: Rank, contact: Arc<Contact>) -> Rank {
        let mut parent = *self.relay_by_host.entry(HostKey::of(&contact)).or_insert(rank);
        if parent == rank {
            self.relays.push(rank);
            parent = self.relays[self.relays.len().saturating_sub(2) / FAN_OUT];
        }
        if let Some(node) = self.nodes.get_mut(&parent).filter(|_| parent != Rank::COORDINATOR) {
            node.children.push(rank);
            self.unattached.insert(rank);
        }
        self.nodes.insert(rank, Node { contact, parent, children: Vec::new() });
        parent
    }

    /// Takes a rank out, and gives the children that it leaves behind.
    pub fn remove(&mut self, rank: Rank) -> Vec<Rank> {
        let Some(Node { contact, mut children, .. }) = self.nodes.remove(&rank) else {
            return Vec::new();
        };
        self.unattached.remove(&rank);
        if self.relay_by_host.get(&HostKey::of(&contact)) == Some(&rank) {
            self.relay_by_host.remove(&HostKey::of(&contact));
            self.relays.retain(|&relay| relay != rank);
        }
        children.retain(|&child| self.parent(child) == Some(rank));
        children
    }

    /// Makes rank 0 the parent of `rank`.
    pub fn move_to_root(&mut self, rank: Rank) {
        if let Some(node) = self.nodes.get_mut(&rank) {
            node.parent = Rank::COORDINATOR;
        }
    }
}
