//! The GPUs and other accelerators on the PCI bus, found without loading their drivers' libraries.

use std::path::Path;

use super::topology::PciLocation;
use super::{list, read};

/// The vendor's id, the start of the PCI class, and the vendor's name. Intel's class leaves out
/// the graphics of its processors.
const KINDS: [(&str, &str, &str); 6] = [
    ("0x10de", "0x03", NVIDIA),
    ("0x1002", "0x03", "AMD"),
    ("0x1002", "0x12", "AMD"),
    ("0x8086", "0x0380", "Intel"),
    ("0x1da3", "0x12", "Intel"),
    ("0x19e5", "0x12", "Huawei"),
];
const NVIDIA: &str = "NVIDIA";

pub(crate) struct Accelerator {
    /// On the PCI bus.
    pub address: String,
    pub vendor: &'static str,
    /// The kernel's driver, if one is bound.
    pub driver: Option<String>,
    pub place: PciLocation,
}

impl Accelerator {
    pub fn is_nvidia(&self) -> bool {
        self.vendor == NVIDIA
    }
}

/// In the order of their addresses, which is how CUDA numbers GPUs that are alike.
pub(crate) fn survey(sys: &Path) -> Vec<Accelerator> {
    let bus = sys.join("bus/pci/devices");
    let describe = |address: String| {
        let device = bus.join(&address);
        let (id, class) = (read(device.join("vendor"))?, read(device.join("class"))?);
        let &(.., vendor) = KINDS.iter().find(|kind| kind.0 == id && class.starts_with(kind.1))?;
        let driver = device.join("driver").read_link().ok();
        let driver = driver.and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
        Some(Accelerator { address, vendor, driver, place: PciLocation::of(sys, &device) })
    };
    list(&bus).into_iter().filter_map(describe).collect()
}
