//! Watches a workspace's existence and namespaces, from its first use until it is idle.

use std::{
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use dashmap::DashMap;
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use super::{LOGICAL_CLUSTERS, Workspace};
use crate::{
    api::{Status, snapshot::Snapshot},
    config::Limits,
    sync::lock,
    upstream::{
        Error,
        mirror::{Mirror, State},
    },
};

const FIRST_SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last known state stands in while its watch is down.
const STALE_AFTER: Duration = Duration::from_secs(30);
const NAMESPACES: &str = "namespaces";
const EXISTENCE: &str = "logicalclusters";

/// Why a workspace's state cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Loss {
    /// What was read from it before no longer applies.
    #[error("workspace {0} has been deleted, moved or restored")]
    Gone(String),
    #[error("{0}")]
    Unavailable(String),
}

impl From<Loss> for Status {
    fn from(loss: Loss) -> Self {
        Self::unavailable(loss.to_string())
    }
}

pub struct Trackers {
    by_name: DashMap<String, Arc<Tracker>>,
    limits: Limits,
}

struct Tracker {
    workspace: Arc<Workspace>,
    /// kcp answers an empty 200 for a cluster that it does not have; only this tells.
    logical_cluster: Option<Mirror>,
    /// Sources and consumers of cluster-scoped replicas never need these.
    namespaces: OnceLock<Mirror>,
    last_used: Mutex<Instant>,
}

impl Trackers {
    pub(super) fn start(limits: Limits) -> Arc<Self> {
        let trackers = Arc::new(Self { by_name: DashMap::new(), limits });
        tokio::spawn(sweep(Arc::downgrade(&trackers), Duration::from_secs(limits.workspace_idle_seconds)));
        trackers
    }

    /// Follows the workspace's existence and, if asked, its namespaces. Waits for their first state.
    pub async fn follow(&self, workspace: &Arc<Workspace>, with_namespaces: bool) -> Result<Follower, Loss> {
        let tracker = self.tracker(workspace)?;
        let namespaces = with_namespaces
            .then(|| tracker.namespaces.get_or_init(|| self.mirror(workspace, "/api/v1/namespaces")));
        let mut follower = Follower {
            existence: tracker.logical_cluster.as_ref().map(Mirror::subscribe),
            namespaces: namespaces.map(Mirror::subscribe),
            epoch: 0,
            tracker: tracker.clone(),
        };
        let synced = async {
            for states in follower.existence.iter_mut().chain(&mut follower.namespaces) {
                // The sender lives in the tracker, which the follower holds.
                drop(states.wait_for(|state| state.snapshot.is_some() || state.failure.is_some()).await);
            }
            match namespaces {
                Some(mirror) => mirror.catch_up().await,
                None => Ok(()),
            }
        };
        let late = |_| Err(Error::Broken(format!("no answer within {FIRST_SYNC_TIMEOUT:?}")));
        let synced = tokio::time::timeout(FIRST_SYNC_TIMEOUT, synced).await.unwrap_or_else(late);
        synced.map_err(|error| {
            Loss::Unavailable(format!("vwproxy cannot follow workspace {workspace}: {error}"))
        })?;
        follower.epoch = follower.namespaces.as_ref().map_or(0, |states| states.borrow().epoch);
        follower.current()?;
        Ok(follower)
    }

    /// Makes the next read of the named workspace, or of every one, ask the server for its namespaces.
    pub fn mark_behind(&self, name: Option<&str>) {
        let mark = |tracker: &Tracker| tracker.namespaces.get().map(Mirror::mark_behind);
        match name {
            Some(name) => drop(self.by_name.get(name).map(|tracker| mark(&tracker))),
            None => self.by_name.iter().for_each(|tracker| _ = mark(&tracker)),
        }
    }

    /// Whether a live watch shows that the logical cluster exists.
    pub(super) fn sees(&self, name: &str) -> bool {
        let states =
            self.by_name.get(name).and_then(|tracker| Some(tracker.logical_cluster.as_ref()?.subscribe()));
        states.is_some_and(|states| {
            let state = states.borrow();
            state.failure.is_none() && state.snapshot.as_ref().is_some_and(exists)
        })
    }

    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    pub fn describe(&self) -> Vec<Value> {
        let describe = |tracker: &Tracker| {
            let state = |mirror: Option<&Mirror>| {
                mirror.map(|mirror| mirror.subscribe().borrow().clone()).unwrap_or_default()
            };
            let (existence, namespaces) =
                (state(tracker.logical_cluster.as_ref()), state(tracker.namespaces.get()));
            json!({
                "name": tracker.workspace.name,
                "path": tracker.workspace.path.as_ref().ok(),
                "namespaces": namespaces.snapshot.map(|snapshot| snapshot.names().len()),
                "disconnected": existence.failure.or(namespaces.failure).map(|(_, error)| error.to_string()),
            })
        };
        self.by_name.iter().map(|tracker| describe(&tracker)).collect()
    }

    fn tracker(&self, workspace: &Arc<Workspace>) -> Result<Arc<Tracker>, Loss> {
        if let Some(tracker) = self.by_name.get(&workspace.name) {
            return Ok(tracker.clone());
        }
        let limit = self.limits.tracked_workspaces;
        if self.by_name.len() >= limit {
            return Err(Loss::Unavailable(format!(
                "vwproxy already tracks {limit} workspaces; raise limits.trackedWorkspaces"
            )));
        }
        let tracker = self.by_name.entry(workspace.name.clone()).or_insert_with(|| {
            Arc::new(Tracker {
                workspace: workspace.clone(),
                logical_cluster: workspace.backend.is_kcp().then(|| self.mirror(workspace, LOGICAL_CLUSTERS)),
                namespaces: OnceLock::new(),
                last_used: Mutex::new(Instant::now()),
            })
        });
        Ok(tracker.clone())
    }

    fn mirror(&self, workspace: &Workspace, path: &str) -> Mirror {
        let resync = Duration::from_secs(self.limits.resync_seconds);
        Mirror::start(workspace.backend.own.clone(), workspace.url(path), resync)
    }
}

async fn sweep(trackers: Weak<Trackers>, idle: Duration) {
    loop {
        tokio::time::sleep(idle / 4).await;
        let Some(trackers) = trackers.upgrade() else { return };
        trackers
            .by_name
            .retain(|_, tracker| Arc::strong_count(tracker) > 1 || lock(&tracker.last_used).elapsed() < idle);
    }
}

fn exists(logical_clusters: &Snapshot) -> bool {
    logical_clusters.contains("cluster")
}

/// One request's hold on a tracker.
pub struct Follower {
    tracker: Arc<Tracker>,
    existence: Option<watch::Receiver<State>>,
    namespaces: Option<watch::Receiver<State>>,
    epoch: u64,
}

impl Follower {
    /// The workspace's namespaces; none if they are not followed.
    pub fn current(&mut self) -> Result<Snapshot, Loss> {
        let workspace = &self.tracker.workspace;
        let gone = || Loss::Gone(workspace.to_string());
        if let Some(states) = &mut self.existence
            && !exists(usable(&states.borrow_and_update(), workspace, EXISTENCE)?)
        {
            return Err(gone());
        }
        let Some(states) = &mut self.namespaces else {
            return Ok(Snapshot::default());
        };
        let state = states.borrow_and_update();
        if state.epoch != self.epoch {
            return Err(gone());
        }
        usable(&state, workspace, NAMESPACES).cloned()
    }

    /// Returns when `current` may have a new answer.
    pub async fn changed(&mut self) {
        async fn changed(states: &mut Option<watch::Receiver<State>>) {
            match states {
                Some(states) => drop(states.changed().await),
                None => std::future::pending().await,
            }
        }
        tokio::select! {
            () = changed(&mut self.existence) => {}
            () = changed(&mut self.namespaces) => {}
        }
    }

    /// Asks the server, for when a cursor is ahead of the watch.
    pub async fn refresh(&mut self) -> Result<Snapshot, Loss> {
        if let Some(mirror) = self.mirror() {
            mirror.mark_behind();
            mirror
                .catch_up()
                .await
                .map_err(|error| unavailable(&self.tracker.workspace, NAMESPACES, &error))?;
        }
        self.current()
    }

    /// The namespaces at exactly `revision`, if the server still has it.
    pub async fn at(&self, revision: u64) -> Result<Option<Snapshot>, Loss> {
        let Some(mirror) = self.mirror() else {
            return Ok(None);
        };
        match mirror.snapshot_at(revision).await {
            Ok(snapshot) => Ok(Some(snapshot)),
            Err(error) if matches!(error.code(), Some(400 | 410 | 422)) => Ok(None),
            Err(error) => Err(unavailable(&self.tracker.workspace, NAMESPACES, &error)),
        }
    }

    fn mirror(&self) -> Option<&Mirror> {
        self.namespaces.as_ref().and(self.tracker.namespaces.get())
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        *lock(&self.tracker.last_used) = Instant::now();
    }
}

fn usable<'a>(state: &'a State, workspace: &Workspace, resource: &str) -> Result<&'a Snapshot, Loss> {
    match (&state.snapshot, &state.failure) {
        (Some(snapshot), None) => Ok(snapshot),
        (Some(snapshot), Some((since, error)))
            if since.elapsed() < STALE_AFTER && error.code() != Some(403) =>
        {
            Ok(snapshot)
        }
        (_, Some((_, error))) => Err(unavailable(workspace, resource, error)),
        (None, None) => Err(Loss::Unavailable(format!("vwproxy is still reading workspace {workspace}"))),
    }
}

fn unavailable(workspace: &Workspace, resource: &str, error: &Error) -> Loss {
    Loss::Unavailable(format!("vwproxy cannot list and watch {resource} in workspace {workspace}: {error}"))
}
