//! Replicas with `cache: true`: what a copy answers, how fresh it is, and when it is dropped.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Kcp, Proxy, WIDGETS, Watch, json_of, widgets_for};
use crate::api::body;

const IN_A: &str = "/apis/example.io/v1/namespaces/a/widgets";
const SOURCE: &str = "/clusters/provider/apis/example.io";
const SECOND: Duration = Duration::from_secs(1);

fn keys(limits: Value) -> Value {
    let mut replica = widgets_for(json!({"paths": ["root:*"]}));
    (replica["cache"], replica["labelSelector"]) = (true.into(), "shared".into());
    json!({"replicas": [replica], "limits": limits})
}

/// The provider has `a/one` and `b/two`, and the consumer has the namespace `a`.
fn scene(limits: Value) -> (Kcp, Proxy) {
    let kcp = Kcp::new();
    kcp.store.write("consumer", "namespaces", "/a", Some(json!({})));
    ["a/one", "b/two"].into_iter().for_each(|at| write(&kcp, at, "first"));
    let proxy = kcp.proxy(keys(limits));
    (kcp, proxy)
}

fn write(kcp: &Kcp, at: &str, spec: &str) {
    let widget = json!({"metadata": {"labels": {"shared": "yes"}}, "spec": spec});
    kcp.store.write("provider", "widgets", at, Some(widget));
}

async fn names(proxy: &Proxy, path: &str) -> Vec<String> {
    let list = json_of(proxy.get("root:consumer", path).await).await;
    let items = list["items"].as_array().unwrap_or_else(|| panic!("{list}"));
    items.iter().map(|item| item["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

async fn cache_status(proxy: &Proxy) -> Value {
    let generation = proxy.0.current();
    generation.replicas.describe(&generation.rules.replicas.all[0]).await["cache"].take()
}

#[tokio::test(start_paused = true)]
async fn all_reads_together_cost_the_source_one_list_and_one_watch() {
    let (kcp, proxy) = scene(json!({}));
    kcp.add_workspace("other", "root");
    kcp.store.write("other", "namespaces", "/b", Some(json!({})));
    assert_eq!(names(&proxy, WIDGETS).await, ["one"]);
    assert_eq!(names(&proxy, &format!("{IN_A}?labelSelector=shared%3Dno")).await, [""; 0]);
    assert_eq!(names(&proxy, &format!("{WIDGETS}?fieldSelector=metadata.name%3Done")).await, ["one"]);
    assert_eq!(proxy.get("root:consumer", &format!("{IN_A}/one")).await.status(), 200);
    assert_eq!(proxy.get("root:other", &format!("{IN_A}/one")).await.status(), 404);
    let watch_list = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan";
    let mut watch = Watch::open(&proxy, "root:other", watch_list).await;
    assert_eq!(watch.next().await, "ADDED two");
    kcp.store.write("other", "namespaces", "/a", Some(json!({})));
    assert_eq!(watch.next().await, "ADDED one");
    write(&kcp, "a/one", "second");
    assert_eq!(watch.next().await, "MODIFIED one");
    assert_eq!(json_of(proxy.get("root:other", &format!("{IN_A}/one")).await).await["spec"], "second");

    assert_eq!(kcp.seen("/widgets").len(), 2, "{:#?}", kcp.seen("/widgets"));
    let status = cache_status(&proxy).await;
    assert_eq!(
        [&status["state"], &status["objects"], &status["misses"]],
        [&json!("Current"), &json!(2), &json!(0)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_write_through_the_instance_shows_in_its_next_read_however_the_watch_lags() {
    for (seed, lag) in (0..40).zip([1, 30, 400, 5_000].into_iter().cycle()) {
        let ((kcp, proxy), mut rng) = (scene(json!({})), fastrand::Rng::with_seed(seed));
        let mut expected = std::collections::BTreeMap::from([("one", "first".to_owned())]);
        names(&proxy, WIDGETS).await;
        kcp.store.state().lag = Duration::from_millis(lag);
        for step in 0..30 {
            let (name, spec) = (["one", "x", "y"][rng.usize(..3)], step.to_string());
            let (at, mut path) = (format!("a/{name}"), format!("{IN_A}/{name}"));
            let method = ["POST", "PUT", "PATCH", "DELETE"][rng.usize(..4)];
            expected.remove(name);
            match method {
                "DELETE" => kcp.store.write("provider", "widgets", &at, None),
                // This takes the object out of the replica's selector, or never puts it in.
                "PATCH" => kcp.store.write("provider", "widgets", &at, Some(json!({}))),
                _ => {
                    write(&kcp, &at, &spec);
                    expected.insert(name, spec);
                    path = if method == "POST" { IN_A.into() } else { path };
                }
            }
            let provider = ["provider", "root:provider"][rng.usize(..2)];
            proxy.send(Some("good"), method, &format!("/clusters/{provider}{path}"), body::empty()).await;
            for _ in 0..rng.u8(..3) {
                let list = json_of(proxy.get("root:consumer", IN_A).await).await;
                let items = list["items"].as_array().unwrap().iter();
                let found = items.map(|it| {
                    (it["metadata"]["name"].as_str().unwrap(), it["spec"].as_str().unwrap().into())
                });
                assert_eq!(
                    found.collect::<std::collections::BTreeMap<_, _>>(),
                    expected,
                    "seed {seed}, step {step}"
                );
                sleep(Duration::from_millis(rng.u64(..2 * lag))).await;
            }
        }
        assert!(
            lag > 30 || cache_status(&proxy).await["misses"] == 0,
            "seed {seed}: reads went to the source"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_gives_stale_answers_with_a_warning_and_then_503() {
    let (kcp, proxy) = scene(json!({}));
    let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
    assert_eq!(watch.next().await, "ADDED one");
    kcp.fail(Some(("/clusters/provider/", 503)));
    sleep(200 * SECOND).await;
    for (path, code) in
        [(WIDGETS.to_owned(), 200), (format!("{IN_A}/one"), 200), (format!("{IN_A}/none"), 404)]
    {
        let response = proxy.get("root:consumer", &path).await;
        let warning = response.headers()["warning"].to_str().unwrap();
        assert!(response.status() == code && warning.contains("its state of 200 s ago"), "{path}: {warning}");
    }
    assert_eq!(proxy.get("root:consumer", "/apis/example.io/v1").await.status(), 200);
    kcp.store.write("consumer", "namespaces", "/b", Some(json!({})));
    assert_eq!(watch.next().await, "ADDED two");

    // The consumer's side is never served stale.
    kcp.fail(Some(("/clusters/", 503)));
    sleep(31 * SECOND).await;
    assert_eq!(proxy.get("root:consumer", WIDGETS).await.status(), 503);
    kcp.fail(Some(("/clusters/provider/", 503)));
    sleep(72 * SECOND).await;
    assert_eq!(proxy.get("root:consumer", WIDGETS).await.status(), 503);
    assert_eq!(cache_status(&proxy).await["bytes"], 0);

    kcp.fail(None);
    sleep(40 * SECOND).await;
    assert!(!proxy.get("root:consumer", WIDGETS).await.headers().contains_key("warning"));
    assert_eq!(cache_status(&proxy).await["state"], "Current");
}

#[tokio::test(start_paused = true)]
async fn a_watch_outlasts_an_outage_that_its_copy_outlasts() {
    let (kcp, proxy) = scene(json!({}));
    let mut before = Watch::open(&proxy, "root:consumer", "watch=1").await;
    kcp.fail(Some((SOURCE, 503)));
    sleep(100 * SECOND).await;
    let mut during = Watch::open(&proxy, "root:consumer", "watch=1").await;
    write(&kcp, "a/one", "second");
    kcp.fail(None);
    for watch in [&mut before, &mut during] {
        assert_eq!([watch.next().await, watch.next().await], ["ADDED one", "MODIFIED one"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_or_a_deleted_source_drops_the_copy() {
    type Fault = fn(&Kcp);
    let faults: [(Fault, u32); 5] = [
        (|kcp| kcp.fail(Some((SOURCE, 401))), 1),
        (|kcp| kcp.fail(Some((SOURCE, 403))), 1),
        (|kcp| kcp.fail(Some((SOURCE, 404))), 1),
        (|kcp| kcp.store.write("provider", "logicalclusters", "/cluster", None), 1),
        // A server leaves a watch open when its user loses the right to it.
        (|kcp| *crate::sync::lock(&kcp.failure) = Some((SOURCE, 403)), 57),
    ];
    for (index, (fault, seconds)) in faults.into_iter().enumerate() {
        let (kcp, proxy) = scene(json!({}));
        let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
        assert_eq!(watch.next().await, "ADDED one");
        fault(&kcp);
        sleep(seconds * SECOND).await;
        assert_eq!(cache_status(&proxy).await["bytes"], 0, "fault {index}");
        let code = proxy.get("root:consumer", WIDGETS).await.status();
        assert!(matches!(code.as_u16(), 404 | 503), "fault {index}: {code}");
        assert!(matches!(&*watch.next().await, "end" | "ERROR 503" | "ERROR 410"), "fault {index}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_does_not_fit_is_read_from_its_source() {
    let (kcp, proxy) = scene(json!({"cacheMegabytes": 1}));
    let state_after_reading = async |expected: &[&str]| {
        sleep(3 * SECOND).await;
        assert_eq!(names(&proxy, WIDGETS).await, expected);
        cache_status(&proxy).await["state"].take()
    };
    assert_eq!(state_after_reading(&["one"]).await, "Current");
    write(&kcp, "a/large", &"x".repeat(1 << 20));
    assert_eq!(state_after_reading(&["large", "one"]).await, "TooLarge");
    let before = kcp.seen("/widgets").len();
    sleep(500 * SECOND).await;
    assert_eq!(kcp.seen("/widgets").len(), before, "the copy was loaded in vain");
    proxy.reload(keys(json!({"cacheMegabytes": 2})));
    assert_eq!(state_after_reading(&["large", "one"]).await, "Current");
    proxy.reload(keys(json!({"cacheMegabytes": 1})));
    assert_eq!(state_after_reading(&["large", "one"]).await, "TooLarge");
}

#[tokio::test(start_paused = true)]
async fn a_client_never_gets_an_older_state_than_it_asks_for() {
    let (kcp, lagging) = scene(json!({}));
    names(&lagging, WIDGETS).await;
    kcp.store.state().lag = 30 * SECOND;
    write(&kcp, "a/two", "first");
    let newer = json_of(kcp.proxy(keys(json!({}))).get("root:consumer", WIDGETS).await).await;
    let version = newer["metadata"]["resourceVersion"].as_str().unwrap();
    assert_eq!(names(&lagging, WIDGETS).await, ["one"]);
    for matching in ["", "NotOlderThan", "Exact"] {
        let path = format!("{WIDGETS}?resourceVersion={version}&resourceVersionMatch={matching}");
        assert_eq!(names(&lagging, &path).await, ["one", "two"], "{matching}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_a_copy_that_is_still_needed_and_frees_one_that_is_not() {
    let (kcp, proxy) = scene(json!({}));
    let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
    assert_eq!(watch.next().await, "ADDED one");
    let mut changed = keys(json!({"sourceLists": 3}));
    changed["replicas"][0]["consumers"]["paths"] = json!(["root:consumer"]);
    proxy.reload(changed.clone());
    assert_eq!((names(&proxy, WIDGETS).await, kcp.seen("/widgets").len()), (vec!["one".into()], 2));
    changed["replicas"][0]["cache"] = false.into();
    proxy.reload(changed);
    assert_eq!(watch.next().await, "end");
    assert_eq!((names(&proxy, WIDGETS).await, kcp.seen("/widgets").len()), (vec!["one".into()], 3));
}

#[tokio::test(start_paused = true)]
async fn all_watches_send_the_same_bytes_of_a_large_event() {
    for cache in [true, false] {
        let ((kcp, proxy), mut keys) = (scene(json!({})), keys(json!({})));
        keys["replicas"][0]["cache"] = cache.into();
        proxy.reload(keys);
        let mut watches = Vec::new();
        for _ in 0..3 {
            watches.push(Watch::open(&proxy, "root:consumer", "watch=1").await);
            assert_eq!(watches.last_mut().unwrap().next().await, "ADDED one");
        }
        write(&kcp, "a/one", &"x".repeat(500_000));
        let mut addresses = std::collections::BTreeMap::<_, (usize, usize)>::new();
        let mut frames = Vec::new();
        for watch in &mut watches {
            frames.extend(watch.frames_of_next_event().await);
        }
        for frame in &frames {
            let (bytes, readers) = addresses.entry(frame.as_ptr()).or_default();
            (*bytes, *readers) = (frame.len(), *readers + 1);
        }
        let shared: usize =
            addresses.values().filter(|(_, readers)| *readers == 3).map(|(bytes, _)| bytes).sum();
        // A slow reader is cut off only if it takes no frame at all, so none may be large.
        assert!(frames.iter().all(|frame| frame.len() <= 64 << 10));
        assert!(shared >= 500_000, "only {shared} bytes are shared");
    }
}

#[tokio::test(start_paused = true)]
async fn a_lower_limit_spares_the_copies_that_still_fit() {
    let with_limit = |megabytes: u32| {
        let mut keys = keys(json!({"cacheMegabytes": megabytes}));
        let mut large = widgets_for(json!({"paths": ["root:other"]}));
        (large["name"], large["cache"]) = ("large".into(), true.into());
        keys["replicas"][0]["consumers"]["except"] = json!(["root:other"]);
        keys["replicas"].as_array_mut().unwrap().push(large);
        keys
    };
    let (kcp, proxy) = scene(json!({}));
    kcp.add_workspace("other", "root");
    kcp.store.write("provider", "widgets", "a/large", Some(json!({"spec": "x".repeat(1 << 20)})));
    proxy.reload(with_limit(4));
    let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
    sleep(SECOND / 2).await;
    proxy.get("root:other", WIDGETS).await;
    sleep(SECOND / 4).await;
    proxy.reload(with_limit(1));
    sleep(10 * SECOND).await;
    write(&kcp, "a/one", "second");
    assert_eq!([watch.next().await, watch.next().await], ["ADDED one", "MODIFIED one"]);
    let generation = proxy.0.current();
    assert_eq!(
        generation.replicas.describe(&generation.rules.replicas.all[1]).await["cache"]["state"],
        "TooLarge"
    );
}
