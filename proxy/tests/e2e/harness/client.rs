//! An HTTP client that sends exactly what it is told to.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    pki_types::{CertificateDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;

use super::{in_time, name, pki::Pair};

pub const WHOAMI: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
pub const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
pub const METADATA: &str = "application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io";
pub const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io";

#[derive(Clone)]
pub struct Client {
    port: u16,
    tls: rustls::ClientConfig,
    prefix: String,
    headers: Vec<(String, String)>,
    /// The shared HTTP/2 connection. If `None`, each request opens its own.
    connection: Option<conn::http2::SendRequest<Full<Bytes>>>,
}

pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Client {
    pub fn new(port: u16, ca: &str) -> Self {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).map(Result::unwrap));
        let tls = rustls::ClientConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ));
        let mut tls = tls
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        tls.alpn_protocols = vec![b"h2".to_vec()];
        Self { port, tls, prefix: String::new(), headers: Vec::new(), connection: None }
    }

    pub fn http1(&self) -> Self {
        let mut client = self.clone();
        client.tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        client
    }

    /// Presents `pair` as the client certificate, without checking that the key matches it.
    pub fn certified(&self, pair: &Pair) -> Self {
        let (mut client, (certificate, key)) = (self.clone(), pair.der());
        let key = client.tls.crypto_provider().key_provider.load_private_key(key).unwrap();
        client.tls.client_auth_cert_resolver =
            Arc::new(SingleCertAndKey::from(CertifiedKey::new(vec![certificate], key)));
        client.tls.resumption = rustls::client::Resumption::disabled();
        client
    }

    /// Sends all its requests on one HTTP/2 connection.
    pub async fn connected(&self) -> Self {
        Self { connection: Some(self.http2().await.unwrap()), ..self.clone() }
    }

    pub async fn dial(&self) -> anyhow::Result<TlsStream<TcpStream>> {
        let tcp = TcpStream::connect(("127.0.0.1", self.port)).await?;
        tcp.set_nodelay(true)?;
        Ok(tokio_rustls::TlsConnector::from(Arc::new(self.tls.clone()))
            .connect("127.0.0.1".try_into()?, tcp)
            .await?)
    }

    async fn http2(&self) -> anyhow::Result<conn::http2::SendRequest<Full<Bytes>>> {
        let (sender, connection) =
            conn::http2::handshake(TokioExecutor::new(), TokioIo::new(self.dial().await?)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }

    pub fn at(&self, workspace: &str) -> Self {
        self.prefixed(&format!("/clusters/{workspace}"))
    }

    pub fn prefixed(&self, prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), ..self.clone() }
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.retain(|(other, _)| other != name);
        client.headers.push((name.to_owned(), value.to_owned()));
        client
    }

    pub fn accept(&self, accept: &str) -> Self {
        self.with("accept", accept)
    }

    pub fn user(&self, user: &str) -> Self {
        self.token(&format!("{user}-token"))
    }

    pub fn token(&self, token: &str) -> Self {
        self.with("authorization", &format!("Bearer {token}"))
    }

    pub async fn open(&self, method: &str, path: &str, body: Vec<u8>) -> anyhow::Result<Response<Incoming>> {
        let request = self
            .headers
            .iter()
            .fold(Request::builder().method(method), |request, (name, value)| request.header(name, value));
        let body = Full::new(Bytes::from(body));
        let target = format!("{}{path}", self.prefix);
        if self.tls.alpn_protocols[0] == b"h2" {
            let mut sender = match self.connection.clone() {
                Some(sender) => sender,
                None => self.http2().await?,
            };
            let request = request.uri(format!("https://127.0.0.1:{}{target}", self.port)).body(body)?;
            return Ok(in_time(path, sender.send_request(request)).await?);
        }
        let (mut sender, connection) = conn::http1::handshake(TokioIo::new(self.dial().await?)).await?;
        tokio::spawn(connection.with_upgrades());
        let request = request.uri(target).header("host", format!("127.0.0.1:{}", self.port)).body(body)?;
        Ok(in_time(path, sender.send_request(request)).await?)
    }

    /// `Err` if the response is aborted.
    pub async fn try_send(&self, method: &str, path: &str, body: Vec<u8>) -> anyhow::Result<Reply> {
        let (head, body) = self.open(method, path, body).await?.into_parts();
        Ok(Reply {
            code: head.status.as_u16(),
            headers: head.headers,
            body: in_time(path, body.collect()).await?.to_bytes(),
        })
    }

    pub async fn send(&self, method: &str, path: &str, body: &Value) -> Reply {
        let content_type =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let reply = self.with("content-type", content_type).try_send(method, path, body).await;
        reply.unwrap_or_else(|error| panic!("{method} {path}: {error:#}"))
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &Value::Null).await
    }

    pub async fn read(&self, path: &str) -> Value {
        self.get(path).await.ok()
    }

    /// The user that the server takes this client for.
    pub async fn whoami(&self) -> Value {
        self.create(WHOAMI, serde_json::json!({})).await["status"]["userInfo"].take()
    }

    pub async fn names(&self, path: &str) -> Vec<String> {
        super::names(&self.read(path).await)
    }

    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.send("POST", path, &object).await.ok()
    }

    /// Creates an object with retries, since admission may not yet see an object that it refers to.
    pub async fn create_soon(&self, path: &str, object: Value) -> Value {
        let deadline = std::time::Instant::now() + super::WAIT_TIMEOUT;
        loop {
            let reply = self.send("POST", path, &object).await;
            if reply.code == 201 || std::time::Instant::now() > deadline {
                return reply.ok();
            }
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    }

    pub async fn patch(&self, path: &str, patch: Value) -> Value {
        self.send("PATCH", path, &patch).await.ok()
    }

    pub async fn delete(&self, path: &str) -> Value {
        self.send("DELETE", path, &Value::Null).await.ok()
    }

    /// Sends bytes over an upgraded connection, and asserts that they come back.
    pub async fn echo(&self, method: &str, path: &str, protocol: &str) -> TokioIo<hyper::upgrade::Upgraded> {
        let upgrading = self.http1().with("connection", "keep-alive, Upgrade").with("upgrade", protocol);
        let response = upgrading.open(method, path, Vec::new()).await.unwrap();
        if response.status() != 101 {
            panic!("{path}: {:?}", response.into_body().collect().await.unwrap().to_bytes());
        }
        assert_eq!(response.headers()["upgrade"], protocol);
        let mut tunnel = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        assert_echoes(&mut tunnel).await;
        tunnel
    }

    pub async fn watch(&self, path: &str) -> Watch {
        let response = self.open("GET", path, Vec::new()).await.unwrap();
        if response.status() != 200 {
            panic!(
                "{path}: {} {:?}",
                response.status(),
                response.into_body().collect().await.unwrap().to_bytes()
            );
        }
        Watch { body: response.into_body(), buffer: Vec::new() }
    }
}

pub async fn assert_echoes(tunnel: &mut TokioIo<hyper::upgrade::Upgraded>) {
    let (sent, mut echoed): (Vec<u8>, _) = ((0..=255).cycle().take(300_000).collect(), vec![0; 300_000]);
    let (mut from, mut to) = tokio::io::split(tunnel);
    let send = async { to.write_all(&sent).await.and(to.flush().await) };
    in_time("the echo", async { tokio::try_join!(send, from.read_exact(&mut echoed)) }).await.unwrap();
    assert!(echoed == sent);
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("{}, not JSON: {}", self.code, self.text()))
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.code), "{}: {}", self.code, self.text());
        self.json()
    }

    /// Asserts that the response is a Status with this code, also as its HTTP code. Returns the message.
    #[track_caller]
    pub fn status(&self, code: u16) -> String {
        assert_eq!(self.code, code, "{}", self.text());
        let status = self.json();
        assert_eq!((&status["kind"], &status["code"]), (&"Status".into(), &code.into()), "{status}");
        assert!(!matches!(code, 429 | 503) || self.headers.contains_key("retry-after"), "no Retry-After");
        status["message"].as_str().unwrap().to_owned()
    }
}

pub struct Watch {
    pub body: Incoming,
    buffer: Vec<u8>,
}

impl Watch {
    /// The next line as JSON; `None` at a clean end; `Err` if aborted.
    pub async fn try_next(&mut self) -> Result<Option<Value>, hyper::Error> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.buffer) {
                let line: Vec<u8> = self.buffer.drain(..=end).collect();
                return Ok(Some(serde_json::from_slice(&line).unwrap()));
            }
            let Some(frame) = in_time("a watch event", self.body.frame()).await else {
                assert!(self.buffer.is_empty(), "the watch ended inside an event");
                return Ok(None);
            };
            self.buffer.extend(frame?.into_data().unwrap_or_default());
        }
    }

    pub async fn next(&mut self) -> Value {
        self.try_next().await.unwrap().expect("the watch ended")
    }

    /// Skips bookmarks, asserts that the next event is `"<TYPE> <name>"`, and returns its object.
    pub async fn expect(&mut self, expected: &str) -> Value {
        loop {
            let mut event = self.next().await;
            if event["type"] != "BOOKMARK" {
                assert_eq!(
                    format!("{} {}", event["type"].as_str().unwrap(), name(&event["object"])),
                    expected,
                    "{event}"
                );
                return event["object"].take();
            }
        }
    }

    /// Asserts an ERROR event, and then the end.
    pub async fn expect_error(&mut self, code: u16) {
        let status = self.expect("ERROR -").await;
        assert_eq!(status["code"], code, "{status}");
        assert_eq!(self.try_next().await.unwrap(), None);
    }

    pub async fn rest(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.try_next().await.unwrap() {
            events.push(event);
        }
        events
    }
}
