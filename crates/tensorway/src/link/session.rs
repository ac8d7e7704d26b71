//! The serving end of a link: the one loop that flushes, receives a request and sleeps.

use std::time::Instant;

use rustix::event::epoll::EventFlags;
use serde::de::DeserializeOwned;

use super::Link;
use crate::runtime::reactor::{Next, Task, Waker};
use crate::{Error, Result};

/// Takes over a link whose session has ended.
pub(crate) type Handover = Box<dyn FnOnce(Link, &Waker)>;

/// Serves one protocol on one link, and never blocks. An error closes the link. A [`Session`]
/// calls the methods in the order in which they are declared.
pub(crate) trait Handler: Send {
    type Request: DeserializeOwned;

    /// Whether to take the next request.
    fn is_ready(&self) -> bool {
        true
    }

    /// Queues any reply on `link`. A handover ends the session.
    fn handle(
        &mut self,
        request: Self::Request,
        link: &mut Link,
        waker: &Waker,
    ) -> Result<Option<Handover>>;

    /// Queues the replies that have become due since their request.
    fn advance(&mut self, _: &mut Link, _: &Waker) -> Result<()> {
        Ok(())
    }

    /// Sends the bytes that follow the replies. If it has more, it says when to go on.
    fn send(&mut self, _: &Waker) -> Result<Option<Next>> {
        Ok(None)
    }

    /// When to poll again if nothing happens. Unless `is_flushed`, the peer is not reading.
    fn next_poll(&mut self, _is_flushed: bool) -> Result<Next> {
        Ok(Next::Sleep(None))
    }

    /// The time of the last use, if closing the link would lose nothing.
    fn idle_since(&self) -> Option<Instant> {
        None
    }

    /// Adds the peer's name to an error, for the log.
    fn annotate(&self, error: Error) -> Error {
        error
    }
}

/// The reactor's task for a link and its handler.
pub(crate) struct Session<H> {
    link: Option<Link>,
    handler: H,
}

impl<H: Handler + 'static> Session<H> {
    pub fn task(link: Link, handler: H) -> Box<dyn Task> {
        Box::new(Self { link: Some(link), handler })
    }

    fn step(&mut self, waker: &Waker) -> Result<Next> {
        let (Some(link), handler) = (&mut self.link, &mut self.handler) else {
            return Ok(Next::Done);
        };
        if handler.is_ready()
            && link.try_flush()?
            && let Some(request) = link.try_receive()?
            && let Some(handover) = handler.handle(request, link, waker)?
            && let Some(link) = self.link.take()
        {
            handover(link, waker);
            return Ok(Next::Done);
        }
        let Some(link) = &mut self.link else { return Ok(Next::Done) };
        handler.advance(link, waker)?;
        let is_flushed = link.try_flush()?;
        if is_flushed && let Some(next) = handler.send(waker)? {
            return Ok(next);
        }
        link.wake_on(waker, if is_flushed { EventFlags::IN } else { EventFlags::OUT })?;
        handler.next_poll(is_flushed)
    }
}

impl<H: Handler + 'static> Task for Session<H> {
    fn poll(&mut self, waker: &Waker) -> Result<Next> {
        self.step(waker).map_err(|error| self.handler.annotate(error))
    }

    fn idle_since(&self) -> Option<Instant> {
        self.link.as_ref()?.idle_since(self.handler.idle_since()?)
    }
}
