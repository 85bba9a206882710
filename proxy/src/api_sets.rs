//! Hides the APIs that `apiPolicies` keeps from a workspace.

mod documents;
mod openapi;

use std::collections::HashSet;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderValue, Method, StatusCode, header};
use serde_json::Value;

use crate::{
    api::{
        Response, Status, accept, body, group_version_path,
        query::{escape, unescape},
        request::{Document, Resource},
    },
    auth::Attributes,
    call::{Head, Next, forget_representation},
    catalog::Subject,
    config::ApiPolicy,
    discovery::Fetched,
    rewrite::Malformed,
    upstream::{Chunks, Error},
};

/// The policies of one workspace. What any of them hides is hidden.
pub struct ApiSet<'a>(Vec<&'a ApiPolicy>);

impl<'a> ApiSet<'a> {
    /// `None` if no candidate applies.
    pub async fn of(subject: &Subject<'a>, candidates: &[usize]) -> Result<Option<Self>, Status> {
        let mut policies = Vec::new();
        for &index in candidates {
            let policy = &subject.config.api_policies[index];
            if subject.is_restricted_by(&policy.workspaces).await? {
                policies.push(policy);
            }
        }
        Ok((!policies.is_empty()).then_some(Self(policies)))
    }

    fn hides(&self, group: &str, resource: &str) -> bool {
        self.0.iter().any(|policy| policy.hides(group, resource))
    }

    fn hides_some_of(&self, group: &str) -> bool {
        self.0.iter().any(|policy| policy.hides_some_of(group))
    }

    fn hides_all_of(&self, group: &str) -> bool {
        self.0.iter().any(|policy| policy.hides_all_of(group))
    }

    pub async fn serve(&self, head: &Head, document: &Document, next: &Next) -> Result<Response, Status> {
        let wants_protobuf = head
            .headers
            .get(header::ACCEPT)
            .is_some_and(|it| it.as_bytes().starts_with(b"application/com.github.proto-openapi"));
        if *document == Document::OpenApiV2 && (wants_protobuf || accept::json_only(&head.headers).is_err()) {
            return self.serve_protobuf(head, next).await;
        }
        let mut fetched = match Fetched::by(head.with(""), document, &**next).await? {
            Ok(fetched) => fetched,
            Err(other) => return Ok(other),
        };
        if fetched.document.is_null() {
            return Ok(fetched.answer(&[]));
        }
        let emptied =
            self.emptied(head, document, documents::group_versions(&fetched.document, document), next).await;
        match documents::prune(&mut fetched.document, document, self, &emptied) {
            true => Ok(fetched.answer(&[])),
            false => Err(Status::no_such_resource()),
        }
    }

    /// Those of which nothing is left. Clients take a version that is listed and empty for an outage.
    async fn emptied(
        &self,
        head: &Head,
        document: &Document,
        listed: Vec<(String, String)>,
        next: &Next,
    ) -> HashSet<(String, String)> {
        let is_emptied = async |group: &str, version: &str| {
            let sibling =
                head.at(Method::GET, &(base(head, document)? + &group_version_path(group, version))).ok()?;
            let mut list = read(sibling.ask(next, Bytes::new()).await.ok()?).await.ok()?.ok()?;
            Some(!documents::prune_resources(&mut list, group, self))
        };
        let verdicts = listed.into_iter().map(|(group, version)| async {
            let is_gone = self.hides_all_of(&group)
                || self.hides_some_of(&group) && is_emptied(&group, &version).await == Some(true);
            is_gone.then_some((group, version))
        });
        join_all(verdicts.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    /// kubectl reads OpenAPI v2 in this form alone. The JSON tells what has to go.
    async fn serve_protobuf(&self, head: &Head, next: &Next) -> Result<Response, Status> {
        let mut json = match read(head.ask(next, Bytes::new()).await?).await? {
            Ok(json) => json,
            Err(other) => return Ok(other),
        };
        let mut call = head.with("");
        call.expect_json(
            head.headers.get(header::ACCEPT).cloned().unwrap_or(HeaderValue::from_static("*/*")),
        );
        let (mut answer, content) = next(call).await?.into_parts();
        if answer.status != StatusCode::OK {
            return Ok(Response::from_parts(answer, content));
        }
        let whole = Chunks::new(&answer.headers, content).collect().await?;
        forget_representation(&mut answer.headers);
        openapi::prune(&mut json, self);
        let pruned = openapi::prune_protobuf(&whole, &json)
            .ok_or(Error::from(Malformed::Field("OpenAPI's protobuf")))?;
        Ok(Response::from_parts(answer, body::full(pruned)))
    }
}

/// Answers as a server does for a resource that it lacks: only once the caller is authorized for it.
pub async fn refuse(subject: &Subject<'_>, head: &Head, resource: &Resource) -> Status {
    let Some(review) = head.review(subject.workspace, Attributes::of(resource, &head.info.query)) else {
        return Status::no_such_resource();
    };
    subject.catalog.reviews.authorize(&review).await.err().unwrap_or_else(Status::no_such_resource)
}

/// The inner `Err` is an answer other than 200.
async fn read(response: Response) -> Result<Result<Value, Response>, Error> {
    if response.status() != StatusCode::OK {
        return Ok(Err(response));
    }
    let (head, content) = response.into_parts();
    Ok(Ok(serde_json::from_slice(&Chunks::new(&head.headers, content).collect().await?)
        .map_err(Malformed::from)?))
}

/// The raw path before a document's own segments.
fn base(head: &Head, document: &Document) -> Option<String> {
    let own = match document {
        Document::Core | Document::Groups => 1,
        Document::Group { .. } | Document::OpenApiIndex => 2,
        Document::OpenApi { group, .. } => 4 + usize::from(!group.is_empty()),
        _ => return None,
    };
    let path = unescape(head.uri.path())?;
    let segments: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    Some(
        segments[..segments.len().checked_sub(own)?]
            .iter()
            .map(|segment| format!("/{}", escape(segment)))
            .collect(),
    )
}
