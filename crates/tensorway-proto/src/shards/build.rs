//! Checks that shards fit together, and makes the index of them.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::ops::Range;

use super::index::{Held, Index, Tiling};
use super::window::MAX_DIMS;

/// A box of one tensor that one source holds. Sizes are in elements.
///
/// Several boxes of one tensor on one source must have the same buffer and strides.
#[derive(Clone, Copy, Debug)]
pub struct Shard<'a> {
    /// The tensor's number.
    pub tensor: u32,
    /// The source's buffer.
    pub buffer: u32,
    /// Equal for equal element types.
    pub dtype: &'a str,
    /// The shape of the whole tensor.
    pub whole: &'a [usize],
    /// Where in it the shard starts.
    pub offset: &'a [usize],
    /// The shard's shape.
    pub shape: &'a [usize],
    /// Its strides within the buffer.
    pub strides: &'a [usize],
    /// Where in the buffer it starts, which is not at zero if the buffer holds several boxes.
    pub start: usize,
    /// Which copy of its box it is, if its framework keeps those copies equal.
    pub replica: Option<u32>,
}

/// A tensor whose shards do not fit together, and why. Sources are called `refs[N]`.
pub type Refusal = (usize, String);

/// Gives equal values one number.
struct Distinct<T>(HashMap<T, u32>);

impl<T> Default for Distinct<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Hash + Eq> Distinct<T> {
    fn number(&mut self, value: T) -> u32 {
        let next = self.0.len() as u32;
        *self.0.entry(value).or_insert(next)
    }

    fn into_vec(self) -> Vec<T> {
        let mut numbered: Vec<_> = self.0.into_iter().collect();
        numbered.sort_unstable_by_key(|&(_, number)| number);
        numbered.into_iter().map(|(value, _)| value).collect()
    }
}

/// The shards of one tensor, as they came.
#[derive(Default, PartialEq, Eq, Hash)]
struct ShardList {
    whole: Vec<usize>,
    /// The offset and then the shape of each.
    boxes: Vec<usize>,
    /// The source of each, its [`Shard::replica`] and its [`Shard::start`].
    sources: Vec<(u32, Option<u32>, usize)>,
}

#[derive(Default)]
struct Tensor {
    shard_list: ShardList,
    /// The first source that had any of it, and its element type there.
    first: Option<(u32, String)>,
    refusal: Option<String>,
}

/// Takes the shards of one source after another.
pub struct Builder {
    tensors: Vec<Tensor>,
    strides: Distinct<Vec<usize>>,
    holding: Vec<(u32, Held)>,
    holdings: Distinct<Vec<(u32, Held)>>,
    sources: Vec<u32>,
}

impl Builder {
    /// Starts on this many tensors, and on the first source.
    pub fn new(tensors: usize) -> Self {
        Self {
            tensors: (0..tensors).map(|_| Tensor::default()).collect(),
            strides: Distinct::default(),
            holding: Vec::new(),
            holdings: Distinct::default(),
            sources: Vec::new(),
        }
    }

    /// Adds a shard of the current source. Panics if there is no such tensor.
    pub fn add(&mut self, shard: Shard<'_>) {
        let (source, tensor) =
            (self.sources.len() as u32, &mut self.tensors[shard.tensor as usize]);
        if tensor.refusal.is_none() {
            tensor.refusal = tensor.add(source, shard).err();
        }
        let known = self.strides.0.get(shard.strides).copied();
        let strides = known.unwrap_or_else(|| self.strides.number(shard.strides.into()));
        self.holding.push((shard.tensor, Held { buffer: shard.buffer, strides }));
    }

    /// Ends the current source.
    pub fn end_source(&mut self) {
        self.holding.sort_unstable_by_key(|&(tensor, _)| tensor);
        self.holding.dedup();
        self.sources.push(self.holdings.number(std::mem::take(&mut self.holding)));
    }

    /// The index, or every tensor that is refused.
    pub fn finish(self) -> Result<Index, Vec<Refusal>> {
        let (mut tilings, mut tensors, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
        let mut known = HashMap::new();
        for (number, Tensor { shard_list, refusal, .. }) in self.tensors.into_iter().enumerate() {
            let tiling = refusal.map(Err).unwrap_or_else(|| {
                let tile = |shard_list: &ShardList| {
                    tilings.push(shard_list.tile()?);
                    Ok(tilings.len() as u32 - 1)
                };
                known.entry(shard_list).or_insert_with_key(tile).clone()
            });
            match tiling {
                Ok(tiling) => tensors.push(tiling),
                Err(why) => refusals.push((number, why)),
            }
        }
        if !refusals.is_empty() {
            return Err(refusals);
        }
        let (strides, holdings) = (self.strides.into_vec(), self.holdings.into_vec());
        Ok(Index { tilings, tensors, strides, holdings, sources: self.sources })
    }
}

impl Tensor {
    fn add(&mut self, source: u32, shard: Shard<'_>) -> Result<(), String> {
        let Shard { dtype, whole, offset, shape, strides, .. } = shard;
        let (first, known) = self.first.get_or_insert_with(|| {
            self.shard_list.whole = whole.into();
            (source, dtype.into())
        });
        if known != dtype {
            return Err(format!("is {known} in refs[{first}] and {dtype} in refs[{source}]"));
        }
        if self.shard_list.whole != whole {
            let known = &self.shard_list.whole;
            return Err(format!(
                "has the global shape {known:?} in refs[{first}] and {whole:?} in refs[{source}]"
            ));
        }
        let rank = whole.len();
        let inside =
            |dim: usize| offset[dim].checked_add(shape[dim]).is_some_and(|end| end <= whole[dim]);
        let ranked = rank <= MAX_DIMS && [offset.len(), shape.len(), strides.len()] == [rank; 3];
        if ranked && shape.contains(&0) {
            return Ok(());
        }
        if !ranked || !(0..rank).all(inside) {
            return Err(format!(
                "has a shard of {shape:?} at {offset:?} in refs[{source}], outside its global shape {whole:?}"
            ));
        }
        self.shard_list.boxes.extend(offset.iter().chain(shape));
        self.shard_list.sources.push((source, shard.replica, shard.start));
        Ok(())
    }
}

/// An offset and then a shape.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Block<'a>(&'a [usize]);

impl Block<'_> {
    fn rank(self) -> usize {
        self.0.len() / 2
    }

    fn along(self, dim: usize) -> Range<usize> {
        self.0[dim]..self.0[dim] + self.0[self.rank() + dim]
    }

    fn meets(self, other: Self) -> bool {
        let meet = |a: Range<usize>, b: Range<usize>| a.start < b.end && b.start < a.end;
        (0..self.rank()).all(|dim| meet(self.along(dim), other.along(dim)))
    }
}

impl std::fmt::Display for Block<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let slice = |dim| format!("{}:{}", self.along(dim).start, self.along(dim).end);
        write!(f, "[{}]", (0..self.rank()).map(slice).collect::<Vec<_>>().join(", "))
    }
}

fn volume(shape: &[usize]) -> u128 {
    shape.iter().fold(1, |volume, &count| volume.saturating_mul(count as u128))
}

impl ShardList {
    fn tile(&self) -> Result<Tiling, String> {
        let rank = self.whole.len();
        let block = |at: usize| Block(&self.boxes[2 * rank * at..2 * rank * (at + 1)]);
        let mut shards: Vec<_> =
            self.sources.iter().enumerate().map(|(at, &source)| (block(at), source)).collect();
        shards.sort_unstable();
        let (boxes, owners, starts, ends) = Default::default();
        let (mut tiling, mut distinct) =
            (Tiling { rank, boxes, owners, starts, ends, equal: true }, vec![]);
        for replicas in shards.chunk_by(|a, b| a.0 == b.0) {
            let (block, (first, ..)) = replicas[0];
            distinct.push((block, first));
            tiling.boxes.extend(block.0);
            tiling.owners.extend(replicas.iter().map(|&(_, (source, ..))| source));
            tiling.starts.extend(replicas.iter().map(|&(_, (.., start))| start));
            tiling.ends.push(tiling.owners.len() as u32);
            if tiling.equal && replicas.len() > 1 {
                // Two that claim to be the same copy come from different jobs or steps.
                let copies: HashSet<_> = replicas.iter().filter_map(|(_, (_, n, _))| *n).collect();
                tiling.equal = copies.len() == replicas.len();
            }
        }
        if tiling.starts.iter().all(|&start| start == 0) {
            tiling.starts.clear();
        }
        if let Some([(a, in_a), (b, in_b)]) = find_overlap(&mut distinct, rank) {
            return Err(format!(
                "has shards that overlap with different extents: {a} in refs[{in_a}] and {b} in refs[{in_b}]"
            ));
        }
        // Boxes that lie inside and apart cover the whole if their volumes add up.
        let held = distinct.iter().map(|(block, _)| volume(&block.0[rank..]));
        let (held, all) = (held.fold(0, u128::saturating_add), volume(&self.whole));
        if held != all {
            let whole = &self.whole;
            return Err(format!(
                "has a gap: its shards hold {held} of the {all} elements of {whole:?}"
            ));
        }
        Ok(tiling)
    }
}

/// Sweeps along the dimension that is cut most finely, so that few boxes are compared.
fn find_overlap<'a>(blocks: &mut [(Block<'a>, u32)], rank: usize) -> Option<[(Block<'a>, u32); 2]> {
    let cuts =
        |&dim: &usize| blocks.iter().map(|(block, _)| block.0[dim]).collect::<HashSet<_>>().len();
    let dim = (0..rank).max_by_key(cuts)?;
    blocks.sort_by_key(|(block, _)| block.0[dim]);
    blocks.iter().enumerate().find_map(|(at, &a)| {
        let mut near = blocks[at + 1..].iter().take_while(|b| b.0.0[dim] < a.0.along(dim).end);
        near.find(|b| a.0.meets(b.0)).map(|&b| [a, b])
    })
}
