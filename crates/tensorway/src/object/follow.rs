//! A get that takes its bytes from an earlier reader of the same bytes, and offers them to later ones.
//!
//! It works window by window, and offers a window only once the reader that it came from has
//! vouched for it. Whatever goes wrong with that reader, the get asks the roster for another, and
//! in the end reads from the sources. The get's last word is with the sources, as always.

use std::ops::Range;
use std::time::{Duration, Instant};

use tensorway_proto::cut::Cut;
use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::{Reply, Request};
use tensorway_proto::relay::{Digest, Entry};
use tensorway_proto::ticket::Ticket;

use super::course::{Carrier, Course, Leg};
use super::offer::Offer;
use super::open::Share;
use super::table::Object;
use crate::deadline::Deadline;
use crate::{Error, ErrorKind, Ref, Result, host, random};

/// Each reader in a chain is one window behind the one before, and each window costs two round trips.
const WINDOWS: usize = 256;
const MIN_WINDOW: usize = 1 << 20;
/// How long another reader may be silent. One that reads from the sources, and answers but gets no
/// further, has thrice as long. One that follows yet another is left to route round that by itself.
const PATIENCE: Duration = Duration::from_secs(2);
/// A reader waits for its followers for half the time that it took itself, or at least this.
const MIN_LINGER: Duration = Duration::from_millis(100);
/// Even a slow link moves this much in a millisecond.
const SLOW_LINK: usize = 32 << 10;
/// How long a reader that has finished waits for its own connections to let go of its memory.
const LET_GO: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_micros(500);

/// Whether there is enough to pass on, and any of it is on another host.
pub(super) fn pays(carrier: &Carrier) -> bool {
    let here = host::id();
    let is_far = |leg: &Leg| carrier.shares[leg.share].refs[0].0.source.host != here;
    carrier.into.len() >= MIN_WINDOW && carrier.legs.iter().any(is_far)
}

fn digest(legs: &[Leg]) -> Digest {
    Digest::of(legs.iter().map(|leg| (leg.object, &leg.cut)))
}

pub(super) fn relay(carrier: &Carrier, deadline: &Deadline) -> Result<()> {
    // A chain reads one source after another. Those of other bytes are to start on other sources.
    let Course { legs, into } = &carrier.rotated(digest(carrier.legs).choose(carrier.legs.len()));
    relay_in_order(&Carrier { legs, into, ..*carrier }, deadline)
}

fn relay_in_order(carrier: &Carrier, deadline: &Deadline) -> Result<()> {
    let Carrier { parts, shares, legs, into, .. } = *carrier;
    let (id, offer, started) = (ObjectId(random::bytes()), Offer::default(), Instant::now());
    let label = Some(format!("relay of {}", shares[legs[0].share].refs[0]));
    let (source, nbytes) = (parts.contact()?.clone(), into.len() as u64);
    let member = Ticket { source, object: id, nbytes, label: label.clone() };
    let entry = Entry { object: legs[0].object, digest: digest(legs), member, gone: None };
    let options = crate::PutOptions { label, ..Default::default() };
    parts.objects.insert(id, Object::offered(into.read_only(), offer.clone()), options);

    let mut relay = Relay { carrier, deadline, entry, offer, has: 0 };
    let result = relay.run();
    if result.is_ok() {
        let _ = relay.enter(Some(id), &relay.briefly(PATIENCE));
        let until =
            Instant::now() + (started.elapsed() / 2).max(MIN_LINGER).min(deadline.left() / 2);
        let patience = relay.patience();
        while relay.offer.is_needed(patience) && Instant::now() < until && deadline.check().is_ok()
        {
            std::thread::sleep(NAP);
        }
    }
    // The caller may free its memory on return. Our own threads let go of it within moments.
    parts.objects.release(id);
    relay.offer.close();
    let closed = Instant::now();
    while relay.offer.is_shared() {
        // A connection looks at the offer before each send, so one that is late sends nothing more.
        if closed.elapsed() >= LET_GO {
            log::debug!("a connection still refers to the bytes of a relay that has ended");
            break;
        }
        std::thread::sleep(NAP);
    }
    result
}

struct Relay<'a> {
    carrier: &'a Carrier<'a>,
    deadline: &'a Deadline,
    entry: Entry,
    offer: Offer,
    /// How many of the first bytes are in place and vouched for.
    has: usize,
}

impl Relay<'_> {
    fn run(&mut self) -> Result<()> {
        let (len, mut gone) = (self.carrier.into.len(), None);
        while self.has < len
            && let Some(other) = self.enter(gone, self.deadline)?
        {
            self.offer.set_second_hand(true);
            let share = Share::new(self.carrier.parts, &other)?;
            let (started, result) = (self.deadline.elapsed(), self.follow(&share));
            let times = (self.deadline.elapsed() - started, Duration::ZERO);
            share.record(self.carrier.parts, times, result.as_ref().err());
            match result {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Err(error) if self.deadline.left().is_zero() => return Err(error),
                Err(error) => log::info!("routing round another reader: {error}"),
            }
            gone = Some(other.0.object);
        }
        self.offer.set_second_hand(false);
        while self.has < len {
            let window = self.window(len);
            self.carrier.count(window.clone());
            self.carrier.carry(window.clone(), self.deadline)?;
            self.advance(window.end);
        }
        Ok(())
    }

    /// Tells the roster who is `gone`, and gives the reader to follow.
    fn enter(&self, gone: Option<ObjectId>, deadline: &Deadline) -> Result<Option<Ref>> {
        let Carrier { parts, shares, legs, .. } = *self.carrier;
        let (keeper, entry) = (&shares[legs[0].share], Entry { gone, ..self.entry.clone() });
        let reply = match &keeper.remote {
            Some(remote) => keeper.ask(remote, &Request::Enter(entry.into()), parts, deadline),
            None => Ok(parts.objects.enter(entry).map_or_else(Reply::Released, Reply::Follow)),
        };
        let other = reply.and_then(|reply| match reply {
            Reply::Follow(other) => Ok(other.map(Ref)),
            reply => Err(keeper.denied(reply)),
        });
        other.map_err(|error| keeper.blame("get", error))
    }

    fn follow(&mut self, share: &Share) -> Result<()> {
        let Carrier { parts, into, touched, .. } = *self.carrier;
        let (object, len) = (share.refs[0].0.object, into.len());
        let legs = &[Leg { share: 0, object, bytes: None, cut: Cut::range(0, len), place: 0..len }];
        let carrier = Carrier { parts, shares: std::slice::from_ref(share), legs, into, touched };
        let (mut landed, mut slowest, mut moved) = (self.has, Duration::ZERO, Instant::now());
        loop {
            let patience = self.patience().max(4 * slowest);
            let (ready, behind) =
                self.ask(share, landed).map_err(|error| share.blame("get", error))?;
            self.advance(landed);
            if landed == len {
                return Ok(());
            }
            if ready > landed {
                let (window, started) = (self.window(ready.min(len)), Instant::now());
                carrier.carry(window.clone(), &self.briefly(patience))?;
                carrier.count(window.clone());
                (landed, slowest, moved) =
                    (window.end, slowest.max(started.elapsed()), Instant::now());
            } else if behind {
                moved = Instant::now();
            } else if moved.elapsed() > 3 * patience {
                let stalled = Error::new(ErrorKind::Deadline, "that reader gets no further");
                return Err(share.blame("get", stalled));
            }
        }
    }

    /// How much the other reader has, and whether it is waiting for yet another. Its answer also
    /// vouches for what has been read from it.
    fn ask(&self, share: &Share, has: usize) -> Result<(usize, bool)> {
        let remote =
            share.remote.as_ref().ok_or_else(|| Error::protocol("this reader to follow"))?;
        let (object, follower) = (share.refs[0].0.object, self.entry.member.object);
        // What has landed is offered only after the answer, so that must not wait for more.
        let request = Request::Await { object, follower, has: has as u64, wait: has == self.has };
        let deadline = self.briefly(PATIENCE);
        deadline.check()?;
        match share.ask(remote, &request, self.carrier.parts, &deadline)? {
            Reply::Ready(ready) => Ok((ready as usize, false)),
            Reply::Behind(ready) => Ok((ready as usize, true)),
            reply => Err(share.denied(reply)),
        }
    }

    fn window_size(&self) -> usize {
        (self.carrier.into.len() / WINDOWS).max(MIN_WINDOW)
    }

    fn window(&self, ready: usize) -> Range<usize> {
        self.has..ready.min(self.has + self.window_size())
    }

    /// How long a window may take.
    fn patience(&self) -> Duration {
        PATIENCE.max(Duration::from_millis((self.window_size() / SLOW_LINK) as u64))
    }

    fn advance(&mut self, has: usize) {
        if has > self.has {
            self.has = has;
            self.offer.advance(has);
        }
    }

    fn briefly(&self, time: Duration) -> Deadline {
        self.deadline.within(time)
    }
}
