//! A client's lookups and writes, with their retries.
//!
//! They are `async` only so that the simulation can run this same code on virtual time. The real
//! [`Network`] blocks, and its futures are always ready.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::view::SHARDS;
use super::*;

/// Units remember how a write has ended for at least this long.
pub const OUTCOME_LIFE: Duration = Duration::from_secs(300);

/// How a call on a store reaches the units.
#[allow(async_fn_in_trait)]
pub trait Network {
    /// Ends the call.
    type Error;

    /// The latest view that the client knows. It has at least one member.
    fn view(&self) -> Arc<View>;
    /// Lower for a unit that is better to ask, and `u8::MAX` for one that has failed this call.
    fn distance(&self, unit: UnitId) -> u8;
    /// Sends all requests, and waits for their replies. There is none from a unit that cannot be
    /// reached, has been expelled meanwhile or is [stale](StoreReply::Stale).
    async fn ask(
        &mut self,
        requests: Vec<(UnitId, StoreRequest)>,
    ) -> Result<Vec<Option<StoreReply>>, Self::Error>;
    /// Ends the call's barriers and waits a little, before a retry. Fails if there is no hope.
    async fn pause(&mut self) -> Result<(), Self::Error>;
}

/// What a lookup promises beyond the latest record of each key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    /// Nothing.
    None,
    /// All records are as of one moment, so no put shows in part.
    Snapshot,
    /// The same, and the values stay until the call's barriers end, or for so many milliseconds.
    Held(u64),
}

impl Isolation {
    /// Long enough for a reader to reach the holders, and the longest that it holds up writers.
    pub const BRIEFLY_HELD: Self = Self::Held(1000);
}

/// The records of `keys`, or of all keys, and the view in which they were found.
pub async fn look_up<N: Network>(
    network: &mut N,
    keys: Option<&[String]>,
    mut isolation: Isolation,
) -> Result<(Records, Arc<View>), N::Error> {
    loop {
        let view = network.view();
        let parts = divide(network, &view, keys, matches!(isolation, Isolation::Held(_)));
        let requests = |request: &dyn Fn(Scope) -> DirectoryRequest| {
            let scope = |part: &[u32]| match keys {
                Some(keys) => {
                    Scope::Keys(part.iter().map(|&at| keys[at as usize].clone()).collect())
                }
                None => Scope::Shards(part.iter().map(|&shard| shard as u16).collect()),
            };
            let ask = |part| StoreRequest::Directory(view.epoch, request(scope(part)));
            parts.iter().map(|(&unit, part)| (unit, ask(part))).collect()
        };
        let replies = if let Isolation::Held(millis) = isolation {
            let held =
                network.ask(requests(&|scope| DirectoryRequest::Hold(scope, millis))).await?;
            let latest = held.into_iter().try_fold(0, |latest, reply| match reply {
                Some(StoreReply::Held(time)) => Some(time.max(latest)),
                _ => None,
            });
            match latest {
                Some(time) => {
                    network.ask(requests(&|scope| DirectoryRequest::LookupAt(scope, time))).await?
                }
                None => vec![None],
            }
        } else {
            network.ask(requests(&DirectoryRequest::Lookup)).await?
        };
        match merge(&parts, replies, keys.map(<[_]>::len)) {
            Some((_, false)) if isolation == Isolation::Snapshot => {
                isolation = Isolation::BRIEFLY_HELD
            }
            Some((records, _)) => return Ok((records, view)),
            None => network.pause().await?,
        }
    }
}

/// Says which unit is asked for which keys, by their indexes, or for which shards.
fn divide(
    network: &impl Network,
    view: &View,
    keys: Option<&[String]>,
    holds: bool,
) -> BTreeMap<UnitId, Vec<u32>> {
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    let homes = |at: u32| match keys {
        Some(keys) => view.homes_of(&keys[at as usize]),
        None => view.homes(at as u16),
    };
    let count = keys.map_or(SHARDS.into(), |keys| keys.len() as u32);
    for at in 0..count {
        // Only a barrier at the first home keeps a value from being freed.
        let cost = |&&unit: &&UnitId| match network.distance(unit) {
            u8::MAX => (true, true, 0),
            _ if holds => (false, false, 0),
            distance => (false, !parts.contains_key(&unit), distance),
        };
        if let Some(&home) = homes(at).iter().min_by_key(cost) {
            parts.entry(home).or_default().push(at);
        }
    }
    // Fewer units than a key has homes may all have been expelled, so others confirm the epoch.
    let others = if count > 0 { homes(0) } else { &[] }.iter().chain(view.members());
    let working = others.clone().filter(|&&unit| network.distance(unit) < u8::MAX);
    let enough = if holds && keys.is_none() { view.members().len() } else { view.replicas() };
    for &unit in working.chain(others) {
        if parts.len() >= enough {
            break;
        }
        parts.entry(unit).or_default();
    }
    parts
}

/// The replies as one, and whether they all held at some one time. `None` if any is missing.
fn merge(
    parts: &BTreeMap<UnitId, Vec<u32>>,
    replies: Vec<Option<StoreReply>>,
    keys: Option<usize>,
) -> Option<(Records, bool)> {
    let mut all = Records { sources: Vec::new(), rows: vec![Row::default(); keys.unwrap_or(0)] };
    let (mut until, mut homes) = (u64::MAX, 0);
    for (part, reply) in parts.values().zip(replies) {
        let Some(StoreReply::Records(mut records, time)) = reply else { return None };
        if !records.is_whole() || keys.is_some() && records.rows.len() != part.len() {
            return None;
        }
        if !part.is_empty() {
            (until, homes) = (until.min(time), homes + 1);
        }
        let entries = records.rows.iter_mut().flat_map(|row| &mut row.entries);
        entries.for_each(|(source, _)| *source += all.sources.len() as u32);
        all.sources.extend(records.sources);
        match keys {
            Some(_) => {
                part.iter().zip(records.rows).for_each(|(&at, row)| all.rows[at as usize] = row)
            }
            None => all.rows.extend(records.rows),
        }
    }
    let is_snapshot = homes < 2 || all.sources.iter().all(|source| source.time <= until);
    Some((all, is_snapshot))
}

/// A write that has been sent, and whose outcome the client has not heard.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct InDoubtWrite {
    /// The write.
    pub id: WriteId,
    epoch: u64,
    coordinator: UnitId,
}

/// Tries a write once. The reply is [`StoreReply::Written`] or [`StoreReply::Full`]. If the call ends
/// without one, `doubt` is set, and the caller must [`settle`] it before any later call.
pub async fn write<N: Network>(
    network: &mut N,
    write: Write,
    doubt: &mut Option<InDoubtWrite>,
) -> Result<StoreReply, N::Error> {
    let view = network.view();
    // The coordinator is a unit that has a part in the write anyway.
    let holders = write.put.iter().flat_map(|put| &put.holders);
    let homes = write.keys.iter().take(16).flat_map(|key| view.homes_of(key));
    let members = holders.chain(homes).filter(|&&unit| view.status(unit) == Status::Member);
    let coordinator = nearest(network, members).unwrap_or_else(|| nearest_member(network, &view));
    let sent = *doubt.insert(InDoubtWrite { id: write.id, epoch: view.epoch, coordinator });
    let request = StoreRequest::Directory(view.epoch, DirectoryRequest::Write(write));
    let reply = match network.ask(vec![(coordinator, request)]).await?.pop().flatten() {
        Some(reply @ (StoreReply::Written(_) | StoreReply::Full(_))) => reply,
        _ => StoreReply::Written(settle(network, sent).await?),
    };
    *doubt = None;
    Ok(reply)
}

/// Makes sure that a write has taken effect or never will, and says when it did.
pub async fn settle<N: Network>(
    network: &mut N,
    doubt: InDoubtWrite,
) -> Result<Option<u64>, N::Error> {
    loop {
        let view = network.view();
        // Every member of a later epoch has been told how it ended.
        let is_over = view.epoch > doubt.epoch;
        let unit = if is_over { nearest_member(network, &view) } else { doubt.coordinator };
        let request = StoreRequest::Directory(view.epoch, DirectoryRequest::Settle(doubt.id));
        match network.ask(vec![(unit, request)]).await?.pop().flatten() {
            Some(StoreReply::Written(time)) => return Ok(time),
            Some(StoreReply::Full(_)) => return Ok(None),
            _ => network.pause().await?,
        }
    }
}

fn nearest<'a>(network: &impl Network, units: impl Iterator<Item = &'a UnitId>) -> Option<UnitId> {
    let working = units.copied().filter(|&unit| network.distance(unit) < u8::MAX);
    working.min_by_key(|&unit| network.distance(unit))
}

fn nearest_member(network: &impl Network, view: &View) -> UnitId {
    nearest(network, view.members().iter()).or(view.members().first().copied()).unwrap_or(0)
}
