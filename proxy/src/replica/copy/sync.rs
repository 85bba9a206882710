//! The task that loads one copy, keeps it current from the shared watch, and drops it when it must not be served.

mod stop;

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use stop::Stop;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    memory::{DoesNotFit, Memory, Reservation},
    state::{Contents, Loaded, Phase, Shared, Summary},
};
use crate::{
    api::api_version,
    log::warn_once,
    replica::{
        present::LIST_FIELDS,
        source::{CommonEdits, Feeds, SourceObject, Sources, Topic},
    },
    rewrite::{AgeColumns, Item, ListMeta, ListPart, ListSplitter, Malformed, TypeMeta},
    sync::lock,
    upstream::{Backoff, Error, Reader},
    workspace::{Follower, Freshness, TrackerError},
};

const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// After a watch has lasted this long, the next failure starts with the shortest delay again.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);
/// How often the copy checks that the proxy may still list its objects. That list also moves an idle
/// type's bookmarks ahead of compaction.
const PROBE_INTERVAL: Duration = Duration::from_secs(55);
/// A copy that cannot be used is loaded again after this long, or as soon as more memory is free.
const RETRY_UNUSABLE: Duration = Duration::from_secs(600);
const TICK: Duration = Duration::from_secs(1);

pub struct Syncer {
    pub shared: Arc<Shared>,
    pub sources: Arc<Sources>,
    pub feeds: Feeds,
    pub memory: Arc<Memory>,
}

impl Syncer {
    pub async fn run(self) {
        let (shared, mut backoff) = (&self.shared, Backoff::up_to(MAX_BACKOFF));
        loop {
            let started = Instant::now();
            let Err(stop) = self.keep().await;
            let (phase, message) = match &stop {
                Stop::Interrupted(error) => (Phase::Unavailable, error.to_string()),
                Stop::Dropped(why) => (Phase::Unavailable, why.clone()),
                Stop::DoesNotFit(DoesNotFit { room }) => {
                    let kibibytes = room >> 10;
                    let limit = match shared.replica.spec.share {
                        Some(_) => "limits.cacheMegabytes or limits.shareMegabytes",
                        None => "limits.cacheMegabytes",
                    };
                    (
                        Phase::TooLarge,
                        format!("it needs more than the {kibibytes} KiB that {limit} leaves it"),
                    )
                }
                Stop::UnknownDates => (Phase::Unavailable, "its Tables have dates other than the age".into()),
            };
            if !matches!(stop, Stop::UnknownDates) {
                let (name, version) = (&shared.replica.spec.name, &shared.variant.version);
                let held = if shared.variant.format.is_table() { "Tables" } else { "objects" };
                warn_once(&format!("replica {name:?} has no copy of its {version} {held}: {message}"));
            }
            shared.unload(phase, message);
            shared.replica.observed.source_lost.notify_one();
            if started.elapsed() > PROBE_INTERVAL {
                backoff.reset();
            }
            match stop {
                Stop::DoesNotFit(DoesNotFit { room }) => self.wait_for_more_than(room).await,
                Stop::UnknownDates => sleep(RETRY_UNUSABLE).await,
                // Reads go to the source meanwhile, so none is waiting for the next attempt.
                Stop::Interrupted(error) => sleep(backoff.after(&error)).await,
                Stop::Dropped(_) => sleep(backoff.next()).await,
            }
        }
    }

    async fn wait_for_more_than(&self, room: usize) {
        let deadline = Instant::now() + RETRY_UNUSABLE;
        // Some slack, so that small changes to other copies do not make this one load in vain.
        while self.memory.room() <= room + room / 8 + 4_096 && Instant::now() < deadline {
            sleep(TICK).await;
        }
    }

    /// Runs until the copy has to be dropped.
    async fn keep(&self) -> Result<Infallible, Stop> {
        let source = self.sources.info(&self.shared.replica, Freshness::Cached).await?;
        let existence = self.sources.workspaces.trackers.follow(&source.workspace, false).await?;
        let (contents, dropped, outdated) = Default::default();
        let loaded = Arc::new(Loaded { source, contents, dropped, outdated });
        tokio::select! {
            biased;
            stop = self.keep_current(&loaded) => stop,
            stop = self.expire(existence) => stop,
            stop = self.probe(&loaded) => stop,
        }
    }

    async fn keep_current(&self, loaded: &Arc<Loaded>) -> Result<Infallible, Stop> {
        let (mut reservation, mut backoff) = (self.memory.reservation(), Backoff::up_to(MAX_BACKOFF));
        let mut needs_list = true;
        loop {
            let attempt = async {
                if needs_list {
                    self.list(loaded, &mut reservation).await?;
                    needs_list = false;
                }
                tokio::select! {
                    biased;
                    () = loaded.outdated.notified() => {
                        Err(Error::Broken("its revision has expired".into()).into())
                    }
                    stop = self.watch(loaded, &mut reservation) => stop,
                }
            };
            let error = match attempt.await {
                Err(Stop::Interrupted(error)) => error,
                stop => return stop,
            };
            // A server also ends its watches when a CRD changes, which can change every object's defaults
            // and columns. So only a watch that was refused as too busy is resumed without a list.
            needs_list |= error.code() != Some(429);
            let was_current_for = self.shared.set_interrupted(&error);
            (was_current_for > HEALTHY_AFTER).then(|| backoff.reset());
            (!was_current_for.is_zero()).then(|| self.sources.doubted.notify_one());
            loaded.source.workspace.backend.own.outage.wait(&mut backoff, &error, &self.shared.needed).await;
        }
    }

    async fn list(&self, loaded: &Loaded, reservation: &mut Reservation) -> Result<(), Stop> {
        let (params, edits) = (self.shared.params(), self.edits(loaded));
        // All copies count as one consumer, so that they do not load all at once after a start.
        let list = loaded.source.lists.run("", loaded.source.origin.list(&params)).await?;
        let mut list = Reader::<ListSplitter>::new(list);
        let (mut contents, mut meta) = (Contents::default(), None);
        while let Some(parts) = list.next().await? {
            for part in parts {
                match part {
                    ListPart::Item { raw, is_row, .. } => {
                        let object = edits.object(&Item::parse(&raw, is_row)?)?;
                        check_scope(loaded, &object)?;
                        contents.objects.insert(reuse_if_unchanged(loaded, object));
                    }
                    ListPart::Field(key, raw) if key == "metadata" => meta = Some(ListMeta::parse(&raw)?),
                    ListPart::Field(key, raw) if LIST_FIELDS.contains(&&*key) => {
                        if key == "columnDefinitions" {
                            contents.ages = AgeColumns::of(&raw).ok_or(Stop::UnknownDates)?;
                        }
                        contents.fields.push((key, Bytes::copy_from_slice(&raw)));
                    }
                    _ => {}
                }
            }
            reservation.grow_to(contents.objects.bytes)?;
        }
        contents.objects.finish_list(ListMeta::complete_revision(meta)?);
        self.check_source(loaded).await?;
        reservation.resize(contents.objects.bytes)?;
        // The old contents are freed after the lock is released.
        let _old = std::mem::replace(&mut *lock(&loaded.contents), contents);
        Ok(())
    }

    /// Checks that a list was one of the same workspace and scope. kcp sends an empty list for a workspace
    /// that it does not have, and an empty list does not show the type's scope.
    async fn check_source(&self, loaded: &Loaded) -> Result<(), Stop> {
        self.sources.workspaces.trackers.follow(&loaded.source.workspace, false).await?;
        let source = self.sources.info(&self.shared.replica, Freshness::Cached).await?;
        let is_same = source.workspace.name == loaded.source.workspace.name
            && source.served.namespaced == loaded.source.served.namespaced;
        if is_same { Ok(()) } else { Err(Stop::Dropped("its source or its type has been replaced".into())) }
    }

    async fn watch(&self, loaded: &Arc<Loaded>, reservation: &mut Reservation) -> Result<Infallible, Stop> {
        let group = self.feeds.group(Topic::new(
            loaded.source.origin.clone(),
            self.shared.params(),
            self.edits(loaded),
        ));
        loop {
            let revision = lock(&loaded.contents).objects.revision;
            let mut events = group.subscribe(revision).await?;
            self.shared.set_current(loaded);
            while let Some(changes) = events.next().await? {
                changes.iter().flat_map(|it| &it.object).try_for_each(|it| check_scope(loaded, it))?;
                let bytes = {
                    let objects = &mut lock(&loaded.contents).objects;
                    changes.iter().for_each(|change| objects.apply(change));
                    objects.memory()
                };
                reservation.resize(bytes)?;
                self.shared.set_current(loaded);
            }
            if events.has_ended() {
                return Err(Error::Broken("the source ended the watch".into()).into());
            }
        }
    }

    /// Returns when the source's workspace is gone, when the copy has been stale for too long, or when a
    /// reload has lowered the memory limit below what the copies take.
    async fn expire(&self, mut existence: Follower) -> Result<Infallible, Stop> {
        let mut ticks_in_excess = 0;
        loop {
            let Summary { phase, age, bytes, .. } = self.shared.summary();
            // A copy that makes enough room goes first. The smaller ones go only if there is none.
            let excess = self.memory.excess();
            ticks_in_excess = if excess > 0 { ticks_in_excess + 1 } else { 0 };
            let has_to_go = excess > 0 && (bytes >= excess || bytes > 0 && ticks_in_excess > 2);
            let limit = Duration::from_secs(self.memory.limits.load().stale_seconds);
            match existence.current() {
                Err(error) if phase == Phase::Current || matches!(error, TrackerError::Gone(_)) => {
                    return Err(Stop::Dropped(error.to_string()));
                }
                _ if phase == Phase::Stale && age >= limit => {
                    return Err(Stop::Dropped(format!("its source has been unreachable for {limit:?}")));
                }
                _ if has_to_go => return Err(DoesNotFit { room: bytes.saturating_sub(excess) }.into()),
                _ => {}
            }
            tokio::select! {
                biased;
                () = existence.changed() => {}
                () = sleep(TICK) => {}
            }
        }
    }

    /// Returns when the source refuses the proxy. An open watch would go on, since a server authorizes it only once.
    async fn probe(&self, loaded: &Loaded) -> Result<Infallible, Stop> {
        loop {
            let next = Instant::now() + PROBE_INTERVAL;
            sleep(TICK).await;
            tokio::select! {
                biased;
                () = sleep_until(next) => {}
                () = self.shared.suspected.notified() => {}
            }
            if self.shared.summary().phase != Phase::Current {
                continue;
            }
            // This list spares the open watches theirs.
            loaded.source.origin.should_advance_bookmark(&self.shared.variant.version);
            let known = lock(&loaded.contents).objects.revision;
            match loaded.source.origin.revision(&self.shared.params()).await.map_err(Stop::from) {
                Ok(revision) if revision < known => {
                    return Err(Stop::Dropped("its source was restored".into()));
                }
                Ok(_) | Err(Stop::Interrupted(_)) => {}
                Err(stop) => return Err(stop),
            }
        }
    }

    fn edits(&self, loaded: &Loaded) -> CommonEdits {
        let (spec, version) = (&self.shared.replica.spec, &self.shared.variant.version);
        let kind = loaded.source.served.version(version).map(|version| version.kind().to_owned());
        let type_meta =
            TypeMeta { api_version: api_version(&spec.group, version), kind: kind.unwrap_or_default() };
        CommonEdits {
            type_meta: type_meta.in_format(self.shared.variant.format),
            keep_bookkeeping: self.shared.replica.reads.keep_bookkeeping,
            is_rerouted: true,
        }
    }
}

fn check_scope(loaded: &Loaded, object: &SourceObject) -> Result<(), Malformed> {
    let fits = object.namespace().is_some() == loaded.source.served.namespaced;
    if fits { Ok(()) } else { Err(Malformed::Field("namespace")) }
}

/// Shares an object with the contents that a new list replaces, so that the two do not take twice the memory.
fn reuse_if_unchanged(loaded: &Loaded, object: SourceObject) -> Arc<SourceObject> {
    let old =
        lock(&loaded.contents).objects.get(object.namespace().unwrap_or_default(), object.name()).cloned();
    old.filter(|old| old.revision == object.revision && old.template.as_bytes() == object.template.as_bytes())
        .unwrap_or_else(|| Arc::new(object))
}
