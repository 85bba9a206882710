//! Opens TLS connections to a server and to its shards, all with the same client certificate or with none.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{Uri, uri::Authority};
use kube_client::Config;
use rustls::{
    ClientConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::ServerName,
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    socket::ReadAhead,
    tls::{Roots, ServerVerifier, key_pair},
};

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
    verifier: Arc<ServerVerifier>,
    any: TlsConnector,
    /// Offers only HTTP/1.1. Upgrade requests cannot use HTTP/2, and servers choose it whenever it is
    /// offered.
    http1: TlsConnector,
}

impl Tls {
    pub fn new(config: &Config, shard_roots: &[Vec<u8>]) -> Result<Self> {
        let primary = authority(&config.cluster_url)?;
        ensure!(config.proxy_url.is_none(), "proxy-url is not supported; vwproxy dials the server itself");
        let certificate = client_certificate(config).context("unusable certificate or key")?;
        let for_primary = Connectors::new(verifier(config, &[])?, certificate.as_ref())?;
        let for_shards = match shard_roots {
            [] => for_primary.clone(),
            _ => Connectors::new(verifier(config, shard_roots)?, certificate.as_ref())?,
        };
        let primary_name = server_name(config.tls_server_name.as_deref().unwrap_or(host(&primary)))?;
        Ok(Self { primary, primary_name, for_primary, for_shards })
    }

    /// The same settings with another client certificate.
    pub fn presenting(&self, certificate: &Arc<CertifiedKey>) -> Result<Self> {
        let presenting = |it: &Connectors| Connectors::new(it.verifier.clone(), Some(certificate));
        Ok(Self {
            primary: self.primary.clone(),
            primary_name: self.primary_name.clone(),
            for_primary: presenting(&self.for_primary)?,
            for_shards: presenting(&self.for_shards)?,
        })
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
    /// Starts with no TLS sessions, since a resumed session would keep the certificate with which it began.
    fn new(verifier: Arc<ServerVerifier>, certificate: Option<&Arc<CertifiedKey>>) -> Result<Self> {
        let tls = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone());
        let tls = match certificate {
            Some(certificate) => {
                tls.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certificate.clone())))
            }
            None => tls.with_no_client_auth(),
        };
        let connector = |protocols: &[&str]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
            TlsConnector::from(Arc::new(tls))
        };
        Ok(Self { verifier, any: connector(&["h2", "http/1.1"]), http1: connector(&["http/1.1"]) })
    }
}

fn client_certificate(config: &Config) -> Result<Option<Arc<CertifiedKey>>> {
    let user = &config.auth_info;
    let pair = user.client_certificate_data.as_ref().zip(user.client_key_data.as_ref());
    pair.map(|(chain, key)| key_pair(&STANDARD.decode(chain)?, &STANDARD.decode(key.expose_secret())?))
        .transpose()
}

/// Trusts the kubeconfig's CA and `more_roots`. If there is neither, trusts the system's CAs.
fn verifier(config: &Config, more_roots: &[Vec<u8>]) -> Result<Arc<ServerVerifier>> {
    if config.accept_invalid_certs {
        return Ok(Arc::new(ServerVerifier::Insecure));
    }
    let roots = if config.root_cert.is_none() && more_roots.is_empty() {
        Roots::new(rustls_native_certs::load_native_certs().certs)
            .context("it names no CA, and the system's store is unusable")
    } else {
        Roots::new(config.root_cert.iter().flatten().chain(more_roots).map(|der| der.clone().into()))
            .context("its CA is unusable")
    };
    Ok(Arc::new(ServerVerifier::Trusting(roots?)))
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
