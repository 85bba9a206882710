//! A whole request, top to bottom.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use http_body::Body as _;
use tokio::time::Instant;

use super::{
    App, Generation, access, dispatch, gzip,
    limiter::Party,
    open::{self, Terms},
    patience,
};
use crate::{
    api::{
        REMOTE_USER, Request, Response, Rewritten, Status, bearer_token, body,
        ending::end_on,
        names::is_workspace,
        request::{RequestInfo, Target, Verb},
        trace::{AUDIT_ID, Trace},
    },
    auth::{Caller, Presented},
    call::{self, Call},
    endpoints,
    log::warn_once,
    metrics::{Counted, METRICS},
    route::{self, Plan},
    workspace::Workspaces,
};

/// Kubernetes accepts 1 MiB.
pub const MAX_HEADER_BYTES: usize = 1280 << 10;

/// The other end of a connection.
pub struct Peer {
    address: IpAddr,
    written: HeaderValue,
    certificate: Option<Arc<Presented>>,
}

impl Peer {
    pub fn new(address: IpAddr, certificate: Option<Arc<Presented>>) -> Self {
        Self { address, written: address.to_string().try_into().expect("an address is ASCII"), certificate }
    }
}

pub async fn handle(app: &Arc<App>, request: Request, peer: &Peer) -> Response {
    let (started, generation) = (Instant::now(), app.current());
    let is_head = request.method() == Method::HEAD;
    let trace = Arc::new(Trace::of(request.headers()));
    let mut entry = access::Entry::begin(generation.config.log.access, &request, peer.address);

    let (route, verb, outcome) = match admit(&generation, request, peer, trace.clone()).await {
        Ok((call, plan)) => {
            entry.iter_mut().for_each(|entry| entry.note(&call, &plan));
            (plan.action.label(), call.info.verb(), serve(app, &generation, call, plan, peer).await)
        }
        Err(status) => ("refused", None, Err(status)),
    };
    let response = outcome.unwrap_or_else(|status| {
        tracing::debug!(route, code = status.code.as_u16(), "{:?}", status.message);
        if status.code.is_server_error() {
            warn_once(&status.message);
        }
        status.into_response()
    });

    let (mut head, mut content) = response.into_parts();
    // Not secret, but never the same twice, so it would only flush HTTP/2's table of headers.
    head.headers.entry(AUDIT_ID).or_insert_with(|| trace.audit_id().clone()).set_sensitive(true);
    METRICS.answered(route, verb.map_or("other", Verb::as_str), head.status, started.elapsed());
    if let Some(entry) = entry {
        Box::pin(entry.write(&app.names, route, &head, &trace, started.elapsed())).await;
    }
    if is_head {
        if let Some(length) = content.size_hint().exact().filter(|length| *length > 0) {
            head.headers.insert(header::CONTENT_LENGTH, length.into());
        }
        content = body::empty();
    }
    Response::from_parts(head, content)
}

/// Sanitize, parse, plan, and say who the caller is.
async fn admit(
    generation: &Generation,
    mut request: Request,
    peer: &Peer,
    trace: Arc<Trace>,
) -> Result<(Box<Call>, Plan), Status> {
    let Generation { config, door, workspaces, .. } = generation;
    check_size(request.headers())?;
    let host = call::host_of(&request);
    call::sanitize(request.headers_mut());
    door.admit(request.headers_mut())?;
    add_forwarded_for(request.headers_mut(), peer);

    let info = RequestInfo::parse(request.method(), request.uri())?;
    let backends = &workspaces.backends;
    let sidecar_token = match backends.kcp.as_ref().filter(|_| info.workspace.is_none()) {
        Some(kcp) => kcp.callers.authorization().await?,
        None => None,
    };
    let plan =
        route::plan(config, &info, sidecar_token.as_ref().or(request.headers().get(header::AUTHORIZATION)))?;
    let backend = match (&info.shard, backends.of(plan.workspace.as_deref()), &plan.workspace) {
        (Some(shard), ..) => Box::pin(endpoints::shard(workspaces.shards.as_ref(), shard)).await?,
        (None, Some(backend), _) => backend.clone(),
        (None, None, workspace) => return Err(route::no_server(workspace.as_deref())),
    };
    if let Some(certificate) = &peer.certificate {
        door.vouch(certificate, backend.is_kcp(), request.headers_mut())?;
    }
    Caller::check_impersonation(request.headers(), &backend.callers)?;
    Ok((Call::new(request, info, plan.workspace.as_deref(), backend, host, trace), plan))
}

/// Gets the answer within the limits, and sees it out.
async fn serve(
    app: &Arc<App>,
    generation: &Arc<Generation>,
    mut call: Box<Call>,
    plan: Plan,
    peer: &Peer,
) -> Result<Response, Status> {
    let config = &generation.config;
    let party = party(
        app,
        &generation.workspaces,
        &call.info,
        call.request.headers(),
        plan.workspace.as_deref(),
        peer,
    );
    let ticket = app.limiter.admit(party, &config.limits).await?;
    let in_flight = Counted::new(&METRICS.in_flight);

    let (route, is_long_running) = (plan.action.label(), call.info.is_long_running());
    let is_resource = call.info.resource().is_some();
    let needs_access = !matches!(call.info.target, Target::Other);
    let may_gzip = config.listen.gzip
        && call.request.method() != Method::HEAD
        && gzip::is_accepted(call.request.headers());
    let upgrade = call.is_upgrade().then(|| hyper::upgrade::on(&mut call.request));
    let watch = (call.info.verb() == Some(Verb::Watch))
        .then(|| terms(generation, &call, plan.workspace.clone(), peer));

    let outcome = dispatch::in_time(generation, call, plan).await;
    let code = outcome.as_ref().map_or_else(|status| status.code, Response::status);
    // Only a watch can be taken back once it is answered.
    let places = ticket
        .settle(code, needs_access)
        .or_else(|over| watch.is_none().then(Default::default).ok_or(over))?;
    let mut response = outcome?;

    if let Some(downstream) = upgrade.filter(|_| code == StatusCode::SWITCHING_PROTOCOLS) {
        let ending = watch.map(|terms| terms.ending(app.clone()));
        app.tasks.spawn(open::tunnel(downstream, hyper::upgrade::on(&mut response), ending, places));
        return Ok(response);
    }
    if let Some(terms) = watch.filter(|_| code == StatusCode::OK) {
        let guard = (places, Counted::new(&METRICS.watches.of(route)));
        let response = end_on(response, terms.ending(app.clone()));
        return Ok(response.map(|content| patience::watched(body::guarded(content, guard))));
    }
    // A log may be silent, or wait in a pager.
    if !is_long_running {
        let limit = Duration::from_secs(config.timeouts.answer_seconds);
        response = response
            .map(|content| body::with_idle_timeout(content, limit, || warn_once("an answer fell silent")));
        if may_gzip && response.extensions().get::<Rewritten>().is_some() {
            response = Box::pin(gzip::if_large(response)).await?;
        }
    }
    if !is_long_running || !is_resource {
        response = response.map(patience::watched);
    }
    Ok(response.map(|content| body::guarded(content, (places, in_flight))))
}

/// Whom a request counts against. A virtual workspace's callers are not its clusters' own.
fn party(
    app: &App,
    workspaces: &Workspaces,
    info: &RequestInfo,
    headers: &HeaderMap,
    workspace: Option<&str>,
    peer: &Peer,
) -> Party {
    let named =
        info.service.as_ref().map_or(workspace, |service| service.cluster.as_deref()).unwrap_or_default();
    let is_shared = info.service.is_none() && is_workspace(named);
    let path = if is_shared { workspaces.path_of(named) } else { None };
    let credential = match headers.get(REMOTE_USER) {
        Some(user) => Some((false, user.as_bytes())),
        None => bearer_token(headers)
            .or_else(|| Some(headers.get(header::SEC_WEBSOCKET_PROTOCOL)?.as_bytes()))
            .map(|token| (true, token)),
    };
    let is_long_running = info.is_long_running() || headers.contains_key(header::UPGRADE);
    app.limiter.party(
        credential.ok_or(peer.address),
        peer.address,
        path.as_deref().unwrap_or(named),
        is_shared,
        is_long_running,
    )
}

fn terms(generation: &Arc<Generation>, call: &Call, workspace: Option<String>, peer: &Peer) -> Box<Terms> {
    let certificate = peer.certificate.clone().filter(|_| call.request.headers().contains_key(REMOTE_USER));
    let user = certificate.map(|certificate| {
        let user = generation.door.user_of(&certificate).unwrap_or_default();
        Box::new((certificate, user))
    });
    Box::new(Terms { generation: generation.clone(), info: call.info.clone(), workspace, user })
}

fn check_size(headers: &HeaderMap) -> Result<(), Status> {
    let size: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if size <= MAX_HEADER_BYTES {
        return Ok(());
    }
    let message = format!("the request's headers have {size} bytes; the limit is {MAX_HEADER_BYTES}");
    Err(Status::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, message))
}

/// The API server's audit log takes source addresses from the first such header.
fn add_forwarded_for(headers: &mut HeaderMap, peer: &Peer) {
    match headers.entry(HeaderName::from_static("x-forwarded-for")) {
        header::Entry::Vacant(none) => drop(none.insert(peer.written.clone())),
        header::Entry::Occupied(mut earlier) => {
            let hops: Vec<&str> =
                earlier.iter().chain([&peer.written]).filter_map(|value| value.to_str().ok()).collect();
            let chain = HeaderValue::try_from(hops.join(", "));
            earlier.insert(chain.unwrap_or_else(|_| peer.written.clone()));
        }
    }
}
