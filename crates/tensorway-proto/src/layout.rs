//! Where the bytes of a strided array lie, and how to walk any range of them in order.

use std::ops::Range;

/// One dimension: how many steps, and how many bytes apart.
pub type Dim = (usize, isize);

/// The bytes of an array in row-major order, as equal runs within an extent of memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    run: usize,
    /// Innermost first. Empty if the bytes are contiguous.
    dims: Vec<Dim>,
    /// The offset of the first element, which is not zero if a stride is negative.
    origin: usize,
    len: usize,
    extent: usize,
}

/// `count` runs of `run` bytes, the first at `first` and each `step` after the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Runs {
    pub first: usize,
    pub step: isize,
    pub run: usize,
    pub count: usize,
}

impl Layout {
    /// `len` bytes in a row.
    pub fn contiguous(len: usize) -> Self {
        Self { run: len, dims: Vec::new(), origin: 0, len, extent: len }
    }

    /// Elements of `item` bytes in `dims`, outermost first. Dimensions that continue each other
    /// are merged. `None` if the size overflows.
    #[inline]
    pub fn strided(item: usize, dims: &[Dim]) -> Option<Self> {
        if item == 0 || dims.iter().any(|&(count, _)| count == 0) {
            return Some(Self::contiguous(0));
        }
        let mut layout = Self::contiguous(item);
        for &(count, step) in dims.iter().rev().filter(|&&(count, _)| count > 1) {
            layout.len = layout.len.checked_mul(count)?;
            let reach = step.unsigned_abs().checked_mul(count - 1)?;
            layout.extent = layout.extent.checked_add(reach)?;
            isize::try_from(layout.len.max(layout.extent)).ok()?;
            layout.origin += if step < 0 { reach } else { 0 };
            match layout.dims.last_mut() {
                None if step == layout.run as isize => layout.run *= count,
                Some(inner) if inner.1.checked_mul(inner.0 as isize) == Some(step) => {
                    inner.0 *= count
                }
                _ => layout.dims.push((count, step)),
            }
        }
        Some(layout)
    }

    /// The bytes of all elements.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The distance from the lowest byte to just past the highest.
    pub fn extent(&self) -> usize {
        self.extent
    }

    /// How far the first element is from the lowest byte.
    pub fn origin(&self) -> usize {
        self.origin
    }

    /// The length of each contiguous run.
    pub fn run(&self) -> usize {
        self.run
    }

    /// The length of a run, and the dimensions outermost first, as [`Self::strided`] takes them.
    #[inline]
    pub fn into_runs(mut self) -> (usize, Vec<Dim>) {
        self.dims.reverse();
        (self.run, self.dims)
    }

    /// Whether the bytes are one run.
    pub fn is_contiguous(&self) -> bool {
        self.dims.is_empty()
    }

    /// False only if no two elements share a byte. Slices and transposes are always told right.
    pub fn may_overlap_itself(&self) -> bool {
        if let [(_, step)] = self.dims[..] {
            return step.unsigned_abs() < self.run;
        }
        let mut dims: Vec<_> =
            self.dims.iter().map(|&(count, step)| (step.unsigned_abs(), count)).collect();
        dims.sort_unstable();
        let reach = |covered, (step, count): (usize, usize)| {
            (step >= covered).then(|| covered + step * (count - 1))
        };
        dims.into_iter().try_fold(self.run, reach).is_none()
    }

    /// The runs that make up `range` of the bytes, in order.
    pub fn walk(&self, range: Range<usize>) -> impl Iterator<Item = Runs> {
        let (mut at, end) = (range.start, range.end.min(self.len));
        std::iter::from_fn(move || {
            let left = end.checked_sub(at).filter(|&left| left > 0)?;
            let runs = self.runs_at(at, left);
            at += runs.run * runs.count;
            Some(runs)
        })
    }

    fn runs_at(&self, at: usize, left: usize) -> Runs {
        let Some(&(row_len, step)) = self.dims.first() else {
            return Runs { first: at, step: 0, run: left, count: 1 };
        };
        let (index, within) = (at / self.run, at % self.run);
        let (mut first, mut rest) = (self.origin + within, index);
        for &(count, step) in &self.dims {
            first = first.wrapping_add_signed((rest % count) as isize * step);
            rest /= count;
        }
        if within > 0 || left < self.run {
            return Runs { first, step, run: left.min(self.run - within), count: 1 };
        }
        Runs { first, step, run: self.run, count: (left / self.run).min(row_len - index % row_len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::HashSet;

    /// Each byte's offset from the first element, worked out the slow way.
    fn offsets(item: usize, dims: &[Dim]) -> Vec<isize> {
        let Some((&(count, step), inner)) = dims.split_first() else {
            return (0..item as isize).collect();
        };
        (0..count as isize)
            .flat_map(|i| offsets(item, inner).into_iter().map(move |at| at + i * step))
            .collect()
    }

    proptest! {
        #[test]
        fn a_walk_visits_exactly_the_bytes_of_its_range(
            item in 1..5usize,
            dims in prop::collection::vec((0..5usize, -13..13isize), 0..4),
            (a, b) in (0..300usize, 0..300usize),
        ) {
            let (layout, expected) = (Layout::strided(item, &dims).unwrap(), offsets(item, &dims));
            prop_assert_eq!(layout.len(), expected.len());
            let (a, b) = (a % (layout.len() + 1), b % (layout.len() + 1));
            let range = a.min(b)..a.max(b);
            let walked: Vec<isize> = layout
                .walk(range.clone())
                .flat_map(|r| (0..r.run * r.count).map(move |i| r.first as isize + (i / r.run) as isize * r.step + (i % r.run) as isize))
                .collect();
            prop_assert!(walked.iter().all(|&at| (0..layout.extent() as isize).contains(&at)));
            let walked: Vec<_> = walked.iter().map(|at| at - layout.origin() as isize).collect();
            prop_assert_eq!(&walked, &expected[range]);
            let distinct = expected.iter().collect::<HashSet<_>>().len() == expected.len();
            prop_assert!(distinct || layout.may_overlap_itself());
        }
    }

    #[test]
    fn dimensions_that_continue_each_other_merge() {
        assert_eq!(Layout::strided(4, &[(3, 20), (1, 999), (5, 4)]), Some(Layout::contiguous(60)));
        assert_eq!(Layout::strided(4, &[(2, 48), (3, 16), (2, 4)]), Layout::strided(8, &[(6, 16)]));
    }

    #[test]
    fn an_overflowing_size_is_refused() {
        assert_eq!(Layout::strided(8, &[(1 << 31, 0), (1 << 31, 0)]), None);
    }
}
