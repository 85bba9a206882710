//! Establishes what the client of a new watch holds, and sends the initial events if it has asked for them.

use super::{output::Output, state::WatchState};
use crate::{
    api::{Status, accept::Format, body::Writer},
    replica::{
        Cursor, ViewCursor,
        merge::NamespaceScope,
        options::Start,
        page::split_key,
        read::event_writer,
        view::{
            ViewRead,
            cursor::own_objects_differ,
            held::HeldObjects,
            own::{self, if_served},
            render::Renderer,
            request::ListRequest,
            sorted_list::{Range, SortedList},
            source_list::SourceList,
        },
        watch::Stop,
    },
    rewrite::{EventType, Form, Item, parse_revision},
};

pub struct Opened {
    state: WatchState,
    renderer: Renderer,
    /// The own objects, if the client gets them as initial events.
    unsent_own: Option<SortedList>,
    sends_replicas: bool,
}

/// Does all that can fail with an HTTP error, before the client gets its 200.
pub async fn open(read: &mut ViewRead) -> Result<Opened, Status> {
    let is_one_object =
        read.projection.name().is_some() && read.source.view.scope != NamespaceScope::AllNamespaces;
    let sends_all = matches!(read.options.start, Start::Current | Start::WatchList);
    // An own object's revision says nothing of the replicas. But a client that watches one name and was last told
    // of an own object holds no replica.
    let (mut at, mut bare, mut view) = (None, None, read.source.view.clone());
    if let Start::At(version) = &read.options.start {
        bare = parse_revision(Some(version)).ok().filter(|_| is_one_object && read.own.is_some());
        if bare.is_none() {
            let (cursor, then) = read.state_at(&version.clone()).await?;
            (at, view) = (Some(cursor), then);
        }
    }
    let own_at = at.and_then(|at| at.own);
    let own = match &read.own {
        Some(own) => {
            // A Table is asked for even without its rows, for the sake of its columns.
            let needs_format = sends_all || read.options.format.is_table();
            let request = if needs_format { own.selected.clone() } else { own.selected.for_names() };
            open_own(request, own_at.map(|it| it[0]).or(bare), is_one_object).await?
        }
        None => None,
    };
    if own.is_none() && (own_at.is_some() || bare.is_some()) {
        return Err(own_objects_differ());
    }
    read.own.take_if(|_| own.is_none());

    let mut objects = HeldObjects::new(&read.pool, read.projection.replicas.first());
    let namespace = read.source.resource.namespace.as_deref();
    let source = SourceList::hold(read, namespace, at.map(|at| at.cursor.source), &mut objects).await?;
    read.source.source_exists()?;
    let mut state = WatchState::new(view, source.revision()?, objects);
    let columns = [source.columns(), own.as_ref().and_then(|own| own.head.columns())];
    let renderer = Renderer::new(&read.source, &read.projection, &read.options, Form::Whole, columns)?;

    let mut names_revision = None;
    if let Some(request) = read.own.as_ref().and_then(|own| own.all.clone()) {
        let names = open_own(request, own_at.map(|it| it[1]), is_one_object).await?;
        names_revision =
            Some(record_own(read, &mut state, 1, names.ok_or_else(own_objects_differ)?, None).await?);
    }
    state.own = own.as_ref().map(|_| [0, names_revision.unwrap_or(0)]);
    let mut unsent_own = own;
    if let Some(own) = unsent_own.take_if(|_| !sends_all) {
        record_own(read, &mut state, 0, own, None).await?;
    }
    // A single replica's version says only that no own object hid it then.
    if at.is_some() && own_at.is_none() && read.own.is_some() && (!is_one_object || state.has_own_objects()) {
        return Err(own_objects_differ());
    }
    Ok(Opened { state, renderer, unsent_own, sends_replicas: sends_all || bare.is_some() })
}

impl Opened {
    pub async fn send_initial_events<'w>(
        self: Box<Self>,
        read: &ViewRead,
        writer: &'w Writer,
    ) -> Result<(WatchState, Output<'w>), Stop> {
        let Self { mut state, renderer, unsent_own, sends_replicas } = *self;
        let kind = read.source.edits(Format::Object).type_meta.kind;
        let mut output =
            Output::new(writer, renderer, event_writer(&read.resource, &read.options, Some(&kind)), read);
        if let Some(own) = unsent_own {
            record_own(read, &mut state, 0, own, Some(&mut output)).await?;
        }
        if sends_replicas {
            // A WatchList's client resumes only from the bookmark on. Any other could take any event for the last.
            let is_watch_list = read.options.start == Start::WatchList;
            let start = Cursor { source: 1, namespaces: 0, interim: true, digest: 0 };
            let from = (!is_watch_list).then_some(ViewCursor { cursor: start, own: None });
            output
                .send_namespaces(&state, &read.projection, state.shown_namespaces(EventType::Added), from)
                .await?;
            if !output.end_batch(from.map(|_| state.cursor())).await? || is_watch_list {
                output.bookmark(state.cursor(), is_watch_list);
            }
            output.flush().await;
        }
        Ok((state, output))
    }
}

/// Lists own objects as they were at `revision`, or as they are now. `None` if the consumer lacks the type.
async fn open_own(
    request: ListRequest,
    revision: Option<u64>,
    is_one_object: bool,
) -> Result<Option<SortedList>, Status> {
    // An object's revision is often older than the server can list. The present state will do if it is no newer.
    if let Some(revision) = revision.filter(|_| is_one_object) {
        let Some(now) = if_served(SortedList::open(request.clone(), Range::default()).await)? else {
            return Ok(None);
        };
        let written_at = now.current().map(|raw| Item::parse(raw, request.format.is_table())?.revision());
        if written_at.transpose()?.is_some_and(|written_at| written_at <= revision) {
            return Ok(Some(now));
        }
    }
    if_served(SortedList::open(request, Range { revision, ..Range::default() }).await)
}

/// Records the keys of a list as those of the own watch with this index, and returns the list's revision.
/// With an `output`, each object is also sent as an event.
async fn record_own(
    read: &ViewRead,
    state: &mut WatchState,
    index: usize,
    mut list: SortedList,
    mut output: Option<&mut Output<'_>>,
) -> Result<u64, Status> {
    while let Some((key, raw)) = list.key().zip(list.current()) {
        state.apply_own(&read.projection, index, split_key(key), true)?;
        if let Some(output) = &mut output {
            output.write_own(read, EventType::Added, raw).await?;
        }
        list.advance().await.map_err(own::failure)?;
    }
    let revision = list.finish().await.map_err(own::failure)?.revision()?;
    if let Some([selected, all]) = &mut state.own {
        (*selected, *all) = (revision, if *all == 0 { revision } else { *all });
    }
    Ok(revision)
}
