//! Reads kubeconfig files. No error message quotes them, since they hold credentials.

mod parse;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use kube_client::config::{AuthInfo, Cluster, Config, ExecAuthCluster, Kubeconfig};
use parse::{decode, parse, without_unset};
use secrecy::{ExposeSecret, SecretString};

use super::{bearer, dial::Tls};
use crate::{files::Files, tls};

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
        // As in client-go, `token` stands in for a `tokenFile` that has never been readable.
        let token = files.or_last_good(format!("token {file:?}"), token);
        token.or_else(|error| config.auth_info.token.clone().ok_or(error))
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

/// Returns `base` with another server or CA, where those are given.
pub fn with_server(
    base: &Config,
    url: Option<&str>,
    ca_file: Option<&Path>,
    files: &mut Files,
) -> Result<Config> {
    let mut config = base.clone();
    if let Some(url) = url {
        config.cluster_url = url.parse().ok().context("the server is not a URL")?;
        config.tls_server_name.take_if(|_| config.cluster_url.host() != base.cluster_url.host());
    }
    if let Some(path) = ca_file {
        (config.root_cert, config.accept_invalid_certs) = (Some(load_ca(path, files)?), false);
    }
    Ok(config)
}

/// Reads a CA bundle. If it is broken, its last good version is used.
pub fn load_ca(path: &Path, files: &mut Files) -> Result<Vec<Vec<u8>>> {
    let read = files.read(path).and_then(|pem| {
        let certificates = tls::pem_certificates(&pem);
        tls::Roots::new(certificates.clone()).with_context(|| path.display().to_string())?;
        Ok(certificates.iter().map(|certificate| certificate.to_vec()).collect())
    });
    files.or_last_good(format!("CA {path:?}"), read)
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
    let (certificate_file, key_file) = (user.client_certificate.take(), user.client_key.take());
    let key_data = user.client_key_data.take();
    if user.client_certificate_data.is_some() || certificate_file.is_some() {
        // The key is read before a bad certificate ends this, so that both files are watched.
        let key = content("client-key", key_data.as_ref().map(|it| it.expose_secret()), key_file, files);
        let data = user.client_certificate_data.as_deref();
        let certificate = content("client-certificate", data, certificate_file, files)?;
        let key = key?.context("the user has a client certificate, but no client-key or client-key-data")?;
        user.client_certificate_data = certificate.map(|it| STANDARD.encode(it));
        user.client_key_data = Some(STANDARD.encode(key).into());
    }
    user.token.as_ref().map(|token| bearer(token.expose_secret())).transpose()?;
    Tls::new(&config, &[]).map(|_| config)
}

/// The bytes of `<key>-data`, or else those of the file that `<key>` names.
fn content(
    key: &str,
    data: Option<&str>,
    path: Option<String>,
    files: &mut Files,
) -> Result<Option<Vec<u8>>> {
    let inline = data.map(|data| decode(&format!("{key}-data"), data));
    inline.or_else(|| path.map(|path| files.read(path.as_ref()))).transpose()
}

/// Reads the cluster and user of `context`, or of the current context.
pub async fn read(path: &Path, context: Option<&str>, files: &mut Files) -> Result<Config> {
    let shown = path.display();
    let file = parse(&files.read(path)?).with_context(|| format!("{shown} is not a kubeconfig"))?;
    let names: Vec<&str> = file.contexts.iter().map(|context| context.name.as_str()).collect();
    let Some(name) = context.or(file.current_context.as_deref()).filter(|name| !name.is_empty()) else {
        bail!("{shown} has no current-context; name one of its contexts: {names:?}");
    };
    if !names.contains(&name) {
        bail!("{shown} has no context {name:?}; it has {names:?}");
    }
    let absolute = std::path::absolute(path).with_context(|| format!("cannot read {path:?}"))?;
    let resolved = select(&file, name).and_then(|(mut cluster, mut user)| {
        resolve_paths(&mut cluster, &mut user, absolute.parent().unwrap_or(&absolute));
        resolve(cluster, user, files)
    });
    resolved.with_context(|| shown.to_string())
}

fn select(file: &Kubeconfig, name: &str) -> Result<(Cluster, AuthInfo)> {
    let context = file.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.clone());
    let context = context.unwrap_or_default();
    let cluster =
        file.clusters.iter().find(|it| it.name == context.cluster).and_then(|it| it.cluster.as_ref());
    let cluster =
        cluster.with_context(|| format!("there is no cluster {:?} for {name:?}", context.cluster))?;
    let user_name = context.user.unwrap_or_default();
    let user = file.auth_infos.iter().find(|it| it.name == user_name).and_then(|it| it.auth_info.clone());
    Ok((without_unset(cluster)?, without_unset(&user.unwrap_or_default())?))
}

/// Relative paths start at the kubeconfig's folder. A command without a slash is looked up in `PATH`.
fn resolve_paths(cluster: &mut Cluster, user: &mut AuthInfo, folder: &Path) {
    let command = user.exec.as_mut().and_then(|exec| exec.command.as_mut()).filter(|it| it.contains('/'));
    let files = [
        &mut cluster.certificate_authority,
        &mut user.client_certificate,
        &mut user.client_key,
        &mut user.token_file,
    ];
    for path in files.into_iter().flatten().chain(command) {
        *path = folder.join(&*path).to_string_lossy().into_owned();
    }
}

/// Not `Config::from_custom_kubeconfig`, which takes a proxy from HTTPS_PROXY and reads the CA without `Files`.
fn resolve(mut cluster: Cluster, mut user: AuthInfo, files: &mut Files) -> Result<Config> {
    let server = cluster.server.as_deref().context("the cluster has no server")?;
    let mut config = Config::new(server.parse().ok().context("the server is not a URL")?);
    let (data, path) = (cluster.certificate_authority_data.as_deref(), cluster.certificate_authority.take());
    let ca = content("certificate-authority", data, path, files)?;
    config.root_cert = ca.as_ref().map(|ca| tls::pem_certificates(ca).iter().map(|it| it.to_vec()).collect());
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    let proxy_url = cluster.proxy_url.as_ref().map(|url| url.parse().ok().context("proxy-url is not a URL"));
    config.proxy_url = proxy_url.transpose()?;
    if let Some(exec) = user.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        cluster.certificate_authority_data = ca.map(|ca| STANDARD.encode(ca));
        cluster.insecure_skip_tls_verify.take_if(|is_set| !*is_set);
        exec.cluster = Some(ExecAuthCluster::try_from(&cluster)?);
        config.disable_compression = cluster.disable_compression.unwrap_or_default();
    }
    config.auth_info = user;
    Ok(config)
}

/// Splits a server URL's path at `/clusters/` into the base path and the workspace.
pub fn split_workspace(config: &Config) -> (&str, Option<&str>) {
    let path = config.cluster_url.path().trim_end_matches('/');
    path.rsplit_once("/clusters/").map_or((path, None), |(base, workspace)| (base, Some(workspace)))
}
