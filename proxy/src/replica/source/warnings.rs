//! The warnings that a source sends with reads of a type, such as that its version is deprecated. No I/O.

use std::sync::Mutex;

use http::{HeaderMap, HeaderValue, header::WARNING};

use crate::sync::lock;

const MAX_PER_VERSION: usize = 8;
/// A server's warning about the reader's own credential, which is not that of other readers.
const ABOUT_THE_TOKEN: &[u8] = b"Use tokens from the TokenRequest API";

/// Each API version's latest warnings. They are kept, since a read of a copy or of a hidden namespace makes no request.
#[derive(Default)]
pub struct Warnings(Mutex<Vec<(String, HeaderValue)>>);

impl Warnings {
    pub fn set(&self, version: &str, received: &[HeaderValue]) {
        let of_type =
            received.iter().filter(|it| memchr::memmem::find(it.as_bytes(), ABOUT_THE_TOKEN).is_none());
        let mut all = lock(&self.0);
        all.retain(|(other, _)| other != version);
        all.extend(of_type.take(MAX_PER_VERSION).map(|warning| (version.to_owned(), warning.clone())));
    }

    /// Adds the warnings of this version to a response's headers.
    pub fn add_to(&self, version: &str, headers: &mut HeaderMap) {
        for (_, warning) in lock(&self.0).iter().filter(|(other, _)| other == version) {
            headers.append(WARNING, warning.clone());
        }
    }
}
