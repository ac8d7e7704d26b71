//! Has every home apply concurrent writes in the same order, with no locks and so no deadlock.
//!
//! This is Skeen's algorithm. Each home proposes a time for a write, later than any that it has seen,
//! and the write takes effect at the latest of the proposals. A home applies a write once no other on
//! the same keys can still come before it. Writes and reads of other keys never wait for it.

use super::view::hash;
use super::{Caller, Outcomes, Put, Scope, UnitId, WriteId};

/// The hashes of some keys in order, or `None` for all keys. A collision only costs a wait.
#[derive(Clone)]
struct KeySet(Option<Vec<u64>>);

impl KeySet {
    fn of<'a>(keys: impl Iterator<Item = &'a String>) -> Self {
        let mut hashes: Vec<_> = keys.map(|key| hash(key)).collect();
        hashes.sort_unstable();
        Self(Some(hashes))
    }

    fn within(scope: &Scope) -> Self {
        if let Scope::Keys(keys) = scope { Self::of(keys.iter()) } else { Self(None) }
    }

    fn meets(&self, other: &Self) -> bool {
        let (Some(a), Some(b)) = (&self.0, &other.0) else { return true };
        let (few, many) = if a.len() < b.len() { (a, b) } else { (b, a) };
        few.iter().any(|hash| many.binary_search(hash).is_ok())
    }
}

/// A write that has been prepared and not yet applied.
pub(super) struct Pending {
    pub id: WriteId,
    pub coordinator: UnitId,
    pub keys: Vec<(u32, String)>,
    pub put: Option<Put>,
    /// This home's proposal, until the write is decided.
    pub time: u64,
    proposed: u64,
    is_decided: bool,
    set: KeySet,
    /// The room that it may take in the directory.
    bytes: u64,
}

/// Keeps writes that are later than `time` from being applied.
struct Barrier {
    caller: Caller,
    set: KeySet,
    time: u64,
    expires: u64,
}

/// What a read waits for, among the writes to its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Until {
    /// Those that were prepared before it came have been applied. Another home may have shown such a
    /// write already, whatever its time turns out to be.
    Applied,
    /// The same writes have been decided.
    Decided,
    /// Those up to the time of its barrier have been applied.
    Barrier,
}

pub(super) struct Read {
    pub caller: Caller,
    pub scope: Scope,
    pub until: Until,
    time: u64,
    set: KeySet,
}

#[derive(Default)]
pub(super) struct Order {
    /// Follows the wall clock, which only makes it rare for a lookup to need a barrier.
    pub clock: u64,
    pending: Vec<Pending>,
    barriers: Vec<Barrier>,
    reads: Vec<Read>,
}

impl Order {
    fn tick(&mut self, now: u64) -> u64 {
        self.clock = self.clock.saturating_add(1).max(now);
        self.clock
    }

    /// The room that the pending writes may take in the directory.
    pub fn promised(&self) -> u64 {
        self.pending.iter().map(|write| write.bytes).sum()
    }

    /// Gives this home's proposal.
    pub fn prepare(
        &mut self,
        (id, coordinator): (WriteId, UnitId),
        (keys, put): (Vec<(u32, String)>, Option<Put>),
        bytes: u64,
        now: u64,
    ) -> u64 {
        let (time, set) = (self.tick(now), KeySet::of(keys.iter().map(|(_, key)| key)));
        let write = Pending {
            id,
            coordinator,
            keys,
            put,
            time,
            proposed: time,
            is_decided: false,
            set,
            bytes,
        };
        self.pending.push(write);
        time
    }

    /// Gives the write back if it is never to take effect.
    pub fn decide(&mut self, id: WriteId, time: Option<u64>) -> Option<Pending> {
        let at = self.pending.iter().position(|write| write.id == id)?;
        let Some(time) = time else { return Some(self.pending.remove(at)) };
        (self.pending[at].time, self.pending[at].is_decided) = (time, true);
        self.clock = self.clock.max(time);
        None
    }

    /// Decides every write by `outcomes`, and drops those that are not there.
    pub fn resolve(&mut self, outcomes: &Outcomes) {
        let undecided = self.pending.iter().filter(|write| !write.is_decided);
        for id in undecided.map(|write| write.id).collect::<Vec<_>>() {
            let outcome = outcomes.get(&id.session).filter(|outcome| outcome.number == id.number);
            self.decide(id, outcome.and_then(|outcome| outcome.time));
        }
    }

    /// Takes out the writes whose turn has come, in order.
    pub fn take_due(&mut self) -> Vec<Pending> {
        self.pending.sort_by_key(|write| (write.time, write.id));
        let mut due = Vec::new();
        for write in std::mem::take(&mut self.pending) {
            let stops =
                |barrier: &Barrier| barrier.time < write.time && barrier.set.meets(&write.set);
            let waits = !write.is_decided
                || self.barriers.iter().any(stops)
                || self.pending.iter().any(|earlier| earlier.set.meets(&write.set));
            if waits { &mut self.pending } else { &mut due }.push(write);
        }
        due
    }

    pub fn read(&mut self, caller: Caller, scope: Scope, now: u64) {
        // With nothing to wait for, the keys need not be hashed.
        let set = if self.pending.is_empty() { KeySet(None) } else { KeySet::within(&scope) };
        let time = self.tick(now);
        self.reads.push(Read { caller, scope, until: Until::Applied, time, set });
    }

    pub fn hold(&mut self, caller: Caller, scope: Scope, now: u64, expires: u64) {
        self.resume(caller);
        let (time, set) = (self.tick(now), KeySet::within(&scope));
        self.barriers.push(Barrier { caller, set: set.clone(), time, expires });
        self.reads.push(Read { caller, scope, until: Until::Decided, time, set });
    }

    /// False if the caller has no barrier, or only one that later writes may have passed.
    pub fn read_at(&mut self, caller: Caller, scope: Scope, time: u64) -> bool {
        let own = self.barriers.iter_mut().find(|barrier| barrier.caller == caller);
        let Some(barrier) = own.filter(|barrier| barrier.time <= time) else { return false };
        (barrier.time, self.clock) = (time, self.clock.max(time));
        let set = barrier.set.clone();
        self.reads.push(Read { caller, scope, until: Until::Barrier, time, set });
        true
    }

    /// Takes out a read that need wait no longer. With it comes a time until which no write changes
    /// what it is about to see, or for a hold, the clock.
    pub fn take_read(&mut self, now: u64) -> Option<(Read, u64)> {
        let waits_for = |read: &Read, write: &Pending| {
            let comes_first = match read.until {
                Until::Applied => write.proposed < read.time,
                Until::Decided => write.proposed < read.time && !write.is_decided,
                Until::Barrier => write.time <= read.time,
            };
            comes_first && write.set.meets(&read.set)
        };
        let is_due = |read: &Read| !self.pending.iter().any(|write| waits_for(read, write));
        let read = self.reads.remove(self.reads.iter().position(is_due)?);
        let clock = self.tick(now);
        let later = self.pending.iter().filter(|write| write.set.meets(&read.set));
        let time = match read.until {
            Until::Applied => later.map(|write| write.time.saturating_sub(1)).fold(clock, u64::min),
            Until::Decided => clock,
            Until::Barrier => read.time,
        };
        Some((read, time))
    }

    /// Ends the caller's barrier and its read. Says whether it had each.
    pub fn resume(&mut self, caller: Caller) -> (bool, bool) {
        let barriers = self.barriers.extract_if(.., |barrier| barrier.caller == caller).count();
        (barriers > 0, self.reads.extract_if(.., |read| read.caller == caller).count() > 0)
    }

    /// The barrier that expires next, and when.
    pub fn next_expiry(&self) -> Option<(u64, Caller)> {
        self.barriers.iter().map(|barrier| (barrier.expires, barrier.caller)).min()
    }

    /// Ends every barrier and read, and gives those who were waiting.
    pub fn interrupt(&mut self) -> Vec<Caller> {
        self.barriers.clear();
        self.reads.drain(..).map(|read| read.caller).collect()
    }
}
