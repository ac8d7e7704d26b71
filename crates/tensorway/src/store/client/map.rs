//! Makes results of a get by mapping a unit's memory, where they lie there in one piece.

use std::collections::BTreeMap;
use std::ops::Range;

use tensorway_proto::store::{Column, Extent, ON_DISK, UnitId};

use super::call::Call;
use super::get::Moves;
use crate::memory::{Mappable, ScatterList};
use crate::{RegionMut, Result};

/// Which results a get's caller would take as mappings, in place of memory of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub enum Mapping {
    #[default]
    Nothing,
    Columns,
    Values,
}

/// For each column, the mapping of each of its results. It is empty if there is none.
pub type Mappings = Vec<Vec<Option<RegionMut>>>;

/// A range of the columns laid end to end, and where it starts in its unit.
type Piece = (Range<u64>, u64);

/// Pairs the places of a unit's bytes with their places in the columns.
fn pieces(from: &[Extent], to: &[Extent]) -> Vec<Piece> {
    let (mut pieces, mut from, mut left) = (Vec::new(), from.iter(), Extent::default());
    for to in to {
        let mut start = to.start;
        while start < to.end() {
            if left.len == 0 {
                let Some(&next) = from.next() else { return pieces };
                left = next;
            }
            let len = left.len.min(to.end() - start);
            pieces.push((start..start + len, left.start));
            (start, left) = (
                start + len,
                Extent { start: left.start.saturating_add(len), len: left.len - len },
            );
        }
    }
    pieces
}

/// What has been mapped of each unit, in order of its place in the columns.
#[derive(Default)]
pub(super) struct Mapped(BTreeMap<UnitId, Vec<(Range<u64>, RegionMut)>>);

impl Call<'_> {
    /// The lease of each unit must be confirmed afterwards.
    pub(super) fn map(
        &mut self,
        how: Mapping,
        columns: &[Column],
        moves: &mut Moves,
    ) -> Result<(Mappings, Mapped)> {
        let (mut mappings, mut mapped) = (vec![Vec::new(); columns.len()], Mapped::default());
        let step = self.step(moves.keys().copied());
        for (&unit, each) in moves.iter_mut().filter(|_| how != Mapping::Nothing) {
            let (Some((file, leasing)), Some(connection)) =
                (each.found.mappable, self.connections.get_mut(&unit))
            else {
                continue;
            };
            let (pieces, mut results, mut wanted, mut end) =
                (pieces(&each.found.extents, &each.to), Vec::new(), Vec::new(), 0);
            for (column, Column { lens, .. }) in columns.iter().enumerate() {
                let whole = [lens.iter().sum()];
                let lens = if how == Mapping::Columns { &whole[..] } else { lens };
                for (index, len) in lens.iter().enumerate() {
                    let place = end..end + len;
                    end = place.end;
                    let piece =
                        pieces.get(pieces.partition_point(|(piece, _)| piece.end <= place.start));
                    let has_all = |(piece, from): &&Piece| {
                        piece.start <= place.start && place.end <= piece.end && *from < ON_DISK
                    };
                    if let Some((piece, from)) = piece.filter(has_all) {
                        let start = (from + place.start - piece.start) as usize;
                        wanted.push(Mappable {
                            file,
                            range: start..start + *len as usize,
                            leasing,
                        });
                        results.push((column, index, lens.len(), place));
                    }
                }
            }
            let source = connection.client.unit.0.source.id;
            let made = match self
                .context
                .transfers
                .pool
                .map(source, &wanted, |_| connection.file(false, &step.deadline))
            {
                Ok(made) => made,
                // Reading will find the connection gone, and start again.
                Err(error) if error.is_disconnection() || step.was_overtaken(&error) => {
                    self.connections.remove(&unit);
                    continue;
                }
                Err(error) => return Err(connection.client.annotate(error)),
            };
            each.mapped.1 = made.fallback;
            for ((column, index, count, place), region) in results.into_iter().zip(made.regions) {
                let Some(region) = region else { continue };
                mappings[column].resize(count, None);
                mappings[column][index] = Some(region.clone());
                mapped.0.entry(unit).or_default().push((place, region));
            }
        }
        Ok((mappings, mapped))
    }
}

impl Mapped {
    /// Takes out of `moves` the bytes whose targets are their own mappings.
    pub fn skip(self, moves: &mut Moves, into: &ScatterList<RegionMut>) {
        for (unit, mut regions) in self.0 {
            let Some(each) = moves.get_mut(&unit) else { continue };
            regions.retain(|(place, region)| {
                into.coincides(place.start as usize..place.end as usize, region)
            });
            let all =
                pieces(&std::mem::take(&mut each.found.extents), &std::mem::take(&mut each.to));
            let mut skipped = regions.iter().map(|(place, _)| place).peekable();
            for (piece, from) in all {
                let mut start = piece.start;
                while start < piece.end {
                    let next = skipped
                        .next_if(|place| place.start < piece.end)
                        .cloned()
                        .unwrap_or(piece.end..piece.end);
                    Extent { start: from + start - piece.start, len: next.start - start }
                        .append_to(&mut each.found.extents);
                    Extent { start, len: next.start - start }.append_to(&mut each.to);
                    (each.mapped.0, start) = (each.mapped.0 + next.end - next.start, next.end);
                }
            }
        }
    }
}
