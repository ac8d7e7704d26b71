//! The copy that takes what one tile holds of a window to its place in the reader's memory.

use crate::layout::{Dim, Layout};
use crate::selection::{Cast, Selection};

/// The indices that a window has along one dimension, and where they land.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    /// The first index.
    pub start: usize,
    /// How many there are.
    pub count: usize,
    /// The distance from each to the next.
    pub step: usize,
    /// The same distance in the reader's memory, in bytes.
    pub stride: isize,
}

/// The elements of a tensor that a reader wants.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The bytes of an element at the source.
    pub item: usize,
    /// One for each of the tensor's dimensions.
    pub axes: Vec<Axis>,
    /// What the elements become.
    pub cast: Option<Cast>,
}

/// A box of a tensor that one buffer holds. All three are in elements.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Tile<'a> {
    pub offset: &'a [usize],
    pub shape: &'a [usize],
    pub strides: &'a [usize],
}

/// Bytes of a buffer, and where they go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Copy {
    /// Counted from the start of the buffer.
    pub from: Selection,
    /// How far the first of them lands from the window's first element.
    pub at: isize,
    /// How they lie from there.
    pub to: Layout,
}

/// More than torch and numpy allow.
pub(super) const MAX_DIMS: usize = 64;

impl Axis {
    /// Which of its indices, by their place in it, lie among the `len` from `offset`.
    #[inline]
    pub(super) fn within(&self, offset: usize, len: usize) -> std::ops::Range<usize> {
        let before = |index: usize| {
            let distance = index.saturating_sub(self.start);
            if self.step > 1 { distance.div_ceil(self.step) } else { distance }.min(self.count)
        };
        before(offset)..before(offset.saturating_add(len))
    }
}

impl Window {
    /// The bytes of an element once it has landed.
    #[inline]
    pub fn landed_item(&self) -> usize {
        self.cast.map_or(self.item, |cast| cast.to.size())
    }

    /// How the whole window lies in the reader's memory. `None` if that overflows.
    pub fn layout(&self) -> Option<Layout> {
        let dims: Vec<_> = self.axes.iter().map(|axis| (axis.count, axis.stride)).collect();
        Layout::strided(self.landed_item(), &dims)
    }

    /// Cuts it into at most `count` windows along its outermost dimension that can be cut. Each
    /// comes with how far its first element lands from this one's. `None` if that overflows.
    pub fn slabs(&self, count: usize) -> Option<Vec<(isize, Self)>> {
        let Some(dim) = self.axes.iter().position(|axis| axis.count > 1) else {
            return Some(vec![(0, self.clone())]);
        };
        let axis = self.axes[dim];
        let thickness = axis.count.div_ceil(count.max(1));
        let slab = |first: usize| {
            let mut slab = self.clone();
            slab.axes[dim].start = first.checked_mul(axis.step)?.checked_add(axis.start)?;
            slab.axes[dim].count = thickness.min(axis.count - first);
            Some((isize::try_from(first).ok()?.checked_mul(axis.stride)?, slab))
        };
        (0..axis.count).step_by(thickness).map(slab).collect()
    }

    /// The copy of all that `tile` holds of this window, in the order in which the tile holds it.
    /// `None` if they do not belong together, or if a size overflows.
    pub fn copy_from(&self, tile: Tile<'_>) -> Option<Copy> {
        // Most tensors have few dimensions, and a plan may have a million copies.
        match self.axes.len() {
            0..=4 => self.copy_with::<4>(tile),
            _ => self.copy_with::<MAX_DIMS>(tile),
        }
    }

    fn copy_with<const MOST: usize>(&self, tile: Tile<'_>) -> Option<Copy> {
        let (rank, Tile { offset, shape, strides }) = (self.axes.len(), tile);
        if rank > MOST || [offset.len(), shape.len(), strides.len()] != [rank; 3] {
            return None;
        }
        let (mut first, mut at) = (0usize, 0isize);
        let (mut from, mut to): ([Dim; MOST], [Dim; MOST]) = ([(0, 0); MOST], [(0, 0); MOST]);
        for (dim, axis) in self.axes.iter().enumerate() {
            let held = axis.within(offset[dim], shape[dim]);
            if held.is_empty() {
                return Some(Copy {
                    from: Selection::range(0, 0),
                    at: 0,
                    to: Layout::contiguous(0),
                });
            }
            let stride = strides[dim].checked_mul(self.item)?;
            let index = held.start.checked_mul(axis.step)?.checked_add(axis.start)?;
            first = first.checked_add(index.checked_sub(offset[dim])?.checked_mul(stride)?)?;
            at = at.checked_add(isize::try_from(held.start).ok()?.checked_mul(axis.stride)?)?;
            let step = if held.len() > 1 { stride.checked_mul(axis.step)? } else { 0 };
            let (step, mut place) = (isize::try_from(step).ok()?, dim);
            // The longest steps come first, which they mostly do already.
            while place > 0 && from[place - 1].1 < step {
                (from[place], to[place]) = (from[place - 1], to[place - 1]);
                place -= 1;
            }
            (from[place], to[place]) = ((held.len(), step), (held.len(), axis.stride));
        }
        let (run, dims) = Layout::strided(self.item, &from[..rank])?.into_runs();
        let to = Layout::strided(self.landed_item(), &to[..rank])?;
        Some(Copy { from: Selection { first, run, dims, cast: self.cast }, at, to })
    }
}
