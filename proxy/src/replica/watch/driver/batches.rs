//! The events that a watch builds from lists: its initial ones, and those for a change of namespaces or a lost binding.

use std::sync::Arc;

use super::{CatchUp, Driver, PART_BYTES};
use crate::{
    api::body::{Backlog, Pieces},
    metrics::METRICS,
    replica::{
        merge::{Batch, BatchEvent},
        options::Start,
        present::Versions,
        source::SourceObject,
        watch::{Stop, listed::Listed},
    },
    rewrite::{EventType, Malformed},
};

pub type Object = Arc<SourceObject>;

/// With more changed namespaces than this, one list across all namespaces is cheaper than a list for each.
const MAX_SEPARATE_LISTS: usize = 8;

impl Driver<'_> {
    pub(super) async fn send_initial_events(&mut self, list: Listed) -> Result<(), Stop> {
        let watch_list = self.read.options.start == Start::WatchList;
        let mut batch = Batch::initial(self.read.view.clone(), watch_list);
        let revision = self.send_list(&mut batch, list).await?;
        self.read.source_exists()?;
        self.finish(batch, revision, watch_list).await
    }

    /// Sends DELETED for every object that the client has, if the source can still list them at its revision.
    pub(super) async fn delete_all(&mut self) -> Result<(), Stop> {
        let (mut batch, revision) = (self.merge.delete_all(), self.merge.source);
        let list =
            self.read.list_shared(self.lists, self.read.resource.namespace.as_deref(), revision).await?;
        self.send_list(&mut batch, list.into()).await?;
        self.send_last(batch.finish(revision).1).await
    }

    pub(super) async fn send_change(&mut self, mut batch: Box<Batch<Object>>) -> Result<(), Stop> {
        let revision = self.merge.source;
        let changed = batch.namespaces();
        if let Some(objects) = self.read.copy().and_then(|copy| copy.select_at(&changed, revision)) {
            self.send_list(&mut batch, Listed::Copy(objects)).await?;
            self.catch_up = CatchUp::Untried;
            return self.finish(*batch, revision, false).await;
        }
        let lists = if changed.len() > MAX_SEPARATE_LISTS {
            vec![None]
        } else {
            changed.into_iter().map(Some).collect()
        };
        let listed = async {
            for namespace in lists {
                let list = self.read.list_shared(self.lists, namespace.as_deref(), revision).await?;
                if self.send_list(&mut batch, list.into()).await? != revision {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let exact = match listed.await {
            Err(Stop::Source(error)) if matches!(error.code(), Some(400 | 422)) => Ok(false),
            exact => exact,
        };
        if let Ok(exact) = exact {
            self.read.origin.history.set_degraded(!exact);
        }
        match exact {
            Ok(true) => {
                (self.catch_up, self.outage) = (CatchUp::Untried, None);
                self.finish(*batch, revision, false).await
            }
            Ok(false) => {
                Err(Stop::relist("a namespace changed, and the source cannot list at a past revision"))
            }
            Err(Stop::Source(_)) if batch.has_sent_events() => {
                Err(Stop::relist("the source failed while a namespace change was sent"))
            }
            Err(Stop::Source(error)) if error.code() == Some(410) && self.catch_up == CatchUp::Untried => {
                self.catch_up = CatchUp::Until(self.read.source_revision().await?);
                self.source = None;
                Ok(())
            }
            Err(stop) => Err(stop),
        }
    }

    /// Streams a list through a batch, and returns the list's revision.
    async fn send_list(&mut self, batch: &mut Batch<Object>, mut list: Listed) -> Result<u64, Stop> {
        self.backlog.set(if matches!(list, Listed::Copy(_)) {
            PART_BYTES
        } else {
            Backlog::OF_UPSTREAM_RESPONSE
        });
        let is_initial = !self.is_past_initial_events;
        loop {
            let wanted = |namespace: Option<&str>| {
                let is_wanted = batch.affects(namespace);
                METRICS.hidden.inc_by((is_initial && !is_wanted).into());
                is_wanted
            };
            let Some(objects) = list.next(self.read, wanted).await? else { return Ok(list.revision()?) };
            self.writer.ready().await;
            let mut out = Pieces::default();
            for object in objects {
                if let Some(event) = batch.push(object.namespace(), object.revision, object.clone()) {
                    self.write_listed(event, &mut out)?;
                }
            }
            self.writer.send(out).await;
        }
    }

    async fn finish(&mut self, batch: Batch<Object>, revision: u64, watch_list: bool) -> Result<(), Stop> {
        let (merge, last) = batch.finish(revision);
        self.merge = merge;
        // If there is no event to carry the new cursor, send a bookmark.
        let needs_bookmark = watch_list || last.is_none() || self.read.versions == Versions::Writable;
        self.send_last(last).await?;
        if needs_bookmark {
            self.send_bookmark(watch_list).await;
        }
        Ok(())
    }

    async fn send_last(&mut self, last: Option<BatchEvent<Object>>) -> Result<(), Stop> {
        let mut out = Pieces::default();
        last.map(|last| self.write_listed(last, &mut out)).transpose()?;
        self.writer.send(out).await;
        Ok(())
    }

    /// Writes an event for a listed object. DELETED means that the object is now hidden, so its data is left out.
    fn write_listed(&mut self, event: BatchEvent<Object>, out: &mut Pieces) -> Result<(), Malformed> {
        let BatchEvent { kind, item, cursor } = event;
        if self.is_past_initial_events {
            METRICS.synthetic.of(kind.as_str()).inc();
        }
        let version = self.read.event_version(&item, cursor);
        if kind == EventType::Deleted {
            return self.read.write_tombstone(kind, &item.template, &version, out);
        }
        self.read.write_event(kind, &item.template, &version, out);
        Ok(())
    }
}
