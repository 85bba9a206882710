//! Watches of a source that cannot be listed at a past revision. Without such a list, a namespace
//! change cannot be turned into events, so it ends the watch with a 410.

use bytes::Bytes;
use http::StatusCode;
use tokio::time::Instant;

use super::{Stop, until};
use crate::{
    api::{
        Status,
        body::{Pieces, Writer},
        labels::Selector,
    },
    metrics::METRICS,
    replica::{
        Cursor,
        options::Start,
        present::{Versions, namespace_of},
        read::{Read, cannot_resume, resumable},
        sent_objects::{ObjectVersion, SentObjects},
    },
    rewrite::{Event, EventType, Item, ListMeta, ListPart, ListSplitter, Malformed, WatchSplitter},
    upstream::{Error, Reader},
};

/// The most bytes of objects newer than the client's cursor that are buffered until the cursor is verified.
const MAX_HELD_BYTES: usize = 4 << 20;

pub struct RelayedStart {
    events: Reader<WatchSplitter>,
    /// `None` if the source's resourceVersions are passed through unchanged.
    digested: Option<(Reader<ListSplitter>, Digested)>,
}

struct Digested {
    sent_objects: SentObjects,
    /// The replica's and the caller's label selectors.
    selectors: Vec<Selector>,
    resumed: Option<Cursor>,
}

pub async fn open(read: &mut Read) -> Result<RelayedStart, Status> {
    if read.versions == Versions::Untouched {
        return Ok(RelayedStart {
            events: read.watch_as_asked().await.map_err(|error| read.status(error))?,
            digested: None,
        });
    }
    let resumed = match &read.options.start {
        Start::At(version) => Some(resumable(version)?),
        _ => None,
    };
    // Start the watch before the list, so that no change between the two is missed.
    let events = read.watch_everything().await.map_err(|error| read.status(error))?;
    let list = read.list_source(&read.view, None).await.map_err(|error| read.status(error))?;
    let asked =
        read.options.label_selector.as_deref().map(str::parse).transpose().map_err(Status::bad_request)?;
    let selectors = read.selector().cloned().into_iter().chain(asked).collect();
    Ok(RelayedStart {
        events,
        digested: Some((
            list,
            Digested { sent_objects: SentObjects::new(read.view.config_digest), selectors, resumed },
        )),
    })
}

pub async fn run(
    read: &mut Read,
    opening: RelayedStart,
    writer: &Writer,
    deadline: Option<Instant>,
) -> Result<(), Stop> {
    let RelayedStart { mut events, digested } = opening;
    let mut digested = match digested {
        Some((list, mut digested)) => {
            digested.catch_up(read, list, writer).await?;
            Some(digested)
        }
        None => None,
    };
    // The client's watch ends with the source's. Its cursor is verified again when it reconnects.
    let mut next = Some(Vec::new());
    while let Some(batch) = next {
        if !read.is_bound()? {
            return Err(Stop::unbound());
        }
        let namespaces = read.namespaces()?;
        if !read.view.has_same_digest(&read.view.with(namespaces)) {
            return Err(Stop::relist("a namespace changed, and the source cannot list at a past revision"));
        }
        let mut out = Pieces::default();
        let outcome =
            batch.iter().try_for_each(|raw: &Bytes| translate(read, digested.as_mut(), raw, &mut out));
        writer.send(out).await;
        outcome?;
        next = tokio::select! {
            biased;
            () = until(deadline) => None,
            () = read.changed() => Some(Vec::new()),
            next = events.wait() => next?,
        };
    }
    Ok(())
}

fn translate(
    read: &mut Read,
    digested: Option<&mut Digested>,
    raw: &[u8],
    out: &mut Pieces,
) -> Result<(), Stop> {
    let Event { kind, object } = Event::parse(raw)?;
    if kind == EventType::Error {
        return Err(Stop::Error(read.status(Error::refusal(StatusCode::INTERNAL_SERVER_ERROR, object))));
    }
    let item = Item::parse(read.events.unwrap_table(object)?, read.events.is_table())?;
    if kind == EventType::Bookmark {
        if digested.is_none() {
            let ends_initial_events = item.annotation("k8s.io/initial-events-end")?.is_some();
            read.events.learn_kind(&item)?;
            read.events.bookmark(
                &item.resource_version()?.unwrap_or_default(),
                ends_initial_events,
                &mut out.buffer,
            );
        }
        return Ok(());
    }
    if !is_shown(read, &item)? {
        return Ok(());
    }
    match digested {
        Some(digested) => digested.record(read, &item, kind, out),
        None => {
            // The version is put between quotes as it is.
            let version = item.resource_version()?.unwrap_or_default();
            let version = Some(version).filter(|it| it.bytes().all(|byte| byte.is_ascii_alphanumeric()));
            let template = read.edits(read.options.format).template(&item)?;
            read.write_event(kind, &template, &version.ok_or(Malformed::Field("resourceVersion"))?, out);
            Ok(())
        }
    }
}

fn is_shown(read: &Read, item: &Item<'_>) -> Result<bool, Malformed> {
    let is_shown = read.view.shows(namespace_of(item, &read.view.scope)?.as_deref());
    METRICS.hidden.inc_by((!is_shown).into());
    Ok(is_shown)
}

impl Digested {
    /// Reads the list, and sends the initial events, or the objects that are newer than the client's cursor.
    async fn catch_up(
        &mut self,
        read: &mut Read,
        mut list: Reader<ListSplitter>,
        writer: &Writer,
    ) -> Result<(), Stop> {
        let changed =
            || Stop::Error(cannot_resume("objects have changed since, and the source keeps no history"));
        let sends_all = matches!(read.options.start, Start::Current | Start::WatchList);
        let (mut newer, mut newer_bytes, mut meta) = (Vec::new(), 0, None);
        while let Some(parts) = list.next().await? {
            let mut out = Pieces::default();
            for part in parts {
                let raw = match part {
                    ListPart::Item { raw, .. } => raw,
                    ListPart::Field(key, raw) => {
                        read.learn_list_field(&key, &raw, &mut meta)?;
                        continue;
                    }
                    _ => continue,
                };
                let item = Item::parse(&raw, read.events.is_table())?;
                let entry = ObjectVersion::of(&item)?;
                if !is_shown(read, &item)? {
                    continue;
                } else if sends_all {
                    self.record(read, &item, EventType::Added, &mut out)?;
                } else if self.resumed.is_some_and(|cursor| entry.revision > cursor.source) {
                    newer_bytes += raw.len();
                    newer.push(raw.to_vec());
                } else {
                    self.sent_objects.record(entry, true);
                }
            }
            self.check_size()?;
            if newer_bytes > MAX_HELD_BYTES {
                return Err(changed());
            }
            writer.send(out).await;
        }
        ListMeta::complete_revision(meta)?;
        read.source_exists()?;
        if self.resumed.is_some_and(|cursor| !self.sent_objects.resume(cursor)) {
            return Err(changed());
        }
        let mut out = Pieces::default();
        for raw in &newer {
            let item = Item::parse(raw, read.events.is_table())?;
            self.record(read, &item, EventType::Added, &mut out)?;
        }
        // This is the only bookmark, since only events advance this kind of cursor.
        if read.options.bookmarks && self.resumed.is_none() {
            let version = self.sent_objects.cursor().to_string();
            read.events.bookmark(&version, read.options.start == Start::WatchList, &mut out.buffer);
        }
        writer.send(out).await;
        Ok(())
    }

    fn record(
        &mut self,
        read: &mut Read,
        item: &Item<'_>,
        kind: EventType,
        out: &mut Pieces,
    ) -> Result<(), Stop> {
        let labels = item.labels()?;
        let selected = self.selectors.iter().all(|selector| selector.matches(|key| labels[key].as_str()));
        if let Some(kind) =
            self.sent_objects.record(ObjectVersion::of(item)?, selected && kind != EventType::Deleted)
        {
            let (template, version) =
                (read.edits(read.options.format).template(item)?, self.sent_objects.cursor().to_string());
            match selected {
                true => read.write_event(kind, &template, &version, out),
                false => read.write_tombstone(kind, &template, &version, out)?,
            }
        }
        self.check_size()
    }

    fn check_size(&self) -> Result<(), Stop> {
        match self.sent_objects.is_full() {
            true => Err(Stop::Error(Status::unavailable(
                "too many objects to watch from a source that keeps no history",
            ))),
            false => Ok(()),
        }
    }
}
