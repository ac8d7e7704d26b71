//! Divides one mapping into blocks that never overlap.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::fork::Era;
use crate::mapping::{self, SharedFile};
use crate::region::{Region, RegionMut};
use crate::sync::Mutex;

/// Every block starts on a cache line, which suits any element type and any vector load.
const ALIGN: usize = 64;

/// The room that a block of `len` bytes takes.
pub fn footprint(len: usize) -> usize {
    len.max(1).checked_next_multiple_of(ALIGN).unwrap_or(usize::MAX)
}

/// The free ranges of an arena, merged with their neighbours.
#[derive(Default)]
struct Gaps {
    by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    total: usize,
}

impl Gaps {
    fn remove(&mut self, start: usize, len: usize) {
        self.by_start.remove(&start);
        self.by_len.remove(&(len, start));
        self.total -= len;
    }

    fn insert(&mut self, mut start: usize, mut len: usize) {
        if let Some((&before, &extent)) = self.by_start.range(..start).next_back()
            && before + extent == start
        {
            self.remove(before, extent);
            (start, len) = (before, extent + len);
        }
        if let Some(&extent) = self.by_start.get(&(start + len)) {
            self.remove(start + len, extent);
            len += extent;
        }
        if len > 0 {
            self.by_start.insert(start, len);
            self.by_len.insert((len, start));
            self.total += len;
        }
    }

    fn tightest(&self, len: usize) -> Option<(usize, usize)> {
        self.by_len.range((len, 0)..).next().copied()
    }
}

/// A mapping from which blocks are taken, and to which they return when dropped.
pub struct Arena {
    memory: RegionMut,
    gaps: Mutex<Gaps>,
    era: Era,
}

impl Arena {
    /// An arena of private memory.
    pub fn private(len: usize) -> io::Result<Arc<Self>> {
        mapping::private(len).map(Self::over)
    }

    /// An arena in a new file that peers can map. Commit the file before taking blocks.
    pub fn shared(name: &str, len: usize) -> io::Result<(Arc<Self>, SharedFile)> {
        let file = SharedFile::create(name, len)?;
        Ok((Self::over(file.bytes().clone()), file))
    }

    fn over(memory: RegionMut) -> Arc<Self> {
        let mut gaps = Gaps::default();
        gaps.insert(0, memory.len());
        Arc::new(Self { memory, gaps: Mutex::new(gaps), era: Era::now() })
    }

    /// The whole mapping. Write only the bytes of blocks that have been made into regions.
    pub fn memory(&self) -> &RegionMut {
        &self.memory
    }

    /// The bytes that blocks take.
    pub fn used(&self) -> usize {
        self.memory.len() - self.gaps.lock().total
    }

    /// The length of the smallest gap that holds `len` bytes.
    pub fn tightest(&self, len: usize) -> Option<usize> {
        self.gaps.lock().tightest(len).map(|(len, _)| len)
    }

    /// Finds the smallest gap of at least `room` bytes, and cuts consecutive blocks from it for
    /// as many of the leading `lens` as fit.
    pub fn take(self: &Arc<Self>, room: usize, lens: &[usize], blocks: &mut Vec<Block>) {
        let mut gaps = self.gaps.lock();
        let Some((mut left, mut offset)) = gaps.tightest(room) else { return };
        gaps.remove(offset, left);
        for &len in lens {
            let Some(rest) = left.checked_sub(footprint(len)) else { break };
            blocks.push(Block { arena: self.clone(), offset, len });
            (offset, left) = (offset + footprint(len), rest);
        }
        gaps.insert(offset, left);
    }
}

/// Bytes that their holder alone may use. They go back to the pool when dropped.
pub struct Block {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

impl Block {
    /// The address and length, for foreign code that writes while nothing borrows the block.
    pub fn as_raw_parts(&self) -> (*mut u8, usize) {
        (self.as_raw(), self.len)
    }

    fn as_raw(&self) -> *mut u8 {
        self.arena.memory.span_mut().slice(self.offset, self.len).as_mut_ptr()
    }

    /// The block that [`RegionMut::from`] was given, if nothing else holds its bytes.
    #[doc(hidden)]
    pub fn reclaim(region: RegionMut) -> Option<Self> {
        Arc::into_inner(region.into_owner().downcast::<Shared>().ok()?).map(|shared| shared.0)
    }
}

/// Keeps a block from being borrowed while regions point into it.
struct Shared(Block);

impl From<Block> for RegionMut {
    fn from(block: Block) -> Self {
        // SAFETY: the block keeps its arena mapped, and cannot be borrowed until it is reclaimed.
        unsafe { Self::from_raw(block.as_raw(), block.len, Arc::new(Shared(block))) }
    }
}

impl From<Block> for Region {
    fn from(block: Block) -> Self {
        RegionMut::from(block).into()
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: mapped memory is initialised, and no other block covers these bytes. Whoever has
        // the arena's whole memory writes only blocks that have become regions, as this has not.
        unsafe { std::slice::from_raw_parts(self.as_raw(), self.len) }
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_raw(), self.len) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever.
        if self.arena.era.is_current() {
            self.arena.gaps.lock().insert(self.offset, footprint(self.len));
        }
    }
}

impl std::fmt::Debug for Block {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Block({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn blocks_never_overlap_and_all_room_comes_back(
            steps in prop::collection::vec((prop::collection::vec(0..9000usize, 1..5), any::<usize>()), 1..60),
        ) {
            let arena = Arena::private(1 << 16).unwrap();
            let mut live: Vec<(u8, Block)> = Vec::new();
            for (mark, (lens, victim)) in (0u8..).zip(steps) {
                let mut blocks = Vec::new();
                arena.take(footprint(lens[0]), &lens, &mut blocks);
                blocks.iter_mut().for_each(|block| block.fill(mark));
                live.extend(blocks.into_iter().map(|block| (mark, block)));
                if !live.is_empty() {
                    live.swap_remove(victim % live.len());
                }
                prop_assert!(live.iter().all(|(mark, block)| block.iter().all(|byte| byte == mark)));
            }
            live.clear();
            prop_assert_eq!(arena.tightest(1), Some(1 << 16));
        }
    }
}
