//! Moves ranges of values from many sources at once, each by its best path.

pub(crate) mod plan;
pub(crate) mod ranges;
pub(crate) mod reference;
pub(crate) mod remote_read;
pub(crate) mod stream_read;
pub(crate) mod to_device;
