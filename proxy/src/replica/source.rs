//! Replicas' sources: what each one serves, how it is read, and the watches that callers share.

mod feed;
mod list_limit;
mod object;
mod origin;
mod replication;
mod shared_reads;
mod small_lists;
mod warnings;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

pub use feed::{Change, FeedGroup, Feeds, Subscription, Topic};
use http::{HeaderValue, StatusCode};
pub use list_limit::ListLimit;
pub use object::{CommonEdits, REPLICA_ANNOTATION, SourceObject};
pub use origin::{History, ListParams, Origin};
use replication::{Endpoint, Slice};
pub use shared_reads::SharedReads;
pub use small_lists::SmallLists;
use tokio::sync::Notify;

use super::Replica;
pub use super::observed::SourceError;
use crate::{
    api::Status,
    cache::{Cache, FOREVER},
    config::{LiveLimits, Namespaced, ShareId},
    digest::Digest,
    log::warn_once,
    sync::lock,
    workspace::{Freshness, ResourceType, Workspace, Workspaces},
};

pub const FAILURE_TTL: Duration = Duration::from_millis(500);
const MAX_CACHED: u64 = 100_000;

/// What a source serves at present.
pub struct SourceInfo {
    /// The workspace that stores the objects.
    pub workspace: Arc<Workspace>,
    pub served: Arc<ResourceType>,
    /// The published URLs, if the source is an endpoint slice.
    pub endpoints: Option<Vec<String>>,
    pub lists: Arc<ListLimit>,
    /// For reading `workspace` itself.
    pub origin: Origin,
    pub reads: Arc<SharedReads>,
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
    /// Notified when a read or a watch contradicts what the last probe of its source found.
    pub doubted: Notify,
    limits: LiveLimits,
    reads: Arc<SharedReads>,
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
            doubted: Notify::new(),
            reads: Arc::new(SharedReads::new()),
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
            let found = self.discover(replica, &state, key.1, freshness).await;
            let ttl = found.as_ref().map_or(FAILURE_TTL, |(_, ttl)| *ttl);
            let info = found.map(|(info, _)| info);
            if let Err(error) = &info {
                warn_once(&error.to_status(replica).message);
            }
            if !matches!(info, Err(SourceError::Unavailable(_))) {
                *lock(&state.last_served) = info.as_ref().ok().map(|info| info.served.clone());
            }
            (info.map(Arc::new), ttl)
        };
        self.current.get_or_load(key, load).await
    }

    pub async fn state(&self, replica: &Replica) -> Arc<SourceState> {
        self.states.get_or_load(replica.source_key, async || (Arc::default(), FOREVER)).await
    }

    /// Also returns how long the result may be kept.
    async fn discover(
        &self,
        replica: &Replica,
        state: &SourceState,
        max_lists: usize,
        freshness: Freshness,
    ) -> Result<(SourceInfo, Duration), SourceError> {
        let spec = &replica.spec;
        let mut workspace =
            self.workspaces.resolve(spec.source.path()).await.map_err(SourceError::unavailable)?;
        let user = spec.share.as_ref().map(|share| user_of(share, &workspace)).transpose()?;
        let mut slice = None;
        if let Some(reference) = &spec.source.endpoint_slice {
            let slice = slice.insert(Slice::read(&self.workspaces, &workspace, reference).await?);
            if (&slice.group, &slice.resource) != (&spec.group, &spec.resource) {
                return Err(SourceError::TypeNotFound(replica.resource()));
            }
            workspace = slice.provider.clone();
        }
        let served =
            self.workspaces.served_types.find(&workspace, &spec.group, &spec.resource, freshness).await;
        let (served, ttl) = served.map_err(SourceError::unavailable)?;
        let served = served.and_then(|served| match &slice {
            Some(slice) => ResourceType::clone(&served).only(&slice.version).map(Arc::new),
            None => Some(served),
        });
        let served = served.ok_or_else(|| SourceError::TypeNotFound(replica.resource()))?;
        if served.namespaced && spec.namespaced == Namespaced::Reject {
            return Err(SourceError::NotClusterScoped(replica.resource()));
        }
        if !served.namespaced && spec.names_namespaces() {
            return Err(SourceError::NotNamespaced(replica.resource()));
        }
        let new_limit = async || (Arc::new(ListLimit::new(max_lists)), FOREVER);
        let lists = self.list_limits.get_or_load((spec.source.path().to_owned(), max_lists), new_limit).await;
        let info = SourceInfo {
            origin: Origin { user, ..Origin::workspace(&workspace, None, state.history.clone()) },
            workspace,
            served,
            endpoints: slice.map(|it| it.urls),
            lists,
            reads: self.reads.clone(),
        };
        Ok((info, ttl))
    }
}

/// The `Impersonate-User` header for reading a Share's objects.
pub fn user_of(share: &ShareId, provider: &Workspace) -> Result<HeaderValue, SourceError> {
    // That impersonation would take the place of this one, and the Share would be read with the proxy's rights.
    if provider.backend.own.impersonates() {
        return Err(SourceError::unavailable("Shares need an upstream.kubeconfig whose user has no `as`"));
    }
    share.user().try_into().map_err(SourceError::unavailable)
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
