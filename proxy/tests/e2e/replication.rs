//! Tests that need a real kcp with CachedResources.

use crate::{
    eventually,
    harness::{
        fake::{Fake, ScriptedResponse},
        scene::{READ, Upstreams, unique},
        servers::Owned,
        space::Space,
        store::Store,
        *,
    },
};

const CACHE: &str = "/apis/cache.kcp.io/v1alpha1";

/// Creates a CachedResource for `provider`'s plans, and exports `kind` as a virtual resource backed by its slice.
async fn export_virtually(provider: &Space, group: &str, kind: &str, scope: &str) {
    let create = async |resource: &str, kind: &str, spec: Value| {
        let object = json!({"apiVersion": "cache.kcp.io/v1alpha1", "kind": kind, "metadata": {"name": "plans"}, "spec": spec});
        provider.admin.create_soon(&format!("{CACHE}/{resource}"), object).await
    };
    provider.add_type(group, "Plan", "Cluster").await;
    create(
        "cachedresources",
        "CachedResource",
        json!({"group": group, "version": "v1", "resource": "plans"}),
    )
    .await;
    let identity = async || {
        provider.admin.read(&format!("{CACHE}/cachedresources/plans")).await["status"]["identityHash"].take()
    };
    eventually!(identity().await.is_string());

    let schema = provider.add_schema(group, kind, scope).await;
    let reference =
        json!({"apiGroup": "cache.kcp.io", "kind": "CachedResourceEndpointSlice", "name": "plans"});
    let storage = json!({"virtual": {"identityHash": identity().await, "reference": reference}});
    let resources =
        [json!({"group": group, "name": kind.to_lowercase() + "s", "schema": schema, "storage": storage})];
    let export = json!({"apiVersion": "apis.kcp.io/v1alpha2", "kind": "APIExport", "metadata": {"name": "catalog"}, "spec": {"resources": resources}});
    provider.admin.create_soon("/apis/apis.kcp.io/v1alpha2/apiexports", export).await;
    let spec = json!({"cachedResource": {"name": "plans"}, "export": {"name": "catalog"}});
    create("cachedresourceendpointslices", "CachedResourceEndpointSlice", spec).await;
}

pub async fn a_slice_leads_to_the_replicas(mut s: Scene) {
    let (group, plans) = (s.group.clone(), format!("/apis/{}/v1/plans", s.group));
    let plan = |name: &str, labels: Value| json!({"apiVersion": format!("{group}/v1"), "kind": "Plan", "metadata": {"name": name, "labels": labels}});
    let provider = s.provider.admin.clone();
    export_virtually(&s.provider, &group, "Plan", "Cluster").await;
    provider.create(&plans, plan("small", json!({"shared": "yes"}))).await;
    provider.create(&plans, plan("private", json!({}))).await;
    s.consumer.bind(&s.provider).await;
    let near = s.upstreams.workspace("root", "near").await;
    near.bind(&s.provider).await;

    // Without a replica in the config, a cluster-scoped virtual resource passes unfiltered.
    eventually!(near.admin.get(&plans).await.text().matches("\"Plan\"").count() == 2);
    assert_eq!(s.via.at(&near.path).read(&plans).await["items"], near.admin.read(&plans).await["items"]);

    s.reconfigure(json!({
        "resource": "plans", "labelSelector": "shared",
        "source": {"endpointSlice": {"workspace": s.provider.path, "name": "plans"}},
        "consumers": {"paths": [s.consumer.path, near.path], "boundTo": {"workspace": s.provider.path, "export": "catalog"}},
    }))
    .await;
    let check = async || s.proxy.setup.run("check --config proxy.json").await;
    assert_has(&check().await.failed(), "resources: [apiexports/content], verbs: [get, list, watch]");
    assert_has(&s.proxy.status_table().await, "apiexports/content");
    s.provider
        .grant(
            "vwproxy",
            None,
            json!({"apiGroups": ["apis.kcp.io"], "resources": ["apiexports/content"], "verbs": READ}),
        )
        .await;
    eventually!(s.via.get(&plans).await.code == 200 && s.via.at(&near.path).get(&plans).await.code == 200);
    assert_has(&check().await.ok(), "in 2 workspaces");
    assert_eq!(s.kubectl().await.ok("get plans -o name").await, format!("plan.{group}/small\n"));
    s.via.get(&format!("{plans}/private")).await.status(404);
    assert_eq!(condition(&s.proxy.status().await["replicas"][0], "Degraded"), "");

    let listed = s.via.read(&plans).await;
    provider.create(&plans, plan("large", json!({"shared": "yes"}))).await;
    let mut watch = s.via.watch(&format!("{plans}?watch=1&resourceVersion={}", version(&listed))).await;
    watch.expect("ADDED large").await;
    let paged = s.kubectl().await.ok("get plans -o name --chunk-size=1").await;
    assert_eq!(paged, format!("plan.{group}/large\nplan.{group}/small\n"));
    provider.delete(&format!("{plans}/small")).await;
    watch.expect("DELETED small").await;
    s.consumer.unbind().await;
    assert_eq!(watch.rest().await.last().unwrap()["object"]["code"], 410);
}

/// kcp replicates no namespaced type, so the scripted upstream acts as kcp's replication virtual workspace.
pub async fn kcps_own_routing_is_filtered_in_place() {
    let (service, store) = (Fake::start("h2").await, Store::starting_at(10));
    for at in ["default/shown", "hidden/secret"] {
        store.write("any", "widgets", at, Some(json!({"apiVersion": "example.io/v1", "kind": "Widget"})));
    }
    service.on("/services/replication/", move |seen| {
        let path = &seen.target[seen.target.find("/apis/")?..];
        let entry = json!({"name": "widgets", "kind": "Widget", "namespaced": true, "verbs": READ});
        Some(match path.contains("widgets") {
            true => ScriptedResponse::Stored(store.respond("any", path)),
            false => ScriptedResponse::Json(
                200,
                json!({"kind": "APIResourceList", "apiVersion": "v1", "resources": [entry]}),
            ),
        })
    });
    let (files, pair) = (tempfile::TempDir::new().unwrap(), service.clients.user("shard", &[]));
    let file = |flag: &str, content: &str| {
        std::fs::write(files.path().join(flag), content).unwrap();
        format!("--{flag}={}", files.path().join(flag).display())
    };
    let kcp = Owned::kcp(&[
        format!("--shard-virtual-workspace-url={}", service.server.url()),
        file("shard-virtual-workspace-ca-file", &service.server.ca),
        file("shard-client-cert-file", &pair.certificate),
        file("shard-client-key-file", &pair.key),
    ])
    .await;
    let upstreams = Upstreams { topology: Topology::Kcp, kcp: kcp.server.clone(), plain: None };
    let (provider, consumer) =
        tokio::join!(upstreams.workspace("root", "provider"), upstreams.workspace("root", "consumer"));
    export_virtually(&provider, "example.io", "Widget", "Namespaced").await;

    let proxy = upstreams.setup(json!({})).await.start().await;
    let via = proxy.client().at(&consumer.path).user("admin");
    let first_answer = async {
        let mut reply;
        eventually!({
            reply = via.get(fake::WIDGETS).await;
            reply.code == 200
        });
        names(&reply.json())
    };
    assert_eq!(tokio::join!(first_answer, consumer.bind(&provider)).0, ["shown"]);
    assert_eq!(consumer.admin.names(fake::WIDGETS).await, ["secret", "shown"]);
    eventually!(version(&via.read(fake::WIDGETS).await).len() > 40);
    let mut watch = via.watch(&format!("{}?watch=1", fake::WIDGETS)).await;
    watch.expect("ADDED shown").await;
    consumer.add_namespace("hidden").await;
    watch.expect("ADDED secret").await;
}

pub async fn a_quiet_provider_outlasts_compaction() {
    let kcp = Owned::kcp(&["--etcd-compaction-interval=5s".into()]).await;
    let s = Scene::on(Upstreams { topology: Topology::Kcp, kcp: kcp.server.clone(), plain: None }).await;
    let listed = s.via.read(&s.all()).await;
    let mut watch = s.via.watch(&s.watch_from(&version(&listed))).await;
    let exact = format!("{}?resourceVersionMatch=Exact&resourceVersion={}", s.all(), version(&listed));
    eventually!({
        s.provider.add_namespace(&unique("noise")).await;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        s.via.get(&exact).await.code == 410
    });
    s.consumer.add_namespace(&s.hidden).await;
    watch.expect("ADDED secret").await;
}

pub async fn the_example_serves_plans() {
    let upstreams = Upstreams::shared(Topology::Kcp).await;
    let (provider, consumer) =
        tokio::join!(upstreams.workspace("root", "provider"), upstreams.workspace("root", "consumer"));
    let replica = json!({
        "name": "plans", "group": "cloud.example.com", "resource": "plans",
        "source": {"endpointSlice": {"workspace": provider.path, "name": "plans"}},
        "consumers": {"boundTo": {"workspace": provider.path, "export": "catalog"}},
    });
    let proxy = upstreams.setup(json!({"replicas": [replica]})).await.start().await;
    let kubectl = proxy.kubectl(&provider.path, "admin").await;
    let apply = async |name: &str, identity: &str| {
        let text =
            std::fs::read_to_string(process::repository().join("examples/replication").join(name)).unwrap();
        proxy.setup.write(name, text.replace("IDENTITY_HASH", identity));
        kubectl.ok(&format!("apply -f {}", proxy.setup.path(name).display())).await
    };
    apply("provider.yaml", "").await;
    kubectl.ok("wait cachedresource/plans --for=jsonpath={.status.identityHash} --timeout=80s").await;
    apply(
        "export.yaml",
        kubectl.ok("get cachedresource plans -o jsonpath={.status.identityHash}").await.trim(),
    )
    .await;

    let plans = "/apis/cloud.example.com/v1/plans";
    provider
        .admin
        .create_soon(
            plans,
            json!({"apiVersion": "cloud.example.com/v1", "kind": "Plan", "metadata": {"name": "small"}}),
        )
        .await;
    consumer.bind(&provider).await;
    let via = proxy.client().at(&consumer.path).user("admin");
    eventually!(via.get(&format!("{plans}/small")).await.text().contains("vwproxy/replica"));
}

pub async fn the_preset_validates_real_cached_resources(mut scene: Scene) {
    scene.set_policies(json!({"admission": {"presets": ["cached-resources"]}})).await;
    let url = "/apis/cache.kcp.io/v1alpha1/cachedresources";
    let cached = |group: &str, resource: &str| {
        let spec = json!({"group": group, "version": "v1", "resource": resource});
        json!({"apiVersion": "cache.kcp.io/v1alpha1", "kind": "CachedResource", "metadata": {"name": "c"}, "spec": spec})
    };
    // kcp validates a create itself, in the dry run.
    assert_has(
        &scene.via.send("POST", url, &cached("", "configmaps")).await.status(403),
        "must be cluster-scoped",
    );
    let unknown = scene.via.send("POST", url, &cached("not.yet", "things")).await;
    assert_has(unknown.headers["warning"].to_str().unwrap(), "things.not.yet is not known");
    unknown.ok();
    let changed = scene.via.send("PATCH", &format!("{url}/c"), &cached("", "configmaps")).await;
    assert_eq!(policies::causes(&changed), ["spec.resource"]);
}
