//! Stores a batch, whole or not at all, on the nearest unit that has room for it.

use std::sync::Arc;
use std::time::Duration;

use tensorway_proto::store::{Batch, Delivery, StoreReply, StoreRequest, Usage, Version};
use tensorway_proto::units::Size;

use super::UnitConnection;
use super::fanout::{Call, RETRIES, Responses, is_unavailable, wrong_answer};
use crate::memory::ScatterList;
use crate::runtime::wait::TICK;
use crate::store::{INLINE_BUDGET, scatter_over};
use crate::{Error, ErrorKind, PutOptions, Ref, Region, Result, Room, Source, host, object};

/// A put that waits for room asks again after this long, and then half as often each time.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct Put {
    pub batch: Arc<Batch>,
    /// The room that it takes.
    pub wanted: u64,
    pub sources: Vec<Source>,
    pub waits_for_room: bool,
}

/// Releases bytes that have been lent to a unit.
struct LentValue<'a>(&'a Call<'a>, Ref);

impl Drop for LentValue<'_> {
    fn drop(&mut self) {
        self.0.context.objects.release(self.1.0.object);
    }
}

impl Call<'_> {
    pub fn survey(&self, ignore_backoff: bool) -> Result<Responses<Usage>> {
        let usage = |answer| if let StoreReply::Usage(usage) = answer { Some(usage) } else { None };
        self.ask_all(None, ignore_backoff, |_| Ok(StoreRequest::Survey), usage)
    }

    pub fn put(&self, put: &Put) -> Result<()> {
        let (unit, version) = self.place(put)?;
        let supersede =
            |_: &mut UnitConnection| Ok(StoreRequest::Supersede(put.batch.names.clone(), version));
        // The batch is stored, and readers take the newest, so this failing costs only room.
        if let Err(error) = self.ask_all(Some(unit), false, supersede, Some) {
            log::warn!("a store may keep old values until their keys are deleted: {error}");
        }
        Ok(())
    }

    fn place(&self, put: &Put) -> Result<(usize, Version)> {
        let bytes = ScatterList::of(put.sources.iter().cloned());
        let (mut pause, mut breaks) = (FIRST_PAUSE, 0);
        // With one unit there is no other clock to exceed, and the unit will say if it is full.
        let hopeful = Usage { capacity: u64::MAX, ..Usage::default() };
        let mut usages =
            if self.units.len() == 1 { vec![(0, hopeful)] } else { self.nearest_first()? };
        loop {
            let after = usages.iter().map(|(_, usage)| usage.clock).max().unwrap_or(0);
            let (fits, mut refusal) = (|usage: &Usage| put.wanted <= free(usage), None);
            for (unit, usage) in usages.iter_mut().filter(|(_, usage)| fits(usage)) {
                match self
                    .offer(*unit, put, &bytes, after)
                    .map_err(|error| self.units[*unit].annotate(error))
                {
                    Ok(Ok(version)) => return Ok((*unit, version)),
                    Ok(Err(now)) => *usage = now,
                    // The next survey tells whether the unit has gone.
                    Err(error) if is_unavailable(&error) && breaks < RETRIES => breaks += 1,
                    Err(error) if error.kind() == ErrorKind::Capacity => refusal = Some(error),
                    Err(error) => return Err(error),
                }
            }
            refusal.map_or(Ok(()), Err)?;
            // Room that readers still hold will be free in a moment.
            let soon = usages.iter().any(|(_, usage)| fits(usage));
            let ever = usages.iter().any(|(_, usage)| put.wanted <= usage.capacity);
            if !(soon || ever && put.waits_for_room) {
                return Err(full(put.wanted, &usages));
            }
            if !soon && self.deadline.left() <= pause + TICK {
                let waited = self.deadline.elapsed();
                return Err(full(put.wanted, &usages).noting(format_args!("; waited {waited:.1?}")));
            }
            std::thread::sleep(pause);
            if pause == TICK {
                self.deadline.note_stall();
            }
            usages = match self.deadline.check().and_then(|()| self.nearest_first()) {
                // A stall here or at a unit can use up the time that was left.
                Err(late) if !soon && late.kind() == ErrorKind::Deadline => {
                    return Err(full(put.wanted, &usages).noting(format_args!("; waited: {late}")));
                }
                usages => usages?,
            };
            pause = (2 * pause).min(TICK);
        }
    }

    /// This process's unit, those of this host, and then the others, the emptiest first.
    fn nearest_first(&self) -> Result<Vec<(usize, Usage)>> {
        let mut responses = self.survey(false)?;
        if responses.answers.is_empty() {
            responses = self.survey(true)?.expect_some()?;
        }
        let mut usages: Vec<_> =
            responses.answers.iter().map(|(unit, _, usage)| (*unit, *usage)).collect();
        let here = self.context.stores.host.get_or_init(host::id);
        usages.sort_by_key(|(unit, usage)| {
            let contact = &self.units[*unit].unit.0.source;
            (!self.context.transfers.network.is_self(contact), contact.host != *here, usage.used)
        });
        Ok(usages)
    }

    /// Gives the unit's usage if it has no room.
    fn offer(
        &self,
        unit: usize,
        put: &Put,
        bytes: &ScatterList<Region>,
        after: u64,
    ) -> Result<Result<Version, Usage>> {
        let (Self { context, deadline, .. }, client) = (self, &self.units[unit]);
        let known = client.unavailable(true).map(Err).or_else(|| client.idle().map(Ok));
        let mut connection = known.unwrap_or_else(|| client.dial(context, deadline))?;
        let (mut memory, mut _loan) = (None, None);
        let is_small = bytes.len() <= INLINE_BUDGET && !bytes.is_on_device();
        let delivery = if is_small && (bytes.len() == 0 || connection.may_carry(context)?) {
            Delivery::Inline(bytes.to_vec(0..bytes.len()))
        } else if let Some(writable) = connection.writable(context, deadline)? {
            memory = Some(writable);
            Delivery::Written
        } else {
            let label = Some("a put to a store".to_owned());
            let options = PutOptions { lend: true, label, ..PutOptions::default() };
            let loan = LentValue(
                self,
                object::put::put(
                    &context.transfers,
                    &context.objects,
                    Vec::new(),
                    put.sources.clone(),
                    options,
                )?,
            );
            let millis = deadline.left().as_millis() as u64 + 1000;
            Delivery::Lent { ticket: _loan.insert(loan).1.to_bytes(), millis }
        };
        let mut answer = connection
            .ask(&StoreRequest::Put { batch: put.batch.clone(), after, delivery }, deadline)?;
        if let StoreReply::Reserved(extents) = &answer {
            if let Some(memory) = memory {
                let room = scatter_over(extents, memory.len(), |at, len| memory.slice(at, len))?;
                if room.len() != bytes.len() {
                    return Err(Error::protocol("room of another size than was asked for"));
                }
                context.transfers.workers.copy(&room, bytes, deadline)?;
            }
            deadline.check()?;
            answer = connection.ask(&StoreRequest::Commit, deadline)?;
        }
        match answer {
            StoreReply::Stored(version) => Ok(Ok(version)),
            StoreReply::Full(usage) => Ok(Err(usage)),
            _ => Err(wrong_answer()),
        }
    }
}

fn free(usage: &Usage) -> u64 {
    usage.capacity.saturating_sub(usage.used)
}

fn full(wanted: u64, usages: &[(usize, Usage)]) -> Error {
    let total = |of: fn(&Usage) -> u64| {
        usages.iter().fold(0u64, |sum, (_, usage)| sum.saturating_add(of(usage)))
    };
    let (used, capacity) = (total(|usage| usage.used), total(|usage| usage.capacity));
    let mut message = format!(
        "the store is full: {} wanted, {} used, of a capacity of {}",
        Size(wanted),
        Size(used),
        Size(capacity)
    );
    if usages.len() > 1 {
        let most = usages.iter().map(|(_, usage)| free(usage)).max().unwrap_or(0);
        message += &format!(
            "; a batch goes to one of the {} units, and the emptiest has {} free",
            usages.len(),
            Size(most)
        );
    }
    Error::new(ErrorKind::Capacity, message).about_room(Room { used, wanted, capacity })
}
