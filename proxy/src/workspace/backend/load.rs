//! Builds backends from kubeconfigs. A reload keeps the backend of an unchanged server and only
//! renews its credentials, so that open watches continue.

use std::{path::Path, sync::Arc};

use kube_client::{Config as Kubeconfig, config::AuthInfo};
use tokio::time::Instant;

use super::{Backend, Backends, KCP_RELAY, others};
use crate::{
    config::{Config, Mode, Report},
    files::Files,
    upstream::{Client, Login, Renewal, Role, kubeconfig},
};

struct Loader<'a> {
    files: &'a mut Files,
    report: &'a mut Report,
    mode: Mode,
    sidecar: Option<Kubeconfig>,
    renewals: Vec<Renewal>,
    plugin_deadline: Instant,
}

/// The settings that `upstream` has and a plain cluster lacks.
#[derive(Default)]
struct Extras {
    relay: Option<AuthInfo>,
    /// The server and CA for callers' requests.
    for_callers: Option<Kubeconfig>,
    shard_roots: Vec<Vec<u8>>,
}

impl Backends {
    /// Reads every kubeconfig without connecting. Errors are added to `report`, and so are those of credential
    /// plugins that fail before `plugin_deadline`.
    pub async fn load(
        config: &Config,
        previous: &Self,
        files: &mut Files,
        report: &mut Report,
        plugin_deadline: Instant,
    ) -> (Self, Vec<Renewal>) {
        let mut loader =
            Loader { files, report, mode: config.mode, sidecar: None, renewals: Vec::new(), plugin_deadline };
        if let Some(keys) = config.sidecar.as_ref().filter(|_| config.mode == Mode::Sidecar) {
            loader.sidecar = loader.read("sidecar.kubeconfig", &keys.kubeconfig, &keys.context).await;
        }
        let mut backends = Self::default();
        if let Some(upstream) = &config.upstream {
            let mut extras = Extras::default();
            let key = "upstream.shards.kubeconfig";
            if let Some(keys) = &upstream.shards
                && let Some(own) = loader.read(key, &keys.kubeconfig, &keys.context).await
            {
                backends.shard_admin =
                    loader.backend(key, &own, None, &extras, previous.shard_admin.as_ref()).await;
                extras.shard_roots = own.root_cert.unwrap_or_default();
            }
            let key = "upstream.kubeconfig";
            if let Some(own) = loader.read(key, &upstream.kubeconfig, &upstream.context).await {
                if let Some(keys) = &upstream.request_header {
                    let pair = kubeconfig::load_pair(&own, &keys.cert_file, &keys.key_file, loader.files);
                    extras.relay = loader.report.ok("upstream.requestHeader", pair);
                }
                let (server, ca_file) =
                    (upstream.callers.server.as_deref(), upstream.callers.ca_file.as_deref());
                let for_callers = kubeconfig::with_server(&own, server, ca_file, loader.files);
                extras.for_callers = loader.report.ok("upstream.callers", for_callers);
                backends.kcp = loader.backend(key, &own, None, &extras, previous.kcp.as_ref()).await;
                if let Some((mut defaults, relay)) = extras.for_callers.zip(extras.relay) {
                    defaults.auth_info = relay;
                    others::load(config, &defaults, &mut backends, loader.files, loader.report).await;
                }
                let mut named = loader.sidecar.iter().chain([&own]);
                backends.context_workspace =
                    named.find_map(|each| Some(kubeconfig::split_workspace(each).1?.to_owned()));
            }
        }
        for (index, cluster) in config.clusters.iter().enumerate() {
            let key = format!("clusters[{index}].kubeconfig");
            if let Some(own) = loader.read(&key, &cluster.kubeconfig, &cluster.context).await {
                let previous = previous.plain.iter().find(|backend| backend.name() == cluster.path);
                backends.plain.extend(
                    loader.backend(&key, &own, Some(&cluster.path), &Extras::default(), previous).await,
                );
            }
        }
        (backends, loader.renewals)
    }
}

impl Loader<'_> {
    async fn read(&mut self, key: &str, path: &Path, context: &Option<String>) -> Option<Kubeconfig> {
        let read = kubeconfig::load(path, context.as_deref(), self.files).await;
        self.report.ok(key, read)
    }

    async fn backend(
        &mut self,
        key: &str,
        own: &Kubeconfig,
        cluster: Option<&str>,
        extras: &Extras,
        previous: Option<&Arc<Backend>>,
    ) -> Option<Arc<Backend>> {
        let (callers, callers_role) = match self.mode {
            Mode::Gateway => (AuthInfo::default(), Role::Bearer),
            Mode::Sidecar => (self.sidecar.as_ref().unwrap_or(own).auth_info.clone(), Role::Own),
        };
        let for_callers = extras.for_callers.as_ref().unwrap_or(own);
        let users = [
            (own, own.auth_info.clone(), Role::Own),
            (for_callers, callers, callers_role),
            (for_callers, extras.relay.clone().unwrap_or_default(), KCP_RELAY),
        ];
        let base_path = |config: &Kubeconfig| match cluster {
            Some(_) => config.cluster_url.path().trim_end_matches('/').to_owned(),
            None => kubeconfig::split_workspace(config).0.to_owned(),
        };
        let is_at = |client: &Client, config: &Kubeconfig| {
            let server =
                config.cluster_url.authority().map(|host| format!("https://{host}{}", base_path(config)));
            Some(client.server()) == server.as_deref()
        };
        let kept =
            previous.filter(|previous| is_at(&previous.own, own) && is_at(&previous.callers, for_callers));

        let (renewals, broken) = (&mut self.renewals, &mut self.files.broken);
        let deadline = self.plugin_deadline;
        let connect = async {
            let mut clients = Vec::new();
            for (index, (server, user, role)) in users.into_iter().enumerate() {
                let mut config = server.clone();
                config.auth_info = user;
                match kept.map(|kept| [&kept.own, &kept.callers, &kept.relay][index]) {
                    Some(client) => {
                        match client.login.renewal(&config, &extras.shard_roots, deadline).await {
                            Ok(renewal) => renewals.extend(renewal),
                            Err(error) => drop(broken.insert(format!("{key}: {error:#}"))),
                        }
                    }
                    None => {
                        let login = Login::new(&config, &extras.shard_roots).await?;
                        login.try_plugin(deadline).await?;
                        clients.push(Arc::new(Client::new(
                            &server.cluster_url,
                            &base_path(server),
                            login,
                            role,
                        )?));
                    }
                }
            }
            let new = <[_; 3]>::try_from(clients).ok().map(|[own, callers, relay]| {
                Arc::new(Backend {
                    cluster: cluster.map(str::to_owned),
                    own,
                    callers,
                    relay,
                    third_party: None,
                })
            });
            Ok(new.or(kept.cloned()))
        };
        let outcome = connect.await;
        self.report.ok(key, outcome).flatten()
    }
}
