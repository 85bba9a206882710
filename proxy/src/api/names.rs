//! The syntax of Kubernetes and kcp names.

/// Whether `text` has 1 to 63 bytes, starts and ends with a byte that `edge` accepts, and otherwise has only
/// such bytes and those in `inner`.
fn is_word(text: &str, edge: fn(&u8) -> bool, inner: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.len() <= 63
        && bytes.first().is_some_and(edge)
        && bytes.last().is_some_and(edge)
        && bytes.iter().all(|byte| edge(byte) || inner.contains(byte))
}

/// Whether `text` is an RFC 1123 label, as a namespace, a resource and each segment of a workspace path must
/// be.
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

/// Whether `text` is a logical cluster name or a workspace path. The length limit bounds the size of cache
/// keys.
pub fn is_workspace(text: &str) -> bool {
    text.len() <= 2048 && text.split(':').all(is_dns_label)
}

/// Whether a workspace of this name or path could exist in kcp. Generated cluster names have 16 characters,
/// so `team` cannot, and is probably a typo for `root:team`.
pub fn could_be_in_kcp(workspace: &str) -> bool {
    is_rooted(workspace)
        || workspace.split(':').next().is_some_and(|name| name == "system" || name.len() == 16)
}

/// Whether `path` starts at `root` or at a home workspace. Any other path starts with a logical cluster name.
pub fn is_rooted(path: &str) -> bool {
    path == "root" || path.starts_with("root:") || path.starts_with("user:")
}

/// Whether two hosts of `https` URLs are the same, with the default port filled in.
pub fn is_same_host(a: &http::uri::Authority, b: &http::uri::Authority) -> bool {
    a.host().eq_ignore_ascii_case(b.host()) && a.port_u16().unwrap_or(443) == b.port_u16().unwrap_or(443)
}

/// The groups in `k8s.io` that kcp itself serves.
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

/// The named groups of Kubernetes that kcp itself serves.
pub fn built_in_groups() -> impl Iterator<Item = String> {
    KUBERNETES.into_iter().map(|name| format!("{name}.k8s.io"))
}

/// Whether kcp itself serves `group` in every workspace. Such a group has no namespaced virtual resources.
pub fn is_built_in(group: &str) -> bool {
    const KCP: [&str; 5] = ["apis", "cache", "core", "tenancy", "topology"];
    group.is_empty()
        || group.strip_suffix(".k8s.io").is_some_and(|name| KUBERNETES.contains(&name))
        || group.strip_suffix(".kcp.io").is_some_and(|name| KCP.contains(&name))
}
