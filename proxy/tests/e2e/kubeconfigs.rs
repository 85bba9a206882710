//! Kubeconfigs as tools and people write them, each also given to kubectl.

use std::os::unix::fs::PermissionsExt;

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::harness::{
    judge::{Judge, Verdict, Verdict::*},
    pki::Ca,
    *,
};

const FILE: &str = "\
apiVersion: v1
kind: Config
current-context: c
contexts:
- name: c
  context: {cluster: c, user: u}
clusters:
- name: c
  cluster: {server: '$SERVER', $CLUSTER}
users:
- name: u
  user: {$USER}
";
const CLUSTER: &str = "certificate-authority-data: $CA";
const USER: &str = "token: inline-token";
const EXEC: &str = "apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never";

const CLUSTERS: &[(&str, Verdict)] = &[
    ("certificate-authority: ca.crt, certificate-authority-data: ''", Accepted),
    (
        "certificate-authority-data: $CA, certificate-authority: '', proxy-url: '', tls-server-name: ''",
        Accepted,
    ),
    ("certificate-authority-data: \"$WRAPPED_CA\", proxy-url: null, extensions: null", Accepted),
    ("certificate-authority: bundle.crt, disable-compression: true, unknown: 1", Accepted),
    ("insecure-skip-tls-verify: yes, certificate-authority-data: '', tls-server-name: other.test", Accepted),
    ("certificate-authority: ca.crt, extensions: [{name: minikube, extension: {last-update: ''}}]", Accepted),
    ("certificate-authority: ca.crt, certificate-authority-data: $CA", OnlyGoRefuses),
    ("certificate-authority: user.key", Refused("holds no certificate")),
    ("certificate-authority-data: '*'", Refused("certificate-authority-data is not base64")),
    ("insecure-skip-tls-verify: false", Refused("unknown issuer")),
];

const USERS: &[(&str, Verdict)] = &[
    (
        "token: inline-token, client-key: '', client-certificate: '', tokenFile: '', as: '', username: ''",
        Accepted,
    ),
    (
        "token: inline-token, client-key-data: '', client-certificate-data: '', exec: null, as-groups: null",
        Accepted,
    ),
    ("token: '', client-certificate: user.crt, client-key: user.key, client-key-data: ''", Accepted),
    (
        "client-certificate-data: $CERTIFICATE, client-key-data: $KEY, client-key: '', token: inline-token",
        Accepted,
    ),
    ("client-certificate: both.pem, client-key: both.pem", Accepted),
    ("token: inline-token, client-key: user.key", Accepted),
    ("token: '', tokenFile: token", Accepted),
    ("token: inline-token, tokenFile: token", Accepted),
    ("token: inline-token, tokenFile: missing", Accepted),
    ("token: first-token, token: second-token", Accepted),
    ("username: alice, password: secret", Accepted),
    (
        "token: inline-token, as: bob, as-uid: '7', as-groups: [a, b], as-user-extra: {a.io/b: [c, d]}",
        Accepted,
    ),
    ("tokenFile: missing", Refused("cannot read")),
    ("client-certificate: user.crt, client-key: ''", Refused("no client-key")),
    ("token: [inline-token]", Refused("is not a kubeconfig")),
];

/// `plugin` prints a token that is made of its arguments and of `$WORD`. `cat` prints the file that it is given.
const PLUGINS: &[(&str, Verdict)] = &[
    ("exec: {$EXEC, command: ./plugin, args: [a, '', b], env: [{name: WORD, value: w}]}", Accepted),
    ("token: '', exec: {$EXEC, command: ./plugin, args: null, env: null, installHint: ''}", Accepted),
    ("exec: {$EXEC, command: ./plugin, env: [{name: WORD}]}", Accepted),
    ("exec: {$EXEC, command: cat, args: [conf/both.json], env: [{name: PATH, value: /none}]}", Accepted),
    ("exec: {$EXEC, command: cat, args: [conf/credential.yaml]}", Accepted),
    ("token: inline-token, exec: {$EXEC, command: 'false'}", Accepted),
    ("client-certificate: user.crt, client-key: user.key, exec: {$EXEC, command: ./plugin}", Accepted),
    (
        "exec: {apiVersion: client.authentication.k8s.io/v1beta1, command: cat, args: [conf/beta.json]}",
        Accepted,
    ),
    ("exec: {command: ./plugin}", OnlyGoRefuses),
    ("exec: {$EXEC, command: cat, args: [conf/beta.json]}", Refused("apiVersion is not")),
    ("exec: {$EXEC, command: cat, args: [conf/empty.json]}", Refused("neither a token nor a certificate")),
    ("exec: {$EXEC, command: cat, args: [conf/keyless.json]}", Refused("only one of")),
    ("exec: {$EXEC, command: cat, args: [conf/token]}", Refused("not an ExecCredential")),
    ("exec: {$EXEC, command: 'false'}", Refused("exit status: 1")),
    ("exec: {$EXEC, command: no-such-plugin, installHint: Ask Bob.}", Refused("not installed. Ask Bob.")),
    ("exec: {$EXEC, interactiveMode: Always, command: ./plugin}", Refused("not a terminal")),
];

const PLUGIN: &str = r#"#!/bin/sh
echo "$KUBERNETES_EXEC_INFO" | tr -d '\n' >>info && echo >>info
printf '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "%s"}}' "$#.$1.$3.$WORD-token"
"#;

/// Writes the files that the cases name. Returns a function from a cluster's and a user's keys to a kubeconfig.
fn prepare(judge: &Judge) -> impl Fn(&str, &str) -> String + use<> {
    let (server, user) = (judge.fake.server.clone(), judge.fake.clients.user("alice", &[]));
    let credential = |version: &str, status: Value| {
        let api_version = format!("client.authentication.k8s.io/{version}");
        json!({"apiVersion": api_version, "kind": "ExecCredential", "status": status})
    };
    let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let both =
        json!({"token": "both-token", "clientCertificateData": user.certificate, "clientKeyData": user.key});
    for (name, content) in [
        ("ca.crt", server.ca.clone()),
        (
            "bundle.crt",
            format!("# Ours\n{damaged}{}{}", Ca::new("other").pem, server.ca.replace('\n', "\r\n")),
        ),
        ("user.crt", user.certificate.clone()),
        ("user.key", user.key.clone()),
        ("both.pem", format!("Bag Attributes\n{}{}", user.key, user.certificate)),
        ("token", "file-token\n".into()),
        ("plugin", PLUGIN.into()),
        ("both.json", credential("v1", both).to_string()),
        ("beta.json", credential("v1beta1", json!({"token": "beta-token"})).to_string()),
        ("empty.json", credential("v1", json!({"token": ""})).to_string()),
        ("keyless.json", credential("v1", json!({"clientCertificateData": user.certificate})).to_string()),
        (
            "credential.yaml",
            serde_saphyr::to_string(&credential("v1", json!({"token": "yaml-token"}))).unwrap(),
        ),
    ] {
        judge.setup.write(&format!("conf/{name}"), content);
    }
    std::fs::set_permissions(judge.setup.path("conf/plugin"), PermissionsExt::from_mode(0o755)).unwrap();
    move |cluster_keys, user_keys| {
        let ca = STANDARD.encode(&server.ca);
        FILE.replace("$CLUSTER", cluster_keys)
            .replace("$USER", user_keys)
            .replace("$EXEC", EXEC)
            .replace("$SERVER", &server.url())
            .replace("$CA", &ca)
            .replace("$WRAPPED_CA", &format!("{}\\n{}\\n", &ca[..76], &ca[76..]))
            .replace("$CERTIFICATE", &STANDARD.encode(&user.certificate))
            .replace("$KEY", &STANDARD.encode(&user.key))
    }
}

pub async fn keys_mean_what_they_mean_to_kubectl() {
    let mut judge = Judge::new().await;
    let kubeconfig = prepare(&judge);
    for (keys, verdict) in CLUSTERS {
        judge.compare(keys, kubeconfig(keys, USER), *verdict).await;
    }
    for (keys, verdict) in USERS {
        judge.compare(keys, kubeconfig(CLUSTER, keys), *verdict).await;
    }
    judge.setup.write("system.crt", &judge.fake.server.ca);
    for (keys, verdict) in [
        ("certificate-authority-data: ''", Accepted),
        ("certificate-authority: user.crt", Refused("unknown issuer")),
    ] {
        judge.compare(&format!("with a system CA: {keys}"), kubeconfig(keys, USER), verdict).await;
    }
    // kubectl is no judge of this: 1.34 falls back to the system's CAs, and 1.37 does not.
    judge.setup.write("conf/empty", "");
    judge.setup.write("conf/kubeconfig", kubeconfig("certificate-authority: empty", USER));
    assert_has(&judge.setup.run("check --config proxy.json").await.failed(), "holds no certificate");
    judge.finish();
}

pub async fn files_load_as_in_kubectl() {
    let mut judge = Judge::new().await;
    let file = prepare(&judge)(CLUSTER, USER);
    let as_json = serde_saphyr::from_str::<Value>(&file).unwrap().to_string();
    let utf16 = format!("\u{feff}{file}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    judge.compare("UTF-16, as PowerShell writes", utf16, Accepted).await;
    for (case, text) in [
        ("kind twice", format!("{file}kind: Config\n")),
        ("two files joined", file.replace("inline-token", "earlier-token") + &file),
        ("two documents", format!("---\n{file}---\n{}", file.replace("inline-token", "later-token"))),
        ("no kind or version", file.replace("apiVersion: v1\nkind: Config\n", "")),
        ("empty sections", format!("{file}preferences: {{}}\nextensions: []\n")),
        ("unused entries", format!("{file}- name: empty\n- name: none\n  user: null\n- user: {{}}\n")),
        ("a context without a cluster", file.replace("contexts:\n", "contexts:\n- {name: d, context: {}}\n")),
        ("a byte order mark and CRLF", format!("\u{feff}{}", file.replace('\n', "\r\n"))),
        ("many comments", "# comment\n".repeat(2000) + &file),
        ("a merge key", format!("base: &base {{{USER}}}\n{}", file.replace(USER, "<<: *base, as: bob"))),
        ("JSON with tabs", as_json.replace(",\"", ",\n\t\"")),
    ] {
        judge.compare(case, text, Accepted).await;
    }
    judge
        .compare(
            "another context",
            file.replace("current-context: c", "current-context: d"),
            Refused("no context"),
        )
        .await;

    let proxied = file.replace("{server:", &format!("{{proxy-url: '{}', server:", judge.fake.server.url()));
    judge.setup.write("conf/kubeconfig", proxied);
    assert_has(&judge.setup.run("check --config proxy.json").await.failed(), "proxy-url is not supported");
    judge.finish();
}

pub async fn plugins_run_as_in_kubectl() {
    let mut judge = Judge::new().await;
    let kubeconfig = prepare(&judge);
    for (keys, verdict) in PLUGINS {
        judge.compare(keys, kubeconfig(CLUSTER, keys), *verdict).await;
    }

    let extension = "{name: client.authentication.k8s.io/exec, extension: {audience: a, empty: ''}}";
    let cluster =
        format!("certificate-authority: ca.crt, disable-compression: true, extensions: [{extension}]");
    for provides in [false, true] {
        let user = format!("exec: {{$EXEC, command: ./plugin, provideClusterInfo: {provides}}}");
        judge.setup.write("info", "");
        judge.compare(&user, kubeconfig(&cluster, &user), Accepted).await;
        let info = judge.setup.read("info");
        let info: Vec<Value> = info.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(info.len() == 2 && info[0] == info[1], "kubectl's, and then vwproxy's: {info:#?}");
    }
    judge.finish();
}
