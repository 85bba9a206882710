//! `fromNamespace`, `consumerLabel`, and replicas that add up.

use std::collections::BTreeSet;

use crate::harness::{scene::unique, websocket::WebSocketWatch, *};

/// `<namespace>/<name> <replica>` for each object of a list.
fn entries(list: &Value) -> Vec<String> {
    let entry = |object: &Value| {
        let text = |pointer| object["metadata"].pointer(pointer).and_then(Value::as_str).unwrap();
        format!("{}/{} {}", text("/namespace"), text("/name"), text("/annotations/vwproxy~1replica"))
    };
    list["items"].as_array().unwrap().iter().map(entry).collect()
}

pub async fn one_namespace_shows_in_all(mut s: Scene) {
    let (mut uids, source) = (None, s.hidden.clone());
    // These start with `both` and default. kcp 0.32 also makes kube-system.
    let namespaces = s.consumer.admin.names("/api/v1/namespaces").await;
    // The consumer lacks the type, so `merge` changes nothing.
    for (cache, merge) in [(false, false), (true, false), (true, true)] {
        s.reconfigure(json!({"fromNamespace": source, "cache": cache, "merge": merge, "namespaces": null}))
            .await;
        let list = s.via.read(&s.all()).await;
        assert_eq!(
            entries(&list),
            Vec::from_iter(namespaces.iter().map(|it| format!("{it}/secret widgets")))
        );
        let got = s.via.read(&format!("{}/secret", s.within("default"))).await;
        assert_eq!(got, list["items"][1]);
        let now: BTreeSet<_> =
            [0, 1].iter().map(|at| list["items"][at]["metadata"]["uid"].to_string()).collect();
        assert_eq!((now.len(), &*uids.get_or_insert(now.clone())), (2, &now));
        for url in [format!("{}/secret", s.within(&source)), format!("{}/shown", s.within(&s.both))] {
            s.via.get(&url).await.status(404);
        }
        let selected = format!("{}?fieldSelector=metadata.namespace%3D", s.all());
        assert_eq!(entries(&s.via.read(&format!("{selected}default")).await), ["default/secret widgets"]);
        assert_eq!(s.via.names(&format!("{selected}{source}")).await, [""; 0]);
        assert_eq!(
            s.kubectl()
                .await
                .ok(&format!("get widgets.{} -A --chunk-size 1 --no-headers", s.group))
                .await
                .lines()
                .count(),
            namespaces.len()
        );

        let mut socket = WebSocketWatch::open(&s.via, &s.watch_from(&version(&list))).await;
        let new = unique("new");
        s.consumer.add_namespace(&new).await;
        assert_eq!(socket.expect("ADDED secret").await["metadata"]["namespace"], new);
        s.paint(&source, "secret", &new).await;
        for namespace in namespaces.iter().chain([&new]) {
            let object = socket.expect("MODIFIED secret").await;
            assert_eq!([&object["metadata"]["namespace"], &object["spec"]["colour"]], [namespace, &new]);
        }
        s.consumer.remove_namespace(&new).await;
        assert_eq!(socket.expect("DELETED secret").await.get("spec"), None);

        s.reconfigure(json!({"namespaces": ["default"], "merge": true})).await;
        assert_eq!(entries(&s.via.read(&s.all()).await), ["default/secret widgets"]);
    }
}

pub async fn replicas_add_up_and_labels_choose_consumers(mut s: Scene) {
    let basic = s.upstreams.workspace("root", "basic").await;
    basic.add_namespace(&s.both).await;
    let first = s.proxy.setup.config["replicas"][0].clone();
    let replica = |name: &str, keys: Value, consumers: &[&String]| {
        let mut replica = first.clone();
        replica.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        (replica["name"], replica["consumers"]["paths"]) = (name.into(), json!(consumers));
        replica
    };
    let labels = [
        ("base", json!({"tier": "base"})),
        ("gold", json!({"tier": "gold"})),
        ("offer", json!({"for": basic.name})),
        ("twice", json!({"tier": "base", "for": s.consumer.name})),
    ];
    for (name, labels) in labels {
        s.add_widget(&s.both, name, json!({"labels": labels})).await;
    }
    for cache in [false, true] {
        let everyone = [&s.consumer.path, &basic.path];
        s.proxy.setup.config["replicas"] = json!([
            replica("offers", json!({"consumerLabel": "for", "cache": cache}), &everyone),
            replica("base", json!({"labelSelector": "tier=base", "cache": cache}), &everyone),
            replica("gold", json!({"labelSelector": "tier=gold", "cache": cache}), &everyone[..1]),
        ]);
        s.proxy.restart().await;
        assert_has(
            &s.proxy.setup.run("check --config proxy.json").await.ok(),
            "the replica gold adds to offers",
        );
        let mut watches = Vec::new();
        for (via, expected) in [
            (s.via.clone(), ["base base", "gold gold", "twice offers"]),
            (s.via.at(&basic.path), ["base base", "offer offers", "twice base"]),
        ] {
            let list = via.read(&s.all()).await;
            assert_eq!(entries(&list), expected.map(|it| format!("{}/{it}", s.both)));
            watches.push(via.watch(&s.watch_from(&version(&list))).await);
        }
        let offer = format!("{}/offer", s.within(&s.both));
        s.via.get(&offer).await.status(404);
        assert_eq!(s.via.names(&format!("{}?labelSelector=for%3D{}", s.all(), basic.name)).await, [""; 0]);

        // The tenant that loses an object learns nothing of who has it now.
        for (to, owner) in [(0, &s.consumer), (1, &basic)] {
            s.provider.admin.patch(&offer, json!({"metadata": {"labels": {"for": owner.name}}})).await;
            watches[to].expect("ADDED offer").await;
            assert_lacks(&watches[1 - to].expect("DELETED offer").await.to_string(), &owner.name);
        }
    }
}
