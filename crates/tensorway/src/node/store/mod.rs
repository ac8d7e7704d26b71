//! The handle on a store, and its calls.

mod authority;
mod snapshot;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use tensorway_proto::identity::Name;
use tensorway_proto::store::client::Isolation;
use tensorway_proto::store::{self, Column, Records};
use tensorway_proto::units::Size;

pub use authority::Authority;
pub use snapshot::Snapshot;

use crate::store::client::call::Call;
use crate::store::client::get::{Wanted, lost_records};
use crate::store::client::map::{Mapping, Mappings};
use crate::store::client::put::Put;
use crate::store::over_a_limit;
use crate::store::unit::{Unit, index_bytes_for};
use crate::{Error, ErrorKind, Node, Ref, Result, Source, Target, Wait, host};

/// Keys to values, in the memory of the processes that run its units.
///
/// Each key has a value for any number of fields, and a value is some bytes with a
/// [form](crate::Form) that says what they mean. The handle is a plain value that any node can use.
/// Dropping it frees nothing.
///
/// ```
/// use std::sync::Arc;
/// use tensorway::{Column, Config, Form, Node, RegionMut, Store, Wait};
///
/// let node = Arc::new(Node::new(Config::default()));
/// let store = Store::new(&node, Some(1 << 20))?;
/// let names = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>();
///
/// let column = Column { forms: vec![Form(b"text".to_vec())], form_of: vec![], lens: vec![3, 5] };
/// let field = ("word".to_owned(), column, vec![b"onethree".to_vec().into()]);
/// store.put(&node, names(&["1", "3"]), vec![field], false, Wait::default())?;
///
/// let out = RegionMut::from(vec![0; 8]);
/// let land = |_: &[Column]| Some(vec![vec![out.clone().into()]]);
/// store.get(&node, names(&["3", "1"]), names(&["word"]), Wait::default(), land)?;
/// assert_eq!(out.to_vec(), b"threeone");
/// store.close(&node, Wait::default())?;
/// # Ok::<(), tensorway::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Store {
    /// Its only unit, or its authority and some of its units.
    contacts: Vec<Ref>,
}

/// How a unit keeps its values.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StoreOptions {
    /// The most memory for its values and their index. By default, half of the host's or the
    /// container's. Under `ulimit -v`, it is at most half of the addresses that are left.
    pub capacity: Option<usize>,
    /// A folder to move the coldest values to when the memory is full. No file in it has a name.
    pub spill: Option<PathBuf>,
}

/// How a batch is put.
#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct StorePut {
    pub waits_for_room: bool,
    /// Whether it is from a checkpoint. Its keys then count as created at time 0, and it goes to the
    /// emptiest units.
    pub is_restored: bool,
}

/// How a batch is got.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct StoreGet {
    /// A time for each key. One that has been deleted and put again since then counts as missing.
    pub created_by: Vec<u64>,
    pub mapping: Mapping,
}

/// How full one unit is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UnitUsage {
    /// Its host and process id.
    pub name: String,
    /// The memory of its values and its index, and of the puts that are under way.
    pub used: u64,
    /// The most that may be used.
    pub capacity: u64,
    /// How many values it has a copy of.
    pub values: u64,
    /// The bytes of those that are on disk.
    pub spilled: u64,
    /// How many values it has yet to copy from other units, after a loss.
    pub missing: u64,
    /// How many copies the store now makes of each value.
    pub copies: usize,
    /// The free bytes of the disk that it spills to.
    pub disk_free: u64,
}

/// Reads `get of 'a'` or `get of 2048 keys`.
fn activity(verb: &str, keys: &[String]) -> impl Display + use<> {
    match keys {
        [key] => format!("{verb} of '{}'", key.escape_debug()),
        keys => format!("{verb} of {} keys", keys.len()),
    }
}

/// For each field, the keys that have it, in order.
fn fields_of(records: &Records) -> BTreeMap<String, Vec<String>> {
    let mut fields = BTreeMap::<&String, Vec<_>>::new();
    for row in &records.rows {
        for (field, _) in
            row.entries.iter().flat_map(|entry| &records.sources[entry.0 as usize].fields)
        {
            fields.entry(field).or_default().push(row.key.clone());
        }
    }
    fields.values_mut().for_each(|keys| keys.sort_unstable());
    fields.into_iter().map(|(field, keys)| (field.clone(), keys)).collect()
}

impl Store {
    /// So much of each unit's index does not count against its capacity.
    pub const FREE_INDEX: u64 = crate::store::FREE_INDEX;

    /// Starts a store of one unit, which `node` runs until it is closed. It takes memory as it
    /// fills, up to [`capacity`](StoreOptions::capacity) bytes.
    pub fn new(node: &Node, capacity: Option<usize>) -> Result<Self> {
        Self::with_options(node, StoreOptions { capacity, spill: None })
    }

    /// Like [`Self::new`], with all the options.
    pub fn with_options(node: &Node, options: StoreOptions) -> Result<Self> {
        let wanted = options.capacity.unwrap_or(host::memory::total_memory() / 2);
        let capacity =
            wanted.min(host::memory::free_addresses().map_or(usize::MAX, |free| (free / 2).max(1)));
        if capacity == 0 {
            return Err(Error::new(ErrorKind::Config, "a store's capacity must be above zero"));
        } else if options.capacity.is_some_and(|wanted| capacity < wanted) {
            log::warn!("`ulimit -v` leaves a store a capacity of only {}", Size(capacity as u64));
        }
        let unit =
            Unit::start(node.stores()?, capacity, options.spill.as_deref()).map_err(|error| {
                error.during(format_args!("cannot start a store of {}", Size(capacity as u64)))
            })?;
        Ok(Self { contacts: vec![Ref(unit.ticket.clone())] })
    }

    /// The refs by which a store travels. That of a store of one unit is released when it is closed.
    pub fn units(&self) -> &[Ref] {
        &self.contacts
    }

    /// The store whose [`Self::units`] these are. To join units into one store, see [`Authority`].
    pub fn of(units: Vec<Ref>) -> Result<Self> {
        match &units[..] {
            [] => Err(Error::new(ErrorKind::Config, "a store needs at least one unit")),
            [first, _, ..] if first.0.nbytes > 0 => Err(Error::new(
                ErrorKind::Config,
                "units become one store only through an Authority",
            )),
            _ => Ok(Self { contacts: units }),
        }
    }

    /// Refuses a batch of so many keys and fields, if it is over a limit, before it is built.
    pub fn check_batch(keys: usize, fields: usize) -> Result<()> {
        store::check_counts(keys, fields).map_err(over_a_limit)
    }

    /// What a put of one field takes beside its bytes: in each holder, and in the homes of all its keys.
    #[doc(hidden)]
    pub fn index_bytes(keys: &[String], field: String, values: &Column) -> (u64, u64) {
        (index_bytes_for(values), store::record_bytes_for(keys.iter(), &[(field, 0)]))
    }

    fn call<'a>(&self, node: &'a Node, wait: Wait) -> Result<Call<'a>> {
        Call::new(node.stores()?, &self.contacts, wait)
    }

    /// Stores a batch, whole or not at all. Each of `fields` is a name, the description of its
    /// values, and their bytes end to end. With `wait_for_room`, a full store is no error until the
    /// time is up.
    pub fn put(
        &self,
        node: &Node,
        keys: Vec<String>,
        fields: Vec<(String, Column, Vec<Source>)>,
        wait_for_room: bool,
        wait: Wait,
    ) -> Result<()> {
        let how = StorePut { waits_for_room: wait_for_room, is_restored: false };
        self.put_timed(node, keys, fields, how, wait).map(drop)
    }

    /// Like [`Self::put`], and gives the time on the store's clock at which it took effect.
    #[doc(hidden)]
    pub fn put_timed(
        &self,
        node: &Node,
        keys: Vec<String>,
        fields: Vec<(String, Column, Vec<Source>)>,
        StorePut { waits_for_room, is_restored }: StorePut,
        wait: Wait,
    ) -> Result<u64> {
        store::check_names(&keys, &fields.iter().map(|field| field.0.clone()).collect::<Vec<_>>())
            .map_err(over_a_limit)?;
        let (mut firsts, mut values, mut sources) = (Vec::new(), Column::default(), Vec::new());
        for (name, column, bytes) in fields {
            let given: u128 = bytes.iter().map(|source| source.len() as u128).sum();
            let described = column.measure().map_err(over_a_limit)?;
            if given != described.into() || column.lens.len() != keys.len() {
                let (count, keys) = (column.lens.len(), keys.len());
                let message = format!(
                    "field {name:?} has {given} bytes for {keys} keys, but describes {described} for {count}"
                );
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
            firsts.push((name, values.lens.len() as u32));
            values.append(column);
            sources.extend(bytes);
        }
        let bytes = values.measure().map_err(over_a_limit)?;
        if values.lens.is_empty() {
            return Ok(0);
        }
        let (keys, fields, values) = (keys.into(), firsts, values.into());
        let put = Put { keys, fields, values, sources, bytes, waits_for_room, is_restored };
        self.call(node, wait).and_then(|mut call| call.put(&put)).map_err(|error| {
            error.during(format_args!("{} ({})", activity("put", &put.keys), Size(put.room())))
        })
    }

    /// Gets some fields of some keys. `land` is told what each field's values are, and gives the
    /// memory in which they are to lie end to end, or `None` to give up. It is called again if the
    /// values have to be read anew. Once this has returned, nothing writes to the targets.
    pub fn get(
        &self,
        node: &Node,
        keys: Vec<String>,
        fields: Vec<String>,
        wait: Wait,
        mut land: impl FnMut(&[Column]) -> Option<Vec<Vec<Target>>>,
    ) -> Result<()> {
        self.get_with(node, keys, fields, StoreGet::default(), wait, |columns, _| land(columns))
    }

    /// Like [`Self::get`]. `land` is also given any mappings, and a result whose target is its own
    /// mapping is not copied.
    #[doc(hidden)]
    pub fn get_with(
        &self,
        node: &Node,
        keys: Vec<String>,
        fields: Vec<String>,
        StoreGet { created_by, mapping }: StoreGet,
        wait: Wait,
        land: impl FnMut(&[Column], Mappings) -> Option<Vec<Vec<Target>>>,
    ) -> Result<()> {
        self.read(
            node,
            (Wanted { keys: &keys, fields: &fields, created_by: &created_by, mapping }, None),
            wait,
            land,
        )
    }

    fn read(
        &self,
        node: &Node,
        (wanted, pinned): (Wanted, Option<&Records>),
        wait: Wait,
        land: impl FnMut(&[Column], Mappings) -> Option<Vec<Vec<Target>>>,
    ) -> Result<()> {
        store::check_names(wanted.keys, wanted.fields).map_err(over_a_limit)?;
        let mut touched = false;
        let got = self
            .call(node, wait)
            .and_then(|mut call| call.get((wanted, pinned), land, &mut touched));
        got.map_err(|error| {
            wanted.blame(error).during(activity("get", wanted.keys)).touching(touched)
        })
    }

    /// Whether each key has a value for `field`. One that has been lost is an error.
    pub fn contains(
        &self,
        node: &Node,
        keys: Vec<String>,
        field: &str,
        wait: Wait,
    ) -> Result<Vec<bool>> {
        let wanted = Wanted {
            keys: &keys,
            fields: &[field.to_owned()],
            created_by: &[],
            mapping: Mapping::Nothing,
        };
        store::check_names(wanted.keys, wanted.fields).map_err(over_a_limit)?;
        let present = self.call(node, wait).and_then(|mut call| call.contains(wanted));
        present.map_err(|error| wanted.blame(error).during(activity("lookup", &keys)))
    }

    /// Deletes every field of the keys, all or none. A key that is not there is no error.
    pub fn delete(&self, node: &Node, keys: Vec<String>, wait: Wait) -> Result<()> {
        store::check_names(&keys, &[]).map_err(over_a_limit)?;
        let keys = keys.into();
        let deleted = self.call(node, wait).and_then(|mut call| call.delete(&keys));
        deleted.map_err(|error| error.during(activity("delete", &keys)))
    }

    /// For each field, the keys that have it, in order. Those whose values have been lost are among them.
    pub fn list(&self, node: &Node, wait: Wait) -> Result<BTreeMap<String, Vec<String>>> {
        let listed = self.call(node, wait).and_then(|mut call| {
            let records = call.look_up(None, Isolation::None)?;
            if call.view.lost_shards.is_empty() {
                Ok(records)
            } else {
                Err(lost_records().during("lost some keys"))
            }
        });
        Ok(fields_of(&listed.map_err(|error| error.during("listing of a store"))?))
    }

    /// Deletes every key. Any that were lost with a part of the directory count as absent from then on.
    pub fn clear(&self, node: &Node, wait: Wait) -> Result<()> {
        let cleared = self.call(node, wait).and_then(|mut call| {
            call.forget_losses()?;
            let rows = call.look_up(None, Isolation::None)?.rows;
            // A unit applies a write in one go, and must answer pings between.
            rows.chunks(1 << 16)
                .try_for_each(|rows| call.delete(&rows.iter().map(|row| row.key.clone()).collect()))
        });
        cleared.map_err(|error| error.during("clearing a store"))
    }

    /// How full each member is.
    pub fn usage(&self, node: &Node, wait: Wait) -> Result<Vec<UnitUsage>> {
        let usages = self.call(node, wait).and_then(|mut call| Ok((call.usages()?, call.view)));
        let (usages, view) = usages.map_err(|error| error.during("survey of a store"))?;
        let describe = |(unit, usage): (store::UnitId, store::Usage)| {
            let store::Usage { used, capacity, values, spilled, missing, disk_free } = usage;
            // All units that are actors have the same class, which would say nothing.
            let name = Name { actor: None, ..view.units[unit as usize].0.source.name.clone() };
            let (name, copies) = (name.to_string(), view.copies());
            UnitUsage { name, used, capacity, values, spilled, missing, copies, disk_free }
        };
        Ok(usages.into_iter().map(describe).collect())
    }

    /// Drops every value and ends the units, for all handles. It is harmless if they have gone.
    pub fn close(&self, node: &Node, wait: Wait) -> Result<()> {
        Call::close(node.stores()?, &self.contacts, wait)
            .map_err(|error| error.during("closing a store"))
    }
}
