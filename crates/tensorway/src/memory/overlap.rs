//! Finds targets that share memory. Strided ones may interleave without touching.
//!
//! The answer is exact. For the slices of one array it takes no time for each run, as it works on
//! the strides.

use std::ops::Range;

use tensorway_proto::layout::{Dim, Layout};

use super::Target;

/// Two of the targets that share memory, if any do.
pub(crate) fn find_overlap<'a>(
    targets: impl Iterator<Item = &'a Target>,
) -> Option<(usize, usize)> {
    find_among(targets.map(|target| (target.region().address(), target.layout())))
}

/// Each layout comes with the address of its lowest byte.
fn find_among<'a>(layouts: impl Iterator<Item = (usize, &'a Layout)>) -> Option<(usize, usize)> {
    let mut all: Vec<_> = layouts.enumerate().filter(|(_, (_, layout))| layout.len() > 0).collect();
    let extent = |&(_, (start, layout)): &(_, (usize, &Layout))| start..start + layout.extent();
    in_clusters(&mut all, extent, |cluster| {
        let dims: Vec<_> = cluster.iter().map(|(_, (_, layout))| longest_first(layout)).collect();
        let numbered = cluster.iter().zip(&dims).map(|(&(index, (start, layout)), dims)| {
            let (start, extent) = (start as isize, layout.extent() as isize);
            (index, Bytes { start, extent, dims })
        });
        find_by_column(&mut numbered.collect::<Vec<_>>())
    })
}

/// Sorts `items` by their ranges, and asks `find` about each cluster of two or more that meet.
fn in_clusters<T, N: Ord + Copy>(
    mut items: &mut [T],
    range: impl Fn(&T) -> Range<N>,
    find: impl Fn(&mut [T]) -> Option<(usize, usize)>,
) -> Option<(usize, usize)> {
    items.sort_by_key(|item| range(item).start);
    while let Some(first) = items.first() {
        let mut end = range(first).end;
        let meets = |item: &&T| {
            let next = range(item);
            let meets = next.start < end;
            end = end.max(next.end);
            meets
        };
        let (count, cluster) = (1 + items[1..].iter().take_while(meets).count(), items);
        let (cluster, rest) = cluster.split_at_mut(count);
        if count > 1
            && let found @ Some(_) = find(cluster)
        {
            return found;
        }
        items = rest;
    }
    None
}

/// Treats memory as rows, and compares only targets whose columns meet. Otherwise the columns of
/// one matrix would all be compared with each other. The first of `cluster` starts lowest.
fn find_by_column(cluster: &mut [(usize, Bytes)]) -> Option<(usize, usize)> {
    let (origin, row) = (cluster[0].1.start, cluster.iter().map(|(_, b)| b.step()).fold(0, gcd));
    let columns = |(_, bytes): &(usize, Bytes)| {
        let first = (bytes.start - origin) % row;
        first..first + bytes.split().1.extent
    };
    if row > 0 && cluster.iter().all(|each| columns(each).end <= row) {
        in_clusters(cluster, columns, find_by_pair)
    } else {
        find_by_pair(cluster)
    }
}

fn find_by_pair(cluster: &mut [(usize, Bytes)]) -> Option<(usize, usize)> {
    cluster.sort_by_key(|(_, bytes)| bytes.start);
    cluster.iter().enumerate().find_map(|(at, &(index, bytes))| {
        let mut near = cluster[at + 1..].iter().take_while(|(_, other)| other.start < bytes.end());
        let &(other, _) = near.find(|(_, other)| bytes.meets(*other))?;
        Some((index.min(other), index.max(other)))
    })
}

fn gcd(a: isize, b: isize) -> isize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The dimensions that it takes to reach every byte of `layout`, all with steps that go forwards.
fn longest_first(layout: &Layout) -> Vec<Dim> {
    let (mut run, mut dims) = layout.clone().into_runs();
    dims.iter_mut().for_each(|(_, step)| *step = step.abs());
    dims.sort_unstable_by_key(|&(_, step)| -step);
    // A transposed tensor has no gaps, however short its runs.
    while let Some((count, step)) = dims.pop_if(|(_, step)| *step as usize <= run) {
        run += (count - 1) * step as usize;
    }
    dims
}

/// A set of addresses: one run, repeated along each of `dims`.
#[derive(Clone, Copy)]
struct Bytes<'a> {
    start: isize,
    extent: isize,
    dims: &'a [Dim],
}

impl Bytes<'_> {
    fn end(self) -> isize {
        self.start + self.extent
    }

    /// The longest step, or zero for a single run.
    fn step(self) -> isize {
        self.dims.first().map_or(0, |&(_, step)| step)
    }

    /// How many of the longest steps there are, and what they repeat.
    fn split(self) -> (isize, Self) {
        let Some((&(count, step), dims)) = self.dims.split_first() else { return (0, self) };
        let steps = count as isize - 1;
        (steps, Self { start: self.start, extent: self.extent - steps * step, dims })
    }

    fn meets(self, other: Self) -> bool {
        let step = self.step();
        if self.start >= other.end() || other.start >= self.end() {
            return false;
        } else if step < other.step() {
            return other.meets(self);
        } else if step == 0 {
            return true;
        }
        // Where both take the same steps, only the difference between their indices matters.
        let (forwards, row) = self.split();
        let (backwards, other) = if other.step() == step { other.split() } else { (0, other) };
        let first = ((other.start - row.end()).div_euclid(step) + 1).max(-backwards);
        let last = (other.end() - 1 - row.start).div_euclid(step).min(forwards);
        (first..=last).any(|at| Self { start: row.start + at * step, ..row }.meets(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::HashSet;

    fn addresses((start, layout): &(usize, Layout)) -> HashSet<usize> {
        (0..layout.len()).flat_map(|at| layout.walk(at..at + 1)).map(|r| start + r.first).collect()
    }

    fn find(layouts: &[(usize, Layout)]) -> Option<(usize, usize)> {
        find_among(layouts.iter().map(|(start, layout)| (*start, layout)))
    }

    fn placed_layout() -> impl Strategy<Value = (usize, Layout)> {
        let step = prop_oneof![-40..40isize, Just(16), Just(-16), Just(64)];
        (0..90usize, 1..4usize, prop::collection::vec((1..5usize, step), 0..4))
            .prop_map(|(start, item, dims)| (start, Layout::strided(item, &dims).unwrap()))
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(4000))]

        #[test]
        fn an_overlap_is_found_exactly_if_a_byte_is_shared(
            layouts in prop::collection::vec(placed_layout(), 2..5),
        ) {
            let sets: Vec<_> = layouts.iter().map(addresses).collect();
            match find(&layouts) {
                Some((a, b)) => prop_assert!(a != b && !sets[a].is_disjoint(&sets[b])),
                None => prop_assert_eq!(
                    sets.iter().flatten().collect::<HashSet<_>>().len(),
                    sets.iter().map(HashSet::len).sum::<usize>()
                ),
            }
        }
    }

    #[test]
    fn the_last_element_of_a_vast_matrix_is_found_among_its_columns() {
        let (rows, columns) = (1 << 24, 1 << 16);
        let column = |at, rows| (at, Layout::strided(1, &[(rows, columns as isize)]).unwrap());
        let mut layouts: Vec<_> = (0..columns).map(|at| column(at, rows)).collect();
        assert_eq!(find(&layouts), None);
        layouts.push(column(rows * columns - 1, 2));
        assert_eq!(find(&layouts), Some((columns - 1, columns)));
    }
}
