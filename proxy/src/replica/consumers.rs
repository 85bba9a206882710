//! Decides which replicas a workspace has, from their `consumers` and from the types that it serves itself.

use std::{sync::Arc, time::Duration};

use http::StatusCode;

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

type OwnType = Option<Arc<ResourceType>>;

/// Which consumers serve a replica's type themselves.
pub struct OwnTypes {
    /// By the replica's `source_key` and the consumer's name.
    served: Cache<(Digest, String), Result<OwnType, Status>>,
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
            // A type from the export in boundTo is not the consumer's own, but only the operator may replace it.
            if spec.share.is_none() && bound.resource(&spec.group, &spec.resource).is_some() {
                self.own_types.conflicts.remove(&(replica.view_key, consumer.to_string()));
                return Ok(ReplicaMatch::Yes(Some(watch)));
            }
            binding = Some(watch);
        }
        let conflicts = spec.yields()
            && self
                .own_types
                .is_conflict(&services.workspaces, replica, consumer, evaluation.freshness)
                .await?;
        Ok(if conflicts { ReplicaMatch::Conflict } else { ReplicaMatch::Yes(binding) })
    }
}

/// Returns once an APIBinding gives the workspace `replica`. `has_own_type` if the workspace has served the type so far.
pub async fn bound(replica: Arc<Replica>, mut watch: Box<BindingWatch>, has_own_type: bool) {
    let spec = &replica.spec;
    let applies = |binding: Arc<Binding>| {
        !has_own_type || !spec.yields() || binding.resource(&spec.group, &spec.resource).is_some()
    };
    while !watch.binding().is_ok_and(|binding| binding.is_some_and(applies)) {
        watch.bindings.changed().await;
    }
}

impl Matches {
    /// Whether no replica applies, so that the workspace itself responds.
    pub fn is_empty(&self) -> bool {
        self.replicas.is_empty() && self.errors.is_empty()
    }

    pub fn replicas(&self) -> Candidates {
        self.replicas.iter().map(|it| it.replica.clone()).collect()
    }

    /// Whether the replicas stand beside the workspace's own objects.
    pub fn is_merged(&self) -> bool {
        self.errors.is_empty() && self.replicas.iter().all(|it| it.replica.spec.merge)
    }

    /// Whether it takes a `ViewRead` to read the replicas.
    pub fn is_view(&self) -> bool {
        self.replicas.len() > 1 || self.replicas.iter().any(|it| it.replica.spec.is_view())
    }

    /// Fails if a candidate could not be evaluated, or if the replicas do not add up.
    pub fn check(&self) -> Result<(), Status> {
        self.errors.last().map_or(Ok(()), |status| Err(status.clone()))?;
        let mut specs = self.replicas.iter().map(|it| &it.replica.spec);
        let Some(first) = specs.next() else { return Ok(()) };
        let Some((other, why)) = specs.find_map(|other| Some((other, first.why_not_with(other)?))) else {
            return Ok(());
        };
        let (names, resource) = ([&first.name, &other.name], self.replicas[0].replica.resource());
        let message = format!("the replicas {names:?} both claim {resource} in {}; {why}", self.consumer);
        Err(Status::new(StatusCode::INTERNAL_SERVER_ERROR, message))
    }
}

impl Default for OwnTypes {
    fn default() -> Self {
        Self { served: Cache::new(MAX_OWN_TYPES), conflicts: Cache::new(MAX_CONFLICTS) }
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

    /// Whether the consumer serves the type. If it does, that is recorded as a conflict.
    async fn is_conflict(
        &self,
        workspaces: &Workspaces,
        replica: &Replica,
        consumer: &Workspace,
        freshness: Freshness,
    ) -> Result<bool, Status> {
        let is_served = self.find(workspaces, replica, consumer, freshness).await?.is_some();
        is_served.then(|| self.conflicts.insert((replica.view_key, consumer.to_string()), (), CONFLICT_TTL));
        Ok(is_served)
    }

    /// The replica's type as the consumer itself serves it.
    pub async fn find(
        &self,
        workspaces: &Workspaces,
        replica: &Replica,
        consumer: &Workspace,
        freshness: Freshness,
    ) -> Result<OwnType, Status> {
        let key = (replica.source_key, consumer.name.clone());
        // A type that has just been removed is harmless: it leaves the request to the consumer.
        if freshness == Freshness::Now && !matches!(self.served.get(&key), Some(Ok(Some(_)))) {
            self.served.remove(&key);
        }
        let load = || async {
            let spec = &replica.spec;
            match workspaces.served_types.find(consumer, &spec.group, &spec.resource, freshness).await {
                Ok((own, ttl)) => {
                    own.is_none().then(|| self.conflicts.remove(&(replica.view_key, consumer.to_string())));
                    (Ok(own), ttl)
                }
                Err(error) => (Err(ResourceType::unavailable(consumer, &error)), FAILURE_TTL),
            }
        };
        self.served.get_or_load(key, load).await
    }
}
