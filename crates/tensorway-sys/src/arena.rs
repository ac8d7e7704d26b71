//! Divides one mapping into blocks that never overlap, and frees the pages that no block has used
//! for a while.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::fork::ForkGeneration;
use crate::gaps::Gaps;
use crate::lease;
use crate::mapping::{self, Backing, HUGE_PAGE, SharedFile, pages_of};
use crate::region::{Region, RegionMut};
use crate::sync::{Mutex, MutexGuard};

/// Every block starts on a cache line, which suits any element type and any vector load.
const ALIGN: usize = 64;

/// The room that a block of `len` bytes takes.
pub fn footprint(len: usize) -> usize {
    len.max(1).checked_next_multiple_of(ALIGN).unwrap_or(usize::MAX)
}

/// When a block in a huge page was last taken or dropped. Only [`Arena::age`] reads the clock.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastUse {
    Now,
    At(Instant),
    /// So long ago that the page has given back what it can.
    Expired,
}

#[derive(Clone, Copy)]
struct Page {
    last_use: LastUse,
    /// How many of its bytes have no memory behind them.
    cold: usize,
}

struct State {
    gaps: Gaps,
    /// The parts of dropped blocks that readers had leased when last asked, and their sum.
    kept: Vec<Range<usize>>,
    kept_len: usize,
    /// One for each huge page.
    pages: Vec<Page>,
    cold: usize,
    /// Whether the owner has heard of a use since every page last expired.
    active: bool,
}

impl State {
    /// Says whether the owner has yet to hear of it.
    fn touch(&mut self, bytes: Range<usize>) -> bool {
        self.pages[pages_of(bytes)].iter_mut().for_each(|page| page.last_use = LastUse::Now);
        !std::mem::replace(&mut self.active, true)
    }

    fn set_cold(&mut self, page: usize, cold: usize) {
        self.cold = self.cold - std::mem::replace(&mut self.pages[page].cold, cold) + cold;
    }
}

/// What [`Arena::age`] has found.
pub struct Ages {
    /// The huge pages that have been left alone for long enough, and have not been discarded since.
    pub due: Vec<usize>,
    /// Whether any other has been used more lately.
    pub recent: bool,
}

/// A mapping from which blocks are taken, and to which they return when dropped.
pub struct Arena {
    /// Never lent out if the arena is private, since a [`Block`] lends its bytes as a slice.
    pub(crate) memory: RegionMut,
    file: Option<SharedFile>,
    state: Mutex<State>,
    on_use: OnceLock<Box<dyn Fn() + Send + Sync>>,
    generation: ForkGeneration,
}

impl Arena {
    /// An arena of private memory.
    pub fn private(len: usize) -> io::Result<Arc<Self>> {
        Ok(Self::over(mapping::private(len)?, None))
    }

    /// An arena in a new file that peers can map. [`Self::warm`] a page before writing it.
    pub fn shared(name: &str, len: usize) -> io::Result<(Arc<Self>, SharedFile)> {
        let file = SharedFile::create(name, len)?;
        Ok((Self::over(file.bytes().clone(), Some(file.clone())), file))
    }

    fn over(memory: RegionMut, file: Option<SharedFile>) -> Arc<Self> {
        let mut gaps = Gaps::default();
        gaps.insert(0, memory.len());
        let cold = if file.is_some() { memory.len() } else { 0 };
        let page =
            |at| Page { last_use: LastUse::Now, cold: cold.saturating_sub(at).min(HUGE_PAGE) };
        let pages = (0..memory.len()).step_by(HUGE_PAGE).map(page).collect();
        let state =
            Mutex::new(State { gaps, kept: Vec::new(), kept_len: 0, pages, cold, active: false });
        let (on_use, generation) = (OnceLock::new(), ForkGeneration::now());
        Arc::new(Self { memory, file, state, on_use, generation })
    }

    /// Has `notify` called at the first use, and at the first after [`Self::age`] has found no
    /// recent one. Only the first call of this counts.
    pub fn on_use(&self, notify: impl Fn() + Send + Sync + 'static) {
        self.on_use.get_or_init(|| Box::new(notify));
    }

    fn notify(&self, state: MutexGuard<'_, State>, is_new: bool) {
        drop(state);
        if is_new && let Some(notify) = self.on_use.get() {
            notify();
        }
    }

    /// The addresses of the whole mapping.
    pub fn addresses(&self) -> Range<usize> {
        self.memory.addresses()
    }

    /// The whole mapping, if it is shared.
    pub fn shared_memory(&self) -> Option<&Region> {
        self.file.as_ref().map(|file| &**file.bytes())
    }

    /// The bytes that blocks take.
    pub fn used(&self) -> usize {
        let state = self.state.lock();
        self.memory.len() - state.gaps.total - state.kept_len
    }

    /// The bytes of dropped blocks that readers have leased, as of the latest [`Self::reclaim`].
    pub fn kept(&self) -> usize {
        self.state.lock().kept_len
    }

    /// Takes back what readers no longer have leased.
    pub fn reclaim(&self) {
        let mut state = self.state.lock();
        state.kept_len = 0;
        let kept = std::mem::take(&mut state.kept);
        let is_new = kept.into_iter().fold(false, |is_new, it| self.free(&mut state, it) | is_new);
        self.notify(state, is_new);
    }

    /// Makes gaps of `range`, but for the parts that readers have leased. Says what [`State::touch`] does.
    fn free(&self, state: &mut State, range: Range<usize>) -> bool {
        let mut is_new = false;
        let mut kept = self.file.as_ref().map_or(Vec::new(), |file| file.leased(range.clone()));
        if kept.is_empty() {
            state.gaps.insert(range.start, range.len());
            return state.touch(range);
        }
        // Gaps stay aligned, so two leases may come to share a cache line.
        kept.iter_mut()
            .for_each(|it| *it = it.start / ALIGN * ALIGN..it.end.next_multiple_of(ALIGN));
        kept.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = next.end).is_some());
        for gap in lease::between(range, &kept) {
            state.gaps.insert(gap.start, gap.len());
            is_new |= state.touch(gap);
        }
        state.kept_len += kept.iter().map(Range::len).sum::<usize>();
        state.kept.extend(kept);
        is_new
    }

    /// The smallest gap that holds `len` bytes.
    pub fn tightest(&self, len: usize) -> Option<Range<usize>> {
        self.state.lock().gaps.tightest(len).map(|(len, start)| start..start + len)
    }

    /// Finds the smallest gap of at least `room` bytes, and cuts consecutive blocks from it for
    /// as many of the leading `lens` as fit. Says where they lie.
    pub fn take(
        self: &Arc<Self>,
        room: usize,
        lens: &[usize],
        blocks: &mut Vec<RegionMut>,
    ) -> Range<usize> {
        let mut state = self.state.lock();
        let Some((mut left, start)) = state.gaps.tightest(room) else { return 0..0 };
        state.gaps.remove(start, left);
        let mut offset = start;
        for &len in lens {
            let Some(rest) = left.checked_sub(footprint(len)) else { break };
            blocks.push(Block(Allocation { arena: self.clone(), offset, len }).into());
            (offset, left) = (offset + footprint(len), rest);
        }
        state.gaps.insert(offset, left);
        let is_new = state.touch(start..offset);
        self.notify(state, is_new);
        start..offset
    }

    /// The bytes of one huge page. The last may be short.
    pub fn page(&self, page: usize) -> Range<usize> {
        page * HUGE_PAGE..self.memory.len().min((page + 1) * HUGE_PAGE)
    }

    /// Finds the huge pages in which no block has been taken or dropped for `hold`.
    pub fn age(&self, now: Instant, hold: Duration) -> Ages {
        let (mut state, mut ages) = (self.state.lock(), Ages { due: Vec::new(), recent: false });
        for (index, page) in state.pages.iter_mut().enumerate() {
            if page.last_use == LastUse::Now {
                page.last_use = LastUse::At(now);
            }
            match page.last_use {
                LastUse::At(then) if now - then >= hold => ages.due.push(index),
                LastUse::At(_) => ages.recent = true,
                _ => {}
            }
        }
        state.active = ages.recent;
        ages
    }

    /// Frees the unused parts of a page that is [due](Ages::due), unless it has been used since, and
    /// says how many bytes.
    pub fn discard(&self, page: usize) -> usize {
        // The lock keeps blocks from being taken out of the gaps meanwhile.
        let (mut state, whole) = (self.state.lock(), self.page(page));
        if !matches!(state.pages[page].last_use, LastUse::At(_)) {
            return 0;
        }
        state.pages[page].last_use = LastUse::Expired;
        let (gaps, was_cold) = (state.gaps.pages_in(whole.clone()), state.pages[page].cold);
        let free: usize = gaps.iter().map(Range::len).sum();
        // Splitting a huge page that is mostly in use would cost its users more than it saves.
        // Readers map a value only while half of it lies in huge pages, so a shared one is split later.
        let least = if self.file.is_some() { whole.len() / 8 * 7 } else { whole.len() / 2 };
        if free <= was_cold || free < least {
            return 0;
        }
        let memory = self.memory.span_mut();
        if self.file.is_none() && free < whole.len() {
            // Otherwise khugepaged would fill the holes in again.
            mapping::allow_huge_pages(memory, false);
        }
        let discard = |gap: &&Range<usize>| match &self.file {
            Some(file) => file.discard_range(gap.start, gap.len()).is_ok(),
            // SAFETY: no block covers a gap.
            None => unsafe { mapping::discard_private(memory.slice(gap.start, gap.len())).is_ok() },
        };
        // Memory that the program has locked cannot be discarded.
        if gaps.iter().filter(discard).count() == 0 {
            return 0;
        }
        state.set_cold(page, free);
        free - was_cold
    }

    /// The bytes that have no memory behind them.
    pub fn cold(&self) -> usize {
        self.state.lock().cold
    }

    /// The huge pages under `range` that lack memory, and how many bytes they lack.
    pub fn cold_under(&self, range: Range<usize>) -> (Vec<usize>, usize) {
        let state = self.state.lock();
        let pages: Vec<_> = pages_of(range).filter(|&page| state.pages[page].cold > 0).collect();
        let bytes = pages.iter().map(|&page| state.pages[page].cold).sum();
        (pages, bytes)
    }

    /// The free bytes that have memory behind them, at least.
    pub fn warm_room(&self) -> usize {
        let state = self.state.lock();
        state.gaps.total.saturating_sub(state.cold)
    }

    /// Gives memory to a huge page. One of a private arena gets it by being written.
    pub fn warm(&self, page: usize) -> io::Result<()> {
        let range = self.page(page);
        match &self.file {
            Some(file) => file.commit(range.start, range.len())?,
            None => mapping::allow_huge_pages(self.memory.span_mut(), true),
        }
        let mut state = self.state.lock();
        // A page that no block holds may have been discarded again meanwhile.
        if self.file.as_ref().is_none_or(|file| *file.pages[page].lock() != Backing::Holes) {
            state.set_cold(page, 0);
        }
        let is_new = state.touch(range);
        self.notify(state, is_new);
        Ok(())
    }
}

/// A range of an arena, which goes back to it when dropped.
struct Allocation {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

/// Bytes that their holder alone may use. They go back to the pool when dropped.
pub struct Block(Allocation);

impl Block {
    /// The address and length, for foreign code that writes while nothing borrows the block.
    pub fn as_raw_parts(&self) -> (*mut u8, usize) {
        let Allocation { arena, offset, len } = &self.0;
        (arena.memory.span_mut().slice(*offset, *len).as_mut_ptr(), *len)
    }

    /// The block of a private arena that `region` lies in, if nothing else holds its bytes.
    #[doc(hidden)]
    pub fn reclaim(region: RegionMut) -> Option<Self> {
        let allocation: Allocation = Arc::into_inner(region.into_owner().downcast().ok()?)?;
        allocation.arena.file.is_none().then_some(Self(allocation))
    }
}

impl From<Block> for RegionMut {
    fn from(block: Block) -> Self {
        let (start, len) = block.as_raw_parts();
        // SAFETY: the allocation keeps its arena mapped, and cannot be borrowed until it is reclaimed.
        unsafe { Self::from_raw(start, len, Arc::new(block.0)) }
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
        let (start, len) = self.as_raw_parts();
        // SAFETY: mapped memory is initialised. The arena is private, so only this block and regions
        // made from it reach these bytes, and no such region is left.
        unsafe { std::slice::from_raw_parts(start, len) }
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.as_raw_parts();
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever.
        if self.arena.generation.is_current() {
            let range = self.offset..self.offset + footprint(self.len);
            let mut state = self.arena.state.lock();
            // It counts as a use even if readers keep all of it, so that the owner hears of them.
            let is_new = state.touch(range.clone()) | self.arena.free(&mut state, range);
            self.arena.notify(state, is_new);
        }
    }
}

impl std::fmt::Debug for Block {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Block({} bytes)", self.0.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn bytes_that_anything_else_can_write_are_not_lent_as_a_slice() {
        let ((shared, _file), private) =
            (Arena::shared("test", 64).unwrap(), Arena::private(64).unwrap());
        let mut blocks = Vec::new();
        shared.take(64, &[64], &mut blocks);
        private.take(64, &[64], &mut blocks);
        assert!(private.shared_memory().is_none() && Block::reclaim(blocks[1].clone()).is_none());
        assert!(
            Block::reclaim(blocks.remove(0)).is_none()
                && Block::reclaim(blocks.remove(0)).is_some()
        );
    }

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
                let mut blocks: Vec<_> = blocks.into_iter().map(|it| Block::reclaim(it).unwrap()).collect();
                blocks.iter_mut().for_each(|block| block.fill(mark));
                live.extend(blocks.into_iter().map(|block| (mark, block)));
                if !live.is_empty() {
                    live.swap_remove(victim % live.len());
                }
                if victim % 3 == 0 {
                    for page in arena.age(Instant::now(), Duration::ZERO).due {
                        arena.discard(page);
                    }
                }
                prop_assert!(live.iter().all(|(mark, block)| block.iter().all(|byte| byte == mark)));
            }
            live.clear();
            prop_assert_eq!(arena.tightest(1), Some(0..1 << 16));
        }
    }
}
