//! Moves a range of a get whose targets are partly on devices, each part by the best way: a copy
//! within its device, a NIC's write straight to it, or through host memory.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::course::{Carrier, Leg};
use super::fetch::Fetch;
use crate::deadline::Deadline;
use crate::memory::{Chain, Intake, Settling};
use crate::{Error, Result, Target};

/// Registering less with a NIC costs more than copying it.
const MIN_DIRECT: usize = 1 << 20;

/// A source's parts that a NIC may write, with their places in the sequence.
struct Direct<'a> {
    fetch: Fetch<'a>,
    places: Vec<Range<usize>>,
}

pub(super) fn carry(carrier: &Carrier, range: Range<usize>, deadline: &Deadline) -> Result<()> {
    let (mut intake, mut staged) = (Intake::new(deadline), Vec::<Range<usize>>::new());
    let mut direct: Vec<Option<Direct>> = carrier.shares.iter().map(|_| None).collect();
    let blame = |error: Error| carrier.shares[0].blame("get", error);
    for (leg, place) in carrier.legs_in(range) {
        let from = leg.bytes.map(|bytes| leg.cut_of(bytes)).transpose()?;
        for (view, part, at) in carrier.into.parts(place) {
            let (place, skip) = (at..at + part.len(), at - leg.place.start);
            if let Some(from) = &from {
                carrier.touched.store(true, Ordering::Relaxed);
                let from = (from, skip..skip + part.len());
                if intake.copy_within((view, part.start), from).map_err(blame)? {
                    continue;
                }
            } else if part.len() >= MIN_DIRECT
                && let Some(Direct { fetch, places }) =
                    direct_to(carrier, leg, view, &mut direct[leg.share])?
            {
                fetch.add((leg.object, &leg.cut, skip), carrier.into, place.clone());
                places.push(place);
                continue;
            }
            match staged.last_mut() {
                Some(last) if last.end == place.start => last.end = place.end,
                _ => staged.push(place),
            }
        }
    }
    staged.extend(pull(carrier, direct.into_iter().flatten().collect(), deadline)?);
    let mut failure = None;
    let fill = |ranges: &[_], host: &_| {
        carrier
            .carry_to(ranges, (host, 0), deadline)
            .inspect_err(|error| failure = Some(error.clone()))
    };
    let result = intake.through_host(carrier.into, staged, fill).and_then(|()| intake.finish());
    result.map_err(|error| failure.unwrap_or_else(|| blame(error)))
}

/// Where to note the parts of `leg` in `view`, if a NIC may be able to write them.
fn direct_to<'a, 'b>(
    carrier: &Carrier<'a>,
    leg: &Leg,
    view: &Target,
    known: &'b mut Option<Direct<'a>>,
) -> Result<Option<&'b mut Direct<'a>>> {
    let (share, rdma) = (&carrier.shares[leg.share], &carrier.parts.network.running()?.rdma);
    let (Some(device), Some(remote)) = (view.device(), &share.remote) else { return Ok(None) };
    if !view.layout().is_contiguous() || !Fetch::pulls(share, remote, rdma) {
        return Ok(None);
    }
    let failure = device.fallback().map(str::to_owned).or_else(|| rdma.gpu_failure(device));
    if failure.is_some() || device.direct().is_none() {
        share.note_staging(failure);
        return Ok(None);
    }
    let new = || Direct { fetch: Fetch::new(share, remote, rdma), places: Vec::new() };
    Ok(Some(known.get_or_insert_with(new)))
}

/// Has the NICs write what they can, and gives the rest.
fn pull(carrier: &Carrier, direct: Vec<Direct>, deadline: &Deadline) -> Result<Vec<Range<usize>>> {
    let Carrier { parts, into, touched, .. } = *carrier;
    let mut targets = Chain::default();
    let places = direct.iter().flat_map(|direct| &direct.places);
    places.for_each(|place| targets.push_range(into, place.clone()));
    let settled = Settling::new([&targets.read_only()]).wait(deadline);
    settled.map_err(|error| carrier.shares[0].blame("get", error))?;
    let pulled = parts.workers.each_on(parts.workers.streams(), direct.len(), deadline, |index| {
        direct[index].fetch.pull(true, parts, deadline)
    });
    touched.fetch_or(direct.iter().any(|direct| direct.fetch.has_written()), Ordering::Relaxed);
    pulled?;
    let mut rest = Vec::new();
    for Direct { fetch, places } in direct {
        let mut landed = fetch.landed();
        for place in places {
            let done = landed.min(place.len());
            landed -= done;
            rest.extend((done < place.len()).then_some(place.start + done..place.end));
        }
    }
    Ok(rest)
}
