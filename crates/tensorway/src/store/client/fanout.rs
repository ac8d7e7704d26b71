//! Asks every unit of a store at once, with one request each, and does without those that have gone.

use std::sync::Arc;

use tensorway_proto::store::{Names, StoreReply, StoreRequest};
use tensorway_sys::sync::Mutex;

use super::{UnitClient, UnitConnection};
use crate::runtime::wait::Deadline;
use crate::store::StoreContext;
use crate::{Error, ErrorKind, Result};

/// How often something is tried again after its connection broke.
pub(crate) const RETRIES: usize = 2;
/// An error spells out this many keys. It carries them all.
const MAX_SPELLED: usize = 8;

/// One call on a store.
pub(crate) struct Call<'a> {
    pub context: &'a StoreContext,
    pub units: Vec<Arc<UnitClient>>,
    pub deadline: Deadline,
}

/// What the units that answered have said, each with its index, and why the others did not.
pub(crate) struct Responses<T> {
    pub answers: Vec<(usize, UnitConnection, T)>,
    pub failures: Vec<Error>,
}

pub(crate) fn is_unavailable(error: &Error) -> bool {
    error.is_disconnection() || error.kind() == ErrorKind::Released
}

pub(crate) fn wrong_answer() -> Error {
    Error::protocol("the wrong kind of answer")
}

impl Call<'_> {
    /// Calls `ask` with a connection to each unit but `except`, to say what is to be asked there,
    /// and then `read` with each answer. With `ignore_backoff`, it also tries those lately found
    /// unreachable.
    pub fn ask_all<T>(
        &self,
        except: Option<usize>,
        ignore_backoff: bool,
        ask: impl Fn(&mut UnitConnection) -> Result<StoreRequest>,
        read: impl Fn(StoreReply) -> Option<T>,
    ) -> Result<Responses<T>> {
        let mut responses = Responses { answers: Vec::new(), failures: Vec::new() };
        let mut left: Vec<_> = (0..self.units.len()).filter(|&unit| Some(unit) != except).collect();
        for attempt in 0..=RETRIES {
            let connections = self.connect(&left, ignore_backoff, attempt > 0)?;
            let mut sent = Vec::with_capacity(left.len());
            for (unit, connection) in left.drain(..).zip(connections) {
                match connection {
                    Ok(mut connection) => {
                        let result = ask(&mut connection)
                            .and_then(|ask| connection.send(&ask, &self.deadline));
                        sent.push((unit, connection, result));
                    }
                    Err(unavailable) => {
                        responses.failures.push(self.units[unit].annotate(unavailable))
                    }
                }
            }
            for (unit, mut connection, result) in sent {
                let answer = result.and_then(|()| connection.receive(&self.deadline));
                match answer.and_then(|answer| read(answer).ok_or_else(wrong_answer)) {
                    Ok(answer) => responses.answers.push((unit, connection, answer)),
                    // A new connection will either work, or tell why the unit has gone.
                    Err(error) if is_unavailable(&error) => left.push(unit),
                    Err(error) => return Err(self.units[unit].annotate(error)),
                }
            }
            if left.is_empty() {
                return Ok(responses);
            }
        }
        Err(self.units[left[0]].annotate(keeps_breaking()))
    }

    /// A connection to each of `units`, or why it is unavailable. Those that have to be dialled are
    /// at once.
    pub fn connect(
        &self,
        units: &[usize],
        ignore_backoff: bool,
        afresh: bool,
    ) -> Result<Vec<Result<UnitConnection>>> {
        let known = |&unit: &usize| {
            let client = &self.units[unit];
            let idle = || if afresh { None } else { client.idle().map(Ok) };
            Mutex::new(client.unavailable(ignore_backoff).map(Err).or_else(idle))
        };
        let connections: Vec<_> = units.iter().map(known).collect();
        let unknown: Vec<_> =
            (0..units.len()).filter(|&at| connections[at].lock().is_none()).collect();
        let workers = &self.context.transfers.workers;
        workers.each_on(workers.streams(), unknown.len(), &self.deadline, |index| {
            let (at, unit) = (unknown[index], &self.units[units[unknown[index]]]);
            match unit.dial(self.context, &self.deadline) {
                Err(error) if !is_unavailable(&error) => return Err(unit.annotate(error)),
                connection => *connections[at].lock() = Some(connection),
            }
            Ok(())
        })?;
        Ok(connections.into_iter().filter_map(Mutex::into_inner).collect())
    }
}

pub(crate) fn keeps_breaking() -> Error {
    Error::new(ErrorKind::Unreachable, "the process is alive, but connections to it keep breaking")
}

impl<T> Responses<T> {
    /// Whether a unit that did not answer may still have its values.
    pub fn is_in_doubt(&self) -> bool {
        self.failures.iter().any(|unavailable| unavailable.kind() == ErrorKind::Unreachable)
    }

    /// The failures as one error, if there are any.
    pub fn unavailable(&self) -> Option<Error> {
        let first = self.failures.iter().max_by_key(|unavailable| match unavailable.kind() {
            ErrorKind::Unreachable => 2,
            ErrorKind::Released => 1,
            _ => 0,
        });
        Some(match (first?.clone(), self.failures.len() - 1) {
            (first, 0) => first,
            (first, others) => {
                first.noting(format_args!(" (and {others} more units do not answer)"))
            }
        })
    }

    /// Fails if no unit has answered.
    pub fn expect_some(self) -> Result<Self> {
        self.unavailable().filter(|_| self.answers.is_empty()).map_or(Ok(self), Err)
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
        let error = match self.unavailable() {
            None => Error::new(ErrorKind::Missing, format!("the store does not have {spelled}")),
            Some(closed) if closed.kind() == ErrorKind::Released => closed,
            Some(unavailable) if self.is_in_doubt() => {
                unavailable.during(format_args!("no unit that answers has {spelled}"))
            }
            Some(unavailable) => unavailable.during(format_args!("lost {spelled}")),
        };
        let mut keys: Vec<_> = values.iter().map(|&(key, _)| key).collect();
        keys.sort_unstable();
        keys.dedup();
        error.about_keys(keys.into_iter().map(|key| names.keys[key].clone()).collect())
    }
}
