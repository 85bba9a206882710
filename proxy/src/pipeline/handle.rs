//! A whole request, from top to bottom.

use std::sync::Arc;

use http::{HeaderMap, header};
use sync_wrapper::SyncWrapper;

use super::{Generation, Peer, Pipeline, access_log::Record, dispatch::dispatch, respond::Responder};
use crate::{
    api::{Request, Response, Status, request::RequestInfo},
    exchange::{Exchange, RequestBody, headers},
    stamp::endpoints,
    workspace::{Backend, Destination, no_server},
};

pub async fn handle(pipeline: &Arc<Pipeline>, request: Request, peer: &Peer) -> Response {
    let generation = pipeline.current();
    let mut record = Record::begin(generation.config.log.access, &request, peer.address);
    let outcome = serve(pipeline, &generation, request, peer, &mut record).await;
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
    let (mut head, body) = request.into_parts();
    let (host, body) = (headers::host_of(&head), RequestBody::Streaming(SyncWrapper::new(body)));

    // Sanitize and parse.
    headers::sanitize(&mut head.headers, &peer.address_header)?;
    authenticator.take_sidecar_token(&mut head.headers)?;
    let info = RequestInfo::parse(&head.method, &head.uri)?;

    // Find the destination and the identity.
    let (to, backend) = locate(generation, &info, &head.headers).await?;
    let identity = authenticator.identify(&mut head.headers, peer.certificate.as_deref(), &backend)?;
    let trace = record.trace.clone();
    let mut exchange = Box::new(Exchange { head, body, info, to, backend, identity, host, trace });

    // Plan, from the config alone.
    let plan = rules.plan(&exchange.info, &exchange.to)?;
    record.describe(&exchange, &plan);

    // Limit, before the proxy asks upstream anything about a credential that may be made up.
    let key = pipeline.limiter.key(&exchange, &services.workspaces, peer.address);
    let permit = pipeline.limiter.acquire(key, &config.limits).await?;

    // Authenticate, run the policies and the handler, and respond.
    let responder = Responder::new(generation, &mut exchange, &plan, peer);
    let outcome = dispatch(generation, exchange, plan).await;
    responder.respond(pipeline, permit, outcome).await
}

/// Finds the workspace that the request is for, and the server that has it.
async fn locate(
    Generation { config, services, .. }: &Generation,
    info: &RequestInfo,
    headers: &HeaderMap,
) -> Result<(Destination, Arc<Backend>), Status> {
    let workspaces = &services.workspaces;
    // In a sidecar, the token that names the workspace is the one that the proxy adds.
    let added_token = match workspaces.backends.kcp.as_ref().filter(|_| info.workspace.is_none()) {
        Some(kcp) => kcp.callers.authorization().await?,
        None => None,
    };
    let to = Destination::of(config, info, added_token.as_ref().or(headers.get(header::AUTHORIZATION)))?;
    let backend = match &info.shard {
        Some(shard) => Box::pin(endpoints::shard(workspaces.shards.as_ref(), shard)).await?,
        None => workspaces.backends.of(to.prefix(info)).ok_or_else(|| no_server(to.prefix(info)))?.clone(),
    };
    Ok((to, backend))
}
