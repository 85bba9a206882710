//! All Shares by provider, and which shards they are known for. A change to one Share leaves the others as they are.

use std::{
    collections::{HashMap, HashSet},
    hash::BuildHasher,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use dashmap::DashMap;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{
    context::Context,
    endpoint::{Endpoint, Gap},
    object::ShareObject,
    provider::{Provider, Share},
    reconcile::Reconciler,
};
use crate::metrics::METRICS;

/// Providers share this many signals, so that a change wakes few open watches and no signal has to be freed.
const SIGNALS: usize = 1_024;

pub struct Index {
    context: Arc<Context>,
    /// By logical cluster name.
    providers: DashMap<String, Entry>,
    signals: Box<[watch::Sender<()>]>,
    /// Also notified when an endpoint's gap changes.
    pub coverage: watch::Sender<Coverage>,
}

pub struct Coverage {
    pub endpoints: Vec<Arc<Endpoint>>,
    /// Set while there may be further endpoints.
    pub gap: Option<Gap>,
}

struct Entry {
    provider: Arc<Provider>,
    /// By the Share's UID.
    running: HashMap<String, Running>,
}

/// A Share with its task. Dropping it retires the Share.
struct Running {
    share: Arc<Share>,
    context: Arc<Context>,
    _task: AbortOnDropHandle<()>,
}

impl Index {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            providers: DashMap::new(),
            signals: (0..SIGNALS).map(|_| watch::Sender::new(())).collect(),
            coverage: watch::Sender::new(Coverage { endpoints: Vec::new(), gap: Some(Gap::Starting) }),
        }
    }

    pub fn provider(&self, cluster: &str) -> Option<Arc<Provider>> {
        self.providers.get(cluster).map(|entry| entry.provider.clone())
    }

    pub fn providers(&self) -> Vec<Arc<Provider>> {
        self.providers.iter().map(|entry| entry.provider.clone()).collect()
    }

    /// Notified when the Shares of this logical cluster or their verdicts change, and now and then for another's.
    pub fn signal(&self, cluster: &str) -> &watch::Sender<()> {
        &self.signals[self.providers.hasher().hash_one(cluster) as usize % SIGNALS]
    }

    /// Replaces a provider's Shares with those that its shard has now, from the oldest to the newest.
    pub fn update(&self, endpoint: &Arc<Endpoint>, cluster: &str, objects: Vec<Arc<ShareObject>>) {
        let is_here = |entry: &Entry| Arc::ptr_eq(&entry.provider.endpoint, endpoint);
        let changed = if objects.is_empty() {
            let removed = self.providers.remove_if(cluster, |_, entry| is_here(entry));
            removed.into_iter().flat_map(|(_, entry)| entry.running.into_keys()).collect()
        } else {
            let new = || Entry {
                provider: Arc::new(Provider::new(cluster, endpoint.clone())),
                running: HashMap::new(),
            };
            let mut entry = self.providers.entry(cluster.to_owned()).or_insert_with(new);
            // The workspace has moved to this shard.
            if !is_here(&entry) {
                *entry = new();
            }
            self.update_entry(&mut entry, objects)
        };
        if !changed.is_empty() {
            self.drop_unneeded_copies(cluster, &changed);
            self.signal(cluster).send_replace(());
        }
    }

    /// Returns the UIDs of the Shares that were added, deleted or changed in their spec.
    fn update_entry(
        &self,
        Entry { provider, running }: &mut Entry,
        objects: Vec<Arc<ShareObject>>,
    ) -> HashSet<String> {
        let (mut old, mut shares, mut changed) = (std::mem::take(running), Vec::new(), HashSet::new());
        // Retired last, so that a request that waits for an old generation finds the new one.
        let mut replaced = Vec::new();
        for (position, object) in objects.into_iter().enumerate() {
            let current = match old.remove(&object.uid) {
                Some(same) if same.share.object.load().generation == object.generation => {
                    let has_moved = same.share.position.swap(position, Relaxed) != position;
                    let is_newer =
                        same.share.object.swap(object.clone()).resource_version != object.resource_version;
                    (has_moved || is_newer).then(|| same.share.wake.notify_one());
                    same
                }
                previous => {
                    changed.insert(object.uid.clone());
                    let before = previous.as_ref().map(|it| &*it.share);
                    let share = Share::new(&provider.cluster, object, before, &self.context.settings);
                    share.position.store(position, Relaxed);

                    replaced.extend(previous);
                    self.start(provider, Arc::new(share))
                }
            };
            shares.push(current.share.clone());
            running.insert(current.share.id.uid.clone(), current);
        }
        provider.shares.store(Arc::new(shares));
        changed.extend(old.into_keys());
        changed
    }

    fn start(&self, provider: &Arc<Provider>, share: Arc<Share>) -> Running {
        let (context, signal) = (self.context.clone(), self.signal(&provider.cluster).clone());
        context.count.fetch_add(1, Relaxed);
        METRICS.shares_compiled.inc();
        let task =
            tokio::spawn(Reconciler::new(context.clone(), provider.clone(), share.clone(), signal).run());
        Running { share, context, _task: AbortOnDropHandle::new(task) }
    }

    /// A copy for Shares that add up stays only while it is being read, and its reader has not changed.
    fn drop_unneeded_copies(&self, cluster: &str, changed: &HashSet<String>) {
        let shares = self.provider(cluster).map(|provider| provider.shares.load_full()).unwrap_or_default();
        self.context.replicas.copies.retain_of_provider(cluster, |copy, is_being_read| {
            shares
                .iter()
                .filter_map(|share| share.replica.as_ref().ok())
                .any(|it| it.copy_key == copy.copy_key)
                || is_being_read
                    && copy.spec.share.as_ref().is_some_and(|reader| !changed.contains(&reader.uid))
        });
    }

    pub fn has_shares_at(&self, endpoint: &Arc<Endpoint>) -> bool {
        self.providers.iter().any(|entry| Arc::ptr_eq(&entry.provider.endpoint, endpoint))
    }

    /// Forgets the Shares of a shard that has none any more.
    pub fn remove_endpoint(&self, endpoint: &Arc<Endpoint>) {
        let of_endpoint =
            self.providers().into_iter().filter(|provider| Arc::ptr_eq(&provider.endpoint, endpoint));
        of_endpoint.for_each(|provider| self.update(endpoint, &provider.cluster, Vec::new()));
    }

    /// Any reason for which some shard's Shares are not known.
    pub fn gap(&self) -> Option<Gap> {
        let coverage = self.coverage.borrow();
        coverage.gap.clone().or_else(|| coverage.endpoints.iter().find_map(|endpoint| endpoint.gap()))
    }

    /// Returns once each shard has been listed, or has failed to be.
    pub async fn started(&self) {
        let is_starting = |gap: Option<Gap>| gap == Some(Gap::Starting);
        let has_started = |it: &Coverage| {
            !is_starting(it.gap.clone()) && !it.endpoints.iter().any(|it| is_starting(it.gap()))
        };
        drop(self.coverage.subscribe().wait_for(has_started).await);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.context.count.fetch_sub(1, Relaxed);
        self.share.checked.send_modify(|checked| checked.is_retired = true);
    }
}
