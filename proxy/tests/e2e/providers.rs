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
        tenant.admin.patch(&format!("{BINDINGS}/catalog"), claim).await;
        tenant.delete().await;
        until(&tenant, true).await;
    }
}
