//! Details in which a response through the proxy has to be the server's.

use crate::{
    eventually,
    harness::{scene::READ, servers::RBAC, space::CRDS, *},
};

fn warnings(headers: &http::HeaderMap) -> Vec<&str> {
    headers.get_all("warning").iter().map(|warning| warning.to_str().unwrap()).collect()
}

pub async fn a_deprecated_version_warns(mut s: Scene) {
    let (crd, old) = (format!("{CRDS}/widgets.{}", s.group), |url: String| url.replace("/v1/", "/v1beta1/"));
    let mut versions = s.provider.admin.read(&crd).await["spec"]["versions"].take();
    (versions[1]["deprecated"], versions[1]["deprecationWarning"]) = (true.into(), "use \"v1\"".into());
    s.provider.admin.patch(&crd, json!({"spec": {"versions": versions}})).await;
    eventually!(s.provider.admin.get(&old(s.all())).await.headers.contains_key("warning"));
    let real = s.provider.admin.get(&old(s.all())).await.headers;

    for cache in [false, true] {
        s.reconfigure(json!({"cache": cache})).await;
        let objects = [(&s.both, "shown"), (&s.both, "missing"), (&s.hidden, "secret")];
        let gets = objects.map(|(namespace, name)| format!("{}/{name}", s.within(namespace)));
        for url in
            [format!("{}?watch=1", s.all()), s.all(), format!("{}?limit=1", s.all())].into_iter().chain(gets)
        {
            for (url, expected) in [(old(url.clone()), warnings(&real)), (url, Vec::new())] {
                let response = s.via.open("GET", &url, Vec::new()).await.unwrap();
                assert_eq!(warnings(response.headers()), expected, "{url}, cache: {cache}");
            }
        }
    }
    let printed = s.kubectl().await.run(&format!("get widgets.v1beta1.{} -A", s.group)).await;
    assert_has(&printed.stderr, "Warning: use \"v1\"");
}

/// A role in a namespace can allow its own Namespace object.
pub async fn a_namespace_is_in_itself(mut s: Scene) {
    let on = json!({"group": "", "resources": ["namespaces"], "operations": ["DELETE"]});
    let rule =
        json!({"name": "keep", "match": on, "validations": [{"expression": "false", "message": "it stays"}]});
    s.set_policies(json!({"admission": {"rules": [rule]}, "log": {"access": "all"}})).await;
    let allowed = json!({"apiGroups": [""], "resources": ["namespaces"], "verbs": ["delete", "get"]});
    s.consumer.grant("alice", Some(&s.both), allowed).await;
    let delete = async |name: &str| {
        s.via.user("alice").send("DELETE", &format!("/api/v1/namespaces/{name}"), &Value::Null).await
    };
    assert_has(&delete(&s.both).await.status(422), "it stays");
    assert_has(&delete("default").await.status(403), "in the namespace \"default\"");
    let in_both = |line: &str| {
        line.contains("access") && line.contains("namespace") && line.matches(&s.both).count() == 3
    };
    eventually!(s.proxy.process.log().lines().any(in_both));
}

pub async fn an_anonymous_caller_reads_what_rbac_allows(s: Scene) {
    let (anonymous, url) = (s.proxy.client().at(&s.consumer.path), s.within(&s.both));
    let refusal = anonymous.get(&url).await.code;
    assert!([401, 403].contains(&refusal));
    let rules = json!([
        {"apiGroups": [s.group], "resources": ["widgets"], "verbs": READ},
        {"nonResourceURLs": ["/apis", "/apis/*"], "verbs": ["get"]},
    ]);
    let name = scene::unique("anonymous");
    s.consumer
        .admin
        .create(&format!("{RBAC}/clusterroles"), json!({"metadata": {"name": name}, "rules": rules}))
        .await;
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name});
    let binding = json!({"metadata": {"name": name}, "roleRef": role, "subjects": [{"kind": "User", "name": "system:anonymous"}]});
    let bindings = format!("{RBAC}/clusterrolebindings");
    s.consumer.admin.create(&bindings, binding).await;

    eventually!(
        anonymous.get(&url).await.code == 200 && anonymous.get("/apis").await.text().contains(&s.group)
    );
    assert_eq!(anonymous.names(&s.all()).await, ["shown"]);
    anonymous.read(&format!("{url}/shown")).await;
    anonymous.watch(&format!("{url}?watch=1")).await.expect("ADDED shown").await;
    anonymous.get(&format!("{url}/shown/status")).await.status(403);
    s.consumer.admin.delete(&format!("{bindings}/{name}")).await;
}

pub async fn the_servers_own_paths_work_under_a_default_workspace(mut s: Scene) {
    s.set_policies(json!({"defaultWorkspace": s.consumer.path})).await;
    let (via, direct) = (s.via.prefixed("").user("masters"), s.consumer.admin.prefixed("").user("masters"));
    for path in ["/metrics", "/healthz", "/livez", "/readyz", "/version"] {
        assert_eq!([via.get(path).await.code, direct.get(path).await.code], [200, 200], "{path}");
    }
    via.user("bob").get("/metrics").await.status(403);
}

pub async fn field_validation_sees_repeated_keys(mut s: Scene) {
    let group = s.add_claims().await;
    let url = format!("/apis/{group}/v1/namespaces/{}/claims", s.both);
    let rule = json!({"name": "any", "match": {"group": group, "resources": ["claims"]}, "validations": [{"expression": "true"}]});
    s.set_policies(json!({"admission": {"rules": [rule]}})).await;
    let claim = json!({"apiVersion": format!("{group}/v1"), "kind": "Claim", "metadata": {"name": "c"}});
    s.via.create(&url, claim.clone()).await;

    for (method, media_type, spec) in [
        ("PUT", "application/json", r#"{"a":"\\\":","a":2}"#),
        ("PUT", "application/yaml", "{a: 1, a: 2}"),
        ("PATCH", "application/merge-patch+json", r#"{"a":1,"\u0061":2}"#),
        ("PATCH", "application/apply-patch+yaml", "{a: 1, a: 2}"),
        ("PATCH", "application/merge-patch+json", r#"{"a":2,"b":"\":\\"}"#),
    ] {
        for validation in ["Strict", "Warn", "Ignore"] {
            let send = async |client: &Client| {
                let mut claim = claim.clone();
                claim["metadata"]["resourceVersion"] =
                    version(&client.read(&format!("{url}/c")).await).into();
                claim["spec"] = "SPEC".into();
                let target = format!("{url}/c?fieldManager=m&force=true&fieldValidation={validation}");
                let target =
                    if media_type.contains("apply") { target } else { target.replace("&force=true", "") };
                let body = claim.to_string().replace("\"SPEC\"", spec).into_bytes();
                let reply =
                    client.with("content-type", media_type).try_send(method, &target, body).await.unwrap();
                (reply.code, warnings(&reply.headers).join("\n"), reply.json()["spec"]["a"].take())
            };
            let real = send(&s.consumer.admin).await;
            assert_eq!(send(&s.via).await, real, "{media_type} {spec} {validation}");
            assert_eq!(
                real.0 != 200,
                validation == "Strict" && !spec.contains("\"b\""),
                "{media_type} {spec}"
            );
        }
    }
}
