//! Hands out a unit's memory. A request may be met in several extents, so whatever is not more
//! than the free bytes is granted, however they are scattered.

use std::ops::Range;
use std::time::{Duration, Instant};

use tensorway_proto::store::Extent;
use tensorway_sys::gaps::Gaps;
use tensorway_sys::mapping::{HUGE_PAGE, SharedFile};

/// While there is untouched memory, a smaller gap is left to grow by merging. An extent this long
/// is copied at full speed.
const MIN_PIECE: usize = 64 << 10;

/// A blob of this size may be mapped by its readers, and so starts on a cache line if it can.
pub(super) const MAPPABLE: u64 = 1 << 20;
const ALIGN: u64 = 64;

#[derive(Clone, Copy, Default)]
struct Page {
    /// Whether all of it has memory behind it.
    is_warm: bool,
    /// When a part of it was last taken or given back, unless it has been trimmed since.
    used_at: Option<Instant>,
}

pub(super) struct Space {
    capacity: u64,
    /// Nothing from here on has ever been handed out, so those pages are cold.
    top: u64,
    /// The free ranges below `top`, merged with their neighbours.
    gaps: Gaps,
    in_gaps: u64,
    /// Set once a reader may have mapped a part of it.
    file: Option<SharedFile>,
    /// What no value has any more, but a reader's result still maps. As much again may be taken
    /// beyond `capacity`, so that readers cannot fill the store.
    kept: Vec<Extent>,
    kept_bytes: u64,
    /// One for each huge page below `top`.
    pages: Vec<Page>,
}

impl Space {
    pub fn new(capacity: u64) -> Self {
        let (top, gaps, in_gaps, file, kept, kept_bytes, pages) = Default::default();
        Self { capacity, top, gaps, in_gaps, file, kept, kept_bytes, pages }
    }

    fn untouched(&self) -> u64 {
        let end = self.file.as_ref().map_or(self.capacity, |file| file.bytes().len() as u64);
        (self.capacity + self.kept_bytes).min(end).saturating_sub(self.top)
    }

    pub fn free(&self) -> u64 {
        self.in_gaps + self.untouched()
    }

    /// Says whether readers may map more of `file`. They may while it could still make up for all that
    /// is in use, if they kept that too.
    pub fn lend(&mut self, file: &SharedFile) -> bool {
        self.file.get_or_insert_with(|| file.clone());
        2 * self.capacity + self.kept_bytes <= file.bytes().len() as u64
    }

    pub fn is_kept(&self) -> bool {
        self.kept_bytes > 0
    }

    /// Takes back what readers have let go of.
    pub fn reclaim(&mut self) {
        self.kept_bytes = 0;
        let kept = merged(std::mem::take(&mut self.kept));
        self.give_back(kept);
    }

    /// Takes as few extents as it can, and warm ones before cold ones.
    pub fn take(&mut self, len: u64) -> Option<Vec<Extent>> {
        if len >= MAPPABLE || len > self.free() {
            self.reclaim();
        }
        if len < MAPPABLE || len + ALIGN > self.free() {
            return self.take_any(len);
        }
        let mut taken = self.take_any(len + ALIGN)?;
        let head = taken[0].start.next_multiple_of(ALIGN) - taken[0].start;
        let mut left = len;
        for (index, extent) in taken.iter_mut().enumerate() {
            let skipped = if index == 0 { head.min(extent.len) } else { 0 };
            let used =
                Extent { start: extent.start + skipped, len: left.min(extent.len - skipped) };
            self.insert(Extent { start: extent.start, len: skipped });
            self.insert(Extent { start: used.end(), len: extent.end() - used.end() });
            (*extent, left) = (used, left - used.len);
        }
        taken.retain(|extent| extent.len > 0);
        Some(taken)
    }

    fn take_any(&mut self, len: u64) -> Option<Vec<Extent>> {
        self.free().checked_sub(len)?;
        let (mut taken, mut left) = (Vec::new(), len);
        while left > 0 {
            let cold = self.untouched();
            let largest = || self.gaps.largest().filter(|&(len, _)| len >= MIN_PIECE || cold == 0);
            let part = match self.gaps.tightest(left as usize).or_else(largest) {
                Some((len, start)) => {
                    let used = len.min(left as usize);
                    self.in_gaps -= used as u64;
                    self.gaps.remove(start, len);
                    self.gaps.insert(start + used, len - used);
                    Extent { start: start as u64, len: used as u64 }
                }
                None => {
                    let part = Extent { start: self.top, len: cold.min(left) };
                    self.top = part.end();
                    part
                }
            };
            left -= part.len;
            part.append_to(&mut taken);
        }
        self.pages.resize((self.top as usize).div_ceil(HUGE_PAGE), Page::default());
        taken.iter().for_each(|&extent| self.touch(extent));
        Some(taken)
    }

    /// `extents` are in order of address.
    pub fn give_back(&mut self, extents: Vec<Extent>) {
        let span = extents
            .first()
            .zip(extents.last())
            .map(|(first, last)| first.start as usize..last.end() as usize);
        let leased =
            self.file.as_ref().zip(span).map(|(file, span)| file.leased(span)).unwrap_or_default();
        for extent in extents {
            let first = leased.partition_point(|range| range.end as u64 <= extent.start);
            let mut start = extent.start;
            for range in
                leased[first..].iter().take_while(|range| (range.start as u64) < extent.end())
            {
                let (from, to) =
                    (start.max(range.start as u64), extent.end().min(range.end as u64));
                self.insert(Extent { start, len: from - start });
                self.kept.push(Extent { start: from, len: to - from });
                (self.kept_bytes, start) = (self.kept_bytes + to - from, to);
            }
            self.insert(Extent { start, len: extent.end() - start });
        }
    }

    fn insert(&mut self, gap: Extent) {
        if gap.len == 0 {
            return;
        }
        self.in_gaps += gap.len;
        self.gaps.insert(gap.start as usize, gap.len as usize);
        self.touch(gap);
    }

    fn touch(&mut self, extent: Extent) {
        let now = Some(Instant::now());
        self.pages[pages_of(extent)].iter_mut().for_each(|page| page.used_at = now);
    }

    /// The huge pages under `extents` that need memory before they are written.
    pub fn cold_pages(&self, extents: &[Extent]) -> Vec<usize> {
        let pages = extents.iter().flat_map(|&extent| pages_of(extent));
        let mut cold: Vec<_> = pages.filter(|&page| !self.pages[page].is_warm).collect();
        cold.sort_unstable();
        cold.dedup();
        cold
    }

    pub fn set_warm(&mut self, pages: &[usize]) {
        pages.iter().for_each(|&page| self.pages[page].is_warm = true);
    }

    /// About how many free bytes have memory behind them.
    pub fn idle(&self) -> usize {
        let warm = self.pages.iter().filter(|page| page.is_warm).count() * HUGE_PAGE;
        warm.saturating_sub((self.top - self.in_gaps) as usize)
    }

    /// The huge pages that have been used since they were last trimmed.
    pub fn used_pages(&self) -> Vec<usize> {
        (0..self.pages.len()).filter(|&page| self.pages[page].used_at.is_some()).collect()
    }

    /// The free parts of a page, whose memory the caller is to discard. `None` if it has been used
    /// within `retention`.
    pub fn trim(&mut self, page: usize, retention: Duration) -> Option<Vec<Range<usize>>> {
        self.pages[page].used_at.take_if(|at| at.elapsed() >= retention)?;
        let mut gaps = self.gaps.pages_in(page * HUGE_PAGE..(page + 1) * HUGE_PAGE);
        // Splitting a huge page that is mostly in use would cost its readers more than it saves.
        if gaps.iter().map(Range::len).sum::<usize>() < HUGE_PAGE / 4 {
            gaps.clear();
        }
        self.pages[page].is_warm &= gaps.is_empty();
        Some(gaps)
    }
}

fn pages_of(extent: Extent) -> Range<usize> {
    extent.start as usize / HUGE_PAGE..(extent.end() as usize).div_ceil(HUGE_PAGE)
}

/// The same bytes in order of address, in as few extents as can be. They may overlap.
pub(super) fn merged(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.sort_unstable();
    extents.dedup_by(|next, last| {
        let joins = next.start <= last.end();
        if joins {
            last.len = last.len.max(next.end() - last.start);
        }
        joins
    });
    extents
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const CAPACITY: u64 = 4 << 20;

    proptest! {
        #[test]
        fn whatever_fits_is_granted_and_no_byte_is_granted_twice(
            steps in prop::collection::vec((0..21u32, any::<u64>(), any::<usize>()), 1..300),
        ) {
            let (mut space, mut live) = (Space::new(CAPACITY), Vec::<Vec<Extent>>::new());
            for (bits, noise, victim) in steps {
                let len = noise % (2 << bits);
                let used: u64 = live.iter().flatten().map(|extent| extent.len).sum();
                let taken = space.take(len);
                prop_assert_eq!(taken.is_some(), used + len <= CAPACITY);
                let expected = used + if taken.is_some() { len } else { 0 };
                live.extend(taken);
                let distinct = merged(live.concat());
                prop_assert_eq!(distinct.iter().map(|extent| extent.len).sum::<u64>(), expected);
                prop_assert!(distinct.iter().all(|extent| extent.end() <= CAPACITY));
                if victim % 3 == 0 && !live.is_empty() {
                    space.give_back(merged(live.swap_remove(victim / 3 % live.len())));
                }
            }
            space.give_back(merged(live.concat()));
            prop_assert!(space.free() == CAPACITY && space.gaps.tightest(0) == space.gaps.largest());
        }
    }

    #[test]
    fn long_churn_in_a_nearly_full_unit_leaves_values_in_few_extents() {
        let (mut space, mut live, mut noise) = (Space::new(1 << 30), Vec::new(), 1u64);
        let mut next = || {
            noise = noise.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            noise >> 33
        };
        for _ in 0..100_000 {
            let len = next() % (2 << (next() % 24));
            while space.free() < len + (1 << 30) / 20 {
                let victim: Vec<_> = live.swap_remove(next() as usize % live.len());
                space.give_back(merged(victim));
            }
            live.push(space.take(len).unwrap());
        }
        let extents = live.concat().len();
        assert!(extents < 4 * live.len(), "{extents} extents for {} values", live.len());
    }
}
