//! Asks a workspace whether a caller may do something, with the caller's own credentials.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, StatusCode};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Caller;
use crate::{
    api::{Status, qualified_resource, query::Query, request::Resource},
    cache::Cache,
    digest::{self, Digest},
    upstream::{Client, Error},
    workspace::Backend,
};

const MAX_CACHED: u64 = 100_000;
/// Short, so that a new grant works almost at once.
const DENIAL_LIFETIME: Duration = Duration::from_millis(500);
/// How long an open watch outlives reviews that get no answer.
const OUTAGE_TOLERANCE: Duration = Duration::from_secs(300);

/// A review's `resourceAttributes`. Empty means unset.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Attributes {
    pub verb: &'static str,
    pub group: String,
    pub version: String,
    pub resource: String,
    pub subresource: String,
    pub namespace: String,
    pub name: String,
}

impl Attributes {
    /// What anyone may do who may enter a workspace.
    pub fn entry() -> Self {
        let (group, resource) = ("authorization.k8s.io".into(), "selfsubjectaccessreviews".into());
        Self { verb: "create", group, resource, ..Self::default() }
    }

    /// With a verb, the right to read through an APIExport's virtual workspaces.
    pub fn export_content(export: &str) -> Self {
        let (group, resource) = ("apis.kcp.io".into(), "apiexports".into());
        Self { group, resource, subresource: "content".into(), name: export.to_owned(), ..Self::default() }
    }

    pub fn of(resource: &Resource, query: &Query) -> Self {
        Self {
            verb: resource.verb.as_str(),
            group: resource.group.clone(),
            version: resource.version.clone(),
            resource: resource.resource.clone(),
            subresource: resource.subresource.clone().unwrap_or_default(),
            namespace: resource.namespace.clone().unwrap_or_default(),
            name: resource.authorized_name(query).unwrap_or_default().to_owned(),
        }
    }
}

/// One question, which a watch asks again for as long as it is open.
pub struct Review {
    pub backend: Arc<Backend>,
    pub workspace: String,
    pub caller: Caller,
    pub attributes: Attributes,
}

#[derive(Clone)]
enum Verdict {
    Allowed,
    Denied(Status),
    Unanswered(Status),
}

pub struct Reviews {
    /// Keyed by a digest, so no credential is kept.
    verdicts: Cache<Digest, Verdict>,
    lifetime: Duration,
}

impl Reviews {
    pub fn new(lifetime: Duration) -> Self {
        Self { verdicts: Cache::new(MAX_CACHED), lifetime }
    }

    pub async fn authorize(&self, review: &Review) -> Result<(), Status> {
        match self.verdict(review).await {
            Verdict::Allowed => Ok(()),
            Verdict::Denied(status) | Verdict::Unanswered(status) => Err(status),
        }
    }

    /// Returns when an open watch has to end.
    pub async fn revoked(&self, review: &Review) -> Status {
        let mut last_allowed = Instant::now();
        loop {
            tokio::time::sleep(self.lifetime).await;
            match Box::pin(self.verdict(review)).await {
                Verdict::Allowed => last_allowed = Instant::now(),
                Verdict::Unanswered(_) if last_allowed.elapsed() < OUTAGE_TOLERANCE => {}
                Verdict::Denied(status) | Verdict::Unanswered(status) => return status,
            }
        }
    }

    async fn verdict(&self, review: &Review) -> Verdict {
        let load = || async {
            let verdict = review.ask().await;
            let lifetime = if matches!(verdict, Verdict::Allowed) { self.lifetime } else { DENIAL_LIFETIME };
            (verdict, lifetime)
        };
        self.verdicts.get_or_load(review.key(), load).await
    }
}

impl Review {
    fn key(&self) -> Digest {
        let Attributes { verb, group, version, resource, subresource, namespace, name } = &self.attributes;
        let question =
            [self.workspace.as_str(), verb, group, version, resource, subresource, namespace, name];
        digest::of(question.into_iter().map(str::as_bytes).chain(self.caller.key_parts()))
    }

    async fn ask(&self) -> Verdict {
        let Self { backend, workspace, caller, attributes } = self;
        match allowed(
            backend.client_for(&caller.headers),
            backend,
            workspace,
            caller.headers.clone(),
            attributes,
        )
        .await
        {
            Ok(true) => Verdict::Allowed,
            Ok(false) => Verdict::Denied(self.forbidden(None)),
            Err(Error::Refused { code: StatusCode::UNAUTHORIZED, .. }) => {
                Verdict::Denied(Status::new(StatusCode::UNAUTHORIZED, "Unauthorized"))
            }
            Err(Error::Refused { code: StatusCode::FORBIDDEN, message }) => {
                Verdict::Denied(self.forbidden(Some(&message)))
            }
            Err(Error::Refused { code: StatusCode::TOO_MANY_REQUESTS, message }) => {
                Verdict::Unanswered(Status::too_many(format!("vwproxy cannot check your access: {message}")))
            }
            Err(error) => {
                Verdict::Unanswered(Status::unavailable(format!("vwproxy cannot check your access: {error}")))
            }
        }
    }

    /// `refusal` is the server's answer where it refused the review itself.
    fn forbidden(&self, refusal: Option<&str>) -> Status {
        let Attributes { verb, group, resource, subresource, namespace, name, .. } = &self.attributes;
        let named = if name.is_empty() { String::new() } else { format!(" {name:?}") };
        let cause = match refusal {
            Some(refusal) => format!(
                "you need the verb access on / in this workspace, and with --as the right to impersonate ({refusal})"
            ),
            None => {
                let what = if subresource.is_empty() {
                    resource.clone()
                } else {
                    format!("{resource}/{subresource}")
                };
                let scope = match namespace.as_str() {
                    "" => "at the cluster scope".to_owned(),
                    _ => format!("in the namespace {namespace:?}"),
                };
                format!(
                    "you cannot {verb} resource {what:?} in API group {group:?} {scope}: no role in this workspace grants it"
                )
            }
        };
        let message = format!("{}{named} is forbidden: {cause}", qualified_resource(group, resource));
        Status::new(StatusCode::FORBIDDEN, message).about(group, resource, Some(name))
    }
}

/// Posts a SelfSubjectAccessReview, which needs no privilege and works for a type that the workspace lacks.
pub async fn allowed(
    client: &Client,
    backend: &Backend,
    workspace: &str,
    identity: HeaderMap,
    attributes: &Attributes,
) -> Result<bool, Error> {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": attributes},
    });
    let url = backend.url(workspace, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews");
    let answer: Value = client.post_json(&url, identity, &review).await?;
    Ok(answer["status"]["allowed"] == true)
}
