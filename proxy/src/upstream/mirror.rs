//! Keeps the names in one collection current, by list and watch.
//!
//! kube-runtime's watcher hides bookmarks and revisions, which cursors are made of.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use http::StatusCode;
use tokio::{
    sync::{Mutex, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Client, Error, Reader};
use crate::{
    api::{accept::Format, query::Query, request::Verb, snapshot::Snapshot},
    rewrite::{Event, EventType, Item, ListMeta, ListPart, ListSplitter, WatchSplitter},
};

const FORMAT: Format = Format::Metadata { version: "v1" };
const MAX_NAMES: usize = 1_000_000;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A watch that ends sooner than this did not work.
const HEALTHY_WATCH: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct State {
    /// `None` until the first list.
    pub snapshot: Option<Snapshot>,
    /// Counts the times that revisions went backwards, as after a restore.
    pub epoch: u64,
    /// Since when the snapshot has not been followed, and the latest reason.
    pub failure: Option<(Instant, Error)>,
}

/// Stops watching when dropped.
pub struct Mirror {
    shared: Arc<Shared>,
    /// Writes that were reported, and those that a list has covered.
    reported: AtomicU64,
    covered: AtomicU64,
    refreshing: Mutex<()>,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    client: Arc<Client>,
    path: String,
    resync: Duration,
    state: watch::Sender<State>,
}

impl Mirror {
    /// The collection is listed again whenever its watch makes no progress for `resync`.
    /// That finds a stuck watch, and keeps the revision ahead of compaction on servers
    /// whose bookmarks stand still.
    pub fn start(client: Arc<Client>, path: String, resync: Duration) -> Self {
        let shared = Arc::new(Shared { client, path, resync, state: watch::Sender::default() });
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(shared.clone().run())),
            shared,
            reported: AtomicU64::new(0),
            covered: AtomicU64::new(0),
            refreshing: Mutex::new(()),
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<State> {
        self.shared.state.subscribe()
    }

    /// Notes that the server may be ahead of the watch.
    pub fn mark_behind(&self) {
        self.reported.fetch_add(1, Ordering::SeqCst);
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
            Box::pin(self.shared.refresh()).await?;
            self.covered.store(covers, Ordering::SeqCst);
        }
        Ok(())
    }

    pub async fn snapshot_at(&self, revision: u64) -> Result<Snapshot, Error> {
        let query = Query::default().with("resourceVersion", revision).with("resourceVersionMatch", "Exact");
        self.shared.list(query).await
    }
}

impl Shared {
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
            self.state.send_modify(|state| {
                let since = state.failure.take().map_or_else(Instant::now, |(since, _)| since);
                state.failure = Some((since, error));
            });
            tokio::time::sleep(pause).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    /// Lists, then watches until a resync is due.
    async fn follow(&self) -> Result<(), Error> {
        let mut revision = self.refresh().await?;
        let mut resync = Instant::now() + self.resync;
        loop {
            let query = Query::default().with("watch", true).with("allowWatchBookmarks", true);
            let target = format!("{}{}", self.path, query.with("resourceVersion", revision));
            let mut events =
                Reader::<WatchSplitter>::new(self.client.get(&target, FORMAT.accept(Verb::Watch)).await?);
            let opened = Instant::now();
            self.state.send_if_modified(|state| state.failure.take().is_some());
            loop {
                let Ok(next) = tokio::time::timeout_at(resync, events.wait()).await else {
                    return Ok(());
                };
                let Some(batch) = next? else { break };
                for event in batch {
                    let reached = self.apply(&event)?;
                    if reached > revision {
                        (revision, resync) = (reached, Instant::now() + self.resync);
                    }
                }
            }
            if opened.elapsed() < HEALTHY_WATCH {
                return Err(Error::Broken("the server ended the watch at once".into()));
            }
        }
    }

    fn apply(&self, raw: &[u8]) -> Result<u64, Error> {
        let event = Event::parse(raw)?;
        if event.kind == EventType::Error {
            return Err(Error::refusal(StatusCode::INTERNAL_SERVER_ERROR, event.object));
        }
        let item = Item::parse(event.object, false)?;
        let revision = item.revision()?;
        let name = (event.kind != EventType::Bookmark).then(|| item.name()).transpose()?;
        let mut size = 0;
        self.state.send_if_modified(|state| {
            // A list may have overtaken the watch.
            let Some(snapshot) = state.snapshot.as_mut().filter(|snapshot| snapshot.revision < revision)
            else {
                return false;
            };
            snapshot.revision = revision;
            match (&name, event.kind) {
                (Some(name), EventType::Deleted) => snapshot.remove(name),
                (Some(name), _) => snapshot.insert(name),
                (None, _) => {}
            }
            size = snapshot.names().len();
            true
        });
        within_bound(size).map(|()| revision)
    }

    /// Adopts the server's current state, and returns its revision.
    async fn refresh(&self) -> Result<u64, Error> {
        let held = |state: &State| state.snapshot.as_ref().map_or(0, |snapshot| snapshot.revision);
        let before = held(&self.state.borrow());
        let listed = self.list(Query::default()).await?;
        let revision = listed.revision;
        self.state.send_modify(|state| {
            if revision < before {
                state.epoch += 1;
            }
            if revision < before || revision >= held(state) {
                state.snapshot = Some(listed);
            }
        });
        Ok(revision)
    }

    async fn list(&self, query: Query) -> Result<Snapshot, Error> {
        let body = self.client.get(&format!("{}{query}", self.path), FORMAT.accept(Verb::List)).await?;
        let mut reader = Reader::<ListSplitter>::new(body);
        let (mut snapshot, mut meta) = (Snapshot::default(), None);
        while let Some(parts) = reader.next().await? {
            for part in parts {
                match part {
                    ListPart::Item { raw, .. } => snapshot.insert(&Item::parse(&raw, false)?.name()?),
                    ListPart::Field(key, raw) if key == "metadata" => meta = Some(ListMeta::parse(&raw)?),
                    _ => {}
                }
            }
            within_bound(snapshot.names().len())?;
        }
        snapshot.revision = ListMeta::whole(meta)?;
        Ok(snapshot)
    }
}

fn within_bound(names: usize) -> Result<(), Error> {
    if names > MAX_NAMES {
        Err(Error::Broken(format!("there are more than {MAX_NAMES} objects")))
    } else {
        Ok(())
    }
}
