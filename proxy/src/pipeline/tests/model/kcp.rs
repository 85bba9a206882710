//! An in-memory kcp with separate revision counters for provider and consumer, and proxy instances in front of it.

use std::{path::Path, sync::Arc};

use serde_json::{Value, json};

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
    /// Stores the widgets.
    pub source: Store,
    /// Stores all other objects.
    pub shard: Store,
}

impl Kcp {
    pub fn new(kind: Source) -> Self {
        // Start at 92, so that versions soon pass 99 and any comparison of them as strings fails.
        let kcp = Self { kind, source: Store::starting_at(92), shard: Store::starting_at(5_000) };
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

    pub fn write_widget(&self, at: &str, widget: Option<Value>) {
        self.source.write(self.home(), "widgets", at, widget);
    }

    pub fn instance(&self, indexed: bool, cached: bool, has_selector: bool) -> Arc<Pipeline> {
        static CONFIGS: std::sync::LazyLock<[config::Config; 3]> = std::sync::LazyLock::new(|| {
            let replica = "name: widgets, group: example.io, resource: widgets, \
                source: {workspace: 'root:provider'}, consumers: {paths: ['root:consumer']}";
            // Turn off the random relist delay, so that a seed always gives the same history.
            let limits = "limits: {relistSpreadSeconds: 0}";
            [String::new(), format!("{{{replica}}}"), format!("{{{replica}, labelSelector: shared}}")].map(
                |replicas| {
                    let text =
                        format!("{{upstream: {{kubeconfig: none}}, replicas: [{replicas}], {limits}}}");
                    let loaded =
                        config::read(Path::new("model.yaml"), text.as_bytes(), &Overrides::default());
                    assert!(loaded.report.is_clean(), "{}", loaded.report);
                    loaded.config
                },
            )
        });
        let mut config =
            CONFIGS[if self.kind == Source::Workspace { 1 + usize::from(has_selector) } else { 0 }].clone();
        config.replicas.iter_mut().for_each(|replica| replica.cache = cached);
        let kcp = self.clone();
        let backends = Backends::in_memory(Arc::new(move |request| kcp.respond(&request, indexed)));
        Pipeline::new(Generation::new(config, backends, Authenticator::PassThrough, None).unwrap())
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
            _ if cluster != self.home() => Reply::Json(404, json!({})),
            "/apis/example.io" => Reply::Json(200, json!({"versions": [{"version": "v1"}]})),
            "/apis/example.io/v1" => Reply::Json(
                200,
                json!({"resources": [{"name": "widgets", "kind": "Widget", "namespaced": true}]}),
            ),
            _ => self.source.respond(cluster, path),
        };
        to_response(reply)
    }
}
