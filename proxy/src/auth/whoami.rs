//! Asks the API server whose a credential is, with a SelfSubjectReview.

use std::time::Duration;

use http::HeaderMap;
use k8s_openapi::api::authentication::v1::{SelfSubjectReview, UserInfo};
use serde_json::json;

use super::{Credential, Identity};
use crate::{
    api::REMOTE_USER,
    cache::Cache,
    digest::Digest,
    upstream::{Client, Error},
    workspace::{Backend, Workspace},
};

const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
const MAX_CACHED: u64 = 100_000;
const NAME_TTL: Duration = Duration::from_secs(300);
const FAILURE_TTL: Duration = Duration::from_secs(1);
const REVIEW_TIMEOUT: Duration = Duration::from_secs(2);

/// User names for the access log.
pub struct UserCache(Cache<Digest, Option<String>>);

impl Default for UserCache {
    fn default() -> Self {
        Self(Cache::new(MAX_CACHED))
    }
}

impl UserCache {
    /// The name of the credential's own user, whomever it impersonates. Only with `may_ask` is a review sent.
    pub async fn name(
        &self,
        identity: &Identity,
        backend: &Backend,
        workspace: &str,
        may_ask: bool,
    ) -> Option<String> {
        if let Credential::User(user, _) = &identity.credential {
            return Some(String::from_utf8_lossy(user.get(REMOTE_USER)?.as_bytes()).into_owned());
        }
        let identity = identity.without_impersonation();
        // The workspace is part of the key, since it can have an identity provider of its own.
        let key = identity.digest(&[workspace]);
        if !may_ask {
            return self.0.get(&key).flatten();
        }
        let load = || async {
            match tokio::time::timeout(REVIEW_TIMEOUT, user_info(&identity, backend, workspace)).await {
                Ok(Ok(user)) => (user.username.map(|name| format!("{name:.1024}")), NAME_TTL),
                _ => (None, FAILURE_TTL),
            }
        };
        self.0.get_or_load(key, load).await
    }
}

pub async fn user_info(identity: &Identity, backend: &Backend, workspace: &str) -> Result<UserInfo, Error> {
    review(identity.client(backend), identity.headers(), &backend.url(workspace, REVIEWS)).await
}

/// The proxy's own user.
pub async fn own_user_info(workspace: &Workspace) -> Result<UserInfo, Error> {
    review(&workspace.backend.own, HeaderMap::new(), &workspace.url(REVIEWS)).await
}

async fn review(client: &Client, headers: HeaderMap, url: &str) -> Result<UserInfo, Error> {
    let review: SelfSubjectReview =
        client.post_json(url, headers, &json!(SelfSubjectReview::default())).await?;
    Ok(review.status.and_then(|status| status.user_info).unwrap_or_default())
}
