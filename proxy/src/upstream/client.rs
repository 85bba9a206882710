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
    rewrite::Malformed,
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
    pool: Pool,
    base_path: String,
    credentials: Credentials,
}

impl Client {
    /// Dials `config`'s cluster as `config`'s user, under `base_path`.
    pub async fn new(config: &kube_client::Config, base_path: &str) -> anyhow::Result<Self> {
        let credentials = Credentials::new(config).await?;
        Ok(Self { pool: Pool::new(Dialer::new(config)?), base_path: base_path.to_owned(), credentials })
    }

    pub fn server(&self) -> String {
        format!("https://{}{}", self.pool.dialer.authority, self.base_path)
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
            return self.pool.send(Request::from_parts(head, content), offer).await;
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
            let outcome =
                self.pool.send(Request::from_parts(head.clone(), body::full(content.clone())), offer).await;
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
        let headers = HeaderMap::from_iter([(header::ACCEPT, accept)]);
        within(ANSWER_TIMEOUT, self.expect_success(Method::GET, target, headers, Bytes::new())).await
    }

    pub async fn get_json<T: DeserializeOwned>(&self, target: &str) -> Result<T, Error> {
        self.exchange_json(Method::GET, target, HeaderMap::new(), Bytes::new()).await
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
        let answer = async { self.expect_success(method, target, headers, content).await?.collect().await };
        Ok(serde_json::from_slice(&within(LOOKUP_TIMEOUT, answer).await?).map_err(Malformed::from)?)
    }

    async fn expect_success(
        &self,
        method: Method,
        target: &str,
        mut headers: HeaderMap,
        content: Bytes,
    ) -> Result<Chunks, Error> {
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        let mut request = Request::new(body::full(content));
        (*request.method_mut(), *request.headers_mut()) = (method, headers);
        let (head, content) = Box::pin(self.send(target, request)).await?.into_parts();
        let chunks = Chunks::new(&head.headers, content);
        match head.status {
            StatusCode::OK | StatusCode::CREATED => Ok(chunks),
            code => Err(Error::refusal(code, &chunks.collect().await.unwrap_or_default())),
        }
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
