//! Large object counts, many clusters and long waits, against the scripted upstream.

use std::{collections::HashSet, time::Duration};

use crate::{
    eventually,
    harness::{fake::*, store::Store, *},
};

fn padded(namespace: &str, name: &str, revision: u64, padding: &str) -> String {
    format!(
        r#"{{"metadata":{{"namespace":"{namespace}","name":"{name}","resourceVersion":"{revision}"}},"spec":"{padding}"}}"#
    )
}

/// The objects together are a third more than the proxy's memory cap.
pub async fn a_huge_namespace_streams_into_a_watch() {
    const OBJECTS: usize = 50_000;
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let mut watch = via.watch(&format!("{WIDGETS}?watch=1")).await;
    fake.on("/namespaces/huge/widgets", |_| Some(ScriptedResponse::Stream));
    fake.feed(NAMESPACES).await.event("ADDED", object("", "huge", 501)).await;
    let send = async |list: Feed| {
        let padding = "x".repeat(5_400);
        list.send(r#"{"metadata":{"resourceVersion":"10"},"items":["#).await;
        for first in (0..OBJECTS).step_by(50) {
            let items: Vec<String> =
                (first..first + 50).map(|index| padded("huge", &index.to_string(), 3, &padding)).collect();
            if !list.offer(format!("{}{}", if first == 0 { "" } else { "," }, items.join(",")).into()).await {
                return false;
            }
        }
        list.offer("]}".into()).await
    };
    let target = "/namespaces/huge/widgets?resourceVersion=10&resourceVersionMatch=Exact";
    assert!(!send(fake.feed(target).await).await, "the list is too large to be kept for other watches");
    let sending = tokio::spawn(send(fake.feed(target).await));
    for index in 0..OBJECTS {
        watch.expect(&format!("ADDED {index}")).await;
    }
    assert!(sending.await.unwrap());
}

/// Takes a minute, which is how long a reader may stall.
pub async fn a_stalled_reader_is_cut_off_alone() {
    let (fake, proxy, via) = Fake::scene(json!({})).await;
    let mut watches = Vec::new();
    for via in [via.clone(), via.http1(), via] {
        watches.push((via.watch(&unshared(WIDGETS)).await, fake.feed(SOURCE).await));
    }
    let (mut reading, feed) = watches.pop().unwrap();
    let padding = "x".repeat(200_000);
    let mut stalled = Vec::new();
    for (watch, feed) in watches {
        let event =
            format!("{{\"type\":\"MODIFIED\",\"object\":{}}}\n", padded("both", "large", 11, &padding));
        // Send far more than fits in the buffers on the way, or under the proxy's memory cap.
        let flood = async move {
            for _ in 0..2_000 {
                if !feed.offer(event.clone().into()).await {
                    return;
                }
            }
            panic!("the proxy took all that a stalled reader left unread");
        };
        stalled.push((watch, tokio::spawn(flood)));
    }
    for revision in 11..300 {
        feed.event("MODIFIED", object("both", "small", revision)).await;
        reading.expect("MODIFIED small").await;
        if proxy.status().await["openWatches"] == 1 {
            assert!(revision > 20, "the other reader was served throughout the stall");
            break;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    assert_eq!(proxy.status().await["openWatches"], 1, "stalled readers go without reading again");
    for (mut watch, flood) in stalled {
        flood.await.unwrap();
        while let Ok(event) = watch.try_next().await {
            assert!(event.is_some(), "a stream that was cut must not look whole");
        }
    }
}

pub async fn a_quiet_provider_outlasts_compaction() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let store = Store::starting_at(10);
    store.write("provider", "widgets", "new/new", Some(json!({})));
    let source = store.clone();
    fake.on("/clusters/provider/apis/example.io", move |seen| {
        Some(match seen.target.strip_prefix("/clusters/provider")? {
            "/apis/example.io" => {
                ScriptedResponse::Json(200, json!({"versions": [{"version": "v1"}, {"version": "v2"}]}))
            }
            path if path.contains("widgets") => ScriptedResponse::Stored(source.respond("provider", path)),
            _ => ScriptedResponse::Json(200, json!({"resources": [{"name": "widgets", "namespaced": true}]})),
        })
    });
    let mut watches = Vec::new();
    for version in ["v1", "v2"] {
        watches.push(via.watch(&format!("/apis/example.io/{version}/widgets?watch=1")).await);
    }
    // Each API version has its own watch cache, whose bookmarks advance only after a list.
    eventually!(
        ["v1", "v2"].iter().all(|version| !fake.seen(&format!("{version}/widgets?limit=1")).is_empty())
    );

    store.compact();
    fake.feed(NAMESPACES).await.event("ADDED", object("", "new", 501)).await;
    for watch in &mut watches {
        watch.expect("ADDED new").await;
    }
    assert_eq!(
        fake.seen("widgets?resourceVersion=11&resourceVersionMatch=Exact").len(),
        2,
        "both met the compaction"
    );
}

fn bindings(clusters: std::ops::Range<usize>) -> Vec<Value> {
    let binding = |index| {
        let annotations = json!({"kcp.io/cluster": format!("c{index}"), "kcp.io/path": "root:stored"});
        json!({"metadata": {"name": format!("c{index}"), "resourceVersion": "5", "annotations": annotations}})
    };
    clusters.map(binding).collect()
}

pub async fn thousands_of_clusters_share_their_lookups() {
    const CLUSTERS: usize = 3_000;
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let streams = [via.at("*"), via.prefixed("/services/apiexport/provider/catalog/clusters/*")];
    let mut readers = Vec::new();
    for via in &streams {
        let mut watch = via.watch(&format!("{BINDINGS}?watch=1")).await;
        let feed = fake.feed(BINDINGS).await;
        let sending = async move {
            for batch in bindings(0..CLUSTERS).chunks(100) {
                feed.send(batch.iter().map(|binding| event("ADDED", binding.clone())).collect::<String>())
                    .await;
            }
            feed
        };
        let reading = async move {
            let mut stamped = HashSet::new();
            while stamped.len() < CLUSTERS {
                let binding = watch.next().await["object"].take();
                if let Some(path) = path(&binding) {
                    assert_eq!(path, format!("root:{}", name(&binding)));
                    stamped.insert(name(&binding));
                }
            }
        };
        readers.push(tokio::spawn(async { drop(tokio::join!(sending, reading)) }));
    }
    for reader in readers {
        reader.await.unwrap();
    }
    fake.list(BINDINGS, list(&bindings(0..CLUSTERS), 10));
    let listed = streams[0].read(BINDINGS).await;
    assert_eq!(listed["items"].as_array().unwrap().iter().filter_map(path).count(), CLUSTERS);
    let lookups = fake.seen("/clusters/c").len() + fake.seen("/clusters/root:c").len();
    assert_eq!(lookups, 2 * CLUSTERS, "one by name and one by path, for all streams together");
}

pub async fn a_flood_of_lookups_is_bounded() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    fake.on("/clusters/c", |seen| (!seen.target.contains("consumer")).then_some(ScriptedResponse::Silence));
    fake.list("*/apis/apis.kcp.io", list(&bindings(0..200), 10));
    assert_eq!(via.at("*").names(BINDINGS).await.len(), 200);
    via.read(WIDGETS).await;
    let hanging = fake.seen("/clusters/c").iter().filter(|seen| !seen.target.contains("consumer")).count();
    // 32 lookups run at a time. On a busy machine, the first 32 may time out and 32 more start.
    assert!((32..=64).contains(&hanging), "{hanging}");
}

/// Forty watches with a feed each would hold some 20 MB. The budget has room for eight.
pub async fn unread_watches_are_bounded_together() {
    let (fake, proxy, via) = Fake::scene(json!({"unreadMegabytes": 5})).await;
    let (padding, frozen) = ("x".repeat(20_000), via.user("frozen").connected().await);
    let event = move |revision| {
        format!("{{\"type\":\"ADDED\",\"object\":{}}}\n", padded("both", "w", revision, &padding))
    };
    let mut floods = tokio::task::JoinSet::new();
    let mut flood = |feed: Feed, events: u64| {
        let event = event.clone();
        floods.spawn(async move {
            for revision in 11..11 + events {
                if !feed.offer(event(revision).into()).await {
                    return;
                }
            }
            std::future::pending().await
        });
    };
    // Each pause of this reader counts against the budget too.
    let mut slow = via.watch(&unshared(WIDGETS)).await;
    flood(fake.feed(SOURCE).await, 300);
    let mut watches = Vec::new();
    for _ in 0..40 {
        watches.push(frozen.watch(&unshared(WIDGETS)).await);
        flood(fake.feed(SOURCE).await, 300);
    }
    let mut read = 0;
    eventually!({
        tokio::time::sleep(Duration::from_millis(1_500)).await;
        for _ in 0..10 {
            slow.expect("ADDED w").await;
            read += 1;
        }
        assert!(proxy.metric("unread_bytes").await <= f64::from(5 << 20));
        proxy.metric("unread_cut_total").await >= 30.0
    });
    assert!(proxy.metric("source_watches").await <= 11.0);
    for _ in read..300 {
        slow.expect("ADDED w").await;
    }
}
