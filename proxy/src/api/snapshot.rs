//! The names in a collection at one revision.

use std::{collections::HashMap, sync::Arc};

use crate::digest;

/// A set of names that is cheap to clone. Its digest is the sum of the names' hashes, so it does not depend
/// on their order, and a change updates it without hashing the others again.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub revision: u64,
    hashes: Arc<HashMap<Box<str>, u64>>,
    sum: u64,
}

impl Snapshot {
    pub fn insert(&mut self, name: &str) {
        if !self.contains(name) {
            let hash = digest::short([name]);
            Arc::make_mut(&mut self.hashes).insert(name.into(), hash);
            self.sum = self.sum.wrapping_add(hash);
        }
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(hash) = Arc::make_mut(&mut self.hashes).remove(name) {
            self.sum = self.sum.wrapping_sub(hash);
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.hashes.contains_key(name)
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.hashes.keys().map(AsRef::as_ref)
    }

    pub fn digest(&self) -> u64 {
        self.sum
    }

    /// Returns the digest of a snapshot that has only `name`, or 0 if this one lacks it.
    pub fn digest_of(&self, name: &str) -> u64 {
        self.hashes.get(name).copied().unwrap_or(0)
    }
}
