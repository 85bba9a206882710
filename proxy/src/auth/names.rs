//! Whose a token is, which only the server that checks it can say.

use std::time::Duration;

use http::HeaderMap;
use serde_json::{Value, json};

use super::Caller;
use crate::{
    api::REMOTE_USER,
    cache::Cache,
    digest::{self, Digest},
    upstream::Error,
    workspace::Backend,
};

const MAX_CACHED: u64 = 100_000;
const LIFETIME: Duration = Duration::from_secs(300);
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(2);

/// Keyed by a digest, so no credential is kept.
pub struct Names(Cache<Digest, Option<String>>);

impl Default for Names {
    fn default() -> Self {
        Self(Cache::new(MAX_CACHED))
    }
}

impl Names {
    /// The credential's own user, whomever it impersonates. Without `ask`, only if that is known.
    pub async fn of(&self, caller: &Caller, backend: &Backend, workspace: &str, ask: bool) -> Option<String> {
        if let Some(name) = caller.headers.get(REMOTE_USER) {
            return Some(String::from_utf8_lossy(name.as_bytes()).into_owned());
        }
        let caller = caller.without_impersonation();
        // A workspace can have an identity provider of its own.
        let key = digest::of([workspace.as_bytes()].into_iter().chain(caller.key_parts()));
        if !ask {
            return self.0.get(&key).flatten();
        }
        let load = || async {
            match tokio::time::timeout(PATIENCE, who_is(caller.headers, backend, workspace)).await {
                Ok(Ok(name)) => (Some(name), LIFETIME),
                _ => (None, FAILURE_LIFETIME),
            }
        };
        self.0.get_or_load(key, load).await
    }
}

pub async fn who_is(identity: HeaderMap, backend: &Backend, workspace: &str) -> Result<String, Error> {
    let user = user_info(identity, backend, workspace).await?;
    Ok(format!("{:.1024}", user["username"].as_str().unwrap_or_default()))
}

/// Posts a SelfSubjectReview.
pub async fn user_info(identity: HeaderMap, backend: &Backend, workspace: &str) -> Result<Value, Error> {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let url = backend.url(workspace, "/apis/authentication.k8s.io/v1/selfsubjectreviews");
    let answer: Value = backend.client_for(&identity).post_json(&url, identity, &review).await?;
    Ok(answer["status"]["userInfo"].clone())
}
