//! The sources of one call, each with its share of the refs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use tensorway_proto::message::MAX_COUNT;
use tensorway_sys::sync::Mutex;

use super::open::{Detail, Opened, Share};
use super::replicas::Failover;
use crate::deadline::Deadline;
use crate::node::Parts;
use crate::{Error, ErrorKind, Ref, Result};

/// How long a source may take to answer before a hasty get looks for another that has its shards.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Batch<'a> {
    pub parts: &'a Parts,
    pub deadline: Deadline,
    pub shares: Vec<Share<'a>>,
    pub failover: Failover,
    open_time: Duration,
}

/// A value of a batch, with the index of its source's share.
pub(super) type Placed<'a> = (usize, &'a Ref);

impl<'a> Batch<'a> {
    pub fn new(parts: &'a Parts, deadline: Deadline) -> Self {
        let (shares, failover) = Default::default();
        Self { parts, deadline, shares, failover, open_time: Duration::ZERO }
    }

    /// Adds a share for each source among `refs`.
    pub fn share_out(
        &mut self,
        refs: impl IntoIterator<Item = &'a Ref>,
    ) -> Result<Vec<Placed<'a>>> {
        let (mut places, mut known) = (Vec::new(), HashMap::new());
        for reference in refs {
            if places.len() == MAX_COUNT {
                return Err(Error::new(
                    ErrorKind::Capacity,
                    format!("a batch may have at most {MAX_COUNT} values"),
                ));
            }
            let index = match known.entry(reference.0.source.id) {
                Entry::Occupied(entry) => {
                    let index: usize = *entry.get();
                    self.shares[index].refs.push(reference);
                    index
                }
                Entry::Vacant(entry) => {
                    self.shares.push(Share::new(self.parts, reference)?);
                    *entry.insert(self.shares.len() - 1)
                }
            };
            places.push((index, reference));
        }
        Ok(places)
    }

    /// Adds `refs` to the batch and has them described, with one request to each source.
    pub fn open(
        &mut self,
        refs: impl IntoIterator<Item = &'a Ref>,
        detail: Detail,
    ) -> Result<Vec<(Placed<'a>, Opened)>> {
        let (first, started) = (self.shares.len(), self.deadline.elapsed());
        let places = self.share_out(refs)?;
        let opened: Vec<_> =
            self.shares.iter().map(|_| Mutex::new(Vec::new().into_iter())).collect();
        let result = self.for_each_source("get", |index, share| {
            if index >= first {
                let hasty = self.failover.hasty && !self.failover.avoids(share.refs[0]);
                let brief = hasty.then(|| self.deadline.within(PATIENCE));
                let deadline = brief.as_ref().unwrap_or(&self.deadline);
                *opened[index].lock() = share.open(self.parts, detail, deadline)?.into_iter();
            }
            Ok(())
        });
        self.open_time += self.deadline.elapsed() - started;
        result?;
        let describe = |place: Placed<'a>| {
            (place, opened[place.0].lock().next().expect("each source describes all its values"))
        };
        Ok(places.into_iter().map(describe).collect())
    }

    pub fn for_each_source(
        &self,
        verb: &str,
        task: impl Fn(usize, &Share<'a>) -> Result<()> + Sync,
    ) -> Result<()> {
        let workers = &self.parts.workers;
        workers.each_on(workers.streams(), self.shares.len(), &self.deadline, |index| {
            task(index, &self.shares[index]).map_err(|error| self.shares[index].blame(verb, error))
        })
    }

    pub fn record(&self, error: Option<&Error>) {
        let times = (self.deadline.elapsed(), self.open_time);
        self.shares.iter().for_each(|share| share.record(self.parts, times, error));
    }
}
