//! Has one source send the bytes that this process cannot copy by itself.
//!
//! The bytes of all its values are one range. Each lane is a connection that keeps claiming a
//! stripe of what is left, so a slow lane takes less and a broken one resumes where it stopped.
//! Where RDMA can be used it has the first turn, and the lanes get only what it leaves.

use std::ops::Range;
use std::sync::Arc;

use tensorway_proto::cut::Cut;
use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::{Piece, Reply, Request, Route};
use tensorway_proto::units::Size;
use tensorway_sys::mapping;
use tensorway_sys::ring::End;
use tensorway_sys::sync::Mutex;

use super::open::Share;
use super::pull::Pull;
use crate::deadline::Deadline;
use crate::memory::{Chain, stores_for};
use crate::node::Parts;
use crate::peer::{Connection, Remote};
use crate::transport::rdma::{Need, Rdma};
use crate::transport::shm::RingChannel;
use crate::transport::stream::Stream;
use crate::transport::{Channel, receive_all};
use crate::{Error, RegionMut, Result, Transport};

/// A stripe costs a round trip, which is a few percent of the time for this much.
const MIN_STRIPE: usize = 4 << 20;

#[derive(Default)]
struct Progress {
    claimed: usize,
    landed: usize,
    /// Whether RDMA has yet to have its turn.
    pulling: bool,
    /// Whether a device may have written bytes that do not count as landed.
    touched: bool,
}

/// A cut of a value, and how many of its first bytes are left out.
type Origin<'a> = (ObjectId, &'a Cut, usize);

pub(super) struct Fetch<'a> {
    share: &'a Share<'a>,
    remote: &'a Arc<Remote>,
    /// What each range of `into` is.
    values: Vec<(Origin<'a>, Range<usize>)>,
    into: Chain<RegionMut>,
    progress: Mutex<Progress>,
}

impl<'a> Fetch<'a> {
    pub fn new(share: &'a Share<'a>, remote: &'a Arc<Remote>, rdma: &Rdma) -> Self {
        let pulling = Self::pulls(share, remote, rdma);
        Self {
            share,
            remote,
            values: Vec::new(),
            into: Chain::default(),
            progress: Mutex::new(Progress { pulling, ..Progress::default() }),
        }
    }

    /// Whether RDMA is to be tried first.
    pub fn pulls(share: &Share, remote: &Remote, rdma: &Rdma) -> bool {
        remote.path().0 != Some(Transport::Shm)
            && rdma.need(&share.refs[0].0.source) != Need::Unwanted
    }

    pub fn add(&mut self, origin: Origin<'a>, into: &Chain<RegionMut>, range: Range<usize>) {
        let start = self.into.len();
        self.into.push_range(into, range);
        self.values.push((origin, start..self.into.len()));
    }

    /// After [`Self::pull`], how many of the first bytes are in place.
    pub fn landed(&self) -> usize {
        self.progress.lock().landed
    }

    pub fn has_written(&self) -> bool {
        let progress = self.progress.lock();
        progress.landed > 0 || progress.touched
    }

    /// How many lanes pay for what is left. One thread keeps every NIC busy with RDMA.
    pub fn lanes(&self, threads: usize) -> usize {
        let Progress { claimed, pulling, .. } = *self.progress.lock();
        let most = if pulling { 1 } else { self.width(threads) };
        most.min((self.into.len() - claimed).div_ceil(MIN_STRIPE))
    }

    /// The most lanes. Each ring keeps two cores of this host busy.
    fn width(&self, threads: usize) -> usize {
        match self.remote.path().0 {
            Some(Transport::Shm) => (threads / 2).max(1),
            _ => threads.max(self.remote.rails()),
        }
    }

    fn claim(&self, lanes: usize) -> Range<usize> {
        let mut progress = self.progress.lock();
        let (start, left) = (progress.claimed, self.into.len() - progress.claimed);
        progress.claimed +=
            if lanes == 1 { left } else { (left / (2 * lanes)).max(MIN_STRIPE).min(left) };
        start..progress.claimed
    }

    fn pieces(&self, stripe: &Range<usize>) -> Vec<Piece> {
        let first = self.values.partition_point(|(_, place)| place.end <= stripe.start);
        let covered = self.values[first..].iter().take_while(|(_, place)| place.start < stripe.end);
        let piece = |((object, cut, skip), place): &(Origin, Range<usize>)| {
            let (start, end) = (stripe.start.max(place.start), stripe.end.min(place.end));
            let first = if cut.is_range() { cut.first } else { 0 };
            Piece {
                object: *object,
                offset: skip.saturating_add(first + start - place.start) as u64,
                len: (end - start) as u64,
                cut: (!cut.is_range()).then(|| Cut::clone(cut).into()),
            }
        };
        covered.map(piece).collect()
    }

    /// Works as the `rank`th lane until no stripe is left.
    pub fn run_lane(&self, rank: usize, parts: &Parts, deadline: &Deadline) -> Result<()> {
        if self.progress.lock().pulling {
            return self.pull(false, parts, deadline);
        }
        let lanes = self.width(parts.workers.threads());
        let mut stripe = self.claim(lanes);
        if stripe.is_empty() {
            return Ok(());
        }
        let lane = |connection: &mut Connection| {
            let mut channel = None;
            while !stripe.is_empty() {
                let channel =
                    match connection.ask(&Request::Read(self.pieces(&stripe)), deadline)? {
                        Reply::Reading(route) => self.follow(route, connection, &mut channel)?,
                        reply => return Err(self.share.denied(reply)),
                    };
                let start = stripe.start;
                let received = receive_all(
                    channel,
                    &self.into,
                    &mut stripe,
                    stores_for(self.into.len()),
                    deadline,
                );
                if stripe.start > start {
                    self.share.taken.lock().nics.extend(connection.nic.clone());
                }
                let mut progress = self.progress.lock();
                progress.landed += stripe.start - start;
                received.map_err(|error| {
                    error.noting(format_args!(" with {} received", Size(progress.landed as u64)))
                })?;
                drop(progress);
                stripe = self.claim(lanes);
            }
            connection.link.send(&Request::Finish, deadline)
        };
        self.remote
            .call_on(rank, &parts.network, deadline, lane)
            .map_err(|error| self.share.blame("get", error))
    }

    /// Reads what RDMA can. With `to_gpu`, every target is contiguous memory of one.
    pub fn pull(&self, to_gpu: bool, parts: &Parts, deadline: &Deadline) -> Result<()> {
        let (share, remote, into) = (self.share, self.remote, &self.into);
        let mut pull = Pull::new(share, into, |range| self.pieces(range));
        let result = pull.run((remote, to_gpu), parts, deadline);
        let (landed, touched) = pull.progress();
        *self.progress.lock() = Progress { claimed: landed, landed, pulling: false, touched };
        result.map_err(|error| share.blame("get", error))
    }

    fn follow<'c>(
        &self,
        route: Route,
        connection: &mut Connection,
        channel: &'c mut Option<Box<dyn Channel>>,
    ) -> Result<&'c mut dyn Channel> {
        let socket = connection.link.socket().clone();
        match route {
            Route::Unchanged => {}
            Route::Socket { fallback } => {
                let known = &mut self.share.taken.lock().fallback;
                *known = known.take().or(fallback);
                *channel = Some(Box::new(Stream::new(socket)));
            }
            Route::Ring(id) => {
                let (file, mut mapped) = (connection.link.take_file(), self.remote.mapped.lock());
                let memory = match mapped.rings.get(&id) {
                    Some(memory) => memory.clone(),
                    None => mapping::map_writable(&file?)?,
                };
                mapped.rings.insert(id, memory.clone());
                *channel = Some(Box::new(RingChannel::new(memory, End::Receiver, socket)?));
            }
        }
        match channel {
            Some(channel) => Ok(channel.as_mut()),
            None => Err(Error::protocol("no route for a first read")),
        }
    }
}
