//! `mappings` and `mounts`: the servers other than kcp to which requests may go.

use std::{collections::HashSet, path::PathBuf};

use http::uri::Authority;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, Mode, field::Field};

const CLUSTER: &str = "{cluster}";

/// Sends the requests under a path to another server. Unless that is upstream's own host, it gets the caller's user in headers, and never a token.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mapping {
    /// Whole segments at the start of a request's path. The longest match wins, and {cluster} matches a workspace.
    pub path: String,
    /// The server's URL. Its path is put before the request's.
    pub backend: String,
    /// The CA of the server's certificate. Default: upstream's.
    pub ca_file: Option<PathBuf>,
    /// The client certificate for this server. Default: that of upstream.requestHeader.
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// Default: X-Remote-User
    pub user_header: Option<String>,
    /// Default: X-Remote-Group
    pub group_header: Option<String>,
    /// Default: X-Remote-Extra-
    pub extra_header_prefix: Option<String>,
}

/// Follow Workspaces that are mounts, and send 503 for Workspaces that are Unavailable. Needs upstream.shards.route.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Mounts {
    /// Hosts to which a mount may lead, besides those of the Shards and the mappings, as host or host:port.
    pub hosts: Vec<String>,
    /// The CA of those hosts' certificates. Default: upstream's.
    pub ca_file: Option<PathBuf>,
}

impl Mapping {
    /// Whether this is the mapping for `/`, which takes what no other does.
    pub fn is_default(&self) -> bool {
        self.segments().next().is_none()
    }

    /// The segment of `path` that stands where this mapping has `{cluster}`.
    pub fn cluster_in<'a>(&self, path: &'a str) -> Option<&'a str> {
        path.split('/').nth(1 + self.segments().position(|segment| segment == CLUSTER)?)
    }

    fn matches(&self, path: &str) -> bool {
        let mut given = path.split('/').skip(1);
        self.segments()
            .all(|own| given.next().is_some_and(|it| it == own || own == CLUSTER && !it.is_empty()))
    }

    fn segments(&self) -> impl Iterator<Item = &str> {
        self.path.split('/').filter(|segment| !segment.is_empty())
    }

    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.ca_file, &mut self.cert_file, &mut self.key_file].into_iter().flatten()
    }
}

impl Config {
    /// The most specific mapping for a decoded path, with its index.
    pub fn mapping_for(&self, path: &str) -> Option<(usize, &Mapping)> {
        let matching = self.mappings.iter().enumerate().filter(|(_, mapping)| mapping.matches(path));
        matching.max_by_key(|(_, mapping)| (mapping.segments().count(), !mapping.path.contains(CLUSTER)))
    }
}

pub fn validate(config: &Config, root: &Field) {
    let mut paths = HashSet::new();
    for (mapping, at) in root.get("mappings").items(&config.mappings) {
        let (Mapping { path, .. }, segments) = (mapping, mapping.segments().collect::<Vec<_>>());
        let is_odd = |segment: &&str| *segment != CLUSTER && segment.contains(['{', '}', '%', '?', ' ']);
        if !path.starts_with('/') || segments.iter().any(is_odd) {
            at.get("path")
                .error(format!("{path:?} is not a path such as /services/metrics or /logs/{CLUSTER}"));
        } else if matches!(segments.first(), Some(&("clusters" | "shards"))) {
            at.get("path").error(format!("{path:?} is kcp's own; a mapping cannot take it"));
        } else if !paths.insert(segments) {
            at.get("path").conflict(format!("another mapping has the path {path:?}"));
        }
        at.get("backend").https_url(&mapping.backend);
        at.error_if(
            mapping.cert_file.is_some() != mapping.key_file.is_some(),
            "needs both certFile and keyFile, or neither",
        );
        for (key, name) in [
            ("userHeader", &mapping.user_header),
            ("groupHeader", &mapping.group_header),
            ("extraHeaderPrefix", &mapping.extra_header_prefix),
        ] {
            name.iter().for_each(|name| at.get(key).header_name(name));
        }
    }
    for (host, at) in root.get("mounts.hosts").items(config.mounts.iter().flat_map(|mounts| &mounts.hosts)) {
        let is_host = host.parse::<Authority>().is_ok() && !host.contains(['@', '*']);
        at.error_if(!is_host, format_args!("{host:?} is not a host such as edge.example.com:6443"));
    }
    let lacks_routes = config.mounts.is_some() && !config.routes_to_shards();
    root.get("mounts")
        .error_if(lacks_routes, "needs upstream.shards.route; without that, kcp follows mounts itself");
    for (key, is_set) in [("mappings", !config.mappings.is_empty()), ("mounts", config.mounts.is_some())] {
        if is_set && config.mode == Mode::Sidecar {
            root.get(key).error("a sidecar has no user to name to another server; remove the key");
        } else if is_set {
            root.needs_request_header(config, key);
        }
    }
}
