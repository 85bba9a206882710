//! JSON bytes in, JSON bytes out. No I/O.
//!
//! `split` cuts a stream into whole objects. Only an object's `metadata` is then rebuilt;
//! all its other bytes are copied.

mod endpoints;
mod event;
mod fields;
mod list;
mod object;
mod pruned;
mod scan;
mod split;
mod write;

pub use endpoints::Endpoints;
pub use event::{Event, EventType, EventWriter, Table};
pub use fields::Fields;
pub use list::{ListMeta, ListWriter};
pub use object::{Edit, Item, TypeMeta, parse_revision};
pub use pruned::pruned;
pub use split::{ListPart, ListSplitter, Split, WatchSplitter};

/// Kubernetes accepts 3 MiB, which escaping can grow six-fold.
pub const MAX_OBJECT_BYTES: usize = 32 << 20;
/// Kubernetes accepts 10,000 levels.
pub const MAX_DEPTH: usize = 16_384;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("the body ends in the middle of its JSON")]
    Cut,
    #[error("an object is larger than {} MiB", MAX_OBJECT_BYTES >> 20)]
    TooLarge,
    #[error("an object is nested deeper than {MAX_DEPTH} levels")]
    TooDeep,
    #[error("the JSON is broken: {0}")]
    Syntax(String),
    #[error("{0} is missing, repeated or invalid")]
    Field(&'static str),
}

impl From<serde_json::Error> for Malformed {
    /// Gives the place only: serde's messages quote the data, which may be hidden.
    fn from(error: serde_json::Error) -> Self {
        Self::Syntax(format!("unexpected content at line {}, column {}", error.line(), error.column()))
    }
}
