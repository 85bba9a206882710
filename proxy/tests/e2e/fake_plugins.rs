//! When `exec` plugins run, and what happens while they fail or hang, against the scripted upstream.

use std::{process::Command, time::Duration};

use futures_util::future::join_all;
use time::OffsetDateTime;

use crate::{
    eventually,
    harness::{fake::*, pki::Pair, proxy::Setup, *},
};

const API_VERSION: &str = "client.authentication.k8s.io/v1";
/// Counts its runs, waits up to two minutes in a child while the file `hang` exists, and prints `output`.
const SCRIPT: &str = "echo >>runs
(for _ in $(seq 1200); do [ -e hang ] && sleep 0.1 || break; done) &
echo $! >child; wait; cat output";

fn plugin_user() -> Value {
    let args = ["-c", SCRIPT];
    json!({"exec": {"apiVersion": API_VERSION, "interactiveMode": "Never", "command": "sh", "args": args}})
}

/// Sets the `status` that the plugin's next run prints.
fn issue(setup: &Setup, status: Value) {
    setup.write(
        "next",
        json!({"apiVersion": API_VERSION, "kind": "ExecCredential", "status": status}).to_string(),
    );
    std::fs::rename(setup.path("next"), setup.path("output")).unwrap();
}

fn in_seconds(seconds: u64) -> String {
    let time = OffsetDateTime::now_utc() + Duration::from_secs(seconds);
    format!("{}T{:02}:{:02}:{:02}Z", time.date(), time.hour(), time.minute(), time.second())
}

fn runs(proxy: &Proxy) -> usize {
    proxy.setup.read("runs").len()
}

fn last_token(fake: &Fake, part: &str) -> String {
    fake.seen(part).last().unwrap().headers["authorization"].to_str().unwrap().replace("Bearer ", "")
}

fn refuse(fake: &Fake, token: &'static str) {
    fake.on("/", move |seen| {
        let is_refused = seen.headers.get("authorization").is_some_and(|it| *it == format!("Bearer {token}"));
        is_refused.then(|| ScriptedResponse::Json(401, status(401)))
    });
}

/// A gateway whose own identity is the plugin's, which first prints `status`, and alice in `root:consumer`.
async fn scene(status: Value) -> (Fake, Proxy, Client) {
    let fake = Fake::start("h2").await;
    let setup = fake.setup(json!({}));
    setup.write("kcp", fake.server.kubeconfig("", plugin_user()));
    issue(&setup, status);
    let proxy = setup.start().await;
    let via = proxy.client().at("root:consumer").user("alice");
    (fake, proxy, via)
}

pub async fn a_token_is_used_until_it_is_refused_or_expires() {
    let (fake, mut proxy, via) =
        scene(json!({"token": "first-token", "expirationTimestamp": in_seconds(55)})).await;
    // Neither a token's last minute nor a reload runs the plugin, which would fail now.
    std::fs::remove_file(proxy.setup.path("output")).unwrap();
    via.read(WIDGETS).await;
    proxy.setup.config["defaultWorkspace"] = "root:consumer".into();
    proxy.reload().await;
    via.read(WIDGETS).await;
    assert_eq!((runs(&proxy), last_token(&fake, SOURCE)), (1, "first-token".into()));

    // Many requests meet the 401. They share one run, and none of them fails.
    issue(&proxy.setup, json!({"token": "second-token"}));
    refuse(&fake, "first-token");
    join_all((0..10).map(|_| via.read(WIDGETS))).await;
    assert_eq!((runs(&proxy), last_token(&fake, SOURCE)), (2, "second-token".into()));

    issue(&proxy.setup, json!({"token": "third-token", "expirationTimestamp": in_seconds(2)}));
    refuse(&fake, "second-token");
    eventually!(via.get(WIDGETS).await.code == 200);
    std::fs::remove_file(proxy.setup.path("output")).unwrap();
    eventually!(via.get(WIDGETS).await.code != 200);
    assert_has(&via.get(WIDGETS).await.status(503), "the credential plugin failed: sh");
    issue(&proxy.setup, json!({"token": "fourth-token"}));
    eventually!(via.get(WIDGETS).await.code == 200);
    assert_eq!(last_token(&fake, SOURCE), "fourth-token");
}

pub async fn a_certificate_is_sent_and_renewed_with_its_token() {
    let fake = Fake::start("h2").await;
    let [first, second] = ["first", "second"].map(|name| fake.clients.user(name, &[]));
    let both = |pair: &Pair, token: &str, seconds| {
        json!({
            "token": token, "clientCertificateData": pair.certificate, "clientKeyData": pair.key,
            "expirationTimestamp": in_seconds(seconds),
        })
    };
    let setup = fake.setup(json!({}));
    setup.write("kcp", fake.server.kubeconfig("", plugin_user()));
    issue(&setup, both(&first, "first-token", 0));
    let proxy = setup.start().await;
    let via = proxy.client().at("root:consumer").user("alice");
    let mut watch = via.watch(&format!("{WIDGETS}?watch=1")).await;
    let feed = fake.feed(SOURCE).await;
    let presented = async || {
        via.read(WIDGETS).await;
        (last_token(&fake, SOURCE), fake.seen(SOURCE).pop().unwrap().connection)
    };
    let (token, before) = presented().await;
    assert_eq!((token.as_str(), before.certificate), ("first-token", Some(first.der().0)));

    issue(&proxy.setup, both(&second, "second-token", 3600));
    eventually!(presented().await.0 == "second-token");
    assert_eq!(presented().await.1.certificate, Some(second.der().0));
    feed.event("ADDED", object("both", "still-open", 11)).await;
    watch.expect("ADDED still-open").await;
    for seen in fake.seen("/") {
        assert_eq!(
            seen.connection.certificate.is_none(),
            seen.headers["authorization"] == "Bearer alice-token"
        );
    }
}

pub async fn a_hung_plugin_blocks_no_start_reload_or_shutdown() {
    let fake = Fake::start("h2").await;
    let setup = fake.setup(json!({}));
    setup.write("kcp", fake.server.kubeconfig("", plugin_user()));
    setup.write("hang", "");
    let mut proxy = setup.start().await;
    let via = proxy.client().at("root:consumer").user("alice");
    assert_has(&via.get(WIDGETS).await.status(503), "the credential plugin");
    proxy.setup.config["defaultWorkspace"] = "root:consumer".into();
    proxy.reload().await;

    proxy.process.signal("TERM");
    assert!(proxy.process.exits_well().await);
    let child = proxy.setup.read("child");
    let state = || Command::new("ps").args(["-o", "stat=", "-p", child.trim()]).output().unwrap().stdout;
    eventually!(matches!(state().first(), None | Some(b'Z')));
}

pub async fn a_new_plugin_replaces_a_credential_only_once_it_answers() {
    let (fake, proxy, via) = Fake::scene(json!({})).await;
    issue(&proxy.setup, json!({"token": "late-token"}));
    proxy.setup.write("hang", "");
    proxy.setup.write("kcp", fake.server.kubeconfig("", plugin_user()));
    eventually!(proxy.status().await["config"].to_string().contains("the credential plugin"));
    via.read(WIDGETS).await;
    assert_eq!(last_token(&fake, SOURCE), "vwproxy-token");

    std::fs::remove_file(proxy.setup.path("hang")).unwrap();
    eventually!({
        proxy.process.signal("HUP");
        via.read(WIDGETS).await;
        last_token(&fake, SOURCE) == "late-token"
    });
    assert_eq!(runs(&proxy), 1, "the late answer was kept");
}
