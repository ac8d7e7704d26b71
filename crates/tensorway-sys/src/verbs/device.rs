//! An open device with its protection domain, and what its ports can do.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::ffi;
use super::library::{Handle, Verbs, check, close_in_children, inherited, verbs};
use crate::fork::{self, Fd, ForkGeneration};

/// Calls `visit` with each device that has InfiniBand's transport, as RoCE does and iWARP does not.
fn each_device(verbs: &Verbs, mut visit: impl FnMut(&str, *mut ffi::Device)) -> io::Result<()> {
    let mut count = 0;
    // SAFETY: the list has `count` devices, which live until it is freed below.
    unsafe {
        let list = match Handle::new((verbs.ibv_get_device_list)(&mut count)) {
            // The kernel has no RDMA support loaded.
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(()),
            list => list?,
        };
        for &device in std::slice::from_raw_parts(list.get(), count.max(0) as usize) {
            let name = CStr::from_bytes_until_nul(&(*device).name).unwrap_or_default();
            if (*device).transport_type == ffi::TRANSPORT_IB {
                visit(&name.to_string_lossy(), device);
            }
        }
        (verbs.ibv_free_device_list)(list.get());
    }
    Ok(())
}

/// The InfiniBand and RoCE devices that the library has a driver for. Fails with `NotFound` if
/// there is no usable library.
pub fn device_names() -> io::Result<Vec<String>> {
    let (verbs, mut names) = (verbs()?, Vec::new());
    fork::postponed(|| each_device(verbs, |name, _| names.push(name.to_owned())))?;
    Ok(names)
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// An InfiniBand fabric.
    InfiniBand,
    /// Ethernet, over which we speak RoCE v2.
    Ethernet,
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the port's table.
    pub index: u8,
    /// On Ethernet, an IPv6 address or a mapped IPv4 one.
    pub address: Ipv6Addr,
    /// The index of the network interface that has the address, or 0.
    pub interface: u32,
}

/// A port as it was when asked. Addresses come and go with the link, so ask again to reconnect.
#[derive(Clone, Debug)]
pub struct Port {
    /// Counts from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// The bytes in a packet.
    pub mtu: u16,
    /// The most bytes in one read or send.
    pub max_message: u32,
    /// Its address within an InfiniBand subnet.
    pub lid: u16,
    /// Whether packets need a global header even within the subnet.
    pub needs_global_route: bool,
    /// Its addresses, apart from those of RoCE v1, which cannot be routed.
    pub gids: Vec<Gid>,
}

/// An open device, with the one protection domain that all its memory and queue pairs are in.
pub struct Device {
    pub(super) verbs: &'static Verbs,
    pub(super) context: Handle<ffi::Context>,
    domain: Option<Handle<ffi::Pd>>,
    pub(super) attributes: ffi::DeviceAttr,
    pub(super) generation: ForkGeneration,
    descriptors: Vec<Fd>,
    name: String,
}

impl Device {
    /// Opens one of [`device_names`].
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        let verbs = verbs()?;
        let mut device = fork::postponed(|| {
            let mut context = Err(io::Error::from_raw_os_error(libc::ENODEV));
            each_device(verbs, |found, device| {
                if found == name {
                    // SAFETY: the device is in a live list.
                    context = Handle::new(unsafe { (verbs.ibv_open_device)(device) });
                }
            })?;
            let context = context?;
            // SAFETY: the context is open, and `drop` disowns the descriptors before closing it.
            let descriptors = unsafe {
                let both = [(*context.get()).cmd_fd, (*context.get()).async_fd];
                both.into_iter().filter(|&fd| fd >= 0).map(|fd| close_in_children(fd)).collect()
            };
            let (attributes, generation, name) =
                (Default::default(), ForkGeneration::now(), name.to_owned());
            io::Result::Ok(Self {
                verbs,
                context,
                domain: None,
                attributes,
                generation,
                descriptors,
                name,
            })
        })?;
        // SAFETY: the context is open, and the attributes have the header's layout.
        unsafe {
            check((verbs.ibv_query_device)(device.context.get(), &mut device.attributes))?;
            device.domain = Some(Handle::new((verbs.ibv_alloc_pd)(device.context.get()))?);
        }
        Ok(Arc::new(device))
    }

    /// Such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Fails in a forked child, whose copies of the library's objects are the parent's.
    pub(super) fn ensure_ours(&self) -> io::Result<()> {
        if self.generation.is_current() { Ok(()) } else { Err(inherited()) }
    }

    pub(super) fn domain(&self) -> io::Result<*mut ffi::Pd> {
        self.ensure_ours()?;
        self.domain.as_ref().map(Handle::get).ok_or_else(inherited)
    }

    fn port_attributes(&self, number: u8) -> io::Result<ffi::PortAttr> {
        self.ensure_ours()?;
        let mut port = ffi::PortAttr::default();
        // SAFETY: the context is open, and this symbol fills no more than the fields we declare.
        check(unsafe { (self.verbs.ibv_query_port)(self.context.get(), number, &mut port) })?;
        Ok(port)
    }

    /// Whether a port can carry traffic now. Cheaper than [`Self::ports`].
    pub fn is_active(&self, port: u8) -> bool {
        self.port_attributes(port).is_ok_and(|port| port.state == ffi::PORT_ACTIVE)
    }

    /// Asks for the state and addresses of every port.
    pub fn ports(&self) -> io::Result<Vec<Port>> {
        let ports = (1..=self.attributes.phys_port_cnt)
            .map(|number| Ok((number, self.port_attributes(number)?)))
            .collect::<io::Result<Vec<_>>>()?;
        let room = ports.iter().map(|(_, port)| port.gid_tbl_len.max(1) as usize).sum();
        let mut table = vec![ffi::GidEntry::default(); room];
        // SAFETY: the context is open, and the table has room for `room` entries of this size.
        let count = unsafe {
            let (context, size) = (self.context.get(), size_of::<ffi::GidEntry>());
            (self.verbs._ibv_query_gid_table)(context, table.as_mut_ptr(), room, 0, size)
        };
        table.truncate(
            usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?,
        );
        let describe = |(number, port): (u8, ffi::PortAttr)| Port {
            number,
            active: port.state == ffi::PORT_ACTIVE,
            link_layer: match port.link_layer {
                ffi::LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            mtu: 128 << port.active_mtu.clamp(1, 5),
            max_message: port.max_msg_sz,
            lid: port.lid,
            needs_global_route: port.flags & ffi::PORT_GRH_REQUIRED != 0,
            gids: (table.iter())
                .filter(|gid| gid.port_num == number.into())
                .filter(|gid| gid.gid_type != ffi::GID_TYPE_ROCE_V1)
                .filter_map(|gid| {
                    let index = gid.gid_index.try_into().ok()?;
                    Some(Gid { index, address: gid.gid.0.into(), interface: gid.ndev_ifindex })
                })
                .collect(),
        };
        Ok(ports.into_iter().map(describe).collect())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        fork::postponed(|| {
            self.descriptors.drain(..).for_each(Fd::disown);
            // SAFETY: everything made from these holds the device, so none of it is left.
            unsafe {
                if let Some(domain) = &self.domain {
                    (self.verbs.ibv_dealloc_pd)(domain.get());
                }
                (self.verbs.ibv_close_device)(self.context.get());
            }
        });
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Device({})", self.name)
    }
}
