//! Finds targets that share memory. Strided ones may interleave without touching.

use std::ops::Range;

use super::Target;

/// The most runs that are compared among targets whose extents meet. It keeps the check of a huge
/// fused weight cheaper than the copy into it.
const MAX_RUNS: usize = 1 << 16;

/// Two of the targets that surely share memory.
pub(crate) fn find_overlap<'a>(
    targets: impl Iterator<Item = &'a Target>,
) -> Option<(usize, usize)> {
    let mut targets: Vec<_> = targets.enumerate().filter(|(_, target)| target.len() > 0).collect();
    targets.sort_by_key(|(_, target)| target.region().address());
    let mut rest = &targets[..];
    while !rest.is_empty() {
        let mut end = 0;
        let meets = |(_, target): &&(usize, &Target)| {
            let start = target.region().address();
            let meets = end == 0 || start < end;
            end = end.max(start + target.layout().extent());
            meets
        };
        let neighbours;
        (neighbours, rest) = rest.split_at(rest.iter().take_while(meets).count());
        if let found @ Some(_) = compare(neighbours) {
            return found;
        }
    }
    None
}

fn compare(neighbours: &[(usize, &Target)]) -> Option<(usize, usize)> {
    if neighbours.len() < 2 {
        return None;
    }
    let share = MAX_RUNS.div_ceil(neighbours.len());
    let of_each = |&(index, target)| runs(target).take(share).map(move |run| (run, index));
    let mut all: Vec<_> = neighbours.iter().flat_map(of_each).collect();
    all.sort_by_key(|(run, _)| run.start);
    let pair = all.windows(2).find(|pair| pair[1].0.start < pair[0].0.end)?;
    Some((pair[0].1, pair[1].1))
}

fn runs(target: &Target) -> impl Iterator<Item = Range<usize>> {
    let (base, layout) = (target.region().address(), target.layout());
    // A transposed tensor has no gaps, however short its runs.
    let solid = (layout.len() == layout.extent()).then(|| base..base + layout.len());
    let walked = layout.walk(0..if solid.is_some() { 0 } else { layout.len() });
    solid.into_iter().chain(walked.flat_map(move |runs| {
        (0..runs.count).map(move |at| {
            let start = (base + runs.first).wrapping_add_signed(at as isize * runs.step);
            start..start + runs.run
        })
    }))
}
