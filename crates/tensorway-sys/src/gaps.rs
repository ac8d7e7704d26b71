//! The free list of a range allocator.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::mapping;

/// Free ranges, merged with their neighbours.
#[derive(Default)]
pub struct Gaps {
    by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    pub(crate) total: usize,
}

impl Gaps {
    /// Takes out one whole gap.
    pub fn remove(&mut self, start: usize, len: usize) {
        self.by_start.remove(&start);
        self.by_len.remove(&(len, start));
        self.total -= len;
    }

    /// Adds a free range.
    pub fn insert(&mut self, mut start: usize, mut len: usize) {
        if let Some((&before, &extent)) = self.by_start.range(..start).next_back()
            && before + extent == start
        {
            self.remove(before, extent);
            (start, len) = (before, extent + len);
        }
        if let Some(&extent) = self.by_start.get(&(start + len)) {
            self.remove(start + len, extent);
            len += extent;
        }
        if len > 0 {
            self.by_start.insert(start, len);
            self.by_len.insert((len, start));
            self.total += len;
        }
    }

    /// The length and start of the smallest gap that holds `len` bytes.
    pub fn tightest(&self, len: usize) -> Option<(usize, usize)> {
        self.by_len.range((len, 0)..).next().copied()
    }

    /// The length and start of the largest gap.
    pub fn largest(&self) -> Option<(usize, usize)> {
        self.by_len.last().copied()
    }

    /// The whole small pages of `range` that are free.
    pub fn pages_in(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let small = mapping::page_size();
        let gaps = self.by_start.range(..range.end).rev().map(|(&start, &len)| start..start + len);
        gaps.take_while(|gap| gap.end > range.start)
            .map(|gap| gap.start.max(range.start)..gap.end.min(range.end))
            .map(|gap| gap.start.next_multiple_of(small)..gap.end / small * small)
            .filter(|pages| !pages.is_empty())
            .collect()
    }
}
