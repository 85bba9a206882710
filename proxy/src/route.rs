//! Request + config -> plan. No I/O: what depends on a server is left as candidates.

mod policies;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::{HeaderValue, StatusCode};
pub use policies::{Judges, Policies, Write, judges, policies};

use crate::{
    api::{
        Status,
        names::is_workspace,
        request::{Document, RequestInfo, Resource, Target, Verb},
    },
    config::{Config, ReplicaSpec},
};

#[derive(Debug, PartialEq)]
pub struct Plan {
    /// The workspace that the caller named, or that stands in for one.
    pub workspace: Option<String>,
    pub action: Action,
    /// Unset for nearly every request.
    pub policies: Option<Box<Policies>>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Pass,
    /// One of these replicas takes the request if the workspace turns out to have it.
    Replica {
        workspace: String,
        resource: Resource,
        candidates: Vec<usize>,
    },
    /// These replicas may belong in the document.
    Discovery {
        workspace: String,
        document: Document,
        candidates: Vec<usize>,
    },
    /// `workspace` is unset where each object names its own.
    Stamp {
        workspace: Option<String>,
        resource: Resource,
    },
    /// Passes, unless the workspace turns out to serve the type virtually.
    InPlace {
        workspace: String,
        resource: Resource,
    },
    /// The answer may hold URLs of an APIExport's virtual workspace.
    Endpoints {
        verb: Verb,
    },
    /// Passes, and the workspace's next replica read must see its effect.
    NamespaceWrite {
        workspace: String,
    },
}

impl Action {
    /// Indexes into the config's replicas.
    pub fn candidates(&self) -> &[usize] {
        match self {
            Self::Replica { candidates, .. } | Self::Discovery { candidates, .. } => candidates,
            _ => &[],
        }
    }

    pub fn label(&self) -> &'static str {
        match self {
            Self::Pass | Self::InPlace { .. } | Self::NamespaceWrite { .. } => "pass",
            Self::Endpoints { .. } => "endpoints",
            Self::Replica { .. } => "replica",
            Self::Discovery { .. } => "discovery",
            Self::Stamp { .. } => "stamp",
        }
    }
}

/// `authorization` is the header that kcp would see; it matters only without a prefix.
pub fn plan(
    config: &Config,
    info: &RequestInfo,
    authorization: Option<&HeaderValue>,
) -> Result<Plan, Status> {
    let workspace = match (&info.workspace, &info.service) {
        (Some(workspace), _) => Some(workspace.clone()),
        (None, Some(_)) => None,
        (None, None) => {
            let claim = authorization.filter(|_| config.upstream.is_some()).and_then(service_account_cluster);
            if claim.as_deref().is_some_and(|cluster| !is_workspace(cluster)) {
                return Err(Status::new(
                    StatusCode::UNAUTHORIZED,
                    "the token's clusterName claim is not a cluster name",
                ));
            }
            claim.or_else(|| config.default_workspace.clone())
        }
    };
    let action = action(config, info, workspace.as_deref())?;
    let policies = policies(config, info, workspace.as_deref())?;
    Ok(Plan { workspace, action, policies })
}

/// For a request whose workspace is settled.
pub fn action(config: &Config, info: &RequestInfo, workspace: Option<&str>) -> Result<Action, Status> {
    let addressed = info.service.as_ref().map_or(workspace, |service| service.cluster.as_deref());
    let single = addressed.filter(|workspace| is_workspace(workspace)).map(str::to_owned);
    let could_have = |replica: &ReplicaSpec, workspace: &str| {
        !workspace.starts_with("system:") && (!config.is_path(workspace) || replica.has_consumer(workspace))
    };
    let candidates = |applies: &dyn Fn(&ReplicaSpec) -> bool| {
        let workspace = single.clone().filter(|_| info.service.is_none())?;
        let possible = |replica: &ReplicaSpec| applies(replica) && could_have(replica, &workspace);
        let indexes: Vec<usize> =
            (0..config.replicas.len()).filter(|&i| possible(&config.replicas[i])).collect();
        (!indexes.is_empty()).then_some((workspace, indexes))
    };

    let resource = match &info.target {
        Target::Classes | Target::Other => return Ok(Action::Pass),
        Target::Discovery(document) => {
            return Ok(candidates(&|replica| describes(document, replica)).map_or(
                Action::Pass,
                |(workspace, candidates)| Action::Discovery {
                    workspace,
                    document: document.clone(),
                    candidates,
                },
            ));
        }
        Target::Resource(resource) => resource,
    };
    let stamped = resource.is("apis.kcp.io", "apibindings");
    // kcp may still find a workspace in the token, and no rule would be applied there.
    if addressed.is_none() && (stamped || config.replicas.iter().any(|replica| claims(replica, resource))) {
        return Err(no_workspace());
    }
    if stamped {
        return Ok(Action::Stamp { workspace: single, resource: resource.clone() });
    }
    if let Some((workspace, candidates)) = candidates(&|replica| claims(replica, resource)) {
        return Ok(Action::Replica { workspace, resource: resource.clone(), candidates });
    }
    let is_kcp =
        config.upstream.is_some() && config.clusters.iter().all(|plain| Some(&*plain.path) != workspace);
    if is_kcp && ["apiexports", "apiexportendpointslices"].iter().any(|name| resource.is("apis.kcp.io", name))
    {
        return Ok(Action::Endpoints { verb: resource.verb });
    }
    let changes_namespace = resource.is("", "namespaces") && !resource.verb.is_read();
    Ok(match single.filter(|workspace| !workspace.starts_with("system:")) {
        Some(workspace) if changes_namespace => Action::NamespaceWrite { workspace },
        Some(workspace) if is_kcp && info.service.is_none() && resource.may_be_virtual() => {
            Action::InPlace { workspace, resource: resource.clone() }
        }
        _ => Action::Pass,
    })
}

/// For a request that no configured server takes.
pub fn no_server(workspace: Option<&str>) -> Status {
    workspace.map_or_else(no_workspace, |workspace| {
        Status::new(
            StatusCode::NOT_FOUND,
            format!("vwproxy has no cluster at {workspace:?}, and no upstream"),
        )
    })
}

fn no_workspace() -> Status {
    Status::bad_request(
        "the request names no workspace: end the server URL with /clusters/<workspace>, or set defaultWorkspace",
    )
}

fn claims(replica: &ReplicaSpec, resource: &Resource) -> bool {
    let named =
        |namespaces: &Vec<String>| resource.namespace.as_ref().is_some_and(|name| namespaces.contains(name));
    resource.is(&replica.group, &replica.resource) && replica.namespaces.as_ref().is_none_or(named)
}

fn describes(document: &Document, replica: &ReplicaSpec) -> bool {
    match document {
        Document::Core => replica.group.is_empty(),
        Document::Groups => !replica.group.is_empty(),
        Document::OpenApiIndex => true,
        Document::OpenApiV2 | Document::OpenApiGroup { .. } => false,
        Document::Group { group } | Document::Resources { group, .. } | Document::OpenApi { group, .. } => {
            *group == replica.group
        }
    }
}

/// Unverified, as in kcp: the claim only chooses where the token is then checked.
fn service_account_cluster(authorization: &HeaderValue) -> Option<String> {
    let payload = authorization.to_str().ok()?.strip_prefix("Bearer ")?.split('.').nth(1)?;
    let claims: serde_json::Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    let bound = claims["kubernetes.io"]["clusterName"].as_str();
    bound.or(claims["kubernetes.io/serviceaccount/clusterName"].as_str()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Overrides, read};

    const CONFIG: &str = "
upstream: {kubeconfig: k}
defaultWorkspace: root:t:default
replicas:
- {name: w, group: g, resource: widgets, source: {workspace: 'root:t:p'}, consumers: {paths: ['root:t:*'], except: ['root:t:staff']}}
- {name: c, group: '', resource: configmaps, labelSelector: a, namespaces: [trust], source: {workspace: 'root:p'}, consumers: {paths: ['**']}}
";

    fn planned(uri: &str, claims: Option<&str>) -> Result<Plan, Status> {
        let loaded = read("p.yaml".as_ref(), CONFIG.as_bytes(), &Overrides::default());
        assert!(loaded.report.is_clean(), "{}", loaded.report);
        let info = RequestInfo::parse(&http::Method::GET, &uri.parse().unwrap())?;
        let token = claims.map(|claims| format!("Bearer e30.{}.sig", URL_SAFE_NO_PAD.encode(claims)));
        plan(&loaded.config, &info, token.map(|token| token.parse().unwrap()).as_ref())
    }

    #[test]
    fn only_what_a_rule_may_touch_leaves_the_fast_path() {
        for (uri, expected) in [
            ("/clusters/root:t:a/apis/g/v9/widgets:x", "replica"),
            ("/clusters/2x7name/apis/g/v1/widgets", "replica"),
            ("/clusters/2x7name:child/apis/g/v1/widgets", "replica"),
            ("/apis/g/v1/widgets", "replica"),
            ("/clusters/root:t:staff/apis/g/v1/widgets", "pass"),
            ("/clusters/root:t:p/apis/g/v1/widgets", "pass"),
            ("/clusters/root:other/apis/g/v1/widgets", "pass"),
            ("/clusters/*/apis/g/v1/widgets", "pass"),
            ("/clusters/root:t:a/services/apiexport/p/e/clusters/x/apis/g/v1/widgets", "pass"),
            ("/clusters/root:a/api/v1/namespaces/trust/configmaps", "replica"),
            ("/clusters/system:admin/api/v1/namespaces/trust/configmaps", "pass"),
            ("/clusters/root:a/api/v1/namespaces/other/configmaps", "pass"),
            ("/clusters/root:a/api/v1/configmaps", "pass"),
            ("/clusters/root:t:a/apis", "discovery"),
            ("/clusters/root:a/apis", "pass"),
            ("/clusters/root:t:a/apis/other/v1", "pass"),
            ("/clusters/%2A/apis/apis.kcp.io/v1alpha2/apibindings:x", "stamp"),
            ("/services/apiexport/p/e/clusters/*/apis/apis.kcp.io/v1alpha1/apibindings", "stamp"),
            ("/shards/s/services/apiexport/p/e/clusters/*/apis/apis.kcp.io/v1alpha1/apibindings", "stamp"),
            ("/clusters/*/apis/apis.kcp.io/v1alpha2/apiexports:x", "endpoints"),
            ("/clusters/root/apis/apis.kcp.io/v1alpha1/watch/apiexportendpointslices", "endpoints"),
        ] {
            assert_eq!(planned(uri, None).unwrap().action.label(), expected, "{uri}");
        }
    }

    #[test]
    fn every_spelling_of_a_read_is_checked_for_a_virtual_resource() {
        for (rest, expected) in [
            ("apis/other/v1/things:abc/", true),
            ("apis/other/v1/watch/things/one", true),
            ("apis/other/v1/namespaces//things", true),
            ("apis/other/v1/namespaces/a/things/one/status", true),
            ("apis/gateway.networking.k8s.io/v1/gateways", true),
            ("apis/other/v1/things/one", false),
            ("apis/rbac.authorization.k8s.io/v1/roles", false),
            ("api/v1/secrets", false),
        ] {
            let action = planned(&format!("/clusters/root:a/{rest}"), None).unwrap().action;
            assert_eq!(matches!(action, Action::InPlace { .. }), expected, "{rest}");
        }
    }

    #[test]
    fn the_prefix_beats_the_token_which_beats_the_default() {
        let workspace = |uri, claims| planned(uri, claims).map(|plan| plan.workspace.unwrap());
        let bound = Some(r#"{"kubernetes.io":{"clusterName":"abc"}}"#);
        let legacy = Some(r#"{"kubernetes.io/serviceaccount/clusterName":"old"}"#);
        assert_eq!(workspace("/clusters/root/api", bound).unwrap(), "root");
        assert_eq!(workspace("/api", bound).unwrap(), "abc");
        assert_eq!(workspace("/api", legacy).unwrap(), "old");
        assert_eq!(workspace("/api", Some("{}")).unwrap(), "root:t:default");
        let escaping = Some(r#"{"kubernetes.io":{"clusterName":"a/../b"}}"#);
        assert_eq!(workspace("/api", escaping).unwrap_err().code, 401);
    }
}
