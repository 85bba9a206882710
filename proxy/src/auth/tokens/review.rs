//! Asks kcp or a webhook whose a token is, with a TokenReview.

use std::time::Duration;

use anyhow::Result;
use http::HeaderMap;
use k8s_openapi::api::authentication::v1::TokenReviewStatus;
use serde::Deserialize;
use serde_json::json;

use crate::{
    api::{Status, names::is_dns_label},
    auth::user::User,
    config::TokenWebhook,
    files::Files,
    upstream::{Client, Error, Login, Role, kubeconfig},
    workspace::{LookupError, Workspaces},
};

const REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";

pub struct Webhook {
    client: Client,
    target: String,
    version: String,
    pub ttl: Duration,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    status: TokenReviewStatus,
}

impl Webhook {
    pub async fn load(keys: &TokenWebhook, files: &mut Files) -> Result<Self> {
        let config = kubeconfig::load(&keys.kubeconfig, None, files).await?;
        Ok(Self {
            client: Client::new(&config.cluster_url, "", Login::new(&config, &[]).await?, Role::Own)?,
            target: config.cluster_url.path_and_query().map_or("/".into(), ToString::to_string),
            version: keys.version.clone().unwrap_or("v1beta1".into()),
            ttl: Duration::from_secs(keys.cache_seconds.unwrap_or(120)),
        })
    }

    pub async fn user(&self, token: &str) -> Result<User, Status> {
        let user = send(&self.client, &self.target, &self.version, token, &[]).await;
        let user = user.map_err(|error| outage("the token webhook", &error))?;
        user.ok_or_else(|| Status::unauthorized("the token webhook does not accept the token"))
    }
}

/// Reviews the token in a workspace, as the proxy's own user.
pub async fn in_workspace(
    workspaces: &Workspaces,
    workspace: &str,
    token: &str,
    audiences: &[String],
) -> Result<User, Status> {
    let refused = || Status::unauthorized("kcp does not accept the token");
    // A shard sends a path's requests on to a mount, whose server would get the token and name its user.
    // It never does so for a logical cluster's name.
    let cluster = match is_dns_label(workspace) {
        true => workspace.to_owned(),
        false => match workspaces.resolve(workspace).await {
            Err(error @ LookupError::Failed(..)) => return Err(error.into()),
            found => {
                found.ok().map(|it| it.name.clone()).filter(|name| is_dns_label(name)).ok_or_else(refused)?
            }
        },
    };
    let kcp = workspaces.backends.kcp.as_ref().ok_or_else(refused)?;
    match send(&kcp.own, &kcp.url(&cluster, REVIEWS), "v1", token, audiences).await {
        Ok(user) => user.ok_or_else(refused),
        Err(error) if matches!(error.code(), Some(403 | 404)) => Err(Status::unauthorized(format!(
            "the workspace {cluster} is gone, or vwproxy may not create tokenreviews there (config/token-reviews.yaml)"
        ))),
        Err(error) => Err(outage("kcp", &error)),
    }
}

async fn send(
    client: &Client,
    target: &str,
    version: &str,
    token: &str,
    audiences: &[String],
) -> Result<Option<User>, Error> {
    let mut review = json!({"apiVersion": format!("authentication.k8s.io/{version}"), "kind": "TokenReview", "spec": {"token": token}});
    if !audiences.is_empty() {
        review["spec"]["audiences"] = audiences.into();
    }
    let Answer { status } = client.post_json(target, HeaderMap::new(), &review).await?;
    Ok(status.user.filter(|_| status.authenticated == Some(true)).map(User::from))
}

/// What the server wrote is left out, since it may quote the token.
fn outage(server: &str, error: &Error) -> Status {
    let cause = match error {
        Error::Refused { code, .. } => format!("it answers {code}"),
        Error::Malformed(_) => "its answer is not a TokenReview".into(),
        _ => error.to_string(),
    };
    Status::unavailable(format!("vwproxy cannot ask {server} about the token: {cause}"))
}
