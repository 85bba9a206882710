//! Adds a workspace's replicas to its discovery and OpenAPI documents.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::StatusCode;
use serde_json::{Value, json};

use super::{Candidates, Freshness, Replica, Replicas, SourceError, consumers::Matches, copy::Phase};
use crate::{
    api::{Response, Status, group_version_path, request::Document, warn},
    auth::{AccessReview, Attributes},
    cache::Cache,
    digest::{self, Digest},
    discovery::{self, AddedType, Fetched, OpenApiV2Cache, Verbs},
    exchange::{Exchange, Reply},
    sync::lock,
    workspace::{DISCOVERY_TTL, LookupError, ResourceType, Version},
};

/// A source that does not respond must not hold up the consumer's own APIs.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_OPENAPI_EXTRACTS: u64 = 256;
/// Long enough for all the replicas of one request to share a document.
const OPENAPI_DOCUMENT_TTL: Duration = Duration::from_secs(1);
const MAX_OPENAPI_DOCUMENTS: u64 = 4;

/// The part of a source's OpenAPI v3 that describes one replica in one version.
struct Extract {
    document: Value,
    digest: Digest,
    kind: String,
}

impl Extract {
    fn new(document: Value, kind: &str) -> Self {
        Self { digest: digest::of([document.to_string()]), document, kind: kind.to_owned() }
    }
}

pub struct OpenApiCache {
    /// A source's document for one group version, by its workspace and path.
    documents: Cache<(String, String), Result<Arc<Value>, SourceError>>,
    /// By `source_key` and version.
    extracts: Cache<(Digest, String), Result<Arc<Extract>, SourceError>>,
    v2: OpenApiV2Cache,
}

impl Default for OpenApiCache {
    fn default() -> Self {
        let (documents, extracts) = (Cache::new(MAX_OPENAPI_DOCUMENTS), Cache::new(MAX_OPENAPI_EXTRACTS));
        Self { documents, extracts, v2: OpenApiV2Cache::default() }
    }
}

impl Replicas {
    /// `errors` say why further replicas may be missing from the `candidates`.
    pub async fn serve_document(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        document: Document,
        candidates: Candidates,
        errors: Vec<Status>,
    ) -> Result<Response, Status> {
        let mut review = exchange.review(Attributes::workspace_access())?;
        // The server checks any impersonation when the document itself is requested.
        review.identity = review.identity.without_impersonation();
        // A workspace's required groups can keep the proxy out for good, and its own APIs have to keep working.
        let consumer = self.services.workspaces.resolve(&review.workspace).await;
        if let Err(refusal @ LookupError::Forbidden(_)) = consumer {
            return without_replicas(exchange, &document, refusal.into()).await;
        }
        let mut found = self.find_matches(&mut review, candidates, Freshness::Cached).await.transpose();
        if let Some(Ok(matches)) = &mut found {
            matches.errors.extend(errors);
        }
        let Some(found) = found.filter(|found| !found.as_ref().is_ok_and(Matches::is_empty)) else {
            return exchange.forward().await;
        };
        if document == Document::OpenApiV2 {
            return self.serve_openapi_v2(exchange, found, &review).await;
        }
        let mut fetched = match Fetched::with(exchange, &document, Exchange::forward).await? {
            Reply::Success(fetched) => fetched,
            Reply::Other(response) => return Ok(response),
        };
        let outages = self.merge(&mut fetched.document, &document, found?).await?;
        Ok(fetched.into_response(&outages))
    }

    async fn serve_openapi_v2(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        found: Result<Matches, Status>,
        review: &AccessReview,
    ) -> Result<Response, Status> {
        // Only a caller who may enter the workspace gets an error of the proxy's, or causes a read of a source.
        match self.services.authorizer.authorize(review).await {
            Err(refusal) if matches!(refusal.code.as_u16(), 401 | 403) => return exchange.forward().await,
            outcome => outcome?,
        }
        let Matches { replicas, errors: mut warnings, .. } = found?;
        let replicas: Vec<Arc<Replica>> = replicas.into_iter().map(|matched| matched.replica).collect();
        let (added, _outages) = self.added_types(&replicas).await;
        let mut versions = Vec::new();
        for (replica, it) in added.iter().filter(|(_, it)| it.is_available) {
            versions.extend(it.served.versions.iter().map(|version| (*replica, it, &version.name)));
        }
        let reading: Vec<_> = versions
            .iter()
            .map(|(replica, _, version)| self.openapi_for(replica, &replicas, version))
            .collect();
        let (mut extracts, mut edits) = (Vec::new(), Vec::new());
        for (extract, (_, it, version)) in join_all(reading).await.into_iter().zip(versions) {
            if let Ok(extract) = extract {
                edits.push([&extract.digest[..], &[it.replaces.into()]].concat());
                extracts.push((extract, it, version));
            }
        }
        let merge = |own: &mut Value| {
            for (extract, it, version) in &extracts {
                discovery::merge_openapi_v2(own, &extract.document, it, version);
            }
        };
        let mut response =
            match self.openapi.v2.serve(&exchange, Exchange::forward, digest::of(edits), merge).await {
                // The document is too large to edit, and the consumer's own APIs have to keep working.
                Err(unreadable) if unreadable.code == StatusCode::BAD_GATEWAY => {
                    warnings
                        .push(Status::unavailable(format!("OpenAPI v2 lacks the replicas: {unreadable}")));
                    exchange.forward().await?
                }
                outcome => outcome?,
            };
        warnings.iter().for_each(|warning| warn(response.headers_mut(), &warning.message));
        Ok(response)
    }

    /// Each replica's type, as its source describes it or last described it, and the outages of sources.
    async fn added_types<'r>(
        self: &Arc<Self>,
        replicas: &'r [Arc<Replica>],
    ) -> (Vec<(&'r Arc<Replica>, AddedType<'r>)>, Vec<Status>) {
        let (mut added, mut outages) = (Vec::new(), Vec::new());
        let source = |replica: &Arc<Replica>| {
            let (replicas, replica) = (self.clone(), replica.clone());
            with_timeout(async move { replicas.sources.info(&replica, Freshness::Cached).await })
        };
        for (replica, source) in replicas.iter().zip(join_all(replicas.iter().map(source)).await) {
            match source {
                Ok(source) => added.push((replica, added_type(replica, source.served.clone(), true))),
                Err(error @ SourceError::Unavailable(_)) => {
                    // While a copy is served, clients have to be able to discover its type.
                    let has_copy =
                        matches!(self.copies.summary(replica).phase, Phase::Current | Phase::Stale);
                    outages.extend((!has_copy).then(|| error.to_status(replica)));
                    let state = self.sources.state(replica).await;
                    let last = lock(&state.last_served).clone();
                    added.extend(last.map(|served| (replica, added_type(replica, served, has_copy))));
                }
                Err(_not_served) => {}
            }
        }
        (added, outages)
    }

    /// Merges into `own`, which is null if the consumer has no such document. Returns what to warn about.
    async fn merge(
        self: &Arc<Self>,
        own: &mut Value,
        document: &Document,
        Matches { replicas, mut errors, .. }: Matches,
    ) -> Result<Vec<Status>, Status> {
        let mut replicas: Vec<Arc<Replica>> = replicas.into_iter().map(|matched| matched.replica).collect();
        // A type that is merged with the consumer's own adds nothing here, so its outage is no reason to warn.
        let is_listed = |name: &str| {
            own["resources"].as_array().is_some_and(|all| all.iter().any(|it| it["name"] == name))
        };
        replicas.retain(|replica| !replica.spec.merge || !is_listed(&replica.spec.resource));
        let (added, mut outages) = self.added_types(&replicas).await;
        let serves =
            |it: &AddedType<'_>, version: &str| it.is_available && it.served.version(version).is_some();
        let has_resources = match document {
            Document::OpenApi { version, .. } => {
                for (replica, it) in &added {
                    if !serves(it, version) {
                        continue;
                    }
                    match self.openapi_for(replica, &replicas, version).await {
                        Ok(extract) => discovery::merge_openapi(own, &extract.document, it, version),
                        Err(error) => outages.push(error.to_status(replica)),
                    }
                }
                !own.is_null()
            }
            Document::Resources { version, .. } => {
                let has_own = own["resources"].as_array().is_some_and(|resources| !resources.is_empty());
                has_own || added.iter().any(|(_, it)| serves(it, version))
            }
            Document::Group { .. } => !own.is_null() || !added.is_empty(),
            _ => true,
        };
        // Fail like an unavailable APIService, unless other resources would be lost with the document.
        if let Some(outage) = errors.iter().chain(&outages).next().filter(|_| !has_resources) {
            return Err(outage.clone());
        }
        added.iter().for_each(|(_, it)| discovery::merge(own, document, it));
        // kubectl reads the documents of all groups, and the core group's, whatever its command is about.
        errors
            .extend(outages.into_iter().filter(|_| document.group().is_some_and(|group| !group.is_empty())));
        Ok(errors)
    }

    /// The replica's OpenAPI with the fields that a consumer gets who has all of `matched`.
    async fn openapi_for(
        self: &Arc<Self>,
        replica: &Arc<Replica>,
        matched: &[Arc<Replica>],
        version: &str,
    ) -> Result<Arc<Extract>, SourceError> {
        let extract = with_timeout(self.clone().openapi(replica.clone(), version.to_owned())).await?;
        let of_type = matched
            .iter()
            .filter(|it| it.spec.resource == replica.spec.resource && it.spec.group == replica.spec.group);
        let Some(keep) = Replica::kept_by_any(of_type) else { return Ok(extract) };
        let document = discovery::with_kept_fields(&extract.document, &extract.kind, &keep);
        Ok(Arc::new(Extract::new(document, &extract.kind)))
    }

    async fn openapi(
        self: Arc<Self>,
        replica: Arc<Replica>,
        version: String,
    ) -> Result<Arc<Extract>, SourceError> {
        let (spec, source) = (&replica.spec, self.sources.info(&replica, Freshness::Cached).await?);
        let (workspace, path) =
            (&source.workspace, format!("/openapi/v3{}", group_version_path(&spec.group, &version)));
        let read = || async {
            let document = workspace.backend.own.get_json(&workspace.url(&path)).await.map(Arc::new);
            let failed = |error| SourceError::Unavailable(format!("cannot read its OpenAPI: {error}"));
            let ttl = if document.is_ok() { OPENAPI_DOCUMENT_TTL } else { Duration::ZERO };
            (document.map_err(failed), ttl)
        };
        let extract = || async {
            match self.openapi.documents.get_or_load((workspace.name.clone(), path.clone()), read).await {
                Ok(whole) => {
                    let document = discovery::extract_openapi(&whole, spec, &version);
                    let kind = source.served.version(&version).map(Version::kind).unwrap_or_default();
                    (Ok(Arc::new(Extract::new(document, kind))), DISCOVERY_TTL)
                }
                Err(error) => (Err(error), Duration::ZERO),
            }
        };
        self.openapi.extracts.get_or_load((replica.source_key, version.clone()), extract).await
    }
}

/// The workspace's own document with a warning, or `refusal` for a document that only a replica could fill.
async fn without_replicas(
    exchange: Box<Exchange>,
    document: &Document,
    refusal: Status,
) -> Result<Response, Status> {
    if document.group().is_none_or(str::is_empty) {
        let mut response = exchange.forward().await?;
        if response.status() == StatusCode::OK {
            warn(response.headers_mut(), &refusal.message);
        }
        return Ok(response);
    }
    match Fetched::with(exchange, document, Exchange::forward).await? {
        // kcp sends an empty list of resources for a group version that it lacks.
        Reply::Success(own) if own.document.is_null() || own.document["resources"] == json!([]) => {
            Err(refusal)
        }
        Reply::Success(own) => Ok(own.into_response(&[refusal])),
        Reply::Other(response) => Ok(response),
    }
}

fn added_type(
    Replica { spec, .. }: &Replica,
    served: Arc<ResourceType>,
    is_available: bool,
) -> AddedType<'_> {
    let (group, resource) = (&*spec.group, &*spec.resource);
    AddedType { group, resource, served, is_available, replaces: spec.replaces(), verbs: Verbs::Read }
}

/// Runs `work` in its own task, so that a slow source's response still fills the cache for the next request.
async fn with_timeout<T: Send + 'static>(
    work: impl Future<Output = Result<T, SourceError>> + Send + 'static,
) -> Result<T, SourceError> {
    match tokio::time::timeout(SOURCE_TIMEOUT, tokio::spawn(work)).await {
        Ok(Ok(outcome)) => outcome,
        _ => Err(SourceError::Unavailable(format!("no answer within {SOURCE_TIMEOUT:?}"))),
    }
}
