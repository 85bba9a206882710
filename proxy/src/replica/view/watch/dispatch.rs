//! Hands each event of a shared watch to the consumers that it concerns, so that with `consumerLabel` an event
//! costs the same however many other consumers watch.
//!
//! One dispatcher reads the feed for all watches of the same replicas. A watch joins once it has caught up with
//! it. If the watch falls behind, it is dropped, and reads the feed itself until it has caught up again.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use dashmap::DashMap;
use smallvec::SmallVec;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::state::{WatchState, hash};
use crate::{
    digest::{self, Digest},
    replica::{
        Replica,
        source::{Change, FeedGroup, SourceObject, Subscription},
        view::projection::Projection,
    },
    rewrite::EventType,
    sync::lock,
    upstream::Error,
};

/// The most reads of the feed whose events wait for one watch.
const QUEUE_LENGTH: usize = 4;
/// Stands for all consumers, among the hashes of their names.
const EVERYONE: u64 = 0;

/// The address of a feed group, which a dispatcher keeps alive, and a digest of the replicas.
type Key = (usize, Digest);
type Registry = DashMap<Key, Weak<Dispatcher>>;
/// The consumers to which an object shows.
type Audience = SmallVec<[u64; 2]>;

#[derive(Default)]
pub struct Dispatchers(Arc<Registry>);

struct Dispatcher {
    routes: Arc<Mutex<Routes>>,
    entry: (Arc<Registry>, Key),
    _group: Arc<FeedGroup>,
    _reading: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Routes {
    /// Every event up to this revision has been handed out.
    revision: u64,
    /// How the feed has ended, once it has.
    end: Option<Result<(), Error>>,
    /// The watches of each consumer.
    queues: HashMap<u64, Vec<mpsc::Sender<Vec<Change>>>>,
    /// Who holds each object, by a hash of its key. An event does not have the labels that its object had before.
    holders: HashMap<u64, Audience>,
}

/// One watch's place at a dispatcher.
pub struct Member {
    dispatcher: Arc<Dispatcher>,
    queue: mpsc::Receiver<Vec<Change>>,
    joined_at: u64,
}

impl Dispatchers {
    /// `None` if the watch has yet to catch up. If no dispatcher is running, a new one takes the `subscription`.
    pub fn join(
        &self,
        group: &Arc<FeedGroup>,
        projection: &Projection,
        state: &WatchState,
        subscription: &mut Option<Subscription>,
    ) -> Option<Member> {
        let replicas = &projection.replicas;
        let key = (Arc::as_ptr(group) as usize, digest::of(replicas.iter().map(|replica| replica.view_key)));
        let running = self.0.get(&key).and_then(|dispatcher| dispatcher.upgrade());
        let running = running.filter(|dispatcher| lock(&dispatcher.routes).end.is_none());
        let is_in_reach = |routes: &Routes| routes.end.is_none() && routes.revision <= state.source;
        if !running.as_ref().map_or(subscription.is_some(), |it| is_in_reach(&lock(&it.routes))) {
            return None;
        }
        let held: Vec<_> =
            state.objects.all().map(|it| (hash(it.namespace(), it.name()), audience(replicas, it))).collect();
        let new = || Arc::new(Mutex::new(Routes { revision: state.source, ..Routes::default() }));
        let routes = running.as_ref().map_or_else(new, |dispatcher| dispatcher.routes.clone());
        let (sender, queue) = mpsc::channel(QUEUE_LENGTH);
        Some(lock(&routes)).filter(|routes| is_in_reach(routes))?.add(&projection.cluster, sender, held);
        let dispatcher = match running {
            Some(dispatcher) => dispatcher,
            None => {
                let reading = tokio::spawn(read(subscription.take()?, routes.clone(), replicas.clone()));
                let (entry, _reading) = ((self.0.clone(), key), AbortOnDropHandle::new(reading));
                let dispatcher = Arc::new(Dispatcher { routes, entry, _group: group.clone(), _reading });
                self.0.insert(key, Arc::downgrade(&dispatcher));
                dispatcher
            }
        };
        Some(Member { dispatcher, queue, joined_at: state.source })
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.entry.0.remove_if(&self.entry.1, |_, dispatcher| dispatcher.strong_count() == 0);
    }
}

impl Member {
    /// Returns the next events, or `None` if the watch has to subscribe to the feed. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Vec<Change>>, Error> {
        if let Some(mut changes) = self.queue.recv().await {
            changes.retain(|change| change.revision > self.joined_at || change.kind == EventType::Bookmark);
            return Ok(Some(changes));
        }
        let routes = lock(&self.dispatcher.routes);
        match &routes.end {
            // This watch is past the revision that has expired.
            Some(Err(error)) if error.code() == Some(410) && self.joined_at > routes.revision => Ok(None),
            Some(Err(error)) => Err(error.clone()),
            _ => Ok(None),
        }
    }
}

async fn read(mut subscription: Subscription, routes: Arc<Mutex<Routes>>, replicas: Vec<Arc<Replica>>) {
    let end = loop {
        match subscription.next().await {
            Ok(Some(changes)) => lock(&routes).hand_out(changes, &replicas),
            end => break end.map(drop),
        }
        tokio::task::yield_now().await;
    };
    let mut routes = lock(&routes);
    // With this, all watches resume from one revision, and share one feed again.
    let bookmark = Change { kind: EventType::Bookmark, revision: routes.revision, object: None };
    routes.hand_out(vec![bookmark], &replicas);
    routes.end = Some(end);
    routes.queues.clear();
}

impl Routes {
    fn add(&mut self, cluster: &str, queue: mpsc::Sender<Vec<Change>>, held: Vec<(u64, Audience)>) {
        let queues = self.queues.entry(digest::short([cluster])).or_default();
        queues.retain(|queue| !queue.is_closed());
        queues.push(queue);
        for (key, audience) in held {
            // Another watch may stand at an earlier revision, at which the object had other labels.
            let holders = self.holders.entry(key).or_default();
            audience.into_iter().for_each(|it| holders.extend((!holders.contains(&it)).then_some(it)));
        }
    }

    fn hand_out(&mut self, changes: Vec<Change>, replicas: &[Arc<Replica>]) {
        let mut by_consumer = HashMap::<u64, Vec<Change>>::new();
        for change in changes {
            self.revision = self.revision.max(change.revision);
            let mut concerned = self.update_holders(&change, replicas);
            if concerned.contains(&EVERYONE) {
                concerned = self.queues.keys().copied().collect();
            }
            concerned.sort_unstable();
            concerned.dedup();
            concerned.into_iter().for_each(|it| by_consumer.entry(it).or_default().push(change.clone()));
        }
        for (consumer, changes) in by_consumer {
            let Some(queues) = self.queues.get_mut(&consumer) else { continue };
            queues.retain(|queue| queue.try_send(changes.clone()).is_ok());
            queues.is_empty().then(|| self.queues.remove(&consumer));
        }
    }

    /// Returns those who held the event's object before, and those who do now.
    fn update_holders(&mut self, change: &Change, replicas: &[Arc<Replica>]) -> Audience {
        let Some(object) = &change.object else { return [EVERYONE].into_iter().collect() };
        let key = hash(object.namespace(), object.name());
        let mut concerned = self.holders.remove(&key).unwrap_or_default();
        let now =
            if change.kind == EventType::Deleted { Audience::new() } else { audience(replicas, object) };
        concerned.extend_from_slice(&now);
        (!now.is_empty()).then(|| self.holders.insert(key, now));
        concerned
    }
}

fn audience(replicas: &[Arc<Replica>], object: &SourceObject) -> Audience {
    // Each watch then meets the fault itself.
    let Ok(labels) = object.labels() else { return [EVERYONE].into_iter().collect() };
    let selecting = replicas.iter().filter(|replica| replica.selects(|key| labels.get(key)));
    let consumer = |replica: &Arc<Replica>| match &replica.spec.consumer_label {
        Some(key) => labels.get(key).map(|cluster| digest::short([cluster])),
        None => Some(EVERYONE),
    };
    selecting.filter_map(consumer).collect()
}
