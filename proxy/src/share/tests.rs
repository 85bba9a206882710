//! Tests of what needs no server: compiling a Share, and the bounds on a provider's objects.

use serde_json::{Value, json};

use super::{
    context::Settings,
    object::{MAX_KEPT, ShareObjects},
    rule::compile,
    status::Refusal,
};
use crate::{config::ShareId, replica::Replica, upstream::reflector::Contents};

fn compiled(allows_secrets: bool, keys: Value) -> Result<Replica, Refusal> {
    let mut spec = json!({"group": "example.io", "resource": "widgets", "export": "catalog", "all": true});
    json_patch::merge(&mut spec, &keys);
    let mut objects = ShareObjects::default();
    objects.put("plans", json!({"spec": spec}).to_string().as_bytes()).unwrap();
    let id = ShareId { cluster: "provider".into(), name: "plans".into(), uid: "1".into() };
    let settings = Settings {
        workspace: String::new(),
        allows_secrets,
        shares_per_provider: 1,
        megabytes_per_provider: 1,
    };
    compile(&id, &objects.oldest_first()[0], &settings)
}

fn selecting(selector: Value) -> Value {
    json!({"all": null, "selector": selector})
}

/// The server's schema refuses most of these. The proxy must not rely on that.
#[test]
fn what_the_schema_would_refuse_is_not_accepted() {
    let secrets = json!({"group": "", "resource": "secrets"});
    for (keys, reason, text) in [
        (json!({"all": null}), "Invalid", "either all: true or selector"),
        (json!({"all": false}), "Invalid", "either all: true or selector"),
        (json!({"selector": {"matchLabels": {"a": "b"}}}), "Invalid", "either all: true or selector"),
        (selecting(json!({})), "Invalid", "is empty"),
        (selecting(json!({"matchLabels": {"a": "b,c"}})), "Invalid", "not a label value"),
        (selecting(json!({"matchLabels": {"!a": "b"}})), "Invalid", "not a label key"),
        (
            selecting(json!({"matchExpressions": [{"key": "a", "operator": "NotIn"}]})),
            "Invalid",
            "need values",
        ),
        (json!({"source": {"workspace": "root:other"}}), "Invalid", "unknown field `source`"),
        (json!({"shadow": true}), "Invalid", "unknown field `shadow`"),
        (json!({"consumers": {"boundTo": {}}}), "Invalid", "unknown field `boundTo`"),
        (json!({"consumers": {"paths": []}}), "Invalid", "spec.consumers.paths: is empty"),
        (json!({"resource": "widgets/../../secrets"}), "Invalid", "spec.resource"),
        (json!({"group": "example.io/../../api"}), "Invalid", "spec.group"),
        (json!({"export": "../x"}), "Invalid", "export"),
        (json!({"export": "tenancy.kcp.io"}), "Invalid", "kcp's own exports"),
        (json!({"fromNamespace": "a/b"}), "Invalid", "spec.fromNamespace"),
        (json!({"consumerLabel": "a,b"}), "Invalid", "spec.consumerLabel"),
        (json!({"keep": []}), "Invalid", "spec.keep: is empty"),
        (json!({"keep": [["metadata", "managedFields"]]}), "Invalid", "spec.keep[0]: would reveal"),
        (json!({"namespaces": vec!["a".repeat(63); 300]}), "OverLimit", "16 KiB"),
        (
            json!({"group": "", "resource": "serviceaccounts"}),
            "TypeNotAllowed",
            "only configmaps and secrets",
        ),
        (json!({"group": "rbac.authorization.k8s.io"}), "TypeNotAllowed", "only configmaps and secrets"),
        (json!({"group": "future.kcp.io"}), "TypeNotAllowed", "only configmaps and secrets"),
        (json!({"group": "sharing.vwproxy.io"}), "TypeNotAllowed", "only configmaps and secrets"),
        (secrets.clone(), "TypeNotAllowed", "needs keep"),
    ] {
        let refusal = compiled(true, keys.clone()).err().unwrap_or_else(|| panic!("{keys} is accepted"));
        assert!(refusal.reason == reason && refusal.message.contains(text), "{keys}: {refusal:?}");
    }
    let kept = json!({"group": "", "resource": "secrets", "keep": [["data", "a"]]});
    assert!(compiled(false, kept.clone()).err().unwrap().message.contains("shares.secrets: true"));
    assert!(compiled(true, kept).is_ok_and(|replica| replica.spec.merge));
}

#[test]
fn a_selector_has_all_its_terms() {
    let requirement = |key: &str, operator: &str, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
    let expressions = [
        requirement("b", "In", &["1", "2"]),
        requirement("c", "NotIn", &["3"]),
        requirement("d", "Exists", &[]),
        requirement("e", "DoesNotExist", &[]),
    ];
    let replica =
        compiled(false, selecting(json!({"matchLabels": {"x.io/a": ""}, "matchExpressions": expressions})));
    assert_eq!(replica.ok().unwrap().spec.label_selector.unwrap(), "x.io/a=,b in (1,2),c notin (3),d,!e");
}

#[test]
fn only_the_oldest_are_kept_in_whatever_order_they_arrive() {
    let mut order: Vec<usize> = (0..MAX_KEPT + 20).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let mut objects = ShareObjects::default();
    for index in order {
        let object = json!({"metadata": {"creationTimestamp": format!("{index:05}")}});
        objects.put(&index.to_string(), object.to_string().as_bytes()).unwrap();
    }
    assert!(objects.oldest_first().iter().map(|it| it.name.parse::<usize>().unwrap()).eq(0..MAX_KEPT));
    assert!(!objects.needs_list(100));
    (0..MAX_KEPT - 99).for_each(|index| objects.remove(&index.to_string()));
    assert!(objects.needs_list(100));
}
