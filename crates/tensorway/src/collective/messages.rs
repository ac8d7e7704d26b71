//! Tagged messages between two ranks.
//!
//! A small message goes at once, and waits at the receiver if nobody has asked for it yet. A large
//! one is only offered, and follows when it has somewhere to land. So bytes on a channel can always
//! be taken off it, and no message holds up another. A message that has not been matched can fail
//! without harm to the channel, and so without breaking the group.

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
    /// Whether the channel may have taken some of the bytes, even if it has sent none.
    has_begun: bool,
    feed: Feed,
    job: Option<Job>,
}

impl Outgoing {
    fn new(envelope: Envelope, payload: &Chain<Region>, job: Option<Job>) -> Self {
        let mut bytes = Chain::of([write_note(&envelope).to_vec().into()]);
        bytes.push_range(payload, 0..payload.len());
        // The receiver of an accepted message is already waiting for these bytes.
        let has_begun = matches!(envelope, Envelope::Data { .. });
        Self { bytes, sent: 0, has_begun, feed: Feed::default(), job }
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
        let Some(outlet) = mesh.message_outlet(to)? else { return Ok(0) };
        let more = outlet.send(bytes, rest)?;
        self.has_begun |= more > 0 || !outlet.is_ring();
        self.sent += more;
        Ok(more)
    }

    fn into_job(self) -> Option<Job> {
        self.job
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
    /// The calls that have not ended, and the envelopes of no call that have yet to be sent.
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
        self.unfinished += 1;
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
        self.post(self.wanted.len(), Wanted { from, message, sink: Sink::default(), job })
    }

    /// Puts a receive at `index` among those that wait, and gives it any message that is here.
    fn post(&mut self, index: usize, wanted: Wanted) -> Result<(), Trouble> {
        let found = self.arrivals.iter().position(|arrival| wanted.matches(arrival));
        self.wanted.insert(index, wanted);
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
                self.unfinished += 1;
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

    /// Takes out the calls that `is_due` picks, unless they have been matched.
    pub fn withdraw(&mut self, is_due: impl Fn(&Job) -> bool) -> Vec<(Option<Rank>, Job)> {
        let receives = take_where(&mut self.wanted, |wanted| is_due(&wanted.job));
        let mut jobs: Vec<_> =
            receives.into_iter().map(|wanted| (wanted.from, wanted.job)).collect();
        for (&rank, peer) in &mut self.peers {
            let is_unsent =
                |each: &Outgoing| !each.has_begun && each.job.as_ref().is_some_and(&is_due);
            let unsent = take_where(&mut peer.outgoing, is_unsent);
            jobs.extend(unsent.into_iter().filter_map(|each| Some((Some(rank), each.into_job()?))));
            for (id, (_, job)) in peer.offered.extract_if(|_, (_, job)| is_due(job)) {
                peer.outgoing.push_back(Outgoing::new(
                    Envelope::Withdraw { id },
                    &Chain::default(),
                    None,
                ));
                self.unfinished += 1;
                jobs.push((Some(rank), job));
            }
        }
        self.unfinished -= jobs.len();
        jobs
    }

    /// Fails the sends to a rank that has gone. Once it `is_drained` of all that it sent, this also
    /// fails the receives from it.
    pub fn lose(&mut self, rank: Rank, is_drained: bool, error: &Error) {
        let peer = self.peers.entry(rank).or_default();
        let mut jobs: Vec<_> = peer.outgoing.drain(..).map(Outgoing::into_job).collect();
        jobs.extend(peer.offered.drain().map(|(_, (_, job))| Some(job)));
        if is_drained {
            let mut receives = take_where(&mut self.wanted, |wanted| wanted.from == Some(rank));
            receives.extend(peer.accepted.drain().map(|(_, wanted)| wanted));
            if let Some((Landing::Straight(wanted), _)) = peer.landing.take() {
                receives.push_back(wanted);
            }
            jobs.extend(receives.into_iter().map(|wanted| Some(wanted.job)));
        }
        self.unfinished -= jobs.len();
        jobs.into_iter().flatten().for_each(|job| job.fail(error.clone()));
    }

    /// Fails the receives from any rank, once no other rank is left.
    pub fn lose_all(&mut self, error: &Error) {
        for Wanted { job, .. } in take_where(&mut self.wanted, |wanted| wanted.from.is_none()) {
            self.unfinished -= 1;
            job.fail(error.clone());
        }
    }

    /// Does what can be done without waiting, and says whether there was anything.
    pub fn step(&mut self, mesh: &mut Mesh) -> Result<bool, Trouble> {
        let mut moved = false;
        for (&rank, peer) in &mut self.peers {
            let Some(outgoing) = peer.outgoing.front_mut() else { continue };
            moved |= outgoing.send(rank, mesh)? > 0;
            if outgoing.sent == outgoing.bytes.len() {
                self.unfinished -= 1;
                if let Some(job) = peer.outgoing.pop_front().and_then(Outgoing::into_job) {
                    job.succeed(None);
                }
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
                // An offer may have been withdrawn while its acceptance was on the way.
                let Some((bytes, job)) = peer.offered.remove(&id) else { return Ok(()) };
                peer.outgoing.push_back(Outgoing::new(Envelope::Data { id }, &bytes, Some(job)));
            }
            Envelope::Data { id } => {
                let wanted = peer.accepted.remove(&id).ok_or_else(unknown)?;
                wanted.job.touch();
                peer.landing = Some((Landing::Straight(wanted), 0));
            }
            Envelope::Withdraw { id } => match peer.accepted.remove(&id) {
                Some(wanted) => self.post(0, wanted)?,
                None => self.arrivals.retain(|arrival| {
                    arrival.from != from
                        || !matches!(arrival.contents, Contents::Offered(it) if it == id)
                }),
            },
        }
        Ok(())
    }
}

impl Wanted {
    fn matches(&self, arrival: &Arrival) -> bool {
        self.message.tag == arrival.tag && self.from.is_none_or(|from| from == arrival.from)
    }
}

fn take_where<T>(queue: &mut VecDeque<T>, is_taken: impl Fn(&T) -> bool) -> VecDeque<T> {
    let taken;
    (taken, *queue) = std::mem::take(queue).into_iter().partition(is_taken);
    taken
}
