//! Tells of the release of any number of one source's values, through one descriptor.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::{Reply, Request};
use tensorway_sys::fork::{Fd, Local};
use tensorway_sys::sync::Mutex;

use super::open::Share;
use super::table::{Objects, OnRelease};
use crate::deadline::Deadline;
use crate::node::Parts;
use crate::peer::Connection;
use crate::{Ref, Result, reactor};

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

    /// Has `alarm` called once the value has been released, which may be at once.
    pub fn add(
        &mut self,
        objects: &Objects,
        id: ObjectId,
        alarm: impl Fn() + Send + Sync + 'static,
    ) {
        let Entry::Vacant(entry) = self.watchers.entry(id) else { return };
        let released = self.released.clone();
        let watcher = entry.insert(Arc::new(move || {
            released.lock().push(id);
            alarm();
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
pub struct Watch(Local<Inner>);

struct Inner {
    /// The bell, or the connection's socket.
    fd: Arc<Fd>,
    state: Mutex<(Route, HashMap<ObjectId, Ref>)>,
}

enum Route {
    Here(Arc<Objects>, Watchlist),
    Remote(Box<Connection>),
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}

impl Watch {
    /// A watch on none of the source's values yet.
    pub(super) fn open(share: &Share, parts: &Parts, deadline: &Deadline) -> Result<Self> {
        let (fd, route) = match &share.remote {
            None => {
                let route = Route::Here(parts.objects.clone(), Watchlist::default());
                (Arc::new(reactor::new_bell()?), route)
            }
            Some(remote) => {
                let connection = remote.connect(&parts.network, deadline)?;
                (connection.link.socket().clone(), Route::Remote(connection.into()))
            }
        };
        Ok(Self(Local::new(Inner { fd, state: Mutex::new((route, HashMap::new())) })))
    }

    /// Adds a value of the same source. Call [`Self::flush`] next.
    pub fn add(&self, reference: &Ref) {
        let ((route, watched), id) = (&mut *self.0.state.lock(), reference.0.object);
        match route {
            _ if watched.insert(id, reference.clone()).is_some() => {}
            Route::Here(objects, list) => {
                let bell = self.0.fd.clone();
                list.add(objects, id, move || reactor::ring(&bell));
            }
            Route::Remote(connection) => connection.link.queue(&Request::Watch(id)),
        }
    }

    /// Tells the source what has been added, without blocking. If this gives false, call it again
    /// once the descriptor is writable.
    pub fn flush(&self) -> bool {
        match &mut self.0.state.lock().0 {
            Route::Here(..) => true,
            // If this fails the socket is readable, and `released` tells of that.
            Route::Remote(connection) => connection.link.try_flush().unwrap_or(true),
        }
    }

    /// The values that have been released since the last call, without blocking. `None` if the
    /// connection has broken, and a new watch is needed.
    pub fn released(&self) -> Option<Vec<Ref>> {
        let (route, watched) = &mut *self.0.state.lock();
        let mut ids = Vec::new();
        match route {
            Route::Here(_, list) => {
                // It fails only if the bell has not rung.
                let _ = rustix::io::read(&*self.0.fd, &mut [0; 8]);
                ids = list.take_released();
            }
            Route::Remote(connection) => {
                while let Some(reply) = connection.link.try_receive().ok()? {
                    let Reply::Released(id) = reply else { return None };
                    ids.push(id);
                }
            }
        }
        Some(ids.iter().filter_map(|id| watched.remove(id)).collect())
    }
}
