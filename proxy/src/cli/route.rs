//! `vwproxy route`: explains how the proxy would handle one request. It opens no connection.

use std::collections::HashMap;

use anyhow::{Context, Result};
use http::{Method, Uri};

use crate::{
    api::{
        Status, qualified_resource,
        request::{RequestInfo, Resource, Target, Verb},
    },
    config::{Config, Loaded, Mapping, Namespaced, ReplicaSpec},
    exchange::PolicyRule,
    files::Files,
    pipeline::{Handler, Plan, RuleSet},
    replica::refuse_all_but_reads,
    share,
    upstream::kubeconfig,
    workspace::{ByPath, Destination, Scope, Via, no_server, unmapped},
};

#[derive(clap::Args)]
pub struct RouteArgs {
    /// Such as GET or POST
    method: String,
    /// A path and query, such as /clusters/root:team/api/v1/configmaps?watch=true, or a whole URL
    url: String,
}

type Lines = Vec<(&'static str, String)>;

impl RouteArgs {
    pub async fn render(&self, loaded: &Loaded) -> Result<String> {
        let Self { method, url } = self;
        let method = Method::from_bytes(method.to_uppercase().as_bytes()).ok();
        let known = [
            Method::GET,
            Method::HEAD,
            Method::POST,
            Method::PUT,
            Method::PATCH,
            Method::DELETE,
            Method::OPTIONS,
        ];
        let method = method.filter(|method| known.contains(method));
        let method = method.with_context(|| {
            format!("{:?} is not an HTTP method; for list and watch, use GET", self.method)
        })?;
        let uri = url.parse::<Uri>().ok().filter(|uri| uri.path().starts_with('/'));
        let uri =
            uri.with_context(|| format!("{url:?} is not a URL or a path such as /clusters/root/api"))?;

        let mut lines = Lines::new();
        if let Err(status) =
            explain(loaded, &RuleSet::compile(&loaded.config, None)?, &method, &uri, &mut lines).await
        {
            lines.push(("Answer", refusal(&status)));
        }
        let line = |(label, text): (&str, String)| {
            format!("{:<11}{}\n", format!("{label}:"), text.replace(char::is_control, " "))
        };
        Ok(lines.into_iter().map(line).collect())
    }
}

async fn explain(
    Loaded { config, report }: &Loaded,
    rules: &RuleSet,
    method: &Method,
    uri: &Uri,
    lines: &mut Lines,
) -> Result<(), Status> {
    let info = RequestInfo::parse(method, uri)?;
    lines.push(("Request", request(method, &info)));
    let to = Destination::of(config, &info, None)?;
    let mapped = match ByPath::of(config, &info, uri, &to)? {
        ByPath::Upstream => None,
        ByPath::Unmapped => return Err(unmapped()),
        ByPath::Metrics => {
            lines.push(("Answer", "vwproxy's own metrics".into()));
            return Ok(());
        }
        ByPath::Mapping(index, to) => Some((index, to)),
    };
    let (mapping, to) = mapped.map_or((None, to), |(index, to)| (Some(index), to));
    let backend = mapping.map(|index| {
        let Mapping { path, backend, .. } = &config.mappings[index];
        lines.push(("Mapping", report.describe(&format!("mappings[{index}]"), path)));
        format!("{backend}, as the caller")
    });
    if let Some(backend) = backend.clone().filter(|_| info.service.is_none()) {
        lines.extend([("Goes to", backend), ("Answer", "unchanged".into())]);
        return Ok(());
    }
    let Plan { handler, has_policies, .. } = rules.plan(&info, &to)?;
    let named = to.scope.as_str().unwrap_or("none");
    lines.push((
        "Workspace",
        match to.via {
            Via::Clusters => named.to_owned(),
            Via::Service => format!("{named}, in a virtual workspace"),
            Via::Implied if to.scope == Scope::None => {
                "none, unless a service-account token names one".into()
            }
            Via::Implied => format!("{named} (defaultWorkspace), unless a service-account token names one"),
        },
    ));
    let mut sure_refusal = None;
    for rule in
        rules.policies.iter().filter(|_| has_policies).flat_map(|policy| policy.explain(Some((&info, &to))))
    {
        let PolicyRule { key, workspaces, effect, refusal, .. } = rule;
        let conditions =
            workspaces.map(|it| it.open_conditions(matches!(to.scope, Scope::Path(_)))).unwrap_or_default();
        let when =
            if conditions.is_empty() { String::new() } else { format!("if {}: ", conditions.join(", and ")) };
        lines.push(("Policy", report.describe(&key, format!("{when}{effect}"))));
        sure_refusal = sure_refusal.or(refusal.filter(|_| conditions.is_empty()));
    }
    sure_refusal.map_or(Ok(()), Err)?;
    if info.target == Target::Classes {
        lines.push(("Answer", "the workspace's classes, from vwproxy, for a caller who may enter it".into()));
        return Ok(());
    }
    if config.shares.as_ref().is_some_and(|shares| share::may_apply(shares.secrets, &info, &to)) {
        let effect = "a Share may apply, which only the live servers can tell; ask vwproxy why";
        lines.push(("Rule", report.describe("shares", effect)));
    }
    let own = match (backend, &info.shard) {
        (Some(backend), _) => backend,
        (_, Some(shard)) => format!("the virtual workspaces of the shard {shard}, as the caller"),
        _ => format!("{}, as the caller", server(config, to.prefix(&info)).await?),
    };
    let indexes: HashMap<&str, usize> = config.replicas.iter().map(|it| it.name.as_str()).zip(0..).collect();
    let rule = |ReplicaSpec { name, .. }: &ReplicaSpec| {
        report.describe(&format!("replicas[{}]", indexes[&**name]), name)
    };

    let (chosen_by, response) = match &handler {
        Handler::Replica(candidates) => {
            let resource = info.resource().ok_or_else(Status::no_such_resource)?;
            for replica in candidates.iter().map(|replica| &replica.spec) {
                lines.push(("Rule", rule(replica)));
                lines.push(("If", conditions(replica, named)));
                let about = || format!("it is the read-only replica {:?}", replica.name);
                if replica.merge {
                    let order = match resource.verb {
                        Verb::List | Verb::Watch => {
                            "its own objects are merged in, and win where names collide"
                        }
                        Verb::Get => "only after its 404 is the replica read",
                        _ => "its 404 for a visible replica becomes a 405",
                    };
                    lines.push(("First", format!("{own}; {order}")));
                }
                match refuse_all_but_reads(about, resource) {
                    Err(_) if replica.merge => {}
                    Ok(()) => {
                        let source = server(config, Some(replica.source.path())).await?;
                        lines.push((
                            "Goes to",
                            format!(
                                "{} on {source}, as vwproxy, once the workspace has authorized the caller",
                                replica.source
                            ),
                        ));
                        lines.push(("Answer", treatment(replica)));
                    }
                    Err(status) => lines.push(("Answer", refusal(&status))),
                }
            }
            lines.push(("Else", format!("{own}, as if there were no replica")));
            return Ok(());
        }
        Handler::Discovery(_, candidates) => {
            lines.extend(candidates.iter().map(|replica| ("Rule", rule(&replica.spec))));
            (None, "gains the types of those replicas that the workspace has")
        }
        Handler::Stamp => {
            (Some("built in: APIBindings"), "each APIBinding gets its workspace's verified kcp.io/path")
        }
        Handler::Endpoints => {
            (Some("built in: URLs of virtual workspaces"), "endpoint URLs are pointed at vwproxy")
        }
        Handler::InPlace => (
            Some("built in: virtual resources"),
            "unchanged, unless kcp serves the type as a namespaced virtual resource; then filtered by namespace",
        ),
        Handler::NamespaceWrite => {
            (Some("none"), "unchanged; the workspace's next replica read sees the write")
        }
        Handler::Forward if has_policies => (None, "unchanged, apart from the policies"),
        Handler::Forward | Handler::Metrics | Handler::Unmapped => (Some("none"), "unchanged"),
    };
    lines.extend(chosen_by.map(|rule| ("Rule", rule.to_owned())));
    if let Some(resource) = info.resource() {
        let others = config.replicas.iter().filter(|replica| resource.is(&replica.group, &replica.resource));
        lines.extend(
            others
                .map(|replica| ("Not", format!("{}, {}", rule(replica), why_not(replica, &info, resource)))),
        );
    }
    lines.extend([("Goes to", own), ("Answer", response.to_owned())]);
    Ok(())
}

fn request(method: &Method, info: &RequestInfo) -> String {
    let Resource { verb, group, version, namespace, resource, name, subresource, .. } = match &info.target {
        Target::Resource(resource) => resource,
        Target::Discovery(_) => return "discovery".into(),
        Target::Classes | Target::Other => return format!("{method} of a path that names no resource"),
    };
    let rest = [("subresource", subresource), ("name", name), ("namespace", namespace)];
    let rest: String =
        rest.iter().filter_map(|(key, value)| Some(format!(", {key} {}", value.as_ref()?))).collect();
    format!("{} {} ({version}){rest}", verb.as_str(), qualified_resource(group, resource))
}

/// Names the workspace's server, with its address if its kubeconfig can be read.
async fn server(config: &Config, workspace: Option<&str>) -> Result<String, Status> {
    let plain = config.clusters.iter().find(|cluster| Some(&*cluster.path) == workspace);
    let (name, path, context) = match (plain, &config.upstream) {
        (Some(plain), _) => (format!("the cluster {}", plain.path), &plain.kubeconfig, &plain.context),
        (None, Some(_)) if config.routes_to_shards() && workspace.is_some() => {
            return Ok("the shard that has it (upstream.shards.route; 403 if none has)".into());
        }
        (None, Some(upstream)) => ("upstream".into(), &upstream.kubeconfig, &upstream.context),
        (None, None) => return Err(no_server(workspace)),
    };
    let read = kubeconfig::read(path, context.as_deref(), &mut Files::default()).await.ok();
    let host =
        read.and_then(|read| Some(read.cluster_url.authority()?.as_str().rsplit('@').next()?.to_owned()));
    Ok(host.map_or(name.clone(), |host| format!("{name} ({host})")))
}

/// Describes the conditions for serving the replica that cannot be checked offline.
fn conditions(replica: &ReplicaSpec, workspace: &str) -> String {
    let path = match replica.has_consumer(workspace) && workspace.contains(':') {
        true => "the workspace's path verifies".to_owned(),
        false => "the workspace's verified path is among the consumers".to_owned(),
    };
    let own_type = replica.yields().then(|| "it has no such type of its own".to_owned());
    [path]
        .into_iter()
        .chain(replica.consumers.open_conditions(true))
        .chain(own_type)
        .collect::<Vec<_>>()
        .join(", and ")
}

fn treatment(replica: &ReplicaSpec) -> String {
    let steps = [
        replica.cache.then(|| "taken from a copy in memory, if that can answer".into()),
        replica.label_selector.as_ref().map(|selector| format!("only objects that match {selector}")),
        replica
            .consumer_label
            .as_ref()
            .map(|key| format!("only objects whose label {key} names the workspace's logical cluster")),
        replica.from_namespace.as_ref().map(|name| {
            format!("the objects of the source's namespace {name} show in each of the workspace's")
        }),
        replica.keep.as_ref().map(|paths| {
            format!(
                "only the fields {}",
                paths.iter().map(|path| path.join(".")).collect::<Vec<_>>().join(", ")
            )
        }),
        Some(match replica.namespaced {
            Namespaced::Filter => "objects in namespaces that the workspace lacks are hidden".into(),
            Namespaced::Reject => "404 if the type is namespaced".into(),
        }),
        Some(format!("objects get vwproxy/replica: {} and cursors as resourceVersions", replica.name)),
        (!replica.keep_bookkeeping).then(|| "the provider's bookkeeping is dropped".into()),
    ];
    steps.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

fn why_not(replica: &ReplicaSpec, info: &RequestInfo, resource: &Resource) -> String {
    if info.service.is_some() || info.workspace.as_deref() == Some("*") {
        return "since replicas exist in single workspaces only".into();
    }
    match replica.namespaces.as_ref().filter(|_| !replica.claims(resource.namespace.as_deref())) {
        Some(names) => format!("which takes only requests in the namespace {}", names.join(" or ")),
        None => "whose consumers do not include this workspace".into(),
    }
}

fn refusal(status: &Status) -> String {
    format!("{} from vwproxy: {status}", status.code.as_u16())
}
