//! Which replicas a workspace has, and what their sources serve.

mod resource_type;

use std::{
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Duration,
};

use http::StatusCode;
pub use resource_type::{ResourceType, Version};
use tokio::time::Instant;

use crate::{
    api::{Status, labels::Selector, qualified_resource},
    cache::Cache,
    config::{self, Namespaced},
    log::warn_once,
    sync::lock,
    workspace::{LookupError, Workspace, Workspaces},
};

/// How soon a type that is installed, changed or removed is noticed.
const DISCOVERY_LIFETIME: Duration = Duration::from_secs(5);
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);
const CONFLICT_LIFETIME: Duration = Duration::from_secs(3600);
const NUDGE_INTERVAL: Duration = Duration::from_secs(55);
const MAX_OWN_TYPES: u64 = 100_000;
const MAX_CONFLICTS: u64 = 1_000;

pub struct Replica {
    pub config: config::Replica,
    pub selector: Option<Selector>,
    /// Set while the source is seen not to honour Exact lists.
    pub degraded: AtomicBool,
    index: usize,
    last_served: Mutex<Option<Arc<ResourceType>>>,
    last_nudge: Mutex<Option<Instant>>,
}

#[derive(Clone)]
pub struct Source {
    pub workspace: Arc<Workspace>,
    pub served: Arc<ResourceType>,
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
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Unavailable(_) => "SourceUnavailable",
            Self::TypeNotFound(_) => "ResourceNotFound",
            Self::NotClusterScoped(_) => "ResourceNotClusterScoped",
            Self::NotNamespaced(_) => "ResourceNotNamespaced",
        }
    }
}

/// The replicas that one workspace has, out of a request's candidates.
pub struct Granted {
    pub consumer: Arc<Workspace>,
    pub replicas: Vec<Arc<Replica>>,
    /// For each replica that is left out because a conflict could not be ruled out.
    pub unchecked: Vec<Status>,
}

pub struct Catalog {
    pub workspaces: Arc<Workspaces>,
    pub replicas: Vec<Arc<Replica>>,
    sources: Cache<usize, Result<Source, SourceError>>,
    /// By replica and consumer name.
    own_types: Cache<(usize, String), Result<bool, Status>>,
    /// By replica and consumer path, for `/status`.
    conflicts: Cache<(usize, String), ()>,
}

impl Catalog {
    pub fn new(replicas: &[config::Replica], workspaces: Arc<Workspaces>) -> anyhow::Result<Self> {
        let replica = |(index, config): (usize, &config::Replica)| {
            Ok(Arc::new(Replica {
                selector: config
                    .label_selector
                    .as_deref()
                    .map(str::parse)
                    .transpose()
                    .map_err(anyhow::Error::msg)?,
                config: config.clone(),
                degraded: AtomicBool::new(false),
                index,
                last_served: Mutex::default(),
                last_nudge: Mutex::default(),
            }))
        };
        Ok(Self {
            workspaces,
            replicas: replicas.iter().enumerate().map(replica).collect::<anyhow::Result<_>>()?,
            sources: Cache::new(replicas.len() as u64),
            own_types: Cache::new(MAX_OWN_TYPES),
            conflicts: Cache::new(MAX_CONFLICTS),
        })
    }

    /// `None` if the workspace that `spelling` names has none of the candidates.
    pub async fn replicas_of(
        &self,
        spelling: &str,
        candidates: &[usize],
        freshness: Freshness,
    ) -> Result<Option<Granted>, Status> {
        let consumer = match self.workspaces.resolve(spelling).await {
            Err(LookupError::NotFound(_)) => return Ok(None),
            found => found?,
        };
        let (mut replicas, mut unchecked) = (Vec::new(), Vec::new());
        for replica in candidates.iter().map(|&index| &self.replicas[index]) {
            if consumer.path.as_ref().is_ok_and(|path| replica.config.has_consumer(path)) {
                match self.yields_in(replica, &consumer, freshness).await {
                    Ok(true) => {}
                    Ok(false) => replicas.push(replica.clone()),
                    Err(status) => unchecked.push(status),
                }
            }
        }
        Ok((replicas.len() + unchecked.len() > 0).then_some(Granted { consumer, replicas, unchecked }))
    }

    /// Whether the consumer serves the type itself, and so keeps it.
    pub async fn yields_in(
        &self,
        replica: &Replica,
        consumer: &Workspace,
        freshness: Freshness,
    ) -> Result<bool, Status> {
        if !replica.config.yields() {
            return Ok(false);
        }
        let key = (replica.index, consumer.name.clone());
        // A stale "yes" leaves the request with the consumer, which takes nothing away.
        if freshness == Freshness::Now && self.own_types.get(&key).await != Some(Ok(true)) {
            self.own_types.remove(&key).await;
        }
        let load = async {
            let conflict = (replica.index, consumer.to_string());
            match ResourceType::discover(consumer, &replica.config).await {
                Ok(own) => {
                    match own {
                        Some(_) => self.conflicts.insert(conflict, (), CONFLICT_LIFETIME).await,
                        None => self.conflicts.remove(&conflict).await,
                    }
                    (Ok(own.is_some()), DISCOVERY_LIFETIME)
                }
                Err(error) => {
                    let message = format!("vwproxy cannot read discovery in workspace {consumer}: {error}");
                    (Err(Status::unavailable(message)), FAILURE_LIFETIME)
                }
            }
        };
        self.own_types.get_or_load(key, load).await
    }

    /// The consumers lately seen to serve the replica's type themselves.
    pub fn conflicts(&self, replica: &Replica) -> Vec<String> {
        let all = self.conflicts.entries().into_iter();
        all.filter(|((index, _), ())| *index == replica.index).map(|((_, path), ())| path).collect()
    }

    pub async fn source(&self, replica: &Replica, freshness: Freshness) -> Result<Source, SourceError> {
        if freshness == Freshness::Now {
            self.sources.remove(&replica.index).await;
        }
        let load = async {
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

    async fn discover(&self, replica: &Replica) -> Result<Source, SourceError> {
        let config = &replica.config;
        let workspace = self.workspaces.resolve(&config.source.workspace).await;
        let workspace = workspace.map_err(|error| SourceError::Unavailable(error.to_string()))?;
        let served = ResourceType::discover(&workspace, config).await;
        match served.map_err(|error| SourceError::Unavailable(error.to_string()))? {
            None => Err(SourceError::TypeNotFound(replica.resource())),
            Some(served) if served.namespaced && config.namespaced == Namespaced::Reject => {
                Err(SourceError::NotClusterScoped(replica.resource()))
            }
            Some(served) if !served.namespaced && config.namespaces.is_some() => {
                Err(SourceError::NotNamespaced(replica.resource()))
            }
            Some(served) => Ok(Source { workspace, served: Arc::new(served) }),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Cached,
    /// For a refusal that an old answer must not cause.
    Now,
}

impl Replica {
    pub fn resource(&self) -> String {
        qualified_resource(&self.config.group, &self.config.resource)
    }

    /// The type as the source last described it, for discovery during an outage.
    pub fn last_served(&self) -> Option<Arc<ResourceType>> {
        lock(&self.last_served).clone()
    }

    /// True for about one caller a minute, however many watches are open.
    pub fn nudge_is_due(&self) -> bool {
        let mut last = lock(&self.last_nudge);
        let due = last.is_none_or(|last| last.elapsed() > NUDGE_INTERVAL);
        if due {
            *last = Some(Instant::now());
        }
        due
    }

    pub fn status(&self, error: &SourceError) -> Status {
        let message = format!("replica {:?}: {error}", self.config.name);
        match error {
            SourceError::Unavailable(_) => Status::unavailable(message),
            _ => Status::new(StatusCode::NOT_FOUND, message),
        }
    }
}
