//! Finds the replicas that Shares give one workspace. It starts from that workspace's bindings, so its cost does not
//! depend on how many Shares there are.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Shares,
    claim::{Claim, Consent, Wanted},
    endpoint::Gap,
    narrow::{Narrowed, Shown, reader_of},
    rule::is_merged,
    status::{Refusal, Verdict},
};
use crate::{
    api::Status,
    cache::Cache,
    digest::{self, Digest},
    replica::{Candidates, Freshness, Replica, ReplicaMatch},
    workspace::{Bindings, ResourceType, Workspace},
};

/// How long a request waits for the first lists of Shares.
const START_WAIT: Duration = Duration::from_secs(10);
const SHARD_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// A request that meets Shares while they are being changed starts over this often.
const ATTEMPTS: usize = 3;
const MAX_OWN_TYPES: u64 = 100_000;
/// A provider that is slow to check must not hold up the rest of a discovery document.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Caches {
    /// Whether a workspace serves a type itself.
    own_types: Cache<Digest, Result<bool, Status>>,
    narrowed: Narrowed,
}

/// A workspace with its bindings, and the config's replicas that may take the request.
#[derive(Clone, Copy)]
pub struct Consumer<'a> {
    pub workspace: &'a Arc<Workspace>,
    pub bindings: &'a Bindings,
    pub configured: &'a [Arc<Replica>],
}

/// What becomes of one claim.
pub enum Outcome {
    Shown,
    NotAsked,
    Inherited,
    /// The provider with this logical cluster name came first.
    Taken(String),
    NotReady(Refusal),
    NotSelected,
    /// No one user may read what this Share and the older ones need together.
    ReadsElsewhere,
}

/// The result for one type.
#[derive(Default)]
pub struct Selection {
    pub replicas: Candidates,
    pub outcomes: Vec<(Claim, Outcome)>,
}

impl Default for Caches {
    fn default() -> Self {
        Self { own_types: Cache::new(MAX_OWN_TYPES), narrowed: Narrowed::default() }
    }
}

impl Shares {
    /// True if the index alone shows that no Share concerns the request. No I/O.
    pub(super) fn has_none(&self, bindings: &Bindings, wanted: Wanted<'_>) -> bool {
        wanted.bindings(bindings).all(|binding| match self.index.provider(&binding.export.cluster) {
            Some(provider) => {
                provider.endpoint.gap().is_none() && wanted.claims(&provider, binding).is_empty()
            }
            None => self.index.gap().is_none(),
        })
    }

    /// What the workspace gets of one type. Fails if a Share may apply and that cannot be found out.
    pub(super) async fn select(
        &self,
        consumer: Consumer<'_>,
        group: &str,
        resource: &str,
    ) -> Result<Selection, Status> {
        let wanted = Wanted::Type(group, resource);
        if self.has_none(consumer.bindings, wanted) || self.is_taken(consumer, group, resource).await? {
            return Ok(Selection::default());
        }
        for _ in 0..ATTEMPTS {
            let (claims, gaps) = self.claims(consumer, wanted).await;
            // Shares that were made after their shard was lost come later than those that are known.
            let is_settled = |gap: &Gap| matches!(gap, Gap::Lost(_)) && !claims.is_empty();
            let lost = claims.iter().find_map(|claim| claim.provider.endpoint.gap());
            if let Some(gap) = lost.or_else(|| gaps.into_iter().find(|gap| !is_settled(gap))) {
                return Err(Status::unavailable(gap.to_string()));
            }
            if let Some(selection) = self.decide(consumer.workspace, claims).await? {
                return Ok(selection);
            }
        }
        Err(is_changing())
    }

    /// The replicas for a discovery document, and why more may be missing. The types of a lost shard stay listed.
    pub(super) async fn described(
        &self,
        consumer: Consumer<'_>,
        group: Option<&str>,
    ) -> (Candidates, Vec<Status>) {
        let (claims, gaps) = self.claims(consumer, Wanted::Described(group)).await;
        let mut by_type = BTreeMap::<_, Vec<Claim>>::new();
        for claim in claims {
            by_type.entry((claim.share.group.clone(), claim.share.resource.clone())).or_default().push(claim);
        }
        let deciding = by_type.into_iter().map(|((group, resource), claims)| async move {
            if self.is_taken(consumer, &group, &resource).await? {
                return Ok(Selection::default());
            }
            match self.decide(consumer.workspace, claims).await? {
                Some(selection) => Ok(selection),
                None => self.select(consumer, &group, &resource).await,
            }
        });
        let (mut replicas, mut errors) = (Candidates::new(), Vec::new());
        errors.extend(gaps.first().map(|gap| Status::unavailable(gap.to_string())));
        let deciding: Vec<_> = deciding.map(|deciding| timeout(DESCRIBE_TIMEOUT, deciding)).collect();
        for outcome in join_all(deciding).await {
            match outcome.unwrap_or_else(|_| Err(Status::unavailable("a Share could not be checked in time")))
            {
                Ok(selection) => replicas.extend(selection.replicas),
                Err(status) => errors.push(status),
            }
        }
        (replicas, errors)
    }

    /// Also returns why the claims may be incomplete or out of date.
    async fn claims(&self, consumer: Consumer<'_>, wanted: Wanted<'_>) -> (Vec<Claim>, Vec<Gap>) {
        let (mut claims, mut gaps, deadline) = (Vec::new(), Vec::new(), Instant::now() + START_WAIT);
        // A provider is never its own consumer.
        for binding in
            wanted.bindings(consumer.bindings).filter(|it| it.export.cluster != consumer.workspace.name)
        {
            let cluster = &binding.export.cluster;
            let is_known = || {
                self.index
                    .provider(cluster)
                    .map_or_else(|| self.index.gap(), |it| it.endpoint.gap())
                    .is_none()
            };
            if !is_known() {
                gaps.extend(Box::pin(self.gap_for(cluster, deadline)).await);
            }
            claims.extend(
                self.index.provider(cluster).iter().flat_map(|provider| wanted.claims(provider, binding)),
            );
        }
        (claims, gaps)
    }

    /// Why the Shares of this logical cluster are not known, while those of some shard are not.
    async fn gap_for(&self, cluster: &str, deadline: Instant) -> Option<Gap> {
        drop(timeout_at(deadline, self.index.started()).await);
        if let Some(provider) = self.index.provider(cluster) {
            return provider.endpoint.gap();
        }
        let gap = self.index.gap()?;
        let shards = self.context.services.workspaces.shards.as_ref()?;
        let Ok(Ok(shard)) = timeout(SHARD_LOOKUP_TIMEOUT, shards.shard_of(cluster)).await else {
            return Some(gap);
        };
        let coverage = self.index.coverage.borrow();
        let is_its = |url: &str| shard.as_ref().is_some_and(|shard| shard.path_of(url).is_some());
        match coverage.endpoints.iter().find(|endpoint| is_its(&endpoint.url)) {
            Some(endpoint) => endpoint.gap(),
            None if shard.is_some() => coverage.gap.clone(),
            None => Some(gap),
        }
    }

    /// Whether the workspace has the type from a replica of the config, or without merging, serves it itself.
    pub(super) async fn is_taken(
        &self,
        consumer: Consumer<'_>,
        group: &str,
        resource: &str,
    ) -> Result<bool, Status> {
        if !is_merged(group) && self.serves_itself(consumer.workspace, group, resource).await? {
            return Ok(true);
        }
        for replica in consumer.configured {
            if (&*replica.spec.group, &*replica.spec.resource) == (group, resource)
                && let ReplicaMatch::Yes(_) =
                    Box::pin(self.context.replicas.match_in(replica, consumer.workspace)).await?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) async fn serves_itself(
        &self,
        workspace: &Workspace,
        group: &str,
        resource: &str,
    ) -> Result<bool, Status> {
        let load = || async {
            match self
                .context
                .services
                .workspaces
                .served_types
                .find(workspace, group, resource, Freshness::Cached)
                .await
            {
                Ok((own, ttl)) => (Ok(own.is_some()), ttl),
                Err(error) => (Err(ResourceType::unavailable(workspace, &error)), Duration::ZERO),
            }
        };
        self.caches.own_types.get_or_load(digest::of([&*workspace.name, group, resource]), load).await
    }

    /// Decides among the claims to one type. `None` if one of the Shares has just been changed.
    async fn decide(
        &self,
        consumer: &Workspace,
        mut claims: Vec<Claim>,
    ) -> Result<Option<Selection>, Status> {
        claims.sort_by(|a, b| a.precedence().cmp(&b.precedence()));
        let (mut outcomes, mut shown, mut first) = (Vec::new(), Vec::new(), None::<String>);
        for claim in claims {
            let (consent, cluster) = (claim.consent(), &claim.provider.cluster);
            let outcome = match first.as_ref().filter(|first| *first != cluster) {
                _ if consent == Consent::NotAsked => Outcome::NotAsked,
                Some(first) => Outcome::Taken(first.clone()),
                None => {
                    let Some(verdict) = claim.share.verdict().await? else { return Ok(None) };
                    claim.holds_the_type().then(|| first.get_or_insert_with(|| cluster.clone()));
                    self.admit(consumer, &claim, verdict, consent, &mut shown).await?
                }
            };
            outcomes.push((claim, outcome));
        }
        Ok(Some(Selection { replicas: self.caches.narrowed.replicas(shown)?, outcomes }))
    }

    /// Adds the claim to `shown`, unless something rules it out.
    async fn admit(
        &self,
        consumer: &Workspace,
        claim: &Claim,
        verdict: Arc<Verdict>,
        consent: Consent,
        shown: &mut Vec<Shown>,
    ) -> Result<Outcome, Status> {
        let replica = match (verdict.refusal(), &claim.share.replica) {
            _ if claim.is_inherited() => return Ok(Outcome::Inherited),
            (Some(refusal), _) | (_, Err(refusal)) => return Ok(Outcome::NotReady(refusal.clone())),
            (None, Ok(replica)) => replica.clone(),
        };
        if !replica
            .spec
            .consumers
            .evaluate_path_and_type(consumer, &self.context.services.workspaces)
            .await?
            .grants()
        {
            return Ok(Outcome::NotSelected);
        }
        shown.push(Shown { replica, object: claim.share.object.load_full(), verdict, consent });
        if reader_of(shown).is_none() {
            shown.pop();
            return Ok(Outcome::ReadsElsewhere);
        }
        Ok(Outcome::Shown)
    }
}

fn is_changing() -> Status {
    Status::unavailable("a Share of this type is being changed faster than vwproxy can check it")
}
