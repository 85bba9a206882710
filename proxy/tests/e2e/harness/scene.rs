//! A provider, a consumer and a proxy on real servers, apart from every other scenario's.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::{
    Client, Proxy,
    proxy::{Kubectl, Setup},
    servers::{self, RBAC, Server},
};
use crate::eventually;

pub const WORKSPACES: &str = "/apis/tenancy.kcp.io/v1alpha1/workspaces";
pub const LOGICAL_CLUSTER: &str = "/apis/core.kcp.io/v1alpha1/logicalclusters/cluster";
pub const READ: &[&str] = &["get", "list", "watch"];

/// One kcp shard has one revision counter, so only the mixed ones tell the two histories apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topology {
    Kcp,
    PlainSource,
    PlainConsumer,
}

pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(100);
    format!("{prefix}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A workspace or the plain cluster, reached without the proxy.
pub struct Space {
    pub path: String,
    /// What `kcp.io/cluster` says.
    pub name: String,
    pub admin: Client,
}

impl Space {
    pub async fn workspace(parent: &str, child: &str) -> Self {
        let admin = servers::kcp().await.client("admin");
        let spec = json!({"type": {"name": "universal", "path": "root"}});
        let workspace = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": child}, "spec": spec});
        admin.at(parent).create(WORKSPACES, workspace).await;
        let read = async || admin.at(parent).read(&format!("{WORKSPACES}/{child}")).await;
        eventually!(read().await["status"]["phase"] == "Ready");
        let path = format!("{parent}:{child}");
        Self {
            name: read().await["spec"]["cluster"].as_str().unwrap().to_owned(),
            admin: admin.at(&path),
            path,
        }
    }

    async fn new(plain: bool, prefix: &str) -> Self {
        if !plain {
            return Self::workspace("root", &unique(prefix)).await;
        }
        Self {
            path: "root:plain".into(),
            name: "root:plain".into(),
            admin: servers::plain().await.client("admin"),
        }
    }

    pub async fn add_namespace(&self, name: &str) {
        self.admin.create("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
    }

    pub async fn remove_namespace(&self, name: &str) {
        remove_namespace(&self.admin, name).await;
    }

    /// Lets `user` in, and grants `rule` in `namespace` or everywhere. Returns the binding's URL once it works.
    pub async fn grant(&self, user: &str, namespace: Option<&str>, rule: Value) -> String {
        let bind = async |collection: String, rule: &Value| {
            let name = unique("grant");
            self.admin
                .create(&format!("{RBAC}/clusterroles"), json!({"metadata": {"name": name}, "rules": [rule]}))
                .await;
            let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name});
            self.admin.create(&collection, json!({"metadata": {"name": name}, "roleRef": role, "subjects": [{"kind": "User", "name": user}]})).await;
            format!("{collection}/{name}")
        };
        let everywhere = format!("{RBAC}/clusterrolebindings");
        bind(everywhere.clone(), &json!({"nonResourceURLs": ["/"], "verbs": ["access"]})).await;
        let binding = bind(
            namespace.map_or(everywhere, |name| format!("{RBAC}/namespaces/{name}/rolebindings")),
            &rule,
        )
        .await;

        let attributes = json!({
            "verb": rule["verbs"][0], "group": rule["apiGroups"][0], "resource": rule["resources"][0],
            "name": rule["resourceNames"][0], "namespace": namespace,
        });
        let review = json!({"spec": {"resourceAttributes": attributes}});
        let (user, reviews) =
            (self.admin.user(user), "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews");
        eventually!(user.send("POST", reviews, &review).await.json()["status"]["allowed"] == true);
        binding
    }

    /// Installs a type with two versions, and waits until discovery has it.
    pub async fn add_type(&self, group: &str, kind: &str, scope: &str) {
        let plural = kind.to_lowercase() + "s";
        let version = |name: &str| {
            let spec = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true,
                "properties": {"colour": {"type": "string", "description": "The paint that it wears."}}});
            let properties = json!({"spec": spec, "status": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            json!({
                "name": name, "served": true, "storage": name == "v1", "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "properties": properties}},
                "additionalPrinterColumns": [
                    {"name": "Colour", "type": "string", "jsonPath": ".spec.colour"},
                    {"name": "Size", "type": "integer", "jsonPath": ".spec.size", "priority": 1},
                ],
            })
        };
        // The plain cluster is shared, so short names and categories carry the group's id.
        let id = group.split('.').next().unwrap();
        let names = json!({"kind": kind, "plural": plural, "shortNames": [format!("{}{id}", &plural[..1])], "categories": [format!("all{id}")]});
        let crd = json!({
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": scope, "names": names, "versions": [version("v1"), version("v1beta1")]},
        });
        self.admin.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd).await;
        for version in ["v1", "v1beta1"] {
            eventually!(
                self.admin
                    .get(&format!("/apis/{group}/{version}"))
                    .await
                    .text()
                    .contains(&format!("\"{plural}\""))
            );
        }
    }
}

/// Empties the finalizers itself: the plain cluster has no namespace controller.
pub async fn remove_namespace(client: &Client, name: &str) {
    let url = format!("/api/v1/namespaces/{name}");
    client.delete(&url).await;
    let finalized = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}, "spec": {"finalizers": []}});
    eventually!({
        client.send("PUT", &format!("{url}/finalize"), &finalized).await;
        client.get(&url).await.code == 404
    });
}

/// A proxy setup whose identity is the user `vwproxy`, with no rights but those in `config/rbac.yaml`.
pub async fn setup(mut config: Value, with_plain: bool) -> Setup {
    config["upstream"] = json!({"kubeconfig": "kcp"});
    if with_plain {
        config["clusters"] = json!([{"path": "root:plain", "kubeconfig": "plain"}]);
    }
    let setup = Setup::new(config);
    let identity = |server: &Server, path| server.kubeconfig(path, json!({"token": "vwproxy-token"}));
    // Users' kubeconfigs usually end in a workspace, which the proxy has to drop.
    setup.write("kcp", identity(servers::kcp().await, "/clusters/root:elsewhere"));
    if with_plain {
        setup.write("plain", identity(servers::plain().await, ""));
    }
    setup
}

/// The provider has the widget `shown` in the namespace `both`, and `secret` in `hidden`, which the consumer lacks.
pub struct Scene {
    pub topology: Topology,
    pub provider: Space,
    pub consumer: Space,
    pub group: String,
    pub both: String,
    pub hidden: String,
    pub proxy: Proxy,
    /// The consumer through the proxy, as its admin.
    pub via: Client,
}

impl Scene {
    pub async fn new(topology: Topology) -> Self {
        let (provider, consumer) = tokio::join!(
            Space::new(topology == Topology::PlainSource, "provider"),
            Space::new(topology == Topology::PlainConsumer, "consumer"),
        );
        let (group, both, hidden) = (unique("g") + ".example.io", unique("both"), unique("hidden"));
        provider.add_type(&group, "Widget", "Namespaced").await;
        provider
            .grant("vwproxy", None, json!({"apiGroups": [group], "resources": ["*"], "verbs": READ}))
            .await;
        tokio::join!(
            provider.add_namespace(&both),
            provider.add_namespace(&hidden),
            consumer.add_namespace(&both)
        );

        let replica = json!({
            "name": "widgets", "group": group, "resource": "widgets",
            "source": {"workspace": provider.path}, "consumers": {"paths": [consumer.path]},
        });
        let proxy = setup(json!({"replicas": [replica]}), topology != Topology::Kcp).await.start().await;
        let via = proxy.client().at(&consumer.path).user("admin");
        let scene = Self { topology, provider, consumer, group, both, hidden, proxy, via };
        scene.add_widget(&scene.both, "shown", json!({})).await;
        scene.add_widget(&scene.hidden, "secret", json!({})).await;
        scene
    }

    /// The URL of the widgets in all namespaces.
    pub fn all(&self) -> String {
        format!("/apis/{}/v1/widgets", self.group)
    }

    pub fn within(&self, namespace: &str) -> String {
        format!("/apis/{}/v1/namespaces/{namespace}/widgets", self.group)
    }

    pub fn watch_from(&self, version: &str) -> String {
        format!("{}?watch=1&resourceVersion={version}", self.all())
    }

    pub async fn add_widget(&self, namespace: &str, name: &str, mut metadata: Value) {
        metadata["name"] = name.into();
        let spec = json!({"colour": format!("{name}-red"), "size": 7});
        let widget = json!({"apiVersion": format!("{}/v1", self.group), "kind": "Widget", "metadata": metadata, "spec": spec});
        self.provider.admin.create(&self.within(namespace), widget).await;
    }

    pub async fn paint(&self, namespace: &str, name: &str, colour: &str) {
        self.provider
            .admin
            .patch(&format!("{}/{name}", self.within(namespace)), json!({"spec": {"colour": colour}}))
            .await;
    }

    /// Restarts the proxy with more keys on its replica; null removes one.
    pub async fn reconfigure(&mut self, keys: Value) {
        let replica = self.proxy.setup.config["replicas"][0].as_object_mut().unwrap();
        replica.extend(keys.as_object().unwrap().clone());
        replica.retain(|_, value| !value.is_null());
        self.proxy.restart().await;
    }

    /// Another instance with the same config, and nothing else in common.
    pub async fn second_instance(&self) -> (Proxy, Client) {
        let proxy =
            setup(self.proxy.setup.config.clone(), self.topology != Topology::Kcp).await.start().await;
        let via = proxy.client().at(&self.consumer.path).user("admin");
        (proxy, via)
    }

    pub async fn kubectl(&self) -> Kubectl {
        self.proxy.kubectl(&self.consumer.path, "admin").await
    }
}
