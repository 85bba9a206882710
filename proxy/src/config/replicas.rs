//! `replicas`: resources that consumer workspaces read from a source workspace.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    conflicts::{self, Entry, attribute},
    field::Field,
    pattern::PatternSet,
    selector::WorkspaceSelector,
};
use crate::api::{
    labels::Selector,
    names::{is_dns_label, is_rooted},
    qualified_resource,
};

/// A resource that consumers read from a source workspace.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ReplicaSpec {
    /// The replica's name in errors, in /status and in the vwproxy/replica annotation.
    pub name: String,
    /// The API group; "" for core types, which also need a labelSelector.
    pub group: String,
    /// The plural, lower-case resource name.
    pub resource: String,
    pub source: SourceSpec,
    /// Only objects that match this label selector are shared. Callers can narrow it, never widen it.
    pub label_selector: Option<String>,
    /// filter (default): show an object while the consumer has its namespace. reject: serve cluster-scoped types only.
    #[serde(default)]
    pub namespaced: Namespaced,
    /// Serve the replica only for requests that name these namespaces. Other requests go to the consumer.
    pub namespaces: Option<Vec<String>>,
    /// Serve the replica even where the consumer has the type itself, which hides the consumer's objects.
    #[serde(default)]
    pub shadow: bool,
    /// Keep ownerReferences, and the labels and annotations of kubectl, Helm, Flux and Argo CD.
    #[serde(default)]
    pub keep_bookkeeping: bool,
    /// Keep a copy of the objects in memory, and answer reads from it.
    #[serde(default)]
    pub cache: bool,
    pub consumers: WorkspaceSelector,
}

/// Where the objects are read from. Set either workspace or endpointSlice.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SourceSpec {
    /// The path of the workspace that holds the objects.
    pub workspace: Option<String>,
    pub endpoint_slice: Option<EndpointSlice>,
}

/// Read from kcp's replication, at the URLs of this CachedResourceEndpointSlice. Needs consumers.boundTo.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EndpointSlice {
    /// The path of the workspace that holds the slice.
    pub workspace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Namespaced {
    #[default]
    Filter,
    Reject,
}

impl ReplicaSpec {
    /// Whether this verified path can be a consumer. The workspace's type and bindings are not checked.
    pub fn has_consumer(&self, path: &str) -> bool {
        path != self.source.path() && self.consumers.has_path(path)
    }

    /// Whether a consumer's own type of the same name takes precedence over the replica.
    pub fn yields(&self) -> bool {
        !self.shadow && self.namespaces.is_none()
    }

    /// Whether the replica replaces all of a type that may also be in the consumer's own discovery.
    pub fn replaces(&self) -> bool {
        self.shadow || self.consumers.bound_to.is_some() && self.namespaces.is_none()
    }

    fn validate_resource(&self, at: &Field) {
        let Self { group, resource, .. } = self;
        at.get("group").api_group(group);
        at.get("resource").resource_name(resource);
        let reserved =
            [("", "namespaces"), ("apis.kcp.io", "apibindings"), ("core.kcp.io", "logicalclusters")];
        let message = format_args!("{resource} describe the workspace itself and cannot be replicas");
        at.get("resource").error_if(reserved.contains(&(group, resource)), message);
        match self.label_selector.as_deref().map(str::parse::<Selector>) {
            Some(Err(error)) => at.get("labelSelector").error(error),
            None if group.is_empty() && at.were_read(&["group"]) => {
                at.get("labelSelector").error("a core type needs one, so that nothing is shared by accident");
            }
            _ => {}
        }
    }

    fn validate_namespaces(&self, at: &Field) {
        let Some(namespaces) = &self.namespaces else { return };
        at.error_if(namespaces.is_empty(), "is empty; name a namespace or remove the key");
        at.error_if(self.shadow, "cannot be combined with shadow, which takes the whole type");
        at.error_if(self.namespaced == Namespaced::Reject, "cannot be combined with namespaced: reject");
        for (name, at) in at.items(namespaces) {
            at.error_if(!is_dns_label(name), format_args!("{name:?} is not a namespace name"));
        }
    }

    fn validate_source(&self, at: &Field) {
        match (&self.source.workspace, &self.source.endpoint_slice) {
            (Some(path), None) => at.get("source.workspace").workspace(path, is_rooted),
            (None, Some(slice)) => {
                let is_unbound = self.consumers.bound_to.is_none() && at.were_read(&["consumers.boundTo"]);
                let why =
                    "cannot be combined with source.endpointSlice, which kcp serves for each consumer apart";
                at.get("cache").error_if(self.cache, why);
                let at = at.get("source.endpointSlice");
                at.kcp_object(&slice.workspace, "name", &slice.name);
                at.error_if(is_unbound, "needs consumers.boundTo: kcp replicates to bound workspaces only");
            }
            (None, None) if !at.were_read(&["source.workspace", "source.endpointSlice"]) => {}
            _ => at.get("source").error("needs either workspace or endpointSlice"),
        }
        let is_source = |path: &String| path == self.source.path() && !path.is_empty();
        if let Some(index) = self.consumers.paths.iter().flatten().position(is_source) {
            at.get("consumers.paths").item(index).error("a source is never its own consumer");
        }
    }
}

impl SourceSpec {
    /// The workspace of the objects, or of the slice.
    pub fn path(&self) -> &str {
        let slice = self.endpoint_slice.as_ref().map(|slice| &slice.workspace);
        self.workspace.as_ref().or(slice).map_or("", String::as_str)
    }
}

impl std::fmt::Display for SourceSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.endpoint_slice {
            Some(slice) => write!(f, "endpoint slice {} in {}", slice.name, slice.workspace),
            None => f.write_str(self.path()),
        }
    }
}

pub fn validate(replicas: &[ReplicaSpec], at: &Field) {
    at.unique_names(replicas.iter().map(|replica| &replica.name));
    let mut comparable = Vec::new();
    for (replica, at) in at.items(replicas) {
        at.get("name").object_name(&replica.name);
        replica.validate_resource(&at);
        replica.validate_namespaces(&at.get("namespaces"));
        replica.validate_source(&at);
        let consumers = at.get("consumers");
        replica.consumers.validate(&consumers);
        if at.were_read(&["group", "resource", "namespaces"]) && WorkspaceSelector::was_read(&consumers) {
            let except = replica.consumers.except.iter().map(String::as_str).chain([replica.source.path()]);
            comparable.push((replica, consumers, PatternSet::new(except)));
        }
    }

    // Replicas for different exports do not conflict here. A workspace that binds both gets a 500.
    let entries = comparable.iter().enumerate().map(|(index, (replica, _, except))| Entry {
        attributes: vec![
            Some(attribute([&replica.group])),
            Some(attribute([&replica.resource])),
            replica.consumers.bound_to.as_ref().map(|it| attribute([&it.workspace])),
            replica.consumers.bound_to.as_ref().map(|it| attribute([&it.export])),
            replica.consumers.types.as_ref().map(attribute),
            replica.namespaces.as_ref().map(attribute),
        ],
        paths: replica.consumers.paths.as_deref(),
        except,
        effect: index,
    });
    for ((earlier, later), path) in conflicts::find(&entries.collect::<Vec<_>>()) {
        let ReplicaSpec { name, group, resource, .. } = comparable[earlier].0;
        let claimed = qualified_resource(group, resource);
        let fix = "separate the two with except or namespaces";
        comparable[later].1.conflict(format!("replica {name:?} also claims {claimed} in {path}; {fix}"));
    }
}
