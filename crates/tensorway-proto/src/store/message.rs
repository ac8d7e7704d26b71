//! What clients, units and the authority say after [`Request::Store`].
//!
//! A client holds things through its connection: a staged blob, a lease on what it reads, a barrier
//! and a pin. [`StoreRequest::Forget`] ends them all, and so does end-of-file.
//!
//! [`Request::Store`]: crate::message::Request::Store

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{BlobId, Cells, Column, Extent, Records, UnitId, View};
use crate::message::{FileId, Leasing};

/// An extent that starts here or later is of a value on disk, and [`StoreRequest::Load`] gives it.
pub const ON_DISK: u64 = 1 << 62;

/// Names one attempt at a write. A session has one attempt at a time, and counts them from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct WriteId {
    pub session: u64,
    pub number: u64,
}

/// How the latest known attempt of a session ended. A later one compares as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Outcome {
    /// Which attempt it was.
    pub number: u64,
    /// The time at which it took effect. `None` if it never will.
    pub time: Option<u64>,
    /// The clock when this was recorded.
    pub recorded: u64,
}

/// Values that no key has any more, each list with its holders.
pub type Garbage = Vec<(Cells, Vec<UnitId>)>;

/// By session.
pub type Outcomes = BTreeMap<u64, Outcome>;

/// Gives each key of a write a value for each of `fields`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Put {
    /// Has the values.
    pub blob: BlobId,
    /// The units on which the blob has been staged.
    pub holders: Vec<UnitId>,
    /// Each with the number of the first key's value in the blob.
    pub fields: Vec<(String, u32)>,
    /// Whether new keys count as created at time 0, as those of a checkpoint do.
    pub is_restored: bool,
}

/// A put or a delete.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Write {
    pub id: WriteId,
    pub keys: Arc<[String]>,
    /// `None` deletes every field of the keys.
    pub put: Option<Put>,
}

/// Which records are meant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// Those of these keys, in this order.
    Keys(Vec<String>),
    /// All those of these shards.
    Shards(Vec<u16>),
}

/// A request that a unit answers only in the epoch that it names, and otherwise with
/// [`StoreReply::Stale`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DirectoryRequest {
    /// [`StoreReply::Records`], once every write that has begun here on those keys has ended.
    Lookup(Scope),
    /// Keeps later writes to those keys from being applied, for at most so many milliseconds:
    /// [`StoreReply::Held`]. For shards it holds up every write.
    Hold(Scope, u64),
    /// Moves the barrier of a hold to this time, and gives the records as they were then.
    LookupAt(Scope, u64),
    /// Has this unit coordinate a write: [`StoreReply::Written`] or [`StoreReply::Full`].
    Write(Write),
    /// Asks how a write has ended, and rules it out if it has not begun: [`StoreReply::Written`].
    Settle(WriteId),
    /// [`StoreReply::Usage`].
    Usage,
}

/// How the bytes of a put reach a unit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    /// Here.
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The client will write them into the unit's memory.
    Written,
    /// The unit gets them before it answers.
    Lent {
        /// The byte form of their ref.
        #[serde(with = "serde_bytes")]
        ticket: Vec<u8>,
        /// How long the client will wait.
        millis: u64,
    },
}

/// Asks a unit to keep a blob until a write claims it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    /// Its id.
    pub blob: BlobId,
    /// Its values.
    pub values: Arc<Column>,
    /// About how much the write will add to this unit's part of the directory.
    pub index_bytes: u64,
    /// Whether the client has other units to try. If so, this one neither spills nor fills up, since
    /// its part of the directory needs room to grow.
    pub is_optional: bool,
    /// How the bytes come.
    pub delivery: Delivery,
}

/// From a client, unless it is [`Self::Peer`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreRequest {
    /// [`StoreReply::View`]. The authority answers this too.
    View,
    /// Asks for the unit's memory: [`StoreReply::File`].
    Map {
        /// Whether the client is to write it.
        writable: bool,
    },
    /// A request in the given epoch.
    Directory(u64, DirectoryRequest),
    /// Ends the barrier: [`StoreReply::Ok`], or [`StoreReply::Revoked`] if it had ended before.
    Resume,
    /// [`StoreReply::Staged`] or [`StoreReply::Full`].
    Stage(Stage),
    /// Starts a lease on some values: [`StoreReply::Found`], [`StoreReply::Freed`] or
    /// [`StoreReply::NotYet`].
    Read {
        /// The values, in order.
        cells: Vec<Cells>,
        /// Whether few bytes may come in the reply, with no lease.
        inline: bool,
    },
    /// Like [`Self::Read`], for a whole blob. Values that have been freed have no bytes.
    Copy(BlobId),
    /// Brings the next of the leased bytes that are on disk into memory, and moves the lease to those:
    /// [`StoreReply::Loaded`], [`StoreReply::Damaged`], or [`StoreReply::Revoked`].
    Load,
    /// Ends the lease, and says whether it has held, which proves that what was read is right:
    /// [`StoreReply::Ok`] or [`StoreReply::Revoked`].
    Confirm,
    /// Keeps every value that the unit has now, even if it is deleted: [`StoreReply::Ok`].
    Pin,
    /// Ends all that the client holds. It has no reply.
    Forget,
    /// Has the authority start an epoch with no [lost shards](View::lost_shards): [`StoreReply::View`].
    ForgetLosses,
    /// Drops all values and ends the unit, or ends the authority: [`StoreReply::Closed`].
    Close,
    /// From a unit or the authority, with a number that the reply repeats, and the epoch.
    Peer(u64, u64, PeerRequest),
}

/// How full a unit is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The memory of its values and its index, and of the puts that are under way.
    pub used: u64,
    /// The most that may be used.
    pub capacity: u64,
    /// How many values it has a copy of.
    pub values: u64,
    /// The bytes of those that are on disk.
    pub spilled: u64,
    /// How many values it has yet to copy from other units.
    pub missing: u64,
    /// In the reply to a survey, the free bytes of the disk that it spills to.
    pub disk_free: u64,
}

/// Why a unit has no room.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortage {
    /// How full it is.
    pub usage: Usage,
    /// Whether it may have room as soon as readers have finished.
    pub is_transient: bool,
    /// What else than its capacity has run out.
    pub cause: Option<String>,
}

/// Some values of a unit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    /// What they are.
    pub values: Column,
    /// Where their bytes lie, end to end: in `bytes`, or else with the unit under a lease.
    pub extents: Vec<Extent>,
    /// The bytes themselves.
    #[serde(with = "serde_bytes")]
    pub bytes: Option<Vec<u8>>,
    /// The unit's memory, if a reader on its host may ask to keep a mapping of the bytes.
    pub mappable: Option<(FileId, Leasing)>,
}

/// From a unit or the authority.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreReply {
    /// It is done.
    Ok,
    /// The store has been closed. This may answer anything.
    Closed,
    /// The unit cannot do this, for the reason given.
    Refused(String),
    /// The unit could not get a put's bytes from the client, for the reason given.
    Undelivered(String),
    /// The latest epoch that has started, as far as the sender knows.
    View(Arc<View>),
    /// The unit does not serve the request's epoch, or no longer does. It knows this view.
    Stale(Arc<View>),
    /// How full it is.
    Usage(Usage),
    /// Comes with a descriptor.
    File,
    /// The records, and a time until which no write changes them.
    Records(Records, u64),
    /// The barrier stands. No write that has begun here takes effect after this time.
    Held(u64),
    /// The time at which the write took effect. `None` if it has not and never will.
    Written(Option<u64>),
    /// There is no room.
    Full(Shortage),
    /// Where the blob's bytes lie or are to be written, and the usage with them.
    Staged(Vec<Extent>, Usage),
    /// The values.
    Found(Found),
    /// One of the values has been overwritten or deleted.
    Freed,
    /// The unit has yet to copy these blobs from another.
    NotYet(Vec<BlobId>),
    /// Where the next bytes from the disk lie.
    Loaded(Vec<Extent>),
    /// The disk did not give back this blob as it was written, for the reason given.
    Damaged(BlobId, String),
    /// The lease or the barrier was ended early.
    Revoked,
    /// To a unit or the authority, with the number of its request.
    Peer(u64, PeerReply),
}

/// What all units must know in order to move to a new epoch in the same way.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// A write that was under way takes effect only if it is here.
    pub outcomes: Arc<Outcomes>,
    /// The latest of the members' clocks.
    pub clock: u64,
    /// The members that have little room for new copies.
    pub nearly_full: Vec<UnitId>,
    /// The members that may lack a copy which the directory says that they have.
    pub incomplete: Vec<UnitId>,
    /// The copies that members have found no room for, in order.
    pub refused: Vec<(BlobId, UnitId)>,
}

/// To a unit, from another or from the authority.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeerRequest {
    /// The first step of a write: [`PeerReply::Proposed`], [`PeerReply::Full`] or
    /// [`PeerReply::Unstaged`].
    Prepare {
        /// The write.
        id: WriteId,
        /// The sender.
        coordinator: UnitId,
        /// The keys that the unit is a home of, each with its place in the batch.
        keys: Vec<(u32, String)>,
        /// `None` for a delete.
        put: Option<Put>,
    },
    /// Only has the unit remember that a write takes effect at this time.
    Record(WriteId, u64),
    /// Says when a write takes effect, if ever: [`PeerReply::Applied`], or [`PeerReply::Ok`] if it has to
    /// wait for its turn.
    Decide(WriteId, Option<u64>),
    /// Tells the coordinator that a write which had to wait has been applied.
    Applied(WriteId, Garbage),
    /// Frees values that no key has any more.
    Free(Vec<Cells>),
    /// Says that its epoch has started, and asks who has left a request unanswered for so many
    /// pings: [`PeerReply::Pong`].
    Ping(u32),
    /// Stops the unit from serving any earlier epoch: [`PeerReply::Sealed`].
    Seal {
        /// The new epoch.
        view: Arc<View>,
        /// The epoch that started last, if the unit was a member then.
        base: Option<u64>,
    },
    /// Has the unit hand its records to their new homes. It answers when they have them.
    Transfer(Plan),
    /// Records for a new home.
    Adopt(Records),
    /// Values that the unit is to hold in the new epoch, each list with all of its holders.
    Keep(Vec<(Cells, Vec<UnitId>)>),
}

/// From a unit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeerReply {
    /// It is done.
    Ok,
    /// The unit has moved on to a later epoch.
    Stale,
    /// The earliest time at which the write may take effect.
    Proposed(u64),
    /// Its part of the directory has no room to grow.
    Full(Usage),
    /// It no longer has the put's blob.
    Unstaged,
    /// The write has been applied, or dropped.
    Applied(Garbage),
    /// It is alive.
    Pong {
        /// The latest epoch that it has heard of.
        epoch: u64,
        /// A unit that does not answer it.
        overdue: Option<UnitId>,
        /// How many keys it is a home of.
        keys: u64,
        /// Whether it has little room for new copies.
        is_nearly_full: bool,
        /// Whether it has found no room for one that it is to make.
        refuses: bool,
    },
    /// What the authority needs for its [`Plan`].
    #[allow(missing_docs)]
    Sealed {
        outcomes: Outcomes,
        clock: u64,
        is_nearly_full: bool,
        is_complete: bool,
        refused: Vec<BlobId>,
    },
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{HEADER_LEN, decode, encode};
    use proptest::prelude::*;

    #[test]
    fn a_count_without_its_items_is_an_error_and_no_allocation() {
        let huge = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
        for kind in 0..24 {
            let body = [&[kind][..], &huge].concat();
            let is_copy = matches!(decode(&body), Ok(StoreRequest::Copy(_)));
            assert!(is_copy || decode::<StoreRequest>(&body).is_err());
            assert!(matches!(decode(&body), Err(_) | Ok(StoreReply::Held(_))));
        }
    }

    proptest! {
        #[test]
        fn noise_decodes_to_an_error_or_to_a_message_no_longer_than_itself(
            kind in 0..24u8, noise in prop::collection::vec(any::<u8>(), 0..64),
        ) {
            let body = [&[kind][..], &noise].concat();
            let mut frames = Vec::new();
            decode::<StoreRequest>(&body).iter().for_each(|ask| encode(ask, &mut frames));
            decode::<StoreReply>(&body).iter().for_each(|answer| encode(answer, &mut frames));
            prop_assert!(frames.len() <= 2 * (HEADER_LEN + body.len()));
        }
    }
}
