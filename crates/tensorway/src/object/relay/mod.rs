//! Readers of the same bytes form a chain, so that the source sends them only once.

pub(crate) mod progress;
pub(crate) mod reader;
