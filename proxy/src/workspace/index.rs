//! One wildcard watch per type on a shard, shared by the trackers of all its workspaces.

use std::sync::{Arc, OnceLock};

use super::{
    Bindings, LOGICAL_CLUSTERS, WORKSPACES, type_watch::Definitions, unavailable::UnavailableChildren,
};
use crate::{
    api::{CLUSTER_ANNOTATION, query::escape, snapshot::Snapshot},
    upstream::{
        Client, Error,
        reflector::{ClusterView, Contents, Reflector, Resync},
    },
};

/// The reflectors of one shard. Each starts when a workspace first needs its type.
pub struct Index {
    /// The shard's name, or `upstream`.
    pub name: String,
    pub(super) client: Arc<Client>,
    resync: Resync,
    pub(super) logical_clusters: ReflectorSlot<Snapshot>,
    pub(super) namespaces: ReflectorSlot<Snapshot>,
    pub(super) bindings: ReflectorSlot<Bindings>,
    pub(super) definitions: ReflectorSlot<Definitions>,
    unavailable: ReflectorSlot<UnavailableChildren>,
}

pub(super) type ReflectorSlot<T> = OnceLock<Arc<Reflector<T>>>;

impl Index {
    pub(super) fn new(name: &str, client: Arc<Client>, resync: Resync) -> Arc<Self> {
        let (logical_clusters, namespaces, bindings, definitions, unavailable) = Default::default();
        Arc::new(Self {
            name: name.to_owned(),
            client,
            resync,
            logical_clusters,
            namespaces,
            bindings,
            definitions,
            unavailable,
        })
    }

    /// Checks that the server lets this client list across all logical clusters.
    pub async fn probe(&self) -> Result<(), Error> {
        let target = format!("/clusters/*{LOGICAL_CLUSTERS}?limit=1");
        self.client.get_json::<serde::de::IgnoredAny>(&target).await.map(drop)
    }

    /// Whether the shard has the logical cluster, as far as the watch on LogicalClusters has seen. No I/O.
    pub(super) fn has_cluster(&self, cluster: &str) -> bool {
        let seen = self.logical_clusters.get().and_then(|reflector| reflector.state(cluster).contents);
        seen.is_some_and(|logical_clusters| logical_clusters.len() > 0)
    }

    /// Whether a workspace of the shard has this child in the phase Unavailable, as far as a watch has seen. No I/O.
    pub(super) fn is_unavailable(&self, parent: &str, child: &str) -> bool {
        let children = self.reflector(&self.unavailable, WORKSPACES).state(parent).contents;
        children.is_some_and(|children| children.contains(child))
    }

    /// The number of the shard's logical clusters, as far as a watch has seen. No I/O.
    pub(super) fn cluster_count(&self) -> usize {
        self.reflector(&self.logical_clusters, LOGICAL_CLUSTERS).size()
    }

    /// Returns one logical cluster's view of the reflector in `slot`.
    pub(super) fn view<T: Contents>(
        &self,
        slot: &ReflectorSlot<T>,
        cluster: &str,
        path: &str,
    ) -> ClusterView<T> {
        ClusterView::of(
            self.reflector(slot, path).clone(),
            cluster,
            format!("/clusters/{}{path}", escape(cluster)),
        )
    }

    /// Returns the reflector in `slot`, and starts it if it is not running.
    pub(super) fn reflector<'a, T: Contents>(
        &self,
        slot: &'a ReflectorSlot<T>,
        path: &str,
    ) -> &'a Arc<Reflector<T>> {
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
