//! `upstream`, `clusters`, `sidecar` and `defaultWorkspace`: the servers behind the proxy, and its credentials.

use std::{collections::HashSet, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Config,
    field::{Field, PATH_SYNTAX},
};
use crate::api::names::{could_be_in_kcp, is_workspace};

/// The kcp server to forward to: one shard, or the front proxy.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Upstream {
    /// A kubeconfig with kcp's address and CA, and the proxy's own credentials. A /clusters/... suffix is dropped.
    pub kubeconfig: PathBuf,
    /// The kubeconfig's context to use. Default: its current context.
    pub context: Option<String>,
    pub request_header: Option<RequestHeader>,
    pub shards: Option<ShardsSpec>,
    #[serde(default)]
    pub callers: Callers,
    /// Send upstream only the requests for a workspace. Any other path needs a mapping, or gets 404.
    #[serde(default)]
    pub only_workspaces: bool,
}

/// Where callers' requests go, if that differs from where the proxy's own do.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Callers {
    /// Another URL of the same kcp. Default: the kubeconfig's server.
    pub server: Option<String>,
    /// Default: the kubeconfig's CA.
    pub ca_file: Option<PathBuf>,
}

/// The client certificate with which the proxy passes the users that it has authenticated on in X-Remote-* headers. The CA in kcp's --requestheader-client-ca-file must sign it.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RequestHeader {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// Groups to leave out of X-Remote-Group. A trailing * matches any suffix.
    #[serde(default = "privileged_groups")]
    pub drop_groups: Vec<String>,
    /// The only groups to put into X-Remote-Group, unless they are dropped. A trailing * matches any suffix. Default: all.
    #[serde(default)]
    pub pass_on_groups: Vec<String>,
}

fn privileged_groups() -> Vec<String> {
    ["masters", "kcp:logical-cluster-admin", "kcp:initializer:*", "kcp:terminator:*"]
        .map(|group| format!("system:{group}"))
        .into()
}

/// Track all workspaces with one wildcard watch per shard and type, instead of watches for each workspace.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShardsSpec {
    /// A kubeconfig with the root shard's address, the shards' CA, and a system:masters user that every shard accepts.
    pub kubeconfig: PathBuf,
    /// The kubeconfig's context to use. Default: its current context.
    pub context: Option<String>,
    /// Send each request to the shard that has its workspace, in place of kcp-front-proxy.
    #[serde(default)]
    pub route: bool,
}

/// The user that the application runs as in sidecar mode. Default: the proxy's own identity.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sidecar {
    pub kubeconfig: PathBuf,
    /// The kubeconfig's context to use. Default: its current context.
    pub context: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// The workspace path under which the cluster is served.
    pub path: String,
    /// A kubeconfig with the cluster's address and CA, and the proxy's own credentials for it.
    pub kubeconfig: PathBuf,
    /// The kubeconfig's context to use. Default: its current context.
    pub context: Option<String>,
}

pub fn validate(config: &Config, root: &Field) {
    if config.upstream.is_none() && config.clusters.is_empty() && root.were_read(&["upstream", "clusters"]) {
        root.error("nothing to proxy: set upstream.kubeconfig or clusters");
    }
    if let Some(keys) = config.request_header() {
        for (key, groups) in [("dropGroups", &keys.drop_groups), ("passOnGroups", &keys.pass_on_groups)] {
            for (group, at) in root.get("upstream.requestHeader").get(key).items(groups) {
                if group.is_empty() || group.strip_suffix('*').unwrap_or(group).contains('*') {
                    at.error(format!("{group:?} is not a group, or the start of one with * at its end"));
                }
            }
        }
    }
    if let Some(server) = config.upstream.as_ref().and_then(|upstream| upstream.callers.server.as_ref()) {
        root.get("upstream.callers.server").https_url(server);
    }
    let mut paths = HashSet::new();
    for (Cluster { path, .. }, at) in root.get("clusters").items(&config.clusters) {
        if !is_workspace(path) {
            at.get("path").error(format!("{path:?} is not a path: use {PATH_SYNTAX}"));
        } else if !paths.insert(path) {
            at.get("path").conflict(format!("another cluster already stands at {path}"));
        }
    }
    if let Some(workspace) = &config.default_workspace {
        root.get("defaultWorkspace").workspace(workspace, could_be_in_kcp);
    }
}
