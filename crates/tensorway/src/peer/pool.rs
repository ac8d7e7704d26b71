//! The connections to one peer that are kept between calls.
//!
//! The reactor watches each for a hang-up, and closes idle ones when descriptors are scarce.

use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use tensorway_proto::message::{Reply, Request};
use tensorway_sys::sync::{Mutex, MutexGuard};

use crate::Result;
use crate::link::{Link, PollHandle};
use crate::runtime::reactor::{Next, Task, Waker};
use crate::runtime::wait::Deadline;
use crate::transport::TransportState;

/// A link that is shut down when dropped, although its monitor holds the socket too.
pub(crate) struct Connection {
    pub link: Link,
    /// The interface of this host that it uses, unless it stays on this host.
    pub nic: Option<String>,
    pub state: TransportState,
    /// Which of the peer's interfaces it uses.
    pub(super) rail: Option<u8>,
    pub used_at: Instant,
}

impl Connection {
    pub fn new(link: Link) -> Self {
        Self { link, nic: None, state: None, rail: None, used_at: Instant::now() }
    }

    pub fn ask(&mut self, request: &Request, deadline: &Deadline) -> Result<Reply> {
        self.link.send(request, deadline)?;
        self.link.receive(deadline)
    }

    fn is(&self, handle: &PollHandle) -> bool {
        Arc::ptr_eq(&self.link.poll_handle(), handle)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.link.shut_down();
    }
}

/// The pool's connections, and what its owner keeps under the same lock.
#[derive(Default)]
pub(crate) struct PoolState<T> {
    /// Oldest first.
    pub idle: Vec<Connection>,
    /// Idle or not.
    pub open: usize,
    pub peer: T,
}

#[derive(Default)]
pub(crate) struct ConnectionPool<T>(Arc<Mutex<PoolState<T>>>);

impl<T: Send + 'static> ConnectionPool<T> {
    pub fn lock(&self) -> MutexGuard<'_, PoolState<T>> {
        self.0.lock()
    }

    /// Counts a new connection, and gives the task that watches it. Once the connection has ended,
    /// `on_close` is called with the pool locked.
    pub fn monitor<F>(&self, connection: &Connection, on_close: F) -> impl Task + use<T, F>
    where
        F: Fn(&mut PoolState<T>) + Send,
    {
        self.lock().open += 1;
        Monitor {
            pool: self.0.clone(),
            handle: connection.link.poll_handle(),
            on_close,
            armed: false,
        }
    }
}

/// Ends when either side hangs up, or when the connection is closed for its descriptor.
struct Monitor<T, F: Fn(&mut PoolState<T>)> {
    pool: Arc<Mutex<PoolState<T>>>,
    handle: PollHandle,
    on_close: F,
    armed: bool,
}

impl<T: Send, F: Fn(&mut PoolState<T>) + Send> Task for Monitor<T, F> {
    fn poll(&mut self, waker: &Waker) -> Result<Next> {
        if std::mem::replace(&mut self.armed, true) {
            return Ok(Next::Done);
        }
        waker.wake_on(&self.handle, EventFlags::RDHUP).map(|()| Next::Sleep(None))
    }

    fn idle_since(&self) -> Option<Instant> {
        self.pool.lock().idle.iter().find(|idle| idle.is(&self.handle)).map(|idle| idle.used_at)
    }

    fn retire(&mut self) -> bool {
        self.pool.lock().idle.extract_if(.., |idle| idle.is(&self.handle)).count() > 0
    }
}

impl<T, F: Fn(&mut PoolState<T>)> Drop for Monitor<T, F> {
    fn drop(&mut self) {
        let mut pool = self.pool.lock();
        pool.idle.retain(|idle| !idle.is(&self.handle));
        pool.open -= 1;
        (self.on_close)(&mut pool);
    }
}
