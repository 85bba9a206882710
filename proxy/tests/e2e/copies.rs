//! Replicas with `cache: true`, on real servers.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    eventually,
    harness::{client::Reply, relay::Relay, scene::READ, servers::Server, space::CRDS, *},
    watching::WATCH_LIST,
};

const READS: usize = 400;
#[rustfmt::skip]
const LABELS: [&str; 18] = [
    "", "", "", "tier", "!tier", "tier=gold", "tier==tin", "tier!=gold", "tier in (gold, )", "tier notin(tin),size",
    "size>1", "size<2,tier", "tier=", " tier = gold ", "tier in ()", "tier,", "tier in (a", "size>x",
];
#[rustfmt::skip]
const FIELDS: [&str; 14] = [
    "", "", "", "", "metadata.name=w1", "metadata.name==w2", "metadata.name!=w1,metadata.name!=w0",
    "metadata.name=w1,metadata.name=w2", "metadata.name=", "metadata.namespace=a", "metadata.namespace!=a-b",
    "metadata.name=a\\,b", "spec.colour=red", "metadata.name",
];
/// A server lists `a-b` before `a`. The consumer lacks the last one.
const NAMESPACES: [&str; 4] = ["a", "a-b", "a0", "absent"];

/// A type to compare: the start of its URLs, its resource and kind, and whether it is namespaced.
type Type = (String, &'static str, &'static str, bool);

/// Two instances, one with copies and one without, must agree on everything but a list's own resourceVersion.
pub async fn a_copy_answers_as_its_source_does(mut s: Scene) {
    let group = format!("/apis/{}", s.group);
    let types: [Type; 5] = [
        (format!("{group}/v1"), "widgets", "Widget", true),
        (format!("{group}/v1beta1"), "widgets", "Widget", true),
        (format!("{group}/v1"), "zones", "Zone", false),
        (format!("{group}/v1"), "permits", "Permit", true),
        ("/api/v1".into(), "configmaps", "ConfigMap", true),
    ];
    let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
    set_columns(
        &s,
        "widgets",
        json!([{"name": "Colour", "type": "string", "jsonPath": ".spec.colour"}, age]),
    )
    .await;
    s.provider.add_type(&s.group, "Zone", "Cluster").await;
    set_columns(&s, "zones", json!([])).await;
    s.provider.add_type(&s.group, "Permit", "Namespaced").await;
    set_columns(&s, "permits", json!([{"name": "Renewed", "type": "date", "jsonPath": ".spec.renewed"}]))
        .await;
    s.provider
        .grant("vwproxy", None, json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": READ}))
        .await;
    for namespace in NAMESPACES {
        s.provider.add_namespace(namespace).await;
        if namespace != "absent" {
            s.consumer.add_namespace(namespace).await;
        }
    }
    let replica = |(_, resource, ..): &Type| {
        let mut replica = s.proxy.setup.config["replicas"][0].clone();
        (replica["name"], replica["resource"]) = ((*resource).into(), (*resource).into());
        (replica["labelSelector"], replica["shadow"]) = ("shared".into(), true.into());
        replica["group"] = if *resource == "configmaps" { "" } else { &s.group }.into();
        replica
    };
    s.proxy.setup.config["replicas"] = types[1..].iter().map(replica).collect();
    s.proxy.setup.config["limits"] = json!({"unprovenPerSecond": 0});
    let (_uncached_proxy, uncached) = s.second_instance().await;
    s.proxy.setup.config["replicas"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|it| it["cache"] = true.into());
    s.proxy.restart().await;
    let (cached, uncached) = (s.via.connected().await, uncached.connected().await);
    // The proxy closes a connection that is slow to send its first request.
    uncached.read("/api").await;

    // The writes go through the instance with the copies, whose next read has to show them.
    let (provider, mut rng) = (cached.at(&s.provider.path), Rng::with_seed(13));
    for step in 0..READS {
        for _ in 0..if step == 0 { 60 } else { usize::from(step % 5 == 0) } {
            write(&provider, &types[rng.usize(..types.len())], &mut rng).await;
        }
        let (accept, url) = random_read(&types[rng.usize(..types.len())], &mut rng);
        let read = async |client: &Client| comparable(&client.accept(accept).get(&url).await);
        // An age can change between the two reads, so a Table gets a few attempts.
        for attempts_left in (0..if accept == TABLE { 5 } else { 1 }).rev() {
            let (copy, source) = tokio::join!(read(&cached), read(&uncached));
            if copy == source {
                break;
            }
            assert!(attempts_left > 0, "step {step}: {url} as {accept}\ncopy:   {copy}\nsource: {source}");
        }
    }
    for replica in s.proxy.status().await["replicas"].as_array().unwrap() {
        let [hits, misses] = ["hits", "misses"].map(|key| replica["cache"][key].as_u64().unwrap());
        assert!(hits > 15 && misses > 0, "both ways should have been compared: {replica}");
    }
    let table_hits = async |resource: &str, start: &str| {
        let hits = async || s.proxy.metric(&format!("replica_hits_total{{replica=\"{resource}\"}}")).await;
        let before = hits().await;
        cached.accept(TABLE).read(&format!("{start}/{resource}")).await;
        hits().await - before
    };
    // The proxy's role names no subresource, and ConfigMaps have no status.
    cached.get("/api/v1/namespaces/a/configmaps/w0/status").await.status(404);
    for (start, resource, ..) in &types {
        assert_eq!(table_hits(resource, start).await, f64::from(*resource != "permits"), "{resource}");
    }
}

async fn set_columns(s: &Scene, resource: &str, columns: Value) {
    let url = format!("{CRDS}/{resource}.{}", s.group);
    let mut versions = s.provider.admin.read(&url).await["spec"]["versions"].take();
    versions
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|it| it["additionalPrinterColumns"] = columns.clone());
    s.provider.admin.patch(&url, json!({"spec": {"versions": versions}})).await;
    let last = columns.as_array().unwrap().last().map_or("Age", |column| column["name"].as_str().unwrap());
    let table =
        async || s.provider.admin.accept(TABLE).get(&format!("/apis/{}/v1/{resource}", s.group)).await.json();
    eventually!(
        table().await["columnDefinitions"].as_array().is_some_and(|all| all.last().unwrap()["name"] == last)
    );
}

async fn write(provider: &Client, (start, resource, kind, is_namespaced): &Type, rng: &mut Rng) {
    let within =
        if *is_namespaced { format!("/namespaces/{}", NAMESPACES[rng.usize(..4)]) } else { String::new() };
    let (collection, name) = (format!("{start}{within}/{resource}"), format!("w{}", rng.u8(..4)));
    let mut labels =
        json!({"shared": "", "tier": (["gold", "tin", ""][rng.usize(..3)]), "size": rng.u8(..4).to_string()});
    labels.as_object_mut().unwrap().retain(|_, _| rng.u8(..5) > 0);
    let annotations =
        json!({"note": "<&> \u{2028} \"é\"", "meta.helm.sh/release-name": "r", "vwproxy/replica": "forged"});
    let api_version = start.trim_start_matches("/apis/").trim_start_matches("/api/");
    let mut object =
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels}});
    if rng.bool() {
        object["metadata"]["annotations"] = annotations;
    }
    let content =
        json!({"colour": "x".repeat([1, 20_000][rng.usize(..2)]), "renewed": "2020-01-02T03:04:05Z"});
    object[if *kind == "ConfigMap" { "data" } else { "spec" }] = content;
    let reply = match rng.u8(..8) {
        0 => provider.send("DELETE", &format!("{collection}/{name}"), &Value::Null).await,
        1 => provider.send("DELETE", &format!("{collection}?labelSelector=size%3D0"), &Value::Null).await,
        2..5 => provider.send("PATCH", &format!("{collection}/{name}"), &object).await,
        _ => provider.send("POST", &collection, &object).await,
    };
    assert!(matches!(reply.code, 200 | 201 | 404 | 409), "{}", reply.text());
}

fn random_read((start, resource, _, is_namespaced): &Type, rng: &mut Rng) -> (&'static str, String) {
    let (verb, accept) = (rng.u8(..30), ["*/*", METADATA, TABLE][rng.usize(..3)]);
    let within = match *is_namespaced && (verb < 8 || rng.bool()) {
        true => format!("/namespaces/{}", NAMESPACES[rng.usize(..4)]),
        false => String::new(),
    };
    let include = ["", "None", "Metadata", "Object"][rng.usize(..4)];
    let escape = |text: &str| {
        percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
    };
    let (labels, fields) =
        (escape(LABELS[rng.usize(..LABELS.len())]), escape(FIELDS[rng.usize(..FIELDS.len())]));
    let collection = format!("{start}{within}/{resource}");
    let query = format!("includeObject={include}&labelSelector={labels}&fieldSelector={fields}");
    match verb {
        0..8 => (accept, format!("{collection}/w{}?{query}", rng.u8(..5))),
        8 => (accept, format!("{collection}?{query}&{WATCH_LIST}&timeoutSeconds=1")),
        _ => {
            let accept = if accept == METADATA { METADATA_LIST } else { accept };
            (accept, format!("{collection}?{query}&limit={}", [0, 0, 1, 3][rng.usize(..4)]))
        }
    }
}

/// The code, and each JSON value of the body. A list's or a bookmark's revision moves with every write on the shard.
fn comparable(reply: &Reply) -> Value {
    let values = serde_json::Deserializer::from_slice(&reply.body).into_iter::<Value>().map(Result::unwrap);
    let mut values: Vec<Value> = values.filter(|value| value["type"] != "BOOKMARK").collect();
    for value in &mut values {
        let is_list = value.get("items").is_some() || value.get("rows").is_some();
        if is_list {
            value["metadata"] = json!({"hasMore": value["metadata"]["continue"].is_string()});
            // Go writes an empty list as null or [], depending on how it came to be empty.
            value.as_object_mut().unwrap().retain(|_, field| !field.is_null() && *field != json!([]));
        }
    }
    json!([reply.code, values])
}

pub async fn a_copy_follows_its_type_and_the_proxys_rights(mut s: Scene) {
    s.reconfigure(json!({"cache": true})).await;
    let (kubectl, state) =
        (s.kubectl().await, async |s: &Scene| s.proxy.status().await["replicas"][0]["cache"].take());
    eventually!(state(&s).await["state"] == "Current");
    assert_has(&s.proxy.status_table().await, "widgets Current 2 ");
    assert_has(&kubectl.ok("get widgets -A").await, "NAMESPACE NAME COLOUR\n");

    // Neither a new column nor a new default changes any object's resourceVersion.
    set_columns(&s, "widgets", json!([{"name": "Shape", "type": "string", "jsonPath": ".spec.shape"}])).await;
    let url = format!("{CRDS}/widgets.{}", s.group);
    let mut versions = s.provider.admin.read(&url).await["spec"]["versions"].take();
    versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["shape"] =
        json!({"type": "string", "default": "round"});
    s.provider.admin.patch(&url, json!({"spec": {"versions": versions}})).await;
    eventually!(kubectl.run("get widgets -A").await.ok().contains("round"));
    eventually!(s.via.read(&s.all()).await["items"][0]["spec"]["shape"] == "round");

    s.provider.bind_roles_of("vwproxy", "nobody").await;
    // This selector goes to the source, whose refusal makes the copy check its own access.
    eventually!(s.via.get(&format!("{}?fieldSelector=spec.size%3D7", s.all())).await.code == 503);
    eventually!(s.via.get(&s.all()).await.code == 503);
    assert_eq!(s.proxy.metric("replica_bytes{replica=\"widgets\"}").await, 0.0);
    eventually!(s.proxy.metric("replica_ready{replica=\"widgets\"}").await == 0.0);
}

pub async fn kubectl_reads_a_stale_copy_with_a_warning(mut s: Scene) {
    let plain = s.upstreams.plain.clone().unwrap();
    let mut relay = Relay::to(plain.port).await;
    let behind_relay = Server { port: relay.port, ca: plain.ca };
    s.proxy.setup.write("plain", behind_relay.kubeconfig("", json!({"token": "vwproxy-token"})));
    s.reconfigure(json!({"cache": true})).await;
    let kubectl = s.kubectl().await;
    kubectl.ok("get widgets -A").await;
    let metric =
        async |s: &Scene, name: &str| s.proxy.metric(&format!("replica_{name}{{replica=\"widgets\"}}")).await;
    eventually!(metric(&s, "objects").await == 2.0);

    relay.stop().await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let stale = kubectl.run("get widgets -A").await;
    assert_has(
        &stale.stderr,
        "Warning: replica \"widgets\": its source cannot be read now, so this is its state of ",
    );
    assert_has(&stale.ok(), "shown-red");
    assert!(metric(&s, "age_seconds").await >= 1.0 && metric(&s, "ready").await == 0.0);

    s.proxy.setup.config["limits"] = json!({"staleSeconds": 1});
    s.proxy.reload().await;
    eventually!(s.via.get(&s.all()).await.code == 503);
    assert_eq!(metric(&s, "cached").await, 0.0);
    s.paint(&s.both, "shown", "green").await;
    relay.start(plain.port).await;
    eventually!(s.via.get(&s.all()).await.text().contains("green") && metric(&s, "cached").await == 1.0);
}

/// The scene's proxy has the rights of `config/rbac.yaml`, with which it watches CRDs and does not poll.
pub async fn watches_on_crds_reveal_conflicts_and_type_changes(s: Scene) {
    for _ in 0..16 {
        s.via.read(&s.all()).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let tracked = s.proxy.status().await["trackedWorkspaces"].take();
    assert!(tracked.as_array().unwrap().iter().all(|it| it["watchesTypes"] == true), "{tracked}");
    s.consumer.add_type(&s.group, "Widget", "Namespaced").await;
    eventually!(s.via.names(&s.all()).await.is_empty());
    s.consumer.admin.delete(&format!("{CRDS}/widgets.{}", s.group)).await;
    eventually!(s.via.get(&s.all()).await.text().contains("shown"));
    s.provider.admin.delete(&format!("{CRDS}/widgets.{}", s.group)).await;
    eventually!(s.via.get(&s.all()).await.text().contains("does not serve"));
}
