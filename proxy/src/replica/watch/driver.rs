//! The event loop of one open watch. `merge` decides what to send, and this module does the I/O.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Stop, TICK, until};
use crate::{
    api::{Status, body::Writer},
    metrics::METRICS,
    replica::{
        Replicas,
        merge::{Batch, BatchEvent, Merge},
        options::Start,
        present::{check_scope, namespace_of},
        read::Read,
        source::{Change, FeedGroup, SmallLists, Subscription},
    },
    rewrite::{EventType, Item, ListMeta, ListPart, ListSplitter, Malformed},
    upstream::{Error, Reader},
};

/// How long the source may fail before the client is told.
const OUTAGE_TOLERANCE: Duration = Duration::from_secs(30);
/// With more changed namespaces than this, one list across all namespaces is cheaper than a list for each.
const MAX_SEPARATE_LISTS: usize = 8;

pub enum MergedStart {
    Listed(Box<Reader<ListSplitter>>),
    Resumed(Merge, Subscription),
}

pub async fn open(replicas: &Replicas, read: &mut Read) -> Result<MergedStart, Status> {
    let merge = match &read.options.start {
        Start::Current | Start::WatchList => {
            let list = read.list_source(None).await;
            return list.map(|list| MergedStart::Listed(Box::new(list))).map_err(|error| read.status(error));
        }
        Start::Now => Merge {
            source: read.source_revision().await.map_err(|error| read.status(error))?,
            view: read.view.clone(),
        },
        Start::At(version) => {
            let (view, cursor) = read.view_at(&version.clone()).await?;
            Merge { view, source: cursor.source }
        }
    };
    let events = replicas.feeds.group(read.topic()).subscribe(merge.source).await;
    Ok(MergedStart::Resumed(merge, events.map_err(|error| read.status(error))?))
}

/// Recovery from compaction. An idle source can compact the revision of a healthy watch, and a list at that
/// revision then fails. The watch is advanced to the current revision once, before the client is sent a 410.
#[derive(Clone, Copy, PartialEq)]
enum CatchUp {
    Untried,
    Until(u64),
    Tried,
}

pub struct Driver<'w> {
    read: &'w mut Read,
    writer: &'w Writer,
    group: Arc<FeedGroup>,
    lists: &'w SmallLists,
    merge: Merge,
    /// The subscription, and when it began.
    source: Option<(Subscription, Instant)>,
    /// When the source began to fail. Reset by an event, or by a watch that stays open.
    outage: Option<Instant>,
    catch_up: CatchUp,
    deadline: Option<Instant>,
    next_tick: Instant,
    /// Once true, events built from a list are synthetic: they result from a namespace change or a lost binding.
    is_past_initial_events: bool,
}

impl<'w> Driver<'w> {
    pub fn new(
        replicas: &'w Replicas,
        read: &'w mut Read,
        writer: &'w Writer,
        deadline: Option<Instant>,
    ) -> Self {
        Self {
            merge: Merge { view: read.view.clone(), source: 0 },
            group: replicas.feeds.group(read.topic()),
            lists: &replicas.small_lists,
            read,
            writer,
            source: None,
            outage: None,
            catch_up: CatchUp::Untried,
            deadline,
            next_tick: Instant::now() + TICK,
            is_past_initial_events: false,
        }
    }

    /// Rare steps are boxed, so that an idle watch keeps no memory for their futures.
    pub async fn run(&mut self, opening: MergedStart) -> Result<(), Stop> {
        match opening {
            MergedStart::Listed(list) => Box::pin(self.send_initial_events(*list)).await?,
            MergedStart::Resumed(merge, events) => {
                (self.merge, self.source) = (merge, Some((events, Instant::now())))
            }
        }
        self.is_past_initial_events = true;
        while self.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            match self.step().await {
                Err(Stop::Source(error)) => self.back_off(error).await?,
                outcome => outcome?,
            }
        }
        self.send_bookmark(false).await
    }

    /// Handles a pending namespace change, or else waits for the next source events or timer.
    async fn step(&mut self) -> Result<(), Stop> {
        let namespaces = self.read.namespaces()?;
        if !self.read.is_bound()? {
            // Send DELETED events first. A relist would get 404 and leave the objects in the client's cache.
            return match Box::pin(self.delete_all()).await {
                Err(Stop::Stalled) => Err(Stop::Stalled),
                _ => Err(Stop::unbound()),
            };
        }
        if !matches!(self.catch_up, CatchUp::Until(_))
            && let Some(batch) = self.merge.observe(namespaces)
        {
            return Box::pin(self.send_change(batch)).await;
        }
        let Some((events, opened)) = &mut self.source else {
            let events = match self.catch_up {
                CatchUp::Until(_) => Box::pin(self.group.subscribe_briefly(self.merge.source)).await?,
                _ => Some(Box::pin(self.group.subscribe(self.merge.source)).await?),
            };
            self.source = events.map(|events| (events, Instant::now()));
            return Ok(());
        };
        let next = tokio::select! {
            biased;
            () = self.read.changed() => return Ok(()),
            () = until(self.deadline) => return Ok(()),
            // Some servers advance bookmarks only after a list. List regularly, to stay ahead of compaction.
            () = sleep_until(self.next_tick) => {
                self.next_tick = Instant::now() + TICK;
                self.outage = self.outage.filter(|_| opened.elapsed() < TICK);
                if self.read.origin.should_advance_bookmark(&self.read.resource.version) {
                    tokio::spawn(self.read.source_revision());
                }
                return Ok(());
            }
            next = events.next() => next,
        };
        let lasted = opened.elapsed();
        events.columns().inspect(|columns| self.read.events.learn_columns(columns));
        let ended = match next {
            Ok(Some(changes)) => match self.relay(&changes).await {
                Ok(()) => return Ok(()),
                failed => failed,
            },
            Ok(None) => Ok(()),
            Err(error) => Err(error.into()),
        };
        self.source = None;
        if ended.is_ok() || lasted > TICK {
            self.outage = None;
        }
        if ended.is_ok() && matches!(self.catch_up, CatchUp::Until(_)) {
            self.catch_up = CatchUp::Tried;
        }
        ended
    }

    async fn back_off(&mut self, error: Error) -> Result<(), Stop> {
        let lasted = self.outage.get_or_insert_with(Instant::now).elapsed();
        match &error {
            Error::Malformed(malformed) if *malformed != Malformed::Truncated => Err(Stop::Source(error)),
            _ if error.code() == Some(404) => {
                Err(Stop::relist("the replica's source no longer serves the type"))
            }
            _ if lasted > OUTAGE_TOLERANCE || matches!(error.code(), Some(400 | 403 | 410 | 422)) => {
                Err(Stop::Error(self.read.status(error)))
            }
            _ => {
                sleep(lasted.clamp(Duration::from_millis(50), Duration::from_secs(2))).await;
                Ok(())
            }
        }
    }

    async fn relay(&mut self, changes: &[Arc<Change>]) -> Result<(), Stop> {
        let mut out = Vec::new();
        let outcome = changes.iter().try_for_each(|change| self.translate(change, &mut out));
        // Send even after a failure, since the cursor has already advanced past the earlier events.
        self.writer.send(out).await?;
        if matches!(self.catch_up, CatchUp::Until(revision) if self.merge.source >= revision) {
            self.catch_up = CatchUp::Tried;
        }
        outcome
    }

    fn translate(&mut self, change: &Change, out: &mut Vec<u8>) -> Result<(), Stop> {
        self.outage = None;
        let (cursor, namespace) = (self.merge.advance(change.revision), change.namespace.as_deref());
        if change.kind == EventType::Bookmark {
            self.write_bookmark(false, out);
            return Ok(());
        }
        check_scope(namespace, &self.merge.view.scope)?;
        if !self.read.asks_for(change) {
            return Ok(());
        }
        if !self.merge.view.shows(namespace) {
            METRICS.hidden.inc();
            return Ok(());
        }
        // While catching up, the view is outdated. An event in a namespace that has since been removed must
        // not be shown, and skipping it would leave the client's cache wrong, so the client has to relist.
        if matches!(self.catch_up, CatchUp::Until(_))
            && !self.merge.view.with(self.read.namespaces()?).shows(namespace)
        {
            return Err(Stop::relist("a namespace was removed, and the source has compacted that moment"));
        }
        let item = Item::parse(&change.item, self.read.events.is_table())?;
        Ok(self.read.write_event(change.kind, &item, &cursor.to_string(), false, out)?)
    }

    async fn send_initial_events(&mut self, list: Reader<ListSplitter>) -> Result<(), Stop> {
        let watch_list = self.read.options.start == Start::WatchList;
        let mut batch = Batch::initial(self.read.view.clone(), watch_list);
        let revision = self.send_list(&mut batch, list).await?;
        self.read.source_exists()?;
        self.finish(batch, revision, watch_list).await
    }

    /// Sends DELETED for every object that the client has, if the source can still list them at its revision.
    async fn delete_all(&mut self) -> Result<(), Stop> {
        let (mut batch, revision) = (self.merge.delete_all(), self.merge.source);
        let list =
            self.read.list_shared(self.lists, self.read.resource.namespace.as_deref(), revision).await?;
        self.send_list(&mut batch, list).await?;
        self.send_last(batch.finish(revision).1).await
    }

    async fn send_change(&mut self, mut batch: Batch<Bytes>) -> Result<(), Stop> {
        let revision = self.merge.source;
        let changed = batch.namespaces();
        let lists = if changed.len() > MAX_SEPARATE_LISTS {
            vec![None]
        } else {
            changed.into_iter().map(Some).collect()
        };
        let listed = async {
            for namespace in lists {
                let list = self.read.list_shared(self.lists, namespace.as_deref(), revision).await?;
                if self.send_list(&mut batch, list).await? != revision {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let exact = match listed.await {
            Err(Stop::Source(error)) if matches!(error.code(), Some(400 | 422)) => Ok(false),
            exact => exact,
        };
        if let Ok(exact) = exact {
            self.read.origin.history.set_degraded(!exact);
        }
        match exact {
            Ok(true) => {
                (self.catch_up, self.outage) = (CatchUp::Untried, None);
                self.finish(batch, revision, false).await
            }
            Ok(false) => {
                Err(Stop::relist("a namespace changed, and the source cannot list at a past revision"))
            }
            Err(Stop::Source(_)) if batch.has_sent_events() => {
                Err(Stop::relist("the source failed while a namespace change was sent"))
            }
            Err(Stop::Source(error)) if error.code() == Some(410) && self.catch_up == CatchUp::Untried => {
                self.catch_up = CatchUp::Until(self.read.source_revision().await?);
                self.source = None;
                Ok(())
            }
            Err(stop) => Err(stop),
        }
    }

    /// Streams a list through a batch, and returns the list's revision.
    async fn send_list(
        &mut self,
        batch: &mut Batch<Bytes>,
        mut list: Reader<ListSplitter>,
    ) -> Result<u64, Stop> {
        let mut meta = None;
        while let Some(parts) = list.next().await? {
            let mut out = Vec::new();
            for part in parts {
                match part {
                    ListPart::Field(key, raw) => self.read.learn_list_field(&key, &raw, &mut meta)?,
                    ListPart::Item { raw, .. } => {
                        let item = Item::parse(&raw, self.read.events.is_table())?;
                        let namespace = namespace_of(&item, &self.merge.view.scope)?;
                        if !self.is_past_initial_events && !self.read.view.shows(namespace.as_deref()) {
                            METRICS.hidden.inc();
                        }
                        if let Some(emit) = batch.push(namespace.as_deref(), item.revision()?, raw.clone()) {
                            self.write_listed(emit, &mut out)?;
                        }
                    }
                    _ => {}
                }
            }
            self.writer.send(out).await?;
        }
        Ok(ListMeta::complete_revision(meta)?)
    }

    async fn finish(&mut self, batch: Batch<Bytes>, revision: u64, watch_list: bool) -> Result<(), Stop> {
        let (merge, last) = batch.finish(revision);
        self.merge = merge;
        // If there is no event to carry the new cursor, send a bookmark.
        let needs_bookmark = watch_list || last.is_none();
        self.send_last(last).await?;
        if needs_bookmark { self.send_bookmark(watch_list).await } else { Ok(()) }
    }

    async fn send_last(&mut self, last: Option<BatchEvent<Bytes>>) -> Result<(), Stop> {
        let mut out = Vec::new();
        last.map(|last| self.write_listed(last, &mut out)).transpose()?;
        Ok(self.writer.send(out).await?)
    }

    async fn send_bookmark(&mut self, ends_initial_events: bool) -> Result<(), Stop> {
        let mut out = Vec::new();
        self.write_bookmark(ends_initial_events, &mut out);
        Ok(self.writer.send(out).await?)
    }

    fn write_bookmark(&mut self, ends_initial_events: bool, out: &mut Vec<u8>) {
        if self.read.options.bookmarks {
            self.read.events.bookmark(&self.merge.cursor().to_string(), ends_initial_events, out);
        }
    }

    /// Writes an event for a listed object. DELETED means that the object is now hidden, so its data is left out.
    fn write_listed(
        &mut self,
        BatchEvent { kind, item, cursor }: BatchEvent<Bytes>,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        if self.is_past_initial_events {
            METRICS.synthetic.of(kind.as_str()).inc();
        }
        let item = Item::parse(&item, self.read.events.is_table())?;
        self.read.write_event(kind, &item, &cursor.to_string(), kind == EventType::Deleted, out)
    }
}
