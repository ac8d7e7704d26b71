//! A client's connections to one unit, and its mappings of that unit's memory.
//!
//! The reactor watches each connection for a hang-up. Once the last has gone so do the mappings,
//! and a dead unit's memory is freed even if this process never calls again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_proto::message::Request;
use tensorway_proto::store::{StoreReply, StoreRequest};
use tensorway_proto::ticket::Ticket;
use tensorway_sys::fork::Fd;
use tensorway_sys::mapping;

use crate::link::Link;
use crate::peer::{Connection, ConnectionPool};
use crate::runtime::wait::{Deadline, awaiting};
use crate::store::{StoreContext, closed};
use crate::{Error, ErrorKind, Ref, Region, RegionMut, Result, Transport};

/// Finding a host unreachable takes seconds, so calls prefer other units for this long.
const BACKOFF: Duration = Duration::from_secs(60);
/// Enough for the calls that one process has under way, and few enough for a thousand units.
const MAX_IDLE: usize = 8;

#[derive(Default)]
struct State {
    readable: Option<Region>,
    writable: Option<RegionMut>,
    /// When the latest attempt to connect failed.
    failed_at: Option<Instant>,
    /// The percentage of its capacity that the unit last said that it used.
    fill: u8,
}

pub(crate) struct UnitClient {
    pub unit: Ref,
    pool: ConnectionPool<State>,
}

pub(crate) fn wrong_answer() -> Error {
    Error::protocol("the wrong kind of answer")
}

impl UnitClient {
    pub fn new(unit: &Ticket) -> Arc<Self> {
        Arc::new(Self { unit: Ref(unit.clone()), pool: Default::default() })
    }

    /// Makes `error` name the unit.
    pub fn annotate(&self, error: Error) -> Error {
        let source = &self.unit.0.source;
        error.with_failed_source(source.id).during(format_args!("the unit in {}", source.name))
    }

    pub fn has_lately_failed(&self) -> bool {
        self.pool.lock().peer.failed_at.is_some_and(|at| at.elapsed() < BACKOFF)
    }

    pub fn fill(&self) -> u8 {
        self.pool.lock().peer.fill
    }

    pub fn idle(self: &Arc<Self>) -> Option<UnitConnection> {
        let idle = &mut self.pool.lock().idle;
        idle.retain(|idle| idle.link.is_local() || !idle.link.has_gone_quiet(idle.used_at));
        Some(self.connection(idle.pop()?))
    }

    fn connection(self: &Arc<Self>, connection: Connection) -> UnitConnection {
        let (is_busy, holds, has_barrier) = Default::default();
        UnitConnection {
            client: self.clone(),
            inner: Some(connection),
            is_busy,
            holds,
            has_barrier,
        }
    }

    pub fn connect(
        self: &Arc<Self>,
        context: &StoreContext,
        deadline: &Deadline,
    ) -> Result<UnitConnection> {
        self.idle().map_or_else(|| self.dial(context, deadline), Ok)
    }

    pub fn dial(
        self: &Arc<Self>,
        context: &StoreContext,
        deadline: &Deadline,
    ) -> Result<UnitConnection> {
        let network = &context.transfers.network;
        let dialled = network.remote(&self.unit.0.source)?.link(network, deadline);
        self.pool.lock().peer.failed_at =
            dialled.as_ref().is_err_and(Error::is_disconnection).then(Instant::now);
        let (mut link, ..) = dialled?;
        link.queue(&Request::Store(self.unit.0.object));
        let connection = Connection::new(link);
        network.running()?.reactor.spawn(self.pool.monitor(&connection, |pool| {
            if pool.open == 0 {
                (pool.peer.readable, pool.peer.writable) = (None, None);
            }
        }));
        Ok(self.connection(connection))
    }
}

/// One connection. Dropping it ends whatever the unit holds for it, and keeps it for the next call
/// unless it is in the middle of something.
pub(crate) struct UnitConnection {
    pub client: Arc<UnitClient>,
    inner: Option<Connection>,
    /// Whether a reply is due, or the connection is of no further use.
    pub is_busy: bool,
    /// Whether the unit may hold a blob, a lease or a pin for this client.
    pub holds: bool,
    pub has_barrier: bool,
}

impl UnitConnection {
    fn link(&mut self) -> &mut Link {
        &mut self.inner.as_mut().expect("only dropping takes the connection").link
    }

    pub fn transport(&self) -> Transport {
        self.inner.as_ref().map_or(Transport::Tcp, |inner| inner.link.transport())
    }

    /// Whether the settings let a value's bytes travel on this connection's socket.
    pub fn may_carry(&self, context: &StoreContext) -> Result<bool> {
        let transports = &context.transfers.network.running()?.transports;
        Ok(self.transport() == Transport::Shm
            || transports.required(&self.client.unit.0.source).is_none())
    }

    pub fn send(&mut self, ask: &StoreRequest, deadline: &Deadline) -> Result<()> {
        let _awaiting = awaiting(self.client.unit.0.source.id);
        self.is_busy = true;
        self.holds |= *ask == StoreRequest::Pin;
        self.link().send(ask, deadline)
    }

    pub fn receive(&mut self, deadline: &Deadline) -> Result<StoreReply> {
        let _awaiting = awaiting(self.client.unit.0.source.id);
        let reply = self.link().receive(deadline)?;
        self.is_busy = reply == StoreReply::Closed;
        match &reply {
            StoreReply::Closed => return Err(closed()),
            StoreReply::Refused(why) => return Err(Error::new(ErrorKind::Capacity, why)),
            StoreReply::Undelivered(why) => {
                let message = format!("it could not get the bytes: {why}");
                return Err(Error::new(ErrorKind::Unreachable, message));
            }
            StoreReply::Staged(_, usage) => {
                let fill = usage.used / (usage.capacity / 100).max(1);
                (self.holds, self.client.pool.lock().peer.fill) = (true, fill.min(100) as u8);
            }
            StoreReply::Found(found) => self.holds |= found.bytes.is_none(),
            StoreReply::Held(_) => self.has_barrier = true,
            _ => {}
        }
        Ok(reply)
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

    /// A descriptor of the unit's memory.
    pub fn file(&mut self, writable: bool, deadline: &Deadline) -> Result<Fd> {
        self.ask(&StoreRequest::Map { writable }, deadline)?;
        self.link().take_file()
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
        let mapped = match self.file(writable, deadline) {
            Ok(file) => map(&file).map_err(Error::from),
            Err(refusal) if !self.is_busy => Err(refusal),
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
        if self.holds || self.has_barrier {
            inner.link.queue(&StoreRequest::Forget);
        }
        let is_whole = !self.is_busy && inner.link.try_flush().unwrap_or(false);
        let idle = &mut self.client.pool.lock().idle;
        if is_whole && idle.len() < MAX_IDLE {
            inner.used_at = Instant::now();
            idle.push(inner);
        }
    }
}
