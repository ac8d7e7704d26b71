//! The first half of a get: asks one source what its values hold, and gets at those that this
//! process can copy by itself.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::{FileId, Manifest, Placement, Reply, Request};
use tensorway_sys::mapping;
use tensorway_sys::sync::Mutex;

use crate::memory::ScatterList;
use crate::node::Parts;
use crate::peer::{Connection, Remote};
use crate::runtime::wait::Deadline;
use crate::transport::rdma::Need;
use crate::{Error, ErrorKind, Ref, Region, Result, Transfer, Transport};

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

/// The values of a batch that one source holds.
pub(crate) struct SourceBatch<'a> {
    /// `None` if this node is the source.
    pub remote: Option<Arc<Remote>>,
    pub refs: Vec<&'a Ref>,
    pub report: Mutex<PathReport>,
}

/// What a get has found out about the way that its bytes took.
#[derive(Default)]
pub(crate) struct PathReport {
    /// Whether it is RDMA rather than the connection's own transport.
    pub rdma: bool,
    /// This host's interfaces and RDMA ports that carried some.
    pub nics: BTreeSet<String>,
    pub fallback: Option<String>,
    /// Whether CUDA IPC carried some.
    pub ipc: bool,
    /// Why bytes for a GPU went through the host, where they might not have.
    pub staging: Option<String>,
    /// How many bytes it has set out to move.
    pub nbytes: u64,
}

impl<'a> SourceBatch<'a> {
    pub fn new(parts: &Parts, first: &'a Ref) -> Result<Self> {
        let source = &first.0.source;
        let remote =
            if parts.network.is_self(source) { None } else { Some(parts.network.remote(source)?) };
        Ok(Self { remote, refs: vec![first], report: Mutex::default() })
    }

    pub fn ids(&self) -> Vec<ObjectId> {
        self.refs.iter().map(|reference| reference.0.object).collect()
    }

    /// The name of the path, and why it is not a better one.
    pub fn path(&self) -> (Option<&'static str>, Option<String>) {
        let Some(remote) = &self.remote else { return (Some("local"), None) };
        let ((transport, detour), report) = (remote.path(), self.report.lock());
        let name = match transport {
            _ if report.ipc => Some("ipc"),
            _ if report.rdma => Some(Transport::Rdma.name()),
            transport => transport.map(Transport::name),
        };
        let staging =
            report.staging.as_ref().map(|why| format!("staged through the host, as {why}"));
        let reasons = [report.fallback.clone(), detour.filter(|_| !report.rdma), staging];
        let reasons: Vec<_> = reasons.into_iter().flatten().collect();
        (name, (!reasons.is_empty()).then(|| reasons.join("; ")))
    }

    pub fn note_staging(&self, why: Option<String>) {
        let staging = &mut self.report.lock().staging;
        *staging = staging.take().or(why);
    }

    /// Adds this batch to the statistics, with the time that it took and its open took.
    pub fn record(
        &self,
        parts: &Parts,
        (time, open_time): (Duration, Duration),
        error: Option<&Error>,
    ) {
        let ((path, fallback), report) = (self.path(), self.report.lock());
        parts.transfer_log.record(Transfer {
            peer: self.refs[0].0.source.name.to_string(),
            path: path.unwrap_or("none"),
            nics: report.nics.iter().cloned().collect(),
            fallback,
            label: self.refs[0].0.label.clone(),
            values: self.refs.len(),
            nbytes: report.nbytes,
            time,
            open_time,
            error: error.map(Error::to_string),
        });
    }

    /// Makes `error` name the values, the source and the path.
    pub fn annotate(&self, verb: &str, error: Error) -> Error {
        let others = match self.refs.len() - 1 {
            0 => String::new(),
            count => format!(", with {count} more,"),
        };
        let path = self
            .remote
            .as_ref()
            .and(self.path().0)
            .map(|path| format!(" over {path}"))
            .unwrap_or_default();
        let error = error.with_failed_source(self.refs[0].0.source.id);
        error.during(format_args!("{verb} of {}{others}{path}", self.refs[0]))
    }

    fn released(&self, id: ObjectId) -> Error {
        let which = match self.refs.iter().find(|reference| reference.0.object == id) {
            Some(reference) if self.refs.len() > 1 => reference.to_string(),
            _ => "it".to_owned(),
        };
        Error::new(
            ErrorKind::Released,
            format!(
                "{which} has been released, by a call, its last reader or its ttl, or because its source had dropped it, or had lent it and then written or freed it"
            ),
        )
    }

    /// The error for a reply that is not the one hoped for.
    pub fn denied(&self, reply: Reply) -> Error {
        match reply {
            Reply::Released(id) => self.released(id),
            Reply::Refused(reason) => {
                Error::new(ErrorKind::Capacity, format!("the source refused: {reason}"))
            }
            _ => Error::protocol("the wrong kind of reply"),
        }
    }

    pub fn ask(
        &self,
        remote: &Arc<Remote>,
        request: &Request,
        parts: &Parts,
        deadline: &Deadline,
    ) -> Result<Reply> {
        remote.call(&parts.network, deadline, |connection| connection.ask(request, deadline))
    }

    /// Sends a request whose only good answer is `Ok`.
    pub fn tell(
        &self,
        remote: &Arc<Remote>,
        request: &Request,
        parts: &Parts,
        deadline: &Deadline,
    ) -> Result<()> {
        match self.ask(remote, request, parts, deadline)? {
            Reply::Ok => Ok(()),
            reply => Err(self.denied(reply)),
        }
    }

    /// Checks that the values are still live.
    pub fn confirm(&self, parts: &Parts, deadline: &Deadline) -> Result<()> {
        match &self.remote {
            None => parts.objects.confirm(&self.ids()).map_err(|id| self.released(id)),
            Some(remote) => self.tell(remote, &Request::Confirm(self.ids()), parts, deadline),
        }
    }

    pub fn open(&self, parts: &Parts, detail: Detail, deadline: &Deadline) -> Result<Vec<Opened>> {
        let Some(remote) = &self.remote else {
            self.confirm(parts, deadline)?;
            let objects = parts.objects.find(self.ids()).map_err(|id| self.released(id))?;
            let opened = objects.iter().map(|object| Opened {
                meta: if detail == Detail::Lens { Vec::new() } else { object.meta.clone() },
                lens: object.lens.iter().map(|&len| len as usize).collect(),
                bytes: Some(object.bytes.clone()),
                confirmed: false,
                on_device: object.bytes.is_on_device(),
            });
            return Ok(opened.collect());
        };
        let need = parts.network.running()?.rdma.need(&self.refs[0].0.source);
        // A denial is the inner error, so that the connection is kept.
        remote.call(&parts.network, deadline, |connection| {
            // A small value is quicker in the reply than by RDMA, but that is over TCP.
            let inline = connection.link.transport() == Transport::Shm || need != Need::Required;
            self.report.lock().rdma = !inline;
            let (inline, meta) = (inline && detail == Detail::Whole, detail != Detail::Lens);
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
            Placement::Pooled { file, offset } if connection.link.transport() == Transport::Shm => {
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
