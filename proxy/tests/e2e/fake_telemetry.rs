//! Metrics, trace headers and gzip, against the scripted upstream.

use std::io::Read;

use crate::{
    eventually,
    harness::{fake::*, process::repository, *},
};

pub async fn metrics_count_what_happens() {
    let (fake, mut proxy, via) = Fake::scene(json!({})).await;
    fake.list(SOURCE, list(&[object("both", "a", 3), object("new", "b", 4), object("never", "c", 5)], 10));
    fake.list("apibindings", list(&[object("", "binding", 3)], 10));
    via.read(WIDGETS).await;
    via.read(BINDINGS).await;
    via.at("*").read(BINDINGS).await;
    let mut watch = via.watch(&format!("{WIDGETS}?watch=1")).await;
    watch.expect("ADDED a").await;
    let namespaces = fake.feed(NAMESPACES).await;
    fake.list("namespaces/new/widgets", list(&[object("new", "b", 4)], 10));
    namespaces.event("ADDED", object("", "new", 501)).await;
    watch.expect("ADDED b").await;
    via.watch(&format!("{WIDGETS}?watch=1&resourceVersion=7")).await.expect_error(410).await;
    for (series, expected) in [
        ("requests_total{route=\"replica\",code=\"200\"}", 3.0),
        ("request_duration_seconds_count{route=\"stamp\",verb=\"list\"}", 2.0),
        ("objects_hidden_total", 4.0),
        ("objects_stamped_total{path=\"verified\"}", 1.0),
        ("objects_stamped_total{path=\"unknown\"}", 1.0),
        ("synthetic_events_total{type=\"ADDED\"}", 1.0),
        ("relists_total", 1.0),
        ("open_watches{route=\"replica\"}", 1.0),
        ("index_age_seconds", 0.0),
        // One watch each for the source, the namespaces and two LogicalClusters.
        ("upstream_streams", 4.0),
    ] {
        eventually!(proxy.metric(series).await == expected);
    }
    assert_eq!(
        proxy.metric("upstream_connections").await,
        proxy.metric("upstream_dials_total{outcome=\"ok\"}").await
    );
    let expiry = proxy.metric("serving_certificate_expiry_timestamp_seconds").await as i64;
    assert_eq!((expiry - time::OffsetDateTime::now_utc().unix_timestamp()) / 86_400, 824);
    fake.respond(NAMESPACES, 500, status(500));
    namespaces.abort().await;
    eventually!(proxy.metric("index_age_seconds").await > 1.0);

    // The dashboard and the alerts use only metrics that exist, and `docs/operations.md` lists every metric.
    proxy.setup.config["replicas"][0]["cache"] = true.into();
    proxy.reload().await;
    eventually!(proxy.admin("/metrics").await.1.contains("vwproxy_replica_age_seconds{"));
    let metrics = proxy.admin("/metrics").await.1;
    let read = |path: &str| std::fs::read_to_string(repository().join(path)).unwrap();
    let shipped = read("config/monitoring/dashboard.json") + &read("config/monitoring/alerts.yaml");
    let words = shipped.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let used: Vec<&str> = words.filter(|word| word.starts_with("vwproxy_")).collect();
    assert!(used.len() > 20);
    for name in used {
        assert!(metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "no {name}");
    }
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE vwproxy_")?.split(' ').next()) {
        assert_has(&read("docs/operations.md"), &format!("`{name}"));
    }
}

pub async fn only_well_formed_ids_reach_a_source() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    for (id, parent, is_kept) in
        [("my.id-1", parent, true), ("a b\"", "00-not-a-trace", false), (&"x".repeat(65), "", false)]
    {
        let traced = via.with("audit-id", id).with("traceparent", parent).with("tracestate", "a=b");
        let (answer, _) = (traced.get(WIDGETS).await, traced.read("/api").await);
        let [source, passed] = [SOURCE, "root:consumer/api"].map(|part| {
            fake.seen(part).into_iter().rfind(|seen| seen.target.ends_with(part)).unwrap().headers
        });
        assert_eq!(answer.headers["audit-id"], source["audit-id"]);
        assert_eq!((source["audit-id"] == id, source.contains_key("traceparent")), (is_kept, is_kept));
        assert!(!source.contains_key("tracestate"));
        assert!(passed["audit-id"] == id && passed["traceparent"] == parent && passed["tracestate"] == "a=b");
    }
    assert_eq!(via.with("audit-id", "mine").get("/%zz").await.headers["audit-id"], "mine");
}

pub async fn large_rewritten_responses_can_be_gzipped() {
    let (fake, mut proxy, via) = Fake::scene(json!({})).await;
    let many: Vec<Value> =
        (0..4_000).map(|index| object(["both", "hidden"][index % 2], &format!("w{index}"), 3)).collect();
    for part in [SOURCE, BINDINGS, "/api/v1/pods"] {
        fake.list(part, list(&many, 10));
    }
    let accepting = via.with("accept-encoding", "br, gzip;q=0.5");
    assert!(!accepting.get(WIDGETS).await.headers.contains_key("content-encoding"), "it is off by default");
    proxy.setup.config["listen"]["gzip"] = true.into();
    proxy.reload().await;
    for path in [WIDGETS, BINDINGS] {
        let (plain, zipped, mut unzipped) = (via.get(path).await, accepting.get(path).await, Vec::new());
        assert!(zipped.headers["content-encoding"] == "gzip" && zipped.body.len() < plain.body.len() / 5);
        flate2::read::GzDecoder::new(&zipped.body[..]).read_to_end(&mut unzipped).unwrap();
        assert!(unzipped == plain.body);
    }
    let kubectl = proxy.kubectl("root:consumer", "alice").await;
    assert_eq!(
        names(&serde_json::from_str(&kubectl.ok(&format!("get --raw {WIDGETS}")).await).unwrap()).len(),
        2_000
    );
    for (client, path) in [
        (&via.with("accept-encoding", "gzip;q=0"), WIDGETS),
        (&accepting, "/api/v1/pods"),
        (&accepting, "/apis"),
    ] {
        client.read(path).await;
    }
    accepting.watch(&format!("{WIDGETS}?watch=1")).await.expect("ADDED w0").await;

    // A truncated list fails under gzip too, whether it is cut early or late.
    fake.on("labelSelector", |_| Some(ScriptedResponse::Stream));
    let (whole, url) = (list(&many, 10).to_string(), format!("{WIDGETS}?labelSelector=a"));
    for length in [100, whole.len() - 100] {
        let cut = async { fake.feed("labelSelector").await.send(whole[..length].to_owned()).await };
        let (reply, ()) = tokio::join!(accepting.try_send("GET", &url, Vec::new()), cut);
        assert!(reply.is_err() || reply.unwrap().code == 502);
    }
}

pub async fn status_and_metrics_ask_upstream_nothing() {
    let (fake, proxy, _via) = Fake::scene(json!({"probeSeconds": 3_600})).await;
    let before = fake.seen("/").len();
    for _ in 0..20 {
        assert_eq!(condition(&proxy.status().await["replicas"][0], "Ready"), "True");
        assert_eq!(proxy.metric("replica_ready{replica=\"widgets\"}").await, 1.0);
    }
    assert_eq!(fake.seen("/").len(), before);

    // With no reads at all, the probes find an outage and its end.
    let (fake, proxy, _via) = Fake::scene(json!({"probeSeconds": 1})).await;
    for (code, is_healthy) in [(Some(503), false), (None, true)] {
        code.map_or_else(|| fake.forget("/"), |code| fake.respond("/", code, status(code)));
        eventually!({
            let status = proxy.status().await;
            let is_ready = condition(&status["replicas"][0], "Ready") == "True";
            (is_ready, &status["upstreams"][0]["reachable"]) == (is_healthy, &json!(is_healthy))
        });
    }
}
