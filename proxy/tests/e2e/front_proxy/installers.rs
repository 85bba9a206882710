//! The binary in each installer's pod, on two real shards.

use std::time::Duration;

use super::{
    installation::{Installation, Installer, Program, is_recent_kcp},
    tenants::{open_workspace, service_account},
};
use crate::{
    clients::{
        chaos::balance,
        informers::{Informers, Kind},
    },
    eventually,
    harness::{
        fake::Fake,
        oidc::Issuer,
        process::{free_port, repository, run},
        scene::{READ, Upstreams, unique},
        servers::Server,
        shards::{SECOND_SHARD, sharded},
        sharing::{SHARES, Sharing, listed},
        space::{LOGICAL_CLUSTER, Space},
        *,
    },
};

/// client-go lists again by itself if a watch ends in its first second.
const SHORTEST_WATCH: Duration = Duration::from_secs(3);

pub async fn it_starts_as_each_installer_starts_it() {
    let (shards, issuer) = tokio::join!(sharded(), Issuer::start());
    let near = open_workspace(shards, "root", "universal").await;
    let robot = service_account(&near, "robot").await;
    for installer in [Installer::Operator, Installer::Chart] {
        for has_oidc in [false, true] {
            let mut it = Installation::new(installer, shards, true);
            has_oidc.then(|| it.add_oidc(&issuer));
            let mut check = it.command(Program::Vwproxy, 1);
            check.arg("--check");
            assert_has(&run(check).await.ok(), "ok: upstream takes certificate users");
            let files = it.files();
            let front = it.start(Program::Vwproxy).await;
            let nobody = front.client().at(&near.path);

            let alice = nobody.certified(&it.clients.user("alice", &["team", "system:masters"]));
            assert_eq!(alice.whoami().await["groups"], json!(["system:authenticated", "team"]));
            // The shards' own issuer is another, so no TokenReview could accept this token.
            let carol = nobody.token(&issuer.sign(json!({"groups": ["system:masters"]})));
            let checks_tokens = has_oidc || installer == Installer::Chart;
            for (client, is_accepted) in [
                (&carol, has_oidc),
                (&nobody.user("masters"), !checks_tokens),
                (&nobody.token(&robot), installer == Installer::Chart || !checks_tokens),
            ] {
                let code = client.get("/api/v1/configmaps").await.code;
                assert_eq!(code, if is_accepted { 200 } else { 401 }, "{installer:?}, OIDC: {has_oidc}");
            }
            assert_eq!(carol.get("/api/v1/secrets").await.code, if has_oidc { 403 } else { 401 });

            assert_eq!(front.client().get("/livez").await.text(), "ok\n");
            assert_eq!(front.client().get("/metrics").await.code, if checks_tokens { 401 } else { 200 });
            let metrics = async || alice.prefixed("").get("/metrics").await.text();
            eventually!(
                metrics()
                    .await
                    .lines()
                    .any(|line| line.starts_with("kcp_indexed_logicalclusters{") && !line.ends_with(" 0"))
            );
            assert_has(
                &metrics().await,
                "proxy_request_duration_seconds_count{code=\"201\",method=\"post\"} 1\n",
            );
            assert_has(&metrics().await, "vwproxy_requests_total{");
            let log = front.process.log();
            assert_eq!(log.starts_with('{'), installer == Installer::Chart, "{log}");
            assert_lacks(&log, "DEBUG");
            assert_eq!(it.files(), files, "it has written to a root that is read-only");
        }
    }
}

pub async fn check_tries_each_backend_and_warns_of_masters() {
    let mut it = Installation::new(Installer::Operator, sharded().await, true);
    let check = async |it: &Installation<'_>| {
        let mut command = it.command(Program::Vwproxy, 1);
        command.arg("--check");
        run(command).await
    };
    let findings = check(&it).await.ok();
    assert_has(&findings, "ok: the backend of /services/ answers");
    assert_lacks(&findings, "is not dropped");

    let stranger = Fake::start("h2").await;
    it.map("/services/down/", &format!("https://127.0.0.1:{}", free_port()));
    it.map("/services/untrusted/", &stranger.server.url());
    it.add(&["--authentication-drop-groups=staff"]);
    let findings = check(&it).await.failed();
    for expected in
        ["for /services/down/: ", "for /services/untrusted/: ", "2 problems", "system:masters is not dropped"]
    {
        assert_has(&findings, expected);
    }
}

pub async fn a_config_file_adds_replicas_and_policies() {
    let s = Scene::new(Topology::Sharded).await;
    s.consumer
        .grant("alice", None, json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": READ}))
        .await;
    let mut it = Installation::new(Installer::Operator, sharded().await, true);
    it.add_token_file("outside,alice,1,system:masters\nbobs,bob,2,system:masters\n");
    let sample = std::fs::read_to_string(repository().join("config/front-proxy/config.yaml")).unwrap();
    it.add_file("--config", "/etc/vwproxy/sample.yaml", &sample);
    drop(it.start(Program::Vwproxy).await);

    let only = json!({"workspaces": {"paths": [s.consumer.path]}, "only": [{"group": s.group, "resources": ["widgets"]}]});
    it.add_config(json!({"replicas": s.proxy.setup.config["replicas"], "apiPolicies": [only]}));
    let front = it.start(Program::Vwproxy).await;
    let nobody = front.client().at(&s.consumer.path);
    let alice = nobody.token("outside");
    assert_eq!(alice.names(&s.all()).await, ["shown"]);
    alice.at(&s.provider.path).get(&s.all()).await.status(403);
    nobody.token("bobs").get(&s.all()).await.status(403);
    nobody.get(&s.all()).await.status(401);

    // No policy holds for a shard.
    it.admin(nobody.clone()).get(LOGICAL_CLUSTER).await.status(404);
    nobody
        .certified(&it.clients.user("shard", &["system:kcp:external-logical-cluster-admin"]))
        .read(LOGICAL_CLUSTER)
        .await;

    // A token that leaves the file ends its watch of a replica.
    let mut watch = alice.watch(&format!("{}?watch=1", s.all())).await;
    watch.expect("ADDED shown").await;
    it.write("/etc/kcp/authentication/token/token.csv", "bobs,bob,2\n");
    assert!(watch.rest().await.iter().all(|event| event["type"] == "BOOKMARK"));
    alice.get(&s.all()).await.status(401);
}

/// The installers' kubeconfig is in `system:masters`, and could read everything.
pub async fn a_share_cannot_borrow_the_installers_kubeconfig() {
    let sharing = Sharing::on(Upstreams::shared(Topology::Sharded).await, json!({})).await;
    let provider = sharing.provider("root").await;
    let consumer = sharing.consumer("root", &[&provider]).await;
    let share = provider.manifest("plans", json!({}));
    provider.space.admin.create(SHARES, share.clone()).await;
    let (config, widgets) = (json!({"shares": {"workspace": sharing.home.path}}), sharing.widgets());
    // Only the front proxies write the Share's status from here on.
    drop(sharing);
    for installer in [Installer::Operator, Installer::Chart] {
        let mut it = Installation::new(installer, sharded().await, true);
        it.add_config(config.clone());
        let front = it.start(Program::Vwproxy).await;
        let tenant = it.admin(front.client().at(&consumer.path));
        eventually!(provider.condition("plans", "SourceReadable").await == "False Forbidden");
        assert_eq!(listed(&tenant, &widgets).await, "404");
        let grant = provider.grant(&share, None).await;
        eventually!(listed(&tenant, &widgets).await == provider.widget);
        provider.space.admin.delete(&grant).await;
        eventually!(listed(&tenant, &widgets).await == "404");
    }
}

pub async fn informers_outlast_a_swap_in_both_directions() {
    let (shards, group) = (sharded().await, unique("g") + ".example.io");
    let space = Space::on(&shards.front, SECOND_SHARD, "root", &unique("swap"), "universal").await;
    space.add_type(&group, "Widget", "Namespaced").await;
    let mut it = Installation::new(Installer::Operator, shards, is_recent_kcp());
    it.add_token_file("informers,informers,1,system:kcp:admin\n");
    // The balancer stands for the Service, and the two ports for the old pod and the new one.
    let ports = [free_port(), free_port()];
    let ((port, _balancer), kubeconfig) = (balance(ports).await, it.path("informers.kubeconfig"));
    let service = Server { port, ca: shards.root.ca.clone() };
    std::fs::write(
        &kubeconfig,
        service.kubeconfig(&format!("/clusters/{}", space.path), json!({"token": "informers"})),
    )
    .unwrap();
    let start = async |program, port| {
        let front = it.start_on(program, port).await;
        eventually!(front.client().at(&space.path).token("informers").get("/api").await.code == 200);
        front
    };
    let mut front = start(Program::Kcp, ports[0]).await;

    let widgets = format!("/apis/{group}/v1/namespaces/default/widgets");
    let add = async |name: &str| {
        let metadata = json!({"name": name, "labels": {"colour": "red"}});
        space
            .admin
            .create(
                &widgets,
                json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": metadata}),
            )
            .await;
    };
    let truth = async || -> Value {
        space.admin.names(&widgets).await.iter().map(|name| (format!("default/{name}"), "red")).collect()
    };
    // What a provider caches must stay right too, so the endpoints' URLs and every resourceVersion are kcp's own.
    let published = async || {
        service.client("").token("informers").at("root").read("/apis/core.kcp.io/v1alpha1/shards/root").await
            ["spec"]
            .take()
    };
    let before = published().await;
    add("first").await;
    // kcp 0.26 has no WatchList, and the proxy supplies it only for replicas.
    let mut kinds = Kind::WITHOUT_JAVA.to_vec();
    kinds.retain(|kind| is_recent_kcp() || !kind.uses_watch_list());
    let informers = Informers::start(&kinds, &kubeconfig, &group).await;
    informers.converge(truth).await;

    for (program, port, name) in
        [(Program::Vwproxy, ports[1], "to-vwproxy"), (Program::Kcp, ports[0], "back")]
    {
        tokio::time::sleep(SHORTEST_WATCH).await;
        let mut old = std::mem::replace(&mut front, start(program, port).await);
        old.process.signal("TERM");
        add(name).await;
        match program {
            // kcp-front-proxy keeps its watches open until the kubelet kills it.
            Program::Vwproxy => drop(old),
            Program::Kcp => assert!(old.process.exits_well().await),
        }
        informers.converge(truth).await;
        add(&format!("after-{name}")).await;
        space.admin.delete(&format!("{widgets}/{name}")).await;
        informers.converge(truth).await;
        assert_eq!(published().await, before);
    }
    informers.assert_relists(0);
}
