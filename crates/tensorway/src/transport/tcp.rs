//! Opens TCP sockets, set up for bulk data and for noticing a host that has vanished.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tensorway_sys::fork::Fd;

/// A host that has acknowledged nothing for this long is taken to be gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(20);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

fn socket(address: IpAddr) -> io::Result<Fd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = Fd::open(|| {
        net::socket_with(
            family,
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
    net::bind(&socket, &address)?;
    net::listen(&socket, i32::MAX)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

/// Starts to connect. The socket becomes writable once that has succeeded or failed.
pub(crate) fn connect(address: SocketAddr) -> io::Result<Fd> {
    let socket = socket(address.ip())?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}
