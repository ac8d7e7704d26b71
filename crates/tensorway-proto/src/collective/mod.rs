//! What the ranks of a group say to each other, and the schedules by which they move bytes.

mod algorithms;
pub mod call;
pub mod membership;
pub mod notice;
pub mod plan;
pub mod schedule;
pub mod topology;
mod tree;

use std::fmt;

use serde::{Deserialize, Serialize};

/// A member of a group.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Rank(pub u32);

impl Rank {
    /// The rank through which the others meet and hear of failures.
    pub const COORDINATOR: Self = Self(0);

    /// Every rank of a group of `size`.
    pub fn all(size: usize) -> impl Iterator<Item = Self> + Clone {
        (0..size as u32).map(Self)
    }

    /// Its place in a list of all ranks.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}
