//! A unit's side of one client's connection.
//!
//! Whatever a client holds, it holds through its connection. So a writer that is killed leaves no
//! room reserved, and one that is only frozen keeps its room, which it may yet write to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::MAX_META;
use tensorway_proto::store::{Batch, Delivery, Extent, Names, StoreReply, StoreRequest, Want};
use tensorway_proto::units::Size;
use tensorway_sys::copy::StoreHint;
use tensorway_sys::fork::Fd;
use tensorway_sys::sync::Mutex;

use super::{LeaseId, Reservation, Unit};
use crate::link::{Handler, Handover, Link};
use crate::memory::ScatterList;
use crate::object::{Objects, OnRelease};
use crate::runtime::reactor::Waker;
use crate::runtime::wait::Deadline;
use crate::store::{Stores, scatter_over};
use crate::transfer::{Ranges, TransferContext, read_ranges};
use crate::{Error, ErrorKind, Ref, RegionMut, Result, Wait};

/// A put that has its room.
struct Put {
    room: Reservation,
    batch: Batch,
    after: u64,
    /// Whether it is stored without a further request from the client.
    inline: bool,
}

/// Where a blocking task leaves a put once its room is warm and any lent bytes have come.
type Outcome = Mutex<Option<Result<Put, StoreReply>>>;

#[derive(Default)]
enum Holding {
    #[default]
    Nothing,
    Lease(LeaseId),
    Blocking(Arc<Outcome>),
    Room(Put),
}

pub(crate) struct UnitServer {
    /// `None` if it has been closed.
    unit: Option<Arc<Unit>>,
    objects: Arc<Objects>,
    stores: Arc<Stores>,
    /// Whether the settings let a value's bytes travel on this connection's socket.
    may_send: bool,
    holding: Holding,
    on_close: Option<OnRelease>,
    used_at: Instant,
}

impl Handler for UnitServer {
    type Request = StoreRequest;

    fn is_ready(&self) -> bool {
        self.unit.as_ref().is_none_or(|unit| !unit.is_closed())
    }

    fn handle(
        &mut self,
        ask: StoreRequest,
        link: &mut Link,
        waker: &Waker,
    ) -> Result<Option<Handover>> {
        let answer = match self.unit.clone() {
            Some(unit) => self.answer(&unit, ask, link, waker),
            None => Ok(Some(StoreReply::Closed)),
        };
        let answer = answer.unwrap_or_else(|error| Some(StoreReply::Refused(error.to_string())));
        answer.iter().for_each(|answer| link.queue(answer));
        Ok(None)
    }

    fn advance(&mut self, link: &mut Link, waker: &Waker) -> Result<()> {
        if let (Some(unit), None) = (&self.unit, &self.on_close) {
            self.objects.watch(unit.id, self.on_close.insert(Arc::new(waker.callback())));
        }
        if !self.is_ready() {
            // Hanging up makes the client let go of its mapping.
            return Err(Error::new(ErrorKind::Released, "the store has been closed"));
        }
        if let Holding::Blocking(outcome) = &self.holding
            && let Some(outcome) = { outcome.lock().take() }
        {
            self.holding = Holding::Nothing;
            let answer = outcome.map_or_else(|failure| failure, |put| self.proceed(put));
            link.queue(&answer);
        }
        self.used_at = Instant::now();
        Ok(())
    }

    fn idle_since(&self) -> Option<Instant> {
        matches!(self.holding, Holding::Nothing).then_some(self.used_at)
    }
}

fn over_a_limit(why: String) -> Error {
    Error::new(ErrorKind::Capacity, why)
}

impl UnitServer {
    pub fn new(id: ObjectId, objects: Arc<Objects>, stores: Arc<Stores>, may_send: bool) -> Self {
        let (unit, holding, used_at) = (stores.unit(id), Holding::Nothing, Instant::now());
        Self { unit, objects, stores, may_send, holding, on_close: None, used_at }
    }

    fn answer(
        &mut self,
        unit: &Arc<Unit>,
        ask: StoreRequest,
        link: &mut Link,
        waker: &Waker,
    ) -> Result<Option<StoreReply>> {
        let (mut reserved, mut lease_held) = (None, false);
        match std::mem::take(&mut self.holding) {
            Holding::Lease(id) => lease_held = unit.end_lease(id) && !unit.is_closed(),
            Holding::Room(put) if ask == StoreRequest::Commit => reserved = Some(put),
            _ => {}
        }
        Ok(Some(match ask {
            StoreRequest::Survey => StoreReply::Usage(unit.usage()),
            StoreRequest::Map { writable } => Self::map(unit, link, writable)?,
            StoreRequest::Put { batch, after, delivery } => {
                return self.put(unit, Arc::unwrap_or_clone(batch), after, delivery, waker);
            }
            StoreRequest::Commit => {
                let put = reserved.ok_or_else(|| Error::protocol("a commit without a put"))?;
                StoreReply::Stored(put.room.commit(put.batch, put.after))
            }
            StoreRequest::Supersede(names, version) => {
                names.check().map_err(over_a_limit)?;
                unit.supersede(&names, version);
                StoreReply::Ok
            }
            StoreRequest::Find(names, want) => self.find(unit, &names, want)?,
            StoreRequest::Confirm if lease_held => StoreReply::Ok,
            StoreRequest::Confirm => StoreReply::Revoked,
            StoreRequest::Forget => return Ok(None),
            StoreRequest::Delete(names) => StoreReply::Deleted(unit.delete(&names.keys)),
            StoreRequest::List => {
                let listings = unit.list();
                let keys = listings.iter().flat_map(|(_, keys)| keys);
                check_answer(keys.map(|(key, len)| key.len() + size_of_val(len)).sum())?;
                StoreReply::Listed(listings)
            }
            StoreRequest::Close => {
                self.stores.close(unit, &self.objects);
                self.unit = None;
                StoreReply::Closed
            }
        }))
    }

    fn map(unit: &Unit, link: &mut Link, writable: bool) -> Result<StoreReply> {
        if !link.is_local() {
            return Err(Error::protocol("a request for a file that it cannot have"));
        }
        let file = &unit.segment.file;
        link.attach(if writable {
            Fd::open(|| rustix::io::fcntl_dupfd_cloexec(file.fd(), 0))?
        } else {
            file.read_only()?
        });
        Ok(StoreReply::File)
    }

    fn find(&mut self, unit: &Unit, names: &Names, want: Want) -> Result<StoreReply> {
        names.check().map_err(over_a_limit)?;
        let want = if want == Want::Bytes && !self.may_send { Want::Extents } else { want };
        let (found, lease) = unit.find(names, want)?;
        let fits = check_answer(found.forms.iter().map(|form| form.0.len()).sum());
        match lease {
            Some(id) if fits.is_ok() => self.holding = Holding::Lease(id),
            Some(id) => drop(unit.end_lease(id)),
            None => {}
        }
        // Closing may have emptied the memory while the bytes were being copied.
        fits.map(|()| if unit.is_closed() { StoreReply::Closed } else { StoreReply::Found(found) })
    }

    fn put(
        &mut self,
        unit: &Arc<Unit>,
        batch: Batch,
        after: u64,
        delivery: Delivery,
        waker: &Waker,
    ) -> Result<Option<StoreReply>> {
        let measure = batch.measure().map_err(over_a_limit)?;
        if matches!(&delivery, Delivery::Inline(bytes) if bytes.len() as u64 != measure.bytes) {
            return Err(Error::protocol("other bytes than its batch describes"));
        }
        let room = match unit.reserve(measure) {
            Ok(room) => room,
            Err(usage) => return Ok(Some(StoreReply::Full(usage))),
        };
        let put = Put { room, batch, after, inline: matches!(delivery, Delivery::Inline(_)) };
        if put.room.is_warm() && !matches!(delivery, Delivery::Lent { .. }) {
            put.write(&delivery)?;
            return Ok(Some(self.proceed(put)));
        }
        let outcome = Arc::<Outcome>::default();
        let (awaited, waker) = (Arc::downgrade(&outcome), waker.clone());
        unit.blocking.run(move || {
            let abandoned = awaited.clone();
            let wait = Wait::default().interrupt(move || abandoned.strong_count() == 0);
            let prepared = put.prepare(&delivery, wait).map(|()| put);
            if let Some(outcome) = awaited.upgrade() {
                *outcome.lock() = Some(prepared);
                waker.wake();
            }
        })?;
        self.holding = Holding::Blocking(outcome);
        Ok(None)
    }

    fn proceed(&mut self, put: Put) -> StoreReply {
        if put.inline {
            return StoreReply::Stored(put.room.commit(put.batch, put.after));
        }
        let answer = StoreReply::Reserved(put.room.extents.clone());
        self.holding = Holding::Room(put);
        answer
    }
}

impl Drop for UnitServer {
    fn drop(&mut self) {
        if let (Some(unit), Holding::Lease(id)) = (&self.unit, &self.holding) {
            unit.end_lease(*id);
        }
    }
}

fn check_answer(len: usize) -> Result<()> {
    if len <= MAX_META {
        return Ok(());
    }
    let (len, limit) = (Size(len as u64), Size(MAX_META as u64));
    Err(over_a_limit(format!("its answer would take {len}, and one may take at most {limit}")))
}

impl Put {
    fn target(&self) -> Result<ScatterList<RegionMut>> {
        let memory = self.room.unit.memory();
        scatter_over(&self.room.extents, memory.len(), |at, len| memory.slice(at, len))
    }

    /// Puts any bytes that came inline in their place.
    fn write(&self, delivery: &Delivery) -> Result<()> {
        if let Delivery::Inline(bytes) = delivery {
            self.target()?.write(0, bytes.as_slice().into(), StoreHint::Cached);
        }
        Ok(())
    }

    /// The part of a put that may block.
    fn prepare(&self, delivery: &Delivery, wait: Wait) -> Result<(), StoreReply> {
        let refused = |error: Error| StoreReply::Refused(error.to_string());
        let context = self.room.unit.transfers.upgrade().ok_or(StoreReply::Closed)?;

        let deadline = context.deadline(match delivery {
            Delivery::Lent { millis, .. } => wait.timeout(Duration::from_millis(*millis)),
            _ => wait,
        });
        self.room.warm(&context.workers, &deadline).map_err(refused)?;
        match delivery {
            Delivery::Lent { ticket, .. } => self
                .pull(ticket, &context, &deadline)
                .map_err(|error| StoreReply::Undelivered(error.to_string())),
            _ => self.write(delivery).map_err(refused),
        }
    }

    /// It need not confirm the read: a writer that has taken its bytes back does not commit.
    fn pull(&self, ticket: &[u8], context: &TransferContext, deadline: &Deadline) -> Result<()> {
        let (reference, into) = (Ref::from_bytes(ticket)?, self.target()?);
        let from = vec![Extent { start: 0, len: into.len() as u64 }];
        let ranges = Ranges { reference: &reference, values: 1, local_memory: None, from, into };
        read_ranges(context, vec![ranges], deadline)
    }
}
