//! The requests that the proxy itself makes to kcp, when all is well and in an outage.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Kcp, Proxy, WIDGETS, Watch, json_of, widgets_for};
use crate::sync::lock;

const TENANTS: usize = 50;
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

fn keys(cache: bool) -> Value {
    let mut replica = widgets_for(json!({"paths": ["root:*"]}));
    replica["cache"] = cache.into();
    json!({"replicas": [replica], "limits": {"relistSpreadSeconds": 0}})
}

/// Each tenant has the namespace `a`, watches of its own on kcp, and one open watch of the replica.
async fn tenants(kcp: &Kcp, count: usize, cache: bool) -> (Proxy, Vec<Watch>) {
    let (proxy, mut watches) = (kcp.proxy(keys(cache)), Vec::new());
    for name in (0..count).map(|index| format!("t{index}")) {
        kcp.add_workspace(&name, "root");
        kcp.store.write(&name, "namespaces", "/a", Some(json!({})));
    }
    for index in 0..count {
        watches.push(Watch::open(&proxy, &format!("root:t{index}"), "watch=1").await);
        sleep(SECOND / 10).await;
    }
    (proxy, watches)
}

/// The requests that kcp gets within `time`, while other types are written as on any live server.
async fn requests_within(kcp: &Kcp, time: Duration) -> Vec<String> {
    lock(&kcp.seen).clear();
    for _ in 0..time.as_secs() / 5 {
        kcp.store.state().revision += 1;
        sleep(5 * SECOND).await;
    }
    kcp.seen("")
}

#[tokio::test(start_paused = true)]
async fn an_idle_tenant_with_a_watch_costs_at_most_two_requests_a_minute() {
    for cache in [true, false] {
        let kcp = Kcp::new();
        let (_proxy, mut watches) = tenants(&kcp, TENANTS, cache).await;
        requests_within(&kcp, MINUTE).await;
        let requests = requests_within(&kcp, 40 * MINUTE).await;
        assert!(requests.len() <= 2 * 40 * TENANTS, "{} requests: {:#?}", requests.len(), &requests[..200]);
        kcp.store.write("provider", "widgets", "a/w", Some(json!({})));
        for watch in &mut watches {
            assert_eq!(watch.next().await, "ADDED w");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_is_noticed_with_and_without_the_right_to_watch_crds() {
    for (may_watch, resource) in
        [(true, "customresourcedefinitions"), (true, "apibindings"), (false, "apibindings")]
    {
        let kcp = Kcp::new();
        kcp.fail((!may_watch).then_some(("customresourcedefinitions", 403)));
        let (proxy, mut watches) = tenants(&kcp, 1, false).await;
        sleep(MINUTE).await;
        let requests = requests_within(&kcp, 5 * MINUTE).await;
        let count = |end: &str| requests.iter().filter(|request| request.ends_with(end)).count();
        assert_eq!(count("/t0/apis/example.io") > 0, !may_watch, "{requests:#?}");
        assert_eq!(count("customresourcedefinitions"), 0, "{requests:#?}");

        // Discovery shows a type only some time after its object was written.
        kcp.store.write("t0", resource, "/own", Some(json!({})));
        for _ in 0..3 {
            proxy.get("root:t0", WIDGETS).await;
            sleep(SECOND).await;
        }
        lock(&kcp.serving).push("t0".into());
        sleep(5 * SECOND).await;
        let version =
            json_of(proxy.get("root:t0", WIDGETS).await).await["metadata"]["resourceVersion"].take();
        assert!(version.as_str().unwrap().len() < 10, "the replica still answers: {version}");
        assert_eq!(watches[0].next().await, "ERROR 410");
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_ends_within_a_minute_of_a_denial_whenever_that_comes() {
    for delay in (0..130).step_by(7) {
        let kcp = Kcp::new();
        let (proxy, _) = tenants(&kcp, 1, true).await;
        // This watch starts with a review that is nearly too old to be reused.
        sleep(14 * SECOND).await;
        let mut watch = Watch::open(&proxy, "root:t0", "watch=1").await;
        sleep(delay * SECOND).await;
        *lock(&kcp.failure) = Some(("accessreviews", 403));
        let denied = Instant::now();
        assert_eq!(watch.next().await, "ERROR 403");
        assert!(denied.elapsed() <= 55 * SECOND, "after {delay} s, it took {:?}", denied.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn retries_thin_out_during_an_outage_and_end_with_it() {
    for cache in [true, false] {
        let kcp = Kcp::new();
        let (proxy, mut watches) = tenants(&kcp, TENANTS, cache).await;
        sleep(MINUTE).await;
        // Each tenant has four watches on kcp, whose first failure cannot be avoided.
        kcp.fail(Some(("/clusters/", 503)));
        let first = requests_within(&kcp, 15 * SECOND).await.len();
        kcp.fail(None);
        kcp.store.write("provider", "widgets", "a/w", Some(json!({})));
        for watch in &mut watches {
            assert_eq!(watch.next().await, "ADDED w");
        }
        sleep(MINUTE).await;
        kcp.fail(Some(("/clusters/", 503)));
        sleep(2 * MINUTE).await;
        let later = requests_within(&kcp, MINUTE).await.len();
        assert!(
            first <= 8 * TENANTS && later <= 40,
            "{first} requests in the first 15 s, {later} in the third minute"
        );
        kcp.fail(None);
        sleep(3 * SECOND).await;
        for index in 0..TENANTS {
            assert_eq!(proxy.get(&format!("root:t{index}"), WIDGETS).await.status(), 200, "t{index}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_gets_429_waits_as_told_and_lists_nothing_again() {
    let kcp = Kcp::new();
    let (_proxy, mut watches) = tenants(&kcp, 1, false).await;
    sleep(3 * SECOND).await;
    lock(&kcp.seen).clear();
    kcp.fail(Some(("watch=true", 429)));
    sleep(super::RETRY_AFTER * SECOND - SECOND / 10).await;
    // One for the widgets, the namespaces, and each of the two LogicalClusters.
    assert_eq!(kcp.seen("watch=true").len(), 4, "{:#?}", kcp.seen(""));
    *lock(&kcp.failure) = None;
    kcp.store.write("provider", "widgets", "a/w", Some(json!({})));
    assert_eq!(watches[0].next().await, "ADDED w");
    sleep(SECOND).await;
    let is_list =
        |it: &String| ["/widgets", "/namespaces", "/logicalclusters"].iter().any(|end| it.ends_with(end));
    assert_eq!(kcp.seen("").into_iter().find(is_list), None);
}

#[tokio::test(start_paused = true)]
async fn replicas_of_one_group_share_its_discovery() {
    let replica = |index: usize| {
        let mut replica = widgets_for(json!({"paths": ["root:*"]}));
        (replica["name"], replica["resource"]) =
            (format!("r{index}").into(), format!("things{index}").into());
        replica
    };
    let kcp = Kcp::new();
    let proxy = kcp.proxy(json!({"replicas": (0..300).map(replica).collect::<Value>()}));
    assert_eq!(proxy.get("root:consumer", "/apis").await.status(), 200);
    assert_eq!(kcp.seen("example.io").len(), 3, "{:#?}", kcp.seen("example.io"));

    let served = |index| json!({"name": format!("things{index}"), "kind": format!("Thing{index}"), "namespaced": true});
    *lock(&kcp.resources) = json!({"resources": (0..300).map(served).collect::<Value>()});
    sleep(6 * SECOND).await;
    proxy.get("root:consumer", "/openapi/v3/apis/example.io/v1").await;
    assert_eq!(kcp.seen("/provider/openapi").len(), 1, "{:#?}", kcp.seen("openapi"));
}

#[tokio::test(start_paused = true)]
async fn a_namespace_that_the_consumer_lacks_pulls_no_objects() {
    let kcp = Kcp::new();
    let labels = json!({"tier": "gold", "vwproxy/probe": ""});
    kcp.store.write("provider", "widgets", "b/w", Some(json!({"metadata": {"labels": labels}})));
    let proxy = kcp.proxy(keys(false));
    for rest in ["", "?labelSelector=tier", "?watch=1", "/w"] {
        proxy.get("root:consumer", &format!("/apis/example.io/v1/namespaces/b/widgets{rest}")).await;
    }
    let lists = kcp.seen("/namespaces/b/");
    assert_eq!(lists.len(), 3, "{lists:#?}");
    for list in lists {
        let reply = kcp.store.respond("provider", list.split_once("/provider").unwrap().1);
        assert_eq!(json_of(super::to_response(reply)).await["items"], json!([]), "{list}");
    }
}
