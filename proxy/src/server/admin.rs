//! The admin port: probes, metrics and `/status`.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::{join_all, select_all};
use http::{HeaderValue, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{listener::accept, status};
use crate::{
    api::{Response, Status, body, json_response},
    log::warn_once,
    metrics::METRICS,
    pipeline::{Generation, Pipeline},
    replica::Freshness,
    sync::lock,
    workspace::Backend,
};

const MAX_CONNECTIONS: usize = 256;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:9090";

pub struct AdminState {
    pub pipeline: Arc<Pipeline>,
    /// The errors of the last reload.
    pub reload_errors: Mutex<Vec<String>>,
    /// Set once upstream has responded.
    pub ready: AtomicBool,
}

pub async fn serve(admin: Arc<AdminState>, listener: TcpListener) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (tcp, _, slot) = accept(&listener, &slots).await;
        let admin = admin.clone();
        tokio::spawn(async move {
            let service = service_fn(async |request: http::Request<Incoming>| {
                Ok::<_, Infallible>(
                    respond(&admin, request.uri().path()).await.unwrap_or_else(Status::into_response),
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

/// Marks the proxy ready once upstream responds. A later outage does not undo that: all instances
/// would leave their Service at once, and clients would lose the errors that explain the outage.
pub async fn await_upstream(admin: Arc<AdminState>) {
    let mut generations = admin.pipeline.generation.subscribe();
    loop {
        let generation = generations.borrow_and_update().clone();
        tokio::select! {
            () = probe_upstream(&admin, &generation) => drop(generations.changed().await),
            _ = generations.changed() => {}
        }
    }
}

async fn probe_upstream(admin: &AdminState, Generation { services, replicas, rules, .. }: &Generation) {
    let (workspaces, backends) = (&services.workspaces, &services.workspaces.backends);
    let needed = backends.iter().filter(|backend| backend.is_kcp() || backends.kcp.is_none());
    select_all(needed.map(|backend| Box::pin(await_response(backend)))).await;
    admin.ready.store(true, Ordering::Relaxed);
    // Look up shards and sources now, so that their errors are logged before the first request.
    if let Some(shards) = workspaces.shards.as_ref().filter(|_| backends.shard_admin.is_some())
        && let Err(error) = shards.all().await
    {
        warn_once(&format!("upstream.shards cannot list Shards: {error}"));
    }
    join_all(rules.replicas.all.iter().map(|replica| replicas.sources.info(replica, Freshness::Cached)))
        .await;
}

async fn await_response(backend: &Backend) {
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

async fn respond(admin: &AdminState, path: &str) -> Result<Response, Status> {
    let text = |text: String, content_type| {
        let mut response = Response::new(body::full(text));
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(response)
    };
    match path {
        "/readyz" if admin.pipeline.shutdown.is_cancelled() => Err(Status::unavailable("shutting down")),
        "/readyz" if !admin.ready.load(Ordering::Relaxed) => {
            Err(Status::unavailable("upstream has not answered yet; see /status"))
        }
        "/livez" | "/readyz" => text("ok\n".into(), "text/plain"),
        "/metrics" => {
            let trackers = &admin.pipeline.current().services.workspaces.trackers;
            METRICS.tracked.set(trackers.count() as i64);
            METRICS.index_age.set(trackers.longest_outage().as_secs_f64());
            text(METRICS.encode(), OPEN_METRICS)
        }
        "/status" => {
            let errors = lock(&admin.reload_errors).clone();
            Ok(json_response(body::full(format!(
                "{:#}\n",
                status::document(&admin.pipeline.current(), errors).await
            ))))
        }
        _ => Err(Status::new(
            StatusCode::NOT_FOUND,
            "the admin port has /livez, /readyz, /metrics and /status",
        )),
    }
}
