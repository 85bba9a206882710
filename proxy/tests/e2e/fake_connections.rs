//! Connections, upgrades and credentials, against the scripted upstream.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use futures_util::future::join_all;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    eventually,
    harness::{fake::*, *},
};

pub async fn an_idle_watch_outlives_every_timeout() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let mut open = Vec::new();
    for path in [WIDGETS, BINDINGS, "/api/v1/pods"] {
        for via in [via.http1(), via.clone()] {
            open.push((via.watch(&format!("{path}?watch=1")).await, fake.feed(path).await));
        }
    }
    assert_eq!(
        via.watch(&format!("{WIDGETS}?watch=1&timeoutSeconds=1")).await.rest().await,
        [Value::Null; 0]
    );
    // The longest is the two minutes that a request's headers may take.
    tokio::time::sleep(Duration::from_secs(125)).await;
    for (mut watch, feed) in open {
        feed.event("ADDED", object("both", "late", 11)).await;
        watch.expect("ADDED late").await;
    }
    // About once a minute for all the watches together, to keep the source's bookmarks moving.
    assert!((2..=3).contains(&fake.seen("widgets?limit=1").len()));
}

pub async fn watches_leave_nothing_behind() {
    let (fake, proxy, via) = Fake::scene(json!({})).await;
    via.read(WIDGETS).await;
    let tasks = async || proxy.status().await["tasks"].as_u64().unwrap();
    let before = tasks().await;

    let mut busy = object("both", "w", 11);
    busy["data"] = "x".repeat(2000).into();
    let busy = Bytes::from(event("MODIFIED", busy));
    let (mut watches, mut feeders) = (Vec::new(), Vec::new());
    for index in 0..500 {
        let path = [WIDGETS, BINDINGS, "/api/v1/pods"][index % 3];
        watches.push(
            if index % 2 == 0 { via.http1() } else { via.clone() }.watch(&format!("{path}?watch=1")).await,
        );
        let (feed, busy) = (fake.feed(path).await, busy.clone());
        // A few write until every buffer is full and the proxy's send blocks.
        let count = if index < 6 { 20_000 } else { 10 };
        feeders.push(tokio::spawn(async move {
            for _ in 0..count {
                if !feed.offer(busy.clone()).await {
                    break;
                }
            }
            eventually!(feed.is_closed());
        }));
    }
    assert_eq!(proxy.status().await["openWatches"], 500);
    via.read(WIDGETS).await;
    drop(watches);
    for feeder in feeders {
        in_time("upstream streams to close", feeder).await.unwrap();
    }
    // Idle upstream connections stay for reuse, each with two tasks.
    let connections = 500 / u64::from(STREAM_LIMIT) + 3;
    eventually!(proxy.status().await["openWatches"] == 0 && tasks().await <= before + 2 * connections);
}

pub async fn watches_do_not_block_requests() {
    let (_fake, _proxy, via) = Fake::scene(json!({})).await;
    // From cold, all at once, and five times what one connection carries.
    let urls = [WIDGETS, "/api/v1/pods"].map(|path| format!("{path}?watch=1"));
    let _open = join_all(urls.iter().flat_map(|url| (0..5 * STREAM_LIMIT).map(|_| via.watch(url)))).await;
    via.read("/api").await;
    via.read(WIDGETS).await;
}

pub async fn upgrades_pass_or_are_refused() {
    let (_fake, _proxy, via) = Fake::scene(json!({})).await;
    via.read("/api").await;
    for protocol in ["SPDY/3.1", "websocket"] {
        let upgrading = via.http1().with("connection", "keep-alive, Upgrade").with("upgrade", protocol);
        let response = upgrading.open("GET", "/api/v1/namespaces/a/pods/p/exec", Vec::new()).await.unwrap();
        assert_eq!(
            (response.status().as_u16(), response.headers()["upgrade"].to_str().unwrap()),
            (101, protocol)
        );
        let mut tunnel = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        tunnel.write_all(b"\0\xffping").await.unwrap();
        let mut echoed = [0; 6];
        in_time("the echo", tunnel.read_exact(&mut echoed)).await.unwrap();
        assert_eq!(&echoed, b"\0\xffping");
        for path in [WIDGETS, BINDINGS] {
            assert_has(&upgrading.get(&format!("{path}?watch=1")).await.status(400), "upgraded connection");
        }
    }
}

pub async fn credentials_go_only_where_they_belong() {
    let fake = Fake::start("h2").await;
    let setup = fake.setup(json!({}));
    let (certificate, key) = &fake.client_pair;
    let identity = json!({"client-certificate-data": STANDARD.encode(certificate), "client-key-data": STANDARD.encode(key)});
    setup.write("kcp", fake.server.kubeconfig("", identity));
    let proxy = setup.start().await;
    let forged = [
        "x-remote-user",
        "x-remote-extra-scopes",
        "x-kcp-internal-deep-subjectaccessreview",
        "x-kubernetes-sharded-request",
        "x-hop",
    ];
    let via = proxy
        .client()
        .at("root:consumer")
        .user("alice")
        .http1()
        .with("impersonate-user", "bob")
        .with("x-custom", "mine");
    let via = forged
        .iter()
        .fold(via, |via, name| via.with(name, "forged"))
        .with("connection", "Impersonate-User, Authorization, X-Hop");
    for path in [WIDGETS, WIDGETS, "/api", "/apis"] {
        via.read(path).await;
    }

    let (own, callers): (Vec<Seen>, Vec<Seen>) =
        fake.seen("/").into_iter().partition(|seen| seen.showed_certificate);
    assert!(own.iter().any(|seen| seen.target.ends_with(WIDGETS)));
    for seen in &own {
        assert!(seen.headers.keys().all(|name| name == "accept" || name == "user-agent"), "{seen:?}");
    }
    let targets: Vec<&str> = callers.iter().map(|seen| seen.target.as_str()).collect();
    let review = "/clusters/consumer/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
    assert_eq!(
        targets,
        [review, "/clusters/root:consumer/api", "/clusters/root:consumer/apis"],
        "one review serves both reads"
    );
    for seen in &callers {
        assert!(
            seen.headers["authorization"] == "Bearer alice-token"
                && seen.headers["impersonate-user"] == "bob",
            "{seen:?}"
        );
        assert!(!seen.headers.values().any(|value| value == "forged"), "{seen:?}");
    }
    // Another token or another impersonation is another review.
    via.user("carol").read(WIDGETS).await;
    via.with("impersonate-group", "g").read(WIDGETS).await;
    assert_eq!(fake.seen(review).len(), 3);
    assert_lacks(&proxy.status().await.to_string(), "-token");
}

pub async fn shutdown_ends_watches_between_events() {
    let (fake, mut proxy, via) = Fake::scene(json!({})).await;
    let mut open = Vec::new();
    for path in [WIDGETS, BINDINGS] {
        let (mut watch, feed) = (via.watch(&format!("{path}?watch=1")).await, fake.feed(path).await);
        feed.send(event("ADDED", object("both", "w", 11)) + r#"{"type":"ADD"#).await;
        watch.expect("ADDED w").await;
        open.push((watch, feed));
    }
    assert!(proxy.process.terminate().await);
    for (watch, _feed) in open {
        assert_eq!(watch.rest().await, [Value::Null; 0]);
    }
}
