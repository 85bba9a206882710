//! Workspaces: where they live, what they are called, and what is in them.

mod backend;
mod bindings;
mod directory;
mod follower;
mod index;
mod router;
mod shards;
mod tracker;

use std::sync::Arc;

pub use backend::{Backend, Backends};
pub use bindings::{Binding, Bindings, BoundResource, Export};
pub use directory::{LookupError, Workspaces};
pub use follower::{Follower, TrackerError};
use index::Index;
pub use shards::Shards;

const LOGICAL_CLUSTERS: &str = "/apis/core.kcp.io/v1alpha1/logicalclusters";

/// One logical cluster of kcp, or one plain cluster.
pub struct Workspace {
    pub backend: Arc<Backend>,
    /// The logical cluster name. A plain cluster goes by its path.
    pub name: String,
    /// The verified path, or why the claimed one is refuted.
    pub path: Result<String, String>,
}

impl Workspace {
    /// The raw upstream path of `path` in this workspace.
    pub fn url(&self, path: &str) -> String {
        self.backend.url(&self.name, path)
    }
}

impl std::fmt::Display for Workspace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.path.as_ref().unwrap_or(&self.name))
    }
}
