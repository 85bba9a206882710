//! Tokens that the proxy has kcp review.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use futures_util::{FutureExt, future::join_all};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{Kcp, Proxy, WIDGETS, store::Reply, to_response, widgets_for};
use crate::{
    api::{REMOTE_USER, Request, body},
    auth::Authenticator,
    config::{self, Overrides},
    files::Files,
    pipeline::{Generation, Pipeline},
    sync::lock,
    workspace::Backends,
};

const PODS: &str = "/api/v1/pods";

/// The user of each token, under `<workspace> <token>`, or under the token alone if every workspace accepts it.
type Users = Arc<std::sync::Mutex<Value>>;

fn jwt(claims: Value) -> String {
    [json!({"alg": "RS256"}), claims, json!(0)].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".")
}

fn account_token(cluster: &str) -> String {
    jwt(json!({"kubernetes.io": {"clusterName": cluster}}))
}

/// Adds TokenReviews and relayed users to `kcp`.
fn respond(kcp: &Kcp, users: &Users, mut request: Request) -> Reply {
    let target = request.uri().to_string();
    if !target.ends_with("/tokenreviews") || lock(&kcp.failure).is_some() {
        if request.headers().contains_key(REMOTE_USER) {
            let earlier = request.headers_mut().insert("authorization", "Bearer good".parse().unwrap());
            assert_eq!(earlier, None, "a relayed user has a token too");
        }
        return kcp.respond(request);
    }
    lock(&kcp.seen).push(target.clone());
    let review: Value =
        serde_json::from_slice(&request.into_body().collect().now_or_never().unwrap().unwrap().to_bytes())
            .unwrap();
    let (workspace, token) = (target.split('/').nth(2).unwrap(), review["spec"]["token"].as_str().unwrap());
    let users = lock(users);
    let user = users.get(token).or(users.get(format!("{workspace} {token}")));
    Reply::Json(201, json!({"status": {"authenticated": user.is_some(), "user": user}}))
}

async fn start(authentication: Value, users: Value) -> (Kcp, Users, Proxy) {
    let (kcp, users) = (Kcp::new(), Users::new(users.into()));
    let keys = json!({
        "upstream": {"kubeconfig": "none", "requestHeader": {"certFile": "none", "keyFile": "none"}},
        "authentication": authentication,
        "replicas": [widgets_for(json!({"paths": ["root:consumer"]}))],
    });
    let mut loaded = config::read("test.yaml".as_ref(), keys.to_string().as_bytes(), &Overrides::default());
    let authenticator = Authenticator::load(&loaded.config, &mut Files::default(), &mut loaded.report).await;
    assert!(loaded.report.is_clean(), "{}", loaded.report);
    let (server, known) = (kcp.clone(), users.clone());
    let backends =
        Backends::in_memory(Arc::new(move |request| to_response(respond(&server, &known, request))));
    (kcp, users, Proxy(Pipeline::new(Generation::new(loaded.config, backends, authenticator, None).unwrap())))
}

async fn code(proxy: &Proxy, token: &str, workspace: &str) -> u16 {
    proxy
        .send(Some(token), "GET", &format!("/clusters/{workspace}{PODS}"), body::empty())
        .await
        .status()
        .as_u16()
}

#[tokio::test(start_paused = true)]
async fn one_review_serves_every_workspace_for_ten_seconds() {
    let (kcp, users, proxy) =
        start(json!({"otherTokens": "review"}), json!({"ann": {"username": "ann"}})).await;
    let all = ["root:consumer", "root:provider", "consumer"]
        .repeat(10)
        .into_iter()
        .map(|it| code(&proxy, "ann", it));
    assert_eq!((join_all(all).await, kcp.seen("tokenreviews").len()), (vec![200; 30], 1));
    *lock(&users) = json!({});
    sleep(Duration::from_secs(10)).await;
    assert_eq!(code(&proxy, "ann", "root:consumer").await, 401);

    // An outage is no refusal, and lets no token through.
    kcp.fail(Some(("tokenreviews", 500)));
    assert_eq!((code(&proxy, "good", "root:consumer").await, kcp.seen(PODS).len()), (503, 30));
}

#[tokio::test(start_paused = true)]
async fn a_workspaces_own_user_counts_only_there() {
    let [own, shards, account] = ["own", "shards", "account"].map(|name| jwt(json!({"sub": name})));
    let scoped =
        |name| json!({"username": name, "extra": {"authentication.kcp.io/scopes": ["cluster:consumer"]}});
    let users = json!({format!("consumer {own}"): scoped("ann"), &shards: {"username": "admin"}, &account: scoped("system:serviceaccount:a:b")});
    let (_, _, proxy) = start(json!({"workspaceOIDC": true}), users).await;
    for (token, workspace, expected) in [
        (&own, "root:consumer", 200),
        (&own, "consumer", 200),
        (&own, "root:provider", 401),
        (&shards, "root:consumer", 401),
        (&account, "root:consumer", 401),
    ] {
        assert_eq!(code(&proxy, token, workspace).await, expected, "{workspace}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_review_goes_to_a_mount() {
    let tokens = [jwt(json!({})), account_token("root:mount")];
    let admin = json!({"username": "system:serviceaccount:a:b"});
    let users = tokens.iter().map(|token| (format!("root:mount {token}"), admin.clone())).collect();
    let (kcp, _, proxy) = start(json!({"otherTokens": "review", "serviceAccounts": {}}), users).await;
    for reported in ["root:mount", "consumer", "unknown"] {
        kcp.mount("root:mount", json!({"kcp.io/cluster": reported, "kcp.io/path": "root:mount"}));
        for token in &tokens {
            assert_eq!(code(&proxy, token, "root:mount").await, 401);
        }
        sleep(Duration::from_secs(11)).await;
    }
    assert_eq!(kcp.seen("root:mount/apis/authentication"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn only_a_service_account_counts_as_one() {
    let [robot, other] = ["consumer", "provider"].map(account_token);
    let users = json!({format!("consumer {robot}"): {"username": "system:serviceaccount:a:b"}, &other: {"username": "admin"}});
    let (kcp, _, proxy) = start(json!({"serviceAccounts": {}}), users).await;
    assert_eq!([code(&proxy, &robot, "provider").await, code(&proxy, &other, "provider").await], [200, 401]);
    assert_eq!((code(&proxy, "good", "provider").await, kcp.seen("tokenreviews").len()), (401, 2));
}

#[tokio::test(start_paused = true)]
async fn made_up_tokens_cause_few_reviews_and_keep_no_known_caller_out() {
    let (kcp, _, proxy) = start(json!({"otherTokens": "review"}), json!({"ann": {"username": "ann"}})).await;
    assert_eq!(code(&proxy, "ann", "consumer").await, 200);
    let (started, tokens) =
        (Instant::now(), Vec::from_iter((0..5_000).map(|index| format!("made-up-{index}"))));
    let flood = join_all(tokens.iter().map(|token| code(&proxy, token, "consumer")));
    let (codes, known) = tokio::join!(biased; flood, code(&proxy, "ann", "consumer"));
    assert!(known == 200 && codes.iter().all(|code| matches!(code, 401 | 429)));
    // An address gets 200 tries a second after a burst of 400, and each is reviewed in root and in its workspace.
    let allowed = 2.0 * (400.0 + 200.0 * started.elapsed().as_secs_f64()) + 1.0;
    assert!(kcp.seen("tokenreviews").len() as f64 <= allowed && allowed < 5_000.0, "{allowed}");
}

#[tokio::test(start_paused = true)]
async fn a_revoked_token_ends_a_watch_of_a_replica_and_an_outage_does_not() {
    let (kcp, users, proxy) =
        start(json!({"otherTokens": "review"}), json!({"ann": {"username": "ann"}})).await;
    let open = async |path: &str| {
        let response = proxy
            .send(Some("ann"), "GET", &format!("/clusters/root:consumer{path}?watch=1"), body::empty())
            .await;
        assert_eq!(response.status(), 200);
        response.into_body()
    };
    let [mut replica, passed] =
        [open(WIDGETS).await, open(PODS).await].map(|events| tokio::spawn(events.collect()));
    *lock(&kcp.failure) = Some(("tokenreviews", 500));
    assert!(timeout(Duration::from_secs(100), &mut replica).await.is_err());
    (*lock(&kcp.failure), *lock(&users)) = (None, json!({}));
    assert!(timeout(Duration::from_secs(60), replica).await.is_ok() && !passed.is_finished());
}
