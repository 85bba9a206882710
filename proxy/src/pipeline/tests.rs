//! Tests of the whole pipeline with no sockets and in paused time, against a kcp in memory.

mod admission;
mod callers;
mod copies;
mod load;
mod model;
mod pages;
mod planning;
mod reloads;
mod selectors;
mod shares;
#[path = "../../tests/support/store.rs"]
mod store;
mod tokens;
mod views;

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::{Value, json};
use store::{Reply, Store};
use tokio::{sync::mpsc, time::timeout};

use super::{Generation, Peer, Pipeline, handle};
use crate::{
    api::{Body, Request, Response, body},
    auth::Authenticator,
    config::{self, Config, Overrides},
    sync::lock,
    workspace::Backends,
};

/// The binary's allocator, which makes the model test faster.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WIDGETS: &str = "/apis/example.io/v1/widgets";
/// The seconds in every 429 of `Kcp`.
const RETRY_AFTER: u32 = 7;

/// Knows every token that starts with `good`, and allows it everything. `root:provider` serves widgets.
#[derive(Clone)]
struct Kcp {
    store: Store,
    /// The logical cluster name for each path and name.
    clusters: Arc<Mutex<HashMap<String, String>>>,
    /// The annotations that each mount's server reports on its LogicalCluster.
    mounts: Arc<Mutex<HashMap<String, Value>>>,
    /// `<method> <target>` of each request.
    seen: Arc<Mutex<Vec<String>>>,
    /// The logical clusters that serve widgets.
    serving: Arc<Mutex<Vec<String>>>,
    /// Their discovery document for `example.io/v1`.
    resources: Arc<Mutex<Value>>,
    /// Requests whose target contains this text fail with this code.
    failure: Arc<Mutex<Option<(&'static str, u16)>>>,
}

/// A watch of widgets, whose client reads all the time.
struct Watch(mpsc::UnboundedReceiver<Bytes>, Vec<u8>);

struct Proxy(Arc<Pipeline>);

/// `keys` are top-level keys in JSON.
fn config(mut keys: Value) -> Config {
    keys["upstream"] = json!({"kubeconfig": "none"});
    let loaded = config::read("test.yaml".as_ref(), keys.to_string().as_bytes(), &Overrides::default());
    assert!(loaded.report.is_clean(), "{}", loaded.report);
    loaded.config
}

fn widgets_for(consumers: Value) -> Value {
    json!({"name": "widgets", "group": "example.io", "resource": "widgets", "source": {"workspace": "root:provider"}, "consumers": consumers})
}

fn to_response(reply: Reply) -> Response {
    match reply {
        Reply::Json(code, value) => {
            http::Response::builder().status(code).body(body::full(value.to_string())).unwrap()
        }
        Reply::Events(events) => Response::new(
            StreamBody::new(events.map(|line| Ok(Frame::data(Bytes::from(line))))).boxed_unsync(),
        ),
    }
}

async fn json_of(response: Response) -> Value {
    serde_json::from_slice(&response.into_body().collect().await.unwrap().to_bytes()).unwrap()
}

impl Kcp {
    fn new() -> Self {
        let kcp = Self {
            store: Store::starting_at(100),
            clusters: Arc::default(),
            mounts: Arc::default(),
            seen: Arc::default(),
            serving: Arc::new(vec!["provider".into()].into()),
            resources: Arc::new(
                json!({"resources": [{"name": "widgets", "kind": "Widget", "namespaced": true}]}).into(),
            ),
            failure: Arc::default(),
        };
        kcp.route("root", "root");
        ["provider", "consumer"].into_iter().for_each(|name| kcp.add_workspace(name, "root"));
        kcp
    }

    /// Adds `root:<name>` as the cluster `<name>`, with the type `<type_path>:universal`.
    fn add_workspace(&self, name: &str, type_path: &str) {
        let spec = json!({"cluster": name, "type": {"path": type_path, "name": "universal"}});
        self.store.write("root", "workspaces", &format!("/{name}"), Some(json!({"spec": spec})));
        self.claim_path(name, &format!("root:{name}"));
        self.route(&format!("root:{name}"), name);
        self.route(name, name);
    }

    fn claim_path(&self, cluster: &str, path: &str) {
        let object = json!({"metadata": {"annotations": {"kcp.io/path": path}}});
        self.store.write(cluster, "logicalclusters", "/cluster", Some(object));
    }

    fn route(&self, name_or_path: &str, cluster: &str) {
        lock(&self.clusters).insert(name_or_path.into(), cluster.into());
    }

    fn mount(&self, path: &str, annotations: Value) {
        self.route(path, "mounted");
        lock(&self.mounts).insert(path.into(), annotations);
    }

    /// Binds the cluster to the export `catalog` of `root:provider`.
    fn bind(&self, cluster: &str, phase: &str) {
        let status = json!({"phase": phase, "apiExportClusterName": "provider"});
        let binding = json!({"spec": {"reference": {"export": {"name": "catalog"}}}, "status": status});
        self.store.write(cluster, "apibindings", "/catalog", Some(binding));
    }

    /// Sets `failure`, and ends all open watches if there is one.
    fn fail(&self, failure: Option<(&'static str, u16)>) {
        *lock(&self.failure) = failure;
        failure.inspect(|_| self.store.end_watches());
    }

    fn seen(&self, part: &str) -> Vec<String> {
        lock(&self.seen).iter().filter(|line| line.contains(part)).cloned().collect()
    }

    fn proxy(&self, keys: Value) -> Proxy {
        let kcp = self.clone();
        let backends = Backends::in_memory(Arc::new(move |request| to_response(kcp.respond(request))));
        Proxy(Pipeline::new(Generation::new(config(keys), backends, Authenticator::default(), None).unwrap()))
    }

    fn respond(&self, request: Request) -> Reply {
        let (head, body) = request.into_parts();
        let target = head.uri.to_string();
        lock(&self.seen).push(format!("{} {target}", head.method));
        let rest = target.split_once("/clusters/").unwrap().1;
        let (workspace, path) = rest.split_at(rest.find('/').unwrap());
        let refusal = |code: u16| {
            Reply::Json(code, json!({"code": code, "message": format!("kcp's {code} for {target}")}))
        };
        match lock(&self.failure).filter(|(part, _)| target.contains(part)) {
            Some((_, 429)) => {
                return Reply::Json(429, json!({"details": {"retryAfterSeconds": RETRY_AFTER}}));
            }
            Some((_, code)) => return refusal(code),
            None => {}
        }
        let Some(cluster) = lock(&self.clusters).get(workspace).cloned() else { return refusal(404) };
        if let Some(annotations) = lock(&self.mounts).get(workspace).filter(|_| path.ends_with("/cluster")) {
            return Reply::Json(200, json!({"metadata": {"annotations": annotations}}));
        }
        let is_review = path.ends_with("reviews");
        match head.headers.get("authorization") {
            Some(token) if !token.as_bytes().starts_with(b"Bearer good") => return refusal(401),
            None => return refusal(403),
            _ => {}
        }
        let serves_widgets = lock(&self.serving).contains(&cluster);
        match path {
            _ if is_review => {
                Reply::Json(201, json!({"status": {"allowed": true, "userInfo": {"username": cluster}}}))
            }
            _ if head.method != "GET" => {
                let body = body.collect().now_or_never().unwrap().unwrap().to_bytes();
                Reply::Json(201, serde_json::from_slice(&body).unwrap_or_default())
            }
            _ if path.contains("limit=many") => refusal(400),
            "/apis" => Reply::Json(200, json!({"kind": "APIGroupList", "groups": []})),
            "/apis/example.io" if serves_widgets => {
                Reply::Json(200, json!({"versions": [{"version": "v1"}]}))
            }
            "/apis/example.io/v1" if serves_widgets => Reply::Json(200, lock(&self.resources).clone()),
            "/openapi/v3/apis/example.io/v1" => Reply::Json(200, json!({"paths": {}})),
            _ if path.starts_with("/apis/example.io") && !serves_widgets => refusal(404),
            _ => self.store.respond(&cluster, path),
        }
    }
}

impl Watch {
    async fn open(proxy: &Proxy, workspace: &str, query: &str) -> Self {
        let response = proxy.get(workspace, &format!("{WIDGETS}?{query}")).await;
        assert_eq!(response.status(), 200);
        let (mut body, (sender, frames)) = (response.into_body(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            while let Some(frame) = body.frame().await {
                sender.send(frame.unwrap().into_data().unwrap()).ok()?;
            }
            Some(())
        });
        Self(frames, Vec::new())
    }

    /// `<type> <name>`, `ERROR <code>`, or `end`.
    async fn next(&mut self) -> String {
        if self.1.is_empty() {
            self.1 = self.frames_of_next_event().await.concat();
        }
        let Some(end) = self.1.iter().position(|byte| *byte == b'\n') else { return "end".into() };
        let event: Value = serde_json::from_slice(self.1.drain(..=end).as_slice()).unwrap();
        let name = event["object"]["metadata"]["name"].as_str().map(str::to_owned);
        format!("{} {}", event["type"].as_str().unwrap(), name.unwrap_or(event["object"]["code"].to_string()))
    }

    async fn frames_of_next_event(&mut self) -> Vec<Bytes> {
        let mut frames: Vec<Bytes> = Vec::new();
        while !frames.last().is_some_and(|frame| frame.ends_with(b"\n"))
            && let Some(frame) = timeout(Duration::from_secs(120), self.0.recv()).await.expect("no event")
        {
            frames.push(frame);
        }
        frames
    }
}

impl Proxy {
    async fn send(&self, token: Option<&str>, method: &str, target: &str, body: Body) -> Response {
        let mut request =
            http::Request::builder().method(method).uri(target).header("content-type", "application/json");
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        handle(&self.0, request.body(body).unwrap(), &Peer::new(Ipv4Addr::LOCALHOST.into(), None)).await
    }

    async fn get(&self, workspace: &str, path: &str) -> Response {
        self.send(Some("good"), "GET", &format!("/clusters/{workspace}{path}"), body::empty()).await
    }

    async fn post(&self, workspace: &str, path: &str, object: Value) -> Response {
        self.send(
            Some("good"),
            "POST",
            &format!("/clusters/{workspace}{path}"),
            body::full(object.to_string()),
        )
        .await
    }

    fn reload(&self, keys: Value) {
        let current = self.0.current();
        let next =
            Generation::new(config(keys), current.backends.clone(), Authenticator::default(), Some(&current));
        self.0.generation.send_replace(Arc::new(next.unwrap()));
    }
}
