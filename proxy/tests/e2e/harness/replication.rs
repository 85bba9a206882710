//! The scripted upstream as a kcp with CachedResources, imitating one of several releases.
//!
//! `provider` exports widgets as a virtual resource of `catalog`, through the slice `widgets`.

use serde_json::{Value, json};

use super::{
    Client, Proxy,
    fake::{Fake, ScriptedResponse, Seen, status},
    proxy::Setup,
    store::{Reply, Store},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    /// Needs the export's identity hash in the URL, and keeps no history.
    V29,
    /// Keeps no history, like 0.31.
    V30,
    V32,
    /// A release that has renamed CachedResource to ClusterCachedResource.
    Renamed,
}

pub struct Replication {
    pub fake: Fake,
    /// Stores the widgets.
    pub cache: Store,
    /// Stores the namespaces and kcp's own objects.
    pub shard: Store,
    release: Release,
}

impl Replication {
    /// The consumer has the namespace `both`, with the widget `shown`; `secret` is in `hidden`.
    pub async fn start(release: Release) -> Self {
        // Start at 96, so that versions soon pass 99, where kcp 0.29's string comparison goes wrong.
        let (fake, cache, shard) =
            (Fake::start("h2").await, Store::starting_at(96), Store::starting_at(5_000));
        cache.state().has_no_history = matches!(release, Release::V29 | Release::V30);
        let stores = (cache.clone(), shard.clone());
        fake.on("/", move |seen| respond(release, &stores.0, &stores.1, seen));
        let kcp = Self { fake, cache, shard, release };

        let (cached_resources, reference) = release.names();
        let spec = json!({"group": "example.io", "version": "v1", "resource": "widgets"});
        kcp.shard.write("provider", cached_resources, "/widgets", Some(json!({"spec": spec})));
        let storage = json!({"virtual": {"reference": {"kind": reference, "name": "widgets"}}});
        let resources = [json!({"group": "example.io", "name": "widgets", "storage": storage})];
        kcp.shard.write(
            "provider",
            "apiexports",
            "/catalog",
            Some(json!({"spec": {"resources": resources}})),
        );
        kcp.shard.write("root", "shards", "/root", Some(json!({"spec": {"baseURL": kcp.fake.server.url()}})));
        kcp.publish(&format!("{}/services/replication/provider/widgets", kcp.fake.server.url()));
        kcp.set_namespace("both", true);
        kcp.put("both/shown", json!({"shared": "yes"}));
        kcp.put("hidden/secret", json!({"shared": "yes"}));
        kcp
    }

    /// A proxy with these replicas, and alice in `root:consumer`.
    pub async fn proxy(&self, replicas: Value) -> (Proxy, Client) {
        let setup = Setup::new(json!({"upstream": {"kubeconfig": "kcp"}, "replicas": replicas}));
        setup.write("kcp", self.fake.server.kubeconfig("", json!({"token": "vwproxy-token"})));
        let proxy = setup.start().await;
        let via = proxy.client().at("root:consumer").user("alice");
        (proxy, via)
    }

    pub fn publish(&self, url: &str) {
        let (cached_resources, reference) = self.release.names();
        let slice =
            json!({"spec": {reference: {"name": "widgets"}}, "status": {"endpoints": [{"url": url}]}});
        self.shard.write("provider", &slices(cached_resources), "/widgets", Some(slice));
    }

    pub fn set_bound(&self, is_bound: bool) {
        let bound = [
            json!({"group": "example.io", "resource": "widgets", "schema": {"UID": "u", "identityHash": "abc"}}),
        ];
        let status = json!({"phase": "Bound", "apiExportClusterName": "provider", "boundResources": bound});
        let binding = json!({"spec": {"reference": {"export": {"name": "catalog"}}}, "status": status});
        self.shard.write("consumer", "apibindings", "/catalog", is_bound.then_some(binding));
    }

    pub fn set_namespace(&self, name: &str, exists: bool) {
        self.shard.write("consumer", "namespaces", &format!("/{name}"), exists.then(|| json!({})));
    }

    pub fn put(&self, at: &str, labels: Value) {
        let widget = json!({"apiVersion": "example.io/v1", "kind": "Widget", "metadata": {"labels": labels}});
        self.cache.write("provider", "widgets", at, Some(widget));
    }

    pub fn delete(&self, at: &str) {
        self.cache.write("provider", "widgets", at, None);
    }
}

impl Release {
    /// This release's resource name for CachedResources, and the field by which a slice refers to one.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Renamed => ("clustercachedresources", "clusterCachedResource"),
            _ => ("cachedresources", "cachedResource"),
        }
    }
}

fn slices(cached_resources: &str) -> String {
    cached_resources.replace("resources", "resourceendpointslices")
}

fn respond(release: Release, cache: &Store, shard: &Store, seen: &Seen) -> Option<ScriptedResponse> {
    let (service, rest) = seen.target.split_once("/clusters/")?;
    let (cluster, path) = rest.split_at(rest.find('/')?);
    let cluster = cluster.trim_start_matches("root:");
    let is_bound = matches!(shard.respond(cluster, "/api/v1/apibindings/catalog"), Reply::Json(200, _));
    if !service.is_empty() {
        let identity = if release == Release::V29 { ":abc" } else { "" };
        let is_open = service == format!("/services/replication/provider/widgets{identity}")
            && seen.headers["authorization"] == "Bearer vwproxy-token"
            && is_bound;
        return Some(if is_open {
            ScriptedResponse::Stored(cache.respond("provider", path))
        } else {
            ScriptedResponse::Json(403, status(403))
        });
    }
    let verbs = if release == Release::V29 { ["get", "list", "patch"] } else { ["get", "list", "watch"] };
    Some(ScriptedResponse::Json(
        200,
        match path {
            "/apis/cache.kcp.io" => json!({"versions": [{"version": "v1alpha1"}]}),
            "/apis/cache.kcp.io/v1alpha1" => json!({"resources": [{"name": slices(release.names().0)}]}),
            "/apis/example.io" if is_bound => json!({"versions": [{"version": "v1"}]}),
            "/apis/example.io/v1" if is_bound => {
                json!({"resources": [{"name": "widgets", "kind": "Widget", "namespaced": true, "verbs": verbs}]})
            }
            _ if path.starts_with("/apis/example.io/v1/") && is_bound => {
                return Some(ScriptedResponse::Stored(cache.respond("provider", path)));
            }
            _ if ["/namespaces", "/apis.kcp.io/", "/cache.kcp.io/", "/shards"]
                .iter()
                .any(|part| path.contains(part))
                && !path.contains("example.io") =>
            {
                return Some(ScriptedResponse::Stored(shard.respond(cluster, path)));
            }
            _ => return None,
        },
    ))
}
