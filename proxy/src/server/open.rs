//! What stays open after its answer has begun, and why a watch is ended from outside.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use http::HeaderMap;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::time::sleep;

use super::{App, Generation};
use crate::{
    api::{Status, ending::Ending, request::RequestInfo},
    api_sets::ApiSet,
    auth::{Presented, VERDICT_LIFETIME},
    catalog::Subject,
    config::ReplicaSpec,
    metrics::{Counted, METRICS},
    route,
    workspace::Workspaces,
};

/// Copies bytes both ways until both sides have closed, or until `ending`, which a watch has.
pub async fn tunnel(
    downstream: OnUpgrade,
    upstream: OnUpgrade,
    ending: Option<impl Future<Output = Ending>>,
    _guard: impl Send,
) {
    let _counted = Counted::new(&METRICS.tunnels);
    if let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) {
        let (mut downstream, mut upstream) = (TokioIo::new(downstream), TokioIo::new(upstream));
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut downstream, &mut upstream) => {}
            Some(_) = OptionFuture::from(ending) => {}
        }
    }
}

/// What a watch was answered under.
pub struct Terms {
    pub generation: Arc<Generation>,
    pub info: RequestInfo,
    pub workspace: Option<String>,
    /// A certificate, and what upstream was told of its user.
    pub user: Option<Box<(Arc<Presented>, HeaderMap)>>,
}

/// A replica that may take a request, and the server of its source.
type Rule = (ReplicaSpec, Option<String>);

impl Terms {
    /// Returns when the watch has to end: at its turn in a shutdown, or once its terms no longer hold.
    pub async fn ending(mut self: Box<Self>, app: Arc<App>) -> Ending {
        let mut generations = app.generation.subscribe();
        let judged = async {
            loop {
                let now = generations.borrow_and_update().clone();
                if let Some(ending) = Box::pin(self.judge(now)).await {
                    return ending;
                }
                tokio::select! {
                    _ = generations.changed() => {}
                    () = async { Box::pin(sleep(VERDICT_LIFETIME)).await }, if self.user.is_some() => {}
                }
            }
        };
        let drained = async {
            app.shutdown.cancelled().await;
            Box::pin(sleep(app.drain.get().copied().unwrap_or_default().mul_f64(fastrand::f64()))).await;
        };
        tokio::select! {
            biased;
            ending = judged => ending,
            () = drained => Ending::default(),
        }
    }

    async fn judge(&mut self, now: Arc<Generation>) -> Option<Ending> {
        // The client comes back where it was, and is judged anew.
        if self
            .user
            .as_deref()
            .is_some_and(|(certificate, user)| now.door.user_of(certificate).as_ref() != Ok(user))
        {
            return Some(Ending::default());
        }
        if !Arc::ptr_eq(&now, &self.generation) && !self.hold_in(&now).await {
            let status = Status::expired("vwproxy's config for this resource has changed; list again");
            return Some(Ending { status: Some(status), delay: now.replicas.relists.delay() });
        }
        self.generation = now;
        None
    }

    async fn hold_in(&self, now: &Generation) -> bool {
        let (then, workspace) = (&*self.generation, self.workspace.as_deref());
        let default = then.config.default_workspace.as_deref();
        let went_to_the_default =
            self.info.workspace.is_none() && self.info.service.is_none() && workspace == default;
        if went_to_the_default && now.config.default_workspace.as_deref() != default
            || server_of(then, workspace) != server_of(now, workspace)
            || then.config.api_policies != now.config.api_policies && self.may_be_hidden(now).await
        {
            return false;
        }
        let (Some(before), Some(after)) = (self.rules(then), self.rules(now)) else {
            return false;
        };
        before == after
            || self.narrow(before, &then.workspaces).await == self.narrow(after, &then.workspaces).await
    }

    async fn may_be_hidden(&self, Generation { config, replicas, .. }: &Generation) -> bool {
        match route::policies(config, &self.info, self.workspace.as_deref()) {
            Ok(Some(policies)) => {
                let subject = Subject {
                    catalog: &replicas.catalog,
                    config,
                    workspace: &policies.workspace,
                    entry: None,
                };
                !matches!(ApiSet::of(&subject, &policies.api_sets).await, Ok(None))
            }
            other => other.is_err(),
        }
    }

    fn rules(&self, generation: &Generation) -> Option<Vec<Rule>> {
        let action = route::action(&generation.config, &self.info, self.workspace.as_deref()).ok()?;
        let replicas = action.candidates().iter().map(|&index| &generation.config.replicas[index]);
        Some(
            replicas
                .map(|replica| (replica.clone(), server_of(generation, Some(replica.source.path()))))
                .collect(),
        )
    }

    /// Leaves out whom else each rule is for, so that a change to that ends no watch here.
    async fn narrow(&self, mut rules: Vec<Rule>, workspaces: &Workspaces) -> Vec<Rule> {
        let Ok(consumer) = workspaces.resolve(self.workspace.as_deref().unwrap_or_default()).await else {
            return rules;
        };
        let has_types = rules.iter().any(|(replica, _)| replica.consumers.types.is_some());
        let kind = if has_types { workspaces.type_of(&consumer).await.ok() } else { None };
        rules.retain_mut(|(replica, _)| {
            let is_named = consumer.path.as_ref().is_ok_and(|path| replica.has_consumer(path));
            (replica.consumers.paths, replica.consumers.except) = (None, Vec::new());
            let Some(kind) = &kind else { return is_named };
            is_named
                && replica
                    .consumers
                    .types
                    .take()
                    .is_none_or(|types| kind.iter().any(|kind| types.contains(kind)))
        });
        // The order of replicas decides nothing.
        rules.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        rules
    }
}

fn server_of(generation: &Generation, workspace: Option<&str>) -> Option<String> {
    generation.backends.of(workspace).map(|backend| backend.own.server().to_owned())
}
