//! The source's side of a delta: it answers each block that a reader asks for with a patch.

mod changes;

use std::sync::Arc;

use tensorway_proto::delta::{BlockBuffer, MAX_BATCH, MAX_BLOCK, Patch, Sparse};
use tensorway_proto::message::Piece;
use tensorway_proto::selection::Selection;
use tensorway_sys::copy::StoreHint;

pub(crate) use changes::Changes;

use super::table::Object;
use crate::transfer::delta::KeptPatches;
use crate::{Error, Result};

/// What a value's patches are made from.
pub(crate) enum Delta {
    Found(Changes),
    /// A relay passes on the patches that it was given, and so reads and hashes nothing.
    Relayed(Arc<KeptPatches>),
}

/// A patch for each piece, which is of the value beside it.
pub(super) fn patches(pieces: &[Piece], objects: &[Arc<Object>]) -> Result<Vec<Patch>> {
    let is_block = |piece: &Piece| (1..=MAX_BLOCK as u64).contains(&piece.len);
    if !pieces.iter().all(is_block)
        || pieces.iter().map(|piece| piece.len).sum::<u64>() > MAX_BATCH as u64
    {
        return Err(Error::protocol("a request for patches of too many bytes, or of none"));
    }
    let (mut buffer, mut units) = (BlockBuffer::default(), Vec::new());
    let patch = |(piece, object): (&Piece, &Arc<Object>)| {
        let start = usize::try_from(piece.offset).ok()?;
        let range = start..start.checked_add(piece.len as usize)?;
        let changes = match &object.delta {
            None => return Some(Patch::NoBase),
            Some(Delta::Relayed(kept)) => return Some(kept.get(&range)),
            Some(Delta::Found(changes)) => changes,
        };
        let plain = Selection::range(range.start, range.len());
        let (selection, range) = match &piece.selection {
            Some(selection) => (&**selection, range),
            None => (&plain, 0..range.len()),
        };
        let bytes = object.bytes.select(selection).filter(|bytes| range.end <= bytes.len())?;
        if let Err(patch) = changes.units_of(selection, range.clone(), &mut units) {
            return Some(patch);
        }
        // The entries and the hash come from one copy, so they agree even if a lender is writing.
        let block = buffer.first(range.len());
        bytes.read(range.start, (&mut *block).into(), StoreHint::Cached);
        Some(Patch::Sparse(Sparse::new(block, &units)))
    };
    let patches: Option<_> = pieces.iter().zip(objects).map(patch).collect();
    patches.ok_or_else(|| Error::protocol("a range outside its value"))
}
