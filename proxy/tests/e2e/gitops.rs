//! A consumer's deployment tools must not take a replica for an object of their own.

use crate::{eventually, harness::*};

pub async fn no_tool_claims_a_replica(mut s: Scene) {
    let (own_options, argo) = ("argocd.argoproj.io/sync-options", "argocd.argoproj.io/compare-options");
    let tracking = json!({
        "argocd.argoproj.io/instance": "app", "applyset.kubernetes.io/part-of": "app",
        "kustomize.toolkit.fluxcd.io/name": "app", "helm.toolkit.fluxcd.io/name": "app",
    });
    let ordinary =
        json!({"app.kubernetes.io/instance": "app", "app.kubernetes.io/managed-by": "Helm", "tier": "gold"});
    let mut labels = tracking.clone();
    labels.as_object_mut().unwrap().extend(ordinary.as_object().unwrap().clone());
    s.add_widget(
        &s.both,
        "labelled",
        json!({"labels": labels, "annotations": {own_options: "Replace=true"}}),
    )
    .await;
    s.add_widget(
        &s.both,
        "tracked",
        json!({"labels": tracking, "annotations": {own_options: "Prune=false"}}),
    )
    .await;

    for cache in [false, true] {
        s.reconfigure(json!({"cache": cache})).await;
        let (list, mut watch) =
            (s.via.read(&s.all()).await, s.via.watch(&format!("{}?watch=1", s.all())).await);
        let got = s.via.read(&format!("{}/labelled", s.within(&s.both))).await;
        for labelled in [&list["items"][0], &got, &watch.expect("ADDED labelled").await] {
            let annotations = &labelled["metadata"]["annotations"];
            assert_eq!(labelled["metadata"]["labels"], ordinary);
            assert_eq!(
                [&annotations[own_options], &annotations[argo]],
                ["Prune=false,Delete=false", "IgnoreExtraneous"]
            );
        }
        let tracked = &list["items"][2]["metadata"];
        assert_eq!(
            (tracked.get("labels"), &tracked["annotations"][own_options]),
            (None, &json!("Prune=false"))
        );

        // A selector sees the labels that its caller sees.
        let selected =
            async |selector: String| s.via.names(&format!("{}?labelSelector={selector}", s.all())).await;
        for key in tracking.as_object().unwrap().keys() {
            assert_eq!(selected(format!("{key}%3Dapp")).await, [""; 0]);
            assert_eq!(selected(format!("!{key},tier")).await, ["labelled"]);
        }
        assert_eq!(selected("app.kubernetes.io/instance%3Dapp".into()).await, ["labelled"]);
    }
    s.reconfigure(json!({"keepBookkeeping": true})).await;
    let kept = s.via.read(&format!("{}?labelSelector=argocd.argoproj.io/instance", s.all())).await;
    assert_eq!(kept["items"][0]["metadata"]["labels"], labels);
}

/// The provider and the consumer use one label, and then one ApplySet's ID. Each prune would get a 405.
pub async fn kubectl_prunes_no_replica(mut s: Scene) {
    let (kubectl, group, namespace) = (s.kubectl().await, s.group.clone(), s.both.clone());
    let object = |api_version: &str, kind: &str| {
        let metadata = json!({"name": "applied", "namespace": namespace, "labels": {"app": "same"}});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
    };
    let (widget, own) =
        (s.manifest(object(&format!("{group}/v1"), "Widget")), s.manifest(object("v1", "ConfigMap")));
    let by_label =
        format!("apply {own} -n {namespace} --prune -l app=same --prune-allowlist={group}/v1/Widget");
    let by_set = |file: &str| format!("apply {file} -n {namespace} --prune --applyset=configmaps/set");
    let provider = s.direct(&s.provider.path);
    provider.with_apply_sets(&by_set(&widget)).await.ok();
    // The consumer's set lists the replica's kind, as it would if the consumer once had such objects.
    let url = format!("/api/v1/namespaces/{namespace}/configmaps");
    let parent = s.provider.admin.read(&format!("{url}/set")).await["metadata"].take();
    let mut metadata =
        json!({"name": "set", "labels": parent["labels"], "annotations": parent["annotations"]});
    metadata["annotations"].as_object_mut().unwrap().remove("kcp.io/cluster");

    for keeps_bookkeeping in [true, false] {
        s.reconfigure(json!({"keepBookkeeping": keeps_bookkeeping})).await;
        eventually!(s.via.get(&s.all()).await.code == 200);
        s.via.send("DELETE", &url, &Value::Null).await.ok();
        s.via.create(&url, json!({"metadata": metadata})).await;
        for output in [kubectl.with_apply_sets(&by_set(&own)).await, kubectl.run(&by_label).await] {
            assert_eq!(
                (output.code != 0, output.stderr.contains("read-only replica")),
                (keeps_bookkeeping, keeps_bookkeeping),
                "{}",
                output.stderr
            );
        }
    }
}
