//! Checks each replica's source in the background, so that `/status` has no need to.

use std::{collections::HashMap, sync::Arc};

use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;

use super::{Freshness, Replica, ReplicaMatch, ReplicaSet, Replicas, SourceError, copy::Phase};
use crate::api::collection_path;

const CONCURRENT_PROBES: usize = 16;

impl Replicas {
    /// Probes all replicas, or those that are not known to be ready, and loads their copies.
    /// Returns whether all are ready.
    pub async fn probe(&self, replicas: &ReplicaSet, only_doubted: bool) -> bool {
        // Replicas that differ only in their consumers or selectors share a probe.
        let mut groups: HashMap<_, Vec<Arc<Replica>>> = HashMap::new();
        for replica in replicas.all.iter().filter(|it| !only_doubted || !it.observed.is_known_to_be_ready()) {
            let spec = &replica.spec;
            let of_slice = spec.source.endpoint_slice.is_some().then_some(replica.view_key);
            let key =
                (replica.source_key, replica.reads.namespaces.iter().flatten().next().cloned(), of_slice);
            groups.entry(key).or_default().push(replica.clone());
        }
        let probes = stream::iter(groups.into_values().collect::<Vec<_>>());
        probes.for_each_concurrent(CONCURRENT_PROBES, |group| self.probe_group(group)).await;
        replicas.all.iter().all(|replica| replica.observed.is_known_to_be_ready())
    }

    async fn probe_group(&self, group: Vec<Arc<Replica>>) {
        let outcome = self.try_source(&group[0]).await;
        for replica in group {
            if outcome.is_ok() && replica.spec.cache {
                self.copies.preload(&replica).await;
            }
            replica.observed.set_probed(outcome.clone());
        }
    }

    /// Checks that the source serves the type, and that the proxy can read its objects.
    async fn try_source(&self, replica: &Replica) -> Result<(), SourceError> {
        let (spec, source) = (&replica.spec, self.sources.info(replica, Freshness::Cached).await?);
        if source.endpoints.is_some() {
            if let Some(consumer) = self.sources.last_consumers.get(&replica.view_key)
                && let Ok(ReplicaMatch::Yes(mut binding)) = self.match_in(replica, &consumer).await
            {
                self.sources.origin(replica, &source, &consumer, binding.as_deref_mut()).await?;
            }
            return source.check_content_right(replica).await;
        }
        // A copy checks its own access.
        if spec.cache && self.copies.summary(replica).phase == Phase::Current {
            return Ok(());
        }
        let namespace = replica.reads.namespaces.iter().flatten().next().map(String::as_str);
        let path = collection_path(&spec.group, &source.served.versions[0].name, namespace, &spec.resource);
        match source
            .workspace
            .backend
            .own
            .get_json::<IgnoredAny>(&source.workspace.url(&(path + "?limit=1")))
            .await
        {
            // A 404 means that the type is gone, which discovery will soon show too.
            Err(error) if error.code() != Some(404) => Err(SourceError::unavailable(error)),
            _ => Ok(()),
        }
    }
}
