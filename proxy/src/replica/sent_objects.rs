//! Cursors for a source that keeps no history. No I/O.
//!
//! Such a source cannot say what has changed since a revision, so the cursor is a digest of
//! the objects that the client holds. A watch resumes if a fresh list has the same ones.

use std::collections::HashMap;

use super::Cursor;
use crate::{
    digest,
    rewrite::{EventType, Item, Malformed},
};

const MAX_OBJECTS: usize = 1_000_000;

/// One version of one object.
#[derive(Clone, Copy)]
pub struct Entry {
    key: u64,
    pub revision: u64,
}

impl Entry {
    pub fn of(item: &Item<'_>) -> Result<Self, Malformed> {
        let key = digest::short([item.namespace()?.unwrap_or_default().as_bytes(), item.name()?.as_bytes()]);
        Ok(Self { key, revision: item.revision()? })
    }

    fn hash(self) -> u64 {
        digest::short([self.key.to_be_bytes(), self.revision.to_be_bytes()])
    }
}

/// The cursor of a set of objects.
pub struct ObjectSetDigest(Cursor);

impl ObjectSetDigest {
    pub fn new(config_digest: u64) -> Self {
        // Never the cursor of a source with a history, whose revisions mean something else.
        Self(Cursor {
            source: 1,
            namespaces: 1,
            interim: false,
            digest: digest::short([config_digest.to_be_bytes()]),
        })
    }

    pub fn add(&mut self, entry: Entry) {
        self.0.source = self.0.source.max(entry.revision);
        self.0.digest = self.0.digest.wrapping_add(entry.hash());
    }

    pub fn cursor(&self) -> Cursor {
        self.0
    }
}

/// What one client holds.
pub struct SentObjects {
    digest_of_set: ObjectSetDigest,
    revisions: HashMap<u64, u64>,
}

impl SentObjects {
    pub fn new(config_digest: u64) -> Self {
        Self { digest_of_set: ObjectSetDigest::new(config_digest), revisions: HashMap::new() }
    }

    pub fn cursor(&self) -> Cursor {
        self.digest_of_set.cursor()
    }

    pub fn is_full(&self) -> bool {
        self.revisions.len() > MAX_OBJECTS
    }

    /// Goes on from `cursor`, if its client holds exactly what has been recorded.
    pub fn resume(&mut self, cursor: Cursor) -> bool {
        let is_same = !cursor.interim && cursor.digest == self.cursor().digest;
        if is_same {
            self.digest_of_set = ObjectSetDigest(cursor);
        }
        is_same
    }

    /// Takes word that an object is to be seen or not, and gives the event for the client.
    /// The source replays what the client has, and older versions of it.
    pub fn record(&mut self, entry: Entry, is_seen: bool) -> Option<EventType> {
        let held = self.revisions.get(&entry.key).copied();
        let kind = match held {
            None if is_seen => EventType::Added,
            Some(held) if is_seen && entry.revision > held => EventType::Modified,
            Some(held) if !is_seen && entry.revision >= held => EventType::Deleted,
            _ => return None,
        };
        if let Some(revision) = self.revisions.remove(&entry.key) {
            self.digest_of_set.0.digest =
                self.digest_of_set.0.digest.wrapping_sub(Entry { revision, ..entry }.hash());
        }
        if is_seen {
            self.revisions.insert(entry.key, entry.revision);
            self.digest_of_set.add(entry);
        }
        // Counts events, so that cursors grow where the source's versions do not.
        self.digest_of_set.0.namespaces = self.digest_of_set.0.namespaces.saturating_add(1);
        Some(kind)
    }
}
