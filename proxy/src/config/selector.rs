//! The workspace selector: a replica's `consumers`, and each policy's `workspaces`.

use std::sync::{Arc, OnceLock};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    field::{Field, PATH_SYNTAX},
    pattern::{self, PatternSet},
};
use crate::api::names::{is_rooted, is_workspace};

/// Selects the workspaces that match every key given. Needs paths, types or boundTo.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WorkspaceSelector {
    /// Workspace paths, in which * is one segment and ** is one or more.
    pub paths: Option<Vec<String>>,
    /// Workspace types, such as root:universal. A type that extends one does not match it.
    pub types: Option<Vec<String>>,
    pub bound_to: Option<BoundTo>,
    /// Workspace paths that are never selected, with * and ** as in paths.
    #[serde(default)]
    pub except: Vec<String>,
    #[serde(skip)]
    indexes: [Index; 2],
}

/// Selects the workspaces with a bound APIBinding to this APIExport.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BoundTo {
    /// The path of the APIExport's workspace.
    pub workspace: String,
    /// The name of the APIExport.
    pub export: String,
}

impl WorkspaceSelector {
    pub fn new(
        paths: Option<Vec<String>>,
        types: Option<Vec<String>>,
        except: Vec<String>,
        bound_to: BoundTo,
    ) -> Self {
        Self { paths, types, bound_to: Some(bound_to), except, indexes: Default::default() }
    }

    /// Whether `paths` and `except` allow this verified path. The first call indexes long lists, for this
    /// selector and its later clones, so the lists must not change after it.
    pub fn has_path(&self, path: &str) -> bool {
        self.paths.as_ref().is_none_or(|paths| self.indexes[0].matches(paths, path))
            && !self.indexes[1].matches(&self.except, path)
    }

    /// Whether the selector at `at` is as the user wrote it, with no key replaced by a placeholder.
    pub(super) fn was_read(at: &Field) -> bool {
        at.were_read(&["paths", "types", "boundTo", "except"])
    }

    pub(super) fn validate(&self, at: &Field) {
        let Self { paths, types, bound_to, except, .. } = self;
        if paths.is_none() && types.is_none() && bound_to.is_none() {
            let were_read = at.were_read(&["paths", "types", "boundTo"]);
            at.error_if(were_read, "needs at least one of paths, types and boundTo");
        }
        for (list, at) in [(paths, at.get("paths")), (types, at.get("types"))] {
            at.error_if(list.as_ref().is_some_and(Vec::is_empty), "is empty, so no workspace would match");
        }
        for (path, at) in at.get("paths").items(paths.iter().flatten()).chain(at.get("except").items(except))
        {
            if pattern::is_pattern(path) {
                at.reachable(path, is_rooted(path) || path.starts_with('*'));
            } else {
                at.error(format!(
                    "{path:?} is not a pattern: use {PATH_SYNTAX}, or * or ** as a whole segment"
                ));
            }
        }
        for (name, at) in at.get("types").items(types.iter().flatten()) {
            if !is_workspace(name) || !is_rooted(name) || name == "root" {
                at.error(format!(
                    "{name:?} is not a WorkspaceType's workspace and name, such as root:universal"
                ));
            }
        }
        if types.is_some() && at.lacks_kcp() {
            at.get("types").error("only kcp's workspaces have types, and there is no upstream");
        }
        if let Some(BoundTo { workspace, export }) = bound_to {
            at.get("boundTo").kcp_object(workspace, "export", export);
        }
    }
}

/// The trie of one list of patterns, built on first use. It is a cache, so `==` and `Debug` ignore it.
#[derive(Clone, Default)]
struct Index(OnceLock<Arc<PatternSet>>);

impl Index {
    /// A list up to this long is scanned, which allocates nothing.
    const MAX_SCANNED: usize = 8;

    fn matches(&self, patterns: &[String], path: &str) -> bool {
        if patterns.len() <= Self::MAX_SCANNED {
            return patterns.iter().any(|pattern| pattern::matches(pattern, path));
        }
        self.0.get_or_init(|| PatternSet::new(patterns).into()).matches(path)
    }
}

impl PartialEq for Index {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl std::fmt::Debug for Index {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}
