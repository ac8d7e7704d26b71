//! Opens TCP sockets, set up for bulk data and for noticing a host that has vanished.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tensorway_sys::fork::Fd;

/// A host that has acknowledged nothing for this long is taken to be gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(20);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

fn socket(address: IpAddr) -> io::Result<Fd> {
    let socket = Fd::open(|| {
        net::socket_with(
            family(address),
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )
    })?;
    // Accepted sockets inherit these from the listener.
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_user_timeout(&socket, SILENCE_LIMIT.as_millis() as u32)?;
    Ok(socket)
}

/// Listens on `address`, and says on which port if that was left to the system.
pub(crate) fn listen(address: SocketAddr) -> io::Result<(Fd, SocketAddr)> {
    let socket = socket(address.ip())?;
    // A restarted process must be able to take the port that its forerunner had.
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, i32::MAX)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

/// Starts to connect. The socket becomes writable once that has succeeded or failed.
pub(crate) fn connect(address: SocketAddr, from: Option<IpAddr>) -> io::Result<Fd> {
    let socket = socket(address.ip())?;
    if let Some(from) = from {
        net::bind(&socket, &SocketAddr::new(from, 0))?;
    }
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

/// Lets the peer leave its window shut for any time. The limit on silence would count that too.
pub(crate) fn wait_for_slow_reader(socket: &Fd) -> io::Result<()> {
    Ok(sockopt::set_tcp_user_timeout(socket, 0)?)
}

/// Whether the host at the other end of a socket, idle since `used_at`, has stopped answering.
pub(crate) fn has_gone_quiet(socket: &Fd, used_at: Instant) -> bool {
    used_at.elapsed() >= 2 * PROBE_INTERVAL
        && tensorway_sys::socket::unanswered_probes(socket).is_ok_and(|probes| probes >= 2)
}

/// The address of this host that `socket` uses.
pub(crate) fn own_address(socket: &Fd) -> Option<IpAddr> {
    SocketAddr::try_from(net::getsockname(socket).ok()?).ok().map(|address| address.ip())
}

/// The address from which the routing table would reach `address`. Nothing is sent.
pub(crate) fn route_to(address: SocketAddr) -> Option<IpAddr> {
    let open =
        || net::socket_with(family(address.ip()), SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let socket = Fd::open(open).ok()?;
    net::connect(&socket, &address).ok()?;
    own_address(&socket)
}
