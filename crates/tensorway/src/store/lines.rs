//! A client's connections to one unit, and its mappings of that unit's memory.
//!
//! The reactor watches each connection for a hang-up. Once the last has gone so do the mappings,
//! and a dead unit's memory is freed even if this process never calls again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::{self, Shutdown};
use tensorway_proto::message::Request;
use tensorway_proto::store::{Answer, Ask};
use tensorway_sys::fork::Fd;
use tensorway_sys::mapping;
use tensorway_sys::sync::Mutex;

use crate::deadline::Deadline;
use crate::node::Parts;
use crate::peer::{Connections, Link, Monitor};
use crate::transport::rdma::Need;
use crate::{Error, ErrorKind, Ref, Region, RegionMut, Result, Transport};

/// Finding a host unreachable takes seconds, so calls that can do without it do for this long.
const SHUN: Duration = Duration::from_secs(60);
/// Enough for the calls that one process has under way, and few enough for a thousand units.
const MAX_IDLE: usize = 8;

#[derive(Default)]
struct State {
    /// Each with the time of its last use.
    idle: Vec<(Link, Instant)>,
    /// Idle or not.
    open: usize,
    readable: Option<Region>,
    writable: Option<RegionMut>,
    /// Why the unit does not answer, and when to try again if it may yet.
    absence: Option<(Error, Option<Instant>)>,
}

pub(super) struct Lines {
    pub unit: Ref,
    state: Mutex<State>,
}

impl Lines {
    pub fn new(unit: &Ref) -> Arc<Self> {
        Arc::new(Self { unit: unit.clone(), state: Mutex::default() })
    }

    /// Makes `error` name the unit.
    pub fn blame(&self, error: Error) -> Error {
        error.during(format_args!("the unit in {}", self.unit.0.source.name))
    }

    /// Why there is no point in calling. With `insist`, only if there never will be.
    pub fn absence(&self, insist: bool) -> Option<Error> {
        let state = self.state.lock();
        let (why, until) = state.absence.as_ref()?;
        until.is_none_or(|until| !insist && Instant::now() < until).then(|| why.clone())
    }

    pub fn idle(self: &Arc<Self>) -> Option<Line> {
        Some(self.line(self.state.lock().idle.pop()?.0))
    }

    fn line(self: &Arc<Self>, link: Link) -> Line {
        Line { lines: self.clone(), link: Some(link), stage: Stage::Idle }
    }

    pub fn dial(self: &Arc<Self>, parts: &Parts, deadline: &Deadline) -> Result<Line> {
        let remote = parts.network.remote(&self.unit.0.source)?;
        let (mut link, ..) = remote.link(&parts.network, deadline).inspect_err(|error| {
            if error.is_disconnection() {
                self.note_absence(error);
            }
        })?;
        link.queue(&Request::Store(self.unit.0.object));
        let mut state = self.state.lock();
        state.open += 1;
        state.absence.take_if(|(_, until)| until.is_some());
        drop(state);
        parts.network.running()?.reactor.spawn(Monitor::new(self.clone(), link.socket().clone()));
        Ok(self.line(link))
    }

    fn note_absence(&self, why: &Error) {
        let until = (why.kind() == ErrorKind::Unreachable).then(|| Instant::now() + SHUN);
        let mut state = self.state.lock();
        (state.readable, state.writable) = (None, None);
        let earlier = state.absence.replace((why.clone(), until));
        if earlier.is_none() && why.kind() != ErrorKind::Released {
            log::warn!(
                "a store has lost a unit, and the values on it: {}",
                self.blame(why.clone())
            );
        }
    }
}

impl Connections for Arc<Lines> {
    fn idle_since(&self, socket: &Arc<Fd>) -> Option<Instant> {
        let state = self.state.lock();
        state.idle.iter().find(|(link, _)| Arc::ptr_eq(link.socket(), socket)).map(|idle| idle.1)
    }

    fn drop_idle(&self, socket: &Arc<Fd>) -> bool {
        let mut state = self.state.lock();
        state.idle.extract_if(.., |(link, _)| Arc::ptr_eq(link.socket(), socket)).count() > 0
    }

    fn note_closed(&self) {
        let mut state = self.state.lock();
        state.open -= 1;
        if state.open == 0 {
            (state.readable, state.writable) = (None, None);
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
pub(super) struct Line {
    lines: Arc<Lines>,
    link: Option<Link>,
    stage: Stage,
}

impl Line {
    fn link(&mut self) -> &mut Link {
        self.link.as_mut().expect("only dropping takes the link")
    }

    pub fn transport(&self) -> Transport {
        self.link.as_ref().map_or(Transport::Tcp, Link::transport)
    }

    pub fn is_holding(&self) -> bool {
        self.stage == Stage::Holding
    }

    /// Whether the settings let a value's bytes travel on this connection's socket.
    pub fn may_carry(&self, parts: &Parts) -> Result<bool> {
        let need = parts.network.running()?.rdma.need(&self.lines.unit.0.source);
        Ok(self.transport() == Transport::Shm || need != Need::Required)
    }

    pub fn send(&mut self, ask: &Ask, deadline: &Deadline) -> Result<()> {
        self.stage = Stage::Busy;
        self.link().send(ask, deadline)
    }

    pub fn receive(&mut self, deadline: &Deadline) -> Result<Answer> {
        let answer = self.link().receive(deadline)?;
        self.stage = match &answer {
            Answer::Closed => Stage::Busy,
            Answer::Reserved(_) => Stage::Holding,
            Answer::Found(found) if found.bytes.is_none() => Stage::Holding,
            _ => Stage::Idle,
        };
        match answer {
            Answer::Closed => {
                let closed = Error::new(ErrorKind::Released, "the store has been closed");
                self.lines.note_absence(&closed);
                Err(closed)
            }
            Answer::Refused(why) => Err(Error::new(ErrorKind::Capacity, why)),
            Answer::Undelivered(why) => Err(Error::new(
                ErrorKind::Unreachable,
                format!("it could not get the bytes: {why}"),
            )),
            answer => Ok(answer),
        }
    }

    pub fn ask(&mut self, ask: &Ask, deadline: &Deadline) -> Result<Answer> {
        self.send(ask, deadline)?;
        self.receive(deadline)
    }

    /// The unit's memory, if this process has it, and the name of that path.
    pub fn at_hand(&self, parts: &Parts) -> Option<(Region, &'static str)> {
        if let Some(unit) = parts.stores.unit(self.lines.unit.0.object) {
            return Some((unit.memory().clone().into(), "local"));
        }
        let state = self.lines.state.lock();
        let mapped = state.writable.clone().map(Region::from).or_else(|| state.readable.clone());
        Some((mapped?, Transport::Shm.name()))
    }

    /// Maps the unit's memory for [`Self::at_hand`], if that can be done and has not been.
    pub fn map(&mut self, parts: &Parts, deadline: &Deadline) -> Result<()> {
        if self.at_hand(parts).is_none() {
            let mapped = self.mapped(false, mapping::map_readable, deadline)?;
            self.lines.state.lock().readable = mapped;
        }
        Ok(())
    }

    /// The unit's memory, if this process can write it.
    pub fn writable(&mut self, parts: &Parts, deadline: &Deadline) -> Result<Option<RegionMut>> {
        let own = parts.stores.unit(self.lines.unit.0.object).map(|unit| unit.memory().clone());
        if let Some(memory) = own.or_else(|| self.lines.state.lock().writable.clone()) {
            return Ok(Some(memory));
        }
        let mapped = self.mapped(true, mapping::map_writable, deadline)?;
        self.lines.state.lock().writable.clone_from(&mapped);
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
        let mapped = match self.ask(&Ask::Map { writable }, deadline) {
            Ok(_) => self.link().take_file().and_then(|file| Ok(map(&file)?)),
            Err(refusal) if self.stage == Stage::Idle => Err(refusal),
            Err(error) => return Err(error),
        };
        let slower = |why| log::debug!("{}", self.lines.blame(why).noting("; it is not mapped"));
        Ok(mapped.map_err(slower).ok())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let Some(mut link) = self.link.take() else { return };
        if self.stage == Stage::Holding {
            link.queue(&Ask::Forget);
        }
        let is_whole = self.stage != Stage::Busy && link.try_flush().unwrap_or(false);
        let mut state = self.lines.state.lock();
        if is_whole && state.idle.len() < MAX_IDLE {
            state.idle.push((link, Instant::now()));
        } else {
            // The watcher holds the socket too.
            let _ = net::shutdown(link.socket(), Shutdown::Both);
        }
    }
}
