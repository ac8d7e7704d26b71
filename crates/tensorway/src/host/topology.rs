//! Which NICs a process should use: the fastest, near its memory, and not its neighbours'.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::accelerator::{self, Accelerator};
use super::{list, read, status};

const INFINIBAND_CLASS: &str = "0x0207";
/// How many processes of a host are spread over each NIC before the rest just take the nearest.
const SLOTS: u32 = 256;

/// Where something sits in the machine, as far as is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PciLocation {
    pub numa: Option<u32>,
    /// From the PCIe root, through each switch, to the device.
    pci: PathBuf,
}

impl PciLocation {
    pub fn of(sys: &Path, device: &Path) -> Self {
        let inside = |path: PathBuf| {
            Some(path.strip_prefix(sys.join("devices").canonicalize().ok()?).ok()?.to_owned())
        };
        Self {
            numa: read(device.join("numa_node")).and_then(|node| node.parse().ok()),
            pci: device.canonicalize().ok().and_then(inside).unwrap_or_default(),
        }
    }

    fn is_across(&self, numa: Option<u32>) -> bool {
        self.numa.zip(numa).is_some_and(|(a, b)| a != b)
    }

    /// Smaller is nearer.
    pub fn distance(&self, other: &Self) -> (bool, Reverse<usize>) {
        let shared = self.pci.iter().zip(&other.pci).take_while(|(a, b)| a == b).count();
        (self.is_across(other.numa), Reverse(shared))
    }
}

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Nic {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub place: PciLocation,
    /// In Gbit/s, or 0 if the port is down or does not say.
    pub rate: u32,
}

impl Nic {
    pub fn describe(sys: &Path, device: &str, port: u8) -> Self {
        let directory = sys.join("class/infiniband").join(device);
        let file = |name| read(directory.join(format!("ports/{port}/{name}")));
        let rate = file("rate").and_then(|rate| rate.split([' ', '.']).next()?.parse().ok());
        let active = file("state").is_some_and(|state| state.ends_with(" ACTIVE"));
        Self {
            name: format!("{device}:{port}"),
            place: PciLocation::of(sys, &directory.join("device")),
            rate: rate.filter(|_| active).unwrap_or(0),
        }
    }
}

/// The RDMA devices that the kernel has, whether or not this process can open them.
pub(crate) fn kernel_devices(sys: &Path) -> Vec<String> {
    list(sys.join("class/infiniband"))
}

/// The PCI addresses of InfiniBand cards, whether or not they have a driver.
pub(crate) fn infiniband_cards(sys: &Path) -> Vec<String> {
    let bus = sys.join("bus/pci/devices");
    let class = |name: &String| read(bus.join(name).join("class")).unwrap_or_default();
    list(&bus).into_iter().filter(|name| class(name).starts_with(INFINIBAND_CLASS)).collect()
}

/// Where a process works.
#[derive(Clone, Debug, Default)]
pub(crate) struct Site {
    /// The node that all its CPUs are on, and so the memory that it touches.
    numa: Option<u32>,
    /// Its GPU, if it was given just one.
    gpu: PciLocation,
}

impl Site {
    pub fn of_this_process() -> Self {
        let cpus = status().and_then(|status| status.cpus_allowed_list).unwrap_or_default();
        let gpus = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        Self::new(Path::new("/sys"), &cpus, &gpus)
    }

    /// `cpus` has the first and the last of each range.
    fn new(sys: &Path, cpus: &[(u32, u32)], visible_gpus: &str) -> Self {
        let nodes = sys.join("devices/system/node");
        let used = list(&nodes).into_iter().filter_map(|name| {
            // A node's directory has a link for each of its CPUs.
            let has = |cpu| nodes.join(format!("{name}/cpu{cpu}")).exists();
            let overlap = || cpus.iter().any(|&(first, last)| (first..=last).any(has));
            name.strip_prefix("node")?.parse::<u32>().ok().filter(|_| overlap())
        });
        let numa = <[u32; 1]>::try_from(used.collect::<Vec<_>>()).ok().map(|[node]| node);
        let gpu = visible_gpus.trim().parse().ok().and_then(|index| {
            let mut gpus = accelerator::survey(sys).into_iter().filter(Accelerator::is_nvidia);
            Some(gpus.nth(index)?.place)
        });
        Self { numa, gpu: gpu.unwrap_or_default() }
    }
}

/// The order in which a process uses NICs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Order {
    /// Every NIC's index, best first.
    pub indices: Vec<usize>,
    /// How many of the first are worth striping over. The rest are for when those fail.
    pub preferred: usize,
}

/// Orders `nics` for a process at `site`.
///
/// `claim` takes the numbered slot at a NIC unless another process of this host has it. A process
/// starts at the nearest NIC with the lowest free slot, so neighbours spread out.
pub(crate) fn order(nics: &[Nic], site: &Site, mut claim: impl FnMut(&Nic, u32) -> bool) -> Order {
    let fastest = nics.iter().map(|nic| nic.rate).max().unwrap_or(0);
    // A slow NIC next to the memory loses to a fast one across the machine.
    let tier =
        |nic: &Nic| (nic.rate <= fastest / 2 && nic.rate < fastest, nic.place.is_across(site.numa));
    let mut indices: Vec<_> = (0..nics.len()).collect();
    indices.sort_by_key(|&i| (tier(&nics[i]), nics[i].place.distance(&site.gpu)));
    let Some(&best) = indices.first() else { return Order::default() };
    let equals = indices.iter().take_while(|&&i| tier(&nics[i]) == tier(&nics[best]));
    let mut slots = (0..SLOTS).flat_map(|slot| equals.clone().map(move |&i| (i, slot)));
    let home = slots.find(|&(i, slot)| claim(&nics[i], slot)).map_or(best, |(i, _)| i);
    let preferred = equals.count();
    // Counting on from its own NIC gives each process a different second and third too.
    let turn = |i: usize| (i + nics.len() - home) % nics.len();
    let numa = nics[home].place.numa;
    indices.sort_by_key(|&i| (tier(&nics[i]), nics[i].place.is_across(numa), turn(i)));
    Order { indices, preferred }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::host::tree::Tree;

    const NVIDIA: &str = "0x10de";

    /// Two sockets of 32 cores, each with two PCIe roots. Under each root are two switches, each
    /// with one GPU and one NIC. The NICs' names run against the GPUs' order. `mlx5_8` is a slow
    /// management NIC.
    struct Host {
        tree: Tree,
        nics: Vec<Nic>,
        slots: HashSet<(String, u32)>,
    }

    impl Host {
        fn new(down: &[usize]) -> Self {
            let tree = Tree::new();
            for cpu in 0..128 {
                tree.file(&format!("devices/system/node/node{}/cpu{cpu}", cpu / 32 % 2), "");
            }
            tree.file("devices/system/node/online", "0-1");
            let device = |slot: usize, address: String, vendor: &str, class: &str| {
                let path = format!("devices/pci0000:{}0/0000:{slot}1:00.0/{address}", slot / 2);
                tree.file(&format!("{path}/numa_node"), slot / 4 % 2);
                tree.file(&format!("{path}/vendor"), vendor);
                tree.file(&format!("{path}/class"), class);
                tree.link(&format!("bus/pci/devices/{address}"), &path);
                path
            };
            device(0, "0000:00:01.0".into(), NVIDIA, "0x068000"); // an NVSwitch
            device(0, "0000:00:02.0".into(), "0x1a03", "0x030000"); // the console's display
            for slot in 0..9 {
                let (number, rate) = if slot < 8 { (7 - slot, 400) } else { (8, 25) };
                if slot < 8 {
                    device(slot, format!("0000:{slot}2:00.0"), NVIDIA, "0x030200");
                }
                let path = device(slot, format!("0000:{slot}3:00.0"), "0x15b3", "0x020700");
                let nic = format!("class/infiniband/mlx5_{number}");
                tree.link(&format!("{nic}/device"), &path);
                tree.file(&format!("{nic}/ports/1/rate"), format!("{rate} Gb/sec (4X NDR)"));
                let state = if down.contains(&number) { "1: DOWN" } else { "4: ACTIVE" };
                tree.file(&format!("{nic}/ports/1/state"), state);
            }
            let names = kernel_devices(&tree.0);
            let nics = names.iter().map(|name| Nic::describe(&tree.0, name, 1)).collect();
            Self { tree, nics, slots: HashSet::new() }
        }

        fn start(&mut self, cpus: &[(u32, u32)], gpus: &str) -> Order {
            let site = Site::new(&self.tree.0, cpus, gpus);
            order(&self.nics, &site, |nic, slot| self.slots.insert((nic.name.clone(), slot)))
        }
    }

    #[test]
    fn each_gpu_gets_the_nic_on_its_own_switch_and_then_those_of_its_socket() {
        let mut host = Host::new(&[]);
        for gpu in [3, 0, 7, 5, 1, 2, 6, 4] {
            let order = host.start(&[(0, 127)], &gpu.to_string());
            assert_eq!(order.indices[0], 7 - gpu);
            assert!(order.indices[..4].iter().all(|nic| nic / 4 == (7 - gpu) / 4), "{order:?}");
        }
    }

    #[test]
    fn a_pinned_process_stripes_over_its_own_socket_and_keeps_the_rest_spare() {
        let order = Host::new(&[]).start(&[(4, 7), (68, 68)], "");
        assert_eq!(order, Order { indices: vec![4, 5, 6, 7, 0, 1, 2, 3, 8], preferred: 4 });
    }

    #[test]
    fn processes_spread_evenly_even_if_all_believe_that_they_have_gpu_0() {
        for gpus in ["", "0", "0,1", "GPU-8d2a", "99"] {
            let (mut host, mut load) = (Host::new(&[]), [0; 9]);
            (0..24).for_each(|_| load[host.start(&[(0, 127)], gpus).indices[0]] += 1);
            assert_eq!(load, [3, 3, 3, 3, 3, 3, 3, 3, 0], "{gpus}");
        }
    }

    #[test]
    fn a_dead_nic_gives_way_to_its_neighbour_and_a_slow_one_to_the_other_socket() {
        assert_eq!(Host::new(&[7]).start(&[(0, 127)], "0").indices[0], 6);
        let order = Host::new(&[4, 5, 6, 7]).start(&[(0, 3)], "");
        assert_eq!((&order.indices[..4], order.preferred), (&[0, 1, 2, 3][..], 4));
    }

    #[test]
    fn cards_are_found_on_the_bus_without_their_driver() {
        let host = Host::new(&[]);
        std::fs::remove_dir_all(host.tree.0.join("class")).unwrap();
        assert_eq!(
            (kernel_devices(&host.tree.0).len(), infiniband_cards(&host.tree.0).len()),
            (0, 9)
        );
    }

    #[test]
    fn with_no_sysfs_every_nic_is_as_good_as_another() {
        let nowhere = Path::new("/nonexistent");
        let nics = ["a", "b"].map(|name| Nic::describe(nowhere, name, 1));
        let site = Site::new(nowhere, &[(0, 1)], "0");
        assert_eq!(order(&nics, &site, |_, _| false), Order { indices: vec![0, 1], preferred: 2 });
        assert_eq!(order(&[], &site, |_, _| true), Order::default());
    }
}
