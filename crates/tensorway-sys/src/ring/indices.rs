//! Whose turn it is at each slot of a ring, and who sleeps: all of the ring's atomic operations.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use super::End;

/// The first two words are each end's count, the next two whether it sleeps, and the rest lengths.
pub(super) const FIRST_SLEEPS: usize = 2;
pub(super) const FIRST_LEN: usize = 4;

/// The words that both ends share: real ones, or those of a model checker.
pub(super) trait Words {
    fn load(&self, index: usize, order: Ordering) -> u32;
    fn store(&self, index: usize, value: u32, order: Ordering);
    fn swap(&self, index: usize, value: u32, order: Ordering) -> u32;
    fn fence(order: Ordering);
}

/// One end's view. Its methods are those of [`super::Ring`], with a slot's index for its bytes.
#[derive(Debug)]
pub(super) struct Indices<W> {
    pub words: W,
    end: End,
    slots: u32,
    /// How many slots may be out with the receiver for the sender to be ready.
    allowed_out: u32,
    /// How many slots this end has filled or emptied, wrapping.
    done: u32,
    /// The other end's count when we last looked.
    other: u32,
}

impl<W: Words> Indices<W> {
    pub fn new(words: W, slots: u32, end: End) -> Self {
        let [done, other] = [end as usize, 1 - end as usize].map(|end| words.load(end, Acquire));
        Self { words, end, slots, allowed_out: slots - 1, done, other }
    }

    fn index(&self, back: u32) -> usize {
        (self.done.wrapping_sub(back) % self.slots) as usize
    }

    fn seems_ready(&self) -> bool {
        match self.end {
            End::Sender => self.done.wrapping_sub(self.other) <= self.allowed_out,
            End::Receiver => self.done != self.other,
        }
    }

    #[inline]
    pub fn is_ready(&mut self) -> bool {
        if !self.seems_ready() {
            self.other = self.words.load(1 - self.end as usize, Acquire);
        }
        self.seems_ready()
    }

    pub fn vacant(&mut self) -> Option<usize> {
        self.allowed_out = self.slots - 1;
        self.is_ready().then(|| self.index(0))
    }

    pub fn returned(&mut self, back: usize) -> Option<usize> {
        assert!((1..=self.slots as usize).contains(&back), "no such slot");
        self.allowed_out = back as u32 - 1;
        self.is_ready().then(|| self.index(back as u32))
    }

    pub fn publish(&mut self, len: u32) {
        self.words.store(FIRST_LEN + self.index(0), len, Relaxed);
        self.advance();
    }

    /// The slot, and the length that the sender claims for it.
    pub fn filled(&mut self) -> Option<(usize, u32)> {
        let index = self.is_ready().then(|| self.index(0))?;
        Some((index, self.words.load(FIRST_LEN + index, Relaxed)))
    }

    pub fn advance(&mut self) {
        self.done = self.done.wrapping_add(1);
        self.words.store(self.end as usize, self.done, Release);
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        let sleeps = FIRST_SLEEPS + self.end as usize;
        self.words.store(sleeps, 1, Relaxed);
        // Pairs with `take_sleeper`: either we see the new count, or the other end sees our flag.
        W::fence(SeqCst);
        let ready = self.is_ready();
        if ready {
            self.words.store(sleeps, 0, Relaxed);
        }
        !ready
    }

    pub fn take_sleeper(&self) -> bool {
        let sleeps = FIRST_SLEEPS + 1 - self.end as usize;
        W::fence(SeqCst);
        self.words.load(sleeps, Relaxed) != 0 && self.words.swap(sleeps, 0, Relaxed) != 0
    }
}
