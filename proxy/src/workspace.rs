//! Workspaces: which server has them, what they are called, and what is in them.

mod backend;
mod binding_watch;
mod bindings;
mod by_path;
mod destination;
mod directory;
mod index;
mod resource_type;
mod router;
mod selector;
mod served_types;
mod shards;
mod tracker;
mod trackers;
mod type_watch;
mod unavailable;

use std::sync::Arc;

pub use backend::{Backend, Backends};
pub use binding_watch::BindingWatch;
pub use bindings::{Binding, Bindings, BoundResource, Export, SHARE_ANNOTATION};
pub use by_path::ByPath;
pub use destination::{Destination, Scope, Via, no_server, no_workspace, service_account_cluster, unmapped};
pub use directory::{LookupError, Workspaces};
use index::Index;
pub use resource_type::{ResourceType, Version};
pub use selector::Match;
pub use served_types::{DISCOVERY_TTL, Freshness};
pub use shards::{Shard, Shards};
pub use tracker::{Follower, TrackerError};
pub use trackers::Tracked;

const WORKSPACES: &str = "/apis/tenancy.kcp.io/v1alpha1/workspaces";
pub const LOGICAL_CLUSTERS: &str = "/apis/core.kcp.io/v1alpha1/logicalclusters";

/// One logical cluster of kcp, or one plain cluster.
pub struct Workspace {
    pub backend: Arc<Backend>,
    /// The logical cluster name. A plain cluster or a mount has none, and has its path here.
    pub name: String,
    /// The verified path, or the reason why the path that the workspace claims is refuted.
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
