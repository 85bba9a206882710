//! Runs a planned request within its timeouts: authentication, then the policies, then the handler.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use http::{Method, StatusCode};
use http_body::Body as _;
use tokio::time::timeout;

use super::{Generation, Handler, Plan, health};
use crate::{
    api::{
        Response, Rewritten, Status, body,
        request::{Target, Verb},
    },
    exchange::{Exchange, Next, Reply, RequestBody, Services},
    replica::ViewCursor,
    stamp::{self, endpoints},
    workspace::{Scope, Tracked, Via, unmapped},
};

pub async fn dispatch(
    generation: &Arc<Generation>,
    mut exchange: Box<Exchange>,
    plan: Plan,
) -> Result<Response, Status> {
    let timeouts = &generation.config.timeouts;
    let [for_body, for_response] = [timeouts.body_seconds, timeouts.answer_seconds].map(Duration::from_secs);
    let limit = if exchange.info.is_proxied() { Duration::MAX } else { for_response };
    let body_timed_out = add_body_timeout(&mut exchange, for_body);
    // A shard must be able to create and delete any workspace, whatever that may see or write.
    let responding = match plan.has_policies && !exchange.identity.is_shard() {
        true => run_policies(generation, exchange, plan.is_restricted).boxed().left_future(),
        false => run_handler(generation, exchange, plan.handler).right_future(),
    };
    let outcome = timeout(limit, responding).await;
    if body_timed_out.is_some_and(|flag| flag.load(Relaxed)) {
        return Err(Status::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the request's body was silent for {for_body:?}"),
        ));
    }
    outcome.unwrap_or_else(|_| {
        let message =
            format!("vwproxy got no answer within {for_response:?}; a write may still have been made");
        Err(Status::new(StatusCode::GATEWAY_TIMEOUT, message))
    })
}

/// Returns a flag that is set when the body has been idle for `limit`. A stream to a `/proxy`
/// subresource may be idle, but not a body of known length, which may be held in memory.
fn add_body_timeout(exchange: &mut Exchange, limit: Duration) -> Option<Arc<AtomicBool>> {
    let RequestBody::Streaming(streaming) = &mut exchange.body else { return None };
    let streaming = streaming.get_mut();
    if streaming.is_end_stream() || exchange.info.is_proxied() && streaming.size_hint().upper().is_none() {
        return None;
    }
    let timed_out = Arc::<AtomicBool>::default();
    let flag = timed_out.clone();
    *streaming = body::with_idle_timeout(std::mem::take(streaming), limit, move || flag.store(true, Relaxed));
    Some(timed_out)
}

async fn run_policies(
    generation: &Arc<Generation>,
    exchange: Box<Exchange>,
    is_restricted: bool,
) -> Result<Response, Status> {
    if is_restricted && let Reply::Other(refusal) = authenticate(&generation.services, &exchange).await? {
        return Ok(refusal);
    }
    let own = generation.clone();
    // A policy can send other requests than the caller's, so each gets its own handler.
    let next = Next::new(generation.services.clone(), generation.rules.policies.clone(), move |exchange| {
        let generation = own.clone();
        Box::pin(async move {
            let handler = generation.rules.handler(&exchange.info, &exchange.to)?;
            run_handler(&generation, exchange, handler).await
        })
    });
    next.run(exchange).await
}

/// Keeps a caller without a valid credential, or with a misspelt workspace, from causing any lookup.
async fn authenticate(services: &Services, exchange: &Exchange) -> Result<Reply<()>, Status> {
    let Err(refusal) = exchange.authenticate(services).await else { return Ok(Reply::Success(())) };
    let is_plain_read = match &exchange.info.target {
        Target::Resource(resource) => exchange.head.method == Method::GET && resource.subresource.is_none(),
        target => matches!(target, Target::Discovery(_)),
    };
    if !is_plain_read || !matches!(refusal.code.as_u16(), 403 | 404) {
        return Err(refusal);
    }
    // A read is harmless to send. It gets the refusal in the server's own words, and shows
    // whether an anonymous caller, who may not create reviews, is allowed to read.
    match exchange.without_body().without_upgrade().forward().await? {
        response if response.status().is_success() => Ok(Reply::Success(())),
        response if response.status() == refusal.code => Ok(Reply::Other(response)),
        _ => Err(refusal),
    }
}

async fn run_handler(
    generation: &Generation,
    exchange: Box<Exchange>,
    handler: Handler,
) -> Result<Response, Status> {
    let Generation { replicas, rules, .. } = generation;
    let holds_cursor = exchange.info.query.get("resourceVersion").and_then(ViewCursor::parse).is_some();
    let verb = exchange.info.verb();

    let cached = exchange.info.resource().filter(|it| !it.verb.is_read()).and_then(|resource| {
        let cached = rules.replicas.cached(resource);
        (!cached.is_empty())
            .then(|| Box::new((cached, exchange.to.workspace().map(str::to_owned), resource.clone())))
    });

    let outcome = match rules.shares_for(&exchange.info, &exchange.to) {
        Some(shares) => {
            let otherwise = |exchange| call(generation, exchange, handler.clone()).boxed();
            Box::pin(shares.serve(exchange, &rules.replicas, &otherwise)).await
        }
        None => call(generation, exchange, handler).await,
    };

    // Copies learn of a write before its caller does. After a server error, it may have been made too.
    let code = outcome.as_ref().map_or_else(|status| status.code, Response::status);
    if let Some((cached, workspace, written)) = cached.filter(|_| !code.is_client_error()).map(|it| *it) {
        cached.iter().for_each(|replica| replicas.copies.note_write(replica, workspace.as_deref(), &written));
    }
    let response = outcome?;

    // Once a type has stopped being a replica, its own server gets the cursor and cannot read it.
    // Informers would repeat the request for ever on anything but a 410.
    let is_refused = holds_cursor && matches!(response.status().as_u16(), 400 | 422 | 500);
    if !is_refused || response.extensions().get::<Rewritten>().is_some() {
        return Ok(response);
    }
    let expired =
        Status::expired("this resourceVersion is from a replica that no longer applies here; list again");
    match verb {
        Some(Verb::Watch) => {
            replicas.relists.wait().await;
            Ok(expired.into_watch_response())
        }
        Some(Verb::List) => Err(expired),
        _ => Ok(response),
    }
}

/// The handlers other than `Forward` are boxed, so that a forwarded request does not carry their large futures.
async fn call(
    generation: &Generation,
    exchange: Box<Exchange>,
    handler: Handler,
) -> Result<Response, Status> {
    let Generation { config, services, replicas, .. } = generation;
    match handler {
        Handler::Forward if !config.sends_only_workspaces() && may_be_for_the_server(&exchange) => {
            Box::pin(forward_to_server(exchange)).await
        }
        Handler::Forward => exchange.forward().await,
        Handler::NamespaceWrite => Box::pin(write_namespace(services, exchange)).await,
        Handler::Replica(candidates) => Box::pin(replicas.serve(exchange, candidates)).await,
        Handler::InPlace => Box::pin(replicas.serve_in_place(exchange)).await,
        Handler::Discovery(document, candidates) => {
            Box::pin(replicas.serve_document(exchange, *document, candidates, Vec::new())).await
        }
        Handler::Stamp => Box::pin(stamp::serve(&services.workspaces, exchange)).await,
        Handler::Endpoints => Box::pin(endpoints::serve(services, exchange)).await,
        Handler::Metrics => Ok(Box::pin(health::metrics(generation)).await),
        Handler::Unmapped => Err(unmapped()),
    }
}

fn may_be_for_the_server(Exchange { info, to, head, .. }: &Exchange) -> bool {
    to.via == Via::Implied
        && to.workspace().is_some()
        && info.target == Target::Other
        && head.method == Method::GET
}

/// kcp 0.32 sends 501 for a path of the whole server, such as `/metrics`, once the proxy has added a workspace to it.
async fn forward_to_server(exchange: Box<Exchange>) -> Result<Response, Status> {
    let mut as_sent = exchange.without_body();
    as_sent.to.scope = Scope::None;
    match exchange.forward().await? {
        response if response.status() == StatusCode::NOT_IMPLEMENTED => as_sent.forward().await,
        response => Ok(response),
    }
}

/// The namespace tracker learns of the write before the caller does.
async fn write_namespace(services: &Services, exchange: Box<Exchange>) -> Result<Response, Status> {
    let workspace = exchange.workspace()?.to_owned();
    let response = exchange.forward().await?;
    if response.status().is_success() {
        services.workspaces.note_write(&workspace, Tracked::Namespaces).await;
    }
    Ok(response)
}
