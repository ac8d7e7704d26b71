//! The channel over a queue pair, which carries bytes one way, as sends into posted receives.
//!
//! Each end has a ring of registered slots. The receiver gives slots back as credits, so a send
//! always finds one posted. Bytes count as sent only once the other device has acknowledged them:
//! unlike a socket, a queue pair forgets what is on its way when its process leaves.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::net::{self, RecvFlags};
use tensorway_sys::copy::StoreHint;
use tensorway_sys::fork::Fd;
use tensorway_sys::region::Span;
use tensorway_sys::ring::End as Side;
use tensorway_sys::verbs::{self, Completion, Depths, QueuePair, Registered};

use super::devices::retry_with_room;
use super::fabric::End;
use super::unavailable;
use crate::link::arrived;
use crate::memory::ScatterList;
use crate::transport::{Channel, Direction, Interest};
use crate::{Error, Region, RegionMut, Result};

const SLOTS: usize = 8;
/// Credits go back this many at a time.
const CREDIT_BATCH: usize = SLOTS / 2;
pub(super) const DEPTHS: Depths = Depths { outgoing: SLOTS as u8, incoming: SLOTS as u8 };
/// An interrupt and a wake-up take several times as long as a round trip.
const SPIN_TIME: Duration = Duration::from_micros(100);

pub(super) struct QueueChannel {
    // Declared first, so that the peer finds the socket closed only after the queue pair.
    pair: QueuePair,
    socket: Arc<Fd>,
    side: Side,
    memory: RegionMut,
    registered: Registered,
    /// The lengths in the slots that are in use, and the number of the oldest of those.
    busy: VecDeque<usize>,
    oldest: usize,
    /// The sender's slots at the receiver, or those that the receiver has yet to give back.
    credits: usize,
    /// Sent bytes that have not been reported, and how many of those have been acknowledged.
    staged: usize,
    acknowledged: usize,
    /// How much of the oldest received slot has been taken.
    taken: usize,
    /// A failure is reported only after the bytes that came before it.
    failure: Option<Error>,
    port: String,
}

impl QueueChannel {
    /// Sets `len` bytes aside for an end on `port`, and posts its receives.
    pub fn new(end: End, port: &str, side: Side, len: usize, socket: Arc<Fd>) -> Result<Self> {
        let (End { pair, device, .. }, memory) = (end, verbs::unforked(len)?);
        let mut channel = Self {
            pair,
            socket,
            side,
            registered: retry_with_room(&device, len, || device.pin(memory.clone(), false))?,
            memory,
            busy: VecDeque::new(),
            oldest: 0,
            credits: if side == Side::Sender { SLOTS } else { 0 },
            staged: 0,
            acknowledged: 0,
            taken: 0,
            failure: None,
            port: port.to_owned(),
        };
        for slot in 0..SLOTS {
            channel.offer(slot)?;
        }
        Ok(channel)
    }

    fn slot_len(&self) -> usize {
        self.memory.len() / SLOTS
    }

    fn slot_start(&self, number: usize) -> usize {
        number % SLOTS * self.slot_len()
    }

    /// Posts a receive. The sender's are for credits, which have no bytes.
    fn offer(&mut self, number: usize) -> std::io::Result<()> {
        let len = if self.side == Side::Receiver { self.slot_len() } else { 0 };
        self.pair.receive(self.registered.slice(self.slot_start(number), len))
    }

    fn fail(&mut self, why: impl std::fmt::Display) {
        let port = &self.port;
        self.failure
            .get_or_insert_with(|| unavailable(format!("the RDMA link on {port} failed: {why}")));
    }

    fn check(&self) -> Result<usize> {
        self.failure.clone().map_or(Ok(0), Err)
    }

    /// Takes the work that has ended, and sends the credits that are due.
    fn pump(&mut self) {
        if self.failure.is_none()
            && let Err(error) = self.try_pump()
        {
            self.fail(error);
        }
    }

    fn try_pump(&mut self) -> std::io::Result<()> {
        while let Some(completion) = self.pair.poll()? {
            match (self.side, completion) {
                (Side::Sender, Completion::Done) => {
                    self.acknowledged += self.busy.pop_front().unwrap_or(0);
                    self.oldest += 1;
                }
                (Side::Sender, Completion::Received { word, .. }) => {
                    self.credits = self.credits.saturating_add(word as usize).min(SLOTS);
                    self.offer(0)?;
                }
                (Side::Receiver, Completion::Done) => {}
                (Side::Receiver, Completion::Received { len: 0, .. }) => {
                    return Err(std::io::Error::other("the peer sent an empty slot"));
                }
                (Side::Receiver, Completion::Received { len, .. }) => self.busy.push_back(len),
            }
        }
        if self.side == Side::Receiver && self.credits >= CREDIT_BATCH && self.pair.has_room() {
            let credits = std::mem::take(&mut self.credits);
            self.pair.send(self.registered.slice(0, 0), credits as u32)?;
        }
        Ok(())
    }

    fn has_work(&self) -> bool {
        if self.side == Side::Sender { self.acknowledged > 0 } else { !self.busy.is_empty() }
    }
}

impl Channel for QueueChannel {
    fn send(&mut self, from: &ScatterList<Region>, range: Range<usize>) -> Result<usize> {
        self.pump();
        while self.failure.is_none()
            && self.staged < range.len()
            && self.credits > 0
            && self.pair.has_room()
        {
            let start = self.slot_start(self.oldest + self.busy.len());
            let len = self.slot_len().min(range.len() - self.staged);
            let slot = self.memory.span_mut().slice(start, len);
            from.read(range.start + self.staged, slot, StoreHint::Cached);
            match self.pair.send(self.registered.slice(start, len), 0) {
                Ok(()) => self.busy.push_back(len),
                Err(error) => self.fail(error),
            }
            (self.staged, self.credits) = (self.staged + len, self.credits - 1);
        }
        let sent = self.acknowledged.min(range.len());
        (self.staged, self.acknowledged) = (self.staged - sent, self.acknowledged - sent);
        if sent > 0 { Ok(sent) } else { self.check() }
    }

    fn receive(
        &mut self,
        into: &ScatterList<RegionMut>,
        range: Range<usize>,
        hint: StoreHint,
    ) -> Result<usize> {
        let Some(arrived) = self.peek() else { return self.check() };
        let len = arrived.len().min(range.len());
        into.write(range.start, arrived.slice(0, len), hint);
        self.skip(len);
        Ok(len)
    }

    fn peek(&mut self) -> Option<Span<'_>> {
        if self.busy.is_empty() {
            self.pump();
        }
        let left = self.busy.front()? - self.taken;
        Some(self.memory.span().slice(self.slot_start(self.oldest) + self.taken, left))
    }

    fn skip(&mut self, len: usize) {
        self.taken += len;
        if self.busy.front().is_some_and(|&filled| self.taken >= filled) {
            self.busy.pop_front();
            if let Err(error) = self.offer(self.oldest) {
                self.fail(error);
            }
            (self.taken, self.oldest, self.credits) = (0, self.oldest + 1, self.credits + 1);
            self.pump();
        }
    }

    fn spin_time(&self) -> Duration {
        SPIN_TIME
    }

    fn prepare_to_sleep(&mut self, _: Direction) -> Result<Vec<Interest<'_>>> {
        // The socket first: whatever the peer sent before it closed that has then arrived.
        let heard =
            arrived(net::recv(&*self.socket, &mut [0; 1], RecvFlags::empty()).map(|(len, _)| len));
        let (credits, armed) = (self.credits, self.pair.arm());
        self.pump();
        match (heard, armed) {
            (Ok(0), Ok(())) => {}
            (Ok(0), Err(error)) => self.fail(error),
            (Ok(_), _) => self.failure = Some(Error::protocol("bytes beside its queue pair")),
            (Err(closed), _) => {
                // A peer that has all that it needs may leave before its acknowledgement is here.
                (self.failure, self.acknowledged) = (Some(closed), self.staged);
            }
        }
        if self.has_work() || self.credits > credits {
            return Ok(Vec::new());
        }
        self.check()?;
        let fds = self.pair.events().into_iter().chain([&*self.socket]);
        Ok(fds.map(|fd| (fd.as_fd(), PollFlags::IN)).collect())
    }
}
