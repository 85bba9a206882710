//! Follows a workspace's existence, namespaces and bindings, from their first use until it is idle.

use std::{
    sync::{Arc, Mutex, MutexGuard, OnceLock, Weak},
    time::Duration,
};

use dashmap::DashMap;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Bindings, Follower, Index, LOGICAL_CLUSTERS, Shards, TrackerError, Workspace, bindings::Unbound,
    follower::Subscription, index::Slot,
};
use crate::{
    api::snapshot::Snapshot,
    config::LiveLimits,
    sync::lock,
    upstream::reflector::{ClusterView, Contents, Resync, State},
};

const NAMESPACES: &str = "/api/v1/namespaces";
/// Every release serves this version, and the fields in use are the same in v1alpha2.
const BINDINGS: &str = "/apis/apis.kcp.io/v1alpha1/apibindings";

pub struct Trackers {
    by_name: DashMap<String, Arc<Tracker>>,
    shards: Option<Arc<Shards>>,
    limits: LiveLimits,
    resync: Resync,
}

/// A collection that trackers follow and that callers write.
#[derive(Clone, Copy)]
pub enum Tracked {
    Namespaces,
    Bindings,
}

pub(super) struct Tracker {
    pub workspace: Arc<Workspace>,
    /// Unset where the workspace has watches of its own.
    index: Option<Arc<Index>>,
    resync: Resync,
    /// kcp answers an empty 200 for a cluster that it does not have; only the LogicalCluster tells.
    pub existence: Option<Arc<ClusterView<Snapshot>>>,
    namespaces: OnceLock<Arc<ClusterView<Snapshot>>>,
    bindings: OnceLock<Arc<ClusterView<Bindings>>>,
    unbound: Mutex<Unbound>,
    last_used: Mutex<Instant>,
}

impl Trackers {
    pub(super) fn start(shards: Option<Arc<Shards>>, limits: LiveLimits, resync: Resync) -> Arc<Self> {
        let trackers = Arc::new(Self { by_name: DashMap::new(), shards, limits: limits.clone(), resync });
        tokio::spawn(sweep(Arc::downgrade(&trackers), limits));
        trackers
    }

    /// Follows the workspace's existence and, if asked, its namespaces. Waits for their first state.
    pub async fn follow(
        &self,
        workspace: &Arc<Workspace>,
        with_namespaces: bool,
    ) -> Result<Follower, TrackerError> {
        self.make_room_for(workspace);
        let tracker = self.tracker(workspace).await?;
        let namespaces = with_namespaces.then(|| {
            let part = tracker.namespaces.get_or_init(|| tracker.part(|index| &index.namespaces, NAMESPACES));
            Subscription::new("namespaces", part)
        });
        self.sync(tracker, namespaces).await
    }

    pub async fn follow_bindings(
        &self,
        workspace: &Arc<Workspace>,
    ) -> Result<Follower<Bindings>, TrackerError> {
        let tracker = self.tracker(workspace).await?;
        let part = tracker.bindings.get_or_init(|| tracker.part(|index| &index.bindings, BINDINGS));
        let bindings = Subscription::new("apibindings", part);
        self.sync(tracker, Some(bindings)).await
    }

    /// Any read of a custom type starts a tracker, and those must not crowd out a replica's.
    pub fn make_room_for(&self, workspace: &Workspace) {
        if !self.by_name.contains_key(&workspace.name)
            && self.by_name.len() >= self.limits.load().tracking().tracked_workspaces
        {
            self.by_name
                .retain(|_, tracker| Arc::strong_count(tracker) > 1 || tracker.namespaces.get().is_some());
        }
    }

    /// The workspace's bindings, if live watches follow them already. Starts nothing.
    pub fn live_bindings(&self, name: &str) -> Option<Follower<Bindings>> {
        let tracker = self.by_name.get(name)?.clone();
        let bindings = Subscription::new("apibindings", tracker.bindings.get()?);
        Some(Follower::new(tracker, Some(bindings))).filter(Follower::is_live)
    }

    /// Makes the next read of the named workspace, or of every one, ask the server for the collection.
    pub fn mark_behind(&self, name: Option<&str>, collection: Tracked) {
        let mark = |tracker: &Tracker| match collection {
            Tracked::Namespaces => tracker.namespaces.get().map(|part| part.mark_behind()),
            Tracked::Bindings => tracker.bindings.get().map(|part| part.mark_behind()),
        };
        match name {
            Some(name) => drop(self.by_name.get(name).map(|tracker| mark(&tracker))),
            None => self.by_name.iter().for_each(|tracker| _ = mark(&tracker)),
        }
    }

    /// Whether a live watch shows that the logical cluster exists.
    pub(super) fn sees(&self, name: &str) -> bool {
        let state = self.by_name.get(name).and_then(|tracker| Some(tracker.existence.as_ref()?.state()));
        matches!(state, Some(State { contents: Some(contents), failure: None, .. }) if contents.len() > 0)
    }

    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    /// How long the watch that has been down the longest has been. A tenant can cause a 403, so that does not count.
    pub fn longest_outage(&self) -> Duration {
        fn outage<T: Contents>(part: Option<&Arc<ClusterView<T>>>) -> Option<Duration> {
            let (since, error) = part?.state().failure?;
            (error.code() != Some(403)).then(|| since.elapsed())
        }
        let outages = self.by_name.iter().flat_map(|tracker| {
            [
                outage(tracker.existence.as_ref()),
                outage(tracker.namespaces.get()),
                outage(tracker.bindings.get()),
            ]
        });
        outages.flatten().max().unwrap_or_default()
    }

    pub fn describe(&self) -> Vec<Value> {
        self.by_name.iter().map(|tracker| tracker.describe()).collect()
    }

    async fn sync<T: Contents>(
        &self,
        tracker: Arc<Tracker>,
        collection: Option<Subscription<T>>,
    ) -> Result<Follower<T>, TrackerError> {
        let synced = Follower::new(tracker.clone(), collection).sync().await;
        // The workspace or its shard may have moved, so the next request looks for it again.
        if synced.is_err() && tracker.index.is_some() {
            self.by_name.remove_if(&tracker.workspace.name, |_, listed| Arc::ptr_eq(listed, &tracker));
        }
        synced
    }

    async fn tracker(&self, workspace: &Arc<Workspace>) -> Result<Arc<Tracker>, TrackerError> {
        if let Some(tracker) = self.by_name.get(&workspace.name) {
            return Ok(tracker.clone());
        }
        let index = match self.shards.as_ref().filter(|_| workspace.backend.is_kcp()) {
            Some(shards) => Box::pin(shards.index_for(&workspace.name)).await,
            None => Ok(None),
        };
        let index = index.map_err(|error| TrackerError::cannot_follow(workspace, &error))?;
        let limit = self.limits.load().tracking().tracked_workspaces;
        if self.by_name.len() >= limit && !self.by_name.contains_key(&workspace.name) {
            return Err(TrackerError::Unavailable(format!(
                "vwproxy already tracks {limit} workspaces; raise limits.trackedWorkspaces"
            )));
        }
        let start = || Arc::new(Tracker::start(workspace, index, self.resync.clone()));
        Ok(self.by_name.entry(workspace.name.clone()).or_insert_with(start).clone())
    }
}

async fn sweep(trackers: Weak<Trackers>, limits: LiveLimits) {
    loop {
        let idle = Duration::from_secs(limits.load().tracking().workspace_idle_seconds);
        // At least once a minute, so that a reload can shorten the time.
        tokio::time::sleep((idle / 4).min(Duration::from_secs(60))).await;
        let Some(trackers) = trackers.upgrade() else { return };
        trackers
            .by_name
            .retain(|_, tracker| Arc::strong_count(tracker) > 1 || lock(&tracker.last_used).elapsed() < idle);
    }
}

impl Tracker {
    fn start(workspace: &Arc<Workspace>, index: Option<Arc<Index>>, resync: Resync) -> Self {
        let mut tracker = Self {
            workspace: workspace.clone(),
            index,
            resync,
            existence: None,
            namespaces: OnceLock::new(),
            bindings: OnceLock::new(),
            unbound: Mutex::default(),
            last_used: Mutex::new(Instant::now()),
        };
        if workspace.backend.is_kcp() {
            tracker.existence = Some(tracker.part(|index| &index.logical_clusters, LOGICAL_CLUSTERS));
        }
        tracker
    }

    fn part<T: Contents>(&self, slot: fn(&Index) -> &Slot<T>, path: &str) -> Arc<ClusterView<T>> {
        let workspace = &self.workspace;
        Arc::new(match &self.index {
            Some(index) => index.part(slot(index), &workspace.name, path),
            None => {
                ClusterView::alone(workspace.backend.own.clone(), workspace.url(path), self.resync.clone())
            }
        })
    }

    pub fn touch(&self) {
        *lock(&self.last_used) = Instant::now();
    }

    pub fn unbound(&self) -> MutexGuard<'_, Unbound> {
        lock(&self.unbound)
    }

    fn describe(&self) -> Value {
        fn summary<T: Contents>(part: Option<&Arc<ClusterView<T>>>) -> (Option<usize>, Option<String>) {
            let Some(State { contents, failure, .. }) = part.map(|part| part.state()) else {
                return (None, None);
            };
            (contents.as_ref().map(T::len), failure.map(|(_, error)| error.to_string()))
        }
        let existence = summary(self.existence.as_ref());
        let (namespaces, bindings) = (summary(self.namespaces.get()), summary(self.bindings.get()));
        json!({
            "name": self.workspace.name,
            "path": self.workspace.path.as_ref().ok(),
            "index": self.index.as_ref().map(|index| &index.name),
            "namespaces": namespaces.0,
            "bindings": bindings.0,
            "disconnected": existence.1.or(namespaces.1).or(bindings.1),
        })
    }
}
