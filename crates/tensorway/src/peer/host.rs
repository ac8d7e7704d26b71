//! What this process can find out about where it runs.

use std::fs;
use std::net::IpAddr;

use tensorway_proto::identity::{HostId, Name};

pub(crate) fn name() -> Name {
    Name {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        pid: std::process::id(),
    }
}

/// Equal for processes that share loopback and abstract sockets. It is only a hint, since cloned
/// virtual machines share it too: the handshake has the last word.
pub(crate) fn id() -> HostId {
    let boot =
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| name().host);
    HostId::of(&format!("{boot}{:?}", fs::read_link("/proc/self/ns/net").ok()))
}

/// The addresses on which a peer might reach this host: IPv4 first, and loopback last.
pub(crate) fn addresses() -> Vec<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let usable = interfaces.iter().filter(|interface| !interface.is_link_local());
    let mut addresses: Vec<_> = usable.map(|interface| interface.ip()).collect();
    addresses.sort_by_key(|address| (address.is_loopback(), address.is_ipv6()));
    addresses
}
