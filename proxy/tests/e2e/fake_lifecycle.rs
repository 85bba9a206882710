//! Timeouts and shutdown, against the scripted upstream.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    eventually,
    harness::{client::assert_echoes, fake::*, *},
};

async fn with_timeouts(timeouts: Value) -> (Fake, Proxy, Client) {
    let fake = Fake::start("h2").await;
    fake.allow_streams(100);
    let mut setup = fake.setup(json!({}));
    setup.config["timeouts"] = timeouts;
    let proxy = setup.start().await;
    let via = proxy.client().at("root:consumer").user("alice");
    (fake, proxy, via)
}

/// Sends `text` and nothing more, and returns all that comes until the proxy closes the connection.
async fn until_closed(client: &Client, text: &str) -> String {
    let (mut stream, mut response) = (client.dial().await.unwrap(), Vec::new());
    stream.write_all(text.as_bytes()).await.unwrap();
    drop(in_time("the connection to close", stream.read_to_end(&mut response)).await);
    String::from_utf8_lossy(&response).into_owned()
}

pub async fn idle_peers_time_out_but_watches_do_not() {
    let seconds = json!({"headerSeconds": 3, "bodySeconds": 2, "idleSeconds": 2, "answerSeconds": 4, "unreadSeconds": 2});
    let (fake, proxy, via) = with_timeouts(seconds).await;
    fake.on("/p/log", |_| Some(ScriptedResponse::Stream));
    let mut open = Vec::new();
    for path in [WIDGETS, BINDINGS, "/api/v1/pods", "/api/v1/namespaces/a/pods/p/log"] {
        for via in [via.http1(), via.clone()] {
            open.push((via.watch(&unshared(path)).await, fake.feed(path).await));
        }
    }
    let mut tunnel = via.echo("GET", "/api/v1/namespaces/a/pods/p/exec", "websocket").await;

    let mut no_handshake = tokio::net::TcpStream::connect(("127.0.0.1", proxy.setup.port)).await.unwrap();
    let (http1, head) = (via.http1(), "/clusters/root:consumer/api HTTP/1.1\r\nhost: a\r\n");
    let post = |length: usize| format!("POST {head}content-length: {length}\r\n\r\nhalf");
    let texts = [
        format!("GET {head}"),
        format!("GET {head}\r\n"),
        post(100),
        post(1 << 20),
        post(100).replace("/api ", "/api/v1/nodes/n/proxy "),
    ];
    let [half_headers, idle, small_body, large_body, proxied_body] =
        &join_all(texts.iter().map(|text| until_closed(&http1, text))).await[..]
    else {
        unreachable!()
    };
    assert_eq!(half_headers, "");
    assert!(idle.starts_with("HTTP/1.1 200"), "{idle}");
    for response in [small_body, large_body, proxied_body] {
        assert!(response.starts_with("HTTP/1.1 408") && response.contains(r#""code":408"#), "{response}");
    }
    until_closed(&via, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await;
    assert_eq!(in_time("the connection to close", no_handshake.read(&mut [0])).await.unwrap(), 0);

    fake.on("/silent", |_| Some(ScriptedResponse::Silence));
    fake.on("/secrets", |_| Some(ScriptedResponse::Stream));
    let (unanswered, unfinished) =
        tokio::join!(via.get("/silent"), via.try_send("GET", "/api/v1/secrets", Vec::new()));
    assert_has(&unanswered.status(504), "no answer within 4s");
    assert!(unfinished.is_err());
    for (via, url) in
        [(&via, "/api/v1/secrets"), (&http1, "/api/v1/secrets?watch=1"), (&via, "/other?watch=1")]
    {
        let (_unread, feed) = (via.watch(url).await, fake.feed(url).await);
        in_time("an unread answer to be cut", async {
            while feed.offer(vec![b'\n'; 1 << 20].into()).await {}
        })
        .await;
    }

    assert_echoes(&mut tunnel).await;
    for (mut watch, feed) in open {
        feed.event("ADDED", object("both", "late", 11)).await;
        watch.expect("ADDED late").await;
    }
}

pub async fn sigterm_finishes_requests_and_ends_watches_between_events() {
    let (fake, mut proxy, via) = with_timeouts(json!({"shutdownSeconds": 60})).await;
    eventually!(proxy.admin("/readyz").await.0 == 200);
    let whole = event("ADDED", object("both", "w", 11));
    let (start, rest) = whole.split_at(20);
    let mut open = Vec::new();
    for path in [WIDGETS, BINDINGS] {
        let (mut watch, feed) = (via.watch(&format!("{path}?watch=1")).await, fake.feed(path).await);
        feed.send(format!("{whole}{start}")).await;
        watch.expect("ADDED w").await;
        open.push((watch, feed));
    }
    // Pass-through watches that have already forwarded half an event, in each encoding.
    fake.on("/protobuf", |_| {
        Some(ScriptedResponse::StreamWith("content-type", "application/vnd.kubernetes.protobuf;stream=watch"))
    });
    fake.on("/gzip", |_| Some(ScriptedResponse::StreamWith("content-encoding", "gzip")));
    let mut passing = Vec::new();
    for (path, sent, then, expected) in [
        ("/api/v1/pods", start, format!("{rest}{start}"), whole.as_str()),
        ("/api/v1/protobuf", "\0\0\0\x04a\n", "cd\0\0".into(), "\0\0\0\x04a\ncd"),
        ("/api/v1/gzip", "opaque", String::new(), "opaque"),
    ] {
        let (watch, feed) = (via.watch(&format!("{path}?watch=1")).await, fake.feed(path).await);
        feed.send(sent.to_owned()).await;
        passing.push((watch, feed, then, expected));
    }
    fake.on("widgets?labelSelector", |_| Some(ScriptedResponse::Stream));
    let (slow, list_feed) =
        (via.http1().watch(&format!("{WIDGETS}?labelSelector=a")).await, fake.feed("labelSelector").await);
    let mut tunnel = via.echo("GET", "/api/v1/namespaces/a/pods/p/exec", "SPDY/3.1").await;
    let mut websocket_watch = via.echo("GET", "/api/v1/pods?watch=1", "websocket").await;

    proxy.process.signal("TERM");
    eventually!(proxy.admin("/readyz").await.0 == 503);
    for (watch, _feed) in open {
        assert_eq!(watch.rest().await, [Value::Null; 0]);
    }
    tokio::time::sleep(Duration::from_millis(400)).await;
    for (watch, feed, then, expected) in passing {
        feed.offer(then.into()).await;
        assert_eq!(in_time("the end", watch.body.collect()).await.unwrap().to_bytes(), expected);
    }
    assert!(via.try_send("GET", "/api", Vec::new()).await.is_err(), "no new connection is taken");
    list_feed.send(list(&[object("both", "late", 3), object("hidden", "secret", 4)], 10).to_string()).await;
    drop(list_feed);
    assert_eq!(names(&slow.rest().await[0]), ["late"]);
    assert_eq!(in_time("the watch to end", websocket_watch.read(&mut [0])).await.unwrap_or(0), 0);
    assert_echoes(&mut tunnel).await;
    drop(tunnel);
    assert!(proxy.process.exits_well().await);
    assert_lacks(&proxy.process.log(), "cutting");
}

pub async fn a_shutdown_spreads_watches_and_has_a_deadline() {
    let (fake, mut proxy, via) = with_timeouts(json!({"shutdownSeconds": 8})).await;
    fake.on("/silent", |_| Some(ScriptedResponse::Silence));
    let via = via.connected().await;
    let ended = join_all((0..200).map(async |index| {
        let watch = via.watch(&format!("{}?watch=1", [WIDGETS, "/api/v1/pods"][index % 2])).await;
        assert_eq!(watch.rest().await, [Value::Null; 0]);
        Instant::now()
    }));
    let (times, never_answered, ()) =
        tokio::join!(ended, via.try_send("GET", "/silent", Vec::new()), async {
            eventually!(proxy.status().await["openWatches"] == 200);
            proxy.process.signal("TERM");
        });
    assert_spread(&times);
    assert!(never_answered.is_err());
    assert!(proxy.process.exits_well().await);
}
