//! Finds the existing workspaces that a selector matches.

use std::{
    collections::{BTreeSet, VecDeque},
    future::ready,
};

use super::Checker;
use crate::{
    config::{WorkspaceSelector, is_literal, matches},
    workspace::{LookupError, Match},
};

/// How many workspaces are visited to find those that a pattern matches.
const MAX_VISITED: usize = 200;

impl Checker {
    /// Fills `existing`, from the root down.
    pub async fn find_workspaces(&mut self) {
        let backends = &self.workspaces.backends;
        self.existing = backends.plain.iter().map(|backend| backend.name().to_owned()).collect();
        let Some(kcp) = &backends.kcp else { return };
        let (mut queue, mut is_complete) = (VecDeque::from(["root".to_owned()]), true);
        while let Some(path) = queue.pop_front() {
            let url =
                kcp.url(&path, &format!("/apis/tenancy.kcp.io/v1alpha1/workspaces?limit={MAX_VISITED}"));
            match kcp.own.get_object(&url).await {
                Ok(children) => {
                    let children = children["items"].as_array().into_iter().flatten();
                    let ready = children.filter(|child| child["status"]["phase"] == "Ready");
                    queue.extend(
                        ready.filter_map(|it| Some(format!("{path}:{}", it["metadata"]["name"].as_str()?))),
                    );
                }
                Err(error) => is_complete &= error.code() == Some(404),
            }
            self.existing.push(path);
            is_complete &= self.existing.len() + queue.len() <= MAX_VISITED;
            queue.truncate(MAX_VISITED.saturating_sub(self.existing.len()));
        }
        if !is_complete {
            let rule = r#"{apiGroups: ["tenancy.kcp.io"], resources: [workspaces], verbs: [list]}"#;
            let limits = format!("that takes the RBAC rule {rule}, and stops at {MAX_VISITED}");
            self.warn(
                "replicas",
                format!("not every workspace that a pattern matches was checked: {limits}"),
            );
        }
    }

    /// The paths that the selector names, and the existing ones that its patterns match.
    pub fn paths(&self, selector: &WorkspaceSelector) -> BTreeSet<String> {
        let named = selector.paths.iter().flatten().filter(|path| is_literal(path));
        named.chain(&self.existing).filter(|path| selector.has_path(path)).cloned().collect()
    }

    /// Warns about each pattern in `paths`, and each entry of `except`, that matches no workspace. `key` is the selector's.
    pub async fn expect_workspaces(&mut self, selector: &WorkspaceSelector, key: &str) {
        let paths = selector.paths.iter().flatten().enumerate().map(|entry| ("paths", entry));
        // A literal in `paths` is looked up together with its rules.
        let patterns = paths.filter(|(_, (_, path))| !is_literal(path));
        for (list, (index, pattern)) in
            patterns.chain(selector.except.iter().enumerate().map(|it| ("except", it)))
        {
            let is_found = self.existing.iter().any(|path| matches(pattern, path))
                || is_literal(pattern) && self.workspaces.resolve(pattern).await.is_ok();
            if !is_found {
                self.warn(
                    &format!("{key}.{list}[{index}]"),
                    format!("no workspace was found that matches {pattern}"),
                );
            }
        }
    }

    /// Reports in how many workspaces the rule at `key` applies, and returns their paths.
    pub async fn selected(&mut self, selector: Option<&WorkspaceSelector>, key: &str) -> Vec<String> {
        let Some(selector) = selector else {
            self.ok(format!("{key} applies in every workspace"));
            return self.existing.clone();
        };
        let (problems_before, at, mut selected) = (self.problems, format!("{key}.workspaces"), Vec::new());
        self.expect_workspaces(selector, &at).await;
        for path in self.paths(selector) {
            let result = match self.workspaces.resolve(&path).await {
                Ok(workspace) => selector.evaluate(&workspace, &self.workspaces, || ready(Ok(()))).await,
                Err(error @ LookupError::NotFound(_)) => {
                    self.warn(&at, error);
                    continue;
                }
                Err(error) => Err(error.into()),
            };
            match result {
                Ok(Match::Yes(_) | Match::BindingPending(_)) => selected.push(path),
                Ok(Match::No | Match::NotBound(_)) => {}
                Ok(Match::Refuted) => {
                    let message = format!(
                        "the path of {path} or of its type is refuted, so it gets every restriction and no grant"
                    );
                    self.warn(&at, message);
                }
                Err(status) => self.problem(&at, status),
            }
        }
        match selected.len() {
            _ if self.problems > problems_before => {}
            0 => self.warn(&at, "no workspace was found that matches this selector"),
            1 => self.ok(format!("{key} applies in 1 workspace")),
            count => self.ok(format!("{key} applies in {count} workspaces")),
        }
        selected
    }
}
