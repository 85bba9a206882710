//! Callers who stop reading a stream of small frames, against the scripted upstream.

use bytes::Bytes;
use futures_util::future::join_all;

use crate::harness::{fake::*, *};

const PODS: &str = "/api/v1/namespaces/a/pods";

pub async fn logs_and_proxied_streams_share_no_connection() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    fake.respond(PODS, 200, json!({}));
    via.read("/api").await;
    let port = async |path: &str| {
        via.read(&format!("{PODS}{path}")).await;
        fake.seen(PODS).pop().unwrap().connection.peer_port
    };
    let mut ports = vec![port("").await];
    for path in ["/p/log", "/p/log?follow=false", "/log?follow=true", "/proxy"] {
        assert_eq!(port(path).await, ports[0], "{path}");
    }
    for path in
        ["/p/log?follow=true", "/p/log?follow=1", "/p/%6cog?follow=true", "/p/proxy", "/p:80/proxy/a/b"]
    {
        let port = port(path).await;
        assert!(!ports.contains(&port), "{path}");
        ports.push(port);
    }
}

/// Each kind of stream leaves more small frames unread than h2 allows a connection by default.
pub async fn paused_streams_end_nobodys_watch() {
    let (fake, mut proxy, via) = Fake::scene(json!({})).await;
    // On a busy machine, filling the streams takes longer than the default.
    proxy.setup.config["timeouts"] = json!({"unreadSeconds": 3_600});
    proxy.reload().await;
    fake.allow_streams(100);
    fake.on("/log", |_| Some(ScriptedResponse::Stream));
    let (alice, bob) = (via.clone(), via.user("bob"));
    join_all([alice.read("/api"), bob.read("/api")]).await;
    let mut watch = bob.watch("/api/v1/secrets?watch=1").await;
    let bobs_feed = fake.feed("/secrets").await;

    // With no window, this client takes no byte of any body.
    let mut builder = h2::client::Builder::new();
    let handshake = builder.initial_window_size(0).handshake::<_, Bytes>(alice.dial().await.unwrap());
    let (sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let small_event = event("ADDED", json!({"metadata": {"name": "the-small-pod"}}));
    let mut paused = Vec::new();
    for (path, frame, streams, frames) in
        [("/p/log?follow=true", "\n".to_owned(), 2, 40_000), ("?watch=1", small_event, 24, 3_800)]
    {
        for _ in 0..streams {
            let request = http::Request::get(format!("https://127.0.0.1/clusters/root:consumer{PODS}{path}"));
            let request = request.header("authorization", "Bearer alice-token").body(()).unwrap();
            let response = sender.clone().ready().await.unwrap().send_request(request, true).unwrap().0;
            let (response, feed) = (response.await.unwrap(), fake.feed(PODS).await);
            for _ in 0..frames {
                in_time("room for a frame", feed.send(frame.clone())).await;
            }
            bobs_feed.event("ADDED", object("a", "alive", 11)).await;
            watch.expect("ADDED alive").await;
            paused.push((response, feed));
        }
    }
    assert!(paused.iter().all(|(_, feed)| !feed.is_closed()));
    let port = |part| fake.seen(part).pop().unwrap().connection.peer_port;
    assert_eq!(port("/pods?watch"), port("/secrets"));
}
