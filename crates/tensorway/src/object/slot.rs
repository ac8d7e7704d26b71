//! Values that one process holds for the others of its host, so that they outlive their writers.
//!
//! The holder reserves a *slot*: an id with no value yet. Whoever has the slot's ref asks for room in
//! the holder's pool, writes the bytes there itself, and seals them. From then on it is an ordinary
//! value of the holder's. A holder can also pull a copy of a value from another host, which all the
//! readers of its own host then map.

use std::sync::{Arc, Weak};

use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::{MAX_COUNT, Reply, Request, pooled_places};
use tensorway_proto::ticket::Ticket;
use tensorway_sys::mapping;
use tensorway_sys::sync::Mutex;

use super::get::open::Detail;
use super::server::Denial;
use super::table::{Object, Objects};
use super::{Get, ObjectContext, put};
use crate::link::Link;
use crate::memory::{ScatterList, Segment, files_dropped};
use crate::peer::{Connection, Remote};
use crate::runtime::random;
use crate::runtime::reactor::Waker;
use crate::runtime::wait::{Deadline, FOREVER};
use crate::transfer::{SourceBatch, TransferContext};
use crate::{Error, ErrorKind, PutOptions, Ref, RegionMut, Result, Source, Wait};

/// Room in this process's pool for one value.
struct Room {
    lens: Vec<u64>,
    block: RegionMut,
    segment: Arc<Segment>,
}

impl Room {
    fn take(context: &TransferContext, lens: Vec<u64>, deadline: &Deadline) -> Result<Self> {
        let len = pooled_len(lens.iter().map(|&len| len as usize));
        let (block, segment) = context.pool.shared(len, &context.workers, deadline)?;
        context.pool.grow_ahead(len);
        Ok(Self { lens, block, segment })
    }

    fn offset(&self) -> usize {
        self.block.address() - self.segment.file.bytes().address()
    }

    fn into_object(self, meta: Vec<u8>) -> Object {
        let bytes = places_in(&self.block, self.lens.iter().map(|&len| len as usize)).read_only();
        let pooled = Some((self.segment.clone(), self.offset()));
        Object { lens: self.lens, bytes, pooled, ..Object::lent(meta, Vec::new()) }
    }
}

fn pooled_len(lens: impl IntoIterator<Item = usize>) -> usize {
    pooled_places(lens).last().map_or(0, |last| last.end)
}

fn places_in(block: &RegionMut, lens: impl IntoIterator<Item = usize>) -> ScatterList<RegionMut> {
    ScatterList::of_places(pooled_places(lens), |at, len| block.slice(at, len))
}

pub(crate) fn reserve(context: &ObjectContext) -> Result<Ref> {
    let (source, object) =
        (context.transfers.network.contact()?.clone(), ObjectId(random::bytes()));
    context.objects.insert_slot(object, Arc::downgrade(&context.transfers));
    Ok(Ref(Ticket { source, object, nbytes: 0, label: None }))
}

/// Copies a value into a slot of another process on this host.
pub(crate) fn put_into(
    context: &TransferContext,
    slot: &Ref,
    meta: Vec<u8>,
    buffers: Vec<Source>,
    options: PutOptions,
) -> Result<Ref> {
    let nbytes = put::check(&meta, &buffers, &options)?;
    let (holder, deadline) = (SourceBatch::new(context, slot)?, context.deadline(options.wait));
    let Object { lens, bytes, .. } = Object::lent(Vec::new(), buffers);
    let create = Request::Create { object: slot.0.object, lens: lens.clone() };
    let seal = Request::Seal { meta, label: options.label.clone() };
    let lens = || lens.iter().map(|&len| len as usize);
    let remote = holder.remote.as_ref();
    let remote =
        remote.ok_or_else(|| Error::new(ErrorKind::Config, "the slot is this process's"))?;
    // A denial is the inner error, so that the connection is kept.
    let written = remote.call(&context.network, &deadline, |connection| {
        let reply = connection.ask(&create, &deadline)?;
        let Some(block) = map_room(reply.clone(), pooled_len(lens()), remote, connection)? else {
            return Ok(Err(holder.denied(reply)));
        };
        context.workers.copy(&places_in(&block, lens()), &bytes, &deadline)?;
        Ok(match connection.ask(&seal, &deadline)? {
            Reply::Ok => Ok(()),
            reply => Err(holder.denied(reply)),
        })
    });
    written
        .flatten()
        .map_err(|error| error.during(format_args!("put into {}", slot.0.source.name)))?;
    Ok(Ref(Ticket { nbytes, label: options.label, ..slot.0.clone() }))
}

/// The memory that a [`Reply::Created`] names.
fn map_room(
    reply: Reply,
    len: usize,
    remote: &Remote,
    connection: &mut Connection,
) -> Result<Option<RegionMut>> {
    let Reply::Created { file: id, offset, files_dropped } = reply else { return Ok(None) };
    let (file, mut mapped) = (connection.link.take_file(), remote.mapped.lock());
    mapped.note_files_dropped(files_dropped);
    let segment = match mapped.writable.get(&id) {
        Some(segment) => segment.clone(),
        None => mapping::map_writable(&file?)?,
    };
    mapped.writable.insert(id, segment.clone());
    let fits = (offset as usize).checked_add(len).is_some_and(|end| end <= segment.len());
    let block = fits.then(|| segment.slice(offset as usize, len));
    block.map(Some).ok_or_else(|| Error::protocol("room that lies outside its memory"))
}

/// Copies values into this process's pool, relaying them to other hosts that do the same.
pub(crate) fn pull(context: &ObjectContext, refs: &[&Ref], wait: Wait) -> Result<Vec<Ref>> {
    let (transfers, mut rooms) = (&*context.transfers, Vec::new());
    let source = transfers.network.contact()?;
    let mut get =
        Get::open(context, refs.iter().copied(), Detail::Whole, Default::default(), wait)?;
    get.relay();
    for value in 0..refs.len() {
        let lens = get.lens(value).to_vec();
        let sizes = lens.iter().map(|&len| len as u64).collect();
        let room = Room::take(transfers, sizes, &get.batch.deadline)?;
        for (buffer, place) in pooled_places(lens).enumerate() {
            get.land_in(
                value,
                buffer,
                room.block.slice(place.start, place.len()).into(),
                "a copy",
            )?;
        }
        rooms.push(room);
    }
    let copies = get.finish(false)?.into_iter().zip(rooms).zip(refs);
    let insert = |((value, room), original): ((super::Value, Room), &&Ref)| {
        let object = ObjectId(random::bytes());
        context.objects.insert_slot(object, Weak::new());
        let _ =
            context.objects.fill(object, room.into_object(value.meta), original.0.label.clone());
        Ref(Ticket { source: source.clone(), object, ..original.0.clone() })
    };
    Ok(copies.map(insert).collect())
}

/// The holder's side of one connection. The room is the writer's for as long as that connection
/// lasts: a writer that is killed leaves none taken, and one that is only frozen may yet write to it.
#[derive(Default)]
pub(super) struct SlotServer {
    slot: Option<ObjectId>,
    /// Set while another thread takes the room, since warming memory would hold up the reactor.
    taking: Option<Arc<Mutex<Option<Result<Room>>>>>,
    room: Option<Room>,
}

impl SlotServer {
    pub fn is_idle(&self) -> bool {
        self.slot.is_none()
    }

    pub fn create(
        &mut self,
        (id, lens): (ObjectId, Vec<u64>),
        objects: &Objects,
        link: &Link,
        waker: &Waker,
    ) -> Result<(), Denial> {
        *self = Self::default();
        let total = lens.iter().try_fold(0u64, |sum, &len| sum.checked_add(len));
        if !link.is_local() || lens.len() > MAX_COUNT || total.is_none_or(|total| total >= 1 << 60)
        {
            return Err(Error::protocol("a request for room that it cannot have").into());
        }
        let (context, outcome, waker) =
            (objects.slot(id)?, Arc::<Mutex<_>>::default(), waker.clone());
        let awaited = Arc::downgrade(&outcome);
        objects.blocking.run(move || {
            let abandoned = awaited.clone();
            let wait = Wait::default().interrupt(move || abandoned.strong_count() == 0);
            let Some(context) = context.upgrade() else { return };
            let room = Room::take(&context, lens, &wait.start(FOREVER));
            if let Some(outcome) = awaited.upgrade() {
                *outcome.lock() = Some(room);
                waker.wake();
            }
        })?;
        (self.slot, self.taking) = (Some(id), Some(outcome));
        Ok(())
    }

    /// The reply to [`Self::create`], once it is due.
    pub fn resume(&mut self, link: &mut Link) -> Result<Option<Reply>, Denial> {
        let Some(room) = self.taking.as_ref().and_then(|outcome| outcome.lock().take()) else {
            return Ok(None);
        };
        let slot = std::mem::take(self).slot;
        let room = room?;
        link.attach(room.segment.file.writable().map_err(Error::from)?);
        let (file, offset) = (room.segment.id, room.offset() as u64);
        (self.slot, self.room) = (slot, Some(room));
        Ok(Some(Reply::Created { file, offset, files_dropped: files_dropped() }))
    }

    pub fn seal(
        &mut self,
        meta: Vec<u8>,
        label: Option<String>,
        objects: &Objects,
    ) -> Result<Reply, Denial> {
        let Self { slot: Some(id), room: Some(room), .. } = std::mem::take(self) else {
            return Err(Error::protocol("a seal without room").into());
        };
        objects.fill(id, room.into_object(meta), label)?;
        Ok(Reply::Ok)
    }
}
