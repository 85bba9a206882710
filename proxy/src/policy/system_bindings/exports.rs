//! The types of an APIExport, from its APIResourceSchemas.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    api::{
        Status,
        query::escape,
        request::{Resource, Verb},
    },
    cache::Cache,
    config::ExportReference,
    log::warn_once,
    workspace::{ResourceType, Version, Workspace, Workspaces},
};

const APIS: &str = "/apis/apis.kcp.io/v1alpha1";
/// The timeout for reading an export, so that an unresponsive provider does not block a workspace's own APIs.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
const EXPORT_TTL: Duration = Duration::from_secs(5);
/// How long a schema is cached. It is immutable, but can be deleted and created again.
const SCHEMA_TTL: Duration = Duration::from_secs(300);
const LAST_KNOWN_TTL: Duration = Duration::from_secs(86_400);
const MAX_CACHED: u64 = 2_000;

type Types = Vec<Arc<ExportedType>>;
type Key = (String, String);

pub struct ExportedType {
    pub group: String,
    pub resource: String,
    pub list_kind: String,
    pub served: Arc<ResourceType>,
    /// The OpenAPI schema of each of `served.versions`.
    pub schemas: Vec<Value>,
}

pub struct Exports {
    current: Cache<Key, Result<Types, Status>>,
    last_known: Cache<Key, Types>,
    /// Schemas by logical cluster and name.
    schemas: Cache<Key, Arc<ExportedType>>,
}

impl Default for Exports {
    fn default() -> Self {
        Self {
            current: Cache::new(MAX_CACHED),
            last_known: Cache::new(MAX_CACHED),
            schemas: Cache::new(MAX_CACHED),
        }
    }
}

impl Exports {
    /// The export's types. While it cannot be read, the last known ones are returned.
    pub(super) async fn types(
        self: &Arc<Self>,
        workspaces: &Arc<Workspaces>,
        export: &ExportReference,
    ) -> Result<Types, Status> {
        let key = (export.workspace.clone(), export.name.clone());
        let load = || async {
            // Read in a task that outlives the timeout, so that a slow provider's schemas still get cached.
            let (exports, workspaces, reference) = (self.clone(), workspaces.clone(), export.clone());
            let reading = tokio::spawn(async move { exports.read(&workspaces, &reference).await });
            let why = match timeout(READ_TIMEOUT, reading).await {
                Ok(Ok(Ok(types))) => return (Ok(types), EXPORT_TTL),
                Ok(Ok(Err(why))) => why,
                _ => format!("no answer within {READ_TIMEOUT:?}"),
            };
            let message = format!(
                "system binding: cannot read the APIExport {} in {}: {why}",
                export.name, export.workspace
            );
            warn_once(&message);
            match self.last_known.get(&key) {
                Some(types) => (Ok(types), EXPORT_TTL),
                None => (Err(Status::unavailable(message)), READ_TIMEOUT),
            }
        };
        self.current.get_or_load(key.clone(), load).await
    }

    pub async fn read(&self, workspaces: &Workspaces, export: &ExportReference) -> Result<Types, String> {
        let provider = workspaces.resolve(&export.workspace).await.map_err(|error| error.to_string())?;
        let object = get(&provider, "apiexports", &export.name).await?;
        let mut types = Types::new();
        for name in object["spec"]["latestResourceSchemas"].as_array().cloned().unwrap_or_default() {
            let key = (provider.name.clone(), name.as_str().unwrap_or_default().to_owned());
            if self.schemas.get(&key).is_none() {
                let schema = ExportedType::of(&get(&provider, "apiresourceschemas", &key.1).await?["spec"]);
                self.schemas.insert(key.clone(), Arc::new(schema), SCHEMA_TTL);
            }
            types.extend(self.schemas.get(&key).filter(|it| !it.served.versions.is_empty()));
        }
        self.last_known.insert(
            (export.workspace.clone(), export.name.clone()),
            types.clone(),
            LAST_KNOWN_TTL,
        );
        Ok(types)
    }
}

async fn get(provider: &Workspace, resource: &str, name: &str) -> Result<Value, String> {
    let url = provider.url(&format!("{APIS}/{resource}/{}", escape(name)));
    provider.backend.own.get_object(&url).await.map_err(|error| match error.code() {
        Some(403) => format!("vwproxy needs get on {resource}.apis.kcp.io there"),
        _ => error.to_string(),
    })
}

impl ExportedType {
    /// Builds the entries that kcp's discovery will have once the type is bound.
    fn of(spec: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (names, namespaced) = (&spec["names"], spec["scope"] == "Namespaced");
        let (resource, kind) = (text(&names["plural"]), text(&names["kind"]));
        let mut served: Vec<&Value> = spec["versions"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|version| version["served"] == true)
            .collect();
        served.sort_by_key(|version| std::cmp::Reverse(priority(&text(&version["name"]))));
        let entry = |name: String, singular: String| json!({"name": name, "singularName": singular, "namespaced": namespaced, "kind": kind});
        let version = |version: &&Value| {
            let mut own = entry(resource.clone(), text(&names["singular"]));
            for key in ["shortNames", "categories"].into_iter().filter(|key| names[key].is_array()) {
                own[key] = names[key].clone();
            }
            let status = version["subresources"]["status"]
                .is_object()
                .then(|| entry(format!("{resource}/status"), String::new()));
            Version { name: text(&version["name"]), resource: own, status }
        };
        Self {
            group: text(&spec["group"]),
            list_kind: names["listKind"].as_str().map_or(format!("{kind}List"), str::to_owned),
            served: Arc::new(ResourceType { namespaced, versions: served.iter().map(version).collect() }),
            schemas: served.iter().map(|version| version["schema"].clone()).collect(),
            resource,
        }
    }

    /// Whether this type matches the request's resource, version and scope.
    pub(super) fn serves(&self, request: &Resource) -> bool {
        let spans_namespaces = request.name.is_none() && request.verb != Verb::Create;
        request.is(&self.group, &self.resource)
            && self.served.version(&request.version).is_some()
            && (self.served.namespaced == request.namespace.is_some()
                || self.served.namespaced && spans_namespaces)
    }
}

/// Kubernetes' order of versions: stable, beta, alpha, and within each by number.
fn priority(version: &str) -> Option<(u8, u32, u32)> {
    let rest = version.strip_prefix('v')?;
    let staged = |(level, stage): (u8, &str)| {
        let (major, minor) = rest.split_once(stage)?;
        Some((level, major.parse().ok()?, minor.parse().ok()?))
    };
    rest.parse()
        .ok()
        .map(|major| (2, major, 0))
        .or_else(|| [(1, "beta"), (0, "alpha")].into_iter().find_map(staged))
}
