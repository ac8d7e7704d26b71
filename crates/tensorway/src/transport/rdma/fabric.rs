//! This process's RDMA ports, and what its connections share: the packing buffers, and the memory
//! of which links have failed.

use std::collections::HashMap;
use std::io;
use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tensorway_proto::rdma::Offer;
use tensorway_sys::fork::Fd;
use tensorway_sys::sync::Mutex;
use tensorway_sys::verbs::{self, Depths, Device, LinkLayer, Port, QueuePair, Registered};

use super::devices::{Devices, chosen_gids, refusal, retry_with_room};
use super::gpudirect::GpuDirectChecks;
use super::pairing::Pair;
use super::staging::StagingBuffers;
use super::unavailable;
use crate::Result;
use crate::host::nic_slot;
use crate::host::selector::Selector;
use crate::host::topology::{self, Nic, Site};

/// A link that fails is left alone for a time that doubles from the first of these to the second.
const BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

struct LocalPort {
    name: String,
    device: Arc<Device>,
    port: u8,
    preferred: bool,
    /// A byte that peers read to prove a lane, and one for our own such reads to land in.
    probes: Mutex<Option<(Registered, Registered)>>,
}

/// A queue pair that is yet to be connected.
pub(super) struct End {
    pub pair: QueuePair,
    pub device: Arc<Device>,
    pub probe_source: Registered,
    pub probe_target: Registered,
}

struct LinkFailure {
    why: String,
    backoff: Duration,
    until: Instant,
}

pub(crate) struct Fabric {
    /// Best first.
    cards: Vec<LocalPort>,
    selector: Selector,
    pub(super) stages: StagingBuffers,
    pub(super) gpu_checks: GpuDirectChecks,
    failures: Mutex<HashMap<Pair, LinkFailure>>,
    /// Kept, so that a fallback has one wording and is warned of once.
    first_refusal: OnceLock<String>,
    _nic_slot: Option<Fd>,
}

impl Fabric {
    pub(super) fn open(selector: &Selector) -> Result<Self> {
        let devices = Devices::open();
        let chosen = devices.choose(selector)?;
        if chosen.is_empty() {
            return Err(unavailable(devices.problems.join("; ")));
        }
        let nics: Vec<_> = chosen
            .iter()
            .map(|(device, port)| Nic::describe(Path::new("/sys"), device.name(), port.number))
            .collect();
        let mut taken = None;
        let order = topology::order(&nics, &Site::of_this_process(), |nic, number| {
            taken = nic_slot::take(&nic.name, number);
            taken.is_some()
        });
        let cards = order.indices.iter().enumerate().map(|(rank, &index)| LocalPort {
            name: nics[index].name.clone(),
            device: chosen[index].0.clone(),
            port: chosen[index].1.number,
            preferred: rank < order.preferred,
            probes: Mutex::default(),
        });
        Ok(Self {
            cards: cards.collect(),
            selector: selector.clone(),
            stages: StagingBuffers::default(),
            gpu_checks: GpuDirectChecks::default(),
            failures: Mutex::default(),
            first_refusal: OnceLock::new(),
            _nic_slot: taken,
        })
    }

    /// The names of the chosen ports, best first.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.cards.iter().map(|card| card.name.as_str())
    }

    /// The ports that are up now, best first. Never none.
    pub(super) fn offers(&self) -> Result<Vec<Offer>> {
        let offer = |card: &LocalPort| {
            let port = card.state().ok().filter(|port| port.active)?;
            let gids =
                chosen_gids(&self.selector, &card.device, &port).filter(|gids| !gids.is_empty())?;
            let infiniband = port.link_layer == LinkLayer::InfiniBand;
            Some(Offer { name: card.name.clone(), infiniband, preferred: card.preferred, gids })
        };
        let offers: Vec<_> = self.cards.iter().filter_map(offer).collect();
        if offers.is_empty() {
            let names = self.names().collect::<Vec<_>>().join(", ");
            return Err(unavailable(format!(
                "no RDMA port is up with an address ({names}); see `rdma link` and `tensorway doctor`"
            )));
        }
        Ok(offers)
    }

    /// Makes a queue pair at one of the offered ports and addresses.
    pub(super) fn end(&self, (name, gid): &(String, Ipv6Addr), depths: Depths) -> Result<End> {
        let gone =
            || unavailable(format!("{} is down or has lost its address", name.escape_debug()));
        let card = self.cards.iter().find(|card| card.name == *name).ok_or_else(gone)?;
        let port = card.state().ok().filter(|port| port.active).ok_or_else(gone)?;
        let gid = *port.gids.iter().find(|entry| entry.address == *gid).ok_or_else(gone)?;
        let device = &card.device;
        let mut probes = card.probes.lock();
        let (probe_source, probe_target) = match &*probes {
            Some(made) => made.clone(),
            None => {
                let page = verbs::unforked(2)?;
                let source =
                    retry_with_room(device, 1, || device.expose(page.slice(0, 1).into(), false))?;
                probes
                    .insert((
                        source,
                        retry_with_room(device, 1, || device.pin(page.slice(1, 1), false))?,
                    ))
                    .clone()
            }
        };
        let pair = retry_with_room(device, 0, || QueuePair::new(device, &port, gid, depths))?;
        Ok(End { pair, device: device.clone(), probe_source, probe_target })
    }

    /// Two queue pairs on one port of `device`.
    pub(super) fn two_ends(&self, device: &Arc<Device>, depths: Depths) -> Result<[End; 2]> {
        let is_its = |offer: &Offer| {
            self.cards
                .iter()
                .any(|card| card.name == offer.name && Arc::ptr_eq(&card.device, device))
        };
        let offer = self.offers()?.into_iter().find(is_its);
        let Offer { name, gids, .. } = offer.ok_or_else(|| unavailable("its ports are down"))?;
        let port = (name, gids[0]);
        Ok([self.end(&port, depths)?, self.end(&port, depths)?])
    }

    /// The reason to give when a large buffer is copied because it could not be registered.
    pub(super) fn copied_because(&self, device: &Device, error: &io::Error, len: usize) -> String {
        let word =
            || format!("large buffers are copied on their way: {}", refusal(device, error, len));
        self.first_refusal.get_or_init(word).clone()
    }

    pub(super) fn note_failure(&self, pair: &Pair, why: &str) {
        let mut failures = self.failures.lock();
        let now = Instant::now();
        failures.retain(|_, link_failure| now < link_failure.until + 100 * BACKOFF.1);
        let backoff = match failures.get(pair) {
            // Other connections have met the same failure.
            Some(earlier) if now < earlier.until => return,
            Some(earlier) => (2 * earlier.backoff).min(BACKOFF.1),
            None => BACKOFF.0,
        };
        failures.insert(
            pair.clone(),
            LinkFailure { why: why.to_owned(), backoff, until: now + backoff },
        );
    }

    pub(super) fn note_success(&self, pair: &Pair) {
        if self.failures.lock().remove(pair).is_some() {
            log::info!("the RDMA link from {pair} works again");
        }
    }

    /// How `pair` last failed unless it has worked since, and whether it is still left alone.
    pub(super) fn link_failure(&self, pair: &Pair) -> Option<(String, bool)> {
        self.failures
            .lock()
            .get(pair)
            .map(|link_failure| (link_failure.why.clone(), Instant::now() < link_failure.until))
    }
}

impl LocalPort {
    fn state(&self) -> io::Result<Port> {
        let port = self.device.ports()?.into_iter().find(|port| port.number == self.port);
        port.ok_or(io::ErrorKind::NotFound.into())
    }
}
