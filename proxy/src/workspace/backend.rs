//! The configured API servers, each with the proxy's client and its callers' clients.

mod load;
mod others;

use std::{borrow::Cow, sync::Arc};

use anyhow::Context;
use http::uri::Authority;

use crate::{
    api::{UserHeaders, query::escape},
    config::Config,
    upstream::{Client, Error, Role},
};

const KCP_RELAY: Role = Role::Relay { probe: "/clusters/root/api" };

pub struct Backend {
    /// The path of a plain cluster; `None` for kcp.
    pub cluster: Option<String>,
    /// The client that uses the proxy's own identity.
    pub own: Arc<Client>,
    /// The client for callers' requests. It adds no credential in a gateway, and the sidecar user's in a sidecar.
    pub callers: Arc<Client>,
    /// The client for users that the proxy has authenticated. It presents the certificate of `upstream.requestHeader`.
    pub relay: Arc<Client>,
    /// Set for the server of a mapping or a mount, unless that is kcp itself. Such a server never gets a token.
    pub third_party: Option<UserHeaders>,
}

#[derive(Clone, Default)]
pub struct Backends {
    pub kcp: Option<Arc<Backend>>,
    pub plain: Vec<Arc<Backend>>,
    /// The server and identity of `upstream.shards`.
    pub shard_admin: Option<Arc<Backend>>,
    /// The backend of each of `mappings`, in the same order.
    pub mapped: Vec<Arc<Backend>>,
    /// The hosts of `mounts.hosts` and of `mappings`.
    pub mount_hosts: Vec<(Authority, Arc<Backend>)>,
    /// The workspace in a kubeconfig's server URL.
    context_workspace: Option<String>,
}

impl Backends {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.kcp.iter().chain(&self.plain)
    }

    /// Whether a reload has kept every server.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let all = |backends: &Self| {
            backends.iter().chain(&backends.shard_admin).map(Arc::as_ptr).collect::<Vec<_>>()
        };
        all(self) == all(other)
    }

    /// The workspace for the kubeconfig that a sidecar writes: `defaultWorkspace`, or else `context_workspace`.
    pub fn sidecar_workspace<'a>(&'a self, config: &'a Config) -> Result<&'a str, &'static str> {
        config.default_workspace.as_deref().or(self.context_workspace.as_deref()).ok_or(
            "the sidecar's kubeconfig names no workspace; set defaultWorkspace, unless the application adds /clusters/ itself",
        )
    }

    /// The server that has `workspace`.
    pub fn of(&self, workspace: Option<&str>) -> Option<&Arc<Backend>> {
        self.plain.iter().find(|backend| backend.cluster.as_deref() == workspace).or(self.kcp.as_ref())
    }

    #[cfg(test)]
    pub fn in_memory(server: crate::upstream::InMemory) -> Self {
        use crate::upstream::Login;

        static TEMPLATE: std::sync::LazyLock<Client> = std::sync::LazyLock::new(|| {
            let mut config = kube_client::Config::new(http::Uri::from_static("https://memory.invalid"));
            config.accept_invalid_certs = true;
            let login = futures_util::FutureExt::now_or_never(Login::new(&config, &[])).unwrap().unwrap();
            Client::new(&config.cluster_url, "", login, Role::Own).unwrap()
        });
        let callers = Arc::new(TEMPLATE.in_memory(server.clone()));
        let own = Arc::new(TEMPLATE.in_memory(Arc::new(move |mut request| {
            request
                .headers_mut()
                .insert("authorization", http::HeaderValue::from_static("Bearer good-vwproxy"));
            server(request)
        })));
        let kcp = Backend { cluster: None, own, callers: callers.clone(), relay: callers, third_party: None };
        Self { kcp: Some(Arc::new(kcp)), ..Self::default() }
    }
}

impl Backend {
    /// Returns a backend with the same credentials for another kcp URL, such as a shard's.
    pub(super) fn at(&self, url: &str) -> anyhow::Result<Self> {
        let url: http::Uri = url.parse().with_context(|| format!("{url:?} is not a URL"))?;
        let at = |client: &Client| client.at(&url).map(Arc::new);
        let (own, callers, relay) = (at(&self.own)?, at(&self.callers)?, at(&self.relay)?);
        Ok(Self { cluster: None, own, callers, relay, third_party: None })
    }

    /// Checks that the server responds and accepts the proxy's credential. A 403 passes, since rights are per workspace.
    pub async fn probe(&self) -> Result<(), Error> {
        match self.own.get_json::<serde::de::IgnoredAny>(&self.url("root", "/api")).await {
            Err(error) if !matches!(error.code(), Some(403 | 404)) => Err(error),
            _ => Ok(()),
        }
    }

    pub fn is_kcp(&self) -> bool {
        self.cluster.is_none()
    }

    pub fn name(&self) -> &str {
        self.cluster.as_deref().unwrap_or("upstream")
    }

    /// The raw upstream path of `path` in `workspace`.
    pub fn url(&self, workspace: &str, path: &str) -> String {
        if self.is_kcp() {
            ["/clusters/", &Cow::from(escape(workspace)), path].concat()
        } else {
            path.to_owned()
        }
    }
}
