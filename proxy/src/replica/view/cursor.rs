//! Finds the state that a client of a view had at the resourceVersion that it sends.

use super::ViewRead;
use crate::{
    api::Status,
    replica::{ViewCursor, merge::NamespaceView, read::cannot_resume},
};

impl ViewRead {
    /// The cursor, and the consumer's namespaces at that time. Fails with 410 if they cannot be reconstructed.
    pub(super) async fn state_at(&mut self, version: &str) -> Result<(ViewCursor, NamespaceView), Status> {
        let at = ViewCursor::parse(version).ok_or_else(|| match self.own {
            Some(_) => cannot_resume("it is an own object's, and says nothing of the replicas"),
            None => cannot_resume("vwproxy did not issue it"),
        })?;
        Ok((at, self.source.view_at(&at.cursor.to_string()).await?.0))
    }
}

/// The 410 for a cursor that has revisions of own objects although the consumer lacks the type, or the reverse.
pub fn own_objects_differ() -> Status {
    cannot_resume("it does not cover the workspace's own objects as they are served now")
}
