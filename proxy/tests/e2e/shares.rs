//! Shares on real shards: publishing, the schema, and the status.

use crate::{
    eventually,
    harness::{
        Topology, Value, assert_has, assert_lacks, json, name,
        proxy::Kubectl,
        scene::Upstreams,
        servers::RBAC,
        sharing::{SHARES, Sharing, bind_as, give_role, listed},
        version,
    },
};

/// The operator is the admin. alice and bob have only their own workspaces, and what the others let them bind.
pub async fn three_users_go_from_nothing_to_kubectl_get(topology: Topology) {
    let sharing = Sharing::on(Upstreams::shared(topology).await, json!({})).await;
    let (upstreams, group, far) = (&sharing.upstreams, &sharing.group, sharing.upstreams.far_shard());
    let (provider, consumer) =
        tokio::join!(upstreams.workspace(far, "provider"), upstreams.workspace("root", "consumer"));
    give_role(&sharing.home, "alice", "vwproxy-share-provider").await;
    give_role(&provider, "alice", "cluster-admin").await;
    give_role(&consumer, "bob", "cluster-admin").await;
    let (alice, bob) = (provider.admin.user("alice"), sharing.via(&consumer).user("bob"));
    bind_as(&alice, "shares", &sharing.home.path, "sharing.vwproxy.io").await;

    // Each failure is fixed from its message.
    let spec = json!({"group": group, "resource": "widgets", "export": "catalog", "all": true, "keep": [["spec", "colour"]]});
    let share = json!({"apiVersion": "sharing.vwproxy.io/v1alpha1", "kind": "Share", "metadata": {"name": "plans"}, "spec": spec});
    alice.create_soon(SHARES, share).await;
    let url = format!("{SHARES}/plans");
    let message = async |index: usize| {
        alice.read(&url).await["status"]["conditions"][index]["message"].as_str().map(str::to_owned)
    };
    eventually!(message(1).await.is_some_and(|it| it.contains(r#"no APIExport "catalog""#)));
    provider.export(&[]).await;
    let fix = message(2).await.unwrap();
    for (index, part) in fix.split("grant the user ").skip(1).enumerate() {
        let rules = part.split_inclusive('}').filter_map(|it| Some(&it[it.find('{')?..]));
        let rules: Vec<Value> = rules.map(|rule| serde_saphyr::from_str(rule).unwrap()).collect();
        let role = format!("from-the-message-{index}");
        alice
            .create(&format!("{RBAC}/clusterroles"), json!({"metadata": {"name": role}, "rules": rules}))
            .await;
        give_role(&provider, part.split(' ').next().unwrap(), &role).await;
    }
    eventually!(
        message(2).await.unwrap().contains(&format!("does not serve widgets.{group}; install its CRD"))
    );
    assert_has(&sharing.proxy.setup.run("check --config proxy.json").await.ok(), "is not ready: ");
    provider.add_type(group, "Widget", "Namespaced").await;
    let widgets = format!("/apis/{group}/v1/namespaces/default/widgets");
    let widget = |name: &str| json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": {"name": name}, "spec": {"colour": "red", "size": 7}});
    alice.create(&widgets, widget("small")).await;
    eventually!(message(3).await.unwrap().is_empty());

    sharing.proxy.setup.write(
        "alice",
        upstreams.kcp.kubeconfig(&format!("/clusters/{}", provider.path), json!({"token": "alice-token"})),
    );
    let kubectl = Kubectl(sharing.proxy.setup.path("alice"));
    assert_has(
        &kubectl.ok("get shares").await,
        &format!("NAME RESOURCE GROUP EXPORT READY REASON AGE\nplans widgets {group} catalog True Ready "),
    );
    assert_has(&kubectl.ok("explain shares.spec.keep").await, "The only fields that consumers get");

    assert_eq!(listed(&bob, &widgets).await, "404");
    assert_has(
        &sharing.why(&consumer, "widgets").await,
        &format!("bind the APIExport catalog in {}", provider.path),
    );
    provider
        .grant_to(
            "bob",
            None,
            json!({"apiGroups": ["apis.kcp.io"], "resources": ["apiexports"], "verbs": ["bind"]}),
        )
        .await;
    bind_as(&bob, "catalog", &provider.path, "catalog").await;
    eventually!(listed(&bob, &widgets).await == "small");
    let kubectl = sharing.proxy.kubectl(&consumer.path, "bob").await;
    assert_eq!(kubectl.ok("get widgets").await, "NAME COLOUR\nsmall red\n");
    assert_has(&kubectl.ok("explain widgets.spec.colour").await, "The paint");
    assert_has(&kubectl.run("delete widget small").await.failed(), "read-only replica");
    assert_eq!(bob.read(&format!("{widgets}/small")).await["spec"], json!({"colour": "red"}));
    assert_eq!(bob.user("alice").get(&widgets).await.code, 403);

    // A write through the instance shows in its next read.
    let mut watch = bob.watch(&format!("{widgets}?watch=1")).await;
    watch.expect("ADDED small").await;
    sharing.via(&provider).user("alice").create(&widgets, widget("tall")).await;
    assert_eq!(listed(&bob, &widgets).await, "small tall");
    watch.expect("ADDED tall").await;

    assert_has(
        &sharing.why(&consumer, "widget/small").await,
        &format!("Visible: small, from the replica share:{}:plans", provider.path),
    );
    assert_has(
        &sharing.proxy.setup.run("check --config proxy.json").await.ok(),
        "ok: Shares: 1 of 1 are ready",
    );
    assert_has(
        &sharing.proxy.status_table().await,
        &format!("plans {} widgets.{group} catalog Ready ", provider.path),
    );
    assert_eq!(sharing.proxy.metric(r#"shares{state="Ready"}"#).await, 1.0);
    assert_eq!(sharing.proxy.metric(r#"open_watches{route="replica"}"#).await, 1.0);
    assert_lacks(&sharing.proxy.admin("/metrics").await.1, "plans");

    let misspelt = json!({"consumers": {"except": ["root:tenat"]}, "keep": [["spec", "colour"], ["specs"]]});
    alice.patch(&url, json!({"spec": misspelt})).await;
    watch.expect_error(410).await;
    let warnings = sharing.proxy.setup.run("check --config proxy.json").await.ok();
    assert_has(&warnings, "/plans].spec.consumers.except[0]: no workspace was found that matches root:tenat");
    assert_has(&warnings, "/plans].spec.keep[1]: ");

    let mut watch =
        bob.watch(&format!("{widgets}?watch=1&resourceVersion={}", version(&bob.read(&widgets).await))).await;
    alice.delete(&url).await;
    watch.expect("DELETED small").await;
    watch.expect("DELETED tall").await;
    watch.expect_error(410).await;
    assert_eq!(listed(&bob, &widgets).await, "404");
    eventually!(sharing.proxy.metric("share_copies").await == 0.0);
}

pub async fn the_schema_refuses_mistakes_at_write_time(topology: Topology) {
    let sharing = Sharing::on(Upstreams::shared(topology).await, json!({})).await;
    let provider = sharing.provider("root").await;
    let (admin, selecting) = (&provider.space.admin, |selector| json!({"all": null, "selector": selector}));
    for (keys, text) in [
        (json!({"all": null}), "set either all: true or selector"),
        (json!({"all": false}), "set either all: true or selector"),
        (json!({"selector": {"matchLabels": {"a": "b"}}}), "set either all: true or selector"),
        (selecting(json!({})), "is empty; to share all objects"),
        (
            selecting(json!({"matchExpressions": [{"key": "a", "operator": "In"}]})),
            "In and NotIn need values",
        ),
        (selecting(json!({"matchLabels": {"a": "b,c"}})), "spec.selector.matchLabels.a"),
        (json!({"group": "", "resource": "serviceaccounts"}), "only configmaps and secrets"),
        (json!({"group": "", "resource": "secrets"}), "needs keep"),
        (json!({"group": "core"}), "write the core group as"),
        (json!({"group": "rbac.authorization.k8s.io"}), "cannot be shared"),
        (json!({"group": "tenancy.kcp.io"}), "cannot be shared"),
        (json!({"group": null}), "spec.group: Required"),
        (json!({"resource": "Widgets"}), "spec.resource"),
        (json!({"export": "tenancy.kcp.io"}), "kcp's own exports"),
        (json!({"namespaces": []}), "spec.namespaces"),
        (json!({"consumers": {"paths": ["team"]}}), "spec.consumers.paths[0]"),
        (json!({"keep": []}), "spec.keep"),
        (json!({"keep": [["spec.cores"]]}), "such as [spec, cores]"),
        (json!({"keep": [["metadata", "annotations"]]}), "would reveal"),
        (json!({"keep": [["metadata", "managedFields"]]}), "would reveal"),
    ] {
        assert_has(&admin.send("POST", SHARES, &provider.manifest("plans", keys)).await.status(422), text);
    }
    assert_has(
        &admin.send("POST", SHARES, &provider.manifest(&"a".repeat(64), json!({}))).await.status(422),
        "63 characters",
    );

    let keys = json!({
        "all": null, "selector": {"matchLabels": {"a.io/b": "c"}, "matchExpressions": [{"key": "d", "operator": "Exists"}]},
        "consumers": {"paths": ["root:**"], "types": ["root:universal"], "except": ["root:*:staff"]},
        "namespaces": ["a"], "fromNamespace": "b", "consumerLabel": "a.io/tenant",
        "keep": [["data", "ca.crt"], ["metadata", "annotations", "note"], ["metadata", "labels"]],
    });
    provider.publish("plans", None, keys).await;
    for key in ["group", "resource", "export"] {
        let reply = admin.send("PATCH", &format!("{SHARES}/plans"), &json!({"spec": {key: "other"}})).await;
        assert_has(&reply.status(422), "cannot be changed");
    }

    // `kubectl explain` reads this document.
    let document = admin.read("/openapi/v3/apis/sharing.vwproxy.io/v1alpha1").await;
    let mut schemas = vec![&document["components"]["schemas"]["io.vwproxy.sharing.v1alpha1.Share"]];
    let mut fields = 0;
    while let Some(schema) = schemas.pop() {
        for (field, schema) in schema["properties"].as_object().into_iter().flatten() {
            assert!(schema["description"].is_string(), "{field} has no description");
            schemas.extend([schema, &schema["items"]]);
            fields += 1;
        }
    }
    assert!(fields > 25, "{fields}");
}

pub async fn shares_past_the_limits_are_refused_alone_and_instances_agree(topology: Topology) {
    let limits = json!({"limits": {"sharesPerProvider": 3, "shareMegabytes": 1}});
    let sharing = Sharing::on(Upstreams::shared(topology).await, limits).await;
    let second = sharing.upstreams.setup(sharing.proxy.setup.config.clone()).await.start().await;
    let far = sharing.upstreams.far_shard();
    let (quiet, noisy) = tokio::join!(sharing.provider(far), sharing.provider(far));
    let consumer = sharing.consumer("root", &[&quiet]).await;
    quiet.publish("plans", None, json!({})).await;
    let mut watch = sharing.via(&consumer).watch(&format!("{}?watch=1", sharing.widgets())).await;
    watch.expect(&format!("ADDED {}", quiet.widget)).await;

    let configmaps = "/api/v1/namespaces/default/configmaps";
    for label in ["a", "b"] {
        let metadata = json!({"name": label, "labels": {"for": label}});
        noisy
            .space
            .admin
            .create(configmaps, json!({"metadata": metadata, "data": {"a": "x".repeat(600 << 10)}}))
            .await;
    }
    let selecting = |label| json!({"group": "", "resource": "configmaps", "all": null, "selector": {"matchLabels": {"for": label}}});
    noisy.publish("a", None, selecting("a")).await;
    let long: Vec<_> = (0..128).map(|index| format!("root:{index}{}", ":segment".repeat(20))).collect();
    for (name, keys, expected) in [
        ("b", selecting("b"), "False TooLarge"),
        ("c", json!({"consumers": {"paths": long}}), "False OverLimit"),
        ("d", json!({}), "False OverLimit"),
    ] {
        let share = noisy.manifest(name, keys);
        noisy.grant(&share, None).await;
        noisy.space.admin.create(SHARES, share).await;
        eventually!(noisy.condition(name, "Accepted").await == expected);
    }
    noisy.space.admin.delete(&format!("{SHARES}/a")).await;
    eventually!(noisy.condition("d", "Ready").await == "True Ready");
    for edit in 0..100 {
        noisy.edit("d", json!({"namespaces": [format!("n{edit}")]})).await;
    }
    eventually!(noisy.condition("d", "Ready").await == "True Ready");
    eventually!(noisy.condition("b", "Ready").await == "True Ready");
    quiet.add_widget("default", "later", json!({})).await;
    watch.expect("ADDED later").await;

    // A status that its provider has edited is corrected once, and then stays.
    let url = format!("{SHARES}/plans/status");
    quiet.space.admin.patch(&url, json!({"status": {"conditions": []}})).await;
    eventually!(quiet.condition("plans", "Ready").await == "True Ready");
    let versions = async || {
        let lists = [quiet.space.admin.read(SHARES).await, noisy.space.admin.read(SHARES).await];
        let shares = lists.iter().flat_map(|list| list["items"].as_array().unwrap());
        shares.map(|it| format!("{} {}", name(it), it["metadata"]["resourceVersion"])).collect::<Vec<_>>()
    };
    eventually!(second.metric(r#"shares{state="Ready"}"#).await == 3.0);
    let settled = versions().await;
    tokio::time::sleep(std::time::Duration::from_secs(12)).await;
    assert_eq!(versions().await, settled);
}

pub async fn check_names_what_shares_lack(topology: Topology) {
    let upstreams = Upstreams::shared(topology).await;
    let empty = upstreams.workspace("root", "shares").await;
    let setup = upstreams.setup(json!({"shares": {"workspace": empty.path}})).await;
    let output = setup.run("check --config proxy.json").await;
    assert_eq!(output.code, 1);
    for text in [
        "has no APIExport \"sharing.vwproxy.io\"",
        "resources: [apiexports/content]",
        "apply config/shares/ in",
    ] {
        assert_has(&output.stdout, text);
    }
    let routed =
        setup.run("route --config proxy.json GET /clusters/root:a/apis/example.io/v1/widgets").await.ok();
    assert_has(&routed, "a Share may apply");
    let proxy = setup.start().await;
    eventually!(proxy.status_table().await.contains("cannot watch endpoint slices"));
    assert_eq!(proxy.metric("shares_unknown").await, 1.0);
    // A workspace that has bound no provider's export does not depend on Shares.
    let via = proxy.client().at(&empty.path).user("admin");
    assert_eq!(listed(&via, "/apis/example.io/v1/widgets").await, "404");
    assert_eq!(via.get("/api/v1/configmaps").await.code, 200);
}
