//! Warm memory: private arenas for results, and shared ones for copied values, under one limit.
//!
//! The first touch of a page costs several times the copy into it, so memory that falls out of
//! use is kept for a while. After that an unused arena is dropped, and a partly used one gives
//! back its free pages.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tensorway_proto::units::Size;
use tensorway_sys::arena::{Arena, footprint};
use tensorway_sys::mapping::HUGE_PAGE;
use tensorway_sys::region::{RegionMut, Span};
use tensorway_sys::sync::Mutex;

use super::trimmer::Retention;
use super::{ArenaMemory, Cache, Segment, Trimmer, Workers, new_file_id};
use crate::host;
use crate::runtime::descriptors;
use crate::runtime::wait::Deadline;
use crate::{Error, ErrorKind, PoolStats, Result};

/// Small requests share arenas, which double in size up to this.
const GROWTH_STEP: usize = 32 << 20;
/// A block this small is often kept, like a loss for a plot. Such blocks have arenas of their own,
/// where they cannot break up the room for large ones.
const TINY: usize = 4096;
const PAGE: usize = 4096;

/// What an arena is for.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    shared: bool,
    tiny: bool,
}

#[derive(Clone)]
struct Chunk {
    arena: Arc<Arena>,
    backing: Arc<ArenaMemory>,
    /// Set if peers can map the arena.
    segment: Option<Arc<Segment>>,
    class: Class,
}

impl Chunk {
    fn len(&self) -> usize {
        self.arena.addresses().len()
    }

    fn warm(&self) -> usize {
        self.len() - self.arena.cold()
    }

    /// Gives memory to huge pages of a shared arena. A private one gets it by being written.
    fn commit(&self, pages: &[usize], workers: &Workers, deadline: &Deadline) -> Result<()> {
        let Some(segment) = &self.segment else { return Ok(()) };
        workers.each(pages.len(), deadline, |index| {
            deadline.check()?;
            let page = self.arena.page(pages[index]);
            Ok(segment.file.commit(page.start, page.len())?)
        })
    }

    fn discard(&self, pages: &[usize]) -> usize {
        let file = self.segment.as_ref().map(|segment| &segment.file);
        let discard =
            |&page| self.backing.registrations.while_discarding(|| self.arena.discard(page, file));
        pages.iter().map(discard).sum()
    }
}

struct State {
    chunks: Vec<Chunk>,
    /// The length of all arenas, with those that are still being made.
    reserved: usize,
    limit: usize,
    retention: Retention,
}

pub(crate) struct Pool {
    state: Mutex<State>,
    trimmer: Trimmer,
}

impl Pool {
    pub fn new(limit: usize) -> Arc<Self> {
        let state = State { chunks: Vec::new(), reserved: 0, limit, retention: Retention::new() };
        let pool = Arc::new_cyclic(|pool: &Weak<Self>| Self {
            state: Mutex::new(state),
            trimmer: Trimmer::new(pool.clone()),
        });
        descriptors::register(Arc::downgrade(&pool));
        pool
    }

    pub fn set_limit(&self, limit: usize) {
        self.state.lock().limit = limit;
    }

    pub fn stats(&self) -> PoolStats {
        let state = self.state.lock();
        let cold: usize = state.chunks.iter().map(|chunk| chunk.arena.cold()).sum();
        PoolStats { used: state.used(), reserved: state.reserved - cold, limit: state.limit }
    }

    pub fn trim(&self) -> usize {
        self.free_idle(Instant::now(), Duration::ZERO).0
    }

    /// Frees what has not been used for `retention`. Says how much, and whether more may become due.
    fn free_idle(&self, now: Instant, retention: Duration) -> (usize, bool) {
        let (chunks, mut freed, mut more) = (self.state.lock().chunks.clone(), 0, false);
        for chunk in chunks {
            let ages = chunk.arena.age(now, retention);
            more |= ages.recent;
            let is_this = |other: &Chunk| Arc::ptr_eq(&other.arena, &chunk.arena);
            if !ages.recent && !self.state.lock().drop_unused(usize::MAX, is_this).is_empty() {
                freed += chunk.warm();
            } else if !ages.recent || chunk.backing.registrations.is_empty() {
                // A busy arena that RDMA uses is left alone, as registering it anew would bring
                // its pages back at once.
                freed += chunk.discard(&ages.due);
            }
        }
        (freed, more)
    }

    /// The private arena that `bytes` lie in, if any.
    pub fn backing(&self, bytes: Span<'_>) -> Option<Arc<ArenaMemory>> {
        let holds = |chunk: &&Chunk| !chunk.class.shared && chunk.backing.locate(bytes).is_some();
        self.state.lock().chunks.iter().find(holds).map(|chunk| chunk.backing.clone())
    }

    /// A private block for each length. Tiny ones aside, they are adjacent where there is room, and
    /// otherwise fill the gaps, so that one tensor kept from each result does not pin an arena each.
    pub fn private(&self, lens: &[usize]) -> Result<Vec<RegionMut>> {
        let count = lens.iter().filter(|&&len| len <= TINY).count();
        if count == 0 || count == lens.len() {
            return self.private_of(count > 0, lens);
        }
        let (tiny, large): (Vec<_>, Vec<_>) = lens.iter().partition(|&&len| len <= TINY);
        let mut large = self.private_of(false, &large)?.into_iter();
        let mut tiny = self.private_of(true, &tiny)?.into_iter();
        let next = |&len: &usize| if len <= TINY { tiny.next() } else { large.next() };
        Ok(lens.iter().filter_map(next).collect())
    }

    fn private_of(&self, tiny: bool, lens: &[usize]) -> Result<Vec<RegionMut>> {
        let (class, mut blocks) = (Class { shared: false, tiny }, Vec::with_capacity(lens.len()));
        while let rest @ [first, ..] = &lens[blocks.len()..] {
            let (mut state, first) = (self.state.lock(), footprint(*first));
            // Summing at every gap would take quadratic time.
            let room = if blocks.is_empty() { total_footprint(rest) } else { first };
            if let Some((chunk, room)) = [room, first]
                .into_iter()
                .find_map(|room| Some((state.tightest(class, room)?, room)))
            {
                let taken = chunk.arena.take(room, rest, &mut blocks);
                if let (pages, bytes @ 1..) = chunk.arena.cold_under(taken) {
                    let arena = chunk.arena.clone();
                    drop(state);
                    self.grow(bytes, || Ok(()))?;
                    arena.set_warm(&pages);
                }
                continue;
            }
            let (len, dropped) = state.reserve(class, total_footprint(rest))?;
            drop((state, dropped));
            self.add(len, len, || {
                let arena = Arena::private(len)?;
                arena.take(first, rest, &mut blocks);
                Ok(Chunk { backing: ArenaMemory::new(&arena, true), arena, segment: None, class })
            })?;
        }
        Ok(blocks)
    }

    /// A block that peers can map, with the segment that it lies in.
    pub fn shared(
        &self,
        len: usize,
        workers: &Workers,
        deadline: &Deadline,
    ) -> Result<(RegionMut, Arc<Segment>)> {
        let (class, room) = (Class { shared: true, tiny: len <= TINY }, footprint(len));
        let (mut state, mut blocks) = (self.state.lock(), Vec::with_capacity(1));
        let mut segment = None;
        if let Some(chunk) = state.tightest(class, room) {
            let taken = chunk.arena.take(room, &[len], &mut blocks);
            segment.clone_from(&chunk.segment);
            if let (pages, bytes @ 1..) = chunk.arena.cold_under(taken) {
                let chunk = chunk.clone();
                drop(state);
                self.grow(bytes, || chunk.commit(&pages, workers, deadline))?;
                chunk.arena.set_warm(&pages);
            }
        } else {
            let (size, dropped) = state.reserve(class, room)?;
            drop((state, dropped));
            let warm = size.min(room.max(GROWTH_STEP));
            self.add(size, warm, || {
                let make = || Ok(Arena::shared("tensorway-values", size)?);
                let (arena, file) = descriptors::retry_with_room(make)?;
                let backing = ArenaMemory::new(&arena, false);
                segment =
                    Some(Segment { id: new_file_id(), file, backing: backing.clone() }.into());
                let chunk = Chunk { arena, backing, segment: segment.clone(), class };
                let pages: Vec<_> = (0..warm.div_ceil(HUGE_PAGE)).collect();
                chunk.commit(&pages, workers, deadline)?;
                chunk.arena.set_cold_from(pages.len());
                chunk.arena.take(room, &[len], &mut blocks);
                Ok(chunk)
            })?;
        }
        Ok(blocks.pop().zip(segment).expect("a shared arena had room for the block"))
    }

    /// Makes a reserved arena of `len` bytes, of which `warm` get memory at once.
    fn add(&self, len: usize, warm: usize, make: impl FnOnce() -> Result<Chunk>) -> Result<()> {
        let chunk = self.grow(warm, make).inspect_err(|_| self.state.lock().reserved -= len)?;
        let trimmer = self.trimmer.clone();
        chunk.arena.on_use(move || trimmer.wake());
        self.state.lock().chunks.push(chunk);
        self.trimmer.wake();
        Ok(())
    }

    /// Takes `bytes` more from the system, without holding the lock, since that can take a second.
    fn grow<T>(&self, bytes: usize, take: impl FnOnce() -> Result<T>) -> Result<T> {
        self.state.lock().retention.grew(bytes, Instant::now());
        let taken = match host::memory::available_memory() {
            Some(available) if available < bytes => Err(Error::new(
                ErrorKind::Capacity,
                format!("the host or container has only {} free", Size(available as u64)),
            )),
            _ => take(),
        };
        taken.map_err(|error| {
            error.during(format_args!("cannot add {} to the pool", Size(bytes as u64)))
        })
    }
}

impl Cache for Pool {
    fn expire(&self, now: Instant) -> bool {
        let PoolStats { used, reserved, .. } = self.stats();
        let retention = self.state.lock().retention.time(reserved.saturating_sub(used));
        let (freed, more) = self.free_idle(now, retention);
        if freed > 0 {
            let PoolStats { used, reserved, .. } = self.stats();
            self.state.lock().retention.shrank(freed, reserved.saturating_sub(used), now);
        }
        more
    }
}

impl descriptors::Idle for Pool {
    fn close_idle(&self) -> bool {
        let dropped = self.state.lock().drop_unused(usize::MAX, |chunk| chunk.class.shared);
        !dropped.is_empty()
    }
}

fn total_footprint(lens: &[usize]) -> usize {
    lens.iter().fold(0, |sum, &len| sum.saturating_add(footprint(len)))
}

impl State {
    fn used(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.arena.used()).sum()
    }

    /// The arena with the smallest gap of `room`. In a full pool, it may be one for other sizes.
    fn tightest(&self, class: Class, room: usize) -> Option<&Chunk> {
        let among = |class| {
            let chunks = self.chunks.iter().filter(|chunk| chunk.class == class);
            let gaps = chunks.filter_map(|chunk| Some((chunk.arena.tightest(room)?, chunk)));
            gaps.min_by_key(|(gap, _)| *gap).map(|(_, chunk)| chunk)
        };
        let is_full = self.limit.saturating_sub(self.reserved) < room.saturating_add(PAGE);
        among(class).or_else(|| is_full.then(|| among(Class { tiny: !class.tiny, ..class }))?)
    }

    /// Takes out unused arenas that match, until they come to `wanted` bytes.
    fn drop_unused(&mut self, wanted: usize, matches: impl Fn(&Chunk) -> bool) -> Vec<Chunk> {
        let mut freed = 0;
        let chosen = |chunk: &mut Chunk| {
            let chosen = freed < wanted && matches(chunk) && chunk.arena.used() == 0;
            freed += if chosen { chunk.len() } else { 0 };
            chosen
        };
        let dropped = self.chunks.extract_if(.., chosen).collect();
        self.reserved -= freed;
        dropped
    }

    /// Sets aside the bytes for a new arena of at least `needed`, and says how many. The caller
    /// drops the arenas that made way, outside the lock.
    fn reserve(&mut self, class: Class, needed: usize) -> Result<(usize, Vec<Chunk>)> {
        let least = needed.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX);
        let mut dropped = Vec::new();
        if least <= self.limit {
            // Unused arenas of this kind have just proved too small. Keeping them all would make
            // a run of growing values cost their sum.
            let is_outgrown = |chunk: &Chunk| chunk.class == class && chunk.len() < least;
            dropped = self.drop_unused(least, is_outgrown);
            let excess = self.reserved.saturating_add(least).saturating_sub(self.limit);
            dropped.extend(self.drop_unused(excess, |_| true));
        }
        let room = self.limit.saturating_sub(self.reserved);
        if least > room {
            let [needed, used, reserved, limit] =
                [needed, self.used(), self.reserved, self.limit].map(|bytes| Size(bytes as u64));
            let message = format!(
                "the pool is full: {needed} wanted, {used} in use in {reserved} reserved, of a limit of {limit}; \
                 release refs, drop results, or raise TENSORWAY_POOL_LIMIT"
            );
            return Err(Error::new(ErrorKind::Capacity, message));
        }
        let alike = self.chunks.iter().filter(|chunk| chunk.class == class);
        let held: usize = alike.clone().map(Chunk::len).sum();
        // Each shared arena costs a descriptor, so a very large pool takes larger steps, and so does
        // one that has used up its share of a low `ulimit -n`.
        let parts = if class.shared && alike.count() >= descriptors::limit() / 16 { 1 } else { 32 };
        let step = held.min(GROWTH_STEP).max(held / parts).min(room / 4);
        let len = least
            .max(step)
            .checked_next_multiple_of(HUGE_PAGE)
            .filter(|&len| len <= room / 2)
            .unwrap_or(least);
        self.reserved += len;
        Ok((len, dropped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Block;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_dropped_result_is_the_next_ones_memory() {
        let pool = Pool::new(1 << 30);
        let address = pool.private(&[5 * MIB]).unwrap()[0].address();
        assert_eq!(pool.private(&[MIB, 3 * MIB]).unwrap()[0].address(), address);
        assert_eq!((pool.stats().used, pool.trim(), pool.stats().reserved), (0, 6 * MIB, 0));
    }

    #[test]
    fn growing_values_cost_the_largest_and_not_their_sum() {
        let pool = Pool::new(1 << 30);
        (1..=20).for_each(|step| drop(pool.private(&[step * 4 * MIB]).unwrap()));
        assert_eq!(pool.stats().reserved, 80 * MIB);
    }

    #[test]
    fn one_kept_tensor_does_not_pin_its_whole_result() {
        let pool = Pool::new(1 << 30);
        let kept: Vec<_> =
            (0..50).map(|_| pool.private(&[MIB; 64]).unwrap().swap_remove(30)).collect();
        assert!(
            pool.stats().reserved <= (64 + kept.len()) * MIB + GROWTH_STEP,
            "{:?}",
            pool.stats()
        );
    }

    #[test]
    fn a_tiny_result_leaves_a_large_arena_warm_and_free_to_go() {
        let pool = Pool::new(100 * MIB);
        let address = pool.private(&[60 * MIB]).unwrap()[0].address();
        let _kept = pool.private(&[8]).unwrap();
        let mut mixed = pool.private(&[8, 59 * MIB, 9]).unwrap();
        assert_eq!(mixed.iter().map(|block| block.len()).collect::<Vec<_>>(), [8, 59 * MIB, 9]);
        assert_eq!(mixed.remove(1).address(), address);
        assert!(pool.trim() >= 60 * MIB && pool.stats().reserved <= PAGE.max(64 << 10));
    }

    #[test]
    fn idle_pages_expire_while_those_of_a_loop_and_of_live_blocks_stay() {
        let (pool, start) = (Pool::new(1 << 30), Instant::now());
        let mut burst = pool.private(&[MIB; 64]).unwrap();
        let mut kept = Block::reclaim(burst.swap_remove(40)).unwrap();
        kept.fill(7);
        drop(burst);
        for second in 0..30 {
            let mut step = Block::reclaim(pool.private(&[4 * MIB]).unwrap().remove(0)).unwrap();
            assert!(second == 0 || step.iter().step_by(PAGE).all(|&byte| byte == 9));
            step.fill(9);
            drop(step);
            assert!(pool.expire(start + Duration::from_secs(second)));
        }
        assert!(pool.stats().reserved <= 8 * MIB, "{:?}", pool.stats());
        assert!(!pool.expire(start + Duration::from_secs(60)));
        assert_eq!(pool.stats().reserved, MIB);
        assert!(kept.iter().all(|&byte| byte == 7));
    }

    #[test]
    fn a_full_pool_names_its_numbers_and_recovers() {
        let pool = Pool::new(10 * MIB);
        let held = pool.private(&[8 * MIB]).unwrap();
        let error = pool.private(&[3 * MIB]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Capacity);
        assert!(error.to_string().contains("3 MiB wanted, 8 MiB in use"), "{error}");
        drop(held);
        assert_eq!(pool.private(&[10 * MIB]).unwrap()[0].len(), 10 * MIB);
        assert_eq!(
            pool.private(&[usize::MAX, usize::MAX]).unwrap_err().kind(),
            ErrorKind::Capacity
        );
    }
}
