//! Serves an edited OpenAPI v2 document, as JSON or protobuf.
//!
//! The document has megabytes, and most workspaces have the same one. So each edited form is built once, and a
//! request costs only a 304 from the server, which also authorizes the caller.

mod convert;
mod gnostic;

use std::time::Duration;

use bytes::Bytes;
pub use convert::merge;
use http::{HeaderValue, StatusCode, header};
use serde_json::Value;

use super::fetched::etag_of;
use crate::{
    api::{Response, Rewritten, Status, accept, body},
    cache::{Cache, FOREVER},
    digest::{self, Digest},
    exchange::{Exchange, open},
    rewrite::Malformed,
    upstream::Error,
};

const PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf";
const MAX_WORKSPACES: u64 = 10_000;
const MAX_EDITED: u64 = 4;

#[derive(Clone)]
struct Edited {
    bytes: Bytes,
    etag: HeaderValue,
}

pub struct OpenApiV2Cache {
    /// The digest of a workspace's own document, by workspace and ETag. An ETag alone is no key, since a
    /// tenant's own server could send that of another document.
    originals: Cache<Digest, Digest>,
    /// By the digests of the original and of the edits, and whether it is protobuf.
    edited: Cache<(Digest, Digest, bool), Result<Edited, Status>>,
}

impl Default for OpenApiV2Cache {
    fn default() -> Self {
        Self { originals: Cache::new(MAX_WORKSPACES), edited: Cache::new(MAX_EDITED) }
    }
}

impl OpenApiV2Cache {
    /// `send` makes a request as the caller. `edits` is a digest of all that `edit` depends on.
    pub async fn serve<F: Future<Output = Result<Response, Status>>>(
        &self,
        exchange: &Exchange,
        send: impl Fn(Box<Exchange>) -> F,
        edits: Digest,
        edit: impl FnOnce(&mut Value),
    ) -> Result<Response, Status> {
        let (is_protobuf, workspace) = (wants_protobuf(exchange)?, exchange.workspace()?);
        let key_of = |response: &Response| {
            let etag = response.headers().get(header::ETAG)?.as_bytes();
            Some(digest::of([workspace.as_bytes(), exchange.head.uri.path().as_bytes(), etag]))
        };
        let mut conditional = exchange.without_body().accepting_json();
        conditional.head.headers.insert(header::IF_NONE_MATCH, HeaderValue::from_static("*"));
        let mut response = send(conditional).await?;
        if response.status() == StatusCode::NOT_MODIFIED {
            let original = key_of(&response).and_then(|key| self.originals.get(&key));
            if let Some(edited) = original.and_then(|it| self.edited.get(&(it, edits, is_protobuf))) {
                return Ok(edited?.respond(exchange, open(response).0, is_protobuf));
            }
            response = send(exchange.without_body().accepting_json()).await?;
        }
        if response.status() != StatusCode::OK {
            return Ok(response);
        }

        let (key, (head, chunks)) = (key_of(&response), open(response));
        let text = chunks.collect().await?;
        let original = digest::of([&text]);
        key.inspect(|key| self.originals.insert(*key, original, FOREVER));
        let build = || async {
            let edited = Edited::new(&text, edit, is_protobuf);
            let ttl = if edited.is_ok() { FOREVER } else { Duration::ZERO };
            (edited, ttl)
        };
        let edited = self.edited.get_or_load((original, edits, is_protobuf), build).await?;
        Ok(edited.respond(exchange, head, is_protobuf))
    }
}

impl Edited {
    fn new(original: &[u8], edit: impl FnOnce(&mut Value), is_protobuf: bool) -> Result<Self, Status> {
        let parsed = serde_json::from_slice(original).map_err(|error| Error::from(Malformed::from(error)));
        let mut document = Value::Object(parsed?);
        edit(&mut document);
        let bytes = if is_protobuf { gnostic::encode(&document) } else { document.to_string().into_bytes() };
        Ok(Self { etag: etag_of(&bytes), bytes: bytes.into_boxed_slice().into() })
    }

    fn respond(self, exchange: &Exchange, mut head: http::response::Parts, is_protobuf: bool) -> Response {
        let known = exchange.head.headers.get(header::IF_NONE_MATCH);
        let is_known = known.is_some_and(|known| *known == self.etag || known == "*");
        head.status = if is_known { StatusCode::NOT_MODIFIED } else { StatusCode::OK };
        let media_type = if is_protobuf { PROTOBUF } else { "application/json" };
        head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
        head.headers.insert(header::ETAG, self.etag);
        head.extensions.insert(Rewritten);
        Response::from_parts(head, if is_known { body::empty() } else { body::full(self.bytes) })
    }
}

/// Fails if the client accepts neither form.
fn wants_protobuf(exchange: &Exchange) -> Result<bool, Status> {
    let accept = exchange.head.headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
    // client-go writes the version after an `@`.
    let position = accept.and_then(|accept| accept.find("application/com.github.proto-openapi.spec.v2"));
    match accept::json_only(&exchange.head.headers) {
        Ok(_) => Ok(position == Some(0)),
        Err(refusal) => position.map(|_| true).ok_or(refusal),
    }
}
