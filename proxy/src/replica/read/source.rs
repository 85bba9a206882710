//! What a read asks of its source, and what its caller is told when the source fails.

use http::StatusCode;

use super::{Read, Rerouted};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        body, json_response,
        query::{Query, selected_name},
    },
    log::warn_once,
    replica::{
        merge::NamespaceView,
        options::{IncludeObject, InvalidOptions},
        present::Versions,
        source::{ListParams, SmallLists, SourceError, SourceObject, Topic},
    },
    rewrite::{ListSplitter, WatchSplitter},
    upstream::{Chunks, Error, Reader},
};

impl Read {
    /// The caller's request. The replica's label selector is complete and comes first, so the caller's can only narrow it.
    pub fn params(&self) -> ListParams<'_> {
        let labels = match (self.selector().map(|it| it.as_str()), self.options.label_selector.as_deref()) {
            (Some(own), Some(asked)) => Some([own, asked].join(",")),
            (own, asked) => own.or(asked).map(str::to_owned),
        };
        ListParams {
            resource: &self.resource,
            namespace: self.resource.namespace.as_deref(),
            label_selector: labels,
            field_selector: self.options.field_selector.as_deref(),
            format: self.options.format,
            include_object: self.options.include_object == IncludeObject::Object,
            options: Query::default(),
        }
    }

    /// Lists the present state, or that at the `exact` revision. `view` is the filter that will be applied.
    pub async fn list_source(
        &self,
        view: &NamespaceView,
        exact: Option<u64>,
    ) -> Result<Reader<ListSplitter>, Error> {
        let mut params = exact.into_iter().fold(self.params(), ListParams::at);
        if self.versions == Versions::Untouched {
            params.options = params.options.and(&self.options.versions);
        }
        self.send_list(view, params).await
    }

    pub(super) async fn send_list(
        &self,
        view: &NamespaceView,
        mut params: ListParams<'_>,
    ) -> Result<Reader<ListSplitter>, Error> {
        if params.namespace.is_some() && !view.shows(params.namespace) {
            params = params.without_objects();
        }
        let shared = self.rerouted.as_ref().map(|rerouted| &*rerouted.source.reads);
        let request = || self.list_within_limit(&params);
        self.origin.share(shared, &params.target(), params.format, request).await.map(Reader::new)
    }

    /// Lists `namespace` at exactly `revision`, sharing the result with other watches if it is small.
    pub async fn list_shared(
        &self,
        lists: &SmallLists,
        namespace: Option<&str>,
        revision: u64,
    ) -> Result<Reader<ListSplitter>, Error> {
        let params = ListParams { namespace, ..self.params() }.at(revision);
        lists.get_or_list(&self.origin, &params, || self.list_within_limit(&params)).await.map(Reader::new)
    }

    /// What to watch for this read. Namespace and name are left to `asks_for` so that more callers
    /// share the watch, except where the rights of the proxy or the caller may be limited to them.
    pub fn topic(&self) -> Topic {
        let mut params = self.params();
        if let Some(Rerouted { replica, .. }) = &self.rerouted {
            params.namespace.take_if(|_| replica.reads.namespaces.is_none());
            params.field_selector.take_if(|_| self.only_name().is_some());
        }
        // Metadata is cut from the whole objects that the copy's watch brings anyway.
        if self.copy().is_some() && !params.format.is_table() {
            params.format = Format::Object;
        }
        let edits = self.edits(params.format);
        Topic::new(self.origin.clone(), params, edits)
    }

    pub fn asks_for(&self, object: &SourceObject) -> bool {
        let namespaces = self.resource.namespace.as_deref().zip(object.namespace());
        namespaces.is_none_or(|(asked, own)| asked == own)
            && self.only_name().is_none_or(|name| name == object.name())
    }

    /// Watches all objects whatever their labels, since a source without history sends no event when
    /// an object stops matching a selector.
    pub async fn watch_everything(&self) -> Result<Reader<WatchSplitter>, Error> {
        self.origin.watch(ListParams { label_selector: None, ..self.params() }).await
    }

    /// Watches from the resourceVersion that the client gave, which is one of the source's own.
    pub async fn watch_as_asked(&self) -> Result<Reader<WatchSplitter>, Error> {
        let mut params = ListParams { options: self.options.versions.clone(), ..self.params() };
        if let Some(timeout) = self.options.timeout {
            params = params.with("timeoutSeconds", timeout.as_secs());
        }
        self.origin.watch(params.with("allowWatchBookmarks", self.options.bookmarks)).await
    }

    pub fn source_revision(&self) -> impl Future<Output = Result<u64, Error>> + use<> {
        let mut params = self.params();
        // A caller's rights may be limited to one name, which only the field selector gives.
        params.field_selector.take_if(|_| self.rerouted.is_some());
        self.origin.revision(&params)
    }

    /// Refuses invalid options with the source's own message, which differs between releases.
    pub async fn refuse(&self, InvalidOptions { status, query }: InvalidOptions) -> Response {
        let Some((code, refusal)) = self.origin.refusal(&self.params(), query).await else {
            return status.into_response();
        };
        let mut response = json_response(body::full(refusal));
        *response.status_mut() = code;
        response
    }

    /// Turns a failure at the source into the caller's error. A 403 for the proxy must not look like one for the caller.
    pub fn status(&self, error: Error) -> Status {
        let (replica, source) = match (error.code(), &self.rerouted) {
            (Some(400 | 406 | 422), _) => return error.into(),
            (Some(410), _) => {
                return Status::expired(
                    "the resourceVersion is too old for the replica's source; list again",
                );
            }
            (Some(404), _) => return Status::no_such_resource(),
            (Some(503), None) => return Status::unavailable(Status::from(error).message),
            (_, None) => return error.into(),
            (_, Some(Rerouted { replica, source, .. })) => (replica, source),
        };
        let name = &replica.spec.name;
        // The source's own message is left out, since it may name objects that the caller cannot see.
        let cause = match error.code() {
            Some(429) => {
                let message =
                    format!("replica {name:?}: its source is busy, or limits.sourceLists is reached");
                return Status::too_many(message).not_before(error.retry_after());
            }
            None if matches!(error, Error::Malformed(_)) => {
                return Status::new(StatusCode::BAD_GATEWAY, format!("replica {name:?}: {error}"));
            }
            Some(401 | 403) => {
                let needed =
                    if source.endpoints.is_some() { "apiexports/content".into() } else { replica.resource() };
                match &replica.spec.share {
                    Some(share) => format!("{} needs list and watch on {needed} there", share.user()),
                    None => format!("vwproxy needs get, list and watch on {needed} there"),
                }
            }
            Some(code) => format!("it answered {code}"),
            None => error.to_string(),
        };
        warn_once(&format!("replica {name:?}: cannot read its source: {error}"));
        SourceError::Unavailable(cause).to_status(replica).not_before(error.retry_after())
    }

    async fn list_within_limit(&self, params: &ListParams<'_>) -> Result<Chunks, Error> {
        match &self.rerouted {
            Some(rerouted) => rerouted.source.lists.run(&self.consumer.name, self.origin.list(params)).await,
            None => self.origin.list(params).await,
        }
    }

    /// The name that the field selector requires, if it requires nothing else.
    fn only_name(&self) -> Option<&str> {
        selected_name(self.options.field_selector.as_deref().filter(|fields| !fields.contains(','))?)
    }
}
