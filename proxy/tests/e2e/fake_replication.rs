//! `source.endpointSlice` on releases that cannot be installed, from the scripted upstream.

use crate::{
    eventually,
    harness::{
        fake::{Fake, WIDGETS, list, object, status},
        replication::{Release, Replication},
        *,
    },
};

async fn scene(release: Release) -> (Replication, Proxy, Client) {
    let kcp = Replication::start(release).await;
    let replica = json!({
        "name": "widgets", "group": "example.io", "resource": "widgets", "labelSelector": "shared",
        "source": {"endpointSlice": {"workspace": "root:provider", "name": "widgets"}},
        "consumers": {"boundTo": {"workspace": "root:provider", "export": "catalog"}},
    });
    let (proxy, via) = kcp.proxy(json!([replica])).await;
    (kcp, proxy, via)
}

pub async fn every_release_is_found_by_discovery() {
    for release in [Release::V29, Release::V30, Release::V32, Release::Renamed] {
        let (kcp, proxy, via) = scene(release).await;
        via.get(WIDGETS).await.status(404);
        kcp.set_bound(true);
        kcp.put("both/private", json!({}));
        let listed = via.read(WIDGETS).await;
        assert_eq!(names(&listed), ["shown"], "{release:?}");
        assert_eq!(listed["items"][0]["metadata"]["annotations"]["vwproxy/replica"], "widgets");
        for at in ["both/widgets/private", "both/widgets/missing", "hidden/widgets/secret"] {
            assert_has(
                &via.get(&format!("/apis/example.io/v1/namespaces/{at}")).await.status(404),
                "not found",
            );
        }
        // Discovery has the verb `watch`, although kcp 0.29 omits it.
        assert_eq!(
            via.read("/apis/example.io/v1").await["resources"][0]["verbs"],
            json!(["get", "list", "watch"])
        );

        let mut watch = via.watch(&format!("{WIDGETS}?watch=1&resourceVersion={}", version(&listed))).await;
        kcp.put("both/private", json!({"still": "private"}));
        kcp.put("both/shown", json!({}));
        watch.expect("DELETED shown").await;
        kcp.set_namespace("hidden", true);
        let keeps_history = matches!(release, Release::V32 | Release::Renamed);
        if keeps_history {
            watch.expect("ADDED secret").await;
            kcp.set_bound(false);
        }
        watch.expect_error(410).await;
        let replica = proxy.status().await["replicas"][0].take();
        assert_eq!(
            (condition(&replica, "Ready"), condition(&replica, "Degraded").is_empty()),
            ("True".into(), keeps_history)
        );
    }
}

pub async fn a_slice_cannot_choose_where_the_proxy_goes() {
    let (kcp, proxy, via) = scene(Release::V32).await;
    kcp.set_bound(true);
    let (own, elsewhere) = (kcp.fake.server.url(), Fake::start("h2").await);
    for url in [
        format!("{}/services/replication/provider/widgets", elsewhere.server.url()),
        format!("{own}@127.0.0.1:{}/services/replication/provider/widgets", elsewhere.server.port),
        format!("{own}/services/replication/../../clusters/root:vault"),
        format!("{own}/services/apiexport/vault/secrets"),
        format!("{own}/services/replication/vault/widgets"),
        format!("{own}/services/replication/provider/vault?"),
        format!("{own}/services/replication/provider/../vault/widgets"),
    ] {
        kcp.publish(&url);
        let (fresh, via) = kcp.proxy(proxy.setup.config["replicas"].clone()).await;
        assert_has(&via.get(WIDGETS).await.status(503), "no endpoint on the shard of root:consumer");
        assert_has(
            &fresh.status_table().await,
            "SourceUnavailable: its source is unavailable: its slice has no endpoint",
        );
    }
    assert!(elsewhere.seen("").is_empty() && kcp.fake.seen("vault").is_empty());

    // An endpoint on the configured upstream works without permission to list Shards.
    kcp.publish(&format!("{own}/services/replication/provider/widgets"));
    kcp.fake.respond("/shards", 403, status(403));
    eventually!(via.get(WIDGETS).await.code == 200);
    kcp.fake.respond("/services/", 403, status(403));
    assert_has(&via.get(WIDGETS).await.status(503), "apiexports/content");
    let (cold, via) = kcp.proxy(proxy.setup.config["replicas"].clone()).await;
    via.get(WIDGETS).await.status(503);
    assert_eq!(condition(&cold.status().await["replicas"][0], "SourceReachable"), "False SourceUnavailable");
    kcp.fake.forget("/services/");
    eventually!(condition(&cold.status().await["replicas"][0], "SourceReachable") == "True");

    let fault = json!({"type": "APIExportValid", "status": "False", "message": "not referenced"});
    let slice = json!({"spec": {"cachedResource": {"name": "widgets"}}, "status": {"conditions": [fault]}});
    kcp.fake.respond("endpointslices/widgets", 200, slice);
    eventually!(proxy.status_table().await.contains("APIExportValid is False: not referenced"));
    kcp.fake.respond("endpointslices/widgets", 404, status(404));
    eventually!(proxy.status_table().await.contains("root:provider has no endpoint slice \"widgets\""));
}

pub async fn a_lost_provider_spares_those_who_never_bound_it() {
    // A deleted workspace is a 403 on old releases and behind the front proxy.
    for (code, was_known) in [(502, true), (403, true), (502, false), (403, false)] {
        let (kcp, mut proxy, via) = scene(Release::V32).await;
        kcp.set_bound(true);
        via.read(WIDGETS).await;
        kcp.fake.respond("provider/apis/core.kcp.io", code, status(code));
        kcp.fake.list("root:own/apis/example.io/v1/widgets", list(&[object("a", "own", 7)], 7));
        if was_known {
            kcp.fake.feed("provider/apis/core.kcp.io").await.abort().await;
        } else {
            proxy.restart().await;
        }
        eventually!(via.get(WIDGETS).await.code == 503);
        assert_eq!(via.at("root:own").names(WIDGETS).await, ["own"]);
    }
}
