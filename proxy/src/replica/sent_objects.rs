//! Cursors for a source that keeps no history. No I/O.
//!
//! Such a source cannot say what has changed since a revision, so the cursor is a digest of the objects that
//! the client has. A watch can resume if a fresh list has the same digest.

use std::collections::HashMap;

use super::Cursor;
use crate::{
    digest,
    rewrite::{EventType, Item, Malformed},
};

const MAX_OBJECTS: usize = 1_000_000;

/// Identifies one version of one object, by a hash of its namespace and name, and by its revision.
#[derive(Clone, Copy)]
pub struct ObjectVersion {
    key: u64,
    pub revision: u64,
}

impl ObjectVersion {
    pub fn of(item: &Item<'_>) -> Result<Self, Malformed> {
        let key = digest::short([item.namespace()?.unwrap_or_default().as_bytes(), item.name()?.as_bytes()]);
        Ok(Self { key, revision: item.revision()? })
    }

    fn hash(self) -> u64 {
        digest::short([self.key.to_be_bytes(), self.revision.to_be_bytes()])
    }
}

/// Computes the cursor of a set of objects.
pub struct ObjectSetDigest(Cursor);

impl ObjectSetDigest {
    pub fn new(config_digest: u64) -> Self {
        // The config digest is hashed again, so that this never equals a cursor of a source with history,
        // whose fields mean something else.
        Self(Cursor {
            source: 1,
            namespaces: 1,
            interim: false,
            digest: digest::short([config_digest.to_be_bytes()]),
        })
    }

    pub fn add(&mut self, entry: ObjectVersion) {
        self.0.source = self.0.source.max(entry.revision);
        self.0.digest = self.0.digest.wrapping_add(entry.hash());
    }

    pub fn cursor(&self) -> Cursor {
        self.0
    }
}

/// The objects that one watch's client has, each with its revision.
pub struct SentObjects {
    set_digest: ObjectSetDigest,
    revisions: HashMap<u64, u64>,
}

impl SentObjects {
    pub fn new(config_digest: u64) -> Self {
        Self { set_digest: ObjectSetDigest::new(config_digest), revisions: HashMap::new() }
    }

    pub fn cursor(&self) -> Cursor {
        self.set_digest.cursor()
    }

    pub fn is_full(&self) -> bool {
        self.revisions.len() > MAX_OBJECTS
    }

    /// Continues from `cursor` if its digest matches the recorded objects, and returns whether it does.
    pub fn resume(&mut self, cursor: Cursor) -> bool {
        let is_same = !cursor.interim && cursor.digest == self.cursor().digest;
        if is_same {
            self.set_digest = ObjectSetDigest(cursor);
        }
        is_same
    }

    /// Records a version of an object and whether the client should see it. Returns the event to send, or
    /// `None` if the client is up to date: the source replays versions that the client has, and older ones.
    pub fn record(&mut self, entry: ObjectVersion, is_visible: bool) -> Option<EventType> {
        let sent = self.revisions.get(&entry.key).copied();
        let kind = match sent {
            None if is_visible => EventType::Added,
            Some(sent) if is_visible && entry.revision > sent => EventType::Modified,
            Some(sent) if !is_visible && entry.revision >= sent => EventType::Deleted,
            _ => return None,
        };
        if let Some(revision) = self.revisions.remove(&entry.key) {
            self.set_digest.0.digest =
                self.set_digest.0.digest.wrapping_sub(ObjectVersion { revision, ..entry }.hash());
        }
        if is_visible {
            self.revisions.insert(entry.key, entry.revision);
            self.set_digest.add(entry);
        }
        // The `namespaces` field counts events here, so that cursors grow even when the source's revisions do
        // not.
        self.set_digest.0.namespaces = self.set_digest.0.namespaces.saturating_add(1);
        Some(kind)
    }
}
