//! Compares the proxy's responses with those of a real server that has only the visible objects.

use crate::{
    harness::{client::Reply, space::Space, *},
    watching::WATCH_LIST,
};

/// Drops what may differ: versions, UIDs, times, continue tokens, and the annotations of a rerouted object.
fn normalize(value: &mut Value) {
    if let Some(fields) = value.as_object_mut() {
        let varying =
            ["resourceVersion", "uid", "creationTimestamp", "time", "continue", "remainingItemCount"];
        fields.retain(|key, _| {
            !varying.contains(&key.as_str()) && !["kcp.io/cluster", "vwproxy/replica"].contains(&key.as_str())
        });
        fields.values_mut().for_each(normalize);
        fields.retain(|key, value| key != "annotations" || *value != json!({}));
        // Go writes an empty list as null or [], depending on how it came to be empty.
        fields.retain(|key, value| {
            !(["rows", "items"].contains(&key.as_str()) && (value.is_null() || *value == json!([])))
        });
    }
    value.as_array_mut().into_iter().flatten().for_each(normalize);
}

fn body(reply: &Reply) -> Value {
    serde_json::from_slice(&reply.body).unwrap_or_else(|_| reply.text().into())
}

/// The status code and the whole body: all pages of a list, or all events of a watch except bookmarks.
async fn read_all(client: &Client, url: &str) -> (u16, Value) {
    let reply = client.get(url).await;
    let mut whole = if url.contains("watch") && reply.code == 200 {
        let events =
            serde_json::Deserializer::from_slice(&reply.body).into_iter::<Value>().map(Result::unwrap);
        events.filter(|event| event["type"] != "BOOKMARK").collect()
    } else {
        body(&reply)
    };
    let mut pages = Vec::new();
    let mut token = whole["metadata"]["continue"].clone();
    while let Some(next) = token.as_str().filter(|next| !next.is_empty()) {
        let mut page = client.read(&format!("{url}&continue={next}")).await;
        token = page["metadata"]["continue"].take();
        // With a selector, a server's last page may be empty.
        if ["items", "rows"].iter().any(|key| page[key].get(0).is_some()) {
            pages.push(page);
        }
    }
    if !pages.is_empty() {
        whole["later pages"] = pages.into();
    }
    normalize(&mut whole);
    (reply.code, whole)
}

pub async fn every_read_equals_a_real_servers(s: Scene) {
    compare(s, false).await;
}

pub async fn every_read_of_a_copy_equals_a_real_servers(s: Scene) {
    compare(s, true).await;
}

async fn compare(mut s: Scene, cache: bool) {
    let reference = s.upstreams.workspace("root", "reference").await;
    reference.add_type(&s.group, "Widget", "Namespaced").await;
    let (both, hidden, other) = (&s.both, &s.hidden, &format!("{}-too", s.both));
    for space in [&s.provider, &s.consumer, &reference] {
        space.add_namespace(other).await;
    }
    reference.add_namespace(both).await;
    s.provider.admin.delete(&format!("{}/shown", s.within(both))).await;
    for (index, namespace) in [both, hidden, other].into_iter().cycle().take(12).enumerate() {
        let metadata = json!({
            "name": format!("w{}", index / 3), "labels": {"tier": (["gold", "tin"][index % 2])},
            "annotations": {"note": "<&> \u{2028} \"é\""},
        });
        let spec =
            json!({"colour": format!("c{index}"), "size": index, "large": u64::MAX >> 1, "small": 1e-7});
        let widget = json!({"apiVersion": format!("{}/v1", s.group), "kind": "Widget", "metadata": metadata, "spec": spec});
        let holders: &[&Space] =
            if namespace == hidden { &[&s.provider] } else { &[&s.provider, &reference] };
        for space in holders {
            space.admin.create(&s.within(namespace), widget.clone()).await;
        }
    }

    s.reconfigure(json!({"cache": cache})).await;
    let (both, hidden) = (&s.both, &s.hidden);
    let collections = [s.all(), s.within(both), s.within(hidden), s.all().replace("/v1/", "/v1beta1/")];
    let selections = [
        "limit=3".to_owned(),
        "limit=500&resourceVersion=0".into(),
        "labelSelector=tier%3Dgold&limit=1".into(),
        "labelSelector=tier+notin+(gold),!absent".into(),
        "fieldSelector=metadata.name%3Dw1".into(),
        format!("fieldSelector=metadata.namespace%3D{hidden}"),
        format!("fieldSelector=metadata.namespace!%3D{both}&labelSelector=tier"),
    ];
    let mistakes = [
        "labelSelector=%3D%3D",
        "fieldSelector=spec.colour%3Dc1",
        "fieldSelector=%3D%3D%3D",
        "limit=many",
        "continue=nonsense",
        "timeoutSeconds=soon",
        "resourceVersionMatch=Exact",
        "resourceVersionMatch=Exact&resourceVersion=0",
        "resourceVersionMatch=Nearly&resourceVersion=1",
        "sendInitialEvents=true",
        "watch=1&sendInitialEvents=true",
        "watch=1&resourceVersionMatch=NotOlderThan",
        "watch=1&labelSelector=%3D%3D",
    ];
    let objects =
        [(both, "w0"), (both, "w0/status"), (both, "missing"), (hidden, "w0"), (hidden, "w0/status")];
    let forms =
        [("*/*", ""), (METADATA, ""), (TABLE, ""), (TABLE, "None"), (TABLE, "Metadata"), (TABLE, "Object")];

    let mut reads = Vec::new();
    for (accept, include) in forms {
        let list_accept = if accept == METADATA { METADATA_LIST } else { accept };
        for collection in &collections {
            reads.extend(
                selections
                    .iter()
                    .map(|query| (list_accept, format!("{collection}?includeObject={include}&{query}"))),
            );
        }
        reads.extend(objects.map(|(namespace, name)| {
            (accept, format!("{}/{name}?includeObject={include}", s.within(namespace)))
        }));
        reads.push((accept, format!("{}?includeObject={include}&watch=1&timeoutSeconds=1", s.all())));
    }
    reads.extend(mistakes.map(|query| ("*/*", format!("{}?{query}", s.all()))));
    reads.push((TABLE, format!("{}?includeObject=All", s.all())));
    reads.push(("*/*", format!("{}/w0/scale", s.within(both))));

    let mut differences = Vec::new();
    for (accept, url) in &reads {
        let (via, direct) = (s.via.accept(accept), reference.admin.accept(accept));
        let (proxied, real) = tokio::join!(read_all(&via, url), read_all(&direct, url));
        if proxied != real {
            differences.push(format!(
                "{url} as {accept}\n  proxy:  {} {}\n  server: {} {}",
                proxied.0, proxied.1, real.0, real.1
            ));
        }
    }
    assert!(
        differences.is_empty(),
        "{} of {} reads differ:\n{}",
        differences.len(),
        reads.len(),
        differences.join("\n")
    );
    let hits = s.proxy.metric("replica_hits_total{replica=\"widgets\"}").await as usize;
    assert_eq!(hits > reads.len() / 2, cache, "a copy answered {hits} of {} reads", reads.len());
    // The server sends this error as plain text and the proxy as a Status, so compare only the codes.
    let unscoped = format!("{}/w0", s.all());
    s.via.get(&unscoped).await.status(reference.admin.get(&unscoped).await.code);
    assert_eq!(
        read_all(&s.via, &format!("{}?{WATCH_LIST}&timeoutSeconds=1", s.all()))
            .await
            .1
            .as_array()
            .unwrap()
            .len(),
        8
    );
}
