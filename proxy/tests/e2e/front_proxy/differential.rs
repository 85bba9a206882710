//! The real kcp-front-proxy and vwproxy, with the same flags, before the same two shards. Every caller asks every path
//! who it is, and the answers must be equal, apart from the differences that `docs/front-proxy.md` lists.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;

use super::{
    callers::{self, Caller, Issued, TOKEN_FILE},
    differences::{Answer, Case, Flags, without},
    installation::{Installation, Installer, Program, Running, is_recent_kcp},
    tenants::{self, echo_server, make_unavailable, mount, open_workspace, service_account},
};
use crate::{
    eventually,
    harness::{
        client::WHOAMI,
        fake::Fake,
        oidc::Issuer,
        pki::Ca,
        process::{free_port, repository},
        proxy::Kubectl,
        shards::{self, SECOND_SHARD, Sharded},
        space::Space,
        *,
    },
};

struct World {
    shards: Sharded,
    issuer: Issuer,
    issued: Issued,
    webhook: Fake,
    /// The backend of mappings and mounts.
    echo: Fake,
    /// The requests to compare, by name.
    paths: Vec<(&'static str, String)>,
    /// Servers that only have to keep running.
    _others: (Issuer, Fake),
}

#[derive(Default)]
struct Findings {
    /// How many answers were equal, by status code.
    equal: BTreeMap<u16, usize>,
    deliberate: BTreeMap<&'static str, usize>,
    unexplained: Vec<String>,
}

pub async fn every_caller_gets_the_same_answer() {
    let gates = is_recent_kcp().then_some("--feature-gates=WorkspaceAuthentication=true");
    let (shards, mut processes, _dir) = shards::start(gates.as_slice()).await;
    let (world, mut findings) = (World::build(shards).await, Findings::default());
    for flags in [
        Flags::OperatorByDefault,
        Flags::OperatorWithGroupLists,
        Flags::ChartWithOidc,
        Flags::ChartWithAuthenticationConfig,
    ] {
        let installation = world.install(flags);
        let fronts = world.start_both(flags, &installation).await;
        world.compare(flags, &installation, &fronts, &mut findings).await;
    }

    let (flags, installation) =
        (Flags::OperatorWithEveryMethod, world.install(Flags::OperatorWithEveryMethod));
    let fronts = world.start_both(flags, &installation).await;
    world.compare(flags, &installation, &fronts, &mut findings).await;
    world.compare_kubectl(&installation, &fronts).await;
    compare_cors(&fronts).await;

    // Faults: the second shard dies, and a new start meets an issuer and a webhook that fail.
    processes[1].kill();
    let far = world.paths.iter().find(|(name, _)| *name == "path on the second shard").unwrap();
    let caller = |name| {
        callers::all(&installation, &world.issuer, &world.issued)
            .into_iter()
            .find(|it| it.name == name)
            .unwrap()
    };
    findings.compare(flags, &fronts, &caller("certificate"), &("shard that is down", far.1.clone())).await;
    findings.compare(flags, &fronts, &caller("certificate"), &world.paths[0]).await;
    world.issuer.fake.respond("", 500, json!({}));
    world.webhook.respond("", 500, json!({}));
    let fronts = [installation.start(Program::Kcp).await, installation.start(Program::Vwproxy).await];
    eventually!(ask(&fronts[0], &caller("certificate"), &world.paths[0].1).await.code == 201);
    for name in ["ID token", "webhook token", "file token", "service account on root"] {
        findings
            .compare(
                flags,
                &fronts,
                &caller(name),
                &("issuer and webhook that are down", world.paths[0].1.clone()),
            )
            .await;
    }

    println!(
        "front proxy: equal answers by code: {:?}; deliberate differences: {:?}",
        findings.equal, findings.deliberate
    );
    assert!(
        findings.unexplained.is_empty(),
        "{} differences:\n{}",
        findings.unexplained.len(),
        findings.unexplained.join("\n")
    );
    assert!(
        [200, 201, 401, 403].iter().all(|code| findings.equal.get(code) > Some(&20)),
        "too little was compared"
    );
    let manual = std::fs::read_to_string(repository().join("docs/front-proxy.md")).unwrap();
    findings
        .deliberate
        .keys()
        .for_each(|heading| assert!(manual.contains(&format!("| {heading} |")), "the docs lack {heading:?}"));
}

async fn ask(front: &Running, caller: &Caller, path: &str) -> Answer {
    // On HTTP/2, kcp-front-proxy closes the connection with its 401, which a client can see first.
    let client = caller.at(front.client().http1());
    let (method, body) = if path.ends_with(WHOAMI) { ("POST", "{}") } else { ("GET", "") };
    let Ok(reply) = client.with("content-type", "application/json").try_send(method, path, body.into()).await
    else {
        return Answer { code: 0, user: Value::Null };
    };
    let user = serde_json::from_slice::<Value>(&reply.body).map(|body| body["status"]["userInfo"].clone());
    Answer { code: reply.code, user: user.unwrap_or_default() }
}

impl Findings {
    async fn compare(
        &mut self,
        flags: Flags,
        fronts: &[Running; 2],
        caller: &Caller,
        (name, path): &(&str, String),
    ) {
        let (theirs, ours) = tokio::join!(ask(&fronts[0], caller, path), ask(&fronts[1], caller, path));
        if theirs == ours {
            return *self.equal.entry(ours.code).or_default() += 1;
        }
        let honest = caller.without_forged_headers();
        let ignores_forgery =
            honest.headers != caller.headers && ask(&fronts[1], &honest, path).await == ours;
        let case = Case { flags, caller, path: name, theirs: &theirs, ours: &ours, ignores_forgery };
        match case.deliberate() {
            Some(heading) => *self.deliberate.entry(heading).or_default() += 1,
            None => self.unexplained.push(format!(
                "{flags:?} | {} | {name} | kcp: {} {} | vwproxy: {} {}",
                caller.name, theirs.code, theirs.user, ours.code, ours.user
            )),
        }
    }
}

impl World {
    async fn build(shards: Sharded) -> Self {
        let (issuer, own_issuer, ca) = (Issuer::start().await, Issuer::start().await, Ca::new("backends"));
        let (echo, unknown_host) =
            (echo_server(&shards.relays, &ca).await, echo_server(&shards.relays, &ca).await);
        let kind = if is_recent_kcp() {
            tenants::type_with_issuer(&shards, &own_issuer).await
        } else {
            "universal".into()
        };
        let (near, far, own) = tokio::join!(
            open_workspace(&shards, "root", "universal"),
            open_workspace(&shards, SECOND_SHARD, "universal"),
            open_workspace(&shards, "root", &kind),
        );
        let issued = Issued {
            service_accounts: [service_account(&near, "robot").await, service_account(&far, "robot").await],
            workspace_user: own_issuer.sign(json!({"groups": ["locals", "system:masters"]})),
        };
        near.export(&[]).await;
        near.bind(&near).await;

        let in_workspace = |name, workspace: &str| (name, format!("/clusters/{workspace}{WHOAMI}"));
        let mut paths = vec![
            in_workspace("root", "root"),
            in_workspace("path on the root shard", &near.path),
            in_workspace("path on the second shard", &far.path),
            in_workspace("name on the second shard", &far.name),
            in_workspace("workspace with an issuer", &own.path),
            in_workspace("unknown path", "root:nowhere"),
            in_workspace("unknown name", "0123456789abcdef"),
            in_workspace("malformed path", "root::Bad"),
            in_workspace("system cluster", "system:admin"),
            ("no workspace", WHOAMI.into()),
            ("wildcard", "/clusters/*/api/v1/configmaps".into()),
            ("list", format!("/clusters/{}/api/v1/configmaps?limit=1", near.path)),
            ("secrets", format!("/clusters/{}/api/v1/secrets", near.path)),
            (
                "export's consumers",
                format!(
                    "/services/apiexport/{}/catalog/clusters/*/apis/apis.kcp.io/v1alpha1/apibindings",
                    near.name
                ),
            ),
            ("service of an unknown cluster", "/services/echo/clusters/root:nowhere/api".into()),
            ("mapped service", format!("/services/echo/clusters/{}/api?a=%20b", own.path)),
            ("mapping with other headers", "/services/echo/renamed/x".into()),
            ("mapping with a prefix", "/tools/x".into()),
            ("part of a mapped segment", "/toolset".into()),
            ("backend that is down", "/services/down/x".into()),
        ];
        paths.extend(
            ["/version", "/readyz", "/livez", "/healthz", "/metrics"].map(|path| (path, path.into())),
        );
        if is_recent_kcp() {
            let broken = Space::on(&shards.front, "root", &near.path, "broken", "universal").await;
            make_unavailable(&near, "broken").await;
            paths.push(in_workspace("unavailable workspace", &broken.path));
            for (name, url) in [
                ("mount of a service", "https://anywhere.invalid/services/echo/edge".into()),
                ("mount of a workspace", format!("{}/clusters/{}", shards.second.url(), far.name)),
                ("mount of a mapped host", format!("{}/clusters/edge/", echo.server.url())),
                ("mount of an unknown host", format!("{}/clusters/edge", unknown_host.server.url())),
                ("mount of an unmapped path", format!("{}/elsewhere", echo.server.url())),
                ("mount that is unavailable", format!("{}/clusters/edge", echo.server.url())),
            ] {
                paths.push(in_workspace(name, &mount(&far, &name.replace(' ', "-"), &url).await));
            }
            make_unavailable(&far, "mount-that-is-unavailable").await;
        }
        Self {
            shards,
            issuer,
            issued,
            webhook: tenants::webhook().await,
            echo,
            paths,
            _others: (own_issuer, unknown_host),
        }
    }

    fn install(&self, flags: Flags) -> Installation<'_> {
        let mut it = Installation::new(
            if flags.is_chart() { Installer::Chart } else { Installer::Operator },
            &self.shards,
            is_recent_kcp(),
        );
        let (echo, issuer) = (self.echo.server.url(), &self.issuer.fake.server);
        it.map("/services/echo", &echo);
        it.map("/tools/", &format!("{echo}/prefix"));
        it.map("/services/down/", &format!("https://127.0.0.1:{}", free_port()));
        let renamed = json!({"user_header": "X-Caller", "group_header": "X-Caller-Group", "extra_header_prefix": "X-Caller-Extra-"});
        json_patch::merge(it.map("/services/echo/renamed", &echo), &renamed);
        it.trust_in_mappings(&self.echo.server.ca);
        match flags {
            Flags::OperatorByDefault => {}
            Flags::OperatorWithEveryMethod => {
                it.add_token_file(TOKEN_FILE);
                it.add_service_accounts();
                it.add_oidc(&self.issuer);
                it.add(&[
                    "--oidc-required-claim=hd=example.com",
                    r"--cors-allowed-origins=^https://ui\.example\.com$,//localhost:",
                ]);
                if is_recent_kcp() {
                    it.add_webhook(&self.webhook.server);
                    it.add(&["--feature-gates=WorkspaceAuthentication=true"]);
                }
            }
            Flags::OperatorWithGroupLists => {
                it.add_token_file(TOKEN_FILE);
                it.add_oidc(&self.issuer);
                it.add(&[
                    r#"--authentication-drop-groups="staff""#,
                    "--authentication-pass-on-groups=st*,team,system:*",
                    "-v=2",
                ]);
            }
            Flags::ChartWithOidc => {
                it.add_token_file(TOKEN_FILE);
                it.add_oidc(&self.issuer);
            }
            Flags::ChartWithAuthenticationConfig => {
                let jwt = json!({
                    "issuer": {"url": issuer.url(), "audiences": ["kcp"], "certificateAuthority": issuer.ca},
                    "claimValidationRules": [{"expression": "claims.hd.endsWith('.com')", "message": "another domain"}],
                    "claimMappings": {
                        "username": {"expression": "claims.sub + '@' + claims.hd"},
                        "groups": {"claim": "groups", "prefix": "oidc:"},
                        "extra": [{"key": "example.com/domain", "valueExpression": "claims.hd"}],
                    },
                    "userValidationRules": [{"expression": "!('oidc:staff' in user.groups)", "message": "no staff"}],
                });
                let file = json!({"apiVersion": "apiserver.config.k8s.io/v1beta1", "kind": "AuthenticationConfiguration", "jwt": [jwt]});
                it.add_file(
                    "--authentication-config",
                    "/etc/kcp/authentication/config.yaml",
                    &file.to_string(),
                );
            }
        }
        it
    }

    /// kcp-front-proxy is ready before it has its index and its issuers' keys, so this waits for those too.
    async fn start_both(&self, flags: Flags, installation: &Installation<'_>) -> [Running; 2] {
        let fronts = tokio::join!(installation.start(Program::Kcp), installation.start(Program::Vwproxy));
        let callers = callers::all(installation, &self.issuer, &self.issued);
        let mut needed = vec![("certificate", "path on the root shard")];
        needed.extend((flags != Flags::OperatorByDefault).then_some(("ID token", "root")));
        needed.extend((!flags.is_chart()).then_some(("certificate", "path on the second shard")));
        needed.extend(
            (flags == Flags::OperatorWithEveryMethod && is_recent_kcp())
                .then_some(("workspace's own user", "workspace with an issuer")),
        );
        for (caller, path) in needed {
            let caller = callers.iter().find(|it| it.name == caller).unwrap();
            let (_, path) = self.paths.iter().find(|(name, _)| *name == path).unwrap();
            for front in [&fronts.0, &fronts.1] {
                eventually!(ask(front, caller, path).await.code == 201);
            }
        }
        fronts.into()
    }

    async fn compare(
        &self,
        flags: Flags,
        installation: &Installation<'_>,
        fronts: &[Running; 2],
        findings: &mut Findings,
    ) {
        for caller in callers::all(installation, &self.issuer, &self.issued) {
            for path in &self.paths {
                findings.compare(flags, fronts, &caller, path).await;
            }
        }
    }

    /// Compares what the real kubectl prints, for each caller that a kubeconfig can express.
    async fn compare_kubectl(&self, installation: &Installation<'_>, fronts: &[Running; 2]) {
        let mut users = BTreeSet::new();
        for caller in callers::all(installation, &self.issuer, &self.issued) {
            let user = match (&caller.certificate, &caller.headers[..]) {
                (Some(pair), []) => {
                    pair.write(installation.path("caller"));
                    json!({"client-certificate": "caller.crt", "client-key": "caller.key"})
                }
                (None, [("authorization", value)]) if value.starts_with("Bearer ") => {
                    json!({"token": value[7..]})
                }
                _ => continue,
            };
            let printed = fronts.iter().map(async |front| {
                let path = installation.path(&format!("kubeconfig-{}", front.server.port));
                std::fs::write(&path, front.server.kubeconfig("/clusters/root", user.clone())).unwrap();
                let output = Kubectl(path).run("auth whoami -o jsonpath={.status.userInfo}").await;
                let user: Value = serde_json::from_str(&output.stdout).unwrap_or(json!({}));
                (output.code, without(&user, &[]))
            });
            let printed = join_all(printed).await;
            assert_eq!(printed[0], printed[1], "{}", caller.name);
            users.extend(printed[0].1["username"].as_str().map(str::to_owned));
        }
        assert!(["alice", "fiona", "oidc:carol"].iter().all(|name| users.contains(*name)), "{users:?}");
    }
}

/// Compares what a browser would read of each response.
async fn compare_cors(fronts: &[Running; 2]) {
    for (origin, is_allowed) in [
        ("https://ui.example.com", true),
        ("http://localhost:3000", true),
        ("https://ui.example.com.evil.invalid", false),
    ] {
        for (method, token, names) in [
            (
                "OPTIONS",
                "made-up",
                &["allow-origin", "allow-credentials", "allow-methods", "allow-headers"][..],
            ),
            ("GET", "made-up", &["allow-origin", "allow-credentials", "expose-headers"]),
            ("GET", "file-token", &["allow-origin", "allow-credentials", "expose-headers"]),
        ] {
            let answers = fronts.iter().map(async |front| {
                let reply = front
                    .client()
                    .http1()
                    .token(token)
                    .with("origin", origin)
                    .send(method, "/clusters/root/api", &Value::Null)
                    .await;
                let value = |name| {
                    Some(
                        reply
                            .headers
                            .get(format!("access-control-{name}"))?
                            .to_str()
                            .unwrap()
                            .to_lowercase()
                            .replace(' ', ""),
                    )
                };
                (reply.code, names.iter().map(value).collect::<Vec<_>>())
            });
            let answers = join_all(answers).await;
            assert_eq!(answers[0], answers[1], "{method} from {origin}");
            assert_eq!(answers[1].1[0].as_deref(), is_allowed.then_some(origin));
        }
    }
}
