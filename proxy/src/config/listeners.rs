//! `listen` and `admin`: the addresses that the proxy serves on.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, Mode, field::Field};
use crate::api::names::is_dns_subdomain;

/// The listener for clients. It always uses TLS.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    /// IP address and port.
    pub address: String,
    pub tls: Option<TlsFiles>,
    /// More DNS names and IP addresses for the generated certificate.
    pub hosts: Vec<String>,
    /// Accept client certificates that this CA has signed. Needs upstream.requestHeader.
    #[serde(rename = "clientCAFile")]
    pub client_ca_file: Option<PathBuf>,
    /// Compress rewritten responses of 128 KiB or more, for clients that accept gzip.
    pub gzip: bool,
    /// Serve /livez, /readyz and /metrics on this port too, as kcp-front-proxy does.
    #[serde(rename = "healthAndMetrics")]
    pub health_and_metrics: bool,
    /// Regular expressions for the origins whose pages may call the proxy from a browser. They match anywhere in an origin, so use ^ and $.
    #[serde(rename = "corsOrigins")]
    pub cors_origins: Vec<String>,
    /// Refuse TLS 1.2.
    #[serde(rename = "requireTLS13")]
    pub require_tls13: bool,
}

/// Your own serving certificate and key, in PEM. If omitted, they are generated in stateDir.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TlsFiles {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// The CA that generated kubeconfigs trust. Default: the last certificate in certFile.
    pub ca_file: Option<PathBuf>,
}

/// The plain HTTP listener for /livez, /readyz, /metrics and /status. Default: 127.0.0.1:9090, if it is free.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    /// IP address and port.
    pub address: String,
}

impl Default for Listen {
    fn default() -> Self {
        Self {
            address: "127.0.0.1:8443".into(),
            tls: None,
            hosts: Vec::new(),
            client_ca_file: None,
            gzip: false,
            health_and_metrics: false,
            cors_origins: Vec::new(),
            require_tls13: false,
        }
    }
}

impl Config {
    /// Parses `IP:port`, `localhost:port`, or `:port` for every interface.
    pub fn socket_address(text: &str) -> Result<SocketAddr, String> {
        let address = match text.rsplit_once(':') {
            Some(("", port)) => port.parse().ok().map(|port| (Ipv4Addr::UNSPECIFIED, port).into()),
            Some(("localhost", port)) => port.parse().ok().map(|port| (Ipv4Addr::LOCALHOST, port).into()),
            _ => text.parse().ok(),
        };
        address.ok_or_else(|| format!("{text:?} is not an IP address and port, such as 127.0.0.1:8443"))
    }
}

pub fn validate(config: &Config, root: &Field) {
    let (listen, is_sidecar) = (&config.listen, config.mode == Mode::Sidecar);
    let mut taken = Vec::new();
    for (key, address) in [
        ("listen.address", Some(&listen.address)),
        ("admin.address", config.admin.as_ref().map(|admin| &admin.address)),
        ("admission.webhook.address", config.admission.webhook.as_ref().map(|webhook| &webhook.address)),
    ] {
        match address.map(|address| Config::socket_address(address)) {
            Some(Err(error)) => root.get(key).error(error),
            Some(Ok(address)) if is_sidecar && key != "admin.address" && !address.ip().is_loopback() => {
                root.get(key).error("a sidecar listens on loopback only: use 127.0.0.1 or [::1]");
            }
            Some(Ok(address)) if address.port() != 0 => match taken.iter().find(|(_, it)| *it == address) {
                Some((other, _)) => root.get(key).error(format!("is the same as {other}")),
                None => taken.push((key, address)),
            },
            _ => {}
        }
    }
    for (host, at) in root.get("listen.hosts").items(&listen.hosts) {
        if listen.tls.is_some() {
            at.error("applies to the generated certificate only; remove it or listen.tls");
        } else if host.parse::<IpAddr>().is_err() && !is_dns_subdomain(host) {
            at.error(format!("{host:?} is not a DNS name or an IP address"));
        }
    }
    let (has_ca, at) = (listen.client_ca_file.is_some(), root.get("listen.clientCAFile"));
    if has_ca && is_sidecar {
        at.error("a sidecar accepts its own token only; remove the key");
    } else if has_ca {
        root.needs_request_header(config, "listen.clientCAFile");
    }
    for (origin, at) in root.get("listen.corsOrigins").items(&listen.cors_origins) {
        let is_usable = !origin.is_empty() && regex::Regex::new(origin).is_ok();
        at.error_if(
            !is_usable,
            format_args!("{origin:?} is not a regular expression, such as ^https://ui\\.example\\.com$"),
        );
    }
}
