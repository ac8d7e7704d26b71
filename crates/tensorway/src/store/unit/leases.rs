//! Keeps the bytes of a deleted value in place for as long as someone is reading them.
//!
//! A lease is the list of extents that its reader was told, so starting and ending one costs
//! nothing for each key. Only freeing memory has to look at the leases.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tensorway_proto::store::Extent;

use super::space::{Space, merged};

/// How long a reader may keep a writer from room, with a second more for each `SLOWEST_READ` bytes.
const GRACE: Duration = Duration::from_secs(2);
const SLOWEST_READ: u64 = 128 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct LeaseId(u64);

struct Lease {
    /// In order of address.
    extents: Vec<Extent>,
    /// `None` for one of the unit's own, which is never revoked.
    safe_until: Option<Instant>,
}

impl Lease {
    fn covers(&self, extent: Extent) -> bool {
        let first = self.extents.partition_point(|held| held.end() <= extent.start);
        self.extents.get(first).is_some_and(|held| held.start < extent.end())
    }
}

#[derive(Default)]
pub(super) struct Leases {
    open: HashMap<LeaseId, Lease>,
    last: u64,
    /// Memory that no value has any more, and that a lease covers.
    parked: Vec<Extent>,
}

impl Leases {
    /// Without the time, the lease is never revoked.
    pub fn start(&mut self, extents: Vec<Extent>, now: Option<Instant>) -> LeaseId {
        let extents = merged(extents);
        let bytes: u64 = extents.iter().map(|extent| extent.len).sum();
        let safe_until = now.map(|now| now + GRACE + Duration::from_secs(bytes / SLOWEST_READ));
        self.last += 1;
        self.open.insert(LeaseId(self.last), Lease { extents, safe_until });
        LeaseId(self.last)
    }

    /// False if the lease had been revoked.
    pub fn end(&mut self, id: LeaseId, space: &mut Space) -> bool {
        let held = self.open.remove(&id).is_some();
        self.unpark(space);
        held
    }

    /// Gives `garbage` back to `space`, now or when its readers have finished.
    pub fn free(&mut self, garbage: Vec<Extent>, space: &mut Space) {
        let is_read = |extent: &Extent| self.open.values().any(|lease| lease.covers(*extent));
        let (parked, free): (Vec<_>, _) = merged(garbage).into_iter().partition(is_read);
        self.parked.extend(parked);
        space.give_back(free);
    }

    /// Ends the leases that hold parked memory and have had their time.
    pub fn revoke_overdue(&mut self, now: Instant, space: &mut Space) {
        let parked = &self.parked;
        self.open.retain(|_, lease| {
            lease.safe_until.is_none_or(|until| now < until)
                || !parked.iter().any(|&extent| lease.covers(extent))
        });
        self.unpark(space);
    }

    fn unpark(&mut self, space: &mut Space) {
        let parked = std::mem::take(&mut self.parked);
        self.free(parked, space);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_under_a_lease_is_not_handed_out_until_the_lease_ends_or_is_overdue() {
        let (mut space, mut leases, now) = (Space::new(300), Leases::default(), Instant::now());
        let [a, b, c] = [100; 3].map(|len| space.take(len).unwrap());
        let [on_a, on_b, on_c] = [&a, &b, &c].map(|held| leases.start(held.clone(), Some(now)));
        leases.free(a, &mut space);
        leases.free(c, &mut space);
        leases.revoke_overdue(now + GRACE / 2, &mut space);
        assert_eq!(space.free(), 0);
        assert!(leases.end(on_a, &mut space));
        assert_eq!(space.free(), 100);
        leases.revoke_overdue(now + GRACE, &mut space);
        assert_eq!(space.free(), 200);
        assert_eq!([on_b, on_c].map(|id| leases.end(id, &mut space)), [true, false]);
    }
}
