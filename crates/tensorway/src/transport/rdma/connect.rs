//! The steps that join two queue pairs, for gets and channels alike.

use std::time::Duration;

use tensorway_proto::rdma::{Queue, RdmaReply, RdmaRequest};
use tensorway_sys::verbs::{Address, Remote};

use super::PathError;
use super::fabric::{End, Fabric};
use super::pairing::{Pair, Ports};
use crate::host::interface;
use crate::{Error, Result};

/// How long a call that could use TCP goes on trying other links, and how long it waits for one
/// that has failed before.
pub(super) const FAILOVER_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const RETRY_TIMEOUT: Duration = Duration::from_millis(100);
/// How often in a row a link may fail a call that has no other way. Congestion can end a queue
/// pair on a link that is sound.
pub(super) const TRIES: usize = 2;

/// Sends a question to the peer, and waits for its answer.
pub(crate) type Requester<'a> = &'a mut dyn FnMut(RdmaRequest) -> Result<RdmaReply>;

/// The ports that are up at both ends.
pub(super) fn ports(fabric: &Fabric, ask: Requester<'_>) -> Result<Ports, PathError> {
    let ours = fabric.offers().map_err(PathError::Unusable)?;
    match ask(RdmaRequest::Ports)? {
        RdmaReply::Ports(theirs) => {
            Ports::new(ours, theirs, interface::subnets()).map_err(PathError::Unusable)
        }
        other => Err(PathError::answered(other)),
    }
}

/// Connects `end` to a new queue pair of the peer's, and starts the read that proves the link.
pub(super) fn connect(
    end: &mut End,
    pair: &Pair,
    lane: usize,
    ask: Requester<'_>,
) -> Result<(), PathError> {
    let ((port, gid), queue) = (pair.theirs.clone(), to_wire(end.pair.address()));
    match ask(RdmaRequest::Connect { lane: lane as u8, port, gid, queue })? {
        RdmaReply::Connected { queue, probe: (address, key) } => (end
            .pair
            .connect(&from_wire(queue)))
        .and_then(|()| end.pair.read(end.probe_target.clone(), Remote { address, key }))
        .map_err(|error| PathError::unusable(format!("cannot connect a queue pair: {error}"))),
        other => Err(PathError::answered(other)),
    }
}

/// The peer's half of [`connect`].
pub(super) fn accept(end: &mut End, theirs: Queue) -> Result<RdmaReply> {
    end.pair
        .connect(&from_wire(theirs))
        .map_err(|error| Error::from(error).during("cannot connect a queue pair"))?;
    let Remote { address, key } = end.probe_source.remote();
    Ok(RdmaReply::Connected { queue: to_wire(end.pair.address()), probe: (address, key) })
}

/// For when every link has failed, one of them as `link_failure` says.
pub(super) fn no_link(link_failure: Option<String>) -> PathError {
    let link_failure = link_failure.as_deref().unwrap_or("no RDMA link answers");
    PathError::unusable(format!("{link_failure}; check the link with `rdma link` and `ib_read_bw`"))
}

fn to_wire(Address { gid, lid, global, mtu, number, sequence, reads }: Address) -> Queue {
    Queue { gid, lid, global, mtu, number, sequence, reads }
}

fn from_wire(Queue { gid, lid, global, mtu, number, sequence, reads }: Queue) -> Address {
    Address { gid, lid, global, mtu, number, sequence, reads }
}
