//! Gets, lists and watches on a source's server. All URLs for a source are built here, from parsed values.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::Value;
use tokio::time::Instant;

use super::{SharedReads, warnings::Warnings};
use crate::{
    api::{
        accept::Format,
        labels::Selector,
        query::{Query, escape},
        request::{Resource, Verb},
        trace::Trace,
    },
    auth::{IMPERSONATE_USER, Identity},
    replica::page::server_token,
    rewrite::{Malformed, WatchSplitter},
    sync::lock,
    upstream::{Chunks, Client, Error, Reader},
    workspace::{Backend, Workspace},
};

/// A label selector that matches nothing. It keeps a probe's result empty even where `limit` is ignored.
const NOTHING: &str = "vwproxy/probe";
const ADVANCE_INTERVAL: Duration = Duration::from_secs(55);

/// The server, URL prefix and identity with which one consumer's read is made.
#[derive(Clone)]
pub struct Origin {
    pub(super) backend: Arc<Backend>,
    /// The part of the path before `/api` or `/apis`.
    pub(super) prefix: Arc<str>,
    /// With `None`, the proxy reads as itself.
    pub(super) caller: Option<Arc<Identity>>,
    /// The user of a Share, which the proxy impersonates.
    pub(super) user: Option<HeaderValue>,
    pub history: Arc<History>,
    /// The `Audit-ID` and `traceparent` of the caller's request.
    pub trace: Option<Arc<Trace>>,
}

/// Which objects to read, and in which format.
#[derive(Clone)]
pub struct ListParams<'a> {
    pub resource: &'a Resource,
    pub namespace: Option<&'a str>,
    pub label_selector: Option<String>,
    pub field_selector: Option<&'a str>,
    pub format: Format,
    /// Whether each row of a Table has the whole object.
    pub include_object: bool,
    /// Further options, such as `resourceVersion`.
    pub options: Query,
}

/// What all reads of one source have learned about it.
#[derive(Default)]
pub struct History {
    pub warnings: Warnings,
    degraded: AtomicBool,
    /// By server and version, since each has a watch cache of its own.
    advanced_at: Mutex<HashMap<(String, String), Instant>>,
}

impl ListParams<'_> {
    pub fn with(self, key: &str, value: impl std::fmt::Display) -> Self {
        Self { options: self.options.with(key, value), ..self }
    }

    /// Selects the state at exactly `revision`.
    pub fn at(self, revision: u64) -> Self {
        self.with("resourceVersion", revision).with("resourceVersionMatch", "Exact")
    }

    /// Selects the state at `revision` from the object with this key on, by a continue token of the proxy's making.
    /// The format of tokens is no part of the API, so the response counts only if it begins with that object.
    pub fn continuing_at(self, revision: u64, key: &str) -> Self {
        // A server's token is relative to the namespace in the URL.
        let name = key.split_once('/').filter(|_| self.namespace.is_some()).map(|(_, name)| name);
        self.with("continue", server_token(revision, name.unwrap_or(key)))
    }

    /// Selects no object. The response still has the source's revision, its columns, or its refusal.
    pub fn without_objects(self) -> Self {
        let nothing = format!("{NOTHING},!{NOTHING}");
        let label_selector = match self.label_selector {
            // An addition could change the message with which the source refuses it.
            Some(invalid) if invalid.parse::<Selector>().is_err() => invalid,
            Some(selector) => format!("{selector},{nothing}"),
            None => nothing,
        };
        Self { label_selector: Some(label_selector), ..self }
    }

    pub(super) fn collection(&self) -> String {
        self.resource.collection(self.namespace)
    }

    pub(super) fn query(&self) -> Query {
        let with = |query: Query, key, value: Option<&str>| {
            value.into_iter().fold(query, |it, value| it.with(key, value))
        };
        let query = with(Query::default(), "includeObject", self.include_object.then_some("Object"));
        let query = with(query, "labelSelector", self.label_selector.as_deref()).and(&self.options);
        with(query, "fieldSelector", self.field_selector)
    }

    pub fn target(&self) -> String {
        format!("{}{}", self.collection(), self.query())
    }
}

impl Origin {
    pub fn workspace(workspace: &Workspace, caller: Option<Identity>, history: Arc<History>) -> Self {
        Self {
            backend: workspace.backend.clone(),
            prefix: workspace.url("").into(),
            caller: caller.map(Arc::new),
            user: None,
            history,
            trace: None,
        }
    }

    /// Gets the object that `params.resource` names, or `None` if there is none. Selectors are not applied.
    pub async fn get(
        &self,
        params: ListParams<'_>,
        shared: Option<&SharedReads>,
    ) -> Result<Option<Bytes>, Error> {
        let Resource { name, subresource, .. } = params.resource;
        let query = if params.include_object { "?includeObject=Object" } else { "" };
        let mut target = params.collection() + "/";
        let subresource = if subresource.is_some() { "/status" } else { "" };
        target.extend(escape(name.as_deref().unwrap_or_default()).chain([subresource, query]));
        let request = || self.send(&params.resource.version, &target, params.format.accept(Verb::Get));
        match self.share(shared, &target, params.format, request).await {
            Ok(body) => body.collect().await.map(Some),
            Err(Error::Refused { code: StatusCode::NOT_FOUND, .. }) => Ok(None),
            // kcp 0.29 to 0.31 send this in place of a 404. Passing it on would tell missing objects from hidden ones.
            Err(Error::Refused { message, .. }) if message.contains("failed to get CachedObject") => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn list(&self, params: &ListParams<'_>) -> Result<Chunks, Error> {
        Box::pin(self.send(&params.resource.version, &params.target(), params.format.accept(Verb::List)))
            .await
    }

    pub async fn watch(&self, params: ListParams<'_>) -> Result<Reader<WatchSplitter>, Error> {
        let params = params.with("watch", true);
        self.send(&params.resource.version, &params.target(), params.format.accept(Verb::Watch))
            .await
            .map(Reader::new)
    }

    /// The source's current revision. Asking for it also moves an idle type's bookmarks up to it.
    pub fn revision(&self, params: &ListParams<'_>) -> impl Future<Output = Result<u64, Error>> + use<> {
        let params = ListParams { label_selector: None, include_object: false, ..params.clone() };
        let version = params.resource.version.clone();
        let (origin, target) = (self.clone(), params.with("limit", 1).target());
        async move {
            let accept = Format::Metadata { version: "v1" }.accept(Verb::List);
            Reader::new(origin.send(&version, &target, accept).await?).revision().await
        }
    }

    /// The code and body of the 400 or 422 with which the source refuses these options, if it does.
    pub async fn refusal(&self, params: &ListParams<'_>, options: Query) -> Option<(StatusCode, Bytes)> {
        let (client, headers) = self.identity();
        let target =
            format!("{}{}{}", self.prefix, params.collection(), options.with("labelSelector", NOTHING));
        let verb = if params.resource.verb == Verb::Watch { Verb::Watch } else { Verb::List };
        let (code, body) = client.try_get(headers, &target, params.format.accept(verb)).await.ok()?;
        matches!(code.as_u16(), 400 | 422).then_some(())?;
        Some((code, body.collect().await.ok()?))
    }

    /// Whether `collection` can be listed at a past revision. kcp 0.29 to 0.31 replicate from
    /// memory: they return the present state, and lose deletions when a watch is resumed.
    pub async fn keeps_history(&self, collection: &str, field_selector: Option<&str>) -> Result<bool, Error> {
        let query = Query::default().with("labelSelector", NOTHING);
        let query = query.with("resourceVersion", 1).with("resourceVersionMatch", "Exact");
        let query =
            field_selector.into_iter().fold(query, |query, fields| query.with("fieldSelector", fields));
        let (client, headers) = self.identity();
        let keeps = match client
            .get_json_as::<Value>(headers, &format!("{}{collection}{query}", self.prefix))
            .await
        {
            Ok(list) => {
                let version = list["metadata"]["resourceVersion"].as_str();
                version.ok_or(Malformed::Field("a list's resourceVersion"))? == "1"
            }
            Err(error) if error.code() == Some(410) => true,
            Err(error) if error.code() == Some(422) => false,
            Err(error) => return Err(error),
        };
        self.history.set_degraded(!keeps);
        Ok(keeps)
    }

    /// True for about one caller a minute, however many watches are open.
    pub fn should_advance_bookmark(&self, version: &str) -> bool {
        let mut advanced_at = lock(&self.history.advanced_at);
        advanced_at.retain(|_, last| last.elapsed() < ADVANCE_INTERVAL);
        let before = advanced_at.len();
        advanced_at
            .entry((self.backend.own.server().to_owned(), version.to_owned()))
            .or_insert_with(Instant::now);
        advanced_at.len() > before
    }

    /// Makes the request, or lets it share one with identical reads.
    pub async fn share<F: Future<Output = Result<Chunks, Error>>>(
        &self,
        reads: Option<&SharedReads>,
        target: &str,
        format: Format,
        request: impl FnOnce() -> F,
    ) -> Result<Chunks, Error> {
        match reads.and_then(|reads| Some((reads, self.shared_url(target)?))) {
            Some((reads, url)) => reads.read(url, format, request).await,
            None => Box::pin(request()).await,
        }
    }

    /// The user and the whole URL of `target` as a cache key, or `None` if the response depends on the caller.
    pub(super) fn shared_url(&self, target: &str) -> Option<String> {
        let user = self.user.as_ref().map_or(Some(""), |user| user.to_str().ok())?;
        self.caller.is_none().then(|| [user, " ", self.backend.own.server(), &self.prefix, target].concat())
    }

    pub(super) async fn send(
        &self,
        version: &str,
        target: &str,
        accept: HeaderValue,
    ) -> Result<Chunks, Error> {
        let target = [&self.prefix, target].concat();
        let sending = {
            let (client, headers) = self.identity();
            client.get_as(headers, &target, accept)
        };
        let mut chunks = sending.await?;
        self.history.warnings.set(version, &std::mem::take(&mut chunks.warnings));
        Ok(chunks)
    }

    fn identity(&self) -> (&Client, HeaderMap) {
        let mut headers = self.trace.as_deref().map(Trace::headers).unwrap_or_default();
        let Some(caller) = &self.caller else {
            headers.extend(self.user.clone().map(|user| (IMPERSONATE_USER, user)));
            return (&self.backend.own, headers);
        };
        headers.extend(caller.headers());
        (caller.client(&self.backend), headers)
    }
}

impl History {
    /// Whether the source was last seen to ignore `resourceVersionMatch=Exact`.
    pub fn is_degraded(&self) -> bool {
        self.degraded.load(Ordering::Relaxed)
    }

    pub fn set_degraded(&self, degraded: bool) {
        self.degraded.store(degraded, Ordering::Relaxed);
    }
}
