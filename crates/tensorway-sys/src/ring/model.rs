//! Has loom run the ring's protocol through the interleavings, and the stale reads, that the memory
//! model allows. A race on a slot fails a test, and so does a lost wake-up, as a deadlock.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::Cell;
use loom::sync::atomic::AtomicU32;
use loom::sync::mpsc::{Receiver, Sender, channel};

use super::End;
use super::indices::{FIRST_LEN, FIRST_SLEEPS, Indices, Words};

/// Whether the model keeps the orderings that the ring asks for.
const SOUND: u8 = 0;
const NO_FENCES: u8 = 1;
const ALL_RELAXED: u8 = 2;

struct Model<const FLAW: u8> {
    words: Vec<AtomicU32>,
    slots: Vec<Cell<u32>>,
}

impl<const FLAW: u8> Model<FLAW> {
    fn weaken(order: Ordering) -> Ordering {
        if FLAW == ALL_RELAXED { Ordering::Relaxed } else { order }
    }
}

impl<const FLAW: u8> Words for Arc<Model<FLAW>> {
    fn load(&self, index: usize, order: Ordering) -> u32 {
        self.words[index].load(Model::<FLAW>::weaken(order))
    }

    fn store(&self, index: usize, value: u32, order: Ordering) {
        if !(FIRST_SLEEPS..FIRST_LEN).contains(&index) {
            return self.words[index].store(value, Model::<FLAW>::weaken(order));
        }
        // Both ends write these. Loom lets a store fall between the halves of a swap, which the
        // memory model forbids, but keeps swaps apart.
        self.swap(index, value, order);
    }

    fn swap(&self, index: usize, value: u32, order: Ordering) -> u32 {
        self.words[index].swap(value, Model::<FLAW>::weaken(order))
    }

    fn fence(order: Ordering) {
        if FLAW != NO_FENCES {
            loom::sync::atomic::fence(order);
        }
    }
}

/// One end, with a doorbell each way.
struct Side<const FLAW: u8> {
    indices: Indices<Arc<Model<FLAW>>>,
    doorbell: Receiver<()>,
    other_doorbell: Sender<()>,
}

impl<const FLAW: u8> Side<FLAW> {
    /// The counts wrap after the first slot.
    fn both(slots: usize) -> (Self, Self) {
        let word = |index| AtomicU32::new(if index < 2 { u32::MAX } else { 0 });
        #[allow(clippy::arc_with_non_send_sync)] // Loom's threads take turns on one real thread.
        let model = Arc::new(Model {
            words: (0..FIRST_LEN + slots).map(word).collect(),
            slots: (0..slots).map(|_| Cell::new(0)).collect(),
        });
        let side = |end, doorbell, other_doorbell| Self {
            indices: Indices::new(model.clone(), slots as u32, end),
            doorbell,
            other_doorbell,
        };
        let ((to_sender, sender), (to_receiver, receiver)) = (channel(), channel());
        (side(End::Sender, sender, to_receiver), side(End::Receiver, receiver, to_sender))
    }

    fn wait<T>(&mut self, mut next: impl FnMut(&mut Indices<Arc<Model<FLAW>>>) -> Option<T>) -> T {
        loop {
            if let Some(found) = next(&mut self.indices) {
                return found;
            }
            if self.indices.prepare_to_sleep() {
                self.doorbell.recv().unwrap();
            }
        }
    }

    fn wake_other(&self) {
        if self.indices.take_sleeper() {
            self.other_doorbell.send(()).unwrap();
        }
    }

    fn send(&mut self, message: u32) {
        let slot = self.wait(Indices::vacant);
        self.indices.words.slots[slot].set(message);
        self.indices.publish(message);
        self.wake_other();
    }

    /// Leaves an answer in the slot.
    fn receive(&mut self, message: u32) {
        let (slot, len) = self.wait(Indices::filled);
        assert_eq!((self.indices.words.slots[slot].replace(!message), len), (message, message));
        self.indices.advance();
        self.wake_other();
    }
}

fn check<const FLAW: u8>(slots: usize, messages: u32, send: fn(&mut Side<FLAW>, u32)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (mut sender, mut receiver) = Side::both(slots);
        let receiving = loom::thread::spawn(move || {
            (1..=messages).for_each(|message| receiver.receive(message));
            receiver
        });
        (1..=messages).for_each(|message| send(&mut sender, message));
        drop(receiving.join().unwrap());
    });
}

#[test]
fn a_slot_is_reused_without_a_race_or_a_lost_wake_up() {
    check::<SOUND>(1, 2, Side::send);
    check::<SOUND>(2, 3, Side::send);
}

#[test]
fn an_answer_comes_back_in_its_slot() {
    check::<SOUND>(2, 2, |sender, message| {
        sender.send(message);
        let slot = sender.wait(|indices| indices.returned(1));
        assert_eq!(sender.indices.words.slots[slot].get(), !message);
    });
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_the_fences_a_wake_up_is_lost() {
    check::<NO_FENCES>(1, 2, Side::send);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_acquire_and_release_a_slot_is_raced_for() {
    check::<ALL_RELAXED>(1, 2, Side::send);
}
