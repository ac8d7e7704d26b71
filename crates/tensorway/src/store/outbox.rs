//! A unit's or the authority's connection to another unit, on which sending never blocks.
//!
//! It dials when it has something to send. What is lost with a connection is not sent again: the
//! request stays unanswered, and the authority then starts a new epoch.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use tensorway_proto::message::Request;
use tensorway_proto::store::{StoreReply, StoreRequest};
use tensorway_proto::ticket::Ticket;
use tensorway_sys::sync::Mutex;

use super::StoreContext;
use crate::link::Link;
use crate::runtime::reactor::{Next, Waker};
use crate::{ErrorKind, Result, Wait};

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

enum State {
    Idle,
    Dialling(Vec<StoreRequest>),
    /// The waker is that of the task which reads the replies, once that has run.
    Open(Link, Option<Waker>),
    Closed,
}

struct Shared {
    unit: Ticket,
    context: Weak<StoreContext>,
    state: Mutex<State>,
    /// Is given each reply, and `None` if the unit's process has exited.
    listener: Box<dyn Fn(Option<StoreReply>) + Send + Sync>,
}

/// Dropping it hangs up.
pub(super) struct Outbox(Arc<Shared>);

impl Outbox {
    pub fn new(
        unit: Ticket,
        context: Weak<StoreContext>,
        listener: impl Fn(Option<StoreReply>) + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Shared {
            unit,
            context,
            state: State::Idle.into(),
            listener: Box::new(listener),
        }))
    }

    pub fn send(&self, request: StoreRequest) {
        let mut state = self.0.state.lock();
        match &mut *state {
            State::Open(link, waker) => {
                link.queue(&request);
                if !link.try_flush().unwrap_or(false) {
                    waker.iter().for_each(Waker::wake);
                }
            }
            State::Dialling(waiting) => waiting.push(request),
            State::Idle => {
                let shared = self.0.clone();
                if tensorway_sys::thread::spawn("tensorway-store", move || shared.dial()).is_ok() {
                    *state = State::Dialling(vec![request]);
                }
            }
            State::Closed => {}
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        if let State::Open(_, Some(waker)) =
            std::mem::replace(&mut *self.0.state.lock(), State::Closed)
        {
            waker.wake();
        }
    }
}

impl Shared {
    fn dial(self: Arc<Self>) {
        let Some(context) = self.context.upgrade() else { return };
        let (network, deadline) = (&context.transfers.network, Wait::default().start(DIAL_TIMEOUT));
        let dialled = network.remote(&self.unit.source).and_then(|it| it.link(network, &deadline));
        let mut state = self.state.lock();
        let State::Dialling(waiting) = &*state else { return };
        match dialled.and_then(|(link, ..)| Ok((link, network.running()?))) {
            Ok((mut link, running)) => {
                link.queue(&Request::Store(self.unit.object));
                waiting.iter().for_each(|request| link.queue(request));
                *state = State::Open(link, None);
                let shared = self.clone();
                running.reactor.spawn(move |waker: &Waker| shared.poll(waker));
            }
            Err(error) => {
                *state = State::Idle;
                drop(state);
                log::debug!("cannot reach the unit in {}: {error}", self.unit.source.name);
                if error.kind() == ErrorKind::PeerLost {
                    (self.listener)(None);
                }
            }
        }
    }

    /// Unlike a session it reads while it cannot write, or both ends could wait for the other to read.
    fn poll(&self, waker: &Waker) -> Result<Next> {
        loop {
            let mut state = self.state.lock();
            let State::Open(link, known) = &mut *state else { return Ok(Next::Done) };
            known.get_or_insert_with(|| waker.clone());
            let received = link.try_flush().and_then(|is_flushed| {
                let reply = link.try_receive()?;
                if reply.is_none() {
                    let writable = if is_flushed { EventFlags::empty() } else { EventFlags::OUT };
                    link.wake_on(waker, EventFlags::IN | writable)?;
                }
                Ok(reply)
            });
            let Some(reply) = received.inspect_err(|_| *state = State::Idle)? else {
                return Ok(Next::Sleep(None));
            };
            drop(state);
            (self.listener)(Some(reply));
        }
    }
}
