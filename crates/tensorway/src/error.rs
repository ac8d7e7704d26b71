//! Errors, by cause.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use tensorway_proto::DecodeError;
use tensorway_proto::collective::Rank;
use tensorway_proto::identity::PeerId;

/// The result of anything in Tensorway that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The other process has exited.
    PeerLost,
    /// No allowed path leads to the other process, which may well be alive.
    Unreachable,
    /// The time ran out.
    Deadline,
    /// The value has been released.
    Released,
    /// A store does not have a key.
    Missing,
    /// There is not enough memory, or there are too few descriptors or threads.
    Capacity,
    /// Two things that must agree do not: a value and its target, a token and its checksum, or
    /// the format versions of two peers.
    Mismatch,
    /// A setting or an option is wrong.
    Config,
    /// The caller's [interrupt](crate::Wait::interrupt) asked to stop.
    Interrupted,
    /// The operating system refused something else.
    System,
}

/// What went wrong, with whom, on which path, and why.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    touched: bool,
    about: Option<Box<About>>,
}

#[derive(Clone, Debug)]
enum About {
    Keys(Vec<String>),
    Ranks(Vec<usize>),
    Room(Room),
    Descriptors,
    Source(PeerId),
}

/// The bytes in a store that was too full for a put.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Room {
    pub used: u64,
    pub wanted: u64,
    pub capacity: u64,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), touched: false, about: None }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a failed get may have written to the caller's targets.
    pub fn touched(&self) -> bool {
        self.touched
    }

    /// The keys that a store does not have, or has lost.
    pub fn keys(&self) -> &[String] {
        if let Some(About::Keys(keys)) = self.about.as_deref() { keys } else { &[] }
    }

    /// The ranks of a group that caused the failure, in order: those that have gone, are late or
    /// stopped, have aborted, or disagree.
    pub fn ranks(&self) -> &[usize] {
        if let Some(About::Ranks(ranks)) = self.about.as_deref() { ranks } else { &[] }
    }

    /// The numbers, if a store was full.
    pub fn room(&self) -> Option<Room> {
        if let Some(About::Room(room)) = self.about.as_deref() { Some(*room) } else { None }
    }

    /// The source that failed a get, so that the get can be tried again without it.
    #[doc(hidden)]
    pub fn failed_source(&self) -> Option<PeerId> {
        if let Some(About::Source(source)) = self.about.as_deref() { Some(*source) } else { None }
    }

    pub(crate) fn with_failed_source(self, source: PeerId) -> Self {
        Self { about: self.about.or_else(|| Some(About::Source(source).into())), ..self }
    }

    pub(crate) fn about_keys(self, keys: Vec<String>) -> Self {
        Self { about: Some(About::Keys(keys).into()), ..self }
    }

    /// Adds to [`Self::ranks`].
    pub(crate) fn about_ranks(self, more: impl IntoIterator<Item = Rank>) -> Self {
        let more = more.into_iter().map(Rank::index);
        let ranks: BTreeSet<_> = self.ranks().iter().copied().chain(more).collect();
        Self { about: Some(About::Ranks(Vec::from_iter(ranks)).into()), ..self }
    }

    pub(crate) fn about_room(self, room: Room) -> Self {
        Self { about: Some(About::Room(room).into()), ..self }
    }

    /// Like [`Self::with_touched`], for a caller that cannot tell whose memory it has written.
    pub(crate) fn touching(self, touched: bool) -> Self {
        Self { touched, ..self }
    }

    /// This process is at its limit on descriptors.
    pub(crate) fn out_of_descriptors(what: impl Display) -> Self {
        let error = Self::new(ErrorKind::Capacity, format!("{what}; raise `ulimit -n`"));
        Self { about: Some(About::Descriptors.into()), ..error }
    }

    pub(crate) fn is_out_of_descriptors(&self) -> bool {
        matches!(self.about.as_deref(), Some(About::Descriptors))
    }

    /// A peer broke the protocol.
    pub(crate) fn protocol(what: &str) -> Self {
        Self::new(ErrorKind::Mismatch, format!("the peer sent {what}"))
    }

    pub(crate) fn during(self, activity: impl Display) -> Self {
        Self { message: format!("{activity}: {}", self.message), ..self }
    }

    pub(crate) fn after(self, earlier: &Self) -> Self {
        Self { message: format!("{earlier}; {}", self.message), ..self }
    }

    pub(crate) fn noting(self, note: impl Display) -> Self {
        Self { message: format!("{}{note}", self.message), ..self }
    }

    pub(crate) fn with_touched(self, touched: bool) -> Self {
        let note =
            if touched { "; the output was partly written" } else { "; the output is untouched" };
        Self { touched, ..self.noting(note) }
    }

    /// Whether a connection broke, so that a new one might do better.
    pub(crate) fn is_disconnection(&self) -> bool {
        matches!(self.kind, ErrorKind::PeerLost | ErrorKind::Unreachable)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        if ran_out(&error) {
            return Self::out_of_descriptors(error);
        }
        let kind = match error.kind() {
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe | NotConnected => {
                return Self::new(ErrorKind::PeerLost, "connection closed");
            }
            ConnectionRefused => ErrorKind::PeerLost,
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown | AddrNotAvailable => {
                ErrorKind::Unreachable
            }
            OutOfMemory | StorageFull => ErrorKind::Capacity,
            InvalidData => ErrorKind::Mismatch,
            _ => ErrorKind::System,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::new(ErrorKind::Mismatch, error.to_string())
    }
}

/// Whether the process or the system has no descriptor left.
pub(crate) fn ran_out(error: &std::io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
