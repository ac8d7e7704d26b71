//! Ends a value's life, or waits for that, from any process.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};
use tensorway_proto::identity::CallId;
use tensorway_proto::message::Request;
use tensorway_sys::fork::{Fd, Local};

use super::open::Share;
use super::table::OnRelease;
use crate::deadline::Deadline;
use crate::node::Parts;
use crate::peer::Connection;
use crate::{Error, ErrorKind, Node, Ref, Result, Wait, random, reactor};

/// A descriptor that becomes readable when a value may have been released, for an event loop.
/// Then ask [`Node::watch`] again to be sure.
pub struct Watch(Local<Alarm>);

enum Alarm {
    Here { bell: Arc<Fd>, _watcher: OnRelease },
    Remote(Connection),
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &*self.0 {
            Alarm::Here { bell, .. } => bell.as_fd(),
            Alarm::Remote(connection) => connection.link.socket().as_fd(),
        }
    }
}

/// A value has gone if it was released or if its source has exited.
fn is_gone(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Released | ErrorKind::PeerLost)
}

fn unless_gone(result: Result<()>) -> Result<()> {
    result.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })
}

impl Share<'_> {
    /// Counts a reader as finished with those of the values that are still live.
    pub fn done(&self, parts: &Parts, deadline: &Deadline) -> Result<()> {
        let call = CallId(random::bytes());
        let Some(remote) = &self.remote else {
            parts.objects.done(&self.ids(), call);
            return Ok(());
        };
        unless_gone(self.tell(remote, &Request::Done(self.ids(), call), parts, deadline))
    }

    fn watch(&self, parts: &Parts, deadline: &Deadline) -> Result<Option<Watch>> {
        let id = self.refs[0].0.object;
        let Some(remote) = &self.remote else {
            let bell = Arc::new(reactor::new_bell()?);
            let ringer = bell.clone();
            let watcher: OnRelease = Arc::new(move || reactor::ring(&ringer));
            return Ok(parts
                .objects
                .watch(id, &watcher)
                .then(|| Watch(Local::new(Alarm::Here { bell, _watcher: watcher }))));
        };
        match self.confirm(parts, deadline).and_then(|()| remote.connect(&parts.network, deadline))
        {
            Ok(mut connection) => {
                // If this fails the socket is readable, and the caller asks again.
                let _ = connection.link.send(&Request::Watch(id), deadline);
                Ok(Some(Watch(Local::new(Alarm::Remote(connection)))))
            }
            Err(error) => unless_gone(Err(error)).map(|()| None),
        }
    }
}

impl Node {
    fn about<T>(
        &self,
        verb: &str,
        reference: &Ref,
        wait: Wait,
        call: impl FnOnce(&Share, &Parts, &Deadline) -> Result<T>,
    ) -> Result<T> {
        let parts = self.parts()?;
        let share = Share::new(parts, reference)?;
        call(&share, parts, &parts.deadline(wait)).map_err(|error| share.blame(verb, error))
    }

    /// Releases a value. Once this returns, any get of it has all its bytes or will fail.
    /// It is harmless if the value or its source has gone already.
    pub fn release(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.about("release", reference, wait, |share, parts, deadline| match &share.remote {
            Some(remote) => unless_gone(share.tell(
                remote,
                &Request::Release(reference.0.object),
                parts,
                deadline,
            )),
            None => {
                parts.objects.release(reference.0.object);
                Ok(())
            }
        })
    }

    /// Counts one of the value's [readers](crate::PutOptions::readers) as finished. The last
    /// releases it.
    pub fn done(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.about("done", reference, wait, |share, parts, deadline| share.done(parts, deadline))
    }

    /// Blocks until the value has been released or its source has exited.
    pub fn wait(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.about("wait for the release", reference, wait, |share, parts, deadline| {
            while let Some(watch) = share.watch(parts, deadline)? {
                deadline.check()?;
                deadline.poll(&mut [PollFd::new(&watch, PollFlags::IN)])?;
            }
            Ok(())
        })
    }

    /// The first step of [`Self::wait`], for an event loop. `None` if the value has gone.
    pub fn watch(&self, reference: &Ref, wait: Wait) -> Result<Option<Watch>> {
        self.about("wait for the release", reference, wait, |share, parts, deadline| {
            share.watch(parts, deadline)
        })
    }
}
