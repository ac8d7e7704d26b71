//! Values: putting, getting and releasing them.
//!
//! A source keeps no state for a reader between requests, so no reader can hold its memory.
//! Instead a reader copies first and then confirms that the value is still live. Ids are never
//! reused and memory is freed only after release, so a confirmed read is a right one.

mod arrival;
mod batch;
mod course;
mod export;
mod fetch;
mod fingerprint;
mod follow;
mod get;
mod import;
mod lifetime;
mod offer;
mod open;
mod pull;
mod put;
mod ranges;
mod reference;
mod replicas;
mod serve;
mod subscription;
mod table;
mod view;
mod watch;
mod windows;

pub use get::{Get, Value};
pub(crate) use import::Imports;
pub use put::PutOptions;
pub(crate) use ranges::{Ranges, read_ranges};
pub use reference::Ref;
pub use replicas::Failover;
pub(crate) use serve::Service;
pub use subscription::{Position, Positions, Subscription};
pub(crate) use table::{Objects, OnRelease};
pub use watch::Watch;
pub use windows::Merged;
