//! Distinguishes kcp's virtual resources from the types that a workspace stores.

use std::{sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::timeout;

use super::source::{FAILURE_TTL, History, Origin};
use crate::{
    api::{Status, group_version_path, qualified_resource, query::escape, request::Resource},
    auth::Identity,
    cache::Cache,
    upstream::Error,
    workspace::{
        Backend, BindingWatch, Bindings, BoundResource, DISCOVERY_TTL, Export, Follower, LookupError,
        ResourceType, Workspace, Workspaces,
    },
};

/// The timeout for a lookup of APIBindings or an APIExport, during which upstream's response is held.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const LAST_KNOWN_TTL: Duration = Duration::from_secs(86_400);
const PROBE_TTL: Duration = Duration::from_secs(30);
/// How long `/status` shows a virtual resource after a request for it.
const SEEN_TTL: Duration = Duration::from_secs(3600);
const MAX_CACHED: u64 = 100_000;
const MAX_SEEN: u64 = 1_000;

pub enum Serving {
    /// The workspace stores the objects itself, or the type is cluster-scoped.
    Unfiltered,
    Virtual(Box<VirtualResource>),
}

pub struct VirtualResource {
    pub consumer: Arc<Workspace>,
    pub binding: Option<Box<BindingWatch>>,
    /// `None` if the proxy could not read the APIExport, and only guesses that the type is virtual.
    pub confirmed: Option<Confirmed>,
    pub history: Arc<History>,
}

pub struct Confirmed {
    pub export: Export,
    pub schema: String,
    pub served: Arc<ResourceType>,
}

/// A virtual resource that was recently requested, for `/status`.
#[derive(Clone)]
pub struct Seen {
    /// Why the proxy could not confirm that the type is virtual.
    pub unconfirmed: Option<String>,
    pub history: Arc<History>,
}

#[derive(Clone)]
enum Storage {
    Stored,
    Virtual,
    Unreadable(String),
}

/// An export (`None` if the binding could not be read) and a qualified resource name.
type Key = (Option<Export>, String);

pub struct Virtuals {
    pub workspaces: Arc<Workspaces>,
    /// Each type's storage, by `Key` and schema UID.
    storage: Cache<(Key, String), Storage>,
    last_storage: Cache<(Key, String), Storage>,
    /// Discovery results, by consumer name, qualified resource and schema UID.
    types: Cache<[String; 3], Option<Arc<ResourceType>>>,
    /// The types that discovery has shown not to be virtual, by workspace and the type's URL.
    ordinary: Cache<(String, String), ()>,
    probes: Cache<Key, bool>,
    seen: Cache<Key, Seen>,
}

impl Virtuals {
    pub fn new(workspaces: Arc<Workspaces>) -> Self {
        Self {
            workspaces,
            storage: Cache::new(MAX_CACHED),
            last_storage: Cache::new(MAX_CACHED),
            types: Cache::new(MAX_CACHED),
            ordinary: Cache::new(MAX_CACHED),
            probes: Cache::new(MAX_SEEN),
            seen: Cache::new(MAX_SEEN),
        }
    }

    /// Finds out how the workspace serves a type. `was_served` means that a read of it has just succeeded.
    /// Only then is "no binding serves it" cached, since the list of bindings is newer than that read.
    pub async fn find(
        &self,
        backend: &Backend,
        name_or_path: &str,
        resource: &Resource,
        caller: &Identity,
        was_served: bool,
    ) -> Result<Serving, Status> {
        let (group, name) = (&resource.group, &resource.resource);
        if self.ordinary.get(&ordinary_key(name_or_path, resource)).is_some() {
            return Ok(Serving::Unfiltered);
        }
        let consumer = match self.workspaces.resolve(name_or_path).await {
            // The workspace is a mount, which has no APIBindings in kcp.
            Err(LookupError::NotFound(_)) => return Ok(Serving::Unfiltered),
            found => found.map_err(Status::from),
        };
        let followed = async {
            let consumer = consumer.as_ref().map_err(Clone::clone)?;
            let mut bindings = self.workspaces.trackers.follow_bindings(consumer).await?;
            let mut current = bindings.current()?;
            let is_known = bindings.is_live() && current.serving(group, name).is_some();
            if !is_known && !bindings.is_unbound(&current, group, name) {
                current = bindings.refresh().await?;
                bindings.set_unbound(
                    &current,
                    group,
                    name,
                    was_served && current.serving(group, name).is_none(),
                );
            }
            Ok((consumer, bindings, current))
        };
        let late = |_| {
            Err(Status::unavailable(format!(
                "the APIBindings of {name_or_path} took more than {LOOKUP_TIMEOUT:?}"
            )))
        };
        match timeout(LOOKUP_TIMEOUT, followed).await.unwrap_or_else(late) {
            Ok((consumer, bindings, current)) => {
                Ok(self.classify(consumer, bindings, &current, resource).await)
            }
            Err(_) if self.looks_ordinary(backend, name_or_path, resource, caller).await? => {
                Ok(Serving::Unfiltered)
            }
            Err(unconfirmed) => {
                let key = (None, qualified_resource(group, name));
                let history = self.note_seen(key, Some(unconfirmed.message));
                Ok(Serving::Virtual(Box::new(VirtualResource {
                    consumer: consumer?,
                    binding: None,
                    confirmed: None,
                    history,
                })))
            }
        }
    }

    /// Decides from these bindings how the workspace serves a type.
    pub async fn classify(
        &self,
        consumer: &Arc<Workspace>,
        follower: Follower<Bindings>,
        bindings: &Bindings,
        resource: &Resource,
    ) -> Serving {
        let (group, name) = (&resource.group, &resource.resource);
        let Some((binding, bound)) = bindings.serving(group, name).filter(|(_, bound)| !bound.is_stored)
        else {
            return Serving::Unfiltered;
        };
        let served = self.served(consumer, resource, bound).await;
        if resource.namespace.is_none() && served.as_ref().is_some_and(|served| !served.namespaced) {
            return Serving::Unfiltered;
        }
        let (export, schema) = (binding.export.clone(), bound.schema.clone());
        let key = (Some(export.clone()), qualified_resource(group, name));
        let served =
            match self.storage(&consumer.backend, (key.clone(), schema.clone()), &export, resource).await {
                Storage::Stored => return Serving::Unfiltered,
                Storage::Unreadable(why) => Err(why),
                Storage::Virtual => served
                    .filter(|served| served.namespaced && served.version(&resource.version).is_some())
                    .ok_or_else(|| format!("the discovery of {consumer} does not have it as asked for")),
            };
        Serving::Virtual(Box::new(VirtualResource {
            consumer: consumer.clone(),
            binding: Some(BindingWatch::of_resource(follower, export.clone(), [group, name, &schema])),
            history: self.note_seen(key, served.as_ref().err().cloned()),
            confirmed: served.ok().map(|served| Confirmed { export, schema, served }),
        }))
    }

    /// Whether the type can be listed at a past revision. Probes as the caller, and caches the result per export.
    pub async fn keeps_history(
        &self,
        confirmed: &Confirmed,
        origin: &Origin,
        resource: &Resource,
        field_selector: Option<&str>,
    ) -> Result<bool, Error> {
        let key = (Some(confirmed.export.clone()), qualified_resource(&resource.group, &resource.resource));
        if let Some(known) = self.probes.get(&key) {
            return Ok(known);
        }
        let collection = resource.collection(resource.namespace.as_deref());
        let keeps = origin.keeps_history(&collection, field_selector).await?;
        self.probes.insert(key, keeps, PROBE_TTL);
        Ok(keeps)
    }

    pub fn seen(&self) -> Vec<(Key, Seen)> {
        self.seen.entries()
    }

    /// Whether the export's type is stored or virtual. Falls back to the last result, since kcp still serves
    /// a virtual resource while its provider's shard is down.
    async fn storage(
        &self,
        kcp: &Backend,
        key: (Key, String),
        export: &Export,
        resource: &Resource,
    ) -> Storage {
        let load = || async {
            let late = |_| Err(format!("APIExport {:?} took more than {LOOKUP_TIMEOUT:?}", export.name));
            let storage =
                match timeout(LOOKUP_TIMEOUT, read_storage(kcp, export, resource)).await.unwrap_or_else(late)
                {
                    Ok(storage) => {
                        self.last_storage.insert(key.clone(), storage.clone(), LAST_KNOWN_TTL);
                        storage
                    }
                    Err(why) => self.last_storage.get(&key).unwrap_or(Storage::Unreadable(why)),
                };
            (storage, DISCOVERY_TTL)
        };
        self.storage.get_or_load(key.clone(), load).await
    }

    fn note_seen(&self, key: Key, unconfirmed: Option<String>) -> Arc<History> {
        let history = self.seen.get(&key).map(|seen| seen.history).unwrap_or_default();
        self.seen.insert(key, Seen { unconfirmed, history: history.clone() }, SEEN_TTL);
        history
    }

    /// Looks the type up in the consumer's discovery. kcp omits a virtual resource there while its server is down.
    async fn served(
        &self,
        consumer: &Workspace,
        resource: &Resource,
        bound: &BoundResource,
    ) -> Option<Arc<ResourceType>> {
        let load = || async {
            match ResourceType::discover(consumer, &resource.group, &resource.resource).await {
                Ok(Some(served)) => (Some(Arc::new(served)), DISCOVERY_TTL),
                _ => (None, FAILURE_TTL),
            }
        };
        let name = qualified_resource(&resource.group, &resource.resource);
        self.types.get_or_load([consumer.name.clone(), name, bound.schema.clone()], load).await
    }

    /// The fallback for a workspace whose bindings cannot be read. Virtual resources are read-only, so a type
    /// needs no filtering if the caller's discovery lists the verb `create` for it, or if it is cluster-scoped.
    async fn looks_ordinary(
        &self,
        backend: &Backend,
        name_or_path: &str,
        resource: &Resource,
        caller: &Identity,
    ) -> Result<bool, Status> {
        let url = backend.url(name_or_path, &group_version_path(&resource.group, &resource.version));
        let document = match caller.client(backend).get_json_as::<Value>(caller.headers(), &url).await {
            Err(error) if error.code() == Some(404) => Value::Null,
            read => read.map_err(|error| {
                Status::unavailable(format!(
                    "vwproxy can read neither APIBindings nor discovery in {name_or_path}: {error}"
                ))
            })?,
        };
        let mut entries = document["resources"].as_array().into_iter().flatten();
        let ordinary = entries.find(|entry| entry["name"] == resource.resource).is_some_and(|entry| {
            entry["namespaced"] == false
                || entry["verbs"].as_array().is_some_and(|verbs| verbs.contains(&"create".into()))
        });
        if ordinary {
            self.ordinary.insert(ordinary_key(name_or_path, resource), (), DISCOVERY_TTL);
        }
        Ok(ordinary)
    }
}

fn ordinary_key(name_or_path: &str, resource: &Resource) -> (String, String) {
    (name_or_path.to_owned(), resource.collection(None))
}

/// Reads the APIExport in v1alpha2, the only version that has `storage`. `Err` means an outage.
async fn read_storage(kcp: &Backend, export: &Export, resource: &Resource) -> Result<Storage, String> {
    let url =
        kcp.url(&export.cluster, &format!("/apis/apis.kcp.io/v1alpha2/apiexports/{}", escape(&export.name)));
    let about = format!("vwproxy cannot read APIExport {:?} in {}", export.name, export.cluster);
    let object = match kcp.own.get_object(&url).await {
        Ok(object) => object,
        Err(error) if matches!(error.code(), Some(403 | 404)) => {
            return Ok(Storage::Unreadable(format!("{about}: {error}")));
        }
        Err(error) => return Err(format!("{about}: {error}")),
    };
    let mut entries = object["spec"]["resources"].as_array().into_iter().flatten();
    Ok(match entries.find(|entry| entry["group"] == resource.group && entry["name"] == resource.resource) {
        Some(entry) if entry["storage"]["virtual"].is_object() => Storage::Virtual,
        Some(_) => Storage::Stored,
        None => Storage::Unreadable(format!("APIExport {:?} no longer lists it", export.name)),
    })
}
