//! One direction between two ranks: a channel, and what is half done on it.

use std::ops::Range;
use std::time::Duration;

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::call::{NOTE_LEN, Note};
use tensorway_sys::copy::{Stores, copy};
use tensorway_sys::region::Span;

use crate::memory::Chain;
use crate::transport::shm::RingChannel;
use crate::transport::{Alarm, Channel, Direction};
use crate::{Error, Region, RegionMut, Result};

/// The most bytes that go in one send with a note. Copying them costs less than a second send.
pub(super) const MAX_RIDER: usize = 4096;

/// Why a call cannot go on.
pub(super) enum Trouble {
    /// The channel to a rank has yet to be opened. Then the call can be tried again.
    Unopened(Rank),
    /// The channel to or from a rank has failed.
    Link(Rank, Error),
    /// Something else, in words that suit every rank.
    Other(Error),
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Memory of the group's own, in each form that channels and kernels take.
pub(super) struct Staging {
    pub bytes: RegionMut,
    pub source: Chain<Region>,
    pub target: Chain<RegionMut>,
}

impl Staging {
    pub fn new(len: usize) -> Self {
        let bytes = RegionMut::from(vec![0; len]);
        let source = Chain::of([Region::from(bytes.clone()).into()]);
        Self { source, target: Chain::of([bytes.clone().into()]), bytes }
    }
}

pub(super) struct Pipe {
    peer: Rank,
    channel: Box<dyn Channel>,
    /// A note that is crossing, or the start of an element that has arrived in part.
    partial: Staging,
    partial_len: usize,
    /// How many bytes follow the note that is being sent, if one is.
    rider: Option<usize>,
    /// Whether the latest attempt moved nothing.
    blocked: bool,
    ended: Option<Error>,
}

impl Pipe {
    pub fn new(peer: Rank, channel: Box<dyn Channel>) -> Self {
        let partial = Staging::new(NOTE_LEN + MAX_RIDER);
        Self { peer, channel, partial, partial_len: 0, rider: None, blocked: false, ended: None }
    }

    fn attempt(
        &mut self,
        attempt: impl FnOnce(&mut dyn Channel, &Staging) -> Result<usize>,
    ) -> Result<usize, Trouble> {
        let moved = match &self.ended {
            Some(error) => Err(error.clone()),
            None => attempt(&mut *self.channel, &self.partial),
        };
        self.blocked = matches!(moved, Ok(0));
        moved.map_err(|error| Trouble::Link(self.peer, self.ended.insert(error).clone()))
    }

    pub fn send(&mut self, from: &Chain<Region>, range: Range<usize>) -> Result<usize, Trouble> {
        self.attempt(|channel, _| channel.send(from, range))
    }

    pub fn receive(
        &mut self,
        into: &Chain<RegionMut>,
        range: Range<usize>,
        stores: Stores,
    ) -> Result<usize, Trouble> {
        self.attempt(|channel, _| channel.receive(into, range, stores))
    }

    /// Sends a note and the bytes that follow it as one. Once all have gone, it says how many
    /// followed. Until then, later attempts only carry on with what the first was given.
    pub fn send_note(
        &mut self,
        note: &Note,
        rider: Option<(&Chain<Region>, Range<usize>)>,
    ) -> Result<Option<usize>, Trouble> {
        let len = *self.rider.get_or_insert_with(|| {
            let bytes = self.partial.bytes.span_mut();
            copy(bytes.slice(0, NOTE_LEN), note.as_slice().into(), Stores::Cached);
            rider.map_or(0, |(from, range)| {
                from.read(range.start, bytes.slice(NOTE_LEN, range.len()), Stores::Cached);
                range.len()
            })
        });
        let has_gone = self.cross_note(NOTE_LEN + len, |channel, partial, rest| {
            channel.send(&partial.source, rest)
        })?;
        Ok(self.rider.take_if(|_| has_gone))
    }

    pub fn receive_note(&mut self) -> Result<Option<Note>, Trouble> {
        let whole = self.cross_note(NOTE_LEN, |channel, partial, rest| {
            channel.receive(&partial.target, rest, Stores::Cached)
        })?;
        Ok(whole.then(|| {
            let mut note = [0; NOTE_LEN];
            copy(
                note.as_mut_slice().into(),
                self.partial.bytes.span().slice(0, NOTE_LEN),
                Stores::Cached,
            );
            note
        }))
    }

    /// Goes on until the note has crossed or the pipe is blocked.
    fn cross_note(
        &mut self,
        len: usize,
        cross: impl Fn(&mut dyn Channel, &Staging, Range<usize>) -> Result<usize>,
    ) -> Result<bool, Trouble> {
        while self.partial_len < len {
            let rest = self.partial_len..len;
            match self.attempt(|channel, partial| cross(channel, partial, rest))? {
                0 => return Ok(false),
                moved => self.partial_len += moved,
            }
        }
        self.partial_len = 0;
        Ok(true)
    }

    /// Shows `take` the whole elements that have arrived, up to `most` bytes, and says how many
    /// bytes that was. They are shown where they lie if the channel allows, and else in `bounce`.
    pub fn receive_elements(
        &mut self,
        (item, most): (usize, usize),
        bounce: &Staging,
        take: impl FnOnce(Span<'_>),
    ) -> Result<usize, Trouble> {
        if self.partial_len == 0
            && let Some(arrived) = self.channel.peek()
            && arrived.len() >= item
        {
            let len = most.min(arrived.len() - arrived.len() % item);
            take(arrived.slice(0, len));
            self.channel.skip(len);
            self.blocked = false;
            return Ok(len);
        }
        let (held, end) = (self.partial_len, most.min(bounce.bytes.len()));
        let (bytes, mut filled) = (bounce.bytes.span_mut(), held);
        copy(bytes.slice(0, held), self.partial.bytes.span().slice(0, held), Stores::Cached);
        while filled < item {
            match self.receive(&bounce.target, filled..end, Stores::Cached)? {
                0 => break,
                received => filled += received,
            }
        }
        self.partial_len = filled % item;
        let whole = filled - self.partial_len;
        let rest = *bytes.slice(whole, self.partial_len);
        copy(self.partial.bytes.span_mut().slice(0, rest.len()), rest, Stores::Cached);
        if whole > 0 {
            take(*bytes.slice(0, whole));
        }
        Ok(whole)
    }

    pub fn is_ring(&mut self) -> bool {
        self.channel.as_ring().is_some()
    }

    /// Lets `work` move some bytes on the ring itself, and says how many.
    pub fn on_ring(
        &mut self,
        work: impl FnOnce(&mut RingChannel) -> Result<usize>,
    ) -> Result<usize, Trouble> {
        self.attempt(|channel, _| channel.as_ring().map_or(Ok(0), work))
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    /// How long it pays to retry, if this is what the rank is waiting for.
    pub fn patience(&self) -> Option<Duration> {
        self.blocked.then(|| self.channel.patience())
    }

    /// Adds what to sleep on, and says whether sleeping is safe. It also finds a dead peer.
    pub fn prepare_to_sleep<'a>(
        &'a mut self,
        direction: Direction,
        alarms: &mut Vec<Alarm<'a>>,
    ) -> bool {
        if !self.blocked {
            return true;
        }
        match self.channel.prepare_to_sleep(direction) {
            Ok(more) => {
                alarms.extend(&more);
                !more.is_empty()
            }
            Err(error) => {
                (self.ended, self.blocked) = (Some(error), false);
                false
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    /// Takes seven bytes at every other attempt.
    struct Trickle(Sender<u8>, bool);

    impl Channel for Trickle {
        fn send(&mut self, from: &Chain<Region>, range: Range<usize>) -> Result<usize> {
            self.1 = !self.1;
            let len = if self.1 { 0 } else { range.len().min(7) };
            let bytes = from.to_vec(range.start..range.start + len);
            bytes.into_iter().for_each(|byte| self.0.send(byte).unwrap());
            Ok(len)
        }

        fn receive(&mut self, _: &Chain<RegionMut>, _: Range<usize>, _: Stores) -> Result<usize> {
            Ok(0)
        }

        fn patience(&self) -> Duration {
            Duration::ZERO
        }

        fn prepare_to_sleep(&mut self, _: Direction) -> Result<Vec<Alarm<'_>>> {
            Ok(Vec::new())
        }
    }

    #[test]
    fn a_note_keeps_its_first_rider_however_slowly_it_goes() {
        let (sender, sent) = channel();
        let mut pipe = Pipe::new(Rank(1), Box::new(Trickle(sender, false)));
        let (note, bytes) = ([9; NOTE_LEN], Chain::of([Vec::from_iter(0..100).into()]));
        for first in [10..30, 0..0] {
            let mut ranges = std::iter::once(first.clone()).chain(std::iter::repeat(0..100));
            let len = ranges.find_map(|range| pipe.send_note(&note, Some((&bytes, range))).ok()?);
            assert_eq!(len, Some(first.len()));
            let wanted = [&note[..], &bytes.to_vec(first)].concat();
            assert_eq!(Vec::from_iter(sent.try_iter()), wanted);
        }
    }
}
