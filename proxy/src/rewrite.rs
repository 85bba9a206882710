//! Rewrites JSON bodies as they stream, with no I/O.
//!
//! `split` cuts a body into complete objects. Only an object's `metadata` is then rebuilt. All its other
//! bytes are copied.

mod ages;
mod bookkeeping;
mod columns;
mod endpoints;
mod event;
mod fields;
mod keep;
mod list;
mod object;
mod pruned;
mod scan;
mod split;
mod write;

pub use ages::AgeColumns;
pub use bookkeeping::is_tracking_label;
pub use columns::Columns;
pub use endpoints::{Endpoints, written_shard_urls};
pub use event::{Event, EventType, EventWriter, Table};
pub use fields::Fields;
pub use keep::Keep;
pub use list::{ListMeta, ListWriter};
pub use object::{Edit, Form, Gaps, Item, Template, TypeMeta, parse_revision};
pub use pruned::pruned;
pub use split::{ListPart, ListSplitter, Split, WatchSplitter};

/// The largest object that is read. Kubernetes accepts 3 MiB, and JSON escapes can make that six times as
/// long.
pub const MAX_OBJECT_BYTES: usize = 32 << 20;
/// The deepest nesting that is read. Kubernetes accepts 10,000 levels.
pub const MAX_DEPTH: usize = 16_384;

/// Why a body from upstream cannot be read.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("the body ends in the middle of its JSON")]
    Truncated,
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
    /// Keeps only the position. serde's own message quotes the data, which the caller may not be allowed to
    /// see.
    fn from(error: serde_json::Error) -> Self {
        Self::Syntax(format!("unexpected content at line {}, column {}", error.line(), error.column()))
    }
}
