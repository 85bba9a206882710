//! Implements `upstream.shards.route`, which sends each request to the shard that has its workspace.
//!
//! The result is a backend that behaves like kcp-front-proxy, so the code that uses it needs no special case.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA224, digest};
use http::{Method, StatusCode, Uri};
use tokio::time::timeout;

use super::{Backend, Shards, shards::Shard};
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
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
const NAME_TTL: Duration = Duration::from_secs(86_400);
/// How long the result of a lookup is cached. It is short, since the result may be "not found", and a
/// workspace is used as soon as it is created.
const LOOKUP_TTL: Duration = Duration::from_millis(500);

/// A logical cluster's name, and its shard.
type Location = (String, Arc<Shard>);

struct Router {
    upstream: Arc<Backend>,
    shards: Arc<Shards>,
    /// The logical cluster name of each path that was resolved. An entry is used only while a shard still has
    /// that cluster.
    names: Cache<String, String>,
    /// The results of recent lookups, including failures, by name or path.
    lookups: Cache<String, Result<Option<Location>, Error>>,
}

/// Returns a backend with the identities of `upstream` that routes each request to its shard.
pub fn routed(upstream: Arc<Backend>, shards: Arc<Shards>) -> Backend {
    let (names, lookups) = (Cache::new(MAX_NAMES), Cache::new(MAX_LOOKUPS));
    let router = Arc::new(Router { upstream, shards, names, lookups });
    let client = |identity: fn(&Backend) -> &Arc<Client>| {
        let (direct, router) = (identity(&router.upstream), router.clone());
        Arc::new(direct.routed(Box::new(move |target| {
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
    }
}

impl Router {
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
        let unknown = || {
            let message = format!("workspace access not permitted: {:?}", format!("{name_or_path:.256}"));
            Error::refused(StatusCode::FORBIDDEN, message)
        };
        if !is_workspace(name_or_path) {
            return Err(unknown());
        }
        if let Some(location) = self.locate_cached(name_or_path) {
            return Ok(location);
        }
        let load = || async {
            let timed_out = |_| Err(Error::Broken("a shard did not answer in time".into()));
            (timeout(LOOKUP_TIMEOUT, self.resolve(name_or_path)).await.unwrap_or_else(timed_out), LOOKUP_TTL)
        };
        let found = self.lookups.get_or_load(name_or_path.to_owned(), load).await;
        let failed =
            |error| Error::Unreachable(format!("cannot tell which shard has {name_or_path}: {error}"));
        found.map_err(failed)?.ok_or_else(unknown)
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
    /// cannot change.
    async fn resolve(&self, path: &str) -> Result<Option<Location>, Error> {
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
                Some(parent) => child(parent, last).await?,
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
        Ok(parent)
    }
}

/// Returns the logical cluster name of a child workspace. Returns `None` if it does not exist, or is a mount,
/// which has no logical cluster.
async fn child((parent, shard): &Location, child: &str) -> Result<Option<String>, Error> {
    let url = shard.base.url(parent, &format!("/apis/tenancy.kcp.io/v1alpha1/workspaces/{child}"));
    match shard.look_up(&url).await {
        Ok(object) => {
            Ok(object["spec"]["cluster"].as_str().filter(|name| is_dns_label(name)).map(str::to_owned))
        }
        // kcp returns 403 if the parent is inactive.
        Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(None),
        Err(error) => Err(error),
    }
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
