//! A node's use of RDMA, and when the devices are opened.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_proto::rdma::Offer;
use tensorway_sys::sync::Mutex;
use tensorway_sys::verbs::Depths;

use super::devices::Devices;
use super::fabric::Fabric;
use super::unavailable;
use crate::host::selector::Selector;
use crate::host::topology;
use crate::memory::Device;
use crate::{Config, Result, Transport};

/// How long to wait before trying again to open the devices.
const RETRY_OPEN: Duration = Duration::from_secs(30);

/// A node's use of RDMA. The devices are opened when first needed.
pub(crate) struct Rdma {
    selector: Selector,
    allowed: bool,
    installed: bool,
    opened: Mutex<Option<(Result<Arc<Fabric>>, Instant)>>,
}

impl Rdma {
    pub fn new(config: &Config) -> Self {
        Self {
            selector: config.rdma_devices.clone(),
            allowed: config.allows(Transport::Rdma),
            installed: !topology::kernel_devices(Path::new("/sys")).is_empty(),
            opened: Mutex::default(),
        }
    }

    /// Checks that this host has the devices that the settings name.
    pub fn check_settings(&self) -> Result<()> {
        if self.selector.is_set() && self.allowed {
            Devices::open().choose(&self.selector)?;
        }
        Ok(())
    }

    /// Whether the kernel has a device, working or not.
    pub fn is_installed(&self) -> bool {
        self.installed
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
