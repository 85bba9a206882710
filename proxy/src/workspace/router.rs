//! `upstream.shards.route`: sends each request to the shard that has its workspace.
//!
//! The result is a backend that behaves as kcp-front-proxy does, so nothing above it knows.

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

const MAX_KNOWN: u64 = 200_000;
const MAX_RECENT: u64 = 10_000;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
const KNOWN: Duration = Duration::from_secs(86_400);
/// Short, since a workspace is used as soon as it is made.
const RECENT: Duration = Duration::from_millis(500);

/// A logical cluster's name, and its shard.
type Home = (String, Arc<Shard>);

struct Router {
    upstream: Arc<Backend>,
    shards: Arc<Shards>,
    /// The name that a path has led to. It holds for as long as a shard has that cluster.
    known: Cache<String, String>,
    recent: Cache<String, Result<Option<Home>, Error>>,
}

pub fn routed(upstream: Arc<Backend>, shards: Arc<Shards>) -> Backend {
    let (known, recent) = (Cache::new(MAX_KNOWN), Cache::new(MAX_RECENT));
    let router = Arc::new(Router { upstream, shards, known, recent });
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
        let refused = |code, message| Error::Refused { code, message };
        let info = Uri::try_from(target).ok().and_then(|uri| RequestInfo::parse(&Method::GET, &uri).ok());
        let info = info.ok_or_else(|| refused(StatusCode::BAD_REQUEST, "cannot parse the URL".into()))?;
        // A shard resolves a path only if all of it is local, so it gets the name.
        if let Some(workspace) = &info.workspace {
            let (name, shard) = self.home(workspace).await?;
            return Ok((shard.base.clone(), shard.base.url(&name, &target[info.prefix_len..])));
        }
        let backend = match info.service.as_ref().and_then(|service| service.cluster.as_deref()) {
            Some("*") if is_export_service(target) && self.shards.all().await?.len() > 1 => {
                let message = "no one shard has all of an APIExport's consumers; \
                    use the URLs in its APIExportEndpointSlice, read through vwproxy";
                return Err(refused(StatusCode::BAD_REQUEST, message.into()));
            }
            Some("*") | None => self.upstream.clone(),
            Some(workspace) => self.home(workspace).await?.1.virtual_workspaces.clone(),
        };
        Ok((backend, target.to_owned()))
    }

    async fn home(&self, name_or_path: &str) -> Result<Home, Error> {
        let unknown = || Error::Refused {
            code: StatusCode::FORBIDDEN,
            message: format!("workspace access not permitted: {:?}", format!("{name_or_path:.256}")),
        };
        if !is_workspace(name_or_path) {
            return Err(unknown());
        }
        if let Some(home) = self.indexed(name_or_path) {
            return Ok(home);
        }
        let load = || async {
            let late = |_| Err(Error::Broken("a shard did not answer in time".into()));
            (timeout(LOOKUP_TIMEOUT, self.walk(name_or_path)).await.unwrap_or_else(late), RECENT)
        };
        let found = self.recent.get_or_load(name_or_path.to_owned(), load).await;
        let failed =
            |error| Error::Unreachable(format!("cannot tell which shard has {name_or_path}: {error}"));
        found.map_err(failed)?.ok_or_else(unknown)
    }

    /// With no I/O.
    fn indexed(&self, name_or_path: &str) -> Option<Home> {
        let name = match name_or_path.contains(':') {
            true => self.known.get(name_or_path)?,
            false => name_or_path.to_owned(),
        };
        self.shards.seen_holding(&name).map(|shard| (name, shard))
    }

    /// Follows `spec.cluster` of each Workspace object, which tenants cannot change.
    async fn walk(&self, path: &str) -> Result<Option<Home>, Error> {
        let mut parent: Option<Home> = None;
        for end in path.match_indices(':').map(|(at, _)| at).chain([path.len()]) {
            let so_far = &path[..end];
            if so_far == "user" {
                continue;
            }
            if let Some(home) = self.indexed(so_far) {
                parent = Some(home);
                continue;
            }
            let last = so_far.rsplit(':').next().unwrap_or_default();
            let name = match &parent {
                Some(parent) => child(parent, last).await?,
                None if last == so_far => Some(last.to_owned()),
                None => Some(home_cluster(last)),
            };
            let Some(name) = name else { return Ok(None) };
            let Some(shard) = self.shards.holding(&name).await? else { return Ok(None) };
            if name != so_far {
                self.known.insert(so_far.to_owned(), name.clone(), KNOWN);
            }
            parent = Some((name, shard));
        }
        Ok(parent)
    }
}

/// `None` also for a mount, which has no cluster.
async fn child((parent, shard): &Home, child: &str) -> Result<Option<String>, Error> {
    let url = shard.base.url(parent, &format!("/apis/tenancy.kcp.io/v1alpha1/workspaces/{child}"));
    match shard.look_up(&url).await {
        Ok(object) => {
            Ok(object["spec"]["cluster"].as_str().filter(|name| is_dns_label(name)).map(str::to_owned))
        }
        // 403 is for a parent that is inactive.
        Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The name of `user:<user>`: eight bytes of SHA-224 in base 36, after a 0 for each leading zero byte.
fn home_cluster(user: &str) -> String {
    let hash = digest(&SHA224, user.as_bytes());
    let start = &hash.as_ref()[..8];
    let number = start.iter().fold(0_u64, |number, byte| number << 8 | u64::from(*byte));
    let rests = std::iter::successors(Some(number), |rest| Some(rest / 36)).take_while(|rest| *rest > 0);
    let digits: Vec<char> = rests.filter_map(|rest| char::from_digit((rest % 36) as u32, 36)).collect();
    start.iter().take_while(|byte| **byte == 0).map(|_| '0').chain(digits.into_iter().rev()).collect()
}
