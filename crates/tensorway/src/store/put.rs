//! Stores a batch, whole or not at all, on the nearest unit that has room for it.

use std::sync::Arc;
use std::time::Duration;

use tensorway_proto::store::{Answer, Ask, Batch, Delivery, Usage, Version};
use tensorway_proto::units::Size;

use super::lines::Line;
use super::round::{Call, RETRIES, Round, is_absence, wrong_answer};
use super::{INLINE_BUDGET, chain_over};
use crate::deadline::TICK;
use crate::memory::Chain;
use crate::{Error, ErrorKind, Node, PutOptions, Ref, Region, Result, Room, Source, host};

/// A put that waits for room asks again after this long, and then half as often each time.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Put<'a> {
    pub node: &'a Node,
    pub batch: Arc<Batch>,
    /// The room that it takes.
    pub wanted: u64,
    pub sources: Vec<Source>,
    pub waits_for_room: bool,
}

/// Releases bytes that have been lent to a unit.
struct Loan<'a>(&'a Call<'a>, Ref);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.parts.objects.release(self.1.0.object);
    }
}

impl Call<'_> {
    pub fn survey(&self, insist: bool) -> Result<Round<Usage>> {
        let usage = |answer| if let Answer::Usage(usage) = answer { Some(usage) } else { None };
        self.ask_all(None, insist, |_| Ok(Ask::Survey), usage)
    }

    pub fn put(&self, put: &Put) -> Result<()> {
        let (unit, version) = self.place(put)?;
        let supersede = |_: &mut Line| Ok(Ask::Supersede(put.batch.names.clone(), version));
        // The batch is stored, and readers take the newest, so this failing costs only room.
        if let Err(error) = self.ask_all(Some(unit), false, supersede, Some) {
            log::warn!("a store may keep old values until their keys are deleted: {error}");
        }
        Ok(())
    }

    fn place(&self, put: &Put) -> Result<(usize, Version)> {
        let bytes = Chain::of(put.sources.iter().cloned());
        let (mut pause, mut breaks) = (FIRST_PAUSE, 0);
        // A lone unit has no rival's clock to beat, and will say if it is full.
        let hopeful = Usage { capacity: u64::MAX, ..Usage::default() };
        let mut usages =
            if self.units.len() == 1 { vec![(0, hopeful)] } else { self.nearest_first()? };
        loop {
            let after = usages.iter().map(|(_, usage)| usage.clock).max().unwrap_or(0);
            let (fits, mut refusal) = (|usage: &Usage| put.wanted <= free(usage), None);
            for (unit, usage) in usages.iter_mut().filter(|(_, usage)| fits(usage)) {
                match self
                    .offer(*unit, put, &bytes, after)
                    .map_err(|error| self.units[*unit].blame(error))
                {
                    Ok(Ok(version)) => return Ok((*unit, version)),
                    Ok(Err(now)) => *usage = now,
                    // The next survey tells whether the unit has gone.
                    Err(error) if is_absence(&error) && breaks < RETRIES => breaks += 1,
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
        let mut round = self.survey(false)?;
        if round.answers.is_empty() {
            round = self.survey(true)?.expect_some()?;
        }
        let mut usages: Vec<_> =
            round.answers.iter().map(|(unit, _, usage)| (*unit, *usage)).collect();
        let here = self.parts.stores.host.get_or_init(host::id);
        usages.sort_by_key(|(unit, usage)| {
            let contact = &self.units[*unit].unit.0.source;
            (!self.parts.network.is_self(contact), contact.host != *here, usage.used)
        });
        Ok(usages)
    }

    /// Gives the unit's usage if it has no room.
    fn offer(
        &self,
        unit: usize,
        put: &Put,
        bytes: &Chain<Region>,
        after: u64,
    ) -> Result<Result<Version, Usage>> {
        let (Self { parts, deadline, .. }, lines) = (self, &self.units[unit]);
        let known = lines.absence(true).map(Err).or_else(|| lines.idle().map(Ok));
        let mut line = known.unwrap_or_else(|| lines.dial(parts, deadline))?;
        let (mut memory, mut _loan) = (None, None);
        let is_small = bytes.len() <= INLINE_BUDGET && !bytes.is_on_device();
        let delivery = if is_small && (bytes.len() == 0 || line.may_carry(parts)?) {
            Delivery::Inline(bytes.to_vec(0..bytes.len()))
        } else if let Some(writable) = line.writable(parts, deadline)? {
            memory = Some(writable);
            Delivery::Written
        } else {
            let label = Some("a put to a store".to_owned());
            let options = PutOptions { lend: true, label, ..PutOptions::default() };
            let loan = Loan(self, put.node.put(Vec::new(), put.sources.clone(), options)?);
            let millis = deadline.left().as_millis() as u64 + 1000;
            Delivery::Lent { ticket: _loan.insert(loan).1.to_bytes(), millis }
        };
        let mut answer =
            line.ask(&Ask::Put { batch: put.batch.clone(), after, delivery }, deadline)?;
        if let Answer::Reserved(extents) = &answer {
            if let Some(memory) = memory {
                let room = chain_over(extents, memory.len(), |at, len| memory.slice(at, len))?;
                if room.len() != bytes.len() {
                    return Err(Error::protocol("room of another size than was asked for"));
                }
                parts.workers.copy(&room, bytes, deadline)?;
            }
            deadline.check()?;
            answer = line.ask(&Ask::Commit, deadline)?;
        }
        match answer {
            Answer::Stored(version) => Ok(Ok(version)),
            Answer::Full(usage) => Ok(Err(usage)),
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
