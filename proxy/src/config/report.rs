//! The errors in a config, each with its line and column.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
    path::{Path, PathBuf},
};

#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub line: u64,
    pub column: u64,
    /// For a value that an alias stands for, its line and column under the anchor.
    pub anchored_at: Option<(u64, u64)>,
}

impl Place {
    pub const START: Self = Self { line: 1, column: 1, anchored_at: None };
}

/// Errors by key, such as `replicas[0].source.workspace`. It keeps each key's place for later checks.
#[derive(Clone, Debug, Default)]
pub struct Report {
    file: PathBuf,
    places: HashMap<String, Place>,
    flags: HashMap<&'static str, &'static str>,
    /// Keys whose values are placeholders. Further errors about them are dropped.
    unread: BTreeSet<String>,
    /// Each has a place (`None` if a flag set the key), a key and a message.
    errors: Vec<(Option<Place>, String, String)>,
}

impl Report {
    pub(super) fn new(file: &Path) -> Self {
        Self { file: file.to_owned(), ..Self::default() }
    }

    pub(super) fn locate(&mut self, key: &str, place: Place) {
        self.places.insert(key.to_owned(), place);
    }

    pub(super) fn overridden(&mut self, key: &'static str, flag: &'static str) {
        self.flags.insert(key, flag);
    }

    pub(super) fn mark_unread(&mut self, key: &str) {
        self.unread.insert(key.to_owned());
    }

    /// Whether the value at `key` is the one that the user wrote.
    pub fn was_read(&self, key: &str) -> bool {
        !ancestors(key).any(|key| self.unread.contains(key))
    }

    pub(super) fn has_unread_below(&self, key: &str) -> bool {
        let prefix = format!("{key}.");
        self.unread.range(prefix.clone()..).next().is_some_and(|unread| unread.starts_with(&prefix))
    }

    pub(super) fn error_at(&mut self, place: Place, key: &str, message: impl fmt::Display) {
        self.errors.push((Some(place), key.to_owned(), message.to_string()));
    }

    pub fn error(&mut self, key: &str, message: impl fmt::Display) {
        if self.was_read(key) || self.flags.contains_key(key) {
            let place = self.flag(key).is_none().then(|| self.place(key));
            self.errors.push((place, key.to_owned(), message.to_string()));
        }
    }

    /// Returns the value, or reports the error at `key`.
    pub fn ok<T>(&mut self, key: &str, outcome: anyhow::Result<T>) -> Option<T> {
        outcome.map_err(|error| self.error(key, format!("{error:#}"))).ok()
    }

    pub(super) fn conflict(&mut self, key: &str, message: impl fmt::Display) {
        if self.flag(key).is_some() {
            self.error(key, message);
        } else if self.was_read(key) {
            self.error_at(Place { anchored_at: None, ..self.place(key) }, key, message);
        }
    }

    /// Returns `file:line:column: key: message`, or `flag: message` if a flag set the key.
    pub fn describe(&self, key: &str, message: impl fmt::Display) -> String {
        match self.flag(key) {
            Some(flag) if self.flags.contains_key(key) => format!("{flag}: {message}"),
            Some(flag) => format!("{flag}: {key}: {message}"),
            None => self.line(self.place(key), key, message),
        }
    }

    pub fn is_clean(&self) -> bool {
        self.errors.is_empty()
    }

    /// The flag that set `key`, or a key above it.
    fn flag(&self, key: &str) -> Option<&'static str> {
        ancestors(key).find_map(|key| self.flags.get(key).copied())
    }

    fn place(&self, key: &str) -> Place {
        ancestors(key).find_map(|key| self.places.get(key).copied()).unwrap_or(Place::START)
    }

    fn line(&self, Place { line, column, .. }: Place, key: &str, message: impl fmt::Display) -> String {
        let key = if key.is_empty() { String::new() } else { format!("{key}: ") };
        if self.file.as_os_str().is_empty() {
            return format!("{key}{message}");
        }
        format!("{}:{line}:{column}: {key}{message}", self.file.display())
    }
}

/// One error a line, in the file's order. An error under an anchor is not repeated for its aliases.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut errors: Vec<_> = self.errors.iter().collect();
        errors.sort_by_key(|(place, ..)| place.map(|place| (place.line, place.column)));
        let mut seen = HashSet::new();
        let lines = errors.into_iter().filter_map(|(place, key, message)| {
            let Some(place) = *place else { return Some(self.describe(key, message)) };
            let is_new = seen.insert((place.anchored_at.unwrap_or((place.line, place.column)), message));
            (is_new || place.anchored_at.is_none()).then(|| self.line(place, key, message))
        });
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}

/// For `a[0].b`, returns `a[0].b`, `a[0]`, `a`, and `""` for the document.
fn ancestors(key: &str) -> impl Iterator<Item = &str> {
    let parents = key.rmatch_indices(['.', '[']).map(|(at, _)| &key[..at]);
    std::iter::once(key).chain(parents).chain([""])
}
