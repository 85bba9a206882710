//! Workspaces and plain clusters, set up without the proxy.

use serde_json::{Value, json};

use super::{
    Client,
    fake::BINDINGS,
    scene::unique,
    servers::{self, RBAC, Server},
};
use crate::eventually;

pub const WORKSPACES: &str = "/apis/tenancy.kcp.io/v1alpha1/workspaces";
pub const LOGICAL_CLUSTER: &str = "/apis/core.kcp.io/v1alpha1/logicalclusters/cluster";
pub const EXPORTS: &str = "/apis/apis.kcp.io/v1alpha1/apiexports";
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

pub struct Space {
    pub path: String,
    /// The logical cluster name, as in `kcp.io/cluster`.
    pub name: String,
    pub admin: Client,
}

impl Space {
    /// Creates a workspace on the shared kcp.
    pub async fn workspace(parent: &str, child: &str) -> Self {
        Self::on(servers::kcp().await, "root", parent, child, "universal").await
    }

    pub async fn on(kcp: &Server, shard: &str, parent: &str, child: &str, kind: &str) -> Self {
        let admin = kcp.client("admin");
        let spec = json!({"type": {"name": kind, "path": "root"}, "location": {"selector": {"matchLabels": {"name": shard}}}});
        let workspace = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": child}, "spec": spec});
        admin.at(parent).create_soon(WORKSPACES, workspace).await;
        let read = async || admin.at(parent).read(&format!("{WORKSPACES}/{child}")).await;
        eventually!(read().await["status"]["phase"] == "Ready");
        let path = format!("{parent}:{child}");
        Self {
            name: read().await["spec"]["cluster"].as_str().unwrap().to_owned(),
            admin: admin.at(&path),
            path,
        }
    }

    pub fn plain(server: &Server) -> Self {
        Self { path: "root:plain".into(), name: "root:plain".into(), admin: server.client("admin") }
    }

    pub async fn delete(&self) {
        let (parent, child) = self.path.rsplit_once(':').unwrap();
        let (parent, url) = (self.admin.at(parent), format!("{WORKSPACES}/{child}"));
        parent.delete(&url).await;
        eventually!(parent.get(&url).await.code == 404);
    }

    /// Makes the APIExport `catalog`, with these APIResourceSchemas.
    pub async fn export(&self, schemas: &[String]) {
        let spec = json!({"latestResourceSchemas": schemas});
        let export = json!({"apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIExport", "metadata": {"name": "catalog"}, "spec": spec});
        self.admin.create(EXPORTS, export).await;
    }

    /// Makes an APIResourceSchema, and returns its name.
    pub async fn add_schema(&self, group: &str, kind: &str, scope: &str) -> String {
        self.add_schema_with(group, kind, scope, json!({})).await
    }

    pub async fn add_schema_with(&self, group: &str, kind: &str, scope: &str, subresources: Value) -> String {
        let plural = kind.to_lowercase() + "s";
        let name = format!("r1.{plural}.{group}");
        let version = json!({"name": "v1", "served": true, "storage": true, "subresources": subresources, "schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let names = json!({"kind": kind, "listKind": format!("{kind}List"), "plural": plural, "singular": kind.to_lowercase()});
        let schema = json!({
            "apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIResourceSchema", "metadata": {"name": name},
            "spec": {"group": group, "scope": scope, "names": names, "versions": [version]},
        });
        self.admin.create("/apis/apis.kcp.io/v1alpha1/apiresourceschemas", schema).await;
        name
    }

    /// Binds to `provider`'s export `catalog` under that name, and returns as soon as it is Bound.
    pub async fn bind(&self, provider: &Self) {
        let binding = json!({
            "apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIBinding", "metadata": {"name": "catalog"},
            "spec": {"reference": {"export": {"path": provider.path, "name": "catalog"}}},
        });
        self.admin.create_soon(BINDINGS, binding).await;
        eventually!(self.admin.read(&format!("{BINDINGS}/catalog")).await["status"]["phase"] == "Bound");
    }

    pub async fn unbind(&self) {
        let url = format!("{BINDINGS}/catalog");
        self.admin.delete(&url).await;
        eventually!(self.admin.get(&url).await.code == 404);
    }

    pub async fn add_namespace(&self, name: &str) {
        self.admin.create("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
    }

    pub async fn remove_namespace(&self, name: &str) {
        remove_namespace(&self.admin, name).await;
    }

    /// Grants `user` workspace access, and `rule` in `namespace` or cluster-wide. Returns the binding's URL at once.
    pub async fn grant_to(&self, user: &str, namespace: Option<&str>, rule: Value) -> String {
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
        bind(namespace.map_or(everywhere, |name| format!("{RBAC}/namespaces/{name}/rolebindings")), &rule)
            .await
    }

    /// Like `grant_to`, but waits until the grant is in effect. The user must have a static token.
    pub async fn grant(&self, user: &str, namespace: Option<&str>, rule: Value) -> String {
        let binding = self.grant_to(user, namespace, rule.clone()).await;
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

    /// Reassigns the ClusterRoleBindings of `like` to `user`, who has no static token.
    pub async fn bind_roles_of(&self, like: &str, user: &str) {
        let bindings = format!("{RBAC}/clusterrolebindings");
        for binding in self.admin.read(&bindings).await["items"].as_array().unwrap() {
            if binding["subjects"][0]["name"] == like {
                let subjects = json!({"subjects": [{"kind": "User", "name": user}]});
                self.admin.patch(&format!("{bindings}/{}", super::name(binding)), subjects).await;
            }
        }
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
        self.admin.create(CRDS, crd).await;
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

/// Deletes a namespace and clears its finalizers, since the plain cluster has no namespace controller.
pub async fn remove_namespace(client: &Client, name: &str) {
    let url = format!("/api/v1/namespaces/{name}");
    client.delete(&url).await;
    let finalized = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}, "spec": {"finalizers": []}});
    eventually!({
        client.send("PUT", &format!("{url}/finalize"), &finalized).await;
        client.get(&url).await.code == 404
    });
}
