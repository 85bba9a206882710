//! The online half of `vwproxy check`.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt::Display,
    sync::Arc,
};

use anyhow::{Result, ensure};
use http::HeaderMap;
use serde_json::Value;

use super::print;
use crate::{
    auth::{self, Attributes},
    catalog::{Catalog, Freshness, Replica},
    config::{Loaded, Mode, Report, is_literal, matches},
    workspace::{Backend, Backends, LookupError, Workspace, Workspaces},
};

/// How many workspaces are visited to find those that a pattern matches.
const MAX_WALKED: usize = 200;
const READ: &[&str] = &["get", "list", "watch"];

pub async fn run(Loaded { config, report }: Loaded, backends: Backends) -> Result<()> {
    let workspaces = Arc::new(Workspaces::new(backends, config.limits));
    let catalog = Catalog::new(&config.replicas, workspaces.clone())?;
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
        if workspaces.backends.kcp.is_some() {
            check.open("root", "upstream.kubeconfig").await;
        }
        let has_patterns = config
            .replicas
            .iter()
            .any(|replica| !replica.consumers.paths.iter().all(|path| is_literal(path)));
        let existing = if has_patterns { check.walk().await } else { Vec::new() };
        for (index, replica) in catalog.replicas.iter().enumerate() {
            check.replica(replica, &format!("replicas[{index}]"), &existing).await;
        }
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

    async fn replica(&mut self, replica: &Replica, key: &str, existing: &[String]) {
        let config = &replica.config;
        let before = self.problems;
        let namespaced = self.source(replica, key).await;

        let key = format!("{key}.consumers.paths");
        for (index, pattern) in config.consumers.paths.iter().enumerate() {
            if !is_literal(pattern) && !existing.iter().any(|path| matches(pattern, path)) {
                self.warn(
                    &format!("{key}[{index}]"),
                    format!("no workspace was found that matches {pattern}"),
                );
            }
        }
        let named = config.consumers.paths.iter().filter(|path| is_literal(path));
        let paths: BTreeSet<&String> =
            named.chain(existing).filter(|path| config.has_consumer(path)).collect();
        let mut served = 0;
        for path in paths {
            if let Err(error @ LookupError::NotFound(_)) = self.catalog.workspaces.resolve(path).await {
                self.warn(&key, error);
                continue;
            }
            let Some(consumer) = self.open(path, &key).await else { continue };
            if namespaced {
                self.needs(&consumer, &key, on("", "namespaces"), &READ[1..]).await;
            }
            match (&consumer.path, self.catalog.yields_in(replica, &consumer, Freshness::Cached).await) {
                (Err(refutation), _) => self.warn(&key, format!("{path} gets no replica: {refutation}")),
                (_, Ok(false)) => served += 1,
                (_, Ok(true)) => {
                    let conflict = format!(
                        "conflict: {path} serves {} itself, and its own wins; set namespaces or shadow",
                        replica.resource()
                    );
                    // Any tenant can cause one under a pattern, which should not fail the operator's check.
                    if config.consumers.paths.contains(path) {
                        self.problem(&key, conflict)
                    } else {
                        self.warn(&key, conflict)
                    }
                }
                (_, Err(status)) => self.problem(&key, status),
            }
        }
        if self.problems == before {
            let plural = if served == 1 { "" } else { "s" };
            self.ok(format!(
                "replica {}: {} from {}, in {served} workspace{plural}",
                config.name,
                replica.resource(),
                config.source.workspace
            ));
        }
    }

    /// Returns whether the type is, or may be, namespaced.
    async fn source(&mut self, replica: &Replica, key: &str) -> bool {
        let config = &replica.config;
        let source_key = format!("{key}.source.workspace");
        let Some(workspace) = self.open(&config.source.workspace, &source_key).await else { return true };
        // The type comes first: the fix for a misspelt one is not to grant it.
        let source = match self.catalog.source(replica, Freshness::Cached).await {
            Ok(source) => source,
            Err(error) => {
                self.problem(&format!("{key}.resource"), error);
                return true;
            }
        };
        for namespace in config.namespaces.clone().unwrap_or(vec![String::new()]) {
            self.needs(
                &workspace,
                &source_key,
                Attributes { namespace, ..on(&config.group, &config.resource) },
                READ,
            )
            .await;
        }
        source.served.namespaced
    }

    /// Resolves a workspace and checks the rights that tracking it takes.
    async fn open(&mut self, path: &str, key: &str) -> Option<Arc<Workspace>> {
        let workspace =
            self.catalog.workspaces.resolve(path).await.map_err(|error| self.problem(key, error)).ok()?;
        if workspace.backend.is_kcp() {
            self.needs(&workspace, key, on("core.kcp.io", "logicalclusters"), READ).await;
        }
        Some(workspace)
    }

    async fn needs(&mut self, workspace: &Workspace, key: &str, what: Attributes, verbs: &[&'static str]) {
        let (backend, Attributes { group, resource, namespace, .. }) = (&workspace.backend, &what);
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
                Err(error) => return self.problem(key, format!("cannot review access in {place}: {error}")),
            }
        }
        if !missing.is_empty() {
            let verbs = missing.join(", ");
            let rule = format!("{{apiGroups: [{group:?}], resources: [{resource}], verbs: [{verbs}]}}");
            self.problem(key, format!("in {place}, vwproxy lacks the RBAC rule {rule}"));
        }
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
            match kcp.own.get_json::<Value>(&url).await {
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
            let limits = format!("that takes list on workspaces.tenancy.kcp.io, and stops at {MAX_WALKED}");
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
