//! Decides who is a member of a store. There is only one authority, so no consensus is needed.
//!
//! It pings the units, expels those that fall silent and takes them back when they answer. Calls on
//! the store do not need it while no unit fails.
//!
//! An expelled unit is fenced without any clock. An epoch starts only once all of its members have
//! stopped serving the one before, and fewer units are expelled at once than a key has homes. Every
//! lookup and write needs as many units as that, so one of them refuses it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::view::SHARDS;
use super::*;
use crate::ticket::Ticket;

/// A unit that has let this many ticks pass in silence is expelled.
const SILENCE: u32 = 12;
/// Moving a large directory keeps a unit busy, so it gets a tick more for each so many keys.
const KEYS_PER_TICK: u64 = 50_000;
/// A unit waits this much longer for another than the authority does, which has the better view.
const SLACK: u32 = 4;

struct Watched {
    ticket: Ticket,
    is_dead: bool,
    /// The ticks since it last answered.
    silence: u32,
    /// For how many more ticks it is kept out.
    ban: u32,
    /// How often it and another unit have failed to reach each other.
    blame: u32,
    keys: u64,
    is_nearly_full: bool,
    refuses: bool,
}

/// A change of epoch that is under way.
struct Attempt {
    view: Arc<View>,
    plan: Plan,
    outcomes: Outcomes,
    is_sealed: bool,
    awaited: BTreeSet<UnitId>,
    age: u32,
}

/// The state machine of a store's authority. After each call, send all of [`Self::take_outputs`].
pub struct Authority {
    units: Vec<Watched>,
    view: Arc<View>,
    last_epoch: u64,
    attempt: Option<Attempt>,
    /// How the writes of `view` end. Once a unit may have acted on it, every attempt repeats it.
    outcomes: Option<Arc<Outcomes>>,
    /// Set when a message may have been lost, which only a new epoch mends.
    is_stuck: bool,
    failed_attempts: u32,
    /// For how many ticks copies have lacked room that another member has, and when to act on that.
    misplaced: (u32, u32),
    forgets_losses: bool,
    outputs: Vec<(UnitId, StoreRequest)>,
}

impl Authority {
    /// How often to call [`Self::tick`].
    pub const TICK: std::time::Duration = std::time::Duration::from_millis(250);

    /// A store with no unit yet, that is to keep so many copies of each value.
    pub fn new(copies: u32) -> Self {
        Self {
            units: Vec::new(),
            view: View { wanted_copies: copies, ..View::default() }.into(),
            last_epoch: 0,
            attempt: None,
            outcomes: None,
            is_stuck: false,
            failed_attempts: 0,
            misplaced: (0, SLACK),
            forgets_losses: false,
            outputs: Vec::new(),
        }
    }

    /// The latest epoch that has started.
    pub fn view(&self) -> &Arc<View> {
        &self.view
    }

    /// Every unit that it has been given, in the order of their ids.
    pub fn units(&self) -> impl Iterator<Item = &Ticket> {
        self.units.iter().map(|unit| &unit.ticket)
    }

    /// What is to be sent to each unit, in order. Any of it may be lost.
    pub fn take_outputs(&mut self) -> Vec<(UnitId, StoreRequest)> {
        std::mem::take(&mut self.outputs)
    }

    /// Makes empty units members.
    pub fn add(&mut self, tickets: impl IntoIterator<Item = Ticket>) {
        let watched = |ticket| Watched {
            ticket,
            is_dead: false,
            silence: 0,
            ban: 0,
            blame: 0,
            keys: 0,
            is_nearly_full: false,
            refuses: false,
        };
        self.units.extend(tickets.into_iter().map(watched));
        self.reconsider();
    }

    /// Says that a unit's process has exited.
    pub fn remove(&mut self, unit: UnitId) {
        self.units.get_mut(unit as usize).into_iter().for_each(|unit| unit.is_dead = true);
        self.reconsider();
    }

    fn silence_limit(&self) -> u32 {
        let keys = self.units.iter().filter(|unit| !unit.is_dead).map(|unit| unit.keys).max();
        SILENCE + (keys.unwrap_or(0) / KEYS_PER_TICK).min(u16::MAX.into()) as u32
    }

    /// Time is counted in ticks, so an authority that was frozen itself blames nobody for that.
    pub fn tick(&mut self) {
        for unit in &mut self.units {
            (unit.silence, unit.ban) = (unit.silence.saturating_add(1), unit.ban.saturating_sub(1));
        }
        let limit = (2 * self.silence_limit()) << self.failed_attempts.min(6);
        if let Some(attempt) = &mut self.attempt {
            attempt.age += 1;
            self.is_stuck |= attempt.age > limit;
        }
        let members = || self.view.members().iter().map(|&unit| &self.units[unit as usize]);
        let (ticks, due) = self.misplaced;
        self.misplaced = if !members().any(|unit| unit.refuses) {
            (0, if self.attempt.is_some() { due } else { SLACK.max(due - 1) })
        } else if members().all(|unit| unit.is_nearly_full) || self.attempt.is_some() {
            (0, due)
        } else if ticks < due {
            (ticks + 1, due)
        } else {
            // A new epoch gives the copies to others. Those may be holders already, so it backs off.
            self.is_stuck = true;
            (0, (4 * due).min(256 * SILENCE))
        };
        self.ping();
        self.reconsider();
    }

    /// Makes keys that were lost with their homes count as absent from now on.
    pub fn forget_losses(&mut self) {
        if !self.view.lost_shards.is_empty() && !self.forgets_losses {
            (self.forgets_losses, self.is_stuck) = (true, true);
            self.reconsider();
        }
    }

    fn ping(&mut self) {
        let ping =
            StoreRequest::Peer(0, self.view.epoch, PeerRequest::Ping(self.silence_limit() + SLACK));
        let alive = (0..).zip(&self.units).filter(|(_, unit)| !unit.is_dead);
        self.outputs.extend(alive.map(|(id, _)| (id, ping.clone())));
    }

    /// Takes a unit's reply. The number of a request is its epoch.
    pub fn on_reply(&mut self, from: UnitId, number: u64, reply: PeerReply) {
        let Some(unit) = self.units.get_mut(from as usize) else { return };
        unit.silence = 0;
        match (reply, self.attempt.as_mut().filter(|attempt| attempt.view.epoch == number)) {
            (PeerReply::Pong { epoch, overdue, keys, is_nearly_full, refuses }, _) => {
                (unit.keys, unit.is_nearly_full, unit.refuses) =
                    (keys, is_nearly_full || refuses, refuses);
                if let Some(other) = overdue.filter(|_| epoch == self.last_epoch && !self.is_stuck)
                {
                    self.separate(from, other);
                }
            }
            (
                PeerReply::Sealed { outcomes, clock, is_nearly_full, is_complete, refused },
                Some(attempt),
            ) => {
                for (session, outcome) in outcomes {
                    let known = attempt.outcomes.entry(session).or_insert(outcome);
                    *known = outcome.max(*known);
                }
                attempt.plan.clock = attempt.plan.clock.max(clock);
                attempt
                    .plan
                    .nearly_full
                    .extend((is_nearly_full || !refused.is_empty()).then_some(from));
                attempt.plan.refused.extend(refused.into_iter().map(|blob| (blob, from)));
                attempt.plan.incomplete.extend((!is_complete).then_some(from));
                attempt.awaited.remove(&from);
                self.step();
            }
            (PeerReply::Ok, Some(attempt)) => {
                attempt.awaited.remove(&from);
                self.step();
            }
            _ => {}
        }
    }

    /// Two units do not reach each other, so one must go: a newcomer, or else the more often to blame.
    fn separate(&mut self, accuser: UnitId, accused: UnitId) {
        let Some(silence) = self.units.get(accused as usize).map(|unit| unit.silence) else {
            return;
        };
        self.is_stuck = true;
        if silence <= SLACK {
            let blame = |unit: UnitId| {
                self.units[unit as usize].blame += 1;
                (self.view.status(unit) != Status::Member, self.units[unit as usize].blame)
            };
            let [ours, theirs] = [accuser, accused].map(blame);
            let banned = &mut self.units[if ours > theirs { accuser } else { accused } as usize];
            banned.ban = 8 << banned.blame.min(7);
        }
        self.reconsider();
    }

    /// What each unit is to be. `None` if no epoch could start now.
    fn statuses(&self) -> Option<Vec<Status>> {
        let silence_limit = self.silence_limit();
        let status = |unit: &Watched| match unit {
            Watched { is_dead: true, .. } => Status::Dead,
            _ if unit.silence > silence_limit || unit.ban > 0 => Status::Expelled,
            _ => Status::Member,
        };
        let mut statuses: Vec<_> = self.units.iter().map(status).collect();
        let members = self.view.members().iter().map(|&unit| unit as usize);
        let leaving: Vec<_> = members.filter(|&unit| statuses[unit] != Status::Member).collect();
        if leaving.len() >= self.view.replicas() {
            // Some keys would have no home left. Only death is reason enough for that.
            for unit in leaving.into_iter().filter(|&unit| !self.units[unit].is_dead) {
                if self.units[unit].silence > silence_limit {
                    return None;
                }
                statuses[unit] = Status::Member;
            }
        }
        Some(statuses)
    }

    fn reconsider(&mut self) {
        let Some(statuses) = self.statuses() else { return };
        let latest = self.attempt.as_ref().map_or(&self.view, |attempt| &attempt.view);
        if !self.is_stuck && latest.units.iter().map(|(_, status)| status).eq(&statuses) {
            return;
        }
        self.failed_attempts += u32::from(self.attempt.is_some() && self.is_stuck);
        (self.last_epoch, self.is_stuck) = (self.last_epoch + 1, false);
        let is_lost = |&shard: &u16| {
            let homes = self.view.homes(shard);
            !self.forgets_losses && self.view.lost_shards.binary_search(&shard).is_ok()
                || !homes.is_empty() && homes.iter().all(|&home| self.units[home as usize].is_dead)
        };
        let view = Arc::new(View {
            epoch: self.last_epoch,
            wanted_copies: self.view.wanted_copies,
            units: self.units().cloned().zip(statuses).collect(),
            lost_shards: (0..SHARDS).filter(is_lost).collect(),
            cache: Default::default(),
        });
        for &unit in view.members() {
            let base = (self.view.status(unit) == Status::Member).then_some(self.view.epoch);
            let seal = PeerRequest::Seal { view: view.clone(), base };
            self.outputs.push((unit, StoreRequest::Peer(view.epoch, view.epoch, seal)));
        }
        let (plan, outcomes, is_sealed, age) = Default::default();
        let awaited = view.members().iter().copied().collect();
        self.attempt = Some(Attempt { view, plan, outcomes, is_sealed, awaited, age });
        self.step();
    }

    /// Takes the next step of the attempt, if every member has answered.
    fn step(&mut self) {
        while let Some(mut attempt) = self.attempt.take_if(|attempt| attempt.awaited.is_empty()) {
            if attempt.is_sealed {
                (self.view, self.outcomes, self.failed_attempts) = (attempt.view, None, 0);
                self.forgets_losses = false;
                return self.ping();
            }
            attempt.plan.refused.sort_unstable();
            let merged = || std::mem::take(&mut attempt.outcomes).into();
            attempt.plan.outcomes = self.outcomes.get_or_insert_with(merged).clone();
            let (epoch, members) = (attempt.view.epoch, attempt.view.members());
            let transfer =
                StoreRequest::Peer(epoch, epoch, PeerRequest::Transfer(attempt.plan.clone()));
            self.outputs.extend(members.iter().map(|&unit| (unit, transfer.clone())));
            (attempt.is_sealed, attempt.awaited) = (true, members.iter().copied().collect());
            self.attempt = Some(attempt);
        }
    }
}
