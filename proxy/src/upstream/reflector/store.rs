//! What a mirror holds, and the rules for moving it forward. No I/O.

use std::collections::HashMap;

use tokio::{sync::watch, time::Instant};

use super::Contents;
use crate::{rewrite::Malformed, upstream::Error};

/// One part of a collection, as it stands.
pub struct State<T> {
    /// `None` until the first list.
    pub contents: Option<T>,
    /// Counts the times that revisions went backwards, as after a restore.
    pub epoch: u64,
    /// Since when the collection has not been followed, and the latest reason.
    pub failure: Option<(Instant, Error)>,
}

/// A list, by part.
#[derive(Default)]
pub struct Listing<T> {
    pub revision: u64,
    pub parts: HashMap<Box<str>, T>,
}

#[derive(Default)]
pub struct Store<T> {
    /// How far the watch has come.
    revision: Option<u64>,
    /// The newest revision that the watch or any list has shown.
    pub highest: u64,
    epoch: u64,
    failure: Option<(Instant, Error)>,
    parts: HashMap<Box<str>, Entry<T>>,
    /// Objects in all parts.
    pub size: usize,
}

#[derive(Default)]
struct Entry<T> {
    contents: T,
    /// A list of this part alone can overtake the watch.
    listed_at: u64,
    /// Set while the part has readers.
    signal: Option<watch::Sender<()>>,
}

impl<T: Contents> Store<T> {
    pub fn state(&self, key: &str) -> State<T> {
        let contents = self.revision.map(|revision| match self.parts.get(key) {
            Some(entry) => entry.contents.clone().at(revision.max(entry.listed_at)),
            None => T::default().at(revision),
        });
        State { contents, epoch: self.epoch, failure: self.failure.clone() }
    }

    pub fn subscribe(&mut self, key: &str) -> watch::Receiver<()> {
        self.parts.entry(key.into()).or_default().signal.get_or_insert_default().subscribe()
    }

    /// Call after dropping a receiver.
    pub fn release(&mut self, key: &str) {
        if let Some(entry) = self.parts.get_mut(key) {
            entry.signal.take_if(|signal| signal.is_closed());
            if entry.is_unused(self.revision.unwrap_or(0)) {
                self.parts.remove(key);
            }
        }
    }

    pub fn advance(&mut self, revision: u64) {
        self.revision = self.revision.max(Some(revision));
        self.highest = self.highest.max(revision);
    }

    /// Takes an event: `object` is unset for a deletion.
    pub fn apply(
        &mut self,
        key: &str,
        name: &str,
        object: Option<&[u8]>,
        revision: u64,
    ) -> Result<(), Malformed> {
        let entry = self.parts.entry(key.into()).or_default();
        if revision > entry.listed_at.max(self.revision.unwrap_or(0)) {
            let before = entry.contents.len();
            match object {
                Some(raw) => entry.contents.put(name, raw)?,
                None => entry.contents.remove(name),
            }
            self.size = self.size - before + entry.contents.len();
            entry.notify();
        }
        self.advance(revision);
        self.release(key);
        Ok(())
    }

    /// Takes a list of everything. `asked_at` is what `highest` was before it was asked for.
    pub fn replace(&mut self, Listing { revision, mut parts }: Listing<T>, asked_at: u64) {
        let went_backwards = revision < asked_at;
        if went_backwards {
            (self.epoch, self.highest) = (self.epoch + 1, 0);
        }
        self.parts.retain(|key, entry| {
            let listed = parts.remove(key).unwrap_or_default();
            if went_backwards || revision >= entry.listed_at {
                (entry.contents, entry.listed_at) = (listed, 0);
            }
            entry.notify();
            !entry.is_unused(revision)
        });
        self.parts
            .extend(parts.into_iter().map(|(key, contents)| (key, Entry { contents, ..Entry::default() })));
        self.size = self.parts.values().map(|entry| entry.contents.len()).sum();
        self.revision = None;
        self.advance(revision);
    }

    /// Takes a list of one part, unless that part is newer already.
    pub fn overtake(&mut self, key: &str, contents: T, revision: u64) {
        let entry = self.parts.entry(key.into()).or_default();
        if revision >= entry.listed_at.max(self.revision.unwrap_or(0)) {
            self.size = self.size - entry.contents.len() + contents.len();
            (entry.contents, entry.listed_at) = (contents, revision);
            entry.notify();
        }
        self.highest = self.highest.max(revision);
    }

    pub fn set_failure(&mut self, error: Option<Error>) {
        if error.is_some() || self.failure.is_some() {
            let since = self.failure.take().map_or_else(Instant::now, |(since, _)| since);
            self.failure = error.map(|error| (since, error));
            self.parts.values().for_each(Entry::notify);
        }
    }
}

impl<T: Contents> Entry<T> {
    fn notify(&self) {
        self.signal.as_ref().inspect(|signal| signal.send_replace(()));
    }

    fn is_unused(&self, watched_to: u64) -> bool {
        self.signal.is_none() && self.contents.len() == 0 && self.listed_at <= watched_to
    }
}
