//! The objects of one copy, at one revision. No I/O.

use std::{collections::HashMap, ops::RangeInclusive, sync::Arc};

use super::changes::{Changes, Undo};
use crate::{
    api::snapshot::Snapshot,
    replica::{
        page::namespace_order,
        source::{Change, SourceObject},
    },
    rewrite::EventType,
};

/// A copy's latest changes take an eighth of its size at most, or else this much.
const MIN_CHANGES_BYTES: usize = 64 << 10;

/// One namespace's objects, sorted by name. A list keeps the `Arc`, so later events do not change it.
pub type Sorted = Arc<Vec<Arc<SourceObject>>>;

#[derive(Default)]
pub struct Objects {
    /// Cluster-scoped objects are in the namespace "". No entry is empty.
    namespaces: HashMap<Box<str>, Namespace>,
    pub revision: u64,
    /// The revision of the list that the copy began with.
    listed_at: u64,
    /// The revision at which a namespace last lost its last object.
    emptied_at: u64,
    pub count: usize,
    pub bytes: usize,
    changes: Changes,
}

#[derive(Default)]
struct Namespace {
    objects: Sorted,
    changed_at: u64,
}

impl Objects {
    /// Records that the objects that were inserted are a complete list at `revision`.
    pub fn finish_list(&mut self, revision: u64) {
        (self.revision, self.listed_at, self.changes) = (revision, revision, Changes::since(revision));
    }

    pub fn memory(&self) -> usize {
        self.bytes + self.changes.bytes
    }

    pub fn apply(&mut self, change: &Change) {
        self.revision = self.revision.max(change.revision);
        let Some(object) = &change.object else { return };
        let previous = match change.kind {
            EventType::Deleted => self.remove(object),
            _ => self.insert(object.clone()),
        };
        let undo = previous.map_or_else(|| Undo::Remove(object.clone()), Undo::Restore);
        self.changes.push(self.revision, undo, (self.bytes / 8).max(MIN_CHANGES_BYTES));
    }

    /// Returns the object that it replaces.
    pub fn insert(&mut self, object: Arc<SourceObject>) -> Option<Arc<SourceObject>> {
        let namespace = self.namespaces.entry(object.namespace().unwrap_or_default().into()).or_default();
        namespace.changed_at = self.revision;
        self.bytes += object.memory();
        let previous = put(&mut namespace.objects, object);
        match &previous {
            Some(previous) => self.bytes -= previous.memory(),
            None => self.count += 1,
        }
        previous
    }

    fn remove(&mut self, object: &SourceObject) -> Option<Arc<SourceObject>> {
        let key = object.namespace().unwrap_or_default();
        let namespace = self.namespaces.get_mut(key)?;
        let removed = take(&mut namespace.objects, object.name())?;
        self.bytes -= removed.memory();
        (self.count, namespace.changed_at) = (self.count - 1, self.revision);
        if namespace.objects.is_empty() {
            self.namespaces.remove(key);
            self.emptied_at = self.revision;
        }
        Some(removed)
    }

    /// The revisions that `at` accepts.
    pub fn known_revisions(&self) -> RangeInclusive<u64> {
        self.changes.since..=self.revision
    }

    /// Takes the `present` objects of the namespaces that are `wanted` back to their state at `revision`.
    pub fn at(
        &self,
        revision: u64,
        present: Vec<Sorted>,
        wanted: impl Fn(Option<&str>) -> bool,
    ) -> Option<Vec<Sorted>> {
        self.known_revisions().contains(&revision).then_some(())?;
        let mut namespaces: HashMap<_, _> =
            present.iter().map(|it| (it[0].namespace(), it.clone())).collect();
        for undo in self.changes.after(revision).filter(|undo| wanted(undo.object().namespace())) {
            let objects = namespaces.entry(undo.object().namespace()).or_default();
            match undo {
                Undo::Restore(object) => put(objects, object.clone()),
                Undo::Remove(object) => take(objects, object.name()),
            };
        }
        let mut past: Vec<_> = namespaces.into_iter().collect();
        past.sort_unstable_by(|(a, _), (b, _)| namespace_order(a.unwrap_or_default(), b.unwrap_or_default()));
        Some(past.into_iter().map(|(_, objects)| objects).collect())
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&Arc<SourceObject>> {
        let objects = &self.namespaces.get(namespace)?.objects;
        position(objects, name).ok().map(|index| &objects[index])
    }

    /// The number of objects with this namespace and name. `None` stands for any.
    pub fn count_of(&self, namespace: Option<&str>, name: Option<&str>) -> usize {
        match (namespace, name) {
            (None, None) => self.count,
            (Some(namespace), None) => self.namespaces.get(namespace).map_or(0, |it| it.objects.len()),
            (Some(namespace), Some(name)) => self.get(namespace, name).iter().len(),
            (None, Some(name)) => self.namespaces.keys().filter_map(|it| self.get(it, name)).count(),
        }
    }

    /// Whether the namespace had the same objects at `revision` as it has now.
    pub fn was_the_same_at(&self, namespace: &str, revision: u64) -> bool {
        let changed_at = self.namespaces.get(namespace).map_or(self.emptied_at, |it| it.changed_at);
        (changed_at.max(self.listed_at)..=self.revision).contains(&revision)
    }

    /// The objects of these namespaces, in the order of a server's list.
    pub fn within<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Vec<Sorted> {
        let mut found: Vec<_> =
            names.into_iter().filter_map(|name| self.namespaces.get_key_value(name)).collect();
        found.sort_unstable_by(|(a, _), (b, _)| namespace_order(a, b));
        found.into_iter().map(|(_, namespace)| namespace.objects.clone()).collect()
    }

    /// Like `within`, at a cost that follows the smaller of the two sets of namespaces.
    pub fn visible_to(&self, consumer: &Snapshot) -> Vec<Sorted> {
        match consumer.names().len() < self.namespaces.len() {
            true => self.within(consumer.names()),
            false => self.matching(|name| consumer.contains(name)),
        }
    }

    /// Like `within`, for the namespaces that are `wanted`.
    pub fn matching(&self, wanted: impl Fn(&str) -> bool) -> Vec<Sorted> {
        self.within(self.namespaces.keys().map(AsRef::as_ref).filter(|name| wanted(name)))
    }
}

/// Returns the object that it replaces.
fn put(objects: &mut Sorted, object: Arc<SourceObject>) -> Option<Arc<SourceObject>> {
    let objects = Arc::make_mut(objects);
    match position(objects, object.name()) {
        Ok(index) => Some(std::mem::replace(&mut objects[index], object)),
        Err(index) => {
            objects.insert(index, object);
            None
        }
    }
}

fn take(objects: &mut Sorted, name: &str) -> Option<Arc<SourceObject>> {
    let index = position(objects, name).ok()?;
    Some(Arc::make_mut(objects).remove(index))
}

pub fn position(objects: &[Arc<SourceObject>], name: &str) -> Result<usize, usize> {
    objects.binary_search_by(|object| object.name().cmp(name))
}
