//! Looks up a workspace's logical cluster name, verified path and type, and caches them.

use std::{borrow::Cow, sync::Arc, time::Duration};

use tokio::{sync::Semaphore, task::JoinHandle, time::timeout};

use super::{
    Backend, Backends, Bindings, Export, Follower, LOGICAL_CLUSTERS, Shards, Tracked, WORKSPACES, Workspace,
    router::Router, served_types::ServedTypes, trackers::Trackers,
};
use crate::{
    api::{
        CLUSTER_ANNOTATION, PATH_ANNOTATION, Status,
        names::{is_dns_label, is_rooted, is_workspace},
    },
    cache::{Cache, FOREVER},
    config::{BoundTo, LiveLimits},
    upstream::{Error, reflector::Resync},
};

const MAX_VERIFIED: u64 = 100_000;
const MAX_RECENT: u64 = 10_000;
const MAX_UNVERIFIED: u64 = 1_000;
const CONCURRENT_LOOKUPS: usize = 64;
/// Half of all lookups, so that a long list of unknown clusters cannot keep other requests waiting.
const CONCURRENT_BULK_LOOKUPS: usize = CONCURRENT_LOOKUPS / 2;
const MAX_QUEUED_BULK_LOOKUPS: usize = 4_096;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter, so that a provider that does not respond cannot hold up other workspaces for long.
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
const EXPORT_TTL: Duration = Duration::from_millis(500);
/// Short, since a workspace can be created again at the same path, and a false path can be corrected.
const RECENT_TTL: Duration = Duration::from_secs(2);
const UNVERIFIED_TTL: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, thiserror::Error)]
pub enum LookupError {
    #[error("workspace {0} does not exist")]
    NotFound(String),
    /// kcp 0.26 and kcp-front-proxy also send 403 for a workspace that does not exist.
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

/// A workspace's type, as `<workspace of the WorkspaceType>:<name>`.
#[derive(Clone)]
pub struct WorkspaceType {
    /// As the Workspace object has it. kcp accepts a logical cluster name in place of the path.
    written: String,
    /// With the verified path of the type's workspace. `None` if that workspace is refuted or gone.
    pub verified: Option<String>,
}

impl WorkspaceType {
    pub fn is_among(&self, types: &[String]) -> bool {
        types.iter().any(|name| *name == self.written || Some(name) == self.verified.as_ref())
    }
}

pub struct Workspaces {
    pub backends: Backends,
    /// `None` if there are only plain clusters.
    pub shards: Option<Arc<Shards>>,
    /// `None` without `upstream.shards.route`.
    pub router: Option<Arc<Router>>,
    pub trackers: Arc<Trackers>,
    pub served_types: ServedTypes,
    plain: Vec<Arc<Workspace>>,
    /// By name, and by each path that has led to the workspace.
    verified: Cache<String, Arc<Workspace>>,
    recent: Cache<String, Result<Arc<Workspace>, LookupError>>,
    /// Why a workspace has no verified path, for `/status`.
    unverified: Cache<String, String>,
    /// By logical cluster name.
    types: Cache<String, Result<Arc<WorkspaceType>, Status>>,
    /// The logical cluster name of each `boundTo.workspace`.
    export_clusters: Cache<String, Result<String, LookupError>>,
    lookups: Semaphore,
    bulk_lookups: Semaphore,
    bulk_queue: Arc<Semaphore>,
}

impl Workspaces {
    pub fn new(mut backends: Backends, limits: &LiveLimits, routes_to_shards: bool) -> Self {
        let plain = backends.plain.iter().map(|backend| {
            let name = backend.name().to_owned();
            Arc::new(Workspace { backend: backend.clone(), path: Ok(name.clone()), name })
        });
        let (plain, live) = (plain.collect(), limits.clone());
        let resync: Resync = Arc::new(move || Duration::from_secs(live.load().resync_seconds));
        let shards = (backends.kcp.clone())
            .map(|kcp| Shards::new(kcp, backends.shard_admin.clone(), resync.clone(), routes_to_shards));
        let routed = backends.kcp.clone().zip(shards.clone()).filter(|_| routes_to_shards);
        let router = routed.map(|(kcp, shards)| Router::new(kcp, shards));
        if let Some(router) = &router {
            backends.kcp = Some(Arc::new(router.backend()));
        }
        let trackers = Trackers::start(shards.clone(), limits.clone(), resync);
        Self {
            plain,
            backends,
            served_types: ServedTypes::new(trackers.clone()),
            trackers,
            shards,
            router,
            verified: Cache::new(MAX_VERIFIED),
            recent: Cache::new(MAX_RECENT),
            unverified: Cache::new(MAX_UNVERIFIED),
            types: Cache::new(MAX_VERIFIED),
            export_clusters: Cache::new(MAX_RECENT),
            lookups: Semaphore::new(CONCURRENT_LOOKUPS),
            bulk_lookups: Semaphore::new(CONCURRENT_BULK_LOOKUPS),
            bulk_queue: Arc::new(Semaphore::new(MAX_QUEUED_BULK_LOOKUPS)),
        }
    }

    /// The workspace that a logical cluster name or a path leads to now.
    pub async fn resolve(&self, name_or_path: &str) -> Result<Arc<Workspace>, LookupError> {
        // A path leads to the same cluster for as long as a watch shows that the cluster exists.
        let is_current = |known: &Arc<Workspace>| {
            known.name == name_or_path || self.trackers.is_known_to_exist(&known.name)
        };
        if let Some(workspace) = self.last_verified(name_or_path).filter(is_current) {
            return Ok(workspace);
        }
        let Some(kcp) = self.backends.kcp.as_ref().filter(|_| is_workspace(name_or_path)) else {
            return Err(LookupError::NotFound(name_or_path.to_owned()));
        };
        let load = || async {
            let found = timeout(LOOKUP_TIMEOUT, self.look_up(kcp, name_or_path)).await;
            let found = found.unwrap_or_else(|_| Err(timed_out(name_or_path)));
            self.record(name_or_path, &found);
            (found, RECENT_TTL)
        };
        self.recent.get_or_load(name_or_path.to_owned(), load).await
    }

    /// Runs `resolve` in a task with lower priority, which fills the cache even if nobody waits for it.
    /// Returns `None` if too many such tasks are queued.
    pub fn resolve_in_bulk(
        self: &Arc<Self>,
        name_or_path: &str,
    ) -> Option<JoinHandle<Option<Arc<Workspace>>>> {
        let queued = self.bulk_queue.clone().try_acquire_owned().ok()?;
        let (workspaces, name_or_path) = (self.clone(), name_or_path.to_owned());
        Some(tokio::spawn(async move {
            let _queued = queued;
            let _permit = timeout(LOOKUP_TIMEOUT, workspaces.bulk_lookups.acquire()).await.ok()?;
            workspaces.resolve(&name_or_path).await.ok()
        }))
    }

    /// The type of a kcp workspace with a verified path, and `None` for any other workspace.
    pub async fn type_of(&self, workspace: &Workspace) -> Result<Option<Arc<WorkspaceType>>, Status> {
        let Some(path) = workspace.path.as_ref().ok().filter(|_| workspace.backend.is_kcp()) else {
            return Ok(None);
        };
        let load = || async {
            match self.look_up_type(workspace, path).await {
                Ok(found) => {
                    let ttl = if found.verified.is_some() { FOREVER } else { RECENT_TTL };
                    (Ok(Arc::new(found)), ttl)
                }
                Err(why) => {
                    let message = format!("the type of workspace {path} cannot be checked: {why}");
                    (Err(Status::unavailable(message)), RECENT_TTL)
                }
            }
        };
        self.types.get_or_load(workspace.name.clone(), load).await.map(Some)
    }

    /// The export that `boundTo` names. While its workspace cannot be looked up, the last result is used.
    pub async fn export(&self, BoundTo { workspace, export }: &BoundTo) -> Result<Export, LookupError> {
        let load = || async {
            let last = self.last_verified(workspace);
            let found = timeout(EXPORT_TIMEOUT, self.resolve(workspace)).await;
            match (found.unwrap_or_else(|_| Err(timed_out(workspace))), last) {
                (Err(LookupError::Forbidden(_) | LookupError::Failed(..)), Some(last)) => {
                    (Ok(last.name.clone()), EXPORT_TIMEOUT)
                }
                (found, _) => (found.map(|found| found.name.clone()), EXPORT_TTL),
            }
        };
        let cluster = self.export_clusters.get_or_load(workspace.clone(), load).await?;
        Ok(Export { cluster, name: export.clone() })
    }

    /// Makes this instance's next read of the collection see a write that has just succeeded.
    pub async fn note_write(&self, name_or_path: &str, collection: Tracked) {
        if self.trackers.count() == 0 {
            return;
        }
        let written = match self.resolve(name_or_path).await {
            Ok(workspace) => Some(workspace),
            Err(LookupError::Failed(..)) => self.last_verified(name_or_path),
            // The proxy does not track a workspace that it may not read.
            Err(_) => return,
        };
        self.trackers.mark_behind(written.as_ref().map(|written| written.name.as_str()), collection);
    }

    /// The cached workspace, with no I/O. Its path is right even if another cluster has taken that path since.
    pub fn last_verified(&self, name_or_path: &str) -> Option<Arc<Workspace>> {
        match self.plain.iter().find(|plain| plain.name == name_or_path) {
            Some(plain) => Some(plain.clone()),
            None => self.verified.get(name_or_path),
        }
    }

    /// The workspace and its APIBindings, if connected watches already cover them. No I/O.
    pub fn followed_bindings(&self, name_or_path: &str) -> Option<(Arc<Workspace>, Follower<Bindings>)> {
        let workspace = self.last_verified(name_or_path)?;
        let bindings = self.trackers.live_bindings(&workspace.name)?;
        Some((workspace, bindings))
    }

    /// The workspace's path if that is known with no I/O, and otherwise `name_or_path` itself.
    pub fn known_path<'a>(&self, name_or_path: &'a str) -> Cow<'a, str> {
        let cached = (!is_rooted(name_or_path)).then(|| self.last_verified(name_or_path)?.path.clone().ok());
        cached.flatten().map_or(name_or_path.into(), Cow::Owned)
    }

    /// One string for all spellings of a workspace, so that a tenant cannot take several shares of a limit.
    pub async fn canonical(&self, name_or_path: &str) -> String {
        match is_rooted(name_or_path) {
            true => name_or_path.to_owned(),
            false => self.resolve(name_or_path).await.map_or(name_or_path.to_owned(), |it| it.to_string()),
        }
    }

    /// Records for `/status` why a workspace has no verified path.
    pub fn note_unverified(&self, name_or_path: &str, reason: String) {
        self.unverified.insert(name_or_path.to_owned(), reason, UNVERIFIED_TTL);
    }

    pub fn unverified(&self) -> Vec<(String, String)> {
        self.unverified.entries()
    }

    fn record(&self, name_or_path: &str, found: &Result<Arc<Workspace>, LookupError>) {
        match found.as_ref().map(|workspace| (workspace, &workspace.path)) {
            Ok((workspace, Ok(_))) => {
                for key in [&workspace.name, name_or_path] {
                    self.verified.insert(key.to_owned(), workspace.clone(), FOREVER);
                    self.unverified.remove(key);
                }
            }
            Ok((_, Err(reason))) => {
                self.verified.remove(name_or_path);
                self.note_unverified(name_or_path, reason.clone());
            }
            Err(error) => self.note_unverified(name_or_path, error.to_string()),
        }
    }

    async fn look_up(&self, kcp: &Arc<Backend>, name_or_path: &str) -> Result<Arc<Workspace>, LookupError> {
        let _permit = self.lookups.acquire().await;
        let failed = |error: Error| match error.code() {
            Some(404) => LookupError::NotFound(name_or_path.to_owned()),
            Some(403) => LookupError::Forbidden(name_or_path.to_owned()),
            _ => LookupError::Failed(name_or_path.to_owned(), error),
        };
        let read_if_any = async |at: &str| match read_logical_cluster(kcp, at).await {
            Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(None),
            read => read.map(Some).map_err(failed),
        };
        let workspace =
            |name: &str, path| Arc::new(Workspace { backend: kcp.clone(), name: name.into(), path });
        let mount =
            || workspace(name_or_path, Err("it is a mount, and reports another cluster's name".into()));

        // kcp sends a path's requests to a mount's server, which can report any name and path. It never
        // does so for a name, so only a LogicalCluster that was read by name is believed.
        let (name, mut claimed) = read_logical_cluster(kcp, name_or_path).await.map_err(failed)?;
        let is_name = is_dns_label(&name) || name.starts_with("system:");
        let found = match self.verified.get(&name) {
            _ if !is_name => return Ok(mount()),
            Some(known) => known,
            None => {
                if name != name_or_path {
                    let Some(own) = read_if_any(&name).await?.filter(|(own, _)| *own == name) else {
                        return Ok(mount());
                    };
                    claimed = own.1;
                }
                // Tenants can edit the claimed path, so it counts only if kcp resolves it to this cluster.
                let is_verified = is_rooted(&claimed)
                    && is_workspace(&claimed)
                    && (claimed == name_or_path
                        || read_if_any(&claimed).await?.is_some_and(|(reached, _)| reached == name));
                let shown = format!("{claimed:.256}");
                let refuted =
                    || format!("its LogicalCluster claims the path {shown:?}, which does not lead to it");
                workspace(&name, Some(claimed).filter(|_| is_verified).ok_or_else(refuted))
            }
        };
        let has_another_path =
            is_rooted(name_or_path) && found.path.as_ref().is_ok_and(|it| it != name_or_path);
        Ok(if has_another_path { mount() } else { found })
    }

    /// Reads the type from the parent's Workspace object, since a tenant can edit the one on its LogicalCluster.
    async fn look_up_type(&self, workspace: &Workspace, path: &str) -> Result<WorkspaceType, String> {
        let trusted = |name: String| Ok(WorkspaceType { verified: Some(name.clone()), written: name });
        let (parent, child) = match path.rsplit_once(':') {
            None => return trusted("root:root".into()),
            Some(("user", _)) => return trusted("root:home".into()),
            Some(split) => split,
        };
        let kcp = &workspace.backend;
        let url = kcp.url(parent, &format!("{WORKSPACES}/{child}"));
        let object = kcp.own.get_object(&url).await.map_err(|error| match error.code() {
            Some(403) => format!("vwproxy needs get on workspaces.tenancy.kcp.io in {parent}"),
            _ => error.to_string(),
        })?;
        if object["spec"]["cluster"] != workspace.name {
            return Err("it has been replaced".into());
        }
        let [home, name] =
            ["path", "name"].map(|key| object["spec"]["type"][key].as_str().unwrap_or_default());
        let written = format!("{home}:{name}");
        if is_rooted(home) || home.split(':').next() == Some("system") {
            return trusted(written);
        }
        let verified = match self.resolve(home).await {
            Ok(home) => home.path.as_ref().ok().map(|path| format!("{path}:{name}")),
            Err(LookupError::NotFound(_)) => None,
            Err(error) => return Err(format!("it is {written}, and {error}")),
        };
        Ok(WorkspaceType { written, verified })
    }
}

fn timed_out(name_or_path: &str) -> LookupError {
    LookupError::Failed(name_or_path.to_owned(), Error::Broken("kcp did not answer in time".into()))
}

/// Returns the cluster's name and the path that it claims.
async fn read_logical_cluster(kcp: &Backend, name_or_path: &str) -> Result<(String, String), Error> {
    let cluster = kcp.own.get_object(&kcp.url(name_or_path, &format!("{LOGICAL_CLUSTERS}/cluster"))).await?;
    let annotation = |key| cluster["metadata"]["annotations"][key].as_str().unwrap_or_default().to_owned();
    match annotation(CLUSTER_ANNOTATION) {
        name if name == "root" => Ok((name.clone(), name)),
        name if is_workspace(&name) => Ok((name, annotation(PATH_ANNOTATION))),
        _ => Err(crate::rewrite::Malformed::Field(CLUSTER_ANNOTATION).into()),
    }
}
