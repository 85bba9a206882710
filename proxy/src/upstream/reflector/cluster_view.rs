//! A reader's handle to one logical cluster's partition of a reflector.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use tokio::sync::{Mutex, watch};

use super::{Contents, Reflector, State};
use crate::{
    api::query::Query,
    sync::lock,
    upstream::{Client, Error},
};

pub struct ClusterView<T: Contents> {
    reflector: Arc<Reflector<T>>,
    key: String,
    /// The path that lists only this cluster's objects.
    path: String,
    /// This is `None` only during `drop`.
    changes: Option<watch::Receiver<()>>,
    /// The number of calls to `mark_behind`.
    marks: AtomicU64,
    /// How many of those calls came before the start of the last successful refresh.
    refreshed_marks: AtomicU64,
    refreshing: Mutex<()>,
}

impl<T: Contents> ClusterView<T> {
    /// Starts a reflector for the collection at `path`, which only this view uses.
    pub fn alone(client: Arc<Client>, path: String, resync: super::Resync) -> Self {
        Self::new(Reflector::start(client, path.clone(), None, resync), "", path, 0)
    }

    /// Returns a view of the partition `key` of a shared reflector. The shared watch may lag, so the view
    /// starts out marked as behind, and the first `catch_up` lists `path`.
    pub fn of(reflector: Arc<Reflector<T>>, key: &str, path: String) -> Self {
        Self::new(reflector, key, path, 1)
    }

    fn new(reflector: Arc<Reflector<T>>, key: &str, path: String, marks: u64) -> Self {
        let changes = lock(&reflector.shared.store).subscribe(key);
        Self {
            reflector,
            key: key.to_owned(),
            path,
            changes: Some(changes),
            marks: AtomicU64::new(marks),
            refreshed_marks: AtomicU64::new(0),
            refreshing: Mutex::new(()),
        }
    }

    pub fn state(&self) -> State<T> {
        self.reflector.state(&self.key)
    }

    /// The `epoch` of `state`, which is cheaper to read alone.
    pub fn epoch(&self) -> u64 {
        lock(&self.reflector.shared.store).epoch
    }

    /// Asks a failing reflector to try again soon.
    pub fn request_retry(&self) {
        self.reflector.request_retry();
    }

    /// Returns a receiver that is signalled whenever `state` may have changed, other than in its revision.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.clone().expect("set until the part is dropped")
    }

    /// Records that the server may be ahead of the watch, so that the next `catch_up` lists again.
    pub fn mark_behind(&self) {
        self.marks.fetch_add(1, Ordering::SeqCst);
    }

    /// Whether `catch_up` would have nothing to do.
    pub fn is_current(&self) -> bool {
        let wanted = self.marks.load(Ordering::SeqCst);
        self.refreshed_marks.load(Ordering::SeqCst) >= wanted
    }

    /// Returns once the state is at least as new as every `mark_behind` before this call.
    pub async fn catch_up(&self) -> Result<(), Error> {
        let wanted = self.marks.load(Ordering::SeqCst);
        if self.refreshed_marks.load(Ordering::SeqCst) >= wanted {
            return Ok(());
        }
        let _guard = self.refreshing.lock().await;
        if self.refreshed_marks.load(Ordering::SeqCst) < wanted {
            let marks = self.marks.load(Ordering::SeqCst);
            Box::pin(self.refresh()).await?;
            self.refreshed_marks.store(marks, Ordering::SeqCst);
        }
        Ok(())
    }

    /// Lists the cluster's objects at exactly `revision`.
    pub async fn at(&self, revision: u64) -> Result<T, Error> {
        let query = Query::default().with("resourceVersion", revision).with("resourceVersionMatch", "Exact");
        let (contents, revision) = self.list(query).await?;
        Ok(contents.at(revision))
    }

    /// Lists the cluster's objects and stores them, without waiting for the watch.
    async fn refresh(&self) -> Result<(), Error> {
        let shared = &self.reflector.shared;
        let highest_before = lock(&shared.store).highest;
        let (contents, revision) = self.list(Query::default()).await?;
        if revision < highest_before {
            shared.restart.notify_one();
            return Err(Error::Broken("the server's revisions went backwards".into()));
        }
        lock(&shared.store).replace_partition(&self.key, contents, revision);
        Ok(())
    }

    async fn list(&self, query: Query) -> Result<(T, u64), Error> {
        let mut listing = self.reflector.shared.list(&format!("{}{query}", self.path), None).await?;
        Ok((listing.parts.remove("").unwrap_or_default(), listing.revision))
    }
}

impl<T: Contents> Drop for ClusterView<T> {
    fn drop(&mut self) {
        self.changes = None;
        lock(&self.reflector.shared.store).release(&self.key);
    }
}
