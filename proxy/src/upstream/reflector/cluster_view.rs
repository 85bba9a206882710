//! A reader's hold on one part of a mirror.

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
    /// Where this part alone is listed.
    path: String,
    /// Unset only while dropping.
    changes: Option<watch::Receiver<()>>,
    /// Writes that were reported, and those that a list has covered.
    reported: AtomicU64,
    covered: AtomicU64,
    refreshing: Mutex<()>,
}

impl<T: Contents> ClusterView<T> {
    /// All of the collection at `path`, with a watch of its own.
    pub fn alone(client: Arc<Client>, path: String, resync: super::Resync) -> Self {
        Self::new(Reflector::start(client, path.clone(), None, resync), "", path, 0)
    }

    /// The part `key` of a shared mirror. Its first read lists it, and so is as fresh as one of `alone`.
    pub fn of(reflector: Arc<Reflector<T>>, key: &str, path: String) -> Self {
        Self::new(reflector, key, path, 1)
    }

    fn new(reflector: Arc<Reflector<T>>, key: &str, path: String, reported: u64) -> Self {
        let changes = lock(&reflector.shared.store).subscribe(key);
        Self {
            reflector,
            key: key.to_owned(),
            path,
            changes: Some(changes),
            reported: AtomicU64::new(reported),
            covered: AtomicU64::new(0),
            refreshing: Mutex::new(()),
        }
    }

    pub fn state(&self) -> State<T> {
        self.reflector.state(&self.key)
    }

    /// Signals whenever `state` may have a new answer, other than a later revision.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.clone().expect("set until the part is dropped")
    }

    /// Notes that the server may be ahead of the watch.
    pub fn mark_behind(&self) {
        self.reported.fetch_add(1, Ordering::SeqCst);
    }

    /// Whether `catch_up` would have nothing to do.
    pub fn is_current(&self) -> bool {
        let wanted = self.reported.load(Ordering::SeqCst);
        self.covered.load(Ordering::SeqCst) >= wanted
    }

    /// Returns once the state is at least as new as every `mark_behind` before this call.
    pub async fn catch_up(&self) -> Result<(), Error> {
        let wanted = self.reported.load(Ordering::SeqCst);
        if self.covered.load(Ordering::SeqCst) >= wanted {
            return Ok(());
        }
        let _turn = self.refreshing.lock().await;
        if self.covered.load(Ordering::SeqCst) < wanted {
            let covers = self.reported.load(Ordering::SeqCst);
            Box::pin(self.overtake()).await?;
            self.covered.store(covers, Ordering::SeqCst);
        }
        Ok(())
    }

    pub async fn at(&self, revision: u64) -> Result<T, Error> {
        let query = Query::default().with("resourceVersion", revision).with("resourceVersionMatch", "Exact");
        let (contents, revision) = self.list(query).await?;
        Ok(contents.at(revision))
    }

    async fn overtake(&self) -> Result<(), Error> {
        let shared = &self.reflector.shared;
        let asked_at = lock(&shared.store).highest;
        let (contents, revision) = self.list(Query::default()).await?;
        if revision < asked_at {
            shared.restart.notify_one();
            return Err(Error::Broken("the server's revisions went backwards".into()));
        }
        lock(&shared.store).overtake(&self.key, contents, revision);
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
