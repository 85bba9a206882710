//! What all policies share, on real servers: who a workspace and a caller are, and how refusals are reported.

use std::time::Duration;

use crate::{
    eventually,
    harness::{
        policies::AdmissionMode,
        scene::unique,
        space::{Space, WORKSPACES},
        *,
    },
};

/// Runs until the two seconds that a request's rules have are over.
pub const SLOW: &str = "object.spec.?items.orValue([]).all(a, object.spec.items.all(b, object.spec.items.all(c, a + b + c >= 0)))";

fn hide_secrets(workspaces: Value) -> Value {
    json!({"apiPolicies": [{"workspaces": workspaces, "hide": [{"group": "", "resources": ["secrets"]}]}]})
}

pub async fn a_type_counts_under_every_spelling_of_its_workspace(mut scene: Scene) {
    let (provider, root) = (&scene.provider, scene.provider.admin.at("root"));
    let kind = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "WorkspaceType", "metadata": {"name": "team"}});
    provider.admin.create("/apis/tenancy.kcp.io/v1alpha1/workspacetypes", kind).await;
    let mut paths = Vec::new();
    for spelling in [&provider.path, &provider.name] {
        let (name, spec) = (unique("typed"), json!({"type": {"path": spelling, "name": "team"}}));
        let workspace = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": name}, "spec": spec});
        assert_eq!(root.create_soon(WORKSPACES, workspace).await["spec"]["type"]["path"], **spelling);
        eventually!(root.read(&format!("{WORKSPACES}/{name}")).await["status"]["phase"] == "Ready");
        paths.push(format!("root:{name}"));
    }
    scene.set_policies(hide_secrets(json!({"types": [format!("{}:team", scene.provider.path)]}))).await;
    for path in paths {
        root.at(&path).read("/api/v1/secrets").await;
        scene.via.at(&path).get("/api/v1/secrets").await.status(404);
    }
    scene.via.read("/api/v1/secrets").await;
}

pub async fn a_misspelt_workspace_or_a_bad_credential_gets_kcps_own_refusal(mut scene: Scene) {
    let (misspelt, rule) =
        (format!("{}x", scene.consumer.path), json!({"group": "", "resources": ["secrets"]}));
    let service =
        format!("/services/apiexport/{}/catalog/clusters/{}", scene.provider.name, scene.consumer.name);
    let bound_to = json!({"boundTo": {"workspace": scene.provider.path, "export": "catalog"}});
    for selector in [json!({"types": ["root:universal"]}), bound_to] {
        let mut keys = hide_secrets(selector.clone());
        keys["admission"] = json!({"rules": [{"name": "r", "match": rule, "workspaces": selector, "validations": [{"expression": "true"}]}]});
        scene.set_policies(keys).await;
        let (direct, proxy) = (scene.upstreams.kcp.client("admin"), scene.proxy.client().user("admin"));
        let callers = |client: &Client| [client.at(&misspelt), client.prefixed(&service).user("nobody")];
        for (direct, proxy) in callers(&direct).into_iter().zip(callers(&proxy)) {
            for path in ["/api", "/api/v1/secrets"] {
                let (expected, found) = (direct.get(path).await, proxy.get(path).await);
                assert!((400..500).contains(&expected.code), "{}", expected.text());
                assert_eq!(found.code, expected.code, "{}", found.text());
                // Where the proxy routes to shards itself, no kcp sees the request.
                let has_kcps_words = found.code != 401 && scene.upstreams.topology != Topology::Routed;
                assert!(!has_kcps_words || found.body == expected.body, "{}", found.text());
            }
            let (path, secret) = ("/api/v1/namespaces/default/secrets", json!({}));
            assert_eq!(
                proxy.send("POST", path, &secret).await.code,
                direct.send("POST", path, &secret).await.code
            );
        }
    }
    // No lookup was made for any of them, so nothing was logged that could crowd out a real error.
    assert_eq!(scene.proxy.status().await["unverifiedWorkspaces"], json!([]));
    assert_lacks(&scene.proxy.process.log(), "WARN");
}

/// The provider's controller has rights on the export's content, and none in the consumer.
pub async fn rules_apply_to_a_provider_as_to_a_tenant(mut scene: Scene) {
    let group = scene.add_claims().await;
    let content = json!({"apiGroups": ["apis.kcp.io"], "resources": ["apiexports/content"], "verbs": ["*"]});
    scene.provider.grant("alice", None, content).await;
    let on = |operation| json!({"group": group, "resources": ["claims"], "operations": [operation]});
    let rules = json!([
        {"name": "new", "match": on("CREATE"), "validations": [{"expression": "object.spec.by == request.userInfo.username", "message": "name yourself"}]},
        {"name": "old", "match": on("UPDATE"), "validations": [{"expression": "oldObject.spec.by == request.userInfo.username", "message": "not yours"}]},
        {"name": "gone", "match": on("DELETE"), "validations": [{"expression": "oldObject.spec.by == request.userInfo.username", "message": "not yours"}]},
        {"name": "slow", "match": on("CREATE"), "action": "warn", "validations": [{"expression": SLOW}]},
    ]);
    scene.set_policies(json!({"admission": {"rules": rules}})).await;
    let service =
        format!("/services/apiexport/{}/catalog/clusters/{}", scene.provider.name, scene.consumer.name);
    let (alice, admin) = (scene.proxy.client().prefixed(&service).user("alice"), &scene.consumer.admin);
    let url = format!("/apis/{group}/v1/namespaces/{}/claims", scene.both);
    eventually!(alice.get(&url).await.code == 200);
    let claim = |name: &str, spec: Value| json!({"apiVersion": format!("{group}/v1"), "kind": "Claim", "metadata": {"name": name}, "spec": spec});
    let apply = async |name: &str, spec: Value| {
        let (client, body) =
            (alice.with("content-type", "application/apply-patch+yaml"), claim(name, spec).to_string());
        client
            .try_send("PATCH", &format!("{url}/{name}?fieldManager=alice&force=true"), body.into())
            .await
            .unwrap()
    };

    assert_has(&apply("a", json!({"by": "bob"})).await.status(422), "name yourself");
    apply("a", json!({"by": "alice"})).await.ok();
    apply("a", json!({"by": "bob"})).await.ok();
    assert_has(&apply("a", json!({"by": "alice"})).await.status(422), "not yours");
    assert_has(&alice.send("DELETE", &format!("{url}/a"), &Value::Null).await.status(422), "not yours");
    alice.create(&url, claim("b", json!({"by": "alice"}))).await;
    alice.delete(&format!("{url}/b")).await;

    // An apply that was checked as a create must not update what appears while the slow rule runs.
    // On a busy machine the two writes can come in another order, and are then tried again.
    eventually!({
        let name = unique("raced");
        let meanwhile = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            admin.send("POST", &url, &claim(&name, json!({"by": "admin"}))).await.code
        };
        let (applied, created) =
            tokio::join!(apply(&name, json!({"by": "alice", "items": vec![1; 2_000]})), meanwhile);
        let stored = admin.read(&format!("{url}/{name}")).await;
        assert_eq!(stored["spec"]["by"], if created == 201 { "admin" } else { "alice" });
        applied.code == 422 && applied.text().contains("not yours")
    });
}

pub async fn a_rule_on_scale_decides_by_the_scale(mut scene: Scene, mode: AdmissionMode) {
    let group = unique("scaled") + ".example.io";
    let scale = json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"});
    let schema = scene.provider.add_schema_with(&group, "Pool", "Cluster", json!({"scale": scale})).await;
    scene.provider.export(&[schema]).await;
    scene.consumer.bind(&scene.provider).await;
    let rule = json!({
        "name": "few", "match": {"group": group, "resources": ["pools/scale"]}, "workspaces": scene.here(),
        "validations": [{"expression": "request.subResource == 'scale' && object.spec.replicas <= 3", "message": "at most 3"}],
    });
    scene.set_policies(json!({"admission": {"rules": [rule]}})).await;
    let ((_, via), pools) = (scene.use_admission_mode(mode).await, format!("/apis/{group}/v1/pools"));
    let pool = json!({"apiVersion": format!("{group}/v1"), "kind": "Pool", "metadata": {"name": "p"}, "spec": {"replicas": 1}});
    via.create_soon(&pools, pool).await;
    let (url, replicas) = (format!("{pools}/p/scale"), |count: u8| json!({"spec": {"replicas": count}}));
    eventually!(via.send("PATCH", &format!("{url}?dryRun=All"), &replicas(9)).await.code == 422);
    via.patch(&url, replicas(3)).await;
    // A tenant can put any annotation on the Scale that it sends.
    let mut forged = via.read(&url).await;
    (forged["metadata"]["annotations"], forged["spec"]["replicas"]) =
        (json!({"kcp.io/cluster": scene.provider.name}), 9.into());
    assert_has(&via.send("PUT", &url, &forged).await.status(422), "at most 3");
    assert_eq!(via.read(&url).await["spec"]["replicas"], 3);
}

pub async fn refusals_name_their_rule(mut scene: Scene) {
    let rule = |name: &str, action: &str| json!({"name": name, "action": action, "match": {"group": "", "resources": ["configmaps"]}, "validations": [{"expression": "object.data.size() < 2", "messageExpression": "object.data.a"}]});
    let mut keys = hide_secrets(scene.here());
    keys["admission"] = json!({"rules": [rule("small", "deny"), rule("advice", "warn")]});
    scene.set_policies(keys).await;
    let large = json!({"metadata": {"name": "large"}, "data": {"a": "confidential", "b": ""}});
    scene
        .via
        .send("POST", &format!("/api/v1/namespaces/{}/configmaps", scene.both), &large)
        .await
        .status(422);
    scene.via.get("/api/v1/secrets").await.status(404);

    let (log, table) = (scene.proxy.process.log(), scene.proxy.status_table().await);
    for (policy, rule, action, row) in [
        ("admission.rules", "small", "deny", "admission.rules[0] small all 1 0".to_owned()),
        ("admission.rules", "advice", "warn", "admission.rules[1] advice all 0 1".to_owned()),
        (
            "apiPolicies",
            "apiPolicies[0]",
            "deny",
            format!("apiPolicies[0] apiPolicies[0] paths={} 1 0", scene.consumer.path),
        ),
    ] {
        let labels = format!("policy={policy:?},rule={rule:?},action={action:?}");
        assert_eq!(scene.proxy.metric(&format!("policy_refusals_total{{{labels}}}")).await, 1.0);
        assert_has(&log, &format!("{} workspace={:?}", labels.replace(',', " "), scene.consumer.path));
        assert_has(&table, &row);
    }
    assert_has(&log, "name=\"large\"");
    assert_lacks(&log, "confidential");
}

/// Servers before Kubernetes 1.36 have no constrained impersonation, and refuse every case.
pub async fn constrained_impersonation_covers_the_read_itself(scene: Scene) {
    let Scene { consumer, group, .. } = &scene;
    let rule = |group: &str, resource: &str, verb: &str| json!({"apiGroups": [group], "resources": [resource], "verbs": [verb]});
    let (namespace, alice) = (Some(&*scene.both), unique("alice"));
    consumer.grant_to(&alice, namespace, rule(group, "widgets", "*")).await;
    let mut as_alice = rule("authentication.k8s.io", "users", "impersonate:user-info");
    as_alice["resourceNames"] = json!([alice]);
    consumer.grant("bob", None, as_alice).await;
    let version = consumer.admin.read("/version").await;
    let is_supported = version["minor"].as_str().unwrap().parse::<u32>().unwrap() >= 36;

    let reads = ["", "/shown", "?watch=1"].map(|rest| scene.within(&scene.both) + rest);
    let compare = async |consumer: &Space, allowed: [bool; 3]| {
        for (url, is_allowed) in reads.iter().zip(allowed.map(|allowed| allowed && is_supported)) {
            let code = async |client: &Client| {
                client
                    .user("bob")
                    .with("impersonate-user", &alice)
                    .open("GET", url, Vec::new())
                    .await
                    .unwrap()
                    .status()
            };
            // The consumer lacks the type, so its own response to an authorized read is 404.
            assert_eq!(code(&consumer.admin).await, if is_allowed { 404 } else { 403 }, "{url}");
            eventually!(code(&scene.via).await == if is_allowed { 200 } else { 403 });
        }
    };
    let on = |verb: &str| format!("impersonate-on:user-info:{verb}");
    consumer.grant("bob", namespace, rule(group, "widgets", &on("list"))).await;
    compare(consumer, [true, false, false]).await;
    // The right to create reviews as alice must not open her other reads.
    consumer
        .grant("bob", None, rule("authorization.k8s.io", "selfsubjectaccessreviews", &on("create")))
        .await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    compare(consumer, [true, false, false]).await;
    consumer.grant("bob", namespace, rule(group, "widgets", &on("watch"))).await;
    compare(consumer, [true, false, true]).await;
}

pub async fn invalid_options_beside_a_cursor_get_the_sources_refusal(scene: Scene) {
    let list = async |client: &Client| version(&client.read(&scene.all()).await);
    let (cursor, revision) = (list(&scene.via).await, list(&scene.provider.admin).await);
    for options in [
        "limit=many",
        "timeoutSeconds=x&watch=1",
        "resourceVersionMatch=Newest",
        "sendInitialEvents=true",
        "labelSelector=%3D",
    ] {
        let code = async |client: &Client, version: &str| {
            client.get(&format!("{}?{options}&resourceVersion={version}", scene.all())).await.code
        };
        let expected = code(&scene.provider.admin, &revision).await;
        assert!([400, 422, 500].contains(&expected), "{options}: {expected}");
        assert_eq!(code(&scene.via, &cursor).await, expected, "{options}");
    }
}

pub async fn admit_prints_each_rules_verdict() {
    let on = |operations: Value| json!({"group": "cloud.example.com", "resources": ["policies"], "operations": operations});
    let rules = json!([
        {"name": "small", "match": on(json!(["CREATE", "UPDATE"])), "workspaces": {"paths": ["root:trial:*"], "types": ["root:universal"]}, "validations": [{"expression": "object.spec.cores <= 8", "message": "at most 8"}]},
        {"name": "grow", "match": on(json!(["UPDATE"])), "action": "warn", "validations": [{"expression": "object.spec.cores >= oldObject.spec.cores"}]},
        {"name": "owner", "match": on(json!(["DELETE"])), "validations": [{"expression": "request.userInfo.username == 'alice' && workspace.path == 'root:a'"}]},
    ]);
    let setup = proxy::Setup::new(
        json!({"upstream": {"kubeconfig": "absent"}, "admission": {"rules": rules, "presets": ["kube-bind"]}}),
    );
    setup.write("proxy.json", setup.config.to_string());
    let manifest = |name: &str, cores: u8| {
        format!(
            "apiVersion: cloud.example.com/v1\nkind: Policy\nmetadata:\n  name: {name}\nspec:\n  cores: {cores}\n"
        )
    };
    let both = format!("# two objects\n---\n{}---\n{}---\n", manifest("a", 2), manifest("b", 16));
    setup.write("both.yaml", &both);
    setup.write(
        "windows.yaml",
        format!("\u{feff}{both}")
            .replace('\n', "\r\n")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<u8>>(),
    );
    setup.write("small.yaml", manifest("a", 2));
    setup.write("old.yaml", manifest("a", 4));
    setup.write("other.yaml", manifest("z", 4));
    setup.write("list.yaml", "- 1\n");
    let admit = async |args: &str| setup.run(&format!("admit --config proxy.json {args}")).await;

    let expected = "CREATE policies.cloud.example.com b: denied\n  skipped  kube-bind\n           it does not match this resource or operation\n  \
        denied   small\n           spec.cores: at most 8 (rule small)\n           assuming that its type is root:universal\n";
    for file in ["both.yaml", "windows.yaml"] {
        let output = admit(&format!("-f {file} --workspace root:trial:x")).await;
        assert_has(&output.stdout, "a: admitted\n");
        assert_has(&output.stdout, expected);
        assert_has(&output.failed(), "1 of 2 denied");
    }
    for (args, expected) in [
        (
            "-f both.yaml --workspace root:paid",
            "skipped  small\n           it does not select this workspace",
        ),
        ("-f both.yaml --workspace-type root:organization", "skipped  small"),
        ("-f both.yaml --resource policys", "skipped  small"),
        ("-f small.yaml --old old.yaml", "warned   grow\n           spec.cores: failed expression"),
        ("-f small.yaml --delete --as alice --workspace root:a", "allowed  owner"),
    ] {
        assert_has(&admit(args).await.ok(), expected);
    }
    for (args, expected) in [
        ("-f small.yaml --delete --as bob --workspace root:a", "1 of 1 denied"),
        ("-f small.yaml --delete --workspace root:a", "reads request.userInfo; give --as"),
        ("-f small.yaml --delete --as alice", "reads workspace.path; give --workspace"),
        ("-f small.yaml --old other.yaml", "--old: no object"),
        ("-f small.yaml --workspace team", "is not a path"),
        ("-f list.yaml", "object 1 in list.yaml needs apiVersion"),
        ("-f absent.yaml", "cannot read absent.yaml"),
    ] {
        assert_has(&admit(args).await.failed(), expected);
    }
}
