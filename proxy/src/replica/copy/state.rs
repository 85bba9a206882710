//! What a copy's task shares with its readers, and when a read may use the copy.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    objects::Objects,
    variant::Variant,
    writes::{Listed, Scope, Writes},
};
use crate::{
    api::{
        accept::Format,
        query::{Query, name_selector},
        request::Resource,
    },
    replica::{
        Replica,
        source::{ListParams, SourceInfo},
    },
    rewrite::{AgeColumns, Item, ListMeta, ListPart, ListSplitter},
    sync::lock,
    upstream::{Error, Reader},
};

/// How long reads wait for a copy that is loading, has just lost its watch, or lacks a write.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// From the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Current,
    #[default]
    Loading,
    /// The watch is down, and the objects are still served.
    Stale,
    TooLarge,
    /// There is no copy for another reason, such as a refusal by the source.
    Unavailable,
}

#[derive(Default)]
pub struct Summary {
    pub phase: Phase,
    pub message: Option<String>,
    pub objects: usize,
    pub bytes: usize,
    /// How long the copy has been stale.
    pub age: Duration,
}

pub struct Shared {
    pub replica: Arc<Replica>,
    pub variant: Variant<'static>,
    resource: Resource,
    pub state: watch::Sender<State>,
    /// Notified when a read finds the copy stale.
    pub needed: Notify,
    /// Notified when another read of the source has failed, which may mean that the proxy has lost its rights.
    pub suspected: Notify,
    listing_writes: tokio::sync::Mutex<()>,
}

pub struct State {
    pub phase: Phase,
    /// When the phase began.
    pub since: Instant,
    message: Option<String>,
    /// Set in the phases `Current` and `Stale`.
    pub loaded: Option<Arc<Loaded>>,
    pub writes: Writes,
    writes_listed_at: Instant,
}

/// A copy from its first list until it is dropped. A later list replaces the contents.
pub struct Loaded {
    pub source: Arc<SourceInfo>,
    pub contents: Mutex<Contents>,
    pub dropped: CancellationToken,
    /// Notified when the source no longer accepts new watches from the copy's revision.
    pub outdated: Notify,
}

#[derive(Default)]
pub struct Contents {
    pub objects: Objects,
    /// The list's `kind` and `apiVersion`, and a Table's `columnDefinitions`, as the source wrote them.
    pub fields: Vec<(String, Bytes)>,
    pub ages: AgeColumns,
}

impl Shared {
    pub fn new(replica: Arc<Replica>, variant: Variant<'static>) -> Self {
        let resource = replica.collection(&variant.version);
        let (since, writes) = (Instant::now(), Writes::default());
        let state = State {
            phase: Phase::Loading,
            since,
            message: None,
            loaded: None,
            writes,
            writes_listed_at: since,
        };
        let (needed, suspected, listing_writes) = Default::default();
        Self {
            replica,
            variant,
            resource,
            state: watch::Sender::new(state),
            needed,
            suspected,
            listing_writes,
        }
    }

    /// What the copy holds.
    pub fn params(&self) -> ListParams<'_> {
        ListParams {
            resource: &self.resource,
            namespace: self.variant.namespace.as_deref(),
            label_selector: self.replica.reads.selector.as_ref().map(|selector| selector.as_str().to_owned()),
            field_selector: None,
            format: self.variant.format,
            include_object: self.variant.include_object,
            options: Query::default(),
        }
    }

    /// Returns the copy if a read may use it, and its age if it is stale.
    pub async fn readable(&self) -> Option<(Arc<Loaded>, Option<Duration>)> {
        let current = {
            let state = self.state.borrow();
            (!state.writes.has_unlisted()).then(|| state.current()).flatten()
        };
        match current {
            Some(loaded) => Some((loaded, None)),
            None => Box::pin(self.wait_until_readable()).await,
        }
    }

    async fn wait_until_readable(&self) -> Option<(Arc<Loaded>, Option<Duration>)> {
        let mut changes = self.state.subscribe();
        let (since, writes) = (changes.borrow().since, changes.borrow().writes.count);
        let has_settled = |state: &State| !matches!(state.phase, Phase::Loading | Phase::Stale);
        drop(timeout_at(since + MAX_WAIT, changes.wait_for(has_settled)).await);
        let (phase, since, loaded) = {
            let state = changes.borrow();
            (state.phase, state.since, state.loaded.clone())
        };
        if phase != Phase::Current {
            self.needed.notify_one();
            return loaded.map(|loaded| (loaded, Some(since.elapsed())));
        }
        timeout(MAX_WAIT, self.list_writes(&*loaded?, writes)).await.ok()?.ok()?;
        let deadline = changes.borrow().writes_listed_at + MAX_WAIT;
        let state =
            timeout_at(deadline, changes.wait_for(|state| state.current().is_some())).await.ok()?.ok()?;
        Some((state.loaded.clone()?, None))
    }

    /// Lists the metadata of what the first `writes` writes may have changed, unless another read has done so.
    async fn list_writes(&self, loaded: &Loaded, writes: u64) -> Result<(), Error> {
        let _listing = self.listing_writes.lock().await;
        let (scope, writes) = {
            let state = self.state.borrow();
            (state.writes.to_list(writes), state.writes.count)
        };
        let Some(scope) = scope else { return Ok(()) };
        let name = scope.name.as_deref().map(name_selector);
        let all = self.params();
        let params = ListParams {
            namespace: scope.namespace.as_deref().or(all.namespace),
            field_selector: name.as_deref(),
            format: Format::Metadata { version: "v1" },
            include_object: false,
            ..all
        };
        let mut list = Reader::<ListSplitter>::new(loaded.source.origin.list(&params).await?);
        let (mut meta, mut newest, mut count) = (None, 0, 0);
        while let Some(parts) = list.next().await? {
            for part in parts {
                match part {
                    ListPart::Item { raw, .. } => {
                        (newest, count) = (Item::parse(&raw, false)?.revision()?.max(newest), count + 1);
                    }
                    ListPart::Field(key, raw) if key == "metadata" => meta = Some(ListMeta::parse(&raw)?),
                    _ => {}
                }
            }
        }
        let listed = Listed { revision: ListMeta::complete_revision(meta)?, scope, newest, count };
        self.state.send_modify(|state| {
            state.writes.cover(writes, listed);
            state.writes_listed_at = Instant::now();
        });
        Ok(())
    }

    /// `workspace` is a name or a path, or `None` if it could be any.
    pub fn note_write(&self, workspace: Option<&str>, scope: &Scope) {
        let namespaces = self.variant.namespace.as_deref().zip(scope.namespace.as_deref());
        self.state.send_if_modified(|state| {
            let workspaces = state.loaded.as_ref().map(|loaded| &loaded.source.workspace).zip(workspace);
            if namespaces.is_none_or(|(own, written)| own == written)
                && workspaces
                    .is_none_or(|(source, written)| source.name == written || self.replica.is_source(written))
            {
                state.writes.add(scope.clone());
            }
            false
        });
    }

    pub fn set_current(&self, loaded: &Arc<Loaded>) {
        let revision = lock(&loaded.contents).objects.revision;
        self.state.send_modify(|state| {
            state.enter(Phase::Current, None);
            state.loaded.get_or_insert_with(|| loaded.clone());
            state.writes.forget_up_to(revision);
        });
    }

    /// Returns how long the copy had been current.
    pub fn set_interrupted(&self, error: &Error) -> Duration {
        let mut lasted = Duration::ZERO;
        self.state.send_modify(|state| {
            lasted = if state.phase == Phase::Current { state.since.elapsed() } else { lasted };
            let phase = if state.loaded.is_some() { Phase::Stale } else { Phase::Unavailable };
            state.enter(phase, Some(error.to_string()));
        });
        lasted
    }

    pub fn unload(&self, phase: Phase, message: String) {
        self.state.send_modify(|state| {
            state.enter(phase, Some(message));
            state.loaded.take().inspect(|loaded| loaded.dropped.cancel());
            state.writes.forget_up_to(u64::MAX);
        });
    }

    /// Whether a read or an open watch is using the copy. Its state and its task hold it too.
    pub fn is_leased(&self) -> bool {
        self.state.borrow().loaded.as_ref().is_some_and(|loaded| Arc::strong_count(loaded) > 2)
    }

    pub fn summary(&self) -> Summary {
        let state = self.state.borrow();
        let (objects, bytes) = state.loaded.as_ref().map_or((0, 0), |loaded| {
            let objects = &lock(&loaded.contents).objects;
            (objects.count, objects.memory())
        });
        let age = if state.phase == Phase::Stale { state.since.elapsed() } else { Duration::ZERO };
        Summary { phase: state.phase, message: state.message.clone(), objects, bytes, age }
    }
}

impl State {
    /// The copy, if its watch is connected and it shows the writes that have been listed.
    fn current(&self) -> Option<Arc<Loaded>> {
        let loaded = self.loaded.as_ref().filter(|_| self.phase == Phase::Current)?;
        self.writes.are_shown_by(&lock(&loaded.contents).objects).then(|| loaded.clone())
    }

    fn enter(&mut self, phase: Phase, message: Option<String>) {
        if std::mem::replace(&mut self.phase, phase) != phase {
            self.since = Instant::now();
        }
        self.message = message;
    }
}
