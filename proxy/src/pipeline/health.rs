//! `/livez`, `/readyz` and `/metrics`, for the admin port and, with `listen.healthAndMetrics`, for the API port.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use http::{HeaderValue, header};
use tokio::time::timeout;

use super::{Generation, Pipeline};
use crate::{
    api::{Response, Status, body},
    metrics::METRICS,
    share::Shares,
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// A scrape is needed most while kcp is down, so it waits only this long for the list of Shards.
const SHARDS_TIMEOUT: Duration = Duration::from_secs(1);

/// Answers a probe, or returns `None` if `path` is not one.
pub fn probe(pipeline: &Pipeline, path: &str) -> Option<Response> {
    Some(match path {
        "/readyz" if pipeline.shutdown.is_cancelled() => Status::unavailable("shutting down").into_response(),
        "/readyz" if !pipeline.has_reached_upstream.load(Relaxed) => {
            Status::unavailable("upstream has not answered yet; see /status").into_response()
        }
        "/livez" | "/readyz" => text("ok\n".into(), "text/plain"),
        _ => return None,
    })
}

pub async fn metrics(Generation { config, services, rules, replicas, .. }: &Generation) -> Response {
    let (trackers, shards) = (&services.workspaces.trackers, &services.workspaces.shards);
    let mut clusters = Vec::new();
    if let Some(shards) = shards.as_ref().filter(|_| config.listen.health_and_metrics)
        && let Ok(Ok(counts)) = timeout(SHARDS_TIMEOUT, shards.cluster_counts()).await
    {
        clusters = counts;
    }
    let samples: Vec<_> = rules.replicas.all.iter().map(|replica| replicas.sample(replica)).collect();
    Shares::sample(rules.shares.as_deref());
    METRICS.tracked.set(trackers.count() as i64);
    METRICS.index_age.set(trackers.longest_outage().as_secs_f64());
    text(METRICS.encode(&samples, &clusters), OPEN_METRICS)
}

fn text(text: String, content_type: &'static str) -> Response {
    let mut response = Response::new(body::full(text));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
