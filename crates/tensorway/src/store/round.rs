//! Asks every unit of a store at once, with one request each, and does without those that have gone.

use std::sync::Arc;

use tensorway_proto::store::{Answer, Ask, Names};
use tensorway_sys::sync::Mutex;

use super::lines::{Line, Lines};
use crate::deadline::Deadline;
use crate::node::Parts;
use crate::{Error, ErrorKind, Result};

/// How often something is tried again after its connection broke.
pub(super) const RETRIES: usize = 2;
/// An error spells out this many keys. It carries them all.
const MAX_SPELLED: usize = 8;

/// One call on a store.
pub(super) struct Call<'a> {
    pub parts: &'a Parts,
    pub units: Vec<Arc<Lines>>,
    pub deadline: Deadline,
}

/// What the units that answered have said, each with its index, and why the others did not.
pub(super) struct Round<T> {
    pub answers: Vec<(usize, Line, T)>,
    pub absences: Vec<Error>,
}

pub(super) fn is_absence(error: &Error) -> bool {
    error.is_disconnection() || error.kind() == ErrorKind::Released
}

pub(super) fn wrong_answer() -> Error {
    Error::protocol("the wrong kind of answer")
}

impl Call<'_> {
    /// Calls `ask` with a line to each unit but `except`, to say what is to be asked there, and
    /// then `read` with each answer. With `insist`, it also tries those lately found unreachable.
    pub fn ask_all<T>(
        &self,
        except: Option<usize>,
        insist: bool,
        ask: impl Fn(&mut Line) -> Result<Ask>,
        read: impl Fn(Answer) -> Option<T>,
    ) -> Result<Round<T>> {
        let mut round = Round { answers: Vec::new(), absences: Vec::new() };
        let mut left: Vec<_> = (0..self.units.len()).filter(|&unit| Some(unit) != except).collect();
        for attempt in 0..=RETRIES {
            let lines = self.connect(&left, insist, attempt > 0)?;
            let mut sent = Vec::with_capacity(left.len());
            for (unit, line) in left.drain(..).zip(lines) {
                match line {
                    Ok(mut line) => {
                        let result = ask(&mut line).and_then(|ask| line.send(&ask, &self.deadline));
                        sent.push((unit, line, result));
                    }
                    Err(absence) => round.absences.push(self.units[unit].blame(absence)),
                }
            }
            for (unit, mut line, result) in sent {
                let answer = result.and_then(|()| line.receive(&self.deadline));
                match answer.and_then(|answer| read(answer).ok_or_else(wrong_answer)) {
                    Ok(answer) => round.answers.push((unit, line, answer)),
                    // A new connection will either work, or tell why the unit has gone.
                    Err(error) if is_absence(&error) => left.push(unit),
                    Err(error) => return Err(self.units[unit].blame(error)),
                }
            }
            if left.is_empty() {
                return Ok(round);
            }
        }
        Err(self.units[left[0]].blame(keeps_breaking()))
    }

    /// A line to each of `units`, or why it is absent. Those that have to be dialled are at once.
    pub fn connect(
        &self,
        units: &[usize],
        insist: bool,
        afresh: bool,
    ) -> Result<Vec<Result<Line>>> {
        let known = |&unit: &usize| {
            let lines = &self.units[unit];
            let idle = || if afresh { None } else { lines.idle().map(Ok) };
            Mutex::new(lines.absence(insist).map(Err).or_else(idle))
        };
        let lines: Vec<_> = units.iter().map(known).collect();
        let unknown: Vec<_> = (0..units.len()).filter(|&at| lines[at].lock().is_none()).collect();
        let workers = &self.parts.workers;
        workers.each_on(workers.streams(), unknown.len(), &self.deadline, |index| {
            let (at, unit) = (unknown[index], &self.units[units[unknown[index]]]);
            match unit.dial(self.parts, &self.deadline) {
                Err(error) if !is_absence(&error) => return Err(unit.blame(error)),
                line => *lines[at].lock() = Some(line),
            }
            Ok(())
        })?;
        Ok(lines.into_iter().filter_map(Mutex::into_inner).collect())
    }
}

pub(super) fn keeps_breaking() -> Error {
    Error::new(ErrorKind::Unreachable, "the process is alive, but connections to it keep breaking")
}

impl<T> Round<T> {
    /// Whether a unit that did not answer may still have its values.
    pub fn is_in_doubt(&self) -> bool {
        self.absences.iter().any(|absence| absence.kind() == ErrorKind::Unreachable)
    }

    /// The absences as one error, if there are any.
    pub fn absence(&self) -> Option<Error> {
        let first = self.absences.iter().max_by_key(|absence| match absence.kind() {
            ErrorKind::Unreachable => 2,
            ErrorKind::Released => 1,
            _ => 0,
        });
        Some(match (first?.clone(), self.absences.len() - 1) {
            (first, 0) => first,
            (first, others) => {
                first.noting(format_args!(" (and {others} more units do not answer)"))
            }
        })
    }

    /// Fails if no unit has answered.
    pub fn expect_some(self) -> Result<Self> {
        self.absence().filter(|_| self.answers.is_empty()).map_or(Ok(self), Err)
    }

    /// The error for values that no unit has, each given by its key's index and its field's.
    pub fn not_found(&self, names: &Names, values: &[(usize, usize)]) -> Error {
        let spell = |&(key, field): &(usize, usize)| {
            let key = format!("'{}'", names.keys[key].escape_debug());
            match names.fields.get(field).filter(|field| !field.is_empty()) {
                Some(field) => format!("field '{}' of {key}", field.escape_debug()),
                None => key,
            }
        };
        let mut spelled = values.iter().take(MAX_SPELLED).map(spell).collect::<Vec<_>>().join(", ");
        if values.len() > MAX_SPELLED {
            spelled += &format!(" and {} more", values.len() - MAX_SPELLED);
        }
        let error = match self.absence() {
            None => Error::new(ErrorKind::Missing, format!("the store does not have {spelled}")),
            Some(closed) if closed.kind() == ErrorKind::Released => closed,
            Some(absence) if self.is_in_doubt() => {
                absence.during(format_args!("no unit that answers has {spelled}"))
            }
            Some(absence) => absence.during(format_args!("lost {spelled}")),
        };
        let mut keys: Vec<_> = values.iter().map(|&(key, _)| key).collect();
        keys.sort_unstable();
        keys.dedup();
        error.about_keys(keys.into_iter().map(|key| names.keys[key].clone()).collect())
    }
}
