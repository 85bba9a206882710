//! A whole request, top to bottom.

use std::net::IpAddr;

use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body::Body as _;

use super::App;
use crate::{
    api::{
        Request, Response, Status, body,
        request::{RequestInfo, Target, Verb},
    },
    auth::Caller,
    call::{self, Call},
    endpoints,
    log::warn_once,
    replica::Cursor,
    route::{self, Action, Plan},
    stamp,
    workspace::LookupError,
};

/// Kubernetes accepts 1 MiB.
pub const MAX_HEADER_BYTES: usize = 1280 << 10;

pub async fn handle(app: &App, request: Request, peer: IpAddr) -> Response {
    let is_head = request.method() == Method::HEAD;
    let (route, outcome) = match admit(app, request, peer).await {
        Ok((call, plan)) => (plan.action.label(), dispatch(app, call, plan.action).await),
        Err(status) => ("refused", Err(status)),
    };
    let mut response = outcome.unwrap_or_else(|status| {
        tracing::debug!(route, code = status.code.as_u16(), "{:?}", status.message);
        if status.code.is_server_error() {
            warn_once(&status.message);
        }
        status.into_response()
    });
    app.metrics.count(route, response.status());
    if is_head {
        if let Some(length) = response.body().size_hint().exact().filter(|length| *length > 0) {
            response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
        }
        *response.body_mut() = body::empty();
    }
    response
}

/// Sanitize, parse, plan.
async fn admit(app: &App, mut request: Request, peer: IpAddr) -> Result<(Call, Plan), Status> {
    check_size(request.headers())?;
    let host = call::host_of(&request);
    call::sanitize(request.headers_mut());
    app.door.admit(request.headers_mut())?;
    add_forwarded_for(request.headers_mut(), peer);

    let info = RequestInfo::parse(request.method(), request.uri())?;
    let backends = &app.workspaces.backends;
    let sidecar_token = match backends.kcp.as_ref().filter(|_| info.workspace.is_none()) {
        Some(kcp) => kcp.callers.authorization().await?,
        None => None,
    };
    let plan = route::plan(
        &app.config,
        &info,
        sidecar_token.as_ref().or(request.headers().get(header::AUTHORIZATION)),
    )?;
    let backend = match (&info.shard, backends.of(plan.workspace.as_deref()), &plan.workspace) {
        (Some(shard), ..) => Box::pin(endpoints::shard(app.workspaces.shards.as_ref(), shard)).await?,
        (None, Some(backend), _) => backend.clone(),
        (None, None, Some(workspace)) => {
            let message = format!("vwproxy has no cluster at {workspace:?}, and no upstream");
            return Err(Status::new(StatusCode::NOT_FOUND, message));
        }
        (None, None, None) => return Err(route::no_workspace()),
    };
    Caller::check_impersonation(request.headers(), &backend.callers)?;
    Ok((Call::new(request, info, plan.workspace.as_deref(), backend, host), plan))
}

async fn dispatch(app: &App, call: Call, action: Action) -> Result<Response, Status> {
    let verb = match &call.info.target {
        Target::Resource(resource) => Some(resource.verb),
        _ => None,
    };
    let holds_cursor = call.info.query.get("resourceVersion").and_then(Cursor::parse).is_some();
    let route = action.label();

    // Boxed, so that a request that only passes does not carry the features' large futures.
    let response = match action {
        Action::Pass => call.forward().await?,
        Action::NamespaceWrite { workspace } => Box::pin(write_namespace(app, call, &workspace)).await?,
        Action::Replica { workspace, resource, candidates } => {
            Box::pin(app.replicas.serve(call, &workspace, resource, &candidates)).await?
        }
        Action::InPlace { workspace, resource } => {
            Box::pin(app.replicas.serve_in_place(call, &workspace, resource)).await?
        }
        Action::Endpoints { verb } => match app.workspaces.shards.clone() {
            Some(shards) => Box::pin(endpoints::serve(shards, app.shutdown.clone(), call, verb)).await?,
            None => call.forward().await?,
        },
        Action::Discovery { workspace, document, candidates } => {
            Box::pin(app.discovery.serve(call, &workspace, &document, &candidates)).await?
        }
        Action::Stamp { workspace, resource } => {
            Box::pin(stamp::serve(app.workspaces.clone(), app.shutdown.clone(), call, workspace, resource))
                .await?
        }
    };

    // A type that has stopped being a replica: its server cannot read the cursor, and
    // informers would repeat the same request for ever on anything but a 410.
    if holds_cursor && matches!(response.status().as_u16(), 400 | 422 | 500) {
        let status =
            Status::expired("this resourceVersion is from a replica that no longer applies here; list again");
        match verb {
            Some(Verb::Watch) => return Ok(status.into_watch_response()),
            Some(Verb::List) => return Err(status),
            _ => {}
        }
    }
    Ok(match verb {
        Some(Verb::Watch) => response.map(|content| body::guarded(content, app.metrics.watch_opened(route))),
        _ => response,
    })
}

/// The tracker learns of the write before the writer does.
async fn write_namespace(app: &App, call: Call, workspace: &str) -> Result<Response, Status> {
    let response = call.forward().await?;
    if response.status().is_success() && app.workspaces.trackers.count() > 0 {
        match app.workspaces.resolve(workspace).await {
            Ok(written) => app.workspaces.trackers.mark_behind(Some(&written.name)),
            Err(LookupError::Failed(..)) => {
                let last = app.workspaces.once_verified(workspace).await;
                app.workspaces.trackers.mark_behind(last.as_ref().map(|last| last.name.as_str()));
            }
            // The proxy cannot be tracking a workspace that it may not read.
            Err(_) => {}
        }
    }
    Ok(response)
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
fn add_forwarded_for(headers: &mut HeaderMap, peer: IpAddr) {
    let earlier = headers.get_all("x-forwarded-for").into_iter().filter_map(|value| value.to_str().ok());
    let chain: String = earlier.flat_map(|hops| [hops, ", "]).collect();
    if let Ok(chain) = HeaderValue::try_from(format!("{chain}{peer}")) {
        headers.insert("x-forwarded-for", chain);
    }
}
