//! Real kcp behind a TCP relay that injects faults. No fault may reveal a hidden object, hang or leak a task.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use http_body_util::BodyExt;

use crate::{
    eventually,
    harness::{
        fake::{BINDINGS, Fake, status},
        relay::{Fault, Relay},
        servers::Server,
        *,
    },
};

const LARGE: usize = 30;

/// Makes every kind of read at once, checks what comes back, and returns how each ended.
async fn read_everything(s: &Scene) -> Vec<Result<u16, ()>> {
    let hidden = format!("{}/secret", s.within(&s.hidden));
    let reads = [
        (s.via.clone(), s.all()),
        (s.via.http1(), s.all()),
        (s.via.accept(TABLE), s.all()),
        (s.via.clone(), s.within(&s.hidden)),
        (s.via.clone(), hidden.clone()),
        (s.via.clone(), format!("{}?watch=1&timeoutSeconds=2", s.all())),
        (s.via.clone(), BINDINGS.to_owned()),
        (s.via.clone(), "/apis".to_owned()),
        (s.via.clone(), "/api/v1/namespaces".to_owned()),
    ];
    let read = async |(client, url): &(Client, String)| {
        let (head, mut body) = client.open("GET", url, Vec::new()).await.map_err(drop)?.into_parts();
        let mut bytes = Vec::new();
        while let Some(frame) = in_time(url, body.frame()).await {
            bytes.extend(frame.map_err(drop)?.into_data().unwrap_or_default());
            assert!(memchr::memmem::find(&bytes, b"secret-red").is_none(), "{url} showed a hidden object");
        }
        let reply = client::Reply { code: head.status.as_u16(), headers: head.headers, body: bytes.into() };
        match reply.code {
            200 if *url == s.all() => {
                assert_eq!(names(&reply.json()).len(), LARGE + 1, "a short list looks whole")
            }
            200 => assert_ne!(*url, hidden),
            // The scripted 429 has no Retry-After of its own.
            429 => assert_eq!(reply.json()["code"], 429),
            code => drop(reply.status(code)),
        }
        Ok(reply.code)
    };
    join_all(reads.iter().map(read)).await
}

async fn is_healthy(s: &Scene) -> bool {
    read_everything(s).await.into_iter().all(|outcome| matches!(outcome, Ok(200 | 404)))
}

pub async fn no_fault_shows_hangs_or_leaks(mut s: Scene) {
    for index in 0..LARGE {
        s.add_widget(&s.both, &format!("w{index}"), json!({"annotations": {"a": "x".repeat(10_000)}})).await;
    }
    let (kcp, throttling) = (s.upstreams.kcp.clone(), Fake::start("h2").await);
    throttling.respond("/", 429, status(429));
    let mut relay = Relay::to(kcp.port).await;
    let through = Server { port: relay.port, ca: format!("{}{}", kcp.ca, throttling.server.ca) };
    s.proxy.setup.write("kcp", through.kubeconfig("", json!({"token": "vwproxy-token"})));
    s.proxy.setup.config["timeouts"] = json!({"answerSeconds": 5});
    s.proxy.restart().await;
    eventually!(is_healthy(&s).await);
    eventually!(s.proxy.metric("requests_in_flight").await == 0.0);
    // The watches on CRDs start once a workspace has been in use for a few seconds, and then stay.
    eventually!({
        read_everything(&s).await;
        s.proxy.status().await["trackedWorkspaces"]
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["watchesTypes"] == true)
    });
    let (tasks, streams) = (s.proxy.busy_tasks().await, s.proxy.metric("upstream_streams").await);

    for (fault, expected) in [
        ("down", vec![Ok(503)]),
        ("slow", vec![Ok(504), Err(())]),
        ("silent", vec![Ok(504)]),
        ("cut", vec![Err(())]),
        ("429", vec![Ok(429)]),
        ("restart", vec![Ok(502), Ok(503), Err(())]),
    ] {
        match fault {
            "down" => relay.stop().await,
            "slow" => relay.set(Fault::Slow(Duration::from_secs(6))),
            "silent" => relay.set(Fault::Silent),
            "cut" => relay.set(Fault::CutAfter(100_000)),
            "429" => relay.start(throttling.server.port).await,
            _ => relay.set(Fault::Slow(Duration::from_millis(100))),
        }
        let (first, ()) = tokio::join!(read_everything(&s), async {
            if fault == "restart" {
                tokio::time::sleep(Duration::from_millis(1500)).await;
                relay.start(kcp.port).await;
            }
        });
        let outcomes: BTreeSet<_> = first.into_iter().chain(read_everything(&s).await).collect();
        assert!(expected.iter().any(|outcome| outcomes.contains(outcome)), "{fault} gave {outcomes:?}");

        relay.set(Fault::None);
        relay.start(kcp.port).await;
        eventually!(is_healthy(&s).await);
    }
    for series in ["requests_in_flight", "open_watches{route=\"replica\"}", "index_age_seconds"] {
        eventually!(s.proxy.metric(series).await == 0.0);
    }
    eventually!(s.proxy.busy_tasks().await <= tasks && s.proxy.metric("upstream_streams").await <= streams);
}
