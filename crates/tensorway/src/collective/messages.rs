//! Tagged messages between two ranks.
//!
//! A small message goes at once, and waits at the receiver if nobody has asked for it yet. A large
//! one is only offered, and follows when it has somewhere to land. So bytes on a channel can always
//! be taken off it, and no message holds up another.

use std::collections::{BTreeMap, HashMap, VecDeque};

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::call::{Envelope, Summary, read_note, write_note};
use tensorway_proto::collective::notice::Lane;
use tensorway_sys::copy::{Stores, fence};

use super::mesh::Mesh;
use super::operation::{Message, unfit};
use super::pipe::{Pipe, Staging, Trouble};
use super::staging::{Sink, Wake};
use super::work::Job;
use crate::memory::{Chain, Feed, stores_for};
use crate::{Error, Region, RegionMut};

/// Holding and copying this much costs about as much as the round trip that it saves.
const MAX_WHOLE: usize = 64 << 10;

struct Outgoing {
    bytes: Chain<Region>,
    sent: usize,
    feed: Feed,
    job: Option<Job>,
}

impl Outgoing {
    fn new(envelope: Envelope, payload: &Chain<Region>, job: Option<Job>) -> Self {
        let mut bytes = Chain::of([write_note(&envelope).to_vec().into()]);
        bytes.push_range(payload, 0..payload.len());
        Self { bytes, sent: 0, feed: Feed::default(), job }
    }

    /// Sends some more, and says how much.
    fn send(&mut self, to: Rank, mesh: &mut Mesh) -> Result<usize, Trouble> {
        let (mut bytes, mut rest) = (&self.bytes, self.sent..self.bytes.len());
        if bytes.is_on_device() {
            if !self.feed.poll(bytes, rest.clone(), mesh.waker())? {
                return Ok(0);
            }
            (bytes, rest) = self.feed.ready(rest);
        }
        let more = mesh.outlet(Lane::Messages, to)?.send(bytes, rest)?;
        self.sent += more;
        Ok(more)
    }
}

/// A receive that the program has asked for.
struct Wanted {
    from: Option<Rank>,
    message: Message<RegionMut>,
    /// Ahead of the job, so that no device is writing when that fails.
    sink: Sink,
    job: Job,
}

/// A message that is here, or on offer.
struct Arrival {
    from: Rank,
    tag: i64,
    summary: Summary,
    contents: Contents,
}

enum Contents {
    Here(Staging),
    Offered(u64),
}

/// What the bytes that follow an envelope are for.
enum Landing {
    Held(Arrival),
    Straight(Wanted),
}

#[derive(Default)]
struct Peer {
    outgoing: VecDeque<Outgoing>,
    offered: HashMap<u64, (Chain<Region>, Job)>,
    accepted: HashMap<u64, Wanted>,
    /// With the bytes that have landed.
    landing: Option<(Landing, usize)>,
}

impl Peer {
    fn jobs(&self) -> impl Iterator<Item = &Job> {
        let landing = self.landing.iter().filter_map(|(landing, _)| match landing {
            Landing::Straight(wanted) => Some(wanted),
            Landing::Held(_) => None,
        });
        let sending = self.outgoing.iter().filter_map(|outgoing| outgoing.job.as_ref());
        let receiving = self.accepted.values().chain(landing).map(|wanted| &wanted.job);
        sending.chain(self.offered.values().map(|(_, job)| job)).chain(receiving)
    }
}

pub(super) struct Messages {
    me: Rank,
    peers: BTreeMap<Rank, Peer>,
    wanted: VecDeque<Wanted>,
    arrivals: VecDeque<Arrival>,
    /// Messages that are here, and on their way to a device.
    settling: Vec<(Wanted, Rank)>,
    offers_made: u64,
    unfinished: usize,
}

impl Messages {
    pub fn new(me: Rank) -> Self {
        let (peers, wanted, arrivals, settling) = Default::default();
        Self { me, peers, wanted, arrivals, settling, offers_made: 0, unfinished: 0 }
    }

    pub fn is_busy(&self) -> bool {
        self.unfinished > 0
    }

    /// Every unfinished call, with the rank that it needs unless any will do.
    pub fn jobs(&self) -> impl Iterator<Item = (Option<Rank>, &Job)> {
        let matched = self
            .peers
            .iter()
            .flat_map(|(&rank, peer)| peer.jobs().map(move |job| (Some(rank), job)));
        let settling = self.settling.iter().map(|(wanted, _)| (Some(self.me), &wanted.job));
        matched.chain(settling).chain(self.wanted.iter().map(|wanted| (wanted.from, &wanted.job)))
    }

    pub fn send(&mut self, to: Rank, Message { tag, summary, bytes }: Message<Region>, job: Job) {
        self.unfinished += 1;
        let peer = self.peers.entry(to).or_default();
        if bytes.len() <= MAX_WHOLE {
            let whole = Envelope::Whole { tag, summary, len: bytes.len() as u64 };
            return peer.outgoing.push_back(Outgoing::new(whole, &bytes, Some(job)));
        }
        self.offers_made += 1;
        let offer = Envelope::Offer { tag, summary, id: self.offers_made };
        peer.outgoing.push_back(Outgoing::new(offer, &Chain::default(), None));
        peer.offered.insert(self.offers_made, (bytes, job));
    }

    pub fn receive(
        &mut self,
        from: Option<Rank>,
        message: Message<RegionMut>,
        job: Job,
    ) -> Result<(), Trouble> {
        self.unfinished += 1;
        let wanted = Wanted { from, message, sink: Sink::default(), job };
        let found = self.arrivals.iter().position(|arrival| wanted.matches(arrival));
        self.wanted.push_back(wanted);
        match found.and_then(|index| self.arrivals.remove(index)) {
            Some(arrival) => self.deliver(arrival),
            None => Ok(()),
        }
    }

    /// Gives a message to the oldest receive that matches, or keeps it.
    fn deliver(&mut self, arrival: Arrival) -> Result<(), Trouble> {
        let Some(index) = self.wanted.iter().position(|wanted| wanted.matches(&arrival)) else {
            self.arrivals.push_back(arrival);
            return Ok(());
        };
        let (Arrival { from, tag, summary, contents }, message) =
            (arrival, &self.wanted[index].message);
        let fits =
            !matches!(&contents, Contents::Here(held) if held.bytes.len() != message.bytes.len());
        if summary != message.summary || !fits {
            return Err(unfit(format!(
                "{from} called send({summary}, tag={tag}), but {} called recv({}, tag={tag})",
                self.me, message.summary
            ))
            .into());
        }
        let Some(mut wanted) = self.wanted.remove(index) else { return Ok(()) };
        match contents {
            Contents::Here(held) if wanted.message.bytes.is_on_device() => {
                wanted.job.touch();
                wanted.sink.write(&wanted.message.bytes, held.bytes.span());
                self.settling.push((wanted, from));
            }
            Contents::Here(held) => {
                wanted.message.bytes.write(0, held.bytes.span(), Stores::Cached);
                self.finish(wanted, from);
            }
            Contents::Offered(id) => {
                let peer = self.peers.entry(from).or_default();
                peer.outgoing.push_back(Outgoing::new(
                    Envelope::Accept { id },
                    &Chain::default(),
                    None,
                ));
                wanted.job.touch();
                peer.accepted.insert(id, wanted);
            }
        }
        Ok(())
    }

    fn finish(&mut self, Wanted { message, job, .. }: Wanted, from: Rank) {
        drop(message);
        self.unfinished -= 1;
        job.succeed(Some(from));
    }

    /// Does what can be done without waiting, and says whether there was anything.
    pub fn step(&mut self, mesh: &mut Mesh) -> Result<bool, Trouble> {
        let mut moved = false;
        for (&rank, peer) in &mut self.peers {
            let Some(outgoing) = peer.outgoing.front_mut() else { continue };
            moved |= outgoing.send(rank, mesh)? > 0;
            if outgoing.sent == outgoing.bytes.len()
                && let Some(job) = peer.outgoing.pop_front().and_then(|outgoing| outgoing.job)
            {
                self.unfinished -= 1;
                job.succeed(None);
            }
        }
        let wake = mesh.waker();
        for (rank, inlet) in mesh.inlets(Lane::Messages) {
            // A rank that has said all that it had to say may leave.
            if !self.is_busy() || inlet.has_ended() && !self.needs(rank) {
                continue;
            }
            match self.listen(rank, inlet, &wake) {
                Ok(heard) => moved |= heard,
                Err(Trouble::Link(..)) if !self.needs(rank) => {}
                Err(trouble) => return Err(trouble),
            }
        }
        for index in (0..self.settling.len()).rev() {
            if self.settling[index].0.sink.settle(wake.clone())? {
                let (wanted, from) = self.settling.remove(index);
                self.finish(wanted, from);
                moved = true;
            }
        }
        Ok(moved)
    }

    fn needs(&self, rank: Rank) -> bool {
        self.jobs().any(|(needed, _)| needed == Some(rank))
    }

    fn listen(&mut self, from: Rank, inlet: &mut Pipe, wake: &impl Wake) -> Result<bool, Trouble> {
        let peer = self.peers.entry(from).or_default();
        let Some((landing, landed)) = &mut peer.landing else {
            let Some(note) = inlet.receive_note()? else { return Ok(false) };
            return self.open(from, read_note(&note).map_err(Error::from)?).map(|()| true);
        };
        let (target, sink) = match landing {
            Landing::Straight(Wanted { message, sink, .. }) => (&message.bytes, Some(sink)),
            Landing::Held(Arrival { contents: Contents::Here(held), .. }) => (&held.target, None),
            Landing::Held(_) => (&Chain::default(), None),
        };
        let is_on_device = target.is_on_device();
        if *landed < target.len() {
            let more = match sink.filter(|_| is_on_device) {
                Some(sink) => sink.receive((target, *landed), inlet, wake.clone())?,
                None => inlet.receive(target, *landed..target.len(), stores_for(target.len()))?,
            };
            fence();
            *landed += more;
            if *landed < target.len() {
                return Ok(more > 0);
            }
        }
        match peer.landing.take() {
            Some((Landing::Straight(wanted), _)) if is_on_device => {
                self.settling.push((wanted, from));
            }
            Some((Landing::Straight(wanted), _)) => self.finish(wanted, from),
            Some((Landing::Held(arrival), _)) => self.deliver(arrival)?,
            None => {}
        }
        Ok(true)
    }

    fn open(&mut self, from: Rank, envelope: Envelope) -> Result<(), Trouble> {
        let peer = self.peers.entry(from).or_default();
        let unknown = || Error::protocol("an envelope that answers nothing");
        match envelope {
            Envelope::Whole { len, .. } if len > MAX_WHOLE as u64 => {
                return Err(Error::protocol("a large message that was not asked for").into());
            }
            Envelope::Whole { tag, summary, len } => {
                let contents = Contents::Here(Staging::new(len as usize));
                peer.landing = Some((Landing::Held(Arrival { from, tag, summary, contents }), 0));
            }
            Envelope::Offer { tag, summary, id } => {
                self.deliver(Arrival { from, tag, summary, contents: Contents::Offered(id) })?;
            }
            Envelope::Accept { id } => {
                let (bytes, job) = peer.offered.remove(&id).ok_or_else(unknown)?;
                peer.outgoing.push_back(Outgoing::new(Envelope::Data { id }, &bytes, Some(job)));
            }
            Envelope::Data { id } => {
                let wanted = peer.accepted.remove(&id).ok_or_else(unknown)?;
                peer.landing = Some((Landing::Straight(wanted), 0));
            }
        }
        Ok(())
    }
}

impl Wanted {
    fn matches(&self, arrival: &Arrival) -> bool {
        self.message.tag == arrival.tag && self.from.is_none_or(|from| from == arrival.from)
    }
}
