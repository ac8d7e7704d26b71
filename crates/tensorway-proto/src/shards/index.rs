//! Which source holds which tile of each tensor, and the plan for reading a window from them.
//!
//! Most tensors of a model are tiled alike and most ranks hold theirs alike, so each distinct
//! tiling and each distinct way of holding is kept once.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::window::{Copy, Tile, Window};
use crate::DecodeError;
use crate::ticket::{Ticket, seal, unseal};

/// Boxes that cover a shape exactly.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Tiling {
    pub rank: usize,
    /// The offset and then the shape of each box.
    pub boxes: Vec<usize>,
    /// The sources that hold each box, box after box.
    pub owners: Vec<u32>,
    /// For each of those, the element of its buffer at which the box starts. Empty if all are zero.
    pub starts: Vec<usize>,
    /// Where each box's owners end.
    pub ends: Vec<u32>,
    /// Whether the owners of each box are known to hold the same bytes.
    pub equal: bool,
}

/// How a source holds its tile of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Held {
    pub buffer: u32,
    /// An index into [`Index::strides`].
    pub strides: u32,
}

/// The tiles of numbered tensors on numbered sources.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub(super) tilings: Vec<Tiling>,
    /// The tiling of each tensor.
    pub(super) tensors: Vec<u32>,
    pub(super) strides: Vec<Vec<usize>>,
    /// Each lists the tensors that a source has, in order, and how.
    pub(super) holdings: Vec<Vec<(u32, Held)>>,
    /// The holding of each source.
    pub(super) sources: Vec<u32>,
}

/// One step of a plan: a tile of a tensor, and the source to take it from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Pick {
    pub tile: u32,
    pub source: u32,
}

/// The bytes that a [`Pick`] stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Read<'a> {
    pub buffer: usize,
    pub copy: &'a Copy,
}

/// The latest copy that was worked out for one window, with the tiling, the tile, the strides
/// and the start that it was for. A model has many tensors of few shapes, so the next is mostly the same.
#[derive(Clone, Default)]
pub struct Memo(Option<(([u32; 3], usize), Copy)>);

impl Tiling {
    /// The offset and the shape of a box.
    #[inline]
    fn tile(&self, number: usize) -> Option<(&[usize], &[usize])> {
        let both = self.boxes.get(2 * self.rank * number..2 * self.rank * (number + 1))?;
        Some(both.split_at(self.rank))
    }

    /// The element of its source's buffer at which a box starts.
    #[inline]
    fn start(&self, Pick { tile, source }: Pick) -> Option<usize> {
        if self.starts.is_empty() {
            return Some(0);
        }
        let first =
            tile.checked_sub(1).map_or(Some(&0), |before| self.ends.get(before as usize))?;
        let owners = self.owners.iter().zip(&self.starts);
        owners.skip(*first as usize).find(|&(&owner, _)| owner == source).map(|(_, &start)| start)
    }

    /// The owners of each box that has more than one.
    fn replicas(&self) -> impl Iterator<Item = &[u32]> {
        let bounds = [0].iter().chain(&self.ends).zip(&self.ends);
        let owners = bounds.filter_map(|(&start, &end)| self.owners.get(start as _..end as usize));
        owners.filter(|owners| owners.len() > 1)
    }
}

impl Index {
    /// Calls `pick` so that each element of `window` on `tensor` is copied exactly once.
    ///
    /// Where several sources hold a tile, `choose` picks one of them, given whether they are known
    /// to be equal and the bytes. The result is `None` if the window is not one on that tensor.
    pub fn plan(
        &self,
        tensor: usize,
        window: &Window,
        mut choose: impl FnMut(&[u32], bool, usize) -> u32,
        mut pick: impl FnMut(Pick),
    ) -> Option<()> {
        let (tiling, wanted) = (self.tiling(tensor)?, window.layout()?.len());
        (tiling.rank == window.axes.len()).then_some(())?;
        let (mut start, mut planned) = (0, 0usize);
        for (tile, &end) in (0..).zip(&tiling.ends) {
            let (offset, shape) = tiling.tile(tile as usize)?;
            let owners = tiling.owners.get(std::mem::replace(&mut start, end as usize)..start)?;
            let mut bytes = window.landed_item();
            for (dim, axis) in window.axes.iter().enumerate() {
                bytes = bytes.checked_mul(axis.within(offset[dim], shape[dim]).len())?;
            }
            let source = match owners {
                _ if bytes == 0 => continue,
                [] => return None,
                [only] => *only,
                several => choose(several, tiling.equal, bytes),
            };
            planned = planned.checked_add(bytes)?;
            pick(Pick { tile, source });
        }
        (planned == wanted).then_some(())
    }

    /// What a step of the plan for `window` on `tensor` reads. A read is many times the size of
    /// its pick, and a plan may have a million, so each is made only when it is needed. `memo` must
    /// have been used with no other window.
    #[inline]
    pub fn read<'a>(
        &self,
        tensor: usize,
        (window, memo): (&Window, &'a mut Memo),
        pick: Pick,
    ) -> Option<Read<'a>> {
        let held = self.held(pick.source as usize, tensor)?;
        let (tiling, number) = (self.tiling(tensor)?, *self.tensors.get(tensor)?);
        let key @ (_, start) = ([number, pick.tile, held.strides], tiling.start(pick)?);
        if memo.0.as_ref().is_none_or(|(known, _)| *known != key) {
            let (offset, shape) = tiling.tile(pick.tile as usize)?;
            let strides = self.strides.get(held.strides as usize)?;
            let mut copy = window.copy_from(Tile { offset, shape, strides })?;
            copy.from.first = copy.from.first.checked_add(start.checked_mul(window.item)?)?;
            memo.0 = Some((key, copy));
        }
        Some(Read { buffer: held.buffer as usize, copy: &memo.0.as_ref()?.1 })
    }

    /// How many shards of `tensor` the sources hold, if there are replicas and those are known to
    /// be equal.
    pub fn replicated(&self, tensor: usize) -> Option<usize> {
        let Tiling { owners, ends, equal, .. } = self.tiling(tensor)?;
        (*equal && owners.len() > ends.len()).then_some(owners.len())
    }

    /// The sources that hold the same copy of a tensor as one that has `failed`, where the copies
    /// may differ. The nth copy of a tensor is made of the nth owner of each of its tiles.
    pub fn companions(&self, failed: impl Fn(u32) -> bool) -> Vec<u32> {
        let mut found = Vec::new();
        for tiling in self.tilings.iter().filter(|tiling| !tiling.equal) {
            let owners = || tiling.replicas().flat_map(|owners| owners.iter().copied().enumerate());
            let broken: HashSet<_> =
                owners().filter_map(|(copy, owner)| failed(owner).then_some(copy)).collect();
            found.extend(owners().filter_map(|(copy, owner)| broken.get(&copy).map(|_| owner)));
        }
        found
    }

    /// How many tensors there are.
    pub fn tensors(&self) -> usize {
        self.tensors.len()
    }

    /// Each tensor that `source` has, with its buffer there.
    pub fn buffers(&self, source: usize) -> Option<Vec<(u32, u32)>> {
        let holding = self.holdings.get(*self.sources.get(source)? as usize)?;
        Some(holding.iter().map(|&(tensor, held)| (tensor, held.buffer)).collect())
    }

    fn tiling(&self, tensor: usize) -> Option<&Tiling> {
        self.tilings.get(*self.tensors.get(tensor)? as usize)
    }

    #[inline]
    fn held(&self, source: usize, tensor: usize) -> Option<Held> {
        let holding = self.holdings.get(*self.sources.get(source)? as usize)?;
        let place = match holding.get(tensor) {
            Some(&(found, _)) if found as usize == tensor => tensor,
            _ => holding.binary_search_by_key(&tensor, |&(found, _)| found as usize).ok()?,
        };
        Some(holding[place].1)
    }
}

/// The contents of a merged ref.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Merged {
    /// The value of each source of the index.
    pub tickets: Vec<Ticket>,
    /// The sources, in groups whose metadata is alike. One of each describes the whole.
    pub groups: Vec<Vec<usize>>,
    /// Where the tiles are.
    pub index: Index,
}

impl Merged {
    /// The byte form, which is sealed as a [ticket's](crate::ticket) is.
    pub fn encode(&self) -> Vec<u8> {
        seal(self)
    }

    /// Reads the byte form.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let merged: Self = unseal(bytes)?;
        let count = merged.tickets.len();
        let sound = merged.index.sources.len() == count
            && !merged.groups.is_empty()
            && merged.groups.iter().all(|group| group.iter().max().is_some_and(|&at| at < count))
            && merged.index.tilings.iter().all(|tiling| {
                tiling.rank <= super::window::MAX_DIMS
                    && tiling.owners.iter().all(|&owner| (owner as usize) < count)
            });
        sound.then_some(merged).ok_or(DecodeError::Malformed("its shards make no sense"))
    }
}
