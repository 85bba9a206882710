//! Portable classes on real servers, inline and as a webhook.

use crate::{
    eventually,
    harness::{
        policies::{AdmissionMode, causes},
        *,
    },
};

fn class(kind: &str, name: &str) -> Value {
    json!({"apiVersion": "classes.example.io/v1", "kind": kind, "name": name, "namespace": "system"})
}

fn entry(group: &str, workspaces: Value, default: &str, choices: Value) -> Value {
    json!({"claim": {"group": group, "resource": "claims"}, "workspaces": workspaces, "default": default, "choices": choices})
}

fn claim(group: &str, namespace: &str, name: &str, spec: &Value) -> Value {
    json!({"apiVersion": format!("{group}/v1"), "kind": "Claim", "metadata": {"name": name, "namespace": namespace}, "spec": spec})
}

/// Lists objects, with resourceVersions only where `with_version`: kcp changes them on a first no-op update.
async fn contents(client: &Client, url: &str, with_version: impl Fn(&str) -> bool) -> Value {
    let mut items = client.read(url).await["items"].take();
    for item in items.as_array_mut().unwrap().iter_mut().filter(|item| !with_version(&name(item))) {
        item["metadata"]["resourceVersion"].take();
    }
    items
}

pub async fn a_claim_gets_its_class_and_keeps_it(mut scene: Scene, mode: AdmissionMode) {
    let group = scene.add_claims().await;
    let [small, large, tiny, own] =
        [class("Sql", "small"), class("Sql", "large"), class("Sql", "tiny"), class("Own", "standard")];
    let choices = json!({"standard": small, "premium": large, "tiny": tiny});
    scene.set_policies(json!({"classes": [entry(&group, scene.here(), "standard", choices)]})).await;
    let ((kubectl, via), namespace) = (scene.use_admission_mode(mode).await, scene.both.clone());
    let url = format!("/apis/{group}/v1/namespaces/{namespace}/claims");
    let unknown = claim(&group, &namespace, "unknown", &json!({"classRef": {"name": "gold"}}));
    eventually!(via.send("POST", &format!("{url}?dryRun=All"), &unknown).await.code == 422);
    let refused = via.send("POST", &url, &unknown).await;
    assert_eq!(causes(&refused), ["spec.classRef.name"]);
    assert_has(
        &refused.status(422),
        "no class \"gold\"; the choices in this workspace are: premium, standard, tiny",
    );
    for (spec, field) in [
        (json!({"policyRef": {"name": "gold"}}), "spec.policyRef.name"),
        (json!({"classRef": {"name": "standard"}, "policyRef": {"name": "premium"}}), "spec.policyRef"),
        (json!({"classRef": {"name": "standard", "namespace": "other"}}), "spec.classRef.name"),
    ] {
        assert_eq!(causes(&via.send("POST", &url, &claim(&group, &namespace, "bad", &spec)).await), [field]);
    }
    assert!(via.names(&url).await.is_empty());

    let specs = [
        ("short", json!({"classRef": {"name": "premium"}}), &large),
        ("placed", json!({"classRef": {"name": "standard", "namespace": "system"}}), &small),
        ("alike", json!({"classRef": {"name": "tiny"}}), &tiny),
        ("policy", json!({"policyRef": {"name": "premium"}}), &large),
        ("default", json!({"size": 1}), &small),
        ("full", json!({"classRef": own}), &own),
    ];
    let sides = [("client", ""), ("server", "--server-side")].map(|(side, flag)| {
        let all = specs
            .iter()
            .map(|(name, spec, _)| claim(&group, &namespace, &format!("{side}-{name}"), spec).to_string());
        format!("{flag} {}", scene.manifest(all.collect::<Vec<_>>().join("\n")))
    });
    let admin = scene.consumer.admin.clone();
    let held = async |name: &str| admin.read(&format!("{url}/{name}")).await["spec"]["classRef"].take();
    for side in &sides {
        kubectl.ok(&format!("apply {side}")).await;
    }
    for (name, _, expected) in &specs {
        assert_eq!(
            [held(&format!("client-{name}")).await, held(&format!("server-{name}")).await],
            [(*expected).clone(), (*expected).clone()],
            "{name}"
        );
    }
    let keeps_version = |name: &str| mode != AdmissionMode::Webhook && !name.ends_with("full");
    let stored = contents(&admin, &url, keeps_version).await;
    let assert_kept = async || {
        // managedFields timestamps have whole seconds, so wait until an update would change them.
        tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
        for side in &sides {
            assert_eq!(kubectl.ok(&format!("diff {side}")).await, "");
            kubectl.ok(&format!("apply {side}")).await;
        }
        assert_eq!(contents(&admin, &url, keeps_version).await, stored);
    };
    assert_kept().await;
    let [newer, gold] = [class("Rds", "newer"), class("Sql", "gold")];
    let choices = json!({"standard": newer, "gold": gold, "silver": class("Sql", "medium")});
    scene.set_policies(json!({"classes": [entry(&group, scene.here(), "gold", choices)]})).await;
    assert_kept().await;

    // A change that the user makes does take effect.
    for (side, flag) in [("client", ""), ("server", "--server-side")] {
        let apply = async |name: &str, spec: Value| {
            let name = format!("{side}-{name}");
            let output = kubectl
                .run(&format!("apply {flag} {}", scene.manifest(claim(&group, &namespace, &name, &spec))))
                .await;
            if output.code == 0 { Ok(held(&name).await) } else { Err(output.stderr) }
        };
        assert_has(
            &apply("short", json!({"classRef": {"name": "glod"}})).await.unwrap_err(),
            "no class \"glod\"",
        );
        assert_eq!(
            apply("short", json!({"classRef": {"name": "silver"}})).await,
            Ok(class("Sql", "medium")),
            "{side}"
        );
        assert_eq!(
            apply("short", json!({"classRef": {"name": "standard"}})).await,
            Ok(newer.clone()),
            "{side}"
        );
        assert_eq!(apply("short", json!({"policyRef": {"name": "gold"}})).await, Ok(gold.clone()), "{side}");
        assert_eq!(
            apply("policy", json!({"policyRef": {"name": "standard"}})).await,
            Ok(newer.clone()),
            "{side}"
        );
        assert_eq!(
            apply("alike", json!({"classRef": class("Sql", "silver")})).await,
            Ok(class("Sql", "silver")),
            "{side}"
        );
        assert_eq!(
            apply("full", json!({"classRef": class("Own", "gold")})).await,
            Ok(class("Own", "gold")),
            "{side}"
        );
        assert_eq!(apply("placed", json!({"size": 2})).await, Ok(small.clone()), "{side}");
    }
    let one = format!("{url}/client-default");
    kubectl
        .ok(&format!(
            "replace {}",
            scene.manifest(claim(&group, &namespace, "client-default", &json!({"size": 3})))
        ))
        .await;
    assert_eq!(held("client-default").await, small);
    assert_eq!(
        via.patch(&one, json!({"spec": {"classRef": {"name": "gold"}}})).await["spec"]["classRef"],
        gold
    );
    let operations =
        json!([{"op": "replace", "path": "/spec/classRef", "value": {"name": "standard"}}]).to_string();
    let patched = via
        .with("content-type", "application/json-patch+json")
        .try_send("PATCH", &one, operations.into())
        .await
        .unwrap()
        .ok();
    assert_eq!(
        (&patched["spec"]["classRef"], &patched["metadata"]["labels"]["vwproxy/class"]),
        (&newer, &json!("standard"))
    );
    // A controller's apply that omits the class does not become an owner of it.
    let labelled = json!({"apiVersion": format!("{group}/v1"), "kind": "Claim", "metadata": {"name": "server-default", "namespace": namespace, "labels": {"a": "b"}}});
    kubectl.ok(&format!("apply --server-side --field-manager controller {}", scene.manifest(labelled))).await;
    let changed = claim(&group, &namespace, "server-default", &json!({"classRef": {"name": "gold"}}));
    kubectl.ok(&format!("apply --server-side {}", scene.manifest(changed))).await;
    assert_eq!(held("server-default").await, gold);
}

pub async fn one_manifest_fits_each_workspace_and_ambiguity_is_an_error(mut scene: Scene) {
    let (group, aws) = tokio::join!(scene.add_claims(), scene.upstreams.workspace("root", "aws"));
    aws.bind(&scene.provider).await;
    let [sql, rds] = [class("CloudSql", "small"), class("Rds", "medium")];
    let mut classes = vec![
        entry(&group, scene.here(), "standard", json!({"standard": sql})),
        entry(
            &group,
            json!({"paths": [aws.path]}),
            "standard",
            json!({"standard": rds, "cheap": class("Rds", "tiny")}),
        ),
    ];
    scene.set_policies(json!({"classes": classes})).await;
    let standard = claim(&group, "default", "db", &json!({"classRef": {"name": "standard"}}));
    let url = format!("/apis/{group}/v1/namespaces/default/claims");
    for (space, expected) in [(&scene.consumer, &sql), (&aws, &rds)] {
        let kubectl = scene.proxy.kubectl(&space.path, "admin").await;
        eventually!(kubectl.run(&format!("apply {}", scene.manifest(&standard))).await.code == 0);
        assert_eq!(&space.admin.read(&format!("{url}/db")).await["spec"]["classRef"], expected);
        let listed: Value = serde_json::from_str(&kubectl.ok("get --raw /vwproxy/classes").await).unwrap();
        assert_eq!(
            (&listed["claims"][0]["choices"]["standard"], &listed["claims"][0]["default"]),
            (expected, &json!("standard"))
        );
    }
    assert_eq!(scene.via.at(&scene.provider.path).read("/vwproxy/classes").await, json!({"claims": []}));
    let (stranger, unknown) =
        (scene.via.user("bob"), claim(&group, "default", "x", &json!({"classRef": {"name": "gold"}})));
    stranger.get("/vwproxy/classes").await.status(403);
    assert_lacks(&stranger.send("POST", &url, &unknown).await.status(403), "standard");

    // Config validation cannot see that this entry overlaps, since it does not know a path's workspace type.
    classes.push(entry(
        &group,
        json!({"types": ["root:universal"]}),
        "other",
        json!({"standard": sql, "other": class("Any", "other")}),
    ));
    scene.set_policies(json!({"classes": classes})).await;
    let in_aws = scene.via.at(&aws.name);
    let create = async |via: &Client, spec: Value| {
        via.send("POST", &format!("{url}?dryRun=All"), &claim(&group, "default", "x", &spec)).await
    };
    assert_has(
        &create(&in_aws, json!({"classRef": {"name": "standard"}})).await.status(422),
        "several meanings",
    );
    assert_has(&create(&in_aws, json!({})).await.status(422), "several defaults");
    assert_eq!(in_aws.read("/vwproxy/classes").await["claims"][0]["errors"].as_array().unwrap().len(), 2);
    create(&in_aws, json!({"classRef": {"name": "cheap"}})).await.ok();
    create(&scene.via, json!({"classRef": {"name": "standard"}})).await.ok();
    scene.proxy.kubectl(&aws.path, "admin").await.ok(&format!("apply {}", scene.manifest(&standard))).await;
}

pub async fn a_composition_ref_is_filled_too(mut scene: Scene, mode: AdmissionMode) {
    let group = scene.add_claims().await;
    let configure = async |scene: &mut Scene, standard: &str| {
        let mut entry = entry(
            &group,
            scene.here(),
            "standard",
            json!({"standard": {"name": standard}, "same": {"name": "same"}}),
        );
        entry["fields"] = json!({"classRef": "spec.crossplane.compositionRef"});
        scene.set_policies(json!({"classes": [entry]})).await;
    };
    configure(&mut scene, "gcp-small").await;
    let ((kubectl, via), namespace) = (scene.use_admission_mode(mode).await, scene.both.clone());
    let url = format!("/apis/{group}/v1/namespaces/{namespace}/claims");
    let named = |name: &str| json!({"crossplane": {"compositionRef": {"name": name}}});
    eventually!(
        via.send("POST", &format!("{url}?dryRun=All"), &claim(&group, &namespace, "x", &named("gold")))
            .await
            .code
            == 422
    );
    let selector = json!({"crossplane": {"compositionSelector": {"matchLabels": {"a": "b"}}}});
    let specs = [
        ("a", named("standard")),
        ("b", json!({})),
        ("c", named("gcp-small")),
        ("d", selector),
        ("e", named("same")),
    ];
    let all: Vec<String> =
        specs.iter().map(|(name, spec)| claim(&group, &namespace, name, spec).to_string()).collect();
    let file = scene.manifest(all.join("\n"));
    kubectl.ok(&format!("apply --server-side {file}")).await;
    let stored = contents(&via, &url, |_| false).await;
    let names: Vec<_> = stored
        .as_array()
        .unwrap()
        .iter()
        .map(|claim| claim["spec"]["crossplane"]["compositionRef"]["name"].as_str())
        .collect();
    assert_eq!(names, [Some("gcp-small"), Some("gcp-small"), Some("gcp-small"), None, Some("same")]);
    configure(&mut scene, "gcp-newer").await;
    kubectl.ok(&format!("apply --server-side {file}")).await;
    assert_eq!(contents(&via, &url, |_| false).await, stored);
    // Set the reference as Crossplane's controller does for a claim with a selector.
    assert_eq!(
        via.patch(&format!("{url}/d"), json!({"spec": named("picked")})).await["spec"]["crossplane"]["compositionRef"]
            ["name"],
        "picked"
    );
}
