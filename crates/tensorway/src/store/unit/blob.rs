//! The values of one put: what each is, whether it is still live, and where its bytes lie.

use std::ops::Range;
use std::sync::Arc;

use tensorway_proto::store::{Column, Extent, Form};

use super::spill::Spilled;

/// What a blob and a form take beside their contents, with a hash table's and the allocator's overhead.
const BLOB_BYTES: u64 = 384;
const FORM_BYTES: u64 = 48;
const VALUE_BYTES: u64 = (size_of::<u32>() + size_of::<u64>()) as u64;

/// The memory that a blob takes to describe `values`.
pub(crate) fn index_bytes_for(values: &Column) -> u64 {
    let forms = values.forms.iter().map(|form| FORM_BYTES + form.0.len() as u64);
    BLOB_BYTES + VALUE_BYTES * values.lens.len() as u64 + forms.sum::<u64>()
}

pub(super) struct Blob {
    /// Each with the number of live values that have it.
    forms: Vec<(Form, u32)>,
    form_of: Vec<u32>,
    /// Where each value ends, with all laid end to end.
    ends: Vec<u64>,
    /// Places in that sequence, in order, each with where the bytes from there on lie.
    places: Vec<(u64, Extent)>,
    /// If this is set, the places are in it and not in the unit's memory.
    pub spilled: Option<Arc<Spilled>>,
    /// How many values are live, and their bytes.
    pub values: u64,
    pub bytes: u64,
    pub index_bytes: u64,
    pub is_claimed: bool,
    /// When it was made and last read, by a counter of its unit.
    pub made_at: u64,
    pub used_at: u64,
}

impl Blob {
    /// `values` has been measured, and `extents` have just its bytes.
    pub fn new(values: Column, extents: &[Extent], now: u64) -> Self {
        let (index_bytes, Column { forms, mut form_of, lens: mut ends }) =
            (index_bytes_for(&values), values);
        let mut forms: Vec<_> = forms.into_iter().map(|form| (form, 0)).collect();
        form_of.resize(ends.len(), 0);
        let (mut values, mut bytes) = (0, 0);
        for (&form, end) in form_of.iter().zip(&mut ends) {
            if let Some((_, users)) = forms.get_mut(form as usize) {
                (*users, values) = (*users + 1, values + 1);
            }
            bytes += *end;
            *end = bytes;
        }
        let places = extents.iter().scan(0, |at, &extent| {
            *at += extent.len;
            Some((*at - extent.len, extent))
        });
        let (places, spilled, is_claimed, made_at, used_at) =
            (places.collect(), None, false, now, now);
        Self {
            forms,
            form_of,
            ends,
            places,
            spilled,
            values,
            bytes,
            index_bytes,
            is_claimed,
            made_at,
            used_at,
        }
    }

    /// How many values it has had.
    pub fn count(&self) -> u32 {
        self.ends.len() as u32
    }

    pub fn form(&self, index: u32) -> &Form {
        &self.forms[index as usize].0
    }

    /// The index of a value's form, and its part of the sequence. `None` unless it is live.
    #[inline]
    pub fn value(&self, cell: u32) -> Option<(u32, Extent)> {
        let form = *self.form_of.get(cell as usize).filter(|&&form| form != Column::FREED)?;
        let start = cell.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        Some((form, Extent { start, len: self.ends[cell as usize] - start }))
    }

    /// Calls `visit` with where the bytes of some live parts of the sequence lie.
    pub fn locate(&self, parts: &[Extent], mut visit: impl FnMut(Extent)) {
        for part in parts {
            let first = self.places.partition_point(|(at, place)| at + place.len <= part.start);
            for (at, place) in self.places[first..].iter().take_while(|(at, _)| *at < part.end()) {
                let (from, to) = (part.start.max(*at), part.end().min(at + place.len));
                visit(Extent { start: place.start + from - at, len: to - from });
            }
        }
    }

    /// The live parts of the sequence.
    pub fn live(&self) -> Vec<Extent> {
        let mut parts = Vec::new();
        (0..self.count())
            .filter_map(|cell| self.value(cell))
            .for_each(|(_, part)| part.append_to(&mut parts));
        parts
    }

    /// Gives the places of the values that were live until now.
    pub fn free(&mut self, ranges: &[Range<u32>]) -> Vec<Extent> {
        let (mut parts, mut places, count) = (Vec::new(), Vec::new(), self.count());
        for cell in ranges.iter().flat_map(|range| range.start..range.end.min(count)) {
            let Some((form, part)) = self.value(cell) else { continue };
            part.append_to(&mut parts);
            self.form_of[cell as usize] = Column::FREED;
            (self.values, self.bytes) = (self.values - 1, self.bytes - part.len);
            let (form, users) = &mut self.forms[form as usize];
            *users -= 1;
            if *users == 0 {
                self.index_bytes -= std::mem::take(&mut form.0).len() as u64;
            }
        }
        self.locate(&parts, |place| place.append_to(&mut places));
        places
    }

    /// `spilled` has `parts` of the sequence end to end, and those cover all that is live.
    pub fn move_to(&mut self, spilled: Spilled, parts: &[Extent]) {
        let places = parts.iter().scan(0, |end, part| {
            *end += part.len;
            Some((part.start, Extent { start: *end - part.len, len: part.len }))
        });
        self.index_bytes += spilled.index_bytes();
        (self.places, self.spilled) = (places.collect(), Some(spilled.into()));
    }
}
