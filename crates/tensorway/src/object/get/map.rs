//! Makes results of a get by mapping its sources' memory.

use tensorway_proto::message::{Pooled, pooled_places};

use super::Get;
use crate::memory::Mappable;
use crate::{ErrorKind, Ref, RegionMut, Result};

/// The buffers that one source has in its files, each with its value and its index in the get.
#[derive(Default)]
struct Candidates<'a> {
    ranges: Vec<Mappable>,
    buffers: Vec<(&'a Ref, usize)>,
}

impl Get<'_> {
    /// Like [`Self::allocate`], with mappings for the buffers that are better mapped.
    pub(super) fn map_or_allocate(&mut self) -> Result<Vec<RegionMut>> {
        let mapped = self.map()?;
        let has_mappings = mapped.iter().any(Option::is_some);
        match self.allocate(mapped) {
            // The mappings took room that the rest needs, whereas copies may fit in the pool's gaps.
            Err(error) if has_mappings && error.kind() == ErrorKind::Capacity => {
                self.batch.sources.iter().for_each(|source| source.report.lock().mapped = 0);
                self.allocate(Vec::new())
            }
            result => result,
        }
    }

    /// For each buffer of the values that were asked for, its mapping if it has one.
    fn map(&self) -> Result<Vec<Option<RegionMut>>> {
        let asked = &self.wanted[..self.asked];
        if asked.iter().all(|wanted| wanted.opened.pooled.is_none()) {
            return Ok(Vec::new());
        }
        let mut sources: Vec<_> =
            self.batch.sources.iter().map(|_| Candidates::default()).collect();
        let mut count = 0;
        for wanted in asked {
            let (lens, candidates) = (&wanted.opened.lens, &mut sources[wanted.source]);
            if let Some(Pooled { file, offset, leasing }) = wanted.opened.pooled {
                let places = pooled_places(lens.iter().copied()).enumerate();
                for (buffer, place) in places.filter(|&(buffer, _)| !wanted.is_unallocated(buffer))
                {
                    let range = offset as usize + place.start..offset as usize + place.end;
                    candidates.ranges.push(Mappable { file, range, leasing });
                    candidates.buffers.push((wanted.reference, count + buffer));
                }
            }
            count += lens.len();
        }

        let (context, mut regions) = (self.batch.context, vec![None; count]);
        for (source, Candidates { ranges, buffers }) in self.batch.sources.iter().zip(sources) {
            let Some((first, _)) = buffers.first() else { continue };
            let open =
                |at: usize| source.file(buffers[at].0, &context.objects, &self.batch.deadline);
            let mapped = context.transfers.pool.map(first.0.source.id, &ranges, open);
            let mapped = mapped.map_err(|error| source.annotate("get", error))?;
            let mut report = source.report.lock();
            report.fallback = report.fallback.take().or(mapped.fallback);
            for (&(_, index), region) in buffers.iter().zip(mapped.regions) {
                report.mapped += region.as_ref().map_or(0, |region| region.len() as u64);
                regions[index] = region;
            }
        }
        Ok(regions)
    }
}
