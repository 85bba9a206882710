//! One authorized read: its requests to the source, and the answers to gets and lists.

use std::sync::Arc;

use http::StatusCode;

use super::{
    Cursor,
    merge::{Scope, View},
    options::{IncludeObject, Options, Start},
    present::{ListFilter, Presenter},
};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        api_version,
        body::{self, BoxError},
        group_version_path, json_response,
        query::{Query, escape},
        request::{Resource, Verb},
    },
    catalog::{Catalog, Freshness, Replica, SourceError},
    digest,
    log::warn_once,
    rewrite::{Edit, EventWriter, Item, ListMeta, ListPart, ListSplitter, TypeMeta, WatchSplitter},
    upstream::{Chunks, Error, Reader},
    workspace::{Follower, Workspace},
};

pub struct Read {
    pub replica: Arc<Replica>,
    pub consumer: Arc<Workspace>,
    source: Arc<Workspace>,
    pub resource: Resource,
    pub options: Options,
    pub presenter: Presenter,
    pub events: EventWriter,
    /// What the caller may see as the request arrives.
    pub view: View,
    pub consumer_state: Follower,
    pub source_state: Follower,
}

impl Read {
    pub async fn open(
        catalog: &Catalog,
        replica: Arc<Replica>,
        consumer: Arc<Workspace>,
        resource: Resource,
        options: Options,
    ) -> Result<Self, Status> {
        let mut source = catalog.source(&replica, Freshness::Cached).await;
        if source.as_ref().is_ok_and(|source| source.served.version(&resource.version).is_none()) {
            source = catalog.source(&replica, Freshness::Now).await;
        }
        let source = source.map_err(|error| replica.status(&error))?;
        let version = source.served.version(&resource.version).ok_or_else(no_such_resource)?;
        let scope = match (source.served.namespaced, &resource.namespace) {
            (false, None) => Scope::Cluster,
            (true, Some(namespace)) => Scope::Namespace(namespace.clone()),
            (true, None) if resource.name.is_none() => Scope::AllNamespaces,
            _ => return Err(no_such_resource()),
        };

        let trackers = &catalog.workspaces.trackers;
        let source_state = trackers.follow(&source.workspace, false).await;
        let source_state =
            source_state.map_err(|loss| replica.status(&SourceError::Unavailable(loss.to_string())))?;
        let mut consumer_state = trackers.follow(&consumer, scope != Scope::Cluster).await?;

        // Everything that decides what a client holds, other than the two histories.
        let config = &replica.config;
        let seal = digest::short([
            consumer.name.as_str(),
            &source.workspace.name,
            &config.name,
            &config.group,
            &config.resource,
            config.label_selector.as_deref().unwrap_or_default(),
            if config.keep_bookkeeping { "keep" } else { "drop" },
            if source.served.namespaced { "namespaced" } else { "cluster" },
        ]);
        let resource_type = TypeMeta {
            api_version: api_version(&resource.group, &resource.version),
            kind: version.kind().to_owned(),
        };
        Ok(Self {
            view: View { seal, scope, namespaces: consumer_state.current()? },
            presenter: Presenter {
                cluster: consumer.name.clone(),
                replica: config.name.clone(),
                keep_bookkeeping: config.keep_bookkeeping,
                omit_row_objects: options.include_object == IncludeObject::None,
            },
            events: EventWriter::new(options.format, resource_type),
            source: source.workspace,
            replica,
            consumer,
            resource,
            options,
            consumer_state,
            source_state,
        })
    }

    pub async fn get(mut self) -> Result<Response, Status> {
        let Resource { group, resource, name, namespace, subresource, .. } = &self.resource;
        let name = name.as_deref().unwrap_or_default();
        // Missing, hidden and unselected objects all get this very answer.
        let not_found = Status::object_not_found(group, resource, name);
        if !self.view.shows(namespace.as_deref()) {
            return Err(not_found);
        }
        let subresource = if subresource.is_some() { "/status" } else { "" };
        let target = format!(
            "{}/{}{subresource}{}",
            self.collection(namespace.as_deref()),
            escape(name),
            self.query()
        );
        let raw = async { self.fetch(&target, Verb::Get).await?.collect().await }.await;
        match raw.and_then(|raw| self.present(&raw)) {
            Ok(Some(object)) => Ok(json_response(body::full(object))),
            Ok(None) => Err(not_found),
            Err(error) if error.code() == Some(404) => Err(not_found),
            Err(error) => Err(self.status(error)),
        }
    }

    fn present(&mut self, raw: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let item = Item::parse(self.events.unwrap(raw)?, self.events.is_table())?;
        let (namespace, labels) = (item.namespace()?, item.labels()?);
        let selected = self
            .replica
            .selector
            .as_ref()
            .is_none_or(|selector| selector.matches(|key| labels[key].as_str()));
        if !selected || !self.view.shows(namespace.as_deref()) {
            return Ok(None);
        }
        let cursor = self.view.object_cursor(item.revision()?, namespace.as_deref());
        let (mut edited, mut out) = (Vec::new(), Vec::new());
        self.presenter.write(&item, cursor, Edit::default(), &mut edited)?;
        self.events.wrap(&edited, &cursor.to_string(), &mut out);
        out.push(b'\n');
        Ok(Some(out))
    }

    pub async fn list(mut self) -> Result<Response, Status> {
        let (view, exact) = match &self.options.start {
            Start::At(version) => {
                let (view, cursor) = self.recall(&version.clone()).await?;
                (view, Some(cursor.source))
            }
            _ => (self.view.clone(), None),
        };
        let reader = self.list_source(self.resource.namespace.as_deref(), exact).await;
        let mut reader = reader.map_err(|error| self.status(error))?;
        let mut filter = ListFilter::new(self.presenter.clone(), view, exact);
        Ok(json_response(body::streamed(async move |writer| {
            while let Some(parts) = reader.next().await? {
                writer.send(filter.push(parts)?).await?;
            }
            // A source that was deleted meanwhile lists as empty.
            self.source_state.current()?;
            writer.send(filter.finish()?).await?;
            Ok::<_, BoxError>(())
        })))
    }

    /// The view of a client that holds `resource_version`, or a 410 if it cannot be proved.
    pub async fn recall(&mut self, resource_version: &str) -> Result<(View, Cursor), Status> {
        let expired = |why: &str| {
            Status::expired(format!("cannot resume from this resourceVersion: {why}; list again"))
        };
        let cursor = Cursor::parse(resource_version).ok_or_else(|| expired("vwproxy did not issue it"))?;
        if cursor.interim {
            return Err(expired("it is from the middle of a batch of events"));
        }
        // Another instance may have seen more of the consumer than this one has.
        if cursor.namespaces > self.view.namespaces.revision {
            self.view.namespaces = self.consumer_state.refresh().await?;
        }
        if cursor.namespaces > self.view.namespaces.revision {
            return Err(expired("it is ahead of this workspace"));
        }
        if self.view.issued(cursor) {
            return Ok((self.view.clone(), cursor));
        }
        let then =
            if cursor.namespaces == 0 { None } else { self.consumer_state.at(cursor.namespaces).await? };
        let view = then.map(|namespaces| self.view.with(namespaces)).filter(|view| view.issued(cursor));
        Ok((
            view.ok_or_else(|| expired("the namespaces or the replica's config have changed since"))?,
            cursor,
        ))
    }

    /// Unpaged: a continue token would name hidden objects, and the body streams anyway.
    pub async fn list_source(
        &self,
        namespace: Option<&str>,
        exact: Option<u64>,
    ) -> Result<Reader<ListSplitter>, Error> {
        let mut query = self.selected();
        if let Some(revision) = exact {
            query = query.with("resourceVersion", revision).with("resourceVersionMatch", "Exact");
        }
        Ok(Reader::new(self.fetch(&format!("{}{query}", self.collection(namespace)), Verb::List).await?))
    }

    pub async fn watch_source(&self, from: u64, seconds: u64) -> Result<Reader<WatchSplitter>, Error> {
        let query = self.selected().with("watch", true).with("allowWatchBookmarks", true);
        let query = query.with("resourceVersion", from).with("timeoutSeconds", seconds);
        let target = format!("{}{query}", self.collection(self.resource.namespace.as_deref()));
        Ok(Reader::new(self.fetch(&target, Verb::Watch).await?))
    }

    /// The source's current revision. Asking also moves an idle type's bookmarks up to it.
    pub fn source_revision(&self) -> impl Future<Output = Result<u64, Error>> + use<> {
        // Within the request's namespace, since the proxy's rights may end there.
        let target = format!("{}?limit=1", self.collection(self.resource.namespace.as_deref()));
        let client = self.source.backend.own.clone();
        async move {
            let accept = Format::Metadata { version: "v1" }.accept(Verb::List);
            let mut reader = Reader::<ListSplitter>::new(client.get(&target, accept).await?);
            let mut revision = None;
            while let Some(parts) = reader.next().await? {
                for part in parts {
                    if let ListPart::Field(key, raw) = part
                        && key == "metadata"
                    {
                        revision = Some(ListMeta::parse(&raw)?.revision);
                    }
                }
            }
            Ok(revision.ok_or(crate::rewrite::Malformed::Field("a list's metadata"))?)
        }
    }

    /// What the caller is told of a failure at the source. A refusal of the proxy is not the caller's 403.
    pub fn status(&self, error: Error) -> Status {
        match error {
            Error::Refused { code, message } if matches!(code.as_u16(), 400 | 406 | 422) => {
                Status::new(code, message)
            }
            Error::Refused { code: StatusCode::GONE, .. } => {
                Status::expired("the resourceVersion is too old for the replica's source; list again")
            }
            Error::Refused { code: StatusCode::NOT_FOUND, .. } => no_such_resource(),
            Error::Malformed(_) => Status::new(
                StatusCode::BAD_GATEWAY,
                format!("replica {:?}: {error}", self.replica.config.name),
            ),
            _ => {
                warn_once(&format!(
                    "replica {:?}: cannot read its source: {error}",
                    self.replica.config.name
                ));
                // The source's own words may name objects that the caller cannot see.
                let cause = match error.code() {
                    Some(401 | 403) => {
                        format!("vwproxy needs get, list and watch on {} there", self.replica.resource())
                    }
                    Some(code) => format!("it answered {code}; vwproxy's log has the details"),
                    None => error.to_string(),
                };
                self.replica.status(&SourceError::Unavailable(cause))
            }
        }
    }

    /// With the proxy's identity and none of the caller's headers.
    async fn fetch(&self, target: &str, verb: Verb) -> Result<Chunks, Error> {
        self.source.backend.own.get(target, self.options.format.accept(verb)).await
    }

    fn collection(&self, namespace: Option<&str>) -> String {
        let Resource { group, version, resource, .. } = &self.resource;
        let namespace = namespace.map(|name| format!("/namespaces/{}", escape(name))).unwrap_or_default();
        self.source.url(&format!("{}{namespace}/{}", group_version_path(group, version), escape(resource)))
    }

    fn query(&self) -> Query {
        match self.options.include_object {
            IncludeObject::Object => Query::default().with("includeObject", "Object"),
            _ => Query::default(),
        }
    }

    /// The replica's selector is complete and comes first, so what follows can only narrow it.
    fn selected(&self) -> Query {
        let own = self.replica.selector.as_ref().map(|selector| selector.as_str());
        let labels: Vec<&str> = own.into_iter().chain(self.options.label_selector.as_deref()).collect();
        let mut query = self.query();
        if !labels.is_empty() {
            query = query.with("labelSelector", labels.join(","));
        }
        match &self.options.field_selector {
            Some(fields) => query.with("fieldSelector", fields),
            None => query,
        }
    }
}

fn no_such_resource() -> Status {
    Status::new(StatusCode::NOT_FOUND, "the server could not find the requested resource")
}
