//! Connections to one server.
//!
//! hyper's own pool never opens a second HTTP/2 connection, so watches would fill the
//! server's stream limit and block everything else. This one counts streams.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{HeaderValue, Uri, Version, header::HOST};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    Error,
    dial::{Dialer, Offer, Stream},
    with_causes,
};
use crate::{
    api::{
        Body, Request, Response,
        body::{self, BoxError},
    },
    sync::lock,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 16_384;
const MAX_IDLE_HTTP1: usize = 64;
const MAX_STREAMS: usize = 100;
const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that unread responses cannot starve the others.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * (MAX_STREAMS as u32 + 1);

pub struct Pool {
    dialer: Dialer,
    multiplexed: Mutex<Vec<Multiplexed>>,
    idle: Arc<Mutex<Vec<http1::SendRequest<Body>>>>,
    /// One dial at a time, so that a burst shares the new connection.
    dialing: tokio::sync::Mutex<()>,
    connections: Arc<Semaphore>,
}

struct Multiplexed {
    sender: http2::SendRequest<Body>,
    streams: Arc<Semaphore>,
}

enum Lease {
    Http2 { sender: http2::SendRequest<Body>, stream: OwnedSemaphorePermit },
    Http1(http1::SendRequest<Body>),
}

impl Pool {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            multiplexed: Mutex::default(),
            idle: Arc::default(),
            dialing: tokio::sync::Mutex::new(()),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        }
    }

    /// Sends a request whose URI is a path and query.
    pub async fn send(&self, mut request: Request, offer: Offer) -> Result<Response, Error> {
        let authority = &self.dialer.authority;
        let lease = tokio::time::timeout(CONNECT_TIMEOUT, self.lease(offer)).await;
        let lease = lease.unwrap_or_else(|_| Err(format!("no answer within {CONNECT_TIMEOUT:?}").into()));
        match lease.map_err(|error| self.unreachable(&*error))? {
            Lease::Http2 { mut sender, stream } => {
                let mut parts = request.uri().clone().into_parts();
                (parts.scheme, parts.authority) = (Some(http::uri::Scheme::HTTPS), Some(authority.clone()));
                *request.uri_mut() = Uri::from_parts(parts).map_err(|error| self.unreachable(&error))?;
                *request.version_mut() = Version::HTTP_2;
                match sender.try_send_request(request).await {
                    Ok(response) => Ok(response.map(|incoming| body::guarded(incoming, stream))),
                    Err(error) => {
                        if cause(error.error()).is_some_and(|cause| cause.is_go_away() || cause.is_io()) {
                            lock(&self.multiplexed)
                                .retain(|open| !Arc::ptr_eq(&open.streams, stream.semaphore()));
                        }
                        Err(self.failure(error))
                    }
                }
            }
            Lease::Http1(mut sender) => {
                let host =
                    HeaderValue::from_str(authority.as_str()).map_err(|error| self.unreachable(&error))?;
                request.headers_mut().insert(HOST, host);
                *request.version_mut() = Version::HTTP_11;
                let response = sender.try_send_request(request).await.map_err(|error| self.failure(error))?;
                if matches!(offer, Offer::Any) {
                    tokio::spawn(keep_when_idle(sender, self.idle.clone()));
                }
                Ok(response.map(|incoming: Incoming| body::guarded(incoming, ())))
            }
        }
    }

    async fn lease(&self, offer: Offer) -> Result<Lease, BoxError> {
        if matches!(offer, Offer::Http1) {
            return Box::pin(self.connect(offer)).await;
        }
        if let Some(lease) = self.reuse() {
            return Ok(lease);
        }
        let _turn = self.dialing.lock().await;
        match self.reuse() {
            Some(lease) => Ok(lease),
            None => Box::pin(self.connect(offer)).await,
        }
    }

    fn reuse(&self) -> Option<Lease> {
        let mut multiplexed = lock(&self.multiplexed);
        multiplexed.retain(|open| !open.sender.is_closed());
        multiplexed.iter().rev().find_map(Multiplexed::lease).or_else(|| {
            let mut idle = lock(&self.idle);
            std::iter::from_fn(|| idle.pop()).find(|sender| sender.is_ready()).map(Lease::Http1)
        })
    }

    async fn connect(&self, offer: Offer) -> Result<Lease, BoxError> {
        let slot = self.connections.clone().try_acquire_owned();
        let slot = slot.map_err(|_| format!("{MAX_CONNECTIONS} connections are open already"))?;
        let stream = self.dialer.dial(offer).await?;
        if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
            let open = Multiplexed::handshake(stream, slot).await?;
            let lease = open.lease().ok_or("the server allows no streams")?;
            lock(&self.multiplexed).push(open);
            return Ok(lease);
        }
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(async move { (connection.with_upgrades().await, slot) });
        Ok(Lease::Http1(sender))
    }

    fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        Error::Unreachable(format!("cannot reach {}: {}", self.dialer.authority, with_causes(error)))
    }

    fn failure(&self, mut error: TrySendError<Request>) -> Error {
        // A graceful GOAWAY fails only the streams that the server promises not to process.
        let unprocessed = cause(error.error()).is_some_and(|cause| match cause.reason() {
            Some(h2::Reason::NO_ERROR) => cause.is_go_away() && cause.is_remote(),
            reason => reason == Some(h2::Reason::REFUSED_STREAM),
        });
        if unprocessed || error.take_message().is_some() {
            return Error::TurnedAway(format!(
                "was turned away by {}, which closed the connection",
                self.dialer.authority
            ));
        }
        Error::Broken(format!(
            "the connection to {} broke: {}",
            self.dialer.authority,
            with_causes(error.error())
        ))
    }
}

impl Multiplexed {
    async fn handshake(stream: Stream, slot: OwnedSemaphorePermit) -> Result<Self, BoxError> {
        let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(1 << 20)
            .initial_max_send_streams(0)
            .handshake(TokioIo::new(stream))
            .await?;
        // The limit arrives in the server's SETTINGS, for which hyper has no signal.
        while connection.current_max_send_streams() == 0 {
            if let Ok(ended) = tokio::time::timeout(Duration::from_millis(1), &mut connection).await {
                ended?;
                return Err("the server closed the connection".into());
            }
        }
        let streams = Arc::new(Semaphore::new(connection.current_max_send_streams().min(MAX_STREAMS)));
        tokio::spawn(async move { (connection.await, slot) });
        Ok(Self { sender, streams })
    }

    fn lease(&self) -> Option<Lease> {
        let stream = self.streams.clone().try_acquire_owned().ok()?;
        Some(Lease::Http2 { sender: self.sender.clone(), stream })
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

fn cause(error: &hyper::Error) -> Option<&h2::Error> {
    std::error::Error::source(error)?.downcast_ref()
}
