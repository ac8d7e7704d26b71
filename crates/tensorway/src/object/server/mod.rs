//! The source's side of one connection.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use tensorway_proto::identity::{Name, ObjectId};
use tensorway_proto::message::{
    ChannelChoice, MAX_COUNT, Manifest, Piece, Placement, Reply, Request,
};
use tensorway_proto::rdma::{RdmaReply, RdmaRequest};
use tensorway_sys::fork::Fd;
use tensorway_sys::ring::End;

use super::cuda_ipc::export::IpcExport;
use super::relay::progress::RelayProgress;
use super::subscription::Subscriber;
use super::table::{Object, Objects};
use super::watch::Watchlist;
use crate::link::Link;
use crate::memory::{DeviceReader, Registrations, ScatterList, files_dropped};
use crate::runtime::reactor::{Next, Task, Waker};
use crate::runtime::wait::{FOREVER, Spin};
use crate::transport::rdma::{Grant, GrantServer, Rdma, RegistrationOwner};
use crate::transport::shm::{RingChannel, RingLease};
use crate::transport::socket::Stream;
use crate::transport::{Channel, Direction};
use crate::{Error, ErrorKind, Region, Result, Transport};

/// Up to this many bytes come with the reply to an open, which saves the further round trips.
const INLINE_BUDGET: usize = 64 << 10;
/// A reply describes no further values once it is this long.
const REPLY_BUDGET: usize = 64 << 20;
/// The bytes that one connection sends before the others have a turn.
const BYTES_PER_POLL: usize = 8 << 20;
/// How often a stalled read looks whether it holds memory that has been released.
const STALL_CHECK: Duration = Duration::from_millis(250);

/// A read that is under way.
struct Sending {
    objects: Vec<ObjectId>,
    bytes: ScatterList<Region>,
    device_reader: DeviceReader,
    sent: usize,
}

impl Sending {
    /// The next bytes to send, as a range of a scatter list. `None` while a device has yet to give
    /// them.
    fn next(&mut self, waker: &Waker) -> Result<Option<(&ScatterList<Region>, Range<usize>)>> {
        let left = self.sent..self.bytes.len();
        if !self.bytes.is_on_device() {
            return Ok(Some((&self.bytes, left)));
        }
        let ready = self.device_reader.poll(&self.bytes, left.clone(), waker.callback())?;
        Ok(ready.then(|| self.device_reader.ready(left)))
    }
}

/// A request whose reply waits for a device, so that it can tell of a failure.
enum Pending {
    Read(Sending),
    Rdma(RdmaRequest),
    Export(IpcExport),
}

pub(crate) struct ObjectServer {
    link: Link,
    objects: Arc<Objects>,
    reader: Name,
    /// What carries reads, from a connection's first until the reader has finished.
    channel: Option<(Box<dyn Channel>, Option<RingLease>)>,
    sending: Option<Sending>,
    pending: Option<Pending>,
    /// Values that the reader has open on a GPU.
    export: Option<IpcExport>,
    grant_server: GrantServer,
    /// The values that the reader is reading by itself, or why it may not.
    granted: Option<Result<Vec<ObjectId>, Denial>>,
    /// Whether the settings let a value's bytes travel on this connection's socket.
    may_send: bool,
    watching: Watchlist,
    /// A follower that waits for more bytes than it has.
    awaiting: Option<(ObjectId, u64)>,
    subscriber: Subscriber,
    last_progress: Instant,
    /// The offers among what is being sent or granted. Declared last, so that they outlive those
    /// bytes.
    relays: Vec<RelayProgress>,
}

impl Task for ObjectServer {
    fn poll(&mut self, waker: &Waker) -> Result<Next> {
        self.step(waker).map_err(|error| error.during(format_args!("serving {}", self.reader)))
    }

    fn idle_since(&self) -> Option<Instant> {
        let holds_nothing = self.channel.is_none()
            && self.pending.is_none()
            && self.export.is_none()
            && self.granted.is_none()
            && self.awaiting.is_none()
            && self.watching.is_empty()
            && self.subscriber.is_empty();
        holds_nothing.then(|| self.link.idle_since(self.last_progress))?
    }
}

impl ObjectServer {
    pub fn new(link: Link, reader: Name, objects: Arc<Objects>, rdma: Arc<Rdma>) -> Self {
        Self {
            may_send: link.transport() == Transport::Shm || rdma.may_fall_back(),
            grant_server: GrantServer::new(rdma),
            granted: None,
            link,
            objects,
            reader,
            channel: None,
            sending: None,
            pending: None,
            export: None,
            watching: Watchlist::default(),
            awaiting: None,
            subscriber: Subscriber::default(),
            relays: Vec::new(),
            last_progress: Instant::now(),
        }
    }

    fn step(&mut self, waker: &Waker) -> Result<Next> {
        if self.sending.is_none()
            && self.link.try_flush()?
            && let Some(request) = self.link.try_receive()?
        {
            self.last_progress = Instant::now();
            self.pending = None;
            let reply = self.answer(request, waker);
            self.reply(reply);
        }
        if let Some(pending) = self.pending.take() {
            let reply = self.resume(pending, waker);
            self.reply(reply);
        }
        if let Some(id) = self.export.as_mut().and_then(|export| export.recall(&self.objects)) {
            self.link.queue(&Reply::Released(id));
        }
        for id in self.watching.take_released() {
            self.link.queue(&Reply::Released(id));
        }
        if self.relays.iter().any(RelayProgress::is_closed) {
            return Err(Error::new(ErrorKind::Released, "the bytes are no longer on offer"));
        }
        if let Some((id, has)) = self.awaiting {
            let ready = self.progress(id).map(|progress| progress.ready());
            if ready.is_ok_and(|ready| ready <= has) && self.last_progress.elapsed() < STALL_CHECK {
                waker.wake_on(self.link.socket(), EventFlags::IN)?;
                return Ok(Next::Sleep(Some(self.last_progress + STALL_CHECK)));
            }
            self.awaiting = None;
            let reply =
                self.progress(id).map_or_else(Reply::Released, |progress| progress.answer(has));
            self.link.queue(&reply);
        }
        if !self.link.try_flush()? {
            waker.wake_on(self.link.socket(), EventFlags::OUT)?;
            return self.stalled();
        }
        if let Some(next) = self.send(waker)? {
            return Ok(next);
        }
        waker.wake_on(self.link.socket(), EventFlags::IN)?;
        if self.channel.is_some() || self.granted.is_some() || !self.relays.is_empty() {
            return self.stalled();
        }
        if self.subscriber.kept.is_some() {
            let due = self.last_progress + self.objects.stall_limit().min(FOREVER);
            if Instant::now() < due {
                return Ok(Next::Sleep(Some(due)));
            }
            self.subscriber.kept = None;
        }
        let recalled = self.export.as_ref().and_then(|export| export.recalled);
        match recalled.map(|at| at + self.objects.stall_limit().min(FOREVER)) {
            Some(due) if due <= Instant::now() => {
                Err(Error::new(ErrorKind::Deadline, "the reader keeps a GPU's memory open"))
            }
            due => Ok(Next::Sleep(due)),
        }
    }

    fn reply(&mut self, reply: Result<Option<Reply>, Denial>) {
        match reply {
            Ok(None) => {}
            Ok(Some(reply)) => self.link.queue(&reply),
            Err(Denial::Released(id)) => self.link.queue(&Reply::Released(id)),
            Err(Denial::Failed(error)) => self.link.queue(&Reply::Refused(error.to_string())),
        }
    }

    fn resume(&mut self, mut pending: Pending, waker: &Waker) -> Result<Option<Reply>, Denial> {
        let (ids, reply) = match &mut pending {
            Pending::Read(sending) => {
                let ready = sending.next(waker).map(|next| next.is_some());
                let reply = ready.map(|ready| ready.then(|| self.route(&sending.bytes)));
                (Some(&sending.objects), reply.map(|route| route.map(Reply::Reading)))
            }
            Pending::Rdma(ask) => {
                let answer = self.grant_server.answer(ask.clone(), waker);
                (self.granted.iter().flatten().next(), answer.map(|it| it.map(Reply::Rdma)))
            }
            Pending::Export(export) => {
                let exported = export.describe(waker);
                (Some(&export.ids), exported.map(|it| it.map(|it| Reply::Exported(it.into()))))
            }
        };
        if !matches!(reply, Ok(Some(Reply::Reading(_) | Reply::Rdma(RdmaReply::Leased { .. })))) {
            ids.map_or(Ok(()), |ids| self.objects.confirm(ids))?;
        }
        let reply = reply?;
        match pending {
            _ if reply.is_none() => self.pending = Some(pending),
            Pending::Read(sending) => self.sending = Some(sending),
            Pending::Export(export) => self.export = Some(export),
            Pending::Rdma(_) => {}
        }
        Ok(reply)
    }

    /// Sends one turn of the read that is under way. `None` once there is none.
    fn send(&mut self, waker: &Waker) -> Result<Option<Next>> {
        let (Some(sending), Some((channel, _))) = (&mut self.sending, &mut self.channel) else {
            return Ok(None);
        };
        let (poll_end, mut spin) = (sending.sent + BYTES_PER_POLL, Spin::new(channel.spin_time()));
        while sending.sent < sending.bytes.len() {
            if sending.sent >= poll_end {
                return Ok(Some(Next::Again));
            }
            let Some((bytes, range)) = sending.next(waker)? else {
                return self.stalled().map(Some);
            };
            let sent = channel.send(bytes, range)?;
            sending.sent += sent;
            if sent > 0 {
                self.last_progress = Instant::now();
                spin.reset();
            } else if !spin.again() {
                let interests = channel.prepare_to_sleep(Direction::Send)?;
                for (fd, events) in &interests {
                    waker.wake_on(fd, EventFlags::from_bits_truncate(events.bits().into()))?;
                }
                if !interests.is_empty() {
                    return self.stalled().map(Some);
                }
            }
        }
        self.sending = None;
        if self.granted.is_none() {
            self.relays.clear();
        }
        Ok(None)
    }

    /// Waits for a reader that holds something of ours, but not for ever. One that is cut off
    /// and wakes later asks again, and so learns why.
    fn stalled(&self) -> Result<Next> {
        let waited = self.last_progress.elapsed();
        let sending = self.sending.iter().map(|sending| &sending.objects);
        let mut held = sending.chain(self.granted.iter().flatten());
        if waited >= STALL_CHECK
            && (waited >= self.objects.stall_limit()
                || held.any(|ids| self.objects.confirm(ids).is_err()))
        {
            return Err(Error::new(ErrorKind::Deadline, "the reader has stalled"));
        }
        Ok(Next::Sleep(Some(Instant::now() + STALL_CHECK)))
    }

    fn answer(&mut self, request: Request, waker: &Waker) -> Result<Option<Reply>, Denial> {
        match request {
            Request::Introduce(_) | Request::Join(_) | Request::Store(_) => {
                return Err(Error::protocol("a second introduction").into());
            }
            Request::Open { objects, inline, meta } => {
                return self.open(&objects, inline, meta).map(Some);
            }
            Request::Map(id) => return self.map(id).map(Some),
            Request::Read(pieces) => self.pending = Some(Pending::Read(self.read(&pieces)?)),
            Request::Export(_)
                if self.link.transport() != Transport::Shm || self.export.is_some() =>
            {
                return Err(Error::protocol("a request for handles that it cannot have").into());
            }
            Request::Export(ids) => {
                self.pending = Some(Pending::Export(IpcExport::new(ids, &self.objects, waker)?));
            }
            Request::Grant(pieces) => self.granted = Some(self.grant(&pieces)),
            Request::Rdma(ask) => {
                if let Some(Err(denial)) = self.granted.take_if(|granted| granted.is_err()) {
                    return Err(denial);
                }
                self.pending = Some(Pending::Rdma(ask));
            }
            Request::Finish => {
                self.granted = None;
                self.grant_server.serve(None);
                self.relays.clear();
                let ring = self.channel.take().and_then(|(_, ring)| ring);
                ring.into_iter().for_each(RingLease::give_back);
            }
            Request::Confirm(objects) => {
                self.objects.confirm(&objects)?;
                return Ok(Some(Reply::Ok));
            }
            Request::Done(objects, call) => {
                self.objects.done(&objects, call, &self.reader);
                return Ok(Some(Reply::Ok));
            }
            Request::Release(ids) => return Ok(Some(self.apply(ids, Objects::release))),
            Request::Pin { objects: ids, pin, add } => {
                return Ok(Some(self.apply(ids, |objects, id| objects.set_pin(id, pin, add))));
            }
            Request::Recall(ids) => return Ok(Some(self.apply(ids, Objects::release_if_lent))),
            Request::Subscribe { object, reached } => {
                let meta = self.subscriber.read(&self.objects, object, &self.reader, reached)?;
                return Ok(Some(Reply::Meta(meta)));
            }
            Request::Watch(id) => self.watching.add(&self.objects, id, waker.callback()),
            Request::Progress(id) => {
                let (finished, left) = self.objects.progress(id)?;
                return Ok(Some(Reply::Finished(finished, left)));
            }
            Request::Enter(entry) => return Ok(Some(Reply::Follow(self.objects.enter(*entry)?))),
            Request::Await { object, follower, has, wait } => {
                let ready = self.progress(object)?.follow(follower, has, wait.then_some(waker));
                if ready > has || !wait {
                    return Ok(Some(Reply::Ready(ready)));
                }
                self.awaiting = Some((object, has));
            }
        }
        Ok(None)
    }

    fn apply(&self, ids: Vec<ObjectId>, change: impl Fn(&Objects, ObjectId)) -> Reply {
        ids.into_iter().for_each(|id| change(&self.objects, id));
        Reply::Ok
    }

    fn progress(&self, id: ObjectId) -> Result<RelayProgress, ObjectId> {
        self.objects.find([id])?.pop().and_then(|object| object.progress.clone()).ok_or(id)
    }

    fn open(&self, ids: &[ObjectId], inline: bool, meta: bool) -> Result<Reply, Denial> {
        let objects = self.objects.find(ids.iter().copied())?;
        let inline = inline
            && self.may_send
            && objects.iter().all(|object| !object.bytes.is_on_device())
            && objects
                .iter()
                .try_fold(INLINE_BUDGET, |left, object| left.checked_sub(object.bytes.len()))
                .is_some();
        let (mut manifests, mut size) = (Vec::new(), 0);
        for object in &objects {
            let meta = if meta { &object.meta[..] } else { &[] };
            size += meta.len() + size_of_val(&object.lens[..]);
            if size > REPLY_BUDGET && !manifests.is_empty() {
                break;
            }
            let place = match &object.pooled {
                _ if inline => Placement::Inline(object.bytes.to_vec(0..object.bytes.len())),
                Some((segment, offset)) => {
                    Placement::Pooled { file: segment.id, offset: *offset as u64 }
                }
                None if object.bytes.is_on_device() => Placement::Device,
                None => Placement::Lent,
            };
            manifests.push(Manifest { meta: meta.to_vec(), lens: object.lens.clone(), place });
        }
        // The owner may have changed a lent value while we copied it. If it did so earlier, the
        // reader should hear before it writes its output.
        if inline || objects.iter().any(|object| object.fingerprint.is_some()) {
            self.objects.confirm(ids)?;
        }
        Ok(Reply::Opened { manifests, files_dropped: files_dropped() })
    }

    fn map(&mut self, id: ObjectId) -> Result<Reply, Denial> {
        let objects = self.objects.find([id])?;
        let pooled = objects
            .iter()
            .find_map(|object| object.pooled.as_ref())
            .filter(|_| self.link.transport() == Transport::Shm);
        let (segment, _) =
            pooled.ok_or_else(|| Error::protocol("a request for a file that it cannot have"))?;
        self.link.attach(segment.file.read_only().map_err(Error::from)?);
        Ok(Reply::File)
    }

    /// Calls `visit` with each piece's value, its bytes and the range of those. Gives the values' ids.
    fn resolve(
        &mut self,
        pieces: &[Piece],
        mut visit: impl FnMut(&Object, &ScatterList<Region>, Range<usize>),
    ) -> Result<Vec<ObjectId>, Denial> {
        if pieces.len() > MAX_COUNT {
            return Err(Error::protocol("too many pieces").into());
        }
        let mut ids: Vec<_> = pieces.iter().map(|piece| piece.object).collect();
        let (mut room, mut relays) = (isize::MAX as u64, Vec::new());
        let outside = || Error::protocol("a range outside its value");
        for (piece, object) in pieces.iter().zip(self.objects.find(ids.iter().copied())?) {
            let selection = piece
                .selection
                .as_ref()
                .map(|selection| object.bytes.select(selection).ok_or_else(outside));
            let selection = selection.transpose()?;
            let bytes = selection.as_ref().unwrap_or(&object.bytes);
            let ready = object.progress.as_ref().map_or(u64::MAX, RelayProgress::ready);
            let fits = |&end: &u64| end <= ready.min(bytes.len() as u64) && piece.len <= room;
            let end = piece.offset.checked_add(piece.len).filter(fits).ok_or_else(outside)?;
            room -= piece.len;
            relays.extend(object.progress.clone());
            visit(&object, bytes, piece.offset as usize..end as usize);
        }
        self.relays.extend(relays);
        ids.dedup();
        Ok(ids)
    }

    fn grant(&mut self, pieces: &[Piece]) -> Result<Vec<ObjectId>, Denial> {
        self.grant_server.serve(None);
        let mut grant = Grant::default();
        let ids = self.resolve(pieces, |object, bytes, range| {
            let owner = match &object.pooled {
                Some((segment, _)) => RegistrationOwner::Arena(segment.backing.clone()),
                None => RegistrationOwner::Value(
                    object.registrations.get_or_init(|| Registrations::new(true)).clone(),
                ),
            };
            grant.push(bytes, range, owner);
        })?;
        self.grant_server.serve(Some(grant));
        Ok(ids)
    }

    fn read(&mut self, pieces: &[Piece]) -> Result<Sending, Denial> {
        if !self.may_send {
            return Err(Error::protocol("a request for bytes over TCP, which is ruled out").into());
        }
        let mut bytes = ScatterList::default();
        let ids = self.resolve(pieces, |_, of, range| bytes.push_range(of, range))?;
        Ok(Sending { objects: ids, bytes, device_reader: DeviceReader::default(), sent: 0 })
    }

    fn route(&mut self, bytes: &ScatterList<Region>) -> ChannelChoice {
        let route =
            if self.channel.is_some() { ChannelChoice::Unchanged } else { self.choose_channel() };
        // A device's bytes pass through buffers that are used again before the peer has them.
        if let Some((channel, None)) = &mut self.channel
            && bytes.is_on_device()
        {
            *channel = Box::new(Stream::new(self.link.socket().clone()));
        }
        route
    }

    fn choose_channel(&mut self) -> ChannelChoice {
        let ring = (self.link.transport() == Transport::Shm).then(|| self.lend_ring());
        match ring {
            Some(Ok(route)) => route,
            _ => {
                self.channel =
                    Some((Box::new(Stream::by_reference(self.link.socket().clone())), None));
                ChannelChoice::Socket {
                    fallback: ring
                        .and_then(Result::err)
                        .map(|error| format!("no ring to be had: {error}")),
                }
            }
        }
    }

    fn lend_ring(&mut self) -> Result<ChannelChoice> {
        let lease = self.objects.rings.lend()?;
        let (id, file) = lease.file();
        let channel =
            RingChannel::new(file.bytes().clone(), End::Sender, self.link.socket().clone())?;
        self.link.attach(Fd::open(|| rustix::io::fcntl_dupfd_cloexec(file.fd(), 0))?);
        self.channel = Some((Box::new(channel), Some(lease)));
        Ok(ChannelChoice::Ring(id))
    }
}

/// Why a request is not carried out. The connection lives on.
enum Denial {
    Released(ObjectId),
    Failed(Error),
}

impl From<ObjectId> for Denial {
    fn from(id: ObjectId) -> Self {
        Self::Released(id)
    }
}

impl From<Error> for Denial {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
