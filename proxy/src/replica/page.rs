//! The page of a list that `limit` and `continue` ask for, and the proxy's continue tokens. No I/O.

mod filter;

use std::{cmp::Ordering, fmt::Display};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
pub use filter::PageFilter;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::Status;

/// The most objects that one request asks a server for.
pub const MAX_REQUEST_LIMIT: usize = 10_000;
const TOKEN_VERSION: &str = "vwproxy/v1";
const SERVER_TOKEN_VERSION: &str = "meta.k8s.io/v1";

#[derive(Clone)]
pub struct Page {
    pub limit: usize,
    /// The key of the previous page's last object.
    pub after: Option<String>,
    pub starts: Starts,
}

/// A view's page is made from up to three lists. This has the key of the last object that earlier pages took from each.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Starts {
    pub source: Option<String>,
    /// In the order of `ViewCursor::own`.
    pub own: [Option<String>; 2],
}

/// A continue token. It holds only what the client has already seen, and any instance can read it.
#[derive(Serialize, Deserialize)]
pub struct Token {
    v: String,
    /// The resourceVersion of all pages of the list.
    pub cursor: String,
    pub after: String,
    #[serde(default, skip_serializing_if = "Starts::is_none")]
    pub starts: Starts,
}

impl Page {
    pub const WHOLE: Self = Self { limit: usize::MAX, after: None, starts: Starts::NONE };

    /// `limit`, unless the list is read whole.
    pub fn request_limit(&self) -> Option<usize> {
        Some(self.limit).filter(|limit| *limit < usize::MAX || self.after.is_some())
    }
}

impl Starts {
    pub const NONE: Self = Self { source: None, own: [None, None] };

    fn is_none(&self) -> bool {
        *self == Self::NONE
    }
}

impl Token {
    pub fn parse(text: &str) -> Result<Self, Status> {
        let decoded = URL_SAFE_NO_PAD.decode(text).unwrap_or_default();
        let token: Value = serde_json::from_slice(&decoded).unwrap_or_default();
        // The type may have become a replica between two pages. On a 410, a client starts its list again.
        if token["v"] == SERVER_TOKEN_VERSION {
            return Err(Status::expired("vwproxy did not issue this continue token; list again"));
        }
        let token = serde_json::from_value(token).ok().filter(|token: &Self| token.v == TOKEN_VERSION);
        token.ok_or_else(|| Status::bad_request("the continue token is not valid"))
    }
}

/// The text by which a server sorts a list.
pub fn key(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| [namespace, "/", name].concat())
}

/// Like `key`, into a buffer that is used again.
pub fn write_key(namespace: Option<&str>, name: &str, key: &mut String) {
    key.clear();
    if let Some(namespace) = namespace {
        key.push_str(namespace);
        key.push('/');
    }
    key.push_str(name);
}

/// The namespace and the name in a `key`.
pub fn split_key(key: &str) -> (Option<&str>, &str) {
    key.split_once('/').map_or((None, key), |(namespace, name)| (Some(namespace), name))
}

/// Compares namespaces. A server sorts by `<namespace>/<name>`, so `a-b` comes before `a`.
pub fn namespace_order(a: &str, b: &str) -> Ordering {
    a.bytes().chain([b'/']).cmp(b.bytes().chain([b'/']))
}

/// A list's `metadata`. If another page follows, `last` is the key of this page's last object.
pub fn list_metadata(cursor: impl Display, last: Option<&str>, starts: &Starts) -> Vec<u8> {
    let Some(last) = last else { return format!(r#"{{"resourceVersion":"{cursor}"}}"#).into_bytes() };
    let token = Token {
        v: TOKEN_VERSION.into(),
        cursor: cursor.to_string(),
        after: last.into(),
        starts: starts.clone(),
    };
    let encoded = URL_SAFE_NO_PAD.encode(json!(token).to_string());
    json!({"resourceVersion": token.cursor, "continue": encoded}).to_string().into_bytes()
}

/// An API server's token for a list at `revision` that begins with the key `start`.
pub fn server_token(revision: u64, start: &str) -> String {
    URL_SAFE_NO_PAD.encode(json!({"v": SERVER_TOKEN_VERSION, "rv": revision, "start": start}).to_string())
}
