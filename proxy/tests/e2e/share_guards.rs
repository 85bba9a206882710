//! What a Share must never do, on real shards: publish too much, reach too far, hide, displace, or seem absent.

use crate::{
    eventually,
    harness::{
        Topology, assert_has, assert_lacks,
        fake::{BINDINGS, SLICES},
        json,
        scene::{READ, Upstreams},
        shards::{self, SECOND_SHARD},
        sharing::{Provider, SHARES, Sharing, bind, listed},
        space::Space,
    },
};

const CONFIGMAPS: &str = "/api/v1/namespaces/default/configmaps";

async fn ask_for(consumer: &Space, provider: &Provider, share: &str, namespaces: Option<&str>) {
    let annotations = json!({format!("sharing.vwproxy.io/{share}"): namespaces});
    consumer
        .admin
        .patch(
            &format!("{BINDINGS}/{}", provider.space.name),
            json!({"metadata": {"annotations": annotations}}),
        )
        .await;
}

/// Creation times have whole seconds.
async fn next_second() {
    tokio::time::sleep(std::time::Duration::from_millis(1_100)).await;
}

pub async fn a_proxy_in_masters_lends_no_rights(topology: Topology) {
    let mut sharing = Sharing::on(Upstreams::shared(topology).await, json!({})).await;
    let kubeconfig = |user| sharing.upstreams.kcp.kubeconfig("", user);
    let (masters, impersonating) = (
        kubeconfig(json!({"token": "masters-token"})),
        kubeconfig(json!({"token": "masters-token", "as": "admin", "as-groups": ["system:masters"]})),
    );
    sharing.proxy.setup.write("kcp", masters);
    sharing.proxy.restart().await;
    let far = sharing.upstreams.far_shard();
    let (provider, neighbour) = tokio::join!(sharing.provider(far), sharing.provider(far));
    // The same user name has a grant in another workspace.
    neighbour.publish("plans", None, json!({})).await;
    let consumer = sharing.consumer("root", &[&provider]).await;
    provider.space.add_namespace("private").await;
    provider.add_widget("private", "secret", json!({})).await;
    consumer.add_namespace("private").await;

    let mut share = provider.manifest("plans", json!({}));
    share["metadata"]["annotations"] =
        json!({"kcp.io/cluster": neighbour.space.name, "kcp.io/path": neighbour.space.path});
    if provider.space.admin.send("POST", SHARES, &share).await.code != 201 {
        provider.space.admin.create(SHARES, provider.manifest("plans", json!({}))).await;
    }
    eventually!(provider.condition("plans", "SourceReadable").await == "False Forbidden");
    assert_eq!(sharing.seen(&consumer).await, "404");

    // A grant in one namespace serves a Share of that namespace, and no wider one.
    let grant = provider.grant(&share, Some("default")).await;
    provider.edit("plans", json!({"namespaces": ["default"]})).await;
    eventually!(sharing.seen(&consumer).await == provider.widget);
    provider.edit("plans", json!({"namespaces": ["default", "private"]})).await;
    eventually!(provider.condition("plans", "SourceReadable").await == "False Forbidden");
    assert_eq!(sharing.seen(&consumer).await, "404");
    provider.edit("plans", json!({"namespaces": ["default"]})).await;
    eventually!(sharing.seen(&consumer).await == provider.widget);

    let mut watch = sharing.via(&consumer).watch(&format!("{}?watch=1", sharing.widgets())).await;
    watch.expect(&format!("ADDED {}", provider.widget)).await;
    provider.space.admin.delete(&grant).await;
    watch.expect(&format!("DELETED {}", provider.widget)).await;
    watch.expect_error(410).await;
    assert_eq!(sharing.seen(&consumer).await, "404");

    // The kubeconfig's own impersonation would take the place of the Share's.
    sharing.proxy.setup.write("kcp", impersonating);
    sharing.proxy.restart().await;
    assert_has(&sharing.via(&consumer).get(&sharing.widgets()).await.status(503), "has no `as`");
}

pub async fn a_share_reaches_only_the_bound_and_takes_no_type_away(topology: Topology) {
    let mut sharing = Sharing::on(Upstreams::shared(topology).await, json!({})).await;
    let (far, group) = (sharing.upstreams.far_shard(), sharing.group.clone());
    let (first, second) = tokio::join!(sharing.provider(far), sharing.provider("root"));
    let only_first = [&first];
    let (bound, unbound, with_own) = tokio::join!(
        sharing.consumer(far, &only_first),
        sharing.consumer("root", &[]),
        sharing.consumer("root", &only_first)
    );
    with_own.add_type(&group, "Widget", "Namespaced").await;
    // The second provider's Share is older, and its binding newer.
    second.publish("plans", None, json!({})).await;
    first.publish("plans", None, json!({"consumers": {"paths": ["root:**"]}})).await;
    next_second().await;
    second.bind_in(&bound).await;
    assert_eq!(
        [sharing.seen(&bound).await, sharing.seen(&unbound).await, sharing.seen(&with_own).await],
        [&*first.widget, "404", ""]
    );
    assert_lacks(&sharing.via(&unbound).get("/apis").await.text(), &group);
    assert_has(&sharing.why(&bound, "widgets").await, "a workspace gets a type from one provider");
    let own = json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": {"name": "own"}});
    sharing.via(&with_own).create(&format!("/apis/{group}/v1/namespaces/default/widgets"), own).await;
    assert_eq!(sharing.seen(&with_own).await, "own");

    // Binding another export of the provider is no consent to this one.
    let other = json!({"apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIExport", "metadata": {"name": "other"}, "spec": {
        "latestResourceSchemas": [first.space.add_schema(&group, "Gadget", "Cluster").await],
    }});
    first.space.admin.create("/apis/apis.kcp.io/v1alpha1/apiexports", other).await;
    bind(&unbound, "other", &first.space.path, "other").await;
    assert_eq!(sharing.seen(&unbound).await, "404");

    // A type that the consumer has from the Share's own export is the consumer's too.
    first.space.add_type(&group, "Gadget", "Cluster").await;
    let (gadgets, gadget) = (
        format!("/apis/{group}/v1/gadgets"),
        |name| json!({"apiVersion": format!("{group}/v1"), "kind": "Gadget", "metadata": {"name": name}}),
    );
    first.space.admin.create(&gadgets, gadget("of-provider")).await;
    first.publish("gadgets", None, json!({"resource": "gadgets", "export": "other"})).await;
    sharing.via(&unbound).create_soon(&gadgets, gadget("own")).await;
    assert_eq!(listed(&sharing.via(&unbound), &gadgets).await, "own");

    // A replica of the config comes first, also for an open watch.
    let mut watch = sharing.via(&bound).watch(&format!("{}?watch=1", sharing.widgets())).await;
    watch.expect(&format!("ADDED {}", first.widget)).await;
    second
        .space
        .grant("vwproxy", None, json!({"apiGroups": [group], "resources": ["widgets"], "verbs": READ}))
        .await;
    sharing.proxy.setup.config["replicas"] = json!([{
        "name": "configured", "group": group, "resource": "widgets",
        "source": {"workspace": second.space.path}, "consumers": {"paths": [bound.path]},
    }]);
    sharing.proxy.reload().await;
    watch.expect_error(410).await;
    assert_eq!(sharing.seen(&bound).await, second.widget);
    sharing.proxy.setup.config["replicas"] = json!([]);
    sharing.proxy.reload().await;

    // Leaving a workspace out does not hand the type on, or a later edit could take it back.
    let mut watch = sharing.via(&bound).watch(&format!("{}?watch=1", sharing.widgets())).await;
    watch.expect(&format!("ADDED {}", first.widget)).await;
    first.edit("plans", json!({"consumers": {"except": [bound.path]}})).await;
    watch.expect(&format!("DELETED {}", first.widget)).await;
    assert_eq!(sharing.seen(&bound).await, "404");
    bound.admin.delete(&format!("{BINDINGS}/{}", first.space.name)).await;
    eventually!(sharing.seen(&bound).await == second.widget);
}

pub async fn a_provider_made_again_inherits_no_consumers(topology: Topology) {
    let sharing = Sharing::on(Upstreams::shared(topology).await, json!({})).await;
    let far = sharing.upstreams.far_shard();
    let old = sharing.provider(far).await;
    let (consumer, ()) = tokio::join!(sharing.consumer("root", &[]), old.publish("plans", None, json!({})));
    old.bind_in(&consumer).await;
    eventually!(sharing.seen(&consumer).await == old.widget);
    let mut watch = sharing.via(&consumer).watch(&format!("{}?watch=1", sharing.widgets())).await;
    watch.expect(&format!("ADDED {}", old.widget)).await;
    next_second().await;
    old.space.delete().await;
    watch.expect(&format!("DELETED {}", old.widget)).await;

    let child = old.space.path.strip_prefix("root:").unwrap();
    let new = sharing.set_up(Space::on(&sharing.upstreams.kcp, far, "root", child, "universal").await).await;
    new.publish("plans", None, json!({})).await;
    // kcp points the old binding at the new export, at the latest when the binding is next changed.
    let binding = format!("{BINDINGS}/{}", old.space.name);
    eventually!({
        let touched = json!({"metadata": {"labels": {"touched": fastrand::u32(..).to_string()}}});
        let status = consumer.admin.patch(&binding, touched).await["status"].take();
        status["apiExportClusterName"] == *new.space.name && status["phase"] == "Bound"
    });
    eventually!(sharing.why(&consumer, "widgets").await.contains("is newer than the APIBinding"));
    assert_eq!(sharing.seen(&consumer).await, "404");

    consumer.admin.delete(&binding).await;
    new.bind_in(&consumer).await;
    eventually!(sharing.seen(&consumer).await == new.widget);
}

pub async fn configmaps_and_secrets_show_only_where_they_are_asked_for(topology: Topology) {
    let mut sharing = Sharing::on(Upstreams::shared(topology).await, json!({})).await;
    let provider = sharing.provider(sharing.upstreams.far_shard()).await;
    let (consumer, admin) = (sharing.consumer("root", &[&provider]).await, &provider.space.admin);
    tokio::join!(consumer.add_namespace("shop"), provider.space.add_namespace("trust"));
    let configmap = |name: &str, owner: &str| json!({"metadata": {"name": name, "labels": {"test": "yes"}}, "data": {"owner": owner}});
    for (namespace, name) in [("trust", "ca"), ("trust", "both"), ("default", "settings")] {
        admin
            .create(&format!("/api/v1/namespaces/{namespace}/configmaps"), configmap(name, "provider"))
            .await;
    }
    consumer.admin.create(CONFIGMAPS, configmap("both", "consumer")).await;
    let from = |namespace| json!({"group": "", "resource": "configmaps", "fromNamespace": namespace});
    provider.publish("trust", Some("trust"), from("trust")).await;

    let (via, labelled) = (sharing.via(&consumer), format!("{CONFIGMAPS}?labelSelector=test"));
    let mut watch = via.watch(&format!("{labelled}&watch=1")).await;
    watch.expect("ADDED both").await;
    assert_eq!(
        (listed(&via, &labelled).await, via.get(&format!("{CONFIGMAPS}/ca")).await.code),
        ("both".into(), 404)
    );
    assert_has(&sharing.why(&consumer, "configmaps/ca").await, "with sharing.vwproxy.io/trust=default");

    ask_for(&consumer, &provider, "trust", Some("default")).await;
    watch.expect_error(410).await;
    assert_eq!(listed(&via, "/api/v1/configmaps?labelSelector=test").await, "both ca");
    let in_shop = "/api/v1/namespaces/shop/configmaps?labelSelector=test";
    assert_eq!(listed(&via, in_shop).await, "");
    for (name, owner) in [("both", "consumer"), ("ca", "provider")] {
        assert_eq!(via.read(&format!("{CONFIGMAPS}/{name}")).await["data"]["owner"], owner);
    }
    assert_has(
        &via.send("DELETE", &format!("{CONFIGMAPS}/ca"), &json!({})).await.status(405),
        "read-only replica",
    );
    via.patch(&format!("{CONFIGMAPS}/both"), json!({"data": {"edited": "yes"}})).await;
    ask_for(&consumer, &provider, "trust", Some("*")).await;
    eventually!(listed(&via, in_shop).await == "both ca");

    // Two Shares add up once one user may read for both.
    provider.publish("settings", Some("default"), from("default")).await;
    ask_for(&consumer, &provider, "settings", Some("default, shop")).await;
    eventually!(
        sharing.why(&consumer, "configmaps -n default").await.contains("one user has to read for both")
    );
    provider.grant(&provider.manifest("settings", from("default")), None).await;
    provider.edit("settings", json!({"namespaces": ["default"]})).await;
    eventually!(listed(&via, &labelled).await == "both ca settings");
    assert_eq!(listed(&via, in_shop).await, "both ca");

    // A Share that is gone takes nothing of the consumer's with it.
    let mut watch = via
        .watch(&format!(
            "{labelled}&watch=1&resourceVersion={}",
            crate::harness::version(&via.read(&labelled).await)
        ))
        .await;
    admin.delete(&format!("{SHARES}/trust")).await;
    watch.expect_error(410).await;
    ask_for(&consumer, &provider, "settings", None).await;
    eventually!(listed(&via, &labelled).await == "both");

    let secrets = "/api/v1/namespaces/default/secrets";
    let data = json!({"token": "YQ==", "private": "Yg=="});
    admin.create(secrets, json!({"metadata": {"name": "pull"}, "data": data})).await;
    let of_account =
        json!({"name": "account", "annotations": {"kubernetes.io/service-account.name": "default"}});
    admin
        .create(
            secrets,
            json!({"metadata": of_account, "type": "kubernetes.io/service-account-token", "data": data}),
        )
        .await;
    let share =
        provider.manifest("pull", json!({"group": "", "resource": "secrets", "keep": [["data", "token"]]}));
    provider.grant(&share, None).await;
    admin.create(SHARES, share).await;
    ask_for(&consumer, &provider, "pull", Some("default")).await;
    eventually!(provider.condition("pull", "Accepted").await == "False TypeNotAllowed");
    assert_eq!(listed(&via, secrets).await, "");
    assert_has(&sharing.why(&consumer, "secrets/pull").await, "set shares.secrets: true");
    sharing.proxy.setup.config["shares"]["secrets"] = true.into();
    sharing.proxy.reload().await;
    eventually!(listed(&via, secrets).await == "pull");
    assert_eq!(via.read(&format!("{secrets}/pull")).await["data"], json!({"token": "YQ=="}));
    assert_eq!(admin.get(&format!("{secrets}/account")).await.code, 200);
    assert_eq!(via.get(&format!("{secrets}/account")).await.code, 404);
    assert_eq!(listed(&via.accept(crate::harness::TABLE), secrets).await, "pull");
}

pub async fn the_first_request_after_a_start_finds_the_share(topology: Topology) {
    let mut sharing = Sharing::on(Upstreams::shared(topology).await, json!({})).await;
    let far = sharing.upstreams.far_shard();
    let provider = sharing.provider(far).await;
    let consumer = sharing.consumer(far, &[&provider]).await;
    provider.space.admin.create(CONFIGMAPS, json!({"metadata": {"name": "ca"}})).await;
    provider.publish("plans", None, json!({})).await;
    provider.publish("ca", None, json!({"group": "", "resource": "configmaps"})).await;
    ask_for(&consumer, &provider, "ca", Some("*")).await;
    let one = format!("/apis/{}/v1/namespaces/default/widgets/{}", sharing.group, provider.widget);
    for (url, text) in [
        (sharing.widgets(), &*provider.widget),
        (one, &provider.widget),
        ("/apis".into(), &sharing.group.clone()),
        (format!("/apis/{}/v1", sharing.group), "widgets"),
        (CONFIGMAPS.into(), r#""name":"ca""#),
        (format!("{CONFIGMAPS}/ca"), r#""name":"ca""#),
    ] {
        sharing.proxy.restart().await;
        let reply = sharing.via(&consumer).get(&url).await;
        assert!(reply.code == 200 && reply.text().contains(text), "{url}: {} {}", reply.code, reply.text());
    }
}

/// This scenario has shards of its own, since it kills one.
pub async fn a_lost_shard_gives_503_and_spares_other_providers() {
    let (sharded, mut processes, _dir) = shards::start(&[]).await;
    let upstreams = Upstreams { topology: Topology::Sharded, kcp: sharded.front.clone(), plain: None };
    let mut sharing = Sharing::on(upstreams, json!({})).await;
    let (lost, safe) = tokio::join!(sharing.provider(SECOND_SHARD), sharing.provider("root"));
    let (of_lost, of_safe) =
        (sharing.consumer("root", &[&lost]).await, sharing.consumer("root", &[&safe]).await);
    tokio::join!(lost.publish("plans", None, json!({})), safe.publish("plans", None, json!({})));
    assert_eq!(sharing.seen(&of_lost).await, lost.widget);

    processes[1].kill();
    eventually!({
        let seen = sharing.seen(&of_lost).await;
        assert!(seen == lost.widget || seen == "503", "{seen}");
        sharing.proxy.metric("shares_unknown").await == 1.0
    });
    for stage in ["running", "started during the outage", "with new endpoint slices"] {
        match stage {
            "started during the outage" => sharing.proxy.restart().await,
            "with new endpoint slices" => renew_slices(&sharing).await,
            _ => {}
        }
        assert_eq!([sharing.seen(&of_lost).await, sharing.seen(&of_safe).await], ["503", &safe.widget]);
        let resources = sharing.via(&of_lost).get(&format!("/apis/{}/v1", sharing.group)).await;
        assert!(resources.code == 503 || resources.text().contains("widgets"), "{}", resources.text());
        assert_eq!(sharing.via(&of_lost).get(CONFIGMAPS).await.code, 200);
        assert_eq!(listed(&sharing.via(&of_safe), "/apis/example.io/v1/others").await, "404");
    }
}

/// Deletes the export's endpoint slices, and makes that of `config/shares/` again. On kcp 0.32 each shard adds its own URL.
async fn renew_slices(sharing: &Sharing) {
    let admin = &sharing.home.admin;
    let spec = admin.read(&format!("{SLICES}/vwproxy")).await["spec"].take();
    for name in admin.names(SLICES).await {
        admin.delete(&format!("{SLICES}/{name}")).await;
    }
    let (version, kind) = ("apis.kcp.io/v1alpha1", "APIExportEndpointSlice");
    let slice = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "vwproxy"}, "spec": spec});
    admin.create(SLICES, slice).await;
    // Nothing shows that the proxy has seen the new slice. It looks at the slices every two seconds.
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
}
