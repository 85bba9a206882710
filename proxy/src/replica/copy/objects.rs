//! The objects of one copy, at one revision. No I/O.

use std::{collections::HashMap, sync::Arc};

use crate::{
    api::snapshot::Snapshot,
    replica::source::{Change, SourceObject},
    rewrite::EventType,
};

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
}

#[derive(Default)]
struct Namespace {
    objects: Sorted,
    changed_at: u64,
}

impl Objects {
    /// Records that the objects that were inserted are a complete list at `revision`.
    pub fn finish_list(&mut self, revision: u64) {
        (self.revision, self.listed_at) = (revision, revision);
    }

    pub fn apply(&mut self, change: &Change) {
        self.revision = self.revision.max(change.revision);
        match &change.object {
            Some(object) if change.kind == EventType::Deleted => self.remove(object),
            Some(object) => self.insert(object.clone()),
            None => {}
        }
    }

    pub fn insert(&mut self, object: Arc<SourceObject>) {
        let namespace = self.namespaces.entry(object.namespace().unwrap_or_default().into()).or_default();
        namespace.changed_at = self.revision;
        self.bytes += object.memory();
        let objects = Arc::make_mut(&mut namespace.objects);
        match position(objects, object.name()) {
            Ok(index) => self.bytes -= std::mem::replace(&mut objects[index], object).memory(),
            Err(index) => {
                objects.insert(index, object);
                self.count += 1;
            }
        }
    }

    fn remove(&mut self, object: &SourceObject) {
        let key = object.namespace().unwrap_or_default();
        let Some(namespace) = self.namespaces.get_mut(key) else { return };
        let Ok(index) = position(&namespace.objects, object.name()) else { return };
        self.bytes -= Arc::make_mut(&mut namespace.objects).remove(index).memory();
        (self.count, namespace.changed_at) = (self.count - 1, self.revision);
        if namespace.objects.is_empty() {
            self.namespaces.remove(key);
            self.emptied_at = self.revision;
        }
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
        // A server sorts by `<namespace>/<name>`, so `a-b` comes before `a`.
        found.sort_unstable_by(|(a, _), (b, _)| a.bytes().chain([b'/']).cmp(b.bytes().chain([b'/'])));
        found.into_iter().map(|(_, namespace)| namespace.objects.clone()).collect()
    }

    /// Like `within`, at a cost that follows the smaller of the two sets of namespaces.
    pub fn visible_to(&self, consumer: &Snapshot) -> Vec<Sorted> {
        match consumer.names().len() < self.namespaces.len() {
            true => self.within(consumer.names()),
            false => {
                self.within(self.namespaces.keys().map(AsRef::as_ref).filter(|it| consumer.contains(it)))
            }
        }
    }
}

pub fn position(objects: &[Arc<SourceObject>], name: &str) -> Result<usize, usize> {
    objects.binary_search_by(|object| object.name().cmp(name))
}
