//! Has one source send the bytes that this process cannot copy by itself.
//!
//! The bytes of all its values are one range. Each lane is a connection that keeps claiming a
//! stripe of what is left, so a slow lane takes less and a broken one resumes where it stopped.
//! Where RDMA can be used it is tried first, and the lanes get only what it leaves.

use std::ops::Range;
use std::sync::Arc;

use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::{ChannelChoice, Piece, Reply, Request};
use tensorway_proto::selection::Selection;
use tensorway_proto::units::Size;
use tensorway_sys::mapping;
use tensorway_sys::ring::End;
use tensorway_sys::sync::Mutex;

use super::SourceBatch;
use super::remote_read::RemoteRead;
use crate::memory::{ScatterList, store_hint};
use crate::peer::{Connection, Remote};
use crate::runtime::wait::Deadline;
use crate::transport::rdma::{Need, Rdma};
use crate::transport::shm::RingChannel;
use crate::transport::socket::Stream;
use crate::transport::{Channel, receive_all};
use crate::{Error, RegionMut, Result, Transport};

/// A stripe costs a round trip, which is a few percent of the time for this much.
const MIN_STRIPE: usize = 4 << 20;

#[derive(Default)]
struct Progress {
    claimed: usize,
    landed: usize,
    /// Whether RDMA has yet to be tried.
    pulling: bool,
    /// Whether a device may have written bytes that do not count as landed.
    touched: bool,
}

/// A selection of a value, and how many of its first bytes are left out.
type Origin<'a> = (ObjectId, &'a Selection, usize);

pub(crate) struct StreamRead<'a> {
    source: &'a SourceBatch<'a>,
    remote: &'a Arc<Remote>,
    /// What each range of `into` is.
    values: Vec<(Origin<'a>, Range<usize>)>,
    into: ScatterList<RegionMut>,
    progress: Mutex<Progress>,
}

impl<'a> StreamRead<'a> {
    pub fn new(source: &'a SourceBatch<'a>, remote: &'a Arc<Remote>, rdma: &Rdma) -> Self {
        let pulling = Self::pulls(source, remote, rdma);
        Self {
            source,
            remote,
            values: Vec::new(),
            into: ScatterList::default(),
            progress: Mutex::new(Progress { pulling, ..Progress::default() }),
        }
    }

    /// Whether RDMA is to be tried first.
    pub fn pulls(source: &SourceBatch, remote: &Remote, rdma: &Rdma) -> bool {
        remote.path().0 != Some(Transport::Shm)
            && rdma.need(&source.refs[0].0.source) != Need::Unwanted
    }

    pub fn add(&mut self, origin: Origin<'a>, into: &ScatterList<RegionMut>, range: Range<usize>) {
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
        let piece = |((object, selection, skip), place): &(Origin, Range<usize>)| {
            let (start, end) = (stripe.start.max(place.start), stripe.end.min(place.end));
            let first = if selection.is_range() { selection.first } else { 0 };
            Piece {
                object: *object,
                offset: skip.saturating_add(first + start - place.start) as u64,
                len: (end - start) as u64,
                selection: (!selection.is_range()).then(|| Selection::clone(selection).into()),
            }
        };
        covered.map(piece).collect()
    }

    /// Works as the `rank`th lane until no stripe is left.
    pub fn run_lane(&self, rank: usize, deadline: &Deadline) -> Result<()> {
        if self.progress.lock().pulling {
            return self.pull(false, deadline);
        }
        let lanes = self.width(self.source.context.workers.threads());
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
                        reply => return Err(self.source.denied(reply)),
                    };
                let start = stripe.start;
                let received = receive_all(
                    channel,
                    &self.into,
                    &mut stripe,
                    store_hint(self.into.len()),
                    deadline,
                );
                if stripe.start > start {
                    self.source.report.lock().nics.extend(connection.nic.clone());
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
            .call_on(rank, &self.source.context.network, deadline, lane)
            .map_err(|error| self.source.annotate("get", error))
    }

    /// Reads what RDMA can. With `to_gpu`, every target is contiguous memory of one.
    pub fn pull(&self, to_gpu: bool, deadline: &Deadline) -> Result<()> {
        let (source, remote, into) = (self.source, self.remote, &self.into);
        let mut pull = RemoteRead::new(source, into, |range| self.pieces(range));
        let result = pull.run((remote, to_gpu), deadline);
        let (landed, touched) = pull.progress();
        *self.progress.lock() = Progress { claimed: landed, landed, pulling: false, touched };
        result.map_err(|error| source.annotate("get", error))
    }

    fn follow<'c>(
        &self,
        route: ChannelChoice,
        connection: &mut Connection,
        channel: &'c mut Option<Box<dyn Channel>>,
    ) -> Result<&'c mut dyn Channel> {
        let socket = connection.link.socket().clone();
        match route {
            ChannelChoice::Unchanged => {}
            ChannelChoice::Socket { fallback } => {
                let known = &mut self.source.report.lock().fallback;
                *known = known.take().or(fallback);
                *channel = Some(Box::new(Stream::new(socket)));
            }
            ChannelChoice::Ring(id) => {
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
