//! `authentication` in a config file.

use super::tenants::{self, WEBHOOK_TOKEN, service_account};
use crate::{
    eventually,
    harness::{
        fake::{Fake, ScriptedResponse},
        oidc::Issuer,
        process::repository,
        proxy::Setup,
        scene::READ,
        servers::RBAC,
        shards::sharded,
        *,
    },
};

/// A proxy with these keys before a fake kcp, which takes relayed users and tells them who they are.
pub async fn before_a_fake(authentication: Value) -> (Fake, Setup) {
    let fake = Fake::start("h2").await;
    fake.on("/clusters/root/api", |seen| {
        let is_probe = seen.connection.certificate.is_some() && !seen.headers.contains_key("x-remote-user");
        is_probe.then(|| ScriptedResponse::Json(401, json!({})))
    });
    fake.on("/selfsubjectreviews", |seen| Some(tenants::echo(seen)));
    let mut setup = fake.setup(json!({}));
    fake.clients.user("front", &[]).write(setup.path("relay"));
    setup.config["upstream"]["requestHeader"] = json!({"certFile": "relay.crt", "keyFile": "relay.key"});
    setup.config["authentication"] = authentication;
    (fake, setup)
}

/// The proxy has the rights of `config/rbac.yaml`, and then those of `config/token-reviews.yaml`.
pub async fn shards_review_tokens_for_a_gateway(mut s: Scene) {
    let (shards, setup) = (sharded().await, &mut s.proxy.setup);
    let robot = s.via.token(&service_account(&s.consumer, "robot").await);
    s.consumer
        .grant("alice", None, json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": READ}))
        .await;
    s.consumer.bind_roles_of("alice", "oidc:carol").await;
    shards.relay.write(setup.path("relay"));
    setup.config["upstream"]["requestHeader"] = json!({"certFile": "relay.crt", "keyFile": "relay.key"});
    setup.config["authentication"] = json!({"otherTokens": "review"});
    assert_has(&setup.run("check --config proxy.json").await.failed(), "apply config/token-reviews.yaml");
    let text = std::fs::read_to_string(repository().join("config/token-reviews.yaml")).unwrap();
    for shard in [&shards.root, &shards.second] {
        for object in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
            let collection = format!("{RBAC}/{}s", object["kind"].as_str().unwrap().to_lowercase());
            shard.client("masters").at("system:admin").create(&collection, object).await;
        }
    }
    eventually!(setup.run("check --config proxy.json").await.code == 0);

    let carol = s.via.token(&shards.issuer.token("carol", "kcp"));
    eventually!(s.via.at("root").user("masters").whoami().await["groups"] == json!(["system:authenticated"]));
    eventually!(carol.get(&s.all()).await.code == 200);
    assert_eq!(carol.names(&s.all()).await, ["shown"]);
    s.via.user("masters").get("/api/v1/secrets").await.status(403);
    s.via.token("made-up").get("/api").await.status(401);
    assert_eq!(robot.prefixed("").whoami().await["username"], "system:serviceaccount:default:robot");

    s.proxy.setup.config["authentication"] = json!({"serviceAccounts": {}});
    s.proxy.reload().await;
    assert_eq!(robot.whoami().await["username"], "system:serviceaccount:default:robot");
    carol.get("/api").await.status(401);
    assert!(matches!(robot.at(&s.provider.path).get("/api/v1/namespaces").await.code, 401 | 403));
    s.consumer.admin.delete("/api/v1/namespaces/default/serviceaccounts/robot").await;
    eventually!(robot.get("/api").await.code == 401);
}

pub async fn an_issuers_keys_rotate_and_outlast_its_outage() {
    let issuer = Issuer::start().await;
    let url = issuer.fake.server.url();
    let (kcp, setup) =
        before_a_fake(json!({"oidc": {"issuerURL": url, "clientID": "kcp", "caFile": "oidc.crt"}})).await;
    setup.write("oidc.crt", &issuer.fake.server.ca);
    issuer.fake.respond("/", 500, json!({}));
    assert_has(&setup.run("check --config proxy.json").await.failed(), "cannot get the keys of");
    let proxy = setup.start().await;
    let with = |token: &str| proxy.client().at("root:consumer").token(token);
    let carol = with(&issuer.token("carol", "kcp"));
    assert_has(&carol.get("/api").await.status(503), "cannot get the keys of");
    issuer.fake.forget("/");
    eventually!(carol.get("/api").await.code == 200);
    assert_eq!(carol.whoami().await["x-remote-user"], json!([format!("{url}#carol")]));

    let withdrawn = issuer.token("old", "kcp");
    let issuer = issuer.rotated();
    eventually!(with(&issuer.token("dave", "kcp")).get("/api").await.code == 200);
    assert_has(&with(&withdrawn).get("/api").await.status(401), "none of its issuer's keys");

    // Made-up tokens reach neither kcp nor, each for itself, the issuer.
    let (fetches, started) = (issuer.fake.seen("/keys").len(), std::time::Instant::now());
    for index in 0..30 {
        with(&format!("{}{index:04}", &withdrawn[..withdrawn.len() - 4]))
            .get("/api/made-up")
            .await
            .status(401);
    }
    assert!((issuer.fake.seen("/keys").len() - fetches) as u64 <= 1 + started.elapsed().as_secs());
    assert!(kcp.seen("made-up").is_empty() && kcp.seen("tokenreviews").is_empty());

    issuer.fake.respond("/", 500, json!({}));
    with(&issuer.token("erin", "kcp")).read("/api").await;
}

pub async fn a_webhook_is_asked_once_for_each_token() {
    let webhook = tenants::webhook().await;
    let (_kcp, setup) = before_a_fake(json!({"webhook": {"kubeconfig": "webhook"}})).await;
    setup.write(
        "webhook",
        webhook.server.kubeconfig("/authenticate?a=b", json!({"token": "for-the-webhook"})),
    );
    let proxy = setup.start().await;
    let with = |token: &str| proxy.client().at("root:consumer").token(token);
    for _ in 0..3 {
        let mut got = with(WEBHOOK_TOKEN).whoami().await;
        got["target"].take();
        let user = json!({
            "target": null, "x-remote-user": ["walter"], "x-remote-group": ["hooked", "system:authenticated"],
            "x-remote-extra-example.io%2fa%20b": ["1", "2"],
        });
        assert_eq!(got, user);
        with("made-up").get("/api").await.status(401);
    }
    let asked = webhook.seen("/authenticate?a=b");
    assert_eq!(
        (asked.len(), asked[0].headers["authorization"].to_str().unwrap()),
        (2, "Bearer for-the-webhook")
    );
    assert_has(&String::from_utf8_lossy(&asked[0].body), "authentication.k8s.io/v1beta1");

    webhook.on("", |seen| {
        Some(ScriptedResponse::Json(400, json!({"message": String::from_utf8_lossy(&seen.body)})))
    });
    assert_lacks(&with("quoted-token").get("/api").await.status(503), "quoted");
}
