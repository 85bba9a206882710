//! An in-memory kcp with separate revision counters for provider and consumer, and proxy instances in front of it.

use std::{path::Path, sync::Arc};

use serde_json::{Value, json};

use super::expected::Config;
use crate::pipeline::tests::{
    store::{Reply, Store},
    to_response,
};
use crate::{
    api::{Request, Response},
    auth::Authenticator,
    config::{self, Overrides},
    pipeline::{Generation, Pipeline},
    workspace::Backends,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// A replica in the config.
    Workspace,
    Virtual,
    VirtualWithoutHistory,
}

#[derive(Clone)]
pub struct Kcp {
    kind: Source,
    /// Whether the consumer serves widgets itself.
    has_own_type: bool,
    /// Stores the provider's widgets.
    pub source: Store,
    /// Stores all other objects.
    pub shard: Store,
}

impl Kcp {
    pub fn new(kind: Source, has_own_type: bool) -> Self {
        // Start at 92, so that versions soon pass 99 and any comparison of them as strings fails.
        let kcp =
            Self { kind, has_own_type, source: Store::starting_at(92), shard: Store::starting_at(5_000) };
        kcp.source.state().has_no_history = kind == Source::VirtualWithoutHistory;
        for cluster in ["provider", "consumer"] {
            let cluster_object =
                json!({"metadata": {"annotations": {"kcp.io/path": format!("root:{cluster}")}}});
            kcp.shard.write(cluster, "logicalclusters", "/cluster", Some(cluster_object));
        }
        if kind != Source::Workspace {
            let bound = [json!({"group": "example.io", "resource": "widgets"})];
            let status =
                json!({"phase": "Bound", "apiExportClusterName": "provider", "boundResources": bound});
            let binding = json!({"spec": {"reference": {"export": {"name": "catalog"}}}, "status": status});
            kcp.shard.write("consumer", "apibindings", "/catalog", Some(binding));
            let resources = [json!({"group": "example.io", "name": "widgets", "storage": {"virtual": {}}})];
            kcp.shard.write(
                "provider",
                "apiexports",
                "/catalog",
                Some(json!({"spec": {"resources": resources}})),
            );
        }
        kcp
    }

    pub fn write_widget(&self, is_own: bool, at: &str, widget: Option<Value>) {
        let (store, cluster) = if is_own { (&self.shard, "consumer") } else { (&self.source, self.home()) };
        store.write(cluster, "widgets", at, widget);
    }

    pub fn instance(&self, indexed: bool, cached: bool, replicas: &Config) -> Arc<Pipeline> {
        static BASE: std::sync::LazyLock<config::Config> = std::sync::LazyLock::new(|| {
            // Turn off the random relist delay, so that a seed always gives the same history.
            let text = "{upstream: {kubeconfig: none}, limits: {relistSpreadSeconds: 0}}";
            let loaded = config::read(Path::new("model.yaml"), text.as_bytes(), &Overrides::default());
            assert!(loaded.report.is_clean(), "{}", loaded.report);
            loaded.config
        });
        let mut config = BASE.clone();
        if self.kind == Source::Workspace {
            config.replicas = serde_json::from_value(replicas.specs(cached)).unwrap();
        }
        let kcp = self.clone();
        let backends = Backends::in_memory(Arc::new(move |request| kcp.respond(&request, indexed)));
        Pipeline::new(Generation::new(config, backends, Authenticator::default(), None).unwrap())
    }

    fn home(&self) -> &'static str {
        if self.kind == Source::Workspace { "provider" } else { "consumer" }
    }

    fn respond(&self, request: &Request, wildcard_is_open: bool) -> Response {
        let target = request.uri().to_string();
        let rest = target.strip_prefix("/clusters/").unwrap().trim_start_matches("root:");
        let (cluster, path) = rest.split_at(rest.find('/').unwrap());
        let reply = match path {
            _ if cluster == "*" && !wildcard_is_open => Reply::Json(403, json!({})),
            _ if path.ends_with("/selfsubjectaccessreviews") => {
                Reply::Json(201, json!({"status": {"allowed": true}}))
            }
            _ if !path.starts_with("/apis/example.io") => self.shard.respond(cluster, path),
            _ if cluster != self.home() && !self.has_own_type => Reply::Json(404, json!({})),
            "/apis/example.io" => Reply::Json(200, json!({"versions": [{"version": "v1"}]})),
            "/apis/example.io/v1" => Reply::Json(
                200,
                json!({"resources": [{"name": "widgets", "kind": "Widget", "namespaced": true}]}),
            ),
            _ if cluster != self.home() => self.shard.respond(cluster, path),
            _ => self.source.respond(cluster, path),
        };
        to_response(reply)
    }
}
