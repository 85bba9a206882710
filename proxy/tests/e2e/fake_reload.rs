//! Changes to the config and its files under a running proxy, against the scripted upstream.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::{
    eventually,
    harness::{client::Watch, fake::*, pki::Ca, *},
};

struct Open(Watch, Feed);

impl Open {
    async fn new(fake: &Fake, via: &Client, path: &str) -> Self {
        Self(via.watch(&unshared(path)).await, fake.feed(path).await)
    }

    async fn assert_alive(&mut self) {
        static REVISION: AtomicU64 = AtomicU64::new(11);
        self.1.event("ADDED", object("both", "alive", REVISION.fetch_add(1, Ordering::Relaxed))).await;
        self.0.expect("ADDED alive").await;
    }
}

async fn errors(proxy: &Proxy) -> String {
    proxy.status().await["config"]["errors"].to_string()
}

pub async fn only_watches_whose_rules_changed_end() {
    let (fake, mut proxy, via) = Fake::scene(json!({})).await;
    let (pods, gadgets) = ("/api/v1/pods", "/apis/example.io/v1/gadgets");
    let mut open = Vec::new();
    for (workspace, path) in [
        ("root:consumer", WIDGETS),
        ("consumer", WIDGETS),
        ("root:consumer", BINDINGS),
        ("root:consumer", pods),
    ] {
        open.push(Open::new(&fake, &via.at(workspace), path).await);
    }
    let mut excepted = Open::new(&fake, &via.at("root:other"), WIDGETS).await;
    let mut excepted_by_name = Open::new(&fake, &via.at("other"), WIDGETS).await;
    let mut taken_over = Open::new(&fake, &via, gadgets).await;

    // Unrelated changes: another replica before this one, other consumers, other limits, and one more cluster.
    let (config, plain) = (&mut proxy.setup.config, Fake::start("h2").await);
    let mut second = config["replicas"][0].clone();
    (second["name"], second["resource"]) = ("gadgets".into(), "gadgets".into());
    config["replicas"][0]["consumers"] =
        json!({"paths": ["root:*", "root:tenants:**"], "except": ["root:other"]});
    config["replicas"].as_array_mut().unwrap().insert(0, second);
    config["limits"] = json!({"reviewSeconds": 1, "trackedWorkspaces": 50});
    config["clusters"] = json!([{"path": "root:plain", "kubeconfig": "plain"}]);
    proxy.setup.write("plain", plain.server.kubeconfig("", json!({})));
    proxy.reload().await;
    for ended in [&mut excepted, &mut excepted_by_name, &mut taken_over] {
        ended.0.expect_error(410).await;
        eventually!(ended.1.is_closed());
    }
    via.at("root:other").get(WIDGETS).await.status(404);
    via.at("root:plain").get("/healthz").await;
    assert_eq!(plain.seen("/healthz").len(), 1);
    for open in &mut open {
        open.assert_alive().await;
    }

    proxy.setup.config["replicas"][1]["labelSelector"] = "shared".into();
    proxy.reload().await;
    for Open(mut watch, _feed) in open.drain(..2) {
        watch.expect_error(410).await;
    }
    for open in &mut open {
        open.assert_alive().await;
    }
    via.read(WIDGETS).await;
    assert_eq!(fake.seen("widgets?labelSelector=shared").len(), 1);

    let moved = Fake::start("h2").await;
    proxy.setup.write("kcp", moved.server.kubeconfig("", json!({"token": "vwproxy-token"})));
    for Open(mut watch, _feed) in open {
        watch.expect_error(410).await;
    }
    via.read("/api?moved").await;
    assert_eq!(moved.seen("?moved").len(), 1);
}

pub async fn a_broken_file_keeps_the_last_good_one() {
    let fake = Fake::start("h2").await;
    let (mut setup, ca) = (fake.setup(json!({})), Ca::new("serving"));
    ca.server("127.0.0.1").write(setup.path("tls"));
    fake.clients.user("vwproxy", &[]).write(setup.path("own"));
    fake.clients.user("front", &[]).write(setup.path("relay"));
    setup.write("users.crt", &ca.pem);
    setup.write("ca.crt", &fake.server.ca);
    setup.write("token", "vwproxy-token");
    let user = json!({"tokenFile": "token", "client-certificate": "own.crt", "client-key": "own.key"});
    setup.write("kcp", fake.server.kubeconfig_with("ca.crt", user));
    setup.config["listen"]["tls"] = json!({"certFile": "tls.crt", "keyFile": "tls.key"});
    setup.config["listen"]["clientCAFile"] = "users.crt".into();
    setup.config["upstream"]["requestHeader"] = json!({"certFile": "relay.crt", "keyFile": "relay.key"});
    let proxy = setup.start().await;
    let (setup, via) =
        (&proxy.setup, Client::new(proxy.setup.port, &ca.pem).at("root:consumer").user("alice"));
    let mut open = Open::new(&fake, &via, WIDGETS).await;

    let other_key = ca.user("other", &[]).key;
    let moved = setup.read("proxy.json").replace(&setup.port.to_string(), "1");
    for (file, content, named) in [
        ("proxy.json", Some("{upstream: [}"), "not valid YAML"),
        ("proxy.json", Some("{upstream: {kubeconfig: kcp}, replicsa: []}"), "did you mean"),
        (
            "proxy.json",
            Some(&setup.read("proxy.json").replace("\"kcp\"", "\"missing\"")),
            "cannot read missing",
        ),
        ("proxy.json", Some(&moved), "listen.address: changes only at a restart"),
        ("proxy.json", None, "cannot read proxy.json"),
        ("kcp", Some("users: 3"), "kcp is not a kubeconfig"),
        ("ca.crt", Some(""), "holds no certificate"),
        ("token", Some("\n"), "holds no token"),
        ("token", None, "token"),
        ("own.key", Some(&other_key), "unusable certificate or key"),
        ("relay.crt", Some("half a"), "relay.crt"),
        ("tls.key", Some(&other_key), "not a usable pair"),
        ("users.crt", Some("nothing"), "users.crt"),
    ] {
        let good = setup.read(file);
        content.map_or_else(
            || std::fs::remove_file(setup.path(file)).unwrap(),
            |content| setup.write(file, content),
        );
        eventually!(errors(&proxy).await != "[]");
        assert_has(&errors(&proxy).await, named);
        assert!(proxy.metric("reload_errors").await > 0.0);
        via.read(WIDGETS).await;
        setup.write(file, good);
        eventually!(errors(&proxy).await == "[]");
    }
    open.assert_alive().await;
    assert_eq!(proxy.status().await["config"]["generation"], 1);

    // One broken file does not keep the others from reloading.
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "false"}});
    let failing_plugin = fake.server.kubeconfig_with("ca.crt", plugin);
    let good = setup.read("kcp");
    setup.write("kcp", failing_plugin);
    let next = Ca::new("next");
    next.server("127.0.0.1").write(setup.path("tls"));
    let via = Client::new(setup.port, &next.pem).at("root:consumer").user("alice");
    eventually!(via.try_send("GET", WIDGETS, Vec::new()).await.is_ok_and(|reply| reply.code == 200));
    assert_has(&errors(&proxy).await, "credential plugin failed");
    setup.write("kcp", good);
    for (index, file) in ["own.key", "ca.crt", "tls.key", "kcp", "proxy.json"].into_iter().enumerate() {
        setup.write(file, "broken");
        setup.write("token", format!("v{index}-token"));
        eventually!({
            via.read(WIDGETS).await;
            fake.seen(SOURCE).last().unwrap().headers["authorization"] == format!("Bearer v{index}-token")
        });
    }
    assert_has(&proxy.status_table().await, "NOT-RELOADED\n");
}

pub async fn certificates_and_tokens_rotate_under_load() {
    let mut fake = Fake::start("h2").await;
    let mut setup = fake.setup(json!({"reviewSeconds": 1}));
    let (first, second, upstreams) = (Ca::new("first"), Ca::new("second"), Ca::new("upstream"));
    let own = [fake.clients.user("old", &[]), fake.clients.user("new", &[])];
    // Updates the files as the kubelet updates a Secret: writes a new directory, then swaps the symlink.
    let dir = setup.path("");
    let mount = |version: usize, serving: &Ca, trusted: &str| {
        let folder = dir.join(version.to_string());
        std::fs::create_dir(&folder).unwrap();
        serving.server("127.0.0.1").write(folder.join("tls"));
        own[version].write(folder.join("own"));
        std::fs::write(folder.join("ca.crt"), trusted).unwrap();
        std::fs::write(folder.join("token"), format!("v{version}-token\n")).unwrap();
        std::os::unix::fs::symlink(&folder, dir.join("next")).unwrap();
        std::fs::rename(dir.join("next"), dir.join("data")).unwrap();
    };
    mount(0, &first, &fake.server.ca);
    let user = json!({"tokenFile": "data/token", "client-certificate": "data/own.crt", "client-key": "data/own.key"});
    setup.write("kcp", fake.server.kubeconfig_with("data/ca.crt", user));
    setup.config["listen"]["tls"] = json!({"certFile": "data/tls.crt", "keyFile": "data/tls.key"});
    let proxy = setup.start().await;
    let trusting = |cas: &str| Client::new(proxy.setup.port, cas).at("root:consumer").user("alice");
    let via = trusting(&format!("{}{}", first.pem, second.pem));
    let (mut replica, mut passed) =
        (Open::new(&fake, &via, WIDGETS).await, Open::new(&fake, &via, "/api/v1/pods").await);

    let is_done = AtomicBool::new(false);
    let load = async {
        while !is_done.load(Ordering::Relaxed) {
            tokio::join!(
                via.read(WIDGETS),
                via.read("/api"),
                tokio::time::sleep(std::time::Duration::from_millis(20))
            );
        }
    };
    let rotate = async {
        mount(1, &second, &format!("{}{}", fake.server.ca, upstreams.pem));
        eventually!(trusting(&second.pem).try_send("GET", "/api", Vec::new()).await.is_ok());
        eventually!(fake.seen(SOURCE).last().unwrap().connection.certificate == Some(own[1].der().0));
        // From here on, upstream works only with the new CA and the new token.
        fake.serve_as(&upstreams, "127.0.0.1");
        fake.go_away();
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        fake.on("/", |seen| {
            (seen.headers["authorization"] == "Bearer v0-token")
                .then(|| ScriptedResponse::Json(401, status(401)))
        });
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        is_done.store(true, Ordering::Relaxed);
    };
    tokio::join!(load, rotate);
    assert!(trusting(&first.pem).try_send("GET", "/api", Vec::new()).await.is_err());
    replica.assert_alive().await;
    passed.assert_alive().await;

    // A watch from before the rotation reconnects to its source with the new credentials.
    drop(replica.1);
    replica.1 = fake.feed(SOURCE).await;
    replica.assert_alive().await;
    let reloads = proxy.metric("reloads_total{outcome=\"ok\"}").await;
    proxy.process.signal("HUP");
    eventually!(proxy.metric("reloads_total{outcome=\"ok\"}").await > reloads);
}
