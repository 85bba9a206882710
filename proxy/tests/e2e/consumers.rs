//! Changes to a replica's consumers and to its source's type, on real servers.

use http_body_util::BodyExt;

use crate::{
    eventually,
    harness::{
        scene::{READ, unique},
        space::{CRDS, EXPORTS, LOGICAL_CLUSTER, Space, WORKSPACES},
        websocket::*,
        *,
    },
};

pub async fn a_binding_gives_and_takes_the_replica(mut s: Scene) {
    // The export has the type too, so without the proxy the consumer would have an empty one of its own.
    let schema = s.provider.add_schema(&s.group, "Widget", "Namespaced").await;
    s.provider.export(&[schema]).await;
    let bound_to = json!({"boundTo": {"workspace": s.provider.path, "export": "catalog"}});
    s.reconfigure(json!({"consumers": bound_to})).await;
    let maps = json!({
        "name": "maps", "group": "", "resource": "configmaps", "labelSelector": "shared", "namespaces": [s.both],
        "source": {"workspace": s.provider.path}, "consumers": bound_to,
    });
    s.proxy.setup.config["replicas"].as_array_mut().unwrap().push(maps);
    s.provider
        .grant("vwproxy", None, json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": READ}))
        .await;
    s.proxy.restart().await;

    s.via.user("bob").get(&s.all()).await.status(403);
    assert_eq!(s.proxy.status().await["trackedWorkspaces"], json!([]), "a stranger starts no tracker");
    assert_eq!(s.via.get(&s.all()).await.code, 404);
    assert_lacks(&s.via.get("/apis").await.text(), &s.group);
    let own_maps = format!("/api/v1/namespaces/{}/configmaps", s.both);
    let own_version = version(&s.via.read(&own_maps).await);
    let own_maps = format!("{own_maps}?watch=1&resourceVersion={own_version}");
    let mut own_watch = s.via.watch(&own_maps).await;
    let browser = like_a_browser(&s.proxy.client().at(&s.consumer.path), "admin-token");
    let mut own_websocket = WebSocketWatch::open(&browser, &own_maps).await;
    let binary =
        s.via.accept("application/vnd.kubernetes.protobuf").open("GET", &own_maps, Vec::new()).await.unwrap();

    for _ in 0..2 {
        s.consumer.bind(&s.provider).await;
        let listed = s.via.read(&s.all()).await;
        assert_eq!(names(&listed), ["shown"]);
        let resources = s.via.read(&format!("/apis/{}/v1", s.group)).await["resources"].take();
        assert_eq!((&resources[0]["name"], &resources[0]["verbs"]), (&json!("widgets"), &json!(READ)));
        s.via.send("POST", &s.within(&s.both), &json!({})).await.status(405);
        assert_eq!(s.proxy.status().await["replicas"][0]["conflicts"], json!([]));
        s.via.watch(&own_maps).await.expect_error(410).await;

        let mut watch = s.via.watch(&s.watch_from(&version(&listed))).await;
        s.consumer.unbind().await;
        let withdrawn = watch.expect("DELETED shown").await;
        watch.expect_error(410).await;
        eventually!(s.via.get(&s.all()).await.code == 404);
        assert!(withdrawn["spec"].is_null());
    }
    // The watches on the consumer's own ConfigMaps ended when the replica took them over.
    own_watch.expect_error(410).await;
    assert_eq!(own_websocket.expect("ERROR -").await["code"], 410);
    in_time("the end", binary.into_body().collect()).await.unwrap();

    // An export of the same name in another workspace is another export.
    let impostor = s.upstreams.workspace("root", "impostor").await;
    impostor.export(&[]).await;
    s.consumer.bind(&impostor).await;
    assert_eq!(s.via.get(&s.all()).await.code, 404);
}

pub async fn a_binding_leaves_a_consumers_own_type_alone(mut s: Scene) {
    s.provider.export(&[]).await;
    s.reconfigure(json!({"consumers": {"boundTo": {"workspace": s.provider.path, "export": "catalog"}}}))
        .await;
    s.consumer.add_type(&s.group, "Widget", "Namespaced").await;
    let mut watch = s.via.watch(&format!("{}?watch=1", s.all())).await;
    s.consumer.bind(&s.provider).await;
    eventually!(
        s.via.names(&s.all()).await.is_empty() && s.proxy.status_table().await.contains("own type wins")
    );
    let own = json!({"apiVersion": format!("{}/v1", s.group), "kind": "Widget", "metadata": {"name": "own"}});
    s.via.create(&s.within(&s.both), own).await;
    watch.expect("ADDED own").await;
}

pub async fn only_a_verified_type_counts(mut s: Scene) {
    let (kcp, shard, child) = (&s.upstreams.kcp.clone(), s.upstreams.far_shard(), unique("typed"));
    let paths = [s.consumer.path.clone(), format!("root:{child}"), "root".into()];
    s.reconfigure(
        json!({"consumers": {"paths": paths, "types": ["root:organization", "root:root", "root:universl"]}}),
    )
    .await;
    let claim = json!({"metadata": {"annotations": {"internal.tenancy.kcp.io/type": "root:organization"}}});
    s.consumer.admin.patch(LOGICAL_CLUSTER, claim).await;
    assert_eq!(s.via.get(&s.all()).await.code, 404);
    s.via.at("root").read(&s.all()).await;

    let organization = Space::on(kcp, shard, "root", &child, "organization").await;
    organization.add_namespace(&s.both).await;
    let via = s.via.at(&organization.path);
    eventually!(via.get(&s.all()).await.code == 200);
    assert_eq!(s.via.at(&organization.name).names(&s.all()).await, ["shown"]);
    let report = s.proxy.setup.run("check --config proxy.json").await.ok();
    assert_has(&report, "in 2 workspaces");
    assert_has(&report, "types[2]: no workspace was found of the type root:universl");
    assert_lacks(&report, "types[0]");

    // The workspace is created again at the same path, with another type.
    let watch = via.watch(&format!("{}?watch=1", s.all())).await;
    organization.delete().await;
    assert_eq!(watch.rest().await.last().unwrap()["type"], "ERROR");
    Space::on(kcp, shard, "root", &child, "universal").await.add_namespace(&s.both).await;
    eventually!(via.get(&s.all()).await.code == 404);
}

pub async fn conditions_follow_the_type(mut s: Scene) {
    s.reconfigure(json!({"resource": "gadgets", "namespaced": "reject"})).await;
    let (gadgets, crd) = (format!("/apis/{}/v1/gadgets", s.group), format!("{CRDS}/gadgets.{}", s.group));
    let conditions = async || {
        let replica = s.proxy.status().await["replicas"][0].take();
        ["Ready", "SourceReachable", "TypeFound", "Valid"].map(|name| condition(&replica, name))
    };
    let is_discovered = async || s.via.get(&format!("/apis/{}/v1", s.group)).await.text().contains("gadgets");
    let missing = ["False ResourceNotFound", "True", "False ResourceNotFound", "Unknown"];
    assert_eq!(conditions().await, missing);

    s.provider.add_type(&s.group, "Gadget", "Cluster").await;
    let gadget =
        json!({"apiVersion": format!("{}/v1", s.group), "kind": "Gadget", "metadata": {"name": "one"}});
    s.provider.admin.create(&gadgets, gadget).await;
    eventually!(conditions().await == ["True"; 4]);
    assert!(is_discovered().await);
    let mut watch = s.via.watch(&format!("{gadgets}?watch=1")).await;
    watch.expect("ADDED one").await;

    s.provider.admin.delete(&crd).await;
    watch.expect("DELETED one").await;
    watch.expect_error(410).await;
    eventually!(conditions().await == missing);
    assert!(!is_discovered().await);

    s.provider.add_type(&s.group, "Gadget", "Namespaced").await;
    let rejected = "False ResourceNotClusterScoped";
    eventually!(conditions().await == [rejected, "True", "True", rejected]);
    assert_has(&s.via.get(&gadgets).await.status(404), "namespaced: reject");
    assert!(!is_discovered().await);
    let row = format!(
        "widgets gadgets.{} {} False True True False False ResourceNotClusterScoped",
        s.group, s.provider.path
    );
    assert_has(&s.proxy.status_table().await, &row);
}

/// Tenants can write every object that the proxy parses here, so deep nesting must not break a lookup.
pub async fn deep_objects_break_no_lookup(mut s: Scene) {
    s.provider.export(&[]).await;
    s.consumer.bind(&s.provider).await;
    let fields = format!("{}{{}}{}", r#"{"f:a":"#.repeat(200), "}".repeat(200));
    let entry = format!(
        r#"{{"manager":"deep","operation":"Apply","apiVersion":"@","fieldsType":"FieldsV1","fieldsV1":{fields}}}"#
    );
    let workspace = format!("{WORKSPACES}/{}", s.consumer.path.trim_start_matches("root:"));
    for (client, url) in [
        (s.consumer.admin.clone(), LOGICAL_CLUSTER.to_owned()),
        (s.consumer.admin.clone(), format!("{}/catalog", fake::BINDINGS)),
        (s.consumer.admin.at("root"), workspace),
        (s.provider.admin.clone(), format!("{EXPORTS}/catalog")),
    ] {
        let version = url.split('/').skip(2).take(2).collect::<Vec<_>>().join("/");
        let patch = format!(r#"{{"metadata":{{"managedFields":[{}]}}}}"#, entry.replace('@', &version));
        let reply = client
            .with("content-type", "application/merge-patch+json")
            .try_send("PATCH", &url, patch.into())
            .await
            .unwrap();
        assert_has(&reply.text(), &r#"{"f:a":"#.repeat(200));
    }
    let bound_to = json!({"workspace": s.provider.path, "export": "catalog"});
    s.reconfigure(
        json!({"consumers": {"paths": [s.consumer.path], "types": ["root:universal"], "boundTo": bound_to}}),
    )
    .await;
    assert_eq!(s.via.names(&s.all()).await, ["shown"]);
    s.proxy.setup.run("check --config proxy.json").await.ok();
}

pub async fn a_workspace_that_keeps_the_proxy_out_has_its_own_apis(mut s: Scene) {
    let annotations = json!({"authorization.kcp.io/required-groups": "staff"});
    s.consumer
        .admin
        .user("masters")
        .patch(LOGICAL_CLUSTER, json!({"metadata": {"annotations": annotations}}))
        .await;
    eventually!(s.consumer.admin.user("vwproxy").get(LOGICAL_CLUSTER).await.code == 403);
    s.proxy.restart().await;

    let groups = s.via.get("/apis").await;
    assert_has(&groups.ok().to_string(), "rbac.authorization.k8s.io");
    assert_lacks(&groups.text(), &s.group);
    assert_has(groups.headers["warning"].to_str().unwrap(), "vwproxy lacks");
    for url in [s.all(), format!("/apis/{}/v1", s.group)] {
        assert_has(&s.via.get(&url).await.status(503), "vwproxy lacks");
    }
}
