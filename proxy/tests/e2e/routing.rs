//! Which requests a replica serves, and in which workspaces.

use crate::{
    eventually,
    harness::{
        scene::{READ, unique},
        space::{LOGICAL_CLUSTER, Space, WORKSPACES},
        *,
    },
};

pub async fn selectors_only_narrow(mut s: Scene) {
    s.reconfigure(json!({"labelSelector": "shared in (yes, true),!draft"})).await;
    s.add_widget(&s.both, "a", json!({"labels": {"shared": "yes", "tier": "gold"}})).await;
    s.add_widget(&s.both, "b", json!({"labels": {"shared": "true"}})).await;
    for (selector, expected) in [
        ("", &["a", "b"][..]),
        ("+", &["a", "b"]),
        ("tier%3Dgold", &["a"]),
        ("!shared", &[]),
        ("x%26labelSelector%3D", &[]),
    ] {
        let reply = s.via.get(&format!("{}?labelSelector={selector}", s.all())).await;
        assert_eq!(if reply.code == 400 { Vec::new() } else { names(&reply.ok()) }, expected, "{selector}");
    }
    let (a, shown) = (format!("{}/a", s.within(&s.both)), format!("{}/shown", s.within(&s.both)));
    for accept in ["application/json", TABLE, METADATA] {
        assert_eq!(name(&s.via.accept(accept).read(&format!("{a}?includeObject=None")).await), "a");
        s.via.accept(accept).get(&format!("{shown}?includeObject=None")).await.status(404);
    }
    s.via.get(&format!("{shown}/status")).await.status(404);

    let mut watch = s.via.watch(&s.watch_from(&version(&s.via.read(&s.all()).await))).await;
    s.provider
        .admin
        .patch(&a, json!({"metadata": {"labels": {"draft": ""}}, "spec": {"colour": "unreleased"}}))
        .await;
    assert_lacks(&watch.expect("DELETED a").await.to_string(), "unreleased");
    s.provider.admin.patch(&shown, json!({"metadata": {"labels": {"shared": "yes"}}})).await;
    watch.expect("ADDED shown").await;
}

pub async fn core_types_share_named_namespaces_or_shadow(mut s: Scene) {
    let (trust, label) = (unique("trust"), unique("shared"));
    let maps = |namespace: &str| format!("/api/v1/namespaces/{namespace}/configmaps");
    let map = |name: &str, label: &str| json!({"metadata": {"name": name, "labels": {label: ""}}, "data": {"k": name}});
    let read_maps = json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": READ});
    s.provider.add_namespace(&trust).await;
    s.provider.grant("vwproxy", Some(&trust), read_maps.clone()).await;
    s.provider.admin.create(&maps(&trust), map("bundle", &label)).await;
    s.provider.admin.create(&maps(&trust), map("private", "other")).await;
    s.consumer.admin.create(&maps(&s.both), map("local", &label)).await;
    let all = format!("/api/v1/configmaps?labelSelector={label}");
    let verbs = async |s: &Scene| {
        let resources = s.kubectl().await.ok("api-resources --api-group= -o wide --no-headers").await;
        let lines: Vec<&str> = resources.lines().filter(|line| line.starts_with("configmaps ")).collect();
        assert_eq!(lines.len(), 1, "{resources}");
        lines[0].split(' ').next_back().unwrap().to_owned()
    };

    s.reconfigure(json!({"group": "", "resource": "configmaps", "labelSelector": label})).await;
    assert_eq!(s.via.names(&all).await, ["local"], "the consumer's own type wins");

    // The proxy needs no right outside the namespaces that it shares.
    s.reconfigure(json!({"namespaces": [trust]})).await;
    s.proxy.setup.run("check --config proxy.json").await.ok();
    s.via
        .watch(&format!("{}?watch=1&sendInitialEvents=false&resourceVersionMatch=NotOlderThan", maps(&trust)))
        .await;
    let mut watch = s.via.watch(&format!("{}?watch=1", maps(&trust))).await;
    s.via.get(&format!("{}/bundle", maps(&trust))).await.status(404);
    s.via.create("/api/v1/namespaces", json!({"metadata": {"name": trust}})).await;
    let added = watch.expect("ADDED bundle").await;
    assert_eq!((&added["kind"], &added["apiVersion"]), (&json!("ConfigMap"), &json!("v1")));
    assert_eq!(s.kubectl().await.ok(&format!("get cm -n {trust} -o name")).await, "configmap/bundle\n");
    assert_eq!(s.via.names(&all).await, ["local"]);
    s.via.send("POST", &maps(&trust), &map("new", "x")).await.status(405);
    s.via.create(&maps(&s.both), map("new", "x")).await;
    assert_has(&verbs(&s).await, "create");

    s.provider.grant("vwproxy", None, read_maps).await;
    s.reconfigure(json!({"namespaces": null, "shadow": true})).await;
    assert_eq!(s.via.names(&all).await, ["bundle"]);
    s.via.send("POST", &maps(&s.both), &map("newer", "x")).await.status(405);
    assert_eq!(verbs(&s).await, "get,list,watch");
    let kubectl = s.kubectl().await;
    assert_has(&kubectl.ok("explain configmaps.data").await, "configuration data");
    assert_has(&kubectl.ok("explain secrets.data").await, "secret data");
}

pub async fn a_consumers_own_type_wins(s: Scene) {
    // Another type in the same group is no conflict, and discovery lists both.
    s.consumer.add_type(&s.group, "Gadget", "Namespaced").await;
    s.provider.add_type(&s.group, "Trinket", "Namespaced").await;
    let kubectl = s.kubectl().await;
    let found = kubectl.ok(&format!("api-resources --api-group={} -o name", s.group)).await;
    assert_eq!(found, format!("gadgets.{0}\nwidgets.{0}\n", s.group));
    let openapi = format!("/openapi/v3/apis/{}/v1", s.group);
    eventually!(
        s.provider.admin.get(&openapi).await.text().contains("Trinket")
            && s.via.get(&openapi).await.text().contains("Gadget")
    );
    let document = s.via.get(&format!("{openapi}?hash=stale")).await;
    assert_has(&document.text(), "WidgetList");
    assert_lacks(&document.text(), "Trinket");
    let cached = s.via.with("if-none-match", document.headers["etag"].to_str().unwrap());
    assert_eq!(cached.get(&openapi).await.code, 304);

    let cursor = version(&s.via.read(&s.all()).await);
    let mut watch = s.via.watch(&s.watch_from(&cursor)).await;
    s.consumer.add_type(&s.group, "Widget", "Namespaced").await;
    let own = json!({"apiVersion": format!("{}/v1", s.group), "kind": "Widget", "metadata": {"name": "own"}});
    s.via.create(&s.within(&s.both), own).await;
    assert_eq!(s.via.read(&s.all()).await["items"], s.consumer.admin.read(&s.all()).await["items"]);
    assert_eq!(s.proxy.status().await["replicas"][0]["conflicts"], json!([s.consumer.path]));
    assert_has(&s.proxy.setup.run("check --config proxy.json").await.failed(), "conflict");

    // The 410s make an informer relist, and so switch from the replica to the consumer's own objects.
    watch.expect_error(410).await;
    s.via.watch(&s.watch_from(&cursor)).await.expect_error(410).await;
    s.via.get(&format!("{}?resourceVersion={cursor}", s.all())).await.status(410);
}

pub async fn cluster_scoped_types_are_routed(mut s: Scene) {
    s.reconfigure(json!({"namespaced": "reject"})).await;
    assert_has(&s.via.get(&s.all()).await.status(404), "namespaced: reject");
    assert_lacks(&s.via.get("/apis").await.text(), &s.group);
    assert_eq!(s.proxy.status().await["replicas"][0]["conditions"][0]["reason"], "ResourceNotClusterScoped");

    // The type is installed only after the proxy has started.
    s.reconfigure(json!({"resource": "plans"})).await;
    let plans = format!("/apis/{}/v1/plans", s.group);
    assert_has(&s.via.get(&plans).await.status(404), "does not serve");
    s.provider.add_type(&s.group, "Plan", "Cluster").await;
    let plan =
        |name| json!({"apiVersion": format!("{}/v1", s.group), "kind": "Plan", "metadata": {"name": name}});
    s.provider.admin.create(&plans, plan("small")).await;
    let list = s.via.read(&plans).await;
    assert_eq!(names(&list), ["small"]);
    assert_eq!(
        s.kubectl().await.ok(&format!("get plans.{} small -o jsonpath={{.metadata.name}}", s.group)).await,
        "small\n"
    );
    s.via.get(&format!("/apis/{}/v1/namespaces/{}/plans", s.group, s.both)).await.status(404);
    let mut watch = s.via.watch(&format!("{plans}?watch=1&resourceVersion={}", version(&list))).await;
    s.provider.admin.create(&plans, plan("large")).await;
    watch.expect("ADDED large").await;
}

pub async fn redirects_stay_in_the_workspace(s: Scene) {
    let redirect = s.via.get("/openapi/v3/api/v1?hash=stale").await;
    assert_eq!(redirect.code, 301);
    let document = s.via.prefixed("").get(redirect.headers["location"].to_str().unwrap()).await;
    assert!(document.code == 200 && document.text().contains("io.k8s.api.core.v1.ConfigMap"));
}

pub async fn only_verified_paths_get_replicas(mut s: Scene) {
    let parent = s.consumer.path.clone();
    let (tenant, staff, outsider) = tokio::join!(
        Space::on(&s.upstreams.kcp, "root", &parent, "tenant", "universal"),
        Space::on(&s.upstreams.kcp, "root", &parent, "staff", "universal"),
        Space::on(&s.upstreams.kcp, "root", &s.provider.path, "outsider", "universal"),
    );
    s.reconfigure(json!({"consumers": {"paths": [format!("{parent}:*")], "except": [staff.path]}})).await;
    tenant.add_namespace(&s.both).await;
    for spelling in [&tenant.path, &tenant.name, &format!("{}:tenant", s.consumer.name)] {
        assert_eq!(s.via.at(spelling).names(&s.all()).await, ["shown"], "{spelling}");
    }
    assert_eq!(
        s.via.at(&s.provider.name).names(&s.all()).await,
        ["secret", "shown"],
        "the source is not filtered"
    );

    // A workspace gets no replica by claiming a consumer's path, or a made-up path that matches the pattern.
    for (space, claim) in [(&staff, tenant.path.clone()), (&outsider, format!("{parent}:invented"))] {
        space
            .admin
            .patch(LOGICAL_CLUSTER, json!({"metadata": {"annotations": {"kcp.io/path": claim}}}))
            .await;
    }
    for space in [&s.consumer, &staff, &outsider] {
        for via in [s.via.at(&space.path), s.via.at(&space.name)] {
            assert_eq!(via.get(&s.all()).await.code, 404, "{}", space.path);
            assert_lacks(&via.get("/apis").await.text(), &s.group);
        }
    }
    assert_has(&s.proxy.status().await["unverifiedWorkspaces"].to_string(), "invented");

    // A workspace re-created at the same path starts with none of the old one's namespaces.
    let mut watch = s.via.at(&tenant.path).watch(&s.watch_from("0")).await;
    let cursor = version(&watch.expect("ADDED shown").await);
    s.consumer.admin.delete(&format!("{WORKSPACES}/tenant")).await;
    assert_eq!(watch.rest().await.last().unwrap()["type"], "ERROR");
    eventually!(s.consumer.admin.get(&format!("{WORKSPACES}/tenant")).await.code == 404);
    let again = Space::on(&s.upstreams.kcp, "root", &parent, "tenant", "universal").await;
    again.add_namespace(&s.hidden).await;
    let via = s.via.at(&again.path);
    eventually!(via.get(&s.all()).await.code == 200);
    assert_eq!(via.names(&s.all()).await, ["secret"]);
    via.watch(&s.watch_from(&cursor)).await.expect_error(410).await;
}

pub async fn the_workspace_may_be_implied(mut s: Scene) {
    let bare = s.via.prefixed("");
    assert_has(&bare.get(&s.all()).await.status(400), "defaultWorkspace");

    let accounts = format!("/api/v1/namespaces/{}/serviceaccounts", s.both);
    s.consumer.admin.create(&accounts, json!({"metadata": {"name": "app"}})).await;
    let token = s.consumer.admin.create(&format!("{accounts}/app/token"), json!({"spec": {}})).await["status"]["token"].take();
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
    let binding = json!({"metadata": {"name": "app"}, "roleRef": role, "subjects": [{"kind": "ServiceAccount", "name": "app", "namespace": s.both}]});
    s.consumer.admin.create(&format!("{}/clusterrolebindings", servers::RBAC), binding).await;

    s.proxy.setup.config["defaultWorkspace"] = s.provider.path.clone().into();
    s.proxy.restart().await;
    assert_eq!(bare.names(&s.all()).await, ["secret", "shown"]);
    let account = bare.token(token.as_str().unwrap());
    eventually!(account.get(&s.all()).await.code == 200);
    assert_eq!(account.names(&s.all()).await, ["shown"], "the token's claim beats the default");

    s.proxy.setup.config["defaultWorkspace"] = s.consumer.path.clone().into();
    s.proxy.restart().await;
    assert_eq!(bare.names(&s.all()).await, ["shown"]);
    assert_has(&bare.get("/apis").await.text(), &s.group);
}
