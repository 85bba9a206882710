//! The admin port: probes, metrics and `/status`.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use http::{HeaderValue, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{listener::accept, probes::Probes, status};
use crate::{
    api::{Response, Status, body, json_response},
    metrics::METRICS,
    pipeline::{Generation, Pipeline},
    share::Shares,
    sync::lock,
};

const MAX_CONNECTIONS: usize = 256;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:9090";

pub struct AdminState {
    pub pipeline: Arc<Pipeline>,
    /// The errors of the last reload.
    pub reload_errors: Mutex<Vec<String>>,
    pub probes: Arc<Probes>,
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

async fn respond(admin: &AdminState, path: &str) -> Result<Response, Status> {
    let text = |text: String, content_type| {
        let mut response = Response::new(body::full(text));
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(response)
    };
    match path {
        "/readyz" if admin.pipeline.shutdown.is_cancelled() => Err(Status::unavailable("shutting down")),
        "/readyz" if !admin.probes.has_reached_upstream() => {
            Err(Status::unavailable("upstream has not answered yet; see /status"))
        }
        "/livez" | "/readyz" => text("ok\n".into(), "text/plain"),
        "/metrics" => {
            let generation = admin.pipeline.current();
            let Generation { services, rules, replicas, .. } = &*generation;
            let trackers = &services.workspaces.trackers;
            let samples: Vec<_> = rules.replicas.all.iter().map(|replica| replicas.sample(replica)).collect();
            Shares::sample(rules.shares.as_deref());
            METRICS.tracked.set(trackers.count() as i64);
            METRICS.index_age.set(trackers.longest_outage().as_secs_f64());
            text(METRICS.encode(&samples), OPEN_METRICS)
        }
        "/status" => {
            let (generation, errors) = (admin.pipeline.current(), lock(&admin.reload_errors).clone());
            let servers = admin.probes.servers(&generation).await;
            Ok(json_response(body::full(format!(
                "{:#}\n",
                status::document(&generation, servers, errors).await
            ))))
        }
        _ => Err(Status::new(
            StatusCode::NOT_FOUND,
            "the admin port has /livez, /readyz, /metrics and /status",
        )),
    }
}
