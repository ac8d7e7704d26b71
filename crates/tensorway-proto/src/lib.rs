//! Tensorway's wire formats, layouts and plans: no I/O, no clock and no `unsafe`.
//!
//! This crate is internal: use the `tensorway` crate.

#![forbid(unsafe_code)]

pub mod collective;
pub mod delta;
pub mod handshake;
pub mod identity;
pub mod ipc;
pub mod layout;
pub mod message;
pub mod rdma;
pub mod relay;
pub mod selection;
pub mod shards;
pub mod store;
pub mod ticket;
pub mod units;

/// The version of refs, the handshake and the messages. Peers must agree on it.
pub const FORMAT_VERSION: u16 = 2;

/// Why bytes could not be understood.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// They are of another format version.
    #[error(
        "it has format version {0}, and this Tensorway has version {FORMAT_VERSION}; install the same release everywhere"
    )]
    Version(u16),
    /// They are not what they should be.
    #[error("{0}")]
    Malformed(&'static str),
}
