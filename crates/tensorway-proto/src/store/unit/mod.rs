//! One unit's part in the protocol: it is the home of some keys, and coordinates its clients' writes.

mod commit;
mod recovery;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use commit::Commit;
use recovery::Recovery;

use super::directory::{Directory, Export};
use super::order::{Order, Pending, Until};
use super::view::{SHARDS, shard};
use super::*;
use crate::ticket::Ticket;

/// Up to this many outcomes are all kept. Beyond that, those older than [`client::OUTCOME_LIFE`] go.
const FEW_OUTCOMES: usize = 4096;

/// Tells apart the connections of one unit.
pub type Caller = u64;

/// Keeps a unit's blobs.
pub trait Holder {
    /// How full the unit is, if its part of the directory takes `index_bytes`.
    fn usage(&self, index_bytes: u64) -> Usage;
    /// Whether its part of the directory may grow to `index_bytes`. If `is_shared`, that may be for
    /// values that other units have room for.
    fn has_room(&self, index_bytes: u64, is_shared: bool) -> bool;
    /// The blobs that it is to copy, and has found no room for.
    fn refused(&self) -> Vec<BlobId>;
    /// Makes a staged blob outlive its client's connection. False if it is not there.
    fn claim(&mut self, blob: BlobId) -> bool;
    /// Frees some values of a claimed blob. Those that it does not have are passed over.
    fn free(&mut self, cells: Cells);
    /// Frees all other claimed values, and sets out to copy those of these that it lacks.
    fn keep_only(&mut self, kept: Vec<(Cells, Vec<UnitId>)>);
}

/// Something to send.
#[derive(Debug)]
pub enum Output {
    /// To the connection on which a request came.
    Reply(Caller, StoreReply),
    /// To another unit, in order. If it is lost, the authority will start a new epoch.
    Ask(UnitId, StoreRequest),
}

/// A request to another unit that has not been answered.
struct Asked {
    unit: UnitId,
    purpose: Purpose,
    /// How many pings have come since.
    age: u32,
}

#[derive(Clone, Copy)]
enum Purpose {
    Write(WriteId),
    Transfer,
    Report,
}

/// The state machine of one unit. After each call, send all of [`Self::take_outputs`].
pub struct Unit<H> {
    /// Keeps the blobs.
    pub holder: H,
    ticket: Ticket,
    id: UnitId,
    /// The latest epoch that it has started.
    view: Arc<View>,
    /// Set from the seal of a later epoch until that starts.
    recovery: Option<Recovery>,
    /// Whether it has missed the start of an epoch that may have given it blobs to copy.
    has_missed_start: bool,
    directory: Directory,
    order: Order,
    outcomes: Outcomes,
    prune_at: usize,
    commits: BTreeMap<WriteId, Commit>,
    asked: BTreeMap<u64, Asked>,
    last_asked: u64,
    /// Its requests to itself.
    own: VecDeque<(Purpose, PeerRequest)>,
    /// The writes that it has applied, and whose coordinators have yet to hear of that.
    applied: Vec<(WriteId, UnitId, Garbage)>,
    outputs: Vec<Output>,
    /// In microseconds.
    now: u64,
}

impl<H: Holder> Unit<H> {
    /// It is a store by itself, until an authority makes it a member of another.
    pub fn new(ticket: Ticket, holder: H) -> Self {
        Self {
            holder,
            view: View::alone(ticket.clone()).into(),
            ticket,
            id: 0,
            recovery: None,
            has_missed_start: false,
            directory: Directory::default(),
            order: Order::default(),
            outcomes: Outcomes::new(),
            prune_at: FEW_OUTCOMES,
            commits: BTreeMap::new(),
            asked: BTreeMap::new(),
            last_asked: 0,
            own: VecDeque::new(),
            applied: Vec::new(),
            outputs: Vec::new(),
            now: 0,
        }
    }

    /// The latest epoch that it has started.
    pub fn view(&self) -> &Arc<View> {
        &self.view
    }

    /// The latest epoch that it has heard of, which names every unit in its outputs.
    pub fn latest_view(&self) -> &Arc<View> {
        self.recovery.as_ref().map_or(&self.view, |recovery| &recovery.view)
    }

    /// The memory of its part of the directory.
    pub fn index_bytes(&self) -> u64 {
        self.directory.bytes + self.order.promised()
    }

    /// How full it is.
    pub fn usage(&self) -> Usage {
        self.holder.usage(self.index_bytes())
    }

    /// What is to be sent.
    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    /// Takes a client's request. The reply may come later.
    pub fn handle(&mut self, caller: Caller, epoch: u64, request: DirectoryRequest, now: u64) {
        self.now = now;
        match request {
            _ if !self.enter(epoch) => self.reply(caller, StoreReply::Stale(self.view.clone())),
            DirectoryRequest::Lookup(scope) => self.order.read(caller, scope, now),
            DirectoryRequest::Hold(scope, millis) => {
                self.order.hold(caller, scope, now, now.saturating_add(millis.saturating_mul(1000)))
            }
            DirectoryRequest::LookupAt(scope, time) => {
                if !self.order.read_at(caller, scope, time) {
                    self.reply(caller, StoreReply::Revoked);
                }
            }
            DirectoryRequest::Write(write) => self.coordinate(caller, write),
            DirectoryRequest::Settle(id) => self.settle(caller, id),
            DirectoryRequest::Usage => self.reply(caller, StoreReply::Usage(self.usage())),
        }
        self.advance();
    }

    /// Ends a client's barrier, and says whether it still stood.
    pub fn resume(&mut self, caller: Caller) -> bool {
        let (stood, _) = self.order.resume(caller);
        self.advance();
        stood
    }

    /// Ends the barriers that have had their time, and says when to call again.
    pub fn expire(&mut self, now: u64) -> Option<u64> {
        while let Some((_, caller)) = self.order.next_expiry().filter(|&(at, _)| at <= now) {
            if self.order.resume(caller).1 {
                self.reply(caller, StoreReply::Revoked);
            }
        }
        self.advance();
        self.order.next_expiry().map(|(at, _)| at)
    }

    /// Takes the request of another unit or the authority, with its number and its epoch.
    pub fn handle_peer(
        &mut self,
        caller: Caller,
        header: (u64, u64),
        request: PeerRequest,
        now: u64,
    ) {
        let (number, epoch) = header;
        self.now = now;
        let is_sealed_for_it = self.recovery.is_some() && self.latest_view().epoch == epoch;
        let reply = match request {
            PeerRequest::Ping(limit) => Some(self.ping(epoch, limit)),
            PeerRequest::Seal { view, base } => Some(self.seal(view, base)),
            PeerRequest::Transfer(plan) if is_sealed_for_it => {
                self.transfer((caller, number), plan)
            }
            PeerRequest::Adopt(_) | PeerRequest::Keep(_) if is_sealed_for_it => {
                Some(self.answer(request))
            }
            request => {
                Some(if self.enter(epoch) { self.answer(request) } else { PeerReply::Stale })
            }
        };
        reply.into_iter().for_each(|reply| self.reply(caller, StoreReply::Peer(number, reply)));
        self.advance();
    }

    /// Takes another unit's reply.
    pub fn on_reply(&mut self, number: u64, reply: PeerReply, now: u64) {
        self.now = now;
        if let Some(asked) = self.asked.remove(&number) {
            self.hear(asked.purpose, reply);
            self.advance();
        }
    }

    fn hear(&mut self, purpose: Purpose, reply: PeerReply) {
        match purpose {
            // The seal of a later epoch is on its way, or this unit has been expelled.
            _ if reply == PeerReply::Stale => {}
            Purpose::Write(id) => self.step_commit(id, reply),
            Purpose::Transfer => self.step_transfer(),
            Purpose::Report => {}
        }
    }

    /// Says whether it serves `epoch`. Nobody names an epoch before the authority has started it.
    fn enter(&mut self, epoch: u64) -> bool {
        if self.latest_view().epoch == epoch {
            self.start();
        }
        self.recovery.is_none() && self.view.epoch == epoch
    }

    fn ping(&mut self, epoch: u64, limit: u32) -> PeerReply {
        self.enter(epoch);
        self.asked.values_mut().for_each(|asked| asked.age += 1);
        let overdue = self.asked.values().find(|asked| asked.age > limit).map(|asked| asked.unit);
        PeerReply::Pong {
            epoch: self.latest_view().epoch,
            overdue,
            keys: self.directory.len() as u64,
            is_nearly_full: self.is_nearly_full(),
            refuses: !self.holder.refused().is_empty(),
        }
    }

    fn is_nearly_full(&self) -> bool {
        let usage = self.usage();
        usage.used > usage.capacity / 4 * 3 && usage.spilled == 0
    }

    /// Every one of these is answered at once, so a reply that is late means a fault.
    fn answer(&mut self, request: PeerRequest) -> PeerReply {
        match (request, &mut self.recovery) {
            (PeerRequest::Adopt(records), Some(recovery)) => recovery.adopted.push(records),
            (PeerRequest::Keep(kept), Some(recovery)) => recovery.kept.extend(kept),
            (PeerRequest::Prepare { id, coordinator, keys, put }, _) => {
                return self.prepare((id, coordinator), keys, put);
            }
            (PeerRequest::Record(id, time), _) => self.record(id, Some(time)),
            (PeerRequest::Decide(id, time), _) => {
                self.record(id, time);
                if let Some(Pending { put: Some(put), .. }) = self.order.decide(id, time) {
                    let all = std::iter::once(0..u32::MAX).collect();
                    self.holder.free(Cells { blob: put.blob, ranges: all });
                }
                self.apply_due();
                match self.applied.extract_if(.., |applied| applied.0 == id).last() {
                    None if time.is_some() => {}
                    applied => return PeerReply::Applied(applied.map_or(Vec::new(), |it| it.2)),
                }
            }
            (PeerRequest::Applied(id, garbage), _) => self.note_applied(id, garbage),
            (PeerRequest::Free(all), _) => {
                all.into_iter().for_each(|cells| self.holder.free(cells))
            }
            _ => return PeerReply::Stale,
        }
        PeerReply::Ok
    }

    fn prepare(
        &mut self,
        write: (WriteId, UnitId),
        keys: Vec<(u32, String)>,
        put: Option<Put>,
    ) -> PeerReply {
        let mut bytes = 0;
        if let Some(put) = put.as_ref().filter(|_| !keys.is_empty()) {
            bytes = record_bytes_for(keys.iter().map(|(_, key)| key), &put.fields);
            if !self.holder.has_room(self.index_bytes() + bytes, self.view.members().len() > 1) {
                return PeerReply::Full(self.usage());
            }
        }
        if put
            .as_ref()
            .is_some_and(|put| put.holders.contains(&self.id) && !self.holder.claim(put.blob))
        {
            return PeerReply::Unstaged;
        }
        PeerReply::Proposed(self.order.prepare(write, (keys, put), bytes, self.now))
    }

    fn record(&mut self, id: WriteId, time: Option<u64>) {
        let outcome = Outcome { number: id.number, time, recorded: self.now };
        let known = self.outcomes.entry(id.session).or_insert(outcome);
        *known = outcome.max(*known);
        if self.outcomes.len() > self.prune_at {
            let oldest = self.now.saturating_sub(2 * client::OUTCOME_LIFE.as_micros() as u64);
            self.outcomes.retain(|_, outcome| outcome.recorded >= oldest);
            self.prune_at = FEW_OUTCOMES.max(2 * self.outcomes.len());
        }
    }

    /// Only a key's first home frees its old values, so a barrier there keeps them for a reader.
    fn apply_due(&mut self) {
        for Pending { id, coordinator, keys, put, time, .. } in self.order.take_due() {
            let is_first = |key: &str| self.view.homes_of(key).first() == Some(&self.id);
            self.applied.push((id, coordinator, self.directory.apply((keys, put, time), is_first)));
        }
    }

    /// Does all that has become possible.
    fn advance(&mut self) {
        loop {
            while let Some((purpose, request)) = self.own.pop_front() {
                let reply = self.answer(request);
                self.hear(purpose, reply);
            }
            if self.recovery.is_some() {
                return;
            }
            self.apply_due();
            for (id, coordinator, garbage) in std::mem::take(&mut self.applied) {
                self.ask(coordinator, Purpose::Report, PeerRequest::Applied(id, garbage));
            }
            if self.own.is_empty() {
                break;
            }
        }
        while let Some((read, time)) = self.order.take_read(self.now) {
            let reply = match read.until {
                Until::Decided => StoreReply::Held(time),
                _ => StoreReply::Records(self.look_up(&read.scope), time),
            };
            self.reply(read.caller, reply);
        }
    }

    fn look_up(&self, scope: &Scope) -> Records {
        let mut export = Export::default();
        match scope {
            Scope::Keys(keys) => {
                keys.iter().for_each(|key| self.directory.export(key, false, &mut export))
            }
            Scope::Shards(shards) => {
                let mut is_wanted = [false; SHARDS as usize];
                shards.iter().for_each(|&shard| is_wanted[(shard % SHARDS) as usize] = true);
                let keys = self.directory.keys().filter(|key| is_wanted[shard(key) as usize]);
                keys.for_each(|key| self.directory.export(key, true, &mut export));
            }
        }
        export.records
    }

    fn ask(&mut self, unit: UnitId, purpose: Purpose, request: PeerRequest) {
        if unit == self.id {
            return self.own.push_back((purpose, request));
        }
        self.last_asked += 1;
        self.asked.insert(self.last_asked, Asked { unit, purpose, age: 0 });
        let request = StoreRequest::Peer(self.last_asked, self.latest_view().epoch, request);
        self.outputs.push(Output::Ask(unit, request));
    }

    fn reply(&mut self, caller: Caller, reply: StoreReply) {
        self.outputs.push(Output::Reply(caller, reply));
    }
}
