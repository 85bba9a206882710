//! One request's hold on a tracker.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{Bindings, Workspace, tracker::Tracker};
use crate::{
    api::{Status, snapshot::Snapshot},
    upstream::{
        Error,
        reflector::{ClusterView, Contents, State},
    },
};

const FIRST_SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last known state stands in while its watch is down.
const STALE_AFTER: Duration = Duration::from_secs(30);

/// Why a workspace's state cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TrackerError {
    /// What was read from it before no longer applies.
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
    fn from(loss: TrackerError) -> Self {
        Self::unavailable(loss.to_string())
    }
}

/// Follows a workspace's existence and at most one of its collections.
pub struct Follower<T: Contents = Snapshot> {
    existence: Option<Subscription<Snapshot>>,
    collection: Option<Subscription<T>>,
    epoch: u64,
    tracker: Arc<Tracker>,
}

pub(super) struct Subscription<T: Contents> {
    resource: &'static str,
    /// Before `part`, which must be the last to let go of the signal.
    changes: watch::Receiver<()>,
    part: Arc<ClusterView<T>>,
}

impl<T: Contents> Follower<T> {
    pub(super) fn new(tracker: Arc<Tracker>, collection: Option<Subscription<T>>) -> Self {
        let existence = tracker.existence.as_ref().map(|part| Subscription::new("logicalclusters", part));
        let epoch = collection.as_ref().map_or(0, |collection| collection.part.state().epoch);
        Self { existence, collection, epoch, tracker }
    }

    /// Waits for the first state, and for what was written through this instance.
    pub(super) async fn sync(mut self) -> Result<Self, TrackerError> {
        let is_current = self.existence.as_ref().is_none_or(|it| it.part.is_current())
            && self.collection.as_ref().is_none_or(|it| it.part.is_current());
        if is_current && self.current().is_ok() {
            return Ok(self);
        }
        let synced = async {
            if let Some(existence) = &mut self.existence {
                existence.sync().await?;
            }
            if let Some(collection) = &mut self.collection {
                collection.sync().await?;
                self.epoch = collection.part.state().epoch;
            }
            Ok(())
        };
        let late = |_| Err(Error::Broken(format!("no answer within {FIRST_SYNC_TIMEOUT:?}")));
        let synced = Box::pin(tokio::time::timeout(FIRST_SYNC_TIMEOUT, synced)).await.unwrap_or_else(late);
        synced.map_err(|error| TrackerError::cannot_follow(&self.tracker.workspace, &error))?;
        self.current()?;
        Ok(self)
    }

    /// The collection; empty if none is followed.
    pub fn current(&mut self) -> Result<T, TrackerError> {
        let workspace = &self.tracker.workspace;
        let gone = || TrackerError::Gone(workspace.to_string());
        if let Some(existence) = &mut self.existence
            && existence.current(workspace)?.0.len() == 0
        {
            return Err(gone());
        }
        match &mut self.collection {
            None => Ok(T::default()),
            Some(collection) => match collection.current(workspace)? {
                (contents, epoch) if epoch == self.epoch => Ok(contents),
                _ => Err(gone()),
            },
        }
    }

    /// Whether the watches are up, so that `current` is behind by their delay at most.
    pub fn is_live(&self) -> bool {
        self.existence.as_ref().is_none_or(Subscription::is_live)
            && self.collection.as_ref().is_none_or(Subscription::is_live)
    }

    /// Returns when `current` may have a new answer.
    pub async fn changed(&mut self) {
        async fn changed<T: Contents>(subscription: &mut Option<Subscription<T>>) {
            match subscription {
                Some(subscription) => drop(subscription.changes.changed().await),
                None => std::future::pending().await,
            }
        }
        tokio::select! {
            biased;
            () = changed(&mut self.existence) => {}
            () = changed(&mut self.collection) => {}
        }
    }

    /// Asks the server, for when the watch may be behind.
    pub async fn refresh(&mut self) -> Result<T, TrackerError> {
        if let Some(collection) = &self.collection {
            collection.part.mark_behind();
            let outcome = collection.part.catch_up().await;
            outcome.map_err(|error| collection.unavailable(&self.tracker.workspace, &error))?;
        }
        self.current()
    }

    /// The collection at exactly `revision`, if the server still has it.
    pub async fn at(&self, revision: u64) -> Result<Option<T>, TrackerError> {
        let Some(collection) = &self.collection else {
            return Ok(None);
        };
        match collection.part.at(revision).await {
            Ok(contents) => Ok(Some(contents)),
            Err(error) if matches!(error.code(), Some(400 | 410 | 422)) => Ok(None),
            Err(error) => Err(collection.unavailable(&self.tracker.workspace, &error)),
        }
    }
}

impl Follower<Bindings> {
    /// Whether the workspace was found to serve this type from none of these very bindings. A
    /// new binding changes several times before it serves, so its first event is warning enough.
    pub fn is_unbound(&self, bindings: &Bindings, group: &str, resource: &str) -> bool {
        self.is_live() && self.tracker.unbound().contains(bindings, group, resource)
    }

    pub fn set_unbound(&self, bindings: &Bindings, group: &str, resource: &str, is_unbound: bool) {
        self.tracker.unbound().set(bindings, group, resource, is_unbound);
    }
}

impl<T: Contents> Drop for Follower<T> {
    fn drop(&mut self) {
        self.tracker.touch();
    }
}

impl<T: Contents> Subscription<T> {
    pub(super) fn new(resource: &'static str, part: &Arc<ClusterView<T>>) -> Self {
        Self { resource, changes: part.changes(), part: part.clone() }
    }

    async fn sync(&mut self) -> Result<(), Error> {
        loop {
            self.changes.mark_unchanged();
            match self.part.state() {
                State { contents: Some(_), .. } => return self.part.catch_up().await,
                State { failure: Some(_), .. } => return Ok(()),
                // The part keeps the sender alive.
                _ => drop(self.changes.changed().await),
            }
        }
    }

    fn is_live(&self) -> bool {
        matches!(self.part.state(), State { contents: Some(_), failure: None, .. })
    }

    /// The contents and their epoch.
    fn current(&mut self, workspace: &Workspace) -> Result<(T, u64), TrackerError> {
        self.changes.mark_unchanged();
        let State { contents, epoch, failure } = self.part.state();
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
