//! Adds types to a workspace's discovery and OpenAPI v3: its replicas here, others for `system_bindings`.

mod documents;
mod fetched;
mod openapi;

use std::{sync::Arc, time::Duration};

pub use documents::merge;
pub use fetched::Fetched;
use futures_util::future::join_all;
pub use openapi::{merge as merge_openapi, references};
use serde_json::Value;

use crate::{
    api::{Response, Status, group_version_path, request::Document},
    auth::Attributes,
    cache::Cache,
    call::Call,
    catalog::{Catalog, Freshness, Granted, Replica, ResourceType, SourceError},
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

/// A type as it goes into a document.
pub struct Offer<'a> {
    pub group: &'a str,
    pub resource: &'a str,
    pub served: Arc<ResourceType>,
    /// Unset when `served` is only what was last known.
    pub available: bool,
    /// Whether it takes the place of a type of the same name that the workspace lists itself.
    pub replaces: bool,
    pub verbs: Verbs,
}

#[derive(Clone, Copy)]
pub enum Verbs {
    Read,
    All,
}

impl<'a> Offer<'a> {
    fn of(Replica { config, .. }: &'a Replica, served: Arc<ResourceType>, available: bool) -> Self {
        Self {
            group: &config.group,
            resource: &config.resource,
            served,
            available,
            replaces: config.replaces(),
            verbs: Verbs::Read,
        }
    }
}

impl Discovery {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, extracts: Cache::new(MAX_OPENAPI_EXTRACTS) }
    }

    pub async fn serve(
        self: &Arc<Self>,
        call: Box<Call>,
        workspace: &str,
        document: &Document,
        candidates: &[usize],
    ) -> Result<Response, Status> {
        let mut review = call.review(workspace, Attributes::entry());
        let found = self.catalog.replicas_of(&mut review, candidates, Freshness::Cached).await.transpose();
        let Some(found) = found.filter(|found| !found.as_ref().is_ok_and(Granted::is_empty)) else {
            return call.forward().await;
        };
        let mut fetched = match Fetched::by(call, document, Call::forward).await? {
            Ok(fetched) => fetched,
            Err(other) => return Ok(other),
        };
        let outages = self.merge(&mut fetched.document, document, found?).await?;
        Ok(fetched.answer(&outages))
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
        for (replica, source) in replicas.iter().zip(sources) {
            match source {
                Ok(source) => offers.push((replica, Offer::of(replica, source.served, true))),
                Err(error @ SourceError::Unavailable(_)) => {
                    outages.push(replica.status(&error));
                    offers.extend(
                        replica.last_served().map(|served| (replica, Offer::of(replica, served, false))),
                    );
                }
                Err(_not_served) => {}
            }
        }

        let serves =
            |offer: &Offer<'_>, version: &str| offer.available && offer.served.version(version).is_some();
        let has_content = match document {
            Document::OpenApi { version, .. } => {
                for (replica, offer) in &offers {
                    if !serves(offer, version) {
                        continue;
                    }
                    match patiently(self.clone().extract(Arc::clone(replica), version.clone())).await {
                        Ok(extract) => openapi::merge(own, &extract, offer, version),
                        Err(error) => outages.push(replica.status(&error)),
                    }
                }
                !own.is_null()
            }
            Document::Resources { version, .. } => {
                let has_own = own["resources"].as_array().is_some_and(|resources| !resources.is_empty());
                has_own || offers.iter().any(|(_, offer)| serves(offer, version))
            }
            Document::Group { .. } => !own.is_null() || !offers.is_empty(),
            _ => true,
        };
        // Like an unavailable APIService, unless that would take other resources with it.
        if let Some(outage) = outages.first().filter(|_| !has_content) {
            return Err(outage.clone());
        }
        for (_, offer) in &offers {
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
