//! Workspaces, service accounts and servers for a front proxy's callers to reach.

use super::installation::Installation;
use crate::{
    eventually,
    harness::{
        fake::{Fake, ScriptedResponse, Seen},
        oidc::Issuer,
        pki::Ca,
        scene::unique,
        servers::RBAC,
        shards::Sharded,
        space::{Space, WORKSPACES},
        *,
    },
};

pub const WEBHOOK_TOKEN: &str = "known-to-the-webhook";

/// A workspace that every authenticated user may enter, and whose ConfigMaps they may list.
pub async fn open_workspace(shards: &Sharded, shard: &str, kind: &str) -> Space {
    let space = Space::on(&shards.front, shard, "root", &unique("open"), kind).await;
    let rules = json!([
        {"nonResourceURLs": ["/"], "verbs": ["access"]},
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list"]},
    ]);
    space
        .admin
        .create(&format!("{RBAC}/clusterroles"), json!({"metadata": {"name": "open"}, "rules": rules}))
        .await;
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "open"});
    let everyone = json!([{"kind": "Group", "name": "system:authenticated"}]);
    let binding = json!({"metadata": {"name": "open"}, "roleRef": role, "subjects": everyone});
    space.admin.create(&format!("{RBAC}/clusterrolebindings"), binding).await;
    eventually!(space.admin.user("bob").get("/api/v1/configmaps").await.code == 200);
    space
}

/// Creates a service account, and returns a token for it.
pub async fn service_account(space: &Space, name: &str) -> String {
    let accounts = "/api/v1/namespaces/default/serviceaccounts";
    space.admin.create_soon(accounts, json!({"metadata": {"name": name}})).await;
    let request = space.admin.create_soon(&format!("{accounts}/{name}/token"), json!({"spec": {}})).await;
    request["status"]["token"].as_str().unwrap().to_owned()
}

/// Creates a WorkspaceType whose workspaces trust `issuer`, and returns its name.
pub async fn type_with_issuer(shards: &Sharded, issuer: &Issuer) -> String {
    let (root, name, server) = (shards.front.client("admin").at("root"), unique("oidc"), &issuer.fake.server);
    let create = async |kind: &str, spec: Value| {
        let object = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        root.create(&format!("/apis/tenancy.kcp.io/v1alpha1/{}s", kind.to_lowercase()), object).await;
    };
    let jwt = json!({
        "issuer": {"url": server.url(), "audiences": ["kcp"], "certificateAuthority": server.ca},
        "claimMappings": {"username": {"claim": "sub", "prefix": "own:"}, "groups": {"claim": "groups", "prefix": ""}},
    });
    create("WorkspaceAuthenticationConfiguration", json!({"jwt": [jwt]})).await;
    create("WorkspaceType", json!({"authenticationConfigurations": [{"name": name}]})).await;
    name
}

/// Makes a child of `parent` that is a mount of `url`, and returns its path. No controller manages it.
pub async fn mount(parent: &Space, name: &str, url: &str) -> String {
    let reference = json!({"apiVersion": "mounts.example.io/v1", "kind": "Cluster", "name": name});
    let workspace = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": name}, "spec": {"mount": {"ref": reference}}});
    parent.admin.create(WORKSPACES, workspace).await;
    parent.admin.patch(&format!("{WORKSPACES}/{name}"), json!({"spec": {"URL": url}})).await;
    parent.admin.patch(&format!("{WORKSPACES}/{name}/status"), json!({"status": {"phase": "Ready"}})).await;
    format!("{}:{name}", parent.path)
}

/// Makes a child workspace Unavailable, as a provider does: by a condition that is false.
pub async fn make_unavailable(parent: &Space, name: &str) {
    let url = format!("{WORKSPACES}/{name}");
    let mut conditions =
        parent.admin.read(&url).await["status"]["conditions"].as_array().cloned().unwrap_or_default();
    conditions.push(json!({"type": "WorkspaceBackupReady", "status": "False", "severity": "Error", "lastTransitionTime": "2026-01-01T00:00:00Z"}));
    parent.admin.patch(&format!("{url}/status"), json!({"status": {"conditions": conditions}})).await;
    eventually!(parent.admin.read(&url).await["status"]["phase"] == "Unavailable");
}

/// A server that accepts the front proxy's certificate, and answers every request with `echo`.
pub async fn echo_server(relays: &Ca, ca: &Ca) -> Fake {
    let mut fake = Fake::start("h2").await;
    fake.clients.pem.clone_from(&relays.pem);
    fake.serve_as(ca, "127.0.0.1");
    fake.allow_streams(100);
    fake.on("", |seen| Some(echo(seen)));
    fake
}

/// A SelfSubjectReview whose user is the request's target, and each header that names a user or holds a token.
pub fn echo(seen: &Seen) -> ScriptedResponse {
    let mut got = json!({"target": seen.target});
    for name in seen.headers.keys().map(http::HeaderName::as_str) {
        if ["x-remote-", "x-caller", "authorization", "sec-websocket-protocol"]
            .iter()
            .any(|it| name.starts_with(it))
        {
            got[name] = seen.headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect();
        }
    }
    ScriptedResponse::Json(200, json!({"status": {"userInfo": got}}))
}

/// A token webhook that knows `WEBHOOK_TOKEN`.
pub async fn webhook() -> Fake {
    let fake = Fake::start("h2").await;
    fake.on("/authenticate", |seen| {
        let mut review: Value = serde_json::from_slice(&seen.body).unwrap();
        let user = json!({"username": "walter", "groups": ["hooked", "system:masters"], "extra": {"example.io/a b": ["1", "2"]}});
        review["status"] = json!({"authenticated": review["spec"]["token"] == WEBHOOK_TOKEN, "user": user});
        Some(ScriptedResponse::Json(200, review))
    });
    fake
}

impl Installation<'_> {
    /// A client with a certificate for a user in kcp's admin group.
    pub fn admin(&self, client: Client) -> Client {
        client.certified(&self.clients.user("admin", &["system:kcp:admin"]))
    }
}
