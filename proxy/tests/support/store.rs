//! An API server's storage in memory: gets, lists and watches, with history and compaction.
//! The model test and the scripted upstream both use it.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use futures_util::{StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

pub enum Reply {
    Json(u16, Value),
    Events(BoxStream<'static, String>),
}

#[derive(Clone)]
pub struct Store {
    state: Arc<Mutex<State>>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
pub struct State {
    pub revision: u64,
    /// Exact lists before this revision have expired.
    pub compacted: u64,
    /// Watches from before this revision have expired.
    pub watchable: u64,
    /// The delay before a watch delivers an event.
    pub lag: Duration,
    /// Behaves like the replication virtual workspace of kcp 0.29 to 0.31.
    pub has_no_history: bool,
    /// What continue tokens have before a key. A real server's have nothing.
    pub token_prefix: &'static str,
    log: Vec<Change>,
    /// Each type's bookmark revision. As on kcp 0.32, only that type's writes and lists advance it.
    bookmarks: HashMap<String, u64>,
    outages: u64,
}

/// Resource, cluster, namespace and name.
type Key = [String; 4];

struct Change {
    revision: u64,
    key: Key,
    before: Option<Value>,
    after: Option<Value>,
}

struct Request {
    /// The objects that the request selects. An empty part matches everything.
    key: Key,
    query: HashMap<String, String>,
}

impl Store {
    pub fn starting_at(revision: u64) -> Self {
        Self {
            state: Arc::new(Mutex::new(State { revision, ..State::default() })),
            changed: watch::Sender::default(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Writes the object at `namespace/name` or `/name`. `None` deletes it.
    pub fn write(&self, cluster: &str, resource: &str, at: &str, mut after: Option<Value>) {
        let (namespace, name) = at.split_once('/').unwrap();
        let key = [resource, cluster, namespace, name].map(str::to_owned);
        let mut state = self.state();
        state.revision += 1;
        let revision = state.revision;
        if let Some(object) = &mut after {
            let metadata = &mut object["metadata"];
            (metadata["name"], metadata["namespace"]) = (name.into(), namespace.into());
            metadata["annotations"]["kcp.io/cluster"] = cluster.into();
            metadata["resourceVersion"] = revision.to_string().into();
        }
        let before =
            state.log.iter().rev().find(|change| change.key == key).and_then(|change| change.after.clone());
        state.bookmarks.insert(resource.to_owned(), revision);
        state.log.push(Change { revision, key, before, after });
        self.changed.send_replace(());
    }

    /// Advances the revision, as writes to other types would, and compacts up to it. Watches can still resume.
    pub fn compact(&self) {
        let mut state = self.state();
        state.revision += 10;
        state.compacted = state.revision;
    }

    pub fn end_watches(&self) {
        self.state().outages += 1;
        self.changed.send_replace(());
    }

    /// Responds to a get, list or watch. `target` is a path that starts at `/api` or `/apis`, with its query.
    pub fn respond(&self, cluster: &str, target: &str) -> Reply {
        let request = Request::parse(cluster, target);
        let mut state = self.state();
        let now = state.objects(&request, state.revision);
        if !request.key[3].is_empty() {
            return match (now.into_iter().next(), state.has_no_history) {
                (Some(object), _) => Reply::Json(200, object),
                (None, false) => {
                    failure(404, &format!("{}.example.io {:?} not found", request.key[0], request.key[3]))
                }
                (None, true) => failure(500, "failed to get CachedObject for resource: not found"),
            };
        }
        if request.query.contains_key("watch") {
            return Reply::Events(self.watch(request, now, &state));
        }
        if state.has_no_history {
            let largest = now.iter().map(version).max().unwrap_or("0").to_owned();
            return list(now.into_iter().rev().collect(), json!({"resourceVersion": largest}));
        }
        let token = request.query.get("continue").map(|token| {
            serde_json::from_slice::<Value>(&URL_SAFE_NO_PAD.decode(token).unwrap_or_default())
                .unwrap_or_default()
        });
        let exact = match &token {
            Some(token) => Some(token["rv"].to_string()),
            None => {
                request.query.get("resourceVersionMatch").and(request.query.get("resourceVersion")).cloned()
            }
        };
        let start = token.as_ref().and_then(|token| token["start"].as_str()).unwrap_or_default();
        match exact.map(|exact| exact.parse()) {
            None => {
                let revision = state.revision;
                state.bookmarks.insert(request.key[0].clone(), revision);
                state.page(&request, now, revision, start)
            }
            Some(Err(_)) => failure(400, "invalid resource version"),
            Some(Ok(exact)) if exact < state.compacted => failure(410, "compacted"),
            Some(Ok(exact)) if exact > state.revision => failure(504, "too large resource version"),
            Some(Ok(exact)) => state.page(&request, state.objects(&request, exact), exact, start),
        }
    }

    fn watch(&self, request: Request, now: Vec<Value>, state: &State) -> BoxStream<'static, String> {
        let from = request.query.get("resourceVersion").cloned().unwrap_or_default();
        let (mut position, mut due) = (state.revision, VecDeque::new());
        if state.has_no_history || from.is_empty() {
            due.extend(
                now.iter().filter(|object| version(object) > &*from).map(|object| event("ADDED", object)),
            );
        } else if let Some(from) = from.parse().ok().filter(|from| *from >= state.watchable) {
            position = from;
        } else {
            let expired = event("ERROR", &json!({"kind": "Status", "code": 410, "message": "too old"}));
            return futures_util::stream::iter([expired]).boxed();
        }
        let seconds = request.query.get("timeoutSeconds").map_or(1800, |seconds| seconds.parse().unwrap());
        let end = Instant::now() + Duration::from_secs(seconds);
        let next_bookmark = Watch::bookmark_after(Instant::now(), end);
        let (store, changed, outages) = (self.clone(), self.changed.subscribe(), state.outages);
        let watch = Watch { store, changed, outages, request, position, due, next_bookmark, end };
        futures_util::stream::unfold(watch, async |mut watch| Some((watch.next().await?, watch))).boxed()
    }
}

impl State {
    fn page(&self, request: &Request, mut objects: Vec<Value>, revision: u64, start: &str) -> Reply {
        let key = |object: &Value| {
            let [namespace, name] = ["namespace", "name"].map(|it| object["metadata"][it].as_str().unwrap());
            let has_namespace = request.key[2].is_empty() && !namespace.is_empty();
            [
                self.token_prefix,
                if has_namespace { namespace } else { "" },
                if has_namespace { "/" } else { "" },
                name,
            ]
            .concat()
        };
        let limit = request.query.get("limit").and_then(|limit| limit.parse().ok());
        let mut metadata = json!({"resourceVersion": revision.to_string()});
        if limit.is_some() {
            objects.retain(|object| *key(object) >= *start);
            objects.sort_by_cached_key(key);
        }
        if let Some(next) = limit.and_then(|limit: usize| objects.drain(limit.min(objects.len())..).next()) {
            let token = json!({"v": "meta.k8s.io/v1", "rv": revision, "start": key(&next)});
            metadata["continue"] = URL_SAFE_NO_PAD.encode(token.to_string()).into();
        }
        list(objects, metadata)
    }

    fn objects(&self, request: &Request, revision: u64) -> Vec<Value> {
        let changes =
            self.log.iter().filter(|change| change.revision <= revision && request.covers(&change.key));
        let latest: BTreeMap<&Key, &Option<Value>> =
            changes.map(|change| (&change.key, &change.after)).collect();
        latest.into_values().flatten().filter(|object| request.selects(object)).cloned().collect()
    }
}

struct Watch {
    store: Store,
    changed: watch::Receiver<()>,
    outages: u64,
    request: Request,
    position: u64,
    due: VecDeque<String>,
    next_bookmark: Instant,
    end: Instant,
}

impl Watch {
    /// When the next bookmark is due: each minute, and two seconds before the watch's timeout.
    fn bookmark_after(now: Instant, end: Instant) -> Instant {
        let (regular, last) = (now + Duration::from_secs(60), end - Duration::from_secs(2));
        if now < last { regular.min(last) } else { regular }
    }

    async fn next(&mut self) -> Option<String> {
        loop {
            if !self.due.is_empty() {
                let lag = self.store.state().lag;
                if lag.is_zero() {
                    return self.due.pop_front();
                }
                let ended = self.changed.wait_for(|()| self.store.state().outages != self.outages);
                return timeout(lag, ended).await.is_err().then(|| self.due.pop_front())?;
            }
            self.changed.mark_unchanged();
            self.collect()?;
            if self.due.is_empty() {
                tokio::select! {
                    biased;
                    () = sleep_until(self.end) => return None,
                    _ = self.changed.changed() => {}
                    () = sleep_until(self.next_bookmark) => {}
                }
            }
        }
    }

    /// Queues the events for new changes. `None` once `end_watches` has ended the watch.
    fn collect(&mut self) -> Option<()> {
        let state = self.store.state();
        for change in state
            .log
            .iter()
            .filter(|change| change.revision > self.position && self.request.covers(&change.key))
        {
            let [before, after] = [&change.before, &change.after]
                .map(|object| object.as_ref().filter(|object| self.request.selects(object)));
            self.due.extend(match (before, after) {
                (_, Some(after)) if state.has_no_history && change.before.is_some() => {
                    Some(event("MODIFIED", after))
                }
                (None, Some(after)) => Some(event("ADDED", after)),
                (Some(_), Some(after)) => Some(event("MODIFIED", after)),
                (Some(before), None) if state.has_no_history => {
                    change.after.is_none().then(|| event("DELETED", before))
                }
                (Some(before), None) => {
                    let mut last = before.clone();
                    last["metadata"]["resourceVersion"] = change.revision.to_string().into();
                    Some(event("DELETED", &last))
                }
                (None, None) => None,
            });
        }
        self.position = self.position.max(state.bookmarks.get(&self.request.key[0]).copied().unwrap_or(0));
        if Instant::now() >= self.next_bookmark {
            self.next_bookmark = Self::bookmark_after(Instant::now(), self.end);
            if !state.has_no_history
                && self.request.query.get("allowWatchBookmarks").is_some_and(|allow| allow == "true")
            {
                self.due.push_back(event(
                    "BOOKMARK",
                    &json!({"metadata": {"resourceVersion": self.position.to_string()}}),
                ));
            }
        }
        (state.outages == self.outages).then_some(())
    }
}

impl Request {
    fn parse(cluster: &str, target: &str) -> Self {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let segments: Vec<&str> =
            path.split('/').skip(if path.starts_with("/api/") { 3 } else { 4 }).collect();
        let (namespace, rest) = match segments[..] {
            ["namespaces", namespace, _, ..] => (namespace, &segments[2..]),
            _ => ("", &segments[..]),
        };
        let decode =
            |text: &str| percent_encoding::percent_decode_str(text).decode_utf8().unwrap().into_owned();
        let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        Self {
            key: [rest[0], cluster.trim_matches('*'), namespace, rest.get(1).unwrap_or(&"")]
                .map(str::to_owned),
            query: pairs.map(|(key, value)| (key.to_owned(), decode(value))).collect(),
        }
    }

    fn covers(&self, key: &Key) -> bool {
        self.key.iter().zip(key).all(|(wanted, part)| wanted.is_empty() || wanted == part)
    }

    /// Supports only the labels `key`, `!key` and `key=value`, and the field `metadata.name=value`.
    fn selects(&self, object: &Value) -> bool {
        let labels = &object["metadata"]["labels"];
        let has_label = |term: &str| match (term.split_once('='), term.strip_prefix('!')) {
            (Some((key, value)), _) => labels[key] == value,
            (None, Some(key)) => labels[key].is_null(),
            (None, None) => !labels[term].is_null(),
        };
        let name = self.query.get("fieldSelector").and_then(|fields| fields.strip_prefix("metadata.name="));
        self.query.get("labelSelector").into_iter().flat_map(|selector| selector.split(',')).all(has_label)
            && name.is_none_or(|name| object["metadata"]["name"] == name)
    }
}

fn list(items: Vec<Value>, metadata: Value) -> Reply {
    Reply::Json(200, json!({"items": items, "kind": "List", "metadata": metadata}))
}

fn version(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap()
}

fn event(kind: &str, object: &Value) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}

fn failure(code: u16, message: &str) -> Reply {
    Reply::Json(code, json!({"kind": "Status", "code": code, "message": message}))
}
