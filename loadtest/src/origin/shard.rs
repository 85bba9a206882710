//! What the fake kcp adds for proxies that index its shard: a Shard, and a Workspace and a LogicalCluster for each consumer.

use bytes::Bytes;
use http::{HeaderMap, header};
use serde_json::{Value, json};

use crate::objects::{self, FIRST_REVISION};

pub struct Shard {
    pub url: String,
    pub workspaces: usize,
}

pub enum Answer {
    Object(Value),
    /// The start of a watch, which then stays open.
    Events(Vec<Bytes>),
}

impl Shard {
    /// A caller's request has to name its user and hold no token, and a proxy's own has to hold one. So a proxy that
    /// skipped the authentication would fail the run.
    pub fn accepts(path: &str, headers: &HeaderMap) -> bool {
        let is_callers = path.ends_with("/one");
        headers.contains_key("x-remote-user") == is_callers
            && headers.contains_key(header::AUTHORIZATION) != is_callers
    }

    pub fn respond(&self, path: &str, query: &str) -> Option<Answer> {
        // kcp-front-proxy appends an export's identity to a resource's name.
        let mut segments = path.rsplit('/').map(|segment| segment.split(':').next().unwrap_or_default());
        let (version, kind) = match (segments.next()?, segments.next()?) {
            (name, "workspaces") => {
                return Some(Answer::Object(self.workspace(name.strip_prefix('w')?.parse().ok()?)));
            }
            ("shards", _) => ("core.kcp.io/v1alpha1", "Shard"),
            ("logicalclusters", _) => ("core.kcp.io/v1alpha1", "LogicalCluster"),
            ("workspaces", _) => ("tenancy.kcp.io/v1alpha1", "Workspace"),
            _ => return None,
        };
        let mut metadata = json!({"resourceVersion": FIRST_REVISION.to_string()});
        if !query.contains("watch=") {
            let items = if query.split('&').any(|it| it == "limit=1") { Vec::new() } else { self.all(kind) };
            return Some(Answer::Object(
                json!({"apiVersion": version, "kind": format!("{kind}List"), "metadata": metadata, "items": items}),
            ));
        }
        if !query.contains("sendInitialEvents") {
            return Some(Answer::Events(Vec::new()));
        }
        metadata["annotations"] = json!({"k8s.io/initial-events-end": "true"});
        let end = ("BOOKMARK", json!({"apiVersion": version, "kind": kind, "metadata": metadata}));
        let events = self.all(kind).into_iter().map(|object| ("ADDED", object)).chain([end]);
        Some(Answer::Events(
            events
                .map(|(kind, object)| format!("{}\n", json!({"type": kind, "object": object})).into())
                .collect(),
        ))
    }

    fn all(&self, kind: &str) -> Vec<Value> {
        let indexes = 0..self.workspaces;
        match kind {
            "Shard" => {
                vec![object("core.kcp.io/v1alpha1", kind, "root", "root", json!({"baseURL": self.url}))]
            }
            "Workspace" => indexes.map(|index| self.workspace(index)).collect(),
            _ => {
                let clusters = indexes.map(cluster_name).chain(["root".into()]);
                clusters
                    .map(|name| object("core.kcp.io/v1alpha1", kind, &name, "cluster", json!({})))
                    .collect()
            }
        }
    }

    fn workspace(&self, index: usize) -> Value {
        let url = format!("{}/clusters/root:w{index}", self.url);
        let spec = json!({"cluster": cluster_name(index), "URL": url, "type": {"name": "universal", "path": "root"}});
        object("tenancy.kcp.io/v1alpha1", "Workspace", "root", &format!("w{index}"), spec)
    }
}

/// As long as kcp's.
fn cluster_name(index: usize) -> String {
    format!("c{index:015}")
}

/// Smaller than kcp's objects, which also have owners, conditions and `managedFields`. That favours kcp-front-proxy, which keeps them.
fn object(version: &str, kind: &str, cluster: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({
        "name": name, "uid": objects::uid(&mut fastrand::Rng::new()), "resourceVersion": "1", "creationTimestamp": "2026-01-01T00:00:00Z",
        "labels": {"tenancy.kcp.io/phase": "Ready"},
        "annotations": {"kcp.io/cluster": cluster, "internal.tenancy.kcp.io/type": "root:universal"},
    });
    json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec, "status": {"phase": "Ready"}})
}
