//! The server, URL and identity with which one consumer's read is made.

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

use crate::{
    api::query::Query,
    auth::Caller,
    rewrite::Malformed,
    sync::lock,
    upstream::{Chunks, Client, Error},
    workspace::{Backend, Workspace},
};

/// A label selector that keeps a probe's answer empty, also where a limit would be ignored.
const NOTHING: &str = "vwproxy/probe";
const ADVANCE_INTERVAL: Duration = Duration::from_secs(55);

#[derive(Clone)]
pub struct Origin {
    pub(super) backend: Arc<Backend>,
    /// What comes before `/api` or `/apis`.
    pub(super) prefix: String,
    /// Unset, the proxy reads as itself.
    pub(super) caller: Option<Caller>,
    pub history: Arc<History>,
    /// `Audit-ID` and `traceparent` of the request that the reads are for.
    pub trace: HeaderMap,
}

/// What all reads of one source know of its revisions.
#[derive(Default)]
pub struct History {
    degraded: AtomicBool,
    /// By server and version, since each has a watch cache of its own.
    advanced_at: Mutex<HashMap<(String, String), Instant>>,
}

impl Origin {
    pub fn workspace(workspace: &Workspace, caller: Option<Caller>, history: Arc<History>) -> Self {
        Self {
            backend: workspace.backend.clone(),
            prefix: workspace.url(""),
            caller,
            history,
            trace: HeaderMap::new(),
        }
    }

    pub async fn get(&self, path: &str, accept: HeaderValue) -> Result<Chunks, Error> {
        let (client, identity) = self.identity();
        client.get_as(identity, &[&self.prefix, path].concat(), accept).await
    }

    /// The whole URL of `path`, if its answer is the same whoever the caller is.
    pub fn shared_url(&self, path: &str) -> Option<String> {
        self.caller.is_none().then(|| format!("{}{}{path}", self.backend.own.server(), self.prefix))
    }

    /// The body of the 400 or 422 with which the source refuses `query`, if it does.
    pub async fn refusal(
        &self,
        collection: &str,
        query: Query,
        accept: HeaderValue,
    ) -> Option<(StatusCode, Bytes)> {
        let (client, identity) = self.identity();
        let target = format!("{}{collection}{}", self.prefix, query.with("labelSelector", NOTHING));
        let (code, body) = client.try_get(identity, &target, accept).await.ok()?;
        if !matches!(code.as_u16(), 400 | 422) {
            return None;
        }
        Some((code, body.collect().await.ok()?))
    }

    /// Whether `collection` can be listed at a past revision. kcp 0.29 to 0.31 replicate from
    /// memory: they answer with the present, and lose deletions when a watch is resumed.
    pub(super) async fn keeps_history(
        &self,
        collection: &str,
        field_selector: Option<&str>,
    ) -> Result<bool, Error> {
        let mut query = Query::default().with("labelSelector", NOTHING);
        query = query.with("resourceVersion", 1).with("resourceVersionMatch", "Exact");
        if let Some(fields) = field_selector {
            query = query.with("fieldSelector", fields);
        }
        let (client, identity) = self.identity();
        let keeps =
            match client.get_json_as::<Value>(identity, &format!("{}{collection}{query}", self.prefix)).await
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

    fn identity(&self) -> (&Client, HeaderMap) {
        let mut headers = self.trace.clone();
        let Some(caller) = &self.caller else {
            return (&self.backend.own, headers);
        };
        headers.extend(caller.headers.clone());
        (self.backend.client_for(&headers), headers)
    }
}

impl History {
    /// Whether the source was last seen not to honour Exact lists.
    pub fn is_degraded(&self) -> bool {
        self.degraded.load(Ordering::Relaxed)
    }

    pub fn set_degraded(&self, degraded: bool) {
        self.degraded.store(degraded, Ordering::Relaxed);
    }
}
