//! Connections to one server.
//!
//! hyper's own pool never opens a second HTTP/2 connection, so watches would fill the
//! server's stream limit and block everything else. This one counts streams.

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
/// For each lane, so that no lane can use up another's.
const MAX_CONNECTIONS: usize = 16_384;
const MAX_IDLE_HTTP1: usize = 64;
/// So that a slow dial holds up few trials of other tokens.
const TRIAL_DIALS: usize = 32;

#[derive(Clone, Copy)]
pub enum Lane {
    Shared,
    /// For a token that has not worked yet, or for none. Until it is answered, its connection
    /// takes no request with another token, since the server may close it.
    Trial(Option<u64>),
    /// An HTTP/1.1 connection of its own.
    Alone,
}

pub struct Pool {
    pub id: u64,
    pub tls: Arc<Tls>,
    server: Authority,
    shared: Connections,
    trials: Connections,
    alone: Arc<Semaphore>,
    idle: Arc<Mutex<Vec<http1::SendRequest<Body>>>>,
}

struct Connections {
    multiplexed: Mutex<Vec<Multiplexed>>,
    /// One dial at a time, so that a burst shares the new connection.
    dialing: Box<[tokio::sync::Mutex<()>]>,
    slots: Arc<Semaphore>,
}

struct Multiplexed {
    sender: http2::Sender,
    streams: Arc<Semaphore>,
    /// The token of the trials that await their answer.
    on_trial: Weak<Option<u64>>,
}

enum Lease {
    Http2 { sender: http2::Sender, stream: OwnedSemaphorePermit, _trial: Option<Arc<Option<u64>>> },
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
        let (shared, trials) = (connections(1), connections(TRIAL_DIALS));
        Self { id: fastrand::u64(..), tls, server, shared, trials, alone: slots(), idle: Arc::default() }
    }

    /// Sends a request whose URI is a path and query.
    pub async fn send(&self, head: &Parts, content: Body, lane: Lane) -> Result<Response, Error> {
        let lease = match self.reuse(lane) {
            Some(lease) => lease,
            None => Box::pin(self.open(lane)).await?,
        };
        let counted = Counted::new(&METRICS.streams);
        match lease {
            Lease::Http2 { mut sender, stream, _trial } => {
                let streams = stream.semaphore().clone();
                let sent = http2::send(&mut sender, &self.server, head, content, (stream, counted));
                let outcome = match sent {
                    Ok(answer) => answer.await,
                    Err(failure) => Err(failure),
                };
                let is_closing = match &outcome {
                    Ok(answer) => {
                        answer.status() == StatusCode::UNAUTHORIZED || matches!(lane, Lane::Trial(None))
                    }
                    // All but a reset of this one stream.
                    Err(failure) => !failure.error.is_reset(),
                };
                if is_closing {
                    lock(&self.of(lane).multiplexed).retain(|open| !Arc::ptr_eq(&open.streams, &streams));
                }
                outcome.map_err(|failure| self.failure(&failure.error, failure.is_unprocessed))
            }
            Lease::Http1(sender) => {
                Box::pin(self.send_http1(sender, Request::from_parts(head.clone(), content), lane, counted))
                    .await
            }
        }
    }

    async fn send_http1(
        &self,
        mut sender: http1::SendRequest<Body>,
        mut request: Request,
        lane: Lane,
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
        if !matches!(lane, Lane::Alone) {
            tokio::spawn(keep_when_idle(sender, self.idle.clone()));
        }
        Ok(response.map(|incoming| body::guarded(incoming, counted)))
    }

    fn of(&self, lane: Lane) -> &Connections {
        if matches!(lane, Lane::Trial(_)) { &self.trials } else { &self.shared }
    }

    fn reuse(&self, lane: Lane) -> Option<Lease> {
        if matches!(lane, Lane::Alone) {
            return None;
        }
        let mut multiplexed = lock(&self.of(lane).multiplexed);
        multiplexed.iter_mut().rev().find_map(|open| open.lease(lane)).or_else(|| {
            let mut idle = lock(&self.idle);
            std::iter::from_fn(|| idle.pop()).find(|sender| sender.is_ready()).map(Lease::Http1)
        })
    }

    async fn open(&self, lane: Lane) -> Result<Lease, Error> {
        let lease = async {
            let _turn = match lane {
                Lane::Shared => Some(self.shared.dialing[0].lock().await),
                Lane::Trial(token) => {
                    Some(self.trials.dialing[token.unwrap_or(0) as usize % TRIAL_DIALS].lock().await)
                }
                Lane::Alone => None,
            };
            match self.reuse(lane) {
                Some(lease) => Ok(lease),
                None => self.connect(lane).await.inspect(|_| _ = METRICS.dials.of("ok").inc()),
            }
        };
        let late = |_| Err(format!("no answer within {CONNECT_TIMEOUT:?}").into());
        tokio::time::timeout(CONNECT_TIMEOUT, lease).await.unwrap_or_else(late).map_err(|error| {
            METRICS.dials.of("failed").inc();
            self.unreachable(&*error)
        })
    }

    async fn connect(&self, lane: Lane) -> Result<Lease, BoxError> {
        let is_alone = matches!(lane, Lane::Alone);
        let slot = if is_alone { &self.alone } else { &self.of(lane).slots }.clone().try_acquire_owned();
        let slot = slot.map_err(|_| format!("{MAX_CONNECTIONS} connections are open already"))?;
        let stream = self.tls.dial(&self.server, is_alone).await?;
        let slot = (slot, Counted::new(&METRICS.connections));
        if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
            let (sender, streams) = http2::handshake(stream, slot).await?;
            let mut open = Multiplexed { sender, streams, on_trial: Weak::new() };
            let lease = open.lease(lane).ok_or("the server closed the connection")?;
            let mut multiplexed = lock(&self.of(lane).multiplexed);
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
            true => Error::TurnedAway(format!("was turned away by {server}, which closed the connection")),
            false => Error::Broken(format!("the connection to {server} broke: {}", with_causes(error))),
        }
    }
}

impl Multiplexed {
    fn lease(&mut self, lane: Lane) -> Option<Lease> {
        if self.streams.available_permits() == 0 || self.streams.is_closed() {
            return None;
        }
        let trial = match (lane, self.on_trial.upgrade()) {
            (Lane::Trial(token), None) => Some(Arc::new(token)),
            (Lane::Trial(token), Some(current)) => Some((*current == token).then_some(current)?),
            _ => None,
        };
        self.on_trial = trial.as_ref().map(Arc::downgrade).unwrap_or_default();
        let stream = self.streams.clone().try_acquire_owned().ok()?;
        Some(Lease::Http2 { sender: self.sender.clone(), stream, _trial: trial })
    }
}

/// An HTTP/1 connection is free again once its response has been read.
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
