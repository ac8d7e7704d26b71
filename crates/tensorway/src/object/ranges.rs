//! Reads ranges of values whose contents the caller knows already, and will confirm by itself.

use tensorway_proto::store::Extent;

use super::fetch::Fetch;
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
    let (mut from, mut to, mut fetches) = (Chain::default(), Chain::default(), Vec::new());
    for (source, share) in sources.iter().zip(shares) {
        match (&source.at_hand, &share.remote) {
            (Some((bytes, _)), _) => {
                for extent in &source.from {
                    if extent.end() > bytes.len() as u64 {
                        return Err(Error::protocol("a range outside its memory"));
                    }
                    from.push(bytes.slice(extent.start as usize, extent.len as usize).into());
                }
                to.push_range(&source.into, 0..source.into.len());
            }
            (None, Some(remote)) => {
                // The choice of path starts from the transport of a connection.
                if remote.path().0.is_none() {
                    share.confirm(parts, deadline).map_err(|error| share.blame("get", error))?;
                }
                let mut fetch = Fetch::new(share, remote, &parts.network.running()?.rdma);
                fetch.add_ranges(source.reference.0.object, &source.from, &source.into);
                fetches.push(fetch);
            }
            (None, None) => return Err(Error::protocol("a value of this very process")),
        }
    }
    let round = |copying: bool| {
        let threads = parts.workers.threads();
        let lanes = |fetch| (0..Fetch::lanes(fetch, threads)).map(move |rank| (rank, Some(fetch)));
        let mut lanes: Vec<_> = fetches.iter().flat_map(lanes).collect();
        lanes.extend(copying.then_some((0, None)));
        lanes.sort_by_key(|&(rank, _)| rank);
        parts.workers.each_on(parts.workers.streams(), lanes.len(), deadline, |index| {
            match lanes[index] {
                (rank, Some(fetch)) => fetch.run_lane(rank, parts, deadline),
                (_, None) => parts.workers.copy(&to, &from, deadline),
            }
        })
    };
    round(to.len() > 0).and_then(|()| round(false))
}
