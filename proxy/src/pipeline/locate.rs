//! Finds the server that a request goes to: kcp, a plain cluster, or the backend of a mapping.

use std::sync::Arc;

use http::{HeaderValue, Uri};

use super::{Generation, Handler};
use crate::{
    api::{Status, request::RequestInfo},
    stamp::endpoints,
    workspace::{Backend, ByPath, Destination, Via, no_server, service_account_cluster},
};

pub struct Location {
    pub to: Destination,
    pub backend: Arc<Backend>,
    /// Set if the request is not for kcp's API, so that no rule applies.
    pub handler: Option<Handler>,
}

/// `authorization` is the caller's header, whose token may name the workspace.
pub async fn locate(
    generation: &Generation,
    info: &RequestInfo,
    uri: &Uri,
    authorization: Option<&HeaderValue>,
) -> Result<Location, Status> {
    let Generation { config, services, backends, .. } = generation;
    let workspaces = &services.workspaces;
    // In a sidecar, the token that names the workspace is the one that the proxy adds.
    let added_token = match workspaces.backends.kcp.as_ref().filter(|_| info.workspace.is_none()) {
        Some(kcp) => kcp.callers.authorization().await?,
        None => None,
    };
    let authorization = added_token.as_ref().or(authorization);
    let to = Destination::of(config, info, authorization)?;
    let backend = match &info.shard {
        Some(shard) => Box::pin(endpoints::shard(workspaces.shards.as_ref(), shard)).await?,
        None => workspaces.backends.of(to.prefix(info)).ok_or_else(|| no_server(to.prefix(info)))?.clone(),
    };

    // As in kcp-front-proxy, a service account's request is for its own workspace, unless it is under /services/.
    let is_service_account =
        to.via == Via::Implied && authorization.and_then(service_account_cluster).is_some();
    Ok(match if is_service_account { ByPath::Upstream } else { ByPath::of(config, info, uri, &to)? } {
        ByPath::Upstream => Location { to, backend, handler: None },
        ByPath::Metrics => Location { to, backend, handler: Some(Handler::Metrics) },
        ByPath::Unmapped => Location { to, backend, handler: Some(Handler::Unmapped) },
        ByPath::Mapping(index, to) => {
            let backend = backends.mapped[index].clone();
            // Rules know the URLs of kcp and of virtual workspaces, wherever those are served.
            let has_rules = backend.third_party.is_none() || info.service.is_some();
            Location { to, backend, handler: (!has_rules).then_some(Handler::Forward) }
        }
    })
}
