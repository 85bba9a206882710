//! Gets and lists of a replica.

use futures_util::{StreamExt, stream};

use crate::{eventually, harness::*};

pub async fn kubectl_treats_a_replica_as_native(s: Scene) {
    let (kubectl, Scene { group, both, hidden, .. }) = (s.kubectl().await, &s);
    let id = group.split('.').next().unwrap();
    let widgets = format!("widgets.{group}");
    let shown = format!("{widgets} shown -n {both}");

    assert_eq!(kubectl.ok(&format!("get {widgets} -n {both}")).await, "NAME COLOUR\nshown shown-red\n");
    assert_eq!(kubectl.ok(&format!("get {shown} -o wide")).await, "NAME COLOUR SIZE\nshown shown-red 7\n");
    for spelling in [&widgets, &format!("widgets.v1beta1.{group}"), &format!("w{id}"), &format!("all{id}")] {
        let listed = kubectl.ok(&format!("get {spelling} -A --sort-by=.spec.size --no-headers")).await;
        assert_eq!(listed, format!("{both} shown shown-red\n"));
    }
    let yaml = kubectl.ok(&format!("get widgets.v1beta1.{group} shown -n {both} -o yaml")).await;
    assert_has(&yaml, &format!("apiVersion: {group}/v1beta1"));
    assert_has(&yaml, &format!("kcp.io/cluster: {}", s.consumer.name));
    assert_has(&yaml, "vwproxy/replica: widgets");
    assert_has(&kubectl.ok(&format!("describe {shown}")).await, "Colour: shown-red");
    assert_has(&kubectl.ok(&format!("get {shown} --subresource=status -o yaml")).await, "colour: shown-red");
    let scale = s.via.get(&format!("{}/shown/scale", s.within(both))).await;
    assert_has(scale.headers["warning"].to_str().unwrap(), "no subresource but status");
    assert_has(&kubectl.run("version").await.ok(), "Server Version");
    let missing = kubectl.run(&format!("get {widgets} secret -n {hidden}")).await.failed();
    assert_has(&missing, &format!("namespaces \"{hidden}\" not found"));

    let resources = kubectl.ok(&format!("api-resources --api-group={group} -o wide --no-headers")).await;
    assert_eq!(resources, format!("widgets w{id} {group}/v1 true Widget get,list,watch all{id}\n"));
    assert_eq!(kubectl.ok(&format!("auth can-i list {widgets}")).await, "yes\n");
    eventually!(kubectl.run(&format!("explain w{id}.spec.colour")).await.code == 0);
    assert_has(&kubectl.ok(&format!("explain w{id}.spec.colour")).await, "The paint that it wears.");

    let (wait, list) = (
        format!("wait {shown} --for=jsonpath={{.spec.colour}}=blue --timeout=80s"),
        format!("get {widgets} -A -w"),
    );
    let (waiting, watching) = (kubectl.spawn(&wait), kubectl.spawn(&list));
    eventually!(s.proxy.status().await["openWatches"] == 2);
    s.paint(both, "shown", "blue").await;
    eventually!(waiting.log().contains("condition met") && watching.log().contains("blue"));
    assert_lacks(&watching.log(), "secret");
    kubectl.ok(&format!("create namespace {hidden}")).await;
    eventually!(watching.log().contains("secret-red"));

    for write in
        [format!("delete {shown}"), format!("label {shown} a=b"), format!("delete --raw {}", s.within(both))]
    {
        assert_has(&kubectl.run(&write).await.failed(), "read-only replica \"widgets\"");
    }
    assert_eq!(s.provider.admin.names(&s.all()).await, ["secret", "shown"]);
    // Nothing was installed in the consumer.
    assert_eq!(s.consumer.admin.get(&s.all()).await.code, 404);
}

pub async fn a_hidden_object_looks_missing(s: Scene) {
    let empty = scene::unique("empty");
    s.via.create("/api/v1/namespaces", json!({"metadata": {"name": empty}})).await;
    let strip = |reply: client::Reply| {
        let mut body = reply.json();
        body["metadata"]["resourceVersion"].take();
        (reply.code, reply.headers.get("content-length").cloned(), body)
    };
    for (accept, tail) in [
        ("*/*", "/secret"),
        ("*/*", "/secret/status"),
        (TABLE, "/secret"),
        ("*/*", ""),
        (TABLE, ""),
        (METADATA_LIST, "?limit=1"),
    ] {
        let via = s.via.accept(accept);
        let [hidden, missing] = [&s.hidden, &empty].map(|namespace| format!("{}{tail}", s.within(namespace)));
        assert_eq!(strip(via.get(&hidden).await), strip(via.get(&missing).await), "{accept} {tail}");
        for via in [via.http1(), via] {
            let (hidden, missing) = (
                via.send("HEAD", &hidden, &Value::Null).await,
                via.send("HEAD", &missing, &Value::Null).await,
            );
            assert_eq!(
                (hidden.code, hidden.headers.get("content-length")),
                (missing.code, missing.headers.get("content-length"))
            );
            assert!(hidden.body.is_empty());
        }
    }
    // The 404 is identical to that of a server that stores the type itself.
    let url = format!("{}/secret", s.within(&empty));
    assert_eq!(s.via.get(&url).await.json(), s.provider.admin.get(&url).await.json());
    assert_eq!(s.via.names(&s.within(&s.hidden)).await, [""; 0]);

    // A write through the proxy shows in its very next read.
    for _ in 0..3 {
        s.via.create("/api/v1/namespaces", json!({"metadata": {"name": s.hidden}})).await;
        assert_eq!(s.via.names(&s.all()).await, ["secret", "shown"]);
        space::remove_namespace(&s.via, &s.hidden).await;
        eventually!(s.via.names(&s.all()).await == ["shown"]);
    }
    // A Terminating namespace still shows its replicas.
    s.via
        .create(
            "/api/v1/namespaces",
            json!({"metadata": {"name": s.hidden, "finalizers": ["example.io/hold"]}}),
        )
        .await;
    assert_eq!(
        s.via.delete(&format!("/api/v1/namespaces/{}", s.hidden)).await["status"]["phase"],
        "Terminating"
    );
    assert_eq!(s.via.names(&s.all()).await, ["secret", "shown"]);
}

pub async fn every_format_is_filtered_or_refused(mut s: Scene) {
    let protobuf = "application/vnd.kubernetes.protobuf";
    let informer = format!("{},{METADATA_LIST}", METADATA_LIST.replace("application/json", protobuf));
    for (accept, kind) in [
        (format!("{protobuf},application/json"), "WidgetList"),
        ("application/cbor,application/yaml,*/*;q=0.1".into(), "WidgetList"),
        ("application/json;pretty=1".into(), "WidgetList"),
        (informer, "PartialObjectMetadataList"),
        (TABLE.replace("v=v1", "v=v1beta1"), "Table"),
    ] {
        let list = s.via.accept(&accept).with("user-agent", "curl/8").read(&s.all()).await;
        assert_eq!((list["kind"].as_str(), names(&list)), (Some(kind), vec!["shown".to_owned()]), "{accept}");
    }
    for accept in [protobuf, "application/cbor", "application/yaml"] {
        for url in [s.all(), s.watch_from("0"), format!("{}/shown", s.within(&s.both))] {
            assert_has(&s.via.accept(accept).get(&url).await.status(406), "JSON");
        }
    }
    for (include, kind) in
        [("None", Value::Null), ("Metadata", json!("PartialObjectMetadata")), ("Object", json!("Widget"))]
    {
        for url in [s.all(), format!("{}/shown", s.within(&s.both))] {
            let url = format!("{url}?includeObject={include}");
            let (table, native) =
                (s.via.accept(TABLE).read(&url).await, s.provider.admin.accept(TABLE).read(&url).await);
            assert_eq!(names(&table), ["shown"]);
            assert_eq!(
                (&table["rows"][0]["object"]["kind"], &table["columnDefinitions"]),
                (&kind, &native["columnDefinitions"])
            );
        }
    }

    let annotations = json!({"meta.helm.sh/release-name": "r", "kubectl.kubernetes.io/last-applied-configuration": "{}", "argocd.argoproj.io/tracking-id": "t", "mine": "kept"});
    let owner = s.provider.admin.read(&format!("{}/shown", s.within(&s.both))).await;
    let owners = json!([{"apiVersion": owner["apiVersion"], "kind": "Widget", "name": "shown", "uid": owner["metadata"]["uid"]}]);
    s.add_widget(&s.both, "managed", json!({"annotations": annotations, "ownerReferences": owners})).await;
    let url = format!("{}/managed", s.within(&s.both));
    let metadata = s.via.accept(METADATA).read(&url).await["metadata"].take();
    assert_eq!(
        metadata["annotations"],
        json!({"mine": "kept", "kcp.io/cluster": s.consumer.name, "vwproxy/replica": "widgets"})
    );
    assert_eq!(metadata["ownerReferences"], Value::Null);
    s.reconfigure(json!({"keepBookkeeping": true})).await;
    let metadata = s.via.read(&url).await["metadata"].take();
    assert_eq!(
        (&metadata["ownerReferences"], &metadata["annotations"]["meta.helm.sh/release-name"]),
        (&owners, &json!("r"))
    );
}

pub async fn no_url_form_shows_a_hidden_object(s: Scene) {
    let (g, hidden) = (format!("/apis/{}/v1", s.group), &s.hidden);
    let lists = [
        format!("{g}/widgets/"),
        format!("{g}/widgets///"),
        format!("{g}/widgets%2F"),
        format!("{g}/widgets:anything"),
        format!("{g}/widgets?watch=0&watch=1"),
        format!("{g}/widgets?watch=1;x=1&limit=1&resourceVersion=0"),
        format!("/%61pis%2F{}%2Fv%31/%77idgets", s.group.replace('.', "%2E")),
    ];
    let escaped = s.via.prefixed(&format!("/%63lusters%2F{}", s.consumer.path.replace(':', "%3A")));
    for via in [&s.via, &s.via.http1(), &escaped, &s.via.at(&s.consumer.name)] {
        for url in &lists {
            assert_eq!(via.names(url).await, ["shown"], "{url}");
        }
    }
    for (tail, code) in [
        ("namespaces//widgets".to_owned(), 400),
        (format!("namespaces/{}/widgets/../../{hidden}/widgets", s.both), 400),
        (format!("namespaces/{hidden}/widgets/secret//x"), 400),
        (format!("namespaces/{}/widgets/%2e%2e", s.both), 400),
        (format!("namespaces/{hidden}%2Fwidgets%2Fsecret"), 404),
        (format!("namespaces/{hidden}/widgets/secret/"), 404),
        (format!("namespaces/{hidden}/widgets/secret/status/x/y"), 404),
        (format!("namespaces/{}/widgets/shown/scale", s.both), 404),
        (format!("namespaces/{}/widgets/shown%3Fwatch=1", s.both), 404),
        (format!("proxy/namespaces/{hidden}/widgets/secret"), 405),
        ("widgets/secret".to_owned(), 404),
        ("widgets?limit=x".to_owned(), 400),
        ("widgets?fieldSelector=spec.size%3D7".to_owned(), 400),
        ("widgets?watch=1&labelSelector=%21%21".to_owned(), 400),
        ("widgets?watch=1&sendInitialEvents=true".to_owned(), 422),
    ] {
        assert_lacks(&s.via.get(&format!("{g}/{tail}")).await.status(code), "secret-red");
    }
    assert_eq!(
        s.via.names(&format!("{g}/widgets?fieldSelector=metadata.namespace%3D{hidden}")).await,
        [""; 0]
    );
    s.via.get(&format!("/apis/{}/v7/widgets", s.group)).await.status(404);
    // These paths match no resource, so the consumer responds as it would without the proxy.
    for url in [
        format!("{g}//widgets"),
        format!("{g}/./widgets"),
        format!("{g}/Widgets"),
        format!("/clusters/{}{g}/widgets", s.provider.path),
    ] {
        let (proxied, direct) = (s.via.get(&url).await, s.consumer.admin.get(&url).await);
        // A redirect from kcp-front-proxy 0.32 has the workspace prefix, and one from a shard does not.
        let [own, theirs] = [&proxied, &direct]
            .map(|reply| reply.text().replace(&format!("/clusters/{}", s.consumer.path), ""));
        assert_eq!((proxied.code, own), (direct.code, theirs), "{url}");
        assert_lacks(&proxied.text(), "secret");
    }
}

pub async fn long_lists_are_whole(s: Scene) {
    let gzip = s.via.with("accept-encoding", "gzip");
    let fill = async |range: std::ops::Range<usize>| {
        let add = async |index: usize| {
            s.add_widget(
                if index.is_multiple_of(13) { &s.hidden } else { &s.both },
                &format!("w{index}"),
                json!({}),
            )
            .await
        };
        stream::iter(range).for_each_concurrent(8, add).await;
    };
    // The server gzips above 128 KiB.
    for (range, visible, is_large) in [(0..195, 181, false), (195..1300, 1201, true)] {
        fill(range).await;
        let direct = s.provider.admin.with("accept-encoding", "gzip").get(&s.all()).await;
        assert_eq!(direct.headers.contains_key("content-encoding"), is_large, "{} bytes", direct.body.len());
        assert_eq!(s.via.names(&s.all()).await.len(), visible);
        let list = gzip.read(&format!("{}?limit=500", s.all())).await;
        assert_eq!(names(&list).len(), visible.min(500));
    }
    let kubectl = s.kubectl().await;
    for flags in ["--no-headers", "-o name", "--no-headers --chunk-size=0", "--no-headers --chunk-size=100"] {
        assert_eq!(
            kubectl.ok(&format!("get widgets.{} -A {flags}", s.group)).await.lines().count(),
            1201,
            "{flags}"
        );
    }
}

pub async fn pages_are_one_snapshot_on_any_instance(mut s: Scene) {
    for (index, namespace) in [&s.both, &s.hidden].into_iter().cycle().take(10).enumerate() {
        s.add_widget(namespace, &format!("w{index}"), json!({})).await;
    }
    let (uncached_proxy, uncached) = s.second_instance().await;
    s.reconfigure(json!({"cache": true})).await;
    let token = |list: &Value| list["metadata"]["continue"].as_str().unwrap_or_default().to_owned();
    for (round, url) in [s.all(), s.within(&s.both)].into_iter().enumerate() {
        let whole = uncached.read(&url).await;
        eventually!(s.via.read(&url).await["items"] == whole["items"]);
        let first = s.via.read(&format!("{url}?limit=2")).await;
        s.paint(&s.both, "w8", &format!("later{round}")).await;
        s.consumer.add_namespace(&s.hidden).await;
        eventually!(s.via.get(&s.all()).await.text().contains("secret"));
        for clients in [[&s.via, &uncached], [&uncached, &s.via]] {
            let (mut items, mut next) = (first["items"].as_array().unwrap().clone(), token(&first));
            for client in clients {
                let page = client.read(&format!("{url}?limit=2&continue={next}")).await;
                assert_eq!((names(&page).len(), version(&page)), (2, version(&first)));
                items.extend_from_slice(page["items"].as_array().unwrap());
                next = token(&page);
            }
            assert_eq!((items.into(), &*next), (whole["items"].clone(), ""));
        }
        uncached.get(&format!("{url}?continue={}&resourceVersion=1", token(&first))).await.status(400);
        s.consumer.remove_namespace(&s.hidden).await;
        eventually!(uncached.names(&s.all()).await.len() == 6 && s.via.names(&s.all()).await.len() == 6);
    }
    let printed =
        s.kubectl().await.run(&format!("get widgets.{} -A --chunk-size=2 --no-headers -v=6", s.group)).await;
    assert_eq!((printed.stderr.matches("continue=").count(), printed.ok().lines().count()), (2, 6));

    // The source takes the tokens that the proxy makes for it. Otherwise each page would list all before it again.
    assert_lacks(&uncached_proxy.process.log(), "continue token");
    let own = s.provider.admin.read(&format!("{}?limit=1", s.all())).await;
    s.via.get(&format!("{}?continue={}", s.all(), token(&own))).await.status(410);
}
