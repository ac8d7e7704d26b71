//! Takes connections, and passes on those that prove that they know the secret.

use std::io::ErrorKind::{AddrInUse, AddrNotAvailable};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};
use tensorway_proto::DecodeError;
use tensorway_proto::handshake::{self, Expected, Hello, Proof};
use tensorway_proto::identity::{Endpoint, Secret};
use tensorway_sys::fork::Fd;

use super::Link;
use crate::host::interface::Interface;
use crate::host::ports::Ports;
use crate::reactor::{Next, Task, Waker};
use crate::transport::{arrived, tcp};
use crate::{Error, ErrorKind, Result, Transport, random};

/// The most connections that may be unproven at once. The rest wait in the kernel's queue.
const MAX_STRANGERS: usize = 256;
/// How long one may stay unproven, and how long while others wait for its place.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
const CROWDED_LIMIT: Duration = Duration::from_millis(500);
/// How long to leave the queue alone when there is no room or no descriptor.
const PAUSE: Duration = Duration::from_millis(20);

/// Every ref lists the addresses, so a host with hundreds offers only its best.
const MAX_ENDPOINTS: usize = 16;
const MAX_OF_A_FAMILY: usize = 2;

/// Listens on the addresses of `interfaces`, in their order.
pub(crate) fn listen_on(interfaces: &[Interface], ports: &Ports) -> Result<Vec<(Fd, Endpoint)>> {
    let candidates = ports.candidates(usize::from_ne_bytes(random::bytes()));
    let addresses = (0..=u8::MAX).zip(interfaces).flat_map(|(number, interface)| {
        let all = interface.addresses.iter().map(move |net| (number, net.address));
        let family = move |v6| all.clone().filter(move |(_, ip)| ip.is_ipv6() == v6);
        family(false).take(MAX_OF_A_FAMILY).chain(family(true).take(MAX_OF_A_FAMILY))
    });
    let mut listening = Vec::new();
    for (interface, ip) in addresses.take(MAX_ENDPOINTS) {
        let mut tries = candidates.iter().map(|&port| tcp::listen(SocketAddr::new(ip, port)));
        match tries.find(|result| !result.as_ref().is_err_and(|error| error.kind() == AddrInUse)) {
            Some(Ok((socket, address))) => {
                listening.push((socket, Endpoint { address, interface }))
            }
            // An IPv6 address cannot be used until the network has been checked for a twin.
            Some(Err(error)) if error.kind() == AddrNotAvailable => {}
            Some(Err(error)) => {
                return Err(Error::from(error).during(format_args!("cannot listen on {ip}")));
            }
            None => {
                let message = format!(
                    "cannot listen on {ip}: every port is in use ({ports}); give TENSORWAY_PORTS \
                     one for each process of this host that puts values"
                );
                return Err(Error::new(ErrorKind::Capacity, message));
            }
        }
    }
    Ok(listening)
}

/// Makes the task that serves a proven peer.
pub(crate) type Welcome = Box<dyn Fn(Link) -> Box<dyn Task> + Send + Sync>;

/// What all of a node's listeners share.
pub(crate) struct Gate {
    secret: Secret,
    welcome: Welcome,
    strangers: AtomicUsize,
}

impl Gate {
    pub fn new(secret: Secret, welcome: Welcome) -> Arc<Self> {
        Arc::new(Self { secret, welcome, strangers: 0.into() })
    }

    fn strangers(&self) -> usize {
        self.strangers.load(Ordering::Relaxed)
    }
}

pub(crate) struct Listener {
    pub socket: Fd,
    pub transport: Transport,
    pub gate: Arc<Gate>,
}

impl Task for Listener {
    fn poll(&mut self, waker: &Waker) -> Result<Next> {
        let pause = Next::Sleep(Some(Instant::now() + PAUSE));
        if self.gate.strangers() >= MAX_STRANGERS {
            return Ok(pause);
        }
        match Fd::open(|| {
            net::accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
        }) {
            Ok(socket) => {
                waker.spawn(Box::new(Stranger::new(socket, self)));
                Ok(Next::Again)
            }
            Err(error) if Errno::from_io_error(&error) == Some(Errno::AGAIN) => Ok(waker
                .wake_on(&self.socket, EventFlags::IN)
                .map_or(pause, |()| Next::Sleep(None))),
            Err(error) => {
                log::debug!("cannot take a connection: {error}");
                Ok(pause)
            }
        }
    }
}

/// A connection that has not yet proved itself.
struct Stranger {
    socket: Option<Fd>,
    transport: Transport,
    gate: Arc<Gate>,
    since: Instant,
    /// Its hello, and then its proof.
    said: [u8; size_of::<Hello>() + size_of::<Proof>()],
    received: usize,
    expected: Option<Expected>,
}

impl Stranger {
    fn new(socket: Fd, listener: &Listener) -> Self {
        listener.gate.strangers.fetch_add(1, Ordering::Relaxed);
        let (transport, gate) = (listener.transport, listener.gate.clone());
        Self {
            socket: Some(socket),
            transport,
            gate,
            since: Instant::now(),
            said: [0; _],
            received: 0,
            expected: None,
        }
    }
}

impl Task for Stranger {
    fn poll(&mut self, waker: &Waker) -> Result<Next> {
        let Some(socket) = &self.socket else { return Ok(Next::Done) };
        let room = &mut self.said[self.received..];
        self.received += arrived(net::recv(socket, room, RecvFlags::empty()).map(|(len, _)| len))?;
        if let Some((hello, rest)) = self.said[..self.received].split_first_chunk() {
            if self.expected.is_none() {
                let version = handshake::check_version(hello);
                let (challenge, expected) =
                    handshake::challenge(&self.gate.secret, hello, random::bytes());
                // A peer of another version gets an answer, so that it can name both versions.
                if !matches!(version, Err(DecodeError::Malformed(_))) {
                    net::send(socket, &challenge, SendFlags::NOSIGNAL)?;
                }
                version?;
                self.expected = Some(expected);
            }
            if let (Some(proof), Some(expected)) = (rest.first_chunk(), &self.expected) {
                let socket = self.socket.take().filter(|_| expected.accepts(proof));
                let socket = socket.ok_or_else(|| Error::protocol("a wrong proof"))?;
                waker.spawn((self.gate.welcome)(Link::new(socket, self.transport)));
                return Ok(Next::Done);
            }
        }
        let crowded = self.gate.strangers() > MAX_STRANGERS / 2;
        if self.since.elapsed() >= if crowded { CROWDED_LIMIT } else { HANDSHAKE_LIMIT } {
            return Ok(Next::Done);
        }
        waker.wake_on(socket, EventFlags::IN)?;
        Ok(Next::Sleep(Some(Instant::now() + CROWDED_LIMIT)))
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.gate.strangers.fetch_sub(1, Ordering::Relaxed);
    }
}
