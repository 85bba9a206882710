//! Views: replicas with `merge`, `fromNamespace`, `consumerLabel` or `keep`, and several replicas that add up.
//!
//! A `Read` brings the source's objects as they are stored. The `Projection` says which of them shows under a
//! namespace and name of the consumer, and the `Renderer` writes it.

mod cursor;
mod held;
mod list;
mod own;
mod projection;
mod render;
mod request;
mod shown_list;
mod sorted_list;
mod source_list;
mod watch;

use std::sync::Arc;

pub use held::Pool;

use own::OwnRequests;
use projection::Projection;
use request::ListRequest;
use tokio_util::sync::CancellationToken;
pub use watch::Dispatchers;

use super::{
    Replica, Replicas, ViewCursor,
    consumers::{MatchedReplica, Matches},
    options::{IncludeObject, Options, Start},
    present::Versions,
    read::{Read, scope},
};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        query::{Query, name_selector},
        request::{Resource, Verb},
        trace::Trace,
    },
    auth::{AccessReview, Identity},
    config::Namespaced,
    digest,
    workspace::BindingWatch,
};

/// One authorized read of a view.
pub struct ViewRead {
    /// Reads the source, and follows the consumer's namespaces. Its `view` has the caller's scope.
    source: Box<Read>,
    projection: Projection,
    /// `None` if the replicas have no `merge`, or the consumer turns out to lack the type.
    own: Option<OwnRequests>,
    /// The caller's.
    resource: Resource,
    options: Options,
    /// For the replicas with `boundTo`, except the first replica's, which `source` has.
    bindings: Vec<BindingWatch>,
    pool: Arc<Pool>,
    pub withdrawal: Option<Withdrawal>,
}

/// In a watch request's extensions. Once it is cancelled, the watch sends DELETED events for all replicas, and ends.
#[derive(Clone, Default)]
pub struct Withdrawal(pub CancellationToken);

impl ViewRead {
    /// With a `caller`, a list or a watch of replicas with `merge` also has the objects that it reads in the consumer.
    pub async fn open(
        replicas: &Replicas,
        matches: Matches,
        resource: Resource,
        mut options: Options,
        caller: Option<(&Identity, Arc<Trace>)>,
    ) -> Result<Box<Self>, Status> {
        if let Some(invalid) = options.invalid.take() {
            return Err(invalid.status);
        }
        let is_merged = matches.is_merged();
        let Matches { consumer, replicas: matched, .. } = matches;
        let (shown, mut bindings): (Vec<_>, Vec<_>) =
            matched.into_iter().map(|it| (it.replica, it.binding)).unzip();
        let first = shown.first().ok_or_else(Status::no_such_resource)?;
        let reader = first.combined.as_ref().filter(|_| shown.len() > 1).unwrap_or(first).clone();
        let mut projection = Projection::new(shown, &consumer.name, &resource, &options)?;

        let (of_source, source_options) = source_request(&reader, &projection, &resource, &options);
        let may_use_copy = projection.replicas.iter().all(|replica| replica.spec.cache);
        let (copies, reader) = (
            may_use_copy.then_some(&replicas.copies),
            MatchedReplica { replica: reader, binding: bindings.remove(0) },
        );
        let mut source =
            Read::of_replica(&replicas.sources, copies, reader, consumer, of_source, source_options).await?;
        if source.versions != Versions::Merged {
            let name = &projection.replicas[0].spec.name;
            return Err(Status::unavailable(format!(
                "replica {name:?}: a view needs a source that keeps a history"
            )));
        }
        let is_namespaced = source.is_namespaced();
        source.view.scope = scope(Some(is_namespaced), &resource)?;
        source.view.config_digest = config_digest(&source, &projection.replicas);
        projection.replicas.retain(|replica| !is_namespaced || replica.spec.namespaced != Namespaced::Reject);
        source.origin.trace = caller.as_ref().map(|(_, trace)| trace.clone());

        let own = caller.filter(|_| is_merged && resource.verb != Verb::Get).map(|(identity, trace)| {
            OwnRequests::new(&source.consumer, identity, trace, &resource, &options, &projection)
        });
        let (bindings, pool) =
            (bindings.into_iter().flatten().map(|it| *it).collect(), replicas.pool.clone());
        let read =
            Box::new(Self { source, projection, own, resource, options, bindings, pool, withdrawal: None });
        if read.own.is_none() && !read.projection.fields.is_on_keys(is_namespaced) {
            read.check_field_selector().await?;
        }
        Ok(read)
    }

    pub async fn respond(
        self: Box<Self>,
        replicas: &Arc<Replicas>,
        review: Box<AccessReview>,
    ) -> Result<Response, Status> {
        let (origin, version) =
            (self.own.as_ref().map(|own| &own.selected.origin), self.resource.version.clone());
        let history = origin.unwrap_or(&self.source.origin).history.clone();
        let mut response = match self.resource.verb {
            Verb::Watch => Box::pin(watch::serve(replicas.clone(), self, review)).await?,
            _ => Box::pin(self.get_or_list()).await?,
        };
        history.warnings.add_to(&version, response.headers_mut());
        Ok(response)
    }

    pub async fn get_or_list(self: Box<Self>) -> Result<Response, Status> {
        if self.resource.verb != Verb::Get {
            return self.list().await;
        }
        let Resource { group, resource, name, .. } = &self.resource;
        let missing = || Status::object_not_found(group, resource, name.as_deref().unwrap_or_default());
        self.get().await?.map(|(_, response)| response).ok_or_else(missing)
    }

    pub fn source(&self) -> &Read {
        &self.source
    }

    /// The proxy evaluates a field selector itself, and only the source knows which fields its type offers.
    async fn check_field_selector(&self) -> Result<(), Status> {
        let mut request = ListRequest::of_source(&self.source);
        request.field_selector.clone_from(&self.options.field_selector);
        let refusal = request.origin.list(&request.params().without_objects()).await.err();
        refusal.map_or(Ok(()), |error| Err(self.source.status(error)))
    }
}

/// What to ask the source for: whole objects, with none of the caller's selectors but a name, since the
/// others apply to what the consumer is shown.
fn source_request(
    reader: &Replica,
    projection: &Projection,
    resource: &Resource,
    options: &Options,
) -> (Resource, Options) {
    let namespace = match reader.reads.namespaces.as_deref() {
        Some([only]) => Some(only.clone()),
        _ => resource.namespace.clone().filter(|_| projection.source_namespaces().is_empty()),
    };
    let verb = if resource.verb == Verb::Watch { Verb::Watch } else { Verb::List };
    // A copy answers only if it is at least as new as a version that the client has seen.
    let seen = options.versions.get("resourceVersion").and_then(ViewCursor::parse);
    let seen = seen.filter(|_| !matches!(options.start, Start::At(_)));
    let is_table = options.format.is_table();
    let options = Options {
        include_object: if is_table { IncludeObject::Object } else { IncludeObject::Metadata },
        field_selector: projection.name().map(name_selector),
        versions: seen
            .into_iter()
            .fold(Query::default(), |query, it| query.with("resourceVersion", it.cursor)),
        timeout: options.timeout,
        ..Options::plain(if is_table { options.format } else { Format::Object })
    };
    (Resource { verb, namespace, name: None, ..resource.clone() }, options)
}

/// The config that decides what a client sees. Changing this list or its order invalidates issued cursors.
fn config_digest(source: &Read, replicas: &[Arc<Replica>]) -> u64 {
    let described = replicas.iter().map(|replica| {
        let spec = &replica.spec;
        let selection = (&spec.label_selector, &spec.consumer_label, &spec.namespaces, &spec.from_namespace);
        let slice = spec.source.endpoint_slice.as_ref().map(|slice| &slice.name);
        let identity = (&spec.name, &spec.group, &spec.resource, slice, source.is_namespaced());
        serde_json::json!([identity, selection, spec.keep, spec.keep_bookkeeping, spec.merge]).to_string()
    });
    let clusters =
        [&source.consumer].into_iter().chain(source.rerouted.as_ref().map(|it| &it.source.workspace));
    let shares = replicas.iter().filter_map(|replica| Some(replica.spec.share.as_ref()?.uid.clone()));
    digest::short(clusters.map(|cluster| cluster.name.clone()).chain(described).chain(shares))
}
