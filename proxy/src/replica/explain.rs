//! The steps of `vwproxy why` that decide which replicas a workspace has.
//!
//! Each verdict comes from the function that a request calls. The code here only finds the words for it.

mod objects;
mod own;

use std::{fmt::Display, sync::Arc};

use super::{
    Freshness, Replica, ReplicaMatch, ReplicaSet, Replicas,
    consumers::{MatchedReplica, Matches},
};
use crate::{
    api::{Status, qualified_resource, request::Resource},
    config,
    workspace::{Match, Workspace},
};

/// The checks that have passed, in order, each with what it found.
#[derive(Default)]
pub struct Explanation {
    pub passed: Vec<(&'static str, String)>,
    /// The replicas that a check has ruled out while others remained, each with its fix.
    ruled_out: Vec<(Arc<Replica>, String)>,
}

pub struct Failure {
    pub check: &'static str,
    pub cause: String,
    pub fix: String,
}

/// The replicas that are still in question. A check fails once it has ruled all of them out.
struct Remaining<'a> {
    replicas: Vec<&'a Arc<Replica>>,
}

impl Explanation {
    pub fn pass(&mut self, check: &'static str, found: impl Display) {
        self.passed.push((check, found.to_string()));
    }
}

impl Failure {
    pub fn new(check: &'static str, cause: impl Display, fix: impl Display) -> Self {
        Self { check, cause: cause.to_string(), fix: fix.to_string() }
    }

    fn unchecked(check: &'static str) -> impl Fn(Status) -> Self {
        move |status| Self::new(check, status, "run vwproxy check, which names a missing RBAC rule")
    }
}

impl Remaining<'_> {
    /// `verdict` gives what the check finds for a replica, or the cause and the fix if it rules the replica out.
    async fn check(
        &mut self,
        check: &'static str,
        explanation: &mut Explanation,
        verdict: impl AsyncFn(&Replica) -> Result<Result<String, [String; 2]>, Status>,
    ) -> Result<(), Failure> {
        let (mut found, mut ruled_out, mut fixes) = (Vec::new(), Vec::new(), Vec::new());
        for replica in std::mem::take(&mut self.replicas) {
            match verdict(replica).await.map_err(Failure::unchecked(check))? {
                Ok(text) => {
                    self.replicas.push(replica);
                    found.extend((!found.contains(&text)).then_some(text));
                }
                Err([cause, fix]) => {
                    ruled_out.push(format!("{}: {cause}", replica.spec.name));
                    fixes.push((replica.clone(), fix));
                }
            }
        }
        if self.replicas.is_empty() {
            let mut fixes: Vec<_> = fixes.into_iter().map(|(_, fix)| fix).collect();
            fixes.dedup();
            return Err(Failure::new(check, ruled_out.join("; "), fixes.join("\nOr:  ")));
        }
        explanation.ruled_out.extend(fixes);
        let ruled_out = ruled_out.into_iter().map(|text| format!("not {text}"));
        explanation.pass(check, found.into_iter().chain(ruled_out).collect::<Vec<_>>().join("; "));
        Ok(())
    }
}

impl Replicas {
    /// The replicas that take the request. `None` if the config has none of its type, and the workspace serves it itself.
    pub async fn explain_match(
        &self,
        set: &ReplicaSet,
        consumer: &Arc<Workspace>,
        resource: &Resource,
        explanation: &mut Explanation,
    ) -> Result<Option<Matches>, Failure> {
        let fix = "set the annotation kcp.io/path on its LogicalCluster back to the true path";
        let path = consumer.path.as_ref().map_err(|why| Failure::new("path", why, fix))?;
        explanation.pass("path", format!("{path} is verified, and is the logical cluster {}", consumer.name));
        let (workspaces, name) =
            (&self.services.workspaces, qualified_resource(&resource.group, &resource.resource));
        let mut remaining = Remaining { replicas: set.of_type(resource).collect() };
        if remaining.replicas.is_empty() {
            let own = workspaces
                .served_types
                .find(consumer, &resource.group, &resource.resource, Freshness::Cached)
                .await;
            let fix = "check its plural and its group, or add a replica to the config, or have a provider make a Share";
            let unknown = || {
                Failure::new(
                    "selector",
                    format!("{name} is neither a replica nor a type of the workspace"),
                    fix,
                )
            };
            own.ok().and_then(|(own, _)| own).ok_or_else(unknown)?;
            explanation.pass("selector", format!("the config has no replica of {name}"));
            return Ok(None);
        }
        remaining
            .check("type", explanation, async |replica| self.explain_type(replica, consumer).await)
            .await?;
        remaining
            .check("binding", explanation, async |replica| self.explain_binding(replica, consumer).await)
            .await?;
        remaining
            .check("selector", explanation, async |replica| Ok(explain_selector(replica, path, resource)))
            .await?;
        let conflict = async |replica: &Replica| {
            Ok(match self.match_in(replica, consumer).await? {
                ReplicaMatch::Yes(_) if replica.spec.merge => {
                    Ok("an own object of the same name would win".into())
                }
                ReplicaMatch::Yes(_) if !replica.spec.yields() => {
                    Ok("the replica takes the place of own objects".into())
                }
                ReplicaMatch::Yes(_) => Ok("no type of the workspace's own is in the way".into()),
                ReplicaMatch::Conflict => Err([
                    format!("the workspace serves {name} itself, and its own type wins"),
                    "set merge: true on the replica, to show both".into(),
                ]),
                ReplicaMatch::No | ReplicaMatch::NotBound(_) => {
                    Err(["it has just stopped matching".into(), "ask again".into()])
                }
            })
        };
        remaining.check("conflict", explanation, conflict).await?;

        let mut matches = Matches {
            consumer: consumer.clone(),
            replicas: Vec::new(),
            errors: Vec::new(),
            not_bound: Vec::new(),
        };
        for replica in remaining.replicas {
            if let ReplicaMatch::Yes(binding) =
                self.match_in(replica, consumer).await.map_err(Failure::unchecked("conflict"))?
            {
                matches.replicas.push(MatchedReplica { replica: replica.clone(), binding });
            }
        }
        let checked = matches.check().inspect_err(|_| drop(explanation.passed.pop()));
        checked
            .map_err(|status| Failure::new("conflict", status, "change the consumers of one of the two"))?;
        Ok(Some(matches))
    }

    async fn explain_type(
        &self,
        replica: &Replica,
        consumer: &Workspace,
    ) -> Result<Result<String, [String; 2]>, Status> {
        let Some(types) = &replica.spec.consumers.types else {
            return Ok(Ok("any workspace type will do".into()));
        };
        let found = self.services.workspaces.type_of(consumer).await?;
        let name = found.as_ref().and_then(|it| it.verified.as_deref()).unwrap_or("not verified");
        Ok(match found.as_ref().is_some_and(|found| found.is_among(types)) {
            true => Ok(format!("the workspace's type is {name}")),
            false => Err([
                format!("the workspace's type is {name}, and not {}", types.join(" or ")),
                format!("add the workspace's type to consumers.types of {}", replica.spec.name),
            ]),
        })
    }

    async fn explain_binding(
        &self,
        replica: &Replica,
        consumer: &Arc<Workspace>,
    ) -> Result<Result<String, [String; 2]>, Status> {
        let Some(bound_to) = &replica.spec.consumers.bound_to else {
            return Ok(Ok("no APIBinding is needed".into()));
        };
        let export = format!("the APIExport {} in {}", bound_to.export, bound_to.workspace);
        Ok(match bound_to.evaluate(consumer, &self.services.workspaces).await? {
            Match::Yes(_) => Ok(format!("the workspace is bound to {export}")),
            Match::BindingPending(_) => Err([
                format!("the APIBinding to {export} is not Bound"),
                format!("see the conditions in kubectl describe apibindings, in {consumer}"),
            ]),
            _ => Err([
                format!("the workspace has no APIBinding to {export}"),
                format!("in {consumer}, bind {export}"),
            ]),
        })
    }
}

fn explain_selector(replica: &Replica, path: &str, resource: &Resource) -> Result<String, [String; 2]> {
    let (spec, name) = (&replica.spec, &replica.spec.name);
    let namespaces = spec.namespaces.iter().flatten().cloned().collect::<Vec<_>>().join(" or ");
    if replica.is_source(path) {
        Err([
            "the workspace is the source, which is never its own consumer".into(),
            "ask about a consumer".into(),
        ])
    } else if let Some(except) = spec.consumers.except.iter().find(|pattern| config::matches(pattern, path)) {
        Err([
            format!("{path} is left out by {except} in except"),
            format!("take it out of consumers.except of {name}"),
        ])
    } else if !spec.has_consumer(path) {
        Err([
            format!("{path} is not among its consumers, {}", spec.consumers.summary()),
            format!("add {path} to consumers.paths of {name}"),
        ])
    } else if !spec.claims(resource.namespace.as_deref()) {
        Err([
            format!("it serves only requests in the namespace {namespaces}"),
            format!("ask in that namespace, or change namespaces of {name}"),
        ])
    } else {
        Ok(format!("the replica {name} selects the workspace"))
    }
}
