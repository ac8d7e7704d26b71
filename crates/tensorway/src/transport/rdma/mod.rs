//! RDMA over InfiniBand and RoCE v2: one-sided reads for gets, and a channel for collectives.
//!
//! A connection's socket stays beside its queue pairs. It carries their addresses and the keys,
//! and its closing is how each end learns of the other's death.
//!
//! | Module | Job |
//! |---|---|
//! | `policy` | whether a peer is reached by RDMA, and what a failure of it means |
//! | `devices` | opens the host's devices, and applies the settings to them |
//! | `fabric` | this process's ports, and which of their links have failed |
//! | `stage` | registered buffers for the bytes that cannot be read in place |
//! | `direct` | registers a GPU's memory, after a trial |
//! | `pairing` | which of our ports talks to which of a peer's |
//! | `wiring` | joins two queue pairs |
//! | `lanes` | a reader's queue pairs to one source: made, proved, lost and made again |
//! | `read` | spreads a get over the lanes |
//! | `grant` | the source's side: answers with queue pairs and leases |
//! | `opening`, `channel` | an ordered stream of sends and receives |

mod channel;
mod devices;
mod direct;
mod fabric;
mod grant;
mod lanes;
mod opening;
mod pairing;
mod policy;
mod read;
mod stage;
mod wiring;

use std::ops::Range;

use tensorway_proto::rdma::{Answer, Ask};

use crate::deadline::Deadline;
use crate::{Error, ErrorKind, Result};

pub(crate) use devices::{Devices, port_name};
pub(crate) use grant::{Grant, Grantor, Keeper};
pub(crate) use lanes::Lanes;
pub(crate) use opening::{Acceptor, open as open_channel};
pub(crate) use policy::{Need, Rdma, check};
pub(crate) use read::{Outcome, Read};

/// A reader's end of the socket beside its queue pairs.
pub(crate) trait Control {
    /// Says which range of the get the next leases are for.
    fn grant(&mut self, range: &Range<usize>);

    fn ask(&mut self, ask: Ask, deadline: &Deadline) -> Result<Answer>;
}

fn unavailable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unreachable, why)
}

/// Why work over RDMA stopped.
#[derive(Debug)]
pub(crate) enum Halt {
    /// RDMA cannot do it, but the socket is sound and another transport may.
    Unusable(Error),
    /// No transport would do better.
    Failed(Error),
}

impl Halt {
    fn unusable(why: impl Into<String>) -> Self {
        Self::Unusable(unavailable(why))
    }

    /// For any answer but the one that was due.
    fn answered(answer: Answer) -> Self {
        match answer {
            Answer::Refused(why) => Self::unusable(format!("at the peer, {why}")),
            _ => Error::protocol("an answer to another question").into(),
        }
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
