//! Every client follows each kind of change, one change at a time.

use super::informers::{Informers, Kind, truth};
use crate::harness::*;

pub async fn every_client_follows_every_change(mut s: Scene) {
    let colour = |colour: &str| json!({"labels": {"colour": colour}});
    for (namespace, name) in
        [(&s.both, "a"), (&s.both, "b"), (&s.both, "c"), (&s.hidden, "d"), (&s.hidden, "e")]
    {
        s.add_widget(namespace, name, colour("red")).await;
    }
    let informers = Informers::start(&Kind::ALL, &s.kubectl().await.0, &s.group).await;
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
    converge(&s, "", 4).await;

    paint(&s, &s.hidden, "d", "green").await;
    paint(&s, &s.both, "a", "green").await;
    s.provider.admin.delete(&format!("{}/b", s.within(&s.both))).await;
    converge(&s, "", 3).await;
    s.consumer.add_namespace(&s.hidden).await;
    converge(&s, "", 6).await;
    s.consumer.remove_namespace(&s.hidden).await;
    converge(&s, "", 3).await;

    // Both the source and the consumer change while the proxy is down.
    s.proxy.process.kill();
    s.consumer.add_namespace(&s.hidden).await;
    s.consumer.remove_namespace(&s.both).await;
    paint(&s, &s.hidden, "e", "blue").await;
    s.proxy.restart().await;
    converge(&s, "", 3).await;
    informers.assert_relists(0);

    s.reconfigure(json!({"labelSelector": "colour=blue"})).await;
    converge(&s, "?labelSelector=colour%3Dblue", 1).await;
    paint(&s, &s.hidden, "d", "blue").await;
    paint(&s, &s.hidden, "e", "red").await;
    converge(&s, "?labelSelector=colour%3Dblue", 1).await;
    informers.assert_relists(1);
}
