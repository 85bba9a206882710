//! Asks a workspace whether a caller may do something, with the caller's own credentials.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, StatusCode};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Credential, IMPERSONATE_USER, Identity};
use crate::{
    api::{
        Status, collection_path, qualified_resource,
        query::{Query, escape, name_selector},
        request::Resource,
    },
    cache::Cache,
    config::LiveLimits,
    digest::Digest,
    upstream::{Backoff, Client, Error},
    workspace::{Backend, Workspace},
};

const MAX_CACHED: u64 = 100_000;
/// Short, so that a new role binding takes effect almost at once.
const DENIAL_TTL: Duration = Duration::from_millis(500);
/// How long an open watch continues while its reviews fail.
const OUTAGE_TOLERANCE: Duration = Duration::from_secs(300);
/// The bounds on the delay before an open watch's failed review is repeated.
const FIRST_RETRY: Duration = Duration::from_secs(15);
const MAX_BACKOFF: Duration = Duration::from_secs(40);

/// A review's `resourceAttributes`. An empty string means unset.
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

/// The question whether a caller may do something in a workspace. An open watch asks it repeatedly.
pub struct AccessReview {
    pub backend: Arc<Backend>,
    pub workspace: String,
    pub identity: Identity,
    pub attributes: Attributes,
}

#[derive(Clone)]
enum Decision {
    /// With the time at which the review was sent.
    Allowed(Instant),
    Denied(Status),
    /// The server gave no decision.
    Failed(Status),
}

pub struct Authorizer {
    decisions: Cache<Digest, Decision>,
    limits: LiveLimits,
}

impl Authorizer {
    pub fn new(limits: LiveLimits) -> Self {
        Self { decisions: Cache::new(MAX_CACHED), limits }
    }

    pub async fn authorize(&self, review: &AccessReview) -> Result<(), Status> {
        match self.decide(review, self.limits.load().review_ttl()).await {
            Decision::Allowed(_) => Ok(()),
            Decision::Denied(status) | Decision::Failed(status) => Err(status),
        }
    }

    /// Repeats the review, and returns when an open watch has to end. Watches with the same question share
    /// its reviews, also with other requests.
    pub async fn revoked(&self, review: &AccessReview) -> Status {
        let (mut last_allowed, mut backoff) = (Instant::now(), Backoff::up_to(MAX_BACKOFF));
        loop {
            let interval = self.limits.load().watch_review_interval();
            let next = match Box::pin(self.decide(review, interval)).await {
                Decision::Allowed(asked_at) => {
                    backoff.reset();
                    last_allowed = asked_at;
                    // The bound keeps a review that took longer than the interval from being repeated at once.
                    (asked_at + interval).max(Instant::now() + DENIAL_TTL)
                }
                Decision::Failed(_) if last_allowed.elapsed() < OUTAGE_TOLERANCE => {
                    Instant::now() + interval.min(FIRST_RETRY + backoff.next())
                }
                Decision::Denied(status) | Decision::Failed(status) => return status,
            };
            tokio::time::sleep_until(next).await;
        }
    }

    /// Reuses an allowed review that is younger than `max_age`.
    async fn decide(&self, review: &AccessReview, max_age: Duration) -> Decision {
        let Attributes { verb, group, version, resource, subresource, namespace, name } = &review.attributes;
        let question = [&*review.workspace, verb, group, version, resource, subresource, namespace, name];
        let load = || async {
            let decision = review.send().await;
            let is_allowed = matches!(decision, Decision::Allowed(_));
            (decision, if is_allowed { self.limits.load().watch_review_interval() } else { DENIAL_TTL })
        };
        let is_young =
            |decision: &Decision| !matches!(decision, Decision::Allowed(at) if at.elapsed() >= max_age);
        self.decisions.get_or_reload(review.identity.digest(&question), is_young, load).await
    }
}

impl AccessReview {
    async fn send(&self) -> Decision {
        let Self { backend, workspace, identity, attributes } = self;
        let asked_at = Instant::now();
        let mut allowed =
            attributes.review(identity.client(backend), backend, workspace, identity.headers()).await;
        // Constrained impersonation is granted for certain verbs and resources, and the server has checked
        // it only against creating the review. The read itself makes the server check the right thing.
        let is_review_refused = allowed.as_ref().is_err_and(|error| error.code() == Some(403));
        let impersonates = identity.impersonates() || identity.client(backend).impersonates();
        // An anonymous caller may not create reviews, whatever else RBAC allows it.
        let is_anonymous = matches!(identity.credential, Credential::None);
        if (impersonates && matches!(allowed, Ok(true))
            || (impersonates || is_anonymous) && is_review_refused)
            && let Some(target) = attributes.read_target()
        {
            allowed = self.try_read(&backend.url(workspace, &target), allowed.is_ok()).await;
        }
        let unchecked = |error: &dyn std::fmt::Display| format!("vwproxy cannot check your access: {error}");
        match allowed {
            Ok(true) => Decision::Allowed(asked_at),
            Ok(false) => Decision::Denied(attributes.forbidden(None)),
            Err(Error::Refused { code, message, .. }) => match code.as_u16() {
                401 => Decision::Denied(Status::new(code, "Unauthorized")),
                403 => Decision::Denied(attributes.forbidden(Some(&message))),
                // kcp has no such workspace.
                404 => Decision::Failed(Status::new(code, message)),
                429 => Decision::Failed(Status::too_many(unchecked(&message))),
                _ => Decision::Failed(Status::unavailable(unchecked(&Error::refused(code, message)))),
            },
            Err(error) => Decision::Failed(Status::unavailable(unchecked(&error))),
        }
    }

    /// A server authorizes a read before it finds that it lacks the type or the object.
    async fn try_read(&self, url: &str, was_reviewed: bool) -> Result<bool, Error> {
        let (client, accept) =
            (self.identity.client(&self.backend), HeaderValue::from_static("application/json"));
        match client.get_as(self.identity.headers(), url, accept).await {
            // kcp 0.29 to 0.31 send 500 for a virtual object that does not exist.
            Err(error) if error.code() == Some(404) || was_reviewed && error.code() == Some(500) => Ok(true),
            read => read.map(|_| true),
        }
    }
}

impl Attributes {
    /// The right to create a review, which every user has who may enter the workspace.
    pub fn workspace_access() -> Self {
        Self { verb: "create", ..Self::on("authorization.k8s.io", "selfsubjectaccessreviews") }
    }

    /// Reading through an APIExport's virtual workspaces. The caller sets the verb.
    pub fn export_content(export: &str) -> Self {
        Self {
            subresource: "content".into(),
            name: export.to_owned(),
            ..Self::on("apis.kcp.io", "apiexports")
        }
    }

    pub fn on(group: &str, resource: &str) -> Self {
        Self { group: group.into(), resource: resource.into(), ..Self::default() }
    }

    pub fn of(resource: &Resource, query: &Query) -> Self {
        Self {
            verb: resource.verb.as_str(),
            group: resource.group.clone(),
            version: resource.version.clone(),
            resource: resource.resource.clone(),
            subresource: resource.subresource.clone().unwrap_or_default(),
            namespace: resource.authorized_namespace().unwrap_or_default().to_owned(),
            name: resource.authorized_name(query).unwrap_or_default().to_owned(),
        }
    }

    /// `<resource>` or `<resource>/<subresource>`, as in an RBAC rule.
    pub fn rbac_resource(&self) -> String {
        format!("{}/{}", self.resource, self.subresource).trim_end_matches('/').to_owned()
    }

    /// Posts a SelfSubjectAccessReview, which needs no privilege and works for a type that the workspace lacks.
    async fn review(
        &self,
        client: &Client,
        at: &Backend,
        workspace: &str,
        headers: HeaderMap,
    ) -> Result<bool, Error> {
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": self},
        });
        let url = at.url(workspace, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews");
        Ok(client.post_json::<Value>(&url, headers, &review).await?["status"]["allowed"] == true)
    }

    /// The path and query of the cheapest request with these attributes, if they describe a plain read.
    /// Discovery stands in for `workspace_access`.
    fn read_target(&self) -> Option<String> {
        let Self { verb, group, version, resource, subresource, namespace, name } = self;
        let namespace = Some(namespace.as_str()).filter(|it| !it.is_empty() && resource != "namespaces");
        let collection = collection_path(group, version, namespace, resource);
        let query = match (*verb, subresource.as_str()) {
            ("get", "") => return Some(format!("{collection}/{}", escape(name))),
            ("get", "status") => return Some(format!("{collection}/{}/status", escape(name))),
            ("list", "") => Query::default().with("limit", 1),
            ("watch", "") => Query::default().with("watch", true).with("timeoutSeconds", 1),
            _ if resource == "selfsubjectaccessreviews" => return Some("/apis".into()),
            _ => return None,
        };
        let query = if name.is_empty() { query } else { query.with("fieldSelector", name_selector(name)) };
        Some(format!("{collection}{query}"))
    }

    /// `refusal` is the server's message, if it refused the review itself.
    fn forbidden(&self, refusal: Option<&str>) -> Status {
        let Self { verb, group, resource, namespace, name, .. } = self;
        let named = if name.is_empty() { String::new() } else { format!(" {name:?}") };
        let scope = match namespace.as_str() {
            "" => "at the cluster scope".to_owned(),
            _ => format!("in the namespace {namespace:?}"),
        };
        let cause = match refusal {
            Some(refusal) => format!(
                "the workspace must exist, you need the verb access on / in it, and with --as the right to impersonate ({refusal})"
            ),
            None => format!(
                "you cannot {verb} resource {:?} in API group {group:?} {scope}: no role in this workspace grants it",
                self.rbac_resource()
            ),
        };
        let message = format!("{}{named} is forbidden: {cause}", qualified_resource(group, resource));
        Status::new(StatusCode::FORBIDDEN, message).about(group, resource, Some(name))
    }
}

/// Whether the proxy's own identity has a right. The result is not cached.
pub async fn proxy_is_allowed(
    backend: &Backend,
    workspace: &str,
    attributes: &Attributes,
) -> Result<bool, Error> {
    attributes.review(&backend.own, backend, workspace, HeaderMap::new()).await
}

/// Whether the user that the proxy impersonates has a right. The result is not cached.
pub async fn impersonated_is_allowed(
    workspace: &Workspace,
    user: &HeaderValue,
    attributes: &Attributes,
) -> Result<bool, Error> {
    let headers = HeaderMap::from_iter([(IMPERSONATE_USER, user.clone())]);
    attributes.review(&workspace.backend.own, &workspace.backend, &workspace.name, headers).await
}

/// Whether a user in these groups has a right. The proxy needs `create` on `subjectaccessreviews` for this.
pub async fn user_is_allowed(
    workspace: &Workspace,
    user: &str,
    groups: &[String],
    attributes: &Attributes,
) -> Result<bool, Error> {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "spec": {"user": user, "groups": groups, "resourceAttributes": attributes},
    });
    let url = workspace.url("/apis/authorization.k8s.io/v1/subjectaccessreviews");
    Ok(workspace.backend.own.post_json::<Value>(&url, HeaderMap::new(), &review).await?["status"]["allowed"]
        == true)
}
