//! Tensors that lie in pieces on many sources: whether the pieces fit together, and which bytes of
//! which source make up any window on one.

mod build;
mod index;
mod window;

pub use build::{Builder, Refusal, Shard};
pub use index::{Index, Memo, Merged, Pick, Read};
pub use window::{Axis, Copy, Tile, Window};
