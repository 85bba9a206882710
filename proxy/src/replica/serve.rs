//! Responds to a request that a replica may claim: finds the workspace's replicas, authorizes the caller, and reads.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures_util::future::select_all;
use http::StatusCode;

use super::{
    Candidates, Freshness, Replica, Replicas,
    consumers::{self, Matches},
    options::Options,
    read::Read,
    refuse_all_but_reads,
    view::ViewRead,
    watch,
};
use crate::{
    api::{
        Response, Status,
        ending::{Ending, end_on},
        labels::as_if_absent,
        request::{Target, Verb},
        trace::Trace,
        warn,
    },
    auth::AccessReview,
    exchange::Exchange,
    rewrite::is_tracking_label,
    workspace::BindingWatch,
};

type NotBound = Vec<(Arc<Replica>, Box<BindingWatch>)>;

/// What is known of a read before it responds.
#[derive(Default)]
pub(super) struct Served {
    is_open: bool,
    is_hit: bool,
    staleness: Option<String>,
}

impl Replicas {
    /// Serves the candidates that the workspace has, or forwards the request if it has none.
    pub async fn serve(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        candidates: Candidates,
    ) -> Result<Response, Status> {
        let verb = exchange.resource()?.verb;
        let is_list_or_watch = matches!(verb, Verb::List | Verb::Watch);
        if !is_list_or_watch && candidates.iter().all(|replica| replica.spec.merge) {
            return Box::pin(self.serve_own_first(exchange, candidates)).await;
        }
        let freshness = if verb.is_read() { Freshness::Cached } else { Freshness::Now };
        let mut review = exchange.review(exchange.attributes()?)?;
        let found = match self.find_matches(&mut review, candidates, freshness).await.transpose() {
            None => return Box::pin(exchange.forward()).await,
            Some(Ok(matches)) if matches.is_empty() => {
                return Box::pin(self.forward_until_bound(exchange, matches.not_bound)).await;
            }
            Some(Ok(matches)) if matches.is_merged() && !is_list_or_watch => {
                return Box::pin(self.serve_own_first(exchange, matches.replicas())).await;
            }
            Some(found) => found,
        };
        if let Ok([first, ..]) = found.as_ref().map(|matches| &matches.replicas[..]) {
            exchange.trace.replica.get_or_init(|| first.replica.spec.name.clone());
        }
        // Authorization comes before any error, so that a refused caller learns nothing about the replica.
        match self.services.authorizer.authorize(&review).await {
            Err(refusal) if found.as_ref().is_ok_and(Matches::is_merged) => {
                return Box::pin(in_the_servers_words(exchange, refusal)).await;
            }
            outcome => outcome?,
        }
        let mut matches = found?;
        matches.check()?;
        let first = &matches.replicas[0].replica;
        match refuse_all_but_reads(|| first.about(), exchange.resource()?) {
            // The 404 is worded as a server's, which seems to say that the object is missing.
            Err(missing) if missing.code == StatusCode::NOT_FOUND => {
                let mut response = missing.into_response();
                warn(
                    response.headers_mut(),
                    &format!("{}, which has no subresource but status", first.about()),
                );
                return Ok(response);
            }
            outcome => outcome?,
        }
        let not_bound = std::mem::take(&mut matches.not_bound);
        let response = match matches.is_view() {
            true => Box::pin(self.serve_view(exchange, matches, review)).await?,
            false => self.serve_one(exchange, matches, review).await?,
        };
        Ok(if verb == Verb::Watch { end_when_bound(response, not_bound, false) } else { response })
    }

    async fn serve_one(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        Matches { consumer, mut replicas, .. }: Matches,
        review: Box<AccessReview>,
    ) -> Result<Response, Status> {
        let (matched, Exchange { info, head, trace, .. }) = (replicas.remove(0), *exchange);
        let (replica, Target::Resource(resource)) = (matched.replica.clone(), info.target) else {
            return Err(Status::no_such_resource());
        };
        let mut options = Options::parse(&resource, &info.query, &head.headers)?;
        if !replica.spec.keep_bookkeeping {
            options.label_selector =
                options.label_selector.and_then(|it| as_if_absent(it, is_tracking_label));
        }
        let verb = resource.verb;
        let read =
            Read::of_replica(&self.sources, Some(&self.copies), matched, consumer, resource, options).await;
        let served = read.as_deref().map(Served::by).unwrap_or_default();
        let outcome = self.respond(verb, read, review, trace).await;
        self.conclude(&[replica], served, outcome)
    }

    async fn serve_view(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        matches: Matches,
        review: Box<AccessReview>,
    ) -> Result<Response, Status> {
        let (resource, replicas, is_merged) =
            (exchange.resource()?.clone(), matches.replicas(), matches.is_merged());
        let (verb, options) =
            (resource.verb, Options::parse(&resource, &exchange.info.query, &exchange.head.headers)?);
        let caller = Some((&review.identity, exchange.trace.clone()));
        let mut read = ViewRead::open(self, matches, resource, options, caller).await;
        read.iter_mut().for_each(|read| read.withdrawal = exchange.head.extensions.get().cloned());
        let served = read.as_ref().map(|read| Served::by(read.source())).unwrap_or_default();
        let outcome = match async { read?.respond(self, review).await }.await {
            // The source lacks the type or this version of it, so the workspace's own objects are all there is.
            Err(status) if is_merged && status.code == StatusCode::NOT_FOUND => self.forward(exchange).await,
            outcome => self.as_response(verb, outcome).await,
        };
        self.conclude(&replicas, served, outcome)
    }

    /// Counts a read of these replicas, and warns if a stale copy has answered it.
    pub(super) fn conclude(
        &self,
        replicas: &[Arc<Replica>],
        served: Served,
        outcome: Result<Response, Status>,
    ) -> Result<Response, Status> {
        let is_unavailable = outcome.as_ref().is_err_and(|it| it.code == StatusCode::SERVICE_UNAVAILABLE);
        let has_worked = served.is_open && !is_unavailable;
        for replica in replicas {
            let observed = &replica.observed;
            if served.is_hit { &observed.hits } else { &observed.misses }.fetch_add(1, Relaxed);
            if !served.is_hit && observed.note_read(has_worked) {
                self.sources.doubted.notify_one();
            }
            replica.and_combined().filter(|_| !has_worked).for_each(|it| self.copies.note_failed_read(it));
        }
        let Some(staleness) = served.staleness else { return outcome };
        let mut response = outcome.unwrap_or_else(Status::into_response);
        warn(response.headers_mut(), &staleness);
        Ok(response)
    }

    /// Lets the workspace itself respond, as if there were no replica.
    pub(super) async fn forward(self: &Arc<Self>, exchange: Box<Exchange>) -> Result<Response, Status> {
        match exchange.to.is_kcp && exchange.resource()?.may_be_virtual() {
            true => Box::pin(self.serve_in_place(exchange)).await,
            false => exchange.forward().await,
        }
    }

    async fn forward_until_bound(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        not_bound: NotBound,
    ) -> Result<Response, Status> {
        if exchange.info.verb() != Some(Verb::Watch) || not_bound.is_empty() {
            return self.forward(exchange).await;
        }
        let response = exchange.without_tunnel(|exchange| self.forward(exchange)).await?;
        Ok(end_when_bound(response, not_bound, true))
    }

    pub(super) async fn respond(
        self: &Arc<Self>,
        verb: Verb,
        read: Result<Box<Read>, Status>,
        review: Box<AccessReview>,
        trace: Arc<Trace>,
    ) -> Result<Response, Status> {
        let source =
            read.as_ref().ok().map(|read| (read.origin.history.clone(), read.resource.version.clone()));
        let responding = async {
            let mut read = read?;
            read.origin.trace = Some(trace);
            if let Some(invalid) = read.options.invalid.take() {
                return Ok(Box::pin(read.refuse(*invalid)).await);
            }
            match verb {
                Verb::Watch => Box::pin(watch::serve(self.clone(), read, review)).await,
                Verb::List => Box::pin(read.list()).await,
                _ => read.get().await,
            }
        };
        let outcome = responding.await;
        let mut response = self.as_response(verb, outcome).await?;
        source.inspect(|(history, version)| history.warnings.add_to(version, response.headers_mut()));
        Ok(response)
    }

    /// Turns the errors that are ordinary results of a read into responses.
    async fn as_response(&self, verb: Verb, outcome: Result<Response, Status>) -> Result<Response, Status> {
        match outcome {
            Err(status) if verb == Verb::Watch && status.code == StatusCode::GONE => {
                Box::pin(self.relists.wait()).await;
                Ok(status.into_watch_response())
            }
            Err(status) if status.code == StatusCode::NOT_FOUND => Ok(status.into_response()),
            outcome => outcome,
        }
    }
}

impl Served {
    pub(super) fn by(read: &Read) -> Self {
        Self { is_open: true, is_hit: read.copy().is_some(), staleness: read.staleness() }
    }
}

/// A caller who may not list a merged type gets the refusal that it would get without the proxy.
async fn in_the_servers_words(exchange: Box<Exchange>, refusal: Status) -> Result<Response, Status> {
    if !matches!(refusal.code.as_u16(), 401 | 403) {
        return Err(refusal);
    }
    Some(exchange.without_upgrade().forward().await?).filter(|it| it.status() == refusal.code).ok_or(refusal)
}

/// Ends a watch with a 410 when a new APIBinding gives the workspace a replica, so that its client lists that too.
fn end_when_bound(response: Response, not_bound: NotBound, has_own_type: bool) -> Response {
    if not_bound.is_empty() || response.status() != StatusCode::OK {
        return response;
    }
    let bound = |(replica, watch)| Box::pin(consumers::bound(replica, watch, has_own_type));
    let bound = select_all(not_bound.into_iter().map(bound));
    end_on(response, async {
        bound.await;
        let relist = Status::expired("an APIBinding has given this type to a replica; list again");
        Ending { status: Some(relist), ..Ending::default() }
    })
}
