//! A client for one API server, with one identity.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use serde::de::DeserializeOwned;

use super::{Chunks, Error, Login, Role, dial, sender::Sender, with_timeout};
use crate::{
    api::{Request, Response, body},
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
        Ok(Self { transport: Transport::Direct(Box::new(sender)), server, login, role })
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
        Self { transport, server: self.server.clone(), login: self.login.clone(), role: self.role }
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
    pub async fn get_as(
        &self,
        headers: HeaderMap,
        target: &str,
        accept: HeaderValue,
    ) -> Result<Chunks, Error> {
        expect_success(self.try_get(headers, target, accept).await?).await
    }

    /// Like `get_as`, but returns the status and body of a failed request too.
    pub async fn try_get(
        &self,
        mut headers: HeaderMap,
        target: &str,
        accept: HeaderValue,
    ) -> Result<(StatusCode, Chunks), Error> {
        headers.insert(header::ACCEPT, accept);
        with_timeout(RESPONSE_TIMEOUT, self.exchange(Method::GET, target, headers, Bytes::new())).await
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

    async fn exchange(
        &self,
        method: Method,
        target: &str,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<(StatusCode, Chunks), Error> {
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        let mut request = Request::new(body::full(body));
        (*request.method_mut(), *request.headers_mut()) = (method, headers);
        let sending: BoxFuture<'_, _> = Box::pin(self.send(target, request));
        let (head, body) = sending.await?.into_parts();
        Ok((head.status, Chunks::new(&head.headers, body)))
    }
}

async fn expect_success((code, chunks): (StatusCode, Chunks)) -> Result<Chunks, Error> {
    match code {
        StatusCode::OK | StatusCode::CREATED => Ok(chunks),
        _ => Err(Error::refusal(code, &chunks.collect().await.unwrap_or_default())),
    }
}
