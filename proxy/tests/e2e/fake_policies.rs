//! Policies against the scripted upstream, which counts lookups and fails them on demand.

use futures_util::{StreamExt, stream::FuturesUnordered};

use crate::{
    eventually,
    harness::{
        fake::{Fake, ScriptedResponse},
        *,
    },
    policies::SLOW,
};

pub async fn the_webhook_port_serves_reviews_and_nothing_else() {
    let fake = Fake::start("h2").await;
    let (mut setup, port) = (fake.setup(json!({})), process::free_port());
    let rule = json!({"name": "no", "match": {"group": "*", "resources": ["*"]}, "validations": [{"expression": "workspace.path != 'root:a'"}]});
    setup.config["admission"] = json!({"rules": [rule], "webhook": {"address": format!("127.0.0.1:{port}")}});
    let proxy = setup.start().await;
    let hook = Client::new(port, &proxy.setup.read(".vwproxy/ca.crt"));
    let review = |cluster: Value| {
        let object = json!({"metadata": {"annotations": {"kcp.io/cluster": cluster}}});
        let request = json!({"uid": "u", "operation": "CREATE", "resource": {"group": "", "resource": "pods"}, "object": object});
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
    };
    fake.respond("/clusters/down", 500, fake::status(500));
    for (cluster, code) in [
        (json!("b"), None),
        (json!("a"), Some(422)),
        (json!("down"), Some(503)),
        (json!("../x"), Some(400)),
        (Value::Null, Some(400)),
    ] {
        let response = hook.send("POST", "/validate", &review(cluster)).await.ok()["response"].take();
        assert_eq!(
            (&response["uid"], &response["allowed"], response["status"]["code"].as_u64()),
            (&json!("u"), &json!(code.is_none()), code)
        );
    }
    for odd in [
        json!([]),
        json!({"request": 1}),
        json!({"apiVersion": "admission.k8s.io/v1beta1", "request": {"uid": "u"}}),
    ] {
        hook.send("POST", "/mutate", &odd).await.status(400);
    }
    hook.get("/validate").await.status(405);
    for path in ["/clusters/root:a/api", "/clusters/root:a/validate"] {
        hook.user("alice").send("POST", path, &review(json!("b"))).await.status(404);
    }
}

pub async fn requests_that_no_policy_matches_cost_no_lookup() {
    let fake = Fake::start("h2").await;
    let (mut setup, typed) = (fake.setup(json!({})), json!({"types": ["root:universal"]}));
    let rule = json!({"name": "r", "match": {"group": "a.io", "resources": ["*"]}, "workspaces": typed, "validations": [{"expression": "false"}]});
    setup.config["admission"] = json!({"rules": [rule], "presets": ["kube-bind"]});
    setup.config["apiPolicies"] =
        json!([{"workspaces": typed, "hide": [{"group": "", "resources": ["secrets"]}]}]);
    setup.config["classes"] = json!([{"claim": {"group": "b.io", "resource": "claims"}, "workspaces": typed, "choices": {"a": {"name": "a"}}}]);
    setup.config["systemBindings"] =
        json!([{"workspaces": typed, "export": {"workspace": "root:provider", "name": "catalog"}}]);
    let proxy = setup.start().await;
    let via = proxy.client().at("root:consumer").user("alice");
    fake.respond("/passes", 200, json!({}));
    let requests = [
        ("GET", "/api/v1/pods/passes"),
        ("PUT", "/api/v1/pods/passes"),
        ("PATCH", "/apis/c.io/v1/things/passes"),
        ("DELETE", "/apis/b.io/v1/claims/passes"),
    ];
    for (method, path) in requests {
        via.try_send(method, path, b"not even JSON".into()).await.unwrap().ok();
    }
    assert_eq!(fake.seen("consumer").len(), requests.len());
    assert!(fake.seen("consumer").iter().all(|seen| seen.body == "not even JSON"));
    // The workspace type cannot be checked, so requests that a restriction might apply to get 503.
    assert_has(
        &via.get("/api/v1/secrets/passes").await.status(503),
        "type of workspace root:consumer cannot be checked",
    );
    via.send("POST", "/apis/a.io/v1/passes", &json!({})).await.status(503);
    assert_eq!(fake.seen("passes").len(), requests.len());
}

pub async fn one_tenants_slow_expressions_hold_up_no_other_tenant() {
    let fake = Fake::start("h2").await;
    let mut setup = fake.setup(json!({}));
    let rule = json!({"name": "slow", "match": {"group": "", "resources": ["pods"]}, "validations": [{"expression": SLOW}]});
    setup.config["admission"] = json!({"rules": [rule]});
    let proxy = setup.start().await;
    fake.on("/pods", |seen| Some(ScriptedResponse::Json(201, serde_json::from_slice(&seen.body).unwrap())));
    let write = async |workspace: &str, items: usize| {
        let pod = json!({"spec": {"items": vec![1; items]}});
        proxy.client().at(workspace).user("alice").send("POST", "/api/v1/pods", &pod).await.code
    };
    // The slow tenant addresses its workspace both by path and by name.
    let mut slow: FuturesUnordered<_> =
        ["root:slow", "slow"].repeat(4).into_iter().map(|at| write(at, 2_000)).collect();
    let quick = async {
        eventually!(fake.seen("/pods").len() == 8);
        write("root:quick", 1).await
    };
    let three_slow_writes = async { slow.by_ref().take(3).collect::<Vec<_>>().await };
    tokio::select! {
        code = quick => assert_eq!(code, 201),
        codes = three_slow_writes => panic!("the quick write waited for {codes:?}"),
    }
}

pub async fn openapi_v2_is_read_once_and_authorized_each_time() {
    let fake = Fake::start("h2").await;
    let paths = json!({"/api/v1/secrets": {}, "/api/v1/configmaps": {}});
    fake.on("/openapi/v2", move |seen| {
        let code = match seen.headers.contains_key("if-none-match") {
            _ if seen.headers["authorization"] != "Bearer alice-token" => 403,
            true => 304,
            false => 200,
        };
        let etag = if seen.target.contains("changed") { "\"2\"" } else { "\"1\"" };
        Some(ScriptedResponse::JsonWith(code, json!({"paths": paths}), "etag", etag))
    });
    let mut setup = fake.setup(json!({}));
    let hide = json!([{"group": "", "resources": ["secrets"]}]);
    setup.config["apiPolicies"] = json!([{"workspaces": {"paths": ["root:*"]}, "hide": hide}]);
    let proxy = setup.start().await;
    let via = proxy.client().at("root:consumer").user("alice");
    let downloads =
        || fake.seen("/openapi/v2").iter().filter(|it| !it.headers.contains_key("if-none-match")).count();
    for _ in 0..3 {
        assert_eq!(via.read("/openapi/v2").await["paths"], json!({"/api/v1/configmaps": {}}));
    }
    assert_eq!(downloads(), 1);
    let etag = via.get("/openapi/v2").await.headers["etag"].to_str().unwrap().to_owned();
    let known = via.with("if-none-match", &etag);
    assert_eq!(
        [known.get("/openapi/v2").await.code, known.user("bob").get("/openapi/v2").await.code],
        [304, 403]
    );
    via.read("/openapi/v2?changed").await;
    via.at("root:other").read("/openapi/v2").await;
    assert_eq!(downloads(), 3, "an ETag counts only in its own workspace");
}
