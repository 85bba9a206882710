//! The copies of replicas with `cache: true`: a source's selected objects in memory, for all consumers.
//!
//! A copy holds what one shared watch delivers. So another API version, and the rows of Tables, whose cells
//! only the server can compute, get a copy of their own while they are in use.

mod changes;
mod lease;
mod list;
mod memory;
mod objects;
mod providers;
mod selection;
mod state;
mod sync;
mod variant;
mod writes;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
pub use lease::Lease;
pub use memory::{Memory, Reservation};
use providers::{ProviderUsage, Providers};
use selection::Filter;
pub use selection::Selection;
use state::Shared;
pub use state::{Phase, Summary};
use sync::Syncer;
use tokio_util::task::AbortOnDropHandle;
use variant::Variant;
use writes::Scope;

use super::{
    Replica, ReplicaSet,
    options::Options,
    source::{Feeds, Sources},
};
use crate::{
    api::{
        accept::Format,
        names::{is_dns_label, is_rooted},
        request::Resource,
    },
    config::LiveLimits,
    digest::Digest,
    workspace::Freshness,
};

/// A copy that is not a replica's main one is dropped after one to two such periods without a read.
pub const IDLE_PERIOD: Duration = Duration::from_secs(600);

pub struct Copies {
    /// By `Replica::copy_key`.
    by_key: DashMap<Digest, Vec<Arc<SourceCopy>>, foldhash::fast::RandomState>,
    sources: Arc<Sources>,
    feeds: Feeds,
    memory: Arc<Memory>,
    providers: Providers,
}

struct SourceCopy {
    shared: Arc<Shared>,
    was_used: AtomicBool,
    /// Whether it holds whole objects of the preferred version. Such a copy is kept without any reads.
    is_main: AtomicBool,
    _syncing: AbortOnDropHandle<()>,
}

impl Copies {
    pub(super) fn new(sources: Arc<Sources>, feeds: Feeds, limits: LiveLimits) -> Self {
        Self {
            by_key: DashMap::default(),
            providers: Providers::default(),
            sources,
            feeds,
            memory: Arc::new(Memory::new(limits, |it| it.cache_megabytes)),
        }
    }

    /// Returns a copy that answers this read exactly, or `None` if the read has to go to the source.
    pub(super) async fn lease(
        &self,
        replica: &Arc<Replica>,
        resource: &Resource,
        options: &Options,
    ) -> Option<Lease> {
        let variant = Variant::for_read(replica, resource, options)?;
        let copy = match self.find(replica, &variant) {
            Some(copy) => copy,
            None => {
                let source = Box::pin(self.sources.info(replica, Freshness::Cached)).await.ok()?;
                source.served.version(&variant.version)?;
                self.start(replica, variant)
            }
        };
        copy.was_used.store(true, Relaxed);
        let (loaded, age) = copy.shared.readable().await?;
        let filter = Filter::new(resource, options, loaded.source.served.namespaced)?;
        Lease::new(loaded, age, filter, resource.verb, options)
    }

    /// Loads the replica's main copy ahead of the first read, once its source has the type.
    pub(super) async fn preload(&self, replica: &Arc<Replica>) {
        let Ok(source) = self.sources.info(replica, Freshness::Cached).await else { return };
        let preferred = source.served.versions[0].name.as_str();
        let namespaces =
            replica.reads.namespaces.as_ref().map_or(vec![None], |all| all.iter().map(Some).collect());
        for namespace in namespaces.into_iter().map(|name| name.map(Into::into)) {
            self.start(
                replica,
                Variant {
                    version: preferred.into(),
                    namespace,
                    format: Format::Object,
                    include_object: false,
                },
            );
        }
        for copy in self.of(replica) {
            let Variant { version, format, .. } = &copy.shared.variant;
            copy.is_main.store(version == preferred && *format == Format::Object, Relaxed);
        }
    }

    /// Makes the next read of the replica wait for a write of its type, if `workspace` may be its source.
    pub fn note_write(&self, replica: &Replica, workspace: Option<&str>, written: &Resource) {
        // kcp also takes a path that starts with a logical cluster name, which could lead anywhere.
        let workspace = workspace.filter(|it| is_rooted(it) || is_dns_label(it));
        let scope = Scope { namespace: written.namespace.clone(), name: written.name.clone() };
        self.of(replica).iter().for_each(|copy| copy.shared.note_write(workspace, &scope));
    }

    /// Has the replica's copies check their access, after a read of the source has failed.
    pub(super) fn note_failed_read(&self, replica: &Replica) {
        self.of(replica).iter().for_each(|copy| copy.shared.suspected.notify_one());
    }

    /// Like `note_write`, for the Shares of the provider with this logical cluster name.
    pub fn note_providers_write(&self, cluster: &str, written: &Resource) {
        let scope = Scope { namespace: written.namespace.clone(), name: written.name.clone() };
        let copies = self.providers.copies(cluster).into_iter();
        let of_type = copies.filter(|it| written.is(&it.replica.spec.group, &it.replica.spec.resource));
        of_type.for_each(|copy| copy.note_write(Some(cluster), &scope));
    }

    pub fn usage_of_provider(&self, cluster: &str) -> ProviderUsage {
        self.providers.usage(cluster)
    }

    /// Drops the copies of a provider's Shares that are not needed. `is_needed` is also told whether a copy is being read.
    pub fn retain_of_provider(&self, cluster: &str, is_needed: impl Fn(&Replica, bool) -> bool) {
        for copy in
            self.providers.copies(cluster).iter().filter(|copy| !is_needed(&copy.replica, copy.is_leased()))
        {
            self.by_key.remove(&copy.replica.copy_key);
        }
    }

    /// Drops the copies that none of these replicas needs, except those of Shares.
    pub fn retain(&self, replicas: &ReplicaSet) {
        let cached = replicas.all.iter().flat_map(Replica::and_combined).filter(|replica| replica.spec.cache);
        let wanted: HashSet<&Digest> = cached.map(|replica| &replica.copy_key).collect();
        let is_of_share = |copy: &Arc<SourceCopy>| copy.shared.replica.spec.share.is_some();
        self.by_key.retain(|key, copies| wanted.contains(key) || copies.iter().any(is_of_share));
        self.providers.forget_unused();
    }

    /// Drops the copies that nobody has used since the last call.
    pub fn drop_idle(&self) {
        for mut copies in self.by_key.iter_mut() {
            copies.retain(|it| {
                it.was_used.swap(false, Relaxed) || it.is_main.load(Relaxed) || it.shared.is_leased()
            });
        }
    }

    /// The state of the replica's copies together, which is that of the worst of its main ones.
    pub(super) fn summary(&self, replica: &Replica) -> Summary {
        let copies = self.of(replica);
        let has_main = copies.iter().any(|copy| copy.is_main.load(Relaxed));
        let (mut main, mut bytes) = (Vec::new(), 0);
        for copy in copies {
            let summary = copy.shared.summary();
            bytes += summary.bytes;
            main.extend((!has_main || copy.is_main.load(Relaxed)).then_some(summary));
        }
        let objects = main.iter().map(|summary| summary.objects).sum();
        let worst = main.into_iter().max_by_key(|summary| (summary.phase, summary.age));
        Summary { objects, bytes, ..worst.unwrap_or_default() }
    }

    fn of(&self, replica: &Replica) -> Vec<Arc<SourceCopy>> {
        self.by_key.get(&replica.copy_key).map(|copies| copies.clone()).unwrap_or_default()
    }

    fn find(&self, replica: &Replica, variant: &Variant<'_>) -> Option<Arc<SourceCopy>> {
        self.by_key.get(&replica.copy_key)?.iter().find(|copy| copy.shared.variant == *variant).cloned()
    }

    fn start(&self, replica: &Arc<Replica>, variant: Variant<'_>) -> Arc<SourceCopy> {
        let mut copies = self.by_key.entry(replica.copy_key).or_default();
        if let Some(copy) = copies.iter().find(|copy| copy.shared.variant == variant) {
            return copy.clone();
        }
        let shared = Arc::new(Shared::new(replica.clone(), variant.into_owned()));
        let memory = match &replica.spec.share {
            Some(share) => self.providers.add(&share.cluster, &shared, &self.memory),
            None => self.memory.clone(),
        };
        let (sources, feeds) = (self.sources.clone(), self.feeds.clone());
        let syncing = tokio::spawn(Syncer { shared: shared.clone(), sources, feeds, memory }.run());
        let _syncing = AbortOnDropHandle::new(syncing);
        let copy = Arc::new(SourceCopy { shared, was_used: true.into(), is_main: false.into(), _syncing });
        copies.push(copy.clone());
        copy
    }
}

impl Drop for SourceCopy {
    fn drop(&mut self) {
        self.shared.unload(Phase::Unavailable, "it is no longer needed".into());
    }
}
