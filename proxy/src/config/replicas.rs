//! `replicas`: resources that consumer workspaces read from a source workspace.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    conflicts::{self, Entry, attribute},
    field::{Field, first_error},
    pattern::PatternSet,
    selector::WorkspaceSelector,
    shares::ShareId,
};
use crate::api::{
    labels::Selector,
    names::{is_dns_label, is_label_key, is_rooted},
    qualified_resource,
};

const MAX_KEEP_DEPTH: usize = 32;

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
    /// Show the replica in these namespaces only. Without merge, it hides the consumer's own objects there.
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
    /// Show the objects beside the consumer's own. Where names collide, the consumer's own wins.
    #[serde(default)]
    pub merge: bool,
    /// Show the objects of this source namespace in each of the consumer's namespaces, and no others.
    pub from_namespace: Option<String>,
    /// A label key. An object shows only in the consumer whose logical cluster name is that label's value.
    pub consumer_label: Option<String>,
    /// The only fields that a consumer gets, each as a list of keys, such as [spec, cores] or [data, ca.crt].
    pub keep: Option<Vec<Vec<String>>>,
    pub consumers: WorkspaceSelector,
    #[serde(skip)]
    pub share: Option<ShareId>,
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
        !self.merge && (self.share.is_some() || !self.shadow && self.namespaces.is_none())
    }

    /// Whether a consumer gets anything other than the source's selected objects, filtered by namespace.
    /// A Share always counts, since only a view's watch can send DELETED events when the source no longer may be read.
    pub fn is_view(&self) -> bool {
        let is_shaped = self.from_namespace.is_some() || self.consumer_label.is_some() || self.keep.is_some();
        self.merge || is_shaped || self.share.is_some()
    }

    /// Whether service-account tokens are left out, whatever their labels.
    pub fn withholds_tokens(&self) -> bool {
        self.share.is_some() && self.group.is_empty() && self.resource == "secrets"
    }

    /// Whether the replica's objects may show in this namespace of a consumer. `None` is the cluster scope.
    pub fn shows_in(&self, namespace: Option<&str>) -> bool {
        self.namespaces.as_ref().is_none_or(|names| names.iter().any(|name| Some(&**name) == namespace))
    }

    /// Whether the replica takes the requests that name this namespace, or with `None`, those that name none.
    pub fn claims(&self, namespace: Option<&str>) -> bool {
        self.shows_in(namespace) || if self.merge { namespace.is_none() } else { self.share.is_some() }
    }

    /// Whether the replica makes sense only for a namespaced type.
    pub fn names_namespaces(&self) -> bool {
        self.namespaces.is_some() || self.from_namespace.is_some()
    }

    /// Why one request cannot get the objects of both replicas, which are of one type. `None` if they add up.
    pub fn why_not_with(&self, other: &Self) -> Option<&'static str> {
        if self.source != other.source {
            Some("only replicas of one source add up, so separate the two with except or namespaces")
        } else {
            (self.merge != other.merge).then_some("to have them add up, give merge to both or to neither")
        }
    }

    /// Whether the replica replaces all of a type that may also be in the consumer's own discovery.
    pub fn replaces(&self) -> bool {
        self.shadow || self.consumers.bound_to.is_some() && self.share.is_none() && self.yields()
    }

    /// The first error in the keys that a Share's `spec` has in common with a replica of the config.
    pub fn first_error_as_share(&self) -> Option<String> {
        first_error("spec", |at| {
            at.get("group").api_group(&self.group);
            at.get("resource").resource_name(&self.resource);
            self.validate_namespaces(&at.get("namespaces"));
            self.validate_view(at);
            self.consumers.validate(&at.get("consumers"));
        })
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

    fn validate_view(&self, at: &Field) {
        let message = "cannot be combined with shadow, which hides the consumer's own objects";
        at.get("merge").error_if(self.merge && self.shadow, message);
        if let Some(name) = &self.from_namespace {
            let at = at.get("fromNamespace");
            at.error_if(!is_dns_label(name), format_args!("{name:?} is not a namespace name"));
            at.error_if(self.namespaced == Namespaced::Reject, "cannot be combined with namespaced: reject");
        }
        if let Some(key) = self.consumer_label.as_ref().filter(|key| !is_label_key(key)) {
            at.get("consumerLabel").error(format!("{key:?} is not a label key such as example.com/tenant"));
        }
        let Some(paths) = &self.keep else { return };
        at.get("keep").error_if(paths.is_empty(), "is empty; name a field, or remove the key to share all");
        for (path, at) in at.get("keep").items(paths).filter(|(_, at)| !at.has_unread()) {
            why_not_kept(path).inspect(|why| at.error(why));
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

fn why_not_kept(path: &[String]) -> Option<String> {
    let keys: Vec<&str> = path.iter().map(String::as_str).collect();
    Some(match keys[..] {
        _ if keys.is_empty() || keys.contains(&"") => "is not a list of keys, such as [spec, cores]".into(),
        _ if keys.len() > MAX_KEEP_DEPTH => format!("has more than {MAX_KEEP_DEPTH} keys"),
        [first, ..] if first.contains('.') => {
            format!("needs each key as an item of its own: [{}]", first.trim_matches('.').replace('.', ", "))
        }
        ["metadata"] | ["metadata", "annotations"] => {
            "would include annotations into which tools copy the whole object; name each one to keep".into()
        }
        ["metadata", "managedFields", ..]
        | ["metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration"] => {
            "would reveal the fields that are left out".into()
        }
        _ => return None,
    })
}

pub fn validate(replicas: &[ReplicaSpec], at: &Field) {
    at.unique_names(replicas.iter().map(|replica| &replica.name));
    let mut comparable = Vec::new();
    for (replica, at) in at.items(replicas) {
        at.get("name").object_name(&replica.name);
        replica.validate_resource(&at);
        replica.validate_namespaces(&at.get("namespaces"));
        replica.validate_view(&at);
        replica.validate_source(&at);
        let consumers = at.get("consumers");
        replica.consumers.validate(&consumers);
        if at.were_read(&["group", "resource", "namespaces"]) && WorkspaceSelector::was_read(&consumers) {
            let except = replica.consumers.except.iter().map(String::as_str).chain([replica.source.path()]);
            comparable.push((replica, consumers, PatternSet::new(except)));
        }
    }

    // Replicas for different exports do not conflict here. A workspace that binds both gets a 500.
    let entries = comparable.iter().map(|(replica, _, except)| Entry {
        attributes: vec![
            Some(attribute([&replica.group])),
            Some(attribute([&replica.resource])),
            replica.consumers.bound_to.as_ref().map(|it| attribute([&it.workspace])),
            replica.consumers.bound_to.as_ref().map(|it| attribute([&it.export])),
            replica.consumers.types.as_ref().map(attribute),
            // "" stands for the requests that name no namespace.
            replica
                .namespaces
                .as_ref()
                .map(|names| attribute(names).into_iter().chain(replica.merge.then_some("")).collect()),
        ],
        paths: replica.consumers.paths.as_deref(),
        except,
        effect: (&replica.source, replica.merge),
    });
    for ((earlier, later), path) in conflicts::find(&entries.collect::<Vec<_>>()) {
        let other @ ReplicaSpec { name, group, resource, .. } = comparable[earlier].0;
        let claimed = qualified_resource(group, resource);
        let fix = other.why_not_with(comparable[later].0).unwrap_or_default();
        comparable[later].1.conflict(format!("replica {name:?} also claims {claimed} in {path}; {fix}"));
    }
}
