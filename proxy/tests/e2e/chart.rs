//! The Helm chart, with real Helm.

use std::collections::BTreeMap;

use crate::{
    harness::{
        pki::Ca,
        process::{Output, free_port, repository, run, tool},
        *,
    },
    shipping::{self, Pod},
};

/// Text that would become structure, or be evaluated, if a template did not quote it.
const AWKWARD: &str = "a: \"b\" #c\n---\n{{ d }}\u{2028}e: f\n";

/// Runs a Helm command on the chart, with no cluster and none of the user's settings.
async fn helm(args: &str, values: &Value) -> Output {
    let home = tempfile::TempDir::new().unwrap();
    // YAML would read a raw U+2028 as a line break.
    let values = values.to_string().replace('\u{2028}', "\\u2028");
    std::fs::write(home.path().join("values.json"), values).unwrap();
    let mut helm = tool("helm");
    helm.current_dir(&home).env_clear().env("HOME", home.path()).args(args.split_whitespace());
    helm.arg(repository().join("config/chart")).args(["--namespace=vwproxy", "--values=values.json"]);
    run(helm).await
}

async fn render(values: &Value) -> String {
    helm("template vwproxy", values).await.ok()
}

/// The objects in manifests, by `Kind/name`.
fn objects(manifests: &str) -> BTreeMap<String, Value> {
    let key = |o: &Value| [&o["kind"], &o["metadata"]["name"]].map(|part| part.as_str().unwrap()).join("/");
    let all: Vec<Value> = serde_saphyr::from_multiple(manifests).unwrap();
    all.into_iter().map(|object| (key(&object), object)).collect()
}

fn config_in(map: &Value) -> Value {
    serde_saphyr::from_str(map["data"]["config.yaml"].as_str().unwrap()).unwrap()
}

/// These values, and the one that is required.
fn with_image(mut values: Value) -> Value {
    values["image"]["repository"] = "registry.example.com/vwproxy".into();
    values
}

fn documented() -> Value {
    let manual = std::fs::read_to_string(repository().join("docs/deployment.md")).unwrap();
    let section = manual.split_once("## A gateway with Helm").unwrap().1;
    serde_saphyr::from_str(section.split("```").nth(1).unwrap().strip_prefix("yaml").unwrap()).unwrap()
}

fn fewest_objects() -> Value {
    with_image(json!({"tls": {"existingSecret": "123"}, "networkPolicy": {"enabled": false}}))
}

/// Some names look like numbers or booleans, which they must not become.
fn every_option() -> Value {
    with_image(json!({
        "image": {"tag": "1.10", "pullSecrets": ["007"]},
        "replicaCount": 3,
        "upstreamSecret": "true",
        "config": {
            "listen": {"address": ":6443"},
            "timeouts": {"shutdownSeconds": 60},
            "admission": {"rules": [{"name": AWKWARD}]},
        },
        "tls": {"dnsNames": ["*.example.com"]},
        "service": {"type": "NodePort", "annotations": {"note": AWKWARD}},
        "networkPolicy": {"monitoringNamespace": "1", "apiServerNamespace": "null"},
        "serviceMonitor": {"enabled": true, "labels": {"scrape": "true"}},
        "webhook": {"enabled": true},
        "resources": {"limits": {"memory": "2Gi"}},
        "extraVolumes": [{"name": "extra", "secret": {"secretName": "1e3"}}],
        "extraVolumeMounts": [{"name": "extra", "mountPath": "/etc/vwproxy/extra"}],
        "nodeSelector": {"gateway": "true"},
        "tolerations": [{"key": "gateway", "operator": "Exists"}],
    }))
}

fn remove_release_label(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.remove("app.kubernetes.io/instance");
            map.values_mut().for_each(remove_release_label);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_release_label),
        _ => {}
    }
}

pub async fn the_defaults_equal_the_base() {
    let mut base = objects(&shipping::render(&repository().join("config/gateway")).await);
    // What an overlay, or else the API server, fills in.
    base.get_mut("Deployment/vwproxy").unwrap()["spec"]["template"]["spec"]["containers"][0]["image"] =
        format!("registry.example.com/vwproxy:{}", env!("CARGO_PKG_VERSION")).into();
    base.get_mut("Service/vwproxy").unwrap()["spec"]["type"] = "ClusterIP".into();

    let mut chart = objects(&render(&with_image(json!({"serviceMonitor": {"enabled": true}}))).await);
    chart.values_mut().for_each(remove_release_label);
    for objects in [&mut base, &mut chart] {
        let map = objects.get_mut("ConfigMap/vwproxy").unwrap();
        map["data"]["config.yaml"] = config_in(map);
    }
    assert_eq!(Vec::from_iter(chart.keys()), Vec::from_iter(base.keys()));
    for (name, object) in &base {
        assert_eq!(chart[name], *object, "{name}");
    }
}

pub async fn values_take_effect() {
    let values = every_option();
    let all = objects(&helm("template edge", &values).await.ok());
    let spec = |name: &str| &all[name]["spec"];
    let pod = &spec("Deployment/edge")["template"]["spec"];
    let (container, config) = (&pod["containers"][0], config_in(&all["ConfigMap/edge"]));

    assert_eq!(spec("Deployment/edge")["replicas"], 3);
    assert_eq!(container["image"], "registry.example.com/vwproxy:1.10");
    assert_eq!(container["resources"]["limits"], values["resources"]["limits"]);
    assert_eq!(container["volumeMounts"][3], values["extraVolumeMounts"][0]);
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "007"}]));
    assert_eq!(pod["nodeSelector"], values["nodeSelector"]);
    assert_eq!(pod["tolerations"], values["tolerations"]);
    assert_eq!(pod["volumes"][0]["configMap"]["name"], "edge");
    assert_eq!(pod["volumes"][1]["secret"]["secretName"], spec("Certificate/edge")["secretName"]);
    assert_eq!(pod["volumes"][2]["secret"]["secretName"], "true");
    assert_eq!(pod["volumes"][3], values["extraVolumes"][0]);
    assert_eq!(spec("Service/edge")["type"], "NodePort");
    assert_eq!(all["Service/edge"]["metadata"]["annotations"]["note"], AWKWARD);
    assert_eq!(all["ServiceMonitor/edge"]["metadata"]["labels"]["scrape"], "true");

    assert_eq!(config["listen"]["tls"]["keyFile"], "../tls/tls.key");
    assert_eq!(config["admission"], json!({"rules": [{"name": AWKWARD}], "webhook": {"address": ":9443"}}));
    assert_eq!(pod["terminationGracePeriodSeconds"], 70);
    assert_eq!(container["ports"][0], json!({"name": "https", "containerPort": 6443}));
    assert_eq!(container["ports"][2], json!({"name": "webhook", "containerPort": 9443}));

    assert_eq!(spec("Service/edge-webhook")["ports"][0]["targetPort"], "webhook");
    let names = &spec("Certificate/edge")["dnsNames"].as_array().unwrap()[3..];
    assert_eq!(names, ["edge-webhook.vwproxy.svc", "*.example.com"]);
    for (index, port, namespace) in [(1, "admin", "1"), (2, "webhook", "null")] {
        let from =
            json!([{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}]);
        let rule = json!({"ports": [{"port": port}], "from": from});
        assert_eq!(spec("NetworkPolicy/edge")["ingress"][index], rule);
    }

    assert_eq!(
        Vec::from_iter(objects(&render(&fewest_objects()).await).into_keys()).join(" "),
        "ConfigMap/vwproxy Deployment/vwproxy PodDisruptionBudget/vwproxy Service/vwproxy Service/vwproxy-admin"
    );
}

pub async fn bad_values_are_refused() {
    for (values, error) in [
        (json!({}), "/image/repository"),
        (with_image(json!({"replicaCuont": 3})), "'replicaCuont' not allowed"),
        (with_image(json!({"tls": {"existingSecert": "a"}})), "'existingSecert' not allowed"),
        (with_image(json!({"webhook": {"enabled": "false"}})), "got string, want boolean"),
        (with_image(json!({"image": {"tag": 1.1}})), "got number, want string"),
    ] {
        assert_has(&helm("template vwproxy", &values).await.failed(), error);
    }
}

pub async fn helm_and_the_api_server_accept_it() {
    for values in [with_image(json!({})), documented(), every_option(), fewest_objects()] {
        assert_has(&helm("lint --strict", &values).await.ok(), "0 chart(s) failed");
        assert_has(&shipping::validate(&render(&values).await).await.unwrap(), "deployment.apps/vwproxy");
    }
    let privileged = with_image(json!({"extraVolumes": [{"name": "host", "hostPath": {"path": "/data"}}]}));
    assert_has(&shipping::validate(&render(&privileged).await).await.unwrap_err(), "PodSecurity");
}

pub async fn the_gateway_runs_as_rendered(s: Scene) {
    let (ca, webhook) = (Ca::new("own"), free_port());
    let serving = ca.server("127.0.0.1");
    let values = with_image(json!({
        "upstreamSecret": "kcp",
        "tls": {"existingSecret": "serving"},
        "webhook": {"enabled": true},
        "extraVolumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
        "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/vwproxy/ca"}],
        "config": {
            "listen": {"tls": {"caFile": "../ca/ca.crt"}},
            "admission": {"webhook": {"address": format!("127.0.0.1:{webhook}")}},
            "replicas": [s.proxy.setup.config["replicas"][0]],
        },
    }));
    let secrets = json!({
        "kcp": {"kubeconfig": s.proxy.setup.read("kcp")},
        "serving": {"tls.crt": serving.certificate, "tls.key": serving.key},
        "ca": {"ca.crt": ca.pem},
    });
    let pod = Pod::from_manifests(&render(&values).await, &secrets);
    let container = pod.container.clone();
    let proxy = pod.start_as_mounted().await;
    shipping::assert_gateway_serves(&s, &proxy, &container, &ca).await;

    assert_eq!(container["ports"][2]["containerPort"], webhook);
    let object = json!({"metadata": {"annotations": {"kcp.io/cluster": s.consumer.name}}});
    let request =
        json!({"uid": "u", "operation": "CREATE", "resource": {"resource": "pods"}, "object": object});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    let answer = Client::new(webhook, &ca.pem).send("POST", "/validate", &review).await.ok();
    assert_eq!(answer["response"], json!({"uid": "u", "allowed": true}));
}
