//! Path lookups that hang or fail, from the scripted upstream.

use crate::harness::{fake::*, *};

fn binding(cluster: &str, revision: u64) -> Value {
    let annotations = json!({"kcp.io/cluster": cluster, "kcp.io/path": "root:stored"});
    json!({"metadata": {"name": cluster, "resourceVersion": revision.to_string(), "annotations": annotations}})
}

fn path(object: &Value) -> Value {
    object["metadata"]["annotations"]["kcp.io/path"].clone()
}

pub async fn slow_paths_are_repaired() {
    let (fake, proxy, via) = Fake::scene(json!({})).await;
    fake.on("/clusters/slow/", |_| Some(ScriptedResponse::Silence));
    fake.list(
        BINDINGS,
        list(&[binding("slow", 1), binding("quick", 2), binding("quick", 3), binding("../x", 4)], 10),
    );
    let via = via.at("*");
    let paths: Value = via.read(BINDINGS).await["items"].as_array().unwrap().iter().map(path).collect();
    assert_eq!(paths, json!([null, "root:quick", "root:quick", null]));
    assert_eq!(fake.seen("/clusters/quick/").len(), 1, "lookups are shared");
    assert_has(&proxy.status().await["unverifiedWorkspaces"].to_string(), "slow");

    let mut watch = via.watch(&format!("{BINDINGS}?watch=1&allowWatchBookmarks=true")).await;
    let feed = fake.feed(BINDINGS).await;
    feed.send(event("ADDED", binding("slow", 11)) + &event("ADDED", binding("quick", 12))).await;
    assert_eq!(path(&watch.expect("ADDED slow").await), Value::Null);
    assert_eq!(path(&watch.expect("ADDED quick").await), "root:quick");
    fake.forget("/clusters/slow/");
    let repaired = watch.expect("MODIFIED slow").await;
    assert_eq!((path(&repaired), version(&repaired)), (json!("root:slow"), "11".into()));
    assert_eq!(version(&watch.next().await["object"]), "12", "a bookmark restores the position");
}

pub async fn hanging_lookups_do_not_add_up() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    fake.on("/logicalclusters", |_| Some(ScriptedResponse::Silence));
    // Each object fills a chunk. Waiting once per chunk would exceed both the server's and the test's timeout.
    let large = |index| {
        let mut binding = binding(&format!("slow{index}"), 1);
        binding["spec"] = "x".repeat(20_000).into();
        binding
    };
    fake.list(BINDINGS, list(&(0..100).map(large).collect::<Vec<_>>(), 10));
    assert_eq!(via.at("*").names(BINDINGS).await.len(), 100);
}

pub async fn too_many_to_repair_means_a_relist() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    for cluster in ["never", "later"] {
        fake.respond(&format!("/clusters/{cluster}/"), 403, status(403));
    }
    let mut watch = via.at("*").watch(&format!("{BINDINGS}?watch=1")).await;
    let feed = fake.feed(BINDINGS).await;
    for (cluster, size) in [("never", 5 << 20), ("later", 1)] {
        let mut binding = binding(cluster, 11);
        binding["spec"] = "x".repeat(size).into();
        feed.event("ADDED", binding).await;
        assert_eq!(path(&watch.expect(&format!("ADDED {cluster}")).await), Value::Null);
    }
    fake.forget("/clusters/later/");
    watch.expect_error(410).await;
}
