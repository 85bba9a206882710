//! One server and one identity.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use serde::de::DeserializeOwned;

use super::{Chunks, Error, Login, Role, dial, sender::Sender};
use crate::{
    api::{Request, Response, body},
    rewrite::{Malformed, pruned},
};

/// For a small answer as a whole.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// Just over the API server's own limit.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(65);
const USER_AGENT: &str = concat!("vwproxy/", env!("CARGO_PKG_VERSION"));
const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// Each client has its own connections, so one's certificate never vouches for another's request.
pub struct Client {
    transport: Transport,
    /// The server's URL.
    server: String,
    pub login: Arc<Login>,
    role: Role,
}

enum Transport {
    Direct(Box<Sender>),
    Routed(Router),
    #[cfg(test)]
    InMemory(InMemory),
}

/// From a raw path and query to the client that is to send it, and what it is there.
pub type Router = Box<dyn Fn(&str) -> BoxFuture<'_, Result<(Arc<Client>, String), Error>> + Send + Sync>;

/// A server that the model test reaches without sockets.
#[cfg(test)]
pub type InMemory = Arc<dyn Fn(Request) -> Response + Send + Sync>;

impl Client {
    /// Dials `url`'s host, and puts `base_path` before every target.
    pub fn new(url: &Uri, base_path: &str, login: Arc<Login>, role: Role) -> anyhow::Result<Self> {
        let sender = Sender::new(dial::authority(url)?, base_path, &login.current(), role);
        let server = format!("https://{}{base_path}", sender.server);
        Ok(Self { transport: Transport::Direct(Box::new(sender)), server, login, role })
    }

    /// The same identity at another URL.
    pub fn at(&self, url: &Uri) -> anyhow::Result<Self> {
        Self::new(url, url.path().trim_end_matches('/'), self.login.clone(), self.role)
    }

    /// The same identity, wherever `router` sends each request.
    pub fn routed(&self, router: Router) -> Self {
        self.over(Transport::Routed(router))
    }

    #[cfg(test)]
    pub fn in_memory(&self, server: InMemory) -> Self {
        self.over(Transport::InMemory(server))
    }

    fn over(&self, transport: Transport) -> Self {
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

    /// Sends `request` to `target`, a raw path and query, and returns whatever the server answers.
    pub async fn send(&self, target: &str, request: Request) -> Result<Response, Error> {
        let routed;
        let (client, target) = match &self.transport {
            Transport::Routed(router) => {
                routed = router(target).await?;
                (&*routed.0, routed.1.as_str())
            }
            _ => (self, target),
        };
        match &client.transport {
            Transport::Direct(sender) => sender.send(&client.login.current(), target, request).await,
            Transport::Routed(_) => Err(Error::Unreachable("cannot route a request twice".into())),
            #[cfg(test)]
            Transport::InMemory(server) => {
                let (mut head, content) = request.into_parts();
                head.uri = target.parse().unwrap();
                Ok(server(Request::from_parts(head, content)))
            }
        }
    }

    /// The body of a successful GET.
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

    /// Like `get_as`, whatever the answer's code.
    pub async fn try_get(
        &self,
        mut headers: HeaderMap,
        target: &str,
        accept: HeaderValue,
    ) -> Result<(StatusCode, Chunks), Error> {
        headers.insert(header::ACCEPT, accept);
        within(ANSWER_TIMEOUT, self.exchange(Method::GET, target, headers, Bytes::new())).await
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

    /// For an object or list that tenants can write, whose depth must not fail the lookup.
    pub async fn get_object(&self, target: &str) -> Result<serde_json::Value, Error> {
        let answer = async { self.get(target, JSON).await?.collect().await };
        Ok(pruned(&within(LOOKUP_TIMEOUT, answer).await?)?)
    }

    pub async fn post_json<T: DeserializeOwned>(
        &self,
        target: &str,
        mut headers: HeaderMap,
        content: &serde_json::Value,
    ) -> Result<T, Error> {
        headers.insert(header::CONTENT_TYPE, JSON);
        self.exchange_json(Method::POST, target, headers, content.to_string().into()).await
    }

    async fn exchange_json<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        mut headers: HeaderMap,
        content: Bytes,
    ) -> Result<T, Error> {
        headers.insert(header::ACCEPT, JSON);
        let answer = async {
            expect_success(self.exchange(method, target, headers, content).await?).await?.collect().await
        };
        Ok(serde_json::from_slice(&within(LOOKUP_TIMEOUT, answer).await?).map_err(Malformed::from)?)
    }

    async fn exchange(
        &self,
        method: Method,
        target: &str,
        mut headers: HeaderMap,
        content: Bytes,
    ) -> Result<(StatusCode, Chunks), Error> {
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        let mut request = Request::new(body::full(content));
        (*request.method_mut(), *request.headers_mut()) = (method, headers);
        let sending: BoxFuture<'_, _> = Box::pin(self.send(target, request));
        let (head, content) = sending.await?.into_parts();
        Ok((head.status, Chunks::new(&head.headers, content)))
    }
}

async fn expect_success((code, chunks): (StatusCode, Chunks)) -> Result<Chunks, Error> {
    match code {
        StatusCode::OK | StatusCode::CREATED => Ok(chunks),
        _ => Err(Error::refusal(code, &chunks.collect().await.unwrap_or_default())),
    }
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let late = || Err(Error::Broken(format!("the server did not answer within {limit:?}")));
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| late())
}
