//! Hands out a unit's memory. A request may be met in several extents, so whatever is not more
//! than the free bytes is granted, however they are scattered.

use tensorway_proto::store::Extent;
use tensorway_sys::gaps::Gaps;

/// While there is untouched memory, a smaller gap is left to grow by merging. An extent this long
/// is copied at full speed.
const MIN_PIECE: usize = 64 << 10;

pub(super) struct Space {
    capacity: u64,
    /// Nothing from here on has ever been handed out, so those pages are cold.
    top: u64,
    /// The free ranges below `top`, merged with their neighbours.
    gaps: Gaps,
    free: u64,
}

impl Space {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, top: 0, gaps: Gaps::default(), free: capacity }
    }

    pub fn free(&self) -> u64 {
        self.free
    }

    /// Takes as few extents as it can, and warm ones before cold ones.
    pub fn take(&mut self, len: u64) -> Option<Vec<Extent>> {
        self.free = self.free.checked_sub(len)?;
        let (mut taken, mut left) = (Vec::new(), len);
        while left > 0 {
            let cold = self.capacity - self.top;
            let largest = || self.gaps.largest().filter(|&(len, _)| len >= MIN_PIECE || cold == 0);
            let part = match self.gaps.tightest(left as usize).or_else(largest) {
                Some((len, start)) => {
                    let used = len.min(left as usize);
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
        Some(taken)
    }

    pub fn give_back(&mut self, gap: Extent) {
        self.free += gap.len;
        self.gaps.insert(gap.start as usize, gap.len as usize);
    }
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
                    live.swap_remove(victim / 3 % live.len()).into_iter().for_each(|gap| space.give_back(gap));
                }
            }
            live.concat().into_iter().for_each(|gap| space.give_back(gap));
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
                victim.into_iter().for_each(|gap| space.give_back(gap));
            }
            live.push(space.take(len).unwrap());
        }
        let extents = live.concat().len();
        assert!(extents < 4 * live.len(), "{extents} extents for {} values", live.len());
    }
}
