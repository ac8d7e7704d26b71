//! The reactor's watch on a connection that callers use and keep between calls.

use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use tensorway_sys::fork::Fd;

use crate::Result;
use crate::runtime::reactor::{Next, Task, Waker};

/// The connections to one peer, each known by its socket.
pub(crate) trait Connections: Send {
    /// When that connection was last used, if it is idle.
    fn idle_since(&self, socket: &Arc<Fd>) -> Option<Instant>;

    /// Drops that connection if it is idle, and says whether it was.
    fn drop_idle(&self, socket: &Arc<Fd>) -> bool;

    /// Called once for each connection, when it has ended.
    fn note_closed(&self);
}

/// Ends when either side hangs up, or when the connection is closed for its descriptor.
pub(crate) struct Monitor<C: Connections> {
    owner: C,
    socket: Arc<Fd>,
    armed: bool,
}

impl<C: Connections> Monitor<C> {
    pub fn new(owner: C, socket: Arc<Fd>) -> Self {
        Self { owner, socket, armed: false }
    }
}

impl<C: Connections> Task for Monitor<C> {
    fn poll(&mut self, waker: &Waker) -> Result<Next> {
        if std::mem::replace(&mut self.armed, true) {
            return Ok(Next::Done);
        }
        waker.wake_on(&self.socket, EventFlags::RDHUP).map(|()| Next::Sleep(None))
    }

    fn idle_since(&self) -> Option<Instant> {
        self.owner.idle_since(&self.socket)
    }

    fn retire(&mut self) -> bool {
        self.owner.drop_idle(&self.socket)
    }
}

impl<C: Connections> Drop for Monitor<C> {
    fn drop(&mut self) {
        self.owner.drop_idle(&self.socket);
        self.owner.note_closed();
    }
}
