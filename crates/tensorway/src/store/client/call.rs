//! One call on a store: its exchanges with the units, and what it does when one fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tensorway_proto::store::client::{self, Isolation, Network};
use tensorway_proto::store::{
    DirectoryRequest, Put, Records, Status, StoreReply, StoreRequest, UnitId, Usage, View, Write,
    WriteId,
};
use tensorway_sys::sync::Mutex;

use super::StoreClient;
use super::connection::{UnitClient, UnitConnection, wrong_answer};
use crate::runtime::random;
use crate::runtime::wait::{Deadline, TICK};
use crate::store::{StoreContext, closed};
use crate::{Error, ErrorKind, Ref, Result, Wait};

/// How often a connection may break, before its unit counts as failed.
const RETRIES: usize = 2;
/// A step that has taken this long looks for a newer view, and again each time as long.
const SLOW: Duration = Duration::from_millis(250);
/// How long a call waits for a unit that it cannot reach to be expelled, or to answer again.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a snapshot may hold writers up at first, which is all that they lose if its process freezes.
const FIRST_HOLD: Duration = Duration::from_secs(4);
/// How long closing waits for each of its steps, in a store whose owner ends the units anyway.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// The real network blocks, so the protocol's futures are ready when first polled.
fn run<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("nothing that it awaits is ever pending"),
    }
}

pub(crate) struct Call<'a> {
    pub context: &'a Arc<StoreContext>,
    store: Arc<StoreClient>,
    pub deadline: Deadline,
    pub view: Arc<View>,
    pub connections: BTreeMap<UnitId, UnitConnection>,
    /// The units that this call has failed to reach in this view, and why.
    pub failures: BTreeMap<UnitId, Error>,
    breaks: BTreeMap<UnitId, usize>,
    failing_since: Option<Instant>,
    pause: Duration,
}

/// The limits of a wait for some units, which also ends if one of them is expelled.
pub(super) struct Step {
    pub deadline: Deadline,
    is_overtaken: Arc<AtomicBool>,
}

impl Step {
    /// Whether `error` came of an expulsion, so that a retry will do without that unit.
    pub fn was_overtaken(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Interrupted && self.is_overtaken.load(Ordering::Relaxed)
    }
}

impl<'a> Call<'a> {
    fn unsettled(context: &'a Arc<StoreContext>, contacts: &[Ref], wait: Wait) -> Result<Self> {
        let (store, deadline) =
            (StoreClient::of(context, contacts), context.transfers.deadline(wait));
        let view = store.first_view(context, &deadline)?;
        let (connections, failures, breaks, failing_since, pause) = Default::default();
        Ok(Self {
            context,
            store,
            deadline,
            view,
            connections,
            failures,
            breaks,
            failing_since,
            pause,
        })
    }

    /// First makes sure that no earlier write of this process, which has failed, takes effect later.
    pub fn new(context: &'a Arc<StoreContext>, contacts: &[Ref], wait: Wait) -> Result<Self> {
        let mut call = Self::unsettled(context, contacts, wait)?;
        if call.view.members().is_empty() {
            // A unit may have joined since.
            call.store.ask_for_view(&contacts[0].0, context, &call.deadline)?;
            call.adopt_view()?;
        }
        let doubts = call.store.state.lock().doubts.clone();
        for doubt in doubts {
            if call.store.state.lock().doubts.contains(&doubt) {
                run(client::settle(&mut call, doubt))?;
                call.store.state.lock().doubts.retain(|other| *other != doubt);
            }
        }
        Ok(call)
    }

    /// Moves on to the latest view that is known, and says whether that is a newer one.
    pub(super) fn adopt_view(&mut self) -> Result<bool> {
        let newer = self.store.view().filter(|view| view.epoch > self.view.epoch);
        let is_newer = newer.map(|view| self.view = view).is_some();
        if is_newer {
            (self.failures, self.breaks, self.failing_since, self.pause) = Default::default();
        }
        if self.view.members().is_empty() {
            return Err(Error::new(ErrorKind::PeerLost, "every unit of the store has exited"));
        }
        Ok(is_newer)
    }

    pub(super) fn unit(&self, unit: UnitId) -> Result<Arc<UnitClient>> {
        let known = self.view.units.get(unit as usize);
        Ok(self.store.unit(&known.ok_or_else(|| Error::protocol("an unknown unit"))?.0))
    }

    pub(super) fn step(&self, units: impl Iterator<Item = UnitId>) -> Step {
        let members: Vec<_> =
            units.filter(|&unit| self.view.status(unit) == Status::Member).collect();
        let (store, context) = (self.store.clone(), self.context.clone());
        let (is_overtaken, polled_at) = (Arc::<AtomicBool>::default(), Mutex::new(Instant::now()));
        let flag = is_overtaken.clone();
        let deadline = self.deadline.unless(move || {
            if polled_at.lock().elapsed() >= SLOW {
                store.poll(&context);
                *polled_at.lock() = Instant::now();
            }
            let has_left =
                |view: Arc<View>| members.iter().any(|&unit| view.status(unit) != Status::Member);
            flag.store(
                store.view().is_some_and(has_left) || store.state.lock().is_closed,
                Ordering::Relaxed,
            );
            flag.load(Ordering::Relaxed)
        });
        Step { deadline, is_overtaken }
    }

    /// Notes that a unit has failed, or gives the error back if it ends the call.
    pub(super) fn note_failure(
        &mut self,
        unit: UnitId,
        error: Error,
        is_final: bool,
    ) -> Result<()> {
        self.connections.remove(&unit);
        if error.kind() == ErrorKind::Released {
            self.store.forget(self.context);
            return Err(closed());
        } else if !error.is_disconnection() {
            return Err(error);
        }
        let breaks = self.breaks.entry(unit).or_default();
        *breaks += 1;
        // A new connection will either work, or tell why the unit has gone.
        if is_final {
            self.failures.insert(unit, error);
        } else if *breaks > RETRIES {
            let message =
                format!("the process is alive, but connections to it keep breaking: {error}");
            self.failures.insert(unit, Error::new(ErrorKind::Unreachable, message));
        }
        Ok(())
    }

    /// Opens the connections that the call lacks, all at once.
    fn connect(&mut self, units: &[UnitId], step: &Step) -> Result<()> {
        let mut unknown = Vec::new();
        for &unit in units {
            if !self.connections.contains_key(&unit) {
                let client = self.unit(unit)?;
                match (!self.breaks.contains_key(&unit)).then(|| client.idle()).flatten() {
                    Some(idle) => drop(self.connections.insert(unit, idle)),
                    None => unknown.push((unit, client)),
                }
            }
        }
        let (workers, dialled) = (&self.context.transfers.workers, Mutex::new(Vec::new()));
        workers.each_on(workers.streams(), unknown.len(), &step.deadline, |index| {
            let (unit, client) = &unknown[index];
            let connection = client.dial(self.context, &step.deadline);
            dialled.lock().push((*unit, connection.map_err(|error| client.annotate(error))));
            Ok(())
        })?;
        for (unit, connection) in dialled.into_inner() {
            match connection {
                Ok(connection) => {
                    self.failures.remove(&unit);
                    self.connections.insert(unit, connection);
                }
                Err(error) => self.note_failure(unit, error, true)?,
            }
        }
        Ok(())
    }

    /// Sends each unit what `request` makes for it, and then has `receive` see each reply as it is
    /// taken. The replies are as [`Network::ask`] gives them.
    pub(super) fn exchange(
        &mut self,
        units: &[UnitId],
        mut request: impl FnMut(usize, &mut UnitConnection, &Deadline) -> Result<StoreRequest>,
        mut receive: impl FnMut(usize, &StoreReply, &Deadline) -> Result<()>,
    ) -> Result<Vec<Option<StoreReply>>> {
        let (step, mut replies) = (self.step(units.iter().copied()), vec![None; units.len()]);
        let mut exchange = || {
            self.connect(units, &step)?;
            for is_sending in [true, false] {
                for (index, &unit) in units.iter().enumerate() {
                    let Some(connection) = self.connections.get_mut(&unit) else { continue };
                    let deadline = &step.deadline;
                    let done = if is_sending {
                        request(index, connection, deadline)
                            .and_then(|it| connection.send(&it, deadline))
                    } else {
                        connection.receive(deadline).and_then(|reply| {
                            receive(index, &reply, deadline)?;
                            match reply {
                                StoreReply::Stale(view) => self.store.learn(view),
                                reply => replies[index] = Some(reply),
                            }
                            Ok(())
                        })
                    };
                    if let Err(error) = done.map_err(|error| connection.client.annotate(error)) {
                        self.note_failure(unit, error, false)?;
                    }
                }
            }
            Ok(())
        };
        let result = exchange();
        self.connections.retain(|_, connection| !connection.is_busy);
        result.or_else(|error| if step.was_overtaken(&error) { Ok(()) } else { Err(error) })?;
        Ok(replies)
    }

    pub(super) fn ask_each(
        &mut self,
        units: &[UnitId],
        request: &StoreRequest,
    ) -> Result<Vec<Option<StoreReply>>> {
        self.exchange(units, |_, _, _| Ok(request.clone()), |_, _, _| Ok(()))
    }

    /// Waits a little before a retry. See [`Network::pause`].
    pub(super) fn wait(&mut self) -> Result<()> {
        self.connections.retain(|_, connection| !connection.has_barrier);
        let (is_closed, is_authority_gone) = {
            let state = self.store.state.lock();
            (state.is_closed, state.is_authority_gone)
        };
        if is_closed {
            return Err(closed());
        } else if self.adopt_view()? {
            return self.deadline.check();
        }
        let failure = self.failures.values().next();
        if let Some(failure) = failure {
            let limit = if is_authority_gone { SLOW } else { RECOVERY_TIMEOUT };
            if !self.store.has_authority()
                || self.failing_since.get_or_insert_with(Instant::now).elapsed() > limit
            {
                return Err(failure.clone());
            }
        }
        if !self.pause.is_zero() {
            self.store.poll(self.context);
            std::thread::sleep(self.pause.min(self.deadline.left()));
        }
        self.pause = (2 * self.pause).clamp(Duration::from_micros(250), TICK);
        self.deadline.check().map_err(|late| match failure {
            Some(failure) => late.noting(format_args!("; {failure}")),
            None if self.store.has_authority() => late.noting(", while the store's units changed"),
            None => late,
        })
    }

    pub fn look_up(&mut self, keys: Option<&[String]>, isolation: Isolation) -> Result<Records> {
        Ok(run(client::look_up(self, keys, isolation))?.0)
    }

    /// Ends the call's barriers, and says whether they all still stood.
    pub(super) fn resume(&mut self) -> Result<bool> {
        let barred = self
            .connections
            .iter_mut()
            .filter_map(|(&unit, it)| std::mem::take(&mut it.has_barrier).then_some(unit));
        let units: Vec<_> = barred.collect();
        if units.is_empty() {
            return Ok(true);
        }
        Ok(self
            .ask_each(&units, &StoreRequest::Resume)?
            .iter()
            .all(|reply| *reply == Some(StoreReply::Ok)))
    }

    /// Tries a put or a delete once. See [`client::write`].
    pub(super) fn write(&mut self, keys: &Arc<[String]>, put: Option<Put>) -> Result<StoreReply> {
        let fresh = || WriteId { session: u64::from_ne_bytes(random::bytes()), number: 0 };
        let last = self.store.state.lock().sessions.pop().unwrap_or_else(fresh);
        let (id, mut doubt, sent) =
            (WriteId { number: last.number + 1, ..last }, None, Instant::now());
        let reply = run(client::write(self, Write { id, keys: keys.clone(), put }, &mut doubt));
        let mut state = self.store.state.lock();
        match doubt {
            Some(doubt) => state.doubts.push(doubt),
            None => state.sessions.push(id),
        }
        match reply? {
            StoreReply::Written(None) if sent.elapsed() > client::OUTCOME_LIFE => Err(Error::new(
                ErrorKind::Deadline,
                "the store no longer knows whether it took effect",
            )),
            reply => Ok(reply),
        }
    }

    pub fn delete(&mut self, keys: &Arc<[String]>) -> Result<()> {
        while !matches!(self.write(keys, None)?, StoreReply::Written(Some(_))) {
            self.wait()?;
        }
        Ok(())
    }

    /// How full each member is.
    pub fn usages(&mut self) -> Result<Vec<(UnitId, Usage)>> {
        loop {
            let view = self.view.clone();
            let replies = self.ask_each(
                view.members(),
                &StoreRequest::Directory(view.epoch, DirectoryRequest::Usage),
            )?;
            let usage = |(&unit, reply)| match reply {
                StoreReply::Usage(usage) => Ok((unit, usage)),
                _ => Err(wrong_answer()),
            };
            match replies.into_iter().collect::<Option<Vec<_>>>() {
                Some(replies) => return view.members().iter().zip(replies).map(usage).collect(),
                None => self.wait()?,
            }
        }
    }

    /// Every record as of one moment, whose values the call's connections then keep. No later write is
    /// acknowledged before the end of `meanwhile`, which may be called again.
    pub fn pin_all(&mut self, mut meanwhile: impl FnMut() -> Result<()>) -> Result<Records> {
        let mut hold = FIRST_HOLD;
        loop {
            let records = self.look_up(None, Isolation::Held(hold.as_millis() as u64))?;
            let view = self.view.clone();
            let is_pinned =
                self.ask_each(view.members(), &StoreRequest::Pin)?.iter().all(Option::is_some);
            let barriers =
                self.connections.values().filter(|connection| connection.has_barrier).count();
            if is_pinned
                && barriers == view.members().len()
                && meanwhile().and_then(|()| self.resume())?
            {
                return Ok(records);
            }
            if self.view.epoch == view.epoch {
                hold = hold.saturating_mul(4);
            }
            self.connections.clear();
            self.wait()?;
        }
    }

    /// Makes keys that were lost with their homes count as absent from now on.
    pub fn forget_losses(&mut self) -> Result<()> {
        self.look_up(Some(&[]), Isolation::None)?;
        while !self.view.lost_shards.is_empty() {
            let authority = self.store.unit(&self.store.contacts[0].0);
            authority
                .dial(self.context, &self.deadline)?
                .ask(&StoreRequest::ForgetLosses, &self.deadline)?;
            self.wait()?;
        }
        Ok(())
    }

    /// Ends the authority and the units. It is harmless if they have gone.
    pub fn close(context: &'a Arc<StoreContext>, contacts: &[Ref], wait: Wait) -> Result<()> {
        let has_gone =
            |error: &Error| matches!(error.kind(), ErrorKind::Released | ErrorKind::PeerLost);
        let call = match Self::unsettled(context, contacts, wait) {
            Err(error) if has_gone(&error) => return Ok(()),
            call => call?,
        };
        let (store, workers) = (&call.store, &context.transfers.workers);
        let close = |client: &Arc<UnitClient>| {
            let deadline = call.deadline.within(if store.has_authority() {
                CLOSE_TIMEOUT
            } else {
                Duration::MAX
            });
            let ask =
                |mut connection: UnitConnection| connection.ask(&StoreRequest::Close, &deadline);
            let reply = match client.idle().map(ask) {
                Some(reply) if !reply.as_ref().is_err_and(Error::is_disconnection) => reply,
                _ => client.dial(context, &deadline).and_then(ask),
            };
            reply.map(drop).or_else(|error| {
                if has_gone(&error) { Ok(()) } else { Err(client.annotate(error)) }
            })
        };
        let first = close(&store.unit(&contacts[0].0));
        let members: BTreeSet<_> =
            call.view.members().iter().filter(|_| store.has_authority()).collect();
        let units = members.into_iter().map(|&unit| call.unit(unit)).collect::<Result<Vec<_>>>()?;
        // Once the authority has been told, its process ends a unit that does not answer.
        workers.each_on(workers.streams(), units.len(), &call.deadline, |index| {
            match close(&units[index]) {
                Err(error) if first.is_err() || error.kind() == ErrorKind::Interrupted => {
                    Err(error)
                }
                _ => Ok(()),
            }
        })?;
        first.inspect(|()| store.forget(context))
    }
}

impl Network for Call<'_> {
    type Error = Error;

    fn view(&self) -> Arc<View> {
        self.view.clone()
    }

    fn distance(&self, unit: UnitId) -> u8 {
        let Some((ticket, _)) =
            self.view.units.get(unit as usize).filter(|_| !self.failures.contains_key(&unit))
        else {
            return u8::MAX;
        };
        if self.context.transfers.network.is_self(&ticket.source) {
            0
        } else if ticket.source.host == self.store.host {
            1
        } else if self.store.unit(ticket).has_lately_failed() {
            u8::MAX - 1
        } else {
            2 + ((unit ^ self.store.salt).wrapping_mul(0x9e37_79b9) >> 26) as u8
        }
    }

    async fn ask(
        &mut self,
        requests: Vec<(UnitId, StoreRequest)>,
    ) -> Result<Vec<Option<StoreReply>>> {
        let (units, mut requests): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
        let request = |index, _: &mut _, _: &_| {
            Ok(std::mem::replace(&mut requests[index], StoreRequest::Forget))
        };
        self.exchange(&units, request, |_, _, _| Ok(()))
    }

    async fn pause(&mut self) -> Result<()> {
        self.wait()
    }
}
