//! `kcp.io/path` on APIBindings, on real kcp.

use crate::{
    eventually,
    harness::{
        fake::BINDINGS,
        scene::{Upstreams, unique},
        space::{LOGICAL_CLUSTER, Space},
        *,
    },
};

struct Fixture {
    provider: Space,
    consumer: Space,
    proxy: Proxy,
    via: Client,
}

impl Fixture {
    async fn new() -> Self {
        let (provider, consumer) = (unique("provider"), unique("consumer"));
        let (provider, consumer) =
            tokio::join!(Space::workspace("root", &provider), Space::workspace("root", &consumer));
        provider.export(&[]).await;
        let proxy = Upstreams::shared(Topology::Kcp).await.setup(json!({})).await.start().await;
        let via = proxy.client().at(&consumer.path).user("admin");
        Self { provider, consumer, proxy, via }
    }

    fn binding(&self, name: &str, annotations: Value) -> Value {
        json!({
            "apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIBinding", "metadata": {"name": name, "annotations": annotations},
            "spec": {"reference": {"export": {"path": self.provider.path, "name": "catalog"}}},
        })
    }

    async fn bind(&self, client: &Client, name: &str, annotations: Value) -> Value {
        client.create_soon(BINDINGS, self.binding(name, annotations)).await
    }
}

/// The `kcp.io/path` of each object in a response, in any format.
fn paths(response: &Value) -> Vec<Option<&str>> {
    match response.get("rows").or(response.get("items")) {
        Some(entries) => entries.as_array().unwrap().iter().flat_map(paths).collect(),
        None => {
            vec![path(response.get("object").unwrap_or(response))]
        }
    }
}

#[track_caller]
fn assert_stamped(response: &Value, path: &str) {
    let paths = paths(response);
    assert!(
        !paths.is_empty() && paths.iter().all(|found| *found == Some(path)),
        "{paths:?} are not all {path}"
    );
}

pub async fn every_response_is_stamped() {
    let s = Fixture::new().await;
    let (path, one) = (&s.consumer.path, format!("{BINDINGS}/one"));
    assert_stamped(&s.bind(&s.via, "one", json!({})).await, path);

    let versions = s.via.read("/apis/apis.kcp.io").await["versions"].take();
    for version in versions.as_array().unwrap() {
        let url = BINDINGS.replace("v1alpha1", version["version"].as_str().unwrap());
        for via in [s.via.clone(), s.via.at(&s.consumer.name).with("user-agent", "curl/8")] {
            for (accept, list_accept) in [("*/*", "*/*"), (TABLE, TABLE), (METADATA, METADATA_LIST)] {
                assert_stamped(&via.accept(accept).read(&format!("{url}/one")).await, path);
                assert_stamped(&via.accept(list_accept).read(&format!("{url}:x/")).await, path);
                assert_stamped(
                    &via.accept(accept).watch(&format!("{url}?watch=1")).await.next().await["object"],
                    path,
                );
            }
        }
    }
    let protobuf = "application/vnd.kubernetes.protobuf";
    assert_stamped(
        &s.via
            .accept(&format!("{},{METADATA}", METADATA.replace("application/json", protobuf)))
            .read(&one)
            .await,
        path,
    );
    s.via.accept("application/yaml").get(&one).await.status(406);
    assert_eq!(
        s.via.accept(TABLE).read(&format!("{BINDINGS}?includeObject=None")).await["rows"][0]["object"],
        Value::Null
    );
    assert_eq!(
        s.via.get(&format!("{BINDINGS}/none")).await.json(),
        s.consumer.admin.get(&format!("{BINDINGS}/none")).await.json()
    );

    // Writes, and a dry run that claims to be in another workspace.
    assert_stamped(&s.via.patch(&one, json!({"metadata": {"labels": {"a": "b"}}})).await, path);
    let lying = s.binding("dry", json!({"kcp.io/cluster": s.provider.name}));
    assert_stamped(&s.via.create(&format!("{BINDINGS}?dryRun=All"), lying).await, path);

    // The server sends a bookmark just before a timeout. It names no workspace, and passes as it is.
    let from = version(&s.via.read(BINDINGS).await);
    let url = format!("{BINDINGS}?watch=1&allowWatchBookmarks=true&timeoutSeconds=5&resourceVersion={from}");
    for accept in ["*/*", TABLE, METADATA] {
        let watch = s.via.accept(accept).watch(&url).await;
        s.via.patch(&one, json!({"metadata": {"labels": {"a": unique("b")}}})).await;
        let events = watch.rest().await;
        let bookmark = events.iter().find(|event| event["type"] == "BOOKMARK").expect("a bookmark");
        assert_eq!(paths(&bookmark["object"]), [None]);
    }

    // Nothing else changes: versions, paging and every other field are the server's.
    eventually!(s.via.read(&one).await["status"]["phase"] == "Bound");
    eventually!({
        let (proxied, mut direct) = (s.via.read(&one).await, s.consumer.admin.read(&one).await);
        direct["metadata"]["annotations"]["kcp.io/path"] = path.clone().into();
        proxied == direct
    });
    let page = s.via.read(&format!("{BINDINGS}?limit=1")).await;
    assert_stamped(
        &s.via
            .read(&format!("{BINDINGS}?limit=1&continue={}", page["metadata"]["continue"].as_str().unwrap()))
            .await,
        path,
    );

    // The server gzips above 128 KiB.
    let gzip = s.via.with("accept-encoding", "gzip");
    assert_stamped(&gzip.read(BINDINGS).await, path);
    s.via.patch(&one, json!({"metadata": {"annotations": {"large": "x".repeat(200_000)}}})).await;
    assert!(
        s.consumer
            .admin
            .with("accept-encoding", "gzip")
            .get(BINDINGS)
            .await
            .headers
            .contains_key("content-encoding")
    );
    for via in [&gzip, &s.via] {
        assert_stamped(&via.read(BINDINGS).await, path);
        assert_stamped(&via.read(&one).await, path);
    }
    assert_stamped(&s.via.delete(&format!("{BINDINGS}?labelSelector=a")).await, path);
}

pub async fn mixed_streams_are_stamped_per_object() {
    let s = Fixture::new().await;
    let child = Space::workspace(&s.consumer.path, "child").await;
    s.bind(&s.consumer.admin, "first", json!({})).await;
    let service = format!("/services/apiexport/{}/catalog/clusters", s.provider.name);
    let everyone = s.via.prefixed(&format!("{service}/%2A"));
    eventually!(everyone.get(BINDINGS).await.text().contains("first"));

    let mut watch = everyone.watch(&format!("{BINDINGS}?watch=1")).await;
    s.bind(&child.admin, "second", json!({})).await;
    loop {
        let binding = watch.next().await["object"].take();
        if name(&binding) == "second" {
            break assert_stamped(&binding, &child.path);
        }
        assert_stamped(&binding, &s.consumer.path);
    }
    for via in [everyone, s.via.prefixed(&format!("/clusters/root{service}/*"))] {
        let list = via.read(BINDINGS).await;
        let mut found = paths(&list);
        found.sort();
        assert_eq!(found, [Some(s.consumer.path.as_str()), Some(&child.path)]);
    }
    // kcp serves a single consumer's URL only once its binding is bound.
    let one = s.via.prefixed(&format!("{service}/{}", child.name));
    eventually!(one.get(BINDINGS).await.code == 200);
    assert_stamped(&one.read(BINDINGS).await, &child.path);

    let shard = s.via.at("*").user("masters").read(BINDINGS).await;
    let items = shard["items"].as_array().unwrap();
    for (cluster, path) in [("root", "root"), ("system:shard", "system:shard"), (&child.name, &child.path)] {
        let items: Vec<&Value> = items
            .iter()
            .filter(|item| item["metadata"]["annotations"]["kcp.io/cluster"] == cluster)
            .collect();
        assert_stamped(&json!({"items": items}), path);
    }
}

pub async fn false_paths_are_removed() {
    let s = Fixture::new().await;
    let claim = async |path: &str| {
        s.consumer
            .admin
            .patch(LOGICAL_CLUSTER, json!({"metadata": {"annotations": {"kcp.io/path": path}}}))
            .await
    };
    claim(&s.provider.path).await;
    // kcp copies the false path onto the binding.
    let one = format!("{BINDINGS}/one");
    s.bind(&s.consumer.admin, "one", json!({})).await;
    let refresh = json!({"metadata": {"annotations": {"kcp.io/path": s.provider.path}}});
    eventually!(
        paths(&s.consumer.admin.patch(&one, refresh.clone()).await) == [Some(s.provider.path.as_str())]
    );
    eventually!(s.consumer.admin.read(&one).await["status"]["phase"] == "Bound");

    assert_eq!(paths(&s.via.read(&one).await), [None]);
    assert_has(&s.proxy.status().await["unverifiedWorkspaces"].to_string(), "does not lead to it");
    let mut watch = s.via.watch(&format!("{BINDINGS}?watch=1&fieldSelector=metadata.name%3Done")).await;
    assert_eq!(paths(&watch.expect("ADDED one").await), [None]);

    claim(&s.consumer.path).await;
    while paths(&watch.expect("MODIFIED one").await) != [Some(s.consumer.path.as_str())] {}
    // A verified path stays in effect, and overrides the stored annotation.
    claim(&s.provider.path).await;
    assert_stamped(&s.via.patch(&one, refresh).await, &s.consumer.path);
}
