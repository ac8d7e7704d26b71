//! The ways from this process to a peer, and the order in which to try them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use tensorway_proto::identity::{Contact, Endpoint, HostId};

use crate::host::interface::{self, Interface};
use crate::host::selector::Selector;
use crate::link::tcp;
use crate::{Config, Result, Transport, host};

/// One way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Unix,
    Tcp(TcpRoute),
}

/// One of a peer's addresses, as seen from this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TcpRoute {
    pub to: SocketAddr,
    /// Our end, if the settings have a say in it.
    pub from: Option<IpAddr>,
    /// Which of the peer's interfaces.
    pub rail: u8,
    pub locality: Locality,
}

/// Where a peer's address lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Locality {
    /// In one of our subnets, so it ought to answer.
    Adjacent,
    /// Behind a router, or on a network that we are not on at all.
    Distant,
    /// This host has it too. Unless the peer is here, it is a bridge such as `docker0`.
    Ours,
}

impl Route {
    pub fn transport(self) -> Transport {
        if self == Self::Unix { Transport::Shm } else { Transport::Tcp }
    }

    pub fn rail(&self) -> Option<u8> {
        match self {
            Self::Unix => None,
            Self::Tcp(tcp_route) => Some(tcp_route.rail),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix => f.write_str("its Unix socket"),
            Self::Tcp(tcp_route) => tcp_route.to.fmt(f),
        }
    }
}

/// This host's end of every route.
pub(super) struct LocalInterfaces {
    pub id: HostId,
    /// The interfaces that the settings choose, best first.
    pub chosen: Vec<Interface>,
    all: Vec<Interface>,
    selector: Selector,
    transports: Vec<Transport>,
}

fn subnets(interfaces: &[Interface]) -> impl Iterator<Item = IpNet> {
    interfaces.iter().flat_map(|interface| interface.addresses.iter().copied())
}

impl LocalInterfaces {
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
        let has = |one: &&Interface| one.addresses.iter().any(|net| net.addr() == address);
        self.all.iter().find(has).map(|one| one.name.clone())
    }

    fn both_allow(&self, contact: &Contact, transport: Transport) -> bool {
        self.transports.contains(&transport) && contact.transports.contains(&transport)
    }

    fn may_use_network(&self, contact: &Contact) -> bool {
        self.transports.iter().any(|&each| each != Transport::Shm && self.both_allow(contact, each))
    }

    /// The routes that both sides' settings allow, best first.
    pub fn routes(&self, contact: &Contact) -> Vec<Route> {
        let (same_host, mut tcp_routes) = (contact.host == self.id, Vec::new());
        if self.may_use_network(contact) {
            for endpoint in &contact.endpoints {
                tcp_routes.extend(self.tcp_route(endpoint, same_host, &tcp_routes));
            }
        }
        let rank = |tcp_route: &TcpRoute| {
            let chosen = subnets(&self.chosen).position(|net| Some(net.addr()) == tcp_route.from);
            (tcp_route.locality == Locality::Ours, chosen.filter(|_| self.selector.is_explicit()))
        };
        tcp_routes.sort_by_key(rank);
        // The host's id is only a hint, and it costs nothing to try.
        let unix = self.both_allow(contact, Transport::Shm).then_some(Route::Unix);
        unix.into_iter().chain(tcp_routes.into_iter().map(Route::Tcp)).collect()
    }

    /// `None` if the way to `endpoint` is through an interface that the settings do not choose.
    fn tcp_route(
        &self,
        endpoint: &Endpoint,
        same_host: bool,
        earlier: &[TcpRoute],
    ) -> Option<TcpRoute> {
        let (to, ip) = (endpoint.address, endpoint.address.ip().to_canonical());
        let locality = match subnets(&self.all).filter(|net| net.contains(&ip)).collect::<Vec<_>>()
        {
            _ if ip.is_loopback() && !same_host => return None,
            around if around.iter().any(|net| net.addr() == ip) => Locality::Ours,
            around if around.is_empty() => Locality::Distant,
            _ => Locality::Adjacent,
        };
        let mut from = None;
        if self.selector.is_set() && !same_host {
            // Several of our interfaces in one subnet each take one of the peer's.
            let uses = |&own: &IpAddr| {
                earlier.iter().filter(|tcp_route| tcp_route.from == Some(own)).count()
            };
            let adjacent = subnets(&self.chosen).filter(|net| net.contains(&ip));
            let is_chosen = |&own: &IpAddr| subnets(&self.chosen).any(|net| net.addr() == own);
            let routed = || tcp::route_to(to).filter(is_chosen);
            from = Some(adjacent.map(|net| net.addr()).min_by_key(uses).or_else(routed)?);
        }
        Some(TcpRoute { to, from, rail: endpoint.interface, locality })
    }

    /// What to look at when no route leads to `contact`.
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
            let addresses: Vec<_> = one.addresses.iter().map(IpNet::to_string).collect();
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

/// A peer's routes in the order for one connection.
pub(super) struct Ranking {
    pub routes: Vec<Route>,
    /// How many of the peer's interfaces share a transfer.
    pub rails: usize,
    /// Why one that should have a share has none.
    pub detour: Option<String>,
}

impl Ranking {
    /// `silent` says why an address is not expected to answer. Those come last. If `striped`,
    /// each `lane` starts at the next interface.
    pub fn new(
        routes: &[Route],
        silent: impl Fn(&TcpRoute) -> Option<String>,
        striped: bool,
        lane: usize,
    ) -> Self {
        let (mut rails, mut missed, mut ranked) = (Vec::new(), Vec::new(), Vec::new());
        for &route in routes {
            let Route::Tcp(tcp_route) = route else {
                ranked.push((false, route));
                continue;
            };
            let why = silent(&tcp_route);
            ranked.push((why.is_some(), route));
            match why {
                _ if !rails.is_empty() && (!striped || tcp_route.locality == Locality::Ours) => {}
                None if rails.contains(&tcp_route.rail) => {}
                None => rails.push(tcp_route.rail),
                Some(why) => missed.push((tcp_route, why)),
            }
        }
        let wanted = rails.get(lane % rails.len().max(1)).copied();
        ranked.sort_by_key(|(silent, route)| {
            (*route != Route::Unix, *silent, route.rail() != wanted)
        });
        let expected = |tcp_route: &TcpRoute| striped || tcp_route.locality == Locality::Adjacent;
        let missed = missed
            .iter()
            .find(|(tcp_route, _)| expected(tcp_route) && !rails.contains(&tcp_route.rail));
        Self {
            routes: ranked.into_iter().map(|(_, route)| route).collect(),
            rails: rails.len(),
            detour: missed.map(|(tcp_route, why)| {
                format!("the peer's address {} cannot be reached: {why}", tcp_route.to.ip())
            }),
        }
    }
}
