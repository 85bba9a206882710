//! Reads the files that a config names, detects changes, and keeps the last good value of a broken file.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet, HashMap},
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};

use crate::digest::{self, Digest};

const MAX_BYTES: u64 = 16 << 20;

/// The digest of each file's content, or `None` if the file cannot be read.
pub type Stamps = BTreeMap<PathBuf, Option<Digest>>;
type Values = HashMap<String, Arc<dyn Any + Send + Sync>>;

/// The files that one load or reload of the config has read.
#[derive(Default)]
pub struct Files {
    pub stamps: Stamps,
    /// The errors of the files whose last good value is in use.
    pub broken: BTreeSet<String>,
    good: Values,
    earlier: Values,
}

impl Files {
    pub fn next_round(self) -> Self {
        Self { earlier: self.good, ..Self::default() }
    }

    /// Records the file's digest. Call it before reading the file, so that a write in between causes a reload.
    pub fn watch(&mut self, path: &Path) {
        self.stamps.entry(path.to_owned()).or_insert_with(|| stamp(path));
    }

    pub fn read(&mut self, path: &Path) -> Result<Vec<u8>> {
        self.watch(path);
        read(path)
    }

    pub fn read_text(&mut self, path: &Path) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read(path)?).into_owned())
    }

    /// Returns `loaded`. If that is an error, returns the previous round's value for `key`, if there is one.
    pub fn or_last_good<T: Any + Clone + Send + Sync>(
        &mut self,
        key: String,
        loaded: Result<T>,
    ) -> Result<T> {
        let value = loaded.or_else(|error| {
            let Some(last) = self.earlier.get(&key).and_then(|last| last.downcast_ref::<T>()) else {
                return Err(error);
            };
            self.broken.insert(format!("{error:#}"));
            Ok(last.clone())
        })?;
        self.good.insert(key, Arc::new(value.clone()));
        Ok(value)
    }

    /// Hashes the files again. File events would miss a mounted Secret, which changes by a swap of symlinks.
    pub fn stamps_now(&self) -> Stamps {
        self.stamps.keys().map(|path| (path.clone(), stamp(path))).collect()
    }
}

/// Hashes regular files only, since reading a pipe would consume it.
fn stamp(path: &Path) -> Option<Digest> {
    path.is_file().then(|| read(path).ok())?.map(|bytes| digest::of([bytes]))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    let size = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size as u64 <= MAX_BYTES, "{} is larger than {} MiB", path.display(), MAX_BYTES >> 20);
    Ok(bytes)
}
