//! Every client follows each kind of change, one change at a time.

use super::informers::{Informers, Kind, install_java, truth};
use crate::harness::{fake::BINDINGS, *};

pub async fn every_client_follows_every_change(mut s: Scene) {
    follow_every_change(&mut s, &Kind::WITHOUT_JAVA).await;
}

pub async fn fabric8_follows_every_change_over_websocket() {
    install_java().await;
    let mut s = Scene::new(Topology::Kcp).await;
    let informers = follow_every_change(&mut s, &[Kind::Fabric8]).await;

    let paths = async || -> Value {
        s.consumer.admin.names(BINDINGS).await.into_iter().map(|name| (name, &*s.consumer.path)).collect()
    };
    let before = paths().await;
    s.provider.export(&[]).await;
    s.consumer.bind(&s.provider).await;
    assert_ne!(paths().await, before);
    informers.converge_on("bindings", paths).await;
    s.consumer.unbind().await;
    informers.converge_on("bindings", async || before.clone()).await;
    // fabric8 falls back to a plain watch if a server ignores the upgrade.
    informers.assert_only_websockets();
}

async fn follow_every_change(s: &mut Scene, kinds: &[Kind]) -> Informers {
    let colour = |colour: &str| json!({"labels": {"colour": colour}});
    for (namespace, name) in
        [(&s.both, "a"), (&s.both, "b"), (&s.both, "c"), (&s.hidden, "d"), (&s.hidden, "e")]
    {
        s.add_widget(namespace, name, colour("red")).await;
    }
    let informers = Informers::start(kinds, &s.kubectl().await.0, &s.group).await;
    let converge = async |s: &Scene, query: &str, size: usize| {
        informers.converge(async || truth(s, query).await).await;
        assert_eq!(truth(s, query).await.as_object().unwrap().len(), size);
    };
    let paint = async |s: &Scene, namespace: &str, name: &str, new: &str| {
        s.provider
            .admin
            .patch(&format!("{}/{name}", s.within(namespace)), json!({"metadata": colour(new)}))
            .await;
    };
    converge(s, "", 4).await;

    paint(s, &s.hidden, "d", "green").await;
    paint(s, &s.both, "a", "green").await;
    s.provider.admin.delete(&format!("{}/b", s.within(&s.both))).await;
    converge(s, "", 3).await;
    s.consumer.add_namespace(&s.hidden).await;
    converge(s, "", 6).await;
    s.consumer.remove_namespace(&s.hidden).await;
    converge(s, "", 3).await;

    // Both the source and the consumer change while the proxy is down.
    s.proxy.process.kill();
    s.consumer.add_namespace(&s.hidden).await;
    s.consumer.remove_namespace(&s.both).await;
    paint(s, &s.hidden, "e", "blue").await;
    s.proxy.restart().await;
    converge(s, "", 3).await;
    informers.assert_relists(0);

    s.reconfigure(json!({"labelSelector": "colour=blue"})).await;
    converge(s, "?labelSelector=colour%3Dblue", 1).await;
    paint(s, &s.hidden, "d", "blue").await;
    paint(s, &s.hidden, "e", "red").await;
    converge(s, "?labelSelector=colour%3Dblue", 1).await;
    informers.assert_relists(1);
    informers
}
