//! kcp-front-proxy's flags, and the keys of the config that they stand for.

mod authentication;
mod mapping_file;
#[cfg(test)]
mod tests;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use authentication::AuthenticationFlags;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Report,
    setting::{self, Setting},
};

/// The gates that kcp-front-proxy accepts and never reads.
const SHARD_GATES: [&str; 5] = [
    "CacheAPIs",
    "EnableDeprecatedAPIExportVirtualWorkspacesUrls",
    "GlobalServiceAccount",
    "LogicalClusterMigration",
    "WorkspaceMounts",
];

#[derive(clap::Args)]
pub struct FrontProxyFlags {
    /// The backend of each path, in kcp-front-proxy's format
    #[arg(long, value_name = "FILE")]
    pub mapping_file: PathBuf,
    /// The root shard, and a user in system:masters
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    root_kubeconfig: PathBuf,
    /// The CA and the user for all shards [default: --root-kubeconfig]
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    shards_kubeconfig: Option<PathBuf>,
    /// The address to listen on [default: every interface]
    #[arg(long, value_name = "IP")]
    bind_address: Option<IpAddr>,
    /// The port to listen on
    #[arg(long, value_name = "PORT", default_value = "443", value_parser = clap::value_parser!(u16).range(1..))]
    secure_port: u16,
    /// The serving certificate
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    tls_cert_file: PathBuf,
    /// The serving certificate's key
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    tls_private_key_file: PathBuf,
    /// Versions before 1.2 are never served
    #[arg(long, value_name = "VERSION", value_parser = ["VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"])]
    tls_min_version: Option<String>,
    /// Regular expressions for the origins that browsers may call from
    #[arg(long, value_name = "LIST", value_parser = csv_list)]
    cors_allowed_origins: Vec<Vec<String>>,
    /// WorkspaceAuthentication=true accepts the users of a workspace's own identity provider
    #[arg(long, value_name = "NAME=BOOL", value_delimiter = ',')]
    feature_gates: Vec<String>,
    /// The format of the log
    #[arg(long, value_name = "FORMAT", value_parser = ["text", "json"])]
    logging_format: Option<String>,
    #[command(flatten, next_help_heading = "Authentication")]
    authentication: AuthenticationFlags,
    #[command(flatten)]
    _unused: UnusedFlags,
    // Named here, since clap would take them for misspellings of other flags.
    #[arg(long = "tls-cipher-suites", alias = "tls-sni-cert-key", value_parser = unsupported, hide = true)]
    _unsupported: Option<String>,
}

/// Flags that guard nothing, and are accepted without effect.
#[derive(clap::Args)]
struct UnusedFlags {
    #[arg(short, long = "v", hide = true)]
    verbosity: Option<u32>,
    #[arg(
        long = "root-directory",
        aliases = ["cert-dir", "log-flush-frequency", "profiler-address", "requestheader-uid-headers", "vmodule"],
        hide = true
    )]
    others: Vec<String>,
    /// The shard's TokenReview decides whether the account has to exist.
    #[arg(long, num_args = 0..=1, require_equals = true, hide = true)]
    service_account_lookup: Option<Option<bool>>,
}

#[derive(Default)]
struct Settings(Vec<Setting>);

impl FrontProxyFlags {
    /// The keys that these flags and the content of the mapping file stand for.
    pub fn settings(&self, mapping_file: &[u8], has_config: bool) -> Result<Vec<Setting>> {
        let mut settings = Settings::default();
        // As in Go, any unspecified address stands for every interface, with IPv4 and IPv6.
        let ip = self.bind_address.filter(|ip| !ip.is_unspecified()).unwrap_or(IpAddr::from([0; 16]));
        settings.set("--secure-port", "listen.address", SocketAddr::new(ip, self.secure_port));
        let tls = json!({"certFile": self.tls_cert_file, "keyFile": self.tls_private_key_file});
        settings.set("--tls-cert-file and --tls-private-key-file", "listen.tls", tls);
        let requires_tls13 = self.tls_min_version.as_ref().map(|version| version == "VersionTLS13");
        settings.set("--tls-min-version", "listen.requireTLS13", requires_tls13);
        settings.set("--cors-allowed-origins", "listen.corsOrigins", joined(&self.cors_allowed_origins));
        settings.set("--root-kubeconfig", "upstream.kubeconfig", &self.root_kubeconfig);
        settings.suggest("listen.healthAndMetrics", true);
        settings.suggest("log.format", &self.logging_format);
        // Providers then cache no URL that would fail after a change back to kcp-front-proxy.
        settings.suggest("keepEndpoints", (!has_config).then_some(true));

        let shards_kubeconfig = match &self.shards_kubeconfig {
            Some(path) => ("--shards-kubeconfig", path.as_path()),
            None => ("--root-kubeconfig", self.root_kubeconfig.as_path()),
        };
        mapping_file::add_settings(mapping_file, shards_kubeconfig, &mut settings)
            .with_context(|| format!("--mapping-file: {}", self.mapping_file.display()))?;
        self.authentication.add_settings(self.has_workspace_authentication()?, &mut settings)?;
        Ok(settings.0)
    }

    /// The config file that has the same effect as these flags.
    pub fn to_document(&self, mapping_file: &[u8]) -> Result<Value> {
        let mut document = json!({"apiVersion": "vwproxy/v1", "kind": "ProxyConfig"});
        setting::add_to(&mut document, &self.settings(mapping_file, false)?, &mut Report::default());
        Ok(document)
    }

    fn has_workspace_authentication(&self) -> Result<bool> {
        let mut is_enabled = false;
        for gate in self.feature_gates.iter().filter(|gate| !gate.is_empty()) {
            match gate.split_once('=').map(|(name, value)| (name.trim(), value.trim().to_lowercase().parse()))
            {
                Some(("WorkspaceAuthentication", Ok(value))) => is_enabled = value,
                Some((name, Ok(_))) if SHARD_GATES.contains(&name) => {}
                _ => bail!(
                    "--feature-gates: vwproxy cannot honour {gate:?}; it knows WorkspaceAuthentication=true or false"
                ),
            }
        }
        Ok(is_enabled)
    }
}

impl Settings {
    /// Sets a key that the config file must leave out. `None` sets nothing.
    fn set(&mut self, flag: &'static str, key: &'static str, value: impl Serialize) {
        self.add(Some(flag), key, json!(value));
    }

    /// Sets a key that the config file may replace.
    fn suggest(&mut self, key: &'static str, value: impl Serialize) {
        self.add(None, key, json!(value));
    }

    fn add(&mut self, flag: Option<&'static str>, key: &'static str, mut value: Value) {
        remove_nulls(&mut value);
        self.0.extend((!value.is_null()).then_some(Setting { flag, key, value }));
    }
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(keys) => keys.retain(|_, value| !value.is_null()),
        _ => {}
    }
}

fn unsupported(_: &str) -> Result<String> {
    bail!(
        "vwproxy has rustls's cipher suites and one certificate, so remove --tls-cipher-suites and --tls-sni-cert-key"
    )
}

/// Paths in flags start at the working folder, and those in a config at its own.
fn absolute(path: &str) -> Result<PathBuf> {
    let absolute = std::path::absolute(path)?;
    absolute.to_str().context("the working folder's name is not UTF-8")?;
    Ok(absolute)
}

/// Splits the value of a list flag, which Go reads as one line of CSV.
fn csv_list(value: &str) -> Result<Vec<String>, csv::Error> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(value.as_bytes());
    reader.deserialize().next().unwrap_or(Ok(Vec::new()))
}

/// The items of all uses of a list flag, or `None` if it was not used.
fn joined(uses: &[Vec<String>]) -> Option<Vec<String>> {
    (!uses.is_empty()).then(|| uses.concat())
}
