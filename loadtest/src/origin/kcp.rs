//! A fake kcp with fixed responses to the requests that the proxies make. The workspace `root:<x>` is the
//! logical cluster `<x>`, and the consumers are `w0`, `w1` and so on.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::sync::broadcast;

use super::{
    shard::{Answer, Shard},
    shares::{self, Shares},
};
use crate::objects::{self, FIRST_REVISION};

/// A watch that falls more than this many events behind is ended.
const EVENT_BUFFER: usize = 65_536;

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct FakeKcp {
    /// The response body for every GET of a single object.
    pub object: Bytes,
    workspaces: usize,
    revision: AtomicU64,
    events: broadcast::Sender<Bytes>,
    lists: Mutex<HashMap<usize, Vec<Bytes>>>,
    /// The list without a selector, from which a copy is loaded.
    stored: Mutex<Vec<Bytes>>,
    /// A consumer's own widgets, which it also serves as Secrets.
    own: OnceLock<Vec<Bytes>>,
    /// The namespaces of each consumer, if not `objects::shown_namespaces`.
    namespaces: OnceLock<Vec<String>>,
    /// Set it before a proxy starts.
    pub shares: OnceLock<Shares>,
    /// Set it before a proxy starts.
    pub shard: OnceLock<Shard>,
    requests: AtomicU64,
}

impl FakeKcp {
    pub(super) fn new(workspaces: usize) -> Self {
        Self {
            object: format!("{}\n", objects::widget("shown-0", 0)).into(),
            workspaces,
            revision: AtomicU64::new(FIRST_REVISION),
            events: broadcast::Sender::new(EVENT_BUFFER),
            lists: Mutex::default(),
            stored: Mutex::new(objects::list(0, FIRST_REVISION)),
            own: OnceLock::new(),
            namespaces: OnceLock::new(),
            shares: OnceLock::new(),
            shard: OnceLock::new(),
            requests: AtomicU64::new(0),
        }
    }

    /// Returns the body that a list with `labelSelector=count<count>` gets.
    pub fn list(&self, count: usize) -> Vec<Bytes> {
        let mut lists = self.lists.lock().expect("no holder panics");
        lists.entry(count).or_insert_with(|| objects::list(count, FIRST_REVISION)).clone()
    }

    pub fn store(&self, list: Vec<Bytes>) {
        *self.stored.lock().expect("no holder panics") = list;
    }

    pub fn store_own(&self, list: Vec<Bytes>) {
        self.own.get_or_init(|| list);
    }

    /// Has an effect only before a proxy has started.
    pub fn set_namespaces(&self, names: Vec<String>) {
        self.namespaces.get_or_init(|| names);
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// Returns the number of open watches on widgets and ConfigMaps.
    pub fn open_watches(&self) -> usize {
        self.events.receiver_count()
    }

    /// Sends a MODIFIED event with this `spec.mark` to every watch on widgets and ConfigMaps.
    pub fn modify(&self, mark: &Value) {
        self.send(objects::widget("shown-0", 0), mark);
    }

    /// Like `modify`, with an object of about `bytes`.
    pub fn modify_large(&self, mark: &Value, bytes: usize) {
        let mut object = objects::widget("shown-0", 0);
        object["spec"]["description"] = "x".repeat(bytes).into();
        self.send(object, mark);
    }

    /// Like `modify`, with this object.
    pub fn send(&self, mut object: Value, mark: &Value) {
        object["metadata"]["resourceVersion"] = (self.revision.fetch_add(1, Relaxed) + 1).to_string().into();
        object["spec"]["mark"] = mark.clone();
        drop(self.events.send(format!("{}\n", json!({"type": "MODIFIED", "object": object})).into()));
    }

    pub(super) async fn respond(&self, request: Request<Incoming>) -> Response<Body> {
        self.requests.fetch_add(1, Relaxed);
        let (head, request_body) = request.into_parts();
        drop(request_body.collect().await);
        let rest = head.uri.path().split_once("/clusters/").and_then(|(_, rest)| rest.split_once('/'));
        let (cluster, path) = rest.unwrap_or_default();
        let body = self.body(cluster.trim_start_matches("root:"), path, head.uri.query().unwrap_or_default());
        let code = match body {
            _ if self.shard.get().is_some() && !Shard::accepts(path, &head.headers) => {
                StatusCode::UNAUTHORIZED
            }
            Some(_) => StatusCode::OK,
            None => StatusCode::NOT_FOUND,
        };
        let mut response =
            Response::new(body.unwrap_or_else(|| json_body(&json!({"kind": "Status", "code": 404}))));
        *response.status_mut() = code;
        let (headers, id) = (response.headers_mut(), objects::uid(&mut fastrand::Rng::new()));
        headers.insert("audit-id", id.try_into().expect("hex is ASCII"));
        headers.insert("cache-control", HeaderValue::from_static("no-cache, private"));
        headers.insert("content-type", HeaderValue::from_static("application/json"));
        response
    }

    fn body(&self, cluster: &str, path: &str, query: &str) -> Option<Body> {
        let (is_watch, last) = (query.contains("watch="), path.rsplit('/').next()?);
        if last.starts_with("one") {
            return Some(Full::new(self.object.clone()).boxed_unsync());
        }
        match self.shard.get().and_then(|shard| shard.respond(path, query)) {
            Some(Answer::Object(object)) => return Some(json_body(&object)),
            Some(Answer::Events(events)) => {
                return Some(streamed(stream::iter(events).chain(stream::pending())));
            }
            None => {}
        }
        let list = |items: Vec<Value>| json!({"items": items, "metadata": {"resourceVersion": FIRST_REVISION.to_string()}});
        let next = async |mut events: broadcast::Receiver<Bytes>| Some((events.recv().await.ok()?, events));
        let is_provider = cluster.starts_with('p');
        Some(json_body(&match last {
            "widgets" | "configmaps" if is_watch => {
                return Some(streamed(stream::unfold(self.events.subscribe(), next)));
            }
            "shares" if is_watch => {
                return Some(streamed(stream::unfold(self.shares.get()?.events.subscribe(), next)));
            }
            "shares" if query.contains("limit=1") => list(Vec::new()),
            "shares" => list(self.shares.get()?.all()),
            "status" => json!({}),
            "apiexportendpointslices" if !is_watch => list(vec![self.shares.get()?.slice()]),
            "apibindings" if !is_watch && self.shares.get().is_some() => {
                list(self.clusters(cluster, query).iter().map(|cluster| shares::binding(cluster)).collect())
            }
            "widgets" if is_provider && cluster != "provider" => list(Vec::new()),
            "widgets" | "secrets" if cluster != "provider" => {
                return Some(streamed(stream::iter(self.own.get()?.clone())));
            }
            "widgets" if query.is_empty() || query == "labelSelector=tenant" => {
                return Some(streamed(stream::iter(self.stored.lock().expect("no holder panics").clone())));
            }
            "widgets" if query.contains("limit=1") => {
                json!({"items": [], "metadata": {"resourceVersion": self.revision.load(Relaxed).to_string()}})
            }
            "widgets" | "configmaps" => {
                let count = query.strip_prefix("labelSelector=count").and_then(|count| count.parse().ok());
                return Some(streamed(stream::iter(self.list(count.unwrap_or(0)))));
            }
            _ if is_watch => {
                // kcp-front-proxy starts serving only after the bookmark that ends the initial events of its
                // watch on Shards.
                let metadata =
                    json!({"resourceVersion": "1", "annotations": {"k8s.io/initial-events-end": "true"}});
                let object =
                    json!({"kind": "Shard", "apiVersion": "core.kcp.io/v1alpha1", "metadata": metadata});
                let end = format!("{}\n", json!({"type": "BOOKMARK", "object": object}));
                let first = query.contains("sendInitialEvents").then(|| end.into());
                return Some(streamed(stream::iter(first).chain(stream::pending())));
            }
            "selfsubjectaccessreviews" => json!({"status": {"allowed": true}}),
            "cluster" => object(cluster, "cluster"),
            "logicalclusters" => list(self.objects_named(cluster, query, &["cluster".into()])),
            "namespaces" => list(self.objects_named(
                cluster,
                query,
                self.namespaces.get_or_init(objects::shown_namespaces),
            )),
            "apibindings" | "customresourcedefinitions" | "shards" => list(Vec::new()),
            "api" => json!({"kind": "APIVersions", "versions": ["v1"]}),
            "example.io" if is_provider => json!({"versions": [{"version": "v1"}]}),
            "v1" if is_provider => {
                json!({"resources": [{"name": "widgets", "kind": "Widget", "namespaced": true, "verbs": ["create"]}]})
            }
            _ if path.contains("/apiexports/") => json!({"status": {"identityHash": "0"}}),
            _ => return None,
        }))
    }

    /// Returns an object for each of `names` in `cluster`, or in every cluster if that is `*`.
    fn objects_named(&self, cluster: &str, query: &str, names: &[String]) -> Vec<Value> {
        let clusters = self.clusters(cluster, query);
        clusters.iter().flat_map(|cluster| names.iter().map(|name| object(cluster, name))).collect()
    }

    fn clusters(&self, cluster: &str, query: &str) -> Vec<String> {
        match cluster {
            _ if query.contains("limit=1") => Vec::new(),
            "*" => (0..self.workspaces).map(|index| format!("w{index}")).chain(["provider".into()]).collect(),
            _ => vec![cluster.to_owned()],
        }
    }
}

fn object(cluster: &str, name: &str) -> Value {
    let annotations = json!({"kcp.io/cluster": cluster, "kcp.io/path": format!("root:{cluster}")});
    json!({"metadata": {"name": name, "resourceVersion": "1", "creationTimestamp": "1", "annotations": annotations}})
}

fn json_body(value: &Value) -> Body {
    Full::new(Bytes::from(value.to_string())).boxed_unsync()
}

fn streamed(pieces: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece)))).boxed_unsync()
}
