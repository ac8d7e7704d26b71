//! Two-phase commit of a write among its homes and holders.
//!
//! A unit coordinates and not the client, so a client that freezes or dies holds up nobody. If a unit
//! fails, the next epoch completes the write if any member knows of the decision, and otherwise drops
//! it. So no home may apply a write before as many units know of it as a key has homes.

use std::collections::BTreeMap;

use super::{Caller, Holder, Purpose, Unit};
use crate::store::*;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Preparing,
    /// Needed only with three homes or more. With two, the coordinator and the home that applies the
    /// write are enough, since the coordinator applies it last.
    Recording,
    DecidingElsewhere,
    DecidingHere,
    /// Waits for the homes at which the write is behind another, or behind a barrier. Otherwise a
    /// writer could run ahead of the freeing of its old values, and find the store full.
    Applying,
    Freeing,
    Done,
}

pub(super) struct Commit {
    /// The writer, and anyone who has since asked how it ends.
    pub callers: Vec<Caller>,
    others: Vec<UnitId>,
    phase: Phase,
    awaited: usize,
    time: u64,
    refusal: Option<StoreReply>,
    /// How many units have applied it or dropped it.
    applied: usize,
    garbage: Garbage,
}

impl Commit {
    fn note_applied(&mut self, garbage: Garbage) {
        self.applied += 1;
        self.garbage.extend(garbage);
    }
}

impl<H: Holder> Unit<H> {
    pub(super) fn coordinate(&mut self, caller: Caller, Write { id, keys, put }: Write) {
        let holders = put.as_ref().map_or(&[][..], |put| &put.holders);
        let has_copies = holders.len() >= self.view.copies()
            && holders.iter().all(|&unit| self.view.status(unit) == Status::Member);
        let is_late = self.outcomes.get(&id.session).is_some_and(|last| last.number >= id.number);
        if is_late || self.commits.contains_key(&id) || put.is_some() && !has_copies {
            return self.reply(caller, StoreReply::Written(None));
        }
        let mut parts: BTreeMap<_, _> =
            holders.iter().chain([&self.id]).map(|&unit| (unit, Vec::new())).collect();
        for (slot, key) in (0..).zip(&*keys) {
            for &home in self.view.homes_of(key) {
                parts.entry(home).or_default().push((slot, key.clone()));
            }
        }
        let commit = Commit {
            callers: vec![caller],
            others: parts.keys().copied().filter(|&unit| unit != self.id).collect(),
            phase: Phase::Preparing,
            awaited: parts.len(),
            time: 0,
            refusal: None,
            applied: 0,
            garbage: Vec::new(),
        };
        self.commits.insert(id, commit);
        for (unit, keys) in parts {
            let prepare = PeerRequest::Prepare { id, coordinator: self.id, keys, put: put.clone() };
            self.ask(unit, Purpose::Write(id), prepare);
        }
    }

    pub(super) fn settle(&mut self, caller: Caller, id: WriteId) {
        if let Some(commit) = self.commits.get_mut(&id) {
            return commit.callers.push(caller);
        }
        self.record(id, None);
        let outcome = self.outcomes.get(&id.session).filter(|last| last.number == id.number);
        self.reply(caller, StoreReply::Written(outcome.and_then(|outcome| outcome.time)));
    }

    pub(super) fn step_commit(&mut self, id: WriteId, reply: PeerReply) {
        let Some(mut commit) = self.commits.remove(&id) else { return };
        match reply {
            PeerReply::Proposed(time) => commit.time = commit.time.max(time),
            PeerReply::Full(usage) => {
                commit.refusal = Some(StoreReply::Full(Shortage { usage, ..Shortage::default() }))
            }
            PeerReply::Applied(garbage) => commit.note_applied(garbage),
            _ if commit.phase == Phase::Preparing => {
                commit.refusal = Some(StoreReply::Written(None))
            }
            _ => {}
        }
        commit.awaited = commit.awaited.saturating_sub(1);
        self.proceed(id, commit);
    }

    pub(super) fn note_applied(&mut self, id: WriteId, garbage: Garbage) {
        let Some(mut commit) = self.commits.remove(&id) else { return };
        commit.note_applied(garbage);
        self.proceed(id, commit);
    }

    fn proceed(&mut self, id: WriteId, mut commit: Commit) {
        while commit.awaited == 0
            && (commit.phase != Phase::Applying || commit.applied > commit.others.len())
        {
            (commit.phase, commit.awaited) = self.next_phase(id, &mut commit);
            if commit.phase == Phase::Done {
                let reply = commit.refusal.unwrap_or(StoreReply::Written(Some(commit.time)));
                return commit
                    .callers
                    .into_iter()
                    .for_each(|caller| self.reply(caller, reply.clone()));
            }
        }
        self.commits.insert(id, commit);
    }

    /// Sends the requests of the next phase, and says how many.
    fn next_phase(&mut self, id: WriteId, commit: &mut Commit) -> (Phase, usize) {
        let time = commit.refusal.is_none().then_some(commit.time);
        let decide = PeerRequest::Decide(id, time);
        let (phase, units, request) = match commit.phase {
            Phase::Preparing => {
                self.record(id, time);
                let replicas = self.view.replicas();
                let count = if replicas > 2 && time.is_some() { replicas - 1 } else { 0 };
                let units = &commit.others[..count.min(commit.others.len())];
                (Phase::Recording, units, PeerRequest::Record(id, commit.time))
            }
            Phase::Recording => (Phase::DecidingElsewhere, &commit.others[..], decide),
            Phase::DecidingElsewhere => (Phase::DecidingHere, &[self.id][..], decide),
            Phase::DecidingHere => return (Phase::Applying, 0),
            Phase::Applying => {
                return (Phase::Freeing, self.free(id, std::mem::take(&mut commit.garbage)));
            }
            Phase::Freeing | Phase::Done => return (Phase::Done, 0),
        };
        units.iter().for_each(|&unit| self.ask(unit, Purpose::Write(id), request.clone()));
        (phase, units.len())
    }

    /// Tells the members that hold `garbage`, and says how many. An expelled holder hears of it when
    /// it joins again.
    fn free(&mut self, id: WriteId, garbage: Garbage) -> usize {
        let mut by_unit = BTreeMap::<_, Vec<_>>::new();
        for (cells, holders) in garbage {
            for unit in holders.into_iter().filter(|&unit| self.view.status(unit) == Status::Member)
            {
                by_unit.entry(unit).or_default().push(cells.clone());
            }
        }
        let count = by_unit.len();
        by_unit
            .into_iter()
            .for_each(|(unit, all)| self.ask(unit, Purpose::Write(id), PeerRequest::Free(all)));
        count
    }
}
