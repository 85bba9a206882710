//! Which watches the proxy opens on each shard, and which hosts it dials, from scripted upstreams.

use crate::{
    eventually,
    harness::{fake::*, proxy::Setup, store::Store, *},
};

const SHARDS: &str = "/clusters/root/apis/core.kcp.io/v1alpha1/shards";

/// Makes `fake` a shard with these clusters, each with the namespace `both`. `masters` may read across them.
fn make_shard(fake: &Fake, clusters: &[&str]) -> Store {
    let store = Store::starting_at(500);
    for cluster in clusters {
        let claim = json!({"metadata": {"annotations": {"kcp.io/path": format!("root:{cluster}")}}});
        store.write(cluster, "logicalclusters", "/cluster", Some(claim));
        store.write(cluster, "namespaces", "/both", Some(json!({})));
    }
    let shard = store.clone();
    fake.on("/clusters/", move |seen| {
        let rest = seen.target.strip_prefix("/clusters/")?.trim_start_matches("root:");
        let (cluster, path) = rest.split_at(rest.find('/')?);
        let is_stored = path.starts_with("/api/v1/namespaces") || path.contains("/logicalclusters");
        (is_stored && seen.headers["authorization"] == "Bearer masters-token")
            .then(|| ScriptedResponse::Stored(shard.respond(cluster, path)))
    });
    store
}

fn shard(name: &str, fake: &Fake) -> Value {
    json!({"metadata": {"name": name}, "spec": {"baseURL": fake.server.url()}})
}

/// The collections that `fake` has been asked to watch, apart from the widgets.
fn watched(fake: &Fake) -> Vec<String> {
    let targets =
        fake.seen("watch=").into_iter().map(|seen| seen.target.split('?').next().unwrap().to_owned());
    let mut targets: Vec<String> = targets.filter(|target| !target.contains("widgets")).collect();
    targets.sort();
    targets
}

const INDEX: [&str; 2] =
    ["/clusters/*/api/v1/namespaces", "/clusters/*/apis/core.kcp.io/v1alpha1/logicalclusters"];

async fn all_see(proxy: &Proxy, consumers: &[&str], expected: &[&str]) {
    for consumer in consumers {
        assert_eq!(
            proxy.client().at(&format!("root:{consumer}")).user("alice").names(WIDGETS).await,
            expected
        );
    }
}

fn add_widgets(fake: &Fake) {
    fake.list(
        "provider/apis/example.io/v1/widgets",
        list(&[object("both", "old", 3), object("new", "new", 4)], 10),
    );
}

pub async fn an_open_wildcard_replaces_watches_per_workspace() {
    for (user, expected) in [("masters", 2), ("vwproxy", 7)] {
        let fake = Fake::start("h2").await;
        let store = make_shard(&fake, &["provider", "a", "b", "c"]);
        add_widgets(&fake);
        let setup = fake.setup(json!({"resyncSeconds": 1}));
        setup.write("kcp", fake.server.kubeconfig("", json!({"token": format!("{user}-token")})));
        let proxy = setup.start().await;
        all_see(&proxy, &["a", "b", "c"], &["old"]).await;
        let distinct = || watched(&fake).into_iter().collect::<std::collections::BTreeSet<_>>().len();
        eventually!(distinct() == expected);
        if user == "vwproxy" {
            continue;
        }

        // For an idle shard, the proxy fetches only the revision, and does not list all namespaces again.
        eventually!(fake.seen("*/api/v1/namespaces?limit=1").len() > 2);
        assert_eq!(watched(&fake), INDEX);
        // A shard whose watch is stuck is listed again, and only the changed workspace sees a difference.
        store.state().lag = std::time::Duration::from_secs(3600);
        store.write("a", "namespaces", "/new", Some(json!({})));
        eventually!(proxy.client().at("root:a").user("alice").names(WIDGETS).await == ["new", "old"]);
        all_see(&proxy, &["b", "c"], &["old"]).await;
    }
}

pub async fn each_shard_has_one_watch_per_type() {
    let (front, first, second) = (Fake::start("h2").await, Fake::start("h2").await, Fake::start("h2").await);
    add_widgets(&front);
    make_shard(&first, &["provider", "a", "b"]);
    let store = make_shard(&second, &["c", "d"]);
    first.list(SHARDS, list(&[shard("first", &first), shard("second", &second)], 1));
    let mut setup = front.setup(json!({}));
    setup.config["upstream"]["shards"] = json!({"kubeconfig": "shards", "route": false});
    let both = servers::Server { port: first.server.port, ca: first.server.ca.clone() + &second.server.ca };
    setup.write("shards", both.kubeconfig("", json!({"token": "masters-token"})));
    let mut proxy = setup.start().await;

    all_see(&proxy, &["a", "b", "c", "d"], &["old"]).await;
    eventually!(watched(&first) == INDEX && watched(&second) == INDEX);
    assert_eq!(watched(&front), [""; 0]);
    assert_has(&proxy.status_table().await, "root:d d second 1 - -");

    // The shard has a workspace and a namespace whose events have not reached the index.
    store.state().lag = std::time::Duration::from_secs(3600);
    store.write("late", "logicalclusters", "/cluster", Some(json!({})));
    store.write("late", "namespaces", "/new", Some(json!({})));
    all_see(&proxy, &["late"], &["new"]).await;
    assert_has(
        &proxy.client().at("root:nowhere").user("alice").get(WIDGETS).await.status(503),
        "no shard has it",
    );

    // A shard that denies the proxy makes only its own workspaces unavailable.
    second.respond("/clusters/", 403, status(403));
    store.end_watches();
    eventually!(proxy.client().at("root:c").user("alice").get(WIDGETS).await.code == 503);
    assert_has(&proxy.status_table().await, &format!("second {} False", second.server.url()));
    all_see(&proxy, &["a", "b"], &["old"]).await;

    // A 401 for the proxy's credential becomes a 503, since the caller's token is not at fault.
    first.respond(SHARDS, 401, status(401));
    proxy.restart().await;
    eventually!(proxy.process.log().contains("upstream.shards cannot list Shards"));
    assert_has(&proxy.client().at("root:a").user("alice").get(WIDGETS).await.status(503), "upstream.shards");
}

pub async fn only_shards_are_dialled() {
    let (fake, far, stranger) = (Fake::start("h2").await, Fake::start("h2").await, Fake::start("h2").await);
    let setup = Setup::new(json!({"upstream": {"kubeconfig": "kcp"}}));
    let cas = [&fake, &far, &stranger].map(|fake| fake.server.ca.clone()).concat();
    let upstream = servers::Server { port: fake.server.port, ca: cas };
    setup.write("kcp", upstream.kubeconfig("", json!({"token": "vwproxy-token"})));
    let mut proxy = setup.start().await;
    let (via, own) = (proxy.client().user("alice"), format!("https://127.0.0.1:{}", proxy.setup.port));

    let service = "/services/apiexport/provider/catalog";
    let published = [&fake, &far, &stranger].map(|fake| fake.server.url() + service);
    let slice = json!({"metadata": {"name": "catalog"}, "status": {"endpoints": published.each_ref().map(|url| json!({"url": url}))}});
    fake.respond(SLICES, 200, slice);
    let urls = async || {
        let slice = via.at("root:provider").read(&format!("{SLICES}/catalog")).await;
        slice["status"]["endpoints"]
            .as_array()
            .unwrap()
            .iter()
            .map(|endpoint| endpoint["url"].clone())
            .collect::<Vec<_>>()
    };
    // An outage gives 503, since a client would cache a wrong URL. A 403 on Shards does not.
    fake.respond(SHARDS, 500, status(500));
    via.at("root:provider").get(&format!("{SLICES}/catalog")).await.status(503);
    fake.respond(SHARDS, 403, status(403));
    proxy.restart().await;
    assert_eq!(urls().await, [&(own.clone() + service), &published[1], &published[2]].map(|url| json!(url)));
    assert_has(&proxy.process.log(), "leads around vwproxy");

    let mut standalone = shard("far", &stranger);
    standalone["spec"]["virtualWorkspaceURL"] = far.server.url().into();
    fake.list(SHARDS, list(&[shard("near", &fake), standalone], 1));
    let expected =
        [format!("{own}/shards/near{service}"), format!("{own}/shards/far{service}"), published[2].clone()];
    eventually!(urls().await == expected);

    let target = format!("{service}/clusters/*/apis/example.io/v1/widgets?a=%2f");
    via.get(&format!("/shards/far{target}")).await;
    assert_eq!(far.seen(&target)[0].headers["authorization"], "Bearer alice-token");
    for refused in [
        format!("/shards/stranger{service}"),
        format!("/shards/127.0.0.1:{}{service}", stranger.server.port),
        "/shards/far/clusters/root/api".into(),
        "/shards/far/services/cache/x".into(),
        "/shards/far/services/apiexport/%2e%2e/%2e%2e/clusters/root/api".into(),
    ] {
        via.get(&refused).await.status(404);
    }
    assert_eq!((far.seen("").len(), stranger.seen("").len()), (1, 0));

    // A new Shard is shown at once, and no Shard's URL is the start of another's endpoints.
    let shards = [("far2", &stranger), ("far", &far)].map(|(name, fake)| {
        let url = fake.server.url();
        json!({"metadata": {"name": name}, "spec": {"baseURL": url, "virtualWorkspaceURL": url}})
    });
    fake.list(SHARDS, list(&shards, 2));
    let shown = via.read(SHARDS).await["items"].take();
    let shown = [0, 1].map(|index| shown[index]["spec"]["virtualWorkspaceURL"].clone());
    assert_eq!(shown, ["far2", "far/"].map(|end| json!(format!("{own}/shards/{end}"))));
    via.get(&format!("/shards/far/{target}")).await;
    assert_eq!(far.seen("").pop().unwrap().target, target);
    assert_eq!(far.seen("").len(), 2);
}

pub async fn a_silent_shard_holds_up_no_lookup_on_another() {
    let (first, silent) = (Fake::start("h2").await, Fake::start("h2").await);
    first.allow_streams(100);
    silent.allow_streams(100);
    let store = make_shard(&first, &["a"]);
    silent.on("/", |_| Some(ScriptedResponse::Silence));
    first.list(SHARDS, list(&[shard("first", &first), shard("silent", &silent)], 1));
    let mut setup = first.setup(json!({"unprovenPerSecond": 0}));
    setup.config["upstream"]["shards"] = json!({"kubeconfig": "shards", "route": true});
    let both = servers::Server { port: first.server.port, ca: first.server.ca.clone() + &silent.server.ca };
    setup.write("shards", both.kubeconfig("", json!({"token": "masters-token"})));
    let proxy = setup.start().await;
    let via = proxy.client().user("alice").connected().await;
    via.at("a").read("/api").await;

    store.state().lag = std::time::Duration::from_secs(3600);
    store.write("late", "logicalclusters", "/cluster", Some(json!({})));
    let unknown: Vec<Client> = (0..200).map(|index| via.at(&format!("unknown{index}"))).collect();
    let late = async {
        eventually!(silent.seen("/unknown").len() >= 50);
        via.at("late").read("/api").await;
    };
    tokio::select! {
        _ = futures_util::future::select_all(unknown.iter().map(|client| Box::pin(client.get("/api")))) => {
            panic!("the new workspace waited for the silent shard")
        }
        () = late => {}
    }
}
