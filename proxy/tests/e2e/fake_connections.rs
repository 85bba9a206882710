//! Connections, upgrades and credentials, against the scripted upstream.

use std::{collections::HashSet, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use futures_util::future::join_all;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    eventually,
    harness::{
        fake::*,
        pki::{Ca, Pair},
        relay::{Fault, Relay},
        *,
    },
};

/// Waits in real time with the default timeouts, so only the full tier runs it. In the default tier,
/// `fake_lifecycle` checks the same with timeouts of a few seconds.
pub async fn an_idle_watch_outlives_every_timeout() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let mut open = Vec::new();
    for path in [WIDGETS, BINDINGS, "/api/v1/pods"] {
        for via in [via.http1(), via.clone()] {
            open.push((via.watch(&unshared(path)).await, fake.feed(path).await));
        }
    }
    assert_eq!(
        via.watch(&format!("{WIDGETS}?watch=1&timeoutSeconds=1")).await.rest().await,
        [Value::Null; 0]
    );
    // The longest timeout is `idleSeconds`, 120 by default.
    tokio::time::sleep(Duration::from_secs(125)).await;
    for (mut watch, feed) in open {
        feed.event("ADDED", object("both", "late", 11)).await;
        watch.expect("ADDED late").await;
    }
    // To advance bookmarks, the proxy lists the source about once a minute for all watches together.
    let is_for_bookmarks = |seen: &&Seen| {
        seen.headers["accept"] == METADATA_LIST.replace("v=v1;g=meta.k8s.io", "g=meta.k8s.io;v=v1")
    };
    assert!((2..=3).contains(&fake.seen("widgets?limit=1").iter().filter(is_for_bookmarks).count()));
}

pub async fn watches_leave_nothing_behind() {
    let (fake, proxy, via) = Fake::scene(json!({})).await;
    via.read(WIDGETS).await;
    let before = proxy.busy_tasks().await;

    let mut busy = object("both", "w", 11);
    busy["data"] = "x".repeat(2000).into();
    let busy = Bytes::from(event("MODIFIED", busy));
    let (mut watches, mut feeders) = (Vec::new(), Vec::new());
    for index in 0..500 {
        let path = [WIDGETS, BINDINGS, "/api/v1/pods"][index % 3];
        watches.push(if index % 2 == 0 { via.http1() } else { via.clone() }.watch(&unshared(path)).await);
        let (feed, busy) = (fake.feed(path).await, busy.clone());
        // A few upstream watches send events until every buffer is full and the proxy's send blocks.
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
    eventually!(proxy.status().await["openWatches"] == 0 && proxy.busy_tasks().await <= before);
}

pub async fn watches_do_not_block_requests() {
    let (_fake, _proxy, via) = Fake::scene(json!({})).await;
    // With no upstream connection open yet, start five times one connection's stream limit at once.
    let urls = [WIDGETS, "/api/v1/pods"].map(|path| format!("{path}?watch=1"));
    let _open = join_all(urls.iter().flat_map(|url| (0..5 * STREAM_LIMIT).map(|_| via.watch(url)))).await;
    via.read("/api").await;
    via.read(WIDGETS).await;
}

pub async fn upgrades_pass() {
    let mut fake = Fake::start("h2").await;
    fake.serve_as(&Ca::new("named"), "kcp.internal");
    let setup = fake.setup(json!({}));
    setup.write(
        "kcp",
        setup.read("kcp").replace(r#""server":"#, r#""tls-server-name":"kcp.internal","server":"#),
    );
    let proxy = setup.start().await;
    let via = proxy.client().at("root:consumer").user("alice");
    via.read("/api").await;
    fake.respond("/refused", 403, status(403));
    for protocol in ["SPDY/3.1", "websocket"] {
        for path in ["/api/v1/namespaces/a/pods/p/exec", "/any/path", "/api/v1/pods?watch=1"] {
            via.echo("GET", path, protocol).await;
        }
        let upgrading = via.http1().with("connection", "Upgrade").with("upgrade", protocol);
        assert_eq!(upgrading.get("/refused").await.status(403), "scripted failure");
    }
    assert!(fake.seen("/").iter().all(|seen| seen.connection.server_name.as_deref() == Some("kcp.internal")));
    eventually!(proxy.metric("open_tunnels").await == 0.0);
}

pub async fn writes_survive_goaway() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    fake.respond("/configmaps", 201, json!({}));
    via.read("/api").await;
    let write = async |index: usize| {
        // Every tenth body is too large for the proxy to buffer and retry.
        let body = json!([index, "x".repeat(if index.is_multiple_of(10) { 300_000 } else { 10 })]);
        tokio::time::sleep(Duration::from_millis(5 * index as u64)).await;
        if index.is_multiple_of(7) {
            fake.go_away();
        }
        eventually!(match via.send("POST", "/api/v1/configmaps", &body).await {
            reply if reply.code == 503 => reply.status(503).is_empty(),
            reply => reply.ok().is_object(),
        });
    };
    join_all((0..100).map(write)).await;
    let seen = fake.seen("/configmaps");
    let mut applied: Vec<usize> =
        seen.iter().map(|seen| serde_json::from_slice::<(usize, String)>(&seen.body).unwrap().0).collect();
    applied.sort();
    assert_eq!(applied, Vec::from_iter(0..100));
    assert!(seen.iter().map(|seen| seen.connection.peer_port).collect::<HashSet<_>>().len() > 1);
}

pub async fn a_bad_token_never_shares_a_connection_with_a_working_one() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    fake.on("/", |seen| {
        let is_good =
            seen.headers.get("authorization").is_some_and(|token| token.as_bytes().ends_with(b"-token"));
        (!is_good).then(|| ScriptedResponse::Json(401, status(401)))
    });
    via.read("/api").await;
    let bad =
        [via.token("wrong"), via.token(""), via.with("authorization", "Basic eA=="), via.token("other")];
    join_all((0..40).map(async |index| {
        bad[index % 4].get("/apis/bad").await.status(401);
        via.read("/api?good").await;
    }))
    .await;
    let ports = |part| fake.seen(part).iter().map(|seen| seen.connection.peer_port).collect::<HashSet<_>>();
    assert!(ports("/apis/bad").is_disjoint(&ports("/api?good")));
}

pub async fn unread_responses_hold_up_nobody_else() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    fake.allow_streams(100);
    fake.on("/pods", |_| Some(ScriptedResponse::Stream));
    let (alice, bob) = (via.connected().await, via.user("bob"));
    join_all([alice.read("/api"), bob.read("/api")]).await;
    let mut unread = Vec::new();
    for _ in 0..60 {
        let (answer, feed) = (alice.watch("/api/v1/pods").await, fake.feed("/pods").await);
        let flood = async move { while feed.offer(vec![b' '; 64 << 10].into()).await {} };
        unread.push((answer, AbortOnDropHandle::new(tokio::spawn(flood))));
    }
    fake.respond("/large", 200, json!("x".repeat(3 << 20)));
    for _ in 0..10 {
        tokio::time::sleep(Duration::from_millis(200)).await;
        assert_eq!(bob.read("/large").await.as_str().unwrap().len(), 3 << 20);
    }
    assert_eq!(fake.seen("/large")[9].connection.peer_port, fake.seen("/pods")[59].connection.peer_port);
}

pub async fn pings_find_a_connection_that_has_stopped() {
    let fake = Fake::start("h2").await;
    let (relay, setup) = (Relay::to(fake.server.port).await, fake.setup(json!({})));
    setup.write(
        "kcp",
        setup.read("kcp").replace(&fake.server.url(), &format!("https://127.0.0.1:{}", relay.port)),
    );
    let proxy = setup.start().await;
    let via = proxy.client().at("root:consumer").user("alice");
    let (mut passed, mut replica) =
        (via.watch("/api/v1/pods?watch=1").await, via.watch(&format!("{WIDGETS}?watch=1")).await);
    let _stuck = fake.feed(SOURCE).await;
    relay.set(Fault::Silent);
    tokio::time::sleep(Duration::from_millis(500)).await;
    relay.set(Fault::None);

    assert!(passed.try_next().await.is_err(), "a watch that lost its upstream must not look whole");
    eventually!(via.get("/api").await.code == 200);
    fake.feed(SOURCE).await.event("ADDED", object("both", "resumed", 11)).await;
    replica.expect("ADDED resumed").await;
}

pub async fn credentials_go_only_where_they_belong() {
    let fake = Fake::start("h2").await;
    let setup = fake.setup(json!({}));
    let Pair { certificate, key } = fake.clients.user("vwproxy", &[]);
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
        fake.seen("/").into_iter().partition(|seen| seen.connection.certificate.is_some());
    assert!(own.iter().any(|seen| seen.target.ends_with(WIDGETS)));
    for seen in &own {
        assert!(
            seen.headers.keys().all(|name| ["accept", "user-agent", "audit-id"].contains(&name.as_str())),
            "{seen:?}"
        );
    }
    let targets: Vec<&str> = callers.iter().map(|seen| seen.target.as_str()).collect();
    let review = "/clusters/consumer/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
    // An impersonated read is also tried in the consumer.
    let tried = "/clusters/consumer/apis/example.io/v1/widgets?limit=1";
    assert_eq!(
        targets,
        [review, tried, "/clusters/root:consumer/api", "/clusters/root:consumer/apis"],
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
    // A different token or impersonation needs its own access review.
    via.user("carol").read(WIDGETS).await;
    via.with("impersonate-group", "g").read(WIDGETS).await;
    assert_eq!(fake.seen(review).len(), 3);
    assert_lacks(&proxy.status().await.to_string(), "-token");
}

pub async fn large_headers_get_their_own_connection() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    via.read("/api?small").await;
    let many = (0..1_900).fold(via.http1(), |via, index| via.with(&format!("x-{index}"), &"x".repeat(40)));
    for large in [via.http1().with("impersonate-user", &"x".repeat(200 << 10)), many] {
        large.read("/api?large").await;
        large.read(WIDGETS).await;
    }
    let is_large = |seen: &Seen| seen.headers.contains_key("impersonate-user") || seen.headers.len() > 1_000;
    let (large, small): (Vec<_>, Vec<_>) = fake.seen("/").into_iter().partition(is_large);
    let ports = |seen: &[Seen]| seen.iter().map(|seen| seen.connection.peer_port).collect::<HashSet<_>>();
    assert_eq!(ports(&large).len(), 4, "two requests, a review and the read that it tries");
    assert!(ports(&large).is_disjoint(&ports(&small)));
}

pub async fn a_relay_is_trusted_by_what_its_server_makes_of_it() {
    let refusal =
        |user: &str| json!({"code": 403, "message": format!("forbidden: User \"{user}\" cannot get")});
    // Each case: the user that the server derives from the certificate alone, whether the server reads
    // X-Remote-User, and the status that the client gets.
    for (alone, reads_headers, code) in
        [("system:anonymous", true, 200), ("system:anonymous", false, 503), ("front", true, 503)]
    {
        let (fake, users) = (Fake::start("h2").await, Ca::new("users"));
        fake.on("/clusters/root/api", move |seen| {
            let named = seen.headers.get("x-remote-user").filter(|_| reads_headers);
            Some(ScriptedResponse::Json(403, refusal(named.map_or(alone, |user| user.to_str().unwrap()))))
        });
        let mut setup = fake.setup(json!({}));
        fake.clients.user("front", &[]).write(setup.path("relay"));
        setup.write("users.crt", &users.pem);
        setup.config["listen"]["clientCAFile"] = "users.crt".into();
        setup.config["upstream"]["requestHeader"] = json!({"certFile": "relay.crt", "keyFile": "relay.key"});
        let proxy = setup.start().await;
        let alice = proxy.client().at("root:consumer").certified(&users.user("alice", &[])).user("bob");
        let alice =
            alice.with("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.eA, v5.channel");
        assert_eq!(alice.get("/api").await.code, code, "{alone} {reads_headers}");
        let relayed = fake.seen("consumer/api");
        assert_eq!(relayed.len(), usize::from(code == 200));
        for Seen { headers, .. } in relayed {
            assert!(
                !headers.contains_key("authorization") && headers["sec-websocket-protocol"] == "v5.channel"
            );
        }
    }
}
