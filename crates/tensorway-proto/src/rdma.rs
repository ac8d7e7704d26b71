//! What two peers say over their socket to use RDMA: which ports they have, how to reach a queue
//! pair, and which bytes may be read with which keys.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

/// The most queue pairs beside one connection.
pub const MAX_LANES: usize = 8;

/// An RDMA port that is up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// Such as `mlx5_0:1`.
    pub name: String,
    /// Whether it is on InfiniBand rather than Ethernet.
    pub infiniband: bool,
    /// Whether its owner would stripe over it, rather than keep it spare.
    pub preferred: bool,
    /// Its addresses, best first.
    pub gids: Vec<Ipv6Addr>,
}

/// How to reach a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    /// The port's global address.
    pub gid: Ipv6Addr,
    /// The port's address within an InfiniBand subnet.
    pub lid: u16,
    /// Whether the port needs a global header on every packet.
    pub global: bool,
    /// The port's bytes in a packet.
    pub mtu: u16,
    /// The queue pair's number.
    pub number: u32,
    /// The sequence number of its first packet.
    pub sequence: u32,
    /// How many reads it can answer at once.
    pub reads: u8,
}

/// Bytes in a row that the reader may read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// Where they start in the source.
    pub address: u64,
    /// How many.
    pub len: u64,
    /// The key for each lane.
    pub keys: [u32; MAX_LANES],
}

/// From a reader, or the sender of a channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RdmaRequest {
    /// Asks for [`RdmaReply::Ports`].
    Ports,
    /// Asks for a queue pair, in place of any that the lane had: [`RdmaReply::Connected`].
    Connect {
        /// Below [`MAX_LANES`].
        lane: u8,
        /// One of the offered ports.
        port: String,
        /// One of that port's addresses.
        gid: Ipv6Addr,
        /// The asker's end.
        queue: Queue,
    },
    /// Asks for keys to the next of the granted bytes: [`RdmaReply::Leased`] or [`RdmaReply::Busy`].
    /// It ends the lease before the latest one.
    Lease {
        /// A bit for each lane that is still in use. The others are closed.
        lanes: u8,
    },
}

/// From the other end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RdmaReply {
    /// Its ports, best first.
    Ports(Vec<Offer>),
    /// Its end of the lane.
    Connected {
        /// The queue pair.
        queue: Queue,
        /// The address and key of a byte whose reading proves that the lane works.
        probe: (u64, u32),
    },
    /// At least one more byte.
    Leased {
        /// The bytes, in order.
        extents: Vec<Extent>,
        /// Why large buffers had to be copied first, if they were.
        fallback: Option<String>,
    },
    /// Other readers have all its packing buffers. Ask again.
    Busy,
    /// It cannot, for the reason given.
    Refused(String),
}
