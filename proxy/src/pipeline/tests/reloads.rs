//! What outlives a reload.

use std::{collections::HashSet, time::Duration};

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{Kcp, WIDGETS, widgets_for};

#[tokio::test(start_paused = true)]
async fn watches_and_caches_are_shared_across_reloads() {
    let changes: [fn(&mut Value, u64); 8] = [
        |keys, n| keys["limits"] = json!({"perCaller": {"inFlight": 100 + n}}),
        |keys, n| keys["limits"] = json!({"trackedWorkspaces": 100 + n, "workspaceIdleSeconds": 100 + n}),
        |keys, n| keys["limits"] = json!({"resyncSeconds": 100 + n, "reviewSeconds": 15 + n % 5}),
        |keys, n| keys["limits"] = json!({"sourceLists": 1 + n, "relistSpreadSeconds": n}),
        |keys, n| keys["replicas"][1]["labelSelector"] = format!("n={n}").into(),
        |keys, n| {
            keys["replicas"][0]["consumers"]["paths"] = json!(["root:consumer", format!("root:other{n}")])
        },
        |keys, _| keys["replicas"].as_array_mut().unwrap().reverse(),
        |keys, n| {
            keys["apiPolicies"] =
                json!([{"workspaces": {"paths": ["**"]}, "hide": [{"group": format!("g{n}.io")}]}])
        },
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let (kcp, mut other) = (Kcp::new(), widgets_for(json!({"paths": ["root:other"]})));
        other["name"] = "other".into();
        let mut keys = json!({"replicas": [widgets_for(json!({"paths": ["root:consumer"]})), other]});
        kcp.store.write("consumer", "namespaces", "/a", Some(json!({})));
        let (proxy, mut watches) = (kcp.proxy(keys.clone()), Vec::new());
        for n in 0..20 {
            change(&mut keys, n);
            proxy.reload(keys.clone());
            watches.push(proxy.get("root:consumer", &format!("{WIDGETS}?watch=1")).await.into_body());
            sleep(Duration::from_millis(10)).await;
        }
        kcp.store.write("provider", "widgets", "a/w", Some(json!({})));
        for watch in &mut watches {
            let event = timeout(Duration::from_secs(1), watch.frame())
                .await
                .unwrap()
                .unwrap()
                .unwrap()
                .into_data()
                .unwrap();
            assert!(event.starts_with(br#"{"type":"ADDED""#), "change {index}: {event:?}");
        }
        let upstream = kcp.seen("watch=true");
        let collections: HashSet<_> = upstream.iter().map(|target| target.split('?').next()).collect();
        assert_eq!(collections.len(), upstream.len(), "change {index} repeated a watch: {upstream:#?}");
        assert_eq!(
            (kcp.seen("widgets?watch").len(), kcp.seen("accessreviews").len()),
            (1, 1),
            "change {index}"
        );
    }
}
