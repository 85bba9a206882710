//! The syntax of Kubernetes and kcp names.

fn is_word(text: &str, edge: fn(&u8) -> bool, inner: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.len() <= 63
        && bytes.first().is_some_and(edge)
        && bytes.last().is_some_and(edge)
        && bytes.iter().all(|byte| edge(byte) || inner.contains(byte))
}

/// A namespace, a resource, or one segment of a workspace path.
pub fn is_dns_label(text: &str) -> bool {
    is_word(text, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), b"-")
}

pub fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_word(text, u8::is_ascii_alphanumeric, b"-_.")
}

pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').unwrap_or(("x", text));
    is_dns_subdomain(prefix) && !name.is_empty() && is_label_value(name)
}

/// A logical cluster name, or a path of them. The length bounds cache keys.
pub fn is_workspace(text: &str) -> bool {
    text.len() <= 2048 && text.split(':').all(is_dns_label)
}

/// Whether kcp could know this workspace: `team` is a slip for `root:team`, since generated names have 16 characters.
pub fn could_be_in_kcp(workspace: &str) -> bool {
    is_rooted(workspace)
        || workspace.split(':').next().is_some_and(|name| name == "system" || name.len() == 16)
}

/// A path that kcp resolves from the top. Other paths start at an arbitrary cluster name.
pub fn is_rooted(path: &str) -> bool {
    path == "root" || path.starts_with("root:") || path.starts_with("user:")
}

/// A group that every kcp workspace has from kcp itself, so that nothing in it is a namespaced virtual resource.
pub fn is_built_in(group: &str) -> bool {
    const KUBERNETES: [&str; 9] = [
        "admissionregistration",
        "apiextensions",
        "authentication",
        "authorization",
        "certificates",
        "coordination",
        "events",
        "flowcontrol.apiserver",
        "rbac.authorization",
    ];
    const KCP: [&str; 5] = ["apis", "cache", "core", "tenancy", "topology"];
    group.is_empty()
        || group.strip_suffix(".k8s.io").is_some_and(|name| KUBERNETES.contains(&name))
        || group.strip_suffix(".kcp.io").is_some_and(|name| KCP.contains(&name))
}
