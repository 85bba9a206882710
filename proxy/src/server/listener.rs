//! The TLS listener for HTTP/1.1 and HTTP/2.

use std::{
    any::Any,
    convert::Infallible,
    future::poll_fn,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{StatusCode, header};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tower::{Service, ServiceBuilder};
use tower_http::{catch_panic::CatchPanicLayer, sensitive_headers::SetSensitiveRequestHeadersLayer};

use super::{
    request_body,
    timeouts::{Activity, OpenRequestGuard},
    webhook,
};
use crate::{
    api::{Response, Status, body},
    auth::ClientCertificate,
    config::Timeouts,
    exchange::headers::MAX_HEADER_BYTES,
    log::warn_once,
    pipeline::{Peer, Pipeline, handle, unread},
    socket::corked,
    upstream::tune,
};

const MAX_CONNECTIONS: usize = 65_536;
const MAX_STREAMS: u32 = 250;
const MAX_HTTP1_HEADERS: usize = 2_000;
/// hyper's header limit. It is twice the proxy's, so that clients usually get a Status and not hyper's bare 431.
const HEADER_BUFFER: usize = 2 * MAX_HEADER_BYTES;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;
/// How long an idle connection has to close cleanly.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Port {
    Api,
    Webhook,
}

pub async fn serve(
    pipeline: Arc<Pipeline>,
    listener: TcpListener,
    port: Port,
    tls: Arc<ArcSwap<rustls::ServerConfig>>,
) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Some((tcp, peer, slot)) = pipeline.shutdown.run_until_cancelled(accept(&listener, &slots)).await
    {
        let (tasks, pipeline, acceptor) =
            (&pipeline.tasks, pipeline.clone(), TlsAcceptor::from(tls.load_full()));
        tasks.spawn(async move {
            let timeouts = pipeline.current().config.timeouts;
            let handshake =
                timeout(Duration::from_secs(timeouts.header_seconds), Box::pin(handshake(tcp, &acceptor)));
            match handshake.await {
                Ok(Ok(stream)) => connection(pipeline, port, stream, peer, timeouts).await,
                Ok(Err(error)) => tracing::debug!(%peer, "no TLS handshake: {error}"),
                Err(_) => tracing::debug!(%peer, "no TLS handshake in time"),
            }
            drop(slot);
        });
    }
}

/// Waits until the connection limit allows another connection, and accepts one.
pub async fn accept(
    listener: &TcpListener,
    slots: &Arc<Semaphore>,
) -> (TcpStream, SocketAddr, OwnedSemaphorePermit) {
    let slot = slots.clone().acquire_owned().await.expect("the semaphore is never closed");
    loop {
        match listener.accept().await {
            Ok((tcp, peer)) => return (tcp, peer, slot),
            Err(error) => {
                // The usual cause is a lack of file descriptors, so wait before retrying.
                warn_once(&format!("cannot accept a connection: {error}"));
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

async fn handshake(mut tcp: TcpStream, acceptor: &TlsAcceptor) -> std::io::Result<TlsStream<TcpStream>> {
    tune(&tcp)?;
    let mut first = [0];
    if tcp.peek(&mut first).await? == 0 || first == [TLS_HANDSHAKE_RECORD] {
        return acceptor.accept(tcp).await;
    }
    let status = Status::bad_request("this port speaks TLS: use https://").to_json();
    let head = "HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close";
    tcp.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{status}", status.len()).as_bytes()).await?;
    tcp.shutdown().await?;
    // Closing with the request unread would reset the connection before the client reads the response.
    tokio::io::copy(&mut tcp.take(1 << 20), &mut tokio::io::sink()).await?;
    Err(std::io::Error::other("the client spoke plain HTTP"))
}

/// Spawns each HTTP/2 stream with its own unread timeout, so that one can be reset without the others.
#[derive(Clone)]
struct Streams {
    unread: Duration,
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        // Boxed, since each future that wraps it would otherwise reserve space for a copy.
        tokio::spawn(unread::with_timeout(self.unread, Box::pin(stream)));
    }
}

/// Serves one connection. Not an `async fn`, since rustc cannot prove hyper's connection `Send` across an `await`.
fn connection(
    pipeline: Arc<Pipeline>,
    port: Port,
    stream: TlsStream<TcpStream>,
    address: SocketAddr,
    timeouts: Timeouts,
) -> BoxFuture<'static, ()> {
    let [header, idle, unread] =
        [timeouts.header_seconds, timeouts.idle_seconds, timeouts.unread_seconds].map(Duration::from_secs);
    let certificate =
        stream.get_ref().1.peer_certificates().map(|chain| Arc::new(ClientCertificate::new(chain)));
    let (peer, activity) = (Arc::new(Peer::new(address.ip(), certificate)), Arc::new(Activity::default()));
    let closing = pipeline.shutdown.child_token();
    let mut is_closing = Box::pin(closing.clone().cancelled_owned().fuse());
    let mut has_idled = Box::pin({
        let activity = activity.clone();
        async move {
            activity.idle(header, idle).await;
            closing.cancel();
            // A request may have arrived just before the shutdown began. Let it finish.
            sleep(LINGER).await;
            activity.idle(Duration::ZERO, idle).await;
        }
    });

    let stack = ServiceBuilder::new()
        .layer(SetSensitiveRequestHeadersLayer::new([header::AUTHORIZATION, header::SEC_WEBSOCKET_PROTOCOL]))
        .layer(CatchPanicLayer::custom(panic_response))
        // Boxed, so that the request future's memory is freed while a watch stays open.
        .service_fn(move |request| {
            respond(pipeline.clone(), port, request, peer.clone(), activity.begin()).boxed()
        });
    // These layers are always ready, so the stack needs no `poll_ready`.
    let service = hyper::service::service_fn(move |request| stack.clone().call(request));
    let mut step: Step = if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        let (stream, cork) = corked(stream);
        let mut serving = http2::Builder::new(Streams { unread })
            .timer(TokioTimer::new())
            .keep_alive_interval(Duration::from_secs(60))
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(HEADER_BUFFER as u32)
            .serve_connection(TokioIo::new(stream), service);
        Box::new(move |cx, is_closing| {
            is_closing.then(|| Pin::new(&mut serving).graceful_shutdown());
            let (served, pulled) = (serving.poll_unpin(cx), cork.pull(cx));
            if served.is_ready() { served.map_err(Into::into) } else { pulled.map(|error| Err(error.into())) }
        })
    } else {
        let mut serving = http1::Builder::new()
            .header_read_timeout(None)
            .max_buf_size(HEADER_BUFFER)
            .max_headers(MAX_HTTP1_HEADERS)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        Box::new(move |cx, is_closing| {
            is_closing.then(|| Pin::new(&mut serving).graceful_shutdown());
            serving.poll_unpin(cx).map_err(Into::into)
        })
    };
    let serving = poll_fn(move |cx| {
        if has_idled.poll_unpin(cx).is_ready() {
            return Poll::Ready(());
        }
        let is_closing = is_closing.poll_unpin(cx).is_ready();
        step(cx, is_closing).map(|outcome| {
            outcome.unwrap_or_else(|error| tracing::debug!(peer = %address, "connection ended: {error}"));
        })
    });
    Box::pin(unread::with_timeout(unread, serving))
}

/// Polls a connection. If the flag is set, starts its graceful shutdown first.
type Step = Box<dyn FnMut(&mut Context<'_>, bool) -> Poll<Result<(), body::BoxError>> + Send>;

/// Leaves the response's body unboxed, since `CatchPanic` boxes it.
async fn respond(
    pipeline: Arc<Pipeline>,
    port: Port,
    request: http::Request<Incoming>,
    peer: Arc<Peer>,
    guard: OpenRequestGuard,
) -> Result<http::Response<impl http_body::Body<Data = Bytes, Error = body::BoxError>>, Infallible> {
    let request = request_body::wrap(request);
    let handling = match port {
        Port::Api => handle(&pipeline, request, &peer).left_future(),
        Port::Webhook => Box::pin(webhook::handle(&pipeline, request)).right_future(),
    };
    Ok(handling.await.map(|response| body::guarded_unboxed(response, guard)))
}

fn panic_response(_: Box<dyn Any + Send>) -> Response {
    Status::new(StatusCode::INTERNAL_SERVER_ERROR, "vwproxy has a bug; its log has the details")
        .into_response()
}
