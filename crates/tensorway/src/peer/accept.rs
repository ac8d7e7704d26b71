//! Takes connections, and passes on those that prove that they know the secret.
//!
//! The kernel's queue is always emptied, since a peer cannot get past other connections in it. To
//! make room, the connection that has been silent longest is closed: a peer speaks at once, and its
//! first bytes set it apart from unauthenticated connections.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};
use tensorway_proto::DecodeError;
use tensorway_proto::handshake::{self, Expected, Hello, PREAMBLE_LEN, Proof};
use tensorway_proto::identity::Secret;
use tensorway_sys::fork::Fd;

use crate::error::ran_out;
use crate::link::{Link, arrived};
use crate::runtime::reactor::{Next, Task, Waker, new_notifier};
use crate::runtime::{descriptors, random};
use crate::{Error, ErrorKind, Result, Transport};

/// The most connections that may be unauthenticated at once.
const MAX_PENDING: usize = 256;
/// So many places at least are for those that have yet to say hello.
const MIN_SILENT: usize = MAX_PENDING / 4;
/// How long one may stay unauthenticated, and how long it is sure of its place after a good hello.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
const CROWDED_LIMIT: Duration = Duration::from_millis(500);
/// The most connections taken from one listener before other tasks have a turn.
const ACCEPTS_PER_POLL: usize = 64;
/// How long to leave the queues alone when nothing can be taken from them.
const PAUSE: Duration = Duration::from_millis(20);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// All of a node's listeners, and the connections from them that have yet to prove themselves.
pub(super) struct Acceptor {
    listeners: Vec<(Fd, Transport)>,
    secret: Secret,
    dispatch: Box<dyn Fn(Link) -> Box<dyn Task> + Send>,
    /// Oldest first.
    pending: VecDeque<PendingHandshake>,
    /// Given up when the process has no other descriptor, so that a peer can be told so.
    spare: Option<Fd>,
    warned_at: Option<Instant>,
}

/// How a turn at a listener's queue has ended.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Queue {
    Empty,
    Blocked,
    Waiting,
}

impl Acceptor {
    pub fn new(
        listeners: Vec<(Fd, Transport)>,
        secret: Secret,
        dispatch: Box<dyn Fn(Link) -> Box<dyn Task> + Send>,
    ) -> Self {
        let (pending, spare) = (VecDeque::new(), new_notifier().ok());
        Self { listeners, secret, dispatch, pending, spare, warned_at: None }
    }

    /// Whether each listener, and then each pending handshake, has something for us.
    fn ready(&self) -> Vec<bool> {
        let listeners = self.listeners.iter().map(|(socket, _)| socket);
        let sockets = listeners.chain(self.pending.iter().map(|handshake| &handshake.socket));
        let mut fds: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        let failed = rustix::event::poll(&mut fds, Some(&Timespec::default())).is_err();
        fds.iter().map(|fd| failed || !fd.revents().is_empty()).collect()
    }

    /// Takes a pending handshake's next step, after which it has gone or waits at the back.
    fn advance(&mut self, mut handshake: PendingHandshake, waker: &Waker) {
        let heard = handshake.advance(&self.secret).and_then(|proven| match proven {
            true => Ok(true),
            false => waker.wake_on(&handshake.socket, EventFlags::IN).map(|()| false),
        });
        match heard {
            Ok(true) => {
                waker.spawn((self.dispatch)(Link::new(handshake.socket, handshake.transport)))
            }
            Ok(false) => self.pending.push_back(handshake),
            Err(error) => log::debug!("dropped a connection: {error}"),
        }
    }

    /// The pending handshake to close if room is needed, unless all deserve to stay.
    fn eviction_candidate(&self) -> Option<usize> {
        let mut silent = self.pending.iter().enumerate().filter(|(_, one)| one.is_silent());
        match (silent.next(), self.pending.front()) {
            (Some((index, _)), _) if silent.count() + 1 >= MIN_SILENT => Some(index),
            (_, Some(oldest)) if oldest.since.elapsed() >= CROWDED_LIMIT => Some(0),
            _ => None,
        }
    }

    fn make_room(&mut self) -> bool {
        let leaving = self.eviction_candidate().and_then(|index| self.pending.remove(index));
        leaving.iter().filter(|one| one.is_silent()).for_each(|one| send_busy(&one.socket));
        leaving.is_some()
    }

    fn accept(&self, listener: usize) -> std::io::Result<Fd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Fd::open(|| net::accept_with(&self.listeners[listener].0, flags))
    }

    fn has_backlog(&self, listener: usize) -> bool {
        let mut fds = [PollFd::new(&self.listeners[listener].0, PollFlags::IN)];
        rustix::event::poll(&mut fds, Some(&Timespec::default())) != Ok(0)
    }

    fn admit(&mut self, listener: usize, waker: &Waker) -> Queue {
        for _ in 0..ACCEPTS_PER_POLL {
            if !self.has_backlog(listener) {
                return Queue::Empty;
            }
            if self.pending.len() >= MAX_PENDING && !self.make_room() {
                return Queue::Blocked;
            }
            match self.accept(listener) {
                Ok(socket) => {
                    let should_pause = waker.note_connection(&socket);
                    self.advance(PendingHandshake::new(socket, self.listeners[listener].1), waker);
                    if should_pause {
                        return Queue::Blocked;
                    }
                }
                Err(error) if ran_out(&error) => {
                    if !descriptors::close_idle()
                        && !self.make_room()
                        && !self.refuse(listener, error.into())
                    {
                        return Queue::Blocked;
                    }
                }
                Err(error) => {
                    log::debug!("cannot take a connection: {error}");
                    return Queue::Blocked;
                }
            }
        }
        Queue::Waiting
    }

    /// Tells the first in a queue that there is no room, and says whether that worked.
    fn refuse(&mut self, listener: usize, why: Error) -> bool {
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            log::warn!("peers are being turned away: {why}");
        }
        self.spare = None;
        let told = self.accept(listener).map(|socket| send_busy(&socket)).is_ok();
        self.spare = new_notifier().ok();
        told
    }
}

impl Task for Acceptor {
    fn poll(&mut self, waker: &Waker) -> Result<Next> {
        if self.spare.is_none() {
            self.spare = new_notifier().ok();
        }
        let ready = self.ready();
        let (listeners, pending) = ready.split_at(self.listeners.len());
        for (handshake, &ready) in std::mem::take(&mut self.pending).into_iter().zip(pending) {
            if ready {
                self.advance(handshake, waker);
            } else {
                self.pending.push_back(handshake);
            }
        }
        self.pending.retain(|handshake| handshake.since.elapsed() < HANDSHAKE_LIMIT);

        let mut worst = Queue::Empty;
        for (listener, &ready) in listeners.iter().enumerate() {
            let mut queue = if ready { self.admit(listener, waker) } else { Queue::Empty };
            if queue == Queue::Empty
                && waker.wake_on(&self.listeners[listener].0, EventFlags::IN).is_err()
            {
                queue = Queue::Blocked;
            }
            worst = worst.max(queue);
        }
        Ok(match worst {
            Queue::Waiting => Next::Again,
            Queue::Blocked => Next::Sleep(Some(Instant::now() + PAUSE)),
            Queue::Empty => {
                Next::Sleep(self.pending.front().map(|oldest| oldest.since + HANDSHAKE_LIMIT))
            }
        })
    }
}

/// Lets a peer know that we live, and that it may call again.
fn send_busy(socket: &Fd) {
    let _ = net::send(socket, &handshake::BUSY, SendFlags::NOSIGNAL);
}

/// A connection that has not yet proved itself.
struct PendingHandshake {
    socket: Fd,
    transport: Transport,
    since: Instant,
    /// Its hello, and then its proof.
    said: [u8; size_of::<Hello>() + size_of::<Proof>()],
    received: usize,
    expected: Option<Expected>,
}

impl PendingHandshake {
    fn new(socket: Fd, transport: Transport) -> Self {
        let since = Instant::now();
        Self { socket, transport, since, said: [0; _], received: 0, expected: None }
    }

    /// Whether it has yet to say a whole hello.
    fn is_silent(&self) -> bool {
        self.expected.is_none()
    }

    /// Says whether it has proved itself. A new socket takes our few bytes whole or not at all.
    fn advance(&mut self, secret: &Secret) -> Result<bool> {
        let (socket, room) = (&self.socket, &mut self.said[self.received..]);
        self.received += arrived(net::recv(socket, room, RecvFlags::empty()).map(|(len, _)| len))?;
        let said = &self.said[..self.received];
        let refuse = |why: Error| {
            let _ = net::send(socket, &handshake::REFUSAL, SendFlags::NOSIGNAL);
            Err(why)
        };
        match handshake::check_version(said) {
            _ if said.len() < PREAMBLE_LEN => return Ok(false),
            // It gets an answer, so that it can name both versions.
            Err(error @ DecodeError::Version(_)) => return refuse(error.into()),
            Err(_) => return Err(Error::protocol("another protocol")),
            Ok(()) => {}
        }
        let Some((hello, rest)) = said.split_first_chunk() else { return Ok(false) };
        let expected = match &self.expected {
            Some(expected) => expected,
            None => {
                let Some((challenge, expected)) =
                    handshake::challenge(secret, hello, random::bytes())
                else {
                    return refuse(Error::new(ErrorKind::Mismatch, "it lacks the secret"));
                };
                net::send(socket, &challenge, SendFlags::NOSIGNAL)?;
                self.expected.insert(expected)
            }
        };
        match rest.first_chunk() {
            Some(proof) if !expected.accepts(proof) => Err(Error::protocol("a wrong proof")),
            proof => Ok(proof.is_some()),
        }
    }
}
