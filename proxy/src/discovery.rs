//! Adds replicas to a consumer's discovery and OpenAPI v3.

mod documents;
mod openapi;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::{HeaderValue, StatusCode, header};
use serde_json::Value;

use crate::{
    api::{Response, Status, accept, body, group_version_path, json_response, request::Document},
    auth::Attributes,
    cache::Cache,
    call::{Call, forget_representation},
    catalog::{Catalog, Freshness, Granted, Replica, ResourceType, SourceError},
    digest,
    rewrite::Malformed,
    upstream::{Chunks, Error},
};

/// A silent source must not hold up the consumer's own APIs.
const SOURCE_PATIENCE: Duration = Duration::from_secs(2);
const OPENAPI_LIFETIME: Duration = Duration::from_secs(5);
const MAX_OPENAPI_EXTRACTS: u64 = 256;

pub struct Discovery {
    catalog: Arc<Catalog>,
    /// By replica name and version.
    extracts: Cache<(String, String), Result<Arc<Value>, SourceError>>,
}

/// A replica's type as it goes into a document.
struct Offer {
    replica: Arc<Replica>,
    served: Arc<ResourceType>,
    /// Unset when `served` is only what was last known.
    available: bool,
}

impl Discovery {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, extracts: Cache::new(MAX_OPENAPI_EXTRACTS) }
    }

    pub async fn serve(
        self: &Arc<Self>,
        mut call: Box<Call>,
        workspace: &str,
        document: &Document,
        candidates: &[usize],
    ) -> Result<Response, Status> {
        let mut review = call.review(workspace, Attributes::entry());
        let found = self.catalog.replicas_of(&mut review, candidates, Freshness::Cached).await.transpose();
        let Some(found) = found.filter(|found| !found.as_ref().is_ok_and(Granted::is_empty)) else {
            return call.forward().await;
        };
        let known_etag = call.request.headers().get(header::IF_NONE_MATCH).cloned();
        call.expect_json(accept::json_only(call.request.headers())?);
        if matches!(document, Document::OpenApi { .. }) {
            // A hash would draw a redirect, or a promise that the document never changes.
            call.target.truncate(call.target.find('?').unwrap_or(call.target.len()));
        }

        // The caller's own request is its authorization: a server authorizes before it says 404.
        let response = call.forward().await?;
        let may_be_absent = !matches!(document, Document::Core | Document::Groups | Document::OpenApiIndex);
        let not_found = may_be_absent && response.status() == StatusCode::NOT_FOUND;
        if response.status() != StatusCode::OK && !not_found {
            return Ok(response);
        }
        let granted = found?;
        let (mut head, content) = response.into_parts();
        let own = Chunks::new(&head.headers, content).collect().await?;
        forget_representation(&mut head.headers);
        // kcp 0.32 answers an empty 200 for the OpenAPI of a group that the workspace lacks.
        let is_absent = not_found || may_be_absent && own.is_empty();
        let mut merged = match is_absent {
            true => Value::Null,
            false => Value::Object(
                serde_json::from_slice(&own).map_err(|error| Error::from(Malformed::from(error)))?,
            ),
        };

        let outages = self.merge(&mut merged, document, granted).await?;
        if merged.is_null() {
            return Ok(Response::from_parts(head, body::full(own)));
        }
        let content = merged.to_string() + "\n";
        let etag =
            HeaderValue::try_from(format!("\"{:016x}\"", digest::short([&content]))).expect("hex is ASCII");
        let mut response = json_response(body::full(content));
        if known_etag.as_ref() == Some(&etag) {
            (*response.status_mut(), *response.body_mut()) = (StatusCode::NOT_MODIFIED, body::empty());
        }
        // The aggregated form is told by its Content-Type.
        if let Some(content_type) = head.headers.remove(header::CONTENT_TYPE).filter(|_| !is_absent) {
            response.headers_mut().insert(header::CONTENT_TYPE, content_type);
        }
        head.headers.extend(std::mem::take(response.headers_mut()));
        head.headers.insert(header::ETAG, etag);
        for outage in outages {
            head.headers.extend(
                HeaderValue::try_from(format!("299 - {:?}", outage.message))
                    .map(|text| (header::WARNING, text)),
            );
        }
        *response.headers_mut() = head.headers;
        Ok(response)
    }

    /// Merges into `own`, which is null where the consumer has no such document. Returns the outages to warn of.
    async fn merge(
        self: &Arc<Self>,
        own: &mut Value,
        document: &Document,
        Granted { replicas, unchecked: mut outages, .. }: Granted,
    ) -> Result<Vec<Status>, Status> {
        let replicas: Vec<Arc<Replica>> = replicas.into_iter().map(|grant| grant.replica).collect();
        let mut offers = Vec::new();
        let source = |replica: &Arc<Replica>| {
            let (catalog, replica) = (self.catalog.clone(), replica.clone());
            patiently(async move { catalog.source(&replica, Freshness::Cached).await })
        };
        let sources = join_all(replicas.iter().map(source)).await;
        for (replica, source) in replicas.into_iter().zip(sources) {
            match source {
                Ok(source) => offers.push(Offer { replica, served: source.served, available: true }),
                Err(error @ SourceError::Unavailable(_)) => {
                    outages.push(replica.status(&error));
                    offers.extend(replica.last_served().map(|served| Offer {
                        replica,
                        served,
                        available: false,
                    }));
                }
                Err(_not_served) => {}
            }
        }

        let has_content = match document {
            Document::OpenApi { version, .. } => {
                for offer in
                    offers.iter().filter(|offer| offer.available && offer.served.version(version).is_some())
                {
                    match patiently(self.clone().extract(offer.replica.clone(), version.clone())).await {
                        Ok(extract) => openapi::merge(own, &extract, &offer.replica.config, version),
                        Err(error) => outages.push(offer.replica.status(&error)),
                    }
                }
                !own.is_null()
            }
            Document::Resources { version, .. } => {
                let has_own = own["resources"].as_array().is_some_and(|resources| !resources.is_empty());
                has_own
                    || offers.iter().any(|offer| offer.available && offer.served.version(version).is_some())
            }
            Document::Group { .. } => !own.is_null() || !offers.is_empty(),
            _ => true,
        };
        // Like an unavailable APIService, unless that would take other resources with it.
        if let Some(outage) = outages.first().filter(|_| !has_content) {
            return Err(outage.clone());
        }
        for offer in &offers {
            documents::merge(own, document, offer);
        }
        Ok(outages)
    }

    async fn extract(
        self: Arc<Self>,
        replica: Arc<Replica>,
        version: String,
    ) -> Result<Arc<Value>, SourceError> {
        let load = || async {
            let workspace = self.catalog.source(&replica, Freshness::Cached).await?.workspace;
            let path = format!("/openapi/v3{}", group_version_path(&replica.config.group, &version));
            match workspace.backend.own.get_json(&workspace.url(&path)).await {
                Ok(document) => Ok(Arc::new(openapi::extract(&document, &replica.config, &version))),
                Err(error) => Err(SourceError::Unavailable(format!("cannot read its OpenAPI: {error}"))),
            }
        };
        let timed = || async {
            let extract = load().await;
            let lifetime = if extract.is_ok() { OPENAPI_LIFETIME } else { Duration::ZERO };
            (extract, lifetime)
        };
        self.extracts.get_or_load((replica.config.name.clone(), version.clone()), timed).await
    }
}

/// The work goes on in its own task, so that a slow source's answer is there for the next request.
async fn patiently<T: Send + 'static>(
    work: impl Future<Output = Result<T, SourceError>> + Send + 'static,
) -> Result<T, SourceError> {
    match tokio::time::timeout(SOURCE_PATIENCE, tokio::spawn(work)).await {
        Ok(Ok(outcome)) => outcome,
        _ => Err(SourceError::Unavailable(format!("no answer within {SOURCE_PATIENCE:?}"))),
    }
}

/// The object at `key` in an object, made empty if it is anything else.
fn object_at<'a>(parent: &'a mut Value, key: &str) -> &'a mut serde_json::Map<String, Value> {
    slot(parent, key, Value::is_object, serde_json::json!({}))
        .as_object_mut()
        .expect("slot makes it an object")
}

fn array_at<'a>(parent: &'a mut Value, key: &str) -> &'a mut Vec<Value> {
    slot(parent, key, Value::is_array, serde_json::json!([])).as_array_mut().expect("slot makes it an array")
}

fn slot<'a>(parent: &'a mut Value, key: &str, fits: fn(&Value) -> bool, empty: Value) -> &'a mut Value {
    if !parent.is_object() {
        *parent = serde_json::json!({});
    }
    if !fits(&parent[key]) {
        parent[key] = empty;
    }
    &mut parent[key]
}
