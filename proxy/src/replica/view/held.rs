//! The source's objects that one read of a view keeps in memory. No I/O.
//!
//! A watch has to know what its client holds, and what shows when that goes away. A list needs the objects of
//! `fromNamespace` again for each namespace. Reads that hold the same object share it, with each other and with a copy.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use dashmap::DashMap;

use crate::{
    api::Status,
    config::LiveLimits,
    replica::{
        Replica,
        copy::{Memory, Reservation},
        source::SourceObject,
    },
};

/// A pointer, and the spare room in its vector.
const POINTER_BYTES: usize = 16;
const PARTS_BEFORE_SWEEP: usize = 10_000;

/// The objects that all reads hold, which may take `limits.viewMegabytes` together.
pub struct Pool {
    /// By revision and size. Objects of different sources or formats can have the same, and are then not shared.
    objects: DashMap<(u64, usize), Weak<Held>>,
    memory: Arc<Memory>,
    /// The part of it for each provider's Shares, by the name of its logical cluster.
    parts: DashMap<String, Weak<Memory>>,
}

struct Held {
    object: Arc<SourceObject>,
    pool: Arc<Pool>,
    _reservation: Reservation,
}

pub struct HeldObjects {
    pool: Arc<Pool>,
    memory: Arc<Memory>,
    /// Sorted by name. Cluster-scoped objects are in the namespace "".
    namespaces: HashMap<Box<str>, Vec<Arc<Held>>>,
    count: usize,
    pointers: Reservation,
}

impl Pool {
    pub fn new(limits: LiveLimits) -> Arc<Self> {
        Arc::new(Self {
            objects: DashMap::new(),
            parts: DashMap::new(),
            memory: Arc::new(Memory::new(limits, |it| it.view_megabytes)),
        })
    }

    fn memory_for(&self, replica: &Replica) -> Arc<Memory> {
        let Some(share) = &replica.spec.share else { return self.memory.clone() };
        if self.parts.len() > PARTS_BEFORE_SWEEP {
            self.parts.retain(|_, part| part.strong_count() > 0);
        }
        let mut entry = self.parts.entry(share.cluster.clone()).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let part = self.memory.for_provider();
            *entry = Arc::downgrade(&part);
            part
        })
    }

    fn hold(self: &Arc<Self>, object: Arc<SourceObject>, memory: &Arc<Memory>) -> Result<Arc<Held>, Status> {
        let key = key_of(&object);
        let known = self.objects.get(&key).and_then(|held| held.upgrade());
        let is_same = |held: &Arc<Held>| {
            Arc::ptr_eq(&held.object, &object)
                || held.object.template.as_bytes() == object.template.as_bytes()
        };
        if let Some(held) = known.filter(is_same) {
            return Ok(held);
        }
        let mut reservation = memory.reservation();
        reservation.resize(object.memory()).map_err(|_| too_large())?;
        let held = Arc::new(Held { object, pool: self.clone(), _reservation: reservation });
        self.objects.insert(key, Arc::downgrade(&held));
        Ok(held)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.pool.objects.remove_if(&key_of(&self.object), |_, held| held.strong_count() == 0);
    }
}

impl HeldObjects {
    /// `replica` is one of those whose objects are held.
    pub fn new(pool: &Arc<Pool>, replica: Option<&Arc<Replica>>) -> Self {
        let memory = replica.map_or_else(|| pool.memory.clone(), |replica| pool.memory_for(replica));
        Self {
            pool: pool.clone(),
            namespaces: HashMap::new(),
            count: 0,
            pointers: memory.reservation(),
            memory,
        }
    }

    pub fn get(&self, namespace: Option<&str>, name: &str) -> Option<&Arc<SourceObject>> {
        let objects = self.namespaces.get(namespace.unwrap_or_default())?;
        position(objects, name).ok().map(|index| &objects[index].object)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<SourceObject>> {
        self.namespaces.values().flatten().map(|held| &held.object)
    }

    /// One object for each name that these namespaces have, sorted by name.
    pub fn by_name<'a>(&self, namespaces: impl IntoIterator<Item = &'a str>) -> Vec<Arc<SourceObject>> {
        let held = namespaces.into_iter().filter_map(|name| self.namespaces.get(name)).flatten();
        let mut objects: Vec<_> = held.map(|held| held.object.clone()).collect();
        objects.sort_by(|a, b| a.name().cmp(b.name()));
        objects.dedup_by(|a, b| a.name() == b.name());
        objects
    }

    pub fn insert(&mut self, object: Arc<SourceObject>) -> Result<(), Status> {
        self.pointers.resize((self.count + 1) * POINTER_BYTES).map_err(|_| too_large())?;
        let held = self.pool.hold(object, &self.memory)?;
        let objects = self.namespaces.entry(held.object.namespace().unwrap_or_default().into()).or_default();
        match position(objects, held.object.name()) {
            Ok(index) => objects[index] = held,
            Err(index) => {
                objects.insert(index, held);
                self.count += 1;
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, namespace: Option<&str>, name: &str) {
        let namespace = namespace.unwrap_or_default();
        if let Some(objects) = self.namespaces.get_mut(namespace)
            && let Ok(index) = position(objects, name)
        {
            objects.remove(index);
            self.count -= 1;
            objects.is_empty().then(|| self.namespaces.remove(namespace));
        }
    }
}

fn key_of(object: &SourceObject) -> (u64, usize) {
    (object.revision, object.template.len())
}

fn position(objects: &[Arc<Held>], name: &str) -> Result<usize, usize> {
    objects.binary_search_by(|held| held.object.name().cmp(name))
}

fn too_large() -> Status {
    Status::unavailable(
        "the objects that vwproxy holds for open reads of views exceed limits.viewMegabytes, or for a provider's Shares, twice limits.shareMegabytes",
    )
}
