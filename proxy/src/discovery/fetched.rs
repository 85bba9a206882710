//! A workspace's own discovery or OpenAPI document, read so that it can be edited.

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header, response::Parts};
use serde_json::Value;

use crate::{
    api::{Response, Status, accept, body, json_response, request::Document, warn},
    digest,
    exchange::{Exchange, Reply, open},
    rewrite::Malformed,
    upstream::Error,
};

pub struct Fetched {
    /// The parsed document, or null if the workspace has none.
    pub document: Value,
    head: Parts,
    own: Bytes,
    is_absent: bool,
    known_etag: Option<HeaderValue>,
}

impl Fetched {
    /// Requests the document as the caller, through `send`. That also authorizes the caller, since
    /// a server authorizes a request before it sends a 404.
    pub async fn with<F: Future<Output = Result<Response, Status>>>(
        mut exchange: Box<Exchange>,
        document: &Document,
        send: impl FnOnce(Box<Exchange>) -> F,
    ) -> Result<Reply<Self>, Status> {
        let known_etag = exchange.head.headers.get(header::IF_NONE_MATCH).cloned();
        if matches!(document, Document::OpenApi { .. } | Document::OpenApiGroup { .. }) {
            // Drop the query. With `?hash=`, the server would redirect, or mark the document as immutable.
            let path = exchange.head.uri.path().to_owned();
            exchange = exchange.at(Method::GET, &path)?;
        }
        let accept = accept::json_only(&exchange.head.headers)?;
        let response = send(exchange.accepting(accept)).await?;
        let may_be_absent = *document != Document::Core && document.group().is_some();
        let not_found = may_be_absent && response.status() == StatusCode::NOT_FOUND;
        if response.status() != StatusCode::OK && !not_found {
            return Ok(Reply::Other(response));
        }
        let (head, chunks) = open(response);
        let own = chunks.collect().await?;
        // kcp 0.32 sends an empty 200 for the OpenAPI of a group that the workspace lacks.
        let is_absent = not_found || may_be_absent && own.is_empty();
        let document = match is_absent {
            true => Value::Null,
            false => Value::Object(
                serde_json::from_slice(&own).map_err(|error| Error::from(Malformed::from(error)))?,
            ),
        };
        Ok(Reply::Success(Self { document, head, own, is_absent, known_etag }))
    }

    /// The edited document, with a warning for each of `outages`.
    pub fn into_response(self, outages: &[Status]) -> Response {
        let Self { document, mut head, own, is_absent, known_etag } = self;
        if document.is_null() {
            return Response::from_parts(head, body::full(own));
        }
        let text = document.to_string() + "\n";
        let etag = etag_of(text.as_bytes());
        let mut response = json_response(body::full(text));
        if known_etag.as_ref() == Some(&etag) {
            (*response.status_mut(), *response.body_mut()) = (StatusCode::NOT_MODIFIED, body::empty());
        }
        // Clients recognize aggregated discovery by its Content-Type.
        if let Some(content_type) = head.headers.remove(header::CONTENT_TYPE).filter(|_| !is_absent) {
            response.headers_mut().insert(header::CONTENT_TYPE, content_type);
        }
        head.headers.extend(std::mem::take(response.headers_mut()));
        head.headers.insert(header::ETAG, etag);
        outages.iter().for_each(|outage| warn(&mut head.headers, &outage.message));
        *response.headers_mut() = head.headers;
        response
    }
}

pub(super) fn etag_of(body: &[u8]) -> HeaderValue {
    HeaderValue::try_from(format!("\"{:016x}\"", digest::short([body]))).expect("hex is ASCII")
}
