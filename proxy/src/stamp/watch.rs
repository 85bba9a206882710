//! Sets `kcp.io/path` in a watch's events. An object sent without it is sent again once its path is known.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use super::{Paths, write_stamped};
use crate::{
    api::{
        Status,
        body::{BoxError, Writer},
    },
    metrics::METRICS,
    rewrite::{Event, EventType, EventWriter, Item, Malformed, WatchSplitter},
    upstream::Reader,
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(15);
const MAX_HELD_BYTES: usize = 4 << 20;
const MAX_OVERFLOWED: usize = 10_000;

pub struct Stamper {
    paths: Paths,
    events: EventWriter,
    bookmarks: bool,
    /// The objects that were sent without a path, by workspace and name.
    unstamped: BTreeMap<(String, String), Vec<u8>>,
    held_bytes: usize,
    /// The workspaces whose objects did not fit in `unstamped`. Only a relist can repair those.
    overflowed: HashSet<String>,
    /// The resourceVersion from which the client would resume.
    position: Option<String>,
}

impl Stamper {
    pub fn new(paths: Paths, events: EventWriter, bookmarks: bool) -> Self {
        Self {
            paths,
            events,
            bookmarks,
            unstamped: BTreeMap::new(),
            held_bytes: 0,
            overflowed: HashSet::new(),
            position: None,
        }
    }

    pub async fn run(mut self, mut reader: Reader<WatchSplitter>, writer: Writer) -> Result<(), BoxError> {
        let (mut pause, mut retry) = (FIRST_RETRY, Instant::now());
        loop {
            let is_due = !self.unstamped.is_empty() || !self.overflowed.is_empty();
            if !is_due {
                (pause, retry) = (FIRST_RETRY, Instant::now() + FIRST_RETRY);
            }
            tokio::select! {
                            events = reader.wait() => match events? {
                                Some(events) => writer.send(self.stamp(&events).await?).await,
                                None => return Ok(()),
                            },
                            () = sleep_until(retry), if is_due => {
                                let repairs = self.repair().await?;
                                if self.overflowed.iter().any(|workspace| self.paths.knows(workspace)) {
                                    let relist = Status::expired("workspace paths that were missing are known now; list again");
                                    writer.send(relist.to_event()).await;
            return Ok(());
                                }
                                writer.send(repairs).await;
                                pause = MAX_RETRY.min(pause * 2);
                                retry = Instant::now() + pause;
                            }
                        }
        }
    }

    async fn stamp(&mut self, events: &[Bytes]) -> Result<Vec<u8>, Malformed> {
        let mut parsed = Vec::with_capacity(events.len());
        for raw in events {
            let Event { kind, object } = Event::parse(raw)?;
            let inner = if kind == EventType::Error { None } else { Some(self.events.unwrap_table(object)?) };
            let item =
                inner.map(|inner| Item::parse_optional(inner, self.events.is_table())).transpose()?.flatten();
            parsed.push((kind, inner.zip(item)));
        }
        let bindings = parsed.iter().filter(|(kind, _)| *kind != EventType::Bookmark);
        let bindings: Vec<&Item<'_>> = bindings.filter_map(|(_, found)| Some(&found.as_ref()?.1)).collect();
        self.paths.look_up(bindings).await?;

        let mut out = Vec::new();
        for (raw, (kind, found)) in events.iter().zip(&parsed) {
            if let Some((_, item)) = found {
                self.position = item.resource_version()?.map(Into::into);
            }
            match found.as_ref().filter(|_| *kind != EventType::Bookmark) {
                Some((inner, item)) => {
                    self.write(*kind, item, &mut out)?;
                    self.remember(*kind, item, inner)?;
                }
                None => out.extend([raw, &b"\n"[..]].concat()),
            }
        }
        Ok(out)
    }

    fn write(&mut self, kind: EventType, item: &Item<'_>, out: &mut Vec<u8>) -> Result<(), Malformed> {
        let mut stamped = Vec::new();
        write_stamped(item, self.paths.of(item)?, &mut stamped)?;
        self.events.event(kind, &stamped, &item.resource_version()?.unwrap_or_default(), out);
        Ok(())
    }

    fn remember(&mut self, kind: EventType, item: &Item<'_>, raw: &[u8]) -> Result<(), Malformed> {
        let Some(workspace) = self.paths.workspace_of(item)? else {
            return Ok(());
        };
        let key = (workspace.into_owned(), item.name()?.into_owned());
        self.held_bytes -= self.unstamped.remove(&key).map_or(0, |earlier| earlier.len());
        if kind == EventType::Deleted || self.paths.knows(&key.0) {
            return Ok(());
        }
        if self.held_bytes <= MAX_HELD_BYTES {
            self.held_bytes += raw.len();
            self.unstamped.insert(key, raw.to_vec());
        } else if self.overflowed.len() < MAX_OVERFLOWED {
            self.overflowed.insert(key.0);
        }
        Ok(())
    }

    /// Resends each object whose path is now known as MODIFIED, with its resourceVersion unchanged.
    async fn repair(&mut self) -> Result<Vec<u8>, Malformed> {
        let waiting = self.unstamped.keys().map(|(workspace, _)| workspace).chain(&self.overflowed);
        self.paths.look_up_workspaces(waiting.cloned().collect()).await;
        let known = self.unstamped.extract_if(.., |(workspace, _), _| self.paths.knows(workspace));
        let known: Vec<Vec<u8>> = known.map(|(_, raw)| raw).collect();
        let mut out = Vec::new();
        for raw in &known {
            self.held_bytes -= raw.len();
            METRICS.synthetic.of(EventType::Modified.as_str()).inc();
            self.write(EventType::Modified, &Item::parse(raw, self.events.is_table())?, &mut out)?;
        }
        // Those events have old resourceVersions, so a bookmark restores the client's resume point.
        if let Some(position) = self.position.as_ref().filter(|_| self.bookmarks && !known.is_empty()) {
            self.events.bookmark(position, false, &mut out);
        }
        Ok(out)
    }
}
