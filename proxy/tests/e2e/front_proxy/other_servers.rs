//! Mappings and mounts before a fake kcp, whose tenants can write any URL.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};

use super::{authentication::before_a_fake, tenants::echo_server};
use crate::harness::{
    client::WHOAMI,
    fake::{Fake, ScriptedResponse, list, status},
    pki::Ca,
    *,
};

struct World {
    kcp: Fake,
    proxy: Proxy,
    /// The backend of a mapping, a host of `mounts.hosts`, and a host that the config does not name.
    servers: [Fake; 3],
}

impl World {
    /// kcp reviews `alice-token`. The consumer's Secrets are hidden.
    async fn start() -> Self {
        let (kcp, mut setup) = before_a_fake(json!({})).await;
        let ca = Ca::new("others");
        let servers = [
            echo_server(&kcp.clients, &ca).await,
            echo_server(&kcp.clients, &ca).await,
            echo_server(&kcp.clients, &ca).await,
        ];
        kcp.list(
            "/shards",
            list(&[json!({"metadata": {"name": "root"}, "spec": {"baseURL": kcp.server.url()}})], 1),
        );
        kcp.respond("/workspaces/consumer", 200, json!({"spec": {"cluster": "consumer"}}));
        kcp.respond("/clusters/elsewhere/", 404, status(404));
        kcp.on("/tokenreviews", |seen| {
            let is_known = String::from_utf8_lossy(&seen.body).contains("alice-token");
            let user = json!({"username": "alice", "groups": ["system:masters"]});
            Some(ScriptedResponse::Json(201, json!({"status": {"authenticated": is_known, "user": user}})))
        });
        setup.write("others.crt", &ca.pem);
        let keys = json!({
            "upstream": {"shards": {"kubeconfig": "kcp", "route": true}},
            "mappings": [
                {"path": "/services/edge", "backend": servers[0].server.url(), "caFile": "others.crt"},
                {"path": "/logs/{cluster}", "backend": servers[0].server.url() + "/v1/", "caFile": "others.crt", "userHeader": "X-Caller"},
            ],
            "timeouts": {"answerSeconds": 3},
            "mounts": {"hosts": [format!("127.0.0.1:{}", servers[1].server.port)], "caFile": "others.crt"},
            "apiPolicies": [{"workspaces": {"paths": ["root:consumer"]}, "hide": [{"group": "", "resources": ["secrets"]}]}],
        });
        json_patch::merge(&mut setup.config, &keys);
        Self { kcp, proxy: setup.start().await, servers }
    }

    /// Makes a mount of `url`, and returns a client for it with no credential.
    fn mount(&self, url: &str) -> Client {
        let name = scene::unique("mount");
        self.kcp.respond(
            &format!("/workspaces/{name}"),
            200,
            json!({"spec": {"mount": {"ref": {}}, "URL": url}}),
        );
        self.proxy.client().at(&format!("root:{name}"))
    }
}

pub async fn no_other_server_gets_a_token() {
    let world = World::start().await;
    let [mapped, listed, _] = world.servers.each_ref().map(|fake| fake.server.url());
    let as_protocol = format!("chat, base64url.bearer.authorization.k8s.io.{}", BASE64.encode("alice-token"));
    for (nobody, start) in [
        (world.proxy.client().prefixed("/services/edge"), "/services/edge"),
        (world.mount("https://anywhere.invalid/services/edge/1/?dropped"), "/services/edge/1"),
        (world.mount(&format!("{mapped}/clusters/edge")), "/clusters/edge"),
        (world.mount(&format!("{listed}/clusters/edge")), "/clusters/edge"),
    ] {
        let target = format!("{start}{WHOAMI}");
        let alice =
            json!({"target": target, "x-remote-user": ["alice"], "x-remote-group": ["system:authenticated"]});
        assert_eq!(nobody.user("alice").with("x-remote-user", "admin").whoami().await, alice);
        assert_eq!(nobody.with("x-remote-user", "admin").whoami().await, json!({"target": target}));
        nobody.token("unknown").get("/api").await.status(401);
        nobody.with("authorization", "Basic YTpi").get("/api").await.status(401);
        let browser = nobody.http1().with("sec-websocket-protocol", &as_protocol);
        assert_eq!(browser.whoami().await["sec-websocket-protocol"], json!(["chat"]));
        let upgrading = browser.with("connection", "Upgrade").with("upgrade", "websocket").whoami().await;
        assert_eq!(
            (&upgrading["x-remote-user"], &upgrading["sec-websocket-protocol"]),
            (&json!(["alice"]), &json!(["chat"]))
        );
    }
    for seen in world.servers.iter().flat_map(|server| server.seen("")) {
        assert_eq!(
            seen.connection.certificate.is_some(),
            seen.headers.contains_key("x-remote-user"),
            "{seen:?}"
        );
        assert!(!seen.headers.contains_key("authorization"), "{seen:?}");
    }
    // A shard would send a review under a mount's path on to the mount.
    assert!(world.kcp.seen("/tokenreviews").iter().all(|seen| seen.target.starts_with("/clusters/root/")));

    let logs = world.proxy.client().user("alice").with("x-caller", "admin");
    let got = logs.prefixed("/logs/root:consumer").whoami().await;
    assert_eq!(
        (&got["x-caller"], &got["target"]),
        (&json!(["alice"]), &json!(format!("/v1/logs/root:consumer{WHOAMI}")))
    );
    logs.get("/logs/elsewhere/x").await.status(403);
    logs.get("/services/edge/%2e%2e/apiexport").await.status(400);
    let route = world.proxy.setup.run("route --config proxy.json GET /logs/root/x").await.ok();
    assert_has(&route, &format!("Goes to:   {mapped}/v1/"));
}

pub async fn a_mounts_url_only_selects_among_known_servers() {
    let world = World::start().await;
    let ([_, listed, unknown], kcp) =
        (world.servers.each_ref().map(|fake| fake.server.port), world.kcp.server.url());
    for (url, code) in [
        (format!("https://127.0.0.1:{unknown}/clusters/edge"), 403),
        (format!("https://127.0.0.1:{listed}@127.0.0.1:{unknown}/clusters/edge"), 403),
        (format!("https://localhost:{listed}/clusters/edge"), 403),
        // Any other path goes by the mappings, and here to kcp.
        (format!("https://127.0.0.1:{unknown}/elsewhere"), 404),
        (format!("https://127.0.0.1:{unknown}/services/edge/.."), 400),
        (format!("{kcp}/clusters/*"), 403),
        (format!("{kcp}/clusters/elsewhere"), 403),
        ("not a URL".into(), 502),
    ] {
        assert_eq!(world.mount(&url).user("alice").get("/api/v1/pods").await.code, code, "{url}");
    }
    assert!(world.servers.iter().all(|server| server.seen("").is_empty()));

    // A mount of a workspace is no way around that workspace's rules, and a mount of a mount leads nowhere.
    world.kcp.list("/secrets", list(&[], 1));
    let mounted = world.mount(&format!("{kcp}/clusters/root:consumer")).user("alice");
    assert_eq!(mounted.whoami().await["x-remote-user"], json!(["alice"]));
    mounted.get("/api/v1/secrets").await.status(404);
    world.kcp.respond(
        "/workspaces/loop",
        200,
        json!({"spec": {"mount": {}, "URL": format!("{kcp}/clusters/root:loop")}}),
    );
    mounted.at("root:loop").get("/api/v1/pods").await.status(403);
    assert!(world.kcp.seen("/secrets").is_empty());
}

pub async fn streams_of_a_mount_stay_open_while_they_are_silent() {
    let world = World::start().await;
    let (edge, mounted) =
        (&world.servers[0], world.mount("https://anywhere.invalid/services/edge").user("alice"));
    edge.on("/pods", |seen| {
        Some(if seen.headers.contains_key("upgrade") {
            ScriptedResponse::Echo
        } else {
            ScriptedResponse::Stream
        })
    });
    let mut streams = Vec::new();
    for path in ["/api/v1/namespaces/a/pods/p/log?follow=true", "/api/v1/watch/pods"] {
        streams.push((mounted.watch(path).await, edge.feed(path).await));
    }
    mounted.echo("POST", "/api/v1/namespaces/a/pods/p/exec", "SPDY/3.1").await;
    tokio::time::sleep(std::time::Duration::from_secs(4)).await;
    for (mut stream, feed) in streams {
        feed.send("{}\n").await;
        assert_eq!(stream.next().await, json!({}));
    }
}
