//! What a process knows of one store between calls: the view, its connections, and any writes of its
//! own that may yet take effect.
//!
//! | Module | Job |
//! |---|---|
//! | `connection` | the connections to one unit, and the mappings of its memory |
//! | `call` | one call's exchanges with the units, and its retries |
//! | `put`, `get` | choose the units, and say what moves where |
//! | `map` | makes results by mapping a unit's memory |
//! | `read` | moves leased bytes, from memory or from disk |

pub(crate) mod call;
pub(crate) mod connection;
pub(crate) mod get;
pub(crate) mod map;
pub(crate) mod put;
pub(crate) mod read;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_proto::identity::{HostId, ObjectId};
use tensorway_proto::store::client::InDoubtWrite;
use tensorway_proto::store::{Status, StoreReply, StoreRequest, View, WriteId};
use tensorway_proto::ticket::Ticket;
use tensorway_sys::sync::Mutex;

use connection::{UnitClient, wrong_answer};

use super::{StoreContext, closed};
use crate::runtime::random;
use crate::runtime::wait::Deadline;
use crate::{Error, ErrorKind, Ref, Result, Wait, host};

/// How long a process has to tell its view, before another is asked.
const VIEW_TIMEOUT: Duration = Duration::from_secs(1);
/// The least time between two looks for a newer view.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
struct State {
    view: Option<Arc<View>>,
    units: HashMap<ObjectId, Arc<UnitClient>>,
    /// The latest attempt of each session that no call is using.
    sessions: Vec<WriteId>,
    doubts: Vec<InDoubtWrite>,
    is_polling: bool,
    polled_at: Option<Instant>,
    polls: usize,
    is_closed: bool,
    is_authority_gone: bool,
}

pub(crate) struct StoreClient {
    /// The authority or the only unit, and then any units that also know the view.
    contacts: Vec<Ref>,
    host: HostId,
    /// Makes clients prefer different units among those that are equally far.
    salt: u32,
    state: Mutex<State>,
}

impl StoreClient {
    /// `contacts` is not empty.
    pub fn of(context: &StoreContext, contacts: &[Ref]) -> Arc<Self> {
        let new = || {
            // An authority has no memory.
            let view =
                (contacts[0].0.nbytes > 0).then(|| View::alone(contacts[0].0.clone()).into());
            let (salt, state) =
                (u32::from_ne_bytes(random::bytes()), State { view, ..State::default() });
            Arc::new(Self {
                contacts: contacts.to_vec(),
                host: host::id(),
                salt,
                state: state.into(),
            })
        };
        context.stores.clients.lock().entry(contacts[0].0.object).or_insert_with(new).clone()
    }

    fn has_authority(&self) -> bool {
        self.contacts[0].0.nbytes == 0
    }

    fn unit(&self, ticket: &Ticket) -> Arc<UnitClient> {
        self.state
            .lock()
            .units
            .entry(ticket.object)
            .or_insert_with(|| UnitClient::new(ticket))
            .clone()
    }

    fn view(&self) -> Option<Arc<View>> {
        self.state.lock().view.clone()
    }

    fn learn(&self, view: Arc<View>) {
        let known = &mut self.state.lock().view;
        if view.epoch > known.as_ref().map_or(0, |known| known.epoch) {
            report(known.as_deref(), &view);
            *known = Some(view);
        }
    }

    /// Lets go of what is known of a store that has been closed.
    fn forget(&self, context: &StoreContext) {
        self.state.lock().is_closed = true;
        context.stores.clients.lock().remove(&self.contacts[0].0.object);
    }

    fn ask_for_view(
        &self,
        contact: &Ticket,
        context: &StoreContext,
        deadline: &Deadline,
    ) -> Result<()> {
        let client = self.unit(contact);
        let ask = |mut connection: connection::UnitConnection| {
            connection.ask(&StoreRequest::View, deadline)
        };
        let reply = match client.idle().map(ask) {
            Some(reply) if !reply.as_ref().is_err_and(Error::is_disconnection) => reply,
            _ => client.dial(context, deadline).and_then(ask),
        };
        match reply {
            Ok(StoreReply::View(view)) => self.learn(view),
            Ok(_) => return Err(wrong_answer()),
            Err(error) => {
                let is_authority = contact.object == self.contacts[0].0.object;
                match error.kind() {
                    ErrorKind::Released => self.forget(context),
                    ErrorKind::PeerLost if is_authority => {
                        self.state.lock().is_authority_gone = true
                    }
                    _ => {}
                }
                let name = &contact.source.name;
                return Err(error.during(format_args!("the store's process {name}")));
            }
        }
        Ok(())
    }

    /// The latest view that is known. A process's first call has to ask for one.
    fn first_view(&self, context: &StoreContext, deadline: &Deadline) -> Result<Arc<View>> {
        let mut timeout = VIEW_TIMEOUT;
        loop {
            let (mut failure, mut is_slow) = (None, false);
            for contact in &self.contacts {
                if let Some(view) = self.view() {
                    return Ok(view);
                }
                match self.ask_for_view(&contact.0, context, &deadline.within(timeout)) {
                    Ok(()) => {}
                    Err(error) if error.kind() == ErrorKind::Released => return Err(closed()),
                    Err(error) if error.is_disconnection() => failure = failure.or(Some(error)),
                    Err(error)
                        if error.kind() == ErrorKind::Deadline && !deadline.left().is_zero() =>
                    {
                        is_slow = true
                    }
                    Err(error) => return Err(error),
                }
            }
            match self.view() {
                Some(view) => return Ok(view),
                None if is_slow => timeout *= 2,
                None => {
                    return Err(failure.unwrap_or_else(|| {
                        Error::new(ErrorKind::Config, "the store has no unit yet")
                    }));
                }
            }
        }
    }

    /// Has another thread look for a newer view, since whoever it asks may be frozen.
    fn poll(self: &Arc<Self>, context: &Arc<StoreContext>) {
        let mut state = self.state.lock();
        if !self.has_authority()
            || state.is_polling
            || state.polled_at.is_some_and(|at| at.elapsed() < POLL_INTERVAL)
        {
            return;
        }
        state.polls += 1;
        let member = state.view.as_ref().and_then(|view| {
            let unit = view.members().get(state.polls.checked_rem(view.members().len())?)?;
            Some(view.units[*unit as usize].0.clone())
        });
        let (store, context) = (self.clone(), context.clone());
        let poll = move || {
            let ask = |contact| {
                store.ask_for_view(contact, &context, &Wait::default().start(VIEW_TIMEOUT))
            };
            let _ = [&store.contacts[0].0]
                .into_iter()
                .chain(&member)
                .any(|contact| ask(contact).is_ok());
            let mut state = store.state.lock();
            (state.is_polling, state.polled_at) = (false, Some(Instant::now()));
        };
        state.is_polling = tensorway_sys::thread::spawn("tensorway-store", poll).is_ok();
    }
}

/// Logs what the store has lost since `before`, or since it started.
fn report(before: Option<&View>, now: &View) {
    for ((unit, was), (_, is)) in before.iter().flat_map(|before| &before.units).zip(&now.units) {
        let name = &unit.source.name;
        match is {
            _ if is == was => {}
            Status::Dead => log::warn!("a store has lost its unit in {name}, which has exited"),
            Status::Expelled => {
                log::warn!("a store goes on without its unit in {name}, which does not answer")
            }
            Status::Member => log::info!("a store's unit in {name} is back"),
        }
    }
    if (1..before.map_or(now.units.len().min(now.wanted_copies as usize), View::copies))
        .contains(&now.copies())
    {
        let copies = if now.copies() == 1 {
            "one copy".to_owned()
        } else {
            format!("{} copies", now.copies())
        };
        log::warn!("a store keeps only {copies} of each value until it has more units");
    }
}
