//! The handle on a store, and its calls.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;

use tensorway_proto::store::{Batch, Column, Names, StoreReply, StoreRequest};
use tensorway_proto::ticket::Ticket;
use tensorway_proto::units::Size;

use crate::host;
use crate::store::client::fanout::Call;
use crate::store::client::put::Put;
use crate::store::unit::Unit;
use crate::{Error, ErrorKind, Node, Ref, Result, Source, Target, Wait};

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
    units: Vec<Ref>,
}

/// How full one unit is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UnitUsage {
    /// Its host and process id.
    pub name: String,
    /// The bytes of its values, and of the puts that are under way.
    pub used: u64,
    /// The most that may be used.
    pub capacity: u64,
    /// How many values it has.
    pub values: u64,
}

fn over_a_limit(why: String) -> Error {
    Error::new(ErrorKind::Capacity, why)
}

fn checked(keys: Vec<String>, fields: Vec<String>) -> Result<Arc<Names>> {
    let names = Names { keys, fields };
    names.check().map_err(over_a_limit)?;
    Ok(Arc::new(names))
}

/// Reads `get of 'a'` or `get of 2048 keys`.
fn activity(verb: &str, names: &Names) -> impl Display + use<> {
    match &names.keys[..] {
        [key] => format!("{verb} of '{}'", key.escape_debug()),
        keys => format!("{verb} of {} keys", keys.len()),
    }
}

impl Store {
    /// Starts a store of one unit, which `node` runs until it is closed. It takes memory as it
    /// fills, up to `capacity` bytes: by default, half of the host's or the container's.
    pub fn new(node: &Arc<Node>, capacity: Option<usize>) -> Result<Self> {
        let (context, capacity) =
            (node.stores()?, capacity.unwrap_or(host::memory::total_memory() / 2));
        if capacity == 0 {
            return Err(Error::new(ErrorKind::Config, "a store's capacity must be above zero"));
        }
        let source = context.transfers.network.contact()?.clone();
        let unit = Unit::new(&context.transfers, capacity).map_err(|error| {
            error.during(format_args!("cannot start a store of {}", Size(capacity as u64)))
        })?;
        context.objects.insert_segment(unit.id, &unit.segment);
        let label = Some("store".to_owned());
        let ticket = Ticket { source, object: unit.id, nbytes: capacity as u64, label };
        context.stores.units.lock().insert(unit.id, unit);
        Ok(Self { units: vec![Ref(ticket)] })
    }

    /// The ref of each unit, which is how a store travels. It is released when the unit is closed.
    pub fn units(&self) -> &[Ref] {
        &self.units
    }

    /// The store that consists of these units. All who use them must name the same ones.
    pub fn of(mut units: Vec<Ref>) -> Result<Self> {
        let mut seen = HashSet::new();
        units.retain(|unit| seen.insert(unit.0.object));
        if units.is_empty() {
            return Err(Error::new(ErrorKind::Config, "a store needs at least one unit"));
        }
        Ok(Self { units })
    }

    /// Refuses a batch of so many keys and fields, if it is over a limit, before it is built.
    pub fn check_batch(keys: usize, fields: usize) -> Result<()> {
        Names::check_counts(keys, fields).map_err(over_a_limit)
    }

    fn call<'a>(&self, node: &'a Node, wait: Wait) -> Result<Call<'a>> {
        let context = node.stores()?;
        Ok(Call {
            context,
            units: context.stores.clients(&self.units),
            deadline: context.transfers.deadline(wait),
        })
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
        let (mut names, mut columns, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for (name, column, bytes) in fields {
            let given: u128 = bytes.iter().map(|source| source.len() as u128).sum();
            let described: u128 = column.lens.iter().map(|&len| u128::from(len)).sum();
            if given != described {
                let message =
                    format!("field {name:?} has {given} bytes, but describes {described}");
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
            names.push(name);
            columns.push(column);
            sources.extend(bytes);
        }
        let batch = Arc::new(Batch { names: checked(keys, names)?, columns });
        let wanted = batch.measure().map_err(over_a_limit)?.room();
        if batch.names.keys.is_empty() || batch.columns.is_empty() {
            return Ok(());
        }
        let put = Put { batch, wanted, sources, waits_for_room: wait_for_room };
        self.call(node, wait)?.put(&put).map_err(|error| {
            error.during(format_args!("{} ({})", activity("put", &put.batch.names), Size(wanted)))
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
        land: impl FnMut(&[Column]) -> Option<Vec<Vec<Target>>>,
    ) -> Result<()> {
        let (names, mut touched) = (checked(keys, fields)?, false);
        let got = self.call(node, wait)?.get(&names, land, &mut touched);
        got.map_err(|error| error.during(activity("get", &names)).touching(touched))
    }

    /// Whether each key has a value for `field`. Those that were lost with a unit do not.
    pub fn contains(
        &self,
        node: &Node,
        keys: Vec<String>,
        field: &str,
        wait: Wait,
    ) -> Result<Vec<bool>> {
        let names = checked(keys, vec![field.to_owned()])?;
        let present = self.call(node, wait)?.look_up(&names, false).and_then(|lookup| {
            let responses = lookup.responses.expect_some()?;
            if responses.is_in_doubt() && !lookup.missing.is_empty() {
                return Err(responses.not_found(&names, &lookup.missing));
            }
            let mut present = vec![true; names.keys.len()];
            lookup.missing.iter().for_each(|&(key, _)| present[key] = false);
            Ok(present)
        });
        present.map_err(|error| error.during(activity("lookup", &names)))
    }

    /// Deletes every field of the keys. A key that is not there is no error, unless it may be on a
    /// unit that cannot be reached.
    pub fn delete(&self, node: &Node, keys: Vec<String>, wait: Wait) -> Result<()> {
        let (names, call) = (checked(keys, Vec::new())?, self.call(node, wait)?);
        let deleted = |answer| if let StoreReply::Deleted(had) = answer { Some(had) } else { None };
        let mut unseen: Vec<_> = (0..names.keys.len()).map(|key| (key, 0)).collect();
        let mut delete = |ignore_backoff| {
            let responses = call.ask_all(
                None,
                ignore_backoff,
                |_| Ok(StoreRequest::Delete(names.clone())),
                deleted,
            )?;
            unseen.retain(|&(key, _)| {
                !responses.answers.iter().any(|(.., had)| had.get(key) == Some(&true))
            });
            Ok((responses.is_in_doubt() && !unseen.is_empty())
                .then(|| responses.not_found(&names, &unseen)))
        };
        let doubt = delete(false).and_then(|doubt| doubt.map_or(Ok(None), |_| delete(true)));
        doubt
            .and_then(|doubt| doubt.map_or(Ok(()), Err))
            .map_err(|error| error.during(activity("delete", &names)))
    }

    /// For each field, the keys that have it and the size of their values. It fails if a unit cannot
    /// be reached, and with `whole` also if one has been lost.
    pub fn list(
        &self,
        node: &Node,
        whole: bool,
        wait: Wait,
    ) -> Result<BTreeMap<String, BTreeMap<String, u64>>> {
        let listed =
            |answer| if let StoreReply::Listed(listed) = answer { Some(listed) } else { None };
        let responses =
            self.call(node, wait)?.ask_all(None, true, |_| Ok(StoreRequest::List), listed);
        let responses = responses.and_then(|responses| match responses.unavailable() {
            Some(unavailable) if whole || responses.is_in_doubt() => Err(unavailable),
            _ => responses.expect_some(),
        });
        let mut fields = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (.., listings) in responses.map_err(|error| error.during("listing of a store"))?.answers
        {
            listings
                .into_iter()
                .for_each(|(field, keys)| fields.entry(field).or_default().extend(keys));
        }
        Ok(fields)
    }

    /// How full each unit that answers is.
    pub fn usage(&self, node: &Node, wait: Wait) -> Result<Vec<UnitUsage>> {
        let responses =
            self.call(node, wait)?.survey(true).and_then(|responses| responses.expect_some());
        let mut answers = responses.map_err(|error| error.during("survey of a store"))?.answers;
        answers.sort_by_key(|(unit, ..)| *unit);
        let usages = answers.iter().map(|(unit, _, usage)| UnitUsage {
            name: self.units[*unit].0.source.name.to_string(),
            used: usage.used,
            capacity: usage.capacity,
            values: usage.values,
        });
        Ok(usages.collect())
    }

    /// Drops every value and ends the units, for all handles. It is harmless if they have gone.
    pub fn close(&self, node: &Node, wait: Wait) -> Result<()> {
        let responses =
            self.call(node, wait)?.ask_all(None, true, |_| Ok(StoreRequest::Close), Some);
        let doubt =
            responses.map(|responses| responses.unavailable().filter(|_| responses.is_in_doubt()));
        doubt
            .and_then(|doubt| doubt.map_or(Ok(()), Err))
            .map_err(|error| error.during("closing a store"))
    }
}
