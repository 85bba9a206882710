//! Gathers what a read needs: its source, its scope and the consumer's namespaces.

use std::sync::Arc;

use super::{Read, ReadFrom, Rerouted, cannot_resume};
use crate::{
    api::{
        Status, api_version,
        query::Query,
        request::{Resource, Verb},
    },
    auth::Identity,
    digest,
    replica::{
        Cursor, Replica,
        consumers::MatchedReplica,
        copy::Copies,
        merge::{NamespaceScope, NamespaceView},
        options::{IncludeObject, Options, Start},
        present::{Presenter, Versions},
        source::{Origin, SourceError, SourceInfo, Sources},
        virtuals::{VirtualResource, Virtuals},
    },
    rewrite::{EventWriter, TypeMeta},
    workspace::{BindingWatch, Freshness, Version, Workspace},
};

impl Read {
    pub async fn of_replica(
        sources: &Sources,
        copies: Option<&Copies>,
        MatchedReplica { replica, mut binding }: MatchedReplica,
        consumer: Arc<Workspace>,
        mut resource: Resource,
        options: Options,
    ) -> Result<Box<Self>, Status> {
        let copy = match copies {
            Some(copies) => copies.lease(&replica, &resource, &options).await,
            None => None,
        };
        let (source, origin, keeps_history, objects) = match copy {
            Some(copy) => (copy.source().clone(), copy.source().origin.clone(), true, ReadFrom::Copy(copy)),
            None => {
                let (source, origin, keeps_history) =
                    find_source(sources, &replica, &consumer, &resource.version, &mut binding).await?;
                let tracker = sources.workspaces.trackers.follow(&source.workspace, false).await;
                let tracker = tracker.map_err(|error| SourceError::unavailable(error).to_status(&replica))?;
                (source, origin, keeps_history, ReadFrom::Source(Box::new(tracker)))
            }
        };
        let scope = scope(Some(source.served.namespaced), &resource)?;
        // The status subresource gives the whole object, and reading that needs no further right in the source.
        let has_status = || source.served.version(&resource.version).is_some_and(|it| it.status.is_some());
        if resource.subresource.is_some() && !has_status() {
            let name = resource.name.as_deref().unwrap_or_default();
            return Err(Status::object_not_found(&resource.group, &resource.resource, name));
        }
        resource.subresource = None;
        let trackers = &sources.workspaces.trackers;
        let mut consumer_state = trackers.follow(&consumer, scope != NamespaceScope::Cluster).await?;

        // The config that decides what a client sees. Changing this list or its order invalidates issued cursors.
        let spec = &replica.spec;
        let inputs = [
            consumer.name.as_str(),
            &source.workspace.name,
            &spec.name,
            &spec.group,
            &spec.resource,
            spec.label_selector.as_deref().unwrap_or_default(),
            if spec.keep_bookkeeping { "keep" } else { "drop" },
            if source.served.namespaced { "namespaced" } else { "cluster" },
        ];
        let slice = spec.source.endpoint_slice.as_ref().map(|slice| slice.name.as_str());
        let config_digest = digest::short(inputs.into_iter().chain(slice));
        let kind = source.served.version(&resource.version).map(|version| version.kind());
        Ok(Box::new(Self {
            view: NamespaceView { config_digest, scope, namespaces: consumer_state.current()? },
            presenter: Presenter {
                cluster: consumer.name.clone(),
                replica: Some(spec.name.clone()),
                keep_bookkeeping: replica.reads.keep_bookkeeping,
                omit_row_objects: options.include_object == IncludeObject::None,
            },
            events: event_writer(&resource, &options, kind),
            versions: if keeps_history { Versions::Merged } else { Versions::Digested },
            rerouted: Some(Rerouted { replica, source, objects }),
            consumer,
            origin,
            resource,
            options,
            annotations: Vec::new(),
            consumer_state,
            binding,
        }))
    }

    pub async fn in_place(
        virtuals: &Virtuals,
        VirtualResource { consumer, binding, confirmed, history }: VirtualResource,
        caller: Identity,
        resource: Resource,
        options: Options,
    ) -> Result<Box<Self>, Status> {
        let scope = scope(confirmed.as_ref().map(|_| true), &resource)?;
        let mut consumer_state = virtuals.workspaces.trackers.follow(&consumer, true).await?;
        let (config_digest, kind) = confirmed.as_ref().map_or((0, None), |confirmed| {
            let export = &confirmed.export;
            let inputs =
                [&consumer.name, &export.cluster, &export.name, &resource.resource, &confirmed.schema];
            (digest::short(inputs), confirmed.served.version(&resource.version).map(|version| version.kind()))
        });
        let mut read = Box::new(Self {
            view: NamespaceView { config_digest, scope, namespaces: consumer_state.current()? },
            presenter: Presenter {
                cluster: consumer.name.clone(),
                replica: None,
                keep_bookkeeping: true,
                omit_row_objects: options.include_object == IncludeObject::None,
            },
            events: event_writer(&resource, &options, kind),
            versions: Versions::Untouched,
            rerouted: None,
            origin: Origin::workspace(&consumer, Some(caller), history),
            consumer,
            resource,
            options,
            annotations: Vec::new(),
            consumer_state,
            binding,
        });
        if let Some(confirmed) = &confirmed {
            let fields = read.options.field_selector.as_deref();
            // A single object's version is the same with or without history, so a get skips the probe.
            let keeps_history = read.resource.verb == Verb::Get || {
                let probed = virtuals.keeps_history(confirmed, &read.origin, &read.resource, fields).await;
                probed.map_err(|error| read.status(error))?
            };
            let is_writable =
                confirmed.served.version(&read.resource.version).is_some_and(Version::is_writable);
            read.versions = match (keeps_history, is_writable) {
                (true, false) => Versions::Merged,
                (true, true) => Versions::Writable,
                (false, false) => Versions::Digested,
                (false, true) => Versions::Untouched,
            };
        }
        let holds_cursor = read.options.versions.get("resourceVersion").and_then(Cursor::parse).is_some();
        if read.versions == Versions::Untouched && holds_cursor {
            if matches!(read.options.start, Start::At(_)) {
                return Err(cannot_resume("vwproxy no longer issues this type's versions"));
            }
            // The source cannot parse the cursor. Drop it, since the current state is at least as new.
            read.options.versions = match read.options.start {
                Start::WatchList => {
                    read.options.versions.only(&["sendInitialEvents", "resourceVersionMatch"])
                }
                _ => Query::default(),
            };
        }
        Ok(read)
    }
}

/// Returns the source, where to read it for this consumer, and whether that server keeps a history.
async fn find_source(
    sources: &Sources,
    replica: &Replica,
    consumer: &Arc<Workspace>,
    version: &str,
    binding: &mut Option<Box<BindingWatch>>,
) -> Result<(Arc<SourceInfo>, Origin, bool), Status> {
    let refused = |error: SourceError| error.to_status(replica);
    let mut freshness = Freshness::Cached;
    // The cache may lack a new version or endpoint, so a failure is retried once with fresh data.
    loop {
        let source = sources.info(replica, freshness).await.map_err(refused)?;
        let found = match source.served.version(version) {
            Some(_) => {
                sources.origin(replica, &source, consumer, binding.as_deref_mut()).await.map_err(refused)
            }
            None => Err(Status::no_such_resource()),
        };
        match found {
            Ok((origin, keeps_history)) => return Ok((source, origin, keeps_history)),
            Err(_) if freshness == Freshness::Cached => freshness = Freshness::Now,
            Err(status) => return Err(status),
        }
    }
}

/// `namespaced` is `None` if it is not known.
pub fn scope(namespaced: Option<bool>, resource: &Resource) -> Result<NamespaceScope, Status> {
    match (namespaced, &resource.namespace) {
        (Some(false), None) => Ok(NamespaceScope::Cluster),
        (Some(true) | None, Some(namespace)) => Ok(NamespaceScope::Namespace(namespace.clone())),
        (Some(true), None) if resource.name.is_none() => Ok(NamespaceScope::AllNamespaces),
        (None, None) => Ok(NamespaceScope::Unknown),
        _ => Err(Status::no_such_resource()),
    }
}

pub fn event_writer(resource: &Resource, options: &Options, kind: Option<&str>) -> EventWriter {
    let api_version = api_version(&resource.group, &resource.version);
    EventWriter::new(options.format, TypeMeta { api_version, kind: kind.unwrap_or_default().to_owned() })
}
