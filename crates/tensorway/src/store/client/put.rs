//! Stages a batch on as many units as it is to have copies, the nearest first, and then writes it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tensorway_proto::store::client::Network;
use tensorway_proto::store::{
    self, BlobId, Column, Delivery, Shortage, Stage, StoreReply, StoreRequest, UnitId, Usage,
};
use tensorway_proto::units::Size;
use tensorway_sys::sync::Mutex;

use super::call::Call;
use super::connection::{UnitConnection, wrong_answer};
use crate::memory::ScatterList;
use crate::object::Objects;
use crate::runtime::random;
use crate::runtime::wait::{Deadline, TICK};
use crate::store::unit::index_bytes_for;
use crate::store::{FREE_INDEX, INLINE_BUDGET, scatter_over};
use crate::{Error, ErrorKind, PutOptions, Ref, Region, Result, Room, Source, object};

/// A put that waits for room asks again after this long, and then half as often each time.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct Put {
    pub keys: Arc<[String]>,
    /// Each with the number of its first value.
    pub fields: Vec<(String, u32)>,
    pub values: Arc<Column>,
    pub sources: Vec<Source>,
    pub bytes: u64,
    pub waits_for_room: bool,
    pub is_restored: bool,
}

impl Put {
    fn record_bytes(&self) -> u64 {
        store::record_bytes_for(self.keys.iter(), &self.fields)
    }

    /// The room that it takes in a unit that holds it and is the home of all its keys.
    pub fn room(&self) -> u64 {
        self.bytes
            + (index_bytes_for(&self.values) + self.record_bytes()).saturating_sub(FREE_INDEX)
    }
}

/// Releases bytes that have been lent to units.
struct LentValue<'a>(&'a Objects, Ref);

impl Drop for LentValue<'_> {
    fn drop(&mut self) {
        self.0.release(self.1.0.object);
    }
}

/// Why units have refused. A home that has is not known by its id.
type Shortages = BTreeMap<Option<UnitId>, Shortage>;

impl Call<'_> {
    /// Gives the time at which the put took effect.
    pub fn put(&mut self, put: &Put) -> Result<u64> {
        let (bytes, mut pause) = (ScatterList::of(put.sources.iter().cloned()), FIRST_PAUSE);
        loop {
            let (blob, mut shortages) = (BlobId::from_ne_bytes(random::bytes()), Shortages::new());
            let holders = self.stage((blob, put, &bytes), &mut shortages)?;
            let mut is_staged = holders.len() >= self.view.copies();
            while is_staged {
                let (holders, fields, epoch) =
                    (holders.clone(), put.fields.clone(), self.view.epoch);
                let write = store::Put { blob, holders, fields, is_restored: put.is_restored };
                shortages = match self.write(&put.keys, Some(write))? {
                    StoreReply::Written(Some(time)) => return Ok(time),
                    StoreReply::Full(shortage) => [(None, shortage)].into(),
                    _ => Shortages::new(),
                };
                // If only the epoch was out of date, the bytes need not travel again.
                is_staged = shortages.is_empty() && self.view.epoch > epoch;
            }
            self.connections.clear();
            let willing = self.view.members().len() - shortages.len();
            if willing >= self.view.copies() && !shortages.contains_key(&None) {
                self.wait()?;
            } else if !self.has_new_view()? {
                self.wait_for_room(put, &shortages, &mut pause)?;
            }
        }
    }

    /// A unit that has joined may have room.
    fn has_new_view(&mut self) -> Result<bool> {
        let epoch = self.view.epoch;
        self.look_up(Some(&[]), store::client::Isolation::None)?;
        Ok(self.view.epoch > epoch)
    }

    /// Returns once another try may succeed.
    fn wait_for_room(
        &mut self,
        put: &Put,
        shortages: &Shortages,
        pause: &mut Duration,
    ) -> Result<()> {
        let is_transient = shortages.values().any(|shortage| shortage.is_transient);
        let may_ever_fit = shortages.values().any(|shortage| put.room() <= shortage.usage.capacity);
        let (copies, epoch) = (self.view.copies(), self.view.epoch);
        let full = || full(put.room(), shortages, copies);
        if !(is_transient || may_ever_fit && put.waits_for_room) {
            return Err(full());
        }
        loop {
            if self.deadline.left() <= *pause + TICK {
                return Err(full().noting(format_args!("; waited {:.1?}", self.deadline.elapsed())));
            }
            std::thread::sleep(*pause);
            if *pause == TICK {
                self.deadline.note_stall();
            }
            *pause = (2 * *pause).min(TICK);
            let usages = match self.deadline.check().and_then(|()| self.usages()) {
                // A stall here or at a unit can use up the time that was left.
                Err(late) if late.kind() == ErrorKind::Deadline => {
                    return Err(full().noting(format_args!("; waited: {late}")));
                }
                usages => usages?,
            };
            // Each try copies the bytes to the units that do have room, so it waits for a change.
            let may_have_room = |(unit, shortage): (&Option<UnitId>, &Shortage)| {
                let now = usages.iter().find(|(other, _)| Some(other) == unit.as_ref());
                shortage.cause.is_some()
                    || now.is_none_or(|(_, now)| now.used < shortage.usage.used)
            };
            if is_transient || self.view.epoch > epoch || shortages.iter().any(may_have_room) {
                return Ok(());
            }
        }
    }

    /// Gives the units that have the blob, which may be too few.
    fn stage(
        &mut self,
        blob: (BlobId, &Put, &ScatterList<Region>),
        shortages: &mut Shortages,
    ) -> Result<Vec<UnitId>> {
        let (view, mut holders) = (self.view.clone(), Vec::new());
        let has_choice = view.members().len() > view.copies();
        for is_optional in [true, false].into_iter().skip(usize::from(!has_choice)) {
            let mut left: Vec<_> =
                view.members().iter().copied().filter(|unit| !holders.contains(unit)).collect();
            while holders.len() < view.copies() && !left.is_empty() {
                let mut chosen = Vec::new();
                while holders.len() + chosen.len() < view.copies() && !left.is_empty() {
                    chosen.push(left.swap_remove(self.best(
                        &left,
                        &[&holders[..], &chosen].concat(),
                        !blob.1.is_restored,
                    )?));
                }
                // A unit on this host answers first, and is written while the others get the bytes.
                chosen.sort_by_key(|&unit| self.distance(unit));
                for (&unit, reply) in chosen.iter().zip(self.offer(&chosen, blob, is_optional)?) {
                    shortages.remove(&Some(unit));
                    match reply {
                        Some(StoreReply::Staged(..)) => holders.push(unit),
                        Some(StoreReply::Full(shortage)) if !is_optional => {
                            drop(shortages.insert(Some(unit), shortage))
                        }
                        Some(StoreReply::Full(_)) => {}
                        Some(_) => return Err(wrong_answer()),
                        None if self.failures.contains_key(&unit) => {}
                        // It may have been only the connection, and the unit the nearest.
                        None => return Ok(Vec::new()),
                    }
                }
            }
        }
        Ok(holders)
    }

    /// The index of the unit that is to have the next copy. The first goes near the writer, and the
    /// others to the emptiest units of other hosts.
    fn best(&self, units: &[UnitId], holders: &[UnitId], stays_near: bool) -> Result<usize> {
        let host = |unit: UnitId| self.view.units[unit as usize].0.source.host;
        let cost = |(index, &unit): (usize, &UnitId)| {
            let distance = self.distance(unit);
            let shares_host = holders.iter().any(|&holder| host(holder) == host(unit));
            let nearness = if holders.is_empty() && stays_near { distance.min(2) } else { 0 };
            Ok((
                distance.max(u8::MAX - 2),
                shares_host,
                nearness,
                self.unit(unit)?.fill(),
                distance,
                index,
            ))
        };
        let costs = units.iter().enumerate().map(cost).collect::<Result<Vec<_>>>()?;
        Ok(costs.into_iter().min().map_or(0, |cost| cost.5))
    }

    /// Gets the bytes to all of `units` at once.
    fn offer(
        &mut self,
        units: &[UnitId],
        (blob, put, bytes): (BlobId, &Put, &ScatterList<Region>),
        is_optional: bool,
    ) -> Result<Vec<Option<StoreReply>>> {
        let (context, mut loan) = (self.context, None);
        let index_bytes =
            put.record_bytes() * self.view.replicas() as u64 / self.view.members().len() as u64;
        let memories = Mutex::new(vec![None; units.len()]);
        let request = |index: usize, connection: &mut UnitConnection, deadline: &Deadline| {
            let is_small = bytes.len() <= INLINE_BUDGET && !bytes.is_on_device();
            let delivery = if is_small && (bytes.len() == 0 || connection.may_carry(context)?) {
                Delivery::Inline(bytes.to_vec(0..bytes.len()))
            } else if let Some(memory) = connection.writable(context, deadline)? {
                memories.lock()[index] = Some(memory);
                Delivery::Written
            } else {
                let LentValue(_, lent) = match &mut loan {
                    Some(loan) => loan,
                    none => {
                        let label = Some("a put to a store".to_owned());
                        let options = PutOptions { lend: true, label, ..PutOptions::default() };
                        let (objects, sources) = (&context.objects, put.sources.clone());
                        let lent = object::put::put(
                            &context.transfers,
                            objects,
                            Vec::new(),
                            sources,
                            options,
                        )?;
                        none.insert(LentValue(objects, lent))
                    }
                };
                Delivery::Lent {
                    ticket: lent.to_bytes(),
                    millis: deadline.left().as_millis() as u64 + 1000,
                }
            };
            Ok(StoreRequest::Stage(Stage {
                blob,
                values: put.values.clone(),
                index_bytes,
                is_optional,
                delivery,
            }))
        };
        let write = |index: usize, reply: &StoreReply, deadline: &Deadline| {
            let (StoreReply::Staged(extents, _), Some(memory)) =
                (reply, memories.lock()[index].take())
            else {
                return Ok(());
            };
            let room = scatter_over(extents, memory.len(), |at, len| memory.slice(at, len))?;
            if room.len() != bytes.len() {
                return Err(Error::protocol("room of another size than was asked for"));
            }
            context.transfers.workers.copy(&room, bytes, deadline)?;
            deadline.check()
        };
        self.exchange(units, request, write)
    }
}

fn full(wanted: u64, shortages: &Shortages, copies: usize) -> Error {
    let usages = || shortages.values().map(|shortage| shortage.usage);
    let total = |of: fn(Usage) -> u64| usages().map(of).fold(0, u64::saturating_add);
    let (used, capacity) = (total(|usage| usage.used), total(|usage| usage.capacity));
    let mut message = format!(
        "the store is full: {} wanted, {} used, of a capacity of {}",
        Size(wanted),
        Size(used),
        Size(capacity)
    );
    if shortages.contains_key(&None) {
        message += "; that is in a unit whose part of the directory would have to grow";
    } else if shortages.len() > 1 || copies > 1 {
        let most =
            usages().map(|usage| usage.capacity.saturating_sub(usage.used)).max().unwrap_or(0);
        message += &format!(
            "; a batch must fit whole in {copies} of its units, and of the {} that it does not fit in, the emptiest has {} free",
            shortages.len(),
            Size(most)
        );
    }
    if let Some(cause) = shortages.values().find_map(|shortage| shortage.cause.as_ref()) {
        message += &format!("; {cause}");
    }
    Error::new(ErrorKind::Capacity, message).about_room(Room { used, wanted, capacity })
}
