//! A strided part of a value's bytes, perhaps converted on its way.

use serde::{Deserialize, Serialize};

use crate::layout::{Dim, Layout};

/// A type of element that can be cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Float {
    F32,
    BF16,
    F16,
}

impl Float {
    /// The bytes of an element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::BF16 | Self::F16 => 2,
        }
    }
}

/// What elements are, and what they become.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Cast {
    pub from: Float,
    pub to: Float,
}

impl Cast {
    /// How many bytes the whole elements among `len` bytes become.
    pub const fn yields(self, len: usize) -> usize {
        (len / self.from.size()).saturating_mul(self.to.size())
    }
}

/// Equal runs of a value's bytes, in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// Where the first run starts.
    pub first: usize,
    /// The length of each.
    pub run: usize,
    /// Outermost first. No step is negative.
    pub dims: Vec<Dim>,
    /// With this, the runs are of whole elements, which are converted.
    pub cast: Option<Cast>,
}

impl Selection {
    /// `len` bytes in a row, as they are.
    pub const fn range(first: usize, len: usize) -> Self {
        Self { first, run: len, dims: Vec::new(), cast: None }
    }

    /// Whether it is such a [range](Self::range).
    pub fn is_range(&self) -> bool {
        self.dims.is_empty() && self.cast.is_none()
    }

    /// The layout from `first` on. `None` unless it is sound and ends within `len` bytes.
    pub fn layout_within(&self, len: usize) -> Option<Layout> {
        let layout = Layout::strided(self.run, &self.dims)?;
        let sound = layout.origin() == 0
            && layout.extent() <= len.checked_sub(self.first)?
            && (layout.is_contiguous() || !layout.may_overlap_itself())
            && self.cast.is_none_or(|cast| self.run.is_multiple_of(cast.from.size()))
            && isize::try_from(self.yields(&layout)).is_ok();
        sound.then_some(layout)
    }

    /// How many bytes come out, given its layout.
    pub fn yields(&self, layout: &Layout) -> usize {
        self.cast.map_or(layout.len(), |cast| cast.yields(layout.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_that_leaves_its_value_or_repeats_bytes_is_refused() {
        let selection =
            |first, run, dims: &[Dim], cast| Selection { first, run, dims: dims.into(), cast };
        assert_eq!(selection(4, 4, &[(3, 8)], None).layout_within(24).map(|l| l.len()), Some(12));
        for bad in [
            selection(5, 4, &[(3, 8)], None),
            selection(25, 0, &[], None),
            selection(16, 4, &[(2, -8)], None),
            selection(0, 4, &[(1 << 40, 0)], None),
            selection(0, 6, &[], Some(Cast { from: Float::F32, to: Float::F16 })),
            selection(usize::MAX, usize::MAX, &[], None),
        ] {
            assert_eq!(bad.layout_within(24), None, "{bad:?}");
        }
    }
}
