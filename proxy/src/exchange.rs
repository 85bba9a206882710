//! One request on its way through the proxy, and what policies and handlers can do with it.

mod body_budget;
pub mod headers;
mod policy;

use std::{borrow::Cow, sync::Arc};

pub use body_budget::BodyBudget;
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header, request::Parts, uri::Authority};
pub use policy::{Next, Policy, PolicyRule, Refusal, Responding};
use sync_wrapper::SyncWrapper;

use crate::{
    api::{
        Body, Request, Response, Rewritten, Status,
        accept::{self, Format},
        body,
        query::escape,
        request::{RequestInfo, Resource, Verb},
        trace::Trace,
    },
    auth::{AccessReview, Attributes, Authorizer, Credential, Identity},
    config::{Config, LiveLimits},
    upstream::Chunks,
    workspace::{Backend, Backends, Destination, Via, Workspaces, no_workspace},
};

/// The API server's own limit for a request body.
const MAX_BODY_BYTES: usize = 3 << 20;
const BUFFERED_BYTES: usize = 48 << 20;
const BUFFERED_BYTES_PER_WORKSPACE: usize = BUFFERED_BYTES / 4;

/// The caches and clients that all requests share. A reload keeps them unless it changes a server.
pub struct Services {
    pub workspaces: Arc<Workspaces>,
    pub authorizer: Authorizer,
    pub limits: LiveLimits,
    bodies: BodyBudget,
}

/// Always passed in a `Box`, since every `async fn` on its way would otherwise hold two copies of it.
pub struct Exchange {
    pub head: Parts,
    pub body: RequestBody,
    pub info: RequestInfo,
    pub to: Destination,
    pub backend: Arc<Backend>,
    pub identity: Identity,
    /// The proxy's host and port, as the caller reached it.
    pub host: Option<Authority>,
    pub trace: Arc<Trace>,
}

pub enum RequestBody {
    Streaming(SyncWrapper<Body>),
    Buffered(Bytes),
}

/// Upstream's response to a request whose result the proxy wants to read.
pub enum Reply<T> {
    Success(T),
    /// Any other response, such as a refusal. It goes to the caller unchanged.
    Other(Response),
}

/// A successful JSON response, without the headers that described its original bytes.
pub struct Rewritable {
    pub head: http::response::Parts,
    pub chunks: Chunks,
    pub format: Format,
}

impl Services {
    pub fn new(config: &Config, backends: Backends) -> Arc<Self> {
        let limits = LiveLimits::new(Arc::new(config.limits).into());
        Arc::new(Self {
            workspaces: Arc::new(Workspaces::new(backends, &limits, config.routes_to_shards())),
            authorizer: Authorizer::new(limits.clone()),
            bodies: BodyBudget::new(BUFFERED_BYTES, BUFFERED_BYTES_PER_WORKSPACE),
            limits,
        })
    }
}

/// Reading the request.
impl Exchange {
    pub fn resource(&self) -> Result<&Resource, Status> {
        self.info.resource().ok_or_else(Status::no_such_resource)
    }

    pub fn workspace(&self) -> Result<&str, Status> {
        self.to.workspace().ok_or_else(no_workspace)
    }

    pub fn is_upgrade(&self) -> bool {
        self.head.headers.contains_key(header::UPGRADE)
    }

    pub fn is_dry_run(&self) -> bool {
        self.info.query.flag("dryRun").is_some()
    }

    /// The `Content-Type`, without its parameters.
    pub fn media_type(&self) -> String {
        let value =
            self.head.headers.get(header::CONTENT_TYPE).map(|it| String::from_utf8_lossy(it.as_bytes()));
        value.unwrap_or_default().split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
    }

    /// The body, if it is in memory.
    pub fn buffered_body(&self) -> Bytes {
        if let RequestBody::Buffered(bytes) = &self.body { bytes.clone() } else { Bytes::new() }
    }

    /// Reads the whole body into memory, once the caller is authenticated. Later calls return the same bytes.
    pub async fn buffer_body(&mut self, services: &Services) -> Result<Bytes, Status> {
        if let RequestBody::Buffered(bytes) = &self.body {
            return Ok(bytes.clone());
        }
        self.authenticate(services).await?;
        let workspace = services.workspaces.canonical(self.workspace()?).await;
        let bytes = services.bodies.read(&workspace, self.body.take(), MAX_BODY_BYTES).await?;
        self.body = RequestBody::Buffered(bytes.clone());
        Ok(bytes)
    }
}

/// Asking who the caller is and what it may do.
impl Exchange {
    /// The server and the workspace that can verify the caller's credential. A provider may not
    /// enter its consumers' workspaces, so under `/services/` this is the virtual workspace's owner.
    pub fn callers_workspace<'a>(
        &'a self,
        services: &'a Services,
    ) -> Result<(&'a Arc<Backend>, &'a str), Status> {
        let Some(service) = &self.info.service else { return Ok((&self.backend, self.workspace()?)) };
        let kcp = services.workspaces.backends.kcp.as_ref().filter(|_| self.to.is_kcp);
        Ok((kcp.unwrap_or(&self.backend), service.owner.as_deref().unwrap_or("root")))
    }

    /// Checks that the credential is valid and may enter its workspace. The result is cached.
    /// Impersonation is left out, since the server checks it with the request itself.
    pub async fn authenticate(&self, services: &Services) -> Result<(), Status> {
        let (backend, workspace) = self.callers_workspace(services)?;
        let review = AccessReview {
            backend: backend.clone(),
            workspace: workspace.to_owned(),
            identity: self.identity.without_impersonation(),
            attributes: Attributes::workspace_access(),
        };
        services.authorizer.authorize(&review).await
    }

    /// Checks the caller's RBAC in the addressed workspace. A virtual workspace has authorization
    /// of its own, which no review can ask, so under `/services/` this checks nothing.
    pub async fn authorize(&self, services: &Services, attributes: Attributes) -> Result<(), Status> {
        match self.to.via {
            Via::Service => Ok(()),
            _ => services.authorizer.authorize(&*self.review(attributes)?).await,
        }
    }

    /// What authorization sees of this request.
    pub fn attributes(&self) -> Result<Attributes, Status> {
        Ok(Attributes::of(self.resource()?, &self.info.query))
    }

    pub fn review(&self, attributes: Attributes) -> Result<Box<AccessReview>, Status> {
        let (backend, identity) = (self.backend.clone(), self.identity.clone());
        Ok(Box::new(AccessReview { backend, workspace: self.workspace()?.to_owned(), identity, attributes }))
    }
}

/// Deriving other requests of the same caller.
impl Exchange {
    pub fn with_body(&self, body: impl Into<Bytes>) -> Box<Self> {
        let Self { head, info, to, backend, identity, host, trace, .. } = self;
        let mut head = head.clone();
        head.headers.remove(header::CONTENT_LENGTH);
        Box::new(Self {
            head,
            body: RequestBody::Buffered(body.into()),
            info: info.clone(),
            to: to.clone(),
            backend: backend.clone(),
            identity: identity.clone(),
            host: host.clone(),
            trace: trace.clone(),
        })
    }

    pub fn without_body(&self) -> Box<Self> {
        self.with_body(Bytes::new())
    }

    /// Changes the method, and the raw path and query. The destination must stay the same.
    pub fn at(mut self: Box<Self>, method: Method, target: &str) -> Result<Box<Self>, Status> {
        let invalid = |error| Status::bad_request(format!("cannot build the upstream URL: {error}"));
        self.head.uri = target.parse().map_err(invalid)?;
        (self.info, self.head.method) = (RequestInfo::parse(&method, &self.head.uri)?, method);
        Ok(self)
    }

    /// Puts the parameter first in the query, since a server reads the first one of each name.
    pub fn with_parameter(self: Box<Self>, key: &str, value: &str) -> Result<Box<Self>, Status> {
        let Parts { method, uri, .. } = &self.head;
        let target = format!("{}?{key}={}&{}", uri.path(), escape(value), uri.query().unwrap_or_default());
        let method = method.clone();
        self.at(method, target.trim_end_matches('&'))
    }

    /// Asks for a whole, uncompressed response of the given media type, so that the proxy can read it.
    pub fn accepting(mut self: Box<Self>, accept: HeaderValue) -> Box<Self> {
        self.head.headers.insert(header::ACCEPT, accept);
        for name in [header::ACCEPT_ENCODING, header::RANGE, header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE]
        {
            self.head.headers.remove(name);
        }
        // The response to a HEAD would have the length of the body before it is rewritten.
        if self.head.method == Method::HEAD {
            self.head.method = Method::GET;
        }
        self
    }

    /// Asks for a plain response in place of an upgrade. If the caller has asked to watch over a WebSocket,
    /// the pipeline sends a `Rewritten` response over one.
    pub fn without_upgrade(mut self: Box<Self>) -> Box<Self> {
        let headers = &mut self.head.headers;
        if headers.remove(header::UPGRADE).is_some() {
            for name in [header::CONNECTION, header::SEC_WEBSOCKET_PROTOCOL] {
                headers.remove(name);
            }
            if let Credential::Token(token) = &self.identity.credential {
                headers.insert(header::AUTHORIZATION, token.clone());
            }
        }
        self
    }

    /// Runs `serve` for a watch that the proxy may have to end with an event. None can be added to a tunnel, so
    /// the proxy serves a WebSocket itself.
    pub async fn without_tunnel<F: Future<Output = Result<Response, Status>>>(
        self: Box<Self>,
        serve: impl FnOnce(Box<Self>) -> F,
    ) -> Result<Response, Status> {
        if !self.is_upgrade() {
            return serve(self).await;
        }
        let accept = accept::json_only(&self.head.headers)?;
        let mut response = serve(self.without_upgrade().accepting(accept)).await?;
        (response.status() == StatusCode::OK).then(|| response.extensions_mut().insert(Rewritten));
        Ok(response)
    }

    pub fn accepting_json(self: Box<Self>) -> Box<Self> {
        self.accepting(HeaderValue::from_static("application/json"))
    }
}

/// Sending the request upstream, with the caller's own credentials.
impl Exchange {
    pub async fn forward(mut self: Box<Self>) -> Result<Response, Status> {
        let uri = self.head.uri.clone();
        let target = self.upstream_target(uri.path_and_query().map_or("/", |target| target.as_str()));
        if let Some(names) = &self.backend.third_party {
            self.head.headers = names.rename(&self.head.headers);
        }
        let request = (self.body.take(), self.head);
        let sending =
            self.identity.client(&self.backend).send(&target, Request::from_parts(request.1, request.0));
        let mut response = sending.await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            headers::remove_hop_by_hop(response.headers_mut());
        }
        match (&self.info.workspace, &self.info.shard) {
            (Some(workspace), _) => headers::prefix_redirect("clusters", workspace, response.headers_mut()),
            (_, Some(shard)) => headers::prefix_redirect("shards", shard, response.headers_mut()),
            _ => {}
        }
        Ok(response)
    }

    /// Forwards a request whose response the caller of this function rewrites.
    pub async fn forward_for_rewriting(self: Box<Self>, verb: Verb) -> Result<Reply<Rewritable>, Status> {
        let format = Format::negotiate(&self.head.headers, verb)?;
        let response = self.without_upgrade().accepting(format.accept(verb)).forward().await?;
        if !matches!(response.status(), StatusCode::OK | StatusCode::CREATED | StatusCode::ACCEPTED) {
            return Ok(Reply::Other(response));
        }
        let (mut head, chunks) = open(response);
        head.extensions.insert(Rewritten);
        Ok(Reply::Success(Rewritable { head, chunks, format }))
    }

    /// The caller's raw path and query, with the prefix added or removed as the backend needs it.
    fn upstream_target<'a>(&self, raw: &'a str) -> Cow<'a, str> {
        let Self { info, to, backend, .. } = self;
        match to.workspace() {
            Some(workspace) if to.via == Via::Implied => backend.url(workspace, raw).into(),
            _ if info.shard.is_some() || info.workspace.is_some() && !backend.is_kcp() => {
                let rest = &raw[info.prefix_len..];
                let after_slash = ["/", "%2F", "%2f"].into_iter().find_map(|slash| rest.strip_prefix(slash));
                format!("/{}", after_slash.unwrap_or(rest)).into()
            }
            _ => raw.into(),
        }
    }
}

impl RequestBody {
    fn take(&mut self) -> Body {
        match std::mem::replace(self, Self::Buffered(Bytes::new())) {
            Self::Streaming(body) => body.into_inner(),
            Self::Buffered(bytes) => body::full(bytes),
        }
    }
}

/// Splits a response into its decoded body, and a head that no longer describes the original bytes.
pub fn open(response: Response) -> (http::response::Parts, Chunks) {
    let (mut head, body) = response.into_parts();
    let chunks = Chunks::new(&head.headers, body);
    headers::remove_representation(&mut head.headers);
    (head, chunks)
}
