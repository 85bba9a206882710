//! The event loop of one open watch. `merge` decides what to send, and this module does the I/O.

mod batches;

use std::sync::Arc;

use batches::Object;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Outage, Stop, TICK, start::MergedStart};
use crate::{
    api::body::{Backlog, Pieces, Writer},
    metrics::METRICS,
    replica::{
        Replicas,
        merge::{Batch, Merge},
        present::{Versions, check_scope},
        read::Read,
        source::{Change, FeedGroup, SmallLists, Subscription},
    },
    sync::Seldom,
    upstream::Error,
};

/// Events are sent in parts of about this size, which is all that a client who stops reading is left with.
pub const PART_BYTES: usize = 16 << 10;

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
    backlog: Backlog,
    group: Arc<FeedGroup>,
    lists: &'w SmallLists,
    merge: Merge,
    /// The subscription, and when it began.
    source: Option<(Subscription, Instant)>,
    /// Reset by an event, or by a watch that stays open.
    outage: Option<Outage>,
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
        backlog: Backlog,
        deadline: Option<Instant>,
    ) -> Self {
        Self {
            merge: Merge { view: read.view.clone(), source: 0 },
            group: replicas.feeds.group(read.topic()),
            lists: &replicas.small_lists,
            read,
            writer,
            backlog,
            source: None,
            outage: None,
            catch_up: CatchUp::Untried,
            deadline,
            next_tick: Instant::now() + TICK,
            is_past_initial_events: false,
        }
    }

    /// Rare steps are boxed, so that an idle watch keeps no memory for their futures.
    pub async fn run(&mut self, opening: Box<MergedStart>) -> Result<(), Stop> {
        match *opening {
            MergedStart::Listed(list) => Box::pin(self.send_initial_events(list)).await?,
            MergedStart::Resumed(merge, events) => {
                (self.merge, self.source) = (merge, events.map(|events| (events, Instant::now())))
            }
        }
        self.is_past_initial_events = true;
        while self.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            match self.step().await {
                Err(Stop::Source(error)) => Box::pin(self.back_off(error)).await?,
                outcome => outcome?,
            }
        }
        Box::pin(self.send_bookmark(false)).await;
        Ok(())
    }

    /// Handles a pending namespace change. Otherwise relays the source's events, until the namespaces
    /// change or a tick is due.
    async fn step(&mut self) -> Result<(), Stop> {
        if let Some(batch) = self.observe_namespaces()? {
            return Box::pin(self.send_change(batch)).await;
        }
        if !self.read.is_bound()? {
            // Send DELETED events first. A relist would get 404 and leave the objects in the client's cache.
            drop(Box::pin(self.delete_all()).await);
            return Err(Stop::unbound());
        }
        if self.source.is_none() {
            // A client that has stopped reading starts no feed. The wait for it is not part of an outage.
            let paused = Instant::now();
            self.writer.ready().await;
            if let Some(outage) = &mut self.outage {
                outage.since += paused.elapsed();
            }
            let events = match self.catch_up {
                CatchUp::Until(_) => Box::pin(self.group.subscribe_briefly(self.merge.source)).await?,
                _ => Some(Box::pin(self.group.subscribe(self.merge.source)).await?),
            };
            self.source = events.map(|events| (events, Instant::now()));
            return Ok(());
        }
        let wake_at = self.deadline.map_or(self.next_tick, |deadline| deadline.min(self.next_tick));
        let mut woken = Seldom::new(Box::pin(timeout_at(wake_at, self.read.changed())));
        let catch_up = self.catch_up;
        while let Some((events, opened)) = &mut self.source
            && self.catch_up == catch_up
        {
            let (next, opened) = tokio::select! {
                biased;
                outcome = &mut woken => {
                    outcome.is_err().then(|| self.tick());
                    break;
                }
                next = events.next() => (next, *opened),
            };
            events.columns().inspect(|columns| self.read.events.learn_columns(columns));
            let ended = match (next, events.readers()) {
                (Ok(Some(changes)), readers) => match Box::pin(self.relay(changes, readers)).await {
                    Ok(()) => continue,
                    failed => failed,
                },
                (ended, _) => ended.map(drop).map_err(Stop::from),
            };
            self.source = None;
            if ended.is_ok() || opened.elapsed() > TICK {
                self.outage = None;
            }
            if ended.is_ok() && matches!(self.catch_up, CatchUp::Until(_)) {
                self.catch_up = CatchUp::Tried;
            }
            return ended;
        }
        Ok(())
    }

    fn tick(&mut self) {
        self.next_tick = Instant::now() + TICK;
        if self.source.as_ref().is_some_and(|(_, opened)| opened.elapsed() >= TICK) {
            self.outage = None;
        }
        // Some servers advance bookmarks only after a list. List regularly, to stay ahead of compaction.
        if self.read.origin.should_advance_bookmark(&self.read.resource.version) {
            tokio::spawn(self.read.source_revision());
        }
    }

    /// Returns the events that a change to the consumer's namespaces calls for, while it is still bound.
    fn observe_namespaces(&mut self) -> Result<Option<Box<Batch<Object>>>, Stop> {
        let namespaces = self.read.namespaces()?;
        let may_observe = self.read.is_bound()? && !matches!(self.catch_up, CatchUp::Until(_));
        Ok(may_observe.then(|| self.merge.observe(namespaces)).flatten().map(Box::new))
    }

    async fn back_off(&mut self, error: Error) -> Result<(), Stop> {
        sleep(self.outage.get_or_insert_with(Outage::begin).delay(self.read, self.merge.source, error)?)
            .await;
        Ok(())
    }

    /// `readers` share the memory of the feed and of these events.
    async fn relay(&mut self, changes: Vec<Change>, readers: usize) -> Result<(), Stop> {
        let shared = Backlog::OF_UPSTREAM_RESPONSE + changes.iter().map(Change::size).sum::<usize>();
        self.backlog.set(PART_BYTES + shared / readers);
        let mut changes = changes.iter();
        while changes.len() > 0 {
            self.writer.ready().await;
            let (mut out, mut outcome) = (Pieces::default(), Ok(()));
            while outcome.is_ok()
                && out.len() < PART_BYTES
                && let Some(change) = changes.next()
            {
                outcome = self.translate(change, &mut out);
            }
            // Send even after a failure, since the cursor has already advanced past the earlier events.
            self.writer.send(out).await;
            outcome?;
        }
        if matches!(self.catch_up, CatchUp::Until(revision) if self.merge.source >= revision) {
            self.catch_up = CatchUp::Tried;
        }
        Ok(())
    }

    fn translate(&mut self, change: &Change, out: &mut Pieces) -> Result<(), Stop> {
        self.outage = None;
        let cursor = self.merge.advance(change.revision);
        let Some(object) = &change.object else {
            self.write_bookmark(false, out);
            return Ok(());
        };
        let namespace = object.namespace();
        check_scope(namespace, &self.merge.view.scope)?;
        if !self.read.asks_for(object) {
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
        let version = self.read.event_version(object, cursor);
        self.read.write_event(change.kind, &object.template, &version, out);
        if self.read.versions == Versions::Writable {
            self.write_bookmark(false, out);
        }
        Ok(())
    }

    async fn send_bookmark(&mut self, ends_initial_events: bool) {
        let mut out = Pieces::default();
        self.write_bookmark(ends_initial_events, &mut out);
        self.writer.send(out).await;
    }

    fn write_bookmark(&mut self, ends_initial_events: bool, out: &mut Pieces) {
        if self.read.options.bookmarks {
            self.read.events.bookmark(&self.merge.cursor().to_string(), ends_initial_events, &mut out.buffer);
        }
    }
}
