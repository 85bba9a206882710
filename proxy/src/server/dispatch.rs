//! Hands a planned request to its feature.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use http::StatusCode;
use http_body::Body as _;
use tokio::time::timeout;

use super::{Generation, policies};
use crate::{
    api::{Response, Status, body, request::Verb},
    call::Call,
    endpoints,
    replica::Cursor,
    route::{Action, Plan},
    stamp,
    workspace::{LookupError, Workspaces},
};

pub async fn in_time(
    generation: &Arc<Generation>,
    mut call: Box<Call>,
    plan: Plan,
) -> Result<Response, Status> {
    let timeouts = &generation.config.timeouts;
    let [for_body, for_answer] = [timeouts.body_seconds, timeouts.answer_seconds].map(Duration::from_secs);
    let is_proxied = call.info.is_proxied();
    // A body of known length may be held in memory until it is whole.
    let may_be_silent = is_proxied && call.request.body().size_hint().upper().is_none();
    let body_fell_silent =
        (!may_be_silent && !call.request.body().is_end_stream()).then(Arc::<AtomicBool>::default);
    if let Some(flag) = body_fell_silent.clone() {
        call.request = call
            .request
            .map(|content| body::with_idle_timeout(content, for_body, move || flag.store(true, Relaxed)));
    }
    let answer = match plan.policies {
        Some(found) => policies::serve(generation.clone(), call, plan.workspace, found).boxed().left_future(),
        None => dispatch(generation, call, plan.action).right_future(),
    };
    let answer = timeout(if is_proxied { Duration::MAX } else { for_answer }, answer).await;
    if body_fell_silent.is_some_and(|flag| flag.load(Relaxed)) {
        let message = format!("the request's body was silent for {for_body:?}");
        return Err(Status::new(StatusCode::REQUEST_TIMEOUT, message));
    }
    answer.unwrap_or_else(|_| {
        let message =
            format!("vwproxy got no answer within {for_answer:?}; a write may still have been made");
        Err(Status::new(StatusCode::GATEWAY_TIMEOUT, message))
    })
}

pub async fn dispatch(generation: &Generation, call: Box<Call>, action: Action) -> Result<Response, Status> {
    let Generation { workspaces, replicas, discovery, .. } = generation;
    let verb = call.info.verb();
    let holds_cursor = call.info.query.get("resourceVersion").and_then(Cursor::parse).is_some();

    // Boxed, so that a request that only passes does not carry the features' large futures.
    let response = match action {
        Action::Pass => call.forward().await?,
        Action::NamespaceWrite { workspace } => {
            Box::pin(write_namespace(workspaces, call, &workspace)).await?
        }
        Action::Replica { workspace, resource, candidates } => {
            Box::pin(replicas.serve(call, &workspace, resource, &candidates)).await?
        }
        Action::InPlace { workspace, resource } => {
            Box::pin(replicas.serve_in_place(call, &workspace, resource)).await?
        }
        Action::Endpoints { verb } => match workspaces.shards.clone() {
            Some(shards) => Box::pin(endpoints::serve(shards, call, verb)).await?,
            None => call.forward().await?,
        },
        Action::Discovery { workspace, document, candidates } => {
            Box::pin(discovery.serve(call, &workspace, &document, &candidates)).await?
        }
        Action::Stamp { workspace, resource } => {
            Box::pin(stamp::serve(workspaces.clone(), call, workspace, resource)).await?
        }
    };

    // A type that has stopped being a replica: its server cannot read the cursor, and
    // informers would repeat the same request for ever on anything but a 410.
    if holds_cursor && matches!(response.status().as_u16(), 400 | 422 | 500) {
        let status =
            Status::expired("this resourceVersion is from a replica that no longer applies here; list again");
        match verb {
            Some(Verb::Watch) => {
                replicas.relists.wait().await;
                return Ok(status.into_watch_response());
            }
            Some(Verb::List) => return Err(status),
            _ => {}
        }
    }
    Ok(response)
}

/// The tracker learns of the write before the writer does.
async fn write_namespace(
    workspaces: &Workspaces,
    call: Box<Call>,
    workspace: &str,
) -> Result<Response, Status> {
    let response = call.forward().await?;
    if response.status().is_success() && workspaces.trackers.count() > 0 {
        match workspaces.resolve(workspace).await {
            Ok(written) => workspaces.trackers.mark_behind(Some(&written.name)),
            Err(LookupError::Failed(..)) => {
                let last = workspaces.once_verified(workspace);
                workspaces.trackers.mark_behind(last.as_ref().map(|last| last.name.as_str()));
            }
            // The proxy cannot be tracking a workspace that it may not read.
            Err(_) => {}
        }
    }
    Ok(response)
}
