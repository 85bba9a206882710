//! The proxy as the gateway to two real shards: routing, certificate users and audit.

use crate::{
    eventually,
    harness::{
        fake::BINDINGS,
        pki::{Ca, Pair, subject},
        proxy::Kubectl,
        scene::{READ, unique},
        shards::{SECOND_SHARD, sharded},
        space::{LOGICAL_CLUSTER, Space, WORKSPACES},
        *,
    },
};

async fn cluster_of(client: &Client) -> Value {
    client.read(LOGICAL_CLUSTER).await["metadata"]["annotations"]["kcp.io/cluster"].take()
}

/// Enables client certificates, and returns the CA whose users the proxy accepts. The shards do not trust it.
async fn take_certificates(s: &mut Scene, relay: &Pair) -> Ca {
    let (setup, ca) = (&mut s.proxy.setup, Ca::new("tenants"));
    setup.write("users.crt", &ca.pem);
    relay.write(setup.path("relay"));
    setup.config["listen"]["clientCAFile"] = "users.crt".into();
    setup.config["upstream"]["requestHeader"] = json!({"certFile": "relay.crt", "keyFile": "relay.key"});
    s.proxy.reload().await;
    ca
}

pub async fn each_request_reaches_its_shard(s: Scene) {
    let (front, proxy) = (&s.upstreams.kcp, s.proxy.client().user("admin"));
    // The path crosses to the second shard and back.
    let child = Space::on(front, "root", &s.consumer.path, "child", "universal").await;
    for spelling in [
        child.path.clone(),
        child.name.clone(),
        format!("{}:child", s.consumer.name),
        child.path.replace(':', "%3A"),
    ] {
        assert_eq!(cluster_of(&proxy.at(&spelling)).await, child.name, "{spelling}");
    }
    for unknown in [
        "root:nowhere",
        "root:nowhere:deeper",
        "0123456789abcdef",
        "user:nobody",
        "*",
        "system:admin",
        "Bad",
        "root::a",
    ] {
        for client in
            [proxy.at(unknown), proxy.at(unknown).user("masters"), front.client("masters").at(unknown)]
        {
            assert_has(&client.get("/api/v1/namespaces").await.status(403), "workspace access not permitted");
        }
    }

    child.delete().await;
    eventually!(proxy.at(&child.path).user("masters").get("/api/v1/namespaces").await.code == 403);
    let again = Space::on(front, SECOND_SHARD, &s.consumer.path, "child", "universal").await;
    eventually!(proxy.at(&child.path).get(LOGICAL_CLUSTER).await.code == 200);
    assert_eq!(cluster_of(&proxy.at(&child.path)).await, again.name);

    let home = format!("{WORKSPACES}/~");
    eventually!(proxy.at("root").get(&home).await.code == 200);
    assert_eq!(
        cluster_of(&proxy.at("user:admin")).await,
        proxy.at("root").read(&home).await["spec"]["cluster"]
    );

    // kcp-front-proxy sends all of /services/ to one shard.
    s.provider.export(&[]).await;
    s.consumer.bind(&s.provider).await;
    let service = |cluster: &str| {
        proxy.prefixed(&format!("/services/apiexport/{}/catalog/clusters/{cluster}", s.provider.name))
    };
    eventually!(service(&s.consumer.name).get(BINDINGS).await.code == 200);
    assert_eq!(path(&service(&s.consumer.name).read(BINDINGS).await["items"][0]), Some(&*s.consumer.path));
    service("0123456789abcdef").get(BINDINGS).await.status(403);
    assert_has(&service("*").get(BINDINGS).await.status(400), "APIExportEndpointSlice");
}

pub async fn tokens_are_the_servers_to_check(s: Scene) {
    let issuer = &sharded().await.issuer;
    s.consumer
        .grant("alice", None, json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": READ}))
        .await;
    s.consumer.bind_roles_of("alice", "oidc:carol").await;
    let carol = s.via.token(&issuer.token("carol", "kcp"));
    eventually!(carol.get(&s.all()).await.code == 200);
    assert_eq!(carol.names(&s.all()).await, ["shown"]);
    assert_eq!(carol.whoami().await["username"], "oidc:carol");
    s.via.token(&issuer.token("dave", "kcp")).get(&s.all()).await.status(403);
    s.via.token(&issuer.token("carol", "another")).get(&s.all()).await.status(401);
}

pub async fn certificate_users_are_relayed(mut s: Scene) {
    let ca = take_certificates(&mut s, &sharded().await.relay).await;
    s.consumer
        .grant("alice", None, json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": READ}))
        .await;
    let nobody = s.proxy.client().at(&s.consumer.path);
    let pair = ca.user("alice", &["team", "system:masters"]);
    let alice = nobody.certified(&pair);

    // A token, forged `X-Remote-*` headers and a `Connection` header all leave the certificate's user unchanged.
    let forging = alice.http1().with("x-remote-user", "admin").with("x-remote-group", "system:masters");
    for client in [&alice, &alice.user("admin"), &forging.with("connection", "X-Remote-User, X-Remote-Group")]
    {
        let user = client.whoami().await;
        assert_eq!(
            (&user["username"], &user["groups"]),
            (&json!("alice"), &json!(["system:authenticated", "team"]))
        );
        assert_eq!(client.names(&s.all()).await, ["shown"]);
        client.get("/api/v1/secrets").await.status(403);
    }
    nobody.certified(&ca.user("bob", &[])).get(&s.all()).await.status(403);
    assert_eq!(s.via.with("x-remote-user", "alice").whoami().await["username"], "admin");
    assert!(nobody.with("x-remote-user", "alice").get(&s.all()).await.code >= 401);
    for group in ["system:kcp:logical-cluster-admin", "system:kcp:initializer:x", "system:kcp:terminator:x"] {
        assert_eq!(
            nobody.certified(&ca.user("alice", &[group])).whoami().await["groups"],
            json!(["system:authenticated"])
        );
    }

    // Impersonation is authorized against the certificate user's own permissions.
    let admin = nobody.certified(&ca.user("zoë", &["system:kcp:admin"]));
    assert_eq!(admin.whoami().await["username"], "zoë");
    assert_eq!(admin.with("impersonate-user", "alice").names(&s.all()).await, ["shown"]);
    admin.with("impersonate-user", "bob").get(&s.all()).await.status(403);
    alice.with("impersonate-user", "admin").get(&s.all()).await.status(403);

    let mut expired = subject("alice", &[]);
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let mut for_servers = subject("alice", &[]);
    for_servers.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    let unusable = [
        Ca::new("tenants").user("alice", &[]),
        ca.issue(expired),
        ca.issue(for_servers),
        ca.user("", &[]),
        ca.user("alice", &[" system:masters"]),
        ca.user("alice\r\nx-remote-group: system:masters", &[]),
    ];
    for pair in &unusable {
        assert_has(
            &nobody.certified(pair).get("/api").await.status(401),
            "does not accept the client certificate",
        );
        assert_eq!(s.via.certified(pair).whoami().await["username"], "admin");
    }
    let stolen = Pair { key: unusable[0].key.clone(), ..pair.clone() };
    assert!(nobody.certified(&stolen).try_send("GET", "/api", Vec::new()).await.is_err());

    let setup = &s.proxy.setup;
    pair.write(setup.path("alice"));
    setup.write(
        "from",
        s.upstreams.kcp.kubeconfig("", json!({"client-certificate": "alice.crt", "client-key": "alice.key"})),
    );
    let command = format!("kubeconfig --config proxy.json --workspace {} --from from", s.consumer.path);
    setup.write("alice", setup.run(&command).await.ok());
    let listed = Kubectl(setup.path("alice")).ok(&format!("get widgets.{} -A -o name", s.group)).await;
    assert_eq!(listed, format!("widget.{}/shown\n", s.group));
    assert_has(&setup.run("check --config proxy.json").await.ok(), "ok: upstream takes certificate users");

    // Replacing the CA invalidates the old CA's certificates, also on open connections.
    let connected = alice.connected().await;
    let mut watch = connected.watch(&format!("{}?watch=1", s.all())).await;
    watch.expect("ADDED shown").await;
    let next = Ca::new("next");
    setup.write("users.crt", &next.pem);
    assert!(watch.rest().await.iter().all(|event| event["type"] == "BOOKMARK"));
    connected.get(&s.all()).await.status(401);
    s.proxy.setup.config["upstream"]["requestHeader"]["dropGroups"] = json!(["te*"]);
    s.proxy.reload().await;
    let user = nobody.certified(&next.user("alice", &["team", "system:masters"])).whoami().await;
    assert_eq!(user["groups"], json!(["system:authenticated", "system:masters"]));
}

/// If the relay certificate is from the client CA, kcp ignores `X-Remote-*` and runs every request as its user.
pub async fn a_user_certificate_cannot_relay(mut s: Scene) {
    let ca = take_certificates(&mut s, &sharded().await.users.user("vwproxy", &["system:masters"])).await;
    let mallory = s.proxy.client().at(&s.consumer.path).certified(&ca.user("mallory", &[]));
    for url in ["/api/v1/secrets", &s.all()] {
        assert_has(&mallory.get(url).await.status(503), "--requestheader-client-ca-file");
    }
    assert_has(
        &s.proxy.setup.run("check --config proxy.json").await.failed(),
        "upstream.requestHeader: cannot relay",
    );
    assert_eq!(s.via.names(&s.all()).await, ["shown"]);
}

pub async fn certificate_users_pass_a_front_proxy_that_trusts_the_pair(mut s: Scene) {
    let sharded = sharded().await;
    let (front, _running) = sharded.trusting_front().await;
    s.proxy.setup.write("kcp", front.kubeconfig("", json!({"token": "vwproxy-token"})));
    let ca = take_certificates(&mut s, &sharded.relay).await;
    let admin = s.proxy.client().at(&s.consumer.path).certified(&ca.user("carol", &["system:kcp:admin"]));
    eventually!(admin.get(&s.all()).await.code == 200);
    assert_eq!(admin.whoami().await["username"], "carol");
    assert_eq!(admin.names(&s.all()).await, ["shown"]);
    assert_eq!(s.via.names(&s.all()).await, ["shown"]);
}

pub async fn the_logs_say_who_read_what(mut s: Scene) {
    s.proxy.setup.config["log"] = json!({"format": "json", "access": "replicas"});
    s.proxy.reload().await;
    s.consumer
        .grant("alice", None, json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": READ}))
        .await;
    let (id, parent) = (unique("audit"), "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01");
    let traced = s.via.with("audit-id", &id).with("traceparent", parent);
    assert_eq!(traced.get("/api").await.headers["audit-id"], *id);
    assert_eq!(
        traced.with("impersonate-user", "alice").get(&s.within(&s.both)).await.headers["audit-id"],
        *id
    );
    let made = s.via.user("alice").get(&s.all()).await.headers["audit-id"].to_str().unwrap().to_owned();
    s.via.user("bob").get(&format!("{}/a%0Ab%22", s.within(&s.both))).await.status(403);

    let log = s.proxy.process.log();
    let lines = log
        .lines()
        .skip_while(|line| !line.starts_with('{'))
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let access: Vec<Value> = lines.filter(|line| line["message"] == "access").collect();
    let fields = |line: &Value| {
        json!(["user", "impersonated", "verb", "namespace", "name", "code"].map(|key| &line[key]))
    };
    assert_eq!(
        access.iter().map(fields).collect::<Value>(),
        json!([
            ["admin", "alice", "list", s.both, null, 200],
            ["alice", null, "list", null, null, 200],
            [null, null, "get", s.both, "a\nb\"", 403]
        ])
    );
    assert!(access.iter().all(|line| line["replica"] == "widgets" && line["workspace"] == s.consumer.path));
    assert_eq!(
        json!([access[0]["audit_id"], access[0]["traceparent"], access[1]["audit_id"]]),
        json!([id, parent, made])
    );

    // The audit log of the provider's shard has the proxy's reads under the same IDs.
    let audit = sharded().await.dir.join("root-audit.log");
    for id in [&id, &made] {
        eventually!(
            std::fs::read_to_string(&audit)
                .unwrap()
                .lines()
                .any(|line| line.contains(id) && line.contains(&s.group))
        );
    }
}

pub async fn check_warns_of_ways_around_the_proxy(mut s: Scene) {
    let (sharded, setup) = (sharded().await, &mut s.proxy.setup);
    let report = setup.run("check --config proxy.json").await.ok();
    assert_has(&report, &format!("shard second's externalURL is {}, so clients", sharded.front.url()));
    assert_lacks(&report, "one shard of several");
    let in_its_place = format!("check --config proxy.json --listen 127.0.0.1:{}", sharded.front.port);
    assert_lacks(&setup.run(&in_its_place).await.ok(), "externalURL");
    setup.config["upstream"]["shards"]["route"] = false.into();
    setup.config["replicas"] = json!([]);
    assert_has(&setup.run("check --config proxy.json").await.ok(), "one shard of several");
}
