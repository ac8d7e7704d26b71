//! The ways from this process to a peer, and the order in which to try them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use tensorway_proto::identity::{Contact, Endpoint, HostId};

use crate::host::interface::{self, Interface};
use crate::host::selector::{Selector, Subnet};
use crate::transport::tcp;
use crate::{Config, Result, Transport, host};

/// One way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Door {
    Unix,
    Tcp(Way),
}

/// One of a peer's addresses, as seen from this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Way {
    pub to: SocketAddr,
    /// Our end, if the settings have a say in it.
    pub from: Option<IpAddr>,
    /// Which of the peer's interfaces.
    pub rail: u8,
    pub place: Place,
}

/// Where a peer's address lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// In one of our subnets, so it ought to answer.
    Adjacent,
    /// Behind a router, or on a network that we are not on at all.
    Distant,
    /// This host has it too. Unless the peer is here, it is a bridge such as `docker0`.
    Ours,
}

impl Door {
    pub fn rail(&self) -> Option<u8> {
        match self {
            Self::Unix => None,
            Self::Tcp(way) => Some(way.rail),
        }
    }
}

impl fmt::Display for Door {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix => f.write_str("its Unix socket"),
            Self::Tcp(way) => way.to.fmt(f),
        }
    }
}

/// This host's end of every door.
pub(super) struct Here {
    pub id: HostId,
    /// The interfaces that the settings choose, best first.
    pub chosen: Vec<Interface>,
    all: Vec<Interface>,
    selector: Selector,
    transports: Vec<Transport>,
}

fn subnets(interfaces: &[Interface]) -> impl Iterator<Item = Subnet> {
    interfaces.iter().flat_map(|interface| interface.addresses.iter().copied())
}

impl Here {
    pub fn new(config: &Config) -> Result<Self> {
        let all = interface::survey();
        Ok(Self {
            id: host::id(),
            chosen: interface::choose(&all, &config.interfaces)?,
            all,
            selector: config.interfaces.clone(),
            transports: config.transports.clone(),
        })
    }

    /// The name of the interface that has `address`.
    pub fn interface_with(&self, address: IpAddr) -> Option<String> {
        let has = |one: &&Interface| one.addresses.iter().any(|net| net.address == address);
        self.all.iter().find(has).map(|one| one.name.clone())
    }

    fn both_allow(&self, contact: &Contact, transport: Transport) -> bool {
        self.transports.contains(&transport) && contact.transports.contains(&transport)
    }

    fn may_use_network(&self, contact: &Contact) -> bool {
        self.both_allow(contact, Transport::Tcp) || self.both_allow(contact, Transport::Rdma)
    }

    /// The doors that both sides' settings allow, best first.
    pub fn doors(&self, contact: &Contact) -> Vec<Door> {
        let (same_host, mut ways) = (contact.host == self.id, Vec::new());
        if self.may_use_network(contact) {
            for endpoint in &contact.endpoints {
                ways.extend(self.way(endpoint, same_host, &ways));
            }
        }
        let rank = |way: &Way| {
            let chosen = subnets(&self.chosen).position(|net| Some(net.address) == way.from);
            (way.place == Place::Ours, chosen.filter(|_| self.selector.is_explicit()))
        };
        ways.sort_by_key(rank);
        // The host's id is only a hint, and it costs nothing to try.
        let unix = self.both_allow(contact, Transport::Shm).then_some(Door::Unix);
        unix.into_iter().chain(ways.into_iter().map(Door::Tcp)).collect()
    }

    /// `None` if the way to `endpoint` is through an interface that the settings do not choose.
    fn way(&self, endpoint: &Endpoint, same_host: bool, earlier: &[Way]) -> Option<Way> {
        let (to, ip) = (endpoint.address, endpoint.address.ip());
        let place = match subnets(&self.all).filter(|net| net.contains(ip)).collect::<Vec<_>>() {
            _ if ip.is_loopback() && !same_host => return None,
            around if around.iter().any(|net| net.address == ip) => Place::Ours,
            around if around.is_empty() => Place::Distant,
            _ => Place::Adjacent,
        };
        let mut from = None;
        if self.selector.is_set() && !same_host {
            // Several of our interfaces in one subnet each take one of the peer's.
            let uses = |&own: &IpAddr| earlier.iter().filter(|way| way.from == Some(own)).count();
            let adjacent = subnets(&self.chosen).filter(|net| net.contains(ip));
            let is_chosen = |&own: &IpAddr| subnets(&self.chosen).any(|net| net.address == own);
            let routed = || tcp::route_to(to).filter(is_chosen);
            from = Some(adjacent.map(|net| net.address).min_by_key(uses).or_else(routed)?);
        }
        Some(Way { to, from, rail: endpoint.interface, place })
    }

    /// What to look at when no door leads to `contact`.
    pub fn hint(&self, contact: &Contact) -> String {
        let names = |transports: &[Transport]| {
            transports.iter().map(|transport| transport.name()).collect::<Vec<_>>().join(",")
        };
        if !self.may_use_network(contact) {
            return format!(
                "no path is open to both sides: the peer allows {} and this process {}; check \
                 TENSORWAY_TRANSPORTS on both",
                names(&contact.transports),
                names(&self.transports),
            );
        }
        let theirs: Vec<_> = contact.endpoints.iter().map(|one| one.address.to_string()).collect();
        let describe = |one: &Interface| {
            let addresses: Vec<_> = one.addresses.iter().map(Subnet::to_string).collect();
            format!("{} ({})", one.name, addresses.join(", "))
        };
        let ours: Vec<_> = self.chosen.iter().take(8).map(describe).collect();
        format!(
            "the peer listens on {}, and this process may use {}; check TENSORWAY_INTERFACES on \
             both, and that no firewall blocks TENSORWAY_PORTS",
            if theirs.is_empty() { "no address".to_owned() } else { theirs.join(", ") },
            ours.join(", "),
        )
    }
}

/// A peer's doors in the order for one connection.
pub(super) struct Ranking {
    pub doors: Vec<Door>,
    /// How many of the peer's interfaces share a transfer.
    pub rails: usize,
    /// Why one that should have a share has none.
    pub detour: Option<String>,
}

impl Ranking {
    /// `silent` says why an address is not expected to answer. Those come last. If `striped`,
    /// each `lane` starts at the next interface.
    pub fn new(
        doors: &[Door],
        silent: impl Fn(&Way) -> Option<String>,
        striped: bool,
        lane: usize,
    ) -> Self {
        let (mut rails, mut missed, mut ranked) = (Vec::new(), Vec::new(), Vec::new());
        for &door in doors {
            let Door::Tcp(way) = door else {
                ranked.push((false, door));
                continue;
            };
            let why = silent(&way);
            ranked.push((why.is_some(), door));
            match why {
                _ if !rails.is_empty() && (!striped || way.place == Place::Ours) => {}
                None if rails.contains(&way.rail) => {}
                None => rails.push(way.rail),
                Some(why) => missed.push((way, why)),
            }
        }
        let wanted = rails.get(lane % rails.len().max(1)).copied();
        ranked.sort_by_key(|(silent, door)| (*door != Door::Unix, *silent, door.rail() != wanted));
        let expected = |way: &Way| striped || way.place == Place::Adjacent;
        let missed = missed.iter().find(|(way, _)| expected(way) && !rails.contains(&way.rail));
        Self {
            doors: ranked.into_iter().map(|(_, door)| door).collect(),
            rails: rails.len(),
            detour: missed.map(|(way, why)| {
                format!("the peer's address {} cannot be reached: {why}", way.to.ip())
            }),
        }
    }
}
