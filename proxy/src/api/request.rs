//! Parses a request's method and URL once, the way kcp and the API server do.

use http::{Method, StatusCode, Uri};
use smallvec::SmallVec;

use super::{
    Status, collection_path,
    names::{is_built_in, is_workspace},
    query::{Query, selected_name, unescape},
};

#[derive(Clone, Debug)]
pub struct RequestInfo {
    /// The `<x>` of a leading `/clusters/<x>`.
    pub workspace: Option<String>,
    /// The `<x>` of a leading `/shards/<x>`, the prefix that the proxy adds to endpoint URLs.
    pub shard: Option<String>,
    /// The length of `/clusters/<x>` or `/shards/<x>` in the raw path.
    pub prefix_len: usize,
    /// The virtual workspace, for a path under `/services/`.
    pub service: Option<Box<Service>>,
    pub target: Target,
    pub query: Query,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// The logical cluster, or `*`, that the path names inside the virtual workspace.
    pub cluster: Option<String>,
    /// The workspace of the APIExport or WorkspaceType that the virtual workspace belongs to.
    pub owner: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Resource(Resource),
    Discovery(Document),
    /// `/vwproxy/classes`, which the proxy serves itself.
    Classes,
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Resource {
    pub verb: Verb,
    pub group: String,
    pub version: String,
    pub namespace: Option<String>,
    /// The plural name, without kcp's `:<identity>` suffix.
    pub resource: String,
    pub name: Option<String>,
    pub subresource: Option<String>,
    /// Whether the path has an empty or dot segment, which servers treat in different ways.
    pub ambiguous: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    Unknown,
}

/// A discovery or OpenAPI document.
#[derive(Clone, Debug, PartialEq)]
pub enum Document {
    /// `/api`
    Core,
    /// `/apis`
    Groups,
    Group {
        group: String,
    },
    Resources {
        group: String,
        version: String,
    },
    OpenApiV2,
    OpenApiIndex,
    OpenApiGroup {
        group: String,
    },
    OpenApi {
        group: String,
        version: String,
    },
}

impl RequestInfo {
    pub fn parse(method: &Method, uri: &Uri) -> Result<Self, Status> {
        let raw = uri.path();
        let path = unescape(raw).filter(|path| path.starts_with('/')).ok_or_else(|| {
            Status::bad_request("the path must start with / and each % needs two hex digits")
        })?;
        let query = Query::parse(uri.query().unwrap_or_default());

        let prefixed = |prefix: &str| {
            let rest = path.strip_prefix(prefix)?;
            let (name, rest) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            Some((name.to_owned(), rest))
        };
        // A client may append `/services/` to a Shard's URL that ends with a slash.
        let extra_slash = usize::from(prefixed("/shards/").is_some_and(|(_, rest)| rest.starts_with("//")));
        let (workspace, shard, rest) = match (prefixed("/clusters/"), prefixed("/shards/")) {
            (Some((workspace, rest)), _) => (Some(workspace), None, rest),
            (_, Some((shard, rest))) if is_published_service(&rest[extra_slash..]) => {
                (None, Some(shard), rest)
            }
            (_, Some(_)) => {
                let message =
                    "under /shards/<name>, vwproxy serves only the /services/ whose URLs kcp publishes";
                return Err(Status::new(StatusCode::NOT_FOUND, message));
            }
            (None, None) => (None, None, &*path),
        };
        let segments: SmallVec<[&str; 12]> = rest.trim_matches('/').split('/').collect();
        let (service, segments) = split_service(&segments);
        Ok(Self {
            prefix_len: if workspace.is_some() || shard.is_some() {
                nth_slash(raw, 2 + extra_slash)
            } else {
                0
            },
            target: Target::parse(method, segments, &query),
            workspace,
            shard,
            service,
            query,
        })
    }

    pub fn resource(&self) -> Option<&Resource> {
        match &self.target {
            Target::Resource(resource) => Some(resource),
            _ => None,
        }
    }

    pub fn verb(&self) -> Option<Verb> {
        self.resource().map(|resource| resource.verb)
    }

    /// Whether the response may last, or be idle, for any length of time.
    pub fn is_long_running(&self) -> bool {
        match self.resource() {
            Some(resource) => {
                let streams = ["attach", "exec", "log", "portforward"];
                resource.verb == Verb::Watch
                    || self.is_proxied()
                    || resource.subresource.as_deref().is_some_and(|name| streams.contains(&name))
            }
            None => self.query.flag("watch") == Some(true),
        }
    }

    /// Whether this is a `proxy` subresource, where a pod, a service or a node may take any time to respond.
    pub fn is_proxied(&self) -> bool {
        self.resource().is_some_and(|resource| resource.subresource.as_deref() == Some("proxy"))
    }
}

/// Whether `path` is in an APIExport's virtual workspace.
pub fn is_export_service(path: &str) -> bool {
    service_name(path) == Some("apiexport")
}

/// Whether `path` is in one of the virtual workspaces whose URLs kcp publishes in its objects.
pub fn is_published_service(path: &str) -> bool {
    let names = ["apiexport", "initializingworkspaces", "terminatingworkspaces", "replication"];
    service_name(path).is_some_and(|name| names.contains(&name))
}

/// The `<name>` of `/services/<name>/…`. Dot segments could lead out of that service, so they give `None`.
fn service_name(path: &str) -> Option<&str> {
    let (name, rest) = path.strip_prefix("/services/")?.split_once('/')?;
    (!rest.split('/').any(|segment| matches!(segment, "." | ".."))).then_some(name)
}

/// The offset of a slash, counted from 0. The server decodes a path before it splits it, so `%2F` counts.
fn nth_slash(raw: &str, n: usize) -> usize {
    let bytes = raw.as_bytes();
    let is_slash = |&at: &usize| matches!(bytes[at..], [b'/', ..] | [b'%', b'2', b'f' | b'F', ..]);
    (0..bytes.len()).filter(is_slash).nth(n).unwrap_or(bytes.len())
}

fn split_service<'a>(segments: &'a [&'a str]) -> (Option<Box<Service>>, &'a [&'a str]) {
    let ["services", rest @ ..] = segments else {
        return (None, segments);
    };
    let owner = match rest {
        ["apiexport" | "replication", cluster, ..] => Some(*cluster),
        [_, workspace_type, ..] => workspace_type.rsplit_once(':').map(|(cluster, _)| cluster),
        _ => None,
    };
    let owner = owner.filter(|owner| is_workspace(owner) && *owner != "system").map(str::to_owned);
    // An export may itself be named "clusters".
    let skip = if rest.first() == Some(&"apiexport") { 3 } else { 1 };
    for start in skip..rest.len() {
        if let ["clusters", cluster, api @ ..] = &rest[start..] {
            return (Some(Box::new(Service { cluster: Some((*cluster).to_owned()), owner })), api);
        }
    }
    (Some(Box::new(Service { cluster: None, owner })), &[])
}

impl Document {
    /// The document's API group, or `None` if it covers all groups.
    pub fn group(&self) -> Option<&str> {
        match self {
            Self::Core => Some(""),
            Self::Groups | Self::OpenApiV2 | Self::OpenApiIndex => None,
            Self::Group { group }
            | Self::Resources { group, .. }
            | Self::OpenApiGroup { group }
            | Self::OpenApi { group, .. } => Some(group),
        }
    }
}

impl Target {
    fn parse(method: &Method, segments: &[&str], query: &Query) -> Self {
        let own = |text: &str| text.to_owned();
        let document = match *segments {
            ["api", version, _, ..] => {
                return Resource::parse(method, "", version, &segments[2..], query);
            }
            ["apis", group, version, _, ..] if !group.is_empty() => {
                return Resource::parse(method, group, version, &segments[3..], query);
            }
            ["apis", "", ..] | ["openapi", "v3", "apis", "", ..] => return Self::Other,
            ["api"] => Document::Core,
            ["apis"] => Document::Groups,
            ["apis", group] => Document::Group { group: own(group) },
            ["api", version] => Document::Resources { group: own(""), version: own(version) },
            ["apis", group, version] => Document::Resources { group: own(group), version: own(version) },
            ["vwproxy", "classes"] => return Self::Classes,
            ["openapi", "v2"] => Document::OpenApiV2,
            ["openapi", "v3", "apis", group] => Document::OpenApiGroup { group: own(group) },
            ["openapi", "v3"] => Document::OpenApiIndex,
            ["openapi", "v3", "api", version] => Document::OpenApi { group: own(""), version: own(version) },
            ["openapi", "v3", "apis", group, version] => {
                Document::OpenApi { group: own(group), version: own(version) }
            }
            _ => return Self::Other,
        };
        match *method {
            Method::GET | Method::HEAD => Self::Discovery(document),
            _ => Self::Other,
        }
    }
}

impl Resource {
    fn parse(method: &Method, group: &str, version: &str, all: &[&str], query: &Query) -> Target {
        let (verb, parts) = match all {
            ["watch", parts @ ..] => (Verb::Watch, parts),
            ["proxy", parts @ ..] => (Verb::Unknown, parts),
            parts => (Verb::of(method), parts),
        };
        let (namespace, parts) = match parts {
            ["namespaces", _, "status" | "finalize", ..] => (None, parts),
            ["namespaces", namespace, _, ..] => (Some((*namespace).to_owned()), &parts[2..]),
            _ => (None, parts),
        };
        let Some(resource) = parts.first() else {
            return Target::Other;
        };
        let name = parts.get(1).map(|name| (*name).to_owned());
        let verb = match (verb, &name) {
            (Verb::Get, None) if query.flag("watch") == Some(true) => Verb::Watch,
            (Verb::Get, None) => Verb::List,
            (Verb::Delete, None) => Verb::DeleteCollection,
            _ => verb,
        };
        Target::Resource(Self {
            verb,
            group: group.to_owned(),
            version: version.to_owned(),
            namespace,
            resource: resource.split_once(':').map_or(*resource, |(name, _)| name).to_owned(),
            name,
            subresource: parts.get(2).map(|name| (*name).to_owned()),
            ambiguous: all.iter().chain([&version]).any(|part| matches!(*part, "" | "." | "..")),
        })
    }

    pub fn is(&self, group: &str, resource: &str) -> bool {
        self.resource == resource && self.group == group
    }

    /// Whether this could be a read of a namespaced virtual resource.
    pub fn may_be_virtual(&self) -> bool {
        let names_cluster_scoped = self.verb == Verb::Get && self.namespace.is_none();
        self.verb.is_read() && !names_cluster_scoped && !is_built_in(&self.group)
    }

    pub fn collection(&self, namespace: Option<&str>) -> String {
        collection_path(&self.group, &self.version, namespace, &self.resource)
    }

    /// The namespace for authorization and logs. To a server, a Namespace is in itself.
    pub fn authorized_namespace(&self) -> Option<&str> {
        self.namespace.as_deref().or(self.name.as_deref().filter(|_| self.resource == "namespaces"))
    }

    /// The object name for authorization: from the path, or from the field selector of a list or watch.
    pub fn authorized_name<'a>(&'a self, query: &'a Query) -> Option<&'a str> {
        match (&self.name, self.verb) {
            (Some(name), _) => Some(name),
            (None, Verb::List | Verb::Watch) => selected_name(query.get("fieldSelector")?),
            (None, _) => None,
        }
    }
}

impl Verb {
    fn of(method: &Method) -> Self {
        match *method {
            Method::GET | Method::HEAD => Self::Get,
            Method::POST => Self::Create,
            Method::PUT => Self::Update,
            Method::PATCH => Self::Patch,
            Method::DELETE => Self::Delete,
            _ => Self::Unknown,
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Get | Self::List | Self::Watch)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
            Self::Unknown => "proxy",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> RequestInfo {
        let (method, uri) = line.split_once(' ').unwrap();
        RequestInfo::parse(&method.parse().unwrap(), &uri.parse().unwrap()).unwrap()
    }

    fn summary(line: &str) -> String {
        let Target::Resource(r) = parse(line).target else {
            return "none".into();
        };
        let parts = [r.namespace, Some(r.resource), r.name, r.subresource];
        let parts = parts.map(|part| part.unwrap_or("-".into())).join(" ");
        format!("{} {parts}{}", r.verb.as_str(), if r.ambiguous { " !" } else { "" })
    }

    #[test]
    fn spellings_reach_the_same_resource() {
        for (line, expected) in [
            ("GET /apis/g/v1/widgets///", "list - widgets - -"),
            ("GET /%61pis%2Fg%2Fv%31/%77idgets%2F", "list - widgets - -"),
            ("GET https://host/apis/g/v1/widgets:abc", "list - widgets - -"),
            ("GET /apis/g/v1/namespaces//widgets", "list  widgets - - !"),
            ("GET /apis/g/v1/widgets/..", "get - widgets .. - !"),
            ("HEAD /apis/g/v1/namespaces/a%2Fwidgets%2Fw", "get a widgets w -"),
            ("GET /apis/g/v1/namespaces/a/widgets/w?watch=1", "get a widgets w -"),
            ("GET /apis/g/v1/namespaces/a/widgets/w/status/x", "get a widgets w status"),
            ("DELETE /apis/g/v1/watch/namespaces/a/widgets/w", "watch a widgets w -"),
            ("DELETE /api/v1/namespaces/a/configmaps", "deletecollection a configmaps - -"),
            ("PUT /api/v1/namespaces/a/finalize", "update - namespaces a finalize"),
            ("GET /apis/g/v1/watch", "none"),
            ("GET /apis//v1/configmaps", "none"),
        ] {
            assert_eq!(summary(line), expected, "{line}");
        }
    }

    #[test]
    fn the_prefix_is_found_in_the_raw_path() {
        for (raw, rest) in [
            ("/clusters/root:a/api", "/api"),
            ("/%63lusters%2Froot%3Aa%2fapi", "%2fapi"),
            ("/clusters/root:a", ""),
        ] {
            let info = parse(&format!("GET {raw}"));
            assert_eq!(info.workspace.as_deref(), Some("root:a"));
            assert_eq!(&raw[info.prefix_len..], rest);
        }
        for prefix in ["/shards/a", "/shards/a/", "/shards/a%2F"] {
            assert_eq!(parse(&format!("GET {prefix}/services/apiexport/p/e")).prefix_len, prefix.len());
        }
    }

    #[test]
    fn services_name_their_own_cluster() {
        let tail = "services/apiexport/p/clusters/clusters/%2A/apis/g/v1/widgets";
        for line in [format!("GET /{tail}"), format!("GET /clusters/root/{tail}")] {
            assert_eq!(
                parse(&line).service,
                Some(Box::new(Service { cluster: Some("*".into()), owner: Some("p".into()) }))
            );
            assert_eq!(summary(&line), "list - widgets - -");
        }
    }
}
