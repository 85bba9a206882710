//! An HTTP client for one connection, with the same headers and flow-control windows as client-go.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, header, uri::Authority};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use serde_json::Value;
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsConnector;

/// The timeout for any single step of a run, such as connecting or starting a proxy.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(60);
pub const MAX_BODY: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Protocol {
    Http1,
    Http2,
}

#[derive(Clone)]
pub struct Server {
    pub authority: Authority,
    pub name: ServerName<'static>,
    pub tls: ClientConfig,
    /// A `TCP_MAXSEG` for new connections. With loopback's own, the kernel buffers megabytes for each.
    pub max_segment: Option<u32>,
}

/// The path, query and headers of a request. The method and body are given when it is sent.
#[derive(Clone)]
pub struct RequestSpec {
    pub target: Uri,
    headers: HeaderMap,
}

pub struct Connection {
    sender: Sender,
    authority: Authority,
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

/// Allows only the cipher suite that Go prefers, so that every proxy pays the same for encryption.
pub fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() })
}

impl Protocol {
    pub fn name(self) -> &'static str {
        if self == Self::Http1 { "HTTP/1.1" } else { "HTTP/2" }
    }
}

impl Server {
    pub fn local(port: u16, ca: &str) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
        let tls = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(Self {
            authority: format!("127.0.0.1:{port}").parse()?,
            name: "localhost".try_into()?,
            tls: tls.with_root_certificates(roots).with_no_client_auth(),
            max_segment: None,
        })
    }

    pub async fn connect(&self, protocol: Protocol) -> Result<Connection> {
        let connect = async {
            let host = self.authority.host().trim_matches(['[', ']']);
            let port = self.authority.port_u16().unwrap_or(443);
            let tcp = match self.max_segment {
                None => TcpStream::connect((host, port)).await?,
                Some(bytes) => {
                    let socket = TcpSocket::new_v4()?;
                    SockRef::from(&socket).set_tcp_mss(bytes)?;
                    socket.connect(SocketAddr::new(host.parse()?, port)).await?
                }
            };
            tcp.set_nodelay(true)?;
            let mut tls = self.tls.clone();
            tls.alpn_protocols = vec![if protocol == Protocol::Http1 { "http/1.1" } else { "h2" }.into()];
            let stream =
                TokioIo::new(TlsConnector::from(Arc::new(tls)).connect(self.name.clone(), tcp).await?);
            if protocol == Protocol::Http1 {
                let (sender, connection) = http1::handshake(stream).await?;
                tokio::spawn(connection);
                return anyhow::Ok(Sender::Http1(sender));
            }
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.initial_stream_window_size(4 << 20).initial_connection_window_size(1 << 30);
            let (sender, connection) = builder.handshake(stream).await?;
            tokio::spawn(connection);
            Ok(Sender::Http2(sender))
        };
        let sender = async { timeout(STEP_TIMEOUT, connect).await? }.await;
        let sender = sender.with_context(|| format!("cannot connect to {}", self.authority))?;
        Ok(Connection { sender, authority: self.authority.clone() })
    }

    /// Sends one GET on a new HTTP/2 connection, and parses the response.
    pub async fn get_json(&self, spec: &RequestSpec) -> Result<Value> {
        self.connect(Protocol::Http2).await?.json(Method::GET, spec, Value::Null).await
    }
}

impl RequestSpec {
    pub fn new(target: &str, token: Option<&str>) -> Result<Self> {
        let mut headers = HeaderMap::new();
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json, */*"));
        headers
            .insert(header::USER_AGENT, HeaderValue::from_static("vwproxy-loadtest/v0 (linux) kubernetes"));
        if let Some(token) = token {
            let value = format!("Bearer {token}").try_into();
            headers.insert(header::AUTHORIZATION, value.ok().context("the token is not fit for a header")?);
        }
        let target = target.parse().with_context(|| format!("{target:?} is not a path and query"))?;
        Ok(Self { target, headers })
    }
}

impl Connection {
    /// Returns a second handle to the same HTTP/2 connection, or `None` on HTTP/1.1.
    pub fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else { return None };
        Some(Self { sender: Sender::Http2(sender.clone()), authority: self.authority.clone() })
    }

    pub async fn send(
        &mut self,
        method: Method,
        spec: &RequestSpec,
        body: Bytes,
    ) -> Result<Response<Incoming>> {
        let mut request = Request::new(Full::new(body));
        *request.headers_mut() = spec.headers.clone();
        if method != Method::GET {
            let media =
                if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
            request.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media));
        }
        *request.method_mut() = method;
        Ok(match &mut self.sender {
            Sender::Http1(sender) => {
                request.headers_mut().insert(header::HOST, self.authority.as_str().try_into()?);
                *request.uri_mut() = spec.target.clone();
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Sender::Http2(sender) => {
                let mut uri = spec.target.clone().into_parts();
                (uri.scheme, uri.authority) = (Some(http::uri::Scheme::HTTPS), Some(self.authority.clone()));
                *request.uri_mut() = uri.try_into()?;
                sender.send_request(request).await?
            }
        })
    }

    /// Sends a GET and returns the response's body. Fails unless the status is 2xx.
    pub async fn get(&mut self, spec: &RequestSpec) -> Result<Incoming> {
        success_body(spec, self.send(Method::GET, spec, Bytes::new()).await?).await
    }

    pub async fn json(&mut self, method: Method, spec: &RequestSpec, body: Value) -> Result<Value> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let body = success_body(spec, self.send(method, spec, body).await?).await?;
        Ok(serde_json::from_slice(&read_body(body).await?)?)
    }
}

pub async fn success_body(spec: &RequestSpec, response: Response<Incoming>) -> Result<Incoming> {
    let (head, body) = response.into_parts();
    if !head.status.is_success() {
        let text = read_body(body).await.unwrap_or_default();
        bail!("{} answered {}: {:.400}", spec.target, head.status, String::from_utf8_lossy(&text));
    }
    Ok(body)
}

pub async fn read_body(body: Incoming) -> Result<Bytes> {
    Ok(Limited::new(body, MAX_BODY).collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes())
}
