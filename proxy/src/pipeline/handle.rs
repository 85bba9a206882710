//! A whole request, from top to bottom.

use std::sync::Arc;

use http::header;
use sync_wrapper::SyncWrapper;

use super::{
    Generation, Handler, Peer, Pipeline, Plan,
    access_log::Record,
    dispatch::dispatch,
    health,
    locate::{Location, locate},
    mounts,
    respond::Responder,
};
use crate::{
    api::{Request, Response, Status, request::RequestInfo},
    auth::{Recipient, TokenContext},
    exchange::{Exchange, RequestBody, headers},
};

pub async fn handle(pipeline: &Arc<Pipeline>, request: Request, peer: &Peer) -> Response {
    let generation = &pipeline.current();
    if generation.config.listen.health_and_metrics
        && let Some(response) = health::probe(pipeline, request.uri().path())
    {
        return response;
    }
    match generation.cors.as_ref().filter(|cors| cors.allows(&request)) {
        Some(cors) => {
            cors.serve(request, |request| serve_and_record(pipeline, generation, request, peer)).await
        }
        None => serve_and_record(pipeline, generation, request, peer).await,
    }
}

async fn serve_and_record(
    pipeline: &Arc<Pipeline>,
    generation: &Arc<Generation>,
    request: Request,
    peer: &Peer,
) -> Response {
    let mut record = Record::begin(&generation.config, &request, peer.address);
    let outcome = serve(pipeline, generation, request, peer, &mut record).await;
    record.finish(outcome, &pipeline.users).await
}

async fn serve(
    pipeline: &Arc<Pipeline>,
    generation: &Arc<Generation>,
    request: Request,
    peer: &Peer,
    record: &mut Record,
) -> Result<Response, Status> {
    let Generation { config, authenticator, rules, services, .. } = &**generation;
    let ((mut head, body), certificate) = (request.into_parts(), peer.certificate.as_deref());
    let (host, body) = (headers::host_of(&head), RequestBody::Streaming(SyncWrapper::new(body)));

    // Sanitize and parse.
    let forwarded = authenticator.take_forwarded_user(&mut head.headers, certificate)?;
    headers::sanitize(&mut head.headers, &peer.address_header)?;
    authenticator.take_sidecar_token(&mut head.headers)?;
    let info = RequestInfo::parse(&head.method, &head.uri)?;

    // Find the destination and the identity.
    let Location { to, backend, handler } =
        locate(generation, &info, &head.uri, head.headers.get(header::AUTHORIZATION)).await?;
    let identity = authenticator.identify(&mut head.headers, forwarded, certificate, &backend)?;
    let trace = record.trace.clone();
    let mut exchange = Box::new(Exchange { head, body, info, to, backend, identity, host, trace });

    // Plan, from the config alone.
    let mut plan = rules.plan_unless(handler, &exchange.info, &exchange.to)?;
    record.describe(&exchange, &plan);

    // Limit, before the proxy asks upstream anything about a credential that may be made up.
    let key = pipeline.limiter.key(&exchange, &services.workspaces, peer.address);
    let permit = pipeline.limiter.acquire(key, &config.limits).await?;

    // Follow a mount, and check the token.
    if let Err(refusal) = follow_and_check(generation, &mut exchange, &mut plan).await {
        drop(permit.settle(refusal.code, false));
        return Err(refusal);
    }
    record.describe(&exchange, &plan);

    // Run the policies and the handler, and respond.
    let responder = Responder::new(generation, &mut exchange, &plan, peer);
    let outcome = dispatch(generation, exchange, plan).await;
    responder.respond(pipeline, permit, outcome).await
}

/// In kcp-front-proxy's order, so an unknown workspace gets 403 before a bad token gets 401.
async fn follow_and_check(
    generation: &Generation,
    exchange: &mut Exchange,
    plan: &mut Plan,
) -> Result<(), Status> {
    let mounted =
        if generation.config.mounts.is_some() { mounts::follow(generation, exchange).await? } else { None };
    let is_mount = mounted.map(|mounted| *plan = mounted).is_some();
    // A plain cluster checks its own tokens.
    if !exchange.backend.is_kcp() {
        return Ok(());
    }
    let recipient = match plan.handler {
        Handler::Metrics | Handler::Unmapped => Recipient::Nobody,
        _ if exchange.backend.third_party.is_some() => Recipient::ThirdParty,
        _ if is_mount => Recipient::MountedKcp,
        _ => Recipient::Kcp,
    };
    let Exchange { head, identity, to, .. } = exchange;
    let context =
        TokenContext { workspaces: &generation.services.workspaces, workspace: to.workspace(), recipient };
    generation.authenticator.check_token(identity, &mut head.headers, context).await
}
