//! Groups of processes, and the collectives and tagged messages between them.
//!
//! `control` forms a group and spreads news of failures, from the reactor, so it works whatever
//! the program is doing. Bytes move on the channels of `mesh`, driven by whichever thread holds
//! the `engine`: the caller's own for a blocking call, so that a small one wakes no thread.

mod control;
mod dialler;
mod engine;
mod form;
mod fused;
mod group;
mod kernels;
mod mesh;
mod messages;
mod moves;
mod operation;
mod overlap;
mod pace;
mod pipe;
mod rendezvous;
mod run;
mod staging;
mod turn;
mod work;

pub use group::{Group, GroupOptions};
pub(crate) use mesh::Groups;
pub use operation::{Input, Operation, Output, Tensor};
pub use rendezvous::{KeyValueStore, Rendezvous};
pub use turn::Verdict;
pub use work::Work;
