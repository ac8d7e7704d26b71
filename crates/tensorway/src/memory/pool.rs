//! Warm memory: private arenas for results, and shared ones for copied values, under one limit.
//!
//! The first touch of a page costs several times the copy into it, so memory that falls out of
//! use is kept until it is trimmed or a larger arena takes its place.

use std::sync::Arc;

use tensorway_proto::units::Size;
use tensorway_sys::arena::{Arena, Block, footprint};
use tensorway_sys::mapping::HUGE_PAGE;
use tensorway_sys::region::Span;
use tensorway_sys::sync::Mutex;

use super::{Backing, Segment, Workers, limits, new_file_id};
use crate::deadline::Deadline;
use crate::{Error, ErrorKind, PoolStats, Result};

/// Small requests share arenas, which double in size up to this.
const GROWTH_STEP: usize = 32 << 20;
/// A result this small is often kept, so it does not pin a large arena that is wholly unused.
const TINY: usize = 4096;
const PAGE: usize = 4096;

struct Chunk {
    arena: Arc<Arena>,
    backing: Arc<Backing>,
    /// Set if peers can map the arena.
    segment: Option<Arc<Segment>>,
}

impl Chunk {
    fn len(&self) -> usize {
        self.arena.memory().len()
    }

    fn is_shared(&self) -> bool {
        self.segment.is_some()
    }
}

struct State {
    chunks: Vec<Chunk>,
    /// Includes arenas that are still being made.
    reserved: usize,
    limit: usize,
}

pub(crate) struct Pool(Mutex<State>);

impl Pool {
    pub fn new(limit: usize) -> Self {
        Self(Mutex::new(State { chunks: Vec::new(), reserved: 0, limit }))
    }

    pub fn set_limit(&self, limit: usize) {
        self.0.lock().limit = limit;
    }

    pub fn stats(&self) -> PoolStats {
        self.0.lock().stats()
    }

    pub fn trim(&self) -> usize {
        let dropped = self.0.lock().drop_unused(usize::MAX, |_| true);
        dropped.iter().map(Chunk::len).sum()
    }

    /// The private arena that `bytes` lie in, if any.
    pub fn backing(&self, bytes: Span<'_>) -> Option<Arc<Backing>> {
        let holds = |chunk: &&Chunk| !chunk.is_shared() && chunk.backing.locate(bytes).is_some();
        self.0.lock().chunks.iter().find(holds).map(|chunk| chunk.backing.clone())
    }

    /// A private block for each length. They are adjacent where there is room, and otherwise
    /// fill the gaps, so that one tensor kept from each result does not pin an arena each.
    pub fn private(&self, lens: &[usize]) -> Result<Vec<Block>> {
        let mut blocks = Vec::with_capacity(lens.len());
        while let rest @ [first, ..] = &lens[blocks.len()..] {
            let mut state = self.0.lock();
            let first = footprint(*first);
            // Summing at every gap would take quadratic time.
            let room = if blocks.is_empty() { total_footprint(rest) } else { first };
            let whole = if blocks.is_empty() { room } else { usize::MAX };
            if let Some((chunk, room)) = [room, first]
                .into_iter()
                .find_map(|room| Some((state.tightest(false, room, whole)?, room)))
            {
                chunk.arena.take(room, rest, &mut blocks);
                continue;
            }
            let (len, dropped) = state.reserve(false, total_footprint(rest))?;
            drop((state, dropped));
            self.add(len, || {
                let arena = Arena::private(len)?;
                arena.take(first, rest, &mut blocks);
                Ok(Chunk { backing: Backing::new(&arena, true), arena, segment: None })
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
    ) -> Result<(Block, Arc<Segment>)> {
        let take = |chunk: &Chunk| {
            let mut blocks = Vec::with_capacity(1);
            chunk.arena.take(footprint(len), &[len], &mut blocks);
            blocks.pop().zip(chunk.segment.clone())
        };
        let mut state = self.0.lock();
        if let Some(taken) = state.tightest(true, footprint(len), len).and_then(take) {
            return Ok(taken);
        }
        let (size, dropped) = state.reserve(true, footprint(len))?;
        drop((state, dropped));
        let mut taken = None;
        self.add(size, || {
            let (arena, file) = Arena::shared("tensorway-values", size)?;
            workers.each(size.div_ceil(HUGE_PAGE), deadline, |page| {
                deadline.check()?;
                Ok(file.commit(page * HUGE_PAGE, HUGE_PAGE.min(size - page * HUGE_PAGE))?)
            })?;
            let backing = Backing::new(&arena, false);
            let segment = Segment { id: new_file_id(), file, backing: backing.clone() };
            let chunk = Chunk { arena, backing, segment: Some(Arc::new(segment)) };
            taken = take(&chunk);
            Ok(chunk)
        })?;
        Ok(taken.expect("the arena was sized for the block"))
    }

    /// Makes a reserved arena without holding the lock, since that can take a second.
    fn add(&self, len: usize, make: impl FnOnce() -> Result<Chunk>) -> Result<()> {
        let made = match limits::available_memory() {
            Some(available) if available < len => Err(Error::new(
                ErrorKind::Capacity,
                format!("the host or container has only {} free", Size(available as u64)),
            )),
            _ => make(),
        };
        let mut state = self.0.lock();
        made.map(|chunk| state.chunks.push(chunk)).map_err(|error| {
            state.reserved -= len;
            error.during(format_args!("cannot add {} to the pool", Size(len as u64)))
        })
    }
}

fn total_footprint(lens: &[usize]) -> usize {
    lens.iter().fold(0, |sum, &len| sum.saturating_add(footprint(len)))
}

impl State {
    fn stats(&self) -> PoolStats {
        let used = self.chunks.iter().map(|chunk| chunk.arena.used()).sum();
        PoolStats { used, reserved: self.reserved, limit: self.limit }
    }

    /// The arena with the smallest gap of `room`, for a request of `whole` bytes in all.
    fn tightest(&self, shared: bool, room: usize, whole: usize) -> Option<&Chunk> {
        let is_spared =
            |chunk: &Chunk| whole <= TINY && chunk.len() > GROWTH_STEP && chunk.arena.used() == 0;
        let of_kind = self.chunks.iter().filter(|chunk| chunk.is_shared() == shared);
        of_kind
            .filter(|chunk| !is_spared(chunk))
            .filter_map(|chunk| Some((chunk.arena.tightest(room)?, chunk)))
            .min_by_key(|(gap, _)| *gap)
            .map(|(_, chunk)| chunk)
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
    fn reserve(&mut self, shared: bool, needed: usize) -> Result<(usize, Vec<Chunk>)> {
        let least = needed.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX);
        let mut dropped = Vec::new();
        if least <= self.limit {
            // Unused arenas of this kind have just proved too small. Keeping them all would make
            // a run of growing values cost their sum.
            let is_outgrown = |chunk: &Chunk| chunk.is_shared() == shared && chunk.len() < least;
            dropped = self.drop_unused(least, is_outgrown);
            let excess = self.reserved.saturating_add(least).saturating_sub(self.limit);
            dropped.extend(self.drop_unused(excess, |_| true));
        }
        let room = self.limit.saturating_sub(self.reserved);
        if least > room {
            let PoolStats { used, reserved, limit } = self.stats();
            let [needed, used, reserved, limit] =
                [needed, used, reserved, limit].map(|bytes| Size(bytes as u64));
            let message = format!(
                "the pool is full: {needed} wanted, {used} in use in {reserved} reserved, of a limit of {limit}; \
                 release refs, drop results, or raise TENSORWAY_POOL_LIMIT"
            );
            return Err(Error::new(ErrorKind::Capacity, message));
        }
        let held: usize =
            self.chunks.iter().filter(|chunk| chunk.is_shared() == shared).map(Chunk::len).sum();
        // Each shared arena costs a descriptor, so a very large pool takes larger steps.
        let step = held.min(GROWTH_STEP).max(held / 32).min(room / 4);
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

    const MIB: usize = 1 << 20;

    #[test]
    fn a_dropped_result_is_the_next_ones_memory() {
        let pool = Pool::new(1 << 30);
        let address = pool.private(&[5 * MIB]).unwrap()[0].as_ptr();
        assert_eq!(pool.private(&[MIB, 3 * MIB]).unwrap()[0].as_ptr(), address);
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
        let address = pool.private(&[60 * MIB]).unwrap()[0].as_ptr();
        let _kept = pool.private(&[8]).unwrap();
        assert_eq!(pool.private(&[8, 59 * MIB]).unwrap()[0].as_ptr(), address);
        assert_eq!(pool.trim(), 60 * MIB);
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
