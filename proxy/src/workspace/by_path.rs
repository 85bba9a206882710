//! Applies `mappings` to a request whose URL starts with no workspace. No I/O.

use http::Uri;

use super::{Destination, Scope};
use crate::{
    api::{Status, query::unescape, request::RequestInfo},
    config::Config,
};

pub enum ByPath {
    /// The request goes where it would without mappings.
    Upstream,
    /// The mapping's index, and the workspace that the path names below it.
    Mapping(usize, Destination),
    /// The proxy serves its own metrics.
    Metrics,
    Unmapped,
}

impl ByPath {
    /// `to` is the request's destination without mappings.
    pub fn of(config: &Config, info: &RequestInfo, uri: &Uri, to: &Destination) -> Result<Self, Status> {
        if info.shard.is_some() && config.keep_endpoints {
            return Ok(Self::Unmapped);
        }
        if info.workspace.is_some() || info.shard.is_some() {
            return Ok(Self::Upstream);
        }
        let path = unescape(uri.path()).unwrap_or_default();
        if config.listen.health_and_metrics && path == "/metrics" {
            return Ok(Self::Metrics);
        }
        let has_default_workspace = info.service.is_none() && to.scope != Scope::None;
        let mapping = config.mapping_for(&path).filter(|(_, it)| !(it.is_default() && has_default_workspace));
        let Some((index, mapping)) = mapping else {
            let is_unmapped = config.sends_only_workspaces() && !has_default_workspace;
            return Ok(if is_unmapped { Self::Unmapped } else { Self::Upstream });
        };
        if path.split('/').any(|segment| matches!(segment, "." | "..")) {
            return Err(Status::bad_request("a dot segment could lead out of the mapped path; remove it"));
        }
        let cluster = info.service.as_ref().and_then(|service| service.cluster.as_deref());
        Ok(Self::Mapping(index, Destination::in_service(config, cluster.or(mapping.cluster_in(&path)))))
    }
}
