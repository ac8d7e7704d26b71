//! Reads a value whose metadata its source keeps [replacing](crate::Node::amend).
//!
//! A subscription has a connection of its own, so the source learns when its subscriber has gone.
//! Until then the source keeps whatever belongs to the metadata that the subscriber read last.

use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use tensorway_proto::identity::{Name, ObjectId};
use tensorway_proto::message::{Reply, Request};
use tensorway_sys::fork::{Fd, ProcessLocal};
use tensorway_sys::region::Owner;
use tensorway_sys::sync::Mutex;

use super::ObjectContext;
use super::table::Objects;
use crate::peer::Connection;
use crate::runtime::reactor;
use crate::runtime::wait::Deadline;
use crate::transfer::SourceBatch;
use crate::{Error, ErrorKind, Ref, Result, Wait};

/// How far one subscriber says that it has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    /// Its host and process.
    pub name: Name,
    /// The number that it gave last.
    pub reached: u64,
    /// False once it has ended the subscription, or has died.
    pub connected: bool,
}

/// The positions of one value's subscribers.
pub struct Positions {
    /// In the order of their first report. `None` for one that has withdrawn.
    all: Mutex<Vec<Option<Position>>>,
    changed: Fd,
}

impl Positions {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { all: Mutex::default(), changed: reactor::new_notifier()? })
    }

    /// Waits for a change since the last call, or for `longest`, and gives the positions.
    pub fn poll(&self, longest: Duration, wait: Wait) -> Result<Vec<Option<Position>>> {
        match wait.start(longest).poll(&mut [PollFd::new(&self.changed, PollFlags::IN)]) {
            Err(error) if error.kind() != ErrorKind::Deadline => return Err(error),
            // It fails if nothing has changed.
            _ => drop(rustix::io::read(&self.changed, &mut [0; 8])),
        }
        Ok(self.all.lock().clone())
    }

    /// A process that goes on from where it was cut off gets its old place.
    fn join(&self, new: Position) -> usize {
        let resumes = |old: &Position| {
            let advance = new.reached.checked_sub(old.reached);
            !old.connected && old.name == new.name && matches!(advance, Some(0 | 1))
        };
        self.change(|all| {
            let index = all.iter().position(|old| old.as_ref().is_some_and(resumes));
            let index = index.unwrap_or(all.len());
            all.resize(all.len().max(index + 1), None);
            all[index] = Some(new.clone());
            index
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Vec<Option<Position>>) -> T) -> T {
        let result = change(&mut self.all.lock());
        reactor::notify(&self.changed);
        result
    }
}

/// The source's side of a subscription.
#[derive(Default)]
pub(super) struct Subscriber {
    /// What belongs to the metadata that was read last.
    pub kept: Option<Owner>,
    slot: Option<(Arc<Positions>, usize)>,
}

impl Subscriber {
    pub fn is_empty(&self) -> bool {
        self.kept.is_none() && self.slot.is_none()
    }

    pub fn read(
        &mut self,
        objects: &Objects,
        id: ObjectId,
        name: &Name,
        reached: Option<u64>,
    ) -> Result<Vec<u8>, ObjectId> {
        let (meta, kept, positions) = objects.subscribed(id)?;
        self.kept = kept;
        let position =
            reached.map(|reached| Position { name: name.clone(), reached, connected: true });
        match (&self.slot, positions, position) {
            (Some((positions, index)), _, position) => {
                positions.change(|all| all[*index] = position)
            }
            (None, Some(positions), Some(position)) => {
                let index = positions.join(position);
                self.slot = Some((positions, index));
            }
            (None, ..) => {}
        }
        Ok(meta)
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        if let Some((positions, index)) = &self.slot {
            positions.change(|all| all[*index].iter_mut().for_each(|it| it.connected = false));
        }
    }
}

/// A reader's side of a subscription, which ends when it is dropped.
pub struct Subscription {
    reference: Ref,
    state: ProcessLocal<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Used if this node is the source.
    local: Subscriber,
    connection: Option<Connection>,
}

impl Subscription {
    /// Connects at the first read.
    pub fn new(reference: Ref) -> Self {
        Self { reference, state: ProcessLocal::new(Mutex::default()) }
    }

    pub(crate) fn read_in(
        &self,
        context: &ObjectContext,
        reached: Option<u64>,
        wait: Wait,
    ) -> Result<Vec<u8>> {
        let ObjectContext { transfers, objects, .. } = context;
        if self.state.is_inherited() {
            return Err(Error::new(ErrorKind::Config, "a forked child cannot go on reading this"));
        }
        let (source, id) = (SourceBatch::new(transfers, &self.reference)?, self.reference.0.object);
        let state = &mut *self.state.lock();
        let mut read = |deadline: &Deadline| {
            let Some(remote) = &source.remote else {
                let meta = state.local.read(objects, id, &transfers.network.name(), reached);
                return meta.map_err(|id| source.denied(Reply::Released(id)));
            };
            let request = Request::Subscribe { object: id, reached };
            let mut connection = match state.connection.take() {
                Some(connection) => connection,
                None => remote.connect(&transfers.network, deadline)?,
            };
            let reply = match connection.ask(&request, deadline) {
                // Either a new connection works, or it tells why the source has gone.
                Err(error) if error.is_disconnection() => {
                    connection = remote.connect(&transfers.network, deadline)?;
                    connection.ask(&request, deadline)?
                }
                reply => reply?,
            };
            state.connection = Some(connection);
            match reply {
                Reply::Meta(meta) => Ok(meta),
                reply => Err(source.denied(reply)),
            }
        };
        read(&transfers.deadline(wait)).map_err(|error| source.annotate("get", error))
    }
}
