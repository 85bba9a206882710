//! Sends requests to one server. Decides which connections a request may share, and whether to retry it.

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
    dial::Tls,
    login::LoginState,
    plugin::Plugin,
    pool::{Isolation, Pool},
    with_timeout,
};
use crate::{
    api::{Body, REMOTE_USER, Request, Response, bearer_token, body, request::RequestInfo},
    cache::Cache,
    metrics::METRICS,
};

/// Request bodies up to this size are buffered, so that the request can be retried.
const MAX_RETRY_BODY: u32 = 256 << 10;
/// The bytes of all buffered bodies together. Requests that cannot use shared connections have a separate
/// budget, since anyone can send those.
static RETRY_BUDGET: Semaphore = Semaphore::const_new(64 << 20);
static UNVERIFIED_RETRY_BUDGET: Semaphore = Semaphore::const_new(8 << 20);
/// A request whose URL and headers are larger than this gets its own connection. When headers are too large,
/// a Go server closes the HTTP/2 connection, with all its streams.
const MAX_SHARED_HEAD: usize = 128 << 10;
/// The most attempts for one request. It is high, since a server that is shutting down closes many
/// connections in a row.
const MAX_ATTEMPTS: usize = 16;
const MAX_ACCEPTED_TOKENS: u64 = 100_000;
const ACCEPTED_TOKEN_TTL: Duration = Duration::from_secs(3600);
const TRUST_TTL: Duration = Duration::from_secs(60);

/// Whose identity a client's requests carry.
#[derive(Clone, Copy)]
pub enum Role {
    /// The login's own user.
    Own,
    /// Callers, each with their own bearer token.
    Bearer,
    /// The users named in `X-Remote-*` headers. `probe` is a path that requires authentication, for checking
    /// that the server honours those headers.
    Relay { probe: &'static str },
}

pub struct Sender {
    pub server: Authority,
    pub base_path: String,
    pool: ArcSwap<Pool>,
    auth_cache: AuthCache,
}

/// What the sender remembers about the credentials that the server accepts.
enum AuthCache {
    None,
    /// The keyed hashes of the tokens that the server has accepted.
    Accepted(RandomState, Cache<u64, ()>),
    /// The probe's path and, by pool ID, whether the server treats the client certificate as a front proxy's.
    Trusted(&'static str, Cache<u64, Result<(), Error>>),
}

impl Sender {
    pub fn new(server: Authority, base_path: &str, login: &LoginState, role: Role) -> Self {
        Self {
            pool: ArcSwap::from_pointee(Pool::new(server.clone(), login.tls.clone())),
            server,
            base_path: base_path.to_owned(),
            auth_cache: match role {
                Role::Own => AuthCache::None,
                Role::Bearer => AuthCache::Accepted(RandomState::new(), Cache::new(MAX_ACCEPTED_TOKENS)),
                Role::Relay { probe } => AuthCache::Trusted(probe, Cache::new(4)),
            },
        }
    }

    pub async fn send(&self, login: &LoginState, target: &str, request: Request) -> Result<Response, Error> {
        let (mut head, body) = request.into_parts();
        head.uri = self.uri(target)?;
        head.extensions.clear();
        if let Some(plugin) = login.credentials.plugin() {
            return Box::pin(self.send_with_plugin(login, plugin, head, body)).await;
        }
        login.credentials.apply(&mut head.headers).await?;
        self.send_as_is(&login.tls, &head, body).await
    }

    /// After a 401 the plugin is run again, and a request without a body is repeated with what it returns.
    async fn send_with_plugin(
        &self,
        login: &LoginState,
        plugin: &Arc<Plugin>,
        head: Parts,
        body: Body,
    ) -> Result<Response, Error> {
        let attempt = async |mut head: Parts, body| {
            let issued = login.credentials.apply(&mut head.headers).await?;
            let certificate = issued.as_ref().and_then(|issued| issued.certificate.as_ref());
            let tls = certificate.map_or_else(|| Ok(login.tls.clone()), |it| login.tls_with(it))?;
            Ok::<_, Error>((self.send_as_is(&tls, &head, body).await?, issued))
        };
        let repeatable = body.is_end_stream().then(|| head.clone());
        let (response, issued) = attempt(head, body).await?;
        if let Some(refused) = issued.filter(|_| response.status() == StatusCode::UNAUTHORIZED)
            && plugin.replace(&refused).await
            && let Some(head) = repeatable
        {
            return Ok(attempt(head, body::empty()).await?.0);
        }
        Ok(response)
    }

    /// Sends a request that has its credentials, on a connection with the settings `tls`.
    async fn send_as_is(&self, tls: &Arc<Tls>, head: &Parts, body: Body) -> Result<Response, Error> {
        let pool = self.pool(tls);
        if let AuthCache::Trusted(probe, results) = &self.auth_cache {
            results.get_or_load(pool.id, || self.probe_trust(&pool, probe)).await?;
        }
        let is_dedicated = self.is_dedicated(head);
        let bearer = match &self.auth_cache {
            AuthCache::Accepted(keys, accepted) if !is_dedicated => {
                Some((bearer_token(&head.headers).map(|token| keys.hash_one(token)), accepted))
            }
            _ => None,
        };
        let isolation = match bearer {
            None if is_dedicated => Isolation::Dedicated,
            None => Isolation::Shared,
            Some((Some(token), accepted)) if accepted.get(&token).is_some() => Isolation::Shared,
            Some((token, _)) => Isolation::Unverified(token),
        };
        let response = send_with_retries(&pool, isolation, head, body).await?;
        if let Some((Some(token), accepted)) = bearer {
            if response.status() == StatusCode::UNAUTHORIZED {
                accepted.remove(&token);
            } else if matches!(isolation, Isolation::Unverified(_)) && response.status().is_success() {
                accepted.insert(token, (), ACCEPTED_TOKEN_TTL);
            }
        }
        Ok(response)
    }

    /// Whether a request needs a connection of its own, since it could end or cannot use a shared one.
    fn is_dedicated(&self, head: &Parts) -> bool {
        let uri = head.uri.path_and_query().map_or("", |it| it.as_str());
        head.headers.contains_key(header::UPGRADE)
            || uri.len() + header_list_size(&head.headers) > MAX_SHARED_HEAD
            || is_workload_stream(&head.method, uri.strip_prefix(&self.base_path).unwrap_or(uri))
    }

    /// Returns the pool, and replaces it first if a reload or a plugin has changed the TLS settings. Requests
    /// in flight keep their old connections.
    fn pool(&self, tls: &Arc<Tls>) -> Arc<Pool> {
        let mut pool = self.pool.load_full();
        if !Arc::ptr_eq(&pool.tls, tls) {
            pool = Arc::new(Pool::new(self.server.clone(), tls.clone()));
            self.pool.store(pool.clone());
        }
        pool
    }

    /// Checks that the server treats the client certificate as a front proxy's, which authenticates nobody
    /// without `X-Remote-*` headers. If the server took it for a user's, it would ignore those headers, and
    /// every caller would act as that user. Returns the result, and how long to cache it.
    async fn probe_trust(&self, pool: &Pool, probe: &str) -> (Result<(), Error>, Duration) {
        let send_probe = async |user: Option<&'static str>| {
            let (mut head, body) = Request::new(body::empty()).into_parts();
            head.uri = self.uri(probe)?;
            head.headers.extend(user.map(|user| (REMOTE_USER, HeaderValue::from_static(user))));
            let (head, body) =
                send_with_retries(pool, Isolation::Unverified(None), &head, body).await?.into_parts();
            let error = Error::refusal(head.status, &Chunks::new(&head.headers, body).collect().await?);
            let is_anonymous = head.status == StatusCode::FORBIDDEN
                && error.to_string().contains(r#"User "system:anonymous""#);
            Ok::<_, Error>((head.status, is_anonymous))
        };
        let result = with_timeout(Duration::from_secs(10), async {
            let (code, is_anonymous) = send_probe(None).await?;
            // A server without --client-ca-file treats the certificate alone as anonymous. In that case,
            // check that a user header makes the request authenticated.
            let is_trusted = code == StatusCode::UNAUTHORIZED
                || is_anonymous
                    && matches!(
                        send_probe(Some("vwproxy:probe")).await?,
                        (StatusCode::OK | StatusCode::FORBIDDEN, false)
                    );
            Ok((code, is_trusted))
        });
        let error = match result.await {
            Ok((_, true)) => return (Ok(()), TRUST_TTL),
            Ok((code, false)) => Error::Unreachable(format!(
                "cannot relay users: {} answers {code} to upstream.requestHeader's certificate alone, not 401; \
                 have its --requestheader-client-ca-file sign that certificate, and not its --client-ca-file",
                self.server
            )),
            Err(error @ Error::Unreachable(_)) => error,
            Err(error) => Error::Unreachable(format!("cannot relay users: {error}")),
        };
        (Err(error), Duration::from_secs(1))
    }

    fn uri(&self, target: &str) -> Result<Uri, Error> {
        let uri = http::uri::PathAndQuery::try_from([&self.base_path, target].concat());
        Ok(uri.map_err(|error| bad_request(format!("cannot build the upstream URL: {error}")))?.into())
    }
}

/// Whether `target` follows a log or goes through a `proxy` subresource. A workload chooses the size of those
/// responses' frames, and h2 closes a connection on which too many small frames wait for a paused caller.
fn is_workload_stream(method: &Method, target: &str) -> bool {
    // Spares most requests a second parse.
    let path = target.split('?').next().unwrap_or_default();
    if !(path.contains("/log") || path.contains("/proxy") || path.contains('%')) {
        return false;
    }
    let info = target.parse().ok().and_then(|uri| RequestInfo::parse(method, &uri).ok());
    info.is_some_and(|info| {
        let is_log = info.resource().is_some_and(|it| it.subresource.as_deref() == Some("log"));
        info.is_proxied() || is_log && info.query.flag("follow") == Some(true)
    })
}

/// Returns the size of `headers`, as HTTP/2 counts it for SETTINGS_MAX_HEADER_LIST_SIZE.
fn header_list_size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum()
}

/// Sends a request, and retries it only if the server did not process it, or if it is a GET or HEAD.
async fn send_with_retries(
    pool: &Pool,
    isolation: Isolation,
    head: &Parts,
    body: Body,
) -> Result<Response, Error> {
    let size = if body.is_end_stream() { Some(0) } else { body.size_hint().upper() };
    let size = size.and_then(|size| u32::try_from(size).ok()).filter(|size| *size <= MAX_RETRY_BODY);
    let budget =
        if matches!(isolation, Isolation::Shared) { &RETRY_BUDGET } else { &UNVERIFIED_RETRY_BUDGET };
    let Some(_permit) = size.and_then(|size| budget.try_acquire_many(size).ok()) else {
        return pool.send(head, body, isolation).await;
    };
    let mut buffered = Bytes::new();
    if !body.is_end_stream() {
        let body = Box::pin(body.collect()).await;
        buffered =
            body.map_err(|error| bad_request(format!("cannot read the request body: {error}")))?.to_bytes();
    }
    let is_idempotent =
        matches!(head.method, Method::GET | Method::HEAD) && !matches!(isolation, Isolation::Dedicated);
    let started = Instant::now();
    let mut attempt = 1;
    loop {
        let body = if buffered.is_empty() { body::empty() } else { body::full(buffered.clone()) };
        let outcome = pool.send(head, body, isolation).await;
        let may_retry = match &outcome {
            Err(Error::NotProcessed(_)) => true,
            Err(Error::Broken(_)) => is_idempotent && attempt < 3,
            _ => false,
        };
        // Retries are for a connection that was closing, not for a server that is slow.
        if !may_retry || attempt == MAX_ATTEMPTS || started.elapsed() > Duration::from_secs(2) {
            return outcome;
        }
        METRICS.retries.inc();
        attempt += 1;
    }
}

fn bad_request(message: String) -> Error {
    Error::refused(StatusCode::BAD_REQUEST, message)
}
