//! Whether a policy's `workspaces` selects a workspace.

use super::Catalog;
use crate::{
    api::Status,
    auth::Review,
    config::{Config, WorkspaceSelector},
    workspace::LookupError,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Selected {
    Yes,
    No,
    /// Its path is refuted, so it gets no grant and every restriction.
    Refuted,
}

/// One request's workspace.
pub struct Subject<'a> {
    pub catalog: &'a Catalog,
    pub config: &'a Config,
    pub workspace: &'a str,
    /// Whether the caller may enter. One who may not starts no tracker, and learns of no outage.
    pub entry: Option<Review>,
}

impl Subject<'_> {
    pub async fn is_restricted_by(&self, selector: &WorkspaceSelector) -> Result<bool, Status> {
        // A path verifies as itself or is refuted, so a lookup could not free it.
        if self.config.is_path(self.workspace) && selector.types.is_none() && selector.bound_to.is_none() {
            return Ok(selector.has_path(self.workspace));
        }
        Ok(self.selected_by(selector).await? != Selected::No)
    }

    pub async fn selected_by(&self, selector: &WorkspaceSelector) -> Result<Selected, Status> {
        let selected = self.look_up(selector).await;
        if selected.is_err() {
            self.let_in().await?;
        }
        selected
    }

    pub async fn let_in(&self) -> Result<(), Status> {
        match &self.entry {
            Some(review) => self.catalog.reviews.authorize(review).await,
            None => Ok(()),
        }
    }

    async fn look_up(&self, selector: &WorkspaceSelector) -> Result<Selected, Status> {
        let workspaces = &self.catalog.workspaces;
        let workspace = workspaces.resolve(self.workspace).await?;
        let Ok(path) = &workspace.path else { return Ok(Selected::Refuted) };
        if !selector.has_path(path) {
            return Ok(Selected::No);
        }
        if let Some(types) = &selector.types
            && workspaces.type_of(&workspace).await?.is_none_or(|found| !types.contains(&found))
        {
            return Ok(Selected::No);
        }
        let Some(bound_to) = &selector.bound_to else { return Ok(Selected::Yes) };
        if !workspace.backend.is_kcp() {
            return Ok(Selected::No);
        }
        self.let_in().await?;
        workspaces.trackers.make_room_for(&workspace);
        let mut bindings = workspaces.trackers.follow_bindings(&workspace).await?;
        // A binding can be newer than its event.
        let mut current = bindings.current()?;
        if !current.any_to(&bound_to.export) {
            current = bindings.refresh().await?;
        }
        match self.catalog.export(bound_to).await {
            Ok(export) if current.is_binding(&export) => Ok(Selected::Yes),
            Err(error) if !matches!(error, LookupError::NotFound(_)) && current.any_to(&bound_to.export) => {
                Err(error.into())
            }
            _ => Ok(Selected::No),
        }
    }
}
