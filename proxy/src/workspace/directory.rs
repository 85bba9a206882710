//! From what a URL or an annotation calls a workspace to its name, verified path and type.

use std::{borrow::Cow, sync::Arc, time::Duration};

use tokio::{sync::Semaphore, task::JoinHandle};

use super::{Backend, Backends, LOGICAL_CLUSTERS, Shards, Workspace, router, tracker::Trackers};
use crate::{
    api::{
        CLUSTER_ANNOTATION, PATH_ANNOTATION, Status,
        names::{is_rooted, is_workspace},
    },
    cache::Cache,
    config::Config,
    upstream::Error,
};

const MAX_KNOWN: u64 = 100_000;
const MAX_RECENT: u64 = 10_000;
const MAX_EXPLAINED: u64 = 1_000;
const CONCURRENT_LOOKUPS: usize = 64;
/// Half, so that a stream of unknown clusters cannot keep other requests waiting.
const CONCURRENT_BULK_LOOKUPS: usize = CONCURRENT_LOOKUPS / 2;
const MAX_QUEUED_BULK_LOOKUPS: usize = 4_096;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// A workspace can be re-created at the same path, and a refuted one can be mended.
const RECENT: Duration = Duration::from_secs(2);
const FOR_LIFE: Duration = Duration::from_secs(10 * 365 * 86_400);
const EXPLAINED: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, thiserror::Error)]
pub enum LookupError {
    #[error("workspace {0} does not exist")]
    NotFound(String),
    /// Old kcp releases and the front proxy say the same of a workspace that does not exist.
    #[error(
        "workspace {0} does not exist, or vwproxy lacks `access` on / or `get` on logicalclusters.core.kcp.io there"
    )]
    Forbidden(String),
    #[error("workspace {0} cannot be checked: {1}")]
    Failed(String, Error),
}

impl From<LookupError> for Status {
    fn from(error: LookupError) -> Self {
        Self::unavailable(error.to_string())
    }
}

pub struct Workspaces {
    pub backends: Backends,
    /// Set if there is a kcp.
    pub shards: Option<Arc<Shards>>,
    pub trackers: Arc<Trackers>,
    plain: Vec<Arc<Workspace>>,
    /// Verified workspaces, by name and by each path that has led to them.
    known: Cache<String, Arc<Workspace>>,
    recent: Cache<String, Result<Arc<Workspace>, LookupError>>,
    /// Why a workspace has no verified path, for `/status`.
    unverified: Cache<String, String>,
    /// By logical cluster name.
    types: Cache<String, Result<String, Status>>,
    lookups: Semaphore,
    bulk_lookups: Semaphore,
    bulk_queue: Arc<Semaphore>,
}

impl Workspaces {
    pub fn new(mut backends: Backends, config: &Config) -> Self {
        let (limits, routes) = (config.limits.tracking(), config.routes_to_shards());
        let plain = backends.plain.iter().map(|backend| {
            let name = backend.name().to_owned();
            Arc::new(Workspace { backend: backend.clone(), path: Ok(name.clone()), name })
        });
        let plain = plain.collect();
        let resync = Duration::from_secs(limits.resync_seconds);
        let shards =
            backends.kcp.clone().map(|kcp| Shards::new(kcp, backends.shard_admin.clone(), resync, routes));
        if let Some(shards) = shards.clone().filter(|_| routes) {
            backends.kcp = backends.kcp.map(|kcp| Arc::new(router::routed(kcp, shards)));
        }
        Self {
            plain,
            backends,
            trackers: Trackers::start(shards.clone(), limits),
            shards,
            known: Cache::new(MAX_KNOWN),
            recent: Cache::new(MAX_RECENT),
            unverified: Cache::new(MAX_EXPLAINED),
            types: Cache::new(MAX_KNOWN),
            lookups: Semaphore::new(CONCURRENT_LOOKUPS),
            bulk_lookups: Semaphore::new(CONCURRENT_BULK_LOOKUPS),
            bulk_queue: Arc::new(Semaphore::new(MAX_QUEUED_BULK_LOOKUPS)),
        }
    }

    /// The workspace that `name_or_path`, a name or a path, leads to now.
    pub async fn resolve(&self, name_or_path: &str) -> Result<Arc<Workspace>, LookupError> {
        // A path leads to the same cluster for as long as that cluster is seen to exist.
        let current = |known: &Arc<Workspace>| known.name == name_or_path || self.trackers.sees(&known.name);
        if let Some(workspace) = self.once_verified(name_or_path).filter(current) {
            return Ok(workspace);
        }
        let Some(kcp) = self.backends.kcp.as_ref().filter(|_| is_workspace(name_or_path)) else {
            return Err(LookupError::NotFound(name_or_path.to_owned()));
        };
        let load = || async {
            let late = || {
                Err(LookupError::Failed(
                    name_or_path.to_owned(),
                    Error::Broken("kcp did not answer in time".into()),
                ))
            };
            let found = tokio::time::timeout(LOOKUP_TIMEOUT, self.look_up(kcp, name_or_path))
                .await
                .unwrap_or_else(|_| late());
            self.record(name_or_path, &found);
            (found, RECENT)
        };
        self.recent.get_or_load(name_or_path.to_owned(), load).await
    }

    /// `resolve` for one of many, in a task that finishes for the next response if not for this one.
    /// `None` if too many are waiting already.
    pub fn resolve_in_bulk(
        self: &Arc<Self>,
        name_or_path: &str,
    ) -> Option<JoinHandle<Option<Arc<Workspace>>>> {
        let place = self.bulk_queue.clone().try_acquire_owned().ok()?;
        let (workspaces, name_or_path) = (self.clone(), name_or_path.to_owned());
        Some(tokio::spawn(async move {
            let _place = place;
            let _turn = tokio::time::timeout(LOOKUP_TIMEOUT, workspaces.bulk_lookups.acquire()).await.ok()?;
            workspaces.resolve(&name_or_path).await.ok()
        }))
    }

    /// The type of a kcp workspace with a verified path. A tenant can edit the one on its
    /// LogicalCluster, but not the one on its parent's Workspace object.
    pub async fn type_of(&self, workspace: &Workspace) -> Result<Option<String>, Status> {
        let Some(path) = workspace.path.as_ref().ok().filter(|_| workspace.backend.is_kcp()) else {
            return Ok(None);
        };
        let (parent, child) = match path.rsplit_once(':') {
            None => return Ok(Some("root:root".into())),
            Some(("user", _)) => return Ok(Some("root:home".into())),
            Some(split) => split,
        };
        let load = || async {
            let kcp = &workspace.backend;
            let url = kcp.url(parent, &format!("/apis/tenancy.kcp.io/v1alpha1/workspaces/{child}"));
            let why = match kcp.own.get_object(&url).await {
                Ok(object) if object["spec"]["cluster"] != workspace.name => {
                    "it has been replaced".to_owned()
                }
                Ok(object) => {
                    let part = |key: &str| object["spec"]["type"][key].as_str().unwrap_or_default();
                    return (Ok(format!("{}:{}", part("path"), part("name"))), FOR_LIFE);
                }
                Err(error) if error.code() == Some(403) => {
                    format!("vwproxy needs get on workspaces.tenancy.kcp.io in {parent}")
                }
                Err(error) => error.to_string(),
            };
            (
                Err(Status::unavailable(format!("the type of workspace {path} cannot be checked: {why}"))),
                RECENT,
            )
        };
        self.types.get_or_load(workspace.name.clone(), load).await.map(Some)
    }

    /// With no I/O. The path is right for `name_or_path` even if the cluster behind it was replaced.
    pub fn once_verified(&self, name_or_path: &str) -> Option<Arc<Workspace>> {
        match self.plain.iter().find(|plain| plain.name == name_or_path) {
            Some(plain) => Some(plain.clone()),
            None => self.known.get(name_or_path),
        }
    }

    /// The one spelling of a workspace that is known with no I/O.
    pub fn path_of<'a>(&self, name_or_path: &'a str) -> Option<Cow<'a, str>> {
        match is_rooted(name_or_path) {
            true => Some(name_or_path.into()),
            false => self.once_verified(name_or_path)?.path.clone().ok().map(Cow::Owned),
        }
    }

    pub fn explain(&self, name_or_path: &str, reason: String) {
        self.unverified.insert(name_or_path.to_owned(), reason, EXPLAINED);
    }

    pub fn unverified(&self) -> Vec<(String, String)> {
        self.unverified.entries()
    }

    fn record(&self, name_or_path: &str, found: &Result<Arc<Workspace>, LookupError>) {
        match found.as_ref().map(|workspace| (workspace, &workspace.path)) {
            Ok((workspace, Ok(_))) => {
                for key in [&workspace.name, &name_or_path.to_owned()] {
                    self.known.insert(key.clone(), workspace.clone(), FOR_LIFE);
                    self.unverified.remove(key);
                }
            }
            Ok((_, Err(refutation))) => {
                self.known.remove(name_or_path);
                self.explain(name_or_path, refutation.clone());
            }
            Err(error) => self.explain(name_or_path, error.to_string()),
        }
    }

    async fn look_up(&self, kcp: &Arc<Backend>, name_or_path: &str) -> Result<Arc<Workspace>, LookupError> {
        let _turn = self.lookups.acquire().await;
        let failed = |error: Error| match error.code() {
            Some(404) => LookupError::NotFound(name_or_path.to_owned()),
            Some(403) => LookupError::Forbidden(name_or_path.to_owned()),
            _ => LookupError::Failed(name_or_path.to_owned(), error),
        };
        let (name, claimed) = logical_cluster(kcp, name_or_path).await.map_err(failed)?;
        if let Some(known) = self.known.get(&name) {
            return Ok(known);
        }
        // Tenants can edit the claim, so it counts only if kcp resolves it back to this cluster.
        let claimed = if name == "root" { name.clone() } else { claimed };
        let verified = is_rooted(&claimed)
            && is_workspace(&claimed)
            && (claimed == name_or_path || {
                match logical_cluster(kcp, &claimed).await {
                    Ok((reached, _)) => reached == name,
                    Err(error) if matches!(error.code(), Some(403 | 404)) => false,
                    Err(error) => return Err(failed(error)),
                }
            });
        let path = match verified {
            true => Ok(claimed),
            false => Err(format!(
                "its LogicalCluster claims the path {:?}, which does not lead to it",
                format!("{claimed:.256}")
            )),
        };
        Ok(Arc::new(Workspace { backend: kcp.clone(), name, path }))
    }
}

/// The cluster's name and the path that it claims.
async fn logical_cluster(kcp: &Backend, name_or_path: &str) -> Result<(String, String), Error> {
    let cluster = kcp.own.get_object(&kcp.url(name_or_path, &format!("{LOGICAL_CLUSTERS}/cluster"))).await?;
    let annotation = |key| cluster["metadata"]["annotations"][key].as_str().unwrap_or_default().to_owned();
    let name = annotation(CLUSTER_ANNOTATION);
    if !is_workspace(&name) {
        return Err(crate::rewrite::Malformed::Field(CLUSTER_ANNOTATION).into());
    }
    Ok((name, annotation(PATH_ANNOTATION)))
}
