//! Reads kubeconfig files without ever quoting them: they hold credentials.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use kube_client::config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError};

/// The cluster and user of `context`, or of the current context.
pub async fn load(path: &Path, context: Option<&str>) -> Result<Config> {
    let shown = path.display();
    let absolute = std::path::absolute(path).with_context(|| format!("cannot read {path:?}"))?;
    let file = Kubeconfig::read_from(absolute).map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, _) => anyhow!("cannot read {shown}: {cause}"),
        KubeconfigError::Parse(cause) => match cause.location() {
            Some(at) => {
                anyhow!("{shown} is not a kubeconfig: see line {}, column {}", at.line(), at.column())
            }
            None => anyhow!("{shown} is not a kubeconfig"),
        },
        other => anyhow!("{shown}: {other}"),
    })?;

    let names: Vec<&str> = file.contexts.iter().map(|context| context.name.as_str()).collect();
    let Some(name) = context.or(file.current_context.as_deref()).filter(|name| !name.is_empty()) else {
        bail!("{shown} has no current-context; name one of its contexts: {names:?}");
    };
    if !names.contains(&name) {
        bail!("{shown} has no context {name:?}; it has {names:?}");
    }
    let options = KubeConfigOptions { context: Some(name.to_owned()), ..Default::default() };
    let clusters = file.clusters.clone();
    let mut config =
        Config::from_custom_kubeconfig(file, &options).await.map_err(|error| anyhow!("{shown}: {error}"))?;
    // kube also fills this in from HTTPS_PROXY, which is meant for other traffic.
    let clusters = clusters.iter().filter_map(|named| named.cluster.as_ref());
    let written = clusters.filter_map(|cluster| cluster.proxy_url.as_ref()?.parse::<http::Uri>().ok());
    config.proxy_url = written.into_iter().find(|url| Some(url) == config.proxy_url.as_ref());
    Ok(config)
}

/// Splits a server URL's path at `/clusters/` into the base path and the workspace.
pub fn split_workspace(config: &Config) -> (&str, Option<&str>) {
    let path = config.cluster_url.path().trim_end_matches('/');
    path.rsplit_once("/clusters/").map_or((path, None), |(base, workspace)| (base, Some(workspace)))
}
