//! The handle on a value.

use std::fmt;
use std::hash::{Hash, Hasher};

use tensorway_proto::ticket::Ticket;
use tensorway_proto::units::Size;

use crate::{Error, Result};

/// Names a value, and gives the right to read and release it.
///
/// It holds its source's secret, which makes the holder a trusted peer: treat its byte and text
/// forms like a password. Dropping a ref frees nothing.
#[derive(Clone)]
pub struct Ref(pub(crate) Ticket);

impl Ref {
    /// The size of the value's buffers together.
    pub fn nbytes(&self) -> u64 {
        self.0.nbytes
    }

    /// What the owner called the value.
    pub fn label(&self) -> Option<&str> {
        self.0.label.as_deref()
    }

    /// Whether the source shares this process's host.
    #[doc(hidden)]
    pub fn is_on_this_host(&self) -> bool {
        self.0.source.host == crate::host::id()
    }

    /// Equal for values that the same process holds.
    #[doc(hidden)]
    pub fn source_id(&self) -> [u8; 16] {
        self.0.source.id.0
    }

    /// The ref as one line of URL-safe text.
    pub fn to_token(&self) -> String {
        self.0.to_token()
    }

    /// Reads what [`Self::to_token`] gave.
    pub fn from_token(token: &str) -> Result<Self> {
        Ticket::from_token(token)
            .map(Self)
            .map_err(|error| Error::from(error).during("not a valid token"))
    }

    /// The ref as bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.encode()
    }

    /// Reads what [`Self::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ticket::decode(bytes)
            .map(Self)
            .map_err(|error| Error::from(error).during("not a valid ref"))
    }
}

/// Reads `'step 7' (312 MiB) from node-4 pid 811`.
impl fmt::Display for Ref {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.label() {
            Some(label) => write!(f, "'{}'", label.escape_debug())?,
            None => write!(f, "value {:.8}", format!("{:?}", self.0.object))?,
        }
        write!(f, " ({}) from {}", Size(self.nbytes()), self.0.source.name)
    }
}

impl fmt::Debug for Ref {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ref({self})")
    }
}

impl PartialEq for Ref {
    fn eq(&self, other: &Self) -> bool {
        self.0.object == other.0.object
    }
}

impl Eq for Ref {}

impl Hash for Ref {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.object.hash(state);
    }
}
