//! Every client follows a minute of writes, while proxy instances are killed and API servers restart.

use std::time::Duration;

use tokio::{
    net::{TcpListener, TcpStream},
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::informers::{Informers, Kind, truth};
use crate::harness::{scene::Upstreams, servers::Owned, *};

const CHURN: Duration = Duration::from_secs(60);
const BETWEEN_KILLS: Duration = Duration::from_secs(6);
const KILLS_BEFORE_RESTARTS: usize = 6;
const NAMESPACES: [&str; 4] = ["n0", "n1", "n2", "n3"];

/// With `merge`, the consumer writes widgets of the same names as the provider's.
pub async fn no_client_diverges(cache: bool, merge: bool) {
    let (mut kcp, mut plain) = tokio::join!(Owned::kcp(&[]), Owned::plain());
    let upstreams = Upstreams {
        topology: Topology::PlainSource,
        kcp: kcp.server.clone(),
        plain: Some(plain.server.clone()),
    };
    let mut s = Scene::on(upstreams).await;
    for name in NAMESPACES {
        s.provider.add_namespace(name).await;
    }
    if merge {
        s.consumer.add_type(&s.group, "Widget", "Namespaced").await;
    }
    s.reconfigure(json!({"labelSelector": "colour in (red,green)", "cache": cache, "merge": merge})).await;
    let truth = async |s: &Scene| truth(s, "?labelSelector=colour+in+(red,green)").await;

    // The instances share their CA and nothing else.
    let mut setup = s.upstreams.setup(s.proxy.setup.config.clone()).await;
    setup.config["stateDir"] = json!(s.proxy.setup.path(".vwproxy"));
    let mut second = setup.start().await;
    let (port, _balancer) = balance([s.proxy.setup.port, second.setup.port]).await;
    let kubeconfig = s.kubectl().await.0;
    let direct = std::fs::read_to_string(&kubeconfig).unwrap();
    std::fs::write(&kubeconfig, direct.replace(&format!(":{}/", s.proxy.setup.port), &format!(":{port}/")))
        .unwrap();
    s.add_widget(&s.both, "first", json!({"labels": {"colour": "red"}})).await;
    let informers = Informers::start(&Kind::WITHOUT_JAVA, &kubeconfig, &s.group).await;
    informers.converge(async || truth(&s).await).await;

    let (started, stop) = (Instant::now(), CancellationToken::new());
    let writes = tokio::spawn(write_widgets(s.provider.admin.clone(), s.group.clone(), 5, stop.clone()));
    let own_writes = merge
        .then(|| tokio::spawn(write_widgets(s.consumer.admin.clone(), s.group.clone(), 6, stop.clone())));
    let (consumer, mut rng) = (s.consumer.admin.clone(), fastrand::Rng::with_seed(4));
    let (mut kills, mut toggles) = (0, 0);
    // Namespaces change while an instance is down, and stay unchanged until the next kill. A watch that
    // is cut in the middle of one namespace's events has to list again, which this test would count.
    let mut kill_one = async |s: &mut Scene| {
        let victim = if kills % 2 == 0 { &mut s.proxy } else { &mut second };
        victim.process.kill();
        for _ in 0..3 {
            toggles += usize::from(toggle(&consumer, NAMESPACES[rng.usize(..4)]).await);
        }
        victim.restart().await;
        kills += 1;
        sleep(BETWEEN_KILLS).await;
    };
    // client-go lists again by itself if a watch ends in its first second, and these have just begun.
    sleep(BETWEEN_KILLS).await;
    for _ in 0..KILLS_BEFORE_RESTARTS {
        kill_one(&mut s).await;
    }
    // A client without bookmarks has to list again if its last event was an own object's.
    if !merge {
        informers.assert_relists(0);
    }

    let restarted = CancellationToken::new();
    let restarts = async {
        plain.restart().await;
        kcp.restart().await;
        restarted.cancel();
    };
    tokio::join!(restarts, async {
        while !restarted.is_cancelled() || started.elapsed() < CHURN {
            kill_one(&mut s).await;
        }
    });
    kill_one(&mut s).await;
    stop.cancel();
    if let Some(own_writes) = own_writes {
        assert!(own_writes.await.unwrap() > 50, "too few own objects were written");
    }
    let (writes, lasted) = (writes.await.unwrap(), started.elapsed());
    informers.converge(async || truth(&s).await).await;
    assert!(
        writes > 100 && toggles > 15,
        "too little happened: {writes} writes, {toggles} namespace changes"
    );
    println!(
        "chaos: {lasted:.0?}, {writes} writes, {toggles} namespace changes, {kills} kills; \
        relists: {:?}",
        informers.relists()
    );
}

/// Creates, relabels and deletes widgets, some of which leave the replica's selector. Returns how many writes succeeded.
async fn write_widgets(workspace: Client, group: String, seed: u64, stop: CancellationToken) -> usize {
    let (mut rng, mut taken) = (fastrand::Rng::with_seed(seed), 0);
    while !stop.is_cancelled() {
        let (namespace, name) = (NAMESPACES[rng.usize(..4)], format!("w{}", rng.u8(..5)));
        let url = format!("/apis/{group}/v1/namespaces/{namespace}/widgets/{name}?fieldManager=chaos");
        let metadata =
            json!({"name": name, "labels": {"colour": (["red", "green", "blue"][rng.usize(..3)])}});
        let widget = json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": metadata});
        let reply = match rng.u8(..5) {
            0 => workspace.try_send("DELETE", &url, Vec::new()).await,
            _ => {
                workspace
                    .with("content-type", "application/apply-patch+yaml")
                    .try_send("PATCH", &url, widget.to_string().into())
                    .await
            }
        };
        taken += usize::from(reply.is_ok_and(|reply| reply.code < 300));
        sleep(Duration::from_millis(80)).await;
    }
    taken
}

/// Creates the namespace, or removes it if it exists. Returns whether that succeeded.
async fn toggle(consumer: &Client, name: &str) -> bool {
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}, "spec": {"finalizers": []}});
    let (consumer, url) =
        (consumer.with("content-type", "application/json"), format!("/api/v1/namespaces/{name}"));
    let send = async |method, url: &str, body: String| {
        consumer.try_send(method, url, body.into()).await.map_or(0, |reply| reply.code)
    };
    match send("POST", "/api/v1/namespaces", namespace.to_string()).await {
        409 => {
            send("DELETE", &url, String::new()).await;
            send("PUT", &format!("{url}/finalize"), namespace.to_string()).await == 200
        }
        code => code == 201,
    }
}

/// A load balancer that uses the instances in turn, and skips one that is down.
pub async fn balance(ports: [u16; 2]) -> (u16, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let accepting = async move {
        for turn in 0.. {
            let (mut client, _) = listener.accept().await.unwrap();
            tokio::spawn(async move {
                for port in [ports[turn % 2], ports[(turn + 1) % 2]] {
                    if let Ok(mut instance) = TcpStream::connect(("127.0.0.1", port)).await {
                        return drop(tokio::io::copy_bidirectional(&mut client, &mut instance).await);
                    }
                }
            });
        }
    };
    (port, AbortOnDropHandle::new(tokio::spawn(accepting)))
}
