//! `systemBindings`: APIExports that workspaces can use before they have an APIBinding.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{field::Field, selector::WorkspaceSelector};

/// Serves an APIExport's APIs in the selected workspaces. The APIBinding is created with the first object.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SystemBinding {
    pub workspaces: WorkspaceSelector,
    pub export: ExportReference,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportReference {
    /// The path of the APIExport's workspace.
    pub workspace: String,
    pub name: String,
}

pub fn validate(bindings: &[SystemBinding], at: &Field) {
    for (SystemBinding { workspaces, export }, at) in at.items(bindings) {
        workspaces.validate(&at.get("workspaces"));
        at.get("export").kcp_object(&export.workspace, "name", &export.name);
    }
}
