//! Odd framing and broken bodies, from the scripted upstream.

use std::io::Write;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{fake::*, *};

const PODS: &str = "/api/v1/pods";

/// Opens a watch of `path`, and returns it with upstream's end of the stream.
async fn open(fake: &Fake, via: &Client, path: &str) -> (client::Watch, Feed) {
    let from = if path == WIDGETS { version(&via.read(WIDGETS).await) } else { "10".into() };
    (via.watch(&format!("{path}?watch=1&resourceVersion={from}")).await, fake.feed(path).await)
}

pub async fn events_arrive_whole_and_at_once() {
    for upstream in ["h2", "http/1.1"] {
        let fake = Fake::start(upstream).await;
        let proxy = fake.setup(json!({})).start().await;
        let via = proxy.client().at("root:consumer").user("alice");
        for (via, path) in
            [via.http1(), via].iter().flat_map(|via| [WIDGETS, BINDINGS, PODS].map(|path| (via, path)))
        {
            // A small event is flushed at once, without waiting for more data.
            let (mut watch, feed) = open(&fake, via, path).await;
            feed.event("ADDED", object("both", "small", 11)).await;
            watch.expect("ADDED small").await;

            let events: String = (0..1000)
                .map(|index| event("ADDED", object("both", &format!("é\"{index}"), 12 + index)))
                .collect();
            let send = async {
                let (mut rest, mut seed) = (Bytes::from(events), 1_usize);
                while !rest.is_empty() {
                    seed = seed * 75 % 65_537;
                    feed.send(rest.split_to(rest.len().min(1 + seed % 600))).await;
                }
            };
            let receive = async {
                for index in 0..1000 {
                    watch.expect(&format!("ADDED é\"{index}")).await;
                }
            };
            tokio::join!(send, receive);
            drop(watch);
            crate::eventually!(feed.is_closed());
        }
    }
}

pub async fn gzip_members_arrive_one_by_one() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let via = via.with("accept-encoding", "gzip");
    let member = |index: u64| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder
            .write_all(event("ADDED", object("both", &format!("w{index}"), 11 + index)).as_bytes())
            .unwrap();
        encoder.finish().unwrap()
    };
    for path in [WIDGETS, BINDINGS, PODS] {
        fake.on(path, |seen| {
            seen.target.contains("watch=").then_some(ScriptedResponse::StreamWith("content-encoding", "gzip"))
        });
        let (mut watch, feed) = open(&fake, &via, path).await;
        for index in 0..3 {
            feed.send(member(index)).await;
            if path == PODS {
                assert_eq!(
                    in_time("a member", watch.body.frame()).await.unwrap().unwrap().into_data().unwrap(),
                    member(index)
                );
            } else {
                watch.expect(&format!("ADDED w{index}")).await;
            }
        }
        assert_eq!(fake.seen(path).last().unwrap().headers.contains_key("accept-encoding"), path == PODS);
    }
}

pub async fn a_huge_list_streams_under_the_memory_cap() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    fake.on(WIDGETS, |_| Some(ScriptedResponse::Stream));
    let mut body = via.watch(WIDGETS).await.body;
    let feed = fake.feed(WIDGETS).await;
    let item = |namespace| {
        let mut item = object(namespace, "w", 3);
        item["data"] = "x".repeat(100_000).into();
        item.to_string()
    };
    // The response begins before upstream's has ended.
    feed.send(format!("{{\"items\":[{}", item("both"))).await;
    let mut received =
        in_time("the first bytes", body.frame()).await.unwrap().unwrap().into_data().unwrap().len();

    let pair = Bytes::from(format!(",{},{}", item("both"), item("hidden")));
    let send = async move {
        for _ in 0..2500 {
            feed.send(pair.clone()).await;
        }
        feed.send(r#"],"metadata":{"resourceVersion":"10"}}"#).await;
    };
    let receive = async {
        while let Some(frame) = in_time("more of the list", body.frame()).await {
            received += frame.unwrap().into_data().unwrap().len();
        }
    };
    tokio::join!(send, receive);
    assert_eq!(received / 1_000_000, 250, "half of 500 MB");
}

pub async fn broken_bodies_are_aborted() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let good = list(&[object("both", "a", 1), object("hidden", "b", 2)], 10).to_string();
    let cut = good[..good.find(",{").unwrap()].to_owned();
    for via in [via.http1(), via.clone()] {
        for path in [WIDGETS, BINDINGS] {
            fake.on(path, |_| Some(ScriptedResponse::Stream));
            let broken = [
                cut.clone(),
                good.replace("}},{", "}}{"),
                good.replace("\"b\"", "b"),
                format!("{good}x"),
                "<html>".into(),
                String::new(),
            ];
            for (body, reset) in broken
                .into_iter()
                .map(|body| (body, false))
                .chain([(cut.clone(), true), (good.clone(), true)])
            {
                let upstream = async {
                    let feed = fake.feed(path).await;
                    feed.send(body.clone()).await;
                    if reset {
                        feed.abort().await;
                    }
                };
                let (reply, ()) = tokio::join!(via.try_send("GET", path, Vec::new()), upstream);
                assert!(reply.is_err(), "{path}: {body:?} gave {}", reply.unwrap().text());
            }
            fake.forget(path);

            let (mut watch, feed) = open(&fake, &via, path).await;
            feed.send(r#"{"type":"ADDED","object":{"metadata":[}}"#).await;
            assert!(watch.try_next().await.is_err(), "{path}");
        }
    }
    fake.respond("/widgets/w", 200, json!({"metadata": "confidential"}));
    assert_lacks(&via.get("/apis/example.io/v1/namespaces/both/widgets/w").await.status(502), "confidential");
}

pub async fn untouched_requests_pass_byte_for_byte() {
    let (fake, proxy, _) = Fake::scene(json!({})).await;
    let via = proxy.client().user("alice");
    let large: Vec<u8> = (0..1_000_000_u32).map(|index| index.to_le_bytes()[0]).collect();
    for via in [via.http1(), via] {
        for (target, content_type, body) in [
            (
                "/clusters/root:a:b/api/v1/namespaces/a%2Fb/pods?x=%2f&y=a+b;z&&",
                "application/vnd.kubernetes.protobuf",
                b"k8s\0\xff\xfe".to_vec(),
            ),
            ("/clusters/*/apis/example.io/v1/widgets/", "application/cbor", b"\xd9\xd9\xf7\xa0".to_vec()),
            ("/clusters/root%3Aconsumer//x/../y/%2e", "application/json", large.clone()),
            ("/services/anything/%2A?", "text/plain", Vec::new()),
        ] {
            let reply = via
                .with("content-type", content_type)
                .accept(content_type)
                .try_send("POST", target, body.clone())
                .await
                .unwrap();
            assert_eq!(reply.text(), status(404).to_string());
            let seen = fake.seen(target).pop().expect(target);
            assert_eq!((seen.method.as_str(), seen.target.as_str()), ("POST", target));
            assert!(
                seen.body == body
                    && seen.headers["content-type"] == content_type
                    && seen.headers["accept"] == content_type
            );
        }
    }
}

pub async fn bad_requests_get_a_status() {
    let (fake, proxy, via) = Fake::scene(json!({})).await;
    let via = via.http1();
    assert_has(&via.get(&format!("{WIDGETS}%zz")).await.status(400), "two hex digits");
    assert_has(
        &via.get(&format!("{WIDGETS}?watch=1&timeoutSeconds=soon")).await.status(400),
        "timeoutSeconds",
    );
    assert_has(
        &via.accept(TABLE).get(&format!("{WIDGETS}?includeObject=none")).await.status(400),
        "includeObject",
    );
    assert_has(
        &via.get(&format!("{WIDGETS}?resourceVersionMatch=Exact")).await.status(422),
        "resourceVersionMatch",
    );
    assert_has(&via.send("PURGE", WIDGETS, &Value::Null).await.status(405), "replica \"widgets\"");

    let grows_when_escaped = format!("{WIDGETS}?labelSelector={}", "a,".repeat(20_000));
    assert_has(&via.get(&grows_when_escaped).await.status(400), "too long");

    via.with("x-large", &"x".repeat(1 << 20)).read("/api").await;
    assert_eq!(fake.seen("consumer/api").pop().unwrap().headers["x-large"].len(), 1 << 20);
    assert_has(&via.with("x-large", &"x".repeat(3 << 19)).get("/api").await.status(431), "limit");

    let mut plain = tokio::net::TcpStream::connect(("127.0.0.1", proxy.setup.port)).await.unwrap();
    plain.write_all(b"GET /api HTTP/1.1\r\nHost: x\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    in_time("the refusal", plain.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 400") && answer.contains("use https://"), "{answer}");
}

pub async fn a_refusal_does_not_reset_a_stream_whose_body_is_late() {
    let (_fake, _proxy, via) = Fake::scene(json!({})).await;
    let (sender, mut connection) = h2::client::handshake(via.dial().await.unwrap()).await.unwrap();
    let mut pings = connection.ping_pong().unwrap();
    tokio::spawn(connection);
    // Refused by the parser, and by a replica's handler.
    for path in [
        "/clusters/root:consumer/api/../x",
        "/clusters/root:consumer/apis/example.io/v1/namespaces/a/widgets",
    ] {
        let request = http::Request::post(format!("https://127.0.0.1{path}")).header("content-length", 2);
        let request = request.header("authorization", "Bearer alice-token").body(()).unwrap();
        let (response, mut body) =
            sender.clone().ready().await.unwrap().send_request(request, false).unwrap();
        let mut response = in_time("the refusal", response).await.unwrap();
        assert!(response.status().is_client_error(), "{path}: {}", response.status());
        while let Some(chunk) = response.body_mut().data().await {
            chunk.unwrap();
        }
        // A reset would arrive before the answer to this ping.
        pings.ping(h2::Ping::opaque()).await.unwrap();
        body.send_data("{}".into(), true).unwrap();
    }
}
