//! Ends an open watch from outside: at a shutdown, or when a reload or an expired credential makes it invalid.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use tokio::time::sleep;

use super::{Generation, Handler, Peer, Pipeline};
use crate::{
    api::{Status, ending::Ending, request::RequestInfo},
    auth::{Basis, ClientCertificate, Credential, REVERIFY_INTERVAL, Recipient, RelayedUser, TokenContext},
    digest::Digest,
    exchange::Exchange,
    replica::{Candidates, Replica},
    workspace::{Destination, Match, Via},
};

/// With the time for which a token's user is cached, this ends a watch within 60 s.
const TOKEN_INTERVAL: Duration = Duration::from_secs(45);

pub struct OpenWatch {
    /// The latest generation under which the watch was found valid.
    generation: Arc<Generation>,
    info: RequestInfo,
    to: Destination,
    /// `None` if the credential is the server's to check.
    caller: Option<Box<Caller>>,
}

/// A user that the proxy has authenticated.
struct Caller {
    user: RelayedUser,
    basis: Basis,
    certificate: Option<Arc<ClientCertificate>>,
}

impl OpenWatch {
    pub fn new(generation: &Arc<Generation>, exchange: &Exchange, peer: &Peer) -> Box<Self> {
        let caller = match exchange.identity.credential.clone() {
            Credential::User(user, basis) => {
                Some(Box::new(Caller { user, basis, certificate: peer.certificate.clone() }))
            }
            _ => None,
        };
        Box::new(Self {
            generation: generation.clone(),
            info: exchange.info.clone(),
            to: exchange.to.clone(),
            caller,
        })
    }

    /// An API server lets a watch outlive its token. Only a watch of a replica has to end when its access does.
    pub fn outlive_token(&mut self) {
        self.caller.take_if(|caller| matches!(caller.basis, Basis::Token(_)));
    }

    /// Returns when the watch has to end.
    pub async fn ending(mut self: Box<Self>, pipeline: Arc<Pipeline>) -> Ending {
        let mut generations = pipeline.generation.subscribe();
        let invalidated = async {
            loop {
                let current = generations.borrow_and_update().clone();
                if let Some(ending) = Box::pin(self.revalidate(current)).await {
                    return ending;
                }
                tokio::select! {
                    _ = generations.changed() => {}
                    Some(()) = OptionFuture::from(self.recheck_after().map(|delay| Box::pin(sleep(delay)))) => {}
                }
            }
        };
        let drained = async {
            pipeline.shutdown.cancelled().await;
            Box::pin(sleep(pipeline.drain.get().copied().unwrap_or_default().mul_f64(fastrand::f64()))).await;
        };
        tokio::select! {
            biased;
            ending = invalidated => ending,
            () = drained => Ending::default(),
        }
    }

    fn recheck_after(&self) -> Option<Duration> {
        self.caller.as_ref().map(|caller| {
            if matches!(caller.basis, Basis::Token(_)) { TOKEN_INTERVAL } else { REVERIFY_INTERVAL }
        })
    }

    async fn is_authenticated(&self, Generation { authenticator, services, .. }: &Generation) -> bool {
        let Some(Caller { user, basis, certificate }) = self.caller.as_deref() else { return true };
        let Basis::Token(token) = basis else {
            return certificate.as_ref().is_some_and(|it| authenticator.still_accepts(it, user, basis));
        };
        // With this recipient, kcp reviews a token that no other method accepts, as it did if the watch is a mount's.
        let context = TokenContext {
            workspaces: &services.workspaces,
            workspace: self.to.workspace(),
            recipient: Recipient::MountedKcp,
        };
        !authenticator.has_revoked(token, user, context).await
    }

    async fn revalidate(&mut self, current: Arc<Generation>) -> Option<Ending> {
        // A plain end lets the client resume where it was, and be authenticated again.
        if !self.is_authenticated(&current).await {
            return Some(Ending::default());
        }
        if !Arc::ptr_eq(&current, &self.generation) && !self.is_valid_under(&current).await {
            let status = Status::expired("vwproxy's config for this resource has changed; list again");
            return Some(Ending { status: Some(status), delay: current.replicas.relists.delay() });
        }
        self.generation = current;
        None
    }

    /// Whether `new` would serve the same request in the same way.
    async fn is_valid_under(&self, new: &Generation) -> bool {
        let (Self { info, to, .. }, old) = (self, &*self.generation);
        let default = old.config.default_workspace.as_deref();
        let used_the_default = to.via == Via::Implied && to.scope.as_str() == default;
        if used_the_default && new.config.default_workspace.as_deref() != default
            || server_of(old, to.prefix(info)) != server_of(new, to.prefix(info))
        {
            return false;
        }
        let [shares_before, shares_after] =
            [old, new].map(|it| it.rules.shares_for(info, to).map(Arc::as_ptr).map(<*const _>::addr));
        if shares_before != shares_after {
            return false;
        }
        let (Ok(old_handler), Ok(plan)) = (old.rules.handler(info, to), new.rules.plan(info, to)) else {
            return false;
        };
        if plan.has_policies && new.number != old.number {
            for policy in new.rules.policies.iter() {
                if policy.ends_watch(&new.services, info, to).await {
                    return false;
                }
            }
        }
        let [before, after] = [old_handler, plan.handler].map(|handler| match handler {
            Handler::Replica(candidates) => candidates,
            _ => Candidates::new(),
        });
        let is_unchanged = before.iter().map(Arc::as_ptr).eq(after.iter().map(Arc::as_ptr))
            && before.iter().all(|replica| view(old, replica) == view(new, replica));
        if is_unchanged {
            return true;
        }
        let before = self.views(old, before).await;
        before.is_some() && before == self.views(new, after).await
    }

    /// Describes the candidates that select this workspace without their other consumers, so that
    /// adding a consumer does not end this watch. `None` if the workspace cannot be looked up.
    async fn views<'a>(
        &self,
        generation: &'a Generation,
        candidates: Candidates,
    ) -> Option<Vec<(Digest, Option<&'a str>)>> {
        let workspaces = &self.generation.services.workspaces;
        let (consumer, mut views) = (workspaces.resolve(self.to.workspace()?).await.ok()?, Vec::new());
        for replica in candidates {
            let is_source = consumer.path.as_ref().is_ok_and(|path| replica.is_source(path));
            let result = replica.spec.consumers.evaluate_path_and_type(&consumer, workspaces).await.ok()?;
            views.extend((!is_source && matches!(result, Match::Yes(_))).then(|| view(generation, &replica)));
        }

        Some(views)
    }
}

fn view<'a>(generation: &'a Generation, replica: &Replica) -> (Digest, Option<&'a str>) {
    (replica.view_key, server_of(generation, Some(replica.spec.source.path())))
}

fn server_of<'a>(generation: &'a Generation, workspace: Option<&str>) -> Option<&'a str> {
    generation.backends.of(workspace).map(|backend| backend.own.server())
}
