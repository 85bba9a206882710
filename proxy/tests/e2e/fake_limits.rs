//! Rate and concurrency limits, against the scripted upstream.

use std::time::{Duration, Instant};

use futures_util::{
    StreamExt,
    future::{join_all, select},
    stream,
};

use crate::{
    eventually,
    harness::{fake::*, *},
};

const PODS: &str = "/api/v1/pods";
const WATCH: &str = "/api/v1/pods?watch=1";

fn count(codes: &[u16], code: u16) -> usize {
    codes.iter().filter(|other| **other == code).count()
}

pub async fn open_requests_are_limited_per_caller_and_workspace() {
    let limits =
        json!({"perCaller": {"watches": 2, "inFlight": 2}, "perWorkspace": {"watches": 3, "inFlight": 3}});
    let (fake, proxy, alice) = Fake::scene(limits).await;
    fake.on(PODS, |_| Some(ScriptedResponse::Stream));
    // After this, the proxy knows that the name and the path are one workspace.
    alice.read(WIDGETS).await;
    let bob = alice.user("bob");
    bob.read("/api").await;
    for (url, key) in [(WATCH, "watches"), (PODS, "inFlight")] {
        let mut open = vec![alice.watch(url).await, alice.at("consumer").watch(url).await];
        for same in [
            &alice,
            &alice.with("impersonate-user", "carol"),
            &alice.with("authorization", "bEARER alice-token 2"),
        ] {
            assert_has(&same.get(url).await.status(429), &format!("limits.perCaller.{key} is 2"));
        }
        open.push(bob.watch(url).await);
        assert_has(&bob.get(url).await.status(429), &format!("limits.perWorkspace.{key} is 3"));
        open.push(alice.at("root:other").watch(url).await);
        if key == "watches" {
            // The limit also applies to a caller's first request and to a tunnel. Other requests are counted separately.
            alice.user("carol").get(url).await.status(429);
            alice
                .http1()
                .with("connection", "upgrade")
                .with("upgrade", "websocket")
                .get("/x")
                .await
                .status(429);
            alice.read("/api").await;
        }
        drop(open);
        eventually!(alice.open("GET", url, Vec::new()).await.unwrap().status() == 200);
        eventually!(
            proxy.status().await["openWatches"] == 0 && proxy.metric("requests_in_flight").await == 0.0
        );
    }
    assert!(proxy.metric("throttled_total{limit=\"perWorkspace.inFlight\"}").await >= 1.0);
}

pub async fn rates_are_limited_per_caller_and_workspace() {
    let (_fake, _proxy, via) =
        Fake::scene(json!({"perCaller": {"requestsPerSecond": 2}, "perWorkspace": {"requestsPerSecond": 5}}))
            .await;
    let via = via.connected().await;
    let refusal = async |user: fn(usize) -> String| {
        for index in 0..200 {
            let reply = via.user(&user(index)).get("/api").await;
            if reply.code != 200 {
                assert!(index >= 4, "a burst is twice the rate");
                return reply.status(429);
            }
        }
        panic!("no limit");
    };
    assert_has(&refusal(|_| "alice".into()).await, "limits.perCaller.requestsPerSecond is 2");
    via.user("bob").read("/api").await;
    // Using a new token for each request does not bypass the workspace's limit.
    assert_has(&refusal(|index| format!("new{index}")).await, "limits.perWorkspace.requestsPerSecond is 5");
    via.at("root:other").read("/api").await;
    eventually!(via.get("/api").await.code == 200);
}

pub async fn made_up_tokens_and_workspaces_neither_flood_nor_hurt() {
    let (fake, proxy, via) =
        Fake::scene(json!({"unprovenPerSecond": 5, "perWorkspace": {"requestsPerSecond": 50}})).await;
    fake.on("/", |seen| {
        seen.headers["authorization"]
            .as_bytes()
            .starts_with(b"Bearer random")
            .then(|| ScriptedResponse::Json(401, status(401)))
    });
    fake.respond("random", 403, status(403));
    let via = via.connected().await;
    via.read(WIDGETS).await;
    via.user("mallory").read("/api").await;
    let tracked = proxy.metric("tracked_workspaces").await;

    let tokens: Vec<Client> = (0..240).map(|index| via.token(&format!("random{index}"))).collect();
    let workspaces: Vec<Client> =
        (0..240).map(|index| via.user("mallory").at(&format!("root:random{index}"))).collect();
    for (flood, refusal, rate) in [(tokens, 401, 10.0), (workspaces, 403, 5.0)] {
        let (started, before) = (Instant::now(), fake.seen("selfsubjectaccessreviews").len());
        let others = async {
            for index in 0..20 {
                via.read(WIDGETS).await;
                via.at(&format!("root:new{refusal}{index}")).read("/api").await;
            }
        };
        let (codes, ()) =
            tokio::join!(join_all(flood.iter().map(async |client| client.get(WIDGETS).await.code)), others);
        assert_eq!(count(&codes, refusal) + count(&codes, 429), flood.len());
        // The most requests that the rate allows in the elapsed time, plus a burst.
        let allowed = (rate * (started.elapsed().as_secs_f64() + 2.0)) as usize + 2;
        assert!(count(&codes, 429) > 0 && count(&codes, refusal) <= allowed, "{codes:?}");
        assert!(fake.seen("selfsubjectaccessreviews").len() - before <= allowed);
    }
    assert_eq!(proxy.metric("tracked_workspaces").await, tracked);
    assert_lacks(&proxy.admin("/metrics").await.1, "random");
}

pub async fn only_failures_count_against_the_unproven() {
    let (fake, proxy, via) = Fake::scene(json!({"unprovenPerSecond": 1})).await;
    fake.respond("/healthz", 200, json!({}));
    fake.respond("/openapi/v2", 304, json!({}));
    fake.respond("root:foreign", 401, status(401));
    let via = via.connected().await;
    for _ in 0..20 {
        assert_eq!([via.get("/healthz").await.code, via.get("/openapi/v2").await.code], [200, 304]);
    }
    // A 401 in another workspace does not make the token unproven in this one.
    via.read("/api").await;
    via.at("root:foreign").get("/api").await.status(401);
    let unproven_clients: Vec<Client> =
        (0..200).map(|index| via.at("root:foreign").user(&index.to_string())).collect();
    tokio::join!(join_all(unproven_clients.iter().map(|unproven| unproven.get("/api"))), async {
        eventually!(fake.seen("root:foreign").len() > 3);
        for index in 0..10 {
            via.at(&format!("root:w{index}")).read("/api").await;
        }
    });
    assert!(proxy.metric("throttled_total{limit=\"unprovenPerSecond\"}").await > 100.0);
}

/// Runs with the default limits. Set `VWPROXY_WORKSPACES=3000` for the full size.
pub async fn one_controller_watches_fifty_types_in_every_workspace() {
    let workspaces: usize = std::env::var("VWPROXY_WORKSPACES").map_or(60, |count| count.parse().unwrap());
    let fake = Fake::start("h2").await;
    fake.allow_streams(100);
    let mut setup = fake.setup(json!({}));
    setup.memory_cap_kib += 50 * 64 * workspaces as u32;
    let proxy = setup.start().await;
    let open_all = async |first: usize| {
        let argo = proxy.client().user("argo").connected().await;
        let watch = async |index: usize| {
            let url = if index.is_multiple_of(50) {
                WIDGETS.to_owned()
            } else {
                format!("/apis/g{}.io/v1/things", index % 50)
            };
            argo.at(&format!("root:w{}", first + index / 50)).watch(&format!("{url}?watch=1")).await
        };
        join_all((0..200).map(watch)).await
    };
    let open: Vec<_> =
        stream::iter((0..workspaces).step_by(4)).map(open_all).buffer_unordered(4).collect().await;
    assert_eq!(proxy.status().await["openWatches"], open.len() * 200);
    let metrics = proxy.admin("/metrics").await.1;
    assert!(
        metrics.lines().filter(|line| line.starts_with("vwproxy_throttled")).all(|line| line.ends_with(" 0"))
    );
    proxy.client().at("root:w0").user("bob").read(WIDGETS).await;
}

pub async fn concurrent_source_lists_are_limited() {
    let (fake, _proxy, via) = Fake::scene(json!({"sourceLists": 2})).await;
    via.read(WIDGETS).await;
    fake.on("widgets?labelSelector", |_| Some(ScriptedResponse::Late(Duration::from_secs(2))));
    let url = format!("{WIDGETS}?labelSelector=a");
    let lists = join_all((0..6).map(async |index| via.at(&format!("root:w{index}")).read(&url).await));
    let counts = async {
        let mut counts = vec![0];
        while counts.last() != Some(&6) {
            tokio::time::sleep(Duration::from_millis(50)).await;
            counts.push(fake.seen("widgets?labelSelector").len());
        }
        counts
    };
    let counts = tokio::join!(lists, in_time("six lists", counts)).1;
    assert!([2, 4].iter().all(|turn| counts.iter().filter(|count| *count == turn).count() > 3), "{counts:?}");

    // Clients that do not read their lists do not keep a `sourceLists` slot.
    fake.on("widgets?labelSelector", |_| Some(ScriptedResponse::Stream));
    let _unread = join_all((0..2).map(|_| via.watch(&url))).await;
    via.read(WIDGETS).await;

    // One workspace's queued lists do not block another workspace's.
    fake.on("widgets?labelSelector", |_| Some(ScriptedResponse::Silence));
    let others = async {
        eventually!(fake.seen("widgets?labelSelector").len() > 8);
        // Try two workspaces, since one may share the blocked queue by chance.
        let [first, second] = ["root:w0", "root:w1"].map(|workspace| via.at(workspace));
        select(Box::pin(first.read(WIDGETS)), Box::pin(second.read(WIDGETS))).await;
    };
    tokio::select! {
        _ = join_all((0..50).map(|_| via.get(&url))) => panic!("the source never answers these"),
        () = others => {}
    }
}

pub async fn relists_are_spread_over_time() {
    let (fake, mut proxy, via) = Fake::scene(json!({"relistSpreadSeconds": 6})).await;
    fake.allow_streams(100);
    let via = via.connected().await;
    for cause in ["an old version", "a reload", "the source"] {
        let url =
            format!("{WIDGETS}?watch=1{}", if cause == "an old version" { "&resourceVersion=7" } else { "" });
        let told = join_all((0..100).map(async |_| {
            via.watch(&url).await.expect_error(410).await;
            Instant::now()
        }));
        let (times, ()) = tokio::join!(told, async {
            if cause != "an old version" {
                eventually!(proxy.status().await["openWatches"] == 100);
            }
            if cause == "a reload" {
                proxy.setup.config["replicas"][0]["labelSelector"] = "a".into();
                proxy.reload().await;
            }
            if cause == "the source" {
                fake.feed(SOURCE).await.event("ERROR", status(410)).await;
            }
        });
        assert_spread(&times);
    }
}
