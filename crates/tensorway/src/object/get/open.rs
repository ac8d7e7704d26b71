//! The first half of a get: asks one source what its values hold, and gets at those that this
//! process can copy by itself.

use tensorway_proto::message::{FileId, Manifest, Placement, Reply, Request};
use tensorway_sys::mapping;

use crate::memory::ScatterList;
use crate::object::Objects;
use crate::peer::{Connection, Remote};
use crate::runtime::wait::Deadline;
use crate::transfer::SourceBatch;
use crate::{Error, Ref, Region, Result};

/// How much of a value comes with its description.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    /// Its metadata, and its bytes if they are few.
    Whole,
    Meta,
    /// Only the lengths of its buffers.
    Lens,
}

/// One value, described.
pub(crate) struct Opened {
    pub meta: Vec<u8>,
    pub lens: Vec<usize>,
    /// The bytes, unless the source has to send them.
    pub bytes: Option<ScatterList<Region>>,
    /// Whether the source has confirmed those bytes already.
    pub confirmed: bool,
    /// Whether any are on a device of the source.
    pub on_device: bool,
}

impl SourceBatch<'_> {
    /// Checks that the values are still live.
    pub fn confirm(&self, objects: &Objects, deadline: &Deadline) -> Result<()> {
        match &self.remote {
            None => objects.confirm(&self.ids()).map_err(|id| self.released(id)),
            Some(remote) => self.tell(remote, &Request::Confirm(self.ids()), deadline),
        }
    }

    pub fn open(
        &self,
        objects: &Objects,
        detail: Detail,
        deadline: &Deadline,
    ) -> Result<Vec<Opened>> {
        let Some(remote) = &self.remote else {
            self.confirm(objects, deadline)?;
            let objects = objects.find(self.ids()).map_err(|id| self.released(id))?;
            let opened = objects.iter().map(|object| Opened {
                meta: if detail == Detail::Lens { Vec::new() } else { object.meta.clone() },
                lens: object.lens.iter().map(|&len| len as usize).collect(),
                bytes: Some(object.bytes.clone()),
                confirmed: false,
                on_device: object.bytes.is_on_device(),
            });
            return Ok(opened.collect());
        };
        let required = self.context.network.running()?.transports.required(&self.refs[0].0.source);
        // A denial is the inner error, so that the connection is kept.
        remote.call(&self.context.network, deadline, |connection| {
            // A small value is quicker in the reply than by RDMA, but that is over TCP.
            let fabric = required.filter(|_| !connection.link.is_local());
            self.report.lock().fabric = fabric;
            let (inline, meta) =
                (fabric.is_none() && detail == Detail::Whole, detail != Detail::Lens);
            let mut opened = Vec::with_capacity(self.refs.len());
            while let refs @ [_, ..] = &self.refs[opened.len()..] {
                let objects = refs.iter().map(|reference| reference.0.object).collect();
                let (manifests, files_dropped) =
                    match connection.ask(&Request::Open { objects, inline, meta }, deadline)? {
                        Reply::Opened { manifests, files_dropped } if !manifests.is_empty() => {
                            (manifests, files_dropped)
                        }
                        reply => return Ok(Err(self.denied(reply))),
                    };
                remote.mapped.lock().note_files_dropped(files_dropped);
                if matches!(manifests[0].place, Placement::Inline(_)) {
                    self.report.lock().nics.extend(connection.nic.clone());
                }
                for (manifest, reference) in manifests.into_iter().zip(refs) {
                    opened.push(self.accept(manifest, reference, remote, connection, deadline)?);
                }
            }
            Ok(Ok(opened))
        })?
    }

    fn accept(
        &self,
        manifest: Manifest,
        reference: &Ref,
        remote: &Remote,
        connection: &mut Connection,
        deadline: &Deadline,
    ) -> Result<Opened> {
        let Manifest { meta, lens, place } = manifest;
        let total = lens.iter().try_fold(0u64, |sum, &len| sum.checked_add(len));
        let total =
            total.filter(|&total| total == reference.nbytes() && total <= isize::MAX as u64);
        let total = total
            .ok_or_else(|| Error::protocol("a value of another size than its ref says"))?
            as usize;
        let (confirmed, on_device) =
            (matches!(place, Placement::Inline(_)), place == Placement::Device);
        let (region, offset) = match place {
            Placement::Inline(bytes) => (Some(Region::from(bytes)), 0),
            Placement::Pooled { file, offset } if connection.link.is_local() => {
                (self.segment(file, reference, remote, connection, deadline)?, offset as usize)
            }
            Placement::Pooled { .. } | Placement::Lent | Placement::Device => (None, 0),
        };
        if region
            .as_ref()
            .is_some_and(|region| offset > region.len() || total > region.len() - offset)
        {
            return Err(Error::protocol("a value that lies outside its memory"));
        }
        let bytes = region.map(|region| ScatterList::of([region.slice(offset, total).into()]));
        Ok(Opened {
            meta,
            lens: lens.into_iter().map(|len| len as usize).collect(),
            bytes,
            confirmed,
            on_device,
        })
    }

    /// Maps a segment once. If that cannot be done, the source will have to send the bytes.
    fn segment(
        &self,
        file: FileId,
        reference: &Ref,
        remote: &Remote,
        connection: &mut Connection,
        deadline: &Deadline,
    ) -> Result<Option<Region>> {
        if let Some(segment) = remote.mapped.lock().segments.get(&file) {
            return Ok(Some(segment.clone()));
        }
        let mapped = match connection.ask(&Request::Map(reference.0.object), deadline)? {
            Reply::File => {
                connection.link.take_file().and_then(|fd| Ok(mapping::map_readable(&fd)?))
            }
            Reply::Released(id) => return Err(self.released(id)),
            reply => Err(self.denied(reply)),
        };
        match &mapped {
            Ok(segment) => drop(remote.mapped.lock().segments.insert(file, segment.clone())),
            Err(error) => {
                self.report.lock().fallback =
                    Some(format!("the source's memory cannot be mapped: {error}"))
            }
        }
        Ok(mapped.ok())
    }
}
