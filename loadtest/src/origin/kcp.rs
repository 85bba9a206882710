//! As much of kcp as the proxies ask for. `root:<x>` is the cluster `<x>`; the consumers are `w0`, `w1` and so on.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{
        Mutex,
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

use crate::objects;

const FIRST_REVISION: u64 = 1_000_000;
/// A watch that is further behind than this is ended.
const EVENT_BUFFER: usize = 65_536;

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct Canned {
    /// The answer to each GET of one object.
    pub object: Bytes,
    workspaces: usize,
    revision: AtomicU64,
    events: broadcast::Sender<Bytes>,
    lists: Mutex<HashMap<usize, Vec<Bytes>>>,
}

impl Canned {
    pub(super) fn new(workspaces: usize) -> Self {
        Self {
            object: format!("{}\n", objects::widget("shown-0", 0)).into(),
            workspaces,
            revision: AtomicU64::new(FIRST_REVISION),
            events: broadcast::Sender::new(EVENT_BUFFER),
            lists: Mutex::default(),
        }
    }

    /// What a list with `labelSelector=count<count>` has.
    pub fn list(&self, count: usize) -> Vec<Bytes> {
        let mut lists = self.lists.lock().expect("no holder panics");
        lists.entry(count).or_insert_with(|| objects::list(count, FIRST_REVISION)).clone()
    }

    /// Of widgets and ConfigMaps.
    pub fn open_watches(&self) -> usize {
        self.events.receiver_count()
    }

    /// Sends an event to each of those watches.
    pub fn modify(&self, mark: &Value) {
        let mut object = objects::widget("shown-0", 0);
        object["metadata"]["resourceVersion"] = (self.revision.fetch_add(1, Relaxed) + 1).to_string().into();
        object["spec"]["mark"] = mark.clone();
        drop(self.events.send(format!("{}\n", json!({"type": "MODIFIED", "object": object})).into()));
    }

    pub(super) async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        let (head, content) = request.into_parts();
        drop(content.collect().await);
        let rest = head.uri.path().strip_prefix("/clusters/").and_then(|rest| rest.split_once('/'));
        let (cluster, path) = rest.unwrap_or_default();
        let body = self.body(cluster.trim_start_matches("root:"), path, head.uri.query().unwrap_or_default());
        let code = if body.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
        let mut response =
            Response::new(body.unwrap_or_else(|| whole(&json!({"kind": "Status", "code": 404}))));
        *response.status_mut() = code;
        let (headers, id) = (response.headers_mut(), objects::uid(&mut fastrand::Rng::new()));
        headers.insert("audit-id", id.try_into().expect("hex is ASCII"));
        headers.insert("cache-control", HeaderValue::from_static("no-cache, private"));
        headers.insert("content-type", HeaderValue::from_static("application/json"));
        response
    }

    fn body(&self, cluster: &str, path: &str, query: &str) -> Option<Body> {
        if path.ends_with("/one") {
            return Some(Full::new(self.object.clone()).boxed_unsync());
        }
        let (is_watch, last) = (query.contains("watch="), path.rsplit('/').next()?);
        let list = |items: Vec<Value>| json!({"items": items, "metadata": {"resourceVersion": FIRST_REVISION.to_string()}});
        Some(whole(&match last {
            "widgets" | "configmaps" if is_watch => {
                let next =
                    async |mut events: broadcast::Receiver<Bytes>| Some((events.recv().await.ok()?, events));
                return Some(streamed(stream::unfold(self.events.subscribe(), next)));
            }
            "widgets" | "configmaps" => {
                let count = query.strip_prefix("labelSelector=count").and_then(|count| count.parse().ok());
                return Some(streamed(stream::iter(self.list(count.unwrap_or(0)))));
            }
            _ if is_watch => {
                // kcp-front-proxy waits for the end of the initial Shards.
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
            "logicalclusters" => list(self.each(cluster, query, &["cluster".into()])),
            "namespaces" => list(self.each(cluster, query, &objects::shown_namespaces())),
            "apibindings" | "shards" => list(Vec::new()),
            "api" => json!({"kind": "APIVersions", "versions": ["v1"]}),
            "example.io" if cluster == "provider" => json!({"versions": [{"version": "v1"}]}),
            "v1" if cluster == "provider" => {
                json!({"resources": [{"name": "widgets", "kind": "Widget", "namespaced": true}]})
            }
            _ if path.contains("/apiexports/") => json!({"status": {"identityHash": "0"}}),
            _ => return None,
        }))
    }

    /// Objects of these names in one cluster, or in all.
    fn each(&self, cluster: &str, query: &str, names: &[String]) -> Vec<Value> {
        let clusters = match cluster {
            _ if query.contains("limit=1") => Vec::new(),
            "*" => (0..self.workspaces).map(|index| format!("w{index}")).chain(["provider".into()]).collect(),
            _ => vec![cluster.to_owned()],
        };
        clusters.iter().flat_map(|cluster| names.iter().map(|name| object(cluster, name))).collect()
    }
}

fn object(cluster: &str, name: &str) -> Value {
    let annotations = json!({"kcp.io/cluster": cluster, "kcp.io/path": format!("root:{cluster}")});
    json!({"metadata": {"name": name, "resourceVersion": "1", "annotations": annotations}})
}

fn whole(value: &Value) -> Body {
    Full::new(Bytes::from(value.to_string())).boxed_unsync()
}

fn streamed(pieces: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece)))).boxed_unsync()
}
