//! Finds a batch of values on all units at once, and reads them straight into their targets.

use std::sync::Arc;

use tensorway_proto::store::{Column, Found, Names, StoreReply, StoreRequest, Want};

use super::UnitConnection;
use super::fanout::{Call, RETRIES, Responses, is_unavailable, wrong_answer};
use super::resolve::{Moves, Resolution};
use crate::memory::{ScatterList, find_overlap};
use crate::transfer::{Ranges, read_ranges};
use crate::{Error, ErrorKind, Region, RegionMut, Result, Target};

/// What the units have, and the best of it.
pub(crate) struct Lookup {
    pub responses: Responses<Found>,
    pub resolution: Resolution,
    /// The key and the field of each value that no unit has.
    pub missing: Vec<(usize, usize)>,
}

fn answers(responses: &Responses<Found>) -> Vec<&Found> {
    responses.answers.iter().map(|(.., found)| found).collect()
}

impl Call<'_> {
    pub fn look_up(&self, names: &Arc<Names>, read: bool) -> Result<Lookup> {
        let ask = |connection: &mut UnitConnection| {
            let want = match read {
                false => Want::Presence,
                true if connection.may_carry(self.context)? => Want::Bytes,
                true => Want::Extents,
            };
            if read {
                connection.map(self.context, &self.deadline)?;
            }
            Ok(StoreRequest::Find(names.clone(), want))
        };
        let found = |answer| if let StoreReply::Found(found) = answer { Some(found) } else { None };
        let (mut ignore_backoff, mut earlier_tombstones) = (self.units.len() == 1, Vec::new());
        loop {
            let responses = self.ask_all(None, ignore_backoff, ask, found)?;
            let resolution =
                Resolution::new(names.keys.len(), names.fields.len(), &answers(&responses))?;
            let missing: Vec<_> = resolution.missing().map(|(value, _)| value).collect();
            // A tombstone without its value means that the value's unit answered just before it had
            // it. If a second round ends at the same tombstone, the value has been deleted or lost.
            let tombstones: Vec<_> =
                resolution.missing().filter(|(_, tombstone)| tombstone.time > 0).collect();
            let settled = tombstones
                .iter()
                .all(|tombstone| earlier_tombstones.binary_search(tombstone).is_ok());
            let backed_off = !ignore_backoff && !missing.is_empty() && responses.is_in_doubt();
            if settled && !backed_off {
                return Ok(Lookup { responses, resolution, missing });
            }
            (ignore_backoff, earlier_tombstones) = (ignore_backoff || backed_off, tombstones);
            earlier_tombstones.sort_unstable();
            self.deadline.check()?;
        }
    }

    /// `touched` is set once a target may have been written.
    pub fn get(
        mut self,
        names: &Arc<Names>,
        mut land: impl FnMut(&[Column]) -> Option<Vec<Vec<Target>>>,
        touched: &mut bool,
    ) -> Result<()> {
        let mut breaks = 0;
        loop {
            let Lookup { mut responses, resolution, missing } = self.look_up(names, true)?;
            if !missing.is_empty() {
                return Err(responses.not_found(names, &missing));
            }
            let (columns, moves) = resolution.plan(&answers(&responses))?;
            let targets =
                land(&columns).ok_or_else(|| Error::new(ErrorKind::Interrupted, "interrupted"))?;
            let into = scatter_targets(&columns, targets)?;
            let sources = self.sources(&mut responses, moves, &into);
            *touched = true;
            let read = read_ranges(&self.context.transfers, sources, &self.deadline);
            match read.and_then(|()| self.confirm(responses)) {
                Ok(true) => return Ok(()),
                Ok(false) => self.deadline.check()?,
                // Looking again tells which keys have gone with the unit, if it has.
                Err(error) if is_unavailable(&error) && breaks < RETRIES => {
                    breaks += 1;
                    // A failed read has stopped the deadline.
                    let wait = self.deadline.interrupt().timeout(self.deadline.left());
                    self.deadline = self.context.transfers.deadline(wait);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Lets go of the units that have nothing to give.
    fn sources(
        &self,
        responses: &mut Responses<Found>,
        moves: Vec<Moves>,
        into: &ScatterList<RegionMut>,
    ) -> Vec<Ranges<'_>> {
        let mut moves = moves.into_iter();
        let mut sources = Vec::new();
        responses.answers.retain_mut(|(unit, connection, found)| {
            let Some(moves) = moves.next().filter(|moves| !moves.to.is_empty()) else {
                return false;
            };
            let mapped = connection.local_memory(self.context);
            let path = mapped.as_ref().map_or(connection.transport().name(), |(_, path)| path);
            let local_memory =
                found.bytes.take().map(|bytes| (Region::from(bytes), path)).or(mapped);
            let mut part = ScatterList::default();
            moves
                .to
                .iter()
                .for_each(|to| part.push_range(into, to.start as usize..to.end() as usize));
            let (reference, values) = (&self.units[*unit].unit, moves.values);
            sources.push(Ranges { reference, values, local_memory, from: moves.from, into: part });
            connection.is_holding()
        });
        sources
    }

    /// Whether every lease has held.
    fn confirm(&self, mut responses: Responses<Found>) -> Result<bool> {
        let mut held = true;
        for (unit, connection, _) in &mut responses.answers {
            connection
                .send(&StoreRequest::Confirm, &self.deadline)
                .map_err(|error| self.units[*unit].annotate(error))?;
        }
        for (unit, connection, _) in &mut responses.answers {
            match connection
                .receive(&self.deadline)
                .map_err(|error| self.units[*unit].annotate(error))?
            {
                StoreReply::Ok => {}
                StoreReply::Revoked => held = false,
                _ => return Err(wrong_answer()),
            }
        }
        Ok(held)
    }
}

/// Checks the targets, and lays them end to end.
fn scatter_targets(
    columns: &[Column],
    targets: Vec<Vec<Target>>,
) -> Result<ScatterList<RegionMut>> {
    let fits = |(column, targets): (&Column, &Vec<Target>)| {
        let wanted = column.lens.iter().try_fold(0u64, |sum, &len| sum.checked_add(len));
        wanted == Some(targets.iter().map(|target| target.len() as u64).sum())
    };
    if columns.len() != targets.len() || !columns.iter().zip(&targets).all(fits) {
        return mismatch("the output does not have as many bytes as what is to land there");
    }
    check_apart(targets.iter().flatten(), &[])?;
    Ok(ScatterList::of(targets.into_iter().flatten()))
}

/// Refuses targets that share memory. A caller that will fill some by itself passes those too.
/// Errors call the targets by their `names`, if they have any.
pub fn check_apart<'a>(
    targets: impl Iterator<Item = &'a Target> + Clone,
    names: &[String],
) -> Result<()> {
    if let Some(at) = targets.clone().position(|target| target.layout().may_overlap_itself()) {
        let name = names.get(at).map_or("the output", String::as_str);
        return mismatch(&format!(
            "{name} has elements that share memory, as an expanded tensor does"
        ));
    }
    match find_overlap(targets).map(|(a, b)| (names.get(a), names.get(b))) {
        Some((Some(a), Some(b))) => mismatch(&format!("{a} and {b} share memory")),
        Some(_) => mismatch("two context of the output share memory"),
        None => Ok(()),
    }
}

fn mismatch<T>(why: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Mismatch, why))
}
