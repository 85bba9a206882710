//! One wildcard watch per type on a shard, shared by the trackers of all its workspaces.

use std::sync::{Arc, OnceLock};

use super::{Bindings, LOGICAL_CLUSTERS};
use crate::{
    api::{CLUSTER_ANNOTATION, query::escape, snapshot::Snapshot},
    upstream::{
        Client, Error,
        reflector::{ClusterView, Contents, Reflector, Resync},
    },
};

/// A type's watch starts when a workspace first needs it.
pub struct Index {
    /// The shard's name, or `upstream`.
    pub name: String,
    pub(super) client: Arc<Client>,
    resync: Resync,
    pub(super) logical_clusters: Slot<Snapshot>,
    pub(super) namespaces: Slot<Snapshot>,
    pub(super) bindings: Slot<Bindings>,
}

pub(super) type Slot<T> = OnceLock<Arc<Reflector<T>>>;

impl Index {
    pub(super) fn new(name: &str, client: Arc<Client>, resync: Resync) -> Arc<Self> {
        let (logical_clusters, namespaces, bindings) = Default::default();
        Arc::new(Self { name: name.to_owned(), client, resync, logical_clusters, namespaces, bindings })
    }

    /// Whether the server lets this identity read across its workspaces.
    pub async fn probe(&self) -> Result<(), Error> {
        let target = format!("/clusters/*{LOGICAL_CLUSTERS}?limit=1");
        self.client.get_json::<serde::de::IgnoredAny>(&target).await.map(drop)
    }

    /// Whether the shard was last seen to have the logical cluster.
    pub(super) fn holds(&self, cluster: &str) -> bool {
        let seen = self.logical_clusters.get().and_then(|reflector| reflector.state(cluster).contents);
        seen.is_some_and(|logical_clusters| logical_clusters.len() > 0)
    }

    pub(super) fn part<T: Contents>(&self, slot: &Slot<T>, cluster: &str, path: &str) -> ClusterView<T> {
        ClusterView::of(
            self.reflector(slot, path).clone(),
            cluster,
            format!("/clusters/{}{path}", escape(cluster)),
        )
    }

    /// Starts the type's watch, if it is not running.
    pub(super) fn reflector<'a, T: Contents>(&self, slot: &'a Slot<T>, path: &str) -> &'a Arc<Reflector<T>> {
        slot.get_or_init(|| {
            Reflector::start(
                self.client.clone(),
                format!("/clusters/*{path}"),
                Some(CLUSTER_ANNOTATION),
                self.resync.clone(),
            )
        })
    }
}
