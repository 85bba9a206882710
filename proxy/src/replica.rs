//! Serves a provider's objects in a consumer.

mod cursor;
mod merge;
mod options;
mod present;
mod read;
mod watch;

use std::sync::Arc;

pub use cursor::Cursor;
use http::StatusCode;
use read::Read;
use tokio_util::sync::CancellationToken;

use crate::{
    api::{
        Response, Status,
        request::{Resource, Verb},
    },
    auth::{Attributes, Caller, Review, Reviews},
    call::Call,
    catalog::{Catalog, Freshness, Granted, Replica},
};

pub struct Replicas {
    pub catalog: Arc<Catalog>,
    pub reviews: Reviews,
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
        let Some(found) = self.catalog.replicas_of(workspace, candidates, freshness).await.transpose() else {
            return call.forward().await;
        };
        // Nothing about the replica, not even that it is in trouble, reaches a caller who is refused.
        let review = Review {
            backend: call.backend.clone(),
            workspace: found.as_ref().map_or(workspace, |granted| &granted.consumer.name).to_owned(),
            caller: Caller::of(call.request.headers()),
            attributes: Attributes::of(&resource, &call.info.query),
        };
        self.reviews.authorize(&review).await?;
        let Granted { consumer, replicas, mut unchecked } = found?;
        if let Some(status) = unchecked.pop() {
            return Err(status);
        }
        let [replica] = &replicas[..] else {
            let message =
                format!("several replicas claim this request in {consumer}; separate their consumers");
            return Err(Status::new(StatusCode::INTERNAL_SERVER_ERROR, message));
        };
        refuse_all_but_reads(replica, &resource, call.is_upgrade())?;

        let options = options::Options::parse(&resource, &call.info.query, call.request.headers())?;
        let read = Read::open(&self.catalog, replica.clone(), consumer, resource, options).await?;
        match read.resource.verb {
            Verb::Watch => watch::serve(self.clone(), read, review).await,
            Verb::List => read.list().await,
            _ => read.get().await,
        }
    }
}

fn refuse_all_but_reads(replica: &Replica, resource: &Resource, is_upgrade: bool) -> Result<(), Status> {
    let about = format!("{} is the read-only replica {:?}", replica.resource(), replica.config.name);
    let refusal = if resource.ambiguous {
        Status::bad_request("the path has an empty, . or .. segment")
    } else if !resource.verb.is_read() {
        let message = format!(
            "{} is not supported: {about}; change it in its source workspace",
            resource.verb.as_str()
        );
        Status::new(StatusCode::METHOD_NOT_ALLOWED, message)
    } else if resource
        .subresource
        .as_deref()
        .is_some_and(|name| name != "status" || resource.verb != Verb::Get)
    {
        Status::new(StatusCode::NOT_FOUND, format!("{about}, which has no subresource but status"))
    } else if is_upgrade {
        Status::bad_request(format!(
            "{about}, which cannot be read over an upgraded connection; use a plain GET"
        ))
    } else {
        return Ok(());
    };
    Err(refusal.about(&resource.group, &resource.resource, None))
}
