//! Writes the events of a view's watch, each with a resourceVersion that says whether a watch can resume from it.

use http::StatusCode;

use super::state::{NamespaceEvents, ViewEvent, WatchState};
use crate::{
    api::{
        Status,
        body::{Pieces, Writer},
    },
    metrics::METRICS,
    replica::{
        Cursor, ViewCursor,
        merge::NamespaceView,
        view::{
            ViewRead, own,
            projection::Projection,
            render::{Place, Renderer},
        },
        watch::{PART_BYTES, Stop},
    },
    rewrite::{Edit, Event, EventType, EventWriter, Item, Table},
    upstream::Error,
};

pub struct Output<'w> {
    writer: &'w Writer,
    renderer: Renderer,
    events: EventWriter,
    allows_bookmarks: bool,
    /// The view at the start, for the versions of initial events.
    first_view: NamespaceView,
    out: Pieces,
    /// A batch is the events of one change. Its latest event is held back until it is known whether it is the last,
    /// since only from that one can a watch resume.
    pending: Option<(ViewEvent, Cursor, Option<[u64; 2]>)>,
    batch_length: u64,
}

impl<'w> Output<'w> {
    pub fn new(writer: &'w Writer, renderer: Renderer, mut events: EventWriter, read: &ViewRead) -> Self {
        renderer.columns.as_ref().inspect(|columns| events.learn_columns(&columns.definitions));
        let (allows_bookmarks, first_view) = (read.options.bookmarks, read.source.view.clone());
        Self {
            writer,
            renderer,
            events,
            allows_bookmarks,
            first_view,
            out: Pieces::default(),
            pending: None,
            batch_length: 0,
        }
    }

    /// Adds an event to the batch that began at `from`. With `None`, it gets the version that its object has in a list.
    pub async fn push(&mut self, event: ViewEvent, from: Option<ViewCursor>) -> Result<(), Stop> {
        self.batch_length += 1;
        let (cursor, own) = match from {
            Some(from) => (Cursor { interim: true, digest: self.batch_length, ..from.cursor }, from.own),
            None => {
                (self.first_view.object_cursor(event.shown.object.revision, event.namespace.as_deref()), None)
            }
        };
        if let Some((event, cursor, own)) = self.pending.replace((event, cursor, own)) {
            self.write(&event, ViewCursor { cursor, own }).await?;
        }
        Ok(())
    }

    /// Adds the events for all objects of these namespaces to the batch.
    pub async fn send_namespaces(
        &mut self,
        state: &WatchState,
        projection: &Projection,
        namespaces: NamespaceEvents,
        from: Option<ViewCursor>,
    ) -> Result<(), Stop> {
        for (namespace, kind) in namespaces {
            let events = state.all_in(projection, namespace.as_deref(), kind)?;
            if from.is_some_and(|from| from.cursor.digest != 0) {
                METRICS.synthetic.of(kind.as_str()).inc_by(events.len() as u64);
            }
            for event in events {
                self.push(event, from).await?;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// Writes the batch's last event, with the cursor `at` if a watch can resume after it. Returns whether there was one.
    pub async fn end_batch(&mut self, at: Option<ViewCursor>) -> Result<bool, Stop> {
        self.batch_length = 0;
        let Some((event, cursor, own)) = self.pending.take() else { return Ok(false) };
        self.write(&event, at.unwrap_or(ViewCursor { cursor, own })).await.map(|()| true)
    }

    /// Relays an event of the own watch with this index, with the events for the replica of the same name around it.
    pub async fn relay_own(
        &mut self,
        read: &ViewRead,
        state: &mut WatchState,
        index: usize,
        raw: &[u8],
    ) -> Result<(), Stop> {
        let Event { kind, object } = Event::parse(raw)?;
        if kind == EventType::Error {
            return Err(own::failure(Error::refusal(StatusCode::INTERNAL_SERVER_ERROR, object)).into());
        }
        let (is_selected, from) = (index == 0, state.cursor());
        let is_row = is_selected && self.events.is_table();
        let object = if is_row { Table::parse(object)?.row() } else { object };
        let item = Item::parse(object, is_row)?;
        let (revision, has_names) =
            (item.revision()?, read.own.as_ref().is_some_and(|own| own.all.is_some()));
        for (position, own) in state.own.iter_mut().flatten().enumerate() {
            *own = if position == index || !has_names { revision.max(*own) } else { *own };
        }
        if kind != EventType::Bookmark {
            let (namespace, name) = (item.namespace()?, item.name()?);
            let exists = kind != EventType::Deleted;
            if let Some(event) =
                state.apply_own(&read.projection, index, (namespace.as_deref(), &name), exists)?
            {
                self.push(event, Some(from)).await?;
            }
            if is_selected {
                // The replica goes before the own object comes, and returns after it has gone.
                if exists {
                    self.end_batch(None).await?;
                }
                self.write_own(read, kind, object).await?;
            }
        }
        // An own event has a bare revision, so a bookmark gives the client a cursor again.
        if !self.end_batch(Some(state.cursor())).await? && is_selected {
            self.bookmark(state.cursor(), false);
        }
        Ok(())
    }

    pub async fn write_own(&mut self, read: &ViewRead, kind: EventType, raw: &[u8]) -> Result<(), Status> {
        let (item, mut object) =
            (Item::parse(raw, self.events.is_table())?, Vec::with_capacity(raw.len() + 64));
        match item.kind()? {
            // The items in a list of a built-in type have no kind, and the object of an event needs one.
            None if !self.events.is_table() => {
                item.write(
                    &Edit { type_meta: Some(self.events.type_meta()), ..Edit::default() },
                    &mut object,
                )?;
            }
            _ => read.write_own(raw, &mut object)?,
        }
        self.events.event(kind, &object, &item.revision()?.to_string(), &mut self.out.buffer);
        self.flush_if_full().await;
        Ok(())
    }

    pub fn bookmark(&mut self, at: ViewCursor, ends_initial_events: bool) {
        if self.allows_bookmarks {
            self.events.bookmark(&at.to_string(), ends_initial_events, &mut self.out.buffer);
        }
    }

    pub async fn flush(&mut self) {
        self.writer.send(std::mem::take(&mut self.out)).await;
    }

    async fn write(&mut self, event: &ViewEvent, at: ViewCursor) -> Result<(), Stop> {
        let (version, mut object) = (&at.to_string(), Pieces::default());
        let at = Place { namespace: event.namespace.as_deref(), version };
        match event.is_tombstone {
            true => self.renderer.write_tombstone(&event.shown, at, &mut object)?,
            false => self.renderer.write(&event.shown, at, &mut object)?,
        }
        self.events.begin_event(event.kind, version, &mut self.out.buffer);
        self.out.append(object);
        self.events.end_event(&mut self.out.buffer);
        self.flush_if_full().await;
        Ok(())
    }

    /// Goes on only once the client has taken the part, so that nothing more is built for one that does not read.
    async fn flush_if_full(&mut self) {
        if self.out.len() >= PART_BYTES {
            self.flush().await;
            self.writer.ready().await;
        }
    }
}
