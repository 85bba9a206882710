//! Evaluates a workspace selector: a replica's `consumers`, or a policy's `workspaces`.

use std::{future::ready, sync::Arc};

use super::{BindingWatch, Destination, LookupError, Scope, Workspace, Workspaces};
use crate::{
    api::Status,
    config::{BoundTo, WorkspaceSelector},
};

/// With `boundTo`, a result comes with a watch on the APIBinding that it depends on.
pub enum Match {
    Yes(Option<Box<BindingWatch>>),
    /// The workspace has an APIBinding to the export, and its phase is not `Bound` yet.
    BindingPending(Box<BindingWatch>),
    /// The workspace matches, except that it has no APIBinding to the export.
    NotBound(Box<BindingWatch>),
    /// The workspace's path or type cannot be trusted.
    Refuted,
    No,
}

impl Match {
    /// Whether the workspace gets a replica, a system binding or a class.
    pub fn grants(&self) -> bool {
        matches!(self, Self::Yes(_))
    }

    /// Whether an API policy or an admission rule applies.
    pub fn restricts(&self) -> bool {
        !matches!(self, Self::No | Self::NotBound(_))
    }
}

impl WorkspaceSelector {
    /// False if the URL alone rules the workspace out. No I/O.
    pub fn may_match(&self, to: &Destination) -> bool {
        match &to.scope {
            Scope::Path(path) => self.has_path(path),
            Scope::System(_) => false,
            _ => true,
        }
    }

    /// `authorize` is awaited before a watch on APIBindings starts, so that a refused caller starts none.
    pub async fn evaluate<F: Future<Output = Result<(), Status>>>(
        &self,
        workspace: &Arc<Workspace>,
        workspaces: &Workspaces,
        authorize: impl FnOnce() -> F,
    ) -> Result<Match, Status> {
        match (self.evaluate_path_and_type(workspace, workspaces).await?, &self.bound_to) {
            (Match::Yes(_), Some(bound_to)) => {
                Box::pin(authorize()).await?;
                Box::pin(bound_to.evaluate(workspace, workspaces)).await
            }
            (result, _) => Ok(result),
        }
    }

    pub async fn evaluate_path_and_type(
        &self,
        workspace: &Workspace,
        workspaces: &Workspaces,
    ) -> Result<Match, Status> {
        let Ok(path) = &workspace.path else { return Ok(Match::Refuted) };
        if !self.has_path(path) {
            return Ok(Match::No);
        }
        let Some(types) = &self.types else { return Ok(Match::Yes(None)) };
        Ok(match Box::pin(workspaces.type_of(workspace)).await? {
            Some(found) if found.is_among(types) => Match::Yes(None),
            Some(found) if found.verified.is_none() => Match::Refuted,
            _ => Match::No,
        })
    }

    /// Looks the destination up and evaluates it, for a caller who is already authenticated. A
    /// destination that is not a single workspace counts as refuted.
    pub async fn evaluate_at(&self, to: &Destination, workspaces: &Workspaces) -> Result<Match, Status> {
        match to.workspace() {
            _ if !self.may_match(to) => Ok(Match::No),
            Some(name) => self.evaluate(&workspaces.resolve(name).await?, workspaces, || ready(Ok(()))).await,
            None => Ok(Match::Refuted),
        }
    }

    /// Whether a restriction with this selector applies. Patterns alone need no lookup for a path,
    /// since a verified and a refuted workspace are both restricted.
    pub async fn restricts(&self, to: &Destination, workspaces: &Workspaces) -> Result<bool, Status> {
        if matches!(to.scope, Scope::Path(_)) && self.types.is_none() && self.bound_to.is_none() {
            return Ok(self.may_match(to));
        }
        Ok(self.evaluate_at(to, workspaces).await?.restricts())
    }

    /// The selector in one line, for `/status`. Long lists are cut short.
    pub fn summary(&self) -> String {
        let list = |key: &str, all: &[String]| match all {
            [] => None,
            [a, b, c, _, ..] => Some(format!("{key}={a},{b},{c} and {} more", all.len() - 3)),
            _ => Some(format!("{key}={}", all.join(","))),
        };
        let parts = [
            self.paths.as_deref().and_then(|paths| list("paths", paths)),
            self.types.as_deref().and_then(|types| list("types", types)),
            self.bound_to.as_ref().map(|to| format!("boundTo={}:{}", to.workspace, to.export)),
            list("except", &self.except),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    /// The conditions that only a server can check, in words.
    pub fn open_conditions(&self, is_path_known: bool) -> Vec<String> {
        let has_patterns = self.paths.is_some() || !self.except.is_empty();
        let bound = |to: &BoundTo| format!("it is bound to the APIExport {} in {}", to.export, to.workspace);
        let conditions = [
            (has_patterns && !is_path_known).then(|| "the workspace's verified path is selected".into()),
            self.types.as_ref().map(|types| format!("its type is {}", types.join(" or "))),
            self.bound_to.as_ref().map(bound),
        ];
        conditions.into_iter().flatten().collect()
    }
}

impl BoundTo {
    pub async fn evaluate(
        &self,
        workspace: &Arc<Workspace>,
        workspaces: &Workspaces,
    ) -> Result<Match, Status> {
        if !workspace.backend.is_kcp() {
            return Ok(Match::No);
        }
        workspaces.trackers.make_room_for(workspace);
        let mut follower = workspaces.trackers.follow_bindings(workspace).await?;
        let (export, bindings) = (workspaces.export(self).await, follower.current()?);
        let export = match export {
            Ok(export) => export,
            Err(LookupError::NotFound(_)) => return Ok(Match::No),
            // A provider's outage must not fail requests in workspaces that never bound its export.
            Err(_) if !bindings.has_export_named(&self.export) => return Ok(Match::No),
            Err(error) => return Err(error.into()),
        };
        let (is_bound, has_binding) = (bindings.bound_to(&export).is_some(), bindings.has_export(&export));
        let watch = BindingWatch::of_export(follower, export);
        Ok(match (is_bound, has_binding) {
            (true, _) => Match::Yes(Some(watch)),
            (false, true) => Match::BindingPending(watch),
            (false, false) => Match::NotBound(watch),
        })
    }
}
