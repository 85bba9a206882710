//! What a replica's source serves now.

use std::sync::Arc;

use serde::de::IgnoredAny;

use super::{
    Catalog, DISCOVERY_LIFETIME, FAILURE_LIFETIME, Freshness, Replica, ResourceType, replication::Slice,
};
use crate::{api::collection_path, config::Namespaced, log::warn_once, sync::lock, workspace::Workspace};

#[derive(Clone)]
pub struct Source {
    /// Where the originals are.
    pub workspace: Arc<Workspace>,
    pub served: Arc<ResourceType>,
    /// The published URLs, if the source is an endpoint slice.
    pub endpoints: Option<Arc<[String]>>,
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

impl SourceError {
    pub(super) fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string())
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::Unavailable(_) => "SourceUnavailable",
            Self::TypeNotFound(_) => "ResourceNotFound",
            Self::NotClusterScoped(_) => "ResourceNotClusterScoped",
            Self::NotNamespaced(_) => "ResourceNotNamespaced",
        }
    }
}

impl Catalog {
    pub async fn source(&self, replica: &Replica, freshness: Freshness) -> Result<Source, SourceError> {
        if freshness == Freshness::Now {
            self.sources.remove(&replica.index);
        }
        let load = || async {
            let source = self.discover(replica).await;
            if let Err(error) = &source {
                warn_once(&replica.status(error).message);
            }
            if !matches!(source, Err(SourceError::Unavailable(_))) {
                let served = source.as_ref().ok().map(|source| source.served.clone());
                *lock(&replica.last_served) = served;
            }
            let lifetime = if source.is_ok() { DISCOVERY_LIFETIME } else { FAILURE_LIFETIME };
            (source, lifetime)
        };
        self.sources.get_or_load(replica.index, load).await
    }

    /// `source`, and whether its objects can be read too.
    pub async fn try_source(&self, replica: &Replica) -> Result<(), SourceError> {
        let source = self.source(replica, Freshness::Cached).await?;
        if source.endpoints.is_some() {
            return self.try_endpoint(replica, &source).await;
        }
        let config = &replica.config;
        let namespace = config.namespaces.iter().flatten().next().map(String::as_str);
        let version = &source.served.versions[0].name;
        let path = collection_path(&config.group, version, namespace, &config.resource) + "?limit=1";
        match source.workspace.backend.own.get_json::<IgnoredAny>(&source.workspace.url(&path)).await {
            // Discovery will catch up with a type that is gone.
            Err(error) if error.code() != Some(404) => Err(SourceError::unavailable(error)),
            _ => Ok(()),
        }
    }

    async fn discover(&self, replica: &Replica) -> Result<Source, SourceError> {
        let config = &replica.config;
        let mut workspace =
            self.workspaces.resolve(config.source.path()).await.map_err(SourceError::unavailable)?;
        let mut slice = None;
        if let Some(keys) = &config.source.endpoint_slice {
            let slice = slice.insert(Slice::read(&self.workspaces, &workspace, keys).await?);
            if (&slice.group, &slice.resource) != (&config.group, &config.resource) {
                return Err(SourceError::TypeNotFound(replica.resource()));
            }
            workspace = slice.provider.clone();
        }
        let served = ResourceType::discover(&workspace, &config.group, &config.resource).await;
        let served = served.map_err(SourceError::unavailable)?.and_then(|served| match &slice {
            Some(slice) => served.only(&slice.version),
            None => Some(served),
        });
        match served {
            None => Err(SourceError::TypeNotFound(replica.resource())),
            Some(served) if served.namespaced && config.namespaced == Namespaced::Reject => {
                Err(SourceError::NotClusterScoped(replica.resource()))
            }
            Some(served) if !served.namespaced && config.namespaces.is_some() => {
                Err(SourceError::NotNamespaced(replica.resource()))
            }
            Some(served) => Ok(Source {
                workspace,
                served: Arc::new(served),
                endpoints: slice.map(|slice| slice.urls.into()),
            }),
        }
    }
}
