//! RDMA over InfiniBand and RoCE v2: one-sided reads for gets, and a channel for collectives.
//!
//! A connection's socket stays beside its queue pairs. It carries their addresses and the keys,
//! and its closing is how each end learns of the other's death.
//!
//! | Module | Job |
//! |---|---|
//! | `transport` | implements the traits with the modules below |
//! | `policy` | a node's use of RDMA, and when the devices are opened |
//! | `devices` | opens the host's devices, and applies the settings to them |
//! | `doctor` | the checks of `tensorway doctor` |
//! | `fabric` | this process's ports, and which of their links have failed |
//! | `staging` | registered buffers for the bytes that cannot be read in place |
//! | `gpudirect` | registers a GPU's memory, after a trial |
//! | `pairing` | which of our ports talks to which of a peer's |
//! | `connect` | joins two queue pairs |
//! | `lanes` | a reader's queue pairs to one source: made, proved, lost and made again |
//! | `read` | spreads a get over the lanes |
//! | `grant` | the source's side: answers with queue pairs and leases |
//! | `open`, `channel` | an ordered stream of sends and receives |

mod channel;
mod connect;
mod devices;
mod doctor;
mod fabric;
mod gpudirect;
mod grant;
mod lanes;
mod open;
mod pairing;
mod policy;
mod read;
mod staging;
mod transport;

use std::ops::Range;

use tensorway_proto::rdma::{RdmaReply, RdmaRequest};

use super::PathError;
use crate::runtime::wait::Deadline;
use crate::{Error, ErrorKind, Result};

use lanes::Lanes;
pub(crate) use policy::Rdma;

/// A reader's end of the socket beside its queue pairs.
trait Control {
    /// Says which range of the get the next leases are for.
    fn grant(&mut self, range: &Range<usize>);

    fn ask(&mut self, ask: RdmaRequest, deadline: &Deadline) -> Result<RdmaReply>;
}

fn unavailable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unreachable, why)
}

impl PathError {
    fn unusable(why: impl Into<String>) -> Self {
        Self::Unusable(unavailable(why))
    }

    /// For any answer but the one that was due.
    fn answered(answer: RdmaReply) -> Self {
        match answer {
            RdmaReply::Refused(why) => Self::unusable(format!("at the peer, {why}")),
            _ => Error::protocol("an answer to another question").into(),
        }
    }
}
