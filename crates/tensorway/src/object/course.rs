//! The bytes of a get as one sequence, and the work of moving any range of it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use tensorway_proto::cut::Cut;
use tensorway_proto::identity::ObjectId;

use super::arrival;
use super::fetch::Fetch;
use super::open::Share;
use crate::deadline::Deadline;
use crate::memory::Chain;
use crate::node::Parts;
use crate::{Error, Region, RegionMut, Result, Target, random};

/// What one cut of one value gives to the sequence.
pub(super) struct Leg<'a> {
    pub share: usize,
    pub object: ObjectId,
    /// The whole value, if this process can copy from it by itself.
    pub bytes: Option<&'a Chain<Region>>,
    pub cut: Cut,
    pub place: Range<usize>,
}

impl Leg<'_> {
    /// What it gives of `bytes`, which are its value's.
    pub fn cut_of(&self, bytes: &Chain<Region>) -> Result<Chain<Region>> {
        bytes.cut(&self.cut).ok_or_else(|| Error::protocol("too short a value"))
    }
}

#[derive(Default)]
pub(super) struct Course<'a> {
    pub legs: Vec<Leg<'a>>,
    pub into: Chain<RegionMut>,
}

impl<'a> Course<'a> {
    /// Adds a cut that fills `target`. One that carries on from the last leg lengthens that.
    pub fn push(
        &mut self,
        (share, object, bytes): (usize, ObjectId, Option<&'a Chain<Region>>),
        cut: Cut,
        target: Target,
    ) {
        let start = self.into.len();
        self.into.push(target);
        match self.legs.last_mut() {
            _ if start == self.into.len() => {}
            Some(last)
                if (last.share, last.object, last.bytes.is_some())
                    == (share, object, bytes.is_some())
                    && last.cut.is_range()
                    && cut.is_range()
                    && last.cut.first + last.cut.run == cut.first =>
            {
                last.cut.run += cut.run;
                last.place.end = self.into.len();
            }
            _ => self.legs.push(Leg { share, object, bytes, cut, place: start..self.into.len() }),
        }
    }
}

/// Moves ranges of a sequence from `shares`, which its legs count.
pub(super) struct Carrier<'a> {
    pub parts: &'a Parts,
    pub shares: &'a [Share<'a>],
    pub legs: &'a [Leg<'a>],
    pub into: &'a Chain<RegionMut>,
    pub touched: &'a AtomicBool,
}

impl<'a> Carrier<'a> {
    /// The same bytes, starting at leg `first` and going round.
    pub fn rotated(&self, first: usize) -> Course<'a> {
        let mut course = Course::default();
        for leg in self.legs[first..].iter().chain(&self.legs[..first]) {
            let start = course.into.len();
            course.into.push_range(self.into, leg.place.clone());
            course.legs.push(Leg { cut: leg.cut.clone(), place: start..course.into.len(), ..*leg });
        }
        course
    }

    /// Adds `range` to what the statistics say of each share.
    pub fn count(&self, range: Range<usize>) {
        for (leg, place) in self.legs_in(range) {
            self.shares[leg.share].taken.lock().nbytes += place.len() as u64;
        }
    }

    pub fn legs_in(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (&'a Leg<'a>, Range<usize>)> {
        let first = self.legs.partition_point(|leg| leg.place.end <= range.start);
        let legs = self.legs[first..].iter().take_while(move |leg| leg.place.start < range.end);
        legs.map(move |leg| (leg, leg.place.start.max(range.start)..leg.place.end.min(range.end)))
    }

    /// Nothing is written once this has returned.
    pub fn carry(&self, range: Range<usize>, deadline: &Deadline) -> Result<()> {
        if self.into.is_on_device() {
            return arrival::carry(self, range, deadline);
        }
        self.carry_to(std::slice::from_ref(&range), (self.into, range.start), deadline)
    }

    /// Has `ranges` land end to end in host memory, from `at` on.
    pub fn carry_to(
        &self,
        ranges: &[Range<usize>],
        (into, mut at): (&Chain<RegionMut>, usize),
        deadline: &Deadline,
    ) -> Result<()> {
        let Self { parts, shares, touched, .. } = *self;
        let (mut from, mut to) = (Chain::default(), Chain::default());
        let mut fetches: Vec<Option<Fetch>> = shares.iter().map(|_| None).collect();
        for (leg, place) in ranges.iter().flat_map(|range| self.legs_in(range.clone())) {
            let part = place.start - leg.place.start..place.end - leg.place.start;
            let (share, place) = (&shares[leg.share], at..at + part.len());
            at = place.end;
            if let Some(bytes) = leg.bytes {
                from.push_range(&leg.cut_of(bytes)?, part);
                to.push_range(into, place);
            } else if let Some(remote) = &share.remote {
                let rdma = &parts.network.running()?.rdma;
                let fetch =
                    fetches[leg.share].get_or_insert_with(|| Fetch::new(share, remote, rdma));
                fetch.add((leg.object, &leg.cut, part.start), into, place);
            }
        }

        let copy = || {
            touched.store(true, Ordering::Relaxed);
            parts.workers.copy(&to, &from, deadline).map_err(|error| shares[0].blame("get", error))
        };
        let round = |copying: bool| {
            // Every source's first lane comes before any source's second, so that all send at once.
            let threads = parts.workers.threads();
            let mut lanes: Vec<_> = fetches
                .iter()
                .flatten()
                .flat_map(|fetch| (0..fetch.lanes(threads)).map(move |rank| (rank, Some(fetch))))
                .collect();
            if lanes.len() > parts.workers.streams() {
                // Or all readers would start on the same few sources.
                let turn = usize::from_ne_bytes(random::bytes()) % lanes.len();
                lanes.rotate_left(turn);
            }
            lanes.extend(copying.then_some((0, None)));
            lanes.sort_by_key(|&(rank, _)| rank);
            parts.workers.each_on(parts.workers.streams(), lanes.len(), deadline, |index| {
                match lanes[index] {
                    (rank, Some(fetch)) => fetch.run_lane(rank, parts, deadline),
                    (_, None) => copy(),
                }
            })
        };
        // The second round is for what RDMA has had to leave.
        let moved = round(to.len() > 0).and_then(|()| round(false));
        touched.fetch_or(fetches.iter().flatten().any(Fetch::has_written), Ordering::Relaxed);
        moved
    }
}
