//! A client's connections to one unit, and its mappings of that unit's memory.
//!
//! The reactor watches each connection for a hang-up. Once the last has gone so do the mappings,
//! and a dead unit's memory is freed even if this process never calls again.

pub(crate) mod fanout;
pub(crate) mod get;
pub(crate) mod put;
pub(crate) mod resolve;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_proto::message::Request;
use tensorway_proto::store::{StoreReply, StoreRequest};
use tensorway_sys::fork::Fd;
use tensorway_sys::mapping;

use crate::link::Link;
use crate::peer::{Connection, ConnectionPool};
use crate::runtime::wait::Deadline;
use crate::store::StoreContext;
use crate::{Error, ErrorKind, Ref, Region, RegionMut, Result, Transport};

/// Finding a host unreachable takes seconds, so calls that can do without it do for this long.
const BACKOFF: Duration = Duration::from_secs(60);
/// Enough for the calls that one process has under way, and few enough for a thousand units.
const MAX_IDLE: usize = 8;

#[derive(Default)]
struct State {
    readable: Option<Region>,
    writable: Option<RegionMut>,
    /// Why the unit does not answer, and when to try again if it may yet.
    unavailable: Option<(Error, Option<Instant>)>,
}

pub(crate) struct UnitClient {
    pub unit: Ref,
    pool: ConnectionPool<State>,
}

impl UnitClient {
    pub fn new(unit: &Ref) -> Arc<Self> {
        Arc::new(Self { unit: unit.clone(), pool: Default::default() })
    }

    /// Makes `error` name the unit.
    pub fn annotate(&self, error: Error) -> Error {
        error.during(format_args!("the unit in {}", self.unit.0.source.name))
    }

    /// Why there is no point in calling. With `ignore_backoff`, only if there never will be.
    pub fn unavailable(&self, ignore_backoff: bool) -> Option<Error> {
        let state = &self.pool.lock().peer;
        let (why, until) = state.unavailable.as_ref()?;
        until.is_none_or(|until| !ignore_backoff && Instant::now() < until).then(|| why.clone())
    }

    pub fn idle(self: &Arc<Self>) -> Option<UnitConnection> {
        Some(self.connection(self.pool.lock().idle.pop()?))
    }

    fn connection(self: &Arc<Self>, connection: Connection) -> UnitConnection {
        UnitConnection { client: self.clone(), inner: Some(connection), stage: Stage::Idle }
    }

    pub fn dial(
        self: &Arc<Self>,
        context: &StoreContext,
        deadline: &Deadline,
    ) -> Result<UnitConnection> {
        let remote = context.transfers.network.remote(&self.unit.0.source)?;
        let (mut link, ..) =
            remote.link(&context.transfers.network, deadline).inspect_err(|error| {
                if error.is_disconnection() {
                    self.mark_unavailable(error);
                }
            })?;
        link.queue(&Request::Store(self.unit.0.object));
        self.pool.lock().peer.unavailable.take_if(|(_, until)| until.is_some());
        let (connection, reactor) =
            (Connection::new(link), &context.transfers.network.running()?.reactor);
        reactor.spawn(self.pool.monitor(&connection, |pool| {
            if pool.open == 0 {
                (pool.peer.readable, pool.peer.writable) = (None, None);
            }
        }));
        Ok(self.connection(connection))
    }

    fn mark_unavailable(&self, why: &Error) {
        let until = (why.kind() == ErrorKind::Unreachable).then(|| Instant::now() + BACKOFF);
        let state = &mut self.pool.lock().peer;
        (state.readable, state.writable) = (None, None);
        let earlier = state.unavailable.replace((why.clone(), until));
        if earlier.is_none() && why.kind() != ErrorKind::Released {
            log::warn!(
                "a store has lost a unit, and the values on it: {}",
                self.annotate(why.clone())
            );
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    /// An answer is due, or the connection is of no further use.
    Busy,
    /// The unit holds a lease or room for this client.
    Holding,
}

/// One connection. Dropping it ends whatever the unit holds for it, and keeps it for the next call
/// unless it is in the middle of something.
pub(crate) struct UnitConnection {
    client: Arc<UnitClient>,
    inner: Option<Connection>,
    stage: Stage,
}

impl UnitConnection {
    fn link(&mut self) -> &mut Link {
        &mut self.inner.as_mut().expect("only dropping takes the connection").link
    }

    pub fn transport(&self) -> Transport {
        self.inner.as_ref().map_or(Transport::Tcp, |inner| inner.link.transport())
    }

    pub fn is_holding(&self) -> bool {
        self.stage == Stage::Holding
    }

    /// Whether the settings let a value's bytes travel on this connection's socket.
    pub fn may_carry(&self, context: &StoreContext) -> Result<bool> {
        let transports = &context.transfers.network.running()?.transports;
        Ok(self.transport() == Transport::Shm
            || transports.required(&self.client.unit.0.source).is_none())
    }

    pub fn send(&mut self, ask: &StoreRequest, deadline: &Deadline) -> Result<()> {
        self.stage = Stage::Busy;
        self.link().send(ask, deadline)
    }

    pub fn receive(&mut self, deadline: &Deadline) -> Result<StoreReply> {
        let answer = self.link().receive(deadline)?;
        self.stage = match &answer {
            StoreReply::Closed => Stage::Busy,
            StoreReply::Reserved(_) => Stage::Holding,
            StoreReply::Found(found) if found.bytes.is_none() => Stage::Holding,
            _ => Stage::Idle,
        };
        match answer {
            StoreReply::Closed => {
                let closed = Error::new(ErrorKind::Released, "the store has been closed");
                self.client.mark_unavailable(&closed);
                Err(closed)
            }
            StoreReply::Refused(why) => Err(Error::new(ErrorKind::Capacity, why)),
            StoreReply::Undelivered(why) => Err(Error::new(
                ErrorKind::Unreachable,
                format!("it could not get the bytes: {why}"),
            )),
            answer => Ok(answer),
        }
    }

    pub fn ask(&mut self, ask: &StoreRequest, deadline: &Deadline) -> Result<StoreReply> {
        self.send(ask, deadline)?;
        self.receive(deadline)
    }

    /// The unit's memory, if this process has it, and the name of that path.
    pub fn local_memory(&self, context: &StoreContext) -> Option<(Region, &'static str)> {
        if let Some(unit) = context.stores.unit(self.client.unit.0.object) {
            return Some((unit.memory().clone().into(), "local"));
        }
        let state = &self.client.pool.lock().peer;
        let mapped = state.writable.clone().map(Region::from).or_else(|| state.readable.clone());
        Some((mapped?, Transport::Shm.name()))
    }

    /// Maps the unit's memory for [`Self::local_memory`], if that can be done and has not been.
    pub fn map(&mut self, context: &StoreContext, deadline: &Deadline) -> Result<()> {
        if self.local_memory(context).is_none() {
            let mapped = self.mapped(false, mapping::map_readable, deadline)?;
            self.client.pool.lock().peer.readable = mapped;
        }
        Ok(())
    }

    /// The unit's memory, if this process can write it.
    pub fn writable(
        &mut self,
        context: &StoreContext,
        deadline: &Deadline,
    ) -> Result<Option<RegionMut>> {
        let own = context.stores.unit(self.client.unit.0.object).map(|unit| unit.memory().clone());
        if let Some(memory) = own.or_else(|| self.client.pool.lock().peer.writable.clone()) {
            return Ok(Some(memory));
        }
        let mapped = self.mapped(true, mapping::map_writable, deadline)?;
        self.client.pool.lock().peer.writable.clone_from(&mapped);
        Ok(mapped)
    }

    fn mapped<R>(
        &mut self,
        writable: bool,
        map: impl FnOnce(&Fd) -> std::io::Result<R>,
        deadline: &Deadline,
    ) -> Result<Option<R>> {
        if self.transport() != Transport::Shm {
            return Ok(None);
        }
        let mapped = match self.ask(&StoreRequest::Map { writable }, deadline) {
            Ok(_) => self.link().take_file().and_then(|file| Ok(map(&file)?)),
            Err(refusal) if self.stage == Stage::Idle => Err(refusal),
            Err(error) => return Err(error),
        };
        let slower =
            |why| log::debug!("{}", self.client.annotate(why).noting("; it is not mapped"));
        Ok(mapped.map_err(slower).ok())
    }
}

impl Drop for UnitConnection {
    fn drop(&mut self) {
        let Some(mut inner) = self.inner.take() else { return };
        if self.stage == Stage::Holding {
            inner.link.queue(&StoreRequest::Forget);
        }
        let is_whole = self.stage != Stage::Busy && inner.link.try_flush().unwrap_or(false);
        let idle = &mut self.client.pool.lock().idle;
        if is_whole && idle.len() < MAX_IDLE {
            inner.used_at = Instant::now();
            idle.push(inner);
        }
    }
}
