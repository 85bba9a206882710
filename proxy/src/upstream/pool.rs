//! The pool of connections to one server.
//!
//! hyper's own pool never opens a second HTTP/2 connection, so watches would use up the server's stream limit
//! and block all other requests. This pool counts streams, and dials again when they run out.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use http::{HeaderValue, StatusCode, Version, header::HOST, request::Parts, uri::Authority};
use hyper::client::conn::{TrySendError, http1};
use hyper_util::rt::TokioIo;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Error, dial::Tls, http2, with_causes};
use crate::{
    api::{
        Body, Request, Response,
        body::{self, BoxError},
    },
    metrics::{Counted, METRICS},
    sync::lock,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most connections for each `Isolation`. They are counted separately, so that one kind of request cannot
/// use up the connections of another.
const MAX_CONNECTIONS: usize = 16_384;
const MAX_IDLE_HTTP1: usize = 64;
/// The concurrent dials for unverified tokens. Tokens are spread over them by hash, so that a slow dial
/// delays few other tokens.
const UNVERIFIED_DIALS: usize = 32;

/// Which other requests may use the same connection as a request.
#[derive(Clone, Copy)]
pub enum Isolation {
    /// The request's credential is known to work, so it shares a connection with all such requests.
    Shared,
    /// The request has a token that has not worked yet, given by its hash, or no token. A server closes the
    /// connection of a request that it cannot authenticate. So until the response arrives, the connection
    /// takes no request with another token.
    Unverified(Option<u64>),
    /// The request gets an HTTP/1.1 connection of its own.
    Dedicated,
}

pub struct Pool {
    pub id: u64,
    pub tls: Arc<Tls>,
    server: Authority,
    shared: Connections,
    unverified: Connections,
    dedicated: Arc<Semaphore>,
    idle: Arc<Mutex<Vec<http1::SendRequest<Body>>>>,
}

struct Connections {
    multiplexed: Mutex<Vec<Multiplexed>>,
    /// Each lock allows one dial at a time, so that a burst of requests shares the new connection.
    dialing: Box<[tokio::sync::Mutex<()>]>,
    slots: Arc<Semaphore>,
}

struct Multiplexed {
    sender: http2::RequestSender,
    streams: Arc<Semaphore>,
    /// The hash of the unverified token whose requests are waiting for a response on this connection, if any
    /// are.
    pending_token: Weak<Option<u64>>,
}

enum Lease {
    Http2 {
        sender: http2::RequestSender,
        stream: OwnedSemaphorePermit,
        _token_guard: Option<Arc<Option<u64>>>,
    },
    Http1(http1::SendRequest<Body>),
}

impl Pool {
    pub fn new(server: Authority, tls: Arc<Tls>) -> Self {
        let slots = || Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let connections = |dials| Connections {
            multiplexed: Mutex::default(),
            dialing: (0..dials).map(|_| tokio::sync::Mutex::new(())).collect(),
            slots: slots(),
        };
        let (shared, unverified) = (connections(1), connections(UNVERIFIED_DIALS));
        Self {
            id: fastrand::u64(..),
            tls,
            server,
            shared,
            unverified,
            dedicated: slots(),
            idle: Arc::default(),
        }
    }

    /// Sends a request whose URI is a path and query.
    pub async fn send(&self, head: &Parts, body: Body, isolation: Isolation) -> Result<Response, Error> {
        let lease = match self.reuse(isolation) {
            Some(lease) => lease,
            None => Box::pin(self.open(isolation)).await?,
        };
        let counted = Counted::new(&METRICS.streams);
        match lease {
            Lease::Http2 { mut sender, stream, _token_guard } => {
                let streams = stream.semaphore().clone();
                let sent = http2::send(&mut sender, &self.server, head, body, (stream, counted));
                let outcome = match sent {
                    Ok(response) => response.await,
                    Err(failure) => Err(failure),
                };
                let is_closing = match &outcome {
                    Ok(response) => {
                        response.status() == StatusCode::UNAUTHORIZED
                            || matches!(isolation, Isolation::Unverified(None))
                    }
                    // Any failure other than a reset of this one stream means that the connection is ending.
                    Err(failure) => !failure.error.is_reset(),
                };
                if is_closing {
                    lock(&self.of(isolation).multiplexed)
                        .retain(|open| !Arc::ptr_eq(&open.streams, &streams));
                }
                outcome.map_err(|failure| self.failure(&failure.error, failure.is_unprocessed))
            }
            Lease::Http1(sender) => {
                Box::pin(self.send_http1(sender, Request::from_parts(head.clone(), body), isolation, counted))
                    .await
            }
        }
    }

    async fn send_http1(
        &self,
        mut sender: http1::SendRequest<Body>,
        mut request: Request,
        isolation: Isolation,
        counted: Counted,
    ) -> Result<Response, Error> {
        let host = HeaderValue::from_str(self.server.as_str()).map_err(|error| self.unreachable(&error))?;
        request.headers_mut().insert(HOST, host);
        *request.version_mut() = Version::HTTP_11;
        let response =
            sender.try_send_request(request).await.map_err(|mut error: TrySendError<Request>| {
                let is_unsent = error.take_message().is_some();
                self.failure(error.error(), is_unsent)
            })?;
        if !matches!(isolation, Isolation::Dedicated) {
            tokio::spawn(keep_when_idle(sender, self.idle.clone()));
        }
        Ok(response.map(|incoming| body::guarded(incoming, counted)))
    }

    fn of(&self, isolation: Isolation) -> &Connections {
        if matches!(isolation, Isolation::Unverified(_)) { &self.unverified } else { &self.shared }
    }

    fn reuse(&self, isolation: Isolation) -> Option<Lease> {
        if matches!(isolation, Isolation::Dedicated) {
            return None;
        }
        let mut multiplexed = lock(&self.of(isolation).multiplexed);
        multiplexed.iter_mut().rev().find_map(|open| open.lease(isolation)).or_else(|| {
            let mut idle = lock(&self.idle);
            std::iter::from_fn(|| idle.pop()).find(|sender| sender.is_ready()).map(Lease::Http1)
        })
    }

    async fn open(&self, isolation: Isolation) -> Result<Lease, Error> {
        let lease = async {
            let _dial_guard = match isolation {
                Isolation::Shared => Some(self.shared.dialing[0].lock().await),
                Isolation::Unverified(token) => {
                    Some(self.unverified.dialing[token.unwrap_or(0) as usize % UNVERIFIED_DIALS].lock().await)
                }
                Isolation::Dedicated => None,
            };
            match self.reuse(isolation) {
                Some(lease) => Ok(lease),
                None => self.connect(isolation).await.inspect(|_| _ = METRICS.dials.of("ok").inc()),
            }
        };
        let timed_out = |_| Err(format!("no answer within {CONNECT_TIMEOUT:?}").into());
        tokio::time::timeout(CONNECT_TIMEOUT, lease).await.unwrap_or_else(timed_out).map_err(|error| {
            METRICS.dials.of("failed").inc();
            self.unreachable(&*error)
        })
    }

    async fn connect(&self, isolation: Isolation) -> Result<Lease, BoxError> {
        let is_dedicated = matches!(isolation, Isolation::Dedicated);
        let slot = if is_dedicated { &self.dedicated } else { &self.of(isolation).slots }
            .clone()
            .try_acquire_owned();
        let slot = slot.map_err(|_| format!("{MAX_CONNECTIONS} connections are open already"))?;
        let stream = self.tls.dial(&self.server, is_dedicated).await?;
        let slot = (slot, Counted::new(&METRICS.connections));
        if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
            let (sender, streams) = http2::handshake(stream, slot).await?;
            let mut open = Multiplexed { sender, streams, pending_token: Weak::new() };
            let lease = open.lease(isolation).ok_or("the server closed the connection")?;
            let mut multiplexed = lock(&self.of(isolation).multiplexed);
            multiplexed.retain(|open| !open.streams.is_closed());
            multiplexed.push(open);
            return Ok(lease);
        }
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(async move { (connection.with_upgrades().await, slot) });
        Ok(Lease::Http1(sender))
    }

    fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        Error::Unreachable(format!("cannot reach {}: {}", self.server, with_causes(error)))
    }

    fn failure(&self, error: &(dyn std::error::Error + 'static), is_unprocessed: bool) -> Error {
        let server = &self.server;
        match is_unprocessed {
            true => Error::NotProcessed(format!("was turned away by {server}, which closed the connection")),
            false => Error::Broken(format!("the connection to {server} broke: {}", with_causes(error))),
        }
    }
}

impl Multiplexed {
    fn lease(&mut self, isolation: Isolation) -> Option<Lease> {
        if self.streams.available_permits() == 0 || self.streams.is_closed() {
            return None;
        }
        let token_guard = match (isolation, self.pending_token.upgrade()) {
            (Isolation::Unverified(token), None) => Some(Arc::new(token)),
            (Isolation::Unverified(token), Some(current)) => Some((*current == token).then_some(current)?),
            _ => None,
        };
        self.pending_token = token_guard.as_ref().map(Arc::downgrade).unwrap_or_default();
        let stream = self.streams.clone().try_acquire_owned().ok()?;
        Some(Lease::Http2 { sender: self.sender.clone(), stream, _token_guard: token_guard })
    }
}

/// Returns an HTTP/1.1 connection to the idle list, once its response has been read.
async fn keep_when_idle(
    mut sender: http1::SendRequest<Body>,
    idle: Arc<Mutex<Vec<http1::SendRequest<Body>>>>,
) {
    if sender.ready().await.is_ok() {
        let mut idle = lock(&idle);
        if idle.len() < MAX_IDLE_HTTP1 {
            idle.push(sender);
        }
    }
}
