//! The steps that join two queue pairs, for gets and channels alike.

use std::time::Duration;

use tensorway_proto::rdma::{Answer, Ask, Queue};
use tensorway_sys::verbs::{Address, Remote};

use super::Halt;
use super::fabric::{End, Fabric};
use super::pairing::{Pair, Ports};
use crate::host::interface;
use crate::{Error, Result};

/// How long a call that could use TCP goes on trying other links, and how long it waits for one
/// that has failed before.
pub(super) const FIRST_CHANCE: Duration = Duration::from_secs(3);
pub(super) const SECOND_CHANCE: Duration = Duration::from_millis(100);
/// How often in a row a link may fail a call that has no other way. Congestion can end a queue
/// pair on a link that is sound.
pub(super) const TRIES: usize = 2;

/// Sends a question to the peer, and waits for its answer.
pub(crate) type Asker<'a> = &'a mut dyn FnMut(Ask) -> Result<Answer>;

/// The ports that are up at both ends.
pub(super) fn ports(fabric: &Fabric, ask: Asker<'_>) -> Result<Ports, Halt> {
    let ours = fabric.offers().map_err(Halt::Unusable)?;
    match ask(Ask::Ports)? {
        Answer::Ports(theirs) => {
            Ports::new(ours, theirs, interface::subnets()).map_err(Halt::Unusable)
        }
        other => Err(Halt::answered(other)),
    }
}

/// Connects `end` to a new queue pair of the peer's, and starts the read that proves the link.
pub(super) fn connect(end: &mut End, pair: &Pair, lane: usize, ask: Asker<'_>) -> Result<(), Halt> {
    let ((port, gid), queue) = (pair.theirs.clone(), to_wire(end.pair.address()));
    match ask(Ask::Connect { lane: lane as u8, port, gid, queue })? {
        Answer::Connected { queue, probe: (address, key) } => (end.pair.connect(&from_wire(queue)))
            .and_then(|()| end.pair.read(end.probe_target.clone(), Remote { address, key }))
            .map_err(|error| Halt::unusable(format!("cannot connect a queue pair: {error}"))),
        other => Err(Halt::answered(other)),
    }
}

/// The peer's half of [`connect`].
pub(super) fn accept(end: &mut End, theirs: Queue) -> Result<Answer> {
    end.pair
        .connect(&from_wire(theirs))
        .map_err(|error| Error::from(error).during("cannot connect a queue pair"))?;
    let Remote { address, key } = end.probe_source.remote();
    Ok(Answer::Connected { queue: to_wire(end.pair.address()), probe: (address, key) })
}

/// For when every link has failed, one of them as `trouble` says.
pub(super) fn no_link(trouble: Option<String>) -> Halt {
    let trouble = trouble.as_deref().unwrap_or("no RDMA link answers");
    Halt::unusable(format!("{trouble}; check the link with `rdma link` and `ib_read_bw`"))
}

fn to_wire(Address { gid, lid, global, mtu, number, sequence, reads }: Address) -> Queue {
    Queue { gid, lid, global, mtu, number, sequence, reads }
}

fn from_wire(Queue { gid, lid, global, mtu, number, sequence, reads }: Queue) -> Address {
    Address { gid, lid, global, mtu, number, sequence, reads }
}
