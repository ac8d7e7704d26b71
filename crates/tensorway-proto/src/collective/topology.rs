//! Which ranks share a host, and the pattern of pairs that log-step algorithms follow.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;

use super::Rank;
use crate::identity::{Contact, HostId, PeerId, Transport};

/// Equal for the ranks that exchange bytes through shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HostKey(HostId, Option<PeerId>);

impl HostKey {
    /// A process whose settings forbid shared memory counts as a host of its own.
    pub fn of(contact: &Contact) -> Self {
        Self(contact.host, (!contact.transports.contains(&Transport::Shm)).then_some(contact.id))
    }
}

/// The ranks of a group, by host.
#[derive(Clone, Debug)]
pub struct Topology {
    hosts: Vec<Vec<Rank>>,
    order: Vec<Rank>,
}

impl Topology {
    /// From each rank's host, in the order of the ranks.
    pub fn new(hosts_by_rank: impl IntoIterator<Item = impl Hash + Eq>) -> Self {
        let (mut hosts, mut known) = (Vec::<Vec<Rank>>::new(), HashMap::new());
        for (rank, host) in hosts_by_rank.into_iter().enumerate() {
            let index = *known.entry(host).or_insert(hosts.len());
            hosts.resize(hosts.len().max(index + 1), Vec::new());
            hosts[index].push(Rank(rank as u32));
        }
        Self { order: hosts.concat(), hosts }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.order.len()
    }

    /// The ranks of each host.
    pub fn hosts(&self) -> &[Vec<Rank>] {
        &self.hosts
    }

    /// All ranks, host after host, so that a ring crosses each host's link once.
    pub fn order(&self) -> &[Rank] {
        &self.order
    }

    /// The ranks on the same host as `rank`, itself included.
    pub fn neighbours(&self, rank: Rank) -> &[Rank] {
        self.hosts.iter().find(|host| host.contains(&rank)).expect("every rank has a host")
    }

    /// The exchanges by which `me` learns that every rank has made the same call. Each
    /// [`AgreementStep::SendTo`] waits for every [`AgreementStep::ReceiveFrom`] before it, and so
    /// confirms those ranks.
    ///
    /// The pattern is the same for every collective, so ranks that disagree still meet.
    pub fn agreement(&self, me: Rank) -> Vec<AgreementStep> {
        match Butterfly::of(&self.order, me) {
            Butterfly::Folded(neighbour) => {
                vec![AgreementStep::SendTo(neighbour), AgreementStep::ReceiveFrom(neighbour)]
            }
            Butterfly::Member { folded, partners } => {
                let rounds = partners.iter().flat_map(|p| {
                    [AgreementStep::SendTo(p.rank), AgreementStep::ReceiveFrom(p.rank)]
                });
                folded
                    .map(AgreementStep::ReceiveFrom)
                    .into_iter()
                    .chain(rounds)
                    .chain(folded.map(AgreementStep::SendTo))
                    .collect()
            }
        }
    }
}

/// One step of an agreement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgreementStep {
    /// Describe this rank's call to another.
    SendTo(Rank),
    /// Check another's description.
    ReceiveFrom(Rank),
}

/// A rank's part in an exchange between pairs at doubling distances. That needs a power of two, so
/// each rank beyond one is folded into its neighbour, which acts for both.
pub(super) enum Butterfly {
    Folded(Rank),
    Member { folded: Option<Rank>, partners: Vec<Partner> },
}

pub(super) struct Partner {
    pub rank: Rank,
    pub is_above: bool,
    /// The positions of the members whose elements it has combined before this round.
    pub covers: Range<usize>,
}

pub(super) fn position(members: &[Rank], rank: Rank) -> usize {
    members.iter().position(|&member| member == rank).expect("a rank is among its own members")
}

impl Butterfly {
    pub fn of(members: &[Rank], me: Rank) -> Self {
        let (at, rounds) = (position(members, me), members.len().ilog2());
        let surplus = members.len() - (1 << rounds);
        if at < 2 * surplus && at % 2 == 1 {
            return Self::Folded(members[at - 1]);
        }
        let index = if at < 2 * surplus { at / 2 } else { at - surplus };
        let partner = |round: u32| {
            let other = index ^ (1 << round);
            let (place, first) =
                (|index: usize| index + index.min(surplus), other >> round << round);
            let covers = place(first)..place(first + (1 << round));
            Partner { rank: members[place(other)], is_above: other > index, covers }
        };
        Self::Member {
            folded: (at < 2 * surplus).then(|| members[at + 1]),
            partners: (0..rounds).map(partner).collect(),
        }
    }
}
