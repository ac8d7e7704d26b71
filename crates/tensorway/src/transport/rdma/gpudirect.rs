//! GPUDirect: a NIC reads and writes a GPU's memory, once a trial between the two has worked.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_sys::sync::Mutex;
use tensorway_sys::verbs::{self, Depths, QueuePair, Registered};

use super::fabric::Fabric;
use crate::memory::{Cuda, Device, DeviceBuffer};
use crate::{Region, RegionMut};

/// How long a NIC may take to read a few bytes from itself.
const TRIAL: Duration = Duration::from_secs(1);

/// How the trial went, for each GPU and NIC by their names.
#[derive(Default)]
pub(super) struct GpuDirectChecks(Mutex<HashMap<(String, String), Result<(), String>>>);

impl GpuDirectChecks {
    /// Why the GPU has failed with a NIC, if it has.
    pub fn failure(&self, device: &Device) -> Option<String> {
        let gpu_checks = self.0.lock();
        let its = gpu_checks.iter().filter(|((gpu, _), _)| gpu == device.name());
        its.filter_map(|(_, result)| result.clone().err()).min()
    }
}

impl Fabric {
    /// The start of `range` of GPU memory, for peers to read. The error is for the user.
    pub(super) fn expose_gpu(
        &self,
        nic: &Arc<verbs::Device>,
        (device, memory): (&Device, &Region),
        range: Range<usize>,
    ) -> Result<Registered, String> {
        let cuda = self.proven(nic, device)?;
        let registrations =
            DeviceBuffer::of(memory).ok_or("not the memory of a GPU")?.registrations();
        // The tag holds the registrations, so one that held the tag would never end.
        let expose = |start, len| nic.expose_gpu(&cuda.gpu, memory.slice(start, len).untagged());
        registrations
            .get(nic, memory.addresses(), range, expose)
            .map_err(|(error, _)| refusal(nic, device, &error))
    }

    /// GPU memory for one of our own reads to land in. The error is for the user.
    pub(super) fn pin_gpu(
        &self,
        nic: &Arc<verbs::Device>,
        (device, memory): (&Device, RegionMut),
    ) -> Result<Registered, String> {
        let cuda = self.proven(nic, device)?;
        nic.pin_gpu(&cuda.gpu, memory).map_err(|error| refusal(nic, device, &error))
    }

    fn proven<'a>(&self, nic: &Arc<verbs::Device>, device: &'a Device) -> Result<&'a Cuda, String> {
        let (gpu, name) = (device.name(), nic.name());
        let cuda = device.direct().ok_or_else(|| format!("{gpu} has no GPUDirect"))?;
        let result = || {
            self.self_test_gpu(nic, cuda).map_err(|error| {
                format!(
                    "GPUDirect does not work between {gpu} and {name} ({error}); use NVIDIA's \
                     open kernel driver, or run `modprobe nvidia-peermem`"
                )
            })
        };
        self.gpu_checks.0.lock().entry((gpu.into(), name.into())).or_insert_with(result).clone()?;
        Ok(cuda)
    }

    /// Has the NIC read the GPU's sample to the host, and from there back to the GPU.
    fn self_test_gpu(&self, nic: &Arc<verbs::Device>, cuda: &Cuda) -> io::Result<()> {
        let (expected, sample) = &cuda.sample;
        let (sample, host) =
            (nic.expose_gpu(&cuda.gpu, sample.clone())?, verbs::unforked(expected.len())?);
        let ends = self.two_ends(nic, Depths { outgoing: 1, incoming: 0 });
        let [mut reader, mut other] = ends.map_err(io::Error::other)?.map(|end| end.pair);
        reader.connect(&other.address())?;
        other.connect(&reader.address())?;
        read(&mut reader, nic.pin(host.clone(), false)?, &sample)?;
        let host = nic.expose(host.into(), false)?;
        // The queue pair goes first if this fails, so that no late write spoils the next trial.
        cuda.check(expected, move |scratch| {
            read(&mut reader, nic.pin_gpu(&cuda.gpu, scratch.clone())?, &host)
        })
    }
}

fn refusal(nic: &verbs::Device, device: &Device, error: &io::Error) -> String {
    format!("{} cannot register the memory of {}: {error}", nic.name(), device.name())
}

fn read(pair: &mut QueuePair, into: Registered, from: &Registered) -> io::Result<()> {
    let started = Instant::now();
    pair.read(into, from.remote())?;
    while pair.poll()?.is_none() {
        if started.elapsed() > TRIAL {
            return Err(io::Error::other("a trial read got no answer"));
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}
