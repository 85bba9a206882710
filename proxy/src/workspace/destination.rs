//! The workspace that a request is addressed to, from its URL, its token and the config. No I/O.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::{HeaderValue, StatusCode};

use crate::{
    api::{Status, names::is_workspace, request::RequestInfo},
    config::Config,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub scope: Scope,
    pub via: Via,
    /// False for a plain cluster.
    pub is_kcp: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    /// A path from the top. The workspace has this path or is refuted, so patterns need no lookup.
    Path(String),
    /// A logical cluster name, or a path that starts at one.
    Name(String),
    /// One of kcp's own `system:*` clusters, in which no rule applies.
    System(String),
    Wildcard,
    /// Text that is not a valid path, which kcp refuses.
    Invalid(String),
    None,
}

/// How the request names its scope.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    /// With `/clusters/<x>`.
    Clusters,
    /// Not in the URL: the scope is a service-account token's cluster, or `defaultWorkspace`.
    Implied,
    /// Inside a virtual workspace, under `/services/`, or on the server of a mapping or a mount.
    Service,
}

impl Destination {
    /// `authorization` is the header that kcp would get. It matters only if the URL names no workspace.
    pub fn of(
        config: &Config,
        info: &RequestInfo,
        authorization: Option<&HeaderValue>,
    ) -> Result<Self, Status> {
        if let Some(service) = &info.service {
            let (scope, prefix) = (Scope::of(config, service.cluster.as_deref()), info.workspace.as_deref());
            return Ok(Self { scope, via: Via::Service, is_kcp: is_kcp(config, prefix) });
        }
        if let Some(workspace) = &info.workspace {
            return Ok(Self::named(config, Some(workspace)));
        }
        let claim = authorization.filter(|_| config.upstream.is_some()).and_then(service_account_cluster);
        if claim.as_deref().is_some_and(|cluster| !is_workspace(cluster)) {
            let message = "the token's clusterName claim is not a cluster name";
            return Err(Status::new(StatusCode::UNAUTHORIZED, message));
        }
        let implied = claim.as_deref().or(config.default_workspace.as_deref());
        Ok(Self { via: Via::Implied, ..Self::named(config, implied) })
    }

    pub fn named(config: &Config, workspace: Option<&str>) -> Self {
        Self { scope: Scope::of(config, workspace), via: Via::Clusters, is_kcp: is_kcp(config, workspace) }
    }

    /// Inside a virtual workspace or on another party's server, whose path may name a workspace of kcp.
    pub fn in_service(config: &Config, workspace: Option<&str>) -> Self {
        Self { scope: Scope::of(config, workspace), via: Via::Service, is_kcp: true }
    }

    /// The name or path, if the scope is a single workspace.
    pub fn workspace(&self) -> Option<&str> {
        match &self.scope {
            Scope::Path(workspace) | Scope::Name(workspace) | Scope::System(workspace) => Some(workspace),
            Scope::Wildcard | Scope::Invalid(_) | Scope::None => None,
        }
    }

    /// The workspace, unless the request is for a system cluster or goes through a virtual workspace.
    pub fn consumer(&self) -> Option<&str> {
        self.workspace().filter(|_| self.via != Via::Service && !matches!(self.scope, Scope::System(_)))
    }

    /// The `<x>` of the `/clusters/<x>` that selects the server.
    pub fn prefix<'a>(&'a self, info: &'a RequestInfo) -> Option<&'a str> {
        if self.via == Via::Implied { self.scope.as_str() } else { info.workspace.as_deref() }
    }
}

impl Scope {
    fn of(config: &Config, text: Option<&str>) -> Self {
        match text {
            None => Self::None,
            Some("*") => Self::Wildcard,
            Some(text) if !is_workspace(text) => Self::Invalid(text.to_owned()),
            Some(text) if text.starts_with("system:") => Self::System(text.to_owned()),
            Some(text) if config.is_path(text) => Self::Path(text.to_owned()),
            Some(text) => Self::Name(text.to_owned()),
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Path(text) | Self::Name(text) | Self::System(text) | Self::Invalid(text) => Some(text),
            Self::Wildcard => Some("*"),
            Self::None => None,
        }
    }
}

/// The error for a request that no configured server takes.
pub fn no_server(prefix: Option<&str>) -> Status {
    prefix.map_or_else(no_workspace, |workspace| {
        Status::new(
            StatusCode::NOT_FOUND,
            format!("vwproxy has no cluster at {workspace:?}, and no upstream"),
        )
    })
}

pub fn unmapped() -> Status {
    let message = "no mapping of vwproxy takes this path; for a workspace, end the server URL with /clusters/<workspace>";
    Status::new(StatusCode::NOT_FOUND, message)
}

pub fn no_workspace() -> Status {
    Status::bad_request(
        "the request names no workspace: end the server URL with /clusters/<workspace>, or set defaultWorkspace",
    )
}

fn is_kcp(config: &Config, prefix: Option<&str>) -> bool {
    config.upstream.is_some() && config.clusters.iter().all(|plain| Some(&*plain.path) != prefix)
}

/// The token is not verified here, and kcp does the same: the claim only selects the workspace that verifies it.
pub fn service_account_cluster(authorization: &HeaderValue) -> Option<String> {
    let payload = authorization.to_str().ok()?.strip_prefix("Bearer ")?.split('.').nth(1)?;
    let claims: serde_json::Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    let bound = claims["kubernetes.io"]["clusterName"].as_str();
    bound.or(claims["kubernetes.io/serviceaccount/clusterName"].as_str()).map(str::to_owned)
}
