//! What the client of a view's watch holds, and the events that each change calls for. No I/O.

use std::collections::HashSet;

use crate::{
    api::{Status, snapshot::Snapshot},
    digest,
    replica::{
        ViewCursor,
        merge::NamespaceView,
        source::Change,
        view::{
            held::HeldObjects,
            projection::{Projection, Shown},
        },
    },
    rewrite::{EventType, Malformed},
};

const MAX_OWN_OBJECTS: usize = 1_000_000;

pub struct WatchState {
    pub view: NamespaceView,
    /// The source's revision, and its objects at that revision that the view may show.
    pub source: u64,
    pub objects: HeldObjects,
    /// As in `ViewCursor::own`.
    pub own: Option<[u64; 2]>,
    /// For each of those two revisions, a hash of the key of each own object.
    own_keys: [HashSet<u64>; 2],
}

/// An event for a replica.
pub struct ViewEvent {
    pub kind: EventType,
    pub shown: Shown,
    pub namespace: Option<String>,
    /// Whether the consumer may no longer see the object's data.
    pub is_tombstone: bool,
}

/// Namespaces of the consumer, each with the event that all its objects get.
pub type NamespaceEvents = Vec<(Option<String>, EventType)>;

impl WatchState {
    pub fn new(view: NamespaceView, source: u64, objects: HeldObjects) -> Self {
        Self { view, source, objects, own: None, own_keys: Default::default() }
    }

    pub fn cursor(&self) -> ViewCursor {
        ViewCursor { cursor: self.view.cursor(self.source), own: self.own }
    }

    pub fn shown_namespaces(&self, kind: EventType) -> NamespaceEvents {
        self.view.shown_namespaces().into_iter().map(|name| (name.map(str::to_owned), kind)).collect()
    }

    /// Adopts a newer snapshot of the consumer's namespaces, and returns those in scope that have come or gone.
    pub fn observe(&mut self, namespaces: Snapshot) -> NamespaceEvents {
        if namespaces.revision <= self.view.namespaces.revision {
            return Vec::new();
        }
        let after = self.view.with(namespaces);
        let before = std::mem::replace(&mut self.view, after);
        let only_in = |view: &NamespaceView, other: &NamespaceView, kind| -> NamespaceEvents {
            let names = view.shown_namespaces().into_iter().filter(|name| !other.shows(*name));
            names.map(|name| (name.map(str::to_owned), kind)).collect()
        };
        match before.has_same_digest(&self.view) {
            true => Vec::new(),
            false => [
                only_in(&before, &self.view, EventType::Deleted),
                only_in(&self.view, &before, EventType::Added),
            ]
            .concat(),
        }
    }

    /// An event for each replica that shows in `namespace` while the consumer has it.
    pub fn all_in(
        &self,
        projection: &Projection,
        namespace: Option<&str>,
        kind: EventType,
    ) -> Result<Vec<ViewEvent>, Malformed> {
        let sources = projection.source_namespaces().into_iter().chain([namespace.unwrap_or_default()]);
        let mut events = Vec::new();
        for object in self.objects.by_name(sources) {
            let shown = self.find(projection, namespace, object.name())?;
            let is_tombstone = kind == EventType::Deleted;
            events.extend(
                shown.map(|shown| ViewEvent { is_tombstone, ..ViewEvent::new(kind, shown, namespace) }),
            );
        }
        Ok(events)
    }

    /// Applies an event or a bookmark of the source.
    pub fn apply(&mut self, projection: &Projection, change: &Change) -> Result<Vec<ViewEvent>, Status> {
        self.source = self.source.max(change.revision);
        let Some(object) = &change.object else { return Ok(Vec::new()) };
        let (stored_in, name) = (object.namespace(), object.name());
        let is_held = change.kind != EventType::Deleted && projection.may_show(object, &self.view.scope)?;
        if !is_held && self.objects.get(stored_in, name).is_none() {
            return Ok(Vec::new());
        }
        let view = self.view.clone();
        let namespaces = match stored_in.is_some_and(|it| projection.source_namespaces().contains(it)) {
            true => view.shown_namespaces(),
            false => view.shows(stored_in).then_some(stored_in).into_iter().collect(),
        };
        let before: Vec<_> =
            namespaces.iter().map(|it| self.find(projection, *it, name)).collect::<Result<_, _>>()?;
        match is_held {
            true => self.objects.insert(object.clone())?,
            false => self.objects.remove(stored_in, name),
        }
        let mut events = Vec::new();
        for (namespace, before) in namespaces.into_iter().zip(before) {
            let event = |kind, shown| ViewEvent::new(kind, shown, namespace);
            match (before, self.find(projection, namespace, name)?) {
                // A change to a field that `keep` leaves out must not show as an event.
                (Some(before), Some(after)) if projection.looks_the_same(&before, &after)? => {}
                (Some(before), Some(after)) if projection.is_same_object(&before, &after) => {
                    events.push(event(EventType::Modified, after));
                }
                (before, after) => {
                    events.extend(before.map(|shown| event(EventType::Deleted, shown)));
                    events.extend(after.map(|shown| event(EventType::Added, shown)));
                }
            }
        }
        Ok(events)
    }

    /// Records whether an own object exists, as the watch with this index in `own` sees it. Returns the event
    /// for the replica that this hides or brings back.
    pub fn apply_own(
        &mut self,
        projection: &Projection,
        index: usize,
        (namespace, name): (Option<&str>, &str),
        exists: bool,
    ) -> Result<Option<ViewEvent>, Status> {
        let find = |state: &Self| match state.view.shows(namespace) {
            true => state.find(projection, namespace, name),
            false => Ok(None),
        };
        let (before, keys) = (find(self)?, &mut self.own_keys[index]);
        _ = if exists { keys.insert(hash(namespace, name)) } else { keys.remove(&hash(namespace, name)) };
        if keys.len() > MAX_OWN_OBJECTS {
            return Err(Status::unavailable(format!(
                "a watch of a merged type holds at most {MAX_OWN_OBJECTS} own objects"
            )));
        }
        Ok(match (before, find(self)?) {
            (Some(shown), None) => Some(ViewEvent::new(EventType::Deleted, shown, namespace)),
            (None, Some(shown)) => Some(ViewEvent::new(EventType::Added, shown, namespace)),
            _ => None,
        })
    }

    pub fn has_own_objects(&self) -> bool {
        self.own_keys.iter().any(|keys| !keys.is_empty())
    }

    fn find(
        &self,
        projection: &Projection,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<Shown>, Malformed> {
        let shown = projection.find(namespace, |from| self.objects.get(from.or(namespace), name))?;
        let is_own = |keys: &HashSet<u64>| !keys.is_empty() && keys.contains(&hash(namespace, name));
        Ok(shown.filter(|_| !self.own_keys.iter().any(is_own)))
    }
}

impl ViewEvent {
    fn new(kind: EventType, shown: Shown, namespace: Option<&str>) -> Self {
        Self { kind, shown, namespace: namespace.map(str::to_owned), is_tombstone: false }
    }
}

pub fn hash(namespace: Option<&str>, name: &str) -> u64 {
    digest::short([namespace.unwrap_or_default(), name])
}
