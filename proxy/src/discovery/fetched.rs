//! A workspace's own discovery or OpenAPI document, on its way to being edited.

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header, response::Parts};
use serde_json::Value;

use crate::{
    api::{Response, Status, accept, body, json_response, request::Document, warn},
    call::{Call, forget_representation},
    digest,
    rewrite::Malformed,
    upstream::{Chunks, Error},
};

pub struct Fetched {
    /// Null where the workspace has none.
    pub document: Value,
    head: Parts,
    own: Bytes,
    is_absent: bool,
    known_etag: Option<HeaderValue>,
}

impl Fetched {
    /// The caller's own request is its authorization: a server authorizes before it says 404.
    /// The inner `Err` is any other answer, which passes.
    pub async fn by<F: Future<Output = Result<Response, Status>>>(
        mut call: Box<Call>,
        document: &Document,
        send: impl FnOnce(Box<Call>) -> F,
    ) -> Result<Result<Self, Response>, Status> {
        let known_etag = call.request.headers().get(header::IF_NONE_MATCH).cloned();
        call.expect_json(accept::json_only(call.request.headers())?);
        if matches!(document, Document::OpenApi { .. } | Document::OpenApiGroup { .. }) {
            // A hash would draw a redirect, or a promise that the document never changes.
            call.target.truncate(call.target.find('?').unwrap_or(call.target.len()));
        }
        let response = send(call).await?;
        let may_be_absent = *document != Document::Core && document.group().is_some();
        let not_found = may_be_absent && response.status() == StatusCode::NOT_FOUND;
        if response.status() != StatusCode::OK && !not_found {
            return Ok(Err(response));
        }
        let (mut head, content) = response.into_parts();
        let own = Chunks::new(&head.headers, content).collect().await?;
        forget_representation(&mut head.headers);
        // kcp 0.32 answers an empty 200 for the OpenAPI of a group that the workspace lacks.
        let is_absent = not_found || may_be_absent && own.is_empty();
        let document = match is_absent {
            true => Value::Null,
            false => Value::Object(
                serde_json::from_slice(&own).map_err(|error| Error::from(Malformed::from(error)))?,
            ),
        };
        Ok(Ok(Self { document, head, own, is_absent, known_etag }))
    }

    /// With a warning for each of `outages`.
    pub fn answer(self, outages: &[Status]) -> Response {
        let Self { document, mut head, own, is_absent, known_etag } = self;
        if document.is_null() {
            return Response::from_parts(head, body::full(own));
        }
        let content = document.to_string() + "\n";
        let etag =
            HeaderValue::try_from(format!("\"{:016x}\"", digest::short([&content]))).expect("hex is ASCII");
        let mut response = json_response(body::full(content));
        if known_etag.as_ref() == Some(&etag) {
            (*response.status_mut(), *response.body_mut()) = (StatusCode::NOT_MODIFIED, body::empty());
        }
        // The aggregated form is told by its Content-Type.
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
