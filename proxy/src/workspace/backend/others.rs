//! Builds the backends of `mappings` and `mounts`. They hold no watch of the proxy's, so each reload builds new ones.

use std::sync::Arc;

use anyhow::{Context, Result};
use http::uri::Authority;
use kube_client::{Config as Kubeconfig, config::AuthInfo};

use super::{Backend, Backends, KCP_RELAY};
use crate::{
    api::UserHeaders,
    config::{Config, Mapping, Report},
    files::Files,
    upstream::{Client, Login, Role, kubeconfig},
};

/// `defaults` has upstream's CA, and the certificate of `upstream.requestHeader`.
pub async fn load(
    config: &Config,
    defaults: &Kubeconfig,
    backends: &mut Backends,
    files: &mut Files,
    report: &mut Report,
) {
    if !report.is_clean() {
        return;
    }
    for (index, mapping) in config.mappings.iter().enumerate() {
        if let Err(error) = add_mapping(mapping, defaults, backends, files).await {
            report.error(&format!("mappings[{index}]"), format!("for {}: {error:#}", mapping.path));
        }
    }
    let Some(mounts) = &config.mounts else { return };
    for host in &mounts.hosts {
        let added = async {
            let url = format!("https://{host}");
            let server = kubeconfig::with_server(defaults, Some(&url), mounts.ca_file.as_deref(), files)?;
            add_mount_host(&server, [None; 3], backends).await
        };
        if let Err(error) = added.await {
            return report.error("mounts", format!("{error:#}"));
        }
    }
}

async fn add_mapping(
    mapping: &Mapping,
    defaults: &Kubeconfig,
    backends: &mut Backends,
    files: &mut Files,
) -> Result<()> {
    let mut server =
        kubeconfig::with_server(defaults, Some(&mapping.backend), mapping.ca_file.as_deref(), files)?;
    if let Some((certificate, key)) = mapping.cert_file.as_ref().zip(mapping.key_file.as_ref()) {
        server.auth_info = kubeconfig::load_pair(&server, certificate, key, files)?;
    }
    let names =
        [&mapping.user_header, &mapping.group_header, &mapping.extra_header_prefix].map(Option::as_deref);
    let url = mapping.backend.trim_end_matches('/');
    let is_kcp = names == [None; 3]
        && backends.kcp.iter().any(|kcp| kcp.own.server() == url || kcp.callers.server() == url);
    let third_party = (!is_kcp).then(|| UserHeaders::new(names)).transpose()?;
    backends
        .mapped
        .push(backend(&server, server.cluster_url.path().trim_end_matches('/'), third_party).await?);
    add_mount_host(&server, names, backends).await
}

async fn add_mount_host(
    server: &Kubeconfig,
    names: [Option<&str>; 3],
    backends: &mut Backends,
) -> Result<()> {
    let host: &Authority = server.cluster_url.authority().context("the URL has no host")?;
    backends.mount_hosts.push((host.clone(), backend(server, "", Some(UserHeaders::new(names)?)).await?));
    Ok(())
}

/// The backend has no identity of the proxy's: where another has `own`, it is anonymous.
async fn backend(
    server: &Kubeconfig,
    base_path: &str,
    third_party: Option<UserHeaders>,
) -> Result<Arc<Backend>> {
    let client = async |user: AuthInfo, role| {
        let mut config = server.clone();
        config.auth_info = user;
        Client::new(&config.cluster_url, base_path, Login::new(&config, &[]).await?, role).map(Arc::new)
    };
    let callers = client(AuthInfo::default(), Role::Bearer).await?;
    // Only kcp has a path at which the proxy can test that its certificate is not taken for a user's.
    let relay =
        client(server.auth_info.clone(), if third_party.is_some() { Role::Own } else { KCP_RELAY }).await?;
    Ok(Arc::new(Backend { cluster: None, own: callers.clone(), callers, relay, third_party }))
}
