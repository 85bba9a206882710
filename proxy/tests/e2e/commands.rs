//! `check`, `kubeconfig`, `schema`, and how `serve` starts.

use crate::{
    eventually,
    harness::{
        fake::{Fake, WIDGETS},
        process::repository,
        proxy::Setup,
        space::Space,
        *,
    },
};

pub async fn check_names_what_is_missing(mut s: Scene) {
    let check = async |s: &Scene| s.proxy.setup.run("check --config proxy.json").await;
    assert_has(
        &check(&s).await.ok(),
        &format!("ok: replica widgets: widgets.{} from {}, in 1 workspace", s.group, s.provider.path),
    );

    Space::workspace(&s.consumer.path, "child").await;
    let replica = &mut s.proxy.setup.config["replicas"][0];
    replica["consumers"]["paths"] =
        json!([s.consumer.path, format!("{}:**", s.consumer.path), "root:tenatns:*"]);
    let report = s.proxy.setup.run("check --config proxy.json --mode sidecar").await.ok();
    assert_has(&report, "in 2 workspaces");
    assert_has(&report, "consumers.paths[2]: no workspace was found that matches root:tenatns:*");
    assert_lacks(&report, "paths[1]");

    s.reconfigure(json!({"group": "exmaple.io"})).await;
    let report = check(&s).await.failed();
    assert_has(&report, "replicas[0].resource: its source does not serve widgets.exmaple.io");
    assert_lacks(&report, "lacks the RBAC rule");
    eventually!(s.proxy.process.log().contains("WARN replica \"widgets\": its source does not serve"));
    s.reconfigure(json!({"group": "", "resource": "secrets", "labelSelector": "a", "shadow": true})).await;
    let report = check(&s).await.failed();
    assert_has(&report, "error: proxy.json:");
    assert_has(
        &report,
        r#"lacks the RBAC rule {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}"#,
    );
    assert_has(
        &s.via.get("/api/v1/secrets").await.status(503),
        "vwproxy needs get, list and watch on secrets",
    );

    s.via.get("/api/v1/secrets").await.status(503);
    assert_eq!(
        condition(&s.proxy.status().await["replicas"][0], "SourceReachable"),
        "False SourceUnavailable"
    );
    assert_eq!(s.proxy.process.log().matches("cannot read its source").count(), 1, "a fault is logged once");

    let kcp = servers::kcp().await;
    s.proxy.setup.write("kcp", kcp.kubeconfig("", json!({"token": "vwproxy-token"})));
    assert_has(
        &s.proxy.setup.run("check --config proxy.json --mode sidecar").await.failed(),
        "set defaultWorkspace",
    );
    for (token, expected) in [
        ("alice-token", "{nonResourceURLs: [/], verbs: [access]}"),
        ("wrong", "does not accept these credentials"),
    ] {
        s.proxy.setup.write("kcp", kcp.kubeconfig("", json!({"token": token})));
        assert_has(&check(&s).await.failed(), expected);
    }
    s.proxy.setup.run("check --config proxy.json --offline").await.ok();
}

/// Compares `check` with `config/rbac.yaml`: for a user with little more than workspace access, it reports each rule.
pub async fn check_names_each_missing_rule(mut s: Scene) {
    // Everyone may read root's Workspace objects.
    let child = Space::workspace(&s.consumer.path, "child").await;
    for space in [&s.provider, &s.consumer, &child] {
        space.grant("bob", None, json!({"apiGroups": [""], "resources": ["events"], "verbs": ["get"]})).await;
    }
    let setup = &mut s.proxy.setup;
    setup.write("kcp", s.upstreams.kcp.kubeconfig("", json!({"token": "bob-token"})));
    let replicas = &mut setup.config["replicas"];
    replicas[0]["consumers"] = json!({"paths": [child.path], "types": ["root:universal"]});
    let bound = json!({"paths": ["root", "root:none:*"], "boundTo": {"workspace": s.provider.path, "export": "catalog"}});
    let source = json!({"endpointSlice": {"workspace": s.provider.path, "name": "plans"}});
    replicas.as_array_mut().unwrap().push(
        json!({"name": "plans", "group": "g.io", "resource": "plans", "source": source, "consumers": bound}),
    );
    let report = setup.run("check --config proxy.json").await.failed();

    let shipped = std::fs::read_to_string(repository().join("config/rbac.yaml")).unwrap();
    let mut rules =
        serde_saphyr::from_multiple::<Value>(&shipped).unwrap()[0]["rules"].as_array().unwrap()[1..].to_vec();
    rules.push(json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": ["get", "list", "watch"]}));
    rules.push(json!({"apiGroups": ["apis.kcp.io"], "resources": ["apiexports/content"], "verbs": ["get", "list", "watch"]}));
    for rule in rules {
        let [resources, verbs] = ["resources", "verbs"]
            .map(|key| rule[key].as_array().unwrap().iter().filter_map(Value::as_str).collect::<Vec<_>>());
        for resource in resources {
            let start = format!(
                "the RBAC rule {{apiGroups: [{}], resources: [{resource}], verbs: [",
                rule["apiGroups"][0]
            );
            let named: String =
                report.split(&start).skip(1).filter_map(|rest| rest.split(']').next()).collect();
            assert!(
                verbs.iter().all(|verb| named.contains(verb)),
                "{resource} {verbs:?} is not in:\n{report}"
            );
        }
    }
}

pub async fn route_explains_a_request() {
    let setup = Setup::new(json!({}));
    let sample = std::fs::read_to_string(repository().join("config/gateway.yaml")).unwrap();
    setup.write("gateway.yaml", sample.replace("merge: true", "merge: true\n    namespaces: [shop]"));
    setup.write("kcp.kubeconfig", servers::Server { port: 1, ca: String::new() }.kubeconfig("", json!({})));
    let types = "apis/cloud.example.com/v1/instancetypes";
    for (request, expected) in [
        (
            format!("GET https://proxy/clusters/root:tenants:a/{types}?watch=1"),
            vec![
                "watch instancetypes.cloud.example.com",
                "Rule:      gateway.yaml:",
                "replicas[0]: instance-types",
                "root:provider on upstream (127.0.0.1:1), as vwproxy",
                "are hidden",
            ],
        ),
        (format!("post /clusters/root:tenants:a/{types}"), vec!["405 from vwproxy"]),
        (
            format!("GET /clusters/root:tenants:staff/{types}"),
            vec!["Not:       gateway.yaml:", "consumers do not include", "as the caller"],
        ),
        (format!("GET /{types}"), vec!["400 from vwproxy: the request names no workspace"]),
        (
            "GET /clusters/root:tenants:a/api/v1/namespaces/other/configmaps".into(),
            vec!["only requests in the namespace shop", "Answer:    unchanged"],
        ),
        (
            "GET /clusters/root:tenants:a/api/v1/configmaps".into(),
            vec!["its own objects are merged in", "the source's namespace platform-trust"],
        ),
        (
            "GET /clusters/root:x/apis/cloud.example.com/v1/images".into(),
            vec!["bound to the APIExport catalog in root:provider"],
        ),
        ("GET /clusters/*/apis/apis.kcp.io/v1alpha1/apibindings".into(), vec!["kcp.io/path"]),
        ("GET /clusters/root:tenants:a/apis".into(), vec!["replicas[0]", "replicas[2]", "gains the types"]),
    ] {
        let printed = setup.run(&format!("route --config gateway.yaml {request}")).await.ok();
        expected.into_iter().for_each(|part| assert_has(&printed, part));
    }
    assert_has(&setup.run("route --config gateway.yaml LIST /api").await.failed(), "use GET");
    assert_has(&setup.run("route --config gateway.yaml GET clusters").await.failed(), "is not a URL");
}

pub async fn completions_work_in_bash() {
    let setup = Setup::new(json!({}));
    let script = setup.run("completions bash").await.ok();
    let mut bash = std::process::Command::new("bash");
    bash.arg("-c").arg(script + "COMP_WORDS=(vwproxy check --off); COMP_CWORD=2; _vwproxy vwproxy --off check; echo ${COMPREPLY[*]}");
    assert_eq!(process::run(bash).await.ok(), "--offline\n");
    for shell in ["zsh", "fish"] {
        assert_has(&setup.run(&format!("completions {shell}")).await.ok(), "offline");
    }
}

pub async fn a_kubeconfig_alone_is_enough() {
    let setup = Setup::new(json!({}));
    setup.write("kcp", servers::kcp().await.kubeconfig("/clusters/root", json!({"token": "admin-token"})));
    let flags = format!("--kubeconfig kcp --context c --listen 127.0.0.1:{} --mode sidecar", setup.port);
    let proxy = setup.start_with(&format!("serve {flags}")).await;
    let printed = proxy.setup.run(&format!("kubeconfig {flags} --workspace root")).await.ok();
    assert_eq!(printed, proxy.setup.read(".vwproxy/kubeconfig"));
    let kubectl = proxy::Kubectl(proxy.setup.path(".vwproxy/kubeconfig"));
    assert_has(&kubectl.ok("get apibindings -o yaml").await, "kcp.io/path: root\n");
}

pub async fn errors_exit_with_1() {
    let setup = Setup::new(json!({"upstream": {"kubeconfig": "kcp"}}));
    setup.write("bad.yaml", "mode: gatway\nupstream:\n  kubeconfig: none\nreplica: []\n");
    for command in ["check", "serve"] {
        let report = setup.run(&format!("{command} --config bad.yaml")).await.failed();
        let lines: Vec<&str> = report.lines().collect();
        assert_eq!(lines.len(), 3, "{report}");
        assert_eq!(lines[0], r#"bad.yaml:1:7: mode: unknown value "gatway"; did you mean "gateway"?"#);
        assert_has(lines[1], "bad.yaml:3:15: upstream.kubeconfig: cannot read none");
        assert_eq!(lines[2], r#"bad.yaml:4:1: unknown key "replica"; did you mean "replicas"?"#);
    }
    assert_has(&setup.run("check --config absent.yaml").await.failed(), "cannot read absent.yaml");

    for (admin, expected) in
        [(format!("127.0.0.1:{}", setup.admin), "is vwproxy running"), ("https://x".into(), "is not a URL")]
    {
        assert_has(&setup.run(&format!("status --admin {admin}")).await.failed(), expected);
    }

    let server = Fake::start("h2").await.server;
    let with_user = |user| server.kubeconfig("", user);
    for (kubeconfig, flags, expected) in [
        ("users: [{name: u, user: {token: hunter2, as: [}}]".to_owned(), "", "is not a kubeconfig"),
        ("users: hunter2".to_owned(), "", "is not a kubeconfig"),
        (with_user(json!({"token": "hunter2\n"})), "", "line break"),
        (with_user(json!({"exec": {"command": "echo", "args": ["hunter2"]}})), "", "plugin failed"),
        (with_user(json!({})).replace("https", "http"), "", "https://"),
        (with_user(json!({})), "--context other", "has no context \"other\""),
        (with_user(json!({})), "--listen nowhere", "--listen: \"nowhere\" is not"),
        (with_user(json!({})), "--mode sidecar --listen 0.0.0.0:1", "loopback only"),
    ] {
        setup.write("kcp", kubeconfig);
        let report = setup.run(&format!("check --config proxy.json {flags}")).await.failed();
        assert_has(&report, expected);
        assert_lacks(&report, "hunter2");
    }
    let _taken = std::net::TcpListener::bind(("127.0.0.1", setup.port)).unwrap();
    assert_has(&setup.run("serve --config proxy.json").await.failed(), "cannot listen on");
    for (flags, expected) in [
        ("--workspace Root", "is not a path"),
        ("--workspace consumer", "as in root:consumer"),
        ("--workspace root --server x:1", "is not a URL"),
        ("--workspace root --from kcp", "has no token"),
    ] {
        assert_has(&setup.run(&format!("kubeconfig --config proxy.json {flags}")).await.failed(), expected);
    }
}

pub async fn shipped_files_are_current() {
    let setup = Setup::new(json!({}));
    let config = repository().join("config");
    let shipped = std::fs::read_to_string(config.join("schema.json")).unwrap();
    assert!(setup.run("schema").await.ok() == shipped, "run: cargo run -- schema > config/schema.json");
    let shipped = std::fs::read_to_string(config.join("shares/export.yaml")).unwrap();
    assert!(
        setup.run("schema --shares").await.ok() == shipped,
        "run: cargo run -- schema --shares > config/shares/export.yaml"
    );
    for sample in ["gateway.yaml", "sidecar.yaml"] {
        setup.write(sample, std::fs::read(config.join(sample)).unwrap());
        setup.run(&format!("check --offline --config {sample}")).await.ok();
    }
}

pub async fn state_is_kept_and_own_pairs_are_used() {
    let (_fake, mut proxy, via) = Fake::scene(json!({})).await;
    let files =
        |proxy: &Proxy| ["ca.crt", "tls.crt"].map(|name| proxy.setup.read(&format!(".vwproxy/{name}")));
    let first = files(&proxy);
    proxy.restart().await;
    assert_eq!(files(&proxy), first);
    // A new host gets a new certificate, which clients of the old CA accept.
    proxy.setup.config["listen"]["hosts"] = json!(["proxy.example.com"]);
    proxy.restart().await;
    assert!(files(&proxy)[0] == first[0] && files(&proxy)[1] != first[1]);
    via.read(WIDGETS).await;
    eventually!(proxy.admin("/readyz").await.0 == 200);
    let printed =
        proxy.setup.run(&format!("status --admin 127.0.0.1:{} -o json", proxy.setup.admin)).await.ok();
    assert_eq!(
        serde_json::from_str::<Value>(&printed).unwrap()["replicas"],
        proxy.status().await["replicas"]
    );
    assert_has(&proxy.admin("/metrics").await.1, r#"vwproxy_requests_total{route="replica",code="200"} 1"#);

    let pair = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    proxy.setup.write("both.pem", pair.cert.pem() + &pair.signing_key.serialize_pem());
    proxy.setup.config["listen"]["hosts"].take();
    proxy.setup.config["listen"]["tls"] = json!({"certFile": "both.pem", "keyFile": ".vwproxy/tls.key"});
    assert_has(&proxy.setup.run("check --config proxy.json").await.failed(), "not a usable pair");
    proxy.setup.config["listen"]["tls"]["keyFile"] = "both.pem".into();
    proxy.restart().await;
    let kubectl = proxy.kubectl("root:consumer", "alice").await;
    assert_has(&kubectl.ok(&format!("get --raw {WIDGETS}")).await, "resourceVersion");
    let trusted = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, pair.cert.pem());
    assert_has(&std::fs::read_to_string(&kubectl.0).unwrap(), &format!("{trusted}\n"));

    // The kubeconfig uses a name that the certificate has, or says that it has none.
    for (names, expected) in
        [(vec!["localhost".to_owned()], "https://localhost:"), (vec![], "subjectAltName")]
    {
        let pair = rcgen::generate_simple_self_signed(names.clone()).unwrap();
        proxy.setup.write("both.pem", pair.cert.pem() + &pair.signing_key.serialize_pem());
        let printed = async |args: &str| {
            let output = proxy.setup.run(&format!("{args} --config proxy.json")).await;
            output.stdout + &output.stderr
        };
        assert_has(&printed("kubeconfig --workspace root:consumer").await, expected);
        assert_eq!(printed("check").await.contains("subjectAltName"), names.is_empty());
    }
}

pub async fn check_finds_what_a_policy_misspells(mut scene: Scene) {
    let (group, here) = (scene.group.clone(), scene.here());
    scene.consumer.add_type(&group, "Gadget", "Namespaced").await;
    crate::eventually!(
        scene.consumer.admin.get(&format!("/openapi/v3/apis/{group}/v1")).await.text().contains("Gadget")
    );
    let keys = |secrets: &str, rbac: &str, gadgets: &str, field: &str| {
        let hide = json!([{"group": "", "resources": [secrets]}, {"group": rbac}, {"group": group, "resources": ["widgets"]}]);
        let rule = json!({"name": "r", "match": {"group": group, "resources": [gadgets]}, "workspaces": here, "validations": [{"expression": "true"}]});
        let entry = json!({"claim": {"group": group, "resource": "gadgets"}, "workspaces": here, "choices": {"a": {"name": "a"}}, "fields": {"classRef": field}});
        json!({"apiPolicies": [{"workspaces": here, "hide": hide}], "admission": {"rules": [rule]}, "classes": [entry]})
    };
    scene.set_policies(keys("secrets", "rbac.authorization.k8s.io", "gadgets/status", "spec.classRef")).await;
    let passed = scene.proxy.setup.run("check --config proxy.json").await.ok();
    // The shared kcp's externalURL does not point at the proxy, so ignore that warning.
    passed
        .lines()
        .filter(|line| !line.contains("externalURL"))
        .for_each(|line| assert_lacks(line, "warning"));
    scene.set_policies(keys("secret", "rbac", "gadget", "sepc.classRef")).await;
    let binding = json!({"workspaces": here, "export": {"workspace": scene.provider.path, "name": "catlog"}});
    scene.set_policies(json!({"systemBindings": [binding]})).await;
    let found = scene.proxy.setup.run("check --config proxy.json").await.failed();
    for expected in [
        "serves secret now",
        "serves the group rbac now",
        "serves gadget.",
        "has no sepc.classRef",
        "has no APIExport \"catlog\"",
    ] {
        assert_has(&found, expected);
    }
    assert_lacks(&found, "RBAC");
}
