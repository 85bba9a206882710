//! A client for one API server, with one identity.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{TryFutureExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{Chunks, Error, Login, Role, dial, retry::Outage, sender::Sender, with_timeout};
use crate::{
    api::{Request, Response, body},
    cache::Cache,
    rewrite::{Malformed, pruned},
};

/// The timeout for a small JSON request, including the response's body.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for a response's headers. It is just over the API server's own request timeout of 60 s.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(65);
const USER_AGENT: &str = concat!("vwproxy/", env!("CARGO_PKG_VERSION"));
const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// Every client has its own connections, so one client's certificate never authenticates another's request.
pub struct Client {
    transport: Transport,
    /// The server's URL.
    server: String,
    pub login: Arc<Login>,
    role: Role,
    pub outage: Outage,
    /// The server's revision as a recent list of each resource gave it. Reflectors share these lists.
    pub(super) revisions: Cache<String, Option<u64>>,
}

enum Transport {
    Direct(Box<Sender>),
    Routed(RouteFn),
    #[cfg(test)]
    InMemory(InMemory),
}

/// Given a raw path and query, returns the client of the shard that serves it, and the path and query to use
/// on that shard.
pub type RouteFn = Box<dyn Fn(&str) -> BoxFuture<'_, Result<(Arc<Client>, String), Error>> + Send + Sync>;

/// A server that the model test reaches without sockets.
#[cfg(test)]
pub type InMemory = Arc<dyn Fn(Request) -> Response + Send + Sync>;

impl Client {
    /// Creates a client for the host of `url`. It puts `base_path` before the path of every request.
    pub fn new(url: &Uri, base_path: &str, login: Arc<Login>, role: Role) -> anyhow::Result<Self> {
        let sender = Sender::new(dial::authority(url)?, base_path, &login.current(), role);
        let server = format!("https://{}{base_path}", sender.server);
        Ok(Self::over(Transport::Direct(Box::new(sender)), server, login, role))
    }

    /// Returns a client with the same identity for another URL.
    pub fn at(&self, url: &Uri) -> anyhow::Result<Self> {
        Self::new(url, url.path().trim_end_matches('/'), self.login.clone(), self.role)
    }

    /// Returns a client with the same identity that lets `route` choose the server for each request.
    pub fn routed(&self, route: RouteFn) -> Self {
        self.with_transport(Transport::Routed(route))
    }

    #[cfg(test)]
    pub fn in_memory(&self, server: InMemory) -> Self {
        self.with_transport(Transport::InMemory(server))
    }

    fn with_transport(&self, transport: Transport) -> Self {
        Self::over(transport, self.server.clone(), self.login.clone(), self.role)
    }

    fn over(transport: Transport, server: String, login: Arc<Login>, role: Role) -> Self {
        Self { transport, server, login, role, outage: Outage::default(), revisions: Cache::new(8) }
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    pub fn impersonates(&self) -> bool {
        self.login.current().credentials.impersonates()
    }

    pub async fn authorization(&self) -> Result<Option<HeaderValue>, Error> {
        self.login.current().credentials.authorization().await
    }

    /// Sends `request` to `target`, a raw path and query. Returns the response, whatever its status.
    pub async fn send(&self, target: &str, request: Request) -> Result<Response, Error> {
        let routed;
        let (client, target) = match &self.transport {
            Transport::Routed(route) => {
                routed = route(target).await?;
                (&*routed.0, routed.1.as_str())
            }
            _ => (self, target),
        };
        match &client.transport {
            Transport::Direct(sender) => sender.send(&client.login.current(), target, request).await,
            Transport::Routed(_) => Err(Error::Unreachable("cannot route a request twice".into())),
            #[cfg(test)]
            Transport::InMemory(server) => {
                let (mut head, body) = request.into_parts();
                head.uri = target.parse().unwrap();
                Ok(server(Request::from_parts(head, body)))
            }
        }
    }

    /// Sends a GET and returns the response's body. Fails unless the request succeeded.
    pub async fn get(&self, target: &str, accept: HeaderValue) -> Result<Chunks, Error> {
        self.get_as(HeaderMap::new(), target, accept).await
    }

    /// Like `get`, with a caller's identity in `headers`.
    pub fn get_as<'a>(
        &'a self,
        headers: HeaderMap,
        target: &'a str,
        accept: HeaderValue,
    ) -> impl Future<Output = Result<Chunks, Error>> {
        self.try_get(headers, target, accept).and_then(expect_success)
    }

    /// Like `get_as`, but returns the status and body of a failed request too, unless it has a `Retry-After`.
    pub fn try_get<'a>(
        &'a self,
        mut headers: HeaderMap,
        target: &'a str,
        accept: HeaderValue,
    ) -> impl Future<Output = Result<(StatusCode, Chunks), Error>> {
        headers.insert(header::ACCEPT, accept);
        with_timeout(RESPONSE_TIMEOUT, self.exchange(Method::GET, target, headers, Bytes::new()))
    }

    pub async fn get_json<T: DeserializeOwned>(&self, target: &str) -> Result<T, Error> {
        self.get_json_as(HeaderMap::new(), target).await
    }

    pub async fn get_json_as<T: DeserializeOwned>(
        &self,
        headers: HeaderMap,
        target: &str,
    ) -> Result<T, Error> {
        self.exchange_json(Method::GET, target, headers, Bytes::new()).await
    }

    /// Gets an object or a list that tenants can write. Unlike `get_json`, this tolerates any depth of
    /// nesting, so a tenant cannot make the lookup fail.
    pub async fn get_object(&self, target: &str) -> Result<serde_json::Value, Error> {
        let read = async { self.get(target, JSON).await?.collect().await };
        Ok(pruned(&with_timeout(LOOKUP_TIMEOUT, read).await?)?)
    }

    pub async fn post_json<T: DeserializeOwned>(
        &self,
        target: &str,
        mut headers: HeaderMap,
        body: &serde_json::Value,
    ) -> Result<T, Error> {
        headers.insert(header::CONTENT_TYPE, JSON);
        self.exchange_json(Method::POST, target, headers, body.to_string().into()).await
    }

    pub async fn merge_patch(&self, target: &str, patch: &serde_json::Value) -> Result<(), Error> {
        let media_type = HeaderValue::from_static("application/merge-patch+json");
        let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, media_type)]);
        self.exchange_json::<IgnoredAny>(Method::PATCH, target, headers, patch.to_string().into())
            .await
            .map(drop)
    }

    async fn exchange_json<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<T, Error> {
        headers.insert(header::ACCEPT, JSON);
        let read = async {
            expect_success(self.exchange(method, target, headers, body).await?).await?.collect().await
        };
        Ok(serde_json::from_slice(&with_timeout(LOOKUP_TIMEOUT, read).await?).map_err(Malformed::from)?)
    }

    /// Builds the request at once, so that the future holds only a pointer to it.
    fn exchange<'a>(
        &'a self,
        method: Method,
        target: &'a str,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> impl Future<Output = Result<(StatusCode, Chunks), Error>> {
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        let mut request = Request::new(body::full(body));
        (*request.method_mut(), *request.headers_mut()) = (method, headers);
        let sending: BoxFuture<'_, _> = Box::pin(self.send(target, request));
        async move {
            let (code, retry_after, chunks) = self.open(sending.await)?;
            match retry_after {
                None => Ok((code, chunks)),
                seconds => Err(Box::pin(refusal(code, chunks)).await.with_retry_after(seconds)),
            }
        }
    }

    /// Records whether the server is down. Returns the response's status, its `Retry-After` and its body.
    fn open(&self, outcome: Result<Response, Error>) -> Result<(StatusCode, Option<u64>, Chunks), Error> {
        self.outage.record(match &outcome {
            Ok(response) => matches!(response.status().as_u16(), 429 | 502..=504),
            Err(error) => error.is_temporary(),
        });
        let (head, body) = outcome?.into_parts();
        let retry_after =
            matches!(head.status.as_u16(), 429 | 500..).then(|| head.headers.get(header::RETRY_AFTER));
        let seconds = retry_after.flatten().and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        Ok((head.status, seconds, Chunks::new(&head.headers, body)))
    }
}

async fn refusal(code: StatusCode, chunks: Chunks) -> Error {
    Error::refusal(code, &chunks.collect().await.unwrap_or_default())
}

async fn expect_success((code, chunks): (StatusCode, Chunks)) -> Result<Chunks, Error> {
    match code {
        StatusCode::OK | StatusCode::CREATED => Ok(chunks),
        _ => Err(Box::pin(refusal(code, chunks)).await),
    }
}
