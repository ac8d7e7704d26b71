//! A store's contents as of one moment.

use std::collections::BTreeMap;

use tensorway_proto::store::{Column, Records, Row, UnitId};

use super::{Store, fields_of};
use crate::store::client::connection::UnitConnection;
use crate::store::client::get::{Wanted, lost_records};
use crate::{Error, ErrorKind, Node, Result, Target, Wait};

/// The values that a store had at one moment. They take their room until this is dropped.
pub struct Snapshot {
    store: Store,
    /// In order of key.
    records: Records,
    _pins: BTreeMap<UnitId, UnitConnection>,
}

impl Store {
    /// Takes a snapshot. No put or delete that it lacks returns before the end of `meanwhile`, which
    /// can thus save what belongs with it. That gives false to give up, and may be called again.
    pub fn snapshot(
        &self,
        node: &Node,
        wait: Wait,
        mut meanwhile: impl FnMut() -> bool,
    ) -> Result<Snapshot> {
        let taken = self.call(node, wait).and_then(|mut call| {
            let given_up = || Error::new(ErrorKind::Interrupted, "interrupted");
            let mut records = call.pin_all(|| meanwhile().then_some(()).ok_or_else(given_up))?;
            if !call.view.lost_shards.is_empty() {
                return Err(lost_records().during("lost some keys"));
            }
            records.rows.sort_unstable_by(|a, b| a.key.cmp(&b.key));
            Ok(Snapshot { store: self.clone(), records, _pins: call.connections })
        });
        taken.map_err(|error| error.during("snapshot of a store"))
    }
}

impl Snapshot {
    /// Like [`Store::list`].
    pub fn list(&self) -> BTreeMap<String, Vec<String>> {
        fields_of(&self.records)
    }

    /// Like [`Store::get`].
    pub fn get(
        &self,
        node: &Node,
        keys: Vec<String>,
        fields: Vec<String>,
        wait: Wait,
        mut land: impl FnMut(&[Column]) -> Option<Vec<Vec<Target>>>,
    ) -> Result<()> {
        let (Records { sources, rows }, mut own) = (&self.records, Records::default());
        let mut known = BTreeMap::new();
        for key in &keys {
            let row = rows.binary_search_by(|row| row.key.cmp(key)).map(|at| &rows[at].entries[..]);
            let entries = row.unwrap_or_default().iter().map(|&(source, slot)| {
                let index = known.entry(source).or_insert_with(|| {
                    own.sources.push(sources[source as usize].clone());
                    own.sources.len() as u32 - 1
                });
                (*index, slot)
            });
            let row = Row { entries: entries.collect(), ..Row::default() };
            own.rows.push(row);
        }
        let wanted =
            Wanted { keys: &keys, fields: &fields, created_by: &[], mapping: Default::default() };
        self.store.read(node, (wanted, Some(&own)), wait, |columns, _| land(columns))
    }
}
