//! Serves a provider's objects in a consumer: rerouted to a replica's source, or filtered in place.

mod cursor;
mod in_place;
mod ledger;
mod merge;
mod options;
mod present;
mod read;
mod watch;

use std::sync::Arc;

pub use cursor::Cursor;
use futures_util::future::select_all;
use http::{
    StatusCode,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use options::Options;
#[cfg(any(test, feature = "fuzz"))]
pub use present::filter_list;
use read::Read;
use tokio_util::sync::CancellationToken;

use crate::{
    api::{
        Response, Status, body,
        request::{Resource, Verb},
    },
    auth::{Attributes, Review},
    call::Call,
    catalog::{Bond, Catalog, Freshness, Grant, Granted, Replica, Virtuals},
};

pub struct Replicas {
    pub catalog: Arc<Catalog>,
    pub virtuals: Virtuals,
    pub shutdown: CancellationToken,
}

impl Replicas {
    /// Answers from the candidate that `workspace` has, or leaves the request to the workspace.
    pub async fn serve(
        self: &Arc<Self>,
        call: Call,
        workspace: &str,
        resource: Resource,
        candidates: &[usize],
    ) -> Result<Response, Status> {
        let freshness = if resource.verb.is_read() { Freshness::Cached } else { Freshness::Now };
        let mut review = call.review(workspace, Attributes::of(&resource, &call.info.query));
        let found = match self.catalog.replicas_of(&mut review, candidates, freshness).await.transpose() {
            None => return call.forward().await,
            Some(Ok(granted)) if granted.is_empty() => {
                return self.leave(call, workspace, resource, granted.awaited).await;
            }
            Some(found) => found,
        };
        // Nothing about the replica, not even that it is in trouble, reaches a caller who is refused.
        self.catalog.reviews.authorize(&review).await?;
        let Granted { consumer, replicas, mut unchecked, .. } = found?;
        if let Some(status) = unchecked.pop() {
            return Err(status);
        }
        let Ok([grant]) = <[Grant; 1]>::try_from(replicas) else {
            let message =
                format!("several replicas claim this request in {consumer}; separate their consumers");
            return Err(Status::new(StatusCode::INTERNAL_SERVER_ERROR, message));
        };
        let about = || {
            format!("{} is the read-only replica {:?}", grant.replica.resource(), grant.replica.config.name)
        };
        refuse_all_but_reads(about, &resource, call.is_upgrade())?;

        let options = Options::parse(&resource, &call.info.query, call.request.headers())?;
        let verb = resource.verb;
        self.answer(verb, Read::of_replica(&self.catalog, grant, consumer, resource, options).await, review)
            .await
    }

    /// Leaves a request to the workspace. A watch is ended when a binding gives the type to a
    /// replica, so that its client comes back for that.
    async fn leave(
        self: &Arc<Self>,
        call: Call,
        workspace: &str,
        resource: Resource,
        awaited: Vec<(Arc<Replica>, Bond)>,
    ) -> Result<Response, Status> {
        let is_watch = resource.verb == Verb::Watch;
        let response = match call.backend.is_kcp() && resource.may_be_virtual() {
            true => self.serve_in_place(call, workspace, resource).await?,
            false => call.forward().await?,
        };
        if !is_watch || awaited.is_empty() || response.status() != StatusCode::OK {
            return Ok(response);
        }
        let taken = select_all(awaited.into_iter().map(|(replica, bond)| Box::pin(bond.takes_over(replica))));
        let headers = response.headers();
        let is_lines =
            headers.get(CONTENT_TYPE).is_some_and(|media| media.as_bytes().starts_with(b"application/json"))
                && !headers.contains_key(CONTENT_ENCODING);
        let relist = Status::expired("an APIBinding has given this type to a replica; list again");
        let last_line = is_lines.then(|| relist.to_event());
        Ok(response.map(|content| body::ended_by(content, async { drop(taken.await) }, last_line)))
    }

    async fn answer(
        self: &Arc<Self>,
        verb: Verb,
        read: Result<Read, Status>,
        review: Review,
    ) -> Result<Response, Status> {
        let answer = async {
            let mut read = read?;
            if let Some(mistake) = read.options.mistake.take() {
                return Ok(read.refuse(mistake).await);
            }
            match verb {
                Verb::Watch => watch::serve(self.clone(), read, review).await,
                Verb::List => read.list().await,
                _ => read.get().await,
            }
        };
        match answer.await {
            Err(status) if verb == Verb::Watch && status.code == StatusCode::GONE => {
                Ok(status.into_watch_response())
            }
            answer => answer,
        }
    }
}

fn refuse_all_but_reads(
    about: impl Fn() -> String,
    resource: &Resource,
    is_upgrade: bool,
) -> Result<(), Status> {
    let refusal = if resource.ambiguous {
        Status::bad_request("the path has an empty, . or .. segment")
    } else if !resource.verb.is_read() {
        let message = format!(
            "{} is not supported: {}; change it in its source workspace",
            resource.verb.as_str(),
            about()
        );
        Status::new(StatusCode::METHOD_NOT_ALLOWED, message)
    } else if resource
        .subresource
        .as_deref()
        .is_some_and(|name| name != "status" || resource.verb != Verb::Get)
    {
        // As a server answers for a subresource that a type lacks.
        let name = resource.name.as_deref().unwrap_or_default();
        return Err(Status::object_not_found(&resource.group, &resource.resource, name));
    } else if is_upgrade {
        Status::bad_request(format!(
            "{}, which cannot be read over an upgraded connection; use a plain GET",
            about()
        ))
    } else {
        return Ok(());
    };
    Err(refusal.about(&resource.group, &resource.resource, None))
}
