//! The origin server behind the proxies. It serves a fake kcp over TLS, with HTTP/1.1 and HTTP/2.

mod kcp;
mod shard;
mod shares;

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
pub use kcp::FakeKcp;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
pub use shard::Shard;
pub use shares::Shares;
use tokio::{net::TcpSocket, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::{client::provider, peer::TestEnv};

/// A running origin server, which stops accepting connections when this is dropped.
pub struct Origin {
    pub port: u16,
    pub kcp: Arc<FakeKcp>,
    _accepting: JoinSet<()>,
}

impl Origin {
    pub fn start(env: &TestEnv, workspaces: usize) -> Result<Self> {
        let mut tls = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_file(env.path("tls.crt"))?],
                PrivateKeyDer::from_pem_file(env.path("tls.key"))?,
            )?;
        tls.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        let (acceptor, socket) = (TlsAcceptor::from(Arc::new(tls)), TcpSocket::new_v4()?);
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let (listener, kcp) = (socket.listen(4096)?, Arc::new(FakeKcp::new(workspaces)));
        let (port, shared, mut accepting) = (listener.local_addr()?.port(), kcp.clone(), JoinSet::new());
        accepting.spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                let (acceptor, kcp) = (acceptor.clone(), shared.clone());
                tokio::spawn(async move {
                    tcp.set_nodelay(true)?;
                    let stream = TokioIo::new(acceptor.accept(tcp).await?);
                    let service = service_fn(move |request| {
                        let kcp = kcp.clone();
                        async move { Ok::<_, Infallible>(kcp.respond(request).await) }
                    });
                    let mut builder = auto::Builder::new(TokioExecutor::new());
                    builder.http2().max_concurrent_streams(250);
                    builder.serve_connection(stream, service).await
                });
            }
        });
        Ok(Self { port, kcp, _accepting: accepting })
    }
}
