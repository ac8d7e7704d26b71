//! The work that splitting and joining a value does for each of its tensors.
//!
//! It covers exact numpy arrays, and exact torch tensors on the host. Python's `_values` package
//! says what each dtype and layout means, once for each, and handles every other kind of tensor.

mod dlpack;
mod locate;
mod table;

pub use dlpack::DlpackBuilder;
pub use locate::{TensorType, locate_targets};
pub use table::BufferTable;
