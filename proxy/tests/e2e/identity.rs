//! Who may read a replica.

use std::os::unix::fs::PermissionsExt;

use crate::{
    eventually,
    harness::{proxy::Kubectl, scene::READ, *},
};

pub async fn the_consumers_rbac_decides(mut s: Scene) {
    s.proxy.setup.config["limits"] = json!({"reviewSeconds": 2});
    s.proxy.restart().await;
    let (alice, bob) = (s.via.user("alice"), s.via.user("bob"));
    let (within, shown) = (s.within(&s.both), format!("{}/shown", s.within(&s.both)));
    let rule = |verbs: &[&str], names: &[&str]| json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": verbs, "resourceNames": names});

    // Rights in the provider count for nothing, and a refused caller starts no tracker.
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

    // The admin's own cached verdict does not serve an impersonation, and bob may not impersonate.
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

/// The server answers a bad token with GOAWAY, on a connection that callers share.
pub async fn writes_apply_once_beside_bad_tokens(s: Scene) {
    let maps = format!("/api/v1/namespaces/{}/configmaps", s.both);
    let write = async |index: usize| {
        if index.is_multiple_of(10) {
            eventually!(s.via.user("nobody").get(&maps).await.code == 401);
        }
        let map = json!({"metadata": {"generateName": "m"}});
        // Only a write that was never received may invite a retry.
        eventually!(match s.via.send("POST", &maps, &map).await {
            reply if reply.code == 503 => reply.status(503).is_empty(),
            reply => reply.ok().is_object(),
        });
    };
    futures_util::future::join_all((0..100).map(write)).await;
    assert_eq!(s.via.names(&maps).await.len(), 100);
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

    // The application keeps the kubeconfig that it read at its start.
    let first = s.proxy.setup.read(".vwproxy/kubeconfig");
    s.proxy.restart().await;
    assert_eq!(s.proxy.setup.read(".vwproxy/kubeconfig"), first);
    s.proxy.setup.write("token", "admin-token\n");
    eventually!(kubectl.ok("auth whoami").await.contains("Username admin"));

    // With a kubeconfig that impersonates, a second --as would be judged by the wrong user.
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
