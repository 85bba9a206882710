//! Mistakes in what a well-shaped config means.

mod policies;

use std::net::IpAddr;

use super::{
    BoundTo, Config, Mode, Namespaced, ReplicaSpec, file::WorkspaceSelector, pattern, report::Report,
};
use crate::api::{
    labels::Selector,
    names::{could_be_in_kcp, is_dns_label, is_dns_subdomain, is_rooted, is_workspace},
    qualified_resource,
};

const PATH_SYNTAX: &str = "segments of a-z, 0-9 and -, joined by colons, such as root:team";

pub fn validate(config: &Config, report: &mut Report) {
    let both_read = report.was_read("upstream") && report.was_read("clusters");
    if config.upstream.is_none() && config.clusters.is_empty() && both_read {
        report.error("", "nothing to proxy: set upstream.kubeconfig or clusters");
    }
    listeners(config, report);
    client_certificates(config, report);
    policies::validate(config, report);
    for (index, cluster) in config.clusters.iter().enumerate() {
        let key = format!("clusters[{index}].path");
        if !is_workspace(&cluster.path) {
            report.error(&key, format!("{:?} is not a path: use {PATH_SYNTAX}", cluster.path));
        } else if config.clusters[..index].iter().any(|other| other.path == cluster.path) {
            report.error(&key, format!("another cluster already stands at {}", cluster.path));
        }
    }
    if let Some(workspace) = &config.default_workspace {
        if !is_workspace(workspace) {
            report.error("defaultWorkspace", format!("{workspace:?} is not a path: use {PATH_SYNTAX}"));
        } else {
            reachable(config, workspace, could_be_in_kcp(workspace), "defaultWorkspace", report);
        }
    }
    for (index, replica) in config.replicas.iter().enumerate() {
        let key = format!("replicas[{index}]");
        resource(replica, &key, report);
        selection(replica, &key, report);
        source(config, replica, &key, report);
        consumers(config, replica, &format!("{key}.consumers"), report);
        for (earlier, other) in config.replicas[..index].iter().enumerate() {
            if other.name == replica.name {
                report.error(&format!("{key}.name"), format!("replicas[{earlier}] has the same name"));
            }
            let read = |index, field| report.was_read(&format!("replicas[{index}].{field}"));
            let comparable = ["group", "resource", "namespaces"]
                .into_iter()
                .chain(["consumers.paths", "consumers.types", "consumers.boundTo", "consumers.except"])
                .all(|field| read(index, field) && read(earlier, field));
            if comparable && let Some(path) = shared_consumer(other, replica) {
                let claimed = qualified_resource(&replica.group, &replica.resource);
                let message = format!(
                    "replica {:?} also claims {claimed} in {path}; separate the two with except or namespaces",
                    other.name
                );
                report.error(&format!("{key}.consumers"), message);
            }
        }
    }
}

fn listeners(config: &Config, report: &mut Report) {
    let addresses = [
        ("listen.address", Some(&config.listen.address)),
        ("admin.address", config.admin.as_ref().map(|admin| &admin.address)),
        ("admission.webhook.address", config.admission.webhook.as_ref().map(|webhook| &webhook.address)),
    ];
    let mut taken = Vec::new();
    for (key, address) in addresses {
        match address.map(|address| Config::socket_address(address)) {
            Some(Err(error)) => report.error(key, error),
            Some(Ok(address))
                if config.mode == Mode::Sidecar && key != "admin.address" && !address.ip().is_loopback() =>
            {
                report.error(key, "a sidecar listens on loopback only: use 127.0.0.1 or [::1]");
            }
            Some(Ok(address)) if address.port() != 0 => {
                match taken.iter().find(|(_, other)| *other == address) {
                    Some((other, _)) => report.error(key, format!("is the same as {other}")),
                    None => taken.push((key, address)),
                }
            }
            _ => {}
        }
    }
    for (index, host) in config.listen.hosts.iter().enumerate() {
        let key = format!("listen.hosts[{index}]");
        if config.listen.tls.is_some() {
            report.error(&key, "applies to the generated certificate only; remove it or listen.tls");
        } else if host.parse::<IpAddr>().is_err() && !is_dns_subdomain(host) {
            report.error(&key, format!("{host:?} is not a DNS name or an IP address"));
        }
    }
}

fn client_certificates(config: &Config, report: &mut Report) {
    if config.listen.client_ca_file.is_some() {
        if config.mode == Mode::Sidecar {
            report.error("listen.clientCAFile", "a sidecar accepts its own token only; remove the key");
        } else if config.request_header().is_none() && report.was_read("upstream.requestHeader") {
            let message =
                "needs upstream.requestHeader: certificate users are never served as vwproxy itself";
            report.error("listen.clientCAFile", message);
        }
    }
    for (index, group) in config.request_header().iter().flat_map(|keys| &keys.drop_groups).enumerate() {
        if group.is_empty() || group.strip_suffix('*').unwrap_or(group).contains('*') {
            let message = format!("{group:?} is not a group, or the start of one with * at its end");
            report.error(&format!("upstream.requestHeader.dropGroups[{index}]"), message);
        }
    }
}

fn resource(replica: &ReplicaSpec, key: &str, report: &mut Report) {
    let ReplicaSpec { name, group, resource, .. } = replica;
    object_name(name, &format!("{key}.name"), report);
    api_group(group, &format!("{key}.group"), report);
    resource_name(resource, &format!("{key}.resource"), report);
    let reserved = [("", "namespaces"), ("apis.kcp.io", "apibindings"), ("core.kcp.io", "logicalclusters")];
    if reserved.contains(&(group, resource)) {
        let message = format!("{resource} describe the workspace itself and cannot be replicas");
        report.error(&format!("{key}.resource"), message);
    }
}

fn api_group(group: &str, key: &str, report: &mut Report) {
    if matches!(group, "core" | "v1") {
        report.error(key, "write the core group as \"\"");
    } else if group.contains('*') {
        report.error(key, format!("{group:?} is a pattern; name each group"));
    } else if !group.is_empty() && !is_dns_subdomain(group) {
        report
            .error(key, format!("{group:?} is not an API group such as example.com; leave the version out"));
    }
}

fn resource_name(resource: &str, key: &str, report: &mut Report) {
    if !is_dns_label(resource) {
        report.error(key, format!("{resource:?} is not a plural, lower-case resource name such as widgets"));
    }
}

fn selection(replica: &ReplicaSpec, key: &str, report: &mut Report) {
    let selector_key = format!("{key}.labelSelector");
    match replica.label_selector.as_deref().map(str::parse::<Selector>) {
        Some(Err(error)) => report.error(&selector_key, error),
        None if replica.group.is_empty() && report.was_read(&format!("{key}.group")) => {
            report.error(&selector_key, "a core type needs one, so that nothing is shared by accident");
        }
        _ => {}
    }
    let Some(namespaces) = &replica.namespaces else {
        return;
    };
    let key = format!("{key}.namespaces");
    if namespaces.is_empty() {
        report.error(&key, "is empty; name a namespace or remove the key");
    }
    if replica.shadow {
        report.error(&key, "cannot be combined with shadow, which takes the whole type");
    }
    if replica.namespaced == Namespaced::Reject {
        report.error(&key, "cannot be combined with namespaced: reject");
    }
    for (index, namespace) in namespaces.iter().enumerate() {
        if !is_dns_label(namespace) {
            report.error(&format!("{key}[{index}]"), format!("{namespace:?} is not a namespace name"));
        }
    }
}

fn source(config: &Config, replica: &ReplicaSpec, key: &str, report: &mut Report) {
    let source_key = format!("{key}.source");
    match (&replica.source.workspace, &replica.source.endpoint_slice) {
        (Some(path), None) => workspace(config, path, &format!("{source_key}.workspace"), report),
        (None, Some(slice)) => {
            let slice_key = format!("{source_key}.endpointSlice");
            kcp_object(config, &slice.workspace, ("name", &slice.name), &slice_key, report);
            if replica.consumers.bound_to.is_none() && report.was_read(&format!("{key}.consumers.boundTo")) {
                report.error(&slice_key, "needs consumers.boundTo: kcp replicates to bound workspaces only");
            }
        }
        (None, None) if !all_read(&source_key, &["workspace", "endpointSlice"], report) => {}
        _ => report.error(&source_key, "needs either workspace or endpointSlice"),
    }
}

fn consumers(config: &Config, replica: &ReplicaSpec, key: &str, report: &mut Report) {
    selector(config, &replica.consumers, key, report);
    let source = replica.source.path();
    if let Some(index) =
        replica.consumers.paths.iter().flatten().position(|path| path == source && !path.is_empty())
    {
        report.error(&format!("{key}.paths[{index}]"), "a source is never its own consumer");
    }
}

fn selector(
    config: &Config,
    WorkspaceSelector { paths, types, bound_to, except }: &WorkspaceSelector,
    key: &str,
    report: &mut Report,
) {
    if paths.is_none()
        && types.is_none()
        && bound_to.is_none()
        && all_read(key, &["paths", "types", "boundTo"], report)
    {
        report.error(key, "needs at least one of paths, types and boundTo");
    }
    for (field, list) in [("paths", paths), ("types", types)] {
        if list.as_ref().is_some_and(Vec::is_empty) {
            report.error(&format!("{key}.{field}"), "is empty, so no workspace would match");
        }
    }
    for (field, patterns) in [("paths", paths.as_deref().unwrap_or_default()), ("except", except)] {
        for (index, pattern) in patterns.iter().enumerate() {
            let key = format!("{key}.{field}[{index}]");
            if !pattern.split(':').all(|segment| matches!(segment, "*" | "**") || is_dns_label(segment)) {
                let message =
                    format!("{pattern:?} is not a pattern: use {PATH_SYNTAX}, or * or ** as a whole segment");
                report.error(&key, message);
            } else {
                reachable(config, pattern, is_rooted(pattern) || pattern.starts_with('*'), &key, report);
            }
        }
    }
    for (index, name) in types.iter().flatten().enumerate() {
        if !is_workspace(name) || !is_rooted(name) || name == "root" {
            let message =
                format!("{name:?} is not a WorkspaceType's workspace and name, such as root:universal");
            report.error(&format!("{key}.types[{index}]"), message);
        }
    }
    if types.is_some() && config.upstream.is_none() && report.was_read("upstream") {
        report.error(&format!("{key}.types"), "only kcp's workspaces have types, and there is no upstream");
    }
    if let Some(BoundTo { workspace, export }) = bound_to {
        kcp_object(config, workspace, ("export", export), &format!("{key}.boundTo"), report);
    }
}

fn all_read(key: &str, fields: &[&str], report: &Report) -> bool {
    fields.iter().all(|field| report.was_read(&format!("{key}.{field}")))
}

/// A reference to one of kcp's own objects, by its workspace and its name.
fn kcp_object(config: &Config, path: &str, (field, name): (&str, &str), key: &str, report: &mut Report) {
    let path_key = format!("{key}.workspace");
    if config.clusters.iter().any(|cluster| cluster.path == path) {
        report.error(&path_key, format!("{path} is a plain cluster; this needs a workspace of kcp"));
    } else {
        workspace(config, path, &path_key, report);
    }
    object_name(name, &format!("{key}.{field}"), report);
}

fn object_name(name: &str, key: &str, report: &mut Report) {
    if !is_dns_subdomain(name) {
        report.error(key, format!("{name:?} is not a name of a-z, 0-9, - and ."));
    }
}

fn workspace(config: &Config, path: &str, key: &str, report: &mut Report) {
    if is_workspace(path) {
        reachable(config, path, is_rooted(path), key, report);
    } else {
        report.error(key, format!("{path:?} is not a path: use {PATH_SYNTAX}"));
    }
}

/// Reports a path or pattern that can match no workspace.
fn reachable(config: &Config, pattern: &str, fits_kcp: bool, key: &str, report: &mut Report) {
    let unread = |index| !report.was_read(&format!("clusters[{index}].path"));
    let unsure = !report.was_read("upstream") || (0..=config.clusters.len()).any(unread);
    if !unsure && let Some(error) = why_unreachable(config, pattern, fits_kcp) {
        report.error(key, error);
    }
}

/// Why no server has a workspace at `pattern`. `fits_kcp` says whether kcp could have one.
pub fn why_unreachable(config: &Config, pattern: &str, fits_kcp: bool) -> Option<String> {
    if config.clusters.iter().any(|cluster| pattern::matches(pattern, &cluster.path)) {
        None
    } else if config.upstream.is_none() {
        Some(format!("{pattern} is not among clusters, and there is no upstream"))
    } else {
        (!fits_kcp).then(|| format!("{pattern} must start at root or user:, as in root:{pattern}"))
    }
}

/// A workspace in which both replicas would claim the same request. Two different exports
/// count as apart; a workspace that binds both gets an error when it asks.
fn shared_consumer(a: &ReplicaSpec, b: &ReplicaSpec) -> Option<String> {
    let disjoint = |a: &Option<Vec<String>>, b: &Option<Vec<String>>| match (a, b) {
        (Some(a), Some(b)) => !a.iter().any(|name| b.contains(name)),
        _ => false,
    };
    let apart = disjoint(&a.namespaces, &b.namespaces)
        || disjoint(&a.consumers.types, &b.consumers.types)
        || matches!((&a.consumers.bound_to, &b.consumers.bound_to), (Some(a), Some(b)) if a != b);
    if apart || a.group != b.group || a.resource != b.resource {
        return None;
    }
    let exceptions = [a, b].map(|r| r.consumers.except.iter().map(String::as_str).chain([r.source.path()]));
    let exceptions: Vec<&str> = exceptions.into_iter().flatten().collect();
    pattern::common_path_of(a.consumers.paths.as_deref(), b.consumers.paths.as_deref(), &exceptions)
}
