//! The TLS listener for HTTP/1.1 and HTTP/2.

use std::{convert::Infallible, future::poll_fn, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use http::{StatusCode, header};
use hyper::body::Incoming;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::task::TaskTracker;
use tower::ServiceBuilder;
use tower_http::{catch_panic::CatchPanicLayer, sensitive_headers::SetSensitiveRequestHeadersLayer};

use super::{
    App,
    handle::{MAX_HEADER_BYTES, handle},
};
use crate::{
    api::{Status, body},
    log::warn_once,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 65_536;
const MAX_STREAMS: u32 = 250;
const MAX_HTTP1_HEADERS: usize = 2_000;
/// Past the limit that is answered with a Status, hyper refuses by itself.
const HEADER_BUFFER: usize = 2 * MAX_HEADER_BYTES;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

pub async fn serve(app: Arc<App>, listener: TcpListener, tls: rustls::ServerConfig, tasks: TaskTracker) {
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Some((tcp, peer, slot)) = app.shutdown.run_until_cancelled(accept(&listener, &slots)).await {
        let (app, acceptor) = (app.clone(), acceptor.clone());
        tasks.spawn(async move {
            match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake(tcp, &acceptor)).await {
                Ok(Ok(stream)) => body::until_stalled(connection(app, stream, peer)).await,
                Ok(Err(error)) => tracing::debug!(%peer, "no TLS handshake: {error}"),
                Err(_) => tracing::debug!(%peer, "no TLS handshake in time"),
            }
            drop(slot);
        });
    }
}

/// The next connection, once there is a slot for it.
pub async fn accept(
    listener: &TcpListener,
    slots: &Arc<Semaphore>,
) -> (TcpStream, SocketAddr, OwnedSemaphorePermit) {
    let slot = slots.clone().acquire_owned().await.expect("the semaphore is never closed");
    loop {
        match listener.accept().await {
            Ok((tcp, peer)) => return (tcp, peer, slot),
            Err(error) => {
                // Usually out of file descriptors, which takes time to pass.
                warn_once(&format!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

async fn handshake(mut tcp: TcpStream, acceptor: &TlsAcceptor) -> std::io::Result<TlsStream<TcpStream>> {
    tcp.set_nodelay(true)?;
    let mut first = [0];
    if tcp.peek(&mut first).await? == 0 || first == [TLS_HANDSHAKE_RECORD] {
        return acceptor.accept(tcp).await;
    }
    let status = Status::bad_request("this port speaks TLS: use https://").to_json();
    let head = "HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close";
    tcp.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{status}", status.len()).as_bytes()).await?;
    tcp.shutdown().await?;
    // Closing with the request unread would reset the connection under the answer.
    tokio::io::copy(&mut tcp.take(1 << 20), &mut tokio::io::sink()).await?;
    Err(std::io::Error::other("the client spoke plain HTTP"))
}

/// Spawns HTTP/2 streams so that each can be cut off alone.
#[derive(Clone)]
struct Streams;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        tokio::spawn(body::until_stalled(stream));
    }
}

/// Not an `async fn`: rustc cannot prove hyper's connection `Send` across an `await`.
fn connection(app: Arc<App>, stream: TlsStream<TcpStream>, peer: SocketAddr) -> BoxFuture<'static, ()> {
    let mut shutdown = Box::pin(app.shutdown.clone().cancelled_owned().fuse());
    let service = ServiceBuilder::new()
        .layer(SetSensitiveRequestHeadersLayer::new([header::AUTHORIZATION, header::SEC_WEBSOCKET_PROTOCOL]))
        .layer(CatchPanicLayer::custom(|_| {
            Status::new(StatusCode::INTERNAL_SERVER_ERROR, "vwproxy has a bug; its log has the details")
                .into_response()
        }))
        .service_fn(move |request: http::Request<Incoming>| {
            let app = app.clone();
            async move {
                Ok::<_, Infallible>(
                    handle(&app, request.map(|content| body::guarded(content, ())), peer.ip()).await,
                )
            }
        });

    let mut builder = auto::Builder::new(Streams);
    builder
        .http1()
        .timer(TokioTimer::new())
        // Also the idle limit between requests, so longer than clients keep idle connections.
        .header_read_timeout(Duration::from_secs(120))
        .max_buf_size(HEADER_BUFFER)
        .max_headers(MAX_HTTP1_HEADERS);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(Duration::from_secs(60))
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(HEADER_BUFFER as u32);
    let serving =
        builder.serve_connection_with_upgrades(TokioIo::new(stream), TowerToHyperService::new(service));
    let mut serving = Box::pin(serving.into_owned());
    Box::pin(poll_fn(move |cx| {
        if shutdown.poll_unpin(cx).is_ready() {
            serving.as_mut().graceful_shutdown();
        }
        serving.poll_unpin(cx).map(|outcome| {
            outcome.unwrap_or_else(|error| tracing::debug!(%peer, "connection ended: {error}"));
        })
    }))
}
