//! Safe owners of RDMA devices, registered memory and queue pairs.
//!
//! The system's `libibverbs.so.1` is loaded on first use: a bundled copy would find no devices,
//! and a machine without one must still run everything else.
//!
//! A forked child closes the library's descriptors, destroys nothing that it inherited, and gets
//! an error from any use of it. It may open the devices afresh.

mod completion;
mod device;
mod ffi;
mod library;
mod memory;
mod queue_pair;

pub use crate::mapping::unforked;
pub use completion::{Completion, Failure};
pub use device::{Device, Gid, LinkLayer, Port, device_names};
pub use library::pinning_survives_fork;
pub use memory::{Registered, Remote};
pub use queue_pair::{Address, Depths, QueuePair};
