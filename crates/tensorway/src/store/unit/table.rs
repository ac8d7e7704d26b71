//! A unit's index: for each key and field, what the value is and where its bytes lie.

use std::collections::HashMap;
use std::sync::Arc;

use tensorway_proto::store::{Batch, Cutter, Extent, Form, Found, Held, Listing, Names, Version};

type FieldId = u32;

/// What the values of one form in one put share. Without a form it is a
/// [tombstone](Held::Tombstone).
struct Origin {
    version: Version,
    form: Option<Form>,
}

enum Extents {
    Whole(Extent),
    Split(Box<[Extent]>),
}

struct Cell {
    field: FieldId,
    origin: Arc<Origin>,
    place: Extents,
}

impl Cell {
    fn extents(&self) -> &[Extent] {
        match &self.place {
            Extents::Whole(extent) => std::slice::from_ref(extent),
            Extents::Split(extents) => extents,
        }
    }

    fn len(&self) -> u64 {
        self.extents().iter().map(|extent| extent.len).sum()
    }

    fn is_value(&self) -> bool {
        self.origin.form.is_some()
    }
}

/// A key's cells, in order of field.
type Row = Vec<Cell>;

/// Where a field is in a row, or would be. Rows mostly have the same fields, so `hint` is where it
/// was in the one before.
fn position(row: &Row, field: FieldId, hint: &mut usize) -> Result<usize, usize> {
    if row.get(*hint).is_none_or(|cell| cell.field != field) {
        *hint = row.binary_search_by_key(&field, |cell| cell.field)?;
    }
    Ok(*hint)
}

#[derive(Default)]
pub(super) struct Totals {
    pub values: u64,
    /// The room that forms take.
    pub forms: u64,
}

impl Totals {
    fn discard(&mut self, cell: Cell, garbage: &mut Vec<Extent>) {
        self.values -= u64::from(cell.is_value());
        cell.extents().iter().for_each(|extent| extent.append_to(garbage));
        self.release_origin(cell.origin);
    }

    fn release_origin(&mut self, origin: Arc<Origin>) {
        self.forms -=
            Arc::into_inner(origin).and_then(|last| last.form).map_or(0, |form| form.room());
    }
}

/// Each method that changes it returns the extents that no value uses any more.
#[derive(Default)]
pub(super) struct Table {
    rows: HashMap<String, Row>,
    fields: HashMap<String, FieldId>,
    pub totals: Totals,
}

impl Table {
    /// `batch` has been measured, and `extents` hold its bytes.
    pub fn insert(&mut self, batch: Batch, extents: &[Extent], version: Version) -> Vec<Extent> {
        let Names { keys, fields } = &*batch.names;
        let (mut cutter, mut columns) = (Cutter::new(extents), Vec::new());
        for (field, column) in fields.iter().zip(batch.columns) {
            let next = self.fields.len() as FieldId;
            let field = *self.fields.entry(field.clone()).or_insert(next);
            self.totals.forms += column.forms.iter().map(Form::room).sum::<u64>();
            let origin = |form| Arc::new(Origin { version, form: Some(form) });
            let origins: Vec<_> = column.forms.into_iter().map(origin).collect();
            let start = cutter.clone();
            cutter.cut(column.lens.iter().sum(), drop);
            columns.push((field, origins, column.form_of, column.lens, start));
        }
        let (mut garbage, mut parts) = (Vec::new(), Vec::new());
        self.rows.reserve(keys.len());
        for (index, key) in keys.iter().enumerate() {
            let row =
                self.rows.entry(key.clone()).or_insert_with(|| Row::with_capacity(fields.len()));
            for (field, origins, form_of, lens, cutter) in &mut columns {
                parts.clear();
                cutter.cut(lens[index], |part| parts.push(part));
                let place = match parts[..] {
                    [] => Extents::Whole(Extent::default()),
                    [whole] => Extents::Whole(whole),
                    _ => Extents::Split(parts[..].into()),
                };
                let origin = origins[form_of.get(index).map_or(0, |&form| form as usize)].clone();
                let cell = Cell { field: *field, origin, place };
                self.totals.values += 1;
                match row.binary_search_by_key(field, |cell| cell.field) {
                    Ok(at) => {
                        self.totals.discard(std::mem::replace(&mut row[at], cell), &mut garbage)
                    }
                    Err(at) => row.insert(at, cell),
                }
            }
        }
        let origins = columns.into_iter().flat_map(|(_, origins, ..)| origins);
        origins.for_each(|origin| self.totals.release_origin(origin));
        garbage
    }

    /// Leaves a tombstone in place of each of these that is older than `version`.
    pub fn supersede(&mut self, names: &Names, version: Version) -> Vec<Extent> {
        let fields: Vec<_> = names.fields.iter().filter_map(|name| self.fields.get(name)).collect();
        let (tombstone, mut garbage) = (Arc::new(Origin { version, form: None }), Vec::new());
        for key in &names.keys {
            let Some(row) = self.rows.get_mut(key) else { continue };
            for &&field in &fields {
                if let Ok(at) = position(row, field, &mut 0)
                    && row[at].origin.version < version
                {
                    let place = Extents::Whole(Extent::default());
                    let tombstone = Cell { field, origin: tombstone.clone(), place };
                    self.totals.discard(std::mem::replace(&mut row[at], tombstone), &mut garbage);
                }
            }
        }
        garbage
    }

    /// Also says whether each key had a value.
    pub fn delete(&mut self, keys: &[String]) -> (Vec<Extent>, Vec<bool>) {
        // Field by field is the order in memory, so neighbours merge as they come.
        let mut garbage: Vec<Vec<Extent>> = Vec::new();
        let delete = |key| {
            let row = self.rows.remove(key).unwrap_or_default();
            let had = row.iter().any(Cell::is_value);
            garbage.resize(row.len().max(garbage.len()), Vec::new());
            row.into_iter()
                .zip(&mut garbage)
                .for_each(|(cell, list)| self.totals.discard(cell, list));
            had
        };
        let had = keys.iter().map(delete).collect();
        if self.rows.len() < self.rows.capacity() / 16 {
            self.rows.shrink_to(1 << 16);
        }
        (garbage.concat(), had)
    }

    /// Without `describe` it gives only the runs.
    pub fn find(&self, names: &Names, describe: bool) -> Found {
        // Row by row is the order in memory, so each field collects its own part of the answer.
        let part = |name| (self.fields.get(name).copied(), 0, None, Found::default());
        let mut parts: Vec<_> = names.fields.iter().map(part).collect();
        let rows: Vec<_> = names.keys.iter().map(|key| self.rows.get(key)).collect();
        let (mut whole, mut known) = (Found::default(), HashMap::new());
        for row in rows {
            for (field, hint, previous, found) in &mut parts {
                let cell = row
                    .zip(*field)
                    .and_then(|(row, field)| position(row, field, hint).ok().map(|at| &row[at]));
                let origin = Some(cell.map(|cell| Arc::as_ptr(&cell.origin)));
                match found.runs.last_mut() {
                    Some((_, count)) if *previous == origin => *count += 1,
                    _ => {
                        let held = match cell.map(|cell| &*cell.origin) {
                            None => Held::Nothing,
                            Some(Origin { version, form: None }) => Held::Tombstone(*version),
                            Some(Origin { version, .. }) if !describe => Held::Value(*version, 0),
                            Some(Origin { version, form: Some(form) }) => {
                                let index = known.entry(&form.0).or_insert_with(|| {
                                    whole.forms.push(form.clone());
                                    whole.forms.len() as u32 - 1
                                });
                                Held::Value(*version, *index)
                            }
                        };
                        found.runs.push((held, 1));
                    }
                }
                *previous = origin;
                if let Some(cell) = cell.filter(|cell| describe && cell.is_value()) {
                    cell.extents().iter().for_each(|extent| extent.append_to(&mut found.extents));
                    let size = cell.len();
                    match found.lens.last_mut() {
                        Some((len, count)) if *len == size => *count += 1,
                        _ => found.lens.push((size, 1)),
                    }
                }
            }
        }
        whole.lens.reserve(parts.iter().map(|(.., found)| found.lens.len()).sum());
        for (.., found) in parts {
            whole.runs.extend(found.runs);
            whole.lens.extend(found.lens);
            found.extents.into_iter().for_each(|extent| extent.append_to(&mut whole.extents));
        }
        whole
    }

    pub fn list(&self) -> Vec<Listing> {
        let mut listings = vec![Listing::default(); self.fields.len()];
        self.fields.iter().for_each(|(name, &field)| listings[field as usize].0.clone_from(name));
        for (key, row) in &self.rows {
            for cell in row.iter().filter(|cell| cell.is_value()) {
                listings[cell.field as usize].1.push((key.clone(), cell.len()));
            }
        }
        listings.retain(|(_, keys)| !keys.is_empty());
        listings
    }
}
