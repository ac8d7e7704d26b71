//! The reader's side of a delta: it patches its targets block by block, and reads the rest whole.
//!
//! A block is patched in a copy, and reaches the target only if its hash is then the source's. So
//! a target is never given a wrong byte, whatever it held and whatever the base was.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tensorway_proto::delta::{BlockBuffer, MAX_BATCH, MAX_BLOCK, Patch, Sparse};
use tensorway_proto::message::{Reply, Request};
use tensorway_sys::copy::StoreHint;
use tensorway_sys::diff::copy_pairs;
use tensorway_sys::sync::Mutex;

use super::SourceBatch;
use super::plan::{Executor, ReadOp};
use super::stream_read::piece;
use crate::memory::{DeviceWriter, ScatterList};
use crate::runtime::wait::Deadline;
use crate::{Error, Region, RegionMut, Result};

/// The most blocks in one request, which matters if they are tiny.
const MAX_BLOCKS: usize = 4096;

// Why bytes move whole, as the statistics say it.
const ON_THIS_HOST: &str = "the source is on this host";
const OVER_FABRIC: &str = "the source is read by RDMA";
const IN_REPLY: &str = "the value is small";
const NO_BASE: &str = "the value has no base";
const DENSE: &str = "too much has changed";
const STALE: &str = "out did not hold the base";

/// The patches that a relaying reader has been given, by their place in its sequence.
#[derive(Default)]
pub(crate) struct KeptPatches(Mutex<HashMap<Range<usize>, Patch>>);

impl KeptPatches {
    pub fn get(&self, place: &Range<usize>) -> Patch {
        self.0.lock().get(place).cloned().unwrap_or(Patch::NoBase)
    }
}

/// A place in the sequence that one patch is for, and the read that it is part of.
type Block<'a> = (&'a ReadOp<'a>, Range<usize>);

/// Moves ranges of one get's sequence as deltas.
pub(crate) struct DeltaRead<'a> {
    /// The get's reads of the original sources. Blocks are counted from the start of each, so
    /// that all the readers of a relay have the same ones.
    pub ops: &'a [ReadOp<'a>],
    /// Where to keep patches for followers.
    pub kept: Option<Arc<KeptPatches>>,
}

impl DeltaRead<'_> {
    /// Like [`Executor::execute`]. It also counts the bytes that it moves.
    pub fn execute(
        &self,
        executor: &Executor,
        range: Range<usize>,
        deadline: &Deadline,
    ) -> Result<()> {
        let mut whole = Vec::new();
        let mut blocks = vec![Vec::new(); executor.sources.len()];
        for (op, place) in executor.ops_in(range) {
            let source = &executor.sources[op.source];
            match why_not(op, source)? {
                Some(why) => whole.push(note_whole(source, place, why)),
                None => blocks[op.source].extend(self.blocks(place).map(|place| (op, place))),
            }
        }
        // Every source's first batch comes before any source's second, so that all work at once.
        let mut batches: Vec<_> = blocks.iter().flat_map(|all| batches(all).enumerate()).collect();
        batches.sort_by_key(|&(number, _)| number);
        let (workers, whole) = (&executor.context.workers, Mutex::new(whole));
        // The pool keeps only one connection more to each source than there are threads.
        let sources = blocks.iter().filter(|all| !all.is_empty()).count();
        let lanes = workers.streams().min((workers.threads() + 1) * sources);
        workers.each_on(lanes, batches.len(), deadline, |index| {
            let (number, batch) = batches[index];
            let source = &executor.sources[batch[0].0.source];
            let left = ask(source, batch, number % lanes, deadline)
                .and_then(|patches| self.apply(executor, batch, patches, deadline))
                .map_err(|error| source.annotate("get", error))?;
            whole.lock().extend(left);
            Ok(())
        })?;
        let mut whole = whole.into_inner();
        whole.sort_unstable_by_key(|place| place.start);
        whole
            .dedup_by(|next, last| (next.start == last.end).then(|| last.end = next.end).is_some());
        executor.execute_all(&whole, deadline)
    }

    fn blocks(&self, mut left: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let op = self.ops.get(self.ops.partition_point(|op| op.place.end <= left.start))?;
            let end = left.start + MAX_BLOCK - (left.start - op.place.start) % MAX_BLOCK;
            let block = left.start..end.min(op.place.end).min(left.end);
            left.start = block.end;
            (!block.is_empty()).then_some(block)
        })
    }

    /// Gives the places that are left to be read whole.
    fn apply(
        &self,
        executor: &Executor,
        batch: &[Block],
        patches: Vec<Patch>,
        deadline: &Deadline,
    ) -> Result<Vec<Range<usize>>> {
        let source = &executor.sources[batch[0].0.source];
        let (mut left, mut sparse, mut target) = (Vec::new(), Vec::new(), ScatterList::default());
        for ((_, place), patch) in batch.iter().zip(&patches) {
            match patch {
                Patch::NoBase => left.push(note_whole(source, place.clone(), NO_BASE)),
                Patch::Dense => left.push(note_whole(source, place.clone(), DENSE)),
                Patch::Sparse(patch) => {
                    sparse.push((patch, target.len()..target.len() + place.len(), place));
                    target.push_range(executor.into, place.clone());
                }
            }
        }
        // A device's bytes are patched on the host, and the blocks that have changed go back.
        let staged = target
            .is_on_device()
            .then(|| executor.context.copy_to_host(&target.read_only(), deadline));
        let staged = staged.transpose()?.map(|host| ScatterList::of([host.into()]));
        let host = staged.as_ref().unwrap_or(&target);
        let (old, mut buffer, mut changed) = (host.read_only(), BlockBuffer::default(), Vec::new());
        let (mut moved, mut saved) = (0, 0);
        for (patch, at, place) in sparse {
            moved += patch.nbytes();
            let block = buffer.first(at.len());
            old.read(at.start, (&mut *block).into(), StoreHint::Cached);
            if !patch.apply(block) {
                left.push(note_whole(source, place.clone(), STALE));
                continue;
            }
            saved += at.len().saturating_sub(patch.nbytes());
            if patch.units().len() > 0 {
                executor.touched.store(true, Ordering::Relaxed);
                write(host, at.start, block, patch);
                changed.push(at);
            }
        }
        if staged.is_some() {
            write_to_device(&target, &old, changed, deadline)?;
        }
        let mut report = source.report.lock();
        (report.nbytes, report.saved) = (report.nbytes + moved as u64, report.saved + saved as u64);
        drop(report);
        if let Some(kept) = &self.kept {
            kept.0.lock().extend(batch.iter().map(|(_, place)| place.clone()).zip(patches));
        }
        Ok(left)
    }
}

/// Why all the bytes of a read move faster than the two ends could hash them, if they do.
fn why_not(op: &ReadOp, source: &SourceBatch) -> Result<Option<&'static str>> {
    Ok(match &source.remote {
        Some(remote) if !remote.is_local() => match source.remote_memory()? {
            _ if op.bytes.is_some() => Some(IN_REPLY),
            fabric => fabric.map(|_| OVER_FABRIC),
        },
        _ => Some(ON_THIS_HOST),
    })
}

fn note_whole(source: &SourceBatch, place: Range<usize>, why: &'static str) -> Range<usize> {
    let mut report = source.report.lock();
    report.nbytes += place.len() as u64;
    *report.whole.entry(why).or_default() += place.len() as u64;
    place
}

fn batches<'a, 'b>(mut blocks: &'a [Block<'b>]) -> impl Iterator<Item = &'a [Block<'b>]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fits = |(_, place): &&Block| {
            total += place.len();
            total <= MAX_BATCH
        };
        let count = blocks.iter().take(MAX_BLOCKS).take_while(fits).count();
        blocks.split_off(..count).filter(|batch| !batch.is_empty())
    })
}

fn ask(
    source: &SourceBatch,
    batch: &[Block],
    lane: usize,
    deadline: &Deadline,
) -> Result<Vec<Patch>> {
    deadline.check()?;
    let remote = source.remote.as_ref().ok_or_else(|| Error::protocol("a delta from itself"))?;
    let piece = |(op, place): &Block| {
        piece(op.object, &op.selection, place.start - op.place.start, place.len())
    };
    let request = Request::Delta(batch.iter().map(piece).collect());
    let reply = remote.call_on(lane, &source.context.network, deadline, |connection| {
        source.report.lock().nics.extend(connection.nic.clone());
        connection.ask(&request, deadline)
    })?;
    match reply {
        Reply::Patches(patches) if patches.len() == batch.len() => Ok(patches),
        reply => Err(source.denied(reply)),
    }
}

/// Gives the target at `offset` the units of `block` that `patch` has set.
fn write(target: &ScatterList<RegionMut>, offset: usize, block: &[u8], patch: &Sparse) {
    match target.run_at(offset..offset + block.len()) {
        // Writing only these leaves most lines of the cache clean, with nothing to write back.
        Some(run) if run.len() == block.len() => copy_pairs(run, block, patch.units()),
        _ => target.write(offset, block.into(), StoreHint::Cached),
    }
}

/// Copies `ranges` of `host` to the same ranges of `target`.
fn write_to_device(
    target: &ScatterList<RegionMut>,
    host: &ScatterList<Region>,
    ranges: Vec<Range<usize>>,
    deadline: &Deadline,
) -> Result<()> {
    let mut writer = DeviceWriter::new(deadline);
    writer.through_host(target, ranges, |ranges, slots| {
        let mut from = ScatterList::default();
        ranges.iter().for_each(|range| from.push_range(host, range.clone()));
        slots.copy_from(&from, 0..from.len(), StoreHint::Cached);
        Ok(())
    })?;
    writer.finish()
}
