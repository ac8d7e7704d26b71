//! Runs a store's authority on the reactor, so that it needs nothing of its process's own threads.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tensorway_proto::identity::ObjectId;
use tensorway_proto::store::{self, Status, StoreReply, StoreRequest, UnitId, View};
use tensorway_proto::ticket::Ticket;
use tensorway_sys::sync::Mutex;

use super::outbox::Outbox;
use super::{StoreContext, Stores};
use crate::Result;
use crate::link::{Handler, Handover, Link};
use crate::runtime::random;
use crate::runtime::reactor::{Next, Waker};

struct State {
    protocol: store::Authority,
    outboxes: HashMap<UnitId, Outbox>,
}

pub(crate) struct Authority {
    pub ticket: Ticket,
    context: Weak<StoreContext>,
    /// `None` once the store has been closed.
    state: Mutex<Option<State>>,
}

impl Authority {
    pub fn start(context: &Arc<StoreContext>, copies: u32, tick: Duration) -> Result<Arc<Self>> {
        let (network, label) = (&context.transfers.network, Some("store".to_owned()));
        let (source, object) = (network.contact()?, ObjectId(random::bytes()));
        let state = State { protocol: store::Authority::new(copies), outboxes: HashMap::new() };
        let authority = Arc::new(Self {
            ticket: Ticket { source, object, nbytes: 0, label },
            context: Arc::downgrade(context),
            state: Some(state).into(),
        });
        context.stores.authorities.lock().insert(object, authority.clone());
        let ticking = authority.clone();
        network.running()?.reactor.spawn(move |_: &Waker| {
            let is_open = ticking.change(store::Authority::tick);
            Ok(if is_open { Next::Sleep(Some(Instant::now() + tick)) } else { Next::Done })
        });
        Ok(authority)
    }

    /// `None` once the store has been closed.
    pub fn view(&self) -> Option<Arc<View>> {
        Some(self.state.lock().as_ref()?.protocol.view().clone())
    }

    /// Calls `change`, and sends what comes of it. False if the store has been closed.
    pub fn change(self: &Arc<Self>, change: impl FnOnce(&mut store::Authority)) -> bool {
        let Some(State { protocol, outboxes }) = &mut *self.state.lock() else { return false };
        let before = protocol.view().epoch;
        change(protocol);
        for (unit, request) in protocol.take_outputs() {
            let Some(ticket) = protocol.units().nth(unit as usize) else { continue };
            outboxes.entry(unit).or_insert_with(|| self.outbox(unit, ticket)).send(request);
        }
        if let view = protocol.view()
            && view.epoch != before
        {
            outboxes.retain(|&unit, _| view.status(unit) != Status::Dead);
        }
        true
    }

    fn outbox(self: &Arc<Self>, unit: UnitId, ticket: &Ticket) -> Outbox {
        let authority = Arc::downgrade(self);
        Outbox::new(ticket.clone(), self.context.clone(), move |reply| {
            authority.upgrade().inspect(|authority| {
                authority.change(|protocol| match reply {
                    Some(StoreReply::Peer(number, reply)) => protocol.on_reply(unit, number, reply),
                    None | Some(StoreReply::Closed) => protocol.remove(unit),
                    Some(_) => {}
                });
            });
        })
    }

    /// The client that closes a store tells only the members, so this tells the others too.
    fn close(&self) {
        if let Some(State { outboxes, .. }) = self.state.lock().take() {
            outboxes.values().for_each(|outbox| outbox.send(StoreRequest::Close));
        }
    }
}

/// Answers a client that has named an authority, or something that this node no longer runs.
pub(crate) struct AuthorityServer {
    id: ObjectId,
    stores: Arc<Stores>,
    used_at: Instant,
}

impl AuthorityServer {
    pub fn new(id: ObjectId, stores: Arc<Stores>) -> Self {
        Self { id, stores, used_at: Instant::now() }
    }
}

impl Handler for AuthorityServer {
    type Request = StoreRequest;

    fn handle(
        &mut self,
        request: StoreRequest,
        link: &mut Link,
        _: &Waker,
    ) -> Result<Option<Handover>> {
        let mut authorities = self.stores.authorities.lock();
        if request == StoreRequest::Close {
            authorities.remove(&self.id).inspect(|authority| authority.close());
        }
        if request == StoreRequest::ForgetLosses {
            authorities.get(&self.id).inspect(|it| _ = it.change(store::Authority::forget_losses));
        }
        let view = authorities.get(&self.id).and_then(|authority| authority.view());
        link.queue(&view.map_or(StoreReply::Closed, StoreReply::View));
        self.used_at = Instant::now();
        Ok(None)
    }

    fn idle_since(&self) -> Option<Instant> {
        Some(self.used_at)
    }
}
