//! The page of a list that `limit` and `continue` ask for, and the proxy's continue tokens. No I/O.

mod filter;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
pub use filter::PageFilter;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Cursor;
use crate::api::Status;

const TOKEN_VERSION: &str = "vwproxy/v1";
const SERVER_TOKEN_VERSION: &str = "meta.k8s.io/v1";

#[derive(Clone)]
pub struct Page {
    pub limit: usize,
    /// The key of the previous page's last object.
    pub after: Option<String>,
}

/// A continue token. It holds only what the client has already seen, and any instance can read it.
#[derive(Serialize, Deserialize)]
pub struct Token {
    v: String,
    /// The resourceVersion of all pages of the list.
    pub cursor: String,
    pub after: String,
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

/// A list's `metadata`. If another page follows, `last` is the key of this page's last object.
pub fn list_metadata(cursor: Cursor, last: Option<&str>) -> Vec<u8> {
    let Some(last) = last else { return format!(r#"{{"resourceVersion":"{cursor}"}}"#).into_bytes() };
    let token = Token { v: TOKEN_VERSION.into(), cursor: cursor.to_string(), after: last.into() };
    let encoded = URL_SAFE_NO_PAD.encode(json!(token).to_string());
    json!({"resourceVersion": token.cursor, "continue": encoded}).to_string().into_bytes()
}

/// An API server's token for a list at `revision` that begins with the key `start`.
pub fn server_token(revision: u64, start: &str) -> String {
    URL_SAFE_NO_PAD.encode(json!({"v": SERVER_TOKEN_VERSION, "rv": revision, "start": start}).to_string())
}
