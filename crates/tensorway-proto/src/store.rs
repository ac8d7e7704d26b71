//! What a client and a unit of a store say to each other, after [`Request::Store`].
//!
//! A store is a table: each key has a value for some of the fields. Messages describe a batch field
//! by field, in runs, so that their size follows neither the fields nor how the keys were grouped.
//!
//! [`Request::Store`]: crate::message::Request::Store

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::message::MAX_META;
use crate::units::Size;

/// The most keys in one batch.
pub const MAX_KEYS: usize = 1 << 22;
/// The most values in one batch: its keys times its fields.
pub const MAX_VALUES: usize = 1 << 24;
/// The most bytes in a key or in the name of a field.
pub const MAX_NAME: usize = 1024;
/// A form up to this long is part of the index. A longer one takes room like a value's bytes.
const FREE_FORM: usize = 256;

/// Orders the puts of one key. No two puts have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    /// Above the time of every put that had ended before this one began.
    pub time: u64,
    /// Random, and the same for all the puts to one unit.
    pub unit: u64,
}

/// A range of a unit's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Extent {
    pub start: u64,
    pub len: u64,
}

impl Extent {
    /// Just past the last byte.
    pub fn end(self) -> u64 {
        self.start.saturating_add(self.len)
    }

    /// Appends this to `extents`, as part of the last if it carries on from there.
    pub fn append_to(self, extents: &mut Vec<Self>) {
        match extents.last_mut() {
            _ if self.len == 0 => {}
            Some(last) if last.end() == self.start => last.len += self.len,
            _ => extents.push(self),
        }
    }
}

/// Cuts extents that are laid end to end into consecutive parts.
#[derive(Clone, Debug)]
pub struct Cutter<'a> {
    first: Extent,
    rest: &'a [Extent],
}

impl<'a> Cutter<'a> {
    /// Starts at the first byte.
    pub fn new(extents: &'a [Extent]) -> Self {
        Self { first: Extent::default(), rest: extents }
    }

    /// Calls `visit` with the extents of the next `len` bytes. False if there are not that many.
    #[inline]
    pub fn cut(&mut self, mut len: u64, mut visit: impl FnMut(Extent)) -> bool {
        while len > 0 {
            if self.first.len == 0 {
                let Some((&first, rest)) = self.rest.split_first() else { return false };
                (self.first, self.rest) = (first, rest);
                continue;
            }
            let part = Extent { start: self.first.start, len: len.min(self.first.len) };
            self.first = Extent { start: part.end(), len: self.first.len - part.len };
            len -= part.len;
            visit(part);
        }
        true
    }
}

/// What a value's bytes mean, in its writer's own terms. Many values may share one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Form(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Form {
    /// The room that it takes in a unit.
    pub fn room(&self) -> u64 {
        if self.0.len() > FREE_FORM { self.0.len() as u64 } else { 0 }
    }
}

/// Describes one field's value for each key of a batch. The values' bytes lie end to end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// The distinct forms of the values.
    pub forms: Vec<Form>,
    /// Each value's index in `forms`. It may be empty if all have the first.
    pub form_of: Vec<u32>,
    /// Each value's size.
    pub lens: Vec<u64>,
}

/// Some fields of some keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Names {
    pub keys: Vec<String>,
    pub fields: Vec<String>,
}

impl Names {
    /// Says which limit a batch of so many keys and fields is over, if any.
    pub fn check_counts(keys: usize, fields: usize) -> Result<(), String> {
        if keys > MAX_KEYS {
            return Err(format!("a batch may have at most {MAX_KEYS} keys, and this has {keys}"));
        }
        if keys.max(1).saturating_mul(fields) > MAX_VALUES {
            return Err(format!(
                "a batch may have at most {MAX_VALUES} values, and this has {fields} for each of {keys} keys"
            ));
        }
        Ok(())
    }

    /// Gives the bytes of all the names, or says which limit they are over.
    pub fn check(&self) -> Result<usize, String> {
        Self::check_counts(self.keys.len(), self.fields.len())?;
        let names = || self.keys.iter().chain(&self.fields);
        if let Some(name) = names().find(|name| name.len() > MAX_NAME) {
            let (start, len) = (name.chars().take(32).collect::<String>(), name.len());
            return Err(format!(
                "a key may have at most {MAX_NAME} bytes, and {start:?}... has {len}"
            ));
        }
        check_description(names().map(String::len).sum())
    }
}

fn check_description(len: usize) -> Result<usize, String> {
    if len <= MAX_META {
        return Ok(len);
    }
    Err(format!(
        "the keys and descriptions of a batch may come to at most {}, and these come to {}",
        Size(MAX_META as u64),
        Size(len as u64)
    ))
}

/// Describes a put. Its bytes are those of each column in turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// What is put.
    pub names: Arc<Names>,
    /// One for each field.
    pub columns: Vec<Column>,
}

/// How large a batch is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Measure {
    /// The bytes of its values.
    pub bytes: u64,
    /// The room that its forms take.
    pub forms: u64,
}

impl Measure {
    /// The room that it takes in a unit.
    pub fn room(self) -> u64 {
        self.bytes + self.forms
    }
}

impl Batch {
    /// Checks that the batch is whole and within the limits.
    pub fn measure(&self) -> Result<Measure, String> {
        let (mut described, keys) = (self.names.check()?, self.names.keys.len());
        if self.columns.len() != self.names.fields.len() {
            return Err("a batch needs one column for each field".to_owned());
        }
        let mut measure = Measure { bytes: 0, forms: 0 };
        for Column { forms, form_of, lens } in &self.columns {
            let has_forms = match form_of.iter().max() {
                None => keys == 0 || !forms.is_empty(),
                Some(&last) => form_of.len() == keys && (last as usize) < forms.len(),
            };
            if !has_forms || lens.len() != keys {
                return Err("a column needs a form and a size for each key".to_owned());
            }
            measure.bytes = lens.iter().fold(measure.bytes, |sum, &len| sum.saturating_add(len));
            measure.forms += forms.iter().map(Form::room).sum::<u64>();
            described += forms.iter().map(|form| form.0.len()).sum::<usize>();
        }
        check_description(described)?;
        if measure.bytes > isize::MAX as u64 {
            return Err(format!("a batch may have at most {}", Size(isize::MAX as u64)));
        }
        Ok(measure)
    }
}

/// How the bytes of a put reach the unit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    /// Here. The put is stored at once: [`StoreReply::Stored`].
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The client will write them into the unit's memory: [`StoreReply::Reserved`].
    Written,
    /// The unit gets them, and then says [`StoreReply::Reserved`].
    Lent {
        /// The byte form of their ref.
        #[serde(with = "serde_bytes")]
        ticket: Vec<u8>,
        /// How long the client will wait.
        millis: u64,
    },
}

/// How much of what it finds a unit is to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Want {
    /// Only which values it has.
    Presence,
    /// Also what they are and where they lie, which starts a lease.
    Extents,
    /// The same, or the bytes themselves if they are few.
    Bytes,
}

/// From a client. Each ends the lease or the reservation that the one before it began.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreRequest {
    /// [`StoreReply::Usage`].
    Survey,
    /// Asks for the unit's memory: [`StoreReply::File`].
    Map {
        /// Whether the client is to write it.
        writable: bool,
    },
    /// Asks for room: [`StoreReply::Full`], or as the delivery says.
    Put {
        /// What is to be stored.
        batch: Arc<Batch>,
        /// The latest time that any unit has told.
        after: u64,
        /// How its bytes come.
        delivery: Delivery,
    },
    /// Stores the batch that room has just been reserved for: [`StoreReply::Stored`].
    Commit,
    /// Says that another unit has newer values. Older ones make way for a tombstone:
    /// [`StoreReply::Ok`].
    Supersede(Arc<Names>, Version),
    /// [`StoreReply::Found`].
    Find(Arc<Names>, Want),
    /// Asks whether the lease has held, which proves that what was read is right: [`StoreReply::Ok`]
    /// or [`StoreReply::Revoked`].
    Confirm,
    /// Only ends the lease. No answer.
    Forget,
    /// Deletes every field of the keys: [`StoreReply::Deleted`].
    Delete(Arc<Names>),
    /// [`StoreReply::Listed`].
    List,
    /// Drops all values and ends the unit: [`StoreReply::Closed`].
    Close,
}

/// How full a unit is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The bytes of its values, and of the puts that are under way.
    pub used: u64,
    /// The most that may be used.
    pub capacity: u64,
    /// How many values it has.
    pub values: u64,
    /// The latest time of any version that it has seen.
    pub clock: u64,
}

/// What a unit has for a key's field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Held {
    /// Nothing.
    Nothing,
    /// A tombstone that its value was superseded by this version, on another unit.
    Tombstone(Version),
    /// A value, with its index in [`Found::forms`].
    Value(Version, u32),
}

/// What a unit has of a batch: for each field in turn, each key in turn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    /// What it holds, and for how many in a row. No run spans two fields.
    pub runs: Vec<(Held, u32)>,
    /// The distinct forms of the values.
    pub forms: Vec<Form>,
    /// The size of the values, and how many in a row have that size.
    pub lens: Vec<(u64, u32)>,
    /// Where their bytes lie, end to end: in `bytes`, or else in the unit's memory under a lease.
    pub extents: Vec<Extent>,
    /// The bytes themselves.
    #[serde(with = "serde_bytes")]
    pub bytes: Option<Vec<u8>>,
}

/// The keys that have one field, each with the size of its value.
pub type Listing = (String, Vec<(String, u64)>);

/// From a unit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreReply {
    /// It is done.
    Ok,
    /// The unit has been closed. This may answer anything.
    Closed,
    /// The unit cannot do this, for the reason given.
    Refused(String),
    /// The unit could not get a put's bytes from the client, for the reason given.
    Undelivered(String),
    /// How full it is.
    Usage(Usage),
    /// Comes with a descriptor.
    File,
    /// There is no room. If the usage says that there is, readers still hold it.
    Full(Usage),
    /// Where the batch's bytes go. The room is the client's until its next ask.
    Reserved(Vec<Extent>),
    /// The batch has been stored.
    Stored(Version),
    /// What it has.
    Found(Found),
    /// The lease was ended early, to make room.
    Revoked,
    /// Whether each key had a value.
    Deleted(Vec<bool>),
    /// All that it has.
    Listed(Vec<Listing>),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{HEADER_LEN, decode, encode};
    use proptest::prelude::*;

    fn batch(keys: usize, column: Column) -> Batch {
        let names = Names { keys: vec!["k".to_owned(); keys], fields: vec![String::new()] };
        Batch { names: names.into(), columns: vec![column] }
    }

    #[test]
    fn a_batch_that_is_not_whole_is_refused() {
        let forms = vec![Form(vec![1; 300]), Form(vec![2])];
        let whole = Column { forms, form_of: vec![1, 0], lens: vec![5, 7] };
        assert_eq!(batch(2, whole.clone()).measure(), Ok(Measure { bytes: 12, forms: 300 }));
        for broken in [
            Column { form_of: vec![0, 2], ..whole.clone() },
            Column { form_of: vec![0], ..whole.clone() },
            Column { forms: vec![], form_of: vec![], ..whole.clone() },
            Column { lens: vec![5], ..whole.clone() },
            Column { lens: vec![u64::MAX, 2], ..whole },
        ] {
            assert!(batch(2, broken.clone()).measure().is_err(), "{broken:?}");
        }
    }

    #[test]
    fn a_count_without_its_items_is_an_error_and_no_allocation() {
        let huge = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
        for kind in 0..16 {
            let body = [&[kind][..], &huge].concat();
            assert!(decode::<StoreRequest>(&body).is_err() && decode::<StoreReply>(&body).is_err());
        }
    }

    proptest! {
        #[test]
        fn noise_decodes_to_an_error_or_to_a_message_no_longer_than_itself(
            kind in 0..16u8, noise in prop::collection::vec(any::<u8>(), 0..64),
        ) {
            let body = [&[kind][..], &noise].concat();
            let mut frames = Vec::new();
            decode::<StoreRequest>(&body).iter().for_each(|ask| encode(ask, &mut frames));
            decode::<StoreReply>(&body).iter().for_each(|answer| encode(answer, &mut frames));
            prop_assert!(frames.len() <= 2 * (HEADER_LEN + body.len()));
        }
    }
}
