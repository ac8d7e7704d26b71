//! The store's protocol, as state machines with no I/O and no clock.
//!
//! A store is a table: each key has a value for some of the fields. A put's bytes become one *blob*,
//! which a few units hold and nobody changes. The *directory* says which blob has each value. It is
//! spread over the units by the hash of the key, and each key's record has at least two *homes*.
//!
//! | Module | Job |
//! |---|---|
//! | `values` | describes a blob's values, and the limits of a batch |
//! | `view` | who is a member in an epoch, and which units are a key's homes |
//! | `message` | what clients, units and the authority say |
//! | `directory` | one home's records |
//! | `order` | has every home apply concurrent writes in the same order |
//! | `unit` | answers lookups, commits writes, and moves records when the epoch changes |
//! | `authority` | watches the units, and starts each epoch |
//! | [`client`] | a client's lookups and writes, with their retries |

mod authority;
pub mod client;
mod directory;
mod message;
mod order;
mod unit;
mod values;
mod view;

pub use authority::Authority;
pub use directory::{Records, Row, Source, record_bytes_for};
pub use message::*;
pub use unit::{Caller, Holder, Output, Unit};
pub use values::*;
pub use view::{Status, UnitId, View};
