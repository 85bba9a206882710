//! Keeps a summary of one collection current, by list and watch. A wildcard collection is
//! kept in parts, so that a change wakes the readers of its own part only.
//!
//! kube-runtime's watcher hides bookmarks and revisions, which cursors are made of.

mod cluster_view;
mod store;

use std::{
    borrow::Cow,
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

use super::{Client, Error, Reader};
use crate::{
    api::{accept::Format, query::Query, request::Verb, snapshot::Snapshot},
    rewrite::{Event, EventType, Item, ListMeta, ListPart, ListSplitter, Malformed, WatchSplitter},
    sync::lock,
};

/// Gives `limits.resyncSeconds`, which a reload can change.
pub type Resync = Arc<dyn Fn() -> Duration + Send + Sync>;

const MAX_OBJECTS: usize = 1_000_000;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// How long a refused list waits for someone to want it again.
const REFUSED_BACKOFF: Duration = Duration::from_secs(60);
/// A watch that ends sooner than this did not work.
const HEALTHY_WATCH: Duration = Duration::from_secs(1);

/// What is kept of the objects in one part. Cheap to clone.
pub trait Contents: Clone + Default + Send + Sync + 'static {
    const FORMAT: Format;

    fn put(&mut self, name: &str, object: &[u8]) -> Result<(), Malformed>;
    fn remove(&mut self, name: &str);
    fn len(&self) -> usize;

    /// The same contents, known to hold at `revision`.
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

/// Stops watching when dropped.
pub struct Reflector<T> {
    shared: Arc<Shared<T>>,
    _task: AbortOnDropHandle<()>,
}

struct Shared<T> {
    client: Arc<Client>,
    path: String,
    /// The annotation that names an object's part.
    parted_by: Option<&'static str>,
    resync: Resync,
    store: Mutex<Store<T>>,
    restart: Notify,
    wanted: Notify,
}

impl<T: Contents> Reflector<T> {
    /// The server is asked again whenever the watch makes no progress for `resync`. That
    /// finds a stuck watch, and keeps the revision ahead of compaction on servers whose
    /// bookmarks stand still.
    pub fn start(
        client: Arc<Client>,
        path: String,
        parted_by: Option<&'static str>,
        resync: Resync,
    ) -> Arc<Self> {
        let (store, restart, wanted) = Default::default();
        let shared = Arc::new(Shared { client, path, parted_by, resync, store, restart, wanted });
        Arc::new(Self { _task: AbortOnDropHandle::new(tokio::spawn(shared.clone().run())), shared })
    }

    pub fn state(&self, key: &str) -> State<T> {
        let state = lock(&self.shared.store).state(key);
        if state.failure.is_some() {
            self.shared.wanted.notify_one();
        }
        state
    }
}

impl<T: Contents> Shared<T> {
    async fn run(self: Arc<Self>) {
        let mut backoff = FIRST_BACKOFF;
        loop {
            let started = Instant::now();
            let outcome = self.follow().await;
            if started.elapsed() > MAX_BACKOFF {
                backoff = FIRST_BACKOFF;
            }
            let pause = if outcome.is_ok() { Duration::ZERO } else { backoff };
            let error = outcome.err().unwrap_or_else(|| Error::Broken("the watch made no progress".into()));
            tracing::debug!(path = self.path, "watch interrupted: {error}");
            let refused = error.code() == Some(403);
            lock(&self.store).set_failure(Some(error));
            sleep(pause).await;
            if refused {
                drop(timeout(REFUSED_BACKOFF, self.wanted.notified()).await);
            }
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    /// Lists, then watches until a new list is due.
    async fn follow(&self) -> Result<(), Error> {
        let asked_at = lock(&self.store).highest;
        let listing = self.list(&self.path, self.parted_by).await?;
        let mut revision = listing.revision;
        lock(&self.store).replace(listing, asked_at);
        let (mut due, mut has_advanced) = (Instant::now() + (self.resync)(), false);
        loop {
            let query = Query::default().with("watch", true).with("allowWatchBookmarks", true);
            let target = format!("{}{}", self.path, query.with("resourceVersion", revision));
            let mut events =
                Reader::<WatchSplitter>::new(self.client.get(&target, T::FORMAT.accept(Verb::Watch)).await?);
            let opened = Instant::now();
            lock(&self.store).set_failure(None);
            loop {
                let next = tokio::select! {
                    biased;
                    () = self.restart.notified() => return Ok(()),
                    next = events.wait() => next?,
                    () = sleep_until(due) => {
                        if self.parted_by.is_none() || has_advanced {
                            return Ok(());
                        }
                        // A whole shard is costly to list, so its watch first gets a nudge and a second chance.
                        match self.head().await? {
                            head if head < revision => return Ok(()),
                            head => (due, has_advanced) = (Instant::now() + (self.resync)(), head > revision),
                        }
                        continue;
                    }
                };
                let Some(batch) = next else { break };
                for event in batch {
                    let reached = self.apply(&event)?;
                    if reached > revision {
                        (revision, due, has_advanced) = (reached, Instant::now() + (self.resync)(), false);
                    }
                }
            }
            if opened.elapsed() < HEALTHY_WATCH {
                return Err(Error::Broken("the server ended the watch at once".into()));
            }
        }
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
                store.apply(&part_of(&item, self.parted_by)?, &item.name()?, object, revision)?;
            }
        }
        within_bound(store.size).map(|()| revision)
    }

    async fn head(&self) -> Result<u64, Error> {
        let accept = Snapshot::FORMAT.accept(Verb::List);
        Reader::new(self.client.get(&format!("{}?limit=1", self.path), accept).await?).revision().await
    }

    async fn list(&self, target: &str, parted_by: Option<&'static str>) -> Result<Listing<T>, Error> {
        let mut reader =
            Reader::<ListSplitter>::new(self.client.get(target, T::FORMAT.accept(Verb::List)).await?);
        let (mut listing, mut meta, mut size) = (Listing::<T>::default(), None, 0);
        while let Some(parts) = reader.next().await? {
            for part in parts {
                match part {
                    ListPart::Item { raw, .. } => {
                        let item = Item::parse(&raw, false)?;
                        let key = part_of(&item, parted_by)?;
                        listing.parts.entry(key.into()).or_default().put(&item.name()?, &raw)?;
                        size += 1;
                    }
                    ListPart::Field(key, raw) if key == "metadata" => meta = Some(ListMeta::parse(&raw)?),
                    _ => {}
                }
            }
            within_bound(size)?;
        }
        listing.revision = ListMeta::whole(meta)?;
        Ok(listing)
    }
}

fn part_of<'a>(item: &Item<'a>, parted_by: Option<&'static str>) -> Result<Cow<'a, str>, Malformed> {
    parted_by.map_or(Ok("".into()), |key| item.annotation(key)?.ok_or(Malformed::Field(key)))
}

fn within_bound(objects: usize) -> Result<(), Error> {
    if objects > MAX_OBJECTS {
        Err(Error::Broken(format!("there are more than {MAX_OBJECTS} objects")))
    } else {
        Ok(())
    }
}
