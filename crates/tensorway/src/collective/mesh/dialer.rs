//! Opens a rank's connections to the others: channels for bytes, and control links for news.

use std::sync::Arc;
use std::time::Duration;

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::notice::{ChannelKind, ChannelReply, Lane, Purpose};
use tensorway_proto::identity::{Contact, GroupId};
use tensorway_proto::message::Request;
use tensorway_sys::fork::Fd;
use tensorway_sys::mapping::{HUGE_PAGE, SharedFile};
use tensorway_sys::ring::End;

use super::pipe::Pipe;
use crate::collective::GroupContext;
use crate::collective::control::Control;
use crate::link::Link;
use crate::link::tcp;
use crate::runtime::wait::{Deadline, FOREVER};
use crate::transport::Channel;
use crate::transport::rdma::{Need, PathError, open_channel};
use crate::transport::shm::RingChannel;
use crate::transport::socket::Stream;
use crate::{ErrorKind, Result, Transfer, Transport, Wait};

/// The most ring memory that a rank makes for one lane, unless its rings are down to the smallest.
const RING_BUDGET: usize = 32 << 20;
const MIN_RING: usize = 128 << 10;
/// How long a stopped rank may delay the control links to others. It is dialled again later.
const CONTROL_LINK_TIMEOUT: Duration = Duration::from_millis(500);

/// The memory for each channel of a rank that has `peers` of that kind.
fn ring_len(peers: usize) -> usize {
    (1 << (RING_BUDGET / peers).max(1).ilog2()).clamp(MIN_RING, HUGE_PAGE)
}

#[derive(Clone)]
pub(crate) struct Dialer {
    pub context: GroupContext,
    id: GroupId,
    control: Arc<Control>,
    ring_len: usize,
}

impl Dialer {
    pub fn new(
        context: GroupContext,
        id: GroupId,
        control: Arc<Control>,
        neighbours: usize,
    ) -> Self {
        Self { context, id, control, ring_len: ring_len(neighbours) }
    }

    /// Opens the channel for messages to a rank on another thread, so that a stopped rank delays no
    /// other call. Each message keeps its own time, and the attempt ends with the group.
    pub fn open_in_background(&self, to: Rank) -> Result<()> {
        let (this, control) = (self.clone(), self.control.clone());
        let wait = Wait::default().interrupt(move || control.state().has_given_up);
        tensorway_sys::thread::spawn("tensorway-dial", move || {
            let opened = this.open(Lane::Messages, to, &wait.start(FOREVER));
            let mut state = this.control.state();
            if !state.has_given_up {
                state.opened.push((to, opened));
                this.control.announce();
            }
        })?;
        Ok(())
    }

    /// Starts to open control links to those of `ranks` whose news no longer comes through rank 0.
    /// Call it again for as long as they are needed.
    pub fn watch(&self, mut ranks: Vec<Rank>) {
        let mut state = self.control.state();
        ranks.sort_unstable();
        ranks.dedup();
        ranks.retain(|&rank| rank != self.control.info.me && state.is_out_of_touch(rank));
        if ranks.is_empty() || state.is_dialling {
            return;
        }
        let this = self.clone();
        let dial = move || {
            for rank in ranks {
                if this
                    .open_control_link(rank)
                    .is_err_and(|error| error.kind() == ErrorKind::PeerLost)
                {
                    this.control.note_exit(&mut this.control.state(), rank);
                }
            }
            this.control.state().is_dialling = false;
        };
        state.is_dialling = tensorway_sys::thread::spawn("tensorway-dial", dial).is_ok();
    }

    fn open_control_link(&self, to: Rank) -> Result<()> {
        let (network, deadline) =
            (&self.context.network, Wait::default().start(CONTROL_LINK_TIMEOUT));
        let contact = self.control.state().members.roster()[to.index()].clone();
        let (mut link, ..) = network.remote(&contact)?.link(network, &deadline)?;
        link.queue(&Request::Join(self.id));
        link.send(&Purpose::Watch { rank: self.control.info.me }, &deadline)?;
        let mut state = self.control.state();
        if !state.has_given_up {
            let control_link = self.control.add_link(&mut state, (to, false), link);
            drop(state);
            network.running()?.reactor.spawn(control_link);
        }
        Ok(())
    }

    pub fn open(&self, lane: Lane, to: Rank, deadline: &Deadline) -> Result<Pipe> {
        let (context, contact) =
            (&self.context, self.control.state().members.roster()[to.index()].clone());
        let (mut link, mut nic, mut fallback) =
            context.network.remote(&contact)?.link(&context.network, deadline)?;
        link.send(&Request::Join(self.id), deadline)?;
        let (channel, path) =
            match self.try_rdma(lane, &contact, &mut link, &mut fallback, deadline)? {
                Some((channel, port)) => {
                    (nic, fallback) = (Some(port), None);
                    (channel, Transport::Rdma)
                }
                None => self.negotiate(lane, &mut link, &mut fallback, deadline)?,
            };
        context.log.record(Transfer {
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
        Ok(Pipe::new(to, channel))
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
        let rdma = &self.context.network.running()?.rdma;
        let (need, info) = (rdma.need(peer), &self.control.info);
        if link.transport() == Transport::Shm || need == Need::Unwanted {
            return Ok(None);
        }
        let (socket, len) = (link.socket().clone(), ring_len(info.size));
        let mut ask = |ask| {
            link.send(&Purpose::Rdma { ask, len: len as u32 }, deadline)?;
            link.receive(deadline)
        };
        match open_channel(rdma, (&mut ask, &socket), len, need == Need::Required, deadline) {
            Ok(opened) => {
                link.send(
                    &Purpose::Channel { rank: info.me, lane, kind: ChannelKind::Rdma },
                    deadline,
                )?;
                link.receive::<ChannelReply>(deadline).map(|_| Some(opened))
            }
            Err(PathError::Unusable(why)) => {
                *fallback = Some(rdma.fall_back(peer, why)?);
                Ok(None)
            }
            Err(PathError::Failed(error)) => Err(error),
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
        let (mut offer, mut kind) = (None, ChannelKind::Socket);
        if link.transport() == Transport::Shm {
            match self.make_ring(link) {
                Ok(ring) => (offer, kind) = (Some(ring), ChannelKind::Ring),
                Err(error) => *fallback = Some(format!("no ring to be had: {error}")),
            }
        } else {
            // A rank may be minutes late for a collective, and its full window is no sign of death.
            tcp::wait_for_slow_reader(link.socket())?;
        }
        link.send(&Purpose::Channel { rank: self.control.info.me, lane, kind }, deadline)?;
        if let ChannelReply::Socket(reason) = link.receive(deadline)? {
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
