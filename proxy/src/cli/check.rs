//! The online half of `vwproxy check`.

mod apis;
mod gateway;
mod policies;
mod replica;

use std::{collections::VecDeque, fmt::Display, sync::Arc};

use anyhow::{Result, ensure};
use http::HeaderMap;
use serde_json::Value;

use super::print;
use crate::{
    auth::{self, Attributes},
    catalog::Catalog,
    config::{Loaded, Mode, Report, is_literal},
    server::inputs::Inputs,
    workspace::{Backend, LookupError, Shards, Workspace, Workspaces},
};

/// How many workspaces are visited to find those that a pattern matches.
const MAX_WALKED: usize = 200;
const READ: &[&str] = &["get", "list", "watch"];

pub async fn run(Inputs { loaded: Loaded { config, report }, backends, pair, .. }: Inputs) -> Result<()> {
    let workspaces = Arc::new(Workspaces::new(backends, &config));
    let catalog = Catalog::new(&config, workspaces.clone())?;
    let mut check = Check { catalog: &catalog, report, lines: Vec::new(), problems: 0 };

    for (index, backend) in workspaces.backends.plain.iter().enumerate() {
        check.backend(backend, &format!("clusters[{index}]"), config.mode).await;
    }
    if let Some(kcp) = &workspaces.backends.kcp {
        check.backend(kcp, "upstream.kubeconfig", config.mode).await;
    }
    if let (Mode::Sidecar, Err(why)) = (config.mode, workspaces.backends.sidecar_workspace(&config)) {
        check.warn("mode", why);
    }
    // Behind a server that fails, everything else would fail for the same reason.
    if check.problems == 0 {
        if let Some(shards) = &workspaces.shards {
            check.kcp(shards).await;
            check.gateway(&config, pair.as_ref(), shards).await;
        }
        let has_patterns = config.selectors().any(|selector| {
            selector
                .and_then(|it| it.paths.as_ref())
                .is_none_or(|paths| !paths.iter().all(|path| is_literal(path)))
        });
        let existing = if has_patterns { check.walk().await } else { Vec::new() };
        for (index, replica) in catalog.replicas.iter().enumerate() {
            check.replica(replica, &format!("replicas[{index}]"), &existing).await;
        }
        check.policies(&config, &existing).await;
    }
    print(&check.lines.concat())?;
    ensure!(
        check.problems == 0,
        "{} found",
        if check.problems == 1 { "1 problem".into() } else { format!("{} problems", check.problems) }
    );
    Ok(())
}

fn on(group: &str, resource: &str) -> Attributes {
    Attributes { group: group.into(), resource: resource.into(), ..Attributes::default() }
}

/// The RBAC rule that the proxy lacks for these verbs.
async fn lack(workspace: &Workspace, what: Attributes, verbs: &[&'static str]) -> Option<String> {
    let (backend, Attributes { group, resource, subresource, namespace, .. }) = (&workspace.backend, &what);
    let place = match namespace.as_str() {
        "" => workspace.to_string(),
        _ => format!("the namespace {namespace} of {workspace}"),
    };
    let mut missing = Vec::new();
    for &verb in verbs {
        let attributes = Attributes { verb, ..what.clone() };
        match auth::allowed(&backend.own, backend, &workspace.name, HeaderMap::new(), &attributes).await {
            Ok(true) => {}
            Ok(false) => missing.push(verb),
            Err(error) => return Some(format!("cannot review access in {place}: {error}")),
        }
    }
    let resource =
        if subresource.is_empty() { resource.clone() } else { format!("{resource}/{subresource}") };
    let rule =
        format!("{{apiGroups: [{group:?}], resources: [{resource}], verbs: [{}]}}", missing.join(", "));
    (!missing.is_empty()).then(|| format!("in {place}, vwproxy lacks the RBAC rule {rule}"))
}

struct Check<'a> {
    catalog: &'a Catalog,
    report: Report,
    lines: Vec<String>,
    problems: usize,
}

impl Check<'_> {
    async fn backend(&mut self, backend: &Backend, key: &str, mode: Mode) {
        let server = backend.own.server();
        match backend.probe().await {
            Ok(()) => self.ok(format!("{} answers at {server}", backend.name())),
            Err(error) if error.code() == Some(401) => {
                return self.problem(key, format!("{server} does not accept these credentials"));
            }
            Err(error) => return self.problem(key, error),
        }
        if mode == Mode::Sidecar
            && let Err(error) = backend.callers.get_json::<Value>(&backend.url("root", "/api")).await
            && error.code() == Some(401)
        {
            self.problem("sidecar.kubeconfig", format!("{server} does not accept these credentials"));
        }
    }

    /// What works with no config needs rights too, but a proxy that lacks them still serves.
    async fn kcp(&mut self, shards: &Arc<Shards>) {
        let key = "upstream.kubeconfig";
        let Some(root) = self.open("root", key).await else { return };
        let has_admin = self.catalog.workspaces.backends.shard_admin.is_some();
        let mut wanted =
            vec![(on("apis.kcp.io", "apiexports"), &READ[..1], "virtual resources can only be guessed")];
        if !has_admin {
            wanted.extend([
                (on("apis.kcp.io", "apibindings"), &READ[1..], "virtual resources can only be guessed"),
                (on("", "namespaces"), &READ[1..], "namespaced virtual resources get 503"),
                (
                    on("core.kcp.io", "shards"),
                    &READ[1..2],
                    "endpoint URLs on other hosts lead around the proxy",
                ),
            ]);
        }
        for (what, verbs, loss) in wanted {
            if let Some(lack) = lack(&root, what, verbs).await {
                self.warn(key, format!("{lack}, so {loss}"));
            }
        }
        if !has_admin {
            let how =
                if shards.upstream_is_indexed().await { "its wildcard" } else { "watches of their own" };
            return self.ok(format!("upstream's workspaces are followed by {how}"));
        }
        let key = "upstream.shards.kubeconfig";
        let all = match shards.all().await {
            Ok(all) if all.is_empty() => {
                return self.problem(key, "its server has no Shards; name the root shard");
            }
            Ok(all) => all,
            Err(error) => return self.problem(key, format!("cannot list Shards in root: {error}")),
        };
        for shard in all.iter() {
            match shard.index.probe().await {
                Ok(()) => self.ok(format!("shard {} answers at {}", shard.name, shard.base_url)),
                Err(error) if matches!(error.code(), Some(401 | 403)) => {
                    self.problem(
                        key,
                        format!("shard {} does not take this user for one in system:masters", shard.name),
                    );
                }
                Err(error) => self.problem(key, format!("shard {}: {error}", shard.name)),
            }
        }
    }

    /// Resolves a workspace and checks the rights that tracking it takes.
    async fn open(&mut self, path: &str, key: &str) -> Option<Arc<Workspace>> {
        let (workspaces, logical_clusters) = (&self.catalog.workspaces, on("core.kcp.io", "logicalclusters"));
        let workspace = match workspaces.resolve(path).await {
            Ok(workspace) => workspace,
            // Reviews need no more than `access`, so the other rights can still be named.
            Err(error @ LookupError::Forbidden(_)) => {
                let backend = workspaces.backends.kcp.clone()?;
                let entry =
                    auth::allowed(&backend.own, &backend, path, HeaderMap::new(), &Attributes::entry()).await;
                if entry.is_err() {
                    let rule = "{nonResourceURLs: [/], verbs: [access]}";
                    self.problem(
                        key,
                        format!("{path} does not exist, or vwproxy lacks the RBAC rule {rule} there"),
                    );
                    return None;
                }
                let workspace =
                    Arc::new(Workspace { backend, name: path.to_owned(), path: Ok(path.to_owned()) });
                if self.needs(&workspace, key, logical_clusters, READ).await {
                    self.problem(key, error);
                }
                return Some(workspace);
            }
            Err(error) => {
                self.problem(key, error);
                return None;
            }
        };
        if workspace.backend.is_kcp() {
            self.needs(&workspace, key, logical_clusters, READ).await;
        }
        Some(workspace)
    }

    /// True also where the proxy may not look.
    async fn has_export(&mut self, home: &Workspace, name: &str, key: &str) -> bool {
        let url = home.url(&format!("/apis/apis.kcp.io/v1alpha1/apiexports/{name}"));
        let is_missing =
            home.backend.own.get_object(&url).await.is_err_and(|error| error.code() == Some(404));
        is_missing.then(|| self.problem(key, format!("{home} has no APIExport {name:?}"))).is_none()
    }

    /// Returns whether the proxy has the rights.
    async fn needs(
        &mut self,
        workspace: &Workspace,
        key: &str,
        what: Attributes,
        verbs: &[&'static str],
    ) -> bool {
        lack(workspace, what, verbs).await.map(|lack| self.problem(key, lack)).is_none()
    }

    /// The paths of existing workspaces, from the top down.
    async fn walk(&mut self) -> Vec<String> {
        let backends = &self.catalog.workspaces.backends;
        let mut found: Vec<String> = backends.plain.iter().map(|backend| backend.name().to_owned()).collect();
        let Some(kcp) = &backends.kcp else { return found };
        let mut queue = VecDeque::from(["root".to_owned()]);
        let mut complete = true;
        while let Some(path) = queue.pop_front() {
            let url = kcp.url(&path, &format!("/apis/tenancy.kcp.io/v1alpha1/workspaces?limit={MAX_WALKED}"));
            match kcp.own.get_object(&url).await {
                Ok(children) => {
                    let ready = children["items"]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .filter(|child| child["status"]["phase"] == "Ready");
                    queue.extend(
                        ready.filter_map(|child| {
                            Some(format!("{path}:{}", child["metadata"]["name"].as_str()?))
                        }),
                    );
                }
                Err(error) => complete &= error.code() == Some(404),
            }
            found.push(path);
            complete &= found.len() + queue.len() <= MAX_WALKED;
            queue.truncate(MAX_WALKED.saturating_sub(found.len()));
        }
        if !complete {
            let rule = r#"{apiGroups: ["tenancy.kcp.io"], resources: [workspaces], verbs: [list]}"#;
            let limits = format!("that takes the RBAC rule {rule}, and stops at {MAX_WALKED}");
            self.warn(
                "replicas",
                format!("not every workspace that a pattern matches was checked: {limits}"),
            );
        }
        found
    }

    fn ok(&mut self, message: String) {
        self.lines.push(format!("ok: {message}\n"));
    }

    fn warn(&mut self, key: &str, message: impl Display) {
        self.lines.push(format!("warning: {}\n", self.report.describe(key, message)));
    }

    fn problem(&mut self, key: &str, message: impl Display) {
        self.problems += 1;
        self.lines.push(format!("error: {}\n", self.report.describe(key, message)));
    }
}
