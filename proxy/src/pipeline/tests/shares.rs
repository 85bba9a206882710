//! Shares in paused time: how soon a change takes effect, what an outage does, and what unread Shares cost.

use std::collections::HashSet;

use tokio::time::{Instant, sleep};

use super::*;

const SHARDS: [&str; 2] = ["one", "two"];

/// A kcp whose Shares are on two shards. `provider` is on the first, and `other` on the second.
#[derive(Clone)]
struct Sharing {
    kcp: Kcp,
    shards: [Store; 2],
    /// The names of the Shares whose users may read.
    granted: Arc<Mutex<HashSet<String>>>,
    /// The code with which the second shard refuses to list and watch Shares.
    second_shards_error: Arc<Mutex<Option<u16>>>,
}

impl Sharing {
    fn new() -> Self {
        let kcp = Kcp::new();
        ["shares", "other"].into_iter().for_each(|name| kcp.add_workspace(name, "root"));
        lock(&kcp.serving).push("other".into());
        lock(&kcp.resources)["resources"][0]["verbs"] = json!(["create"]);
        kcp.store.write("consumer", "namespaces", "/default", Some(json!({})));
        for cluster in ["provider", "other"] {
            let metadata =
                json!({"creationTimestamp": "1", "annotations": {"kcp.io/path": format!("root:{cluster}")}});
            kcp.store.write(cluster, "logicalclusters", "/cluster", Some(json!({"metadata": metadata})));
            kcp.store.write(cluster, "apiexports", "/catalog", Some(json!({})));
            kcp.store.write(cluster, "widgets", &format!("default/of-{cluster}"), Some(json!({})));
        }
        let (granted, second_shards_error) = Default::default();
        let sharing =
            Self { kcp, shards: SHARDS.map(|_| Store::starting_at(100)), granted, second_shards_error };
        sharing.bind("provider");
        sharing
    }

    fn bind(&self, provider: &str) {
        let binding = json!({
            "metadata": {"creationTimestamp": "2"}, "spec": {"reference": {"export": {"name": "catalog"}}},
            "status": {"phase": "Bound", "apiExportClusterName": provider},
        });
        self.kcp.store.write("consumer", "apibindings", &format!("/{provider}"), Some(binding));
    }

    fn shard_of(&self, cluster: &str) -> &Store {
        &self.shards[usize::from(cluster == "other")]
    }

    fn stored(&self, cluster: &str, name: &str) -> Value {
        match self.shard_of(cluster).respond(cluster, &format!("/apis/g/v/shares/{name}")) {
            Reply::Json(200, share) => share,
            _ => Value::Null,
        }
    }

    /// Creates a Share of widgets, or changes its spec.
    fn share(&self, cluster: &str, name: &str, keys: Value) {
        let (mut share, created) =
            (self.stored(cluster, name), 3_000_000 + self.shard_of(cluster).state().revision);
        if share.is_null() {
            let metadata = json!({"uid": format!("{cluster}-{created}"), "creationTimestamp": created.to_string(), "generation": 0});
            share = json!({"metadata": metadata, "spec": {"group": "example.io", "resource": "widgets", "export": "catalog", "all": true}});
        }
        json_patch::merge(&mut share["spec"], &keys);
        share["metadata"]["generation"] = (share["metadata"]["generation"].as_u64().unwrap() + 1).into();
        self.shard_of(cluster).write(cluster, "shares", &format!("/{name}"), Some(share));
    }

    fn grant(&self, name: &str) {
        lock(&self.granted).insert(format!("system:vwproxy:share:{name}"));
    }

    /// The reason of the condition `Ready`.
    fn reason(&self, cluster: &str, name: &str) -> Value {
        self.stored(cluster, name)["status"]["conditions"][3]["reason"].take()
    }

    fn fail_second_shard(&self, code: Option<u16>) {
        *lock(&self.second_shards_error) = code;
        self.shards[1].end_watches();
    }

    fn proxy(&self, limits: Value) -> Proxy {
        let sharing = self.clone();
        let backends = Backends::in_memory(Arc::new(move |request| to_response(sharing.respond(request))));
        let server = backends.kcp.as_ref().unwrap().own.server();
        let endpoints = SHARDS
            .map(|shard| json!({"url": format!("{server}/services/apiexport/{shard}/sharing.vwproxy.io")}));
        self.kcp.store.write(
            "shares",
            "apiexportendpointslices",
            "/vwproxy",
            Some(json!({"status": {"endpoints": endpoints}})),
        );
        let config = config(json!({"shares": {"workspace": "root:shares"}, "limits": limits}));
        Proxy(Pipeline::new(Generation::new(config, backends, Authenticator::default(), None).unwrap()))
    }

    fn respond(&self, request: Request) -> Reply {
        let (target, user) = (request.uri().to_string(), request.headers().get("impersonate-user"));
        let is_granted = user.map(|user| lock(&self.granted).contains(user.to_str().unwrap()));
        let is_of_provider =
            target.starts_with("/clusters/provider/") || target.starts_with("/clusters/other/");
        assert!(
            user.is_some() || !is_of_provider || !target.contains("/widgets"),
            "{target} was read as the proxy"
        );
        if is_granted == Some(false) {
            return Reply::Json(403, json!({}));
        }
        let Some(rest) = target.strip_prefix("/services/apiexport/") else {
            return self.kcp.respond(request);
        };
        lock(&self.kcp.seen).push(format!("{} {target}", request.method()));
        let shard = usize::from(rest.starts_with(SHARDS[1]));
        if let Some(code) = lock(&self.second_shards_error).filter(|_| shard == 1 && rest.contains("/shares"))
        {
            return Reply::Json(code, json!({}));
        }
        let rest = rest.split_once("/clusters/").unwrap().1;
        let (cluster, path) = rest.split_at(rest.find('/').unwrap());
        if request.method() == "GET" {
            return self.shards[shard].respond(cluster, path);
        }
        let body = request.into_body().collect().now_or_never().unwrap().unwrap().to_bytes();
        let (patch, name) =
            (serde_json::from_slice::<Value>(&body).unwrap(), path.rsplit('/').nth(1).unwrap());
        let mut share = self.stored(cluster, name);
        if share["metadata"]["resourceVersion"] != patch["metadata"]["resourceVersion"] {
            return Reply::Json(409, json!({}));
        }
        share["status"] = patch["status"].clone();
        self.shards[shard].write(cluster, "shares", &format!("/{name}"), Some(share));
        Reply::Json(200, json!({}))
    }
}

/// The names that the consumer lists, or the response's code.
async fn seen(proxy: &Proxy) -> String {
    let response = proxy.get("root:consumer", WIDGETS).await;
    if response.status() != 200 {
        return response.status().as_u16().to_string();
    }
    let list = json_of(response).await;
    let names = list["items"].as_array().unwrap().iter().map(|it| it["metadata"]["name"].as_str().unwrap());
    names.collect::<Vec<_>>().join(" ")
}

async fn seconds(count: u64) {
    sleep(Duration::from_secs(count)).await;
}

#[tokio::test(start_paused = true)]
async fn a_share_and_its_grant_take_effect_in_time() {
    let sharing = Sharing::new();
    let proxy = sharing.proxy(json!({}));
    assert_eq!(seen(&proxy).await, "404");
    sharing.share("provider", "plans", json!({}));
    seconds(2).await;
    assert_eq!((seen(&proxy).await, sharing.reason("provider", "plans")), ("404".into(), json!("Forbidden")));
    sharing.grant("plans");
    seconds(15).await;
    assert_eq!(
        (seen(&proxy).await, sharing.reason("provider", "plans")),
        ("of-provider".into(), json!("Ready"))
    );

    let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
    assert_eq!(watch.next().await, "ADDED of-provider");
    let changed = Instant::now();
    sharing.share("provider", "plans", json!({"all": null, "selector": {"matchLabels": {"a": "b"}}}));
    assert_eq!((watch.next().await, seen(&proxy).await), ("ERROR 410".into(), String::new()));
    assert!(changed.elapsed() <= Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn every_end_of_access_deletes_the_objects_from_open_watches_in_time() {
    type End = fn(&Sharing);
    let endings: [(&str, u64, End); 7] = [
        ("the type", 5, |it| {
            lock(&it.kcp.serving).clear();
            it.kcp.store.end_watches();
        }),
        ("the grant, and the source's watch", 60, |it| {
            lock(&it.granted).clear();
            it.kcp.store.end_watches();
        }),
        ("the Share", 2, |it| it.shards[0].write("provider", "shares", "/plans", None)),
        ("the binding", 2, |it| it.kcp.store.write("consumer", "apibindings", "/provider", None)),
        ("except", 2, |it| {
            it.share("provider", "plans", json!({"consumers": {"except": ["root:consumer"]}}))
        }),
        ("the grant", 60, |it| lock(&it.granted).clear()),
        ("the export", 60, |it| it.kcp.store.write("provider", "apiexports", "/catalog", None)),
    ];
    // The end falls at different points between the Share's checks and its copy's.
    for ((what, limit, end), wait) in endings.into_iter().flat_map(|it| [1, 46, 100].map(|wait| (it, wait))) {
        let sharing = Sharing::new();
        sharing.share("provider", "plans", json!({}));
        sharing.grant("plans");
        let proxy = sharing.proxy(json!({}));
        let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
        assert_eq!(watch.next().await, "ADDED of-provider");
        seconds(wait).await;
        let ended = Instant::now();
        end(&sharing);
        assert_eq!(
            [watch.next().await, watch.next().await],
            ["DELETED of-provider", "ERROR 410"],
            "{what} after {wait} s"
        );
        assert_eq!(seen(&proxy).await, "404", "{what}");
        assert!(ended.elapsed() <= Duration::from_secs(limit), "{what}: {:?}", ended.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_is_not_known_gives_503_and_never_404() {
    let sharing = Sharing::new();
    sharing.kcp.store.write("consumer", "apibindings", "/provider", None);
    sharing.bind("other");
    sharing.share("other", "plans", json!({}));
    sharing.grant("plans");
    let running = sharing.proxy(json!({}));
    assert_eq!(seen(&running).await, "of-other");
    let mut watch = Watch::open(&running, "root:consumer", "watch=1").await;
    assert_eq!(watch.next().await, "ADDED of-other");

    sharing.fail_second_shard(Some(503));
    let started = sharing.proxy(json!({}));
    assert_eq!([seen(&running).await, seen(&started).await], ["of-other", "503"]);
    assert_eq!(started.get("root:consumer", "/apis/example.io/v1").await.status(), 503);
    // A workspace without such a binding has nothing to wait for.
    assert_eq!(started.get("root:shares", WIDGETS).await.status(), 404);
    seconds(35).await;
    assert_eq!((seen(&running).await, watch.next().await), ("503".into(), "end".into()));
    let groups = json_of(running.get("root:consumer", "/apis").await).await;
    assert_eq!(groups["groups"][0]["name"], "example.io");

    sharing.fail_second_shard(None);
    seconds(10).await;
    assert_eq!([seen(&running).await, seen(&started).await], ["of-other", "of-other"]);
}

#[tokio::test(start_paused = true)]
async fn instances_write_a_status_once_and_tire_of_a_quarrel() {
    let sharing = Sharing::new();
    sharing.grant("plans");
    let _agreeing = [(); 3].map(|()| sharing.proxy(json!({})));
    ["plans", "ungranted"].into_iter().for_each(|name| sharing.share("provider", name, json!({})));
    seconds(5).await;
    let writes = || sharing.kcp.seen("PATCH").len();
    let (settled, stored) = (writes(), sharing.stored("provider", "ungranted"));
    seconds(3_600).await;
    assert!((2..=6).contains(&settled) && writes() == settled, "{settled}, then {}", writes());
    assert_eq!(sharing.stored("provider", "ungranted"), stored);

    // As during a rollout of another limit.
    let _disagreeing = sharing.proxy(json!({"sharesPerProvider": 1}));
    seconds(3_600).await;
    let quarrelled = writes();
    seconds(3_600).await;
    assert!(writes() - quarrelled <= 4 * 13, "{}", writes() - quarrelled);
}

#[tokio::test(start_paused = true)]
async fn a_forged_status_grants_nothing_and_is_corrected() {
    let sharing = Sharing::new();
    sharing.share("provider", "plans", json!({}));
    let mut forged = sharing.stored("provider", "plans");
    forged["status"] = json!({"observedGeneration": 1, "conditions": [{"type": "Ready", "status": "True"}]});
    sharing.shards[0].write("provider", "shares", "/plans", Some(forged));
    let proxy = sharing.proxy(json!({}));
    assert_eq!(seen(&proxy).await, "404");
    seconds(2).await;
    assert_eq!(sharing.reason("provider", "plans"), "Forbidden");
}

#[tokio::test(start_paused = true)]
async fn a_share_that_grows_past_the_limit_is_refused_by_all_instances_until_it_shrinks() {
    let sharing = Sharing::new();
    for (name, label) in [("older", "a"), ("newer", "b")] {
        sharing.share("provider", name, json!({"all": null, "selector": {"matchLabels": {"for": label}}}));
        sharing.grant(name);
    }
    let write = |label: &str, kibibytes: usize| {
        let widget = json!({"metadata": {"labels": {"for": label}}, "spec": "x".repeat(kibibytes << 10)});
        sharing.kcp.store.write("provider", "widgets", &format!("default/{label}"), Some(widget));
    };
    ["a", "b"].into_iter().for_each(|label| write(label, 400));
    let [reading, idle] = [(); 2].map(|()| sharing.proxy(json!({"shareMegabytes": 1})));
    assert_eq!(seen(&reading).await, "a b");

    write("a", 900);
    for _ in 0..10 {
        seconds(10).await;
        seen(&reading).await;
    }
    let writes = sharing.kcp.seen("PATCH").len();
    seconds(600).await;
    assert_eq!(["older", "newer"].map(|name| sharing.reason("provider", name)), ["Ready", "TooLarge"]);
    assert_eq!([seen(&reading).await, seen(&idle).await], ["a", "a"]);
    assert_eq!(sharing.kcp.seen("PATCH").len(), writes);

    write("a", 1);
    seconds(70).await;
    assert_eq!((seen(&idle).await, sharing.reason("provider", "newer")), ("a b".into(), json!("Ready")));
}

#[tokio::test(start_paused = true)]
async fn unread_and_rapidly_edited_shares_cost_little_and_disturb_no_watch() {
    let sharing = Sharing::new();
    sharing.share("provider", "plans", json!({}));
    sharing.grant("plans");
    for name in (0..20).map(|index| format!("unread{index}")) {
        sharing.share("other", &name, json!({}));
        sharing.grant(&name);
    }
    let proxy = sharing.proxy(json!({}));
    let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
    assert_eq!(watch.next().await, "ADDED of-provider");
    seconds(600).await;
    let of_other = || sharing.kcp.seen("/clusters/other/");
    assert!(!of_other().iter().any(|request| request.contains("watch=")), "{:?}", of_other());
    assert_eq!(of_other().iter().filter(|request| request.contains("/widgets")).count(), 20);

    let before = of_other().len();
    for edit in 0..1_000 {
        sharing.share("other", "unread0", json!({"namespaces": [format!("n{edit}")]}));
        sleep(Duration::from_millis(10)).await;
    }
    assert!(of_other().len() - before < 400, "{}", of_other().len() - before);
    sharing.kcp.store.write("provider", "widgets", "default/later", Some(json!({})));
    assert_eq!(watch.next().await, "ADDED later");
}

#[tokio::test(start_paused = true)]
async fn a_shards_404_means_no_shares_only_while_it_has_no_binding() {
    let sharing = Sharing::new();
    sharing.bind("other");
    sharing.fail_second_shard(Some(404));
    let proxy = sharing.proxy(json!({}));
    assert_eq!(seen(&proxy).await, "404");
    seconds(600).await;
    sharing.shards[1].write("other", "apibindings", "/shares", Some(json!({"status": {"phase": "Bound"}})));
    seconds(1).await;
    assert_eq!(seen(&proxy).await, "503");
    sharing.share("other", "plans", json!({}));
    sharing.grant("plans");
    sharing.fail_second_shard(None);
    seconds(5).await;
    assert_eq!(seen(&proxy).await, "of-other");
}

#[tokio::test(start_paused = true)]
async fn a_slice_that_is_made_again_deletes_nothing() {
    let sharing = Sharing::new();
    sharing.share("provider", "plans", json!({}));
    sharing.grant("plans");
    let proxy = sharing.proxy(json!({}));
    let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
    assert_eq!(watch.next().await, "ADDED of-provider");
    for slice in [None, Some(json!({}))] {
        sharing.kcp.store.write("shares", "apiexportendpointslices", "/vwproxy", slice);
        seconds(60).await;
        assert_eq!(seen(&proxy).await, "of-provider");
    }
    sharing.kcp.store.write("provider", "widgets", "default/later", Some(json!({})));
    assert_eq!(watch.next().await, "ADDED later");
}

#[tokio::test(start_paused = true)]
async fn a_list_that_fails_is_reported_unless_the_share_was_ready() {
    let sharing = Sharing::new();
    sharing.share("provider", "plans", json!({}));
    sharing.grant("plans");
    sharing.kcp.fail(Some(("/provider/apis/example.io/v1/widgets", 500)));
    let _first = sharing.proxy(json!({}));
    seconds(2).await;
    assert_eq!(sharing.reason("provider", "plans"), "ListFailed");
    sharing.kcp.fail(None);
    seconds(15).await;
    sharing.kcp.fail(Some(("/provider/apis/example.io/v1/widgets", 500)));
    let second = sharing.proxy(json!({}));
    assert_eq!((seen(&second).await, sharing.reason("provider", "plans")), ("503".into(), json!("Ready")));
}

#[tokio::test(start_paused = true)]
async fn an_inherited_binding_keeps_no_other_provider_out() {
    let sharing = Sharing::new();
    let metadata = json!({"creationTimestamp": "9", "annotations": {"kcp.io/path": "root:provider"}});
    sharing.kcp.store.write("provider", "logicalclusters", "/cluster", Some(json!({"metadata": metadata})));
    sharing.share("provider", "invalid", json!({"all": false}));
    sharing.shards[1].compact();
    sharing.share("other", "plans", json!({}));
    sharing.grant("plans");
    sharing.bind("other");
    assert_eq!(seen(&sharing.proxy(json!({}))).await, "of-other");
}

#[tokio::test(start_paused = true)]
async fn one_providers_watches_leave_room_for_those_of_others() {
    let sharing = Sharing::new();
    sharing.share("provider", "plans", json!({}));
    sharing.grant("plans");
    let proxy = sharing.proxy(json!({"shareMegabytes": 1, "cacheMegabytes": 0}));
    let mut watch = Watch::open(&proxy, "root:consumer", "watch=1").await;
    let mut events = vec![watch.next().await];
    for name in ["a", "b", "c"] {
        let widget = json!({"spec": "x".repeat(900 << 10)});
        sharing.kcp.store.write("provider", "widgets", &format!("default/{name}"), Some(widget));
        events.push(watch.next().await);
    }
    assert_eq!(events, ["ADDED of-provider", "ADDED a", "ADDED b", "ERROR 503"]);
}
