//! Finds a batch of values on all units at once, and reads them straight into their targets.

use std::sync::Arc;

use tensorway_proto::store::{Answer, Ask, Column, Found, Names, Want};

use super::choice::{Choice, Moves};
use super::lines::Line;
use super::round::{Call, RETRIES, Round, is_absence, wrong_answer};
use crate::memory::{Chain, find_overlap};
use crate::object::{Ranges, read_ranges};
use crate::{Error, ErrorKind, Region, RegionMut, Result, Target};

/// What the units have, and the best of it.
pub(super) struct Lookup {
    pub round: Round<Found>,
    pub choice: Choice,
    /// The key and the field of each value that no unit has.
    pub missing: Vec<(usize, usize)>,
}

fn answers(round: &Round<Found>) -> Vec<&Found> {
    round.answers.iter().map(|(.., found)| found).collect()
}

impl Call<'_> {
    pub fn look_up(&self, names: &Arc<Names>, read: bool) -> Result<Lookup> {
        let ask = |line: &mut Line| {
            let want = match read {
                false => Want::Presence,
                true if line.may_carry(self.parts)? => Want::Bytes,
                true => Want::Extents,
            };
            if read {
                line.map(self.parts, &self.deadline)?;
            }
            Ok(Ask::Find(names.clone(), want))
        };
        let found = |answer| if let Answer::Found(found) = answer { Some(found) } else { None };
        let (mut insist, mut earlier_notes) = (self.units.len() == 1, Vec::new());
        loop {
            let round = self.ask_all(None, insist, ask, found)?;
            let choice = Choice::new(names.keys.len(), names.fields.len(), &answers(&round))?;
            let missing: Vec<_> = choice.missing().map(|(value, _)| value).collect();
            // A note without its value means that the value's unit answered just before it had it.
            // If a second round ends at the same note, the value has been deleted or lost.
            let notes: Vec<_> = choice.missing().filter(|(_, note)| note.time > 0).collect();
            let settled = notes.iter().all(|note| earlier_notes.binary_search(note).is_ok());
            let shunned = !insist && !missing.is_empty() && round.is_in_doubt();
            if settled && !shunned {
                return Ok(Lookup { round, choice, missing });
            }
            (insist, earlier_notes) = (insist || shunned, notes);
            earlier_notes.sort_unstable();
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
            let Lookup { mut round, choice, missing } = self.look_up(names, true)?;
            if !missing.is_empty() {
                return Err(round.not_found(names, &missing));
            }
            let (columns, moves) = choice.plan(&answers(&round))?;
            let targets =
                land(&columns).ok_or_else(|| Error::new(ErrorKind::Interrupted, "interrupted"))?;
            let into = chain_of(&columns, targets)?;
            let sources = self.sources(&mut round, moves, &into);
            *touched = true;
            let read = read_ranges(self.parts, sources, &self.deadline);
            match read.and_then(|()| self.confirm(round)) {
                Ok(true) => return Ok(()),
                Ok(false) => self.deadline.check()?,
                // Looking again tells which keys have gone with the unit, if it has.
                Err(error) if is_absence(&error) && breaks < RETRIES => {
                    breaks += 1;
                    // A failed read has stopped the deadline.
                    let wait = self.deadline.interrupt().timeout(self.deadline.left());
                    self.deadline = self.parts.deadline(wait);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Lets go of the units that have nothing to give.
    fn sources(
        &self,
        round: &mut Round<Found>,
        moves: Vec<Moves>,
        into: &Chain<RegionMut>,
    ) -> Vec<Ranges<'_>> {
        let mut moves = moves.into_iter();
        let mut sources = Vec::new();
        round.answers.retain_mut(|(unit, line, found)| {
            let Some(moves) = moves.next().filter(|moves| !moves.to.is_empty()) else {
                return false;
            };
            let mapped = line.at_hand(self.parts);
            let path = mapped.as_ref().map_or(line.transport().name(), |(_, path)| path);
            let at_hand = found.bytes.take().map(|bytes| (Region::from(bytes), path)).or(mapped);
            let mut part = Chain::default();
            moves
                .to
                .iter()
                .for_each(|to| part.push_range(into, to.start as usize..to.end() as usize));
            let (reference, values) = (&self.units[*unit].unit, moves.values);
            sources.push(Ranges { reference, values, at_hand, from: moves.from, into: part });
            line.is_holding()
        });
        sources
    }

    /// Whether every lease has held.
    fn confirm(&self, mut round: Round<Found>) -> Result<bool> {
        let mut held = true;
        for (unit, line, _) in &mut round.answers {
            line.send(&Ask::Confirm, &self.deadline)
                .map_err(|error| self.units[*unit].blame(error))?;
        }
        for (unit, line, _) in &mut round.answers {
            match line.receive(&self.deadline).map_err(|error| self.units[*unit].blame(error))? {
                Answer::Ok => {}
                Answer::Revoked => held = false,
                _ => return Err(wrong_answer()),
            }
        }
        Ok(held)
    }
}

/// Checks the targets, and lays them end to end.
fn chain_of(columns: &[Column], targets: Vec<Vec<Target>>) -> Result<Chain<RegionMut>> {
    let fits = |(column, targets): (&Column, &Vec<Target>)| {
        let wanted = column.lens.iter().try_fold(0u64, |sum, &len| sum.checked_add(len));
        wanted == Some(targets.iter().map(|target| target.len() as u64).sum())
    };
    if columns.len() != targets.len() || !columns.iter().zip(&targets).all(fits) {
        return unfit("the output does not have as many bytes as what is to land there");
    }
    check_apart(targets.iter().flatten(), &[])?;
    Ok(Chain::of(targets.into_iter().flatten()))
}

/// Refuses targets that share memory. A caller that will fill some by itself passes those too.
/// Errors call the targets by their `names`, if they have any.
pub fn check_apart<'a>(
    targets: impl Iterator<Item = &'a Target> + Clone,
    names: &[String],
) -> Result<()> {
    if let Some(at) = targets.clone().position(|target| target.layout().may_overlap_itself()) {
        let name = names.get(at).map_or("the output", String::as_str);
        return unfit(&format!(
            "{name} has elements that share memory, as an expanded tensor does"
        ));
    }
    match find_overlap(targets).map(|(a, b)| (names.get(a), names.get(b))) {
        Some((Some(a), Some(b))) => unfit(&format!("{a} and {b} share memory")),
        Some(_) => unfit("two parts of the output share memory"),
        None => Ok(()),
    }
}

fn unfit<T>(why: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Mismatch, why))
}
