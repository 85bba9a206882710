//! Shared watches: callers with the same source, selectors and format read one feed.
//!
//! A feed is one watch on the source, with a ring buffer of its latest events. If no buffer reaches back to a
//! caller's revision, the caller starts a new feed, and switches to an older feed once it has caught up.

mod pump;
mod ring;

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use dashmap::DashMap;
use pump::{Feed, Phase};
pub use ring::Change;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{CommonEdits, ListParams, Origin};
use crate::{
    api::{accept::Format, query::Query},
    rewrite::EventType,
    sync::lock,
    upstream::{Backoff, Error},
};

/// The most feeds of one topic that other readers may join, which keeps the search for a feed cheap.
const MAX_JOINABLE: usize = 32;
/// The longest pause after a failure, before any reader of the topic starts a new feed.
const MAX_BACKOFF: Duration = Duration::from_secs(4);

/// The parameters of a watch on a source. Watches with the same topic can share a feed.
pub struct Topic {
    origin: Origin,
    version: String,
    collection: String,
    query: Query,
    format: Format,
    edits: CommonEdits,
}

impl Topic {
    pub fn new(origin: Origin, params: ListParams<'_>, edits: CommonEdits) -> Self {
        let params = params.with("watch", true).with("allowWatchBookmarks", true);
        let version = params.resource.version.clone();
        Self {
            origin,
            version,
            collection: params.collection(),
            query: params.query(),
            format: params.format,
            edits,
        }
    }
}

/// A URL, a format, and whether bookkeeping is kept.
type Key = (String, Format, bool);
type Registry = DashMap<Key, Weak<FeedGroup>>;

#[derive(Clone, Default)]
pub struct Feeds(Arc<Registry>);

/// The feeds of one topic.
pub struct FeedGroup {
    topic: Arc<Topic>,
    /// Oldest first.
    feeds: Mutex<Vec<Weak<Feed>>>,
    entry: Option<(Arc<Registry>, Key)>,
    failure: Mutex<Option<Failure>>,
}

/// The last failure of a topic's feeds. All readers retry together, so the source gets one request.
struct Failure {
    error: Error,
    retry_at: Instant,
    backoff: Backoff,
}

pub struct Subscription {
    group: Arc<FeedGroup>,
    feed: Arc<Feed>,
    phase: watch::Receiver<Phase>,
    place: u64,
    /// The reader has received every event up to this revision, which may be ahead of the feed's.
    revision: u64,
    /// The value of `revision` when the reader joined this feed.
    joined_at: u64,
    /// False once there is no older feed to move to.
    may_move: bool,
}

impl Feeds {
    /// Finds or creates the topic's group. A topic that is read with a caller's credentials gets a private one.
    pub fn group(&self, mut topic: Topic) -> Arc<FeedGroup> {
        let new = |topic, entry| {
            Arc::new(FeedGroup {
                topic: Arc::new(topic),
                feeds: Mutex::default(),
                entry,
                failure: Mutex::default(),
            })
        };
        let Some(url) = topic.origin.shared_url(&format!("{}{}", topic.collection, topic.query)) else {
            return new(topic, None);
        };
        let key = (url, topic.format, topic.edits.keep_bookkeeping);
        let mut entry = self.0.entry(key.clone()).or_default();
        entry.upgrade().unwrap_or_else(|| {
            topic.origin.trace = None;
            let group = new(topic, Some((self.0.clone(), key)));
            *entry = Arc::downgrade(&group);
            group
        })
    }
}

impl FeedGroup {
    /// Subscribes to the events after `revision`. Returns once the source has accepted the watch.
    pub async fn subscribe(self: &Arc<Self>, revision: u64) -> Result<Subscription, Error> {
        loop {
            let needs_feed = oldest_with(&mut lock(&self.feeds), revision).is_none();
            if needs_feed {
                self.wait_after_failure().await?;
            }
            let (feed, place) = {
                let mut feeds = lock(&self.feeds);
                oldest_with(&mut feeds, revision).unwrap_or_else(|| {
                    let feed = Feed::start(self.topic.clone(), revision, false);
                    if feeds.len() < MAX_JOINABLE {
                        feeds.push(Arc::downgrade(&feed));
                    }
                    (feed, 0)
                })
            };
            if let Some(subscription) = self.attach(feed, place, revision, true).await? {
                return Ok(subscription);
            }
        }
    }

    /// Fails at once if the source has asked for a longer pause than a client should wait for.
    async fn wait_after_failure(&self) -> Result<(), Error> {
        let failure = lock(&self.failure).as_ref().map(|failure| (failure.retry_at, failure.error.clone()));
        match failure {
            Some((retry_at, error)) if retry_at > Instant::now() + MAX_BACKOFF => return Err(error),
            Some((retry_at, _)) => sleep_until(retry_at).await,
            None => {}
        }
        Ok(())
    }

    /// Each reader of a failed feed calls this, and only the first call counts.
    fn note_failure(&self, error: &Error) {
        let (mut failure, now) = (lock(&self.failure), Instant::now());
        if error.is_temporary() && failure.as_ref().is_none_or(|last| last.retry_at <= now) {
            let is_recent = |last: &Failure| last.retry_at.elapsed() < 4 * MAX_BACKOFF;
            let mut backoff =
                failure.take().filter(is_recent).map_or(Backoff::up_to(MAX_BACKOFF), |it| it.backoff);
            *failure = Some(Failure { retry_at: now + backoff.after(error), error: error.clone(), backoff });
        }
    }

    /// Starts a feed that is not shared, and that ends after one bookmark.
    pub async fn subscribe_briefly(self: &Arc<Self>, revision: u64) -> Result<Option<Subscription>, Error> {
        self.attach(Feed::start(self.topic.clone(), revision, true), 0, revision, false).await
    }

    /// Waits for the feed to open. `None` if it got a 410 for a revision that this reader is already past.
    async fn attach(
        self: &Arc<Self>,
        feed: Arc<Feed>,
        place: u64,
        revision: u64,
        may_move: bool,
    ) -> Result<Option<Subscription>, Error> {
        let phase = feed.shared.phase.subscribe();
        let mut subscription =
            Subscription { group: self.clone(), feed, phase, place, revision, joined_at: revision, may_move };
        let phase = subscription.phase.wait_for(|phase| !matches!(phase, Phase::Opening)).await;
        match phase.map(|phase| phase.clone()) {
            Ok(Phase::Refused(error)) => subscription.failure(error).map(|()| None),
            _ => Ok(Some(subscription)),
        }
    }
}

impl Drop for FeedGroup {
    fn drop(&mut self) {
        if let Some((registry, key)) = &self.entry {
            registry.remove_if(key, |_, group| group.strong_count() == 0);
        }
    }
}

impl Subscription {
    /// Returns the next events, or `None` if the reader has to subscribe again. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Vec<Change>>, Error> {
        loop {
            // Read the phase before the ring, so that the feed's last events are delivered before its end.
            let phase = self.phase.borrow_and_update().clone();
            let Some(mut changes) = self.read() else { return Ok(None) };
            if let Some(last) = changes.last().map(|change| change.revision) {
                changes
                    .retain(|change| change.revision > self.joined_at || change.kind == EventType::Bookmark);
                self.revision = self.revision.max(last);
                return Ok(Some(changes));
            }
            match phase {
                Phase::Ended(Ok(())) => return Ok(None),
                Phase::Ended(Err(error)) | Phase::Refused(error) => {
                    return self.failure(error).map(|()| None);
                }
                // Switch only when caught up, since a slow reader would fall behind the older feed again.
                _ if self.may_move && self.move_to_older_feed() => {}
                _ => drop(self.phase.changed().await),
            }
        }
    }

    /// Whether the source has ended the feed's watch, as opposed to the reader having fallen behind it.
    pub fn has_ended(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Ended(_))
    }

    /// The number of readers that share the feed's memory.
    pub fn readers(&self) -> usize {
        Arc::strong_count(&self.feed)
    }

    pub fn columns(&self) -> Option<&[u8]> {
        self.feed.shared.columns.get().map(AsRef::as_ref)
    }

    fn read(&mut self) -> Option<Vec<Change>> {
        let shared = &self.feed.shared;
        let mut ring = lock(&shared.ring);
        if !ring.has_room() {
            shared.room.notify_one();
        }
        ring.read(&mut self.place)
    }

    /// Returns the feed's error, unless it is a 410 for a revision that this reader is already past.
    fn failure(&self, error: Error) -> Result<(), Error> {
        self.group.note_failure(&error);
        let is_ahead = self.revision > lock(&self.feed.shared.ring).head();
        if is_ahead && error.code() == Some(410) { Ok(()) } else { Err(error) }
    }

    fn move_to_older_feed(&mut self) -> bool {
        let mut feeds = lock(&self.group.feeds);
        let found = oldest_with(&mut feeds, self.revision);
        self.may_move = feeds.first().is_none_or(|oldest| oldest.as_ptr() != Arc::as_ptr(&self.feed));
        let Some((feed, place)) = found.filter(|(feed, _)| !Arc::ptr_eq(feed, &self.feed)) else {
            return false;
        };
        (self.phase, self.place, self.feed) = (feed.shared.phase.subscribe(), place, feed);
        self.joined_at = self.revision;
        true
    }
}

/// Finds the oldest running feed that has every event after `revision`, and the offset of the first one.
fn oldest_with(feeds: &mut Vec<Weak<Feed>>, revision: u64) -> Option<(Arc<Feed>, u64)> {
    let is_running = |feed: Arc<Feed>| matches!(*feed.shared.phase.borrow(), Phase::Opening | Phase::Open);
    feeds.retain(|feed| feed.upgrade().is_some_and(is_running));
    feeds.iter().filter_map(Weak::upgrade).find_map(|feed| {
        let place = lock(&feed.shared.ring).offset_after(revision)?;
        Some((feed, place))
    })
}
