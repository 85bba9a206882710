//! Reads kubeconfig files. No error message quotes them, since they hold credentials.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use kube_client::config::{AuthInfo, Config, KubeConfigOptions, Kubeconfig, KubeconfigError};
use secrecy::{ExposeSecret, SecretString};

use super::{credentials::bearer, dial::Tls};
use crate::files::Files;

/// Reads a kubeconfig, and inlines the token, certificate and key files that it names. If one of them is
/// broken, its last good version is used.
pub async fn load(path: &Path, context: Option<&str>, files: &mut Files) -> Result<Config> {
    let key = format!("{path:?} {context:?}");
    let read = read(path, context, files).await;
    // The token falls back to its last good version separately, so that it still rotates while a certificate
    // or the kubeconfig is broken, and the reverse.
    let mut config = files.or_last_good(format!("kubeconfig {key}"), read)?;
    let token = config.auth_info.token_file.take().map(|file| {
        let token = read_token(&file, files).with_context(|| path.display().to_string());
        files.or_last_good(format!("token {file:?}"), token)
    });
    let inlined = inline_files(config, files).with_context(|| path.display().to_string());
    let mut inlined = files.or_last_good(format!("whole kubeconfig {key}"), inlined)?;
    inlined.auth_info.token = token.transpose()?.or(inlined.auth_info.token);
    Ok(inlined)
}

fn read_token(path: &str, files: &mut Files) -> Result<SecretString> {
    let token = files.read_text(path.as_ref())?;
    ensure!(!token.trim().is_empty(), "{path} holds no token");
    bearer(token.trim()).map(|_| token.trim().into())
}

/// Returns a user for `server` with this client certificate and key. If the pair is broken, the last good
/// pair is used.
pub fn load_pair(server: &Config, certificate: &Path, key: &Path, files: &mut Files) -> Result<AuthInfo> {
    let mut config = server.clone();
    let [client_certificate, client_key] = [certificate, key].map(|path| path.to_str().map(str::to_owned));
    config.auth_info = AuthInfo { client_certificate, client_key, ..AuthInfo::default() };
    let user = inline_files(config, files).with_context(|| certificate.display().to_string());
    files.or_last_good(format!("pair {certificate:?} {key:?}"), user.map(|config| config.auth_info))
}

/// Replaces the paths of the user's certificate and key with their data, and checks that the result is
/// usable.
fn inline_files(mut config: Config, files: &mut Files) -> Result<Config> {
    let user = &mut config.auth_info;
    let named = [user.client_certificate.take(), user.client_key.take()];
    let [certificate, key] = named.map(|path| path.map(|path| files.read_text(path.as_ref())));
    // kube-client concatenates the certificate and the key, so each must end with a line break.
    let encoded = |text: Result<String>| text.map(|text| STANDARD.encode(text + "\n"));
    if user.client_certificate_data.is_none() {
        user.client_certificate_data = certificate.map(encoded).transpose()?;
    }
    if user.client_key_data.is_none() {
        user.client_key_data = key.map(encoded).transpose()?.map(Into::into);
    }
    user.token.as_ref().map(|token| bearer(token.expose_secret())).transpose()?;
    // Validates the TLS settings without the exec plugin, which should run only when its credential is
    // needed.
    let mut without_plugin = config.clone();
    without_plugin.auth_info.exec = None;
    Tls::new(&without_plugin, &[]).map(|_| config)
}

/// Reads the cluster and user of `context`, or of the current context.
pub async fn read(path: &Path, context: Option<&str>, files: &mut Files) -> Result<Config> {
    let shown = path.display();
    files.watch(path);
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
    let authorities =
        clusters.iter().filter_map(|named| named.cluster.as_ref()?.certificate_authority.as_ref());
    authorities.for_each(|path| files.watch(path.as_ref()));
    let mut config =
        Config::from_custom_kubeconfig(file, &options).await.map_err(|error| anyhow!("{shown}: {error}"))?;
    // kube-client also sets `proxy_url` from HTTPS_PROXY, which is meant for other traffic. Only a
    // `proxy-url` from the file is kept.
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
