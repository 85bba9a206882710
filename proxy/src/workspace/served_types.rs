//! Which types each workspace serves. Discovery is read again only after a CRD or an APIBinding there has
//! changed, or else every few seconds if the proxy may not watch those.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::Value;
use tokio::time::Instant;

use super::{ResourceType, Workspace, trackers::Trackers};
use crate::{
    cache::Cache,
    digest::{self, Digest},
    sync::lock,
    upstream::Error,
};

/// How soon the proxy notices that a type was installed, changed or removed.
pub const DISCOVERY_TTL: Duration = Duration::from_secs(5);
/// How long discovery may take to show a change that a watch has reported.
const DISCOVERY_LAG: Duration = Duration::from_secs(5);
/// Even with watches, a result is this old at most, in case a type has some other origin.
const WATCHED_TTL: Duration = Duration::from_secs(1_800);
/// Long enough for all the replicas of one request to share a document.
const DOCUMENT_TTL: Duration = Duration::from_millis(500);
const MAX_DOCUMENTS: u64 = 256;
const MAX_TYPES: u64 = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Cached,
    /// Ask the server again, because the result may cause a refusal.
    Now,
}

/// A value, and the time at which it was requested.
type Dated<T> = (T, Instant);
type Document = Dated<Arc<Value>>;

pub struct ServedTypes {
    trackers: Arc<Trackers>,
    /// By the workspace's name and the path.
    documents: Cache<(String, String), Result<Document, Error>>,
    /// By the workspace's name, the group and the resource.
    types: Cache<Digest, Dated<Option<Arc<ResourceType>>>>,
}

impl ServedTypes {
    pub(super) fn new(trackers: Arc<Trackers>) -> Self {
        Self { trackers, documents: Cache::new(MAX_DOCUMENTS), types: Cache::new(MAX_TYPES) }
    }

    /// Returns the type if the workspace serves it, and how long the caller may keep that result.
    pub async fn find(
        &self,
        workspace: &Workspace,
        group: &str,
        resource: &str,
        freshness: Freshness,
    ) -> Result<(Option<Arc<ResourceType>>, Duration), Error> {
        let key = digest::of([&*workspace.name, group, resource]);
        if freshness == Freshness::Cached
            && let Some((known, read_at)) = self.types.get(&key)
            && self
                .trackers
                .types_unchanged_since(&workspace.name)
                .is_some_and(|it| it + DISCOVERY_LAG <= read_at)
        {
            return Ok((known, DISCOVERY_TTL));
        }
        let oldest = Mutex::new(Instant::now());
        let read = |path: String| async {
            let (document, read_at) = self.document(workspace, path, freshness).await?;
            let mut oldest = lock(&oldest);
            *oldest = read_at.min(*oldest);
            Ok(document)
        };
        let found = ResourceType::from_documents(group, resource, read).await?.map(Arc::new);
        let read_at = *lock(&oldest);
        self.types.insert(key, (found.clone(), read_at), WATCHED_TTL);
        Ok((found, DISCOVERY_TTL.saturating_sub(read_at.elapsed()).max(DOCUMENT_TTL)))
    }

    async fn document(
        &self,
        workspace: &Workspace,
        path: String,
        freshness: Freshness,
    ) -> Result<Document, Error> {
        let key = (workspace.name.clone(), path.clone());
        if freshness == Freshness::Now {
            self.documents.remove(&key);
        }
        let load = || async {
            let read_at = Instant::now();
            (ResourceType::read_document(workspace, path).await.map(|it| (it, read_at)), DOCUMENT_TTL)
        };
        self.documents.get_or_load(key, load).await
    }
}
