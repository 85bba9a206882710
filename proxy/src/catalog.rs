//! Which replicas a workspace has, and where each is read from.

mod bond;
mod grant;
mod lists;
mod origin;
mod replication;
mod resource_type;
mod selector;
mod source;
mod virtuals;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

pub use bond::Bond;
pub use grant::{Grant, Granted, Standing};
use http::StatusCode;
use lists::Lists;
pub use origin::{History, Origin};
pub use resource_type::{ResourceType, Version};
pub use selector::{Selected, Subject};
pub use source::{Source, SourceError};
pub use virtuals::{Serving, VirtualResource, Virtuals};

use crate::{
    api::{Status, labels::Selector, qualified_resource},
    auth::Reviews,
    cache::Cache,
    config,
    sync::lock,
    workspace::{LookupError, Workspace, Workspaces},
};

/// How soon a type that is installed, changed or removed is noticed.
const DISCOVERY_LIFETIME: Duration = Duration::from_secs(5);
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);
/// How long `/status` remembers what a request came across.
const SIGHTING_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_PER_WORKSPACE: u64 = 100_000;
const MAX_SIGHTINGS: u64 = 1_000;

pub struct Replica {
    pub config: config::ReplicaSpec,
    pub selector: Option<Selector>,
    pub history: Arc<History>,
    /// Shared by the replicas of one source workspace.
    pub lists: Lists,
    index: usize,
    last_served: Mutex<Option<Arc<ResourceType>>>,
    /// A slice's endpoint can be tried only for a consumer.
    last_consumer: Mutex<Option<Arc<Workspace>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Cached,
    /// For a refusal that an old answer must not cause.
    Now,
}

pub struct Catalog {
    pub workspaces: Arc<Workspaces>,
    pub reviews: Reviews,
    pub replicas: Vec<Arc<Replica>>,
    sources: Cache<usize, Result<Source, SourceError>>,
    /// The cluster name behind each `boundTo.workspace`.
    export_homes: Cache<String, Result<String, LookupError>>,
    /// By replica and the endpoint's URL.
    endpoints: Cache<(usize, String), Result<replication::Dialect, SourceError>>,
    /// By replica and consumer name.
    own_types: Cache<(usize, String), Result<bool, Status>>,
    /// By replica and consumer path, for `/status`.
    conflicts: Cache<(usize, String), ()>,
}

impl Catalog {
    pub fn new(config: &config::Config, workspaces: Arc<Workspaces>) -> anyhow::Result<Self> {
        let (mut lists, source_lists) = (HashMap::new(), config.limits.source_lists);
        let replica = |(index, config): (usize, &config::ReplicaSpec)| {
            let lists =
                lists.entry(config.source.path().to_owned()).or_insert_with(|| Lists::new(source_lists));
            let selector = config.label_selector.as_deref().map(str::parse).transpose();
            Ok(Arc::new(Replica {
                selector: selector.map_err(anyhow::Error::msg)?,
                config: config.clone(),
                history: Arc::default(),
                lists: lists.clone(),
                index,
                last_served: Mutex::default(),
                last_consumer: Mutex::default(),
            }))
        };
        Ok(Self {
            workspaces,
            reviews: Reviews::new(Duration::from_secs(config.limits.review_seconds)),
            replicas: config.replicas.iter().enumerate().map(replica).collect::<anyhow::Result<_>>()?,
            sources: Cache::new(config.replicas.len() as u64),
            export_homes: Cache::new(config.replicas.len() as u64),
            endpoints: Cache::new(MAX_PER_WORKSPACE),
            own_types: Cache::new(MAX_PER_WORKSPACE),
            conflicts: Cache::new(MAX_SIGHTINGS),
        })
    }
}

impl Replica {
    pub fn resource(&self) -> String {
        qualified_resource(&self.config.group, &self.config.resource)
    }

    /// The type as the source last described it, for discovery during an outage.
    pub fn last_served(&self) -> Option<Arc<ResourceType>> {
        lock(&self.last_served).clone()
    }

    pub fn status(&self, error: &SourceError) -> Status {
        let message = format!("replica {:?}: {error}", self.config.name);
        match error {
            SourceError::Unavailable(_) => Status::unavailable(message),
            _ => Status::new(StatusCode::NOT_FOUND, message),
        }
    }
}
