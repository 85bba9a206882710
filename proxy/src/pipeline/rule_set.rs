//! All rules of one config, and the plan that they make for a request. No I/O.

use std::sync::Arc;

use crate::{
    api::{
        Status,
        request::{Document, RequestInfo, Target},
    },
    config::Config,
    exchange::Policy,
    policy::{admission::Admission, api_sets::ApiSets, system_bindings::SystemBindings},
    replica::{Candidates, ReplicaSet},
    share::Shares,
    stamp::endpoints::has_endpoints,
    workspace::{Destination, Scope, no_workspace},
};

/// Never changes. A reload compiles a new one, which takes over the state of the rules that it keeps.
pub struct RuleSet {
    pub replicas: ReplicaSet,
    /// The replicas that providers publish, which change without a reload. `compile` leaves this unset.
    pub shares: Option<Arc<Shares>>,
    /// In the order in which they see a request.
    pub policies: Arc<[Arc<dyn Policy>]>,
    pub admission: Arc<Admission>,
    system_bindings: Arc<SystemBindings>,
    keeps_endpoints: bool,
}

pub struct Plan {
    pub handler: Handler,
    /// Whether any policy may apply. For nearly all requests none does.
    pub has_policies: bool,
    /// Whether one of those policies can refuse the request.
    pub is_restricted: bool,
}

#[derive(Clone)]
pub enum Handler {
    Forward,
    /// Forwards a write of a namespace, which the workspace's next replica read must see.
    NamespaceWrite,
    /// Serves one of these replicas, if the workspace turns out to have it.
    Replica(Candidates),
    /// Forwards, unless the workspace turns out to serve the type as a virtual resource.
    InPlace,
    /// Adds those of these replicas that the workspace has to a discovery or OpenAPI document.
    Discovery(Box<Document>, Candidates),
    /// Sets `kcp.io/path` on APIBindings.
    Stamp,
    /// Points the URLs of kcp's virtual workspaces at the proxy.
    Endpoints,
    /// Serves the proxy's own metrics.
    Metrics,
    /// Sends 404, since no server takes the path.
    Unmapped,
}

impl RuleSet {
    pub fn compile(config: &Config, previous: Option<&Self>) -> anyhow::Result<Self> {
        let replicas =
            ReplicaSet::compile(&config.replicas, previous.map_or(&ReplicaSet::default(), |it| &it.replicas));
        let api_sets = Arc::new(ApiSets::new(config.api_policies.clone()));
        let system_bindings =
            SystemBindings::new(config.system_bindings.clone(), previous.map(|it| &*it.system_bindings));
        let admission =
            Admission::compile(config, previous.map(|it| &*it.admission)).map_err(anyhow::Error::msg)?;
        let (system_bindings, admission) = (Arc::new(system_bindings), Arc::new(admission));
        Ok(Self {
            replicas: replicas.map_err(anyhow::Error::msg)?,
            shares: None,
            policies: Arc::new([api_sets, system_bindings.clone(), admission.clone()]),
            admission,
            system_bindings,
            keeps_endpoints: config.keep_endpoints,
        })
    }

    /// Like `plan`, unless the request's path has chosen a handler already. No rule applies then.
    pub fn plan_unless(
        &self,
        chosen: Option<Handler>,
        info: &RequestInfo,
        to: &Destination,
    ) -> Result<Plan, Status> {
        match chosen {
            Some(handler) => Ok(Plan { handler, has_policies: false, is_restricted: false }),
            None => self.plan(info, to),
        }
    }

    pub fn plan(&self, info: &RequestInfo, to: &Destination) -> Result<Plan, Status> {
        let mut plan = Plan { handler: self.handler(info, to)?, has_policies: false, is_restricted: false };
        for policy in self.policies.iter().filter(|policy| policy.may_apply(info, to)) {
            plan.has_policies = true;
            plan.is_restricted |= policy.is_restrictive();
        }
        if plan.has_policies && to.workspace().is_none() {
            // Policies need a single workspace. A read across workspaces takes rights that no
            // tenant has, and discovery returns no objects, so those pass without them.
            let may_pass = match &info.target {
                Target::Resource(resource) => to.scope == Scope::Wildcard && resource.verb.is_read(),
                target => matches!(target, Target::Discovery(_)),
            };
            if plan.is_restricted && !may_pass {
                return Err(no_workspace());
            }
            (plan.has_policies, plan.is_restricted) = (false, false);
        }
        Ok(plan)
    }

    /// The Shares, if one could change the response that `handler` gives.
    pub fn shares_for(&self, info: &RequestInfo, to: &Destination) -> Option<&Arc<Shares>> {
        self.shares.as_ref().filter(|shares| shares.may_apply(info, to))
    }

    pub fn handler(&self, info: &RequestInfo, to: &Destination) -> Result<Handler, Status> {
        let resource = match &info.target {
            Target::Resource(resource) => resource,
            Target::Discovery(document) => {
                let candidates = self.replicas.for_document(document, to);
                return Ok(match candidates.is_empty() {
                    true => Handler::Forward,
                    false => Handler::Discovery(Box::new(document.clone()), candidates),
                });
            }
            Target::Classes | Target::Other => return Ok(Handler::Forward),
        };
        let is_binding = resource.is("apis.kcp.io", "apibindings");
        // kcp may still find a workspace in the token, and no rule would be applied there.
        if to.scope == Scope::None && (is_binding || self.replicas.claiming(resource).next().is_some()) {
            return Err(no_workspace());
        }
        let candidates = self.replicas.for_resource(resource, to);
        let writes_namespace = resource.is("", "namespaces") && !resource.verb.is_read();
        Ok(match to.scope {
            _ if is_binding => Handler::Stamp,
            _ if !candidates.is_empty() => Handler::Replica(candidates),
            _ if to.is_kcp && !self.keeps_endpoints && has_endpoints(resource) => Handler::Endpoints,
            Scope::Path(_) | Scope::Name(_) if writes_namespace => Handler::NamespaceWrite,
            _ if to.is_kcp && to.consumer().is_some() && resource.may_be_virtual() => Handler::InPlace,
            _ => Handler::Forward,
        })
    }
}

impl Handler {
    /// The `route` label of metrics and of the access log.
    pub fn route(&self) -> &'static str {
        match self {
            Self::Forward | Self::InPlace | Self::NamespaceWrite => "pass",
            Self::Replica(_) => "replica",
            Self::Discovery(..) => "discovery",
            Self::Stamp => "stamp",
            Self::Endpoints => "endpoints",
            Self::Metrics => "metrics",
            Self::Unmapped => "refused",
        }
    }
}
