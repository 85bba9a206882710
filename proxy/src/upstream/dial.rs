//! Opens TLS connections to one server, under one TLS identity.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use http::uri::Authority;
use kube_client::{Config, client::ConfigExt};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

pub type Stream = TlsStream<TcpStream>;

#[derive(Clone, Copy)]
pub enum Offer {
    Any,
    /// Upgrades cannot run over HTTP/2, which servers pick whenever it is offered.
    Http1,
}

pub struct Dialer {
    pub authority: Authority,
    server_name: ServerName<'static>,
    any: TlsConnector,
    http1: TlsConnector,
}

impl Dialer {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let url = &config.cluster_url;
        let authority = url.authority().filter(|_| url.scheme_str() == Some("https"));
        let authority = authority.context("the server URL must start with https://")?.clone();
        ensure!(!authority.as_str().contains('@'), "the server URL must not hold a user or password");
        ensure!(config.proxy_url.is_none(), "proxy-url is not supported; vwproxy dials the server itself");
        let name = config.tls_server_name.as_deref().unwrap_or(host(&authority));
        let server_name =
            ServerName::try_from(name.to_owned()).with_context(|| format!("{name:?} is not a host name"))?;

        let tls =
            config.rustls_client_config().map_err(|error| anyhow!("unusable certificate or key: {error}"))?;
        let connector = |protocols: &[&str]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
            TlsConnector::from(Arc::new(tls))
        };
        Ok(Self {
            authority,
            server_name,
            any: connector(&["h2", "http/1.1"]),
            http1: connector(&["http/1.1"]),
        })
    }

    pub async fn dial(&self, offer: Offer) -> std::io::Result<Stream> {
        let tcp =
            TcpStream::connect((host(&self.authority), self.authority.port_u16().unwrap_or(443))).await?;
        tcp.set_nodelay(true)?;
        let connector = match offer {
            Offer::Any => &self.any,
            Offer::Http1 => &self.http1,
        };
        connector.connect(self.server_name.clone(), tcp).await
    }
}

fn host(authority: &Authority) -> &str {
    authority.host().trim_matches(['[', ']'])
}
