//! kcp's Shard objects: beside the config, the only source of hosts that the proxy dials.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{Backend, Index, LOGICAL_CLUSTERS};
use crate::{
    api::names::is_dns_subdomain,
    cache::Cache,
    log::warn_once,
    sync::lock,
    upstream::{Error, reflector::Resync},
};

const SHARDS: &str = "/clusters/root/apis/core.kcp.io/v1alpha1/shards";
const MAX_HOMES: u64 = 100_000;
const MAX_SHARDS: usize = 1_000;
const CONCURRENT_LOOKUPS: usize = 64;
const LOOKUP_WAIT: Duration = Duration::from_secs(5);
/// A name that is not known has Shards listed again, at most this often.
const RELIST: Duration = Duration::from_secs(1);
/// Older knowledge is used while it is renewed.
const RENEW: Duration = Duration::from_secs(30);
const WILDCARD_VERDICT: Duration = Duration::from_secs(60);

pub struct Shard {
    pub name: String,
    pub base_url: String,
    /// What workspaces on the shard give as their URL.
    pub external_url: String,
    pub(super) base: Arc<Backend>,
    /// What the shard's published endpoints start with.
    virtual_workspace_url: String,
    pub virtual_workspaces: Arc<Backend>,
    pub index: Arc<Index>,
    /// Its own, so that a silent shard holds up no lookup on another.
    lookups: Semaphore,
}

impl Shard {
    pub(super) async fn look_up(&self, target: &str) -> Result<Value, Error> {
        let turn = timeout(LOOKUP_WAIT, self.lookups.acquire()).await;
        let _turn = turn.map_err(|_| Error::Broken("earlier lookups have had no answer".into()))?;
        self.index.client.get_object(target).await
    }

    /// The rest of a URL that this shard has published, from `/services/` on.
    pub fn path_of<'a>(&self, url: &'a str) -> Option<&'a str> {
        url.strip_prefix(&self.virtual_workspace_url).filter(|path| path.starts_with("/services/"))
    }
}

pub struct Shards {
    kcp: Arc<Backend>,
    /// The server and identity of `upstream.shards`.
    admin: Option<Arc<Backend>>,
    /// For an upstream that is one shard, if the proxy may read its wildcard.
    upstream_index: Arc<Index>,
    wildcard_is_open: Cache<(), bool>,
    resync: Resync,
    /// Whether requests go by what is known here.
    routes: bool,
    known: Mutex<Option<Known>>,
    listing: Cache<(), Result<(), Error>>,
    /// By logical cluster name.
    homes: Cache<String, Result<Option<Arc<Shard>>, Error>>,
}

struct Known {
    shards: Arc<[Arc<Shard>]>,
    renewed: Instant,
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
            wildcard_is_open: Cache::new(1),
            known: Mutex::default(),
            listing: Cache::new(1),
            homes: Cache::new(MAX_HOMES),
            kcp,
            admin,
            resync,
            routes,
        })
    }

    /// The shards as last listed, by name.
    pub async fn all(self: &Arc<Self>) -> Result<Arc<[Arc<Shard>]>, Error> {
        match self.last_listed() {
            Some(shards) => Ok(shards),
            None => self.relist().await,
        }
    }

    fn last_listed(self: &Arc<Self>) -> Option<Arc<[Arc<Shard>]>> {
        let mut known = lock(&self.known);
        let known = known.as_mut()?;
        if known.renewed.elapsed() > RENEW {
            known.renewed = Instant::now();
            let shards = self.clone();
            tokio::spawn(async move { shards.relist().await });
        }
        Some(known.shards.clone())
    }

    pub async fn find(self: &Arc<Self>, is_it: impl Fn(&Shard) -> bool) -> Result<Option<Arc<Shard>>, Error> {
        let search = |shards: Arc<[Arc<Shard>]>| shards.iter().find(|shard| is_it(shard)).cloned();
        match search(self.all().await?) {
            None => Ok(search(self.relist().await?)),
            found => Ok(found),
        }
    }

    /// The rest of a URL on the configured upstream, from `/services/` on.
    pub fn upstream_path_of<'a>(&self, url: &'a str) -> Option<&'a str> {
        url.strip_prefix(self.kcp.own.server()).filter(|path| path.starts_with("/services/"))
    }

    /// The shard that has the logical cluster.
    pub async fn holding(self: &Arc<Self>, cluster: &str) -> Result<Option<Arc<Shard>>, Error> {
        let known = self.all().await?;
        if let Some(shard) = self.seen_holding(cluster) {
            return Ok(Some(shard));
        }
        let load = || async {
            let mut found = self.ask(&known, cluster).await;
            if !matches!(found, Ok(Some(_)))
                && let Ok(mut shards) = self.relist().await.map(|shards| shards.to_vec())
            {
                shards.retain(|shard| !known.iter().any(|asked| Arc::ptr_eq(asked, shard)));
                found =
                    self.ask(&shards, cluster).await.and_then(|new| new.map_or(found, |new| Ok(Some(new))));
            }
            let lifetime = if matches!(found, Ok(Some(_))) && !self.routes { RENEW } else { RELIST };
            (found, lifetime)
        };
        self.homes.get_or_load(cluster.to_owned(), load).await
    }

    /// The same, going by the indexes alone.
    pub(super) fn seen_holding(self: &Arc<Self>, cluster: &str) -> Option<Arc<Shard>> {
        self.last_listed()?.iter().find(|shard| shard.index.holds(cluster)).cloned()
    }

    /// Lists on the wrong shard can be an empty 200; only the LogicalCluster tells.
    async fn ask(&self, shards: &[Arc<Shard>], cluster: &str) -> Result<Option<Arc<Shard>>, Error> {
        let target = &self.kcp.url(cluster, &format!("{LOGICAL_CLUSTERS}/cluster"));
        let mut answers = FuturesUnordered::new();
        for shard in shards {
            answers.push(async move { (shard, shard.look_up(target).await) });
        }
        let mut failure = None;
        while let Some((shard, answer)) = answers.next().await {
            match answer {
                Ok(_) => return Ok(Some(shard.clone())),
                Err(error) if matches!(error.code(), Some(403 | 404)) => {}
                Err(error) => failure = Some(Error::Broken(format!("shard {}: {error}", shard.name))),
            }
        }
        failure.map_or(Ok(None), Err)
    }

    /// The index that covers the logical cluster, or `None` if it needs watches of its own.
    pub(super) async fn index_for(self: &Arc<Self>, cluster: &str) -> Result<Option<Arc<Index>>, Error> {
        if self.admin.is_none() {
            return Ok(self.upstream_is_indexed().await.then(|| self.upstream_index.clone()));
        }
        let nowhere = || Error::Broken("no shard has it, or upstream.shards is not in system:masters".into());
        let shard = self
            .holding(cluster)
            .await
            .map_err(|error| Error::Broken(format!("with upstream.shards: {error}")))?;
        Ok(Some(shard.ok_or_else(nowhere)?.index.clone()))
    }

    pub async fn upstream_is_indexed(&self) -> bool {
        let load = || async {
            match self.upstream_index.probe().await {
                Ok(()) => (true, WILDCARD_VERDICT),
                Err(error) if error.code() == Some(403) => (false, WILDCARD_VERDICT),
                Err(_) => (false, RELIST),
            }
        };
        self.wildcard_is_open.get_or_load((), load).await
    }

    async fn relist(&self) -> Result<Arc<[Arc<Shard>]>, Error> {
        self.listing.get_or_load((), || async { (self.list().await, RELIST) }).await?;
        Ok(self.known_shards())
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
        *lock(&self.known) = Some(Known { shards: shards.into(), renewed: Instant::now() });
        Ok(())
    }

    /// Keeps the connections and watches of a shard whose URLs have not changed.
    fn shard(&self, name: &str, spec: &Value, known: &[Arc<Shard>]) -> anyhow::Result<Arc<Shard>> {
        anyhow::ensure!(is_dns_subdomain(name), "its name is not a DNS name");
        let url = |key: &str| Some(spec[key].as_str()?.trim_end_matches('/')).filter(|url| !url.is_empty());
        let base_url = url("baseURL").context("it has no baseURL")?;
        let virtual_workspace_url = url("virtualWorkspaceURL").unwrap_or(base_url);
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
            virtual_workspaces: Arc::new(self.kcp.at(virtual_workspace_url)?),
            index,
            lookups: Semaphore::new(CONCURRENT_LOOKUPS),
        }))
    }
}
