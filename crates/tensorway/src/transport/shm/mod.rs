//! The channel through a ring in shared memory: the sender copies in while the receiver copies
//! out. An end sleeps on the connection's socket, so it wakes at once if the other dies.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::{self, RecvFlags, SendFlags};
use tensorway_proto::message::{DOORBELL, FileId};
use tensorway_sys::copy::StoreHint;
use tensorway_sys::fork::Fd;
use tensorway_sys::mapping::{HUGE_PAGE, SharedFile};
use tensorway_sys::region::{Span, SpanMut};
use tensorway_sys::ring::{End, Ring};
use tensorway_sys::sync::Mutex;

use super::{Channel, Direction, Interest};
use crate::link::arrived;
use crate::memory::{Cache, MIN_RETENTION, ScatterList, Trimmer, new_file_id, note_file_dropped};
use crate::runtime::descriptors;
use crate::{Error, ErrorKind, Region, RegionMut, Result};

/// One huge page, in slots of about 256 KiB.
const RING_LEN: usize = HUGE_PAGE;
pub(crate) const SLOTS: usize = 8;
/// Bounds a source's ring memory, however many peers it has.
const MAX_RINGS: usize = 16;
/// A few slots' worth: a peer that takes longer has lost its core.
const SPIN_TIME: Duration = Duration::from_micros(150);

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
pub(crate) struct RingChannel {
    ring: Ring,
    socket: Arc<Fd>,
    /// How much of the filled slot has been taken.
    taken: usize,
    tuner: HintTuner,
}

impl RingChannel {
    pub fn new(memory: RegionMut, end: End, socket: Arc<Fd>) -> Result<Self> {
        let ring = Ring::attach(memory, SLOTS, end)?;
        Ok(Self { ring, socket, taken: 0, tuner: HintTuner::default() })
    }

    /// Like [`Channel::peek`]. What is written there goes back to the sender.
    pub fn peek_mut(&mut self) -> Option<SpanMut<'_>> {
        let slot = self.ring.filled()?;
        Some(slot.slice(self.taken, slot.len().checked_sub(self.taken)?))
    }

    /// The slot of the send `back` sends ago, once the receiver has finished with it.
    pub fn returned(&mut self, back: usize) -> Option<Span<'_>> {
        self.ring.returned(back)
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
        from.read(range.start, slot.slice(0, len), self.tuner.hint());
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

    fn as_ring(&mut self) -> Option<&mut RingChannel> {
        Some(self)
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

struct RingFile {
    id: FileId,
    file: SharedFile,
}

impl Drop for RingFile {
    fn drop(&mut self) {
        note_file_dropped();
    }
}

#[derive(Default)]
struct FreeList {
    /// Each with the time when it came back, or `None` once its memory has been freed.
    idle: Vec<(RingFile, Option<Instant>)>,
    lent: usize,
}

struct Shared {
    free_list: Mutex<FreeList>,
    trimmer: Trimmer,
}

impl Shared {
    /// Closes the idle rings, and gives the bytes that each held.
    fn close(&self) -> Vec<usize> {
        let idle = std::mem::take(&mut self.free_list.lock().idle);
        idle.iter().for_each(|(ring, _)| ring.file.discard());
        idle.iter().map(|(_, since)| since.map_or(0, |_| RING_LEN)).collect()
    }
}

impl Cache for Shared {
    /// The files stay open, since closing one makes every reader map all its files anew.
    fn expire(&self, now: Instant) -> bool {
        let mut free_list = self.free_list.lock();
        for (ring, since) in &mut free_list.idle {
            if since.take_if(|since| now - *since >= MIN_RETENTION).is_some() {
                ring.file.discard();
            }
        }
        free_list.idle.iter().any(|(_, since)| since.is_some())
    }
}

impl descriptors::Idle for Shared {
    fn close_idle(&self) -> bool {
        !self.close().is_empty()
    }
}

/// A source's rings, each lent to one connection at a time.
pub(crate) struct Rings(Arc<Shared>);

impl Default for Rings {
    fn default() -> Self {
        let shared = Arc::new_cyclic(|shared: &Weak<Shared>| Shared {
            free_list: Mutex::default(),
            trimmer: Trimmer::new(shared.clone()),
        });
        descriptors::register(Arc::downgrade(&shared));
        Self(shared)
    }
}

impl Rings {
    pub fn lend(&self) -> Result<RingLease> {
        let mut free_list = self.0.free_list.lock();
        if free_list.lent >= MAX_RINGS {
            let message = format!("all {MAX_RINGS} of the source's rings are in use");
            return Err(Error::new(ErrorKind::Capacity, message));
        }
        free_list.lent += 1;
        let (idle, mut lease) =
            (free_list.idle.pop(), RingLease { ring: None, owner: self.0.clone() });
        drop(free_list);
        let (ring, warm_since) = match idle {
            Some(idle) => idle,
            None => {
                let create = || Ok(SharedFile::create("tensorway-ring", RING_LEN)?);
                (RingFile { file: descriptors::retry_with_room(create)?, id: new_file_id() }, None)
            }
        };
        if warm_since.is_none() {
            ring.file.commit(0, RING_LEN)?;
        }
        lease.ring = Some(ring);
        Ok(lease)
    }

    pub fn trim(&self) -> usize {
        self.0.close().iter().sum()
    }
}

/// A lent ring. Unless it is given back, it is never used again: its reader may still be in it.
pub(crate) struct RingLease {
    ring: Option<RingFile>,
    owner: Arc<Shared>,
}

impl RingLease {
    pub fn file(&self) -> (FileId, &SharedFile) {
        let ring = self.ring.as_ref().expect("a lease has its ring until it ends");
        (ring.id, &ring.file)
    }

    /// Call once the reader has said that it has finished.
    pub fn give_back(mut self) {
        let ring = self.ring.take().map(|ring| (ring, Some(Instant::now())));
        self.owner.free_list.lock().idle.extend(ring);
        self.owner.trimmer.wake();
    }
}

impl Drop for RingLease {
    fn drop(&mut self) {
        self.owner.free_list.lock().lent -= 1;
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
