//! Replicas' sources: what each one serves, how it is read, and the watches that callers share.

mod feed;
mod list_limit;
mod origin;
mod replication;
mod small_lists;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

pub use feed::{Change, FeedGroup, Feeds, Subscription, Topic};
use http::StatusCode;
pub use list_limit::ListLimit;
pub use origin::{History, ListParams, Origin};
use replication::{Endpoint, Slice};
pub use small_lists::SmallLists;

use super::Replica;
use crate::{
    api::Status,
    cache::{Cache, FOREVER},
    config::{LiveLimits, Namespaced},
    digest::Digest,
    log::warn_once,
    sync::lock,
    workspace::{ResourceType, Workspace, Workspaces},
};

/// How soon the proxy notices that a type was installed, changed or removed.
pub const DISCOVERY_TTL: Duration = Duration::from_secs(5);
pub const FAILURE_TTL: Duration = Duration::from_millis(500);
const MAX_CACHED: u64 = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Cached,
    /// Ask the server again, because the result may cause a refusal.
    Now,
}

/// What a source serves at present.
pub struct SourceInfo {
    /// The workspace that stores the objects.
    pub workspace: Arc<Workspace>,
    pub served: Arc<ResourceType>,
    /// The published URLs, if the source is an endpoint slice.
    pub endpoints: Option<Vec<String>>,
    pub lists: Arc<ListLimit>,
    history: Arc<History>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum SourceError {
    #[error("its source is unavailable: {0}")]
    Unavailable(String),
    #[error("its source does not serve {0}; check group and resource, or install the type there")]
    TypeNotFound(String),
    #[error("{0} is namespaced, and the replica says namespaced: reject")]
    NotClusterScoped(String),
    #[error("{0} is cluster-scoped, and the replica has namespaces")]
    NotNamespaced(String),
}

/// What the proxy remembers of a source through an outage.
#[derive(Default)]
pub struct SourceState {
    pub history: Arc<History>,
    /// The type as the source last described it, for discovery.
    pub last_served: Mutex<Option<Arc<ResourceType>>>,
}

pub struct Sources {
    pub(super) workspaces: Arc<Workspaces>,
    limits: LiveLimits,
    /// By `source_key` and `limits.sourceLists`.
    current: Cache<(Digest, usize), Result<Arc<SourceInfo>, SourceError>>,
    states: Cache<Digest, Arc<SourceState>>,
    /// By the source's workspace and `limits.sourceLists`.
    list_limits: Cache<(String, usize), Arc<ListLimit>>,
    /// By `source_key` and the endpoint's URL.
    endpoints: Cache<(Digest, String), Result<Endpoint, SourceError>>,
    /// By `view_key`. A slice's endpoint can only be tried for some consumer.
    pub(super) last_consumers: Cache<Digest, Arc<Workspace>>,
}

impl Sources {
    pub fn new(workspaces: Arc<Workspaces>, limits: LiveLimits) -> Self {
        Self {
            workspaces,
            limits,
            current: Cache::new(MAX_CACHED),
            states: Cache::new(MAX_CACHED),
            list_limits: Cache::new(MAX_CACHED),
            endpoints: Cache::new(MAX_CACHED),
            last_consumers: Cache::new(MAX_CACHED),
        }
    }

    pub async fn info(
        &self,
        replica: &Replica,
        freshness: Freshness,
    ) -> Result<Arc<SourceInfo>, SourceError> {
        let key = (replica.source_key, self.limits.load().source_lists);
        if freshness == Freshness::Now {
            self.current.remove(&key);
        }
        let load = || async {
            let state = self.state(replica).await;
            let info = self.discover(replica, &state, key.1).await;
            if let Err(error) = &info {
                warn_once(&error.to_status(replica).message);
            }
            if !matches!(info, Err(SourceError::Unavailable(_))) {
                *lock(&state.last_served) = info.as_ref().ok().map(|info| info.served.clone());
            }
            let ttl = if info.is_ok() { DISCOVERY_TTL } else { FAILURE_TTL };
            (info.map(Arc::new), ttl)
        };
        self.current.get_or_load(key, load).await
    }

    pub async fn state(&self, replica: &Replica) -> Arc<SourceState> {
        self.states.get_or_load(replica.source_key, async || (Arc::default(), FOREVER)).await
    }

    async fn discover(
        &self,
        replica: &Replica,
        state: &SourceState,
        max_lists: usize,
    ) -> Result<SourceInfo, SourceError> {
        let spec = &replica.spec;
        let mut workspace =
            self.workspaces.resolve(spec.source.path()).await.map_err(SourceError::unavailable)?;
        let mut slice = None;
        if let Some(reference) = &spec.source.endpoint_slice {
            let slice = slice.insert(Slice::read(&self.workspaces, &workspace, reference).await?);
            if (&slice.group, &slice.resource) != (&spec.group, &spec.resource) {
                return Err(SourceError::TypeNotFound(replica.resource()));
            }
            workspace = slice.provider.clone();
        }
        let served = ResourceType::discover(&workspace, &spec.group, &spec.resource).await;
        let served = served.map_err(SourceError::unavailable)?.and_then(|served| match &slice {
            Some(slice) => served.only(&slice.version),
            None => Some(served),
        });
        let served = Arc::new(served.ok_or_else(|| SourceError::TypeNotFound(replica.resource()))?);
        if served.namespaced && spec.namespaced == Namespaced::Reject {
            return Err(SourceError::NotClusterScoped(replica.resource()));
        }
        if !served.namespaced && spec.namespaces.is_some() {
            return Err(SourceError::NotNamespaced(replica.resource()));
        }
        let new_limit = async || (Arc::new(ListLimit::new(max_lists)), FOREVER);
        let lists = self.list_limits.get_or_load((spec.source.path().to_owned(), max_lists), new_limit).await;
        Ok(SourceInfo {
            workspace,
            served,
            endpoints: slice.map(|it| it.urls),
            lists,
            history: state.history.clone(),
        })
    }
}

impl SourceError {
    pub(super) fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string())
    }

    pub fn to_status(&self, replica: &Replica) -> Status {
        let message = format!("replica {:?}: {self}", replica.spec.name);
        match self {
            Self::Unavailable(_) => Status::unavailable(message),
            _ => Status::new(StatusCode::NOT_FOUND, message),
        }
    }
}
