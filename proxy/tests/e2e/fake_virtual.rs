//! Namespaced virtual resources, which only kcp 0.29 replicates, from the scripted upstream. No proxy here has a config.

use std::time::Duration;

use crate::{
    clients::informers::{Informers, Kind},
    eventually,
    harness::{
        fake::{Fake, ScriptedResponse, WIDGETS, list, object, status},
        replication::{Release, Replication},
        websocket::WebSocketWatch,
        *,
    },
    watching::WATCH_LIST,
};

const GADGETS: &str = "/apis/other.io/v1/gadgets";

async fn bound(release: Release) -> (Replication, Proxy, Client) {
    let kcp = Replication::start(release).await;
    kcp.set_bound(true);
    let (proxy, via) = kcp.proxy(json!([])).await;
    (kcp, proxy, via)
}

fn resume(list: &Value) -> String {
    format!("{WIDGETS}?watch=1&resourceVersion={}", version(list))
}

async fn assert_hidden_looks_missing(via: &Client) {
    let get = async |at: &str| via.get(&format!("/apis/example.io/v1/namespaces/{at}")).await;
    assert_eq!(get("hidden/widgets/secret").await.status(404), get("both/widgets/secret").await.status(404));
    assert_eq!(names(&get("hidden/widgets").await.ok()), [""; 0]);
    assert_eq!(name(&get("both/widgets/shown").await.ok()), "shown");
}

pub async fn the_first_request_after_a_binding_is_filtered() {
    for release in [Release::V29, Release::V32] {
        for first in [
            WIDGETS,
            "/apis/example.io/v1/namespaces/hidden/widgets/secret",
            "/apis/example.io/v1/widgets?watch=1&timeoutSeconds=1",
        ] {
            let kcp = Replication::start(release).await;
            let (proxy, via) = kcp.proxy(json!([])).await;
            // The proxy is already watching APIBindings, and that watch never delivers the new one.
            kcp.fake.list(GADGETS, list(&[], 1));
            via.read(GADGETS).await;
            if !first.contains("watch") {
                via.get(first).await.status(404);
            }
            kcp.shard.state().lag = Duration::from_secs(3600);
            kcp.set_bound(true);

            let reply = via.get(first).await;
            assert_lacks(&reply.text(), "hidden");
            assert_eq!(reply.text().contains("shown"), !first.contains("secret"), "{}", reply.text());
            assert_hidden_looks_missing(&via).await;
            let listed = via.read(&format!("{WIDGETS}?limit=1")).await;
            assert_eq!(listed["items"][0]["metadata"]["annotations"], json!({"kcp.io/cluster": "consumer"}));
            WebSocketWatch::open(&via, &format!("{WIDGETS}?watch=1")).await.expect("ADDED shown").await;

            let reads = kcp.fake.seen("widgets");
            assert!(
                reads.iter().all(|seen| seen.headers["authorization"] == "Bearer alice-token"),
                "{reads:?}"
            );
            assert_has(&proxy.status_table().await, "widgets.example.io provider:catalog True");
        }
    }
}

pub async fn stored_types_pass_and_denied_callers_start_nothing() {
    let kcp = Replication::start(Release::V32).await;
    let (proxy, via) = kcp.proxy(json!([])).await;
    for code in [401, 403, 500] {
        kcp.fake.respond(GADGETS, code, status(code));
        kcp.fake.respond("selfsubjectaccessreviews", 401, status(401));
        assert_eq!(via.get(GADGETS).await.json(), status(code));
    }
    assert_eq!(proxy.status().await["trackedWorkspaces"], json!([]));

    let gadgets = json!({"metadata": {"continue": "x"}, "items": [object("hidden", "own", 7)]});
    kcp.fake.list(GADGETS, gadgets.clone());
    let mut lookups = Vec::new();
    for _ in 0..3 {
        assert_eq!(via.accept("application/cbor").read(&format!("{GADGETS}?limit=1")).await, gadgets);
        lookups.push(kcp.fake.seen("/").len() - kcp.fake.seen(GADGETS).len());
    }
    assert_eq!(lookups[1], lookups[2], "a type that has been cleared costs nothing more");
    assert_eq!(
        kcp.fake.seen("limit=1").iter().filter(|seen| seen.headers["accept"] == "application/cbor").count(),
        3
    );

    // An empty `storageVersions` does not make a type virtual. The APIExport decides.
    let stored = [json!({"group": "example.io", "name": "widgets", "storage": {"crd": {}}})];
    kcp.shard.write("provider", "apiexports", "/catalog", Some(json!({"spec": {"resources": stored}})));
    kcp.set_bound(true);
    assert_eq!(via.names(WIDGETS).await, ["secret", "shown"]);
}

pub async fn a_source_with_history_gives_events() {
    let (kcp, mut proxy, via) = bound(Release::V32).await;
    let listed = via.read(WIDGETS).await;
    kcp.set_namespace("hidden", true);
    proxy.restart().await;
    let mut watch = via.watch(&resume(&listed)).await;
    watch.expect("ADDED secret").await;
    kcp.set_namespace("both", false);
    watch.expect("DELETED shown").await;
    assert_eq!(condition(&proxy.status().await["virtualResources"][0], "Degraded"), "");
    kcp.set_bound(false);
    watch.expect_error(410).await;
    via.get(WIDGETS).await.status(404);
}

pub async fn watches_without_history_stay_correct() {
    let (kcp, proxy, via) = bound(Release::V29).await;
    // kcp compares versions as strings, so it would not replay the second of these writes.
    let listed = via.read(WIDGETS).await;
    kcp.put("both/99", json!({}));
    kcp.put("both/100", json!({}));
    let mut watch = via.watch(&resume(&listed)).await;
    let mut added = [watch.next().await, watch.next().await].map(|event| name(&event["object"]));
    added.sort();
    assert_eq!(added, ["100", "99"]);
    assert_eq!(
        condition(&proxy.status().await["virtualResources"][0], "Degraded"),
        "True ExactListsUnsupported"
    );

    // The proxy also sends what kcp omits: the end of the initial events, and DELETED on leaving a selector.
    let mut selected = via.watch(&format!("{WIDGETS}?{WATCH_LIST}&labelSelector=shared")).await;
    selected.expect("ADDED shown").await;
    assert_eq!(
        selected.next().await["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"],
        "true"
    );
    kcp.put("both/shown", json!({"private": "yes"}));
    assert_lacks(&selected.expect("DELETED shown").await.to_string(), "private");
    let position = watch.expect("MODIFIED shown").await;

    // kcp cannot replay a deletion, so resuming from before one gives 410.
    let mut resumed = via.watch(&resume(&position)).await;
    kcp.delete("both/99");
    resumed.expect("DELETED 99").await;
    via.watch(&resume(&position)).await.expect_error(410).await;
    via.get(&format!("{WIDGETS}?resourceVersionMatch=Exact&resourceVersion={}", version(&listed)))
        .await
        .status(410);
    kcp.set_namespace("hidden", true);
    resumed.expect_error(410).await;
}

pub async fn informers_converge_on_a_source_without_history() {
    let (kcp, mut proxy, _) = bound(Release::V29).await;
    let kubeconfig = proxy.kubectl("root:consumer", "alice").await.0;
    let kinds = [Kind::Dynamic, Kind::DynamicWatchList, Kind::Python];
    let informers = Informers::start(&kinds, &kubeconfig, "example.io").await;
    informers.converge(async || json!({"both/shown": ""})).await;
    proxy.process.kill();
    kcp.delete("both/shown");
    kcp.put("both/new", json!({"colour": "red"}));
    proxy.restart().await;
    informers.converge(async || json!({"both/new": "red"})).await;
    kcp.set_namespace("hidden", true);
    informers.converge(async || json!({"both/new": "red", "hidden/secret": ""})).await;
}

pub async fn a_guess_filters_and_leaves_versions_alone() {
    for (unreadable, release) in
        [("/apiexports", Release::V29), ("/apiexports", Release::V32), ("/apibindings", Release::V32)]
    {
        let (kcp, proxy, via) = bound(release).await;
        kcp.fake.respond(unreadable, 403, status(403));
        let listed = via.read(WIDGETS).await;
        assert_eq!(
            (names(&listed), version(&listed), version(&listed["items"][0])),
            (vec!["shown".into()], "98".into(), "97".into())
        );
        assert_hidden_looks_missing(&via).await;
        assert_eq!(condition(&proxy.status().await["virtualResources"][0], "Confirmed"), "False Guessed");

        let mut watch = via.watch(&resume(&listed)).await;
        kcp.put("hidden/secret", json!({}));
        kcp.put("both/shown", json!({}));
        assert_eq!(version(&watch.expect("MODIFIED shown").await), "100");
        kcp.set_namespace("hidden", true);
        watch.expect_error(410).await;
        let cursor = format!("{WIDGETS}?resourceVersion=98{}", "0".repeat(41));
        assert_eq!(via.names(&cursor).await, ["secret", "shown"]);
        via.watch(&format!("{cursor}&watch=1")).await.expect_error(410).await;
    }
}

pub async fn a_proxy_without_rights_still_passes_ordinary_types() {
    let (kcp, _proxy, via) = bound(Release::V32).await;
    kcp.fake.on("consumer/", |seen| {
        (seen.headers["authorization"] == "Bearer vwproxy-token")
            .then(|| ScriptedResponse::Json(403, status(403)))
    });
    let entry = json!({"name": "gadgets", "namespaced": true, "verbs": ["create", "list"]});
    kcp.fake.respond("/apis/other.io/v1", 200, json!({"resources": [entry]}));
    kcp.fake.list(GADGETS, list(&[object("hidden", "own", 7)], 7));
    assert_eq!(via.names(GADGETS).await, ["own"]);
    assert_has(&via.get(WIDGETS).await.status(503), "logicalclusters");
    kcp.fake.forget("consumer/");
    eventually!(via.get(WIDGETS).await.code == 200);
    assert_eq!(via.names(WIDGETS).await, ["shown"]);
}

pub async fn a_type_that_was_cleared_is_checked_again_after_any_binding_changes() {
    let kcp = Replication::start(Release::V32).await;
    let (proxy, via) = kcp.proxy(json!([])).await;
    kcp.fake.list(WIDGETS, list(&[object("both", "own", 7)], 7));
    assert_eq!(via.names(WIDGETS).await, ["own"]);
    kcp.fake.forget(WIDGETS);
    // The proxy sees the binding's creation, but not the update that makes it bound.
    kcp.shard.write("consumer", "apibindings", "/catalog", Some(json!({})));
    eventually!(proxy.status().await["trackedWorkspaces"][0]["bindings"] == 1);
    kcp.shard.state().lag = Duration::from_secs(3600);
    kcp.set_bound(true);
    assert_eq!(via.names(WIDGETS).await, ["shown"]);
}

pub async fn outages_elsewhere_spare_what_kcp_still_serves() {
    let (kcp, _proxy, via) = bound(Release::V32).await;
    let listed = via.read(WIDGETS).await;
    kcp.fake.respond("/clusters/provider/", 502, json!(""));
    let asked = kcp.fake.seen("/apiexports/").len();
    eventually!(via.read(WIDGETS).await == listed && kcp.fake.seen("/apiexports/").len() > asked);
    let (_cold, via) = kcp.proxy(json!([])).await;
    assert_eq!(via.names(WIDGETS).await, ["shown"]);

    // A hanging list of APIBindings delays only the first read of an ordinary type.
    kcp.fake.on("/clusters/silent/apis/apis.kcp.io", |_| Some(ScriptedResponse::Silence));
    kcp.fake.respond(
        "/apis/other.io/v1",
        200,
        json!({"resources": [{"name": "gadgets", "verbs": ["create"]}]}),
    );
    kcp.fake.list(GADGETS, list(&[object("hidden", "own", 7)], 7));
    for _ in 0..3 {
        assert_eq!(via.at("root:silent").names(GADGETS).await, ["own"]);
    }
    assert_eq!(kcp.fake.seen("silent/apis/other.io/v1").len(), 4, "three reads and one of discovery");
}

pub async fn ordinary_reads_do_not_crowd_out_replicas() {
    let (fake, proxy, via) = Fake::scene(json!({"trackedWorkspaces": 2})).await;
    fake.respond("/apis/other.io/v1", 200, json!({"resources": [{"name": "gadgets", "verbs": ["create"]}]}));
    fake.list(GADGETS, list(&[], 7));
    for workspace in ["root:a", "root:b", "root:c"] {
        assert_eq!(via.at(workspace).names(GADGETS).await, [""; 0]);
    }
    assert_eq!(proxy.status().await["trackedWorkspaces"].as_array().unwrap().len(), 2);
    via.read(WIDGETS).await;
}

pub async fn a_writable_resource_keeps_its_versions_and_subresources() {
    let (kcp, _proxy, via) = bound(Release::V32).await;
    let entry =
        json!({"name": "widgets", "kind": "Widget", "namespaced": true, "verbs": ["get", "list", "update"]});
    kcp.fake.on("/apis/example.io/v1", move |seen| {
        seen.target.ends_with("/v1").then(|| ScriptedResponse::Json(200, json!({"resources": [entry]})))
    });
    kcp.fake.respond("/scale", 200, json!({"kind": "Scale"}));
    let url = |at: &str| format!("/apis/example.io/v1/namespaces/{at}");
    let (got, listed) = (via.read(&url("both/widgets/shown")).await, via.read(WIDGETS).await);
    assert_eq!([version(&got), version(&listed["items"][0])], ["97", "97"]);
    assert_eq!(via.read(&url("both/widgets/shown/scale")).await["kind"], "Scale");
    via.get(&url("hidden/widgets/secret/scale")).await.status(404);

    // Only lists and bookmarks have cursors, so a bookmark follows the events.
    let mut watch = via.watch(&(resume(&listed) + "&allowWatchBookmarks=true")).await;
    kcp.set_namespace("hidden", true);
    assert_eq!(version(&watch.expect("ADDED secret").await), "98");
    assert_eq!(watch.next().await["type"], "BOOKMARK");
    kcp.put("both/shown", json!({}));
    let (modified, bookmark) = (watch.expect("MODIFIED shown").await, watch.next().await["object"].take());
    assert_eq!(version(&modified), "99");
    kcp.set_namespace("hidden", false);
    via.watch(&resume(&bookmark)).await.expect("DELETED secret").await;
    via.watch(&resume(&modified)).await.expect_error(410).await;
}
