//! Checks each replica's source in the background, so that `/status` has no need to.

use std::{collections::HashMap, sync::Arc};

use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;

use super::{
    Freshness, Replica, ReplicaMatch, ReplicaSet, Replicas, SourceError, copy::Phase, source::ListParams,
};
use crate::{
    api::{accept::Format, collection_path, query::Query},
    rewrite::{ListPart, ListSplitter},
    upstream::{Error, Reader},
};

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

    /// The size of the replica's objects as JSON. The list is cut short once that exceeds `limit`.
    pub async fn measure(&self, replica: &Replica, limit: usize) -> Result<usize, Error> {
        let source = match self.sources.info(replica, Freshness::Cached).await {
            Err(SourceError::Unavailable(cause)) => return Err(Error::Broken(cause)),
            Err(_not_served) => return Ok(0),
            Ok(source) => source,
        };
        let resource = replica.collection(&source.served.versions[0].name);
        let params = ListParams {
            resource: &resource,
            namespace: replica.reads.namespaces.iter().flatten().next().map(String::as_str),
            label_selector: replica.reads.selector.as_ref().map(|selector| selector.as_str().to_owned()),
            field_selector: None,
            format: Format::Object,
            include_object: false,
            options: Query::default(),
        };
        let (mut list, mut bytes) = (Reader::<ListSplitter>::new(source.origin.list(&params).await?), 0);
        while bytes <= limit
            && let Some(parts) = list.next().await?
        {
            for part in parts {
                if let ListPart::Item { raw, .. } = part {
                    bytes += raw.len();
                }
            }
        }
        Ok(bytes)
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
