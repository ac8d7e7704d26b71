//! The pools, views of memory that keep it alive, and the threads that copy between them.

mod chain;
mod derived;
mod device;
pub(crate) mod limits;
mod overlap;
mod pins;
mod pool;
mod segment;
mod trimmer;
mod workers;

pub(crate) use chain::Chain;
pub use chain::{Source, Target, View};
pub(crate) use device::{Copies, Cuda, Feed, Intake, Mirror, Settling};
pub use device::{Device, Job, Resident};
pub(crate) use overlap::find_overlap;
pub(crate) use pins::{Backing, Pins};
pub(crate) use pool::Pool;
pub(crate) use segment::{Segment, files_dropped, new_file_id, note_file_dropped};
pub(crate) use trimmer::{Cache, MIN_HOLD, Trimmer};
pub(crate) use workers::{Workers, stores_for};
