//! A reflector's data, and how events and lists update it. No I/O.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::Contents;
use crate::{rewrite::Malformed, upstream::Error};

/// The current state of one partition.
pub struct State<T> {
    /// `None` until the first list.
    pub contents: Option<T>,
    /// Counts the times that revisions went backwards, as after a restore.
    pub epoch: u64,
    /// If the list or watch is failing: since when, and the latest error.
    pub failure: Option<(Instant, Error)>,
}

impl<T> State<T> {
    /// The contents, if the watch is connected.
    pub fn live(self) -> Option<T> {
        self.contents.filter(|_| self.failure.is_none())
    }
}

/// The result of a list, by partition key.
#[derive(Default)]
pub struct Listing<T> {
    pub revision: u64,
    pub parts: HashMap<Box<str>, T>,
}

#[derive(Default)]
pub struct Store<T> {
    /// The revision that the watch has reached. `None` until the first list.
    revision: Option<u64>,
    /// The newest revision that the watch or any list has shown.
    pub highest: u64,
    pub epoch: u64,
    failure: Option<(Instant, Error)>,
    parts: HashMap<Box<str>, Partition<T>, foldhash::fast::RandomState>,
    /// The number of objects in all partitions.
    pub size: usize,
    /// For a reader of all partitions: the keys that it has yet to read again, and how to tell it.
    changed: Option<(HashSet<Box<str>>, Arc<Notify>)>,
}

#[derive(Default)]
struct Partition<T> {
    contents: T,
    /// The revision at which this partition was last listed on its own, which can be ahead of the watch.
    /// Events up to that revision are ignored.
    listed_at: u64,
    /// Notifies the partition's readers. `None` while it has none.
    signal: Option<watch::Sender<()>>,
}

impl<T: Contents> Store<T> {
    pub fn state(&self, key: &str) -> State<T> {
        let contents = self.revision.map(|revision| match self.parts.get(key) {
            Some(partition) => partition.contents.clone().at(revision.max(partition.listed_at)),
            None => T::default().at(revision),
        });
        State { contents, epoch: self.epoch, failure: self.failure.clone() }
    }

    pub fn subscribe(&mut self, key: &str) -> watch::Receiver<()> {
        self.parts.entry(key.into()).or_default().signal.get_or_insert_default().subscribe()
    }

    pub fn take_changed(&mut self, signal: &Arc<Notify>) -> HashSet<Box<str>> {
        let taken = self.changed.replace((HashSet::new(), signal.clone()));
        taken.map_or_else(|| self.parts.keys().cloned().collect(), |(keys, _)| keys)
    }

    fn note_changed<'k>(
        changed: &mut Option<(HashSet<Box<str>>, Arc<Notify>)>,
        keys: impl IntoIterator<Item = &'k str>,
    ) {
        if let Some((changed, signal)) = changed {
            changed.extend(keys.into_iter().map(Into::into));
            signal.notify_one();
        }
    }

    /// Frees the partition if it is empty and has no readers. Call this after dropping a receiver from
    /// `subscribe`.
    pub fn release(&mut self, key: &str) {
        if let Some(partition) = self.parts.get_mut(key) {
            partition.signal.take_if(|signal| signal.is_closed());
            if partition.is_unused(self.revision.unwrap_or(0)) {
                self.parts.remove(key);
            }
        }
    }

    pub fn advance(&mut self, revision: u64) {
        self.revision = self.revision.max(Some(revision));
        self.highest = self.highest.max(revision);
    }

    /// Applies a watch event. `object` is `None` for a deletion.
    pub fn apply(
        &mut self,
        key: &str,
        name: &str,
        object: Option<&[u8]>,
        revision: u64,
    ) -> Result<(), Malformed> {
        let partition = self.parts.entry(key.into()).or_default();
        if revision > partition.listed_at.max(self.revision.unwrap_or(0)) {
            let before = partition.contents.len();
            match object {
                Some(raw) => partition.contents.put(name, raw)?,
                None => partition.contents.remove(name),
            }
            self.size = self.size - before + partition.contents.len();
            partition.notify();
            Self::note_changed(&mut self.changed, [key]);
        }
        self.advance(revision);
        self.release(key);
        Ok(())
    }

    /// Replaces all partitions with a full list, except those that were listed on their own at a later
    /// revision. `highest_before` is the value of `highest` from before the list was requested. A list older than
    /// that means that the server's revisions went backwards.
    pub fn replace(&mut self, Listing { revision, mut parts }: Listing<T>, highest_before: u64) {
        let went_backwards = revision < highest_before;
        if went_backwards {
            (self.epoch, self.highest) = (self.epoch + 1, 0);
        }
        Self::note_changed(&mut self.changed, self.parts.keys().chain(parts.keys()).map(|key| &**key));
        self.parts.retain(|key, partition| {
            let listed = parts.remove(key).unwrap_or_default();
            if went_backwards || revision >= partition.listed_at {
                (partition.contents, partition.listed_at) = (listed, 0);
            }
            partition.notify();
            !partition.is_unused(revision)
        });
        self.parts.extend(
            parts.into_iter().map(|(key, contents)| (key, Partition { contents, ..Partition::default() })),
        );
        self.size = self.parts.values().map(|partition| partition.contents.len()).sum();
        self.revision = None;
        self.advance(revision);
    }

    /// Replaces one partition with a list of it, unless the store is already newer.
    pub fn replace_partition(&mut self, key: &str, contents: T, revision: u64) {
        let partition = self.parts.entry(key.into()).or_default();
        if revision >= partition.listed_at.max(self.revision.unwrap_or(0)) {
            self.size = self.size - partition.contents.len() + contents.len();
            (partition.contents, partition.listed_at) = (contents, revision);
            partition.notify();
            Self::note_changed(&mut self.changed, [key]);
        }
        self.highest = self.highest.max(revision);
    }

    pub fn set_failure(&mut self, error: Option<Error>) {
        if error.is_some() || self.failure.is_some() {
            let since = self.failure.take().map_or_else(Instant::now, |(since, _)| since);
            self.failure = error.map(|error| (since, error));
            self.parts.values().for_each(Partition::notify);
        }
    }
}

impl<T: Contents> Partition<T> {
    fn notify(&self) {
        self.signal.as_ref().inspect(|signal| signal.send_replace(()));
    }

    fn is_unused(&self, watched_to: u64) -> bool {
        self.signal.is_none() && self.contents.len() == 0 && self.listed_at <= watched_to
    }
}
