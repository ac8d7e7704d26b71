//! Waiting, threads and descriptors: what every other folder runs on.

pub(crate) mod blocking;
pub(crate) mod cpu;
pub(crate) mod descriptors;
pub(crate) mod random;
pub(crate) mod reactor;
pub(crate) mod wait;
