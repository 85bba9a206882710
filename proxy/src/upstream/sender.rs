//! Sends a request to one server: on which connection, and whether again.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header, request::Parts, uri::Authority};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Chunks, Error,
    client::within,
    login::Material,
    pool::{Lane, Pool},
};
use crate::{
    api::{Body, REMOTE_USER, Request, Response, bearer_token, body},
    cache::Cache,
    metrics::METRICS,
};

/// Bodies up to this size are kept, so that their request can be sent again.
const REPLAY_BYTES: u32 = 256 << 10;
/// For all such bodies together, and apart for those that anyone can send.
static REPLAY_ROOM: Semaphore = Semaphore::const_new(64 << 20);
static TRIALS_REPLAY_ROOM: Semaphore = Semaphore::const_new(8 << 20);
/// Go answers headers that are too large by closing the HTTP/2 connection, with everyone's streams.
const MAX_SHARED_HEAD: usize = 128 << 10;
/// A server that is shutting down closes many connections in a row.
const ATTEMPTS: usize = 16;
const MAX_ACCEPTED: u64 = 100_000;
const ACCEPTED_LIFETIME: Duration = Duration::from_secs(3600);
const TRUST_LIFETIME: Duration = Duration::from_secs(60);

/// Whom a client's requests come from.
#[derive(Clone, Copy)]
pub enum Role {
    /// The login's own user.
    Own,
    /// Callers who bring their tokens.
    Bearer,
    /// Users whom `X-Remote-*` names. `probe` is a path that takes authentication.
    Relay { probe: &'static str },
}

pub struct Sender {
    pub server: Authority,
    pub base_path: String,
    pool: ArcSwap<Pool>,
    knowledge: Knowledge,
}

enum Knowledge {
    None,
    /// The tokens that have worked, by a keyed hash.
    Accepted(RandomState, Cache<u64, ()>),
    /// Whether the server takes a pool's certificate for a front proxy's.
    Trusted(&'static str, Cache<u64, Result<(), Error>>),
}

impl Sender {
    pub fn new(server: Authority, base_path: &str, material: &Material, role: Role) -> Self {
        Self {
            pool: ArcSwap::from_pointee(Pool::new(server.clone(), material.tls.clone())),
            server,
            base_path: base_path.to_owned(),
            knowledge: match role {
                Role::Own => Knowledge::None,
                Role::Bearer => Knowledge::Accepted(RandomState::new(), Cache::new(MAX_ACCEPTED)),
                Role::Relay { probe } => Knowledge::Trusted(probe, Cache::new(4)),
            },
        }
    }

    pub async fn send(&self, material: &Material, target: &str, request: Request) -> Result<Response, Error> {
        let (mut head, content) = request.into_parts();
        head.uri = self.uri(target)?;
        head.extensions.clear();
        material.credentials.apply(&mut head.headers).await?;
        let pool = self.pool(material);
        if let Knowledge::Trusted(probe, verdicts) = &self.knowledge {
            verdicts.get_or_load(pool.id, || self.try_trust(&pool, probe)).await?;
        }
        let is_alone = head.headers.contains_key(header::UPGRADE)
            || target.len() + size_of_list(&head.headers) > MAX_SHARED_HEAD;
        let bearer = match &self.knowledge {
            Knowledge::Accepted(keys, accepted) if !is_alone => {
                Some((bearer_token(&head.headers).map(|token| keys.hash_one(token)), accepted))
            }
            _ => None,
        };
        let lane = match bearer {
            None if is_alone => Lane::Alone,
            None => Lane::Shared,
            Some((Some(token), accepted)) if accepted.get(&token).is_some() => Lane::Shared,
            // A server closes the connection of a request that it cannot authenticate.
            Some((token, _)) => Lane::Trial(token),
        };
        let response = deliver(&pool, lane, &head, content).await?;
        if let Some((Some(token), accepted)) = bearer {
            if response.status() == StatusCode::UNAUTHORIZED {
                accepted.remove(&token);
            } else if matches!(lane, Lane::Trial(_)) && response.status().is_success() {
                accepted.insert(token, (), ACCEPTED_LIFETIME);
            }
        }
        Ok(response)
    }

    /// After a reload, new requests take new connections. Open ones stay on the old.
    fn pool(&self, material: &Material) -> Arc<Pool> {
        let mut pool = self.pool.load_full();
        if !Arc::ptr_eq(&pool.tls, &material.tls) {
            pool = Arc::new(Pool::new(self.server.clone(), material.tls.clone()));
            self.pool.store(pool.clone());
        }
        pool
    }

    /// A front proxy's certificate alone is nobody's. If it is a user's instead, the server
    /// ignores `X-Remote-*`, and every caller would act as that user.
    async fn try_trust(&self, pool: &Pool, probe: &str) -> (Result<(), Error>, Duration) {
        let ask = async |user: Option<&'static str>| {
            let (mut head, content) = Request::new(body::empty()).into_parts();
            head.uri = self.uri(probe)?;
            head.headers.extend(user.map(|user| (REMOTE_USER, HeaderValue::from_static(user))));
            let (head, content) = deliver(pool, Lane::Trial(None), &head, content).await?.into_parts();
            let answer = Error::refusal(head.status, &Chunks::new(&head.headers, content).collect().await?);
            let is_anonymous = head.status == StatusCode::FORBIDDEN
                && answer.to_string().contains(r#"User "system:anonymous""#);
            Ok::<_, Error>((head.status, is_anonymous))
        };
        let verdict = within(Duration::from_secs(10), async {
            let (code, is_anonymous) = ask(None).await?;
            // A server with no --client-ca-file takes the certificate alone for no credential.
            let is_trusted = code == StatusCode::UNAUTHORIZED
                || is_anonymous
                    && matches!(
                        ask(Some("vwproxy:probe")).await?,
                        (StatusCode::OK | StatusCode::FORBIDDEN, false)
                    );
            Ok((code, is_trusted))
        });
        let error = match verdict.await {
            Ok((_, true)) => return (Ok(()), TRUST_LIFETIME),
            Ok((code, false)) => Error::Unreachable(format!(
                "cannot relay certificate users: {} answers {code} to upstream.requestHeader's certificate alone, not 401; \
                 have its --requestheader-client-ca-file sign that certificate, and not its --client-ca-file",
                self.server
            )),
            Err(error @ Error::Unreachable(_)) => error,
            Err(error) => Error::Unreachable(format!("cannot relay certificate users: {error}")),
        };
        (Err(error), Duration::from_secs(1))
    }

    fn uri(&self, target: &str) -> Result<Uri, Error> {
        let uri = http::uri::PathAndQuery::try_from([&self.base_path, target].concat());
        Ok(uri.map_err(|error| bad_request(format!("cannot build the upstream URL: {error}")))?.into())
    }
}

/// As HTTP/2 counts it.
fn size_of_list(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum()
}

/// Sends again only what the server did not get, or what changes nothing.
async fn deliver(pool: &Pool, lane: Lane, head: &Parts, content: Body) -> Result<Response, Error> {
    let size = if content.is_end_stream() { Some(0) } else { content.size_hint().upper() };
    let size = size.and_then(|size| u32::try_from(size).ok()).filter(|size| *size <= REPLAY_BYTES);
    let room = if matches!(lane, Lane::Shared) { &REPLAY_ROOM } else { &TRIALS_REPLAY_ROOM };
    let Some(_room) = size.and_then(|size| room.try_acquire_many(size).ok()) else {
        return pool.send(head, content, lane).await;
    };
    let mut whole = Bytes::new();
    if !content.is_end_stream() {
        let content = Box::pin(content.collect()).await;
        whole = content
            .map_err(|error| bad_request(format!("cannot read the request body: {error}")))?
            .to_bytes();
    }
    let repeatable = matches!(head.method, Method::GET | Method::HEAD) && !matches!(lane, Lane::Alone);
    let started = Instant::now();
    let mut attempt = 1;
    loop {
        let content = if whole.is_empty() { body::empty() } else { body::full(whole.clone()) };
        let outcome = pool.send(head, content, lane).await;
        let safe = match &outcome {
            Err(Error::TurnedAway(_)) => true,
            Err(Error::Broken(_)) => repeatable && attempt < 3,
            _ => false,
        };
        // Retries are for a connection that was closing, not for a server that is slow.
        if !safe || attempt == ATTEMPTS || started.elapsed() > Duration::from_secs(2) {
            return outcome;
        }
        METRICS.retries.inc();
        attempt += 1;
    }
}

fn bad_request(message: String) -> Error {
    Error::Refused { code: StatusCode::BAD_REQUEST, message }
}
