//! The response to a get or a list of a view. A list merges the replicas and the own objects as both stream, by key.

use std::sync::Arc;

use super::{
    ViewRead,
    cursor::own_objects_differ,
    own::{self, if_served},
    render::{Place, Renderer},
    request::ListRequest,
    shown_list::ShownList,
    sorted_list::{ListHead, Range, SortedList},
};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        body::{self, Pieces, Writer},
        json_response,
    },
    replica::{
        Cursor, Replica, ViewCursor,
        merge::NamespaceView,
        options::{IncludeObject, Start},
        page::{Page, list_metadata, split_key},
        read::event_writer,
    },
    rewrite::{Edit, Form, Item},
};

const PART_BYTES: usize = 64 << 10;

/// One page of a list, while it is written.
struct Merger {
    view: NamespaceView,
    /// Its `after` and `starts` follow the objects that are written.
    page: Page,
    shown: ShownList,
    own: Option<SortedList>,
    names: OwnNames,
    renderer: Renderer,
    /// The last replica's namespace, and `object_cursor` there, so that it is looked up once for each namespace.
    last_namespace: Option<(Option<String>, Cursor)>,
}

/// `OwnRequests::all`. It is sent only once there is a replica that an own object could hide.
#[derive(Default)]
struct OwnNames {
    request: Option<ListRequest>,
    revision: Option<u64>,
    list: Option<SortedList>,
    last_passed: Option<String>,
}

impl ViewRead {
    /// The object and the replica that shows it. Own objects are not looked at.
    pub async fn get(&self) -> Result<Option<(Arc<Replica>, Response)>, Status> {
        let view = &self.source.view;
        let list = ShownList::open(self, view.clone(), None, &Page::WHOLE).await?;
        let shown = list.current().map(|(shown, _)| shown.clone());
        let head = list.finish(self).await?;
        let Some(shown) = shown else { return Ok(None) };
        let columns = [head.columns(), None];
        let renderer = Renderer::new(&self.source, &self.projection, &self.options, Form::Whole, columns)?;
        let namespace = self.resource.namespace.as_deref();
        let version = &view.object_cursor(shown.object.revision, namespace).to_string();
        let (mut events, mut out) = (event_writer(&self.resource, &self.options, None), Pieces::default());
        renderer.columns.as_ref().inspect(|columns| events.learn_columns(&columns.definitions));
        events.begin_table(version, &mut out.buffer);
        renderer.write(&shown, Place { namespace, version }, &mut out)?;
        events.end_table(&mut out.buffer);
        out.push(b"\n");
        Ok(Some((self.projection.replicas[shown.replica].clone(), json_response(body::full(out.into_vec())))))
    }

    pub(super) async fn list(mut self: Box<Self>) -> Result<Response, Status> {
        let page = self.options.page.take().map_or(Page::WHOLE, |page| *page);
        let (at, view) = match &self.options.start {
            Start::At(version) => {
                let (at, mut view) = self.state_at(&version.clone()).await?;
                // The view may be a later one with the same namespaces, and all pages need the same version.
                view.namespaces.revision = at.cursor.namespaces;
                (Some(at), view)
            }
            _ => (None, self.source.view.clone()),
        };
        let own_revisions = at.and_then(|at| at.own);
        let opening_own = async {
            let Some(own) = &self.own else { return Ok(None) };
            let (revision, start) = (own_revisions.map(|it| it[0]), page.starts.own[0].as_deref());
            let range = Range { revision, start, limit: page.request_limit() };
            if_served(SortedList::open(own.selected.clone(), range).await)
        };
        let opening_shown = ShownList::open(&self, view.clone(), at.map(|at| at.cursor.source), &page);
        let (own, shown) = tokio::try_join!(biased; opening_own, opening_shown)?;
        if at.is_some() && own_revisions.is_some() != own.is_some() {
            return Err(own_objects_differ());
        }
        let columns = [shown.head().columns(), own.as_ref().and_then(|own| own.head.columns())];
        let renderer = Renderer::new(&self.source, &self.projection, &self.options, Form::ListItem, columns)?;
        let names = OwnNames {
            request: self.own.as_ref().and_then(|it| it.all.clone()).filter(|_| own.is_some()),
            revision: own_revisions.map(|it| it[1]),
            ..OwnNames::default()
        };
        let merger = Merger { view, page, shown, own, names, renderer, last_namespace: None };
        Ok(json_response(body::streamed(async move |writer| merger.write(&mut self, &writer).await)))
    }

    /// Writes an own object or row as the server sent it.
    pub(super) fn write_own(&self, raw: &[u8], out: &mut Vec<u8>) -> Result<(), Status> {
        // The proxy always asks for a row's metadata, since it needs the key.
        if self.options.include_object == IncludeObject::None {
            return Ok(
                Item::parse(raw, true)?.write(&Edit { omit_row_object: true, ..Edit::default() }, out)?
            );
        }
        out.extend_from_slice(raw);
        Ok(())
    }
}

impl Merger {
    async fn write(mut self, read: &mut ViewRead, writer: &Writer) -> Result<(), Status> {
        let mut out = Pieces::from(format!(
            r#"{{"{}":["#,
            if self.renderer.columns.is_some() { "rows" } else { "items" }
        ));
        while let Some(own) = self
            .own
            .as_mut()
            .filter(|own| own.key().is_some_and(|key| Some(key) <= self.page.after.as_deref()))
        {
            own.advance().await.map_err(own::failure)?;
        }
        let (mut count, mut version) = (0, String::new());
        let has_more = loop {
            let Some(is_own) = self.find_next(read).await? else { break false };
            if count == self.page.limit {
                break true;
            }
            out.push(if count > 0 { b"," } else { b"" });
            count += 1;
            match is_own {
                true => self.write_own(read, &mut out).await?,
                false => self.write_replica(read, &mut version, &mut out).await?,
            }
            if out.len() >= PART_BYTES {
                writer.send(std::mem::take(&mut out)).await;
                out.buffer.reserve(PART_BYTES + (8 << 10));
            }
        };
        self.close(read, has_more, &mut out).await?;
        read.source.source_exists()?;
        writer.send(out).await;
        Ok(())
    }

    /// Skips the replicas that own objects hide. Returns whether the next object is an own one, or `None` at the end.
    async fn find_next(&mut self, read: &ViewRead) -> Result<Option<bool>, Status> {
        loop {
            let own = self.own.as_ref().and_then(SortedList::key);
            let Some((_, key)) = self.shown.current() else { return Ok(own.map(|_| true)) };
            if own.is_some_and(|own| own < key) {
                return Ok(Some(true));
            }
            if own != Some(key) && !self.names.contains(key, &self.page).await? {
                return Ok(Some(false));
            }
            self.shown.advance(read).await?;
        }
    }

    async fn write_own(&mut self, read: &ViewRead, out: &mut Pieces) -> Result<(), Status> {
        let Some(own) = &mut self.own else { return Ok(()) };
        own.current().map(|raw| read.write_own(raw, &mut out.buffer)).transpose()?;
        if self.page.request_limit().is_some() {
            self.page.after = own.key().map(str::to_owned);
            self.page.starts.own[0].clone_from(&self.page.after);
        }
        own.advance().await.map_err(own::failure)
    }

    async fn write_replica(
        &mut self,
        read: &ViewRead,
        version: &mut String,
        out: &mut Pieces,
    ) -> Result<(), Status> {
        let Some((shown, key)) = self.shown.current() else { return Ok(()) };
        let namespace = split_key(key).0;
        version.clear();
        self.last_namespace.take_if(|(last, _)| last.as_deref() != namespace);
        let (_, cursor) = self
            .last_namespace
            .get_or_insert_with(|| (namespace.map(str::to_owned), self.view.object_cursor(0, namespace)));
        Cursor { source: shown.object.revision, ..*cursor }.write(version);
        self.renderer.write(shown, Place { namespace, version }, out)?;
        if self.page.request_limit().is_some() {
            let Page { after, starts, .. } = &mut self.page;
            *after = Some(key.to_owned());
            starts.own[1] = self.names.last_passed.take().or(starts.own[1].take());
            if read.projection.replicas[shown.replica].spec.from_namespace.is_none() {
                starts.source.clone_from(after);
            }
        }
        self.shown.advance(read).await
    }

    /// Writes what follows the objects. Some of that is known only at the end of the servers' responses.
    async fn close(self, read: &ViewRead, has_more: bool, out: &mut Pieces) -> Result<(), Status> {
        let source = self.shown.finish(read).await?;
        let finish = async |list: Option<SortedList>| match list {
            Some(list) => list.finish().await.map(Some).map_err(own::failure),
            None => Ok(None),
        };
        let (own, names) = (finish(self.own).await?, finish(self.names.list).await?);
        let names = names.and_then(|head| head.revision).or(self.names.revision);
        let own_revisions =
            own.as_ref().map(ListHead::revision).transpose()?.map(|it| [it, names.unwrap_or(it)]);
        let cursor = ViewCursor { cursor: self.view.cursor(source.revision()?), own: own_revisions };

        let head = own.as_ref().unwrap_or(&source);
        let (kind, api_version) = match read.options.format {
            Format::Metadata { version } => (
                Some(&br#""PartialObjectMetadataList""#[..]),
                Some(format!(r#""meta.k8s.io/{version}""#).into_bytes()),
            ),
            _ => (head.field("kind"), head.field("apiVersion").map(<[u8]>::to_vec)),
        };
        let last = self.page.after.as_deref().filter(|_| has_more);
        let fields = [
            ("kind", kind),
            ("apiVersion", api_version.as_deref()),
            ("columnDefinitions", self.renderer.columns.as_ref().map(|it| &it.definitions[..])),
            ("metadata", Some(&list_metadata(cursor, last, &self.page.starts))),
        ];
        out.push(b"]");
        for (key, value) in fields.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            out.push(&[b",\"", key.as_bytes(), b"\":", value].concat());
        }
        out.push(b"}\n");
        Ok(())
    }
}

impl OwnNames {
    /// Each call must have a later `key` than the one before.
    async fn contains(&mut self, key: &str, page: &Page) -> Result<bool, Status> {
        if let Some(request) = self.request.take() {
            let start = page.starts.own[1].as_deref();
            let range = Range { revision: self.revision, start, limit: page.request_limit() };
            self.list = Some(Box::pin(SortedList::open(request, range)).await.map_err(own::failure)?);
        }
        let Some(list) = &mut self.list else { return Ok(false) };
        while let Some(passed) = list.key().filter(|own| *own < key) {
            self.last_passed = Some(passed.to_owned());
            list.advance().await.map_err(own::failure)?;
        }
        Ok(list.key() == Some(key))
    }
}
