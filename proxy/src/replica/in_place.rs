//! Reads of types that kcp may serve as virtual resources. Nearly all of them are forwarded unchanged.

use std::sync::Arc;

use http::StatusCode;

use super::{Replicas, options::Options, read::Read, refuse_all_but_reads, virtuals::Serving};
use crate::{
    api::{Response, Status, qualified_resource, request::Verb},
    exchange::Exchange,
};

impl Replicas {
    pub async fn serve_in_place(self: &Arc<Self>, exchange: Box<Exchange>) -> Result<Response, Status> {
        let resource = exchange.resource()?;
        if let Some((consumer, mut follower)) =
            self.services.workspaces.followed_bindings(exchange.workspace()?)
            && let Ok(bindings) = follower.current()
        {
            match bindings.serving(&resource.group, &resource.resource).map(|(_, bound)| bound.is_stored) {
                Some(true) => return exchange.forward().await,
                Some(false) => {
                    let serving =
                        Box::pin(self.virtuals.classify(&consumer, follower, &bindings, resource)).await;
                    return Box::pin(self.serve_as(exchange, Ok(serving), None)).await;
                }
                None if follower.is_unbound(&bindings, &resource.group, &resource.resource) => {
                    let listed = (resource.verb != Verb::Get)
                        .then(|| (resource.group.clone(), resource.resource.clone()));
                    let response = exchange.forward().await?;
                    // The workspace has lost the type, and may get it back from an APIBinding.
                    if let Some((group, name)) = listed.filter(|_| response.status() == StatusCode::NOT_FOUND)
                    {
                        follower.set_unbound(&bindings, &group, &name, false);
                    }
                    return Ok(response);
                }
                None => {}
            }
        }
        Box::pin(self.forward_and_hold(exchange)).await
    }

    /// The watch on APIBindings can lag. So the first read of an unknown type is forwarded, and its
    /// response is held until a fresh list of APIBindings shows whether the type is virtual.
    async fn forward_and_hold(self: &Arc<Self>, exchange: Box<Exchange>) -> Result<Response, Status> {
        let again = exchange.without_body();
        let response = exchange.forward().await?;
        let code = response.status();
        let was_served = code.is_success() || code == StatusCode::SWITCHING_PROTOCOLS;
        // These responses are the same for a hidden object as for a missing one. Other errors may
        // come before authorization, and only an authorized caller starts a tracker.
        let reveals_nothing =
            code.is_redirection() || matches!(code.as_u16(), 401 | 403 | 404 | 429 | 502 | 503);
        if reveals_nothing
            || !was_served && again.authorize(&self.services, again.attributes()?).await.is_err()
        {
            return Ok(response);
        }
        let (workspace, resource) = (again.workspace()?, again.resource()?);
        let serving =
            self.virtuals.find(&again.backend, workspace, resource, &again.identity, was_served).await;
        self.serve_as(again, serving, Some(response)).await
    }

    /// `unfiltered` is the workspace's response, if the request was already forwarded.
    async fn serve_as(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        serving: Result<Serving, Status>,
        unfiltered: Option<Response>,
    ) -> Result<Response, Status> {
        let found = match serving {
            Ok(Serving::Unfiltered) => return pass(exchange, unfiltered).await,
            Ok(Serving::Virtual(found)) => Ok(found),
            Err(status) => Err(status),
        };
        let mut review = exchange.review(exchange.attributes()?)?;
        if let Ok(found) = &found {
            review.workspace.clone_from(&found.consumer.name);
        }
        self.services.authorizer.authorize(&review).await?;
        let (found, resource) = (found?, exchange.resource()?.clone());
        // A subresource such as `scale` has a type and a format of its own, so it passes whole or not at all.
        if resource.verb == Verb::Get
            && !resource.ambiguous
            && resource.subresource.as_deref().is_some_and(|name| name != "status")
            && let Some(namespace) = &resource.namespace
            && self
                .services
                .workspaces
                .trackers
                .follow(&found.consumer, true)
                .await?
                .current()?
                .contains(namespace)
        {
            return pass(exchange, unfiltered).await;
        }
        // Frees its stream, which may be a watch.
        drop(unfiltered);
        let about =
            || format!("{} is a virtual resource", qualified_resource(&resource.group, &resource.resource));
        refuse_all_but_reads(about, &resource)?;
        let options = Options::parse(&resource, &exchange.info.query, &exchange.head.headers)?;
        let verb = resource.verb;
        let read = Read::in_place(&self.virtuals, *found, review.identity.clone(), resource, options).await;
        self.respond(verb, read, review, exchange.trace).await
    }
}

async fn pass(exchange: Box<Exchange>, response: Option<Response>) -> Result<Response, Status> {
    match response {
        Some(response) => Ok(response),
        None => exchange.forward().await,
    }
}
