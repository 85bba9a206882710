//! What the model test does not reach in views: many consumers, the limit on memory, and the end of a view.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Kcp, Proxy, WIDGETS, Watch, json_of, widgets_for};

const TENANTS: usize = 12;

fn proxy(kcp: &Kcp, keys: Value, limits: Value) -> Proxy {
    let mut replica = widgets_for(json!({"paths": ["root:*"]}));
    replica.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    kcp.proxy(json!({"replicas": [replica], "limits": limits}))
}

fn add_tenant(kcp: &Kcp, name: &str) {
    kcp.add_workspace(name, "root");
    kcp.store.write(name, "namespaces", "/a", Some(json!({})));
}

#[tokio::test(start_paused = true)]
async fn each_tenant_gets_the_events_of_its_objects_from_one_watch() {
    for (seed, cache) in (0..20).map(|seed| (seed, seed % 2 == 0)) {
        let (kcp, rng) = (Kcp::new(), &mut Rng::with_seed(seed));
        let tenants: Vec<_> = (0..TENANTS).map(|index| format!("t{index}")).collect();
        tenants.iter().for_each(|name| add_tenant(&kcp, name));
        let proxy = proxy(&kcp, json!({"consumerLabel": "for", "cache": cache}), json!({}));
        let (mut watches, mut owners) = (Vec::new(), [None; 4]);
        for name in &tenants {
            watches.push(Watch::open(&proxy, &format!("root:{name}"), "watch=1").await);
        }
        // Some bursts are longer than a watch's queue at the dispatcher.
        for burst in [1, 1, 3, 40, 1, 200, 2] {
            let mut expected = vec![Vec::new(); TENANTS];
            for _ in 0..burst {
                let (index, owner) = (rng.usize(..4), (rng.u8(..5) > 0).then(|| rng.usize(..TENANTS / 2)));
                let widget = owner.map(|it| json!({"metadata": {"labels": {"for": tenants[it]}}}));
                kcp.store.write("provider", "widgets", &format!("a/w{index}"), widget);
                let before = std::mem::replace(&mut owners[index], owner);
                let events = match before == owner {
                    true => vec![(owner, "MODIFIED")],
                    false => vec![(before, "DELETED"), (owner, "ADDED")],
                };
                for (tenant, kind) in events {
                    tenant.inspect(|it| expected[*it].push(format!("{kind} w{index}")));
                }
                if rng.bool() {
                    tokio::task::yield_now().await;
                }
            }
            for (watch, expected) in watches.iter_mut().zip(expected) {
                for event in expected {
                    assert_eq!(watch.next().await, event, "seed {seed}");
                }
            }
        }
        // A stray event would come before this one.
        for (watch, name) in watches.iter_mut().zip(&tenants) {
            let widget = json!({"metadata": {"labels": {"for": name}}});
            kcp.store.write("provider", "widgets", &format!("a/{name}"), Some(widget));
            assert_eq!(watch.next().await, format!("ADDED {name}"), "seed {seed}");
        }
        let upstream: Vec<_> = kcp.seen("/widgets").into_iter().filter(|it| it.contains("watch=")).collect();
        assert_eq!(upstream.len(), 1, "{upstream:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn watches_share_their_objects_and_are_refused_past_the_limit() {
    let kcp = Kcp::new();
    add_tenant(&kcp, "t");
    let proxy = proxy(&kcp, json!({"fromNamespace": "stock"}), json!({"viewMegabytes": 1}));
    let write = |name: &str| {
        kcp.store.write(
            "provider",
            "widgets",
            &format!("stock/{name}"),
            Some(json!({"spec": "x".repeat(600_000)})),
        );
    };
    write("first");
    let mut watches = Vec::new();
    for _ in 0..10 {
        watches.push(Watch::open(&proxy, "root:t", "watch=1").await);
        assert_eq!(watches.last_mut().unwrap().next().await, "ADDED first");
    }
    write("second");
    assert_eq!(watches[0].next().await, "ERROR 503");
    let refusal = json_of(proxy.get("root:t", WIDGETS).await).await;
    assert!(refusal["message"].as_str().unwrap().contains("limits.viewMegabytes"), "{refusal}");

    kcp.store.write("provider", "widgets", "stock/first", None);
    drop(watches);
    assert_eq!(Watch::open(&proxy, "root:t", "watch=1").await.next().await, "ADDED second");
}

#[tokio::test(start_paused = true)]
async fn a_cursor_ends_with_410_once_its_view_has_gone() {
    let kcp = Kcp::new();
    kcp.serving.lock().unwrap().push("consumer".into());
    kcp.store.write("consumer", "namespaces", "/a", Some(json!({})));
    let merged = proxy(&kcp, json!({"merge": true}), json!({}));
    let list = json_of(merged.get("root:consumer", WIDGETS).await).await;
    let from = format!("watch=1&resourceVersion={}", list["metadata"]["resourceVersion"].as_str().unwrap());
    // With the first, the workspace's own type wins.
    for keys in [json!({}), json!({"shadow": true}), json!({"merge": true, "keep": [["spec"]]})] {
        let edited = proxy(&kcp, keys.clone(), json!({}));
        assert_eq!(Watch::open(&edited, "root:consumer", &from).await.next().await, "ERROR 410", "{keys}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_binding_deletes_the_objects_of_every_view() {
    let views = [
        json!({"keep": [["spec"]]}),
        json!({"fromNamespace": "a"}),
        json!({"consumerLabel": "for"}),
        json!({"merge": true}),
    ];
    for mut keys in views {
        let kcp = Kcp::new();
        add_tenant(&kcp, "tenant");
        kcp.bind("tenant", "Bound");
        let widget = json!({"metadata": {"labels": {"for": "tenant"}}});
        kcp.store.write("provider", "widgets", "a/one", Some(widget));
        keys["consumers"] = json!({"boundTo": {"workspace": "root:provider", "export": "catalog"}});
        let proxy = proxy(&kcp, keys.clone(), json!({}));
        let mut watch = Watch::open(&proxy, "root:tenant", "watch=1").await;
        assert_eq!(watch.next().await, "ADDED one");
        kcp.store.write("tenant", "apibindings", "/catalog", None);
        assert_eq!([watch.next().await, watch.next().await], ["DELETED one", "ERROR 410"], "{keys}");
    }
}
