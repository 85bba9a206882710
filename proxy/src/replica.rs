//! Serves a provider's objects in a consumer: read from a replica's source, or filtered in place.

mod consumers;
mod copy;
mod cursor;
mod discovery;
mod in_place;
mod merge;
mod observed;
mod options;
mod page;
mod present;
mod probe;
mod read;
mod relists;
mod rule;
mod sent_objects;
mod source;
mod status;
mod virtuals;
mod watch;

use std::sync::{Arc, atomic::Ordering::Relaxed};

pub use consumers::ReplicaMatch;
use consumers::{MatchedReplica, Matches, OwnTypes};
use copy::Copies;
pub use copy::IDLE_PERIOD;
pub use cursor::Cursor;
use futures_util::future::select_all;
use http::{StatusCode, header};
use options::Options;
#[cfg(any(test, feature = "fuzz"))]
pub use present::filter_list;
#[cfg(feature = "bench")]
pub use present::filter_list_for;
use read::Read;
use relists::Relists;
pub use rule::{Candidates, Replica, ReplicaSet};
use source::{Feeds, SmallLists, Sources};
pub use source::{SourceError, SourceInfo};
use virtuals::Virtuals;

pub use crate::workspace::Freshness;
use crate::{
    api::{
        Response, Rewritten, Status, accept,
        ending::{Ending, end_on},
        labels::as_if_absent,
        request::{Resource, Target, Verb},
        trace::Trace,
        warn,
    },
    auth::AccessReview,
    exchange::{Exchange, Services},
    rewrite::is_tracking_label,
    workspace::BindingWatch,
};

/// The caches and shared watches behind all replicas. Their keys come from a replica's spec and
/// never from its place in the config, so they stay valid when the config is reloaded.
pub struct Replicas {
    pub sources: Arc<Sources>,
    pub copies: Copies,
    pub relists: Relists,
    services: Arc<Services>,
    own_types: OwnTypes,
    virtuals: Virtuals,
    openapi: discovery::OpenApiCache,
    feeds: Feeds,
    small_lists: SmallLists,
}

impl Replicas {
    /// Takes over the shared watches of `previous`, which stay valid when a server is added or removed.
    pub fn new(services: Arc<Services>, previous: Option<&Self>) -> Arc<Self> {
        let sources = Arc::new(Sources::new(services.workspaces.clone(), services.limits.clone()));
        let feeds = previous.map(|previous| previous.feeds.clone()).unwrap_or_default();
        // Open watches would otherwise keep the old copies in memory beside the new ones.
        previous.inspect(|previous| previous.copies.retain(&ReplicaSet::default()));
        Arc::new(Self {
            copies: Copies::new(sources.clone(), feeds.clone(), services.limits.clone()),
            sources,
            relists: Relists::new(services.limits.clone()),
            own_types: OwnTypes::default(),
            virtuals: Virtuals::new(services.workspaces.clone()),
            openapi: Default::default(),
            feeds,
            small_lists: SmallLists::new(),
            services,
        })
    }

    /// Serves the candidate that the workspace has, or forwards the request if it has none.
    pub async fn serve(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        candidates: Candidates,
    ) -> Result<Response, Status> {
        let freshness = if exchange.resource()?.verb.is_read() { Freshness::Cached } else { Freshness::Now };
        let mut review = exchange.review(exchange.attributes()?)?;
        let found = match self.find_matches(&mut review, candidates, freshness).await.transpose() {
            None => return Box::pin(exchange.forward()).await,
            Some(Ok(matches)) if matches.is_empty() => {
                return Box::pin(self.forward_until_bound(exchange, matches.not_bound)).await;
            }
            Some(found) => found,
        };
        if let Ok([only]) = found.as_ref().map(|matches| &matches.replicas[..]) {
            exchange.trace.replica.get_or_init(|| only.replica.spec.name.clone());
        }
        // Authorization comes before any error, so that a refused caller learns nothing about the replica.
        self.services.authorizer.authorize(&review).await?;
        let Matches { consumer, replicas, mut errors, .. } = found?;
        if let Some(status) = errors.pop() {
            return Err(status);
        }
        let Ok([matched]) = <[MatchedReplica; 1]>::try_from(replicas) else {
            let message =
                format!("several replicas claim this request in {consumer}; separate their consumers");
            return Err(Status::new(StatusCode::INTERNAL_SERVER_ERROR, message));
        };
        let replica = matched.replica.clone();
        let about = || format!("{} is the read-only replica {:?}", replica.resource(), replica.spec.name);
        let Target::Resource(resource) = exchange.info.target else { return Err(Status::no_such_resource()) };
        match refuse_all_but_reads(about, &resource) {
            // The 404 is worded as a server's, which seems to say that the object is missing.
            Err(missing) if missing.code == StatusCode::NOT_FOUND => {
                let mut response = missing.into_response();
                warn(response.headers_mut(), &format!("{}, which has no subresource but status", about()));
                return Ok(response);
            }
            outcome => outcome?,
        }

        let mut options = Options::parse(&resource, &exchange.info.query, &exchange.head.headers)?;
        if !replica.spec.keep_bookkeeping {
            options.label_selector =
                options.label_selector.and_then(|it| as_if_absent(it, is_tracking_label));
        }
        let verb = resource.verb;
        let read = Read::of_replica(&self.sources, &self.copies, matched, consumer, resource, options).await;
        let is_hit = read.as_ref().is_ok_and(|read| read.copy().is_some());
        let staleness = read.as_ref().ok().and_then(|read| read.staleness());
        let is_unopened = read.is_err();
        let outcome = self.respond(verb, read, review, exchange.trace).await;
        let is_unavailable = outcome.as_ref().is_err_and(|it| it.code == StatusCode::SERVICE_UNAVAILABLE);
        self.count_read(&replica, is_hit, !is_unopened && !is_unavailable);
        let Some(staleness) = staleness else { return outcome };
        let mut response = outcome.unwrap_or_else(Status::into_response);
        warn(response.headers_mut(), &staleness);
        Ok(response)
    }

    fn count_read(&self, replica: &Replica, is_hit: bool, has_worked: bool) {
        let observed = &replica.observed;
        if is_hit { &observed.hits } else { &observed.misses }.fetch_add(1, Relaxed);
        if !is_hit && observed.note_read(has_worked) {
            self.sources.doubted.notify_one();
        }
        if !has_worked {
            self.copies.note_failed_read(replica);
        }
    }

    /// Lets the workspace itself respond. A watch gets a 410 when a new APIBinding gives the type
    /// to a replica, so that its client lists the replica.
    async fn forward_until_bound(
        self: &Arc<Self>,
        mut exchange: Box<Exchange>,
        not_bound: Vec<(Arc<Replica>, Box<BindingWatch>)>,
    ) -> Result<Response, Status> {
        let awaits_binding = exchange.info.verb() == Some(Verb::Watch) && !not_bound.is_empty();
        // No event can be added to a tunnel, so the proxy serves this WebSocket itself.
        let is_websocket = awaits_binding && exchange.is_upgrade();
        if is_websocket {
            let accept = accept::json_only(&exchange.head.headers)?;
            exchange = exchange.without_upgrade().accepting(accept);
        }
        let mut response = match exchange.to.is_kcp && exchange.resource()?.may_be_virtual() {
            true => self.serve_in_place(exchange).await?,
            false => exchange.forward().await?,
        };
        if !awaits_binding || response.status() != StatusCode::OK {
            return Ok(response);
        }
        is_websocket.then(|| response.extensions_mut().insert(Rewritten));
        let bound =
            select_all(not_bound.into_iter().map(|(replica, it)| Box::pin(consumers::bound(replica, it))));
        Ok(end_on(response, async {
            bound.await;
            let relist = Status::expired("an APIBinding has given this type to a replica; list again");
            Ending { status: Some(relist), ..Ending::default() }
        }))
    }

    async fn respond(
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
        let outcome = match responding.await {
            Err(status) if verb == Verb::Watch && status.code == StatusCode::GONE => {
                Box::pin(self.relists.wait()).await;
                Ok(status.into_watch_response())
            }
            Err(status) if status.code == StatusCode::NOT_FOUND => Ok(status.into_response()),
            outcome => outcome,
        };
        let mut response = outcome?;
        for warning in source.iter().flat_map(|(history, version)| history.warnings.of(version)) {
            response.headers_mut().append(header::WARNING, warning);
        }
        Ok(response)
    }
}

/// `about` says what the type is, for the error message.
pub fn refuse_all_but_reads(about: impl Fn() -> String, resource: &Resource) -> Result<(), Status> {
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
    } else {
        return Ok(());
    };
    Err(refusal.about(&resource.group, &resource.resource, None))
}
