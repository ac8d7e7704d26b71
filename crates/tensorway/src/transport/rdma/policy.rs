//! Whether a peer is reached by RDMA, and what it means if that fails.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_proto::identity::Contact;
use tensorway_proto::rdma::Offer;
use tensorway_sys::sync::Mutex;
use tensorway_sys::verbs::Depths;

use super::devices::Devices;
use super::fabric::Fabric;
use super::unavailable;
use crate::host::selector::Selector;
use crate::host::topology;
use crate::memory::Device;
use crate::{Config, Error, ErrorKind, Result, Transport};

/// How long to wait before trying again to open the devices.
const RETRY_OPEN: Duration = Duration::from_secs(30);

/// What two processes' settings and hosts make of RDMA between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// One rules it out, or neither host has a device. TCP is then no fallback but the best way.
    Unwanted,
    /// TCP takes over if it fails, with a warning.
    Preferred,
    /// One rules TCP out.
    Required,
}

/// Checks that this host has the devices that `config` names.
pub(crate) fn check(config: &Config) -> Result<()> {
    if config.rdma_devices.is_set() && config.allows(Transport::Rdma) {
        Devices::open().choose(&config.rdma_devices)?;
    }
    Ok(())
}

/// A node's use of RDMA. The devices are opened when first needed.
pub(crate) struct Rdma {
    selector: Selector,
    allowed: bool,
    may_fall_back: bool,
    installed: bool,
    opened: Mutex<Option<(Result<Arc<Fabric>>, Instant)>>,
}

impl Rdma {
    pub fn new(config: &Config) -> Result<Self> {
        check(config)?;
        Ok(Self {
            selector: config.rdma_devices.clone(),
            allowed: config.allows(Transport::Rdma),
            may_fall_back: config.allows(Transport::Tcp),
            installed: !topology::kernel_devices(Path::new("/sys")).is_empty(),
            opened: Mutex::default(),
        })
    }

    /// Whether the kernel has a device, working or not.
    pub fn is_installed(&self) -> bool {
        self.installed
    }

    /// Whether this node's settings allow TCP.
    pub fn may_fall_back(&self) -> bool {
        self.may_fall_back
    }

    /// For a peer that is not reached through shared memory. Both come to the same answer.
    pub fn need(&self, peer: &Contact) -> Need {
        let allows = |transport| peer.transports.contains(&transport);
        if !(self.allowed && allows(Transport::Rdma)) {
            Need::Unwanted
        } else if !(self.may_fall_back && allows(Transport::Tcp)) {
            Need::Required
        } else if self.installed || peer.has_rdma {
            Need::Preferred
        } else {
            Need::Unwanted
        }
    }

    /// Takes `why` RDMA to `peer` has failed. Gives the reason for the fallback to TCP, or the
    /// error if there may be none.
    pub fn fall_back(&self, peer: &Contact, why: Error) -> Result<String> {
        let why = why.during("RDMA cannot be used");
        let whose = if self.may_fall_back { "the peer's" } else { "this process's" };
        match self.need(peer) {
            _ if why.kind() == ErrorKind::Config => Err(why),
            Need::Required => Err(why.noting(format_args!(
                "; or add tcp to {whose} TENSORWAY_TRANSPORTS, which rules it out"
            ))),
            _ => Ok(why.to_string()),
        }
    }

    pub(super) fn fabric(&self) -> Result<Arc<Fabric>> {
        if !self.allowed {
            return Err(unavailable("TENSORWAY_TRANSPORTS rules RDMA out"));
        }
        let mut opened = self.opened.lock();
        opened.take_if(|(fabric, at)| fabric.is_err() && at.elapsed() > RETRY_OPEN);
        let open = || (Fabric::open(&self.selector).map(Arc::new), Instant::now());
        opened.get_or_insert_with(open).0.clone()
    }

    /// Why GPUDirect has been found not to work for a GPU, if it has.
    pub fn gpu_failure(&self, device: &Device) -> Option<String> {
        self.fabric().ok()?.gpu_checks.failure(device)
    }

    /// The names of the chosen ports, best first.
    pub fn ports(&self) -> Result<Vec<String>> {
        Ok(self.fabric()?.names().map(str::to_owned).collect())
    }

    /// Makes, on each port that is up, the least that a get needs.
    pub fn self_test(&self) -> Result<()> {
        let fabric = self.fabric()?;
        for Offer { name, gids, .. } in fabric.offers()? {
            let end = fabric.end(&(name, gids[0]), Depths { outgoing: 1, incoming: 0 })?;
            fabric.stages.landing()?.on(&end.device)?;
        }
        Ok(())
    }

    /// Frees the idle packing buffers, and says how many bytes.
    pub fn trim(&self) -> usize {
        match &*self.opened.lock() {
            Some((Ok(fabric), _)) => fabric.stages.trim(),
            _ => 0,
        }
    }
}
