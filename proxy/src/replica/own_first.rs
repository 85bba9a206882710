//! Gets and writes of a type with `merge`. The workspace responds first, and only its 404 leads to a replica.
//! So requests for its own objects pass unchanged, and do not depend on the source.

use std::sync::Arc;

use http::{StatusCode, header::CONTENT_TYPE};

use super::{
    Candidates, Freshness, Replicas, ViewCursor, options::Options, refuse_all_but_reads, serve::Served,
    view::ViewRead,
};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        request::{Resource, Verb},
    },
    exchange::Exchange,
};

/// Returns the request for the workspace itself, and a copy of it if a 404 could be for a replica.
pub fn split_own_request(
    mut exchange: Box<Exchange>,
) -> Result<(Box<Exchange>, Option<Box<Exchange>>), Status> {
    let Resource { verb, name, subresource, ambiguous, .. } = exchange.resource()?;
    let is_get = *verb == Verb::Get;
    let may_be_replica = matches!(verb, Verb::Get | Verb::Update | Verb::Patch | Verb::Delete)
        && name.is_some()
        && subresource.as_deref().is_none_or(|name| name == "status")
        && !ambiguous;
    let again = may_be_replica.then(|| exchange.without_body());
    // The server cannot parse a cursor, and its present state is at least as new.
    if is_get && exchange.info.query.get("resourceVersion").and_then(ViewCursor::parse).is_some() {
        exchange = exchange.with_parameter("resourceVersion", "")?;
    }
    Ok((exchange, again))
}

impl Replicas {
    pub(super) async fn serve_own_first(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        candidates: Candidates,
    ) -> Result<Response, Status> {
        let (exchange, again) = split_own_request(exchange)?;
        let own = self.forward(exchange).await?;
        match again.filter(|_| own.status() == StatusCode::NOT_FOUND) {
            Some(again) => self.serve_after_not_found(again, own, Ok(candidates)).await,
            None => Ok(own),
        }
    }

    /// `own` is the workspace's 404 for the request that `again` is a copy of.
    pub async fn serve_after_not_found(
        &self,
        again: Box<Exchange>,
        own: Response,
        candidates: Result<Candidates, Status>,
    ) -> Result<Response, Status> {
        let is_get = again.info.verb() == Some(Verb::Get);
        // A server that lacks the type responds in plain text, which clients do not take for a missing object.
        let lacks_type =
            own.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/plain"));
        match async { self.serve_if_visible(again, candidates?, lacks_type).await }.await {
            Ok(Some(response)) => Ok(response),
            // A 404 would say that the replica is gone, when it cannot be read.
            Err(status) if is_get && !matches!(status.code.as_u16(), 400 | 401 | 403 | 404) => Err(status),
            _ => Ok(own),
        }
    }

    /// The replica of that name, or the refusal to write it. `None` if the workspace's own 404 stands.
    async fn serve_if_visible(
        &self,
        exchange: Box<Exchange>,
        candidates: Candidates,
        lacks_type: bool,
    ) -> Result<Option<Response>, Status> {
        let mut review = exchange.review(exchange.attributes()?)?;
        let found = self.find_matches(&mut review, candidates, Freshness::Cached).await?;
        let Some(matches) = found.filter(|matches| !matches.is_empty()) else { return Ok(None) };
        self.services.authorizer.authorize(&review).await?;
        matches.check()?;
        let (resource, replicas) = (exchange.resource()?, matches.replicas());
        let get = Resource { verb: Verb::Get, ..resource.clone() };
        // A format that the proxy cannot write is an error only if there is a replica to write.
        let (options, refusal) = match Options::parse(&get, &exchange.info.query, &exchange.head.headers) {
            Ok(options) if resource.verb == Verb::Get => (options, None),
            parsed => (Options::plain(Format::Object), parsed.err()),
        };
        let read =
            ViewRead::open(self, matches, get, options, Some((&review.identity, exchange.trace.clone())))
                .await;
        let served = read.as_ref().map(|read| Served::by(read.source())).unwrap_or_default();
        let Some(found) = async { read?.get().await }.await.transpose() else {
            let name = resource.name.as_deref().unwrap_or_default();
            return Ok(lacks_type.then(|| {
                Status::object_not_found(&resource.group, &resource.resource, name).into_response()
            }));
        };
        let outcome = found.map(|(replica, response)| {
            exchange.trace.replica.get_or_init(|| replica.spec.name.clone());
            let refusal = refuse_all_but_reads(|| replica.about_object(resource), resource).err().or(refusal);
            refusal.map_or(response, Status::into_response)
        });
        self.conclude(&replicas, served, outcome).map(Some)
    }
}
