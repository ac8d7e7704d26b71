//! A ring of slots in shared memory, with one sender and one receiver.
//!
//! The ring never sleeps. An end that has nothing to do says so with `prepare_to_sleep`, and the
//! other learns from `take_sleeper` that it must wake it by some other means. Whatever a peer
//! writes into the ring, the spans handed out here stay within it.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use crate::region::{RegionMut, Span, SpanMut};

/// The bytes ahead of the slots.
pub const HEADER: usize = 4096;
/// Each word has two cache lines to itself, as CPUs fetch lines in pairs.
const SPACING: usize = 128;
/// The most slots that the header can describe.
pub const MAX_SLOTS: usize = HEADER / SPACING - 4;

/// Which end of a ring a process holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Fills slots.
    Sender = 0,
    /// Empties slots.
    Receiver = 1,
}

/// One end of a ring.
#[derive(Debug)]
pub struct Ring {
    memory: RegionMut,
    end: End,
    slots: u32,
    slot_len: usize,
    /// How many slots may be out with the receiver for the sender to be ready.
    allowed_out: u32,
    /// How many slots this end has filled or emptied, wrapping.
    done: u32,
    /// The other end's count when we last looked.
    other: u32,
}

impl Ring {
    /// Takes one end of the ring in `memory`, which starts as zeros, and carries on from where
    /// that end was left. `slots` is a power of two.
    pub fn attach(memory: RegionMut, slots: usize, end: End) -> io::Result<Self> {
        let slot_len =
            memory.len().saturating_sub(HEADER).checked_div(slots).unwrap_or(0) / SPACING * SPACING;
        let aligned = memory.span().as_ptr().addr().is_multiple_of(SPACING);
        if !slots.is_power_of_two()
            || slots > MAX_SLOTS
            || slot_len == 0
            || slot_len > u32::MAX as usize
            || !aligned
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "not the shape of a ring"));
        }
        let mut ring = Self {
            memory,
            end,
            slots: slots as u32,
            slot_len,
            allowed_out: slots as u32 - 1,
            done: 0,
            other: 0,
        };
        ring.done = ring.word(end as usize).load(Ordering::Acquire);
        ring.other = ring.word(1 - end as usize).load(Ordering::Acquire);
        Ok(ring)
    }

    /// Words 0 and 1 are each end's count, 2 and 3 whether it sleeps, and the rest slot lengths.
    fn word(&self, index: usize) -> &AtomicU32 {
        let bytes = self.memory.span_mut().slice(index * SPACING, size_of::<u32>());
        // SAFETY: the word is aligned and in bounds, lives as long as `self`, and both ends touch
        // it only atomically.
        unsafe { AtomicU32::from_ptr(bytes.as_mut_ptr().cast()) }
    }

    fn index(&self) -> usize {
        (self.done % self.slots) as usize
    }

    fn slot(&self) -> SpanMut<'_> {
        self.memory.span_mut().slice(HEADER + self.index() * self.slot_len, self.slot_len)
    }

    fn seems_ready(&self) -> bool {
        match self.end {
            End::Sender => self.done.wrapping_sub(self.other) <= self.allowed_out,
            End::Receiver => self.done != self.other,
        }
    }

    /// Whether this end has a slot to work on.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        if !self.seems_ready() {
            self.other = self.word(1 - self.end as usize).load(Ordering::Acquire);
        }
        self.seems_ready()
    }

    /// The sender's next slot, if one is free.
    pub fn vacant(&mut self) -> Option<SpanMut<'_>> {
        self.allowed_out = self.slots - 1;
        self.is_ready().then(|| self.slot())
    }

    /// The slot that the sender published `back` slots ago, as the receiver left it, if that has
    /// consumed it. Until the next [`Self::vacant`], this is what the sender waits for.
    pub fn returned(&mut self, back: usize) -> Option<Span<'_>> {
        assert!((1..=self.slots as usize).contains(&back), "no such slot");
        self.allowed_out = back as u32 - 1;
        let index = (self.done.wrapping_sub(back as u32) % self.slots) as usize;
        self.is_ready()
            .then(|| self.memory.span().slice(HEADER + index * self.slot_len, self.slot_len))
    }

    /// Hands the first `len` bytes of the vacant slot to the receiver.
    pub fn publish(&mut self, len: usize) {
        crate::copy::fence();
        self.word(4 + self.index()).store(len as u32, Ordering::Relaxed);
        self.advance();
    }

    /// The receiver's next slot, if one is full. It may leave an answer there.
    pub fn filled(&mut self) -> Option<SpanMut<'_>> {
        self.is_ready().then(|| {
            let len = self.word(4 + self.index()).load(Ordering::Relaxed) as usize;
            self.slot().slice(0, len.min(self.slot_len))
        })
    }

    /// Hands the filled slot back to the sender.
    pub fn consume(&mut self) {
        self.advance();
    }

    fn advance(&mut self) {
        self.done = self.done.wrapping_add(1);
        self.word(self.end as usize).store(self.done, Ordering::Release);
    }

    /// Asks to be woken. False if a slot came meanwhile, so that this end must not sleep.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.word(2 + self.end as usize).store(1, Ordering::Relaxed);
        // Pairs with `take_sleeper`: either we see the new count, or the other end sees our flag.
        fence(Ordering::SeqCst);
        let ready = self.is_ready();
        if ready {
            self.word(2 + self.end as usize).store(0, Ordering::Relaxed);
        }
        !ready
    }

    /// Call after `publish` or `consume`: true, once, if the other end must now be woken.
    pub fn take_sleeper(&self) -> bool {
        fence(Ordering::SeqCst);
        let sleeps = self.word(3 - self.end as usize);
        sleeps.load(Ordering::Relaxed) != 0 && sleeps.swap(0, Ordering::Relaxed) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::{Stores, copy};
    use std::sync::mpsc::{Receiver, channel};

    #[test]
    fn slots_arrive_in_order_and_no_wake_up_is_lost() {
        const MESSAGES: u32 = 20_000;
        let memory = crate::mapping::private(HEADER + 2 * SPACING).unwrap();
        let mut sender = Ring::attach(memory.clone(), 2, End::Sender).unwrap();
        let mut receiver = Ring::attach(memory, 2, End::Receiver).unwrap();
        let ((wake_sender, sender_bell), (wake_receiver, receiver_bell)) = (channel(), channel());
        let wait = |ring: &mut Ring, bell: &Receiver<()>| {
            while !ring.is_ready() && ring.prepare_to_sleep() {
                bell.recv_timeout(std::time::Duration::from_secs(30)).expect("a wake-up was lost");
            }
        };
        let sending = std::thread::spawn(move || {
            for i in 0..MESSAGES {
                wait(&mut sender, &sender_bell);
                copy(
                    sender.vacant().unwrap().slice(0, 4),
                    i.to_le_bytes().as_slice().into(),
                    Stores::Cached,
                );
                sender.publish(4);
                if sender.take_sleeper() {
                    wake_receiver.send(()).unwrap();
                }
            }
        });
        for i in 0..MESSAGES {
            wait(&mut receiver, &receiver_bell);
            assert_eq!(receiver.filled().unwrap().to_vec(), i.to_le_bytes());
            receiver.consume();
            if receiver.take_sleeper() {
                let _ = wake_sender.send(());
            }
        }
        sending.join().unwrap();
    }

    #[test]
    fn a_false_length_stays_within_its_slot() {
        let memory = crate::mapping::private(HEADER + 2 * SPACING).unwrap();
        Ring::attach(memory.clone(), 2, End::Sender).unwrap().publish(1 << 30);
        assert_eq!(
            Ring::attach(memory, 2, End::Receiver).unwrap().filled().unwrap().len(),
            SPACING
        );
    }
}
