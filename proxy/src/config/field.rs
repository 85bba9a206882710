//! A key of the config under validation, and the checks that several features share.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    fmt::Display,
};

use http::{HeaderName, Uri};

use super::{Config, pattern, report::Report};
use crate::api::names::{is_dns_label, is_dns_subdomain, is_rooted, is_workspace};

pub const PATH_SYNTAX: &str = "segments of a-z, 0-9 and -, joined by colons, such as root:team";

/// Reports errors at one key, such as `replicas[0].source`.
pub struct Field<'a> {
    pub key: String,
    report: &'a RefCell<Report>,
    /// `None` if `upstream` or `clusters` could not be read.
    servers: Option<&'a Servers<'a>>,
}

/// The servers that workspaces can be on.
pub struct Servers<'a> {
    has_kcp: bool,
    cluster_paths: BTreeSet<&'a str>,
}

/// Calls `validate` with the field of the whole document.
pub fn with_root(config: &Config, report: &mut Report, validate: impl FnOnce(&Field)) {
    let were_read = report.was_read("upstream")
        && (0..=config.clusters.len()).all(|index| report.was_read(&format!("clusters[{index}].path")));
    let (servers, shared) = (were_read.then(|| Servers::of(config)), RefCell::new(std::mem::take(report)));
    validate(&Field { key: String::new(), report: &shared, servers: servers.as_ref() });
    *report = shared.into_inner();
}

/// Validates something that is not in the config file, and returns its first error.
pub fn first_error(key: &str, validate: impl FnOnce(&Field)) -> Option<String> {
    let report = RefCell::default();
    validate(&Field { key: key.into(), report: &report, servers: None });
    report.into_inner().to_string().lines().next().map(str::to_owned)
}

impl Field<'_> {
    pub fn get(&self, name: &str) -> Self {
        Self { key: if self.key.is_empty() { name.into() } else { format!("{}.{name}", self.key) }, ..*self }
    }

    pub fn item(&self, index: usize) -> Self {
        Self { key: format!("{}[{index}]", self.key), ..*self }
    }

    /// Pairs each item of this list with its field.
    pub fn items<T>(&self, list: impl IntoIterator<Item = T>) -> impl Iterator<Item = (T, Self)> {
        list.into_iter().enumerate().map(|(index, item)| (item, self.item(index)))
    }

    pub fn were_read(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.report.borrow().was_read(&self.get(name).key))
    }

    pub fn has_unread(&self) -> bool {
        self.report.borrow().has_unread_below(&self.key)
    }

    pub fn error(&self, message: impl Display) {
        self.report.borrow_mut().error(&self.key, message);
    }

    pub fn error_if(&self, is_wrong: bool, message: impl Display) {
        if is_wrong {
            self.error(message);
        }
    }

    /// Reports a conflict with another entry. Unlike an error, it is repeated for each use of an anchor.
    pub fn conflict(&self, message: impl Display) {
        self.report.borrow_mut().conflict(&self.key, message);
    }

    /// Reports each item of this list whose `name` key repeats an earlier item's.
    pub fn unique_names<'n>(&self, names: impl Iterator<Item = &'n String>) {
        let mut first = HashMap::new();
        for (index, name) in names.enumerate().filter(|(_, name)| !name.is_empty()) {
            let first = *first.entry(name).or_insert(index);
            if first != index {
                self.item(index).get("name").conflict(format!("{}[{first}] has the same name", self.key));
            }
        }
    }

    pub fn api_group(&self, group: &str) {
        if matches!(group, "core" | "v1") {
            self.error("write the core group as \"\"");
        } else if group.contains('*') {
            self.error(format!("{group:?} is a pattern; name each group"));
        } else if !group.is_empty() && !is_dns_subdomain(group) {
            self.error(format!("{group:?} is not an API group such as example.com; leave the version out"));
        }
    }

    pub fn resource_name(&self, name: &str) {
        let message = format_args!("{name:?} is not a plural, lower-case resource name such as widgets");
        self.error_if(!is_dns_label(name), message);
    }

    pub fn object_name(&self, name: &str) {
        self.error_if(!is_dns_subdomain(name), format_args!("{name:?} is not a name of a-z, 0-9, - and ."));
    }

    /// Checks a reference to an object of kcp: the key `workspace`, and the key that holds the object's name.
    pub fn kcp_object(&self, path: &str, name_key: &str, name: &str) {
        self.get("workspace").kcp_workspace(path);
        self.get(name_key).object_name(name);
    }

    pub fn kcp_workspace(&self, path: &str) {
        if self.servers.is_some_and(|servers| servers.cluster_paths.contains(path)) {
            self.error(format!("{path} is a plain cluster; this needs a workspace of kcp"));
        } else {
            self.workspace(path, is_rooted);
        }
    }

    pub fn workspace(&self, path: &str, fits_kcp: fn(&str) -> bool) {
        match is_workspace(path) {
            true => self.reachable(path, fits_kcp(path)),
            false => self.error(format!("{path:?} is not a path: use {PATH_SYNTAX}")),
        }
    }

    /// Reports a path or pattern that can match no workspace.
    pub fn reachable(&self, pattern: &str, fits_kcp: bool) {
        if let Some(error) = self.servers.and_then(|servers| servers.why_unreachable(pattern, fits_kcp)) {
            self.error(error);
        }
    }

    pub fn https_url(&self, url: &str) {
        let parsed =
            url.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("https") && url.query().is_none());
        // The URL is not quoted, since it may hold a password.
        let is_usable =
            parsed.as_ref().and_then(Uri::authority).is_some_and(|host| !host.as_str().contains('@'));
        self.error_if(!is_usable, "must be a URL that starts with https://, with no user and no query");
    }

    pub fn header_name(&self, name: &str) {
        self.error_if(name.parse::<HeaderName>().is_err(), format_args!("{name:?} is not a header's name"));
    }

    /// Reports at `key` of the whole document that it lacks `upstream.requestHeader`.
    pub fn needs_request_header(&self, config: &Config, key: &str) {
        if config.request_header().is_none() && self.were_read(&["upstream.requestHeader"]) {
            self.get(key).error("needs upstream.requestHeader: callers are never served as vwproxy itself");
        }
    }

    pub fn lacks_kcp(&self) -> bool {
        self.servers.is_some_and(|servers| !servers.has_kcp)
    }
}

impl<'a> Servers<'a> {
    pub fn of(config: &'a Config) -> Self {
        let cluster_paths = config.clusters.iter().map(|cluster| cluster.path.as_str()).collect();
        Self { has_kcp: config.upstream.is_some(), cluster_paths }
    }

    pub fn why_unreachable(&self, pattern: &str, fits_kcp: bool) -> Option<String> {
        let prefix = pattern.split('*').next().unwrap_or_default();
        let mut clusters = self.cluster_paths.range(prefix..).take_while(|path| path.starts_with(prefix));
        if self.has_kcp && fits_kcp || clusters.any(|path| pattern::matches(pattern, path)) {
            None
        } else if self.has_kcp {
            Some(format!("{pattern} must start at root or user:, as in root:{pattern}"))
        } else {
            Some(format!("{pattern} is not among clusters, and there is no upstream"))
        }
    }
}

pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
