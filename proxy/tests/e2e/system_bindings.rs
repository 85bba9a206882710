//! `systemBindings` on real kcp.

use futures_util::future::join_all;

use crate::{
    eventually,
    harness::{fake::BINDINGS, policies::causes, scene::unique, space::*, websocket::*, *},
};

struct Offered {
    scene: Scene,
    group: String,
    /// The collection's URL in the namespace `default`.
    url: String,
}

impl Offered {
    /// Offers an export that has a permission claim on Secrets.
    async fn new(mut scene: Scene) -> Self {
        let group = unique("db") + ".example.io";
        let schemas = [
            scene.provider.add_schema(&group, "Database", "Namespaced").await,
            scene.provider.add_schema(&group, "Region", "Cluster").await,
        ];
        scene.provider.export(&schemas).await;
        let claims =
            json!({"spec": {"permissionClaims": [{"group": "", "resource": "secrets", "all": true}]}});
        scene.provider.admin.patch(&format!("{EXPORTS}/catalog"), claims).await;
        let binding = json!({"workspaces": scene.here(), "export": {"workspace": scene.provider.path, "name": "catalog"}});
        scene.set_policies(json!({"systemBindings": [binding]})).await;
        let lacking = scene.proxy.setup.run("check --config proxy.json").await.failed();
        for rule in [
            "[apiexports], verbs: [bind]",
            "[apiresourceschemas], verbs: [get]",
            "[apibindings], verbs: [create]",
        ] {
            assert_has(&lacking, rule);
        }
        scene.allow_system_bindings().await;
        assert_has(
            &scene.proxy.setup.run("check --config proxy.json").await.ok(),
            "systemBindings[0] applies in 1 workspace",
        );
        Self { scene, url: format!("/apis/{group}/v1/namespaces/default/databases"), group }
    }

    fn database(&self, name: &str) -> Value {
        json!({"apiVersion": format!("{}/v1", self.group), "kind": "Database", "metadata": {"name": name}, "spec": {"size": 1}})
    }

    async fn bindings(&self) -> Vec<Value> {
        let mut all = self.scene.consumer.admin.read(BINDINGS).await["items"].as_array().unwrap().clone();
        all.retain(|binding| binding["spec"]["reference"]["export"]["name"] == "catalog");
        all
    }
}

pub async fn the_first_create_binds_and_open_watches_see_it(scene: Scene) {
    let it = Offered::new(scene).await;
    let (Offered { scene, group, url }, kubectl) = (&it, it.scene.kubectl().await);
    let (via, discovery) = (&scene.via, format!("/apis/{group}/v1"));
    assert_has(
        &kubectl.ok(&format!("api-resources --api-group {group} -o wide")).await,
        "true Database delete,deletecollection,get",
    );
    assert_has(&kubectl.ok("explain databases").await, "KIND: Database");
    assert_has(&kubectl.run("get databases,regions -A").await.stderr, "No resources found");
    assert_has(&kubectl.run("get database a").await.failed(), &format!("databases.{group} \"a\" not found"));
    let (promised, empty) = (via.read(&discovery).await, via.read(url).await);
    assert_eq!((names(&empty).len(), &empty["kind"]), (0, &json!("DatabaseList")));
    assert_eq!(via.accept(METADATA_LIST).read(url).await["kind"], "PartialObjectMetadataList");
    for path in
        [url.replace("/v1/", "/v2/"), url.replace("databases", "regions"), url.replace("databases", "others")]
    {
        assert_eq!(via.get(&path).await.code, 404, "{path}");
    }
    assert_eq!(via.at(&scene.provider.path).get(url).await.code, 404);
    assert!(via.watch(&format!("{url}?watch=1&timeoutSeconds=1")).await.rest().await.is_empty());
    via.watch(&format!("{url}?watch=1&resourceVersion=77")).await.expect_error(410).await;

    let resumed = format!("{url}?watch=1&resourceVersion={}", version(&empty));
    let initial = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let mut watches = vec![
        via.watch(&format!("{url}?watch=1&{initial}")).await,
        via.watch(&resumed).await,
        via.http1().accept(TABLE).watch(&format!("{discovery}/databases?watch=1")).await,
    ];
    assert_eq!(
        watches[0].next().await["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"],
        "true"
    );
    let following = kubectl.spawn("get databases --watch");
    let browser = like_a_browser(&scene.proxy.client().at(&scene.consumer.path), "admin-token");
    let mut websocket = WebSocketWatch::open(&browser, &resumed).await;

    // None of these is an authorized create.
    let file = scene.manifest(it.database("first"));
    for how in ["create", "apply", "apply --server-side"] {
        assert_has(&kubectl.run(&format!("{how} {file} --dry-run=server")).await.ok(), "(server dry run)");
    }
    assert_has(&kubectl.run(&format!("diff {file}")).await.failed(), "+  size: 1");
    scene
        .consumer
        .grant(
            "alice",
            None,
            json!({"apiGroups": [group], "resources": ["databases"], "verbs": ["list", "patch"]}),
        )
        .await;
    let (alice, apply) = (via.user("alice"), format!("{url}/first?fieldManager=test"));
    alice.send("POST", url, &it.database("first")).await.status(403);
    let applying = alice.with("content-type", "application/apply-patch+yaml");
    applying.try_send("PATCH", &apply, it.database("first").to_string().into()).await.unwrap().status(403);
    via.user("nobody").send("POST", url, &it.database("first")).await.status(401);
    assert_eq!(via.user("bob").get(url).await.code, 403);
    for method in ["PUT", "PATCH", "DELETE"] {
        via.send(method, &format!("{url}/first"), &it.database("first")).await.status(404);
    }
    assert!(alice.names(url).await.is_empty() && it.bindings().await.is_empty());

    assert_has(&kubectl.ok(&format!("apply {file}")).await, "first created");
    websocket.expect("ADDED first").await;
    let [binding] = &it.bindings().await[..] else { panic!("not one binding") };
    assert_eq!(
        (&binding["status"]["phase"], &binding["spec"]["permissionClaims"]),
        (&json!("Bound"), &Value::Null)
    );
    eventually!(following.log().contains("first"));
    // A client that listed before the binding existed, and starts its watch afterwards.
    watches.push(via.watch(&resumed).await);
    via.patch(&format!("{url}/first"), json!({"spec": {"size": 2}})).await;
    via.create(url, it.database("second")).await;
    for watch in &mut watches {
        watch.expect("ADDED first").await;
        while name(&watch.next().await["object"]) != "second" {}
    }
    eventually!(following.log().contains("second"));

    let entries = |list: Value| {
        let mut entries = list["resources"].as_array().unwrap().clone();
        for entry in &mut entries {
            entry.as_object_mut().unwrap().remove("storageVersionHash");
            entry["verbs"].as_array_mut().unwrap().sort_by_key(Value::to_string);
        }
        entries.sort_by_key(|entry| entry["name"].to_string());
        entries
    };
    eventually!(entries(scene.consumer.admin.read(&discovery).await).len() == 2);
    assert_eq!(entries(scene.consumer.admin.read(&discovery).await), entries(promised.clone()));
    assert_eq!(entries(via.read(&discovery).await), entries(promised));

    // Once the binding is deleted, the type is unbound and empty again.
    scene.consumer.admin.delete(&format!("{BINDINGS}/{}", name(binding))).await;
    eventually!(it.bindings().await.is_empty() && via.get(url).await.json() == empty);
}

pub async fn concurrent_first_writes_make_one_binding(scene: Scene) {
    let mut it = Offered::new(scene).await;
    let rule = json!({"name": "small", "match": {"group": it.group, "resources": ["*"]}, "validations": [{"expression": "object.spec.size < 2"}]});
    it.scene.set_policies(json!({"admission": {"rules": [rule]}})).await;
    let mut large = it.database("large");
    large["spec"]["size"] = 2.into();
    assert_eq!(
        causes(&it.scene.via.send("POST", &format!("{}?dryRun=All", it.url), &large).await),
        ["spec.size"]
    );
    assert!(it.bindings().await.is_empty());

    let (second, other) = it.scene.second_instance().await;
    let create = async |index: usize| {
        let (via, name) = ([&it.scene.via, &other][index % 2], format!("d{index}"));
        if index < 4 {
            return via.create(&it.url, it.database(&name)).await;
        }
        let (applying, url) = (
            via.with("content-type", "application/apply-patch+yaml"),
            format!("{}/{name}?fieldManager=test", it.url),
        );
        applying.try_send("PATCH", &url, it.database(&name).to_string().into()).await.unwrap().ok()
    };
    let (_, refused) = tokio::join!(join_all((0..8).map(create)), other.send("POST", &it.url, &large));
    assert_eq!(causes(&refused), ["spec.size"]);
    assert_eq!((it.scene.consumer.admin.names(&it.url).await.len(), it.bindings().await.len()), (8, 1));
    assert_eq!(
        it.scene.proxy.metric("system_bindings_total").await + second.metric("system_bindings_total").await,
        1.0
    );
}
