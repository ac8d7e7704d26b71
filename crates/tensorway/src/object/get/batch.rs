//! The sources of one call, each with its refs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use tensorway_proto::message::MAX_COUNT;
use tensorway_sys::sync::Mutex;

use super::open::{Detail, Opened};
use super::replicas::Failover;
use crate::object::ObjectContext;
use crate::runtime::wait::Deadline;
use crate::transfer::SourceBatch;
use crate::{Error, ErrorKind, Ref, Result, Wait};

/// How long a source may take to answer before a get with failover looks for another that has its
/// shards.
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Batch<'a> {
    pub context: &'a ObjectContext,
    pub deadline: Deadline,
    pub sources: Vec<SourceBatch<'a>>,
    pub failover: Failover,
    open_time: Duration,
}

/// A value of a batch, with the index of its source.
pub(crate) type Placed<'a> = (usize, &'a Ref);

impl<'a> Batch<'a> {
    pub fn new(context: &'a ObjectContext, wait: Wait) -> Self {
        let deadline = context.transfers.deadline(wait);
        let (sources, failover) = Default::default();
        Self { context, deadline, sources, failover, open_time: Duration::ZERO }
    }

    /// Adds a batch for each source among `refs`.
    pub fn group_by_source(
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
                    self.sources[index].refs.push(reference);
                    index
                }
                Entry::Vacant(entry) => {
                    self.sources.push(SourceBatch::new(&self.context.transfers, reference)?);
                    *entry.insert(self.sources.len() - 1)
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
        let (first, started) = (self.sources.len(), self.deadline.elapsed());
        let places = self.group_by_source(refs)?;
        let opened: Vec<_> =
            self.sources.iter().map(|_| Mutex::new(Vec::new().into_iter())).collect();
        let result = self.for_each_source("get", |index, source| {
            if index >= first {
                let hasty = self.failover.hasty && !self.failover.avoids(source.refs[0]);
                let brief = hasty
                    .then(|| self.deadline.within(REPLY_TIMEOUT.min(self.deadline.left() / 2)));
                let deadline = brief.as_ref().unwrap_or(&self.deadline);
                *opened[index].lock() =
                    source.open(&self.context.objects, detail, deadline)?.into_iter();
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
        task: impl Fn(usize, &SourceBatch<'a>) -> Result<()> + Sync,
    ) -> Result<()> {
        let workers = &self.context.transfers.workers;
        workers.each_on(workers.streams(), self.sources.len(), &self.deadline, |index| {
            task(index, &self.sources[index])
                .map_err(|error| self.sources[index].annotate(verb, error))
        })
    }

    pub fn record(&self, error: Option<&Error>) {
        let times = (self.deadline.elapsed(), self.open_time);
        self.sources.iter().for_each(|source| source.record(times, error));
    }
}
