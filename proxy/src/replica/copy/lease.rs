//! One read's use of a copy. No I/O.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::{
    objects::{Objects, Sorted},
    selection::{Filter, Selection, with_present_age},
    state::{Contents, Loaded},
};
use crate::{
    api::request::Verb,
    replica::{
        Cursor,
        merge::{NamespaceScope, NamespaceView},
        options::{Options, Start},
        source::{SourceInfo, SourceObject},
    },
    rewrite::Malformed,
    sync::lock,
    upstream::Error,
};

pub struct Lease {
    loaded: Arc<Loaded>,
    filter: Filter,
    /// How long the source had been unreachable when the read began.
    pub age: Option<Duration>,
}

impl Lease {
    /// `None` if the client has seen a newer state than the copy's, as it may have on another instance, or if it
    /// lists at a revision that the copy no longer knows.
    pub(super) fn new(
        loaded: Arc<Loaded>,
        age: Option<Duration>,
        filter: Filter,
        verb: Verb,
        options: &Options,
    ) -> Option<Self> {
        let revisions = || lock(&loaded.contents).objects.known_revisions();
        let can_answer = match (&options.start, options.versions.get("resourceVersion")) {
            (Start::At(exact), _) => {
                verb != Verb::List || revisions().contains(&Cursor::parse(exact)?.source)
            }
            (_, None | Some("0")) => true,
            (_, Some(not_older_than)) => Cursor::parse(not_older_than)?.source <= *revisions().end(),
        };
        can_answer.then_some(Self { loaded, filter, age })
    }

    pub fn source(&self) -> &Arc<SourceInfo> {
        &self.loaded.source
    }

    pub fn revision(&self) -> u64 {
        lock(&self.loaded.contents).objects.revision
    }

    /// Takes note of the error of a watch from `revision`. If the copy's own revision has expired, every
    /// list from it would lead its client to another 410, so the copy is listed again.
    pub fn note_watch_error(&self, error: &Error, revision: u64) {
        if error.code() == Some(410) && revision >= self.revision() {
            self.loaded.outdated.notify_one();
        }
    }

    /// Cancelled once the copy must no longer be served.
    pub fn dropped(&self) -> CancellationToken {
        self.loaded.dropped.clone()
    }

    pub fn get(&self, namespace: Option<&str>, name: &str) -> Result<Option<Arc<SourceObject>>, Malformed> {
        let contents = lock(&self.loaded.contents);
        let object = contents.objects.get(namespace.unwrap_or_default(), name);
        object.map(|object| with_present_age(object, &contents.ages)).transpose()
    }

    /// The top-level fields of a list, other than its metadata and its items.
    pub fn fields(&self) -> Vec<(String, Bytes)> {
        lock(&self.loaded.contents).fields.clone()
    }

    /// The objects that `view` shows now.
    pub fn select(&self, view: &NamespaceView) -> Selection {
        let contents = lock(&self.loaded.contents);
        self.selection(contents.objects.revision, shown(view, &contents.objects), &contents)
    }

    /// The objects that `view` showed at `revision`, if the copy still knows the changes since.
    pub fn select_past(&self, view: &NamespaceView, revision: u64) -> Option<Selection> {
        let contents = lock(&self.loaded.contents);
        let shown = contents.objects.at(revision, shown(view, &contents.objects), |it| view.shows(it))?;
        Some(self.selection(revision, shown, &contents))
    }

    /// The objects of one namespace, or of all, now or at a revision that the copy still knows.
    pub fn select_namespace(&self, namespace: Option<&str>, revision: Option<u64>) -> Option<Selection> {
        let contents = lock(&self.loaded.contents);
        let (objects, revision) = (&contents.objects, revision.unwrap_or(contents.objects.revision));
        let present = namespace.map_or_else(|| objects.matching(|_| true), |name| objects.within([name]));
        let past = objects.at(revision, present, |it| namespace.is_none() || it == namespace)?;
        Some(self.selection(revision, past, &contents))
    }

    /// The objects that these namespaces had at `revision`, if they have not changed since.
    pub fn select_at(&self, namespaces: &[String], revision: u64) -> Option<Selection> {
        let contents = lock(&self.loaded.contents);
        let names = namespaces.iter().map(String::as_str);
        let is_exact = names.clone().all(|name| contents.objects.was_the_same_at(name, revision));
        is_exact.then(|| self.selection(revision, contents.objects.within(names), &contents))
    }

    fn selection(&self, revision: u64, namespaces: Vec<Sorted>, contents: &Contents) -> Selection {
        Selection::new(revision, namespaces, self.filter.clone(), contents.ages.clone())
    }
}

fn shown(view: &NamespaceView, objects: &Objects) -> Vec<Sorted> {
    match &view.scope {
        NamespaceScope::Namespace(name) => objects.within(view.shows(Some(name)).then_some(name.as_str())),
        NamespaceScope::Cluster => objects.within([""]),
        _ => objects.visible_to(&view.namespaces),
    }
}
