//! `vwproxy kubeconfig`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::{
    api::names::{could_be_in_kcp, is_workspace},
    config::{Config, Mode, why_unreachable},
    files::Files,
    server::state,
    upstream,
};

#[derive(clap::Args)]
pub struct KubeconfigArgs {
    /// The workspace that the kubeconfig starts in, such as root:team
    #[arg(long, value_name = "PATH")]
    workspace: String,
    /// Copy the user of this kubeconfig's current context. One file, not a list as in $KUBECONFIG
    #[arg(long, value_name = "KUBECONFIG")]
    from: Option<PathBuf>,
    /// The proxy's URL as clients reach it [default: from listen.address]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
}

impl KubeconfigArgs {
    pub async fn render(&self, config: &Config) -> Result<String> {
        let workspace = &self.workspace;
        ensure!(is_workspace(workspace), "--workspace: {workspace:?} is not a path such as root:team");
        if let Some(error) = why_unreachable(config, workspace, could_be_in_kcp(workspace)) {
            bail!("--workspace: {error}");
        }
        let mut server = proxy_url(config, self.server.as_deref(), "listen.address", &config.listen.address)?;
        let user = match (config.mode, &self.from) {
            (Mode::Sidecar, from) => {
                ensure!(from.is_none(), "--from: a sidecar accepts its own token only; leave the flag out");
                json!({"token": state::sidecar_token(config)?})
            }
            (Mode::Gateway, Some(from)) => user_of(from, config.listen.client_ca_file.is_some()).await?,
            (Mode::Gateway, None) => {
                eprintln!("note: without --from the kubeconfig has no credentials; give kubectl --token");
                json!({})
            }
        };
        let certificate = state::serving_certificate(config)?;
        let url: http::Uri = server.parse()?;
        let host = url.host().unwrap_or_default();
        if config.listen.tls.is_some() && !certificate.names(host.trim_matches(['[', ']'])) {
            if self.server.is_none() && host == "127.0.0.1" && certificate.names("localhost") {
                server = server.replace(host, "localhost");
            } else {
                eprintln!(
                    "note: listen.tls has no subjectAltName for {host}; give one that it has with --server"
                );
            }
        }
        certificate.kubeconfig(&server, Some(&self.workspace), user)
    }
}

/// The proxy's URL: `--server`, or else one built from `address`. `key` is that address's config key.
pub fn proxy_url(config: &Config, server: Option<&str>, key: &str, address: &str) -> Result<String> {
    let Some(server) = server else {
        let address = Config::socket_address(address).map_err(anyhow::Error::msg)?;
        ensure!(address.port() != 0, "{key} has port 0; give the real one with --server");
        return Ok(format!("https://{}", state::local_address(address)));
    };
    let url: Option<http::Uri> = server.parse().ok();
    let url = url.filter(|url| {
        url.scheme_str() == Some("https") && url.query().is_none() && !url.path().contains("/clusters/")
    });
    let Some(host) = url.as_ref().and_then(|url| url.host()) else {
        bail!("--server: {server:?} is not a URL such as https://proxy.example.com:8443, without /clusters/");
    };
    let host = host.trim_matches(['[', ']']);
    if config.listen.tls.is_none() && !state::generated_hosts(config).iter().any(|known| known == host) {
        eprintln!("note: the generated certificate does not name {host}; add it to listen.hosts");
    }
    Ok(server.to_owned())
}

async fn user_of(path: &Path, takes_certificates: bool) -> Result<Value> {
    let mut user = upstream::kubeconfig::read(path, None, &mut Files::default()).await?.auth_info;
    let has_token = user.token.is_some()
        || user.token_file.is_some()
        || user.exec.is_some()
        || user.auth_provider.is_some();
    if takes_certificates && (user.client_certificate.is_some() || user.client_certificate_data.is_some()) {
        return Ok(serde_json::to_value(user)?);
    }
    ensure!(
        has_token,
        "--from: the user in {} has no token, and a client certificate needs listen.clientCAFile",
        path.display()
    );
    (user.client_certificate, user.client_certificate_data, user.client_key, user.client_key_data) =
        (None, None, None, None);
    Ok(serde_json::to_value(user)?)
}
