//! Who a workspace is: its path, its type and its bindings.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Kcp, WIDGETS, json_of, widgets_for};

const SECRETS: &str = "/api/v1/secrets";

/// One selector for a replica, which is a grant, and for an API policy, which is a restriction.
fn keys(selector: &Value) -> Value {
    let hide = json!({"workspaces": selector, "hide": [{"group": "", "resources": ["secrets"]}]});
    json!({"replicas": [widgets_for(selector.clone())], "apiPolicies": [hide]})
}

fn bound_to() -> Value {
    json!({"boundTo": {"workspace": "root:provider", "export": "catalog"}})
}

#[tokio::test(start_paused = true)]
async fn replicas_and_policies_agree_on_every_kind_of_workspace() {
    let kcp = Kcp::new();
    for (name, type_path) in [("types", "root"), ("liar", "root"), ("pending", "root"), ("bound", "root")] {
        kcp.add_workspace(name, type_path);
    }
    for (name, type_path) in
        [("by-path", "root:types"), ("by-name", "types"), ("of-liar", "liar"), ("of-gone", "gone")]
    {
        kcp.add_workspace(name, type_path);
    }
    kcp.claim_path("liar", "root:consumer");
    kcp.bind("pending", "Binding");
    kcp.bind("bound", "Bound");
    let (paths, types) =
        (json!({"paths": ["root:*"], "except": ["root:bound"]}), json!({"types": ["root:types:universal"]}));
    for (selector, name, is_granted, is_restricted) in [
        (&paths, "consumer", true, true),
        (&paths, "bound", false, false),
        (&paths, "liar", false, true),
        (&types, "consumer", false, false),
        (&types, "by-path", true, true),
        (&types, "by-name", true, true),
        (&types, "of-liar", false, true),
        (&types, "of-gone", false, true),
        (&types, "liar", false, true),
        (&bound_to(), "consumer", false, false),
        (&bound_to(), "pending", false, true),
        (&bound_to(), "bound", true, true),
        (&bound_to(), "liar", false, true),
    ] {
        for workspace in [name.to_owned(), format!("root:{name}")] {
            let proxy = kcp.proxy(keys(selector));
            let found = (
                proxy.get(&workspace, WIDGETS).await.status(),
                proxy.get(&workspace, SECRETS).await.status(),
            );
            let expected = (if is_granted { 200 } else { 404 }, if is_restricted { 404 } else { 200 });
            assert_eq!((found.0.as_u16(), found.1.as_u16()), expected, "{workspace} under {selector}");
        }
    }
}

/// The mount's server reports the victim's name, or a name that kcp lacks, with either path.
#[tokio::test(start_paused = true)]
async fn a_mount_gets_no_grant_and_changes_no_other_workspace() {
    for (name, path) in [
        ("consumer", "root:mount"),
        ("consumer", "root:consumer"),
        ("x", "root:mount"),
        ("root:consumer", "root:mount"),
    ] {
        for is_victim_known in [false, true] {
            let kcp = Kcp::new();
            let proxy = kcp.proxy(keys(&json!({"paths": ["root:*"]})));
            if is_victim_known {
                proxy.get("consumer", WIDGETS).await;
            }
            kcp.mount("root:mount", json!({"kcp.io/cluster": name, "kcp.io/path": path}));
            assert_eq!(proxy.get("root:mount", WIDGETS).await.status(), 404, "{name} {path}");
            let workspaces = &proxy.0.current().services.workspaces;
            for spelling in ["consumer", "root:consumer"] {
                let victim = workspaces.resolve(spelling).await.unwrap();
                assert_eq!(
                    (&*victim.name, victim.path.as_deref()),
                    ("consumer", Ok("root:consumer")),
                    "{name} {path}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_misspelt_workspace_gets_kcps_own_refusal() {
    for selector in [json!({"types": ["root:universal"]}), bound_to()] {
        let mut keys = keys(&selector);
        let rule = json!({"name": "r", "match": {"group": "", "resources": ["pods"]}, "workspaces": selector, "validations": [{"expression": "true"}]});
        keys["admission"] = json!({"rules": [rule]});
        keys["systemBindings"] =
            json!([{"workspaces": selector, "export": {"workspace": "root:provider", "name": "catalog"}}]);
        let proxy = Kcp::new().proxy(keys);
        for path in [SECRETS, WIDGETS, "/apis"] {
            let refusal = json_of(proxy.get("root:consumr", path).await).await;
            assert_eq!(refusal["message"], format!("kcp's 404 for /clusters/root:consumr{path}"));
        }
        assert_eq!(proxy.post("root:consumr", "/api/v1/pods", json!({})).await.status(), 404);
    }
}

#[tokio::test(start_paused = true)]
async fn bound_to_follows_the_watch_and_the_instances_own_writes() {
    let kcp = Kcp::new();
    let proxy = kcp.proxy(keys(&bound_to()));
    let lists = || kcp.seen("GET /clusters/consumer/apis/apis.kcp.io/v1alpha1/apibindings").len();
    proxy.get("root:consumer", SECRETS).await;
    sleep(Duration::from_millis(10)).await;
    let before = lists();
    for _ in 0..20 {
        assert_eq!(proxy.get("root:consumer", SECRETS).await.status(), 200);
    }
    assert_eq!(lists(), before);

    kcp.store.state().lag = Duration::from_secs(5);
    kcp.bind("consumer", "Bound");
    assert_eq!(proxy.get("root:consumer", SECRETS).await.status(), 200, "the watch lags");
    let binding = json!({"metadata": {"name": "catalog"}});
    assert_eq!(
        proxy.post("root:consumer", "/apis/apis.kcp.io/v1alpha1/apibindings", binding).await.status(),
        201
    );
    assert_eq!(proxy.get("root:consumer", SECRETS).await.status(), 404);
}
