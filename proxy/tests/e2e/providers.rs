//! A provider's controller behind the proxy, on real kcp.

use std::collections::BTreeMap;

use crate::{
    eventually,
    harness::{
        fake::{BINDINGS, SLICES},
        scene::{READ, Upstreams, unique},
        space::{EXPORTS, LOGICAL_CLUSTER, Space},
        *,
    },
};

const SHARDS: &str = "/apis/core.kcp.io/v1alpha1/shards";
const TYPES: &str = "/apis/tenancy.kcp.io/v1alpha1/workspacetypes";

struct Fixture {
    upstreams: Upstreams,
    provider: Space,
    proxy: Proxy,
    /// The provider's controller, which has no rights in any consumer.
    controller: Client,
}

impl Fixture {
    async fn new(topology: Topology) -> Self {
        let upstreams = Upstreams::shared(topology).await;
        let provider = upstreams.workspace("root", "provider").await;
        provider.export(&[]).await;
        let resources = ["apiexportendpointslices", "apiexports", "apiexports/content"];
        provider
            .grant(
                "alice",
                None,
                json!({"apiGroups": ["apis.kcp.io"], "resources": resources, "verbs": READ}),
            )
            .await;
        let proxy = upstreams.setup(json!({})).await.start().await;
        let controller = proxy.client().at(&provider.path).user("alice");
        Self { upstreams, provider, proxy, controller }
    }

    /// Returns a client for a published endpoint URL, as a controller would. Panics if the URL bypasses the proxy.
    fn dial(&self, endpoint: &Value) -> Client {
        let url = endpoint["url"].as_str().unwrap();
        let path = url.strip_prefix(&format!("https://127.0.0.1:{}", self.proxy.setup.port)).expect(url);
        self.controller.prefixed(&format!("{path}/clusters/*"))
    }

    /// The path on each consumer's binding, by cluster name.
    async fn consumers(&self, endpoints: &Value) -> BTreeMap<String, Option<String>> {
        let mut consumers = BTreeMap::new();
        for endpoint in endpoints.as_array().unwrap() {
            let reply = self.dial(endpoint).get(BINDINGS).await;
            let items = if reply.code == 200 { reply.json()["items"].take() } else { Value::Null };
            consumers.extend(
                items
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|binding| (cluster(binding), path(binding).map(str::to_owned))),
            );
        }
        consumers
    }
}

fn cluster(object: &Value) -> String {
    object["metadata"]["annotations"]["kcp.io/cluster"].as_str().unwrap().to_owned()
}

pub async fn a_controller_sees_every_shards_consumers(topology: Topology) {
    let s = Fixture::new(topology).await;
    // Old releases make no slice, and fill the export's status instead.
    let spec = json!({"export": {"path": s.provider.path, "name": "catalog"}});
    let slice = json!({"apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIExportEndpointSlice", "metadata": {"name": "own"}, "spec": spec});
    s.provider.admin.create_soon(SLICES, slice).await;
    let mut slices = s.controller.watch(&format!("{SLICES}?watch=1&fieldSelector=metadata.name%3Down")).await;

    let mut expected = BTreeMap::new();
    for shard in ["root", s.upstreams.far_shard()] {
        let consumer = s.upstreams.workspace(shard, "consumer").await;
        consumer.bind(&s.provider).await;
        expected.insert(consumer.name, Some(consumer.path));
    }
    let endpoints = loop {
        let endpoints = slices.next().await["object"]["status"]["endpoints"].take();
        if endpoints.as_array().is_some_and(|endpoints| endpoints.len() == 2) {
            break endpoints;
        }
    };
    eventually!(s.consumers(&endpoints).await == expected);
    assert_has(
        &endpoints.to_string(),
        &format!("/shards/second/services/apiexport/{}/catalog", s.provider.name),
    );

    // Every way to read a slice gives the same URLs, and nothing else in it changes.
    let one = format!("{SLICES}/own");
    let mut direct = s.provider.admin.read(&one).await;
    assert_ne!(direct["status"]["endpoints"], endpoints);
    direct["status"]["endpoints"] = endpoints.clone();
    assert_eq!(s.controller.http1().read(&one).await, direct);
    let selected = format!("{SLICES}?fieldSelector=metadata.name%3Down&includeObject=Object");
    assert_eq!(s.controller.read(&selected).await["items"][0], direct);
    assert_eq!(s.controller.accept(TABLE).read(&selected).await["rows"][0]["object"], direct);
    let label = json!({"metadata": {"labels": {"a": "b"}}});
    assert_eq!(s.controller.user("admin").patch(&one, label).await["status"]["endpoints"], endpoints);

    let export = format!("{EXPORTS}/catalog");
    let listed = s.provider.admin.read(&export).await["status"]["virtualWorkspaces"].take();
    assert_eq!(listed.is_array(), !servers::has_cached_resources(), "only old releases fill this in");
    if listed.is_array() {
        assert_eq!(
            s.consumers(&s.controller.read(&export).await["status"]["virtualWorkspaces"]).await,
            expected
        );
    }
    let stranger = s.dial(&endpoints[0]).user("bob");
    stranger.get(BINDINGS).await.status(403);
}

pub async fn published_urls_start_with_their_shards(topology: Topology) {
    let s = Fixture::new(topology).await;
    let (admin, own) = (s.controller.user("admin"), format!("https://127.0.0.1:{}", s.proxy.setup.port));
    let (root, shard) = (admin.at("root"), s.upstreams.far_shard());
    let base = format!("{own}/shards/{shard}");
    let selected = format!("{SHARDS}?fieldSelector=metadata.name%3D{shard}&includeObject=Object");
    for object in [
        &root.read(&format!("{SHARDS}/{shard}")).await,
        &root.read(&selected).await["items"][0],
        &root.accept(TABLE).read(&selected).await["rows"][0]["object"],
        &root.watch(&format!("{selected}&watch=1")).await.next().await["object"],
    ] {
        assert_eq!(object["spec"]["virtualWorkspaceURL"], base);
        assert_lacks(&object["spec"]["baseURL"].to_string(), &own);
    }
    assert_has(&root.accept("application/yaml").get(&selected).await.text(), "kind: ShardList");

    // A WorkspaceType's controller picks its endpoint by that prefix, and can use it.
    let kind = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "WorkspaceType",
        "metadata": {"name": "own"}, "spec": {"initializer": true}});
    s.provider.admin.create_soon(TYPES, kind).await;
    let url = format!("{base}/services/initializingworkspaces/{}:own", s.provider.name);
    eventually!(admin.get(&format!("{TYPES}/own")).await.text().contains(&format!("{url:?}")));
    assert_lacks(&admin.read(&format!("{TYPES}/own")).await.to_string().replace(&own, ""), "https://");
    let initializing = s.dial(&json!({"url": url}));
    let clusters = "/apis/core.kcp.io/v1alpha1/logicalclusters";
    eventually!(initializing.user("masters").get(clusters).await.code == 200);
    initializing.user("bob").get(clusters).await.status(403);
}

pub async fn a_shard_written_back_keeps_its_url(topology: Topology) {
    let proxy = Upstreams::shared(topology).await.setup(json!({})).await.start().await;
    let (root, one) = (proxy.client().user("masters").at("root"), format!("{SHARDS}/root"));
    let read = root.read(&one).await;
    let shown = read["spec"]["virtualWorkspaceURL"].as_str().unwrap();
    assert_has(shown, "/shards/root");

    let writes = |url: &str| {
        let mut whole = read.clone();
        whole["spec"]["virtualWorkspaceURL"] = url.into();
        let yaml = "apiVersion: core.kcp.io/v1alpha1\nkind: Shard\nmetadata: {name: root}\nspec:\n";
        let operation = json!([{"op": "replace", "path": "/spec/virtualWorkspaceURL", "value": url}]);
        [
            ("PUT", "json", whole.to_string().replace('/', "\\/")),
            ("PATCH", "merge-patch+json", json!({"spec": {"virtualWorkspaceURL": url}}).to_string()),
            ("PATCH", "json-patch+json", operation.to_string()),
            ("PATCH", "apply-patch+yaml", format!("{yaml}  virtualWorkspaceURL: {url}\n")),
        ]
    };
    // Dry runs, since other scenarios share the Shard. Its generation shows whether the spec would change.
    let generation = read["metadata"]["generation"].as_u64().unwrap();
    for (url, expected) in [
        (shown, Some(generation)),
        ("https://127.0.0.1:1/moved", Some(generation + 1)),
        ("https://127.0.0.1:1/shards/root", None),
        (&shown.replace("/root", "/gone"), None),
    ] {
        for (method, media_type, body) in writes(url) {
            let force = if media_type.starts_with("apply") { "&force=true" } else { "" };
            let target = format!("{one}?dryRun=All&fieldManager=test{force}");
            let client = root.with("content-type", &format!("application/{media_type}"));
            let reply = client.try_send(method, &target, body.into_bytes()).await.unwrap();
            match expected {
                Some(expected) => assert_eq!(reply.ok()["metadata"]["generation"], expected, "{media_type}"),
                None => assert_has(&reply.status(422), "must not be stored"),
            }
        }
    }
    let repeated = format!(r#"{{"spec": {{}}, "spec": {{"virtualWorkspaceURL": "{shown}"}}}}"#);
    let patcher = root.with("content-type", "application/merge-patch+json");
    let reply = patcher.try_send("PATCH", &format!("{one}?dryRun=All"), repeated.into()).await.unwrap();
    assert_has(&reply.status(400), "repeats a key");
}

pub async fn paths_follow_the_life_of_a_workspace(topology: Topology) {
    let s = Fixture::new(topology).await;
    let (kcp, shard, child) = (&s.upstreams.kcp, s.upstreams.far_shard(), unique("tenant"));
    let first = s.upstreams.workspace(shard, "consumer").await;
    first.bind(&s.provider).await;
    let everyone = s
        .controller
        .prefixed(&format!("/shards/{shard}/services/apiexport/{}/catalog/clusters/*", s.provider.name));
    eventually!(everyone.get(BINDINGS).await.text().contains(&first.name));
    let mut watch = everyone.watch(&format!("{BINDINGS}?watch=1")).await;

    // A binding may pass unstamped at first, and never with a false path.
    let mut paths = BTreeMap::from([(first.name, first.path)]);
    let mut until = async |tenant: &Space, deleted: bool| {
        paths.insert(tenant.name.clone(), tenant.path.clone());
        loop {
            let event = watch.next().await;
            let (cluster, path) = (cluster(&event["object"]), path(&event["object"]));
            assert!(path.is_none_or(|path| path == paths[&cluster]), "{event}");
            if cluster == tenant.name && path.is_some() && (event["type"] == "DELETED") == deleted {
                return;
            }
        }
    };
    for _ in 0..2 {
        let tenant = Space::on(kcp, shard, "root", &child, "universal").await;
        tenant.bind(&s.provider).await;
        until(&tenant, false).await;
        let claim = json!({"metadata": {"annotations": {"kcp.io/path": s.provider.path}}});
        tenant.admin.patch(LOGICAL_CLUSTER, claim.clone()).await;
        // kcp refuses this if it learns of the first patch between its two phases of admission.
        eventually!(tenant.admin.send("PATCH", &format!("{BINDINGS}/catalog"), &claim).await.code == 200);
        tenant.delete().await;
        until(&tenant, true).await;
    }
}
