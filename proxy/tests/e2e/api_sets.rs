//! `apiPolicies` on real servers.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::{
    eventually,
    harness::{scene::unique, space::*, *},
};

const AGGREGATED: &str =
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json";
const V2_PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2@v1.0+protobuf";

pub async fn a_hidden_api_is_gone_from_discovery_and_openapi(mut scene: Scene) {
    let [partly, emptied] = ["partly", "emptied"].map(|name| unique(name) + ".example.io");
    let add = |group, kind| scene.consumer.add_type(group, kind, "Namespaced");
    tokio::join!(add(&partly, "Gadget"), add(&partly, "Trinket"), add(&emptied, "Trinket"));
    let partly_openapi = format!("/openapi/v3/apis/{partly}/v1");
    eventually!(scene.via.get(&partly_openapi).await.text().contains("Trinket"));
    let hide = json!([
        {"group": "", "resources": ["secrets"]}, {"group": "coordination.k8s.io"}, {"group": scene.group},
        {"group": partly, "resources": ["trinkets"]}, {"group": emptied, "resources": ["trinkets"]},
    ]);
    scene.set_policies(json!({"apiPolicies": [{"workspaces": scene.here(), "hide": hide}]})).await;
    let (via, kubectl) = (&scene.via, scene.kubectl().await);

    let listed = kubectl.ok("api-resources -o name").await;
    for shown in ["configmaps\n", &format!("gadgets.{partly}")] {
        assert_has(&listed, shown);
    }
    for hidden in ["secrets\n", "leases", &scene.group, &format!("trinkets.{partly}"), &emptied] {
        assert_lacks(&listed, hidden);
    }
    assert_has(&kubectl.run("get secrets").await.failed(), "doesn't have a resource type");
    for (path, via) in [("/apis", via), ("/apis/", &via.accept(AGGREGATED)), ("/openapi/v3", via)] {
        let text = via.read(path).await.to_string();
        assert_has(&text, &partly);
        for group in ["coordination.k8s.io", &emptied, &scene.group] {
            assert_lacks(&text, group);
        }
    }
    assert_lacks(&via.accept(AGGREGATED).read("/api").await.to_string(), "\"secrets\"");
    for group in ["coordination.k8s.io", &emptied, &scene.group] {
        for path in ["/apis/G", "/apis/G/v1", "/apis/G/v1/", "/openapi/v3/apis/G/v1"] {
            assert_eq!(via.get(&path.replace('G', group)).await.code, 404, "{path} {group}");
        }
    }

    let own = via.read(&partly_openapi).await.to_string();
    assert_has(&own, "/gadgets/{name}");
    assert_lacks(&own.to_lowercase(), "trinket");
    let index = scene.consumer.admin.read("/openapi/v3").await;
    let hashed = index["paths"]["api/v1"]["serverRelativeURL"].as_str().unwrap();
    for (path, via) in [(hashed, via), ("/openapi/v2", via), ("/openapi/v2", &via.accept(V2_PROTOBUF))] {
        let (reply, unfiltered) = (via.get(path).await, scene.consumer.admin.get(path).await.text());
        for (part, is_shown) in [
            ("/configmaps/{name}", true),
            ("core.v1.ConfigMapList", true),
            ("/secrets/{name}", false),
            ("core.v1.SecretList", false),
        ] {
            assert_has(&unfiltered, part);
            assert_eq!((reply.code, reply.text().contains(part)), (200, is_shown), "{part} in {path}");
        }
    }
    // Applying a List makes kubectl parse the protobuf OpenAPI v2 document.
    let item = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "listed", "namespace": scene.both}});
    kubectl
        .ok(&format!(
            "apply {}",
            scene.manifest(json!({"apiVersion": "v1", "kind": "List", "items": [item]}))
        ))
        .await;
    assert_has(
        &kubectl.ok("explain configmap.data --output plaintext-openapiv2").await,
        "configuration data",
    );
    assert_has(&kubectl.ok(&format!("explain gadget.spec.colour --api-version {partly}/v1")).await, "paint");
}

pub async fn no_url_form_reaches_a_hidden_api(mut scene: Scene) {
    let secrets = format!("/api/v1/namespaces/{}/secrets", scene.both);
    scene
        .consumer
        .admin
        .create(&secrets, json!({"metadata": {"name": "s"}, "stringData": {"key": "x"}}))
        .await;
    scene
        .consumer
        .grant("alice", None, json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list"]}))
        .await;
    let mut opened_before = scene.via.watch(&format!("{secrets}?watch=1")).await;
    opened_before.expect("ADDED s").await;
    let mut spared = scene
        .via
        .watch(&format!("/api/v1/namespaces/{}/configmaps?watch=1&fieldSelector=metadata.name=c", scene.both))
        .await;
    let only = json!([{"group": "", "resources": ["configmaps", "namespaces"]}]);
    scene.set_policies(json!({"defaultWorkspace": scene.consumer.path, "apiPolicies": [{"workspaces": scene.here(), "only": only}]})).await;
    opened_before.expect_error(410).await;
    scene
        .via
        .create(&format!("/api/v1/namespaces/{}/configmaps", scene.both), json!({"metadata": {"name": "c"}}))
        .await;
    spared.expect("ADDED c").await;

    let unknown = scene.consumer.admin.get("/api/v1/nothings").await.json();
    let (via, name) = (&scene.via, &scene.consumer.name);
    for via in [
        via.clone(),
        via.at(name),
        via.prefixed(""),
        via.prefixed(&format!("/clusters/root/services/apiexport/{}/y/clusters/{name}", scene.provider.name)),
    ] {
        for path in [
            secrets.clone(),
            format!("{secrets}/s"),
            format!("{secrets}/s/"),
            format!("{secrets}?watch=1"),
            secrets.replace("/v1/", "/v1/watch/"),
            secrets.replace("secrets", "%73ecrets"),
            secrets.replace("/secrets", "%2Fsecrets"),
            format!("{secrets}:identity"),
            secrets.replace("secrets", "configmaps/../secrets"),
            "/api/v1/secrets".into(),
            scene.all(),
        ] {
            assert_eq!(via.get(&path).await.json(), unknown, "{path}");
        }
        for (method, path) in [("POST", ""), ("PUT", "/s"), ("PATCH", "/s"), ("DELETE", "/s"), ("DELETE", "")]
        {
            via.send(method, &format!("{secrets}{path}"), &json!({"metadata": {"name": "s"}}))
                .await
                .status(404);
        }
    }
    assert_eq!(scene.consumer.admin.names(&secrets).await, ["s"]);
    // As for a resource that does not exist, a 401 or 403 comes before the 404.
    via.user("alice").get(&secrets).await.status(403);
    via.user("nobody").get(&secrets).await.status(401);
    let claims = URL_SAFE_NO_PAD.encode(json!({"kubernetes.io": {"clusterName": name}}).to_string());
    via.prefixed("").token(&format!("e30.{claims}.x")).get(&secrets).await.status(401);
    via.at(&scene.provider.path).read("/api/v1/secrets").await;
    assert_eq!(scene.kubectl().await.ok("api-resources -o name").await, "configmaps\nnamespaces\n");

    scene.set_policies(json!({"apiPolicies": []})).await;
    assert_eq!(scene.via.names(&secrets).await, ["s"]);
}

pub async fn sets_follow_the_verified_type(mut scene: Scene) {
    let kcp = &scene.upstreams.kcp;
    let [org, liar] = [unique("org"), unique("liar")];
    let (org, liar) = tokio::join!(
        Space::on(kcp, "root", "root", &org, "organization"),
        Space::on(kcp, "root", "root", &liar, "organization")
    );
    let claim = json!({"kcp.io/path": scene.consumer.path, "internal.tenancy.kcp.io/type": "root:root"});
    liar.admin.patch(LOGICAL_CLUSTER, json!({"metadata": {"annotations": claim}})).await;
    let policy = |kind: &str, resource: &str| json!({"workspaces": {"types": [kind]}, "hide": [{"group": "", "resources": [resource]}]});
    let policies = [
        policy("root:root", "events"),
        policy("root:organization", "secrets"),
        policy("root:universal", "configmaps"),
    ];
    scene.set_policies(json!({"apiPolicies": policies})).await;
    for (workspace, codes) in [
        ("root", [404, 200, 200]),
        (&org.path, [200, 404, 200]),
        (&org.name, [200, 404, 200]),
        (&scene.consumer.path, [200, 200, 404]),
        (&liar.path, [404, 404, 404]),
        (&liar.name, [404, 404, 404]),
    ] {
        for (resource, code) in ["events", "secrets", "configmaps"].into_iter().zip(codes) {
            assert_eq!(
                scene.via.at(workspace).get(&format!("/api/v1/{resource}")).await.code,
                code,
                "{resource} in {workspace}"
            );
        }
    }
    let route = scene
        .proxy
        .setup
        .run(&format!("route --config proxy.json GET /clusters/{}/api/v1/secrets", org.path))
        .await
        .ok();
    assert_has(&route, "apiPolicies[1]: if its type is root:organization: hidden");
    assert_lacks(&route, "apiPolicies[0]");
}
