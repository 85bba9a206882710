//! `merge`: a consumer's own objects beside the replicas.

use crate::{
    clients::informers::{Informers, Kind},
    eventually,
    harness::{relay::Relay, scene::READ, servers::Server, websocket::WebSocketWatch, *},
};

impl Scene {
    /// Gives the consumer the provider's type, and the replica `merge`.
    async fn merge(&mut self) {
        self.consumer.add_type(&self.group, "Widget", "Namespaced").await;
        self.reconfigure(json!({"merge": true})).await;
    }

    /// Creates a widget in the consumer, through the proxy.
    async fn add_own(&self, name: &str) -> Value {
        let metadata = json!({"name": name, "labels": {"own": "yes"}});
        let widget = json!({"apiVersion": format!("{}/v1", self.group), "kind": "Widget", "metadata": metadata, "spec": {"colour": "own"}});
        self.via.create(&self.within(&self.both), widget).await
    }

    /// Replaces the replica with one of a built-in type, and gives the provider the object `shared` of it.
    async fn merge_built_in(&mut self, group: &str, resource: &str, collection: &str) {
        self.provider
            .grant("vwproxy", None, json!({"apiGroups": [group], "resources": [resource], "verbs": READ}))
            .await;
        self.provider
            .admin
            .create(collection, json!({"metadata": {"name": "shared", "labels": {"shared": "yes"}}}))
            .await;
        self.reconfigure(
            json!({"group": group, "resource": resource, "labelSelector": "shared", "merge": true}),
        )
        .await;
    }
}

pub async fn own_objects_and_replicas_show_together(mut s: Scene) {
    s.merge().await;
    let (within, shown) = (s.within(&s.both), format!("{}/shown", s.within(&s.both)));
    s.add_widget(&s.both, "b", json!({})).await;
    for name in ["a", "z"] {
        s.add_own(name).await;
    }
    for cache in [false, true] {
        s.reconfigure(json!({"cache": cache})).await;
        for (accept, url) in [("application/json", &s.all()), (TABLE, &within), (METADATA_LIST, &s.all())] {
            assert_eq!(s.via.accept(accept).names(url).await, ["a", "b", "shown", "z"], "{accept}");
        }
        let kubectl = s.kubectl().await;
        assert_eq!(
            kubectl.ok(&format!("get widgets.{} -n {} --chunk-size 1", s.group, s.both)).await,
            "NAME COLOUR\na own\nb b-red\nshown shown-red\nz own\n"
        );
        let (list, direct) = (s.via.read(&s.all()).await, s.consumer.admin.read(&s.all()).await);
        assert_eq!([&list["items"][0], &list["items"][3]], [&direct["items"][0], &direct["items"][1]]);
        for method in ["PATCH", "DELETE"] {
            assert_has(&s.via.send(method, &shown, &json!({})).await.status(405), "read-only replica");
            s.via.send(method, &format!("{}/secret", s.within(&s.hidden)), &json!({})).await.status(404);
        }

        // An own object hides the replica of its name, also from a selector that matches only the replica.
        let from = s.watch_from(&version(&list));
        let mut watch = s.via.watch(&format!("{from}&allowWatchBookmarks=true")).await;
        let mut socket = WebSocketWatch::open(&s.via, &from).await;
        let mut selected = s.via.watch(&format!("{within}?watch=1&labelSelector=!own")).await;
        selected.expect("ADDED b").await;
        selected.expect("ADDED shown").await;
        let own = s.add_own("shown").await;
        watch.expect("DELETED shown").await;
        assert_eq!(watch.expect("ADDED shown").await, own);
        let bookmark = watch.next().await;
        assert_eq!(bookmark["type"], "BOOKMARK");
        selected.expect("DELETED shown").await;
        assert_eq!(s.via.read(&shown).await, own);
        assert_eq!(s.via.names(&format!("{within}?labelSelector=!own")).await, ["b"]);

        s.via.delete(&shown).await;
        let (_second, other) = s.second_instance().await;
        let mut resumed = other.watch(&s.watch_from(&version(&bookmark["object"]))).await;
        for watch in [&mut watch, &mut resumed] {
            watch.expect("DELETED shown").await;
            assert_eq!(watch.expect("ADDED shown").await["spec"]["colour"], "shown-red");
        }
        selected.expect("ADDED shown").await;
        for event in ["DELETED shown", "ADDED shown", "DELETED shown", "ADDED shown"] {
            socket.expect(event).await;
        }
        assert_eq!(s.via.read(&shown).await["spec"]["colour"], "shown-red");
        s.via.watch(&s.watch_from(&version(&own))).await.expect_error(410).await;
    }
}

/// Runs the same commands through the proxy and without it, and compares all that they print.
pub async fn own_objects_behave_as_without_the_proxy(mut s: Scene) {
    let collection = format!("/api/v1/namespaces/{}/secrets", s.both);
    s.merge_built_in("", "secrets", &collection).await;
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "applied", "labels": {"app": "a"}}});
    let (file, within) = (s.manifest(secret), format!("-n {}", s.both));
    let commands = [
        // kubectl sends this one in protobuf.
        "create secret generic mine --from-literal a=1".into(),
        "create secret generic mine".into(),
        format!("apply {file}"),
        format!("apply {file} --server-side"),
        format!("replace {file}"),
        r#"patch secret mine -p {"stringData":{"a":"2"}}"#.into(),
        "label secret mine app=a".into(),
        "wait secret/mine --for jsonpath={.data.a}=Mg==".into(),
        "get secrets -l app -o custom-columns=NAME:.metadata.name,A:.data.a".into(),
        "get secret missing".into(),
        "delete secret missing".into(),
        "delete secret mine".into(),
        "wait secret/mine --for delete".into(),
        "delete secrets -l app".into(),
    ];
    let server = s.upstreams.plain.as_ref().unwrap_or(&s.upstreams.kcp);
    let prefix =
        if s.upstreams.plain.is_some() { String::new() } else { format!("/clusters/{}", s.consumer.path) };
    s.proxy.setup.write("unproxied", server.kubeconfig(&prefix, json!({"token": "admin-token"})));
    let (direct, kubectl) = (proxy::Kubectl(s.proxy.setup.path("unproxied")), s.kubectl().await);
    let mut printed = [Vec::new(), Vec::new()];
    for (kubectl, printed) in [&direct, &kubectl].into_iter().zip(&mut printed) {
        for command in &commands {
            let output = kubectl.run(&format!("{command} {within}")).await;
            // `kubectl wait` sometimes logs the end of its own watch.
            let errors = output.stderr.lines().filter(|line| !line.contains("context canceled"));
            printed.push((command, output.code, output.stdout, errors.collect::<String>()));
        }
    }
    assert_eq!(printed[0], printed[1]);
    assert_eq!(printed[0].iter().filter(|(_, code, ..)| *code != 0).count(), 3, "{printed:?}");

    let url = format!("{collection}/mine");
    let created = s.via.create(&collection, json!({"metadata": {"name": "mine"}})).await;
    let watching =
        ["secrets", "secret mine"].map(|what| kubectl.spawn(&format!("get {what} {within} -w -L step")));
    let waiting =
        kubectl.spawn(&format!("wait secret/mine {within} --for jsonpath={{.metadata.labels.step}}=last"));
    eventually!(watching.iter().all(|it| it.log().contains("mine")));
    let mut one = s
        .via
        .watch(&format!(
            "{collection}?watch=1&fieldSelector=metadata.name%3Dmine&resourceVersion={}",
            version(&created)
        ))
        .await;
    let mut listed = s.via.read(&collection).await["items"][0].take();
    listed["metadata"]["labels"] = json!({"step": "last"});
    let updated = s.via.send("PUT", &url, &listed).await.ok();
    s.via.send("PUT", &url, &listed).await.status(409);
    assert_eq!(one.expect("MODIFIED mine").await, updated);
    eventually!(
        watching.iter().all(|it| it.log().contains("last")) && waiting.log().contains("condition met")
    );

    s.via.delete(&collection).await;
    assert_eq!(s.via.names(&collection).await, ["shared"]);
    assert_eq!(s.consumer.admin.names(&collection).await, [""; 0]);
}

pub async fn a_leader_is_elected_beside_replicas(mut s: Scene) {
    let leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
    s.merge_built_in("coordination.k8s.io", "leases", leases).await;
    let candidates = Informers::start(&[Kind::Leader], &s.kubectl().await.0, &s.group).await;
    candidates.converge(async || json!({"first": "led", "second": "led"})).await;
    let names = s.via.names(leases).await;
    assert!(names.contains(&s.group) && names.contains(&"shared".into()), "{names:?}");
}

pub async fn own_objects_outlast_the_source(mut s: Scene) {
    let plain = s.upstreams.plain.clone().unwrap();
    let mut relay = Relay::to(plain.port).await;
    let relayed = Server { port: relay.port, ca: plain.ca };
    s.proxy.setup.write("plain", relayed.kubeconfig("", json!({"token": "vwproxy-token"})));
    s.merge().await;
    assert_eq!(s.via.names(&s.all()).await, ["shown"]);
    relay.stop().await;
    // The second proxy has never reached the source.
    for restarts in [false, true] {
        if restarts {
            s.proxy.restart().await;
        }
        let (own, url) = (s.add_own("mine").await, format!("{}/mine", s.within(&s.both)));
        assert_eq!(s.via.read(&url).await, own);
        s.via.patch(&url, json!({"spec": {"colour": "blue"}})).await;
        for url in [s.all(), format!("{}?watch=1", s.all()), format!("{}/shown", s.within(&s.both))] {
            s.via.get(&url).await.status(503);
        }
        s.via.delete(&url).await;
        let resources = s.via.get(&format!("/apis/{}/v1", s.group)).await;
        assert_eq!((resources.code, resources.headers.get("warning")), (200, None));
        // `ok` fails on a warning.
        s.kubectl().await.ok("get namespaces").await;
    }
}

pub async fn a_merged_list_has_only_what_the_caller_may_read(mut s: Scene) {
    s.merge().await;
    s.add_own("mine").await;
    let rule = |verbs: &[&str]| json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": verbs});
    s.consumer.grant("alice", Some(&s.both), rule(READ)).await;
    s.consumer.grant("bob", Some(&s.both), rule(&["create"])).await;
    assert_eq!(s.via.user("alice").names(&s.within(&s.both)).await, ["mine", "shown"]);
    let shown = format!("{}/shown", s.within(&s.both));
    for (user, url) in [("alice", s.all()), ("bob", s.within(&s.both)), ("bob", shown)] {
        let direct = s.consumer.admin.user(user).get(&url).await.status(403);
        assert_eq!(s.via.user(user).get(&url).await.status(403), direct);
    }
}
