//! Reads of types that kcp may serve virtually. Nearly all of them pass untouched.

use std::sync::Arc;

use http::StatusCode;

use super::{Options, Read, Replicas, refuse_all_but_reads};
use crate::{
    api::{
        Response, Status, qualified_resource,
        request::{Resource, Verb},
    },
    auth::{Attributes, Review},
    call::Call,
    catalog::{Serving, VirtualResource},
};

impl Replicas {
    pub async fn serve_in_place(
        self: &Arc<Self>,
        call: Box<Call>,
        workspace: &str,
        resource: Resource,
    ) -> Result<Response, Status> {
        let (group, name) = (&resource.group, &resource.resource);
        if let Some((consumer, mut follower)) = self.virtuals.followed(workspace)
            && let Ok(bindings) = follower.current()
        {
            match bindings.serving(group, name).map(|(_, bound)| bound.is_stored) {
                Some(true) => return call.forward().await,
                Some(false) => {
                    let judged =
                        Box::pin(self.virtuals.judge(&consumer, follower, &bindings, &resource)).await;
                    return Box::pin(self.act(call, workspace, resource, Ok(judged), None)).await;
                }
                None if follower.is_unbound(&bindings, group, name) => {
                    let response = call.forward().await?;
                    // The type is gone, and may come back from a binding.
                    if response.status() == StatusCode::NOT_FOUND && resource.verb != Verb::Get {
                        follower.set_unbound(&bindings, group, name, false);
                    }
                    return Ok(response);
                }
                None => {}
            }
        }
        Box::pin(self.ask_first(call, workspace, resource)).await
    }

    /// A binding can be newer than its event. So the workspace answers first, and the answer
    /// is held back until bindings that are newer still have cleared it.
    async fn ask_first(
        self: &Arc<Self>,
        call: Box<Call>,
        workspace: &str,
        resource: Resource,
    ) -> Result<Response, Status> {
        let again = call.repeat();
        let response = call.forward().await?;
        let code = response.status();
        let was_served = code.is_success() || code == StatusCode::SWITCHING_PROTOCOLS;
        let review = review(&again, workspace, &resource);
        // These say the same of a hidden object as of a missing one. Others may come before
        // authorization, and no tracker starts without that.
        let tells_nothing =
            code.is_redirection() || matches!(code.as_u16(), 401 | 403 | 404 | 429 | 502 | 503);
        if tells_nothing || !was_served && self.catalog.reviews.authorize(&review).await.is_err() {
            return Ok(response);
        }
        let found =
            self.virtuals.find(&again.backend, workspace, &resource, &review.caller, was_served).await;
        self.act(again, workspace, resource, found, Some(response)).await
    }

    async fn act(
        self: &Arc<Self>,
        call: Box<Call>,
        workspace: &str,
        resource: Resource,
        serving: Result<Serving, Status>,
        unfiltered: Option<Response>,
    ) -> Result<Response, Status> {
        let found: Result<Box<VirtualResource>, Status> = match (serving, unfiltered) {
            (Ok(Serving::AsItIs), Some(response)) => return Ok(response),
            (Ok(Serving::AsItIs), None) => return call.forward().await,
            (Ok(Serving::Virtual(found)), _) => Ok(found),
            (Err(status), _) => Err(status),
        };
        let review = review(&call, found.as_ref().map_or(workspace, |found| &found.consumer.name), &resource);
        self.catalog.reviews.authorize(&review).await?;
        let about =
            || format!("{} is a virtual resource", qualified_resource(&resource.group, &resource.resource));
        let found = found?;
        refuse_all_but_reads(about, &resource, call.is_upgrade())?;
        let options = Options::parse(&resource, &call.info.query, call.request.headers())?;
        let verb = resource.verb;
        let read = Read::in_place(self, *found, review.caller.clone(), resource, options).await;
        self.answer(verb, read, review, call.trace).await
    }
}

fn review(call: &Call, workspace: &str, resource: &Resource) -> Box<Review> {
    call.review(workspace, Attributes::of(resource, &call.info.query))
}
