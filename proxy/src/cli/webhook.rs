//! `vwproxy webhook`.

use anyhow::{Context, Result, bail, ensure};

use super::kubeconfig::proxy_url;
use crate::{config::Config, policy::admission::webhook::configurations, server::state};

#[derive(clap::Args)]
pub struct WebhookArgs {
    /// The webhook's URL as API servers reach it [default: from admission.webhook.address]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// For this plain cluster, in place of kcp
    #[arg(long, value_name = "PATH")]
    cluster: Option<String>,
}

impl WebhookArgs {
    pub fn render(&self, config: &Config) -> Result<String> {
        let webhook = config
            .admission
            .webhook
            .as_ref()
            .context("set admission.webhook.address, where API servers are to send reviews")?;
        let mut url =
            proxy_url(config, self.server.as_deref(), "admission.webhook.address", &webhook.address)?
                .trim_end_matches('/')
                .to_owned();
        match &self.cluster {
            Some(path) => {
                ensure!(
                    config.clusters.iter().any(|cluster| cluster.path == *path),
                    "--cluster: {path:?} is not among clusters"
                );
                url += &format!("/clusters/{path}");
            }
            None if config.upstream.is_some() => {
                eprintln!(
                    "note: apply this in each APIExport's workspace; kcp then calls it for that export's types only"
                );
            }
            None => bail!("there is no upstream; name one of clusters with --cluster"),
        }
        let all = configurations(config, &url, state::serving_certificate(config)?.ca());
        ensure!(!all.is_empty(), "the config has no classes, admission.rules or admission.presets");
        Ok(all.iter().map(state::yaml).collect::<Result<Vec<_>>>()?.join("---\n"))
    }
}
