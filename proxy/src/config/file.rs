//! The keys. Doc comments here become the JSON Schema's descriptions.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use schemars::{JsonSchema, generate::SchemaSettings};
use serde::Deserialize;

use super::{
    Limits, Log, Timeouts, pattern,
    policies::{AdmissionSpec, ApiPolicy, ClassesSpec, SystemBinding},
};
use crate::api::names::is_rooted;

/// Configuration of vwproxy. Relative paths start at this file's folder.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(title = "vwproxy ProxyConfig")]
pub struct Config {
    #[schemars(extend("enum" = ["vwproxy/v1"]))]
    api_version: Option<String>,
    #[schemars(extend("enum" = ["ProxyConfig"]))]
    kind: Option<String>,
    /// gateway (default): callers bring their own credentials. sidecar: one local application runs as one user.
    #[serde(default)]
    pub mode: Mode,
    /// Holds the generated CA, the serving pair and a sidecar's kubeconfig. Default: .vwproxy
    #[serde(default)]
    #[schemars(transform = without_default)]
    pub state_dir: PathBuf,
    #[serde(default)]
    pub listen: Listen,
    pub admin: Option<Admin>,
    pub upstream: Option<Upstream>,
    pub sidecar: Option<Sidecar>,
    /// Plain Kubernetes clusters that stand as workspaces.
    #[serde(default)]
    pub clusters: Vec<Cluster>,
    /// The workspace of requests without /clusters/.
    pub default_workspace: Option<String>,
    #[serde(default)]
    pub replicas: Vec<ReplicaSpec>,
    #[serde(default)]
    pub api_policies: Vec<ApiPolicy>,
    #[serde(default)]
    pub system_bindings: Vec<SystemBinding>,
    #[serde(default)]
    pub admission: AdmissionSpec,
    #[serde(default)]
    pub classes: Vec<ClassesSpec>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub timeouts: Timeouts,
    #[serde(default)]
    pub log: Log,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Gateway,
    Sidecar,
}

/// Where clients connect. Always TLS.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    /// IP address and port.
    pub address: String,
    pub tls: Option<TlsFiles>,
    /// More DNS names and IP addresses for the generated certificate.
    pub hosts: Vec<String>,
    /// Accept client certificates that this CA has signed. Needs upstream.requestHeader.
    #[serde(rename = "clientCAFile")]
    pub client_ca_file: Option<PathBuf>,
    /// Compress rewritten answers of 128 KiB or more, for clients that accept gzip.
    pub gzip: bool,
}

/// Your own serving pair, in PEM. Omitted: one is generated in stateDir.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TlsFiles {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// The CA that generated kubeconfigs trust. Default: the last certificate in certFile.
    pub ca_file: Option<PathBuf>,
}

/// Plain HTTP: /livez, /readyz, /metrics, /status. Default: 127.0.0.1:9090, if it is free.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    /// IP address and port.
    pub address: String,
}

/// kcp: one shard, or its front proxy.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Upstream {
    /// kcp's address and CA, and the proxy's own identity. A /clusters/... suffix is dropped.
    pub kubeconfig: PathBuf,
    /// Default: the kubeconfig's current context.
    pub context: Option<String>,
    pub request_header: Option<RequestHeader>,
    pub shards: Option<ShardsSpec>,
}

/// The pair under which certificate users are relayed as X-Remote-*. kcp's --requestheader-client-ca-file must sign it.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RequestHeader {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// Groups that are not relayed. A trailing * matches any rest.
    #[serde(default = "privileged_groups")]
    pub drop_groups: Vec<String>,
}

fn privileged_groups() -> Vec<String> {
    ["masters", "kcp:logical-cluster-admin", "kcp:initializer:*", "kcp:terminator:*"]
        .map(|group| format!("system:{group}"))
        .into()
}

/// Follow all workspaces with one watch per shard and type, instead of watches for each workspace.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShardsSpec {
    /// The root shard's address, the shards' CA, and a user in system:masters whom every shard accepts.
    pub kubeconfig: PathBuf,
    /// Default: the kubeconfig's current context.
    pub context: Option<String>,
    /// Send each request to the shard that has its workspace, in place of kcp-front-proxy.
    #[serde(default)]
    pub route: bool,
}

/// Whom the application runs as in sidecar mode. Default: the proxy's own identity.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sidecar {
    pub kubeconfig: PathBuf,
    /// Default: the kubeconfig's current context.
    pub context: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// The workspace path under which the cluster is served.
    pub path: String,
    /// The cluster's address and CA, and the proxy's own identity there.
    pub kubeconfig: PathBuf,
    /// Default: the kubeconfig's current context.
    pub context: Option<String>,
}

/// A resource that consumers read from a source workspace.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ReplicaSpec {
    /// Shown in errors, in /status and in the vwproxy/replica annotation.
    pub name: String,
    /// The API group; "" for core types, which also need a labelSelector.
    pub group: String,
    /// The plural, lower-case resource name.
    pub resource: String,
    pub source: SourceSpec,
    /// Only objects that match are shared. Callers can narrow it, never widen it.
    pub label_selector: Option<String>,
    /// filter (default): show an object while the consumer has its namespace. reject: serve cluster-scoped types only.
    #[serde(default)]
    pub namespaced: Namespaced,
    /// Take only the requests that name these namespaces, and leave the rest to the consumer.
    pub namespaces: Option<Vec<String>>,
    /// Take the whole type, even where the consumer serves it itself.
    #[serde(default)]
    pub shadow: bool,
    /// Keep ownerReferences and kubectl's, Helm's and Argo CD's annotations.
    #[serde(default)]
    pub keep_bookkeeping: bool,
    pub consumers: WorkspaceSelector,
}

/// Exactly one of the two keys.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SourceSpec {
    /// The path of the workspace that holds the objects.
    pub workspace: Option<String>,
    pub endpoint_slice: Option<EndpointSlice>,
}

/// Read through kcp's replication, by a CachedResourceEndpointSlice. Needs consumers.boundTo.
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

/// The workspaces that match every key given. Needs paths, types or boundTo.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WorkspaceSelector {
    /// In a path, * is one segment and ** is one or more.
    pub paths: Option<Vec<String>>,
    /// Workspace types, such as root:universal. A type that extends one does not match it.
    pub types: Option<Vec<String>>,
    pub bound_to: Option<BoundTo>,
    /// Paths that never match.
    #[serde(default)]
    pub except: Vec<String>,
}

/// Workspaces with a bound APIBinding to this APIExport.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BoundTo {
    /// The path of the export's workspace.
    pub workspace: String,
    pub export: String,
}

impl Default for Listen {
    fn default() -> Self {
        Self {
            address: "127.0.0.1:8443".into(),
            tls: None,
            hosts: Vec::new(),
            client_ca_file: None,
            gzip: false,
        }
    }
}

impl Config {
    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        if self.state_dir.as_os_str().is_empty() {
            self.state_dir = ".vwproxy".into();
        }
        let mut paths = vec![&mut self.state_dir];
        if let Some(upstream) = &mut self.upstream {
            paths.push(&mut upstream.kubeconfig);
            paths.extend(upstream.shards.iter_mut().map(|shards| &mut shards.kubeconfig));
            if let Some(pair) = &mut upstream.request_header {
                paths.extend([&mut pair.cert_file, &mut pair.key_file]);
            }
        }
        paths.extend(&mut self.listen.client_ca_file);
        paths.extend(self.sidecar.iter_mut().map(|sidecar| &mut sidecar.kubeconfig));
        paths.extend(self.clusters.iter_mut().map(|cluster| &mut cluster.kubeconfig));
        if let Some(tls) = &mut self.listen.tls {
            paths.extend([&mut tls.cert_file, &mut tls.key_file]);
            paths.extend(&mut tls.ca_file);
        }
        for path in paths {
            *path = folder.join(&*path);
        }
    }

    pub fn request_header(&self) -> Option<&RequestHeader> {
        self.upstream.as_ref()?.request_header.as_ref()
    }

    pub fn routes_to_shards(&self) -> bool {
        self.upstream.iter().flat_map(|upstream| &upstream.shards).any(|shards| shards.route)
    }

    /// Whether a workspace so spelled can verify as nothing but this very path.
    pub fn is_path(&self, workspace: &str) -> bool {
        is_rooted(workspace) || self.clusters.iter().any(|cluster| cluster.path == workspace)
    }

    /// Of each replica and policy. `None` stands for all workspaces.
    pub fn selectors(&self) -> impl Iterator<Item = Option<&WorkspaceSelector>> {
        let required = (self.replicas.iter().map(|it| &it.consumers))
            .chain(self.api_policies.iter().map(|it| &it.workspaces))
            .chain(self.system_bindings.iter().map(|it| &it.workspaces))
            .chain(self.classes.iter().map(|it| &it.workspaces));
        required.map(Some).chain(self.admission.rules.iter().map(|it| it.workspaces.as_ref()))
    }

    /// The first key in which `new` differs and that a running process cannot change.
    pub fn needs_restart(&self, new: &Self) -> Option<&'static str> {
        let differences = [
            ("mode", self.mode != new.mode),
            ("stateDir", self.state_dir != new.state_dir),
            ("listen.address", self.listen.address != new.listen.address),
            ("admin.address", self.admin != new.admin),
            ("admission.webhook.address", self.admission.webhook != new.admission.webhook),
        ];
        differences.into_iter().find_map(|(key, differs)| differs.then_some(key))
    }

    /// Reads `IP:port`, `localhost:port`, or `:port` for every interface.
    pub fn socket_address(text: &str) -> Result<SocketAddr, String> {
        let address = match text.rsplit_once(':') {
            Some(("", port)) => port.parse().ok().map(|port| (Ipv4Addr::UNSPECIFIED, port).into()),
            Some(("localhost", port)) => port.parse().ok().map(|port| (Ipv4Addr::LOCALHOST, port).into()),
            _ => text.parse().ok(),
        };
        address.ok_or_else(|| format!("{text:?} is not an IP address and port, such as 127.0.0.1:8443"))
    }
}

impl ReplicaSpec {
    /// Whether the workspace with this verified path gets the replica, its type and bindings aside.
    pub fn has_consumer(&self, path: &str) -> bool {
        path != self.source.path() && self.consumers.has_path(path)
    }

    /// Whether a consumer's own type of the same name wins over the replica.
    pub fn yields(&self) -> bool {
        !self.shadow && self.namespaces.is_none()
    }

    /// Whether the replica stands in for the whole of a type that the consumer may also list.
    pub fn replaces(&self) -> bool {
        self.shadow || self.consumers.bound_to.is_some() && self.namespaces.is_none()
    }
}

impl WorkspaceSelector {
    /// Whether the workspace with this verified path matches, its type and bindings aside.
    pub fn has_path(&self, path: &str) -> bool {
        let any = |patterns: &[String]| patterns.iter().any(|p| pattern::matches(p, path));
        self.paths.as_deref().is_none_or(any) && !any(&self.except)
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

pub fn schema() -> serde_json::Value {
    let mut settings = SchemaSettings::draft07();
    settings.inline_subschemas = true;
    settings.into_generator().into_root_schema_for::<Config>().to_value()
}

pub(super) fn without_default(schema: &mut schemars::Schema) {
    schema.remove("default");
}
