//! Shared watches, against the scripted upstream, which counts the requests to the source.

use futures_util::future::join_all;

use crate::{
    eventually,
    harness::{fake::*, store::Store, *},
};

fn watch_from(version: &str) -> String {
    format!("{WIDGETS}?watch=1&resourceVersion={version}")
}

pub async fn callers_share_one_watch_and_get_only_their_own() {
    let (fake, proxy, via) = Fake::scene(json!({})).await;
    fake.list("/clusters/rich/api/v1/namespaces", list(&[object("", "both", 1), object("", "more", 1)], 500));
    let (rich, start) = (via.at("root:rich").user("bob"), version(&via.read(WIDGETS).await));
    let mut watches = Vec::new();
    for (via, rest, expected) in [
        (&via, "widgets?watch=1", &["a", "c", "end"][..]),
        (&via.http1(), "namespaces/more/widgets?watch=1", &[]),
        (&rich, "widgets?watch=1", &["a", "b", "c", "end"]),
        (&rich, "namespaces/more/widgets?watch=1", &["b"]),
        (&rich, "widgets?watch=1&fieldSelector=metadata.name%3D%3Dend", &["end"]),
        (&rich, "watch/namespaces/both/widgets/c", &["c"]),
    ] {
        let url = format!(
            "/apis/example.io/v1/{rest}{}timeoutSeconds=8",
            if rest.contains('?') { "&" } else { "?" }
        );
        watches.push((via.watch(&url).await, expected));
    }
    let feed = fake.feed(SOURCE).await;
    for (revision, at) in (11..).zip(["both/a", "more/b", "both/c", "nobodys/d", "both/end"]) {
        let (namespace, name) = at.split_once('/').unwrap();
        feed.event("ADDED", object(namespace, name, revision)).await;
    }
    watches[0].0.expect("ADDED a").await;
    watches[0].1 = &["c", "end"];
    // A late watch gets the earlier events from the ring buffer.
    watches.push((via.watch(&(watch_from(&start) + "&timeoutSeconds=2")).await, &["a", "c", "end"]));
    assert_eq!(proxy.metric("source_watches").await, 1.0);
    for (watch, expected) in watches {
        assert_eq!(
            watch.rest().await.iter().map(|event| name(&event["object"])).collect::<Vec<_>>(),
            expected
        );
    }
    assert_eq!(fake.seen("widgets?watch").len(), 1);
    eventually!(feed.is_closed());

    // Watches with different selectors that only the source can evaluate do not share a feed.
    let mut apart = Vec::new();
    for (via, query) in [
        (&via, ""),
        (&via, "&labelSelector=a"),
        (&via, "&fieldSelector=spec.x%3D1"),
        (&via.accept(METADATA), ""),
    ] {
        apart.push(via.watch(&(watch_from(&start) + query)).await);
    }
    assert_eq!(proxy.metric("source_watches").await, 4.0);
}

pub async fn a_late_joiner_catches_up_and_attaches() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let mut cursors = Vec::new();
    for revision in [3, 10, 20] {
        fake.list(SOURCE, list(&[], revision));
        cursors.push(version(&via.read(WIDGETS).await));
    }
    // A 410 for one watch does not end the others, even those that had joined its feed.
    let mut expired = via.watch(&watch_from(&cursors[0])).await;
    let mut first = via.watch(&watch_from(&cursors[2])).await;
    fake.feed("resourceVersion=3&").await.event("ERROR", status(410)).await;
    expired.expect_error(410).await;
    let oldest = fake.feed("resourceVersion=20&").await;
    oldest.event("ADDED", object("both", "at21", 21)).await;
    oldest.event("ADDED", object("both", "at22", 22)).await;
    first.expect("ADDED at21").await;

    let mut late = via.watch(&watch_from(&cursors[1])).await;
    let behind = fake.feed("resourceVersion=10&").await;
    for revision in [15, 21] {
        behind.event("ADDED", object("both", &format!("at{revision}"), revision)).await;
        late.expect(&format!("ADDED at{revision}")).await;
    }
    eventually!(behind.is_closed());
    oldest.event("ADDED", object("both", "at23", 23)).await;
    for watch in [&mut first, &mut late] {
        watch.expect("ADDED at22").await;
        watch.expect("ADDED at23").await;
    }
}

pub async fn a_slow_reader_holds_up_nobody_and_loses_nothing() {
    const EVENTS: usize = 300;
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let store = Store::starting_at(10);
    let source = store.clone();
    fake.on(SOURCE, move |seen| {
        Some(ScriptedResponse::Stored(
            source.respond("provider", seen.target.strip_prefix("/clusters/provider")?),
        ))
    });
    let url = watch_from(&version(&via.read(WIDGETS).await));
    let (mut fast, mut slow) = (via.watch(&url).await, via.watch(&url).await);
    // Write many times more than fits in the ring and in the buffers on the way.
    for index in 0..EVENTS {
        store.write(
            "provider",
            "widgets",
            &format!("both/w{index}"),
            Some(json!({"spec": "x".repeat(30_000)})),
        );
        fast.expect(&format!("ADDED w{index}")).await;
    }
    assert_eq!(fake.seen("widgets?watch").len(), 1);
    for index in 0..EVENTS {
        slow.expect(&format!("ADDED w{index}")).await;
    }
    assert!(fake.seen("widgets?watch").len() > 1, "the slow reader was never left behind");
}

pub async fn a_namespaces_list_is_shared_while_it_is_small() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let url = watch_from(&version(&via.read(WIDGETS).await));
    let mut watches = join_all((0..5).map(|_| via.watch(&url))).await;
    let namespaces = fake.feed(NAMESPACES).await;
    for (revision, namespace, bytes, lists) in [(501, "small", 1_000, 1), (502, "large", 1_500_000, 1 + 5)] {
        let (path, mut widget) =
            (format!("/namespaces/{namespace}/widgets"), object(namespace, namespace, 3));
        widget["spec"] = "x".repeat(bytes).into();
        fake.list(&path, list(&[widget], 10));
        namespaces.event("ADDED", object("", namespace, revision)).await;
        for watch in &mut watches {
            assert_eq!(
                watch.expect(&format!("ADDED {namespace}")).await["spec"].as_str().unwrap().len(),
                bytes
            );
        }
        assert_eq!(fake.seen(&path).len(), lists);
    }
}

pub async fn each_table_watch_gets_the_columns_once() {
    let (fake, _proxy, via) = Fake::scene(json!({})).await;
    let table = |revision: u64, columns: Value| json!({"columnDefinitions": columns, "rows": [{"cells": ["w"], "object": object("both", "w", revision)}]});
    let (columns, url) = (json!([{"name": "Name"}]), watch_from(&version(&via.read(WIDGETS).await)));
    let (mut first, feed) = (via.accept(TABLE).watch(&url).await, fake.feed(SOURCE).await);
    feed.event("ADDED", table(11, columns.clone())).await;
    let got = first.expect("ADDED w").await;
    assert_eq!(got["columnDefinitions"], columns);
    let mut second = via.accept(TABLE).watch(&watch_from(&version(&got))).await;
    feed.event("MODIFIED", table(12, Value::Null)).await;
    assert_eq!(first.expect("MODIFIED w").await["columnDefinitions"], Value::Null);
    assert_eq!(second.expect("MODIFIED w").await["columnDefinitions"], columns);
    assert_eq!(fake.seen("widgets?watch").len(), 1);
}
