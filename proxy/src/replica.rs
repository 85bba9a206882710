//! Serves a provider's objects in a consumer: rerouted to a replica's source, or filtered in place.

mod cursor;
mod feed;
mod in_place;
mod merge;
mod options;
mod present;
mod read;
mod relists;
mod sent_objects;
mod small_lists;
mod watch;

use std::{sync::Arc, time::Duration};

pub use cursor::Cursor;
use feed::Feeds;
use futures_util::future::select_all;
use http::StatusCode;
use options::Options;
#[cfg(any(test, feature = "fuzz"))]
pub use present::filter_list;
#[cfg(feature = "bench")]
pub use present::filter_list_for;
use read::Read;
use relists::Relists;
use small_lists::SmallLists;

use crate::{
    api::{
        Response, Status,
        ending::{Ending, end_on},
        request::{Resource, Verb},
        trace::Trace,
    },
    auth::{Attributes, Review},
    call::Call,
    catalog::{Bond, Catalog, Freshness, Grant, Granted, Replica, Virtuals},
};

pub struct Replicas {
    pub catalog: Arc<Catalog>,
    pub virtuals: Virtuals,
    pub relists: Relists,
    feeds: Feeds,
    small_lists: SmallLists,
}

impl Replicas {
    pub fn new(catalog: Arc<Catalog>, relist_spread: Duration) -> Self {
        Self {
            virtuals: Virtuals::new(catalog.workspaces.clone()),
            catalog,
            relists: Relists::new(relist_spread),
            feeds: Feeds::default(),
            small_lists: SmallLists::new(),
        }
    }

    /// Answers from the candidate that `workspace` has, or leaves the request to the workspace.
    pub async fn serve(
        self: &Arc<Self>,
        call: Box<Call>,
        workspace: &str,
        resource: Resource,
        candidates: &[usize],
    ) -> Result<Response, Status> {
        let freshness = if resource.verb.is_read() { Freshness::Cached } else { Freshness::Now };
        let mut review = call.review(workspace, Attributes::of(&resource, &call.info.query));
        let found = match self.catalog.replicas_of(&mut review, candidates, freshness).await.transpose() {
            None => return Box::pin(call.forward()).await,
            Some(Ok(granted)) if granted.is_empty() => {
                return Box::pin(self.leave(call, workspace, resource, granted.awaited)).await;
            }
            Some(found) => found,
        };
        if let Ok(Granted { replicas, .. }) = &found
            && let [grant] = &replicas[..]
        {
            call.trace.replica.get_or_init(|| grant.replica.config.name.clone());
        }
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
        let read = Read::of_replica(&self.catalog, grant, consumer, resource, options).await;
        self.answer(verb, read, review, call.trace).await
    }

    /// Leaves a request to the workspace. A watch is ended when a binding gives the type to a
    /// replica, so that its client comes back for that.
    async fn leave(
        self: &Arc<Self>,
        call: Box<Call>,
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
        Ok(end_on(response, async {
            taken.await;
            let relist = Status::expired("an APIBinding has given this type to a replica; list again");
            Ending { status: Some(relist), ..Ending::default() }
        }))
    }

    async fn answer(
        self: &Arc<Self>,
        verb: Verb,
        read: Result<Box<Read>, Status>,
        review: Box<Review>,
        trace: Arc<Trace>,
    ) -> Result<Response, Status> {
        let answer = async {
            let mut read = read?;
            read.origin.trace = trace.headers();
            if let Some(invalid) = read.options.invalid.take() {
                return Ok(Box::pin(read.refuse(invalid)).await);
            }
            match verb {
                Verb::Watch => Box::pin(watch::serve(self.clone(), read, review)).await,
                Verb::List => Box::pin(read.list()).await,
                _ => read.get().await,
            }
        };
        match answer.await {
            Err(status) if verb == Verb::Watch && status.code == StatusCode::GONE => {
                Box::pin(self.relists.wait()).await;
                Ok(status.into_watch_response())
            }
            answer => answer,
        }
    }
}

pub fn refuse_all_but_reads(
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
