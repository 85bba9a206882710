//! Merges the source's history and the consumer's namespaces into one watch. No I/O.
//!
//! A client's cache is always the source's objects at one revision, seen through one
//! `View`. A source event moves the revision; a `Batch`, built from a list at exactly
//! that revision, moves the view.

use super::Cursor;
use crate::{api::snapshot::Snapshot, rewrite::EventType};

#[derive(Clone, Debug, PartialEq)]
pub enum NamespaceScope {
    Cluster,
    AllNamespaces,
    Namespace(String),
    /// Everything, of a type that may be namespaced or not.
    Unknown,
}

/// What one request may see.
#[derive(Clone, Debug)]
pub struct View {
    /// A digest of both cluster names and the replica's config.
    pub config_digest: u64,
    pub scope: NamespaceScope,
    pub namespaces: Snapshot,
}

impl View {
    pub fn shows(&self, namespace: Option<&str>) -> bool {
        match (&self.scope, namespace) {
            (NamespaceScope::Cluster | NamespaceScope::Unknown, None) => true,
            (NamespaceScope::AllNamespaces | NamespaceScope::Unknown, Some(name)) => {
                self.namespaces.contains(name)
            }
            (NamespaceScope::Namespace(only), Some(name)) => only == name && self.namespaces.contains(name),
            _ => false,
        }
    }

    pub fn shows_the_same(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }

    pub fn with(&self, namespaces: Snapshot) -> Self {
        Self { config_digest: self.config_digest, scope: self.scope.clone(), namespaces }
    }

    pub fn cursor(&self, source: u64) -> Cursor {
        Cursor { source, namespaces: self.namespaces.revision, interim: false, digest: self.digest() }
    }

    /// Depends on the object alone, so every read shows the same version. It resumes a
    /// watch in the object's own namespace, which is all that get-then-watch needs.
    pub fn object_cursor(&self, source: u64, namespace: Option<&str>) -> Cursor {
        let digest =
            self.config_digest.wrapping_add(namespace.map_or(0, |name| self.namespaces.digest_of(name)));
        Cursor { source, namespaces: 0, interim: false, digest }
    }

    /// Whether a client that holds `cursor` sees what this view shows.
    pub fn issued(&self, cursor: Cursor) -> bool {
        // A list across namespaces may start a watch in one of them.
        !cursor.interim
            && [self.digest(), self.config_digest.wrapping_add(self.namespaces.digest())]
                .contains(&cursor.digest)
    }

    /// Covers only the namespaces in scope, so that others can neither show in it nor expire it.
    fn digest(&self) -> u64 {
        self.config_digest.wrapping_add(match &self.scope {
            NamespaceScope::Namespace(name) => self.namespaces.digest_of(name),
            _ => self.namespaces.digest(),
        })
    }
}

/// Where a client stands.
#[derive(Debug)]
pub struct Merge {
    pub view: View,
    pub source: u64,
}

impl Merge {
    pub fn cursor(&self) -> Cursor {
        self.view.cursor(self.source)
    }

    /// Takes a source event or bookmark, shown or not, and gives the cursor after it.
    pub fn advance(&mut self, revision: u64) -> Cursor {
        self.source = self.source.max(revision);
        self.cursor()
    }

    /// Adopts newer namespaces at once if that changes nothing in scope. Otherwise the
    /// client needs the returned batch first.
    pub fn observe<T>(&mut self, namespaces: Snapshot) -> Option<Batch<T>> {
        if namespaces.revision <= self.view.namespaces.revision {
            return None;
        }
        let after = self.view.with(namespaces);
        if after.shows_the_same(&self.view) {
            self.view = after;
            return None;
        }
        Some(Batch {
            cause: Cause::Change { before: self.view.clone(), from: self.cursor() },
            after,
            held: None,
            count: 0,
        })
    }

    /// The batch that takes everything from a client whose workspace has lost the replica.
    pub fn withdraw<T>(&self) -> Batch<T> {
        Batch {
            cause: Cause::Withdrawal { from: self.cursor() },
            after: self.view.clone(),
            held: None,
            count: 0,
        }
    }
}

/// Events made from a list. Only the last one has a cursor that resumes, so a client
/// that is cut off earlier is told to list again.
pub struct Batch<T> {
    cause: Cause,
    after: View,
    /// The latest event, until it is known whether it is the last.
    held: Option<Emit<T>>,
    count: u64,
}

enum Cause {
    Change {
        before: View,
        from: Cursor,
    },
    /// Never resumed, since the cache that it leaves matches no view.
    Withdrawal {
        from: Cursor,
    },
    Initial,
    /// Ended by a bookmark, and never resumed from before it.
    WatchList,
}

pub struct Emit<T> {
    pub kind: EventType,
    pub item: T,
    pub cursor: Cursor,
}

impl<T> Batch<T> {
    pub fn initial(view: View, watch_list: bool) -> Self {
        Self {
            cause: if watch_list { Cause::WatchList } else { Cause::Initial },
            after: view,
            held: None,
            count: 0,
        }
    }

    /// The namespaces whose objects the batch is about.
    pub fn namespaces(&self) -> Vec<String> {
        let before = match &self.cause {
            Cause::Change { before, .. } => Some(before.namespaces.names()),
            _ => None,
        };
        let candidates = before.into_iter().flatten().chain(self.after.namespaces.names());
        let mut changed: Vec<String> =
            candidates.filter(|name| self.effect(Some(name)).is_some()).map(str::to_owned).collect();
        changed.sort();
        changed
    }

    /// Whether the client may already hold a part of the batch.
    pub fn has_begun(&self) -> bool {
        self.count > 1
    }

    /// Takes a listed object, and gives the event that is now known not to be the last.
    pub fn push(&mut self, namespace: Option<&str>, revision: u64, item: T) -> Option<Emit<T>> {
        let kind = self.effect(namespace)?;
        self.count += 1;
        let cursor = match &self.cause {
            Cause::Change { from, .. } | Cause::Withdrawal { from } => {
                Cursor { interim: true, digest: self.count, ..*from }
            }
            Cause::Initial => Cursor { source: revision, namespaces: 0, interim: true, digest: 0 },
            Cause::WatchList => self.after.object_cursor(revision, namespace),
        };
        self.held.replace(Emit { kind, item, cursor })
    }

    /// Ends a batch that was listed at `source`. Gives the new position and the last event.
    pub fn finish(self, source: u64) -> (Merge, Option<Emit<T>>) {
        let merge = Merge { view: self.after, source };
        let last = match self.cause {
            Cause::WatchList | Cause::Withdrawal { .. } => self.held,
            _ => self.held.map(|held| Emit { cursor: merge.cursor(), ..held }),
        };
        (merge, last)
    }

    fn effect(&self, namespace: Option<&str>) -> Option<EventType> {
        let shows = self.after.shows(namespace);
        let (shown, shows) = match &self.cause {
            Cause::Change { before, .. } => (before.shows(namespace), shows),
            Cause::Withdrawal { .. } => (shows, false),
            Cause::Initial | Cause::WatchList => (false, shows),
        };
        match (shown, shows) {
            (false, true) => Some(EventType::Added),
            (true, false) => Some(EventType::Deleted),
            _ => None,
        }
    }
}
