//! A scripted stand-in for kcp, for faults and odd framing that no real server shows on demand.
//!
//! By default every workspace `root:<x>` exists as the cluster `<x>`, has the namespace
//! `both`, and allows everything; `provider` serves widgets. Watches are fed by the test.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rustls::{
    pki_types::{CertificateDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Client, Proxy, pki::Ca, proxy::Setup, servers::Server, store::Reply};
use crate::eventually;

pub const WIDGETS: &str = "/apis/example.io/v1/widgets";
pub const BINDINGS: &str = "/apis/apis.kcp.io/v1alpha1/apibindings";
pub const SLICES: &str = "/apis/apis.kcp.io/v1alpha1/apiexportendpointslices";
pub const SOURCE: &str = "/clusters/provider/apis/example.io/v1/widgets";
pub const NAMESPACES: &str = "/clusters/consumer/api/v1/namespaces";
pub const STREAM_LIMIT: u32 = 10;

type Body = UnsyncBoxBody<Bytes, &'static str>;
type Script = Box<dyn Fn(&Seen) -> Option<ScriptedResponse> + Send>;

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub connection: Connection,
}

#[derive(Clone, Debug)]
pub struct Connection {
    pub peer_port: u16,
    pub certificate: Option<CertificateDer<'static>>,
    pub server_name: Option<String>,
}

pub enum ScriptedResponse {
    Json(u16, Value),
    /// Like `Json`, with this header.
    JsonWith(u16, Value, &'static str, &'static str),
    /// A 200 whose body the test writes through a `Feed`.
    Stream,
    /// Like `Stream`, with this header.
    StreamWith(&'static str, &'static str),
    /// Accepts an upgrade, and sends back what it gets.
    Echo,
    Stored(Reply),
    Silence,
    /// The default response, after this delay.
    Late(std::time::Duration),
}

/// The sending end of a streamed response. Dropping it ends the body cleanly.
pub struct Feed {
    pub target: String,
    sender: mpsc::Sender<Result<Frame<Bytes>, &'static str>>,
}

#[derive(Default)]
struct State {
    scripts: Vec<(String, Script)>,
    seen: Vec<Seen>,
    feeds: Vec<Feed>,
    tls: Option<Arc<rustls::ServerConfig>>,
    stream_limit: Option<u32>,
    going_away: CancellationToken,
}

pub struct Fake {
    pub server: Server,
    /// Signs the client certificates that the fake accepts.
    pub clients: Ca,
    protocol: String,
    state: Arc<Mutex<State>>,
    _running: DropGuard,
}

impl Fake {
    pub async fn start(protocol: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Server { port: listener.local_addr().unwrap().port(), ca: String::new() };
        let (state, running) = (Arc::default(), CancellationToken::new());
        tokio::spawn(running.clone().run_until_cancelled_owned(accept(
            listener,
            Arc::clone(&state),
            running.clone(),
        )));
        let mut fake = Self {
            server,
            clients: Ca::new("clients"),
            protocol: protocol.into(),
            state,
            _running: running.drop_guard(),
        };
        fake.serve_as(&Ca::new("fake"), "127.0.0.1");
        fake
    }

    /// New connections get a certificate for `host` from `ca`.
    pub fn serve_as(&mut self, ca: &Ca, host: &str) {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut clients = rustls::RootCertStore::empty();
        clients.add(PemObject::from_pem_slice(self.clients.pem.as_bytes()).unwrap()).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(clients.into(), provider.clone())
            .allow_unauthenticated();
        let tls = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap();
        let (certificate, key) = ca.server(host).der();
        let mut tls = tls
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(vec![certificate], key)
            .unwrap();
        tls.alpn_protocols = vec![self.protocol.as_bytes().into(), b"http/1.1".into()];
        self.server.ca.clone_from(&ca.pem);
        self.state.lock().unwrap().tls = Some(Arc::new(tls));
    }

    /// New connections get these TLS settings.
    pub fn serve_with(&self, tls: rustls::ServerConfig) {
        self.state.lock().unwrap().tls = Some(Arc::new(tls));
    }

    /// Sets the HTTP/2 stream limit of new connections, in place of `STREAM_LIMIT`.
    pub fn allow_streams(&self, limit: u32) {
        self.state.lock().unwrap().stream_limit = Some(limit);
    }

    /// Sends GOAWAY on every open connection.
    pub fn go_away(&self) {
        std::mem::take(&mut self.state.lock().unwrap().going_away).cancel();
    }

    /// The fake, a proxy that shares `provider`'s widgets with `root:*`, and alice in `root:consumer`.
    pub async fn scene(limits: Value) -> (Self, Proxy, Client) {
        let fake = Self::start("h2").await;
        let proxy = fake.setup(limits).start().await;
        // This waits for the first probes, which would otherwise meet the scenario's scripts.
        proxy.status().await;
        let via = proxy.client().at("root:consumer").user("alice");
        (fake, proxy, via)
    }

    pub fn setup(&self, limits: Value) -> Setup {
        let replica = json!({
            "name": "widgets", "group": "example.io", "resource": "widgets",
            "source": {"workspace": "root:provider"}, "consumers": {"paths": ["root:*"]},
        });
        let setup =
            Setup::new(json!({"upstream": {"kubeconfig": "kcp"}, "replicas": [replica], "limits": limits}));
        setup.write("kcp", self.server.kubeconfig("", json!({"token": "vwproxy-token"})));
        setup
    }

    /// Scripts the response to requests whose target contains `part`. Later scripts win, and `None` falls through.
    pub fn on(&self, part: &str, script: impl Fn(&Seen) -> Option<ScriptedResponse> + Send + 'static) {
        self.state.lock().unwrap().scripts.push((part.to_owned(), Box::new(script)));
    }

    pub fn respond(&self, part: &str, code: u16, body: Value) {
        self.on(part, move |_| Some(ScriptedResponse::Json(code, body.clone())));
    }

    /// Responds with `list` to requests whose target contains `part`, except watches.
    pub fn list(&self, part: &str, list: Value) {
        self.on(part, move |seen| {
            (!seen.target.contains("watch=")).then(|| ScriptedResponse::Json(200, list.clone()))
        });
    }

    pub fn forget(&self, part: &str) {
        self.state.lock().unwrap().scripts.retain(|(other, _)| other != part);
    }

    pub fn seen(&self, part: &str) -> Vec<Seen> {
        self.state.lock().unwrap().seen.iter().filter(|seen| seen.target.contains(part)).cloned().collect()
    }

    /// Waits for an open stream whose target contains `part`, and takes the oldest.
    pub async fn feed(&self, part: &str) -> Feed {
        let take = || {
            let feeds = &mut self.state.lock().unwrap().feeds;
            let index = feeds.iter().position(|feed| feed.target.contains(part) && !feed.is_closed())?;
            Some(feeds.remove(index))
        };
        let mut feed;
        eventually!({
            feed = take();
            feed.is_some()
        });
        feed.unwrap()
    }
}

impl Feed {
    pub async fn send(&self, bytes: impl Into<Bytes>) {
        assert!(self.offer(bytes.into()).await, "the proxy closed {}", self.target);
    }

    /// Sends `bytes`, or returns false if the proxy has closed the stream.
    pub async fn offer(&self, bytes: Bytes) -> bool {
        self.sender.send(Ok(Frame::data(bytes))).await.is_ok()
    }

    pub async fn event(&self, kind: &str, object: Value) {
        self.send(event(kind, object)).await;
    }

    pub async fn abort(self) {
        // Lets what was sent reach the proxy first.
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        drop(self.sender.send(Err("aborted")).await);
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

/// A watch URL for `path` with a unique label selector, so that it shares no upstream watch.
pub fn unshared(path: &str) -> String {
    format!("{path}?watch=1&labelSelector={}", super::scene::unique("alone"))
}

pub fn event(kind: &str, object: Value) -> String {
    json!({"type": kind, "object": object}).to_string() + "\n"
}

pub fn object(namespace: &str, name: &str, revision: u64) -> Value {
    json!({"metadata": {"namespace": namespace, "name": name, "resourceVersion": revision.to_string()}})
}

pub fn list(items: &[Value], revision: u64) -> Value {
    json!({"items": items, "kind": "List", "metadata": {"resourceVersion": revision.to_string()}})
}

pub fn status(code: u16) -> Value {
    json!({"kind": "Status", "code": code, "message": "scripted failure"})
}

async fn accept(listener: TcpListener, state: Arc<Mutex<State>>, running: CancellationToken) {
    while let Ok((tcp, _)) = listener.accept().await {
        tcp.set_nodelay(true).unwrap();
        tokio::spawn(running.clone().run_until_cancelled_owned(serve(tcp, state.clone())));
    }
}

async fn serve(tcp: TcpStream, state: Arc<Mutex<State>>) {
    let (tls, stream_limit, going_away) = {
        let state = state.lock().unwrap();
        (state.tls.clone().unwrap(), state.stream_limit.unwrap_or(STREAM_LIMIT), state.going_away.clone())
    };
    let peer_port = tcp.peer_addr().map_or(0, |peer| peer.port());
    let Ok(stream) = tokio_rustls::TlsAcceptor::from(tls).accept(tcp).await else { return };
    let tls = stream.get_ref().1;
    let connection = Connection {
        peer_port,
        certificate: tls.peer_certificates().map(|chain| chain[0].clone()),
        server_name: tls.server_name().map(str::to_owned),
    };
    let service = service_fn(move |request| respond(request, connection.clone(), state.clone()));
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(2 << 20).max_headers(2_000);
    builder.http2().max_concurrent_streams(stream_limit).max_header_list_size(2 << 20);
    let mut serving = std::pin::pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    if going_away.run_until_cancelled(serving.as_mut()).await.is_none() {
        serving.as_mut().graceful_shutdown();
        drop(serving.await);
    }
}

async fn respond(
    mut request: Request<Incoming>,
    connection: Connection,
    state: Arc<Mutex<State>>,
) -> Result<Response<Body>, hyper::Error> {
    let full = |text: String| Full::new(Bytes::from(text)).map_err(|never| match never {}).boxed_unsync();
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let target = head.uri.path_and_query().unwrap().to_string();
    let body = body.collect().await?.to_bytes();
    let seen = Seen {
        method: head.method.to_string(),
        target: target.clone(),
        headers: head.headers,
        body,
        connection,
    };
    let mut scripted = {
        let mut state = state.lock().unwrap();
        state.seen.push(seen.clone());
        let mut scripts = state.scripts.iter().rev().filter(|(part, _)| target.contains(part));
        scripts.find_map(|(_, script)| script(&seen)).unwrap_or_else(|| {
            if seen.headers.contains_key("upgrade") { ScriptedResponse::Echo } else { by_default(&target) }
        })
    };
    if let ScriptedResponse::Late(delay) = scripted {
        tokio::time::sleep(delay).await;
        scripted = by_default(&target);
    }
    let response = Response::builder().header("content-type", "application/json");
    let response = match scripted {
        ScriptedResponse::Json(code, value) | ScriptedResponse::Stored(Reply::Json(code, value)) => {
            return Ok(response.status(code).body(full(value.to_string())).unwrap());
        }
        ScriptedResponse::JsonWith(code, value, name, header) => {
            let body = if code == 304 { String::new() } else { value.to_string() };
            return Ok(response.status(code).header(name, header).body(full(body)).unwrap());
        }
        ScriptedResponse::Stored(Reply::Events(events)) => {
            let frames = events.map(|line| Ok(Frame::data(Bytes::from(line))));
            return Ok(response.body(StreamBody::new(frames).boxed_unsync()).unwrap());
        }
        ScriptedResponse::Silence | ScriptedResponse::Late(_) => return std::future::pending().await,
        ScriptedResponse::Stream => response,
        ScriptedResponse::StreamWith(name @ "content-type", value) => Response::builder().header(name, value),
        ScriptedResponse::StreamWith(name, value) => response.header(name, value),
        ScriptedResponse::Echo => {
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                tokio::io::copy(&mut from, &mut to).await
            });
            let switching = Response::builder().status(101).header("connection", "upgrade");
            return Ok(switching
                .header("upgrade", &seen.headers["upgrade"])
                .body(full(String::new()))
                .unwrap());
        }
    };
    let (sender, mut receiver) = mpsc::channel(1);
    state.lock().unwrap().feeds.push(Feed { target, sender });
    let frames = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
    Ok(response.body(StreamBody::new(frames).boxed_unsync()).unwrap())
}

fn by_default(target: &str) -> ScriptedResponse {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let segments: Vec<&str> = path.split('/').skip(2).collect();
    let cluster = segments.first().unwrap_or(&"").trim_start_matches("root:");
    let body = match (cluster, segments.get(1..).unwrap_or_default()) {
        ("*", [.., "logicalclusters"]) => return ScriptedResponse::Json(403, status(403)),
        _ if query.contains("watch=") => return ScriptedResponse::Stream,
        (_, [.., "selfsubjectaccessreviews"]) => json!({"status": {"allowed": true}}),
        (_, [.., "selfsubjectreviews"]) => json!({"status": {"userInfo": {"username": "someone"}}}),
        (_, [.., "logicalclusters", "cluster"]) => {
            json!({"metadata": {"annotations": {"kcp.io/cluster": cluster, "kcp.io/path": format!("root:{cluster}")}}})
        }
        (_, [.., "logicalclusters"]) => list(&[object("", "cluster", 1)], 500),
        (_, ["api", "v1", "namespaces"]) => list(&[object("", "both", 1)], 500),
        (_, [.., "customresourcedefinitions"]) => return ScriptedResponse::Json(403, status(403)),
        (_, [.., "apibindings"]) => list(&[], 500),
        (_, ["api"]) => json!({"kind": "APIVersions", "versions": []}),
        (_, ["apis"]) => json!({"kind": "APIGroupList", "groups": []}),
        ("provider", ["apis", "example.io"]) => json!({"versions": [{"version": "v1"}]}),
        ("provider", ["apis", "example.io", "v1"]) => {
            json!({"resources": [{"name": "widgets", "kind": "Widget", "namespaced": true}]})
        }
        ("provider", [.., "widgets"]) => list(&[], 10),
        _ => return ScriptedResponse::Json(404, status(404)),
    };
    ScriptedResponse::Json(200, body)
}
