//! Safe owners of the memory, descriptors and devices that Tensorway uses.
//!
//! All of Tensorway's `unsafe` code is here, apart from the Python binding's buffer import.
//! This crate is internal: use the `tensorway` crate.

#[cfg(not(target_os = "linux"))]
compile_error!("Tensorway runs on Linux only");

pub mod arena;
pub mod copy;
pub mod cuda;
pub mod device;
pub mod fork;
pub mod gaps;
pub mod mapping;
pub mod narrow;
pub mod reduce;
pub mod region;
pub mod ring;
pub mod scoped_pool;
pub mod socket;
pub mod sync;
pub mod thread;
pub mod verbs;
mod zip;
