//! Numbered slots at each NIC, by which a host's processes spread out without talking.
//!
//! A slot is an abstract socket name: not a file, and free again as soon as its holder dies.

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tensorway_sys::fork::Fd;

/// Holds the slot for as long as the result lives. `None` if another process has it.
pub(crate) fn take(nic: &str, number: u32) -> Option<Fd> {
    let name =
        SocketAddrUnix::new_abstract_name(format!("tensorway-seat-{nic}-{number}").as_bytes())
            .ok()?;
    let socket = Fd::open(|| {
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
    })
    .ok()?;
    net::bind(&socket, &name).ok().map(|()| socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_has_one_holder_and_is_free_once_it_goes() {
        let nic = format!("test{}", std::process::id());
        let held = take(&nic, 0).unwrap();
        assert!(take(&nic, 0).is_none() && take(&nic, 1).is_some());
        drop(held);
        assert!(take(&nic, 0).is_some());
    }
}
