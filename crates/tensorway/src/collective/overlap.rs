//! Tensors of one call that share memory.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::ops::Range;

use tensorway_sys::copy::StoreHint;
use tensorway_sys::mapping;

use super::operation::{Input, Output, Tensor, mismatch};
use crate::memory::{ScatterList, find_overlap};
use crate::{Region, RegionMut, Result, View};

fn start<R: Borrow<Region>>(view: &View<R>) -> usize {
    view.region().borrow().address()
}

/// Keeps one of each set of identical views, such as tied weights, so that it is reduced once.
pub(super) fn drop_repeats<R: Borrow<Region>>(tensors: &mut Vec<Tensor<R>>) {
    if tensors.len() > 1 {
        let mut seen = HashMap::<_, Vec<_>>::new();
        tensors.retain(|Tensor { view, dtype }| {
            let (here, form) =
                (seen.entry(start(view)).or_default(), (view.layout().clone(), *dtype));
            let is_new = view.len() == 0 || !here.contains(&form);
            here.extend((is_new && view.len() > 0).then_some(form));
            is_new
        });
    }
}

/// Refuses outputs in which two elements surely have one address.
pub(super) fn check_outputs(outputs: &[Output]) -> Result<()> {
    if outputs.iter().any(|output| output.view.layout().may_overlap_itself()) {
        return Err(mismatch(
            "an output has elements that share memory, as an expanded tensor does",
        ));
    }
    if outputs.len() == 1 {
        return Ok(());
    }
    match find_overlap(outputs.iter().map(|output| &output.view)) {
        Some((a, b)) => Err(mismatch(format!("output tensors {a} and {b} share memory"))),
        None => Ok(()),
    }
}

/// Whether writing the outputs might change the inputs.
pub(super) fn crosses(outputs: &[Output], inputs: &[Input]) -> bool {
    fn extent<R: Borrow<Region>>(Tensor { view, .. }: &Tensor<R>) -> Range<usize> {
        start(view)..start(view) + view.layout().extent()
    }
    if outputs.is_empty() || inputs.is_empty() {
        return false;
    }
    let written = outputs.iter().map(|output| (extent(output), 0));
    let mut extents: Vec<_> =
        written.chain(inputs.iter().map(|input| (extent(input), 1))).collect();
    extents.sort_by_key(|(extent, _)| extent.start);
    let mut reach = [0; 2];
    extents.into_iter().filter(|(extent, _)| !extent.is_empty()).any(|(extent, side)| {
        reach[side] = extent.end.max(reach[side]);
        extent.start < reach[1 - side]
    })
}

/// Whether `len` bytes of each scatter list, from the given offsets, are the same bytes.
pub(super) fn coincide(
    (output, output_start): (&ScatterList<RegionMut>, usize),
    (input, input_start): (&ScatterList<Region>, usize),
    len: usize,
) -> bool {
    fn addresses<R: Borrow<Region> + Clone>(
        list: &ScatterList<R>,
        range: Range<usize>,
    ) -> Option<Vec<Range<usize>>> {
        let place = |(view, part, _): (&View<R>, Range<usize>, _)| {
            view.layout().is_contiguous().then(|| start(view) + part.start..start(view) + part.end)
        };
        let mut ranges: Vec<_> = list.parts(range).map(place).collect::<Option<_>>()?;
        ranges.dedup_by(|next, last| {
            let adjoins = last.end == next.start;
            if adjoins {
                last.end = next.end;
            }
            adjoins
        });
        Some(ranges)
    }
    let written = addresses(output, output_start..output_start + len);
    written.is_some() && written == addresses(input, input_start..input_start + len)
}

/// The copy of an input that an output overlaps. It is made when the call's turn comes, since an
/// earlier call may still be writing the input.
pub(super) struct InputCopy {
    from: ScatterList<Region>,
    into: RegionMut,
}

impl InputCopy {
    /// Points `input` at the memory that [`Self::fill`] will fill.
    pub fn new(input: &mut ScatterList<Region>) -> Result<Option<Self>> {
        if input.is_on_device() {
            return Err(mismatch("an input on a device overlaps an output; pass a clone of it"));
        }
        if input.len() == 0 {
            return Ok(None);
        }
        let into = mapping::private(input.len())?;
        let from = std::mem::replace(input, ScatterList::of([Region::from(into.clone()).into()]));
        Ok(Some(Self { from, into }))
    }

    pub fn fill(self) {
        self.from.read(0, self.into.span_mut(), StoreHint::Cached);
    }
}
