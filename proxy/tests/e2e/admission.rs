//! CEL rules and presets on real servers, inline and as a webhook.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::{
    eventually,
    harness::{
        client::Reply,
        fake::{Fake, ScriptedResponse},
        policies::{AdmissionMode, causes},
        space::CRDS,
        *,
    },
};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

pub async fn rules_evaluate_every_form_of_write(mut scene: Scene, mode: AdmissionMode) {
    let group = scene.add_claims().await;
    let on = |operations: Value| json!({"group": group, "resources": ["claims"], "operations": operations});
    let rules = json!([{
        "name": "small", "match": {"group": group, "resources": ["claims"]}, "workspaces": scene.here(),
        "matchConditions": [{"name": "not-exempt", "expression": "!request.name.startsWith('exempt')"}],
        "variables": [{"name": "most", "expression": "4 + 4"}],
        "validations": [
            {"expression": "object.spec.cores <= variables.most", "message": "at most 8 cores"},
            {"expression": "quantity(object.spec.?memory.orValue('0')).isLessThan(quantity('1Ti'))"},
        ],
    }, {
        "name": "grow", "match": on(json!(["UPDATE"])),
        "validations": [{"expression": "object.spec.cores >= oldObject.spec.cores", "message": "cores only grow"}],
    }, {
        "name": "odd", "match": on(json!(["CREATE"])), "action": "warn",
        "validations": [{
            "expression": "object.spec.cores % 2 == 0",
            "messageExpression": "'\"odd\" by %s in %s of %s'.format([request.userInfo.username, request.namespace, workspace.path])",
        }],
    }, {
        "name": "keep", "match": on(json!(["DELETE"])),
        "validations": [{"expression": "oldObject.spec.cores != 6", "message": "six stay", "fieldPath": "metadata.name"}],
    }, {
        "name": "elsewhere", "match": on(json!(["CREATE"])), "workspaces": {"paths": [scene.provider.path]},
        "validations": [{"expression": "false"}],
    }]);
    scene.set_policies(json!({"admission": {"rules": rules}})).await;
    let ((kubectl, via), namespace) = (scene.use_admission_mode(mode).await, &scene.both);
    let url = format!("/apis/{group}/v1/namespaces/{namespace}/claims");
    let claim = |name: &str, spec: Value| json!({"apiVersion": format!("{group}/v1"), "kind": "Claim", "metadata": {"name": name, "namespace": namespace}, "spec": spec});
    let file = |name, cores: u8| scene.manifest(claim(name, json!({"cores": cores})));
    let huge = claim("huge", json!({"cores": 10, "memory": "2Ti"}));
    eventually!(via.send("POST", &format!("{url}?dryRun=All"), &huge).await.code == 422);

    let refused = via.send("POST", &url, &huge).await;
    assert_eq!(causes(&refused), ["spec.cores", "spec.memory"]);
    assert_has(&refused.status(422), "spec.memory: failed expression: quantity(");
    assert_has(&via.send("POST", &url, &claim("none", json!({}))).await.status(422), "No such key: cores");
    kubectl.ok(&format!("apply {}", file("a", 2))).await;
    kubectl.ok(&format!("create {}", file("exempt", 10))).await;
    let patch = format!("patch claims.{group} a -n {namespace}");
    for (args, expected) in [
        (
            format!("create {}", file("b", 10)),
            "The Claim \"b\" is invalid: spec.cores: at most 8 cores (rule small)",
        ),
        (format!("apply --server-side {}", file("b", 10)), "at most 8"),
        (format!("apply {}", file("a", 10)), "at most 8"),
        (format!("apply --server-side --force-conflicts {}", file("a", 10)), "at most 8"),
        (format!("apply --dry-run=server {}", file("a", 10)), "at most 8"),
        (format!("replace {}", file("a", 10)), "at most 8"),
        (format!(r#"{patch} --type merge -p {{"spec":{{"cores":0}}}}"#), "cores only grow"),
        (
            format!(r#"{patch} --type json -p [{{"op":"replace","path":"/spec/cores","value":10}}]"#),
            "at most 8",
        ),
    ] {
        assert_has(&kubectl.run(&args).await.failed(), expected);
    }
    assert_eq!(scene.consumer.admin.names(&url).await, ["a", "exempt"]);
    let cores = async || scene.consumer.admin.read(&format!("{url}/a")).await["spec"]["cores"].clone();
    kubectl.ok(&format!("apply --dry-run=server {}", file("a", 4))).await;
    assert_eq!(cores().await, 2);
    kubectl.ok(&format!("apply --server-side --force-conflicts {}", file("a", 4))).await;
    kubectl
        .ok(&format!(r#"{patch} --type json -p [{{"op":"replace","path":"/spec/cores","value":6}}]"#))
        .await;
    assert_eq!(cores().await, 6);
    via.send(
        "PATCH",
        &format!("{url}/a"),
        &json!({"metadata": {"resourceVersion": "2"}, "spec": {"cores": 8}}),
    )
    .await
    .status(409);

    let warned = kubectl.run(&format!("apply --server-side {}", file("odd", 3))).await;
    assert_eq!(
        warned.stderr,
        format!(
            "Warning: spec.cores: \"odd\" by admin in {namespace} of {} (rule odd)\n",
            scene.consumer.path
        )
    );
    assert_eq!(causes(&via.send("DELETE", &format!("{url}/a"), &Value::Null).await), ["metadata.name"]);
    assert_has(&kubectl.run(&format!("delete {}", file("a", 6))).await.failed(), "six stay");
    assert_ne!(
        via.send("DELETE", &format!("{url}?fieldSelector=metadata.name=a"), &Value::Null).await.code,
        200
    );
    kubectl.ok(&format!("delete --dry-run=server {}", file("odd", 3))).await;
    kubectl.ok(&format!("delete {}", file("exempt", 3))).await;
    assert_eq!(scene.consumer.admin.names(&url).await, ["a", "odd"]);
    assert!(scene.proxy.metric("admissions_total{outcome=\"denied\"}").await > 10.0);
}

fn field(number: u8, content: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, u8::try_from(content.len()).ok().filter(|length| *length < 128).unwrap()], content]
        .concat()
}

fn enveloped(kind: &str, message: &[u8]) -> Vec<u8> {
    [b"k8s\0".to_vec(), field(1, &[field(1, b"v1"), field(2, kind.as_bytes())].concat()), field(2, message)]
        .concat()
}

/// Each way to set `data.key` of the ConfigMap `c`, and then each way to delete it.
fn writes(value: &str) -> Vec<(&'static str, &'static str, Vec<u8>)> {
    let whole =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"key": value}})
            .to_string();
    let yaml = format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: c\ndata:\n  key: {value}\n");
    let patch = json!({"data": {"key": value}}).to_string();
    let message =
        [field(1, &field(1, b"c")), field(2, &[field(1, b"key"), field(2, value.as_bytes())].concat())]
            .concat();
    vec![
        ("PUT", "application/json; charset=utf-8", whole.into()),
        ("PUT", "application/yaml", yaml.clone().into()),
        ("PUT", PROTOBUF, enveloped("ConfigMap", &message)),
        ("PATCH", "application/merge-patch+json", patch.clone().into()),
        ("PATCH", "application/strategic-merge-patch+json", patch.into()),
        (
            "PATCH",
            "application/json-patch+json",
            json!([{"op": "add", "path": "/data/key", "value": value}]).to_string().into(),
        ),
        ("PATCH", "application/apply-patch+yaml", yaml.into()),
        ("DELETE", "application/json", Vec::new()),
        ("DELETE", "application/json", r#"{"propagationPolicy":"Background"}"#.into()),
        ("DELETE", PROTOBUF, enveloped("DeleteOptions", &field(4, b"Background"))),
    ]
}

async fn write(via: &Client, url: &str, (method, media_type, content): (&str, &str, Vec<u8>)) -> Reply {
    let query = if media_type.contains("apply") { "?fieldManager=test&force=true" } else { "" };
    via.with("content-type", media_type).try_send(method, &format!("{url}{query}"), content).await.unwrap()
}

async fn guard_config_maps(scene: &mut Scene) -> String {
    let rule = json!({
        "name": "guard", "match": {"group": "", "resources": ["configmaps"], "operations": ["CREATE", "UPDATE", "DELETE"]},
        "validations": [
            {"expression": "object == null || object.data.key != 'bad'"},
            {"expression": "oldObject == null || !('locked' in oldObject.data)", "message": "it is locked"},
        ],
    });
    scene.set_policies(json!({"admission": {"rules": [rule]}})).await;
    format!("/api/v1/namespaces/{}/configmaps", scene.both)
}

/// The test's own webhook pauses each write's first request, and meanwhile the test changes the object directly.
pub async fn a_write_requires_the_version_that_was_checked(mut scene: Scene) {
    let (all, hook, should_pause) =
        (guard_config_maps(&mut scene).await, Fake::start("h2").await, Arc::new(AtomicBool::new(false)));
    let allow = |review: &[u8]| {
        let uid = serde_json::from_slice::<Value>(review).unwrap()["request"]["uid"].take();
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {"uid": uid, "allowed": true}})
    };
    let armed = should_pause.clone();
    hook.on("/hook", move |seen| {
        Some(if armed.swap(false, SeqCst) {
            ScriptedResponse::Stream
        } else {
            ScriptedResponse::Json(200, allow(&seen.body))
        })
    });
    let configuration = json!({"metadata": {"name": scene.both}, "webhooks": [{
        "name": "hold.example.io", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        "clientConfig": {"url": hook.server.url() + "/hook", "caBundle": STANDARD.encode(&hook.server.ca)},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["*"]}],
        "matchConditions": [{"name": "own", "expression": format!("request.namespace == '{}' && request.name == 'c'", scene.both)}],
    }]});
    let (admin, url) = (&scene.consumer.admin, format!("{all}/c"));
    admin
        .create("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", configuration)
        .await;
    let put = async |data: Value| {
        let object = json!({"metadata": {"name": "c"}, "data": data});
        if admin.send("PUT", &url, &object).await.code == 404 {
            admin.create(&all, object).await;
        }
    };
    eventually!({
        put(json!({"key": "old"})).await;
        !hook.seen("/hook").is_empty()
    });
    let interrupted = async |form, data: Value| {
        should_pause.store(true, SeqCst);
        let meddling = async {
            let (held, review) = (hook.feed("/hook").await, hook.seen("/hook").pop().unwrap().body);
            put(data).await;
            held.send(allow(&review).to_string()).await;
        };
        tokio::join!(write(&scene.via, &url, form), meddling).0
    };

    for (bad, good) in writes("bad").into_iter().zip(writes("good")) {
        let (label, is_delete) = (format!("{} {}", good.0, good.1), good.0 == "DELETE");
        put(json!({"key": "old"})).await;
        if !is_delete {
            assert_eq!(causes(&write(&scene.via, &url, bad).await), ["data.key"], "{label}");
        }
        assert_has(
            &interrupted(good.clone(), json!({"key": "old", "locked": ""})).await.status(422),
            "it is locked",
        );
        assert_eq!(admin.read(&url).await["data"]["key"], "old", "{label}");
        // A concurrent change that breaks no rule does not fail the write.
        put(json!({"key": "old"})).await;
        interrupted(good, json!({"key": "other"})).await.ok();
        let after = admin.get(&url).await;
        assert!(if is_delete { after.code == 404 } else { after.json()["data"]["key"] == "good" }, "{label}");
    }
    // An apply that was checked as a create must not become an update.
    let apply = writes("good").swap_remove(6);
    assert_has(
        &interrupted(apply.clone(), json!({"key": "old", "locked": ""})).await.status(422),
        "it is locked",
    );
    admin.delete(&url).await;
    assert_eq!(write(&scene.via, &url, apply).await.code, 201);
}

pub async fn no_url_form_or_missing_right_bypasses_a_rule(mut scene: Scene) {
    let all = guard_config_maps(&mut scene).await;
    let (via, url) = (&scene.via, format!("{all}/c"));
    let bad = json!({"metadata": {"name": "c"}, "data": {"key": "bad"}});
    for (via, path, code) in [
        (via.at(&scene.consumer.name), all.clone(), 422),
        (via.clone(), format!("{all}/?x=%zz;&dryRun;"), 422),
        (via.clone(), all.replace("/configmaps", "%2F%63onfigmaps"), 422),
        (via.clone(), format!("{all}/./"), 400),
        (via.at("*"), all.clone(), 400),
        (via.prefixed(""), all.clone(), 400),
        (via.user("nobody"), all.clone(), 401),
        (via.user("alice"), all.clone(), 403),
    ] {
        assert_eq!(via.send("POST", &path, &bad).await.code, code, "{path}");
    }
    let (_, _, protobuf) = writes("bad").swap_remove(2);
    assert_eq!(causes(&write(via, &all, ("POST", PROTOBUF, protobuf.clone())).await), ["data.key"]);
    write(via, &url, ("PUT", PROTOBUF, protobuf[..protobuf.len() - 1].into())).await.status(400);
    write(via, &url, ("PUT", "application/cbor", vec![0xa0])).await.status(415);
    write(via, &url, ("PUT", "application/json", "[".into())).await.status(400);
    write(via, &all, ("POST", "application/json", vec![b' '; (3 << 20) + 1])).await.status(413);
    assert_eq!(scene.consumer.admin.get(&url).await.code, 404);

    // A patch needs no `get` permission. For the other verbs, the caller or the proxy needs it.
    via.create(&all, json!({"metadata": {"name": "c"}, "data": {"key": "old"}})).await;
    let rule = |verbs: Value| json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs});
    scene.consumer.grant("alice", Some(&scene.both), rule(json!(["patch", "update"]))).await;
    let alice = via.user("alice");
    // The proxy remembers her earlier 403 for half a second.
    eventually!(alice.send("PATCH", &url, &json!({"data": {"key": "patched"}})).await.code == 200);
    let put = writes("good").swap_remove(0);
    assert_has(&write(&alice, &url, put.clone()).await.status(403), "either you or vwproxy");
    scene.consumer.grant("vwproxy", Some(&scene.both), rule(json!(["get"]))).await;
    write(&alice, &url, put).await.ok();
    alice.send("DELETE", &url, &Value::Null).await.status(403);
    via.send("DELETE", &url, &json!({"preconditions": {"resourceVersion": "2"}})).await.status(409);
    assert_eq!(via.read(&url).await["data"]["key"], "good");
}

/// Uses CRDs with the real types' names and fields, since only kcp 0.32 has a real CachedResource.
pub async fn the_presets_refuse_what_can_never_work(mut scene: Scene, mode: AdmissionMode) {
    let consumer = &scene.consumer;
    tokio::join!(
        consumer.add_type("kube-bind.io", "APIServiceExportRequest", "Namespaced"),
        consumer.add_type("cache.kcp.io", "ClusterCachedResource", "Cluster"),
    );
    scene.set_policies(json!({"admission": {"presets": ["kube-bind", "cached-resources"]}})).await;
    let (kubectl, via) = scene.use_admission_mode(mode).await;
    let url = format!("/apis/kube-bind.io/v1/namespaces/{}/apiserviceexportrequests", scene.both);
    let request = |claims: &[(&str, &str)]| {
        let claims: Vec<Value> = claims
            .iter()
            .map(|(group, resource)| json!({"group": group, "resource": resource, "selector": {}}))
            .collect();
        let spec =
            json!({"resources": [{"group": "not.yet", "resource": "there"}], "permissionClaims": claims});
        json!({"apiVersion": "kube-bind.io/v1", "kind": "APIServiceExportRequest", "metadata": {"name": "r", "namespace": scene.both}, "spec": spec})
    };
    let bad = request(&[("", "secrets"), ("", "pods"), ("apps", "configmaps"), ("", "secrets")]);
    eventually!(via.send("POST", &format!("{url}?dryRun=All"), &bad).await.code == 422);
    assert_eq!(
        causes(&via.send("POST", &url, &bad).await),
        [1, 2, 3].map(|index| format!("spec.permissionClaims[{index}]"))
    );
    let good = request(&[("", "configmaps"), ("", "secrets"), ("", "serviceaccounts")]);
    kubectl.ok(&format!("apply {}", scene.manifest(good))).await;
    assert_has(
        &kubectl.run(&format!("apply {}", scene.manifest(bad))).await.failed(),
        "secrets is claimed twice",
    );

    let cached = |group: &str, resource: &str| {
        let spec = json!({"group": group, "version": "v1", "resource": resource});
        scene.manifest(json!({"apiVersion": "cache.kcp.io/v1", "kind": "ClusterCachedResource", "metadata": {"name": "c"}, "spec": spec}))
    };
    let apply = async |group, resource| kubectl.run(&format!("apply {}", cached(group, resource))).await;
    assert_has(&apply("", "configmaps").await.failed(), "spec.resource: configmaps is namespaced");
    let unknown = apply("not.yet/../x", "things").await;
    assert_has(&unknown.stderr, "Warning: spec.resource: things.not.yet/../x is not known");
    unknown.ok();
    assert_has(&apply("kube-bind.io", "apiserviceexportrequests").await.failed(), "is namespaced");
    kubectl.ok(&format!("apply {}", cached("rbac.authorization.k8s.io", "clusterroles"))).await;
    scene.consumer.admin.delete(&format!("{CRDS}/clustercachedresources.cache.kcp.io")).await;
}
