//! Keeps a summary of one collection up to date by list and watch, like client-go's reflector. A wildcard
//! collection is partitioned by logical cluster, so that a change wakes only the readers of that cluster.
//!
//! kube-runtime's watcher is not used, since it hides the bookmarks and revisions that cursors are made of.

mod cluster_view;
mod store;

use std::{
    borrow::Cow,
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

pub use cluster_view::ClusterView;
use http::StatusCode;
pub use store::State;
use store::{Listing, Store};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Backoff, Client, Error, Reader};
use crate::{
    api::{accept::Format, query::Query, request::Verb, snapshot::Snapshot},
    rewrite::{Event, EventType, Item, ListMeta, ListPart, ListSplitter, Malformed, WatchSplitter},
    sync::lock,
};

/// Gives `limits.resyncSeconds`, which a reload can change.
pub type Resync = Arc<dyn Fn() -> Duration + Send + Sync>;

const MAX_OBJECTS: usize = 1_000_000;
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// After a watch has lasted this long, the next failure starts with the shortest delay again.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);
/// How long one list that advances a type's bookmarks stands for all reflectors of that type.
const ADVANCE_INTERVAL: Duration = Duration::from_secs(20);
const ADVANCE_TIMEOUT: Duration = Duration::from_secs(1);
/// After a 403, the next list waits this long, or until a request needs the state.
const FORBIDDEN_BACKOFF: Duration = Duration::from_secs(60);
/// A watch that ends sooner than this counts as failed.
const MIN_WATCH_DURATION: Duration = Duration::from_secs(1);

/// The summary that a reflector keeps of one partition's objects. It must be cheap to clone.
pub trait Contents: Clone + Default + Send + Sync + 'static {
    const FORMAT: Format;

    fn put(&mut self, name: &str, object: &[u8]) -> Result<(), Malformed>;
    fn remove(&mut self, name: &str);
    fn len(&self) -> usize;

    /// Returns the same contents, marked as being current at `revision`.
    fn at(self, _revision: u64) -> Self {
        self
    }
}

impl Contents for Snapshot {
    const FORMAT: Format = Format::Metadata { version: "v1" };

    fn put(&mut self, name: &str, _: &[u8]) -> Result<(), Malformed> {
        self.insert(name);
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        self.remove(name);
    }

    fn len(&self) -> usize {
        self.names().len()
    }

    fn at(mut self, revision: u64) -> Self {
        self.revision = revision;
        self
    }
}

/// A running list and watch loop, which stops when this is dropped.
pub struct Reflector<T> {
    shared: Arc<Shared<T>>,
    _task: AbortOnDropHandle<()>,
}

struct Shared<T> {
    client: Arc<Client>,
    path: String,
    /// The annotation whose value is an object's partition key. With `None`, there is one partition, with the
    /// key "".
    partition_by: Option<&'static str>,
    resync: Resync,
    store: Mutex<Store<T>>,
    /// Makes the loop list again.
    restart: Notify,
    /// Signalled when a request finds the reflector failing. It shortens the wait for the next attempt.
    requested: Notify,
}

struct Progress {
    revision: u64,
    /// When to act if the watch has not passed `revision` by then.
    due: Instant,
    /// Whether the server was found ahead of the watch, so that `due` is not put off again.
    is_behind: bool,
}

/// What follows a watch that has ended without an error.
enum Next {
    Watch,
    List,
}

impl<T: Contents> Reflector<T> {
    /// Starts to list and watch `path`. Whenever the watch makes no progress for `resync`, the reflector
    /// lists again. That recovers from a stuck watch, and keeps the revision ahead of compaction on servers
    /// whose bookmarks do not advance.
    pub fn start(
        client: Arc<Client>,
        path: String,
        partition_by: Option<&'static str>,
        resync: Resync,
    ) -> Arc<Self> {
        let (store, restart, requested) = Default::default();
        let shared = Arc::new(Shared { client, path, partition_by, resync, store, restart, requested });
        Arc::new(Self { _task: AbortOnDropHandle::new(tokio::spawn(shared.clone().run())), shared })
    }

    pub fn state(&self, key: &str) -> State<T> {
        lock(&self.shared.store).state(key)
    }

    /// The number of objects that all partitions hold.
    pub fn size(&self) -> usize {
        lock(&self.shared.store).size
    }

    /// Returns the keys of the partitions that have changed since the last call, or at the first call, of all.
    /// `signal` is notified of later changes.
    pub fn take_changed(&self, signal: &Arc<Notify>) -> HashSet<Box<str>> {
        lock(&self.shared.store).take_changed(signal)
    }

    /// Asks a failing reflector to try again soon.
    pub fn request_retry(&self) {
        self.shared.requested.notify_one();
    }
}

impl<T: Contents> Shared<T> {
    async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::up_to(MAX_BACKOFF);
        loop {
            let Err(error) = self.list_and_watch(&mut backoff).await else {
                lock(&self.store).set_failure(Some(Error::Broken("the watch made no progress".into())));
                continue;
            };
            self.fail(&error, &mut backoff).await;
            if error.code() == Some(403) {
                drop(timeout(FORBIDDEN_BACKOFF, self.requested.notified()).await);
            }
        }
    }

    /// Tells the readers, and waits for the next attempt.
    async fn fail(&self, error: &Error, backoff: &mut Backoff) {
        tracing::debug!(path = self.path, "watch interrupted: {error}");
        lock(&self.store).set_failure(Some(error.clone()));
        if error.code() == Some(403) {
            return sleep(backoff.next().min(HEALTHY_AFTER)).await;
        }
        Box::pin(self.client.outage.wait(backoff, error, &self.requested)).await;
    }

    /// Lists, then watches until a new list is due.
    async fn list_and_watch(&self, backoff: &mut Backoff) -> Result<(), Error> {
        let highest_before = lock(&self.store).highest;
        let listing = Box::pin(self.list(&self.path, self.partition_by)).await?;
        let mut progress = Progress { revision: listing.revision, due: self.next_due(), is_behind: false };
        lock(&self.store).replace(listing, highest_before);
        loop {
            match self.watch(&mut progress, backoff).await {
                Ok(Next::List) => return Ok(()),
                Ok(Next::Watch) => {}
                // A list would only add to the load of a server that is busy.
                Err(error) if error.code() == Some(429) => {
                    self.fail(&error, backoff).await;
                    progress.due = self.next_due();
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn watch(&self, progress: &mut Progress, backoff: &mut Backoff) -> Result<Next, Error> {
        let query = Query::default().with("watch", true).with("allowWatchBookmarks", true);
        let target = format!("{}{}", self.path, query.with("resourceVersion", progress.revision));
        let chunks = Box::pin(self.client.get(&target, T::FORMAT.accept(Verb::Watch))).await?;
        let (mut events, opened) = (Reader::<WatchSplitter>::new(chunks), Instant::now());
        lock(&self.store).set_failure(None);
        loop {
            let next = tokio::select! {
                biased;
                () = self.restart.notified() => return Ok(Next::List),
                next = events.wait() => next,
                () = sleep_until(progress.due) => {
                    if self.partition_by.is_none() || progress.is_behind {
                        return Ok(Next::List);
                    }
                    // Listing a whole shard is expensive, so first list one object, which makes the
                    // server's bookmarks advance. If the server is ahead and the watch is still stuck
                    // after another `resync`, list everything.
                    match Box::pin(self.latest_revision()).await? {
                        latest if latest < progress.revision => return Ok(Next::List),
                        latest => (progress.due, progress.is_behind) = (self.next_due(), latest > progress.revision),
                    }
                    continue;
                }
            };
            if opened.elapsed() > HEALTHY_AFTER {
                backoff.reset();
            }
            let Some(batch) = next? else { break };
            for event in batch {
                let revision = self.apply(&event)?;
                if revision > progress.revision {
                    *progress = Progress { revision, due: self.next_due(), is_behind: false };
                } else if self.partition_by.is_none() {
                    Box::pin(self.advance_bookmarks(progress)).await;
                }
            }
        }
        match opened.elapsed() < MIN_WATCH_DURATION {
            true => Err(Error::Broken("the server ended the watch at once".into())),
            false => Ok(Next::Watch),
        }
    }

    /// Handles a bookmark that stood still. A list of the type in any workspace moves the next one on, so
    /// idle workspaces share one list, and none has to list its own objects again.
    async fn advance_bookmarks(&self, progress: &mut Progress) {
        let resource = self.path.rsplit('/').next().unwrap_or_default().to_owned();
        let list = || async { (self.latest_revision().await.ok(), ADVANCE_INTERVAL) };
        let latest = timeout(ADVANCE_TIMEOUT, self.client.revisions.get_or_load(resource, list)).await;
        let is_current = latest == Ok(Some(progress.revision));
        if is_current || !progress.is_behind {
            (progress.due, progress.is_behind) = (self.next_due(), !is_current);
        }
    }

    fn next_due(&self) -> Instant {
        Instant::now() + (self.resync)()
    }

    fn apply(&self, raw: &[u8]) -> Result<u64, Error> {
        let Event { kind, object } = Event::parse(raw)?;
        if kind == EventType::Error {
            return Err(Error::refusal(StatusCode::INTERNAL_SERVER_ERROR, object));
        }
        let item = Item::parse(object, false)?;
        let revision = item.revision()?;
        let mut store = lock(&self.store);
        match kind {
            EventType::Bookmark => store.advance(revision),
            _ => {
                let object = (kind != EventType::Deleted).then_some(object);
                store.apply(&partition_key(&item, self.partition_by)?, &item.name()?, object, revision)?;
            }
        }
        check_size(store.size).map(|()| revision)
    }

    /// Returns the server's current revision, from a list of one object.
    async fn latest_revision(&self) -> Result<u64, Error> {
        let accept = Snapshot::FORMAT.accept(Verb::List);
        Reader::new(self.client.get(&format!("{}?limit=1", self.path), accept).await?).revision().await
    }

    async fn list(&self, target: &str, partition_by: Option<&'static str>) -> Result<Listing<T>, Error> {
        let mut reader =
            Reader::<ListSplitter>::new(self.client.get(target, T::FORMAT.accept(Verb::List)).await?);
        let (mut listing, mut meta, mut size) = (Listing::<T>::default(), None, 0);
        while let Some(parts) = reader.next().await? {
            for part in parts {
                match part {
                    ListPart::Item { raw, .. } => {
                        let item = Item::parse(&raw, false)?;
                        let key = partition_key(&item, partition_by)?;
                        let part = listing.parts.entry(key.into()).or_default();
                        let before = part.len();
                        part.put(&item.name()?, &raw)?;
                        size = size + part.len() - before;
                    }
                    ListPart::Field(key, raw) if key == "metadata" => meta = Some(ListMeta::parse(&raw)?),
                    _ => {}
                }
            }
            check_size(size)?;
        }
        listing.revision = ListMeta::complete_revision(meta)?;
        Ok(listing)
    }
}

fn partition_key<'a>(item: &Item<'a>, partition_by: Option<&'static str>) -> Result<Cow<'a, str>, Malformed> {
    partition_by.map_or(Ok("".into()), |key| item.annotation(key)?.ok_or(Malformed::Field(key)))
}

fn check_size(objects: usize) -> Result<(), Error> {
    if objects > MAX_OBJECTS {
        Err(Error::Broken(format!("there are more than {MAX_OBJECTS} objects")))
    } else {
        Ok(())
    }
}
