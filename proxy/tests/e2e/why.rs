//! `vwproxy why`, and the warnings of `vwproxy check` that answer the same question before anyone asks.

use crate::{
    eventually,
    harness::{scene::READ, *},
};

/// Asserts that `why` fails at this check with this fix, and that a real request agrees.
async fn assert_hidden(s: &Scene, namespace: &str, name: &str, check: &str, fix: &str) {
    let args = format!("why {} widgets/{name} -n {namespace} --config proxy.json", s.consumer.path);
    let printed = s.proxy.setup.run(&args).await.failed();
    assert_has(&printed, &format!("FAIL  {check}"));
    assert_has(printed.split_once("Fix: ").unwrap().1, fix);
    assert_ne!(s.via.get(&format!("{}/{name}", s.within(namespace))).await.code, 200);
}

pub async fn each_cause_is_named_with_its_fix(mut s: Scene) {
    let (replica, both) = (s.proxy.setup.config["replicas"][0].clone(), s.both.clone());
    let why = format!("why {} widget/shown -n {both} --config proxy.json", s.consumer.path);
    let printed = s.proxy.setup.run(&why).await.ok();
    let checks: Vec<_> =
        printed.lines().filter_map(|line| line.strip_prefix("ok")?.split_whitespace().next()).collect();
    let expected = "path type binding selector conflict policy rbac source labels namespace";
    assert_eq!(checks.join(" "), expected);
    assert_has(&printed, "Visible: shown, from the replica widgets");
    let of_all = format!("why {} widgets.{} --config proxy.json", s.consumer.name, s.group);
    assert_has(&s.proxy.setup.run(&of_all).await.ok(), &format!("and lacks {}", s.hidden));
    assert_has(
        &s.proxy.setup.run("why root:nowhere widgets --config proxy.json").await.failed(),
        "FAIL  path",
    );
    assert_hidden(&s, &s.hidden, "secret", "namespace", "kubectl create namespace").await;
    assert_hidden(&s, &both, "missing", "source", "create it in").await;

    s.provider.export(&[]).await;
    let (path, bound_to) =
        (s.consumer.path.clone(), json!({"workspace": s.provider.path, "export": "catalog"}));
    for (keys, check, fix) in [
        (json!({"consumers": {"types": ["root:organization"]}}), "type", "consumers.types"),
        (json!({"consumers": {"boundTo": bound_to}}), "binding", "bind the APIExport catalog"),
        (json!({"consumers": {"paths": ["root:*"], "except": [path]}}), "selector", "consumers.except"),
        (json!({"consumers": {"paths": ["root:other"]}}), "selector", "consumers.paths"),
        (json!({"labelSelector": "tier=gold"}), "labels", "matches tier=gold"),
        (json!({"consumerLabel": "for"}), "labels", &format!("matches for={}", s.consumer.name)),
        (json!({"fromNamespace": s.hidden}), "source", "check the name and the namespace"),
    ] {
        s.proxy.setup.config["replicas"][0] = replica.clone();
        s.reconfigure(keys).await;
        assert_hidden(&s, &both, "shown", check, fix).await;
    }
    s.proxy.setup.config["replicas"][0] = replica;
    s.proxy.setup.config["apiPolicies"] =
        json!([{"workspaces": {"paths": [path]}, "hide": [{"group": s.group}]}]);
    s.proxy.restart().await;
    assert_hidden(&s, &both, "shown", "policy", "apiPolicies[0]").await;
    s.proxy.setup.config.as_object_mut().unwrap().remove("apiPolicies");

    s.proxy.setup.write("admin", s.upstreams.kcp.kubeconfig("", json!({"token": "admin-token"})));
    let as_alice = format!("{why} --as alice --kubeconfig admin");
    assert_has(
        &s.proxy.setup.run(&format!("{why} --as alice")).await.failed(),
        "give --kubeconfig an identity",
    );
    assert_has(&s.proxy.setup.run(&as_alice).await.failed(), "alice may not enter the workspace");
    let rule = |verbs: &[&str]| json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": verbs});
    s.consumer.grant("alice", None, rule(&["list"])).await;
    assert_has(&s.proxy.setup.run(&as_alice).await.failed(), "alice may not get widgets");
    s.consumer.grant("alice", None, rule(READ)).await;
    s.proxy.setup.run(&as_alice).await.ok();

    s.consumer.add_type(&s.group, "Widget", "Namespaced").await;
    s.proxy.restart().await;
    assert_hidden(&s, &both, "shown", "conflict", "merge: true").await;
    let own =
        json!({"apiVersion": format!("{}/v1", s.group), "kind": "Widget", "metadata": {"name": "mine"}});
    s.consumer.admin.create(&s.within(&both), own).await;
    // Only an administrator may read the workspace's own objects.
    let [of_own, as_admin] = ["", " --kubeconfig admin"].map(|flag| why.replace("shown", "mine") + flag);
    s.reconfigure(json!({"shadow": true})).await;
    assert_hidden(&s, &both, "mine", "source", "hides the workspace's own objects; merge: true").await;
    assert_has(&s.proxy.setup.run(&as_admin).await.failed(), "has such an object itself");
    s.reconfigure(json!({"merge": true, "shadow": null})).await;
    s.proxy.setup.run(&why).await.ok();
    assert_has(&s.proxy.setup.run(&of_own).await.failed(), "An own object of that name would show");
    assert_has(&s.proxy.setup.run(&as_admin).await.ok(), "Visible: the workspace's own object");
}

pub async fn no_fix_shares_an_object_with_more_tenants(mut s: Scene) {
    let base = s.proxy.setup.config["replicas"][0].clone();
    let replica = |tier: &str| {
        let mut replica = base.clone();
        (replica["name"], replica["labelSelector"]) = (tier.into(), format!("tier={tier}").into());
        replica
    };
    let [base, mut gold, mut offers] = ["base", "gold", "offers"].map(replica);
    (gold["consumers"]["paths"], offers["consumerLabel"]) = (json!(["root:other"]), "for".into());
    s.proxy.setup.config["replicas"] = json!([base, gold, offers]);
    s.proxy.restart().await;
    s.add_widget(&s.both, "large", json!({"labels": {"tier": "gold"}})).await;
    s.add_widget(&s.both, "offer", json!({"labels": {"tier": "offers", "for": "acme"}})).await;
    assert_hidden(&s, &s.both, "large", "labels", "to consumers.paths of gold").await;
    assert_hidden(&s, &s.both, "offer", "labels", "is for the logical cluster acme").await;
}

pub async fn check_warns_of_replicas_that_mislead(mut s: Scene) {
    let group = s.group.clone();
    s.add_widget(&s.both, "offer", json!({"labels": {"for": "acme"}})).await;
    s.provider
        .grant(
            "vwproxy",
            None,
            json!({"apiGroups": [""], "resources": ["configmaps", "secrets"], "verbs": READ}),
        )
        .await;
    eventually!(s.provider.admin.get(&format!("/openapi/v3/apis/{group}/v1")).await.code == 200);
    let (replica, path) = (s.proxy.setup.config["replicas"][0].clone(), s.consumer.path.clone());
    let core = |mut keys: Value| {
        (keys["group"], keys["resource"], keys["labelSelector"]) =
            ("".into(), "configmaps".into(), "!x".into());
        keys
    };
    for (keys, warning) in [
        (json!({"labelSelector": "tier=glod"}), "has no object that matches tier=glod"),
        (json!({"consumerLabel": "for"}), "an object has for=acme, and no workspace was found"),
        (
            json!({"resource": "secrets", "group": "", "labelSelector": "x", "merge": true, "keep": [["data"]]}),
            "add [type]",
        ),
        (json!({"fromNamespace": "nowhere"}), "has no object in the namespace nowhere"),
        (json!({"consumers": {"paths": [path], "except": ["root:nobody"]}}), "except[0]: no workspace"),
        (json!({"consumers": {"paths": [path, "root:nobody:*"]}}), "paths[1]: no workspace"),
        (json!({"keep": [["spec", "colour"], ["sepc"]]}), "keep[1]: the schema of"),
        (core(json!({"keep": [["dtaa"]], "merge": true})), "the schema of configmaps has no dtaa"),
        (core(json!({"namespaces": ["default"]})), "the replica hides the own configmaps"),
    ] {
        let mut edited = replica.clone();
        edited.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        s.proxy.setup.config["replicas"][0] = edited;
        let output = s.proxy.setup.run("check --config proxy.json").await;
        assert_has(&(output.stderr.clone() + &output.ok()), warning);
    }

    s.proxy.setup.config["replicas"][0] = replica.clone();
    let rule = |expression: &str| json!([{"name": "r", "match": {"group": group, "resources": ["widgets"]}, "validations": [{"expression": expression, "message": "m"}]}]);
    for (expression, is_misspelt) in [("object.spec.colour != ''", false), ("object.sepc.colour != ''", true)]
    {
        s.proxy.setup.config["admission"] = json!({"rules": rule(expression)});
        let output = s.proxy.setup.run("check --config proxy.json").await;
        let printed = output.stderr.clone() + &output.ok();
        assert_eq!(printed.contains("the schema of"), is_misspelt, "{printed}");
    }
    s.proxy.setup.config.as_object_mut().unwrap().remove("admission");

    // Only the live servers can tell that a workspace of this type is bound to this export.
    s.provider.export(&[]).await;
    s.consumer.bind(&s.provider).await;
    let other = s.upstreams.workspace("root", "other").await;
    other.add_type(&group, "Widget", "Namespaced").await;
    other.export(&[]).await;
    other.grant("vwproxy", None, json!({"apiGroups": [group], "resources": ["*"], "verbs": READ})).await;
    let binding = json!({
        "apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIBinding", "metadata": {"name": "other"},
        "spec": {"reference": {"export": {"path": other.path, "name": "catalog"}}},
    });
    s.consumer.admin.create_soon(fake::BINDINGS, binding).await;
    let of = |name: &str, source: &str| {
        let consumers = json!({"paths": [path], "boundTo": {"workspace": source, "export": "catalog"}});
        json!({"name": name, "group": group, "resource": "widgets", "source": {"workspace": source}, "consumers": consumers})
    };
    s.proxy.setup.config["replicas"] = json!([of("first", &s.provider.path), of("second", &other.path)]);
    s.proxy.restart().await;
    eventually!(s.via.get(&s.all()).await.code == 500);
    let message = s.via.get(&s.all()).await.status(500);
    assert!(message.contains("first") && message.contains("second"), "{message}");
    let printed = s.proxy.setup.run("check --config proxy.json").await.failed();
    assert_has(&printed, &format!("replica \"first\" also claims widgets.{group} in {path}"));
}
