//! The source's side of CUDA IPC: it describes values, and keeps their memory from the allocator
//! until the reader has closed its handles and then the connection.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use tensorway_proto::identity::ObjectId;
use tensorway_proto::ipc::{Allocation, Buffer, Exported, Gpu};
use tensorway_sys::cuda::Export;

use crate::memory::{Cuda, EventWait};
use crate::object::table::{Object, Objects, OnRelease};
use crate::runtime::reactor::Waker;
use crate::{Region, Result};

pub(crate) struct IpcExport {
    pub ids: Vec<ObjectId>,
    objects: Vec<Arc<Object>>,
    events: EventWait,
    _watcher: OnRelease,
    /// When the reader was told to give the memory back.
    pub recalled: Option<Instant>,
}

impl IpcExport {
    pub fn new(ids: Vec<ObjectId>, table: &Objects, waker: &Waker) -> Result<Self, ObjectId> {
        let (objects, watcher) =
            (table.find(ids.iter().copied())?, Arc::new(waker.callback()) as _);
        for &id in &ids {
            table.watch(id, &watcher);
        }
        let events = EventWait::new(objects.iter().map(|object| &object.bytes));
        Ok(Self { ids, objects, events, _watcher: watcher, recalled: None })
    }

    /// `None` until the work that was queued before the puts has ended.
    pub fn describe(&mut self, waker: &Waker) -> Result<Option<Exported>> {
        if !self.events.poll(waker.callback())? {
            return Ok(None);
        }
        let mut listing = Listing::default();
        for (value, object) in self.objects.iter().enumerate() {
            for (view, part, start) in object.bytes.parts(0..object.bytes.len()) {
                let Some(device) = view.device() else { continue };
                let failure = match device.direct().filter(|_| view.layout().is_contiguous()) {
                    Some(cuda) => {
                        let memory = view.region().slice(part.start, part.len());
                        listing.add(cuda, (value, start), &memory).err().map(explain)
                    }
                    None => device.fallback().map(str::to_owned),
                };
                listing.exported.fallback = listing.exported.fallback.take().or(failure);
            }
        }
        Ok(Some(listing.exported))
    }

    /// A value that has been released, the first time that there is one.
    pub fn recall(&mut self, table: &Objects) -> Option<ObjectId> {
        let released = table.confirm(&self.ids).err().filter(|_| self.recalled.is_none())?;
        self.recalled = Some(Instant::now());
        Some(released)
    }
}

#[derive(Default)]
struct Listing {
    exported: Exported,
    /// The index of each allocation, by its address.
    known: HashMap<usize, usize>,
}

impl Listing {
    fn add(
        &mut self,
        cuda: &Cuda,
        (value, start): (usize, usize),
        memory: &Region,
    ) -> io::Result<()> {
        let describe =
            |export: &Export| Allocation { handle: export.handle, len: export.len as u64 };
        let (export, uuid, gpus) =
            (cuda.gpu.export(memory)?, cuda.gpu.uuid(), &mut self.exported.gpus);
        let index = gpus.iter().position(|gpu| gpu.uuid == uuid).unwrap_or(gpus.len());
        if index == gpus.len() {
            let (probe, sample) =
                (describe(&cuda.gpu.export(&cuda.sample.1)?), cuda.sample.0.clone());
            gpus.push(Gpu { uuid, probe, sample, allocations: Vec::new(), buffers: Vec::new() });
        }
        let Gpu { allocations, buffers, .. } = &mut gpus[index];
        let allocation = *self.known.entry(export.address).or_insert_with(|| {
            allocations.push(describe(&export));
            allocations.len() - 1
        });
        buffers.push(Buffer {
            value: value as u32,
            start: start as u64,
            len: memory.len() as u64,
            allocation: allocation as u32,
            offset: (memory.address() - export.address) as u64,
        });
        Ok(())
    }
}

fn explain(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::Unsupported => "CUDA IPC cannot share the source's memory; take \
            expandable_segments and cudaMallocAsync out of its PYTORCH_CUDA_ALLOC_CONF"
            .to_owned(),
        _ => format!("CUDA IPC cannot share the source's memory: {error}"),
    }
}
