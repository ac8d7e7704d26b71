//! Devices, tensors on them, and the jobs that a Python thread carries out for some.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorway::{Region, RegionMut};
use tensorway_sys::cuda::Event;

use crate::buffer::KeepAlive;
use crate::call::{Call, raise};
use crate::mailbox::Mailbox;
use crate::node::Node;

#[pyclass(frozen, module = "tensorway._native")]
pub struct Device(Arc<tensorway::Device>, Arc<Mailbox>);

#[pymethods]
impl Device {
    #[classattr]
    const STAGING: usize = tensorway::Device::STAGING;

    #[new]
    fn new(
        py: Python<'_>,
        node: &Node,
        name: String,
        ordinal: Option<i32>,
        staging: Bound<'_, PyTuple>,
        keep: Py<PyAny>,
    ) -> PyResult<Self> {
        let staging = KeepAlive::new(keep, &node.mailbox).region(&staging)?;
        let config = node.node.config().map_err(raise)?;
        let new = || tensorway::Device::new(name, ordinal, staging, &config);
        Ok(Self(Call::default().run(py, new)?, node.mailbox.clone()))
    }

    #[getter]
    fn is_driven(&self) -> bool {
        self.0.is_driven()
    }

    fn fileno(&self) -> RawFd {
        self.0.notifier().as_raw_fd()
    }

    fn take_jobs(&self) -> Vec<Job> {
        self.0.take_jobs().into_iter().map(Job).collect()
    }

    /// `holder` keeps the memory, the `CUevent`, and the host word at `witness` alive.
    fn settle(
        &self,
        address: usize,
        len: usize,
        event: Option<usize>,
        witness: Option<usize>,
        holder: Py<PyAny>,
    ) -> Resident {
        let keep_alive = KeepAlive::new(holder, &self.1);
        // SAFETY: the Python package gives only what the holder keeps. If the owner frees the
        // memory even so, a copy reads other bytes of its allocator or fails, and the witness tells.
        let (region, event, witness) = unsafe {
            let word = |at| {
                Region::from_raw(
                    std::ptr::with_exposed_provenance(at),
                    size_of::<usize>(),
                    keep_alive.clone(),
                )
            };
            let event = event.map(|handle| Event::from_raw(handle, keep_alive.clone()));
            (RegionMut::from_device(address, len, keep_alive.clone()), event, witness.map(word))
        };
        Resident(tensorway::DeviceBuffer::wrap(region, &self.0, event, witness, keep_alive))
    }
}

/// The memory of one tensor on a device. It stands where the address of one on the host would.
#[pyclass(frozen, eq, module = "tensorway._native")]
pub struct Resident(pub RegionMut);

#[pymethods]
impl Resident {
    /// What was given to `settle` as the holder, and the address.
    fn origin(&self, py: Python<'_>) -> (Option<Py<PyAny>>, usize) {
        (holder(py, &self.0), self.0.address())
    }

    fn __add__(&self, nbytes: usize) -> Self {
        let start = nbytes.min(self.0.len());
        Self(self.0.slice(start, self.0.len() - start))
    }
}

impl PartialEq for Resident {
    fn eq(&self, other: &Self) -> bool {
        self.0.address() == other.0.address()
    }
}

#[pyclass(frozen, module = "tensorway._native")]
pub struct Job(Arc<tensorway::CopyJob>);

/// The holder if it is on the device, the first address, and the step.
type Side = (Option<Py<PyAny>>, usize, usize);

fn holder(py: Python<'_>, region: &Region) -> Option<Py<PyAny>> {
    tensorway::DeviceBuffer::of(region)?.holder()?.downcast_ref::<KeepAlive>()?.object(py)
}

#[pymethods]
impl Job {
    fn awaited(&self, py: Python<'_>) -> Option<Vec<Py<PyAny>>> {
        Some(self.0.awaited()?.iter().filter_map(|region| holder(py, region)).collect())
    }

    /// Calls `copy` with the copies, unless the job is over. That must wait for them even if it fails.
    fn run(&self, py: Python<'_>, copy: Bound<'_, PyAny>) {
        let Some(moves) = self.0.start() else { return };
        let side = |region: &Region, step| -> Side { (holder(py, region), region.address(), step) };
        let listed = moves.iter().map(|each| {
            (side(each.to(), each.steps().0), side(each.from(), each.steps().1), each.size())
        });
        let result = copy.call1((listed.collect::<Vec<_>>(),));
        drop(moves);
        self.0.end(result.map(drop).map_err(|error| {
            let full = error.is_instance_of::<pyo3::exceptions::PyMemoryError>(py);
            let kind = if full { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other };
            io::Error::new(kind, error.to_string())
        }));
    }
}
