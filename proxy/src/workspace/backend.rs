//! The configured API servers, each with the proxy's client and its callers' client.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use kube_client::config::AuthInfo;

use crate::{
    api::query::escape,
    config::{Config, Mode, Report},
    upstream::{Client, Error, kubeconfig},
};

pub struct Backend {
    /// The path of a plain cluster; `None` for kcp.
    pub cluster: Option<String>,
    /// The workspace in the kubeconfig's server URL.
    context_workspace: Option<String>,
    /// The proxy's own identity.
    pub own: Arc<Client>,
    /// A gateway's has no credentials at all; a sidecar's has its user's.
    pub callers: Client,
    /// What `own` and `callers` were made from.
    configs: Box<[kube_client::Config; 2]>,
}

pub struct Backends {
    pub kcp: Option<Arc<Backend>>,
    pub plain: Vec<Arc<Backend>>,
    /// The server and identity of `upstream.shards`.
    pub shard_admin: Option<Arc<Backend>>,
}

impl Backends {
    /// Reads every kubeconfig, and dials nothing. What fails goes into the report.
    pub async fn load(config: &Config, report: &mut Report) -> Self {
        let mut sidecar = None;
        if let Some(keys) = config.sidecar.as_ref().filter(|_| config.mode == Mode::Sidecar) {
            match kubeconfig::load(&keys.kubeconfig, keys.context.as_deref()).await {
                Ok(loaded) => sidecar = Some(loaded),
                Err(error) => report.mistake("sidecar.kubeconfig", format!("{error:#}")),
            }
        }
        let mut load = async |key: &str, file: &Path, context: Option<&str>, cluster: Option<&str>| {
            let backend = Backend::load(file, context, cluster, config.mode, sidecar.as_ref()).await;
            backend.map_err(|error| report.mistake(key, format!("{error:#}"))).ok().map(Arc::new)
        };
        let mut backends = Self { kcp: None, plain: Vec::new(), shard_admin: None };
        if let Some(upstream) = &config.upstream {
            backends.kcp =
                load("upstream.kubeconfig", &upstream.kubeconfig, upstream.context.as_deref(), None).await;
            if let Some(keys) = &upstream.shards {
                backends.shard_admin =
                    load("upstream.shards.kubeconfig", &keys.kubeconfig, keys.context.as_deref(), None).await;
            }
        }
        for (index, cluster) in config.clusters.iter().enumerate() {
            let key = format!("clusters[{index}].kubeconfig");
            backends.plain.extend(
                load(&key, &cluster.kubeconfig, cluster.context.as_deref(), Some(&cluster.path)).await,
            );
        }
        backends
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.kcp.iter().chain(&self.plain)
    }

    /// Where a sidecar's kubeconfig starts.
    pub fn sidecar_workspace<'a>(&'a self, config: &'a Config) -> Result<&'a str, &'static str> {
        let from_kubeconfig = self.kcp.as_ref().and_then(|kcp| kcp.context_workspace.as_deref());
        config.default_workspace.as_deref().or(from_kubeconfig).ok_or(
            "the sidecar's kubeconfig names no workspace; set defaultWorkspace, unless the application adds /clusters/ itself",
        )
    }

    /// The server that answers for `workspace`.
    pub fn of(&self, workspace: Option<&str>) -> Option<&Arc<Backend>> {
        self.plain.iter().find(|backend| backend.cluster.as_deref() == workspace).or(self.kcp.as_ref())
    }
}

impl Backend {
    async fn load(
        file: &Path,
        context: Option<&str>,
        cluster: Option<&str>,
        mode: Mode,
        sidecar: Option<&kube_client::Config>,
    ) -> anyhow::Result<Self> {
        let own = kubeconfig::load(file, context).await?;
        let mut callers = own.clone();
        match (mode, sidecar) {
            (Mode::Gateway, _) => callers.auth_info = AuthInfo::default(),
            (Mode::Sidecar, Some(sidecar)) => callers.auth_info = sidecar.auth_info.clone(),
            (Mode::Sidecar, None) => {}
        }
        let base_path = match cluster {
            Some(_) => own.cluster_url.path().trim_end_matches('/'),
            None => kubeconfig::split_workspace(&own).0,
        };
        let workspace_of = |config| kubeconfig::split_workspace(config).1.map(str::to_owned);
        Ok(Self {
            cluster: cluster.map(str::to_owned),
            context_workspace: sidecar.and_then(workspace_of).or_else(|| workspace_of(&own)),
            ..Self::connect([own.clone(), callers], base_path).await?
        })
    }

    async fn connect(configs: [kube_client::Config; 2], base_path: &str) -> anyhow::Result<Self> {
        let [own, callers] = &configs;
        Ok(Self {
            cluster: None,
            context_workspace: None,
            own: Arc::new(Client::new(own, base_path).await?),
            callers: Client::new(callers, base_path).await?,
            configs: Box::new(configs),
        })
    }

    #[cfg(test)]
    pub fn in_memory(server: crate::upstream::InMemory) -> Self {
        let config = kube_client::Config::new(http::Uri::default());
        let (own, callers) = (Arc::new(Client::in_memory(server.clone())), Client::in_memory(server));
        Self {
            cluster: None,
            context_workspace: None,
            own,
            callers,
            configs: Box::new([config.clone(), config]),
        }
    }

    /// The same two identities at another of kcp's URLs, which may have `also_trusting`'s CA.
    pub(super) async fn at(&self, url: &str, also_trusting: Option<&Self>) -> anyhow::Result<Self> {
        let url: http::Uri = url.parse().with_context(|| format!("{url:?} is not a URL"))?;
        let mut configs = (*self.configs).clone();
        for config in &mut configs {
            // The name belongs to the kubeconfig's own server.
            config.tls_server_name.take_if(|_| url.authority() != config.cluster_url.authority());
            config.cluster_url = url.clone();
            if let Some(roots) = also_trusting.and_then(|other| other.configs[0].root_cert.clone()) {
                config.root_cert.get_or_insert_default().extend(roots);
            }
        }
        Self::connect(configs, url.path().trim_end_matches('/')).await
    }

    /// Whether the server answers and knows the proxy. A 403 is an answer: rights are per workspace.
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
        if self.is_kcp() { format!("/clusters/{}{path}", escape(workspace)) } else { path.to_owned() }
    }
}
