//! Opens the host's RDMA devices, and finds the ports that the settings choose.

use std::io;
use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::Arc;

use tensorway_sys::verbs::{self, Device, Port};

use crate::host::selector::Selector;
use crate::host::{limits, topology};
use crate::memory::Registrations;
use crate::{Error, ErrorKind, Result};

const INSTALL: &str =
    "install rdma-core (`apt install libibverbs1 ibverbs-providers` or `dnf install libibverbs`)";

/// Every port of every device that could be opened, and what is wrong with the rest.
#[derive(Default)]
pub(crate) struct Devices {
    pub ports: Vec<(Arc<Device>, Port)>,
    /// Each with its remedy.
    pub problems: Vec<String>,
}

/// Such as `mlx5_0:1`.
pub(crate) fn port_name(device: &Device, port: &Port) -> String {
    format!("{}:{}", device.name(), port.number)
}

impl Devices {
    pub fn open() -> Self {
        let mut found = Self::default();
        let in_kernel = topology::kernel_devices(Path::new("/sys")).join(", ");
        let problem = match verbs::device_names() {
            Ok(names) if !names.is_empty() => {
                names.iter().for_each(|name| found.add(name));
                return found;
            }
            _ if in_kernel.is_empty() => "this host has no RDMA device; if it has a card, load \
                                          the driver (`modprobe mlx5_ib`)"
                .to_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => format!("{error}; {INSTALL}"),
            Err(error) => format!("cannot list the RDMA devices: {error}"),
            Ok(_) if !Path::new("/dev/infiniband").exists() => format!(
                "the kernel has {in_kernel}, but /dev/infiniband is missing; run `modprobe \
                 ib_uverbs`, and give a container the devices (`--device /dev/infiniband`)"
            ),
            Ok(_) => {
                format!("libibverbs has no InfiniBand or RoCE driver for {in_kernel}; {INSTALL}")
            }
        };
        found.problems.push(problem);
        found
    }

    fn add(&mut self, name: &str) {
        match Device::open(name).and_then(|device| Ok((device.ports()?, device))) {
            Ok((ports, device)) => {
                self.ports.extend(ports.into_iter().map(|port| (device.clone(), port)));
            }
            Err(error) => self.problems.push(format!(
                "cannot open {name}: {}; check that this user may read and write \
                 /dev/infiniband/uverbs*",
                limits::explain(&error, 0)
            )),
        }
    }

    /// The ports that `selector` chooses. It is an error if it names one that is not here.
    pub fn choose(&self, selector: &Selector) -> Result<Vec<&(Arc<Device>, Port)>> {
        let names: Vec<_> =
            self.ports.iter().map(|(device, port)| port_name(device, port)).collect();
        let devices = self.ports.iter().map(|(device, _)| device.name());
        let known: Vec<_> = names.iter().map(String::as_str).chain(devices).collect();
        let is_chosen =
            |(device, port): &&(Arc<Device>, Port)| chosen_gids(selector, device, port).is_some();
        let chosen: Vec<_> = self.ports.iter().filter(is_chosen).collect();
        let wrong = match selector.unknown(&known) {
            Some(name) => format!("there is no RDMA device '{name}'"),
            None if chosen.is_empty() && !names.is_empty() => {
                "it chooses no RDMA device".to_owned()
            }
            None => return Ok(chosen),
        };
        let mut facts = vec![format!("rdma_devices is \"{selector}\", but {wrong}")];
        facts.extend((!names.is_empty()).then(|| format!("this host has {}", names.join(", "))));
        facts.extend(self.problems.iter().cloned());
        Err(Error::new(ErrorKind::Config, facts.join("; ")))
    }
}

/// The addresses of a port that `selector` chooses, best first. `None` if it leaves the port out.
pub(super) fn chosen_gids(
    selector: &Selector,
    device: &Device,
    port: &Port,
) -> Option<Vec<Ipv6Addr>> {
    let names = [device.name(), &port_name(device, port)];
    let mut gids: Vec<_> = port.gids.iter().map(|gid| gid.address).collect();
    let named = selector.rank(&names, None).is_some();
    gids.retain(|gid| selector.rank(&names, Some((*gid).into())).is_some());
    // Link-local addresses are the only ones that an excluded subnet leaves a RoCE port with.
    let emptied = gids.len() < port.gids.len() && gids.iter().all(Ipv6Addr::is_unicast_link_local);
    gids.sort_by_key(|gid| (gid.is_unicast_link_local(), gid.to_ipv4_mapped().is_none()));
    ((named || !gids.is_empty()) && !(named && emptied)).then_some(gids)
}

/// Says why `device` refused to pin `len` bytes, or with none to make a queue pair.
pub(super) fn refusal(device: &Device, error: &io::Error, len: usize) -> String {
    let what = if len > 0 { "register memory" } else { "make a queue pair" };
    format!("cannot {what} on {}: {}", device.name(), limits::explain(error, len))
}

/// Makes something that RDMA cannot do without, which pins `len` bytes. If a limit is in the way,
/// the registrations that are only kept for speed give way.
pub(super) fn retry_with_room<T>(
    device: &Device,
    len: usize,
    make: impl Fn() -> io::Result<T>,
) -> Result<T> {
    let again = |_| {
        Registrations::unpin_idle();
        make()
    };
    make()
        .or_else(again)
        .map_err(|error| Error::new(ErrorKind::Capacity, refusal(device, &error, len)))
}
