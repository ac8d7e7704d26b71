//! Bytes that are in no memory until they are read: a selection through strided views, or a cast.

use tensorway_proto::selection::{Cast, Float, Selection};
use tensorway_sys::cast::{BF16, F16, F32, cast as convert};
use tensorway_sys::copy::{Copier, StoreHint, copy};
use tensorway_sys::region::{Span, SpanMut};

use super::{ScatterList, Source, View};
use crate::{Layout, Region};

/// The bytes that are gathered at a time for a cast. They stay in the nearest cache.
const GATHERED: usize = 16 << 10;

pub(super) enum Derived {
    Selection { of: ScatterList<Region>, layout: Layout },
    Cast { of: ScatterList<Region>, cast: Cast },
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
            Some(cast) if len > 0 => {
                Self::of([Source::derived(len, Derived::Cast { of: bytes, cast })])
            }
            _ => bytes,
        })
    }
}

impl Source {
    /// Its elements, converted whenever they are read. `None` unless it has whole ones.
    #[doc(hidden)]
    pub fn cast(self, cast: Cast) -> Option<Self> {
        let selection = Selection { cast: Some(cast), ..Selection::range(0, self.len()) };
        let bytes = ScatterList::of([self]).select(&selection)?;
        let view = bytes.parts(0..bytes.len()).next().map(|(view, ..)| view.clone());
        Some(view.unwrap_or_else(|| Vec::new().into()))
    }
}

impl ScatterList<Region> {
    /// The bytes that its casts are made from, and its other bytes as they are.
    pub fn before_casts(&self) -> Self {
        let mut bytes = Self::default();
        for (view, part, _) in self.parts(0..self.len()) {
            match view.derivation() {
                Some(Derived::Cast { of, .. }) => bytes.push_range(of, 0..of.len()),
                _ => bytes.push_part(part, view.clone()),
            }
        }
        bytes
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
            Self::Cast { of, cast } => read_cast(of, offset, to, *cast),
        }
    }
}

/// The loop that converts whole elements.
pub(crate) fn converter(Cast { from, to }: Cast) -> fn(SpanMut<'_>, Span<'_>) {
    match (from, to) {
        (Float::F32, Float::BF16) => convert::<F32, BF16>,
        (Float::F32, Float::F16) => convert::<F32, F16>,
        (Float::BF16, Float::F32) => convert::<BF16, F32>,
        (Float::BF16, Float::F16) => convert::<BF16, F16>,
        (Float::F16, Float::F32) => convert::<F16, F32>,
        (Float::F16, Float::BF16) => convert::<F16, BF16>,
        _ => |to, from| copy(to, from, StoreHint::Cached),
    }
}

fn read_cast(of: &ScatterList<Region>, offset: usize, to: SpanMut<'_>, cast: Cast) {
    let (convert, from_size, to_size) = (converter(cast), cast.from.size(), cast.to.size());
    let (mut done, mut gathered) = (0, Vec::new());
    while done < to.len() {
        let (at, within) = ((offset + done) / to_size * from_size, (offset + done) % to_size);
        let whole = (to.len() - done) / to_size * from_size;
        if within > 0 || whole == 0 {
            // A socket may stop in the middle of an element.
            let (mut number, mut result) = ([0; 4], [0; 4]);
            of.read(at, (&mut number[..from_size]).into(), StoreHint::Cached);
            convert((&mut result[..to_size]).into(), number[..from_size].into());
            let len = (to_size - within).min(to.len() - done);
            copy(to.slice(done, len), result[within..][..len].into(), StoreHint::Cached);
            done += len;
            continue;
        }
        let from = match of.run_at(at..at + whole).filter(|run| run.len() >= from_size) {
            Some(run) => run.slice(0, run.len() / from_size * from_size),
            None => {
                gathered.resize(GATHERED.min(whole), 0);
                of.read(at, gathered.as_mut_slice().into(), StoreHint::Cached);
                gathered.as_slice().into()
            }
        };
        convert(to.slice(done, cast.yields(from.len())), from);
        done += cast.yields(from.len());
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
        let cast = Some(Cast { from: Float::F32, to: Float::BF16 });
        let selection = Selection { first: 24, run: 12, dims: vec![(3, 40)], cast };
        let numbers = [8f32, 15., 22., 10., 17., 24., 12., 19., 26.];
        let expected: Vec<_> = numbers.iter().flat_map(|n| n.to_le_bytes()[2..].to_vec()).collect();
        let bytes = value.select(&selection).unwrap();
        for range in (0..=18).flat_map(|start| (start..=18).map(move |end| start..end)) {
            assert_eq!(bytes.to_vec(range.clone()), expected[range]);
        }
        let cast = Some(Cast { from: Float::BF16, to: Float::F32 });
        let bytes = bytes.select(&Selection { cast, ..Selection::range(0, 18) }).unwrap();
        let expected = numbers.map(f32::to_le_bytes).concat();
        for range in (0..=36).flat_map(|start| (start..=36).map(move |end| start..end)) {
            assert_eq!(bytes.to_vec(range.clone()), expected[range]);
        }
    }
}
