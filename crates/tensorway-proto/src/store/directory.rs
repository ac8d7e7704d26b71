//! One home's records: for each key, which blobs have its values.
//!
//! The keys of one put share a description of it, so the cost follows the keys and not the fields.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{BlobId, Cells, Garbage, Put, UnitId};

/// What a record takes beside its key and its entries: a slot of a hash table that may be only half
/// full, and the allocator's overhead.
const RECORD_BYTES: u64 = 128;
const ENTRY_BYTES: u64 = size_of::<Entry>() as u64;
const SOURCE_BYTES: u64 = 176;
const FIELD_BYTES: u64 = 64;

/// The fields that some keys still have from one put.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// Has the values.
    pub blob: BlobId,
    /// When the put took effect.
    pub time: u64,
    /// The units that have the blob, or are to copy it.
    pub holders: Vec<UnitId>,
    /// Each with the number of the first key's value in the blob.
    pub fields: Vec<(String, u32)>,
}

/// A key's record, as it travels.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// Left empty in the reply to a lookup of given keys.
    pub key: String,
    /// When the key last went from having no field to having one.
    pub created: u64,
    /// Indexes of sources, each with the key's place in that put. No two have the same field.
    /// Most keys have few, and an allocation for each key would be much of a lookup's time.
    pub entries: SmallVec<[(u32, u32); 2]>,
}

/// The records of some keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Records {
    pub sources: Vec<Source>,
    pub rows: Vec<Row>,
}

impl Records {
    /// Whether every entry names a source.
    pub fn is_whole(&self) -> bool {
        let mut entries = self.rows.iter().flat_map(|row| &row.entries);
        entries.all(|&(source, _)| (source as usize) < self.sources.len())
    }
}

/// What a put of these keys adds to the directory at most.
pub fn record_bytes_for<'a>(
    keys: impl Iterator<Item = &'a String>,
    fields: &[(String, u32)],
) -> u64 {
    keys.map(|key| RECORD_BYTES + ENTRY_BYTES + key.len() as u64).sum::<u64>()
        + source_bytes(fields)
}

fn source_bytes(fields: &[(String, u32)]) -> u64 {
    SOURCE_BYTES + fields.iter().map(|(name, _)| FIELD_BYTES + name.len() as u64).sum::<u64>()
}

struct Entry {
    source: Arc<Source>,
    slot: u32,
}

struct Record {
    created: u64,
    entries: Vec<Entry>,
}

/// Some fields of some keys of one put.
struct Selection {
    source: Arc<Source>,
    firsts: Vec<u32>,
    slots: Vec<u32>,
}

impl Selection {
    fn of(source: &Arc<Source>, is_chosen: impl Fn(&String) -> bool) -> Self {
        let chosen = source.fields.iter().filter(|(name, _)| is_chosen(name));
        Self {
            source: source.clone(),
            firsts: chosen.map(|field| field.1).collect(),
            slots: vec![],
        }
    }

    fn cells(&mut self) -> Cells {
        let mut cells = Cells::none(self.source.blob);
        self.slots.sort_unstable();
        for first in &self.firsts {
            self.slots.iter().for_each(|&slot| cells.push(first.saturating_add(slot)));
        }
        cells
    }
}

/// Tells apart sources, of which one put may leave several.
fn address(source: &Arc<Source>) -> usize {
    Arc::as_ptr(source).addr()
}

/// Collects records for a message.
#[derive(Default)]
pub(super) struct Export {
    pub records: Records,
    known: HashMap<usize, u32>,
}

impl Export {
    fn push(&mut self, key: &str, record: Option<&Record>) {
        let Self { records: Records { sources, rows }, known } = self;
        let entries = record.iter().flat_map(|record| &record.entries).map(|entry| {
            let index = known.entry(address(&entry.source)).or_insert_with(|| {
                sources.push(Source::clone(&entry.source));
                sources.len() as u32 - 1
            });
            (*index, entry.slot)
        });
        let created = record.map_or(0, |record| record.created);
        rows.push(Row { key: key.to_owned(), created, entries: entries.collect() });
    }
}

#[derive(Default)]
pub(super) struct Directory {
    records: HashMap<Box<str>, Record>,
    /// About how much memory it takes.
    pub bytes: u64,
}

impl Directory {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.records.keys().map(|key| &**key)
    }

    /// Adds the record of `key` to `export`, with or without its name.
    pub fn export(&self, key: &str, is_named: bool, export: &mut Export) {
        export.push(if is_named { key } else { "" }, self.records.get(key));
    }

    /// Applies a put or a delete. Gives the values that it has displaced, of the keys that
    /// `reports` holds true of.
    pub fn apply(
        &mut self,
        (keys, put, time): (Vec<(u32, String)>, Option<Put>, u64),
        reports: impl Fn(&str) -> bool,
    ) -> Garbage {
        let created = if put.as_ref().is_some_and(|put| put.is_restored) { 0 } else { time };
        let new = put.map(|Put { blob, holders, fields, .. }| {
            self.add_source(Source { blob, time, holders, fields })
        });
        let names = new.as_ref().map(|new| new.fields.iter().map(|field| &field.0));
        let names: Option<HashSet<_>> = names.map(Iterator::collect);
        let is_replaced = |name: &String| names.as_ref().is_none_or(|names| names.contains(name));
        // For each old source: what it loses, and what stands for it from now on.
        let mut old = HashMap::<usize, (Selection, Option<Arc<Source>>)>::new();
        for (slot, key) in keys {
            let (key, mut record) = match self.records.remove_entry(&*key) {
                Some((key, record)) => {
                    self.bytes -= record_bytes(&key, &record);
                    (key, record)
                }
                None => (key.into(), Record { created, entries: Vec::new() }),
            };
            let is_reported = !record.entries.is_empty() && reports(&key);
            record.entries.retain_mut(|entry| {
                let (lost, rest) = old.entry(address(&entry.source)).or_insert_with(|| {
                    let rest = self.without(&entry.source, is_replaced);
                    (Selection::of(&entry.source, is_replaced), rest)
                });
                lost.slots.extend(is_reported.then_some(entry.slot));
                rest.as_ref().map(|rest| entry.source = rest.clone()).is_some()
            });
            if let Some(new) = &new {
                record.entries.reserve_exact(1);
                record.entries.push(Entry { source: new.clone(), slot });
                self.insert(key, record);
            }
        }
        drop(names);
        new.into_iter().for_each(|new| self.drop_source(new));
        let mut garbage = Garbage::new();
        for (mut lost, rest) in old.into_values() {
            if let cells = lost.cells()
                && !cells.ranges.is_empty()
            {
                garbage.push((cells, lost.source.holders.clone()));
            }
            rest.into_iter().chain([lost.source]).for_each(|source| self.drop_source(source));
        }
        if self.records.len() < self.records.capacity() / 8 {
            self.records.shrink_to((2 * self.records.len()).max(1 << 12));
        }
        garbage
    }

    fn insert(&mut self, key: Box<str>, record: Record) {
        self.bytes += record_bytes(&key, &record);
        self.records.insert(key, record);
    }

    fn add_source(&mut self, source: Source) -> Arc<Source> {
        self.bytes += source_bytes(&source.fields);
        Arc::new(source)
    }

    fn drop_source(&mut self, source: Arc<Source>) {
        self.bytes -= Arc::into_inner(source).map_or(0, |last| source_bytes(&last.fields));
    }

    /// `None` if no field is left.
    fn without(
        &mut self,
        source: &Arc<Source>,
        is_gone: impl Fn(&String) -> bool,
    ) -> Option<Arc<Source>> {
        let left = || source.fields.iter().filter(|(name, _)| !is_gone(name));
        match left().count() {
            0 => None,
            all if all == source.fields.len() => Some(source.clone()),
            _ => {
                let (holders, fields) = (source.holders.clone(), left().cloned().collect());
                Some(self.add_source(Source { holders, fields, ..**source }))
            }
        }
    }

    /// Every value of the keys that are `chosen`, each list with its source.
    pub fn values(&self, chosen: impl Fn(&str) -> bool) -> Vec<(Cells, Arc<Source>)> {
        let mut all = HashMap::new();
        for (_, record) in self.records.iter().filter(|(key, _)| chosen(key)) {
            for Entry { source, slot } in &record.entries {
                let selection = all.entry(address(source));
                selection.or_insert_with(|| Selection::of(source, |_| true)).slots.push(*slot);
            }
        }
        all.into_values().map(|mut selection| (selection.cells(), selection.source)).collect()
    }

    /// Keeps only the keys that are `chosen`, adds `adopted`, and gives every source its new holders.
    pub fn rebuild(
        &mut self,
        chosen: impl Fn(&str) -> bool,
        adopted: Vec<Records>,
        holders: impl Fn(&Source) -> Vec<UnitId>,
    ) {
        let moved = |source: &Source| Source { holders: holders(source), ..source.clone() };
        let (mut sources, mut bytes) = (HashMap::new(), 0);
        self.records.retain(|key, _| chosen(key));
        for (key, record) in &mut self.records {
            bytes += record_bytes(key, record);
            for entry in &mut record.entries {
                // The old source is kept too, so that no new one gets its address.
                let (_, new) = sources.entry(address(&entry.source)).or_insert_with(|| {
                    bytes += source_bytes(&entry.source.fields);
                    (entry.source.clone(), Arc::new(moved(&entry.source)))
                });
                entry.source = new.clone();
            }
        }
        self.bytes = bytes;
        for Records { sources, rows } in adopted.into_iter().filter(Records::is_whole) {
            let sources: Vec<_> = sources.iter().map(|each| self.add_source(moved(each))).collect();
            for Row { key, created, entries } in rows {
                let entry = |(at, slot)| Entry { source: Arc::clone(&sources[at as usize]), slot };
                let entries = entries.into_iter().map(entry).collect();
                self.insert(key.into(), Record { created, entries });
            }
        }
    }
}

fn record_bytes(key: &str, record: &Record) -> u64 {
    RECORD_BYTES + key.len() as u64 + ENTRY_BYTES * record.entries.len() as u64
}
