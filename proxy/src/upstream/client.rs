//! One server and one identity.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body::Body as _;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;

use super::{
    Chunks, Error,
    credentials::Credentials,
    dial::{Dialer, Offer},
    pool::Pool,
};
use crate::{
    api::{Request, Response, body},
    rewrite::{Malformed, pruned},
};

/// Bodies up to this size are kept, so that their request can be sent again.
const REPLAY_BYTES: u64 = 256 << 10;
/// A server closes the connection on each bad token, and a burst of them takes several in a row.
const ATTEMPTS: usize = 16;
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
    base_path: String,
    credentials: Credentials,
}

enum Transport {
    Pool(Box<Pool>),
    #[cfg(test)]
    InMemory(InMemory),
}

/// A server that the model test reaches without sockets.
#[cfg(test)]
pub type InMemory = std::sync::Arc<dyn Fn(Request) -> Response + Send + Sync>;

impl Transport {
    async fn send(&self, request: Request, offer: Offer) -> Result<Response, Error> {
        match self {
            Self::Pool(pool) => pool.send(request, offer).await,
            #[cfg(test)]
            Self::InMemory(server) => Ok(server(request)),
        }
    }
}

impl Client {
    /// Dials `config`'s cluster as `config`'s user, under `base_path`.
    pub async fn new(config: &kube_client::Config, base_path: &str) -> anyhow::Result<Self> {
        let credentials = Credentials::new(config).await?;
        let dialer = Dialer::new(config)?;
        let server = format!("https://{}{base_path}", dialer.authority);
        Ok(Self {
            transport: Transport::Pool(Box::new(Pool::new(dialer))),
            server,
            base_path: base_path.to_owned(),
            credentials,
        })
    }

    #[cfg(test)]
    pub fn in_memory(server: InMemory) -> Self {
        let (transport, credentials) = (Transport::InMemory(server), Credentials::default());
        Self { transport, server: String::new(), base_path: String::new(), credentials }
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    pub fn impersonates(&self) -> bool {
        self.credentials.impersonates()
    }

    pub async fn authorization(&self) -> Result<Option<HeaderValue>, Error> {
        self.credentials.authorization().await
    }

    /// Sends `request` to `target`, a raw path and query, and returns whatever the server answers.
    pub async fn send(&self, target: &str, request: Request) -> Result<Response, Error> {
        let (mut head, content) = request.into_parts();
        let uri = http::uri::PathAndQuery::try_from(format!("{}{target}", self.base_path));
        head.uri =
            uri.map_err(|error| bad_request(format!("cannot build the upstream URL: {error}")))?.into();
        head.extensions.clear();
        self.credentials.apply(&mut head.headers).await?;
        let offer = if head.headers.contains_key(header::UPGRADE) { Offer::Http1 } else { Offer::Any };

        if content.size_hint().upper().is_none_or(|size| size > REPLAY_BYTES) && !content.is_end_stream() {
            return self.transport.send(Request::from_parts(head, content), offer).await;
        }
        let content = tokio::time::timeout(ANSWER_TIMEOUT, content.collect()).await;
        let content = content.unwrap_or_else(|late| Err(late.into()));
        let content = content
            .map_err(|error| bad_request(format!("cannot read the request body: {error}")))?
            .to_bytes();
        let repeatable = matches!(head.method, Method::GET | Method::HEAD) && matches!(offer, Offer::Any);
        let started = tokio::time::Instant::now();
        let mut attempt = 1;
        loop {
            let outcome = self
                .transport
                .send(Request::from_parts(head.clone(), body::full(content.clone())), offer)
                .await;
            let safe = match &outcome {
                Err(Error::TurnedAway(_)) => true,
                Err(Error::Broken(_)) => repeatable && attempt < 3,
                _ => false,
            };
            // Retries are for a connection that was closing, not for a server that is slow.
            if !safe || attempt == ATTEMPTS || started.elapsed() > Duration::from_secs(2) {
                return outcome;
            }
            attempt += 1;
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
        within(ANSWER_TIMEOUT, async { expect_success(self.try_get(headers, target, accept).await?).await })
            .await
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
        let (head, content) = Box::pin(self.send(target, request)).await?.into_parts();
        Ok((head.status, Chunks::new(&head.headers, content)))
    }
}

async fn expect_success((code, chunks): (StatusCode, Chunks)) -> Result<Chunks, Error> {
    match code {
        StatusCode::OK | StatusCode::CREATED => Ok(chunks),
        _ => Err(Error::refusal(code, &chunks.collect().await.unwrap_or_default())),
    }
}

fn bad_request(message: String) -> Error {
    Error::Refused { code: StatusCode::BAD_REQUEST, message }
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let late = || Err(Error::Broken(format!("the server did not answer within {limit:?}")));
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| late())
}
