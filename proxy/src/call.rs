//! A caller's request on its way to the workspace that it named.

mod head;

use std::sync::Arc;

pub use head::{Head, Next, read_body, read_up_to};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header, uri::Authority};
use smallvec::SmallVec;

use crate::{
    api::{
        Request, Response, Rewritten, Status,
        accept::Format,
        body,
        query::escape,
        request::{RequestInfo, Verb},
        trace::Trace,
    },
    auth::{Attributes, Caller, Review, is_identity_header},
    upstream::Chunks,
    workspace::Backend,
};

/// Travels in a box, since every `async fn` on its way would keep, and copy, two of it.
pub struct Call {
    pub request: Request,
    pub info: RequestInfo,
    pub backend: Arc<Backend>,
    /// The raw upstream path and query.
    pub target: String,
    /// The proxy, as the caller reaches it.
    pub host: Option<Authority>,
    pub trace: Arc<Trace>,
}

/// A successful answer in JSON, whose headers no longer describe its bytes.
pub struct Rewritable {
    pub head: http::response::Parts,
    pub chunks: Chunks,
    pub format: Format,
}

impl Call {
    /// Keeps the raw path and query, apart from adding or removing the workspace's prefix.
    pub fn new(
        request: Request,
        info: RequestInfo,
        workspace: Option<&str>,
        backend: Arc<Backend>,
        host: Option<Authority>,
        trace: Arc<Trace>,
    ) -> Box<Self> {
        let raw = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let target = match (workspace, &info.workspace) {
            (Some(workspace), None) => backend.url(workspace, raw),
            _ if info.shard.is_some() || info.workspace.is_some() && !backend.is_kcp() => {
                let rest = &raw[info.prefix_len..];
                let slash = ["/", "%2F", "%2f"].into_iter().find_map(|slash| rest.strip_prefix(slash));
                format!("/{}", slash.unwrap_or(rest))
            }
            _ => raw.to_owned(),
        };
        Box::new(Self { request, info, backend, target, host, trace })
    }

    /// The same read, to be made again.
    pub fn repeat(&self) -> Box<Self> {
        let mut request = Request::new(body::empty());
        (*request.method_mut(), *request.headers_mut()) =
            (self.request.method().clone(), self.request.headers().clone());
        Box::new(Self {
            request,
            info: self.info.clone(),
            backend: self.backend.clone(),
            target: self.target.clone(),
            host: None,
            trace: self.trace.clone(),
        })
    }

    /// The question whether this caller may do something in `workspace`.
    pub fn review(&self, workspace: &str, attributes: Attributes) -> Box<Review> {
        let caller = Caller::of(self.request.headers());
        Box::new(Review {
            backend: self.backend.clone(),
            workspace: workspace.to_owned(),
            caller,
            attributes,
        })
    }

    pub fn is_upgrade(&self) -> bool {
        self.request.headers().contains_key(header::UPGRADE)
    }

    /// Asks for an answer that can be rewritten: whole, plain and of the given JSON type.
    pub fn expect_json(&mut self, accept: HeaderValue) {
        let headers = self.request.headers_mut();
        headers.insert(header::ACCEPT, accept);
        for name in [header::ACCEPT_ENCODING, header::RANGE, header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE]
        {
            headers.remove(name);
        }
        // A HEAD's length would be that of the answer before it is rewritten.
        if self.request.method() == http::Method::HEAD {
            *self.request.method_mut() = http::Method::GET;
        }
    }

    /// Forwards a request whose answer has `what` in it. The inner `Err` is an answer with no objects, which passes.
    pub async fn forward_for_rewriting(
        mut self: Box<Self>,
        verb: Verb,
        what: &str,
    ) -> Result<Result<Rewritable, Response>, Status> {
        if self.is_upgrade() {
            let message =
                format!("vwproxy cannot rewrite {what} on an upgraded connection; use a plain request");
            return Err(Status::bad_request(message));
        }
        let format = Format::negotiate(self.request.headers(), verb)?;
        self.expect_json(format.accept(verb));
        let response = self.forward().await?;
        if !matches!(response.status(), StatusCode::OK | StatusCode::CREATED | StatusCode::ACCEPTED) {
            return Ok(Err(response));
        }
        let (mut head, content) = response.into_parts();
        let chunks = Chunks::new(&head.headers, content);
        forget_representation(&mut head.headers);
        head.extensions.insert(Rewritten);
        Ok(Ok(Rewritable { head, chunks, format }))
    }

    /// Sends the request with the caller's own credentials, and returns the answer as it is.
    pub async fn forward(self: Box<Self>) -> Result<Response, Status> {
        let client = self.backend.client_for(self.request.headers());
        let mut response = client.send(&self.target, self.request).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            remove_hop_by_hop_and(response.headers_mut(), |_| false);
        }
        match (&self.info.workspace, &self.info.shard) {
            (Some(workspace), _) => keep_redirect_within("clusters", workspace, response.headers_mut()),
            (_, Some(shard)) => keep_redirect_within("shards", shard, response.headers_mut()),
            _ => {}
        }
        Ok(response)
    }
}

/// Neither kcp nor a plain cluster puts the prefix in a redirect. Without it, a client would
/// take its token to `defaultWorkspace`, which may be on another server.
fn keep_redirect_within(kind: &str, name: &str, headers: &mut HeaderMap) {
    let location = headers.get(header::LOCATION).and_then(|location| location.to_str().ok());
    let path = location
        .filter(|path| path.starts_with('/') && !path.starts_with("//") && !path.starts_with("/clusters/"));
    if let Some(Ok(prefixed)) = path.map(|path| format!("/{kind}/{}{path}", escape(name)).try_into()) {
        headers.insert(header::LOCATION, prefixed);
    }
}

/// The host and port that a request was sent to.
pub fn host_of(request: &Request) -> Option<Authority> {
    let from_header = || Authority::try_from(request.headers().get(header::HOST)?.as_bytes()).ok();
    request.uri().authority().cloned().or_else(from_header).filter(|host| !host.as_str().contains('@'))
}

/// Removes what must not travel on from a caller.
pub fn sanitize(headers: &mut HeaderMap) {
    let upgrade = headers
        .get(header::UPGRADE)
        .filter(|_| connection_options(headers).any(|name| name == header::UPGRADE))
        .cloned();
    remove_hop_by_hop_and(headers, |name| {
        matches!(name, "host" | "expect")
            || ["x-remote-", "x-kcp-", "x-kubernetes-sharded-"].iter().any(|prefix| name.starts_with(prefix))
    });
    if let Some(upgrade) = upgrade {
        headers.insert(header::UPGRADE, upgrade);
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}

/// Drops the headers that described an answer's bytes before they were rewritten.
pub fn forget_representation(headers: &mut HeaderMap) {
    for name in [
        header::CONTENT_LENGTH,
        header::CONTENT_ENCODING,
        header::ETAG,
        header::LAST_MODIFIED,
        header::ACCEPT_RANGES,
        header::EXPIRES,
    ] {
        headers.remove(name);
    }
}

fn remove_hop_by_hop_and(headers: &mut HeaderMap, is_internal: impl Fn(&str) -> bool) {
    let is_dropped = |name: &str| {
        is_internal(name)
            || matches!(
                name,
                "connection"
                    | "keep-alive"
                    | "proxy-authorization"
                    | "proxy-connection"
                    | "te"
                    | "transfer-encoding"
                    | "upgrade"
            )
    };
    let mut dropped: SmallVec<[HeaderName; 2]> =
        headers.keys().filter(|name| is_dropped(name.as_str())).cloned().collect();
    if dropped.contains(&header::CONNECTION) {
        // Naming an identity header in Connection must not change who the caller is.
        dropped.extend(connection_options(headers).filter(|name| !is_identity_header(name)));
    }
    for name in dropped {
        headers.remove(name);
    }
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = HeaderName> {
    let values = headers.get_all(header::CONNECTION).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).filter_map(|name| name.trim().parse().ok())
}
