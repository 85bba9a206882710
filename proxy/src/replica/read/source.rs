//! A read's requests to its source, with URLs built from the parsed values.

use bytes::Bytes;
use http::StatusCode;

use super::{Read, Rerouted};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        body, json_response,
        query::{Query, escape, selected_name},
        request::Verb,
    },
    catalog::SourceError,
    log::warn_once,
    replica::{
        feed::{Change, Topic},
        options::{IncludeObject, InvalidOptions},
        present::Versions,
    },
    rewrite::{ListSplitter, WatchSplitter},
    upstream::{Chunks, Error, Reader},
};

impl Read {
    /// `None` if the source has no such object.
    pub(super) async fn get_source(&self) -> Result<Option<Bytes>, Error> {
        let name = escape(self.resource.name.as_deref().unwrap_or_default());
        let subresource = if self.resource.subresource.is_some() { "/status" } else { "" };
        let mut target = self.collection() + "/";
        target.extend(name.chain([subresource, &self.query().to_string()]));
        match self.origin.get(&target, self.options.format.accept(Verb::Get)).await {
            Ok(body) => body.collect().await.map(Some),
            Err(Error::Refused { code: StatusCode::NOT_FOUND, .. }) => Ok(None),
            // How kcp 0.29 to 0.31 say 404, which would tell a missing object from a hidden one.
            Err(Error::Refused { message, .. }) if message.contains("failed to get CachedObject") => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn list_source(
        &self,
        namespace: Option<&str>,
        exact: Option<u64>,
    ) -> Result<Reader<ListSplitter>, Error> {
        self.fetch_list(&self.list_target(namespace, exact)).await.map(Reader::new)
    }

    /// Unpaged: a continue token would name hidden objects, and the body streams anyway.
    pub fn list_target(&self, namespace: Option<&str>, exact: Option<u64>) -> String {
        let mut query = self.labelled();
        if let Some(revision) = exact {
            query = query.with("resourceVersion", revision).with("resourceVersionMatch", "Exact");
        }
        if self.versions == Versions::Untouched {
            query = query.and(&self.options.versions);
        }
        format!("{}{}", self.resource.collection(namespace), self.with_fields(query))
    }

    pub async fn fetch_list(&self, target: &str) -> Result<Chunks, Error> {
        let list = Box::pin(self.origin.get(target, self.options.format.accept(Verb::List)));
        match &self.rerouted {
            Some(rerouted) => rerouted.replica.lists.in_turn(&self.consumer.name, list).await,
            None => list.await,
        }
    }

    /// What to watch for this read. Namespace and name are left to `asks_for`, so that more callers
    /// share it, unless the rights of the proxy or of the caller may end there.
    pub fn topic(&self) -> Topic {
        let query = self.labelled().with("watch", true).with("allowWatchBookmarks", true);
        let is_whole = self.rerouted.as_ref().is_some_and(|it| it.replica.config.namespaces.is_none());
        Topic {
            origin: self.origin.clone(),
            collection: if is_whole { self.resource.collection(None) } else { self.collection() },
            query: if self.rerouted.is_some() && self.only_name().is_some() {
                query
            } else {
                self.with_fields(query)
            },
            format: self.options.format,
        }
    }

    pub fn asks_for(&self, change: &Change) -> bool {
        let namespaces = self.resource.namespace.as_deref().zip(change.namespace.as_deref());
        namespaces.is_none_or(|(asked, own)| asked == own)
            && self.only_name().is_none_or(|name| *name == *change.name)
    }

    /// The name that the field selector requires, if it requires nothing else.
    fn only_name(&self) -> Option<&str> {
        selected_name(self.options.field_selector.as_deref().filter(|fields| !fields.contains(','))?)
    }

    /// Everything and then its changes, whatever its labels: a source with no history does not
    /// say when an object leaves a selector.
    pub async fn watch_everything(&self) -> Result<Reader<WatchSplitter>, Error> {
        self.watch(self.query().with("watch", true)).await
    }

    /// From where the client asked, in the source's own versions.
    pub async fn watch_as_asked(&self) -> Result<Reader<WatchSplitter>, Error> {
        let mut query =
            self.labelled().with("watch", true).with("allowWatchBookmarks", self.options.bookmarks);
        if let Some(timeout) = self.options.timeout {
            query = query.with("timeoutSeconds", timeout.as_secs());
        }
        self.watch(query.and(&self.options.versions)).await
    }

    /// The source's current revision. Asking also moves an idle type's bookmarks up to it.
    pub fn source_revision(&self) -> impl Future<Output = Result<u64, Error>> + use<> {
        let mut query = Query::default().with("limit", 1);
        // The rights of the proxy may end at the request's namespace, and a caller's at its name.
        if self.rerouted.is_none() {
            query = self.with_fields(query);
        }
        let (origin, target) = (self.origin.clone(), format!("{}{query}", self.collection()));
        async move {
            let accept = Format::Metadata { version: "v1" }.accept(Verb::List);
            Reader::new(origin.get(&target, accept).await?).revision().await
        }
    }

    /// Refuses wrong options as the source would, whose words differ by release.
    pub async fn refuse(&self, InvalidOptions { status, query }: InvalidOptions) -> Response {
        let verb = if self.resource.verb == Verb::Watch { Verb::Watch } else { Verb::List };
        match self.origin.refusal(&self.collection(), query, self.options.format.accept(verb)).await {
            Some((code, refusal)) => {
                let mut response = json_response(body::full(refusal));
                *response.status_mut() = code;
                response
            }
            None => status.into_response(),
        }
    }

    /// What the caller is told of a failure at the source. A refusal of the proxy is not the caller's 403.
    pub fn status(&self, error: Error) -> Status {
        match (error, &self.rerouted) {
            (Error::Refused { code, message }, _) if matches!(code.as_u16(), 400 | 406 | 422) => {
                Status::new(code, message)
            }
            (Error::Refused { code: StatusCode::GONE, .. }, _) => {
                Status::expired("the resourceVersion is too old for the replica's source; list again")
            }
            (Error::Refused { code: StatusCode::NOT_FOUND, .. }, _) => Status::no_such_resource(),
            (Error::Refused { code: StatusCode::SERVICE_UNAVAILABLE, message }, None) => {
                Status::unavailable(message)
            }
            (error, None) => error.into(),
            (Error::Refused { code: StatusCode::TOO_MANY_REQUESTS, .. }, Some(Rerouted { replica, .. })) => {
                let name = &replica.config.name;
                Status::too_many(format!(
                    "replica {name:?}: its source is busy, or limits.sourceLists is reached"
                ))
            }
            (error @ Error::Malformed(_), Some(Rerouted { replica, .. })) => {
                Status::new(StatusCode::BAD_GATEWAY, format!("replica {:?}: {error}", replica.config.name))
            }
            (error, Some(Rerouted { replica, source, .. })) => {
                warn_once(&format!("replica {:?}: cannot read its source: {error}", replica.config.name));
                let needed =
                    if source.endpoints.is_some() { "apiexports/content".into() } else { replica.resource() };
                // The source's own words may name objects that the caller cannot see.
                let cause = match error.code() {
                    Some(401 | 403) => format!("vwproxy needs get, list and watch on {needed} there"),
                    Some(code) => format!("it answered {code}"),
                    None => error.to_string(),
                };
                replica.status(&SourceError::Unavailable(cause))
            }
        }
    }

    async fn watch(&self, query: Query) -> Result<Reader<WatchSplitter>, Error> {
        let target = format!("{}{}", self.collection(), self.with_fields(query));
        self.origin.get(&target, self.options.format.accept(Verb::Watch)).await.map(Reader::new)
    }

    fn collection(&self) -> String {
        self.resource.collection(self.resource.namespace.as_deref())
    }

    fn query(&self) -> Query {
        match self.options.include_object {
            IncludeObject::Object => Query::default().with("includeObject", "Object"),
            _ => Query::default(),
        }
    }

    /// The replica's selector is complete and comes first, so what follows can only narrow it.
    fn labelled(&self) -> Query {
        let own = self.selector().map(|selector| selector.as_str());
        let labels: Vec<&str> = own.into_iter().chain(self.options.label_selector.as_deref()).collect();
        if labels.is_empty() { self.query() } else { self.query().with("labelSelector", labels.join(",")) }
    }

    fn with_fields(&self, query: Query) -> Query {
        match &self.options.field_selector {
            Some(fields) => query.with("fieldSelector", fields),
            None => query,
        }
    }
}
