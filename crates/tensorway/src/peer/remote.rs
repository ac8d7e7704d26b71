//! A reader's connections to one source, and its mappings of that source's files.
//!
//! A connection carries one transfer at a time and is dropped if that fails, so a failure harms no
//! other transfer. The reactor watches each for a hang-up: once the last has gone, so do the
//! mappings, and a dead source's memory is freed even if this process never calls again.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;
use rustix::net::{self, Shutdown};
use tensorway_proto::identity::Contact;
use tensorway_proto::message::{FileId, Reply, Request};

use super::dial::{self, Dialled, Door};
use super::{Link, Network, Running};
use crate::deadline::Deadline;
use crate::reactor::{Next, Waker};
use crate::{Error, ErrorKind, Region, RegionMut, Result, Transport};

/// How often a call is tried on a new connection after its connection broke.
const RETRIES: usize = 2;
/// Past this many connections in all, finished ones are closed, to spare descriptors.
const MAX_KEPT: usize = 512;

/// A link that is shut down when dropped, although its watcher holds the socket too.
pub(crate) struct Connection {
    pub link: Link,
}

impl Connection {
    pub fn ask(&mut self, request: &Request, deadline: &Deadline) -> Result<Reply> {
        self.link.send(request, deadline)?;
        self.link.receive(deadline)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = net::shutdown(self.link.socket(), Shutdown::Both);
    }
}

/// The source's files that this process has mapped.
#[derive(Default)]
pub(crate) struct Mapped {
    pub segments: HashMap<FileId, Region>,
    pub rings: HashMap<FileId, RegionMut>,
    files_dropped: u64,
}

impl Mapped {
    /// Forgets every file if the source has dropped any. Mapping a live one again is cheap.
    pub fn note_files_dropped(&mut self, files_dropped: u64) {
        if files_dropped > self.files_dropped {
            *self = Self { files_dropped, ..Self::default() };
        }
    }
}

#[derive(Default)]
struct State {
    idle: Vec<Connection>,
    /// Idle or not.
    open: usize,
    /// The door that worked last.
    door: Option<Door>,
    fallback: Option<String>,
}

pub(crate) struct Remote {
    contact: Arc<Contact>,
    state: Mutex<State>,
    pub mapped: Mutex<Mapped>,
}

impl Remote {
    pub fn new(contact: Arc<Contact>) -> Self {
        Self { contact, state: Mutex::default(), mapped: Mutex::default() }
    }

    /// The transport of the latest connection, and why it is not a better one.
    pub fn path(&self) -> (Option<Transport>, Option<String>) {
        let state = self.state.lock();
        (
            state.door.map(|door| if door == Door::Unix { Transport::Shm } else { Transport::Tcp }),
            state.fallback.clone(),
        )
    }

    /// Runs `exchange` on a connection. If that breaks, it runs again on a new one: either that
    /// works, or the attempt to connect tells why the source has gone.
    pub fn call<T>(
        self: &Arc<Self>,
        network: &Network,
        deadline: &Deadline,
        mut exchange: impl FnMut(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let mut broken: Option<Error> = None;
        for _ in 0..=RETRIES {
            let idle = if broken.is_none() { self.state.lock().idle.pop() } else { None };
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.connect(network, deadline).map_err(|error| match &broken {
                    Some(broken) => Error::new(error.kind(), format!("{broken}; {error}")),
                    None => error,
                })?,
            };
            match exchange(&mut connection) {
                Ok(result) => {
                    self.keep(connection, network.running()?);
                    return Ok(result);
                }
                Err(error) if error.is_disconnection() => broken = Some(error),
                Err(error) => return Err(error),
            }
        }
        let cause = broken.map(|error| error.to_string()).unwrap_or_default();
        Err(Error::new(
            ErrorKind::Unreachable,
            format!("the process is alive, but connections to it keep breaking: {cause}"),
        ))
    }

    fn keep(&self, connection: Connection, running: &Running) {
        let mut state = self.state.lock();
        if state.idle.len() <= running.config.threads
            && running.directory.lock().connections <= MAX_KEPT
        {
            state.idle.push(connection);
        }
    }

    /// A new connection, for a caller that will not give it back.
    pub fn connect(self: &Arc<Self>, network: &Network, deadline: &Deadline) -> Result<Connection> {
        let running = network.running()?;
        let mut doors = dial::doors(&self.contact, &running.config.transports, running.host);
        let known = self.state.lock().door;
        doors.sort_by_key(|&door| door != Door::Unix && Some(door) != known);
        let Dialled { mut link, door, fallback } =
            dial::dial(&self.contact, doors, running.host, deadline)?;
        link.queue(&Request::Introduce(running.name.clone()));
        let mut state = self.state.lock();
        (state.door, state.fallback) = (Some(door), fallback);
        state.open += 1;
        let mut directory = running.directory.lock();
        directory.connections += 1;
        directory.remotes.insert(self.contact.id, self.clone());
        drop((directory, state));
        self.watch(&link, running);
        Ok(Connection { link })
    }

    fn watch(self: &Arc<Self>, link: &Link, running: &Running) {
        let (remote, socket, directory) =
            (self.clone(), link.socket().clone(), running.directory.clone());
        let mut armed = false;
        running.reactor.spawn(move |waker: &Waker| {
            if !std::mem::replace(&mut armed, true)
                && waker.wake_on(&socket, EventFlags::RDHUP).is_ok()
            {
                return Ok(Next::Sleep(None));
            }
            let mut state = remote.state.lock();
            state.idle.retain(|connection| !Arc::ptr_eq(connection.link.socket(), &socket));
            state.open -= 1;
            let mut directory = directory.lock();
            directory.connections -= 1;
            if state.open == 0
                && directory
                    .remotes
                    .get(&remote.contact.id)
                    .is_some_and(|known| Arc::ptr_eq(known, &remote))
            {
                directory.remotes.remove(&remote.contact.id);
            }
            Ok(Next::Done)
        });
    }
}
