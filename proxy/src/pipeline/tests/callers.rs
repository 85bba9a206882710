//! Credentials, limits, and callers who are not authenticated.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{Kcp, WIDGETS, json_of, widgets_for};
use crate::{
    api::{Body, body},
    auth::{Authenticator, Credential},
};

fn every_policy() -> Value {
    let typed = json!({"types": ["root:universal"]});
    let rule = json!({"name": "r", "match": {"group": "", "resources": ["pods"], "operations": ["CREATE", "UPDATE", "DELETE"]}, "validations": [{"expression": "true"}]});
    json!({
        "admission": {"rules": [rule], "presets": ["kube-bind"]},
        "apiPolicies": [{"workspaces": typed, "hide": [{"group": "", "resources": ["secrets"]}]}],
        "classes": [{"claim": {"group": "b.io", "resource": "claims"}, "workspaces": typed, "choices": {"a": {"name": "a"}}}],
    })
}

fn never_read() -> Body {
    StreamBody::new(stream::poll_fn(|_| -> std::task::Poll<Option<Result<Frame<Bytes>, _>>> {
        panic!("the body was read")
    }))
    .boxed_unsync()
}

#[tokio::test(start_paused = true)]
async fn a_caller_without_a_valid_credential_causes_no_lookup_and_no_buffering() {
    let kcp = Kcp::new();
    let proxy = kcp.proxy(every_policy());
    for prefix in [
        "/clusters/root:consumer",
        "/clusters/consumer",
        "/services/apiexport/provider/catalog/clusters/consumer",
    ] {
        for (method, path) in [
            ("POST", "/api/v1/pods"),
            ("PUT", "/api/v1/pods/p"),
            ("DELETE", "/api/v1/pods/p"),
            ("POST", "/apis/b.io/v1/claims"),
            ("POST", "/apis/kube-bind.io/v1/apiserviceexportrequests"),
            ("GET", "/api/v1/secrets"),
            ("GET", "/api"),
            ("GET", "/vwproxy/classes"),
        ] {
            for (token, code) in [(None, 403), (Some("made-up"), 401)] {
                let response = proxy.send(token, method, &format!("{prefix}{path}"), never_read()).await;
                assert_eq!(response.status(), code, "{method} {prefix}{path}");
            }
        }
    }
    assert_eq!([kcp.seen("logicalclusters"), kcp.seen("workspaces/")].concat(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_system_binding_buffers_no_body_before_authentication() {
    let kcp = Kcp::new();
    kcp.store.write(
        "provider",
        "apiexports",
        "/catalog",
        Some(json!({"spec": {"latestResourceSchemas": ["s"]}})),
    );
    let spec = json!({"group": "b.io", "scope": "Cluster", "names": {"plural": "claims"}, "versions": [{"name": "v1", "served": true}]});
    kcp.store.write("provider", "apiresourceschemas", "/s", Some(json!({"spec": spec})));
    let binding = json!({"workspaces": {"paths": ["root:consumer"]}, "export": {"workspace": "root:provider", "name": "catalog"}});
    let proxy = kcp.proxy(json!({"systemBindings": [binding]}));
    let response = proxy
        .send(Some("made-up"), "POST", "/clusters/root:consumer/apis/b.io/v1/claims", never_read())
        .await;
    assert_eq!((response.status().as_u16(), kcp.seen("/claims").len()), (401, 0));
}

#[tokio::test(start_paused = true)]
async fn buffered_bodies_share_one_budget_of_which_a_workspace_gets_a_quarter() {
    let kcp = Kcp::new();
    ["a", "b", "c", "d"].into_iter().for_each(|name| kcp.add_workspace(name, "root"));
    let proxy = kcp.proxy(every_policy());
    // A body of unknown length reserves the 3 MiB that it may have.
    let stalled = |workspace: &str| {
        let (proxy, target) = (&proxy, format!("/clusters/{workspace}/api/v1/pods"));
        let body = StreamBody::new(stream::pending::<Result<Frame<Bytes>, _>>()).boxed_unsync();
        async move { proxy.send(Some("good"), "POST", &target, body).await }.boxed()
    };
    let code = async |workspace| proxy.post(workspace, "/api/v1/pods", json!({})).await.status();
    let mut held = Vec::new();
    for name in ["a", "b", "c", "d"] {
        assert_eq!(code("root:consumer").await, 201);
        for workspace in [name, &format!("root:{name}")].repeat(2) {
            let mut write = stalled(workspace);
            assert!(timeout(Duration::from_millis(10), &mut write).await.is_err());
            held.push(write);
        }
        assert_eq!(code(name).await, 429);
    }
    assert_eq!(code("root:consumer").await, 429);
    held.truncate(1);
    assert_eq!([code("root:consumer").await, code("a").await], [201, 201]);
}

#[tokio::test]
async fn the_credential_is_the_one_that_the_api_server_would_use() {
    let generation = Kcp::new().proxy(json!({})).0.current();
    let protocol =
        ("sec-websocket-protocol", "v4.channel.k8s.io, base64url.bearer.authorization.k8s.io.c2VjcmV0");
    let (websocket, token) = (("upgrade", "WebSocket"), ("authorization", "Bearer own"));
    for (headers, expected) in [
        (&[][..], None),
        (&[token], Some("Bearer own")),
        (&[websocket, protocol], Some("Bearer secret")),
        (&[websocket, protocol, token], Some("Bearer own")),
        (&[protocol], None),
        (&[websocket, ("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.!")], None),
    ] {
        let mut map: HeaderMap =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        let identity = Authenticator::default()
            .identify(&mut map, None, None, generation.backends.kcp.as_ref().unwrap())
            .unwrap();
        assert_eq!(
            identity.credential,
            expected.map_or(Credential::None, |it| Credential::Token(it.parse().unwrap())),
            "{headers:?}"
        );
    }
    let sidecar = Authenticator::sidecar("own");
    for (value, is_accepted) in [
        ("Bearer own", true),
        ("bearer own", true),
        ("Bearer other", false),
        ("Basic own", false),
        ("own", false),
    ] {
        let mut headers = HeaderMap::from_iter([(http::header::AUTHORIZATION, value.parse().unwrap())]);
        assert_eq!(
            sidecar.take_sidecar_token(&mut headers).is_ok() && headers.is_empty(),
            is_accepted,
            "{value}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_limit_counts_its_own_requests() {
    // A bucket holds two seconds' worth. Each list has a token, a workspace and the expected code.
    let (a, b, bad) = ("good-a", "good-b", "bad");
    for (limits, requests) in [
        (
            json!({"perCaller": {"requestsPerSecond": 1}}),
            &[
                (a, "consumer", 200),
                (a, "consumer", 200),
                (a, "consumer", 429),
                (b, "consumer", 200),
                (a, "provider", 200),
            ][..],
        ),
        (
            json!({"perWorkspace": {"requestsPerSecond": 1}}),
            &[(a, "consumer", 200), (a, "consumer", 200), (b, "consumer", 429), (a, "provider", 200)],
        ),
        (
            json!({"perCaller": {"inFlight": 1}}),
            &[(a, "consumer", 200), (a, "consumer", 429), (b, "consumer", 200)],
        ),
        (
            json!({"perWorkspace": {"requestsPerSecond": 1}}),
            &[(bad, "consumer", 401), (bad, "consumer", 401), (bad, "consumer", 401), (a, "consumer", 200)],
        ),
    ] {
        let (proxy, mut open) = (Kcp::new().proxy(json!({"limits": limits})), Vec::new());
        for (index, (token, workspace, code)) in requests.iter().enumerate() {
            open.push(
                proxy
                    .send(Some(token), "GET", &format!("/clusters/{workspace}/api/v1/pods"), body::empty())
                    .await,
            );
            assert_eq!(open[index].status(), *code, "request {index} under {limits}");
        }
        open.clear();
        sleep(Duration::from_secs(2)).await;
        assert_eq!(
            proxy.send(Some(a), "GET", "/clusters/consumer/api/v1/pods", body::empty()).await.status(),
            200
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_cursor_becomes_a_410_only_where_no_replica_applies() {
    let proxy = Kcp::new().proxy(json!({"replicas": [widgets_for(json!({"paths": ["root:consumer"]}))]}));
    let list = json_of(proxy.get("root:consumer", WIDGETS).await).await;
    let cursor = list["metadata"]["resourceVersion"].as_str().unwrap();
    for (options, code) in
        [("limit=many", 400), ("limit=many&watch=1", 400), ("timeoutSeconds=x&limit=many", 400)]
    {
        let response =
            proxy.get("root:consumer", &format!("{WIDGETS}?{options}&resourceVersion={cursor}")).await;
        assert_eq!(response.status(), code, "{options}");
    }
    let unreadable = format!("/api/v1/pods?resourceVersion={cursor}&resourceVersionMatch=Exact");
    assert_eq!(proxy.get("root:consumer", &unreadable).await.status(), 410);
}
