//! Moves a unit from one epoch to the next, in three steps that the authority leads.
//!
//! 1. *Seal.* Every member stops serving, and says which writes it knows to be decided.
//! 2. *Transfer.* It ends the writes that were under way, hands records to their new homes, and tells
//!    each holder which values to keep.
//! 3. *Start.* It drops the records and values that are no longer its own, and serves again.
//!
//! Nothing is dropped before the last step, so a further failure only means starting over.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Caller, Holder, Purpose, Unit};
use crate::store::directory::Export;
use crate::store::view::ranked;
use crate::store::*;

/// The most records, or lists of values, in one message.
const PER_MESSAGE: usize = 1 << 16;

pub(super) struct Recovery {
    pub view: Arc<View>,
    pub adopted: Vec<Records>,
    pub kept: Vec<(Cells, Vec<UnitId>)>,
    /// With the authority's request, which is answered once nothing is `awaited`.
    plan: Option<(Plan, (Caller, u64))>,
    awaited: usize,
}

impl<H: Holder> Unit<H> {
    pub(super) fn seal(&mut self, view: Arc<View>, base: Option<u64>) -> PeerReply {
        let own = view.units.iter().position(|(unit, _)| unit.object == self.ticket.object);
        let Some(id) = own.filter(|_| view.epoch > self.latest_view().epoch) else {
            return PeerReply::Stale;
        };
        if let Some(base) = base {
            self.enter(base);
        }
        let writers = std::mem::take(&mut self.commits).into_values().flat_map(|it| it.callers);
        for caller in writers.chain(self.order.interrupt()) {
            self.reply(caller, StoreReply::Stale(self.view.clone()));
        }
        self.asked.clear();
        if base.is_none() {
            // It has missed an epoch, so its records are out of date.
            self.has_missed_start |= self.recovery.is_some();
            (self.directory, self.order, self.outcomes) = Default::default();
        }
        let (adopted, kept, plan, awaited) = Default::default();
        (self.id, self.recovery) =
            (id as UnitId, Some(Recovery { view, adopted, kept, plan, awaited }));
        let usage = self.usage();
        PeerReply::Sealed {
            outcomes: self.outcomes.clone(),
            clock: self.order.clock,
            is_nearly_full: self.is_nearly_full(),
            refused: self.holder.refused(),
            is_complete: usage.missing == 0 && !self.has_missed_start,
        }
    }

    /// Gives the reply if there is nothing to wait for.
    pub(super) fn transfer(&mut self, asker: (Caller, u64), plan: Plan) -> Option<PeerReply> {
        self.order.resolve(&plan.outcomes);
        self.apply_due();
        self.applied.clear();
        (self.outcomes, self.order.clock) =
            ((*plan.outcomes).clone(), self.order.clock.max(plan.clock));
        let requests = self.handover(&plan);
        let recovery = self.recovery.as_mut()?;
        (recovery.plan, recovery.awaited) = (Some((plan, asker)), requests.len());
        let reply = requests.is_empty().then_some(PeerReply::Ok);
        requests.into_iter().for_each(|(unit, request)| self.ask(unit, Purpose::Transfer, request));
        reply
    }

    /// Of a key's old homes, the first that is still a member speaks for it.
    fn handover(&self, plan: &Plan) -> Vec<(UnitId, PeerRequest)> {
        let (old, new, mut requests) = (&self.view, self.latest_view(), Vec::new());
        let is_member = |&&unit: &&UnitId| new.status(unit) == Status::Member;
        let speaks = |key: &str| old.homes_of(key).iter().find(is_member) == Some(&self.id);
        let mut exports = BTreeMap::<_, Export>::new();
        for key in self.directory.keys().filter(|key| speaks(key)) {
            for &home in new.homes_of(key).iter().filter(|home| !old.homes_of(key).contains(home)) {
                let export = exports.entry(home).or_default();
                self.directory.export(key, true, export);
                if export.records.rows.len() == PER_MESSAGE {
                    requests.push((home, PeerRequest::Adopt(std::mem::take(export).records)));
                }
            }
        }
        requests.extend(
            exports.into_iter().map(|(home, rest)| (home, PeerRequest::Adopt(rest.records))),
        );
        let mut kept = BTreeMap::<_, Vec<_>>::new();
        for (cells, source) in self.directory.values(speaks) {
            let holders = new_holders(&source, new, plan);
            for &unit in holders.iter().filter(is_member) {
                kept.entry(unit).or_default().push((cells.clone(), holders.clone()));
            }
        }
        for (unit, all) in kept {
            requests.extend(
                all.chunks(PER_MESSAGE).map(|some| (unit, PeerRequest::Keep(some.to_vec()))),
            );
        }
        requests
    }

    pub(super) fn step_transfer(&mut self) {
        if let Some(Recovery { plan: Some((_, (caller, number))), awaited, .. }) =
            &mut self.recovery
        {
            *awaited -= 1;
            let reply = Output::Reply(*caller, StoreReply::Peer(*number, PeerReply::Ok));
            self.outputs.extend((*awaited == 0).then_some(reply));
        }
    }

    pub(super) fn start(&mut self) {
        let Some(Recovery { view, adopted, kept, plan: Some((plan, _)), .. }) =
            self.recovery.take_if(|recovery| recovery.plan.is_some())
        else {
            return;
        };
        let is_home = |key: &str| view.homes_of(key).contains(&self.id);
        self.directory.rebuild(is_home, adopted, |source| new_holders(source, &view, &plan));
        self.holder.keep_only(kept);
        (self.view, self.has_missed_start) = (view, false);
    }
}

/// The units that are to hold a blob in a new epoch. Every home works out the same.
fn new_holders(source: &Source, view: &View, plan: &Plan) -> Vec<UnitId> {
    let is_member = |unit: &UnitId| view.status(*unit) == Status::Member;
    let mut holders = source.holders.clone();
    holders.retain(|&unit| view.status(unit) != Status::Dead);
    let has_refused = |unit: &UnitId| plan.refused.binary_search(&(source.blob, *unit)).is_ok();
    let has_room =
        |unit: &UnitId| !plan.nearly_full.contains(unit) && !source.holders.contains(unit);
    if holders.iter().any(has_refused)
        && holders.iter().any(|unit| is_member(unit) && !has_refused(unit))
        && view.members().iter().any(has_room)
    {
        holders.retain(|unit| !has_refused(unit));
    }
    let present = holders.iter().filter(|unit| is_member(unit)).count();
    if holders.is_empty() {
        // The blob is lost, and the error will name those who had it.
        return source.holders.clone();
    } else if (1..view.copies()).contains(&present) {
        let mut others: Vec<_> = ranked(view.members(), source.blob as u64)
            .filter(|unit| !holders.contains(unit))
            .collect();
        others.sort_by_key(|unit| plan.nearly_full.contains(unit));
        holders.extend(others.into_iter().take(view.copies() - present));
    } else if !holders.iter().any(|unit| plan.incomplete.contains(unit)) {
        // A unit that has come back makes the copies that were made in its absence spare.
        let mut seen = 0;
        holders.retain(|unit| {
            seen += usize::from(is_member(unit));
            !is_member(unit) || seen <= view.copies()
        });
    }
    holders
}
