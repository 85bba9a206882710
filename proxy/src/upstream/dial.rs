//! Opens TLS connections to one server, under one TLS identity.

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
    /// The kubeconfig's own server, to which alone `tls-server-name` applies.
    home: Authority,
    home_name: ServerName<'static>,
    at_home: Connectors,
    elsewhere: Connectors,
}

#[derive(Clone)]
struct Connectors {
    any: TlsConnector,
    /// Upgrades cannot run over HTTP/2, which servers pick whenever it is offered.
    http1: TlsConnector,
}

impl Tls {
    pub fn new(config: &Config, shard_roots: &[Vec<u8>]) -> Result<Self> {
        let home = authority(&config.cluster_url)?;
        ensure!(config.proxy_url.is_none(), "proxy-url is not supported; vwproxy dials the server itself");
        ensure!(
            config.root_cert.as_ref().is_none_or(|roots| !roots.is_empty()),
            "its CA holds no certificate"
        );
        let at_home = Connectors::new(config)?;
        let elsewhere = match shard_roots {
            [] => at_home.clone(),
            _ => {
                let mut config = config.clone();
                config.root_cert.get_or_insert_default().extend_from_slice(shard_roots);
                Connectors::new(&config)?
            }
        };
        let home_name = server_name(config.tls_server_name.as_deref().unwrap_or(host(&home)))?;
        Ok(Self { home, home_name, at_home, elsewhere })
    }

    pub async fn dial(&self, server: &Authority, only_http1: bool) -> std::io::Result<Stream> {
        let (connectors, name) = match *server == self.home {
            true => (&self.at_home, self.home_name.clone()),
            false => (&self.elsewhere, server_name(host(server)).map_err(std::io::Error::other)?),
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

/// Events go out at once, and a dead peer is found also where there are no HTTP/2 pings.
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
