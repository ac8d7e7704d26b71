//! Tells of the release of any number of one source's values, through one descriptor.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::{Reply, Request};
use tensorway_sys::fork::ProcessLocal;
use tensorway_sys::sync::Mutex;

use super::table::{Objects, OnRelease};
use crate::link::PollHandle;
use crate::peer::Connection;
use crate::runtime::reactor;
use crate::runtime::wait::Deadline;
use crate::transfer::SourceBatch;
use crate::{Ref, Result};

/// The source's side: the values that one reader is waiting for.
#[derive(Default)]
pub(super) struct Watchlist {
    watchers: HashMap<ObjectId, OnRelease>,
    released: Arc<Mutex<Vec<ObjectId>>>,
}

impl Watchlist {
    pub fn is_empty(&self) -> bool {
        self.watchers.is_empty()
    }

    /// Has `callback` called once the value has been released, which may be at once.
    pub fn add(
        &mut self,
        objects: &Objects,
        id: ObjectId,
        callback: impl Fn() + Send + Sync + 'static,
    ) {
        let Entry::Vacant(entry) = self.watchers.entry(id) else { return };
        let released = self.released.clone();
        let watcher = entry.insert(Arc::new(move || {
            released.lock().push(id);
            callback();
        }));
        if objects.confirm(&[id]).is_err() || !objects.watch(id, watcher) {
            watcher();
        }
    }

    pub fn take_released(&mut self) -> Vec<ObjectId> {
        if self.is_empty() {
            return Vec::new();
        }
        let released = std::mem::take(&mut *self.released.lock());
        released.iter().for_each(|id| drop(self.watchers.remove(id)));
        released
    }
}

/// A descriptor that becomes readable when a value may have been released, for an event loop.
/// Then ask [`Self::released`], or [`Node::watch`](crate::Node::watch) again.
pub struct Watch(ProcessLocal<Inner>);

struct Inner {
    /// The notifier, or the connection's socket.
    fd: PollHandle,
    state: Mutex<(WatchTarget, HashMap<ObjectId, Ref>)>,
}

enum WatchTarget {
    Local(Arc<Objects>, Watchlist),
    Remote(Box<Connection>),
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}

impl Watch {
    /// A watch on none of the source's values yet.
    pub(crate) fn open(
        source: &SourceBatch,
        objects: &Arc<Objects>,
        deadline: &Deadline,
    ) -> Result<Self> {
        let (fd, target) = match &source.remote {
            None => {
                let target = WatchTarget::Local(objects.clone(), Watchlist::default());
                (Arc::new(reactor::new_notifier()?) as PollHandle, target)
            }
            Some(remote) => {
                let connection = remote.connect(&source.context.network, deadline)?;
                (connection.link.poll_handle(), WatchTarget::Remote(connection.into()))
            }
        };
        Ok(Self(ProcessLocal::new(Inner { fd, state: Mutex::new((target, HashMap::new())) })))
    }

    /// Adds a value of the same source. Call [`Self::flush`] next.
    pub fn add(&self, reference: &Ref) {
        let ((target, watched), id) = (&mut *self.0.state.lock(), reference.0.object);
        match target {
            _ if watched.insert(id, reference.clone()).is_some() => {}
            WatchTarget::Local(objects, list) => {
                let notifier = self.0.fd.clone();
                list.add(objects, id, move || reactor::notify(&notifier));
            }
            WatchTarget::Remote(connection) => connection.link.queue(&Request::Watch(id)),
        }
    }

    /// Tells the source what has been added, without blocking. If this gives false, call it again
    /// once the descriptor is writable.
    pub fn flush(&self) -> bool {
        match &mut self.0.state.lock().0 {
            WatchTarget::Local(..) => true,
            // If this fails the socket is readable, and `released` tells of that.
            WatchTarget::Remote(connection) => connection.link.try_flush().unwrap_or(true),
        }
    }

    /// The values that have been released since the last call, without blocking. `None` if the
    /// connection has broken, and a new watch is needed.
    pub fn released(&self) -> Option<Vec<Ref>> {
        let (target, watched) = &mut *self.0.state.lock();
        let mut ids = Vec::new();
        match target {
            WatchTarget::Local(_, list) => {
                // It fails only if the notifier has not been signalled.
                let _ = rustix::io::read(&*self.0.fd, &mut [0; 8]);
                ids = list.take_released();
            }
            WatchTarget::Remote(connection) => {
                while let Some(reply) = connection.link.try_receive().ok()? {
                    let Reply::Released(id) = reply else { return None };
                    ids.push(id);
                }
            }
        }
        Some(ids.iter().filter_map(|id| watched.remove(id)).collect())
    }
}
