//! The channel through a ring in shared memory: the sender copies in while the receiver copies
//! out. An end sleeps on the connection's socket, so it wakes at once if the other dies.

mod rings;

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::{self, RecvFlags, SendFlags};
use tensorway_proto::message::{DOORBELL, FileId};
use tensorway_sys::copy::{StoreHint, copy};
use tensorway_sys::fork::Fd;
use tensorway_sys::mapping::{self, SharedFile};
use tensorway_sys::region::{Span, SpanMut};
use tensorway_sys::ring::{End, Ring};
use tensorway_sys::sync::Mutex;

use rings::{RING_LEN, RingLease, Rings};

use super::*;
use crate::link::{Link, arrived};
use crate::memory::{MappedFiles, ScatterList};
use crate::{Error, Region, RegionMut, Result};

/// A few slots' worth: a peer that takes longer has lost its core.
const SPIN_TIME: Duration = Duration::from_micros(150);

/// Fetching this much of the next slot takes about as long as the wait for a reply does.
const MAX_PREFETCH: usize = 2048;

/// The transport between processes of one host.
#[derive(Default)]
pub(crate) struct Shm(Rings);

impl Shm {
    fn make_ring(&self, link: &mut Link, usage: Usage) -> Result<Opened> {
        let mut attach = |file: &SharedFile| {
            let channel = RingChannel::new(file.bytes().clone(), End::Sender, link)?;
            link.attach(file.writable()?);
            Result::<_>::Ok(channel)
        };
        if let Usage::Group { neighbours, .. } = usage {
            let file = SharedFile::create("tensorway-channel", channel_len(neighbours))?;
            file.commit(0, channel_len(neighbours))?;
            return Ok(Opened { channel: Box::new(attach(&file)?), token: None, nic: None });
        }
        let lease = self.0.lend()?;
        let (FileId(id), file) = lease.file();
        let channel = attach(file)?;
        Ok(Opened {
            channel: Box::new(RingChannel { lease: Some(lease), ..channel }),
            token: Some(id),
            nic: None,
        })
    }
}

impl Transport for Shm {
    fn kind(&self) -> TransportKind {
        TransportKind::Shm
    }

    fn open(&self, link: &mut Link, usage: Usage, _: bool) -> Result<Option<Opened>, PathError> {
        let ring = link.is_local().then(|| self.make_ring(link, usage)).transpose();
        ring.map_err(|error| PathError::Unusable(error.during("no ring to be had")))
    }

    /// A ring with a token will be offered again, so it stays mapped.
    fn accept(
        &self,
        token: Option<u64>,
        link: &mut Link,
        _: &mut TransportState,
        mapped: &Mutex<MappedFiles>,
    ) -> Result<Box<dyn Channel>> {
        let (file, id, rings) = (link.take_file(), token.map(FileId), &mut mapped.lock().writable);
        let memory = match id.and_then(|id| rings.get(&id)) {
            Some(memory) => memory.clone(),
            None => mapping::map_writable(&file?)?,
        };
        rings.extend(id.map(|id| (id, memory.clone())));
        Ok(Box::new(RingChannel::new(memory, End::Receiver, link)?))
    }

    fn trim(&self) -> usize {
        self.0.trim()
    }
}

/// Finds out how best to write into the ring by timing both ways. Which one wins depends on the
/// CPU, and on whether the cores of the two ends share a cache just now.
#[derive(Default)]
struct HintTuner {
    /// What the latest lap took each way, in the order of [`Self::HINTS`].
    times: [Duration; 2],
    current: usize,
    laps: usize,
    started: Option<Instant>,
    sent: usize,
}

impl HintTuner {
    const HINTS: [StoreHint; 2] = [StoreHint::Cached, StoreHint::Streaming];
    /// Twice round the ring, so that a lap also shows what a way costs the receiver.
    const LAP: usize = 2 * RING_LEN;
    /// The slower hint is timed again after this many laps.
    const RETRY_EVERY: usize = 16;

    fn hint(&self) -> StoreHint {
        Self::HINTS[self.current]
    }

    fn note_sent(&mut self, len: usize, now: Instant) {
        let Some(started) = self.started else { return self.started = Some(now) };
        self.sent += len;
        if self.sent >= Self::LAP {
            self.times[self.current] = now - started;
            self.laps += 1;
            let is_retry = self.laps.is_multiple_of(Self::RETRY_EVERY);
            self.current = usize::from((self.times[1] < self.times[0]) != is_retry);
            (self.started, self.sent) = (Some(now), 0);
        }
    }

    /// The time until the next send says nothing about either way.
    fn pause(&mut self) {
        (self.started, self.sent) = (None, 0);
    }
}

/// One end of a ring, which carries bytes one way.
struct RingChannel {
    ring: Ring,
    socket: Arc<Fd>,
    /// How much of the filled slot has been taken.
    taken: usize,
    tuner: HintTuner,
    lease: Option<RingLease>,
}

impl RingChannel {
    fn new(memory: RegionMut, end: End, link: &Link) -> Result<Self> {
        let ring = Ring::attach(memory, SLOTS, end)?;
        Ok(Self {
            ring,
            socket: link.lend_socket(),
            lease: None,
            taken: 0,
            tuner: HintTuner::default(),
        })
    }

    fn wake_peer(&self) {
        if self.ring.take_sleeper() {
            // A full socket wakes the peer anyway, and a dead peer shows when we next sleep.
            let _ = net::send(&*self.socket, &DOORBELL, SendFlags::NOSIGNAL);
        }
    }
}

impl Channel for RingChannel {
    fn send(&mut self, from: &ScatterList<Region>, range: Range<usize>) -> Result<usize> {
        let Some(slot) = self.ring.vacant() else { return Ok(0) };
        let len = slot.len().min(range.len());
        // What is best for a long run of slots is not best for one, which the receiver awaits.
        let is_bulk = len < range.len() || self.tuner.started.is_some();
        let hint = if is_bulk { self.tuner.hint() } else { StoreHint::Shared };
        from.read(range.start, slot.slice(0, len), hint);
        self.ring.publish(len);
        self.wake_peer();
        if len < range.len() {
            self.tuner.note_sent(len, Instant::now());
        } else {
            self.tuner.pause();
        }
        Ok(len)
    }

    fn receive(
        &mut self,
        into: &ScatterList<RegionMut>,
        range: Range<usize>,
        hint: StoreHint,
    ) -> Result<usize> {
        let Some(slot) = self.ring.filled() else { return Ok(0) };
        let left = slot.len().checked_sub(self.taken).filter(|&left| left > 0);
        let left = left.ok_or_else(|| Error::protocol("an empty slot"))?;
        let len = left.min(range.len());
        into.write(range.start, *slot.slice(self.taken, len), hint);
        self.skip(len);
        Ok(len)
    }

    fn peek(&mut self) -> Option<Span<'_>> {
        self.peek_mut().map(|rest| *rest)
    }

    fn slots(&mut self) -> Option<&mut dyn Slots> {
        Some(self)
    }

    fn finish(self: Box<Self>) {
        self.lease.into_iter().for_each(RingLease::give_back);
    }

    fn skip(&mut self, len: usize) {
        self.taken += len;
        if self.ring.filled().is_some_and(|slot| self.taken >= slot.len()) {
            self.taken = 0;
            self.ring.consume();
            self.wake_peer();
        }
    }

    fn spin_time(&self) -> Duration {
        SPIN_TIME
    }

    fn prepare_to_sleep(&mut self, _: Direction) -> Result<Vec<Interest<'_>>> {
        // While an end waits for the ring, the other sends nothing but doorbells.
        let mut doorbells = [0; 16 * DOORBELL.len()];
        let drained = arrived(
            net::recv(&*self.socket, &mut doorbells, RecvFlags::empty()).map(|(len, _)| len),
        );
        if !self.ring.prepare_to_sleep() {
            return Ok(Vec::new());
        }
        drained.map(|_| vec![(self.socket.as_fd(), PollFlags::IN)])
    }
}

impl Slots for RingChannel {
    fn peek_mut(&mut self) -> Option<SpanMut<'_>> {
        let slot = self.ring.filled()?;
        Some(slot.slice(self.taken, slot.len().checked_sub(self.taken)?))
    }

    fn send_whole(&mut self, [first, second]: [Span<'_>; 2]) -> bool {
        let len = first.len() + second.len();
        let Some(slot) = self.ring.vacant().filter(|slot| slot.len() >= len) else { return false };
        copy(slot.slice(0, first.len()), first, StoreHint::Cached);
        copy(slot.slice(first.len(), second.len()), second, StoreHint::Shared);
        self.ring.publish(len);
        self.wake_peer();
        self.ring.prefetch_vacant(len.min(MAX_PREFETCH));
        true
    }

    fn returned(&mut self, back: usize) -> Option<Span<'_>> {
        self.ring.returned(back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_is_written_the_faster_way_and_follows_a_change() {
        let (mut tuner, mut now) = (HintTuner::default(), Instant::now());
        for faster in [StoreHint::Streaming, StoreHint::Cached, StoreHint::Streaming] {
            let mut lap = || {
                let won = tuner.hint() == faster;
                now += Duration::from_micros(if won { 300 } else { 500 });
                tuner.note_sent(HintTuner::LAP, now);
                won
            };
            let wins = (0..10 * HintTuner::RETRY_EVERY).filter(|_| lap()).count();
            assert!(wins >= 8 * HintTuner::RETRY_EVERY, "{faster:?} had only {wins} laps");
        }
    }
}
