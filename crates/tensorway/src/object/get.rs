//! Gets a batch of values: opens them, lets the caller choose where they land, and moves them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tensorway_proto::message::MAX_COUNT;
use tensorway_sys::sync::Mutex;

use super::fetch::Fetch;
use super::open::{Opened, Share};
use crate::deadline::Deadline;
use crate::memory::{Chain, find_overlap};
use crate::node::Parts;
use crate::{Block, Error, ErrorKind, Node, Ref, RegionMut, Result, Target, Transfer, Wait};

/// What a get returns. It is the reader's own.
#[derive(Debug)]
#[non_exhaustive]
pub struct Value {
    /// The metadata that was put.
    pub meta: Vec<u8>,
    /// The bytes of each buffer, packed. One that [landed elsewhere](Get::land_in) is empty.
    pub buffers: Vec<Block>,
}

impl Node {
    /// Gets one value.
    pub fn get(&self, reference: &Ref, wait: Wait) -> Result<Value> {
        Ok(self.open([reference], wait)?.finish(false)?.swap_remove(0))
    }

    /// Starts to get a batch of values, with one request to each source. `wait` covers the
    /// whole get, [`Get::finish`] included.
    pub fn open<'a>(
        &'a self,
        refs: impl IntoIterator<Item = &'a Ref>,
        wait: Wait,
    ) -> Result<Get<'a>> {
        let parts = self.parts()?;
        let (shares, places) = share_out(parts, refs)?;
        let batch =
            Batch { parts, deadline: parts.deadline(wait), shares, open_time: Duration::ZERO };
        let opened: Vec<_> =
            batch.shares.iter().map(|_| Mutex::new(Vec::new().into_iter())).collect();
        let result = batch.for_each_source(|index, share| {
            *opened[index].lock() = share.open(parts, &batch.deadline)?.into_iter();
            Ok(())
        });
        let batch = Batch { open_time: batch.deadline.elapsed(), ..batch };
        result.inspect_err(|error| batch.record(Some(error)))?;
        let wanted = places.into_iter().map(|(share, reference)| {
            let opened = opened[share].lock().next().expect("each source describes all its values");
            Wanted { share, reference, opened, targets: Vec::new() }
        });
        Ok(Get { wanted: wanted.collect(), batch })
    }
}

/// Each ref with the index of its source's share.
type Places<'a> = Vec<(usize, &'a Ref)>;

fn share_out<'a>(
    parts: &Parts,
    refs: impl IntoIterator<Item = &'a Ref>,
) -> Result<(Vec<Share<'a>>, Places<'a>)> {
    let (mut shares, mut places, mut known) = (Vec::<Share>::new(), Vec::new(), HashMap::new());
    for reference in refs {
        if places.len() == MAX_COUNT {
            return Err(Error::new(
                ErrorKind::Capacity,
                format!("a batch may have at most {MAX_COUNT} values"),
            ));
        }
        let index = match known.entry(reference.0.source.id) {
            Entry::Occupied(entry) => {
                let index: usize = *entry.get();
                shares[index].refs.push(reference);
                index
            }
            Entry::Vacant(entry) => {
                shares.push(Share::new(parts, reference)?);
                *entry.insert(shares.len() - 1)
            }
        };
        places.push((index, reference));
    }
    Ok((shares, places))
}

struct Batch<'a> {
    parts: &'a Parts,
    deadline: Deadline,
    shares: Vec<Share<'a>>,
    open_time: Duration,
}

impl<'a> Batch<'a> {
    fn for_each_source(&self, task: impl Fn(usize, &Share<'a>) -> Result<()> + Sync) -> Result<()> {
        let workers = &self.parts.workers;
        workers.each_on(workers.streams(), self.shares.len(), &self.deadline, |index| {
            task(index, &self.shares[index]).map_err(|error| self.shares[index].blame("get", error))
        })
    }

    fn record(&self, error: Option<&Error>) {
        for share in &self.shares {
            let (path, fallback) = share.path();
            self.parts.journal.record(Transfer {
                peer: share.refs[0].0.source.name.to_string(),
                path: path.unwrap_or("none"),
                nics: share.taken.lock().nics.iter().cloned().collect(),
                fallback,
                label: share.refs[0].0.label.clone(),
                values: share.refs.len(),
                nbytes: share
                    .refs
                    .iter()
                    .fold(0, |sum, reference| sum.saturating_add(reference.nbytes())),
                time: self.deadline.elapsed(),
                open_time: self.open_time,
                error: error.map(Error::to_string),
            });
        }
    }
}

struct Wanted<'a> {
    share: usize,
    reference: &'a Ref,
    opened: Opened,
    /// The caller's memory for each buffer, with its name. Empty until there is any.
    targets: Vec<Option<(Target, String)>>,
}

impl Wanted<'_> {
    fn target(&self, buffer: usize) -> Option<&Target> {
        self.targets.get(buffer)?.as_ref().map(|(target, _)| target)
    }
}

/// A get whose values have been described, and of which nothing has been written yet.
pub struct Get<'a> {
    batch: Batch<'a>,
    wanted: Vec<Wanted<'a>>,
}

impl Get<'_> {
    /// The metadata of the batch's `value`th value. Panics if there is none.
    pub fn meta(&self, value: usize) -> &[u8] {
        &self.wanted[value].opened.meta
    }

    /// The lengths of the buffers of the batch's `value`th value. Panics if there is none.
    pub fn lens(&self, value: usize) -> &[usize] {
        &self.wanted[value].opened.lens
    }

    /// Has one buffer land in `target` instead of the pool. Errors call the target `name`.
    pub fn land_in(
        &mut self,
        value: usize,
        buffer: usize,
        target: Target,
        name: impl Into<String>,
    ) -> Result<()> {
        let name = name.into();
        let unfit = |why: String| {
            Err(Error::new(ErrorKind::Mismatch, format!("{name} {why}")).with_touched(false))
        };
        let Some(wanted) =
            self.wanted.get_mut(value).filter(|wanted| buffer < wanted.opened.lens.len())
        else {
            return unfit(format!("is for buffer {buffer} of value {value}, which does not exist"));
        };
        if target.len() != wanted.opened.lens[buffer] {
            return unfit(format!(
                "has {} bytes, but what is to land there has {}",
                target.len(),
                wanted.opened.lens[buffer]
            ));
        }
        if target.layout().may_overlap_itself() {
            return unfit("has elements that share memory, as an expanded tensor does".to_owned());
        }
        wanted.targets.resize(wanted.opened.lens.len(), None);
        wanted.targets[buffer] = Some((target, name));
        Ok(())
    }

    /// Moves the bytes. With `done`, it then counts this reader as [finished](Node::done).
    /// Once this has returned, with an error or without, nothing writes to the targets.
    pub fn finish(self, done: bool) -> Result<Vec<Value>> {
        let touched = AtomicBool::new(false);
        let moved = self.check_overlap().and_then(|()| self.allocate()).and_then(|blocks| {
            self.move_bytes(&blocks, &touched)?;
            self.confirm(done)?;
            Ok(blocks)
        });
        let has_targets = self.wanted.iter().any(|wanted| !wanted.targets.is_empty());
        let moved = moved.map_err(|error| {
            if has_targets { error.with_touched(touched.into_inner()) } else { error }
        });
        self.batch.record(moved.as_ref().err());
        let mut blocks = moved?
            .into_iter()
            .map(|region| Block::reclaim(region).expect("every transfer has ended"));
        let value = |Wanted { opened, .. }| Value {
            buffers: blocks.by_ref().take(opened.lens.len()).collect(),
            meta: opened.meta,
        };
        Ok(self.wanted.into_iter().map(value).collect())
    }

    fn check_overlap(&self) -> Result<()> {
        let named: Vec<_> =
            self.wanted.iter().flat_map(|wanted| wanted.targets.iter().flatten()).collect();
        let Some((a, b)) = find_overlap(named.iter().map(|(target, _)| target)) else {
            return Ok(());
        };
        let (a, b) = (&named[a].1, &named[b].1);
        let message =
            format!("{a} and {b} share memory, but different tensors are to land in them");
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    /// A block for every buffer of every value, in order.
    fn allocate(&self) -> Result<Vec<RegionMut>> {
        let mut lens = Vec::new();
        for wanted in &self.wanted {
            lens.extend(
                wanted
                    .opened
                    .lens
                    .iter()
                    .enumerate()
                    .map(|(buffer, &len)| if wanted.target(buffer).is_some() { 0 } else { len }),
            );
        }
        let blocks = self
            .batch
            .parts
            .pool
            .private(&lens)
            .map_err(|error| self.batch.shares[0].blame("get", error))?;
        Ok(blocks.into_iter().map(RegionMut::from).collect())
    }

    fn move_bytes(&self, blocks: &[RegionMut], touched: &AtomicBool) -> Result<()> {
        let Batch { parts, deadline, shares, .. } = &self.batch;
        let (mut from, mut to) = (Chain::default(), Chain::default());
        let mut fetches = Vec::with_capacity(shares.len());
        for share in shares {
            fetches.push(match &share.remote {
                Some(remote) => Some(Fetch::new(share, remote, &parts.network.running()?.rdma)),
                None => None,
            });
        }
        let mut blocks = blocks.iter();
        for wanted in &self.wanted {
            let blocks = blocks.by_ref().take(wanted.opened.lens.len()).enumerate();
            let targets = blocks.map(|(buffer, block)| {
                wanted.target(buffer).cloned().unwrap_or_else(|| block.clone().into())
            });
            if let Some(bytes) = &wanted.opened.bytes {
                from.push_range(bytes, 0..bytes.len());
                targets.for_each(|target| to.push(target));
            } else if let Some(fetch) = &mut fetches[wanted.share] {
                fetch.add(wanted.reference.0.object, targets);
            }
        }

        let copy = || {
            touched.store(true, Ordering::Relaxed);
            parts.workers.copy(&to, &from, deadline).map_err(|error| shares[0].blame("get", error))
        };
        let round = |copying: bool| {
            // Every source's first lane comes before any source's second, so that all send at once.
            let threads = parts.workers.threads();
            let mut lanes: Vec<_> = fetches
                .iter()
                .flatten()
                .flat_map(|fetch| (0..fetch.lanes(threads)).map(move |rank| (rank, Some(fetch))))
                .collect();
            lanes.extend(copying.then_some((0, None)));
            lanes.sort_by_key(|&(rank, _)| rank);
            parts.workers.each_on(parts.workers.streams(), lanes.len(), deadline, |index| {
                match lanes[index] {
                    (rank, Some(fetch)) => fetch.run_lane(rank, parts, deadline),
                    (_, None) => copy(),
                }
            })
        };
        // The second round is for what RDMA has had to leave.
        let moved = round(to.len() > 0).and_then(|()| round(false));
        touched.fetch_or(fetches.iter().flatten().any(Fetch::has_written), Ordering::Relaxed);
        moved
    }

    fn confirm(&self, done: bool) -> Result<()> {
        let Batch { parts, deadline, shares, .. } = &self.batch;
        let mut unconfirmed = vec![false; shares.len()];
        self.wanted.iter().for_each(|wanted| unconfirmed[wanted.share] |= !wanted.opened.confirmed);
        if unconfirmed.contains(&true) {
            self.batch.for_each_source(|index, share| {
                if unconfirmed[index] { share.confirm(parts, deadline) } else { Ok(()) }
            })?;
        }
        // No source counts this reader until all have confirmed, so a failed get can run again.
        if done {
            self.batch.for_each_source(|_, share| share.done(parts, deadline))?;
        }
        Ok(())
    }
}
