//! The host's network interfaces, ranked by kind and speed.

use std::cmp::Reverse;
use std::path::Path;

use if_addrs::IfAddr;
use ipnet::IpNet;
use procfs_core::FromRead;
use procfs_core::net::InterfaceDeviceStatus;
use serde::Serialize;

use super::selector::Selector;
use super::{list, read};
use crate::{Error, ErrorKind, Result};

/// `ARPHRD_INFINIBAND` and `ARPHRD_LOOPBACK`.
const INFINIBAND: &str = "32";
const LOOPBACK: &str = "772";

/// What an interface is, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// IP over InfiniBand.
    InfiniBand,
    /// A network card, or a bond, VLAN or bridge on top of one.
    Ethernet,
    /// A container's link or a tunnel.
    Virtual,
    /// A bridge with no card under it, such as `docker0`. Every host has one with this address.
    Bridge,
    Loopback,
}

impl Kind {
    fn of(directory: &Path, depth: u8) -> Self {
        let lower =
            list(directory).into_iter().filter(|name| depth > 0 && name.starts_with("lower_"));
        let below = lower.map(|name| Self::of(&directory.join(name), depth - 1)).min();
        match (read(directory.join("type")).as_deref(), below) {
            (Some(INFINIBAND), _) => Self::InfiniBand,
            (Some(LOOPBACK), _) => Self::Loopback,
            _ if directory.join("device").exists() => Self::Ethernet,
            (_, Some(card @ (Self::InfiniBand | Self::Ethernet))) => card,
            _ if directory.join("bridge").exists() => Self::Bridge,
            _ => Self::Virtual,
        }
    }

    /// For where `/sys` is missing, or shows another network namespace.
    fn guess(name: &str) -> Self {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        match name {
            "lo" => Self::Loopback,
            _ if starts(&["ib"]) => Self::InfiniBand,
            _ if starts(&["docker", "virbr", "br-", "cni"]) => Self::Bridge,
            _ => Self::Virtual,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Interface {
    pub name: String,
    pub index: u32,
    pub kind: Kind,
    pub up: bool,
    /// In Mbit/s, if known.
    pub speed: Option<u32>,
    pub mtu: Option<u32>,
    /// IPv4 first. None is link-local, as such an address means nothing in a ref.
    pub addresses: Vec<IpNet>,
}

impl Interface {
    fn describe(sys: &Path, name: &str, index: Option<u32>) -> Self {
        let directory = sys.join("class/net").join(name);
        let number = |file| read(directory.join(file))?.parse::<u32>().ok();
        let seen = number("ifindex").filter(|&seen| index.is_none_or(|index| index == seen));
        Self {
            name: name.to_owned(),
            index: index.or(seen).unwrap_or(0),
            kind: seen.map_or_else(|| Kind::guess(name), |_| Kind::of(&directory, 4)),
            up: read(directory.join("operstate")).is_some_and(|state| state == "up"),
            speed: seen.and(number("speed")).filter(|&speed| speed > 0 && speed < u32::MAX),
            mtu: seen.and(number("mtu")),
            addresses: Vec::new(),
        }
    }
}

fn rank(interfaces: &mut [Interface]) {
    interfaces.iter_mut().for_each(|one| one.addresses.sort_by_key(|net| net.addr().is_ipv6()));
    interfaces.sort_by_cached_key(|one| (!one.up, one.kind, Reverse(one.speed), one.name.clone()));
}

fn subnet(found: &if_addrs::Interface) -> Option<IpNet> {
    let prefix = match &found.addr {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    IpNet::new(found.ip(), prefix).ok().filter(|_| !found.is_link_local())
}

/// Every address of this host. Much cheaper than [`survey`].
pub(crate) fn subnets() -> Vec<IpNet> {
    if_addrs::get_if_addrs().unwrap_or_default().iter().filter_map(subnet).collect()
}

/// Every interface, best first.
pub(crate) fn survey() -> Vec<Interface> {
    let sys = Path::new("/sys");
    let mut all: Vec<Interface> = Vec::new();
    for found in if_addrs::get_if_addrs().unwrap_or_default() {
        // `eth0:1` is a label on an address of `eth0`.
        let name = found.name.split(':').next().unwrap_or_default();
        let at = all.iter().position(|one| one.name == name).unwrap_or_else(|| {
            let up = found.is_oper_up();
            all.push(Interface { up, ..Interface::describe(sys, name, found.index) });
            all.len() - 1
        });
        all[at].addresses.extend(subnet(&found));
    }
    // Those with no address, so that an error can say so. Unlike `/sys`, this file always shows
    // our own network namespace.
    let table = InterfaceDeviceStatus::from_file("/proc/thread-self/net/dev");
    for name in table.iter().flat_map(|table| table.0.keys()) {
        if all.iter().all(|one| one.name != *name) {
            all.push(Interface::describe(sys, name, None));
        }
    }
    rank(&mut all);
    all
}

/// The interfaces that `selector` chooses, with only their chosen addresses, best first.
pub(crate) fn choose(all: &[Interface], selector: &Selector) -> Result<Vec<Interface>> {
    let fail = |problem: String| {
        let describe = |one: &Interface| {
            let mut facts: Vec<_> = one.addresses.iter().map(IpNet::to_string).collect();
            facts.extend(facts.is_empty().then(|| "no address".to_owned()));
            facts.extend((!one.up).then(|| "down".to_owned()));
            format!("{} ({})", one.name, facts.join(", "))
        };
        let all: Vec<_> = all.iter().map(describe).collect();
        let all = all.join(", ");
        let message = format!("interfaces is \"{selector}\", but {problem}; this host has {all}");
        Err(Error::new(ErrorKind::Config, message))
    };
    let names: Vec<_> = all.iter().map(|one| one.name.as_str()).collect();
    if let Some(name) = selector.unknown(&names) {
        return fail(format!("there is no interface '{name}'"));
    }
    let mut chosen = Vec::new();
    // One that was asked for is kept while it is down, as it may come back.
    for one in all.iter().filter(|one| one.up || selector.is_explicit()) {
        let rank = |net: &IpNet| selector.rank(&[&one.name], Some(net.addr()));
        let mut addresses: Vec<_> =
            one.addresses.iter().copied().filter(|net| rank(net).is_some()).collect();
        addresses.sort_by_key(rank);
        if let Some(first) = addresses.first().and_then(rank) {
            chosen.push(((!one.up, first), Interface { addresses, ..one.clone() }));
        }
    }
    if selector.is_set() && chosen.iter().all(|(_, one)| !one.up) {
        return fail("it chooses no interface that is up and has an address".into());
    }
    chosen.sort_by_key(|&(rank, _)| rank);
    Ok(chosen.into_iter().map(|(_, one)| one).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tree::Tree;

    fn host() -> Vec<Interface> {
        let tree = Tree::new();
        let table = [
            ("lo", 772, -1, "127.0.0.1"),
            ("docker0", 1, 10_000, "172.17.0.1"),
            ("veth1", 1, 10_000, "10.9.0.1"),
            ("eno1", 1, 1_000, "10.0.0.4"),
            ("ens2", 1, 100_000, ""),
            ("br0", 1, 100_000, "10.2.0.4"),
            ("ib0", 32, 56_000, "fd00::4 10.1.0.4"),
            ("ib1", 32, 56_000, "10.3.0.4"),
        ];
        for file in ["eno1/device", "ens2/device", "docker0/bridge", "br0/bridge"] {
            tree.file(&format!("class/net/{file}/x"), "");
        }
        tree.link("class/net/br0/lower_ens2", "class/net/ens2");
        tree.link("class/net/docker0/lower_veth1", "class/net/veth1");
        let mut all = Vec::new();
        for (index, (name, kind, speed, addresses)) in (1..).zip(table) {
            for (file, number) in [("ifindex", index), ("type", kind), ("speed", speed)] {
                tree.file(&format!("class/net/{name}/{file}"), number);
            }
            let subnet = |address: &str| IpNet::new(address.parse().unwrap(), 16).unwrap();
            let addresses = addresses.split_whitespace().map(subnet).collect();
            let described = Interface::describe(&tree.0, name, Some(index as u32));
            all.push(Interface { addresses, up: name != "ib1", ..described });
        }
        rank(&mut all);
        all
    }

    fn chosen(text: &str) -> Result<String, String> {
        let chosen = choose(&host(), &text.parse()?).map_err(|error| error.to_string())?;
        Ok(chosen.iter().map(|one| one.name.as_str()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn infiniband_ranks_first_then_cards_by_speed_and_docker_last() {
        assert_eq!(chosen("").unwrap(), "ib0 br0 eno1 veth1 docker0 lo");
        assert_eq!(chosen("^ib*,^lo").unwrap(), "br0 eno1 veth1 docker0");
        assert_eq!(chosen("ib1,eno1,ib0").unwrap(), "eno1 ib0 ib1");
    }

    #[test]
    fn a_subnet_chooses_only_its_own_addresses() {
        let chosen = choose(&host(), &"fd00::/8".parse().unwrap()).unwrap();
        assert_eq!(
            chosen[0].addresses.iter().map(IpNet::to_string).collect::<String>(),
            "fd00::4/16"
        );
    }

    #[test]
    fn a_choice_that_cannot_work_lists_what_there_is() {
        for (text, problem) in [
            ("ib0,ib7", "no interface 'ib7'"),
            ("ens2", "has an address"),
            ("ib1", "is up"),
            ("^*", "is up"),
        ] {
            let message = chosen(text).unwrap_err();
            for part in [problem, "ib0 (10.1.0.4/16, fd00::4/16)", "ens2 (no address)", "down)"] {
                assert!(message.contains(part), "{message}");
            }
        }
    }
}
