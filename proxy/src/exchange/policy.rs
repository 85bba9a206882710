//! The trait that every policy implements, and the chain that runs policies around a handler.

use std::sync::Arc;

use futures_util::future::{BoxFuture, LocalBoxFuture};

use super::{Exchange, Services};
use crate::{
    api::{Response, Status, request::RequestInfo},
    checker::Checker,
    config::{ValidationAction, WorkspaceSelector},
    metrics::METRICS,
    workspace::Destination,
};

pub type Responding<'a> = BoxFuture<'a, Result<Response, Status>>;

/// One kind of policy, such as API sets. A value holds all the config's rules of that kind.
pub trait Policy: Send + Sync {
    /// Whether the policy can refuse requests. If so, a request that it may apply to must name a
    /// single workspace, and the pipeline authenticates the caller before `serve` runs.
    fn is_restrictive(&self) -> bool;

    /// False if the config alone shows that no rule applies. Runs for every request, and does no I/O.
    fn may_apply(&self, info: &RequestInfo, to: &Destination) -> bool;

    /// Responds to a request for which `may_apply` is true. It may run `next` any number of times.
    fn serve<'a>(&'a self, services: &'a Services, exchange: Box<Exchange>, next: Next) -> Responding<'a>;

    /// Whether an open watch must end now that this policy has been loaded.
    fn ends_watch<'a>(
        &'a self,
        _: &'a Services,
        _: &'a RequestInfo,
        _: &'a Destination,
    ) -> BoxFuture<'a, bool> {
        Box::pin(async { false })
    }

    /// The rules that may apply to a request, for `vwproxy route`. With `None`, all rules, for `/status`.
    fn explain(&self, request: Option<(&RequestInfo, &Destination)>) -> Vec<PolicyRule<'_>>;

    /// Tries the rules against the live servers, for `vwproxy check`.
    fn check<'a>(&'a self, checker: &'a mut Checker) -> LocalBoxFuture<'a, ()>;
}

/// One rule of a policy, described for people.
pub struct PolicyRule<'a> {
    /// Its place in the config, such as `apiPolicies[0]`.
    pub key: String,
    /// The name under which the log and the metrics show its refusals.
    pub name: String,
    /// `None` stands for all workspaces.
    pub workspaces: Option<&'a WorkspaceSelector>,
    pub effect: String,
    /// The response, if the rule refuses the request whatever its body.
    pub refusal: Option<Status>,
}

/// The rest of the pipeline: the remaining policies, and then the handler.
#[derive(Clone)]
pub struct Next {
    services: Arc<Services>,
    policies: Arc<[Arc<dyn Policy>]>,
    position: usize,
    handler: Arc<dyn Fn(Box<Exchange>) -> Responding<'static> + Send + Sync>,
}

impl Next {
    pub fn new(
        services: Arc<Services>,
        policies: Arc<[Arc<dyn Policy>]>,
        handler: impl Fn(Box<Exchange>) -> Responding<'static> + Send + Sync + 'static,
    ) -> Self {
        Self { services, policies, position: 0, handler: Arc::new(handler) }
    }

    pub fn run(&self, exchange: Box<Exchange>) -> Responding<'_> {
        let mut remaining = self.policies.iter().enumerate().skip(self.position);
        match remaining.find(|(_, policy)| policy.may_apply(&exchange.info, &exchange.to)) {
            Some((at, policy)) => {
                policy.serve(&self.services, exchange, Self { position: at + 1, ..self.clone() })
            }
            None => (self.handler)(exchange),
        }
    }

    /// The same remaining policies in front of another handler.
    pub fn ending_in(
        &self,
        handler: impl Fn(Box<Exchange>) -> Responding<'static> + Send + Sync + 'static,
    ) -> Self {
        Self { handler: Arc::new(handler), ..self.clone() }
    }
}

/// A request that a rule has denied or warned about.
pub struct Refusal<'a> {
    /// The policy's key in the config.
    pub policy: &'static str,
    pub rule: &'a str,
    pub action: ValidationAction,
    pub to: &'a Destination,
    pub resource: &'a str,
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
}

impl Refusal<'_> {
    /// Counts and logs it. The rule's message is left out, since it can quote the object's data.
    pub fn record(self) {
        let Self { policy, rule, action, to, resource, namespace, name } = self;
        let action = if action == ValidationAction::Deny { "deny" } else { "warn" };
        METRICS.count_refusal(policy, rule, action);
        let [workspace, resource, namespace, name] =
            [to.workspace(), Some(resource), namespace, name].map(|text| text.map(crate::log::truncate));
        tracing::info!(policy, rule, action, workspace, resource, namespace, name, "refusal");
    }
}
