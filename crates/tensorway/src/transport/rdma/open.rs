//! Opens a channel: the sender picks a link and proves it, and the receiver only answers.

use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use tensorway_proto::rdma::{RdmaReply, RdmaRequest};
use tensorway_sys::fork::Fd;
use tensorway_sys::ring::End as Side;

use super::channel::{DEPTHS, QueueChannel};
use super::connect::{self, FAILOVER_TIMEOUT, RETRY_TIMEOUT, Requester, TRIES};
use super::fabric::{End, Fabric};
use super::pairing::Pair;
use super::{PathError, Rdma};
use crate::runtime::wait::Deadline;
use crate::transport::Channel;
use crate::{Error, ErrorKind, Result};

/// The memory at each end.
const LENS: std::ops::RangeInclusive<usize> = 4 << 10..=8 << 20;

/// The sender's side. `ask` must reach an [`ChannelAcceptor`] over `socket`, and `last_resort` says that
/// no other transport is allowed. Gives the channel, and the port that it uses.
pub(crate) fn open(
    rdma: &Rdma,
    (ask, socket): (Requester<'_>, &Arc<Fd>),
    len: usize,
    last_resort: bool,
    deadline: &Deadline,
) -> Result<(Box<dyn Channel>, String), PathError> {
    let (fabric, started) = (rdma.fabric().map_err(PathError::Unusable)?, Instant::now());
    let ports = connect::ports(&fabric, ask)?;
    let (mut tried, mut link_failure) = (Vec::new(), None);
    loop {
        let rests = |pair: &Pair| fabric.link_failure(pair).is_some_and(|(_, resting)| resting);
        let mut pairs = ports.plan(|pair| tried.contains(pair) || rests(pair));
        if pairs.is_empty() && last_resort {
            pairs = ports.plan(|pair| tried.iter().filter(|&one| one == pair).count() >= TRIES);
        }
        let next = pairs.into_iter().next();
        let Some(pair) = next
            .filter(|_| last_resort || tried.is_empty() || started.elapsed() < FAILOVER_TIMEOUT)
        else {
            let known =
                || ports.plan(|_| false).iter().find_map(|pair| Some(fabric.link_failure(pair)?.0));
            return Err(connect::no_link(link_failure.or_else(known)));
        };
        let mut end = fabric.end(&pair.ours, DEPTHS).map_err(PathError::Unusable)?;
        connect::connect(&mut end, &pair, 0, ask)?;
        let brief = !last_resort && fabric.link_failure(&pair).is_some();
        match prove(&mut end, socket, brief, deadline)? {
            Ok(()) => {
                fabric.note_success(&pair);
                let (port, _) = pair.ours;
                let channel = QueueChannel::new(end, &port, Side::Sender, len, socket.clone());
                return Ok((Box::new(channel.map_err(PathError::Unusable)?), port));
            }
            Err(why) => fabric.note_failure(&pair, link_failure.insert(pair.failure(&why))),
        }
        tried.push(pair);
    }
}

/// Waits for the read that proves a link. The inner error is the link's.
fn prove(
    end: &mut End,
    socket: &Fd,
    brief: bool,
    deadline: &Deadline,
) -> Result<std::io::Result<()>> {
    let started = Instant::now();
    loop {
        match end.pair.arm().and_then(|()| end.pair.poll()) {
            Ok(None) if brief && started.elapsed() >= RETRY_TIMEOUT => {
                return Ok(Err(std::io::Error::other("the peer's port does not answer")));
            }
            Ok(None) => {}
            ended => return Ok(ended.map(drop)),
        }
        let fds = [socket].into_iter().chain(end.pair.events());
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        deadline.poll_for(&mut fds, RETRY_TIMEOUT)?;
        if !fds[0].revents().is_empty() {
            return Err(Error::new(ErrorKind::PeerLost, "connection closed"));
        }
    }
}

/// The receiver's side. It never waits.
#[derive(Default)]
pub(crate) struct ChannelAcceptor(Option<QueueChannel>);

impl ChannelAcceptor {
    /// `len` is the sender's.
    pub fn answer(
        &mut self,
        rdma: &Rdma,
        ask: RdmaRequest,
        len: usize,
        socket: &Arc<Fd>,
    ) -> RdmaReply {
        let answer = |fabric: Arc<Fabric>| match ask {
            RdmaRequest::Ports => fabric.offers().map(RdmaReply::Ports),
            RdmaRequest::Connect { port, gid, queue, .. } if LENS.contains(&len) => {
                self.0 = None;
                let mut end = fabric.end(&(port.clone(), gid), DEPTHS)?;
                let answer = connect::accept(&mut end, queue)?;
                self.0 = Some(QueueChannel::new(end, &port, Side::Receiver, len, socket.clone())?);
                Ok(answer)
            }
            _ => Err(Error::protocol("a request that opens no channel")),
        };
        rdma.fabric().and_then(answer).unwrap_or_else(|why| RdmaReply::Refused(why.to_string()))
    }

    /// The channel, once the sender has said that it will use it.
    pub fn finish(&mut self) -> Result<Box<dyn Channel>> {
        let channel =
            self.0.take().ok_or_else(|| Error::protocol("a channel with no queue pair"))?;
        Ok(Box::new(channel))
    }
}
