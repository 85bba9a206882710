//! Decides which replicas a workspace has, from their `consumers` and from the types that it serves itself.

use std::{sync::Arc, time::Duration};

use super::{Candidates, Freshness, Replica, Replicas, source::FAILURE_TTL};
use crate::{
    api::{Status, names::is_built_in},
    auth::AccessReview,
    cache::Cache,
    digest::Digest,
    workspace::{Binding, BindingWatch, LookupError, Match, ResourceType, Workspace, Workspaces},
};

const MAX_OWN_TYPES: u64 = 100_000;
const MAX_CONFLICTS: u64 = 1_000;
/// How long `/status` shows a conflict after a request has met it.
const CONFLICT_TTL: Duration = Duration::from_secs(3600);

/// The result for all of a request's candidates in one workspace.
pub struct Matches {
    pub consumer: Arc<Workspace>,
    pub replicas: Vec<MatchedReplica>,
    /// One for each candidate that could not be evaluated.
    pub errors: Vec<Status>,
    /// The candidates for which the workspace lacks only a bound APIBinding.
    pub not_bound: Vec<(Arc<Replica>, Box<BindingWatch>)>,
}

pub struct MatchedReplica {
    pub replica: Arc<Replica>,
    /// Set if the replica has `boundTo`.
    pub binding: Option<Box<BindingWatch>>,
}

pub enum ReplicaMatch {
    Yes(Option<Box<BindingWatch>>),
    /// The consumer serves the type itself, and its own type wins.
    Conflict,
    NotBound(Box<BindingWatch>),
    No,
}

/// Which consumers serve a replica's type themselves.
pub struct OwnTypes {
    /// By the replica's `source_key` and the consumer's name.
    is_served: Cache<(Digest, String), Result<bool, Status>>,
    /// By the replica's `view_key` and the consumer's path.
    conflicts: Cache<(Digest, String), ()>,
}

/// What the evaluations of one request's candidates share.
struct Evaluation<'a> {
    /// A caller who fails this review starts no watch on APIBindings.
    review: Option<&'a AccessReview>,
    freshness: Freshness,
    has_listed_bindings: bool,
}

impl Replicas {
    /// Returns `None` if the review's workspace does not exist. Otherwise, changes the review to name it by its cluster name.
    pub(super) async fn find_matches(
        &self,
        review: &mut AccessReview,
        candidates: Candidates,
        freshness: Freshness,
    ) -> Result<Option<Matches>, Status> {
        let consumer = match self.services.workspaces.resolve(&review.workspace).await {
            Err(LookupError::NotFound(_)) => return Ok(None),
            found => found?,
        };
        review.workspace.clone_from(&consumer.name);
        let mut matches =
            Matches { consumer, replicas: Vec::new(), errors: Vec::new(), not_bound: Vec::new() };
        let mut evaluation = Evaluation { review: Some(review), freshness, has_listed_bindings: false };
        for replica in candidates {
            match self.evaluate(&replica, &matches.consumer, &mut evaluation).await {
                Ok(ReplicaMatch::Yes(binding)) => matches.replicas.push(MatchedReplica { replica, binding }),
                Ok(ReplicaMatch::NotBound(binding)) => matches.not_bound.push((replica, binding)),
                Ok(ReplicaMatch::Conflict | ReplicaMatch::No) => {}
                Err(status) => matches.errors.push(status),
            }
        }
        Ok(Some(matches))
    }

    /// Whether the workspace has the replica, with no caller to authorize.
    pub async fn match_in(
        &self,
        replica: &Replica,
        consumer: &Arc<Workspace>,
    ) -> Result<ReplicaMatch, Status> {
        let mut evaluation =
            Evaluation { review: None, freshness: Freshness::Cached, has_listed_bindings: false };
        self.evaluate(replica, consumer, &mut evaluation).await
    }

    async fn evaluate(
        &self,
        replica: &Replica,
        consumer: &Arc<Workspace>,
        evaluation: &mut Evaluation<'_>,
    ) -> Result<ReplicaMatch, Status> {
        let (spec, services, review) = (&replica.spec, &self.services, evaluation.review);
        if consumer.path.as_ref().is_ok_and(|path| replica.is_source(path)) {
            return Ok(ReplicaMatch::No);
        }
        let authorize = || async {
            let Some(review) = review else { return Ok(()) };
            services.authorizer.authorize(review).await
        };
        let mut binding = match spec.consumers.evaluate(consumer, &services.workspaces, authorize).await? {
            Match::Yes(binding) => binding,
            Match::BindingPending(mut watch) | Match::NotBound(mut watch) => {
                // The watch can lag behind a new APIBinding, so list them once. A request for one of
                // the workspace's own types does not pay for that.
                let current = watch.bindings.current()?;
                let is_own = is_built_in(&spec.group)
                    || watch.bindings.is_unbound(&current, &spec.group, &spec.resource);
                if !is_own && !std::mem::replace(&mut evaluation.has_listed_bindings, true) {
                    Box::pin(watch.bindings.refresh()).await?;
                }
                Some(watch)
            }
            Match::Refuted | Match::No => return Ok(ReplicaMatch::No),
        };
        if let Some(mut watch) = binding.take() {
            let Some(bound) = watch.binding()? else { return Ok(ReplicaMatch::NotBound(watch)) };
            // A type that comes from the export in boundTo is not the consumer's own.
            if bound.resource(&spec.group, &spec.resource).is_some() {
                self.own_types.conflicts.remove(&(replica.view_key, consumer.to_string()));
                return Ok(ReplicaMatch::Yes(Some(watch)));
            }
            binding = Some(watch);
        }
        let conflicts = spec.yields()
            && self
                .own_types
                .is_served(&services.workspaces, replica, consumer, evaluation.freshness)
                .await?;
        Ok(if conflicts { ReplicaMatch::Conflict } else { ReplicaMatch::Yes(binding) })
    }
}

/// Returns once an APIBinding makes `replica` take over a type that the workspace has served so far.
pub async fn bound(replica: Arc<Replica>, mut watch: Box<BindingWatch>) {
    let spec = &replica.spec;
    let takes_over =
        |binding: Arc<Binding>| !spec.yields() || binding.resource(&spec.group, &spec.resource).is_some();
    while !watch.binding().is_ok_and(|binding| binding.is_some_and(takes_over)) {
        watch.bindings.changed().await;
    }
}

impl Matches {
    /// Whether no replica applies, so that the workspace itself responds.
    pub fn is_empty(&self) -> bool {
        self.replicas.is_empty() && self.errors.is_empty()
    }
}

impl Default for OwnTypes {
    fn default() -> Self {
        Self { is_served: Cache::new(MAX_OWN_TYPES), conflicts: Cache::new(MAX_CONFLICTS) }
    }
}

impl OwnTypes {
    /// The paths of the consumers in which the replica has lately lost to their own type.
    pub fn conflicts(&self, replica: &Replica) -> Vec<String> {
        let all = self.conflicts.entries().into_iter().map(|(key, ())| key);
        all.filter(|(key, path)| *key == replica.view_key && replica.spec.has_consumer(path))
            .map(|it| it.1)
            .collect()
    }

    async fn is_served(
        &self,
        workspaces: &Workspaces,
        replica: &Replica,
        consumer: &Workspace,
        freshness: Freshness,
    ) -> Result<bool, Status> {
        let key = (replica.source_key, consumer.name.clone());
        // An outdated `true` is safe: it leaves the request to the consumer.
        if freshness == Freshness::Now && self.is_served.get(&key) != Some(Ok(true)) {
            self.is_served.remove(&key);
        }
        let conflict = || (replica.view_key, consumer.to_string());
        let load = || async {
            let spec = &replica.spec;
            match workspaces.served_types.find(consumer, &spec.group, &spec.resource, freshness).await {
                Ok((own, ttl)) => {
                    own.is_none().then(|| self.conflicts.remove(&conflict()));
                    (Ok(own.is_some()), ttl)
                }
                Err(error) => (Err(ResourceType::unavailable(consumer, &error)), FAILURE_TTL),
            }
        };
        let is_served = self.is_served.get_or_load(key, load).await?;
        is_served.then(|| self.conflicts.insert(conflict(), (), CONFLICT_TTL));
        Ok(is_served)
    }
}
