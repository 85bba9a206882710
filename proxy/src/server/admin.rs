//! The admin port: probes, metrics and `/status`.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::future::{join_all, select_all};
use http::{HeaderValue, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{App, Generation, listener::accept, status};
use crate::{
    api::{Response, Status, body, json_response},
    catalog::Freshness,
    log::warn_once,
    metrics::METRICS,
    workspace::Backend,
};

const MAX_CONNECTIONS: usize = 256;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(app: Arc<App>, listener: TcpListener) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (tcp, _, slot) = accept(&listener, &slots).await;
        let app = app.clone();
        tokio::spawn(async move {
            let service = service_fn(async |request: http::Request<Incoming>| {
                Ok::<_, Infallible>(
                    answer(&app, request.uri().path()).await.unwrap_or_else(Status::into_response),
                )
            });
            (
                http1::Builder::new()
                    .timer(TokioTimer::new())
                    .serve_connection(TokioIo::new(tcp), service)
                    .await,
                slot,
            )
        });
    }
}

/// Turns the proxy ready. A later outage does not turn it back: every instance would go
/// at once, and clients would lose the errors that say why.
pub async fn await_upstream(app: Arc<App>) {
    let mut generations = app.generation.subscribe();
    loop {
        let generation = generations.borrow_and_update().clone();
        tokio::select! {
            () = try_out(&app, &generation) => drop(generations.changed().await),
            _ = generations.changed() => {}
        }
    }
}

async fn try_out(app: &App, Generation { workspaces, replicas, .. }: &Generation) {
    let backends = &workspaces.backends;
    let needed = backends.iter().filter(|backend| backend.is_kcp() || backends.kcp.is_none());
    select_all(needed.map(|backend| Box::pin(await_answer(backend)))).await;
    app.ready.store(true, Ordering::Relaxed);
    // So that what cannot work is in the log before anyone asks for it.
    if let Some(shards) = workspaces.shards.as_ref().filter(|_| backends.shard_admin.is_some())
        && let Err(error) = shards.all().await
    {
        warn_once(&format!("upstream.shards cannot list Shards: {error}"));
    }
    let catalog = &replicas.catalog;
    join_all(catalog.replicas.iter().map(|replica| catalog.source(replica, Freshness::Cached))).await;
}

async fn await_answer(backend: &Backend) {
    let mut pause = Duration::from_millis(50);
    let mut warned = false;
    while let Err(error) = backend.probe().await {
        if !std::mem::replace(&mut warned, true) {
            tracing::warn!("waiting for {}: {error}", backend.name());
        }
        tokio::time::sleep(pause).await;
        pause = Duration::from_secs(1).min(pause * 2);
    }
    if warned {
        tracing::info!("{} answers", backend.name());
    }
}

async fn answer(app: &App, path: &str) -> Result<Response, Status> {
    let text = |content: String, content_type| {
        let mut response = Response::new(body::full(content));
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(response)
    };
    match path {
        "/readyz" if app.shutdown.is_cancelled() => Err(Status::unavailable("shutting down")),
        "/readyz" if !app.ready.load(Ordering::Relaxed) => {
            Err(Status::unavailable("upstream has not answered yet; see /status"))
        }
        "/livez" | "/readyz" => text("ok\n".into(), "text/plain"),
        "/metrics" => {
            let trackers = &app.current().workspaces.trackers;
            METRICS.tracked.set(trackers.count() as i64);
            METRICS.index_age.set(trackers.longest_outage().as_secs_f64());
            text(METRICS.encode(), OPEN_METRICS)
        }
        "/status" => Ok(json_response(body::full(format!("{:#}\n", status::document(app).await)))),
        _ => Err(Status::new(
            StatusCode::NOT_FOUND,
            "the admin port has /livez, /readyz, /metrics and /status",
        )),
    }
}
