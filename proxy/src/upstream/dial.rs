//! Opens TLS connections to a server and to its shards, all with the same client certificate or with none.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use http::{Uri, uri::Authority};
use kube_client::{Config, client::ConfigExt};
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::socket::ReadAhead;

pub type Stream = TlsStream<ReadAhead<TcpStream>>;

pub struct Tls {
    /// The server that the kubeconfig names. `tls-server-name` applies to this server only.
    primary: Authority,
    primary_name: ServerName<'static>,
    for_primary: Connectors,
    /// For any other server, which is a shard. These also trust the shards' CAs.
    for_shards: Connectors,
}

#[derive(Clone)]
struct Connectors {
    any: TlsConnector,
    /// Offers only HTTP/1.1. Upgrade requests cannot use HTTP/2, and servers choose it whenever it is
    /// offered.
    http1: TlsConnector,
}

impl Tls {
    pub fn new(config: &Config, shard_roots: &[Vec<u8>]) -> Result<Self> {
        let primary = authority(&config.cluster_url)?;
        ensure!(config.proxy_url.is_none(), "proxy-url is not supported; vwproxy dials the server itself");
        ensure!(
            config.root_cert.as_ref().is_none_or(|roots| !roots.is_empty()),
            "its CA holds no certificate"
        );
        let for_primary = Connectors::new(config)?;
        let for_shards = match shard_roots {
            [] => for_primary.clone(),
            _ => {
                let mut config = config.clone();
                config.root_cert.get_or_insert_default().extend_from_slice(shard_roots);
                Connectors::new(&config)?
            }
        };
        let primary_name = server_name(config.tls_server_name.as_deref().unwrap_or(host(&primary)))?;
        Ok(Self { primary, primary_name, for_primary, for_shards })
    }

    pub async fn dial(&self, server: &Authority, only_http1: bool) -> std::io::Result<Stream> {
        let (connectors, name) = match *server == self.primary {
            true => (&self.for_primary, self.primary_name.clone()),
            false => (&self.for_shards, server_name(host(server)).map_err(std::io::Error::other)?),
        };
        let tcp = TcpStream::connect((host(server), server.port_u16().unwrap_or(443))).await?;
        tune(&tcp)?;
        if only_http1 { &connectors.http1 } else { &connectors.any }.connect(name, ReadAhead::new(tcp)).await
    }
}

impl Connectors {
    fn new(config: &Config) -> Result<Self> {
        let tls =
            config.rustls_client_config().map_err(|error| anyhow!("unusable certificate or key: {error}"))?;
        let connector = |protocols: &[&str]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
            TlsConnector::from(Arc::new(tls))
        };
        Ok(Self { any: connector(&["h2", "http/1.1"]), http1: connector(&["http/1.1"]) })
    }
}

/// Sets `TCP_NODELAY`, so that watch events are sent at once, and TCP keepalive, so that a dead peer is also
/// detected without HTTP/2 pings.
pub fn tune(tcp: &TcpStream) -> std::io::Result<()> {
    let probes =
        TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    SockRef::from(tcp).set_tcp_keepalive(&probes)?;
    tcp.set_nodelay(true)
}

pub fn authority(url: &Uri) -> Result<Authority> {
    let authority = url.authority().filter(|_| url.scheme_str() == Some("https"));
    let authority = authority.context("the server URL must start with https://")?;
    ensure!(!authority.as_str().contains('@'), "the server URL must not hold a user or password");
    Ok(authority.clone())
}

fn server_name(name: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(name.to_owned()).with_context(|| format!("{name:?} is not a host name"))
}

fn host(authority: &Authority) -> &str {
    authority.host().trim_matches(['[', ']'])
}
