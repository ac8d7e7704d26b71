//! Where rank 0 leaves its invitation, and the others find it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};
use tensorway_sys::fork::Fd;

use crate::link::tcp;
use crate::runtime::wait::Deadline;
use crate::{Error, ErrorKind, Result};

/// Far more than a host with hundreds of addresses needs.
const MAX_INVITATION: usize = 64 << 10;

/// A store that every rank can reach. A group uses one key, which only rank 0 writes.
pub trait KeyValueStore: Sync {
    /// Sets or replaces a value.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value, or `None` if there is none yet. It should not wait for one.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Whether no two groups can have one name here. Forming then spends no time looking for another.
    fn has_unique_names(&self) -> bool {
        false
    }
}

/// Where the ranks of a group meet. Whoever can read it while the group forms can join.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Rendezvous<'a> {
    /// `host:port`, on which rank 0 listens until all have come.
    Address(&'a str),
    /// A store. What earlier groups have left in it does no harm.
    Store(&'a dyn KeyValueStore),
}

/// A port on which rank 0 hands out its invitation.
pub(crate) struct BootstrapListener {
    pub socket: Fd,
    invitation: String,
}

impl BootstrapListener {
    /// Serves whoever is waiting. One who misses out comes again.
    pub fn serve(&self) {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        while let Ok(client) = Fd::open(|| net::accept_with(&self.socket, flags)) {
            let _ = net::send(&client, self.invitation.as_bytes(), SendFlags::NOSIGNAL);
        }
    }
}

fn key(name: &str) -> String {
    format!("tensorway/group/{name}")
}

/// The host as it was written, and its addresses. None at all if the name is not known yet.
fn resolve(address: &str) -> Result<(&str, Vec<SocketAddr>)> {
    let bare = address.trim().trim_start_matches("tcp://");
    match bare.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse().is_ok_and(|port: u16| port > 0) => {
            let mut found: Vec<_> = bare.to_socket_addrs().into_iter().flatten().collect();
            found.sort_by_key(SocketAddr::is_ipv6);
            Ok((host, found))
        }
        _ => Err(Error::new(
            ErrorKind::Config,
            format!("the rendezvous is {address:?}, but must be a store or host:port"),
        )),
    }
}

fn from_store(error: io::Error) -> Error {
    Error::new(ErrorKind::System, format!("the rendezvous store failed: {error}"))
}

impl Rendezvous<'_> {
    pub(crate) fn check(self) -> Result<()> {
        match self {
            Self::Address(address) => resolve(address).map(drop),
            Self::Store(_) => Ok(()),
        }
    }

    pub(crate) fn has_unique_names(self) -> bool {
        matches!(self, Self::Store(store) if store.has_unique_names())
    }

    /// Calls `on_taken` if another process listens at the address.
    pub(crate) fn publish(
        self,
        name: &str,
        invitation: String,
        on_taken: impl Fn() -> Result<()>,
    ) -> Result<Option<BootstrapListener>> {
        let address = match self {
            Self::Address(address) => address,
            Self::Store(store) => {
                return store
                    .set(&key(name), invitation.as_bytes())
                    .map(|()| None)
                    .map_err(from_store);
            }
        };
        let (host, found) = resolve(address)?;
        let mut problem = "the host's name is not known".to_owned();
        for mut place in found {
            // Debian maps a host's own name to loopback, which is not what the others will dial.
            let is_name = host.trim_matches(['[', ']']).parse::<IpAddr>().is_err();
            if place.ip().is_loopback() && is_name && !host.eq_ignore_ascii_case("localhost") {
                place.set_ip(Ipv4Addr::UNSPECIFIED.into());
            }
            match tcp::listen(place) {
                Ok((socket, _)) => return Ok(Some(BootstrapListener { socket, invitation })),
                Err(error) => {
                    if error.kind() == io::ErrorKind::AddrInUse {
                        on_taken()?;
                    }
                    problem = error.to_string();
                }
            }
        }
        let message = format!(
            "rank 0 must run on the rendezvous' host, and cannot listen on {address}: {problem}"
        );
        Err(Error::new(ErrorKind::Config, message))
    }

    /// The invitation that is there now. The inner error says why there is none yet.
    pub(crate) fn look(self, name: &str, deadline: &Deadline) -> Result<Result<Vec<u8>, String>> {
        let address = match self {
            Self::Address(address) => address,
            Self::Store(store) => {
                let found = store.get(&key(name)).map_err(from_store)?;
                return Ok(found.ok_or_else(|| format!("the store has no key {:?}", key(name))));
            }
        };
        let mut problem = format!("the host of {address} is not known");
        for place in resolve(address)?.1 {
            match download(place, deadline) {
                Ok(invitation) => return Ok(Ok(invitation)),
                Err(error) => problem = format!("{place}: {error}"),
            }
        }
        Ok(Err(problem))
    }
}

fn download(place: SocketAddr, deadline: &Deadline) -> Result<Vec<u8>> {
    let socket = tcp::connect(place, None)?;
    let (mut invitation, mut len) = (vec![0; MAX_INVITATION], 0);
    loop {
        deadline.poll(&mut [PollFd::new(&socket, PollFlags::IN)])?;
        match net::recv(&socket, &mut invitation[len..], RecvFlags::empty())?.0 {
            0 => return Ok(invitation[..len].to_vec()),
            more => len += more,
        }
    }
}
