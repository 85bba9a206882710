//! A client that keeps a cache as client-go's reflector does, and checks each event against that cache.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::Ipv4Addr,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    api::{Body, body},
    pipeline::{Peer, Pipeline, handle},
    replica::ViewCursor,
};

/// Each object's spec, its cost, and the replica that shows it, by `namespace/name`.
pub type Objects = BTreeMap<String, (u64, Option<u64>, String)>;
type EverCreated = BTreeSet<&'static str>;

/// The most requests in one `read`. Each step can still cost a list and a watch, if its event is delayed.
/// An informer that needs more is in a loop.
const MAX_REQUESTS: usize = 2 * super::STEPS;

#[derive(Debug, Default)]
pub struct Informer {
    pub namespace: Option<&'static str>,
    pub has_selector: bool,
    watch_list: bool,
    bookmarks: bool,
    /// The `limit` of its lists. 0 asks for no pages.
    page_size: usize,
    /// The objects of the pages so far, and the continue token. They outlast a disconnect.
    pages: Option<(Objects, String)>,
    pub cache: Objects,
    /// The number of relists after a 410, not counting those after a disconnect inside a batch of events or
    /// right after an own object's.
    pub relists: usize,
    version: Option<String>,
    /// The cache that a WatchList is building.
    initial: Option<Objects>,
    watch: Option<Body>,
    received: VecDeque<Value>,
}

impl Informer {
    pub fn random(rng: &mut Rng) -> Self {
        let watch_list = rng.bool();
        Self {
            namespace: (rng.u8(..4) == 0).then_some("a"),
            has_selector: rng.u8(..4) == 0,
            watch_list,
            bookmarks: watch_list || rng.bool(),
            page_size: rng.usize(..3),
            ..Self::default()
        }
    }

    pub fn disconnect(&mut self) {
        (self.watch, self.initial) = (None, None);
        self.received.clear();
    }

    /// Applies up to `events` events, and returns early if none arrives within `idle`.
    pub async fn read(
        &mut self,
        pipeline: &Arc<Pipeline>,
        mut events: usize,
        idle: Duration,
        had: &EverCreated,
    ) {
        let mut requests = 0;
        while events > 0 {
            if let Some(event) = self.received.pop_front() {
                self.apply(&event, had);
                events -= 1;
            } else if let Some(watch) = &mut self.watch {
                match timeout(idle, watch.frame()).await {
                    Ok(Some(Ok(frame))) => {
                        let lines = frame.into_data().unwrap();
                        self.received.extend(
                            serde_json::Deserializer::from_slice(&lines).into_iter().map(Result::unwrap),
                        );
                    }
                    Ok(_ended) => self.disconnect(),
                    Err(_quiet) => return,
                }
            } else {
                requests += 1;
                assert!(requests < MAX_REQUESTS, "the informer is in a loop");
                self.connect(pipeline, had).await;
                // A page counts as an event, so that other steps come between pages.
                events -= usize::from(self.pages.is_some());
            }
        }
    }

    pub async fn list(&mut self, pipeline: &Arc<Pipeline>, had: &EverCreated) {
        self.version = None;
        while self.version.is_none() {
            self.list_page(pipeline, had).await;
        }
    }

    async fn list_page(&mut self, pipeline: &Arc<Pipeline>, had: &EverCreated) {
        let (mut objects, token) = self.pages.take().unwrap_or_default();
        let response = self.get(pipeline, &format!("limit={}&continue={token}", self.page_size)).await;
        let list: Value = serde_json::from_slice(&response.collect().await.unwrap().to_bytes()).unwrap();
        if list["code"] == 410 && !token.is_empty() {
            self.relists += 1;
            return;
        }
        let items = list["items"].as_array().unwrap_or_else(|| panic!("{list}"));
        for item in items {
            assert!(objects.insert(key(item, had), value(item)).is_none(), "twice: {item}");
        }
        match list["metadata"]["continue"].as_str() {
            Some(token) => {
                assert_eq!(items.len(), self.page_size, "a page is not full");
                self.pages = Some((objects, token.to_owned()));
            }
            None => (self.cache, self.version) = (objects, Some(version(&list))),
        }
    }

    async fn connect(&mut self, pipeline: &Arc<Pipeline>, had: &EverCreated) {
        let from = match &self.version {
            Some(version) => format!("resourceVersion={version}"),
            None if self.watch_list => {
                self.initial = Some(Objects::new());
                "sendInitialEvents=true&resourceVersionMatch=NotOlderThan".into()
            }
            None => return self.list_page(pipeline, had).await,
        };
        self.watch = Some(
            self.get(pipeline, &format!("watch=true&allowWatchBookmarks={}&{from}", self.bookmarks)).await,
        );
    }

    async fn get(&self, pipeline: &Arc<Pipeline>, query: &str) -> Body {
        let namespace = self.namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        let selector = if self.has_selector { "&labelSelector=shared%3Dyes" } else { "" };
        let url = format!("/clusters/root:consumer/apis/example.io/v1{namespace}/widgets?{query}{selector}");
        let request = http::Request::get(&url).body(body::empty()).unwrap();
        let peer = Peer::new(Ipv4Addr::LOCALHOST.into(), None);
        let (head, value) = handle(pipeline, request, &peer).await.into_parts();
        let is_expired_page = head.status == 410 && query.starts_with("limit=");
        assert!(
            head.status == 200 || is_expired_page,
            "{url}: {:?}",
            value.collect().await.unwrap().to_bytes()
        );
        value
    }

    fn apply(&mut self, event: &Value, had: &EverCreated) {
        let (kind, object) = (event["type"].as_str().unwrap(), &event["object"]);
        if kind == "ERROR" {
            assert_eq!(object["code"], 410, "{object}");
            let held = self.version.take();
            let is_resumable = |held: String| ViewCursor::parse(&held).is_some_and(|it| !it.cursor.interim);
            self.relists += usize::from(held.is_none_or(is_resumable));
            return self.disconnect();
        }
        let cache = self.initial.as_mut().unwrap_or(&mut self.cache);
        let was_held = match kind {
            "BOOKMARK" => true,
            "DELETED" => cache.remove(&key(object, had)).is_some(),
            _ => cache.insert(key(object, had), value(object)).is_some(),
        };
        assert_eq!(was_held, kind != "ADDED", "{event} does not fit the cache");
        if object["metadata"]["annotations"]["k8s.io/initial-events-end"] == "true" {
            self.cache = self.initial.take().expect("initial events end once");
        }
        if self.initial.is_none() {
            let next = version(object);
            let [before, after] =
                [self.version.as_deref(), Some(&next)].map(|version| version.map(|text| (text.len(), text)));
            // An own object has its bare revision.
            let is_own = |version: Option<(usize, &str)>| version.is_some_and(|(length, _)| length < 20);
            assert!(
                before < after
                    || kind == "BOOKMARK" && before == after
                    || is_own(after) && value(object).2.is_empty(),
                "{event} goes back from {before:?}"
            );
            self.version = Some(next);
        }
    }
}

fn key(object: &Value, had: &EverCreated) -> String {
    let text = |key: &str| object["metadata"][key].as_str().unwrap();
    assert!(had.contains(text("namespace")), "the consumer never had the namespace of {object}");
    format!("{}/{}", text("namespace"), text("name"))
}

fn value(object: &Value) -> (u64, Option<u64>, String) {
    let replica = object["metadata"]["annotations"]["vwproxy/replica"].as_str().unwrap_or_default();
    (object["spec"].as_u64().unwrap_or(u64::MAX), object["cost"].as_u64(), replica.to_owned())
}

fn version(object: &Value) -> String {
    object["metadata"]["resourceVersion"].as_str().unwrap().to_owned()
}
