//! Merges the source's events and the changes to the consumer's namespaces into one watch. No I/O.
//!
//! A client's cache always holds the source's objects at one revision, filtered by one `NamespaceView`. A source event
//! advances the revision. A `Batch`, built from a list at exactly that revision, changes the view.

use super::{Cursor, page::namespace_order};
use crate::{api::snapshot::Snapshot, rewrite::EventType};

/// The namespaces that a request addresses.
#[derive(Clone, Debug, PartialEq)]
pub enum NamespaceScope {
    Cluster,
    AllNamespaces,
    Namespace(String),
    /// All objects of a type that is not known to be namespaced or cluster-scoped.
    Unknown,
}

/// The filter for one request: the objects in its scope whose namespace exists in the consumer's workspace.
#[derive(Clone, Debug)]
pub struct NamespaceView {
    /// A digest of both cluster names and the replica's config.
    pub config_digest: u64,
    pub scope: NamespaceScope,
    pub namespaces: Snapshot,
}

impl NamespaceView {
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

    /// The namespaces for which `shows` is true, in the order of a list. `None` is the cluster scope.
    pub fn shown_namespaces(&self) -> Vec<Option<&str>> {
        let mut names: Vec<_> = match &self.scope {
            NamespaceScope::Cluster => vec![None],
            NamespaceScope::Namespace(name) => vec![Some(name.as_str())],
            _ => self.namespaces.names().map(Some).collect(),
        };
        names.retain(|name| self.shows(*name));
        names.sort_unstable_by(|a, b| namespace_order(a.unwrap_or_default(), b.unwrap_or_default()));
        names
    }

    pub fn has_same_digest(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }

    pub fn with(&self, namespaces: Snapshot) -> Self {
        Self { config_digest: self.config_digest, scope: self.scope.clone(), namespaces }
    }

    pub fn cursor(&self, source: u64) -> Cursor {
        Cursor { source, namespaces: self.namespaces.revision, interim: false, digest: self.digest() }
    }

    /// Returns the resourceVersion of a single object. It does not depend on other namespaces, so every read
    /// shows the same version. It can resume a watch in the object's own namespace, which is what a client
    /// needs that gets an object and then watches it.
    pub fn object_cursor(&self, source: u64, namespace: Option<&str>) -> Cursor {
        let digest =
            self.config_digest.wrapping_add(namespace.map_or(0, |name| self.namespaces.digest_of(name)));
        Cursor { source, namespaces: 0, interim: false, digest }
    }

    /// Whether `cursor` came from a view with the same config and namespaces as this one, so that a watch can
    /// resume from it.
    pub fn can_resume(&self, cursor: Cursor) -> bool {
        // The second digest is that of a list of all namespaces, whose cursor may start a watch in just one
        // of them.
        !cursor.interim
            && [self.digest(), self.config_digest.wrapping_add(self.namespaces.digest())]
                .contains(&cursor.digest)
    }

    /// Returns the digest for cursors. It covers only the namespaces in scope, so that a cursor reveals
    /// nothing about the others, and a change to them does not invalidate it.
    fn digest(&self) -> u64 {
        self.config_digest.wrapping_add(match &self.scope {
            NamespaceScope::Namespace(name) => self.namespaces.digest_of(name),
            _ => self.namespaces.digest(),
        })
    }
}

/// A watch's position: the view and the source revision that the client's cache reflects.
#[derive(Debug)]
pub struct Merge {
    pub view: NamespaceView,
    pub source: u64,
}

impl Merge {
    pub fn cursor(&self) -> Cursor {
        self.view.cursor(self.source)
    }

    /// Advances to the revision of a source event or bookmark, whether or not the client gets it. Returns the
    /// new cursor.
    pub fn advance(&mut self, revision: u64) -> Cursor {
        self.source = self.source.max(revision);
        self.cursor()
    }

    /// Handles a new snapshot of the consumer's namespaces. If nothing in scope changed, it is adopted at
    /// once. Otherwise this returns the batch of events that the client must get first.
    pub fn observe<T>(&mut self, namespaces: Snapshot) -> Option<Batch<T>> {
        if namespaces.revision <= self.view.namespaces.revision {
            return None;
        }
        let after = self.view.with(namespaces);
        if after.has_same_digest(&self.view) {
            self.view = after;
            return None;
        }
        Some(Batch {
            cause: Cause::Change { before: self.view.clone(), from: self.cursor() },
            after,
            pending: None,
            count: 0,
        })
    }

    /// Returns the batch that deletes every object, for a client whose workspace no longer has the replica.
    pub fn delete_all<T>(&self) -> Batch<T> {
        Batch {
            cause: Cause::Withdrawal { from: self.cursor() },
            after: self.view.clone(),
            pending: None,
            count: 0,
        }
    }
}

/// A run of ADDED and DELETED events that are generated from a list. A watch cannot resume in the middle of
/// one, so a client that disconnects there has to list again.
pub struct Batch<T> {
    cause: Cause,
    after: NamespaceView,
    /// The latest event. It is held back until it is known whether it is the last, which gets a different
    /// cursor.
    pending: Option<BatchEvent<T>>,
    count: u64,
}

enum Cause {
    /// Namespaces in scope were added or removed.
    Change { before: NamespaceView, from: Cursor },
    /// The workspace lost the replica. No watch can resume afterwards, since no view matches the client's
    /// empty cache.
    Withdrawal { from: Cursor },
    /// The initial events of a watch that has no resourceVersion.
    Initial,
    /// The initial events of a WatchList. A bookmark ends them, and clients resume only from that bookmark
    /// onwards.
    WatchList,
}

/// An event to send to the client.
pub struct BatchEvent<T> {
    pub kind: EventType,
    pub item: T,
    pub cursor: Cursor,
}

impl<T> Batch<T> {
    pub fn initial(view: NamespaceView, watch_list: bool) -> Self {
        Self {
            cause: if watch_list { Cause::WatchList } else { Cause::Initial },
            after: view,
            pending: None,
            count: 0,
        }
    }

    /// Returns the namespaces whose objects the batch adds or deletes, sorted.
    pub fn namespaces(&self) -> Vec<String> {
        let before = match &self.cause {
            Cause::Change { before, .. } => Some(before.namespaces.names()),
            _ => None,
        };
        let candidates = before.into_iter().flatten().chain(self.after.namespaces.names());
        let mut changed: Vec<String> =
            candidates.filter(|name| self.event_type(Some(name)).is_some()).map(str::to_owned).collect();
        changed.sort();
        changed
    }

    /// Whether the objects of this namespace get events.
    pub fn affects(&self, namespace: Option<&str>) -> bool {
        self.event_type(namespace).is_some()
    }

    /// Whether any event of the batch has been released to the client.
    pub fn has_sent_events(&self) -> bool {
        self.count > 1
    }

    /// Adds a listed object, if the batch affects it. Returns the previous event, which is now known not to
    /// be the last.
    pub fn push(&mut self, namespace: Option<&str>, revision: u64, item: T) -> Option<BatchEvent<T>> {
        let kind = self.event_type(namespace)?;
        self.count += 1;
        let cursor = match &self.cause {
            Cause::Change { from, .. } | Cause::Withdrawal { from } => {
                Cursor { interim: true, digest: self.count, ..*from }
            }
            Cause::Initial => Cursor { source: revision, namespaces: 0, interim: true, digest: 0 },
            Cause::WatchList => self.after.object_cursor(revision, namespace),
        };
        self.pending.replace(BatchEvent { kind, item, cursor })
    }

    /// Ends a batch whose list was at revision `source`. Returns the watch's new position and the last event.
    pub fn finish(self, source: u64) -> (Merge, Option<BatchEvent<T>>) {
        let merge = Merge { view: self.after, source };
        let last = match self.cause {
            Cause::WatchList | Cause::Withdrawal { .. } => self.pending,
            _ => self.pending.map(|pending| BatchEvent { cursor: merge.cursor(), ..pending }),
        };
        (merge, last)
    }

    fn event_type(&self, namespace: Option<&str>) -> Option<EventType> {
        let shows = self.after.shows(namespace);
        let (was_visible, is_visible) = match &self.cause {
            Cause::Change { before, .. } => (before.shows(namespace), shows),
            Cause::Withdrawal { .. } => (shows, false),
            Cause::Initial | Cause::WatchList => (false, shows),
        };
        match (was_visible, is_visible) {
            (false, true) => Some(EventType::Added),
            (true, false) => Some(EventType::Deleted),
            _ => None,
        }
    }
}
