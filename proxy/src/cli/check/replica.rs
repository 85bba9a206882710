//! Checks one replica: its source, and each consumer that can be found.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    auth::Attributes,
    checker::{Checker, READ},
    config::{BoundTo, ReplicaSpec},
    replica::{Freshness, Replica, ReplicaMatch, Replicas, SourceError, SourceInfo},
    workspace::{LookupError, Workspace},
};

/// The resources that `source.endpointSlice` reads, under both their old and their new names in kcp.
const SLICE_TYPES: [&str; 4] = [
    "cachedresources",
    "cachedresourceendpointslices",
    "clustercachedresources",
    "clustercachedresourceendpointslices",
];

impl Checker {
    /// Returns the paths of the workspaces that get the replica.
    pub(super) async fn replica(&mut self, replicas: &Replicas, replica: &Replica, key: &str) -> Vec<String> {
        let spec = &replica.spec;
        let before = self.problems;
        let source = self.source(replicas, replica, key).await;
        if let Some(bound_to) = &spec.consumers.bound_to {
            self.export(replica, bound_to, &format!("{key}.consumers.boundTo")).await;
        }

        let patterns = spec.consumers.paths.as_deref().unwrap_or_default();
        self.expect_workspaces(&spec.consumers, &format!("{key}.consumers")).await;
        let mut paths = self.paths(&spec.consumers);
        paths.remove(spec.source.path());
        self.types(replica, &paths, key).await;
        let at = format!("{key}.consumers{}", if patterns.is_empty() { "" } else { ".paths" });
        let mut served = Vec::new();
        for path in paths {
            let is_served = self.consumer(replicas, replica, source.as_deref(), &path, &at).await;
            served.extend(is_served.then_some(path));
        }
        if self.problems > before {
            return served;
        }
        if let Some(source) = &source {
            self.shared_objects(replica, source, key).await;
        }
        self.hidden_objects(replica, &served, key).await;
        let (name, resource, plural) =
            (&spec.name, replica.resource(), if served.len() == 1 { "" } else { "s" });
        match served.len() {
            0 => self.warn(&at, format!("no workspace gets the replica {name} now")),
            count => self
                .ok(format!("replica {name}: {resource} from {}, in {count} workspace{plural}", spec.source)),
        }
        served
    }

    /// Reports a workspace that gets several replicas of one type. `specs` have their positions in the config.
    pub(super) fn claims(&mut self, path: &str, resource: &str, specs: &[(usize, &ReplicaSpec)]) {
        let overlap = |a: &ReplicaSpec, b: &ReplicaSpec| {
            let named = a.namespaces.iter().chain(&b.namespaces).flatten().map(|name| Some(name.as_str()));
            named.chain([None]).any(|namespace| a.claims(namespace) && b.claims(namespace))
        };
        for (position, (index, later)) in specs.iter().enumerate() {
            let mut earlier =
                specs[..position].iter().map(|(_, it)| it).filter(|it| overlap(it, later)).peekable();
            let Some(first) = earlier.peek().map(|it| &it.name) else { continue };
            match earlier.find_map(|it| Some((&it.name, it.why_not_with(later)?))) {
                Some((name, why)) => {
                    let message = format!("replica {name:?} also claims {resource} in {path}; {why}");
                    self.problem(&format!("replicas[{index}].consumers"), message);
                }
                None => self.ok(format!("in {path}, the replica {} adds to {first}", later.name)),
            }
        }
    }

    /// Warns about an entry of `consumers.types` that no workspace has, since a misspelt one silently matches nothing.
    async fn types(&mut self, replica: &Replica, paths: &BTreeSet<String>, key: &str) {
        let Some(wanted) = &replica.spec.consumers.types else { return };
        let (workspaces, mut found) = (&self.workspaces, BTreeSet::new());
        for path in paths {
            if let Ok(workspace) = workspaces.resolve(path).await {
                found.extend(
                    workspaces.type_of(&workspace).await.ok().flatten().and_then(|it| it.verified.clone()),
                );
            }
        }
        for (index, name) in wanted.iter().enumerate().filter(|(_, name)| !found.contains(*name)) {
            let message = format!("no workspace was found of the type {name}; the types found are {found:?}");
            self.warn(&format!("{key}.consumers.types[{index}]"), message);
        }
    }

    /// Returns whether the workspace gets the replica.
    async fn consumer(
        &mut self,
        replicas: &Replicas,
        replica: &Replica,
        source: Option<&SourceInfo>,
        path: &String,
        key: &str,
    ) -> bool {
        if let Err(error @ LookupError::NotFound(_)) = self.workspaces.resolve(path).await {
            self.warn(key, error);
            return false;
        }
        let before = self.problems;
        let Some(consumer) = self.workspace(path, key).await else { return false };
        let mut has_rights = self.problems == before;
        let consumers = &replica.spec.consumers;
        if let Err(refutation) = &consumer.path {
            self.warn(key, format!("{path} gets no replica: {refutation}"));
            return false;
        }
        if consumers.bound_to.is_some() && consumer.backend.is_kcp() {
            has_rights &=
                self.needs(&consumer, key, Attributes::on("apis.kcp.io", "apibindings"), &READ[1..]).await;
        }
        if consumers.types.is_some()
            && let Some((parent, _)) =
                path.rsplit_once(':').filter(|(parent, _)| *parent != "user" && consumer.backend.is_kcp())
        {
            let parent =
                Workspace { backend: consumer.backend.clone(), name: parent.into(), path: Ok(parent.into()) };
            has_rights &=
                self.needs(&parent, key, Attributes::on("tenancy.kcp.io", "workspaces"), &READ[..1]).await;
        }
        // Without those rights, the proxy cannot tell whether the workspace is a consumer.
        if !has_rights {
            if source.is_none_or(|source| source.served.namespaced) {
                self.needs(&consumer, key, Attributes::on("", "namespaces"), &READ[1..]).await;
            }
            return false;
        }
        let is_named = consumers.paths.iter().flatten().any(|named| named == path);
        match replicas.match_in(replica, &consumer).await {
            Ok(ReplicaMatch::Yes(mut binding)) => {
                if source.is_none_or(|source| source.served.namespaced) {
                    self.needs(&consumer, key, Attributes::on("", "namespaces"), &READ[1..]).await;
                }
                if let Some(source) = source
                    && let Err(error) =
                        replicas.sources.origin(replica, source, &consumer, binding.as_deref_mut()).await
                {
                    self.problem(key, format!("in {path}, {error}"));
                }
                return true;
            }
            Ok(ReplicaMatch::Conflict) => {
                let resource = replica.resource();
                let conflict = format!(
                    "conflict: {path} serves {resource} itself, and its own wins; set merge to show both"
                );
                // Any tenant that matches a pattern can cause a conflict, so only a literal path fails the check.
                if is_named { self.problem(key, conflict) } else { self.warn(key, conflict) }
            }
            Ok(_) if is_named => self.warn(key, format!("{path} does not match types or boundTo now")),
            Ok(_) => {}
            Err(status) => self.problem(key, status),
        }
        false
    }

    async fn source(&mut self, replicas: &Replicas, replica: &Replica, key: &str) -> Option<Arc<SourceInfo>> {
        let spec = &replica.spec;
        let is_slice = spec.source.endpoint_slice.is_some();
        let source_key = format!("{key}.source.{}", if is_slice { "endpointSlice" } else { "workspace" });
        let before = self.problems;
        let workspace = self.workspace(spec.source.path(), &source_key).await?;
        let has_rights = self.problems == before;
        // The type is checked first, so that a misspelt one is not reported as a missing permission.
        let source = replicas.sources.info(replica, Freshness::Cached).await;
        if is_slice && matches!(source, Err(SourceError::Unavailable(_))) {
            for resource in SLICE_TYPES {
                self.needs(&workspace, &source_key, Attributes::on("cache.kcp.io", resource), &READ[..1])
                    .await;
            }
        }
        let source = match source {
            Ok(source) => Some(source),
            Err(SourceError::Unavailable(_)) if !has_rights => None,
            Err(error) => {
                let is_outage = matches!(error, SourceError::Unavailable(_));
                self.problem(&if is_outage { source_key } else { format!("{key}.resource") }, error);
                return None;
            }
        };
        if !is_slice {
            for namespace in replica.reads.namespaces.clone().unwrap_or(vec![String::new()]) {
                let objects = Attributes { namespace, ..Attributes::on(&spec.group, &spec.resource) };
                self.needs(&workspace, &source_key, objects, READ).await;
            }
        }
        source
    }

    async fn export(&mut self, replica: &Replica, BoundTo { workspace, export }: &BoundTo, key: &str) {
        let Some(home) = self.workspace(workspace, key).await else { return };
        if self.has_export(&home, export, key).await && replica.spec.source.endpoint_slice.is_some() {
            self.needs(&home, key, Attributes::export_content(export), READ).await;
        }
    }
}
