//! Follows a Workspace that is a mount. A tenant writes its URL, so the URL only selects among the servers that the proxy knows.

use http::{Method, StatusCode, Uri};

use super::{
    Generation, Handler, Plan,
    locate::{Location, locate},
};
use crate::{
    api::{
        Status,
        names::is_same_host,
        request::{RequestInfo, Target},
    },
    exchange::Exchange,
    workspace::{Destination, Scope, Via},
};

/// Checks that the request's workspace exists and is available. If it is a mount, redirects `exchange`, and returns its new plan.
pub async fn follow(generation: &Generation, exchange: &mut Exchange) -> Result<Option<Plan>, Status> {
    let Exchange { info, to, .. } = &*exchange;
    let is_service = to.via == Via::Service && info.workspace.is_none();
    let workspace = match is_service {
        true => to.scope.as_str().filter(|_| to.scope != Scope::Wildcard && info.shard.is_none()),
        false => to.prefix(info),
    };
    let router = generation.services.workspaces.router.as_ref().filter(|_| to.is_kcp);
    let Some((router, workspace)) = router.zip(workspace) else { return Ok(None) };
    match router.mount_url(workspace).await? {
        Some(url) if !is_service => Box::pin(redirect(generation, exchange, &url)).await.map(Some),
        _ => Ok(None),
    }
}

async fn redirect(generation: &Generation, exchange: &mut Exchange, url: &str) -> Result<Plan, Status> {
    let unusable =
        || Status::new(StatusCode::BAD_GATEWAY, "the workspace is a mount, and its spec.URL is not a URL");
    let (url, own) = (url.parse::<Uri>().map_err(|_| unusable())?, &exchange.head.uri);
    let rest = &own.path_and_query().map_or("", |target| target.as_str())[exchange.info.prefix_len..];
    let target = format!("{}{rest}", url.path().trim_end_matches('/'));
    let uri: Uri =
        format!("/{}", target.strip_prefix('/').unwrap_or(&target)).parse().map_err(|_| unusable())?;

    let (mut info, Location { to, backend, handler }) =
        locate_mount(generation, &exchange.head.method, &url, &uri).await?;
    let plan = generation.rules.plan_unless(handler, &info, &to)?;
    // Below a mount's own path is a Kubernetes API, whose watches and logs must not time out.
    if backend.third_party.is_some() && info.target == Target::Other {
        info.target = exchange.info.target.clone();
    }
    (exchange.head.uri, exchange.info, exchange.to, exchange.backend) = (uri, info, to, backend);
    Ok(plan)
}

/// As in kcp-front-proxy, the mount's host counts only if its path is a workspace's. Any other path goes by the mappings.
async fn locate_mount(
    generation: &Generation,
    method: &Method,
    url: &Uri,
    uri: &Uri,
) -> Result<(RequestInfo, Location), Status> {
    let Generation { config, backends, services, .. } = generation;
    let info = RequestInfo::parse(method, uri)?;
    let (Some(host), Some(shards), Some(_)) = (url.authority(), &services.workspaces.shards, &info.workspace)
    else {
        let mut location = locate(generation, &info, uri, None).await?;
        // `defaultWorkspace` is for callers who name no workspace, and this one has.
        if location.to.via == Via::Implied && location.to.scope != Scope::None {
            location.handler = Some(Handler::Unmapped);
        }
        return Ok((info, location));
    };
    // A workspace of kcp is served as if the caller had named it, so a mount is no way around its rules.
    if shards.has_host(host).await? {
        let location = locate(generation, &info, uri, None).await?;
        let handler = (!location.backend.is_kcp()).then_some(Handler::Unmapped);
        return Ok((info, Location { handler, ..location }));
    }
    let known = backends.mount_hosts.iter().find(|(known, _)| is_same_host(known, host));
    let (_, backend) = known.ok_or_else(|| {
        let message = format!(
            "the workspace is a mount of {:?}, which is not among vwproxy's mounts.hosts",
            host.host()
        );
        Status::new(StatusCode::FORBIDDEN, message)
    })?;
    let to = Destination::in_service(config, None);
    Ok((info, Location { to, backend: backend.clone(), handler: Some(Handler::Forward) }))
}
