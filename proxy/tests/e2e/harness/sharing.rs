//! A workspace with `config/shares/`, a proxy that serves its Shares, and providers that make them.

use serde_json::{Value, json};

use super::{
    Client, Proxy, condition,
    fake::BINDINGS,
    process::repository,
    scene::{Upstreams, unique},
    servers::RBAC,
    space::Space,
};
use crate::eventually;

pub const SHARES: &str = "/apis/sharing.vwproxy.io/v1alpha1/shares";

pub struct Sharing {
    pub upstreams: Upstreams,
    /// The workspace of the export.
    pub home: Space,
    /// The group in which providers have widgets.
    pub group: String,
    pub proxy: Proxy,
}

/// A workspace that may make Shares. It has the export `catalog`, and a widget in `default` that is named after it.
pub struct Provider {
    pub space: Space,
    pub widget: String,
    group: String,
}

impl Sharing {
    /// `config` has further top-level keys.
    pub async fn on(upstreams: Upstreams, mut config: Value) -> Self {
        let home = upstreams.workspace("root", "shares").await;
        for file in ["export.yaml", "rbac.yaml", "slice.yaml"] {
            let text = std::fs::read_to_string(repository().join("config/shares").join(file)).unwrap();
            for object in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
                let [version, kind] =
                    ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap().to_lowercase());
                home.admin.create_soon(&format!("/apis/{version}/{kind}s"), object).await;
            }
        }
        config["shares"]["workspace"] = home.path.clone().into();
        let proxy = upstreams.setup(config).await.start().await;
        Self { upstreams, home, group: unique("g") + ".example.io", proxy }
    }

    pub async fn provider(&self, shard: &str) -> Provider {
        self.set_up(self.upstreams.workspace(shard, "provider").await).await
    }

    pub async fn set_up(&self, space: Space) -> Provider {
        let provider = Provider { widget: format!("of-{}", space.name), group: self.group.clone(), space };
        let Provider { space, widget, group } = &provider;
        tokio::join!(
            bind(space, "shares", &self.home.path, "sharing.vwproxy.io"),
            space.export(&[]),
            space.add_type(group, "Widget", "Namespaced")
        );
        provider.add_widget("default", widget, json!({})).await;
        eventually!(space.admin.get(SHARES).await.code == 200);
        provider
    }

    /// A workspace that is bound to the `catalog` of each provider, under the provider's cluster name.
    pub async fn consumer(&self, shard: &str, providers: &[&Provider]) -> Space {
        let consumer = self.upstreams.workspace(shard, "consumer").await;
        for provider in providers {
            provider.bind_in(&consumer).await;
        }
        consumer
    }

    pub fn via(&self, workspace: &Space) -> Client {
        self.proxy.client().at(&workspace.path).user("admin")
    }

    pub fn widgets(&self) -> String {
        format!("/apis/{}/v1/widgets", self.group)
    }

    /// The names of the widgets that the workspace lists, or the response's code.
    pub async fn seen(&self, workspace: &Space) -> String {
        listed(&self.via(workspace), &self.widgets()).await
    }

    /// What `vwproxy why` prints.
    pub async fn why(&self, workspace: &Space, arguments: &str) -> String {
        let output =
            self.proxy.setup.run(&format!("why {} {arguments} --config proxy.json", workspace.path)).await;
        assert_eq!(
            output.code == 0,
            output.stdout.contains("Visible:"),
            "{}{}",
            output.stdout,
            output.stderr
        );
        output.stdout + &output.stderr
    }
}

impl Provider {
    pub async fn add_widget(&self, namespace: &str, name: &str, labels: Value) {
        let (metadata, spec) = (json!({"name": name, "labels": labels}), json!({"colour": "red", "size": 7}));
        let widget = json!({"apiVersion": format!("{}/v1", self.group), "kind": "Widget", "metadata": metadata, "spec": spec});
        self.space
            .admin
            .create_soon(&format!("/apis/{}/v1/namespaces/{namespace}/widgets", self.group), widget)
            .await;
    }

    pub async fn bind_in(&self, consumer: &Space) {
        bind(consumer, &self.space.name, &self.space.path, "catalog").await;
    }

    /// A Share of all widgets, with `keys` merged into its spec.
    pub fn manifest(&self, name: &str, keys: Value) -> Value {
        let mut spec = json!({"group": self.group, "resource": "widgets", "export": "catalog", "all": true});
        json_patch::merge(&mut spec, &keys);
        json!({"apiVersion": "sharing.vwproxy.io/v1alpha1", "kind": "Share", "metadata": {"name": name}, "spec": spec})
    }

    /// Makes the Share with all that it needs, in `namespace` or in all, and waits until it is ready.
    pub async fn publish(&self, name: &str, namespace: Option<&str>, keys: Value) {
        let share = self.manifest(name, keys);
        self.grant(&share, namespace).await;
        self.space.admin.create(SHARES, share).await;
        eventually!(self.condition(name, "Ready").await == "True Ready");
    }

    /// Returns the URL of the binding that lets the Share's user read.
    pub async fn grant(&self, share: &Value, namespace: Option<&str>) -> String {
        let (user, spec) = (format!("system:vwproxy:share:{}", super::name(share)), &share["spec"]);
        let impersonate = json!({"apiGroups": [""], "resources": ["users"], "resourceNames": [user], "verbs": ["impersonate"]});
        self.space.grant("vwproxy", None, impersonate).await;
        let read = json!({"apiGroups": [spec["group"]], "resources": [spec["resource"]], "verbs": ["list", "watch"]});
        self.space.grant_to(&user, namespace, read).await
    }

    pub async fn share(&self, name: &str) -> Value {
        self.space.admin.read(&format!("{SHARES}/{name}")).await
    }

    /// `<status> <reason>`, or nothing while the status is of an earlier generation.
    pub async fn condition(&self, name: &str, kind: &str) -> String {
        let share = self.share(name).await;
        let is_current = share["status"]["observedGeneration"] == share["metadata"]["generation"];
        if is_current { condition(&share["status"], kind) } else { String::new() }
    }

    pub async fn edit(&self, name: &str, keys: Value) {
        self.space.admin.patch(&format!("{SHARES}/{name}"), json!({"spec": keys})).await;
    }
}

pub async fn bind(workspace: &Space, name: &str, path: &str, export: &str) {
    bind_as(&workspace.admin, name, path, export).await;
}

pub async fn bind_as(client: &Client, name: &str, path: &str, export: &str) {
    let spec = json!({"reference": {"export": {"path": path, "name": export}}});
    let binding = json!({"apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIBinding", "metadata": {"name": name}, "spec": spec});
    client.create_soon(BINDINGS, binding).await;
    eventually!(client.read(&format!("{BINDINGS}/{name}")).await["status"]["phase"] == "Bound");
}

/// Binds a user to a ClusterRole that exists.
pub async fn give_role(workspace: &Space, user: &str, role: &str) {
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role});
    let binding = json!({"metadata": {"name": unique("role")}, "roleRef": role, "subjects": [{"kind": "User", "name": user}]});
    workspace.admin.create(&format!("{RBAC}/clusterrolebindings"), binding).await;
}

/// The names in a list, or the response's code.
pub async fn listed(client: &Client, url: &str) -> String {
    let reply = client.get(url).await;
    if reply.code == 200 { super::names(&reply.json()).join(" ") } else { reply.code.to_string() }
}
