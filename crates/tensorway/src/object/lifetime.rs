//! Ends a value's life, or waits for that, from any process.

use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use tensorway_proto::identity::{CallId, ObjectId};
use tensorway_proto::message::{Reply, Request};
use tensorway_sys::sync::Mutex;

use super::get::batch::Batch;
use super::table::Objects;
use super::watch::Watch;
use crate::object::ObjectContext;
use crate::runtime::wait::Deadline;
use crate::transfer::SourceBatch;
use crate::{Error, ErrorKind, Ref, Result, Wait};

/// How long a wait with no time left may take to ask whether the value is live, or who has finished.
const FINAL_QUERY_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_NAMED: usize = 32;

/// A value has gone if it was released or if its source has exited.
pub(crate) fn none_if_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::Released | ErrorKind::PeerLost) => Ok(None),
        result => result.map(Some),
    }
}

impl SourceBatch<'_> {
    /// Counts a reader as finished with those of the values that are still live.
    pub fn done(&self, call: CallId, objects: &Objects, deadline: &Deadline) -> Result<()> {
        let Some(remote) = &self.remote else {
            objects.done(&self.ids(), call, &self.context.network.name());
            return Ok(());
        };
        none_if_gone(self.tell(remote, &Request::Done(self.ids(), call), deadline)).map(drop)
    }

    /// Who has finished with the value, as the end of a sentence.
    pub fn progress(&self, objects: &Objects) -> Option<String> {
        let (id, deadline) = (self.refs[0].0.object, Wait::default().start(FINAL_QUERY_TIMEOUT));
        let (finished, left) = match &self.remote {
            None => objects.progress(id).ok()?,
            Some(remote) => match self.ask(remote, &Request::Progress(id), &deadline) {
                Ok(Reply::Finished(finished, left)) => (finished, left),
                _ => return None,
            },
        };
        let Some(left) = left else {
            return Some("; it was put without readers=, so no reader releases it".to_owned());
        };
        let mut names: Vec<_> = finished.iter().map(ToString::to_string).collect();
        names.sort();
        if names.len() > MAX_NAMED {
            names.splice(MAX_NAMED.., [format!("and {} more", finished.len() - MAX_NAMED)]);
        }
        let (count, colon) = (finished.len(), if names.is_empty() { "" } else { ": " });
        let all = count.saturating_add(left);
        Some(format!("; {count} of {all} readers have finished{colon}{}", names.join(", ")))
    }

    /// Has the source make a change to each of the values.
    pub fn apply(
        &self,
        request: impl Fn(Vec<ObjectId>) -> Request,
        change: impl Fn(&Objects, ObjectId),
        objects: &Objects,
        deadline: &Deadline,
    ) -> Result<()> {
        let Some(remote) = &self.remote else {
            self.ids().into_iter().for_each(|id| change(objects, id));
            return Ok(());
        };
        none_if_gone(self.tell(remote, &request(self.ids()), deadline)).map(drop)
    }

    pub fn wait(&self, objects: &Arc<Objects>, deadline: &Deadline) -> Result<()> {
        let wait = || {
            let ask = || match deadline.left() < FINAL_QUERY_TIMEOUT {
                true => self.watch(objects, &deadline.interrupt().start(FINAL_QUERY_TIMEOUT)),
                false => self.watch(objects, deadline),
            };
            while let Some(watch) = ask()? {
                deadline.check()?;
                deadline.poll(&mut [PollFd::new(&watch, PollFlags::IN)])?;
            }
            Ok(())
        };
        wait().map_err(|error: Error| match error.kind() {
            ErrorKind::Deadline => error.noting(self.progress(objects).unwrap_or_default()),
            _ => error,
        })
    }

    pub fn watch(&self, objects: &Arc<Objects>, deadline: &Deadline) -> Result<Option<Watch>> {
        let opened =
            self.confirm(objects, deadline).and_then(|()| Watch::open(self, objects, deadline));
        Ok(none_if_gone(opened)?.inspect(|watch| {
            watch.add(self.refs[0]);
            // A new socket has room for one request.
            watch.flush();
        }))
    }
}

/// Calls on each source of `refs`, all at once. One that fails does not keep the call from the others.
pub(crate) fn for_all_sources(
    context: &ObjectContext,
    verb: &str,
    refs: &[&Ref],
    wait: Wait,
    call: impl Fn(&SourceBatch, &Objects, &Deadline) -> Result<()> + Sync,
) -> Result<()> {
    let failure = Mutex::new(None);
    let mut batch = Batch::new(context, wait);
    batch.group_by_source(refs.iter().copied())?;
    batch.for_each_source(verb, |_, source| {
        if let Err(error) = call(source, &context.objects, &batch.deadline) {
            failure.lock().get_or_insert(source.annotate(verb, error));
        }
        Ok(())
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}
