//! Who may read a replica, and what passes under a caller's own identity.

use std::os::unix::fs::PermissionsExt;

use crate::{
    eventually,
    harness::{
        fake::Fake,
        proxy::Kubectl,
        scene::{READ, unique},
        websocket::*,
        *,
    },
};

pub async fn the_consumers_rbac_decides(mut s: Scene) {
    s.proxy.setup.config["limits"] = json!({"reviewSeconds": 2});
    s.proxy.restart().await;
    let (alice, bob) = (s.via.user("alice"), s.via.user("bob"));
    let (within, shown) = (s.within(&s.both), format!("{}/shown", s.within(&s.both)));
    let rule = |verbs: &[&str], names: &[&str]| json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": verbs, "resourceNames": names});

    // Permissions in the provider grant nothing, and a denied caller starts no tracker.
    s.provider.grant("alice", None, rule(READ, &[])).await;
    alice.get(&within).await.status(403);
    s.via.user("nobody").get(&within).await.status(401);
    assert!([401, 403].contains(&s.proxy.client().at(&s.consumer.path).get(&within).await.code));
    assert_lacks(&s.via.user("nobody").get("/apis").await.text(), &s.group);
    assert_lacks(&alice.send("DELETE", &shown, &Value::Null).await.status(403), "replica");
    assert_eq!(s.proxy.status().await["trackedWorkspaces"], json!([]));

    let binding = s.consumer.grant("alice", Some(&s.both), rule(READ, &[])).await;
    s.consumer.grant("bob", None, rule(&["get", "list"], &["shown"])).await;
    eventually!(alice.get(&within).await.code == 200);
    for (user, url, code) in [
        (&alice, shown.clone(), 200),
        (&alice, s.all(), 403),
        (&alice, s.within(&s.hidden), 403),
        (&alice, format!("{shown}/status"), 403),
        (&bob, shown.clone(), 200),
        (&bob, format!("{within}/other"), 403),
        (&bob, within.clone(), 403),
        (&bob, format!("{within}?fieldSelector=metadata.name%3Dshown"), 200),
        (&bob, format!("{within}?fieldSelector=metadata.name%3Dshown&watch=1"), 403),
    ] {
        assert_eq!(user.get(&url).await.code, code, "{url}");
    }
    let kubectl = s.proxy.kubectl(&s.consumer.path, "alice").await;
    assert_eq!(kubectl.ok(&format!("auth can-i list widgets.{} -n {}", s.group, s.both)).await, "yes\n");
    assert_eq!(
        kubectl
            .run(&format!("auth can-i delete widgets.{} -n {}", s.group, s.both))
            .await
            .failed()
            .lines()
            .next()
            .unwrap()[..2],
        *"no"
    );

    // The admin's cached access review is not reused for an impersonation, and bob may not impersonate.
    s.via.read(&s.all()).await;
    let as_alice = s.via.with("impersonate-user", "alice");
    as_alice.get(&s.all()).await.status(403);
    as_alice.http1().with("connection", "impersonate-user").get(&s.all()).await.status(403);
    assert_eq!(as_alice.names(&within).await, ["shown"]);
    bob.with("impersonate-user", "alice").get(&shown).await.status(403);
    s.via.with("impersonate-group", "admins").get(&shown).await.status(400);

    let mut watch = alice.watch(&format!("{within}?watch=1")).await;
    watch.expect("ADDED shown").await;
    s.consumer.admin.delete(&binding).await;
    watch.expect_error(403).await;
}

/// The server sends GOAWAY after a bad token, and these writes are too large for the proxy to retry.
pub async fn writes_apply_once_beside_bad_tokens(s: Scene) {
    let maps = format!("/api/v1/namespaces/{}/configmaps", s.both);
    s.via.read(&maps).await;
    let write = async |index: usize| {
        s.via.user(&format!("nobody{}", index % 5)).get(&maps).await.status(401);
        s.via
            .create(&maps, json!({"metadata": {"generateName": "m"}, "data": {"a": "x".repeat(270_000)}}))
            .await;
    };
    futures_util::future::join_all((0..50).map(write)).await;
    assert_eq!(s.via.accept(METADATA_LIST).names(&maps).await.len(), 50);
}

/// An echo server replaces the kubelet behind the real API server.
pub async fn exec_attach_and_port_forward_reach_the_node(s: Scene) {
    let (kubelet, admin, node) = (Fake::start("h2").await, &s.consumer.admin, unique("node"));
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.server.port}},
    });
    admin.create("/api/v1/nodes", json!({"metadata": {"name": node}, "status": status})).await;
    let namespace = format!("/api/v1/namespaces/{}", s.both);
    admin.create(&format!("{namespace}/serviceaccounts"), json!({"metadata": {"name": "default"}})).await;
    let spec = json!({"nodeName": node, "containers": [{"name": "c", "image": "none"}]});
    admin.create_soon(&format!("{namespace}/pods"), json!({"metadata": {"name": "p"}, "spec": spec})).await;

    let websocket =
        s.via.with("sec-websocket-protocol", "v4.channel.k8s.io").with("sec-websocket-version", "13");
    let spdy = s.via.with("x-stream-protocol-version", "v4.channel.k8s.io");
    for (subresource, at_the_node) in [
        ("exec?command=sh&stdout=1", "/exec/"),
        ("attach?stdout=1", "/attach/"),
        ("portforward?ports=80", "/portForward/"),
    ] {
        let url = format!("{namespace}/pods/p/{subresource}");
        websocket.echo("GET", &url, "websocket").await;
        spdy.echo("POST", &url, "SPDY/3.1").await;
        assert_eq!(kubelet.seen(at_the_node).len(), 2);
        let stranger = spdy.user("bob").http1().with("connection", "Upgrade").with("upgrade", "SPDY/3.1");
        stranger.send("POST", &url, &Value::Null).await.status(403);
    }
}

pub async fn a_sidecar_runs_as_its_user(mut s: Scene) {
    let kcp = servers::kcp().await;
    s.consumer
        .grant(
            "alice",
            Some(&s.both),
            json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": READ}),
        )
        .await;
    s.proxy.setup.write("token", "alice-token\n");
    s.proxy.setup.write(
        "app",
        kcp.kubeconfig(&format!("/clusters/{}", s.consumer.path), json!({"tokenFile": "token"})),
    );
    s.proxy.setup.config["mode"] = "sidecar".into();
    s.proxy.setup.config["sidecar"] = json!({"kubeconfig": "app"});
    s.proxy.restart().await;

    let kubectl = Kubectl(s.proxy.setup.path(".vwproxy/kubeconfig"));
    assert_eq!(kubectl.0.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let get = format!("get widgets.{} -n {} -o name", s.group, s.both);
    assert_eq!(kubectl.ok(&get).await, format!("widget.{}/shown\n", s.group));
    assert_has(&kubectl.ok("auth whoami").await, "Username alice");
    for refused in
        [format!("get widgets.{} -A", s.group), "get namespaces".into(), format!("{get} --as=admin")]
    {
        assert_has(&kubectl.run(&refused).await.failed(), "Forbidden");
    }
    for stranger in [s.proxy.client().at(&s.consumer.path), s.via.clone(), s.via.user("alice")] {
        stranger.get("/api").await.status(401);
    }

    let stranger = s.proxy.client().at(&s.consumer.path);
    let browser = like_a_browser(&stranger, &s.proxy.setup.read(".vwproxy/token"));
    let watch = format!("{}?watch=1", s.within(&s.both));
    WebSocketWatch::open(&browser, &watch).await.expect("ADDED shown").await;
    WebSocketWatch::upgrading(&like_a_browser(&stranger, "alice-token")).get(&watch).await.status(401);

    // The application keeps the kubeconfig that it read at its start.
    let first = s.proxy.setup.read(".vwproxy/kubeconfig");
    s.proxy.restart().await;
    assert_eq!(s.proxy.setup.read(".vwproxy/kubeconfig"), first);
    s.proxy.setup.write("token", "admin-token\n");
    eventually!(kubectl.ok("auth whoami").await.contains("Username admin"));

    // If the kubeconfig already impersonates, a caller's --as would be authorized against the wrong user.
    s.proxy.setup.write(
        "app",
        kcp.kubeconfig(
            &format!("/clusters/{}", s.consumer.path),
            json!({"token": "admin-token", "as": "alice"}),
        ),
    );
    s.proxy.restart().await;
    assert_has(&kubectl.ok("auth whoami").await, "Username alice");
    assert_has(&kubectl.run("get --raw /api --as=bob").await.failed(), "already impersonates");
}
