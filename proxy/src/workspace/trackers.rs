//! Keeps a `Tracker` for each workspace in use, from its first request until it has been idle for a while.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use dashmap::DashMap;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Bindings, Follower, Shards, TrackerError, Workspace,
    tracker::{Tracker, ViewSubscription},
};
use crate::{
    config::LiveLimits,
    sync::lock,
    upstream::reflector::{ClusterView, Contents, Resync, State},
};

const NAMESPACES: &str = "/api/v1/namespaces";
/// Every kcp release serves v1alpha1, and the fields that the proxy reads are the same in v1alpha2.
const BINDINGS: &str = "/apis/apis.kcp.io/v1alpha1/apibindings";
const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

pub struct Trackers {
    by_name: DashMap<String, Arc<Tracker>, foldhash::fast::RandomState>,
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

impl Trackers {
    pub(super) fn start(shards: Option<Arc<Shards>>, limits: LiveLimits, resync: Resync) -> Arc<Self> {
        let trackers = Arc::new(Self { by_name: DashMap::default(), shards, limits: limits.clone(), resync });
        tokio::spawn(evict_idle(Arc::downgrade(&trackers), limits));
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
            let view = tracker.namespaces.get_or_init(|| tracker.view(|index| &index.namespaces, NAMESPACES));
            ViewSubscription::new("namespaces", view)
        });
        self.sync(tracker, namespaces).await
    }

    pub async fn follow_bindings(
        &self,
        workspace: &Arc<Workspace>,
    ) -> Result<Follower<Bindings>, TrackerError> {
        let tracker = self.tracker(workspace).await?;
        let view = tracker.bindings.get_or_init(|| tracker.view(|index| &index.bindings, BINDINGS));
        let bindings = ViewSubscription::new("apibindings", view);
        self.sync(tracker, Some(bindings)).await
    }

    /// If the limit on trackers is reached, drops the unused ones that do not watch namespaces. Any read of a
    /// custom type starts such a tracker, and those must not keep replicas from being served.
    pub fn make_room_for(&self, workspace: &Workspace) {
        if !self.by_name.contains_key(&workspace.name)
            && self.by_name.len() >= self.limits.load().tracked_workspaces
        {
            self.by_name
                .retain(|_, tracker| Arc::strong_count(tracker) > 1 || tracker.namespaces.get().is_some());
        }
    }

    /// Returns a follower of the workspace's APIBindings, if connected watches already cover them. Starts no
    /// watch.
    pub fn live_bindings(&self, name: &str) -> Option<Follower<Bindings>> {
        let tracker = self.by_name.get(name)?.clone();
        let bindings = ViewSubscription::new("apibindings", tracker.bindings.get()?);
        Some(Follower::new(tracker, Some(bindings))).filter(Follower::is_live)
    }

    /// Makes the next read in the named workspace list the collection again. With `None`, does so for every
    /// workspace.
    pub fn mark_behind(&self, name: Option<&str>, collection: Tracked) {
        let mark = |tracker: &Tracker| match collection {
            Tracked::Namespaces => tracker.namespaces.get().map(|view| view.mark_behind()),
            Tracked::Bindings => tracker.bindings.get().map(|view| view.mark_behind()),
        };
        match name {
            Some(name) => drop(self.by_name.get(name).map(|tracker| mark(&tracker))),
            None => self.by_name.iter().for_each(|tracker| _ = mark(&tracker)),
        }
    }

    /// Whether a live watch shows that the logical cluster exists.
    pub(super) fn is_known_to_exist(&self, name: &str) -> bool {
        let state = self.by_name.get(name).and_then(|tracker| Some(tracker.existence.as_ref()?.state()));
        matches!(state, Some(State { contents: Some(contents), failure: None, .. }) if contents.len() > 0)
    }

    /// Since when the workspace's CRDs and APIBindings have stayed as they are, if connected watches show that.
    /// The first call for a tracked workspace starts those watches.
    pub(super) fn types_unchanged_since(&self, name: &str) -> Option<Instant> {
        // A plain cluster can also get types from an APIService.
        let tracker = self.by_name.get(name).filter(|it| it.workspace.backend.is_kcp())?.clone();
        lock(&tracker.types).unchanged_since(
            || tracker.view(|index| &index.definitions, DEFINITIONS),
            || tracker.bindings.get_or_init(|| tracker.view(|index| &index.bindings, BINDINGS)).state(),
        )
    }

    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    /// Returns the longest time for which any watch has been down. A watch that fails with 403 does not
    /// count, since a tenant can cause that.
    pub fn longest_outage(&self) -> Duration {
        fn outage<T: Contents>(view: Option<&Arc<ClusterView<T>>>) -> Option<Duration> {
            let (since, error) = view?.state().failure?;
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
        collection: Option<ViewSubscription<T>>,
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
        let limit = self.limits.load().tracked_workspaces;
        if self.by_name.len() >= limit && !self.by_name.contains_key(&workspace.name) {
            return Err(TrackerError::Unavailable(format!(
                "vwproxy already tracks {limit} workspaces; raise limits.trackedWorkspaces"
            )));
        }
        let start = || Arc::new(Tracker::start(workspace, index, self.resync.clone()));
        Ok(self.by_name.entry(workspace.name.clone()).or_insert_with(start).clone())
    }
}

/// Periodically drops the trackers that no request has used for `idle`.
async fn evict_idle(trackers: Weak<Trackers>, limits: LiveLimits) {
    loop {
        let idle = Duration::from_secs(limits.load().workspace_idle_seconds);
        // At least once a minute, so that a reload can shorten the time.
        tokio::time::sleep((idle / 4).min(Duration::from_secs(60))).await;
        let Some(trackers) = trackers.upgrade() else { return };
        trackers
            .by_name
            .retain(|_, tracker| Arc::strong_count(tracker) > 1 || lock(&tracker.last_used).elapsed() < idle);
    }
}
