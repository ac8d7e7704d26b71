//! Patches, which turn a reader's copy of a block of a value's base into that block of the value.
//!
//! A patch knows nothing of dtypes. It sets *units* of two bytes, so NaNs and signed zeros are bits
//! like any others. It has their new bytes and not a difference, so applying it twice does no harm.

use serde::{Deserialize, Serialize};

/// The bytes that a patch sets at a time.
pub const UNIT: usize = 2;
/// The most bytes that one patch is for. A unit's index then has 16 bits, and a block stays in the
/// cache between its copy and its hash.
pub const MAX_BLOCK: usize = UNIT << 16;
/// The most bytes that the patches of one request are for. It bounds a turn of a serving thread.
pub const MAX_BATCH: usize = 4 << 20;

/// An entry is a unit's index in its block, as a little-endian `u16`, and then its new bytes.
const ENTRY: usize = 2 + UNIT;
const LINE: usize = 64;

/// What a source says of one block.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Patch {
    /// It has no record of what has changed there.
    NoBase,
    /// So much has changed that reading the block is faster.
    Dense,
    /// What has changed.
    Sparse(Sparse),
}

/// The units of a block that have changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sparse {
    /// XXH3-128 of the whole block as it is now.
    hash: [u8; 16],
    #[serde(with = "serde_bytes")]
    entries: Vec<u8>,
}

fn hash(block: &[u8]) -> [u8; 16] {
    twox_hash::XxHash3_128::oneshot(block).to_le_bytes()
}

/// Room for a block. It starts on a cache line, so that no load of the hash straddles two.
pub struct BlockBuffer(Vec<u8>);

impl Default for BlockBuffer {
    fn default() -> Self {
        Self(vec![0; MAX_BLOCK + LINE])
    }
}

impl BlockBuffer {
    /// Its first `len` bytes. Panics if that is over [`MAX_BLOCK`].
    pub fn first(&mut self, len: usize) -> &mut [u8] {
        let start = self.0.as_ptr().addr().wrapping_neg() % LINE;
        &mut self.0[start..][..MAX_BLOCK][..len]
    }
}

impl Sparse {
    /// Whether a patch of so many units is worth having. It is then at most half of its block.
    pub fn pays(units: usize, block_len: usize) -> bool {
        units * ENTRY <= block_len / 2
    }

    /// The patch that sets these units of `block`. A block of odd length has half of its last one.
    pub fn new(block: &[u8], units: &[u16]) -> Self {
        let (whole, rest) = block.as_chunks::<UNIT>();
        let last = [rest.first().copied().unwrap_or(0), 0];
        let entry = |&unit: &u16| {
            let ([low, high], [a, b]) =
                (unit.to_le_bytes(), *whole.get(usize::from(unit)).unwrap_or(&last));
            [low, high, a, b]
        };
        let entries: Vec<[u8; ENTRY]> = units.iter().map(entry).collect();
        Self { hash: hash(block), entries: entries.into_flattened() }
    }

    /// Its size on the wire, nearly.
    pub fn nbytes(&self) -> usize {
        self.hash.len() + self.entries.len()
    }

    /// The index of each unit that it sets.
    pub fn units(&self) -> impl ExactSizeIterator<Item = usize> {
        let entries = self.entries.as_chunks::<ENTRY>().0.iter();
        entries.map(|&[low, high, ..]| u16::from_le_bytes([low, high]).into())
    }

    /// Patches `block`, and says whether it has become the source's.
    #[must_use]
    pub fn apply(&self, block: &mut [u8]) -> bool {
        let (whole, rest) = block.as_chunks_mut::<UNIT>();
        let count = whole.len();
        for &[low, high, a, b] in self.entries.as_chunks::<ENTRY>().0 {
            let unit = usize::from(u16::from_le_bytes([low, high]));
            match (whole.get_mut(unit), rest.first_mut()) {
                (Some(bytes), _) => *bytes = [a, b],
                (None, Some(byte)) if unit == count => *byte = a,
                _ => return false,
            }
        }
        hash(block) == self.hash
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_patch_is_accepted_just_if_it_makes_the_block_of_its_source(
            pairs in prop::collection::vec((0..2u8, 0..2u8), 1..8),
            units in prop::collection::vec(0..5u16, 0..6),
        ) {
            let (mut old, new): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
            let fits = units.iter().all(|&unit| usize::from(unit) * UNIT < new.len());
            let covered = |at: usize| old[at] == new[at] || units.contains(&((at / UNIT) as u16));
            let expected = fits && (0..new.len()).all(covered);
            prop_assert_eq!(Sparse::new(&new, &units).apply(&mut old), expected);
            prop_assert!(!expected || old == new);
        }
    }
}
