//! Tries parts of the config against the live servers, and collects the findings of `vwproxy check`.

mod apis;
mod selectors;

use std::{fmt::Display, sync::Arc};

use serde_json::Value;

use crate::{
    auth::{Attributes, proxy_is_allowed},
    config::Report,
    workspace::{LookupError, Workspace, Workspaces},
};

pub const READ: &[&str] = &["get", "list", "watch"];

pub struct Checker {
    pub workspaces: Arc<Workspaces>,
    /// The paths of the workspaces that `find_workspaces` has found.
    pub existing: Vec<String>,
    /// The types that the proxy itself adds to workspaces.
    pub added_types: Vec<KnownType>,
    pub lines: Vec<String>,
    pub problems: usize,
    report: Report,
}

pub struct KnownType {
    pub group: String,
    pub resource: String,
    pub schema: Option<Value>,
}

impl Checker {
    pub fn new(workspaces: Arc<Workspaces>, report: Report) -> Self {
        Self {
            workspaces,
            report,
            existing: Vec::new(),
            added_types: Vec::new(),
            lines: Vec::new(),
            problems: 0,
        }
    }

    pub fn ok(&mut self, message: String) {
        self.lines.push(format!("ok: {message}\n"));
    }

    /// `key` is the place in the config that the message is about, such as `replicas[0].source`.
    pub fn warn(&mut self, key: &str, message: impl Display) {
        self.lines.push(format!("warning: {}\n", self.report.describe(key, message)));
    }

    pub fn problem(&mut self, key: &str, message: impl Display) {
        self.problems += 1;
        self.lines.push(format!("error: {}\n", self.report.describe(key, message)));
    }

    /// Looks a workspace up, and checks the rights that the proxy needs to track it.
    pub async fn workspace(&mut self, path: &str, key: &str) -> Option<Arc<Workspace>> {
        let logical_clusters = Attributes::on("core.kcp.io", "logicalclusters");
        match self.workspaces.resolve(path).await {
            Ok(workspace) => {
                if workspace.backend.is_kcp() {
                    self.needs(&workspace, key, logical_clusters, READ).await;
                }
                Some(workspace)
            }
            // Access reviews need only `access`, so the other missing rights can still be named.
            Err(error @ LookupError::Forbidden(_)) => {
                let backend = self.workspaces.backends.kcp.clone()?;
                if proxy_is_allowed(&backend, path, &Attributes::workspace_access()).await.is_err() {
                    let rule = "{nonResourceURLs: [/], verbs: [access]}";
                    self.problem(
                        key,
                        format!("{path} does not exist, or vwproxy lacks the RBAC rule {rule} there; config/rbac.yaml grants it"),
                    );
                    return None;
                }
                let workspace =
                    Arc::new(Workspace { backend, name: path.to_owned(), path: Ok(path.to_owned()) });
                if self.needs(&workspace, key, logical_clusters, READ).await {
                    self.problem(key, error);
                }
                Some(workspace)
            }
            Err(error) => {
                self.problem(key, error);
                None
            }
        }
    }

    /// Reports a missing APIExport. Returns true also if the proxy may not read it.
    pub async fn has_export(&mut self, workspace: &Workspace, name: &str, key: &str) -> bool {
        let url = workspace.url(&format!("/apis/apis.kcp.io/v1alpha1/apiexports/{name}"));
        let is_missing =
            workspace.backend.own.get_object(&url).await.is_err_and(|error| error.code() == Some(404));
        is_missing.then(|| self.problem(key, format!("{workspace} has no APIExport {name:?}"))).is_none()
    }

    /// Reports the rights that the proxy lacks, and returns whether it has them all.
    pub async fn needs(
        &mut self,
        workspace: &Workspace,
        key: &str,
        what: Attributes,
        verbs: &[&'static str],
    ) -> bool {
        missing_rule(workspace, what, verbs).await.map(|missing| self.problem(key, missing)).is_none()
    }
}

/// Describes the RBAC rule that the proxy lacks for these verbs, if it lacks one.
pub async fn missing_rule(workspace: &Workspace, what: Attributes, verbs: &[&'static str]) -> Option<String> {
    let place = match what.namespace.as_str() {
        "" => workspace.to_string(),
        namespace => format!("the namespace {namespace} of {workspace}"),
    };
    let mut missing = Vec::new();
    for &verb in verbs {
        match proxy_is_allowed(&workspace.backend, &workspace.name, &Attributes { verb, ..what.clone() })
            .await
        {
            Ok(true) => {}
            Ok(false) => missing.push(verb),
            Err(error) => return Some(format!("cannot review access in {place}: {error}")),
        }
    }
    let (group, resource, verbs) = (&what.group, what.rbac_resource(), missing.join(", "));
    let rule = format!("{{apiGroups: [{group:?}], resources: [{resource}], verbs: [{verbs}]}}");
    (!missing.is_empty()).then(|| format!("in {place}, vwproxy lacks the RBAC rule {rule}"))
}
