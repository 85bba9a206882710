//! The `Tracker` that watches one workspace, and the `Follower` through which a request reads it.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use super::{
    Bindings, Index, LOGICAL_CLUSTERS, Workspace, bindings::Unbound, index::ReflectorSlot,
    type_watch::TypeWatch,
};
use crate::{
    api::{Status, snapshot::Snapshot},
    sync::lock,
    upstream::{
        Error,
        reflector::{ClusterView, Contents, Resync, State},
    },
};

const FIRST_SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last known state is still used while its watch is down.
const STALE_AFTER: Duration = Duration::from_secs(30);

/// Why a workspace's state cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TrackerError {
    /// The workspace no longer exists as it was, so anything read from it earlier is invalid.
    #[error("workspace {0} has been deleted, moved or restored")]
    Gone(String),
    #[error("{0}")]
    Unavailable(String),
}

impl TrackerError {
    pub(super) fn cannot_follow(workspace: &Workspace, error: &Error) -> Self {
        Self::Unavailable(format!("vwproxy cannot follow workspace {workspace}: {error}"))
    }
}

impl From<TrackerError> for Status {
    fn from(error: TrackerError) -> Self {
        Self::unavailable(error.to_string())
    }
}

/// The watched state of one workspace, which all requests to it share.
pub(super) struct Tracker {
    pub workspace: Arc<Workspace>,
    /// The shard's shared watches. `None` if the workspace has watches of its own.
    pub index: Option<Arc<Index>>,
    resync: Resync,
    /// The workspace's LogicalCluster, which shows whether it exists. Other types do not, since kcp returns
    /// an empty list with 200 for a cluster that it does not have. `None` for a plain cluster.
    pub existence: Option<Arc<ClusterView<Snapshot>>>,
    pub namespaces: OnceLock<Arc<ClusterView<Snapshot>>>,
    pub bindings: OnceLock<Arc<ClusterView<Bindings>>>,
    unbound: Mutex<Unbound>,
    pub types: Mutex<TypeWatch>,
    pub last_used: Mutex<Instant>,
}

/// One request's handle to a tracker. It reports whether the workspace still exists, and follows at most one
/// of its collections.
pub struct Follower<T: Contents = Snapshot> {
    existence: Option<ViewSubscription<Snapshot>>,
    collection: Option<ViewSubscription<T>>,
    epoch: u64,
    tracker: Arc<Tracker>,
}

pub(super) struct ViewSubscription<T: Contents> {
    resource: &'static str,
    /// Declared before `view`, so that it is dropped first. The view can free its partition only if no other
    /// receiver is left.
    changes: watch::Receiver<()>,
    view: Arc<ClusterView<T>>,
    /// Whether `current` last found the watch down.
    is_failing: bool,
}

impl Tracker {
    pub fn start(workspace: &Arc<Workspace>, index: Option<Arc<Index>>, resync: Resync) -> Self {
        let mut tracker = Self {
            workspace: workspace.clone(),
            index,
            resync,
            existence: None,
            namespaces: OnceLock::new(),
            bindings: OnceLock::new(),
            unbound: Mutex::default(),
            types: Mutex::default(),
            last_used: Mutex::new(Instant::now()),
        };
        if workspace.backend.is_kcp() {
            tracker.existence = Some(tracker.view(|index| &index.logical_clusters, LOGICAL_CLUSTERS));
        }
        tracker
    }

    pub fn view<T: Contents>(
        &self,
        slot: fn(&Index) -> &ReflectorSlot<T>,
        path: &str,
    ) -> Arc<ClusterView<T>> {
        let workspace = &self.workspace;
        Arc::new(match &self.index {
            Some(index) => index.view(slot(index), &workspace.name, path),
            None => {
                ClusterView::alone(workspace.backend.own.clone(), workspace.url(path), self.resync.clone())
            }
        })
    }

    pub fn describe(&self) -> Value {
        fn summary<T: Contents>(view: Option<&Arc<ClusterView<T>>>) -> (Option<usize>, Option<String>) {
            let Some(State { contents, failure, .. }) = view.map(|view| view.state()) else {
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
            "watchesTypes": lock(&self.types).is_watching(),
            "disconnected": existence.1.or(namespaces.1).or(bindings.1),
        })
    }
}

impl<T: Contents> Follower<T> {
    pub(super) fn new(tracker: Arc<Tracker>, collection: Option<ViewSubscription<T>>) -> Self {
        let existence = tracker.existence.as_ref().map(|view| ViewSubscription::new("logicalclusters", view));
        let epoch = collection.as_ref().map_or(0, |collection| collection.view.epoch());
        Self { existence, collection, epoch, tracker }
    }

    /// Waits until the first list has arrived, and until the state includes the writes that went through this
    /// proxy instance.
    pub(super) async fn sync(mut self) -> Result<Self, TrackerError> {
        let is_current = self.existence.as_ref().is_none_or(|it| it.view.is_current())
            && self.collection.as_ref().is_none_or(|it| it.view.is_current());
        let is_usable = self.current().is_ok();
        self.existence.iter().for_each(ViewSubscription::retry_if_failing);
        self.collection.iter().for_each(ViewSubscription::retry_if_failing);
        if is_current && is_usable {
            return Ok(self);
        }
        let synced = async {
            if let Some(existence) = &mut self.existence {
                existence.sync().await?;
            }
            if let Some(collection) = &mut self.collection {
                collection.sync().await?;
                self.epoch = collection.view.epoch();
            }
            Ok(())
        };
        let timed_out = |_| Err(Error::Broken(format!("no answer within {FIRST_SYNC_TIMEOUT:?}")));
        let synced =
            Box::pin(tokio::time::timeout(FIRST_SYNC_TIMEOUT, synced)).await.unwrap_or_else(timed_out);
        synced.map_err(|error| TrackerError::cannot_follow(&self.tracker.workspace, &error))?;
        self.current()?;
        Ok(self)
    }

    /// Returns the collection's current contents, which are empty if no collection is followed.
    pub fn current(&mut self) -> Result<T, TrackerError> {
        let workspace = &self.tracker.workspace;
        let gone = || TrackerError::Gone(workspace.to_string());
        let collection = self.collection.as_mut().map(|collection| collection.current(workspace));
        if let Some(existence) = &mut self.existence
            && existence.current(workspace)?.0.len() == 0
        {
            return Err(gone());
        }
        match collection {
            None => Ok(T::default()),
            Some(collection) => match collection? {
                (contents, epoch) if epoch == self.epoch => Ok(contents),
                _ => Err(gone()),
            },
        }
    }

    /// Whether the watches are connected, so that `current` lags the server only by their delay.
    pub fn is_live(&self) -> bool {
        self.existence.as_ref().is_none_or(ViewSubscription::is_live)
            && self.collection.as_ref().is_none_or(ViewSubscription::is_live)
    }

    /// Returns a future that waits until the result of `current` may have changed since its last call.
    pub fn changed(&self) -> impl Future<Output = ()> + use<T> {
        let existence = self.existence.as_ref().map(|it| it.changes.clone());
        let collection = self.collection.as_ref().map(|it| it.changes.clone());
        async fn changed(changes: Option<watch::Receiver<()>>) {
            match changes {
                Some(mut changes) => drop(changes.changed().await),
                None => std::future::pending().await,
            }
        }
        async move {
            tokio::select! {
                biased;
                () = changed(existence) => {}
                () = changed(collection) => {}
            }
        }
    }

    /// Lists the collection again and returns it, for a caller that cannot accept the watch's lag.
    pub async fn refresh(&mut self) -> Result<T, TrackerError> {
        if let Some(collection) = &self.collection {
            collection.view.mark_behind();
            let outcome = collection.view.catch_up().await;
            outcome.map_err(|error| collection.unavailable(&self.tracker.workspace, &error))?;
        }
        self.current()
    }

    /// Lists the collection at exactly `revision`. Returns `None` if the server cannot serve that revision.
    pub async fn at(&self, revision: u64) -> Result<Option<T>, TrackerError> {
        let Some(collection) = &self.collection else {
            return Ok(None);
        };
        match collection.view.at(revision).await {
            Ok(contents) => Ok(Some(contents)),
            Err(error) if matches!(error.code(), Some(400 | 410 | 422)) => Ok(None),
            Err(error) => Err(collection.unavailable(&self.tracker.workspace, &error)),
        }
    }
}

impl Follower<Bindings> {
    /// Whether an earlier request found that the workspace serves this type without an APIBinding, and
    /// `bindings` have not changed since. The watch's lag does not matter here: a new APIBinding is updated
    /// several times before it serves its types, so its first event arrives in time.
    pub fn is_unbound(&self, bindings: &Bindings, group: &str, resource: &str) -> bool {
        self.is_live() && lock(&self.tracker.unbound).contains(bindings, group, resource)
    }

    pub fn set_unbound(&self, bindings: &Bindings, group: &str, resource: &str, is_unbound: bool) {
        lock(&self.tracker.unbound).set(bindings, group, resource, is_unbound);
    }
}

impl<T: Contents> Drop for Follower<T> {
    fn drop(&mut self) {
        *lock(&self.tracker.last_used) = Instant::now();
    }
}

impl<T: Contents> ViewSubscription<T> {
    pub(super) fn new(resource: &'static str, view: &Arc<ClusterView<T>>) -> Self {
        Self { resource, changes: view.changes(), view: view.clone(), is_failing: false }
    }

    async fn sync(&mut self) -> Result<(), Error> {
        loop {
            self.changes.mark_unchanged();
            match self.view.state() {
                State { contents: Some(_), .. } => return self.view.catch_up().await,
                State { failure: Some(_), .. } => return Ok(()),
                // The first list has not arrived yet. This wait cannot fail, since the view keeps the sender
                // alive.
                _ => drop(self.changes.changed().await),
            }
        }
    }

    fn retry_if_failing(&self) {
        if self.is_failing {
            self.view.request_retry();
        }
    }

    fn is_live(&self) -> bool {
        matches!(self.view.state(), State { contents: Some(_), failure: None, .. })
    }

    /// Returns the contents and their epoch. Fails if the watch has been down for too long, or is forbidden.
    fn current(&mut self, workspace: &Workspace) -> Result<(T, u64), TrackerError> {
        self.changes.mark_unchanged();
        let State { contents, epoch, failure } = self.view.state();
        self.is_failing = failure.is_some();
        match (contents, failure) {
            (Some(contents), None) => Ok((contents, epoch)),
            (Some(contents), Some((since, error)))
                if since.elapsed() < STALE_AFTER && error.code() != Some(403) =>
            {
                Ok((contents, epoch))
            }
            (_, Some((_, error))) => Err(self.unavailable(workspace, &error)),
            (None, None) => {
                Err(TrackerError::Unavailable(format!("vwproxy is still reading workspace {workspace}")))
            }
        }
    }

    fn unavailable(&self, workspace: &Workspace, error: &Error) -> TrackerError {
        TrackerError::Unavailable(format!(
            "vwproxy cannot list and watch {} in workspace {workspace}: {error}",
            self.resource
        ))
    }
}
