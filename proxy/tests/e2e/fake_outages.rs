//! Upstream faults, from the scripted upstream.

use std::time::Duration;

use crate::{
    eventually,
    harness::{fake::*, *},
};

const NEW_WIDGETS: &str = "/clusters/provider/apis/example.io/v1/namespaces/new/widgets";

async fn scene(limits: Value) -> (Fake, Proxy, Client) {
    let (fake, proxy, via) = Fake::scene(limits).await;
    fake.list(SOURCE, list(&[object("both", "old", 3), object("new", "new", 4)], 10));
    (fake, proxy, via)
}

/// Opens a watch and reads its initial events. Returns it with the source's end of the stream.
async fn watching(fake: &Fake, via: &Client) -> (client::Watch, Feed) {
    let mut watch = via.watch(&format!("{WIDGETS}?watch=1")).await;
    watch.expect("ADDED old").await;
    (watch, fake.feed(SOURCE).await)
}

pub async fn a_stale_tracker_fails_closed() {
    let (fake, proxy, via) = scene(json!({})).await;
    let (mut watch, _source) = watching(&fake, &via).await;
    fake.respond(NAMESPACES, 500, status(500));
    fake.feed(NAMESPACES).await.abort().await;
    eventually!(proxy.status().await["trackedWorkspaces"].to_string().contains("scripted failure"));
    assert_eq!(via.names(WIDGETS).await, ["old"], "a short outage is bridged");

    watch.expect_error(503).await;
    assert_has(&via.get(WIDGETS).await.status(503), "cannot list and watch namespaces");
    assert_eq!(via.at("root:other").names(WIDGETS).await, ["old"]);
    fake.forget(NAMESPACES);
    eventually!(via.get(WIDGETS).await.code == 200);
}

pub async fn a_stuck_namespace_watch_is_replaced() {
    let (fake, _proxy, via) = scene(json!({"resyncSeconds": 2})).await;
    fake.list(NEW_WIDGETS, list(&[object("new", "new", 4)], 10));
    let (mut watch, _source) = watching(&fake, &via).await;
    fake.feed(NAMESPACES).await.event("ERROR", status(410)).await;
    // The new namespace watch sends no event either, so only a list can find the namespace.
    let _silent = fake.feed(NAMESPACES).await;
    fake.list(NAMESPACES, list(&[object("", "both", 1), object("", "new", 501)], 501));
    watch.expect("ADDED new").await;

    // A namespace written through the proxy shows at once, without a watch event.
    fake.on(NAMESPACES, |seen| {
        (seen.method == "GET" && !seen.target.contains("watch="))
            .then(|| ScriptedResponse::Json(200, list(&[], 502)))
    });
    fake.respond("/namespaces/both", 200, json!({}));
    via.delete("/api/v1/namespaces/both").await;
    assert_eq!(via.names(WIDGETS).await, [""; 0]);
}

pub async fn a_broken_source_watch_is_resumed() {
    let (fake, _proxy, via) = scene(json!({})).await;
    let (mut watch, mut feed) = watching(&fake, &via).await;
    for (revision, fault) in (11..).zip(["reset", "cut", "end", "error", "429"]) {
        feed.event("MODIFIED", object("both", fault, revision)).await;
        watch.expect(&format!("MODIFIED {fault}")).await;
        match fault {
            "reset" => feed.abort().await,
            "cut" => drop((feed.send(r#"{"type":"MODIFIED","obj"#).await, feed)),
            "error" => feed.event("ERROR", status(500)).await,
            "429" => {
                fake.respond(
                    "watch=true&allowWatchBookmarks=true&resourceVersion=15",
                    429,
                    json!("Too many requests"),
                );
                drop(feed);
                eventually!(fake.seen("resourceVersion=15").len() > 1);
                fake.forget("watch=true&allowWatchBookmarks=true&resourceVersion=15");
            }
            _ => drop(feed),
        }
        feed = fake
            .feed(&format!("widgets?watch=true&allowWatchBookmarks=true&resourceVersion={revision}&"))
            .await;
    }
    feed.event("ERROR", status(410)).await;
    watch.expect_error(410).await;

    // Clients handle a 410 only as an event.
    let cursor = version(&via.read(WIDGETS).await);
    fake.respond(SOURCE, 410, status(410));
    via.watch(&format!("{WIDGETS}?watch=1&resourceVersion={cursor}")).await.expect_error(410).await;
}

pub async fn a_compacted_position_is_caught_up() {
    let (fake, _proxy, via) = scene(json!({})).await;
    let (mut watch, _frozen) = watching(&fake, &via).await;
    fake.list("widgets?limit=1", list(&[], 90));
    fake.respond(NEW_WIDGETS, 410, status(410));
    fake.list(
        "new/widgets?resourceVersion=90&resourceVersionMatch=Exact",
        list(&[object("new", "new", 4)], 90),
    );
    let namespaces = fake.feed(NAMESPACES).await;
    namespaces.event("ADDED", object("", "new", 501)).await;
    let short = fake.feed("resourceVersion=10&timeoutSeconds=4").await;
    short.event("BOOKMARK", object("", "", 90)).await;
    assert!(version(&watch.expect("ADDED new").await).starts_with("9000"));

    // Catching up replays events under the client's old view, which must not show what is hidden by now.
    drop(short);
    let renewed = fake.feed("resourceVersion=90&timeoutSeconds=300").await;
    renewed.event("ADDED", object("both", "later", 95)).await;
    watch.expect("ADDED later").await;
    fake.list("widgets?limit=1", list(&[], 99));
    fake.respond(NEW_WIDGETS, 410, status(410));
    namespaces.event("DELETED", object("", "new", 502)).await;
    let short = fake.feed("resourceVersion=95&timeoutSeconds=4").await;
    short.event("ADDED", object("new", "too-late", 96)).await;
    watch.expect_error(410).await;
}

pub async fn a_source_without_exact_lists_is_degraded() {
    for (code, answer) in [(200, list(&[object("new", "new", 4)], 95)), (422, status(422))] {
        let (fake, proxy, via) = scene(json!({})).await;
        let (mut watch, _source) = watching(&fake, &via).await;
        fake.respond(NEW_WIDGETS, code, answer);
        fake.feed(NAMESPACES).await.event("ADDED", object("", "new", 501)).await;
        watch.expect_error(410).await;
        assert_eq!(condition(&proxy.status().await["replicas"][0], "Degraded"), "True ExactListsUnsupported");
    }
}

pub async fn a_source_that_keeps_failing_ends_the_watch() {
    let (fake, _proxy, via) = scene(json!({})).await;
    let (mut watch, mut feed) = watching(&fake, &via).await;
    // Each watch opens well, and fails a little later with nothing delivered.
    let failing = async {
        loop {
            tokio::time::sleep(Duration::from_millis(1500)).await;
            feed.event("ERROR", status(500)).await;
            feed = fake.feed(SOURCE).await;
        }
    };
    tokio::select! {
        () = watch.expect_error(503) => {}
        never = failing => never,
    }
}

pub async fn discovery_survives_slow_and_failing_parts() {
    // The source is down at the start, so that only discovery requests can learn of the type.
    let fake = Fake::start("h2").await;
    fake.respond("/clusters/provider/apis/example.io", 502, status(502));
    let proxy = fake.setup(json!({})).start().await;
    eventually!(proxy.process.log().contains("its source is unavailable"));
    let via = proxy.client().at("root:consumer").user("alice");
    // The source's discovery requests together take longer than the proxy waits for them.
    fake.on("/clusters/provider/apis/example.io", |_| {
        Some(ScriptedResponse::Late(Duration::from_millis(1200)))
    });
    assert_eq!(via.read("/apis").await["groups"], json!([]));
    eventually!(via.read("/apis").await["groups"][0]["name"] == "example.io");

    // The proxy cannot tell whether this consumer serves the type itself.
    fake.respond("/clusters/other/apis/example.io", 503, status(503));
    let via = via.at("root:other");
    let groups = via.get("/apis").await;
    assert_eq!(groups.ok()["groups"], json!([]));
    assert_has(groups.headers["warning"].to_str().unwrap(), "cannot read discovery");
    via.get(WIDGETS).await.status(503);
}

pub async fn a_workspace_counts_only_while_it_exists() {
    for cluster in ["consumer", "provider"] {
        let (fake, _proxy, via) = scene(json!({})).await;
        let (mut watch, _source) = watching(&fake, &via).await;
        // Lists in a deleted workspace still return 200, so only the LogicalCluster shows the deletion.
        let existence = format!("/clusters/{cluster}/apis/core.kcp.io/v1alpha1/logicalclusters?");
        // The feed stays open, since a new list would find the LogicalCluster again.
        let feed = fake.feed(&existence).await;
        feed.event("DELETED", object("", "cluster", 501)).await;
        watch.expect_error(410).await;
        assert_has(&via.get(WIDGETS).await.status(503), &format!("root:{cluster} has been deleted"));
    }

    let (fake, _proxy, via) = scene(json!({})).await;
    fake.respond(NAMESPACES, 403, status(403));
    assert_has(&via.get(WIDGETS).await.status(503), "namespaces in workspace root:consumer");
    fake.respond("root:locked/apis/core.kcp.io", 403, status(403));
    assert_has(&via.at("root:locked").get(WIDGETS).await.status(503), "logicalclusters");
    let groups = via.at("root:locked").get("/apis").await;
    assert_eq!(groups.ok()["groups"], json!([]));
    assert_has(groups.headers["warning"].to_str().unwrap(), "logicalclusters");
    via.at("root:locked").read("/api").await;
    assert_eq!(via.at("root:other").names(WIDGETS).await, ["old"]);
}

pub async fn idle_trackers_are_dropped() {
    let (fake, proxy, via) = scene(json!({"workspaceIdleSeconds": 1, "trackedWorkspaces": 2})).await;
    assert!(fake.seen("/namespaces").is_empty(), "nothing is tracked before its first use");
    let (watch, _source) = watching(&fake, &via).await;
    let namespaces = fake.feed(NAMESPACES).await;
    for _ in 0..5 {
        via.read(WIDGETS).await;
    }
    assert_eq!(fake.seen(NAMESPACES).len(), 2, "one list and one watch serve every read");

    tokio::time::sleep(Duration::from_secs(2)).await;
    assert!(!namespaces.is_closed(), "an open watch is use");
    assert_has(&via.at("root:other").get(WIDGETS).await.status(503), "limits.trackedWorkspaces");
    drop(watch);
    eventually!(namespaces.is_closed() && proxy.status().await["trackedWorkspaces"] == json!([]));
    assert_eq!(via.at("root:other").names(WIDGETS).await, ["old"]);
}

pub async fn a_source_outage_spares_other_apis() {
    let (fake, proxy, via) = scene(json!({})).await;
    assert_has(&via.get("/apis/example.io/v1").await.text(), "widgets");
    fake.respond("/clusters/provider/", 502, json!(""));
    eventually!(via.get("/apis/example.io/v1").await.code == 503);
    assert_has(&via.get(WIDGETS).await.status(503), "replica \"widgets\": its source is unavailable");
    assert_eq!(via.read("/apis").await["groups"][0]["name"], "example.io");
    assert_eq!(proxy.status().await["replicas"][0]["conditions"][0]["reason"], "SourceUnavailable");

    fake.on("/clusters/provider/", |_| Some(ScriptedResponse::Silence));
    fake.on("root:plain/apis", |seen| {
        seen.target
            .ends_with("/apis")
            .then(|| ScriptedResponse::Json(200, json!({"kind": "APIGroupDiscoveryList", "items": []})))
    });
    assert_eq!(via.at("root:plain").read("/apis").await["items"][0]["versions"][0]["freshness"], "Stale");
    fake.respond("root:consumer/apis/example.io/v1", 200, json!({"resources": [{"name": "gadgets"}]}));
    let shared_version = via.get("/apis/example.io/v1").await;
    assert_has(&shared_version.ok().to_string(), "gadgets");
    assert_has(shared_version.headers["warning"].to_str().unwrap(), "unavailable");

    fake.forget("/clusters/provider/");
    eventually!(via.get(WIDGETS).await.code == 200);
}

pub async fn an_upstream_outage_is_explained() {
    let fake = Fake::start("h2").await;
    let setup = fake.setup(json!({}));
    setup.write(
        "kcp",
        servers::Server { port: process::free_port(), ca: fake.server.ca.clone() }.kubeconfig("", json!({})),
    );
    let proxy = setup.start().await;
    for path in ["/api", "/apis", WIDGETS, BINDINGS] {
        assert_has(&proxy.client().at("root:consumer").get(path).await.status(503), "cannot reach 127.0.0.1");
    }
    let kubectl = proxy.kubectl("root:consumer", "alice").await;
    assert_has(
        &kubectl.run("get --raw /api/v1/namespaces").await.failed(),
        "(ServiceUnavailable): vwproxy cannot reach",
    );
    assert_eq!((proxy.admin("/livez").await.0, proxy.admin("/readyz").await.0), (200, 503));
    assert_eq!(proxy.status().await["upstreams"][0]["reachable"], false);
}

pub async fn failed_reviews_keep_watches_open() {
    let (fake, _proxy, via) = scene(json!({"reviewSeconds": 1})).await;
    let (mut watch, feed) = watching(&fake, &via).await;
    let reviews = "selfsubjectaccessreviews";
    fake.respond(reviews, 500, status(500));
    eventually!(fake.seen(reviews).len() > 3);
    assert_has(&via.get(WIDGETS).await.status(503), "cannot check your access");
    feed.event("MODIFIED", object("both", "old", 11)).await;
    watch.expect("MODIFIED old").await;
    fake.respond(reviews, 401, status(401));
    watch.expect_error(401).await;
}
