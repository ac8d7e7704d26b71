//! Opens the TCP sockets on which a node listens.

use std::io::ErrorKind::{AddrInUse, AddrNotAvailable};
use std::net::SocketAddr;

use tensorway_proto::identity::Endpoint;
use tensorway_sys::fork::Fd;

use crate::host::interface::Interface;
use crate::host::ports::Ports;
use crate::link::tcp;
use crate::runtime::random;
use crate::{Error, ErrorKind, Result};

/// Every ref lists the addresses, so a host with hundreds offers only its best.
const MAX_ENDPOINTS: usize = 16;
const MAX_OF_A_FAMILY: usize = 2;

/// Listens on the addresses of `interfaces`, in their order.
pub(crate) fn listen_on(interfaces: &[Interface], ports: &Ports) -> Result<Vec<(Fd, Endpoint)>> {
    let candidates = ports.candidates(usize::from_ne_bytes(random::bytes()));
    let addresses = (0..=u8::MAX).zip(interfaces).flat_map(|(number, interface)| {
        let all = interface.addresses.iter().map(move |net| (number, net.addr()));
        let family = move |v6| all.clone().filter(move |(_, ip)| ip.is_ipv6() == v6);
        family(false).take(MAX_OF_A_FAMILY).chain(family(true).take(MAX_OF_A_FAMILY))
    });
    let mut listening = Vec::new();
    for (interface, ip) in addresses.take(MAX_ENDPOINTS) {
        let mut tries = candidates.iter().map(|&port| tcp::listen(SocketAddr::new(ip, port)));
        match tries.find(|result| !result.as_ref().is_err_and(|error| error.kind() == AddrInUse)) {
            Some(Ok((socket, address))) => {
                listening.push((socket, Endpoint { address, interface }))
            }
            // An IPv6 address cannot be used until the network has been checked for a duplicate.
            Some(Err(error)) if error.kind() == AddrNotAvailable => {}
            Some(Err(error)) => {
                return Err(Error::from(error).during(format_args!("cannot listen on {ip}")));
            }
            None => {
                let message = format!(
                    "cannot listen on {ip}: every port is in use ({ports}); give TENSORWAY_PORTS \
                     one for each process of this host that puts values"
                );
                return Err(Error::new(ErrorKind::Capacity, message));
            }
        }
    }
    Ok(listening)
}
