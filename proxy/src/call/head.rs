//! A caller's request without its body, to be sent more than once or in another form.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header, uri::Authority};
use http_body_util::{BodyExt, LengthLimitError, Limited};

use super::Call;
use crate::{
    api::{Body, Request, Response, Status, body, request::RequestInfo, trace::Trace},
    auth::{Attributes, Caller, Review},
    workspace::Backend,
};

/// The API server's own limit.
const MAX_BODY: usize = 3 << 20;

/// The rest of a request's way through the proxy.
pub type Next = Arc<dyn Fn(Box<Call>) -> BoxFuture<'static, Result<Response, Status>> + Send + Sync>;

#[derive(Clone)]
pub struct Head {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub info: RequestInfo,
    pub backend: Arc<Backend>,
    /// The one that the caller named, or that stands in for it.
    workspace: Option<String>,
    host: Option<Authority>,
    trace: Arc<Trace>,
}

impl Head {
    pub fn of(call: Box<Call>, workspace: Option<String>) -> (Self, Body) {
        let Call { request, info, backend, host, trace, .. } = *call;
        let (http::request::Parts { method, uri, mut headers, .. }, content) = request.into_parts();
        // Each body says its own length.
        headers.remove(header::CONTENT_LENGTH);
        (Self { method, uri, headers, info, backend, workspace, host, trace }, content)
    }

    pub fn with_body(&self, content: Body) -> Box<Call> {
        let Self { method, uri, headers, info, backend, workspace, host, trace } = self.clone();
        let mut request = Request::new(content);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (method, uri, headers);
        Call::new(request, info, workspace.as_deref(), backend, host, trace)
    }

    pub fn with(&self, content: impl Into<Bytes>) -> Box<Call> {
        self.with_body(body::full(content))
    }

    /// The same caller's request for another raw path and query.
    pub fn at(&self, method: Method, target: &str) -> Result<Self, Status> {
        let uri: Uri = target
            .parse()
            .map_err(|error| Status::bad_request(format!("cannot build the upstream URL: {error}")))?;
        Ok(Self { info: RequestInfo::parse(&method, &uri)?, method, uri, ..self.clone() })
    }

    /// With a parameter that comes first, since a server reads the first of its name.
    pub fn with_parameter(&self, key: &str, value: &str) -> Result<Self, Status> {
        let (path, query, value) =
            (self.uri.path(), self.uri.query().unwrap_or_default(), crate::api::query::escape(value));
        self.at(self.method.clone(), format!("{path}?{key}={value}&{query}").trim_end_matches('&'))
    }

    /// Sends the request for an answer in plain JSON, which the proxy reads itself.
    pub async fn ask(&self, next: &Next, content: Bytes) -> Result<Response, Status> {
        let mut call = self.with(content);
        call.expect_json(HeaderValue::from_static("application/json"));
        next(call).await
    }

    /// Without its parameters.
    pub fn media_type(&self) -> String {
        let value =
            self.headers.get(header::CONTENT_TYPE).map(|value| String::from_utf8_lossy(value.as_bytes()));
        value.unwrap_or_default().split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
    }

    pub fn is_dry_run(&self) -> bool {
        self.info.query.flag("dryRun").is_some()
    }

    /// `None` under `/services/`, where a virtual workspace decides by rules of its own.
    pub fn review(&self, workspace: &str, attributes: Attributes) -> Option<Review> {
        let (backend, caller) = (self.backend.clone(), Caller::of(&self.headers));
        self.info.service.is_none().then(|| Review {
            backend,
            workspace: workspace.to_owned(),
            caller,
            attributes,
        })
    }
}

pub async fn read_body(content: Body) -> Result<Bytes, Status> {
    read_up_to(content, MAX_BODY).await
}

pub async fn read_up_to(content: Body, limit: usize) -> Result<Bytes, Status> {
    let reading: BoxFuture<'static, _> = Box::pin(Limited::new(content, limit).collect());
    match reading.await {
        Ok(whole) => Ok(whole.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(Status::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request's body has more than {limit} bytes"),
        )),
        Err(error) => Err(Status::bad_request(format!("cannot read the request body: {error}"))),
    }
}
