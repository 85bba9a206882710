//! From an endpoint slice to kcp's replication virtual workspace, whose names and URL differ by release.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use serde_json::Value;

use super::{Bond, Catalog, Origin, Replica, Source, SourceError, Standing};
use crate::{
    api::{
        collection_path,
        names::{is_dns_subdomain, is_workspace},
        query::escape,
    },
    auth::{self, Attributes},
    config::EndpointSlice,
    sync::lock,
    upstream::Error,
    workspace::{Backend, Workspace, Workspaces},
};

const GROUP: &str = "cache.kcp.io";
const REPLICATION: &str = "/services/replication/";
const DIALECT_LIFETIME: Duration = Duration::from_secs(30);

/// The slices' resource, the key of their reference, and what that refers to. The newer names come first.
const KINDS: [[&str; 3]; 2] = [
    ["clustercachedresourceendpointslices", "clusterCachedResource", "clustercachedresources"],
    ["cachedresourceendpointslices", "cachedResource", "cachedresources"],
];

/// A slice, with the type that its CachedResource replicates.
pub(super) struct Slice {
    pub provider: Arc<Workspace>,
    pub group: String,
    pub version: String,
    pub resource: String,
    pub urls: Vec<String>,
}

/// How an endpoint was found to answer.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    /// kcp 0.29 wants the export's identity after the published URL.
    needs_identity: bool,
    keeps_history: bool,
}

impl Slice {
    pub async fn read(
        workspaces: &Workspaces,
        home: &Arc<Workspace>,
        keys: &EndpointSlice,
    ) -> Result<Self, SourceError> {
        let mut hint = "; that takes kcp 0.29 or later, with the CacheAPIs feature gate";
        for [slices, reference, cached_resources] in KINDS {
            let served =
                super::ResourceType::discover(home, GROUP, slices).await.map_err(SourceError::unavailable)?;
            let Some(served) = served else { continue };
            hint = "";
            let version = &served.versions[0].name;
            let Some(slice) = get(home, version, slices, &keys.name).await? else { continue };

            let reference = &slice["spec"][reference];
            let provider = match reference["path"].as_str().filter(|path| !path.is_empty()) {
                Some(path) => workspaces.resolve(path).await.map_err(SourceError::unavailable)?,
                None => home.clone(),
            };
            let name = reference["name"].as_str().filter(|name| is_dns_subdomain(name)).unwrap_or("-");
            let cached = get(&provider, version, cached_resources, name).await?.ok_or_else(|| {
                SourceError::Unavailable(format!(
                    "its slice refers to {cached_resources} {name:?}, which {provider} lacks"
                ))
            })?;
            let spec = |key: &str| cached["spec"][key].as_str().unwrap_or_default().to_owned();
            let endpoints = slice["status"]["endpoints"].as_array().into_iter().flatten();
            // Another provider's replication is not this slice's to point at.
            let is_own = |url: &&str| {
                let cluster = url.split_once(REPLICATION).and_then(|(_, rest)| rest.split('/').next());
                cluster.is_some_and(|cluster| cluster == home.name || cluster == provider.name)
            };
            let urls: Vec<String> = endpoints
                .filter_map(|endpoint| endpoint["url"].as_str())
                .filter(is_own)
                .map(str::to_owned)
                .collect();
            let mut conditions = slice["status"]["conditions"].as_array().into_iter().flatten();
            if let Some(fault) =
                conditions.find(|condition| condition["status"] == "False" && urls.is_empty())
            {
                let [name, why] = ["type", "message"].map(|key| fault[key].as_str().unwrap_or_default());
                return Err(SourceError::Unavailable(format!(
                    "its slice has no endpoint, and {name} is False: {why:.500}"
                )));
            }
            return Ok(Self {
                provider,
                group: spec("group"),
                version: spec("version"),
                resource: spec("resource"),
                urls,
            });
        }
        Err(SourceError::Unavailable(format!(
            "{home} has no endpoint slice {:?} in {GROUP}{hint}",
            keys.name
        )))
    }
}

async fn get(
    workspace: &Workspace,
    version: &str,
    resource: &str,
    name: &str,
) -> Result<Option<Value>, SourceError> {
    let url = workspace.url(&format!("{}/{}", collection_path(GROUP, version, None, resource), escape(name)));
    match workspace.backend.own.get_object(&url).await {
        Ok(object) => Ok(Some(object)),
        Err(error) if error.code() == Some(404) => Ok(None),
        Err(error) if error.code() == Some(403) => {
            Err(SourceError::Unavailable(format!("vwproxy needs get on {resource}.{GROUP} in {workspace}")))
        }
        Err(error) => Err(SourceError::unavailable(error)),
    }
}

impl Catalog {
    /// Where `consumer` is read from, and whether that server keeps a history.
    pub async fn origin(
        &self,
        replica: &Replica,
        source: &Source,
        consumer: &Arc<Workspace>,
        bond: Option<&mut Bond>,
    ) -> Result<(Origin, bool), SourceError> {
        let Some(urls) = &source.endpoints else {
            return Ok((Origin::workspace(&source.workspace, None, replica.history.clone()), true));
        };
        *lock(&replica.last_consumer) = Some(consumer.clone());
        let (backend, path) = self.endpoint_for(urls, consumer).await?;
        let config = &replica.config;
        let binding = bond.and_then(|bond| bond.binding().ok()?);
        let bound = binding.as_ref().and_then(|binding| binding.resource(&config.group, &config.resource));
        let bound = bound.ok_or_else(|| {
            SourceError::Unavailable(format!("the export in boundTo does not give {consumer} this type"))
        })?;
        let origin = |needs_identity: bool| {
            let identity =
                if needs_identity { format!(":{}", escape(&bound.identity_hash)) } else { String::new() };
            Origin {
                trace: Default::default(),
                backend: backend.clone(),
                prefix: format!("{path}{identity}{}", consumer.url("")),
                caller: None,
                history: replica.history.clone(),
            }
        };

        let learn = || async {
            let version = &source.served.versions[0].name;
            let collection = collection_path(&config.group, version, None, &config.resource);
            let mut first_failure = None;
            for needs_identity in [false, true] {
                match origin(needs_identity).keeps_history(&collection, None).await {
                    Ok(keeps_history) => {
                        return (Ok(Dialect { needs_identity, keeps_history }), DIALECT_LIFETIME);
                    }
                    Err(error) if error.code().is_some() => drop(first_failure.get_or_insert(error)),
                    Err(error) => return (Err(refusal(&error)), Duration::ZERO),
                }
            }
            // The failure may be this consumer's alone.
            (Err(refusal(&first_failure.expect("the loop has run"))), Duration::ZERO)
        };
        let key = (replica.index, format!("{}{path}", backend.own.server()));
        let dialect = self.endpoints.get_or_load(key, learn).await?;
        Ok((origin(dialect.needs_identity), dialect.keeps_history))
    }

    /// Tries the slice's endpoint for the last consumer that asked, and the proxy's right to read it.
    pub(super) async fn try_endpoint(&self, replica: &Replica, source: &Source) -> Result<(), SourceError> {
        let last = lock(&replica.last_consumer).clone();
        if let Some(consumer) = last
            && let Ok(Standing::Granted(mut bond)) = self.standing(replica, &consumer).await
        {
            self.origin(replica, source, &consumer, bond.as_mut()).await?;
        }
        let Some(bound_to) = &replica.config.consumers.bound_to else { return Ok(()) };
        let (kcp, content) = (
            &source.workspace.backend,
            Attributes { verb: "list", ..Attributes::export_content(&bound_to.export) },
        );
        match auth::allowed(&kcp.own, kcp, &bound_to.workspace, HeaderMap::new(), &content).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(lacks_content()),
            Err(error) => Err(refusal(&error)),
        }
    }

    /// The server and path of the endpoint on the consumer's shard. A provider writes the
    /// slice, so its URLs choose among known servers and are never dialled as they stand.
    async fn endpoint_for<'a>(
        &self,
        urls: &'a [String],
        consumer: &Workspace,
    ) -> Result<(Arc<Backend>, &'a str), SourceError> {
        let shards = self
            .workspaces
            .shards
            .as_ref()
            .ok_or_else(|| SourceError::unavailable("there is no upstream"))?;
        let on_upstream = match urls {
            [url] => shards.upstream_path_of(url).map(|path| (consumer.backend.clone(), path)),
            _ => None,
        };
        let shard = match shards.all().await {
            Ok(all) if all.len() == 1 => Ok(Some(all[0].clone())),
            Ok(_) => shards.holding(&consumer.name).await,
            Err(_) if on_upstream.is_some() => Ok(None),
            Err(error) => Err(error),
        };
        let shard = shard.map_err(|error| {
            SourceError::Unavailable(format!(
                "vwproxy cannot tell from root's shards.core.kcp.io where {consumer} is: {error}"
            ))
        })?;
        let found = match shard {
            Some(shard) => {
                urls.iter().find_map(|url| Some((shard.virtual_workspaces.clone(), shard.path_of(url)?)))
            }
            None => on_upstream,
        };
        found.filter(|(_, path)| is_replication(path)).ok_or_else(|| {
            SourceError::Unavailable(format!("its slice has no endpoint on the shard of {consumer} yet"))
        })
    }
}

fn is_replication(path: &str) -> bool {
    let names = path.strip_prefix(REPLICATION).and_then(|rest| rest.split_once('/'));
    names.is_some_and(|(cluster, name)| is_workspace(cluster) && is_dns_subdomain(name))
}

fn refusal(error: &Error) -> SourceError {
    if error.code() == Some(403) { lacks_content() } else { SourceError::unavailable(error) }
}

fn lacks_content() -> SourceError {
    SourceError::unavailable(
        "vwproxy needs get, list and watch on apiexports/content for the export in boundTo",
    )
}
