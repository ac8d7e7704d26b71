//! Gives a unit's idle memory back to the system.

use std::time::Instant;

use tensorway_sys::mapping;

use super::{Unit, index_bytes};
use crate::memory::Cache;

/// A change of the index by less than this is not worth a walk through the heap.
const HEAP_STEP: u64 = 8 << 20;

impl Cache for Unit {
    fn expire(&self, now: Instant) -> bool {
        self.spill.iter().for_each(|(file, _)| file.collect_garbage());
        let mut state = self.state.lock();
        state.protocol.holder.space.reclaim();
        let index = index_bytes(&state.protocol);
        if index + HEAP_STEP < state.index_peak {
            // At the first, the request that deleted the keys may still have its own copy of them.
            (state.index_peak, state.heap_trims) = (index, 2);
        }
        let heap_trims = state.heap_trims;
        state.heap_trims = heap_trims.saturating_sub(1);
        let (pages, idle) =
            (state.protocol.holder.space.used_pages(), state.protocol.holder.space.idle());
        let retention = state.retention.time(idle);
        drop(state);
        if heap_trims > 0 {
            mapping::trim_heap();
        }
        let (mut freed, mut more) = (0, heap_trims > 1);
        for page in pages {
            // The lock keeps the gaps from being taken meanwhile.
            let space = &mut self.state.lock().protocol.holder.space;
            match space.trim(page, retention) {
                None => more = true,
                Some(gaps) if gaps.is_empty() => {}
                Some(gaps) => {
                    let discard = |gap: &std::ops::Range<usize>| {
                        self.segment
                            .file
                            .discard_range(gap.start, gap.len())
                            .map_or(0, |()| gap.len())
                    };
                    freed += self
                        .segment
                        .backing
                        .registrations
                        .while_discarding(|| gaps.iter().map(discard).sum());
                }
            }
        }
        if freed > 0 {
            self.state.lock().retention.shrank(freed, idle.saturating_sub(freed), now);
        }
        more && !self.is_closed()
    }

    fn depends_on_peers(&self) -> bool {
        self.state.lock().protocol.holder.space.is_kept()
    }
}
