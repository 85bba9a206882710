//! The admin port: probes, metrics and `/status`.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use http::StatusCode;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{listener::accept, probes::Probes, status};
use crate::{
    api::{Response, Status, body, json_response},
    pipeline::{Pipeline, health},
    sync::lock,
};

const MAX_CONNECTIONS: usize = 256;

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
    if let Some(response) = health::probe(&admin.pipeline, path) {
        return Ok(response);
    }
    match path {
        "/metrics" => Ok(health::metrics(&admin.pipeline.current()).await),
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
