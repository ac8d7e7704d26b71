//! A rank's channels to and from the others.
//!
//! A channel carries bytes one way, and its sender opens it on first use. The receiver's reactor
//! answers, so opening one never waits for the other rank's program, and two ranks never race.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use tensorway_proto::collective::Rank;
use tensorway_proto::collective::notice::{Answer, Lane, Purpose, Way};
use tensorway_proto::identity::{Contact, GroupId, PeerId};
use tensorway_proto::message::Request;
use tensorway_sys::fork::Fd;
use tensorway_sys::mapping::{self, HUGE_PAGE, SharedFile};
use tensorway_sys::ring::End;
use tensorway_sys::sync::Mutex;

use super::control::Control;
use super::pace::Pace;
use super::pipe::{Pipe, Trouble};
use super::staging::Wake;
use super::turn::Verdict;
use crate::deadline::Deadline;
use crate::peer::Link;
use crate::reactor::{Next, Task, Waker};
use crate::transport::rdma::{Acceptor, Halt, Need, Rdma, open_channel};
use crate::transport::shm::RingChannel;
use crate::transport::stream::Stream;
use crate::transport::{Alarm, Channel, Direction, tcp};
use crate::{Error, Node, Result, Transfer, Transport};

/// The most ring memory that a rank makes for one lane, unless its rings are down to the smallest.
const RING_BUDGET: usize = 32 << 20;
const MIN_RING: usize = 128 << 10;

/// The groups that this node belongs to, for connections to find.
#[derive(Default)]
pub(crate) struct Groups(Mutex<HashMap<GroupId, Weak<Control>>>);

impl Groups {
    /// Unless the node has a seat in that group already, which is then returned.
    pub(super) fn register(&self, id: GroupId, control: &Arc<Control>) -> Option<Arc<Control>> {
        let mut groups = self.0.lock();
        groups.retain(|_, control| control.strong_count() > 0);
        let seated = groups.get(&id).and_then(Weak::upgrade);
        if seated.is_none() {
            groups.insert(id, Arc::downgrade(control));
        }
        seated
    }

    /// The task that takes a connection which has asked for a group.
    pub fn receive(&self, id: GroupId, link: Link, rdma: Arc<Rdma>) -> impl Task + use<> {
        let (control, mut link) = (self.0.lock().get(&id).cloned().unwrap_or_default(), Some(link));
        let mut acceptor = Acceptor::default();
        move |waker: &Waker| {
            let (Some(control), Some(mut taken)) = (control.upgrade(), link.take()) else {
                return Ok(Next::Done);
            };
            match taken.try_receive()? {
                None => {
                    waker.wake_on(link.insert(taken).socket(), EventFlags::IN)?;
                    return Ok(Next::Sleep(None));
                }
                Some(Purpose::Member { rank, size, contact }) => {
                    if let Some(line) = control.admit((rank, size as usize), contact, Some(taken)) {
                        waker.spawn(Box::new(line));
                    }
                }
                Some(Purpose::Rdma { ask, len }) => {
                    taken.queue(&acceptor.answer(&rdma, ask, len as usize, taken.socket()));
                    // The sender waits for each answer, so the socket has room for it.
                    taken.try_flush()?;
                    link = Some(taken);
                    return Ok(Next::Again);
                }
                Some(Purpose::Channel { rank, lane, way }) => {
                    if rank.index() >= control.seat.size {
                        return Err(Error::protocol("a channel from a rank that does not exist"));
                    }
                    let (channel, answer) = accept(&mut taken, way, &mut acceptor)?;
                    // Before the answer, after which the sender may finish and leave.
                    let mut state = control.state();
                    if !state.has_given_up {
                        state.arrivals.push((lane, rank, Pipe::new(rank, channel)));
                        taken.queue(&answer);
                        control.announce();
                        // A new socket takes these few bytes at once.
                        taken.try_flush()?;
                    }
                }
            }
            Ok(Next::Done)
        }
    }
}

/// The receiver's side of opening a channel.
fn accept(
    link: &mut Link,
    way: Way,
    acceptor: &mut Acceptor,
) -> Result<(Box<dyn Channel>, Answer)> {
    let socket = link.socket().clone();
    let offered = match way {
        Way::Socket => return Ok((Box::new(Stream::new(socket)), Answer::Agreed)),
        Way::Rdma => return Ok((acceptor.finish()?, Answer::Agreed)),
        Way::Ring => link.take_file().and_then(|file| {
            RingChannel::new(mapping::map_writable(&file)?, End::Receiver, socket.clone())
        }),
    };
    Ok(match offered {
        Ok(channel) => (Box::new(channel), Answer::Agreed),
        Err(error) => (Box::new(Stream::new(socket)), Answer::Socket(error.to_string())),
    })
}

/// The memory for each channel of a rank that has `peers` of that kind.
fn ring_len(peers: usize) -> usize {
    (1 << (RING_BUDGET / peers).max(1).ilog2()).clamp(MIN_RING, HUGE_PAGE)
}

/// Ranks with the same key exchange bytes through shared memory.
pub(super) fn host_key(contact: &Contact) -> impl std::hash::Hash + Eq + use<> {
    let apart: Option<PeerId> =
        (!contact.transports.contains(&Transport::Shm)).then_some(contact.id);
    (contact.host, apart)
}

pub(super) struct Mesh {
    node: Arc<Node>,
    id: GroupId,
    control: Arc<Control>,
    ring_len: usize,
    pub pace: Pace,
    /// By lane.
    outlets: [BTreeMap<Rank, Pipe>; 2],
    inlets: [BTreeMap<Rank, Pipe>; 2],
}

impl Mesh {
    pub fn new(node: Arc<Node>, id: GroupId, control: Arc<Control>, neighbours: usize) -> Self {
        let ring_len = ring_len(neighbours);
        let (outlets, inlets) = Default::default();
        Self { node, id, control, ring_len, pace: Pace::new(neighbours), outlets, inlets }
    }

    /// Takes over the channels that other ranks have opened.
    pub fn collect(&mut self) {
        for (lane, rank, pipe) in self.control.state().arrivals.drain(..) {
            self.inlets[lane as usize].insert(rank, pipe);
        }
    }

    /// Makes the thread that drives the group look up.
    pub fn waker(&self) -> impl Wake + use<> {
        let control = Arc::downgrade(&self.control);
        move || control.upgrade().iter().for_each(|control| control.announce())
    }

    /// Notes which way the group's tensors on devices take.
    pub fn record(&self, verdict: &Verdict) -> Result<()> {
        let (path, fallback) = match verdict {
            Verdict::Done(path) => (*path, None),
            Verdict::Declined(reason) => ("staged", Some(reason.clone())),
        };
        self.node.parts()?.journal.record(Transfer {
            peer: "the other ranks".to_owned(),
            path,
            fallback,
            label: Some(format!("collectives on GPUs of {}", self.control)),
            values: 0,
            nbytes: 0,
            time: Duration::ZERO,
            open_time: Duration::ZERO,
            error: None,
            nics: Vec::new(),
        });
        Ok(())
    }

    pub fn close(&mut self) {
        self.collect();
        (self.outlets, self.inlets) = Default::default();
    }

    /// `None` until that rank has opened it.
    pub fn inlet(&mut self, lane: Lane, from: Rank) -> Option<&mut Pipe> {
        self.inlets[lane as usize].get_mut(&from)
    }

    pub fn inlets(&mut self, lane: Lane) -> impl Iterator<Item = (Rank, &mut Pipe)> {
        self.inlets[lane as usize].iter_mut().map(|(&rank, pipe)| (rank, pipe))
    }

    pub fn outlet(&mut self, lane: Lane, to: Rank) -> Result<&mut Pipe, Trouble> {
        self.outlets[lane as usize].get_mut(&to).ok_or(Trouble::Unopened(lane, to))
    }

    fn pipes(&mut self, lane: Lane) -> impl Iterator<Item = (&mut Pipe, Direction)> {
        let outlets = self.outlets[lane as usize].values_mut().map(|pipe| (pipe, Direction::Send));
        outlets
            .chain(self.inlets[lane as usize].values_mut().map(|pipe| (pipe, Direction::Receive)))
    }

    /// The longest that it pays to retry any of the blocked channels.
    pub fn patience(&mut self) -> Duration {
        let of = |lane| self.pipes(lane).filter_map(|(pipe, _)| pipe.patience()).max();
        [Lane::Collectives, Lane::Messages].into_iter().filter_map(of).max().unwrap_or_default()
    }

    /// What to sleep on for the lanes that are in use, or `None` if there is work already.
    pub fn prepare_to_sleep(&mut self, in_use: [bool; 2]) -> Option<Vec<Alarm<'_>>> {
        let (mut alarms, mut may_sleep) = (Vec::new(), true);
        for (pipes, direction) in
            [(&mut self.outlets, Direction::Send), (&mut self.inlets, Direction::Receive)]
        {
            let used = pipes.iter_mut().zip(in_use).filter(|(_, in_use)| *in_use);
            for pipe in used.flat_map(|(pipes, _)| pipes.values_mut()) {
                may_sleep &= pipe.prepare_to_sleep(direction, &mut alarms);
            }
        }
        may_sleep.then_some(alarms)
    }

    pub fn open(&mut self, lane: Lane, to: Rank, deadline: &Deadline) -> Result<()> {
        let (parts, contact) =
            (self.node.parts()?, self.control.state().roster[to.index()].clone());
        let (mut link, mut nic, mut fallback) =
            parts.network.remote(&contact)?.link(&parts.network, deadline)?;
        link.send(&Request::Join(self.id), deadline)?;
        let (channel, path) =
            match self.try_rdma(lane, &contact, &mut link, &mut fallback, deadline)? {
                Some((channel, port)) => {
                    (nic, fallback) = (Some(port), None);
                    (channel, Transport::Rdma)
                }
                None => self.negotiate(lane, &mut link, &mut fallback, deadline)?,
            };
        parts.journal.record(Transfer {
            peer: contact.name.to_string(),
            path: path.name(),
            fallback,
            label: Some(format!("channel from {} to {to}", self.control)),
            values: 0,
            nbytes: 0,
            time: deadline.elapsed(),
            open_time: deadline.elapsed(),
            error: None,
            nics: nic.into_iter().collect(),
        });
        self.outlets[lane as usize].insert(to, Pipe::new(to, channel));
        Ok(())
    }

    /// Opens a channel over RDMA, and names its port, unless another transport is to be used.
    fn try_rdma(
        &self,
        lane: Lane,
        peer: &Contact,
        link: &mut Link,
        fallback: &mut Option<String>,
        deadline: &Deadline,
    ) -> Result<Option<(Box<dyn Channel>, String)>> {
        let rdma = &self.node.parts()?.network.running()?.rdma;
        let (need, seat) = (rdma.need(peer), &self.control.seat);
        if link.transport() == Transport::Shm || need == Need::Unwanted {
            return Ok(None);
        }
        let (socket, len) = (link.socket().clone(), ring_len(seat.size));
        let mut ask = |ask| {
            link.send(&Purpose::Rdma { ask, len: len as u32 }, deadline)?;
            link.receive(deadline)
        };
        match open_channel(rdma, (&mut ask, &socket), len, need == Need::Required, deadline) {
            Ok(opened) => {
                link.send(&Purpose::Channel { rank: seat.me, lane, way: Way::Rdma }, deadline)?;
                link.receive::<Answer>(deadline).map(|_| Some(opened))
            }
            Err(Halt::Unusable(why)) => {
                *fallback = Some(rdma.fall_back(peer, why)?);
                Ok(None)
            }
            Err(Halt::Failed(error)) => Err(error),
        }
    }

    /// The sender's side of opening a channel over any other transport.
    fn negotiate(
        &self,
        lane: Lane,
        link: &mut Link,
        fallback: &mut Option<String>,
        deadline: &Deadline,
    ) -> Result<(Box<dyn Channel>, Transport)> {
        let (mut offer, mut way) = (None, Way::Socket);
        if link.transport() == Transport::Shm {
            match self.make_ring(link) {
                Ok(ring) => (offer, way) = (Some(ring), Way::Ring),
                Err(error) => *fallback = Some(format!("no ring to be had: {error}")),
            }
        } else {
            // A rank may be minutes late for a collective, and its full window is no sign of death.
            tcp::wait_for_slow_reader(link.socket())?;
        }
        link.send(&Purpose::Channel { rank: self.control.seat.me, lane, way }, deadline)?;
        if let Answer::Socket(reason) = link.receive(deadline)? {
            (offer, *fallback) =
                (None, Some(format!("the other rank cannot use a ring: {reason}")));
        }
        Ok((
            offer.unwrap_or_else(|| Box::new(Stream::new(link.socket().clone()))),
            link.transport(),
        ))
    }

    fn make_ring(&self, link: &mut Link) -> Result<Box<dyn Channel>> {
        let file = SharedFile::create("tensorway-channel", self.ring_len)?;
        file.commit(0, self.ring_len)?;
        let channel = RingChannel::new(file.bytes().clone(), End::Sender, link.socket().clone())?;
        link.attach(Fd::open(|| rustix::io::fcntl_dupfd_cloexec(file.fd(), 0))?);
        Ok(Box::new(channel))
    }
}
