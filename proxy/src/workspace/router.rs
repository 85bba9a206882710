//! Implements `upstream.shards.route`, which sends each request to the shard that has its workspace.
//!
//! The result is a backend that behaves like kcp-front-proxy, so the code that uses it needs no special case.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA224, digest};
use http::{Method, StatusCode, Uri};
use serde_json::Value;
use tokio::time::timeout;

use super::{Backend, Shards, WORKSPACES, shards::Shard, unavailable::UNAVAILABLE};
use crate::{
    api::{
        names::{is_dns_label, is_workspace},
        request::{RequestInfo, is_export_service},
    },
    cache::Cache,
    upstream::{Client, Error},
};

const MAX_NAMES: u64 = 200_000;
const MAX_LOOKUPS: u64 = 10_000;
const MAX_MOUNT_URL: usize = 2_048;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
const NAME_TTL: Duration = Duration::from_secs(86_400);
/// How long the result of a lookup is cached. It is short, since the result may be "not found", and a
/// workspace is used as soon as it is created.
const LOOKUP_TTL: Duration = Duration::from_millis(500);

/// A logical cluster's name, and its shard.
type Location = (String, Arc<Shard>);

/// What a name or a path leads to.
#[derive(Clone)]
enum Found {
    Cluster(Location),
    Mount { url: Arc<str>, is_available: bool },
}

pub struct Router {
    upstream: Arc<Backend>,
    shards: Arc<Shards>,
    /// The logical cluster name of each path that was resolved. An entry is used only while a shard still has
    /// that cluster.
    names: Cache<String, String>,
    /// The results of recent lookups, including failures, by name or path.
    lookups: Cache<String, Result<Option<Found>, Error>>,
}

impl Router {
    pub(super) fn new(upstream: Arc<Backend>, shards: Arc<Shards>) -> Arc<Self> {
        Arc::new(Self { upstream, shards, names: Cache::new(MAX_NAMES), lookups: Cache::new(MAX_LOOKUPS) })
    }

    /// Returns a backend with the identities of `upstream` that routes each request to its shard. It follows no mount,
    /// so no identity of the proxy's reaches a server that a tenant has chosen.
    pub(super) fn backend(self: &Arc<Self>) -> Backend {
        let client = |identity: fn(&Backend) -> &Arc<Client>| {
            let router = self.clone();
            Arc::new(identity(&self.upstream).routed(Box::new(move |target| {
                let router = router.clone();
                Box::pin(async move {
                    let (backend, target) = router.route(target).await?;
                    Ok((identity(&backend).clone(), target))
                })
            })))
        };
        Backend {
            cluster: None,
            own: client(|backend| &backend.own),
            callers: client(|backend| &backend.callers),
            relay: client(|backend| &backend.relay),
            third_party: None,
        }
    }

    /// Returns the URL of a mount, or `None` for any other workspace. Fails if it is unknown or Unavailable.
    pub async fn mount_url(&self, name_or_path: &str) -> Result<Option<Arc<str>>, Error> {
        let (url, is_available) = match self.find(name_or_path).await? {
            Found::Cluster(_) => (None, true),
            Found::Mount { url, is_available } => (Some(url), is_available),
        };
        if !is_available || self.leads_through_unavailable(name_or_path) {
            return Err(Error::Unreachable(format!(
                "cannot serve {name_or_path}: its Workspace, or one above it, is Unavailable"
            )));
        }
        Ok(url)
    }

    fn leads_through_unavailable(&self, path: &str) -> bool {
        path.match_indices(':').any(|(at, _)| {
            let child = path[at + 1..].split(':').next().unwrap_or_default();
            self.locate_cached(&path[..at])
                .is_some_and(|(parent, shard)| shard.index.is_unavailable(&parent, child))
        })
    }

    async fn route(&self, target: &str) -> Result<(Arc<Backend>, String), Error> {
        let refused = |code, message: &str| Error::refused(code, message);
        let info = Uri::try_from(target).ok().and_then(|uri| RequestInfo::parse(&Method::GET, &uri).ok());
        let info = info.ok_or_else(|| refused(StatusCode::BAD_REQUEST, "cannot parse the URL"))?;
        // The path is replaced with the logical cluster name, since a shard can resolve a path only if every
        // workspace along it is on that shard.
        if let Some(workspace) = &info.workspace {
            let (name, shard) = self.location(workspace).await?;
            return Ok((shard.base.clone(), shard.base.url(&name, &target[info.prefix_len..])));
        }
        let backend = match info.service.as_ref().and_then(|service| service.cluster.as_deref()) {
            Some("*") if is_export_service(target) && self.shards.all().await?.len() > 1 => {
                let message = "no one shard has all of an APIExport's consumers; \
                    use the URLs in its APIExportEndpointSlice, read through vwproxy";
                return Err(refused(StatusCode::BAD_REQUEST, message));
            }
            Some("*") | None => self.upstream.clone(),
            Some(workspace) => self.location(workspace).await?.1.virtual_workspaces.clone(),
        };
        Ok((backend, target.to_owned()))
    }

    async fn location(&self, name_or_path: &str) -> Result<Location, Error> {
        match self.find(name_or_path).await? {
            Found::Cluster(location) => Ok(location),
            Found::Mount { .. } => Err(unknown(name_or_path)),
        }
    }

    async fn find(&self, name_or_path: &str) -> Result<Found, Error> {
        if !is_workspace(name_or_path) {
            return Err(unknown(name_or_path));
        }
        if let Some(location) = self.locate_cached(name_or_path) {
            return Ok(Found::Cluster(location));
        }
        let load = || async {
            let timed_out = |_| Err(Error::Broken("a shard did not answer in time".into()));
            (timeout(LOOKUP_TIMEOUT, self.resolve(name_or_path)).await.unwrap_or_else(timed_out), LOOKUP_TTL)
        };
        let found = self.lookups.get_or_load(name_or_path.to_owned(), load).await;
        let failed =
            |error| Error::Unreachable(format!("cannot tell which shard has {name_or_path}: {error}"));
        found.map_err(failed)?.ok_or_else(|| unknown(name_or_path))
    }

    /// Locates a workspace from the cache and the shards' indexes, with no I/O.
    fn locate_cached(&self, name_or_path: &str) -> Option<Location> {
        let name = match name_or_path.contains(':') {
            true => self.names.get(name_or_path)?,
            false => name_or_path.to_owned(),
        };
        self.shards.cached_shard_of(&name).map(|shard| (name, shard))
    }

    /// Resolves a path one segment at a time, by `spec.cluster` of each Workspace object, which tenants
    /// cannot change. As in kcp, the segments after a mount count for nothing.
    async fn resolve(&self, path: &str) -> Result<Option<Found>, Error> {
        let mut parent: Option<Location> = None;
        for end in path.match_indices(':').map(|(at, _)| at).chain([path.len()]) {
            let so_far = &path[..end];
            if so_far == "user" {
                continue;
            }
            if let Some(location) = self.locate_cached(so_far) {
                parent = Some(location);
                continue;
            }
            let last = so_far.rsplit(':').next().unwrap_or_default();
            let name = match &parent {
                Some(parent) => {
                    let child = child(parent, last).await?;
                    if let Some(mount) = mount_in(&child) {
                        return Ok(Some(mount));
                    }
                    child["spec"]["cluster"].as_str().filter(|name| is_dns_label(name)).map(str::to_owned)
                }
                None if last == so_far => Some(last.to_owned()),
                None => Some(home_cluster(last)),
            };
            let Some(name) = name else { return Ok(None) };
            let Some(shard) = self.shards.shard_of(&name).await? else { return Ok(None) };
            if name != so_far {
                self.names.insert(so_far.to_owned(), name.clone(), NAME_TTL);
            }
            parent = Some((name, shard));
        }
        Ok(parent.map(Found::Cluster))
    }
}

fn unknown(name_or_path: &str) -> Error {
    let message = format!("workspace access not permitted: {:?}", format!("{name_or_path:.256}"));
    Error::refused(StatusCode::FORBIDDEN, message)
}

/// Returns the Workspace object of a child, or null if there is none.
async fn child((parent, shard): &Location, child: &str) -> Result<Value, Error> {
    match shard.look_up(&shard.base.url(parent, &format!("{WORKSPACES}/{child}"))).await {
        // kcp returns 403 if the parent is inactive.
        Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(Value::Null),
        found => found,
    }
}

fn mount_in(workspace: &Value) -> Option<Found> {
    let (spec, phase) = (&workspace["spec"], &workspace["status"]["phase"]);
    let url = spec["URL"].as_str().filter(|url| (1..=MAX_MOUNT_URL).contains(&url.len()));
    let url = url.filter(|_| spec["mount"].is_object() && *phase != "Scheduling")?;
    Some(Found::Mount { url: url.into(), is_available: *phase != UNAVAILABLE })
}

/// Returns the logical cluster name of the home workspace `user:<user>`, as kcp derives it: eight bytes of
/// SHA-224 in base 36, after a 0 for each leading zero byte.
fn home_cluster(user: &str) -> String {
    let hash = digest(&SHA224, user.as_bytes());
    let start = &hash.as_ref()[..8];
    let number = start.iter().fold(0_u64, |number, byte| number << 8 | u64::from(*byte));
    let rests = std::iter::successors(Some(number), |rest| Some(rest / 36)).take_while(|rest| *rest > 0);
    let digits: Vec<char> = rests.filter_map(|rest| char::from_digit((rest % 36) as u32, 36)).collect();
    start.iter().take_while(|byte| **byte == 0).map(|_| '0').chain(digits.into_iter().rev()).collect()
}
