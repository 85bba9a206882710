//! The replicas that a view shows in a list, in the order of their keys in the consumer.

use std::sync::Arc;

use super::{
    ViewRead,
    held::HeldObjects,
    projection::Shown,
    sorted_list::{ListHead, Range},
    source_list::SourceList,
};
use crate::{
    api::Status,
    metrics::METRICS,
    replica::{
        merge::{NamespaceScope, NamespaceView},
        page::{Page, key, namespace_order, split_key, write_key},
        source::SourceObject,
    },
};

pub struct ShownList {
    view: NamespaceView,
    /// The objects that show in their own namespace, and the next of them. `None` if no replica shows such objects.
    in_place: Option<SourceList>,
    next_in_place: Option<Arc<SourceObject>>,
    repeated: Repeated,
    /// The key up to which earlier pages have had the objects.
    after: Option<String>,
    current: Option<Shown>,
    key: String,
}

/// The objects of `fromNamespace`: each name, in each of the consumer's namespaces.
struct Repeated {
    objects: HeldObjects,
    head: ListHead,
    names: Vec<Arc<SourceObject>>,
    namespaces: Vec<String>,
    /// Counts through the names of one namespace after another.
    position: usize,
}

impl ShownList {
    /// Returns a list that stands at the page's first object. `revision` is the source's, or `None` for now.
    pub async fn open(
        read: &ViewRead,
        view: NamespaceView,
        revision: Option<u64>,
        page: &Page,
    ) -> Result<Self, Status> {
        let repeated = Repeated::load(read, &view, revision, page.after.as_deref()).await?;
        let mut in_place = None;
        if read.projection.shows_in_place() || repeated.head.revision.is_none() {
            let range = Range {
                revision: repeated.head.revision.or(revision),
                start: page.starts.source.as_deref(),
                limit: page.request_limit(),
            };
            let namespace = match &view.scope {
                NamespaceScope::Namespace(name) => Some(name),
                _ => read.source.resource.namespace.as_ref(),
            };
            in_place = Some(
                SourceList::open(read, namespace.map(String::as_str), range, page.after.as_deref()).await?,
            );
        }
        let after = page.after.clone();
        let mut list =
            Self { view, in_place, next_in_place: None, repeated, after, current: None, key: String::new() };
        list.read_in_place(read, None).await?;
        list.advance(read).await.map(|()| list)
    }

    /// The current object, and its key in the consumer.
    pub fn current(&self) -> Option<(&Shown, &str)> {
        Some((self.current.as_ref()?, &self.key))
    }

    pub async fn advance(&mut self, read: &ViewRead) -> Result<(), Status> {
        self.current = None;
        while self.current.is_none() {
            let in_place = self.next_in_place.as_deref().map(|object| (object.namespace(), object.name()));
            let by_key = |a: &(Option<&str>, &str), b: &(Option<&str>, &str)| {
                namespace_order(a.0.unwrap_or_default(), b.0.unwrap_or_default()).then(a.1.cmp(b.1))
            };
            let repeated = self.repeated.at(self.repeated.position);
            let Some(next) = in_place.into_iter().chain(repeated).min_by(by_key) else { return Ok(()) };
            write_key(next.0, next.1, &mut self.key);
            let (is_in_place, is_repeated) = (in_place == Some(next), repeated == Some(next));
            self.repeated.position += usize::from(is_repeated);
            let in_place = self.next_in_place.take_if(|_| is_in_place);
            if is_in_place {
                self.read_in_place(read, in_place.as_deref()).await?;
            }
            let (namespace, name) = split_key(&self.key);
            if self.after.as_ref().is_none_or(|after| self.key > *after) {
                let stored = |from: Option<&str>| match from {
                    Some(_) => self.repeated.objects.get(from, name),
                    None => in_place.as_ref(),
                };
                self.current = read.projection.find(namespace, stored)?;
            }
            if self.current.is_none() {
                tokio::task::coop::consume_budget().await;
            }
        }
        Ok(())
    }

    pub fn head(&self) -> &ListHead {
        self.in_place.as_ref().map_or(&self.repeated.head, SourceList::head)
    }

    pub async fn finish(self, read: &ViewRead) -> Result<ListHead, Status> {
        match self.in_place {
            Some(list) => list.finish(read).await,
            None => Ok(self.repeated.head),
        }
    }

    /// Reads up to the next object whose namespace the consumer has, as it has that of `previous`.
    async fn read_in_place(
        &mut self,
        read: &ViewRead,
        previous: Option<&SourceObject>,
    ) -> Result<(), Status> {
        let Some(list) = &mut self.in_place else { return Ok(()) };
        loop {
            self.next_in_place = list.next(read).await?;
            let Some(namespace) = self.next_in_place.as_ref().map(|object| object.namespace()) else {
                return Ok(());
            };
            if previous.is_some_and(|it| it.namespace() == namespace) || self.view.shows(namespace) {
                return Ok(());
            }
            METRICS.hidden.inc();
        }
    }
}

impl Repeated {
    async fn load(
        read: &ViewRead,
        view: &NamespaceView,
        revision: Option<u64>,
        after: Option<&str>,
    ) -> Result<Self, Status> {
        let (mut objects, mut head) =
            (HeldObjects::new(&read.pool, read.projection.replicas.first()), ListHead::default());
        let sources = read.projection.source_namespaces();
        for namespace in &sources {
            head = SourceList::hold(read, Some(namespace), head.revision.or(revision), &mut objects).await?;
        }
        let names = objects.by_name(sources);
        let shown = if names.is_empty() { Vec::new() } else { view.shown_namespaces() };
        let namespaces: Vec<String> = shown.into_iter().flatten().map(str::to_owned).collect();
        // Skips the namespaces that earlier pages have had whole.
        let is_past =
            |namespace: &String| Some(&*key(Some(namespace), names[names.len() - 1].name())) <= after;
        let position = namespaces.partition_point(is_past) * names.len();
        Ok(Self { objects, head, names, namespaces, position })
    }

    fn at(&self, position: usize) -> Option<(Option<&str>, &str)> {
        let namespace = self.namespaces.get(position.checked_div(self.names.len())?)?;
        Some((Some(namespace), self.names[position % self.names.len()].name()))
    }
}
