//! Watches over a WebSocket.

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::{Message, protocol::frame::coding::CloseCode};

use crate::{
    eventually,
    harness::{
        fake::{BINDINGS, SLICES},
        space::EXPORTS,
        websocket::*,
        *,
    },
};

pub async fn a_replica_is_watched_over_a_websocket(mut s: Scene) {
    let browser = like_a_browser(&s.proxy.client().at(&s.consumer.path), "admin-token");
    for (cache, client) in [(false, s.via.clone()), (true, browser.clone())] {
        s.reconfigure(json!({"cache": cache})).await;
        let mut watch = WebSocketWatch::open(&client, &format!("{}?watch=1", s.all())).await;
        assert_eq!(watch.protocol.as_deref(), cache.then_some(PROTOCOL));
        let position = watch.expect("ADDED shown").await;
        s.consumer.add_namespace(&s.hidden).await;
        watch.expect("ADDED secret").await;
        let large = format!("{cache}{}", "é".repeat(300_000));
        s.paint(&s.both, "shown", &large).await;
        assert!(watch.expect("MODIFIED shown").await["spec"]["colour"] == large);
        s.consumer.remove_namespace(&s.hidden).await;
        watch.expect("DELETED secret").await;

        watch.socket.send(Message::Ping("there?".into())).await.unwrap();
        assert_eq!(
            in_time("a pong", watch.socket.next()).await.unwrap().unwrap(),
            Message::Pong("there?".into())
        );
        assert_eq!(s.proxy.metric("open_watches{route=\"replica\"}").await, 1.0);
        watch.socket.close(None).await.unwrap();
        assert!(matches!(in_time("the close", watch.socket.next()).await, Some(Ok(Message::Close(_)))));
        eventually!(s.proxy.metric("open_watches{route=\"replica\"}").await == 0.0);

        let mut resumed =
            WebSocketWatch::open(&client, &(s.watch_from(&version(&position)) + "&timeoutSeconds=1")).await;
        resumed.expect("MODIFIED shown").await;
        assert_eq!(resumed.close_code().await, CloseCode::Normal);
        let mut expired = WebSocketWatch::open(&client, &s.watch_from("7")).await;
        assert_eq!(expired.expect("ERROR -").await["code"], 410);
        assert_eq!(expired.close_code().await, CloseCode::Normal);
    }

    // Refusals come before the upgrade, and a request that is no watch is not upgraded, as on a server.
    let (url, upgrading) = (format!("{}?watch=1", s.all()), WebSocketWatch::upgrading);
    upgrading(&like_a_browser(&browser, "bob-token")).get(&url).await.status(403);
    upgrading(&like_a_browser(&browser, "made-up")).get(&url).await.status(401);
    // The encoding of `admin-token`, with no other subprotocol.
    let alone =
        browser.with("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.YWRtaW4tdG9rZW4");
    assert_has(&upgrading(&alone).get(&url).await.status(401), "another subprotocol");
    upgrading(&s.via).get(&format!("{url}&labelSelector=%3D%3D")).await.status(400);
    assert_has(&upgrading(&s.via).with("sec-websocket-version", "8").get(&url).await.status(400), "13");
    assert_eq!(upgrading(&s.via).names(&s.all()).await, ["shown"]);
}

pub async fn kcps_own_types_are_rewritten_over_a_websocket(s: Scene) {
    s.provider.export(&[]).await;
    s.consumer.bind(&s.provider).await;
    let slice = json!({
        "apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIExportEndpointSlice", "metadata": {"name": "own"},
        "spec": {"export": {"path": s.provider.path, "name": "catalog"}},
    });
    s.provider.admin.create_soon(SLICES, slice).await;
    eventually!(s.provider.admin.read(&format!("{SLICES}/own")).await["status"]["endpoints"].is_array());

    for client in [s.via.clone(), like_a_browser(&s.proxy.client(), "admin-token")] {
        for (space, collection, name, rewritten) in [
            (&s.consumer, BINDINGS, "catalog", s.consumer.path.as_str()),
            (&s.provider, EXPORTS, "catalog", "catalog"),
            (&s.provider, SLICES, "own", "/shards/"),
            // This one is passed on to kcp.
            (&s.consumer, "/api/v1/namespaces", &s.both, &s.both),
        ] {
            let (client, plain) = (client.at(&space.path), s.via.at(&space.path));
            let url = format!("{collection}?watch=1&fieldSelector=metadata.name%3D{name}");
            let added = format!("ADDED {name}");
            eventually!({
                let object = WebSocketWatch::open(&client, &url).await.expect(&added).await;
                assert_has(&object.to_string(), rewritten);
                object == plain.watch(&url).await.expect(&added).await
            });
        }
    }
}
