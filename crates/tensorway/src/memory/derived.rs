//! Bytes that are in no memory until they are read: a selection through strided views, or a cast.

use tensorway_proto::selection::{Cast, Selection};
use tensorway_sys::copy::{Copier, StoreHint, copy};
use tensorway_sys::narrow;
use tensorway_sys::region::{Span, SpanMut};

use super::{ScatterList, Source, View};
use crate::{Layout, Region};

/// The `f32`s that are gathered at a time for a cast. They stay in the nearest cache.
const GATHERED: usize = 16 << 10;

pub(super) enum Derived {
    Selection { of: ScatterList<Region>, layout: Layout },
    Cast { of: ScatterList<Region>, to: Cast },
}

impl ScatterList<Region> {
    /// The bytes that `selection` yields. `None` if it is not a sound selection of this scatter
    /// list.
    pub fn select(&self, selection: &Selection) -> Option<Self> {
        let layout = selection.layout_within(self.len())?;
        let (len, reach) =
            (selection.yields(&layout), selection.first..selection.first + layout.extent());
        let mut bytes = Self::default();
        bytes.push_range(self, reach.clone());
        if !layout.is_contiguous() {
            bytes = Self::of([match self.first_run(reach) {
                Some((region, run)) if run.len() == layout.extent() => {
                    View::new(region.slice(run.start, run.len()), layout).ok()?
                }
                _ if bytes.is_on_device() => return None,
                _ => Source::derived(layout.len(), Derived::Selection { of: bytes, layout }),
            }]);
        }
        Some(match selection.cast {
            Some(to) if len > 0 => {
                Self::of([Source::derived(len, Derived::Cast { of: bytes, to })])
            }
            _ => bytes,
        })
    }
}

impl Derived {
    pub fn is_on_device(&self) -> bool {
        let (Self::Selection { of, .. } | Self::Cast { of, .. }) = self;
        of.is_on_device()
    }

    /// Fills `to` with the bytes from `offset`.
    pub fn read<'a>(&self, offset: usize, to: SpanMut<'a>, by: &Copier<'a>) {
        match self {
            Self::Selection { of, layout } => {
                let mut done = 0;
                for runs in layout.walk(offset..offset + to.len()) {
                    for index in 0..runs.count {
                        let from = runs.first.wrapping_add_signed(runs.step * index as isize);
                        of.read_by(from, to.slice(done, runs.run), by);
                        done += runs.run;
                    }
                }
            }
            Self::Cast { of, to: Cast::BF16 } => cast(of, offset, to, narrow::to_bf16),
            Self::Cast { of, to: Cast::F16 } => cast(of, offset, to, narrow::to_f16),
        }
    }
}

fn cast(
    of: &ScatterList<Region>,
    offset: usize,
    to: SpanMut<'_>,
    round: fn(SpanMut<'_>, Span<'_>),
) {
    let (mut done, mut gathered) = (0, Vec::new());
    while done < to.len() {
        let (at, whole) = (offset + done, (to.len() - done) & !1);
        if at % 2 == 1 || whole == 0 {
            // A socket may stop in the middle of an element.
            let (mut number, mut half) = ([0; 4], [0; 2]);
            of.read(at / 2 * 4, number.as_mut_slice().into(), StoreHint::Cached);
            round(half.as_mut_slice().into(), number.as_slice().into());
            copy(to.slice(done, 1), half[at % 2..][..1].into(), StoreHint::Cached);
            done += 1;
            continue;
        }
        let from = match of.run_at(2 * at..2 * (at + whole)).filter(|run| run.len() >= 4) {
            Some(run) => run.slice(0, run.len() & !3),
            None => {
                gathered.resize(GATHERED.min(2 * whole), 0);
                of.read(2 * at, gathered.as_mut_slice().into(), StoreHint::Cached);
                gathered.as_slice().into()
            }
        };
        round(to.slice(done, from.len() / 2), from);
        done += from.len() / 2;
    }
}

impl std::fmt::Debug for Derived {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Derived")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_a_cast_selection_of_a_transposed_view_is_right() {
        let numbers = (0..35).flat_map(|number| (number as f32).to_le_bytes());
        let transposed = Layout::strided(4, &[(7, 4), (5, 28)]).unwrap();
        let value =
            ScatterList::of([View::new(numbers.collect::<Vec<_>>().into(), transposed).unwrap()]);
        let selection =
            Selection { first: 24, run: 12, dims: vec![(3, 40)], cast: Some(Cast::BF16) };
        let numbers = [8f32, 15., 22., 10., 17., 24., 12., 19., 26.];
        let expected: Vec<_> = numbers.iter().flat_map(|n| n.to_le_bytes()[2..].to_vec()).collect();
        let bytes = value.select(&selection).unwrap();
        for range in (0..=18).flat_map(|start| (start..=18).map(move |end| start..end)) {
            assert_eq!(bytes.to_vec(range.clone()), expected[range]);
        }
    }
}
