//! Watches of a replica.

use crate::harness::*;

pub const WATCH_LIST: &str =
    "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

/// Whether the resourceVersions strictly increase, compared as decimals of any length, as Kubernetes does.
fn is_increasing(versions: &[String]) -> bool {
    versions.is_sorted_by(|a, b| (a.len(), a) < (b.len(), b))
}

pub async fn namespace_changes_become_events(s: Scene) {
    s.add_widget(&s.hidden, "secret2", json!({"labels": {"private": "yes"}})).await;
    let from = version(&s.via.read(&s.all()).await);
    let legacy = format!("/apis/{}/v1/watch/widgets?resourceVersion={from}", s.group);
    let mut watches = [
        s.via.watch(&s.watch_from(&from)).await,
        s.via.http1().watch(&s.watch_from(&from).replace("watch=1", "watch=true")).await,
        s.via.accept(METADATA).watch(&legacy).await,
    ];
    let mut inside =
        s.via.watch(&format!("/apis/{}/v1/watch/namespaces/{}/widgets/secret", s.group, s.hidden)).await;
    let mut versions = vec![vec![from]; 3];
    let mut all_see = async |expected: &str| {
        let mut objects = Vec::new();
        for (watch, versions) in watches.iter_mut().zip(&mut versions) {
            objects.push(watch.expect(expected).await);
            versions.push(version(objects.last().unwrap()));
        }
        objects
    };

    s.paint(&s.hidden, "secret", "green").await;
    s.paint(&s.both, "shown", "blue").await;
    all_see("MODIFIED shown").await;
    s.consumer.add_namespace(&s.hidden).await;
    let added = all_see("ADDED secret").await;
    assert_eq!(
        (&added[0]["spec"]["colour"], &added[2]["kind"]),
        (&json!("green"), &json!("PartialObjectMetadata"))
    );
    let uid = all_see("ADDED secret2").await[0]["metadata"]["uid"].take();
    s.paint(&s.hidden, "secret", "grey").await;
    all_see("MODIFIED secret").await;

    s.consumer.remove_namespace(&s.hidden).await;
    all_see("DELETED secret").await;
    let deleted = all_see("DELETED secret2").await.remove(0);
    let annotations = json!({"kcp.io/cluster": s.consumer.name, "vwproxy/replica": "widgets"});
    let metadata = json!({"name": "secret2", "namespace": s.hidden, "uid": uid, "resourceVersion": version(&deleted), "annotations": annotations});
    assert_eq!(
        deleted,
        json!({"apiVersion": format!("{}/v1", s.group), "kind": "Widget", "metadata": metadata})
    );

    s.paint(&s.hidden, "secret", "black").await;
    s.provider.admin.delete(&format!("{}/shown", s.within(&s.both))).await;
    assert_eq!(all_see("DELETED shown").await[0]["spec"]["colour"], "blue");
    assert!(versions.iter().all(|versions| is_increasing(versions)), "{versions:?}");
    for expected in ["ADDED secret", "MODIFIED secret", "DELETED secret"] {
        inside.expect(expected).await;
    }
}

pub async fn a_watch_resumes_on_any_instance(mut s: Scene) {
    s.add_widget(&s.hidden, "secret2", json!({})).await;
    let listed = s.via.read(&s.all()).await;
    let from = version(&listed);

    // Both the namespaces and the source change while no watch is open.
    s.consumer.add_namespace(&s.hidden).await;
    s.consumer.remove_namespace(&s.both).await;
    s.paint(&s.hidden, "secret", "green").await;
    let (_other, via) = s.second_instance().await;
    let mut watch = via.watch(&s.watch_from(&from)).await;
    watch.expect("DELETED shown").await;
    let interim = version(&watch.expect("ADDED secret").await);
    let settled = version(&watch.expect("ADDED secret2").await);
    assert_eq!(watch.expect("MODIFIED secret").await["spec"]["colour"], "green");
    s.via.watch(&s.watch_from(&settled)).await.expect("MODIFIED secret").await;

    // A list accepts any cursor. With `Exact`, it returns the objects and namespaces of that time.
    assert_eq!(via.names(&format!("{}?resourceVersion={interim}", s.all())).await, ["secret", "secret2"]);
    assert_eq!(
        via.read(&format!("{}?resourceVersion={from}&resourceVersionMatch=Exact", s.all())).await,
        listed
    );

    // Get, then watch.
    let object = via.read(&format!("{}/secret2", s.within(&s.hidden))).await;
    let url = format!(
        "{}?watch=1&fieldSelector=metadata.name%3Dsecret2&resourceVersion={}",
        s.within(&s.hidden),
        version(&object)
    );
    let mut watch = via.watch(&url).await;
    s.paint(&s.hidden, "secret2", "pink").await;
    watch.expect("MODIFIED secret2").await;

    let foreign = version(&s.provider.admin.read(&s.all()).await);
    let ahead = format!("{}9{}", &settled[..settled.len() - 39], &settled[settled.len() - 38..]);
    for unprovable in [&interim, &foreign, &ahead, "abc"] {
        via.watch(&s.watch_from(unprovable)).await.expect_error(410).await;
    }
    s.reconfigure(json!({"labelSelector": "a=b"})).await;
    s.via.watch(&s.watch_from(&settled)).await.expect_error(410).await;
}

pub async fn initial_events_end_once(s: Scene) {
    let is_end =
        |event: &Value| event["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"] == "true";
    let end = s.via.watch(&format!("{}?{WATCH_LIST}", s.within(&s.hidden))).await.next().await;
    assert!(is_end(&end) && end["type"] == "BOOKMARK" && end["object"]["kind"] == "Widget", "{end}");

    // The objects overflow the buffers, so the namespace is created in the middle of the initial events.
    for index in 0..40 {
        s.add_widget(&s.both, &format!("big{index}"), json!({"annotations": {"a": "x".repeat(200_000)}}))
            .await;
    }
    let mut watch = s.via.watch(&format!("{}?{WATCH_LIST}", s.all())).await;
    s.via.create("/api/v1/namespaces", json!({"metadata": {"name": s.hidden}})).await;
    let listed = s.via.read(&s.within(&s.both)).await;
    for item in listed["items"].as_array().unwrap() {
        assert!(
            watch.expect(&format!("ADDED {}", name(item))).await == *item,
            "initial events differ from the list"
        );
    }
    let end = watch.next().await;
    assert!(is_end(&end), "{end}");
    assert_eq!(name(&watch.next().await["object"]), "secret");

    let resumed =
        format!("{}&timeoutSeconds=3&allowWatchBookmarks=true", s.watch_from(&version(&end["object"])));
    let events = s.via.watch(&resumed).await.rest().await;
    assert_eq!(name(&events[0]["object"]), "secret");
    assert!(
        events[1..].iter().all(|event| event["type"] == "BOOKMARK" && !is_end(event)) && events.len() > 1,
        "{events:?}"
    );

    // One watch without initial events, and one that resumes from a plain watch's last initial event.
    let mut quiet =
        s.via.watch(&format!("{}?{}", s.all(), WATCH_LIST.replace("Events=true", "Events=false"))).await;
    let initial = s.via.watch(&format!("{}?watch=1", s.within(&s.hidden))).await.expect("ADDED secret").await;
    s.paint(&s.hidden, "secret", "blue").await;
    quiet.expect("MODIFIED secret").await;
    s.via
        .watch(&format!("{}?watch=1&resourceVersion={}", s.within(&s.hidden), version(&initial)))
        .await
        .expect("MODIFIED secret")
        .await;
}

pub async fn tables_stay_tables(s: Scene) {
    let tables = s.via.accept(TABLE);
    let list = tables.read(&s.all()).await;
    let mut watches = Vec::new();
    for (include, kind) in
        [("None", Value::Null), ("Metadata", json!("PartialObjectMetadata")), ("Object", json!("Widget"))]
    {
        watches.push((
            tables.watch(&format!("{}&includeObject={include}", s.watch_from(&version(&list)))).await,
            kind,
        ));
    }
    // The source's first event, which has the columns, is a hidden one.
    s.paint(&s.hidden, "secret", "green").await;
    s.paint(&s.both, "shown", "blue").await;
    let mut all_see = async |expected: &str, cells: Value, columns: &Value| {
        for (watch, kind) in &mut watches {
            let table = watch.expect(expected).await;
            assert_eq!((&table["rows"][0]["cells"], &table["rows"][0]["object"]["kind"]), (&cells, &*kind));
            assert_eq!(&table["columnDefinitions"], columns);
            assert!(is_increasing(&[version(&list), version(&table)]));
        }
    };
    all_see("MODIFIED shown", json!(["shown", "blue", 7]), &list["columnDefinitions"]).await;
    s.consumer.add_namespace(&s.hidden).await;
    all_see("ADDED secret", json!(["secret", "green", 7]), &Value::Null).await;
    s.consumer.remove_namespace(&s.hidden).await;
    all_see("DELETED secret", json!(["secret", null, null]), &Value::Null).await;

    let initial = tables.watch(&format!("{}?{WATCH_LIST}", s.all())).await.expect("ADDED shown").await;
    assert_eq!(initial["columnDefinitions"], list["columnDefinitions"]);
}

/// Takes up to a minute, the interval between the server's own bookmarks.
pub async fn the_sources_bookmarks_move_the_cursor(s: Scene) {
    let from = version(&s.via.read(&s.all()).await);
    let url = format!("{}&allowWatchBookmarks=true", s.watch_from(&from));
    let mut watches = Vec::new();
    for (accept, kind) in [("*/*", "Widget"), (METADATA, "PartialObjectMetadata"), (TABLE, "Table")] {
        watches.push((s.via.accept(accept).watch(&url).await, kind));
    }
    s.paint(&s.hidden, "secret", "green").await;
    for (mut watch, kind) in watches {
        let event = watch.next().await;
        assert_eq!((&event["type"], &event["object"]["kind"]), (&json!("BOOKMARK"), &json!(kind)), "{event}");
        let moved = version(&event["object"]);
        assert!(is_increasing(&[from.clone(), moved.clone()]));
        assert_eq!(
            s.via.watch(&format!("{}&timeoutSeconds=1", s.watch_from(&moved))).await.rest().await,
            [Value::Null; 0]
        );
    }
}
