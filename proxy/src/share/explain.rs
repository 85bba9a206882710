//! The step of `vwproxy why` that decides which Shares a workspace gets. The verdict is that of a real request.

use std::sync::Arc;

use super::{
    Shares,
    claim::Claim,
    provider::Share,
    reach::{Consumer, Outcome},
    rule::is_merged,
};
use crate::{
    api::request::Resource,
    replica::{Candidates, Explanation, Failure, ReplicaSet},
    workspace::{Bindings, SHARE_ANNOTATION, Workspace},
};

const CHECK: &str = "share";
const MAX_NAMED: usize = 3;

impl Shares {
    /// The replicas of Shares that `why` may be asked about in this workspace: of the exports that it is bound to, and
    /// one for each type with this plural.
    pub async fn known_replicas(&self, workspace: &str, plural: &str) -> Candidates {
        self.index.started().await;
        let following = async {
            let workspace = self.context.services.workspaces.resolve(workspace).await.ok()?;
            self.follow_workspace(workspace, Candidates::new()).await.ok()??.bindings.current().ok()
        };
        let bindings = following.await.unwrap_or_default();
        let (mut bound, mut named): (Vec<_>, Vec<_>) =
            self.all().into_iter().partition(|share| is_bound(&bindings, share));
        named.retain(|share| share.resource == plural && !bound.iter().any(|it| it.resource == plural));
        named.sort_by(|a, b| a.group.cmp(&b.group));
        named.dedup_by(|a, b| a.group == b.group);
        bound.extend(named);
        bound.iter().filter_map(|share| share.replica.clone().ok()).collect()
    }

    /// The replicas that Shares give the workspace. `None` if no Share has a part in the request.
    pub async fn explain(
        &self,
        workspace: &Arc<Workspace>,
        resource: &Resource,
        config: &ReplicaSet,
        explanation: &mut Explanation,
    ) -> Result<Option<ReplicaSet>, Failure> {
        let unchecked = |status| Failure::new(CHECK, status, "run vwproxy check");
        let following = self.follow_workspace(workspace.clone(), config.of_type(resource).cloned().collect());
        let Some(mut followed) = following.await.map_err(unchecked)? else { return Ok(None) };
        let bindings = followed.bindings.current().map_err(|error| unchecked(error.into()))?;
        let consumer = Consumer { workspace, bindings: &bindings, configured: &followed.configured };
        let selection =
            self.select(consumer, &resource.group, &resource.resource).await.map_err(unchecked)?;

        let (mut found, mut fixes) = (Vec::new(), Vec::new());
        for (claim, outcome) in &selection.outcomes {
            let (cause, fix) = self.in_words(claim, outcome, workspace, resource);
            found.push(cause);
            fixes.extend(fix);
        }
        let mut replicas = ReplicaSet::default();
        let claiming =
            selection.replicas.into_iter().filter(|it| it.spec.claims(resource.namespace.as_deref()));
        claiming.for_each(|replica| replicas.add(replica));
        if !replicas.all.is_empty() {
            explanation.pass(CHECK, found.join("; "));
            return Ok(Some(replicas));
        }
        if !found.is_empty() {
            return Err(Failure::new(CHECK, found.join("; "), fixes.join("\nOr:  ")));
        }
        self.explain_absence(consumer, resource, explanation).await.map(|()| None)
    }

    /// Puts the providers' paths in place of their logical cluster names, by which the replicas of Shares know them.
    pub fn with_paths(&self, text: String) -> String {
        let named = self
            .index
            .providers()
            .into_iter()
            .filter(|provider| text.contains(&format!("share:{}:", provider.cluster)));
        let clusters: Vec<_> = named.map(|provider| provider.cluster.clone()).collect();
        clusters.iter().fold(text, |text, cluster| {
            text.replace(cluster, &self.context.services.workspaces.known_path(cluster))
        })
    }

    /// Fails if there are Shares of the type that the workspace could get.
    async fn explain_absence(
        &self,
        consumer: Consumer<'_>,
        resource: &Resource,
        explanation: &mut Explanation,
    ) -> Result<(), Failure> {
        let mut offered = self.all();
        offered.retain(|share| {
            resource.is(&share.group, &share.resource) && share.id.cluster != consumer.workspace.name
        });
        let (bound, unbound): (Vec<_>, Vec<_>) =
            offered.into_iter().partition(|share| is_bound(consumer.bindings, share));
        if self.is_taken(consumer, &resource.group, &resource.resource).await.unwrap_or(false) {
            let note = "the workspace's own type or a replica of the config comes before any Share";
            (!bound.is_empty()).then(|| explanation.pass(CHECK, note));
            return Ok(());
        }
        if let Some(gap) =
            self.index.gap().filter(|_| !is_merged(&resource.group) && bound.is_empty() && unbound.is_empty())
        {
            return Err(Failure::new(CHECK, gap, "run vwproxy check, with the proxy's own identity"));
        }
        let shares = if bound.is_empty() && !is_merged(&resource.group) { &unbound } else { &bound };
        let (mut causes, mut fixes) = (Vec::new(), Vec::new());
        for share in shares.iter().take(MAX_NAMED) {
            drop(self.context.services.workspaces.resolve(&share.id.cluster).await);
            let (name, export, provider, here) =
                (&share.id.name, &share.export, self.path_of(share), consumer.workspace);
            if bound.is_empty() {
                causes.push(format!(
                    "the Share {name} of {provider} needs a Bound APIBinding to the APIExport {export}"
                ));
                fixes.push(format!("in {here}, bind the APIExport {export} in {provider}"));
            } else {
                causes.push(format!("the Share {name} of {provider} has not been asked for"));
                fixes.push(annotate(here, export, name, resource));
            }
        }
        if causes.is_empty() {
            Ok(())
        } else {
            Err(Failure::new(CHECK, causes.join("; "), fixes.join("\nOr:  ")))
        }
    }

    /// What has become of a claim, and how to make it show.
    fn in_words(
        &self,
        claim: &Claim,
        outcome: &Outcome,
        here: &Workspace,
        resource: &Resource,
    ) -> (String, Option<String>) {
        let (name, export, provider) =
            (&claim.share.id.name, &claim.share.export, self.path_of(&claim.share));
        let (cause, fix) = match outcome {
            Outcome::Shown if !is_merged(&resource.group) => {
                ("is ready, and reaches the workspace".into(), None)
            }
            Outcome::Shown => (
                format!(
                    "is ready, and is asked for in the namespaces {:.200?}",
                    claim.binding.asks_for(name).unwrap_or_default()
                ),
                Some(annotate(here, export, name, resource) + ", if the Share's own namespaces allow it"),
            ),
            Outcome::NotAsked => {
                let asked: Vec<_> = claim
                    .binding
                    .asked_for()
                    .map(|(name, value)| format!("{SHARE_ANNOTATION}{name}={value:?}"))
                    .collect();
                (
                    format!(
                        "has not been asked for in any namespace; the APIBinding has {:.500}",
                        asked.join(" ")
                    ),
                    Some(annotate(here, export, name, resource)),
                )
            }
            Outcome::Inherited => (
                "is in a workspace that is newer than the APIBinding".into(),
                Some(format!(
                    "if you trust the new {provider}, delete the APIBinding to {export} in {here} and create it again"
                )),
            ),
            Outcome::Taken(first) => {
                let first = self.context.services.workspaces.known_path(first);
                (
                    format!("comes after a Share of {first}, and a workspace gets a type from one provider"),
                    Some(format!("in {here}, stop using the Share of {first}")),
                )
            }
            Outcome::NotReady(refusal) => (
                format!("is not ready: {}", refusal.reason),
                Some(format!("for {provider}: {}", refusal.message)),
            ),
            Outcome::NotSelected => (
                "leaves the workspace out".into(),
                Some(format!("in {provider}, change spec.consumers of the Share {name}")),
            ),
            Outcome::ReadsElsewhere => (
                "needs other namespaces than an older Share, and one user has to read for both".into(),
                Some(format!("in {provider}, let {} read the type in all namespaces", claim.share.id.user())),
            ),
        };
        (format!("the Share {name} of {provider} {cause}"), fix)
    }
}

fn is_bound(bindings: &Bindings, share: &Share) -> bool {
    bindings.all_bound().any(|it| it.export.cluster == share.id.cluster && it.export.name == share.export)
}

fn annotate(here: &Workspace, export: &str, share: &str, resource: &Resource) -> String {
    let namespaces = resource.namespace.as_deref().unwrap_or("*");
    format!(
        "in {here}, annotate the APIBinding to {export} with {SHARE_ANNOTATION}{share}={namespaces}, which is a list with commas"
    )
}
