//! Reads ranges of values whose contents the caller knows already, and will confirm by itself.

use std::sync::atomic::AtomicBool;

use tensorway_proto::cut::Cut;
use tensorway_proto::store::Extent;

use super::course::{Carrier, Leg};
use super::open::Share;
use crate::deadline::Deadline;
use crate::memory::Chain;
use crate::node::Parts;
use crate::{Error, Ref, Region, RegionMut, Result, Transfer};

/// What to read of one value.
pub(crate) struct Ranges<'a> {
    pub reference: &'a Ref,
    /// How many values the statistics are to call it.
    pub values: usize,
    /// All its bytes if this process has them, and the name of the path by which it does.
    pub at_hand: Option<(Region, &'static str)>,
    /// The ranges, which land end to end in `into`.
    pub from: Vec<Extent>,
    pub into: Chain<RegionMut>,
}

/// Reads from all the sources at once. Nothing is written once this has returned.
pub(crate) fn read_ranges(parts: &Parts, sources: Vec<Ranges>, deadline: &Deadline) -> Result<()> {
    let open_time = deadline.elapsed();
    let shares = sources.iter().map(|source| Share::new(parts, source.reference));
    let shares = shares.collect::<Result<Vec<_>>>()?;
    let moved = move_bytes(parts, &sources, &shares, deadline);
    for (source, share) in sources.iter().zip(&shares) {
        let (path, fallback) = match source.at_hand {
            Some((_, path)) => (Some(path), None),
            None => share.path(),
        };
        parts.journal.record(Transfer {
            peer: source.reference.0.source.name.to_string(),
            path: path.unwrap_or("none"),
            nics: share.taken.lock().nics.iter().cloned().collect(),
            fallback,
            label: source.reference.0.label.clone(),
            values: source.values,
            nbytes: source.into.len() as u64,
            time: deadline.elapsed(),
            open_time,
            error: moved.as_ref().err().map(Error::to_string),
        });
    }
    moved
}

fn move_bytes(
    parts: &Parts,
    sources: &[Ranges],
    shares: &[Share],
    deadline: &Deadline,
) -> Result<()> {
    let whole = |source: &Ranges| Some(Chain::of([source.at_hand.as_ref()?.0.clone().into()]));
    let at_hand: Vec<_> = sources.iter().map(whole).collect();
    let (mut legs, mut into) = (Vec::new(), Chain::default());
    for (index, (source, share)) in sources.iter().zip(shares).enumerate() {
        let (object, bytes) = (source.reference.0.object, at_hand[index].as_ref());
        match (bytes, &share.remote) {
            (None, None) => return Err(Error::protocol("a value of this very process")),
            // The choice of path starts from the transport of a connection.
            (None, Some(remote)) if remote.path().0.is_none() => {
                share.confirm(parts, deadline).map_err(|error| share.blame("get", error))?;
            }
            _ => {}
        }
        let mut end = into.len();
        for &Extent { start, len } in &source.from {
            let (cut, place) = (Cut::range(start as usize, len as usize), end..end + len as usize);
            end = place.end;
            legs.push(Leg { share: index, object, bytes, cut, place });
        }
        into.push_range(&source.into, 0..source.into.len());
    }
    let (legs, touched) = (&legs, &AtomicBool::new(false));
    Carrier { parts, shares, legs, into: &into, touched }.carry(0..into.len(), deadline)
}
