//! Mistakes in a config, each with its place in the file.

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub line: u64,
    pub column: u64,
}

impl Place {
    pub const START: Self = Self { line: 1, column: 1 };
}

/// Keys are written as users would say them: `replicas[0].source.workspace`.
#[derive(Clone, Debug)]
pub struct Report {
    file: PathBuf,
    places: HashMap<String, Place>,
    flags: HashMap<&'static str, &'static str>,
    /// Keys whose values are stand-ins, about which nothing more should be said.
    unread: Vec<String>,
    errors: Vec<(Option<Place>, String)>,
}

impl Report {
    pub(super) fn new(file: &Path) -> Self {
        Self {
            file: file.to_owned(),
            places: HashMap::new(),
            flags: HashMap::new(),
            unread: Vec::new(),
            errors: Vec::new(),
        }
    }

    pub(super) fn locate(&mut self, key: &str, place: Place) {
        self.places.insert(key.to_owned(), place);
    }

    pub(super) fn overridden(&mut self, key: &'static str, flag: &'static str) {
        self.flags.insert(key, flag);
    }

    pub(super) fn mark_unread(&mut self, key: &str) {
        self.unread.push(key.to_owned());
    }

    /// Whether the value at `key` is the one that the user wrote.
    pub fn was_read(&self, key: &str) -> bool {
        !ancestors(key).any(|key| self.unread.iter().any(|unread| unread == key))
    }

    pub(super) fn has_unread_below(&self, key: &str) -> bool {
        self.unread.iter().any(|unread| ancestors(unread).any(|above| above == key))
    }

    pub(super) fn error_at(&mut self, place: Place, key: &str, message: impl fmt::Display) {
        self.errors.push((Some(place), self.line(place, key, message)));
    }

    pub fn error(&mut self, key: &str, message: impl fmt::Display) {
        if self.was_read(key) || self.flags.contains_key(key) {
            let place = (!self.flags.contains_key(key)).then(|| self.place(key));
            self.errors.push((place, self.describe(key, message)));
        }
    }

    /// `file:line:column: key: message`, or the flag that set the key.
    pub fn describe(&self, key: &str, message: impl fmt::Display) -> String {
        match self.flags.get(key) {
            Some(flag) => format!("{flag}: {message}"),
            None => self.line(self.place(key), key, message),
        }
    }

    pub fn is_clean(&self) -> bool {
        self.errors.is_empty()
    }

    fn place(&self, key: &str) -> Place {
        ancestors(key).find_map(|key| self.places.get(key).copied()).unwrap_or(Place::START)
    }

    fn line(&self, Place { line, column }: Place, key: &str, message: impl fmt::Display) -> String {
        let key = if key.is_empty() { String::new() } else { format!("{key}: ") };
        if self.file.as_os_str().is_empty() {
            return format!("{key}{message}");
        }
        format!("{}:{line}:{column}: {key}{message}", self.file.display())
    }
}

/// One mistake a line, in the file's order.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut errors: Vec<_> = self.errors.iter().collect();
        errors.sort_by_key(|(place, _)| *place);
        let lines: Vec<&str> = errors.into_iter().map(|(_, line)| line.as_str()).collect();
        f.write_str(&lines.join("\n"))
    }
}

/// `a[0].b`, `a[0]`, `a`, and the document itself.
fn ancestors(key: &str) -> impl Iterator<Item = &str> {
    let parents = key.rmatch_indices(['.', '[']).map(|(at, _)| &key[..at]);
    std::iter::once(key).chain(parents).chain([""])
}
