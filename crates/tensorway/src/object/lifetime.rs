//! Ends a value's life, or waits for that, from any process.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use tensorway_proto::identity::{CallId, ObjectId};
use tensorway_proto::message::{Reply, Request};
use tensorway_sys::sync::Mutex;

use super::get::batch::Batch;
use super::get::open::SourceBatch;
use super::table::Objects;
use super::watch::Watch;
use crate::node::Parts;
use crate::runtime::random;
use crate::runtime::wait::Deadline;
use crate::{Error, ErrorKind, Node, Ref, Result, Wait, host};

/// How long a wait with no time left may take to ask whether the value is live, or who has finished.
const FINAL_QUERY_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_NAMED: usize = 32;

/// A value has gone if it was released or if its source has exited.
fn is_gone(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Released | ErrorKind::PeerLost)
}

fn unless_gone(result: Result<()>) -> Result<()> {
    none_if_gone(result).map(drop)
}

fn none_if_gone<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if is_gone(&error) { Ok(None) } else { Err(error) })
}

impl SourceBatch<'_> {
    /// Counts a reader as finished with those of the values that are still live.
    pub fn done(&self, call: CallId, parts: &Parts, deadline: &Deadline) -> Result<()> {
        let Some(remote) = &self.remote else {
            parts.objects.done(&self.ids(), call, &host::name());
            return Ok(());
        };
        unless_gone(self.tell(remote, &Request::Done(self.ids(), call), parts, deadline))
    }

    /// Who has finished with the value, as the end of a sentence.
    fn progress(&self, parts: &Parts) -> Option<String> {
        let (id, deadline) = (self.refs[0].0.object, Wait::default().start(FINAL_QUERY_TIMEOUT));
        let (finished, left) = match &self.remote {
            None => parts.objects.progress(id).ok()?,
            Some(remote) => match self.ask(remote, &Request::Progress(id), parts, &deadline) {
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
    fn apply(
        &self,
        request: fn(Vec<ObjectId>) -> Request,
        change: fn(&Objects, ObjectId),
        parts: &Parts,
        deadline: &Deadline,
    ) -> Result<()> {
        let Some(remote) = &self.remote else {
            self.ids().into_iter().for_each(|id| change(&parts.objects, id));
            return Ok(());
        };
        unless_gone(self.tell(remote, &request(self.ids()), parts, deadline))
    }

    fn wait(&self, parts: &Parts, deadline: &Deadline) -> Result<()> {
        let wait = || {
            let ask = || match deadline.left() < FINAL_QUERY_TIMEOUT {
                true => self.watch(parts, &deadline.interrupt().start(FINAL_QUERY_TIMEOUT)),
                false => self.watch(parts, deadline),
            };
            while let Some(watch) = ask()? {
                deadline.check()?;
                deadline.poll(&mut [PollFd::new(&watch, PollFlags::IN)])?;
            }
            Ok(())
        };
        wait().map_err(|error: Error| match error.kind() {
            ErrorKind::Deadline => error.noting(self.progress(parts).unwrap_or_default()),
            _ => error,
        })
    }

    fn watch(&self, parts: &Parts, deadline: &Deadline) -> Result<Option<Watch>> {
        let opened =
            self.confirm(parts, deadline).and_then(|()| Watch::open(self, parts, deadline));
        Ok(none_if_gone(opened)?.inspect(|watch| {
            watch.add(self.refs[0]);
            // A new socket has room for one request.
            watch.flush();
        }))
    }
}

impl Node {
    fn about<T>(
        &self,
        verb: &str,
        reference: &Ref,
        wait: Wait,
        call: impl FnOnce(&SourceBatch, &Parts, &Deadline) -> Result<T>,
    ) -> Result<T> {
        let parts = self.parts()?;
        let source = SourceBatch::new(parts, reference)?;
        call(&source, parts, &parts.deadline(wait)).map_err(|error| source.annotate(verb, error))
    }

    /// Calls on each source of `refs`, all at once. One that fails does not keep the call from the others.
    fn about_all(
        &self,
        verb: &str,
        refs: &[&Ref],
        wait: Wait,
        call: impl Fn(&SourceBatch, &Parts, &Deadline) -> Result<()> + Sync,
    ) -> Result<()> {
        let (parts, failure) = (self.parts()?, Mutex::new(None));
        let mut batch = Batch::new(parts, parts.deadline(wait));
        batch.group_by_source(refs.iter().copied())?;
        batch.for_each_source(verb, |_, source| {
            if let Err(error) = call(source, parts, &batch.deadline) {
                failure.lock().get_or_insert(source.annotate(verb, error));
            }
            Ok(())
        })?;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Releases a value. Once this returns, any get of it has all its bytes or will fail.
    /// It is harmless if the value or its source has gone already.
    pub fn release(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.release_all(&[reference], wait)
    }

    #[doc(hidden)]
    pub fn release_all(&self, refs: &[&Ref], wait: Wait) -> Result<()> {
        self.about_all("release", refs, wait, |source, parts, deadline| {
            source.apply(Request::Release, Objects::release, parts, deadline)
        })
    }

    /// Releases those of the values that are lent.
    #[doc(hidden)]
    pub fn recall_all(&self, refs: &[&Ref], wait: Wait) -> Result<()> {
        self.about_all("release", refs, wait, |source, parts, deadline| {
            source.apply(Request::Recall, Objects::release_if_lent, parts, deadline)
        })
    }

    /// Keeps [`Self::abandon`] from releasing the values.
    #[doc(hidden)]
    pub fn pin_all(&self, refs: &[&Ref], wait: Wait) -> Result<()> {
        self.about_all("pin", refs, wait, |source, parts, deadline| {
            source.apply(Request::Pin, Objects::pin, parts, deadline)
        })
    }

    /// Releases one of this node's values, unless it has been pinned.
    #[doc(hidden)]
    pub fn abandon(&self, reference: &Ref) -> Result<()> {
        self.parts()?.objects.release_unless_pinned(reference.0.object);
        Ok(())
    }

    /// Counts one of the value's [readers](crate::PutOptions::readers) as finished. The last
    /// releases it.
    pub fn done(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.done_all(&[reference], random::bytes(), wait)
    }

    /// Repeating it with the same `call` counts no further reader.
    #[doc(hidden)]
    pub fn done_all(&self, refs: &[&Ref], call: [u8; 16], wait: Wait) -> Result<()> {
        self.about_all("done", refs, wait, |source, parts, deadline| {
            source.done(CallId(call), parts, deadline)
        })
    }

    /// Blocks until the value has been released or its source has exited. If the time runs out,
    /// the error says which readers have finished.
    pub fn wait(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.wait_all(&[reference], wait)
    }

    #[doc(hidden)]
    pub fn wait_all(&self, refs: &[&Ref], wait: Wait) -> Result<()> {
        let parts = self.parts()?;
        let deadline = parts.deadline(wait);
        refs.iter().try_for_each(|reference| {
            let source = SourceBatch::new(parts, reference)?;
            source
                .wait(parts, &deadline)
                .map_err(|error| source.annotate("wait for the release", error))
        })
    }

    /// Which readers have finished, as the end of a sentence, if the source says so at once.
    #[doc(hidden)]
    pub fn progress(&self, reference: &Ref) -> Option<String> {
        let parts = self.parts().ok()?;
        SourceBatch::new(parts, reference).ok()?.progress(parts)
    }

    /// A watch to which any values of this one's source can be added. `None` if that has exited.
    pub fn watch_source(&self, reference: &Ref, wait: Wait) -> Result<Option<Watch>> {
        self.about("wait for the release", reference, wait, |source, parts, deadline| {
            none_if_gone(Watch::open(source, parts, deadline))
        })
    }

    /// The first step of [`Self::wait`], for an event loop. `None` if the value has gone.
    pub fn watch(&self, reference: &Ref, wait: Wait) -> Result<Option<Watch>> {
        self.about("wait for the release", reference, wait, |source, parts, deadline| {
            source.watch(parts, deadline)
        })
    }
}
