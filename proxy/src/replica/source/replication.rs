//! Finds kcp's replication virtual workspace from an endpoint slice. Its names and URL differ between releases.

use std::{sync::Arc, time::Duration};

use serde_json::Value;

use super::{Origin, SourceError, SourceInfo, Sources};
use crate::{
    api::{
        collection_path,
        names::{is_dns_subdomain, is_workspace},
        query::escape,
    },
    auth::{Attributes, proxy_is_allowed},
    cache::FOREVER,
    config::EndpointSlice,
    replica::Replica,
    upstream::Error,
    workspace::{Backend, BindingWatch, ResourceType, Workspace, Workspaces},
};

const GROUP: &str = "cache.kcp.io";
const REPLICATION: &str = "/services/replication/";
const ENDPOINT_TTL: Duration = Duration::from_secs(30);

/// The slice's resource, its reference field in `spec`, and the resource referred to. Newer kcp names come first.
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

/// The result of probing an endpoint.
#[derive(Clone, Copy)]
pub(super) struct Endpoint {
    /// Whether to append the export's identity hash to the published URL, as kcp 0.29 requires.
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
                ResourceType::discover(home, GROUP, slices).await.map_err(SourceError::unavailable)?;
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
            // Ignore URLs that point at another provider's replication virtual workspace.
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

impl Sources {
    /// Returns where to read the replica for `consumer`, and whether that server keeps a history.
    pub async fn origin(
        &self,
        replica: &Replica,
        source: &SourceInfo,
        consumer: &Arc<Workspace>,
        binding: Option<&mut BindingWatch>,
    ) -> Result<(Origin, bool), SourceError> {
        match &source.endpoints {
            None => Ok((source.origin.clone(), true)),
            Some(urls) => Box::pin(self.endpoint_origin(replica, source, urls, consumer, binding)).await,
        }
    }

    async fn endpoint_origin(
        &self,
        replica: &Replica,
        source: &SourceInfo,
        urls: &[String],
        consumer: &Arc<Workspace>,
        binding: Option<&mut BindingWatch>,
    ) -> Result<(Origin, bool), SourceError> {
        self.last_consumers.insert(replica.view_key, consumer.clone(), FOREVER);
        let (backend, path) = self.endpoint_for(urls, consumer).await?;
        let spec = &replica.spec;
        let binding = binding.and_then(|watch| watch.binding().ok()?);
        let bound = binding.as_ref().and_then(|binding| binding.resource(&spec.group, &spec.resource));
        let bound = bound.ok_or_else(|| {
            SourceError::Unavailable(format!("the export in boundTo does not give {consumer} this type"))
        })?;
        let origin = |needs_identity: bool| {
            let identity =
                if needs_identity { format!(":{}", escape(&bound.identity_hash)) } else { String::new() };
            Origin {
                trace: None,
                backend: backend.clone(),
                prefix: format!("{path}{identity}{}", consumer.url("")).into(),
                caller: None,
                user: None,
                history: source.origin.history.clone(),
            }
        };

        let probe = || async {
            let version = &source.served.versions[0].name;
            let collection = collection_path(&spec.group, version, None, &spec.resource);
            let mut first_failure = None;
            for needs_identity in [false, true] {
                match origin(needs_identity).keeps_history(&collection, None).await {
                    Ok(keeps_history) => {
                        return (Ok(Endpoint { needs_identity, keeps_history }), ENDPOINT_TTL);
                    }
                    Err(error) if error.code().is_some() => drop(first_failure.get_or_insert(error)),
                    Err(error) => return (Err(refusal(&error)), Duration::ZERO),
                }
            }
            // Not cached, since the failure may concern this consumer alone.
            (Err(refusal(&first_failure.expect("the loop has run"))), Duration::ZERO)
        };
        let key = (replica.source_key, format!("{}{path}", backend.own.server()));
        let endpoint = self.endpoints.get_or_load(key, probe).await?;
        Ok((origin(endpoint.needs_identity), endpoint.keeps_history))
    }

    /// The server and path of the endpoint on the consumer's shard. A provider can write the
    /// slice, so its URLs only select among known servers and are never dialled directly.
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
            Ok(_) => shards.shard_of(&consumer.name).await,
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

impl SourceInfo {
    /// Checks that the proxy may read through the virtual workspaces of the export in `boundTo`.
    pub async fn check_content_right(&self, replica: &Replica) -> Result<(), SourceError> {
        let Some(bound_to) = &replica.spec.consumers.bound_to else { return Ok(()) };
        let content = Attributes { verb: "list", ..Attributes::export_content(&bound_to.export) };
        let allowed = proxy_is_allowed(&self.workspace.backend, &bound_to.workspace, &content).await;
        allowed.map_err(|error| refusal(&error))?.then_some(()).ok_or_else(lacks_content)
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
