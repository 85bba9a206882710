//! Tracks kcp's Shard objects, and finds the shard of a logical cluster. The proxy dials only the hosts in
//! those objects and in the config.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{Uri, uri::Authority};
use serde_json::Value;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{Backend, Index, LOGICAL_CLUSTERS};
use crate::{
    api::names::{is_dns_subdomain, is_same_host},
    cache::Cache,
    log::warn_once,
    sync::lock,
    upstream::{Error, reflector::Resync},
};

const SHARDS: &str = "/clusters/root/apis/core.kcp.io/v1alpha1/shards";
const MAX_LOCATIONS: u64 = 100_000;
const MAX_SHARDS: usize = 1_000;
const CONCURRENT_LOOKUPS: usize = 64;
const LOOKUP_QUEUE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a list of Shards, or a failed lookup, is cached. So requests for unknown names list Shards at
/// most this often.
const RELIST_INTERVAL: Duration = Duration::from_secs(1);
/// The age at which the list of Shards is refreshed in the background. The old list is used meanwhile.
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
const WILDCARD_PROBE_TTL: Duration = Duration::from_secs(60);

pub struct Shard {
    pub name: String,
    pub base_url: String,
    /// The start of the URL in the Workspace objects of this shard's workspaces.
    pub external_url: String,
    pub(super) base: Arc<Backend>,
    /// The start of the endpoint URLs that this shard publishes, as it is stored, so with any final slash.
    pub virtual_workspace_url: String,
    pub virtual_workspaces: Arc<Backend>,
    pub index: Arc<Index>,
    /// Limits concurrent lookups. Each shard has its own limit, so that an unresponsive shard delays no
    /// lookup on another.
    lookups: Semaphore,
}

impl Shard {
    pub(super) async fn look_up(&self, target: &str) -> Result<Value, Error> {
        let permit = timeout(LOOKUP_QUEUE_TIMEOUT, self.lookups.acquire()).await;
        let _permit = permit.map_err(|_| Error::Broken("earlier lookups have had no answer".into()))?;
        self.index.client.get_object(target).await
    }

    /// If this shard published `url`, returns its path from `/services/` on.
    pub fn path_of<'a>(&self, url: &'a str) -> Option<&'a str> {
        let path = url.strip_prefix(self.virtual_workspace_url.trim_end_matches('/'));
        path.filter(|path| path.starts_with("/services/"))
    }
}

pub struct Shards {
    kcp: Arc<Backend>,
    /// The server and identity of `upstream.shards`.
    admin: Option<Arc<Backend>>,
    /// The index to use if `upstream` is a single shard and the proxy may list across its logical clusters.
    upstream_index: Arc<Index>,
    may_list_wildcard: Cache<(), bool>,
    resync: Resync,
    /// Whether `upstream.shards.route` is set, so that requests are routed by these lookups.
    routes: bool,
    known: Mutex<Option<ShardList>>,
    /// When the last list began, and how it ended.
    listing: Cache<(), (Instant, Result<(), Error>)>,
    /// The results of asking the shards for a logical cluster, by its name.
    locations: Cache<String, Result<Option<Arc<Shard>>, Error>>,
}

struct ShardList {
    shards: Arc<[Arc<Shard>]>,
    refreshed_at: Instant,
}

impl Shards {
    pub(super) fn new(
        kcp: Arc<Backend>,
        admin: Option<Arc<Backend>>,
        resync: Resync,
        routes: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            upstream_index: Index::new(kcp.name(), kcp.own.clone(), resync.clone()),
            may_list_wildcard: Cache::new(1),
            known: Mutex::default(),
            listing: Cache::new(1),
            locations: Cache::new(MAX_LOCATIONS),
            kcp,
            admin,
            resync,
            routes,
        })
    }

    /// Returns the shards from the last list. Lists them first if there is none.
    pub async fn all(self: &Arc<Self>) -> Result<Arc<[Arc<Shard>]>, Error> {
        match self.last_listed() {
            Some(shards) => Ok(shards),
            None => self.relist().await,
        }
    }

    fn last_listed(self: &Arc<Self>) -> Option<Arc<[Arc<Shard>]>> {
        let mut known = lock(&self.known);
        let known = known.as_mut()?;
        if known.refreshed_at.elapsed() > REFRESH_INTERVAL {
            known.refreshed_at = Instant::now();
            let shards = self.clone();
            tokio::spawn(async move { shards.relist().await });
        }
        Some(known.shards.clone())
    }

    /// Returns the first shard that matches. If none does, lists the shards again, since it may be new.
    pub async fn find(
        self: &Arc<Self>,
        matches: impl Fn(&Shard) -> bool,
    ) -> Result<Option<Arc<Shard>>, Error> {
        let search = |shards: Arc<[Arc<Shard>]>| shards.iter().find(|shard| matches(shard)).cloned();
        match search(self.all().await?) {
            None => Ok(search(self.relist().await?)),
            found => Ok(found),
        }
    }

    /// Returns the shards from a list that began after this call. Only one list runs at a time.
    pub async fn current(&self) -> Result<Arc<[Arc<Shard>]>, Error> {
        let asked = Instant::now();
        loop {
            let is_new = |(began, _): &(Instant, _)| *began >= asked;
            let listing = self.listing.get_or_reload((), is_new, || self.timed_list()).await;
            if is_new(&listing) {
                return listing.1.map(|()| self.known_shards());
            }
        }
    }

    /// The number of logical clusters on each shard that the proxy may index.
    pub async fn cluster_counts(self: &Arc<Self>) -> Result<Vec<(String, usize)>, Error> {
        let all = self.all().await?;
        if self.admin.is_some() {
            return Ok(all.iter().map(|shard| (shard.name.clone(), shard.index.cluster_count())).collect());
        }
        // Only a single shard lets the proxy list across its logical clusters.
        let shard = all.iter().find(|shard| all.len() == 1 || shard.base_url == self.kcp.own.server());
        let name = shard.map_or(&self.upstream_index.name, |shard| &shard.name);
        Ok(Vec::from_iter(
            self.upstream_is_indexed().await.then(|| (name.clone(), self.upstream_index.cluster_count())),
        ))
    }

    /// Whether `host` is upstream's, or in one of a Shard's URLs.
    pub async fn has_host(self: &Arc<Self>, host: &Authority) -> Result<bool, Error> {
        let is_at = |url: &str| {
            url.parse::<Uri>().is_ok_and(|url| url.authority().is_some_and(|it| is_same_host(it, host)))
        };
        let names = |shard: &Shard| {
            [&shard.base_url, &shard.external_url, &shard.virtual_workspace_url]
                .into_iter()
                .any(|url| is_at(url))
        };
        Ok(is_at(self.kcp.own.server()) || self.all().await?.iter().any(|shard| names(shard)))
    }

    /// If `url` points at the configured upstream, returns its path from `/services/` on.
    pub fn upstream_path_of<'a>(&self, url: &'a str) -> Option<&'a str> {
        url.strip_prefix(self.kcp.own.server()).filter(|path| path.starts_with("/services/"))
    }

    /// Returns the shard that has the logical cluster. Asks the shards if no index has seen it.
    pub async fn shard_of(self: &Arc<Self>, cluster: &str) -> Result<Option<Arc<Shard>>, Error> {
        let known = self.all().await?;
        if let Some(shard) = self.cached_shard_of(cluster) {
            return Ok(Some(shard));
        }
        let load = || async {
            let mut found = self.probe_shards(&known, cluster).await;
            if !matches!(found, Ok(Some(_)))
                && let Ok(mut shards) = self.relist().await.map(|shards| shards.to_vec())
            {
                shards.retain(|shard| !known.iter().any(|asked| Arc::ptr_eq(asked, shard)));
                found = self
                    .probe_shards(&shards, cluster)
                    .await
                    .and_then(|new| new.map_or(found, |new| Ok(Some(new))));
            }
            let lifetime =
                if matches!(found, Ok(Some(_))) && !self.routes { REFRESH_INTERVAL } else { RELIST_INTERVAL };
            (found, lifetime)
        };
        self.locations.get_or_load(cluster.to_owned(), load).await
    }

    /// Like `shard_of`, but consults only the indexes, and waits for no request.
    pub(super) fn cached_shard_of(self: &Arc<Self>, cluster: &str) -> Option<Arc<Shard>> {
        self.last_listed()?.iter().find(|shard| shard.index.has_cluster(cluster)).cloned()
    }

    /// Gets the LogicalCluster from all `shards` at once, and returns the shard that has it. Listing another
    /// type would not tell, since the wrong shard can return an empty list with 200.
    async fn probe_shards(&self, shards: &[Arc<Shard>], cluster: &str) -> Result<Option<Arc<Shard>>, Error> {
        let target = &self.kcp.url(cluster, &format!("{LOGICAL_CLUSTERS}/cluster"));
        let mut responses = FuturesUnordered::new();
        for shard in shards {
            responses.push(async move { (shard, shard.look_up(target).await) });
        }
        let mut failure = None;
        while let Some((shard, response)) = responses.next().await {
            match response {
                Ok(_) => return Ok(Some(shard.clone())),
                Err(error) if matches!(error.code(), Some(403 | 404)) => {}
                Err(error) => failure = Some(Error::Broken(format!("shard {}: {error}", shard.name))),
            }
        }
        failure.map_or(Ok(None), Err)
    }

    /// Returns the index that covers the logical cluster, or `None` if the cluster needs watches of its own.
    pub(super) async fn index_for(self: &Arc<Self>, cluster: &str) -> Result<Option<Arc<Index>>, Error> {
        if self.admin.is_none() {
            return Ok(self.upstream_is_indexed().await.then(|| self.upstream_index.clone()));
        }
        let not_found =
            || Error::Broken("no shard has it, or upstream.shards is not in system:masters".into());
        let shard = self
            .shard_of(cluster)
            .await
            .map_err(|error| Error::Broken(format!("with upstream.shards: {error}")))?;
        Ok(Some(shard.ok_or_else(not_found)?.index.clone()))
    }

    pub async fn upstream_is_indexed(&self) -> bool {
        let load = || async {
            match self.upstream_index.probe().await {
                Ok(()) => (true, WILDCARD_PROBE_TTL),
                Err(error) if error.code() == Some(403) => (false, WILDCARD_PROBE_TTL),
                Err(_) => (false, RELIST_INTERVAL),
            }
        };
        self.may_list_wildcard.get_or_load((), load).await
    }

    async fn relist(&self) -> Result<Arc<[Arc<Shard>]>, Error> {
        self.listing.get_or_load((), || self.timed_list()).await.1?;
        Ok(self.known_shards())
    }

    async fn timed_list(&self) -> ((Instant, Result<(), Error>), Duration) {
        ((Instant::now(), self.list().await), RELIST_INTERVAL)
    }

    fn known_shards(&self) -> Arc<[Arc<Shard>]> {
        lock(&self.known).as_ref().map(|known| known.shards.clone()).unwrap_or_default()
    }

    async fn list(&self) -> Result<(), Error> {
        let list: Value = self.admin.as_ref().unwrap_or(&self.kcp).own.get_json(SHARDS).await?;
        let (known, mut shards) = (self.known_shards(), Vec::new());
        for object in list["items"].as_array().into_iter().flatten().take(MAX_SHARDS) {
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            match self.shard(name, &object["spec"], &known) {
                Ok(shard) => shards.push(shard),
                Err(error) => warn_once(&format!("shard {name:?} cannot be used: {error:#}")),
            }
        }
        *lock(&self.known) = Some(ShardList { shards: shards.into(), refreshed_at: Instant::now() });
        Ok(())
    }

    /// Builds a `Shard` from its spec. If a known shard has the same name and URLs, that one is returned, so
    /// that it keeps its connections and watches.
    fn shard(&self, name: &str, spec: &Value, known: &[Arc<Shard>]) -> anyhow::Result<Arc<Shard>> {
        anyhow::ensure!(is_dns_subdomain(name), "its name is not a DNS name");
        let url = |key: &str| Some(spec[key].as_str()?.trim_end_matches('/')).filter(|url| !url.is_empty());
        let base_url = url("baseURL").context("it has no baseURL")?;
        let virtual_workspace_url =
            url("virtualWorkspaceURL").and(spec["virtualWorkspaceURL"].as_str()).unwrap_or(base_url);
        let external_url = url("externalURL").unwrap_or(base_url);
        let is_same = |shard: &&Arc<Shard>| {
            shard.name == name
                && shard.base_url == base_url
                && shard.external_url == external_url
                && shard.virtual_workspace_url == virtual_workspace_url
        };
        if let Some(same) = known.iter().find(is_same) {
            return Ok(same.clone());
        }
        let index =
            Index::new(name, self.admin.as_ref().unwrap_or(&self.kcp).at(base_url)?.own, self.resync.clone());
        if self.routes {
            index.reflector(&index.logical_clusters, LOGICAL_CLUSTERS);
        }
        Ok(Arc::new(Shard {
            name: name.to_owned(),
            base_url: base_url.to_owned(),
            external_url: external_url.to_owned(),
            base: Arc::new(self.kcp.at(base_url)?),
            virtual_workspace_url: virtual_workspace_url.to_owned(),
            virtual_workspaces: Arc::new(self.kcp.at(virtual_workspace_url.trim_end_matches('/'))?),
            index,
            lookups: Semaphore::new(CONCURRENT_LOOKUPS),
        }))
    }
}
