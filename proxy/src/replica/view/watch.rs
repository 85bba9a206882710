//! A watch of a view: follows the source, the consumer's namespaces and its own objects, and writes the events.

mod dispatch;
mod output;
mod own_events;
mod source_events;
mod start;
mod state;

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
pub use dispatch::Dispatchers;
use futures_util::future::{OptionFuture, select_all};
use output::Output;
use own_events::OwnEvents;
use source_events::SourceEvents;
use start::Opened;
use state::WatchState;
use tokio::time::{Instant, sleep_until};

use super::ViewRead;
use crate::{
    api::{
        Response, Status,
        body::{self, Backlog, Writer},
        json_response,
    },
    auth::AccessReview,
    replica::{
        Freshness, Replicas,
        present::check_scope,
        source::Change,
        watch::{Lifetime, PART_BYTES, Stop, TICK},
    },
    rewrite::EventType,
};

/// Some servers advance bookmarks only after a list. A watch whose own revision stands still for this long
/// makes one, so that its client can resume before that revision is compacted.
const ADVANCE_AFTER: Duration = Duration::from_secs(90);

struct Driver<'w> {
    replicas: &'w Replicas,
    read: &'w mut ViewRead,
    state: WatchState,
    output: Output<'w>,
    /// The own revisions at the last tick that found them changed, and the time of that tick.
    own_progress: (Option<[u64; 2]>, Instant),
}

enum Input {
    Source(Vec<Change>),
    /// From the watch with this index in `ViewCursor::own`.
    Own(usize, Vec<Bytes>),
}

pub async fn serve(
    replicas: Arc<Replicas>,
    mut read: Box<ViewRead>,
    review: Box<AccessReview>,
) -> Result<Response, Status> {
    let opened = Box::new(start::open(&mut read).await?);
    read.source.origin.trace = None;
    let backlog = Backlog::new();
    read.own.is_none().then(|| backlog.set(PART_BYTES));
    let mut response = json_response(body::streamed(async move |writer| {
        let lifetime = Lifetime::of(&read.source, read.projection.replicas.iter().cloned().collect());
        let streaming = pin!(Driver::run(&replicas, &mut read, opened, &writer, lifetime.deadline));
        lifetime.run(&replicas, &review, &writer, streaming).await
    }));
    response.extensions_mut().insert(backlog);
    Ok(response)
}

impl<'w> Driver<'w> {
    async fn run(
        replicas: &'w Replicas,
        read: &'w mut ViewRead,
        opened: Box<Opened>,
        writer: &'w Writer,
        deadline: Option<Instant>,
    ) -> Result<(), Stop> {
        let (state, output) = Box::pin(opened.send_initial_events(read, writer)).await?;
        let mut own = Box::pin(OwnEvents::open(read, state.own)).await?;
        let mut source = SourceEvents::new(replicas, read, &state);
        let mut driver = Self { replicas, read, own_progress: (state.own, Instant::now()), state, output };
        let mut next_tick = Instant::now() + TICK;
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            Box::pin(driver.follow_consumer()).await?;
            let bindings = driver.read.bindings.iter().map(|watch| Box::pin(watch.bindings.changed()));
            let bindings = OptionFuture::from((bindings.len() > 0).then(|| select_all(bindings)));
            let withdrawal = driver.read.withdrawal.clone().map(|it| Box::pin(it.0.cancelled_owned()));
            let input = tokio::select! {
                biased;
                Some(()) = OptionFuture::from(withdrawal) => continue,
                () = driver.read.source.changed() => continue,
                Some(_) = bindings => continue,
                () = sleep_until(deadline.map_or(next_tick, |deadline| deadline.min(next_tick))) => {
                    next_tick = Instant::now() + TICK;
                    Box::pin(driver.tick()).await?;
                    continue;
                }
                events = own.next() => match events {
                    Ok(Some((index, events))) => Input::Own(index, events),
                    // As without the proxy, the client's watch ends with the server's.
                    Ok(None) | Err(_) => break,
                },
                changes = source.next(driver.read, &driver.state) => Input::Source(changes?),
            };
            Box::pin(driver.relay(input)).await?;
        }
        driver.output.bookmark(driver.state.cursor(), false);
        Box::pin(driver.output.flush()).await;
        Ok(())
    }

    /// Sends the events for a change to the consumer's namespaces, and ends the watch if an APIBinding or a Share is gone.
    async fn follow_consumer(&mut self) -> Result<(), Stop> {
        let (read, state) = (&mut *self.read, &mut self.state);
        let namespaces = read.source.namespaces()?;
        let mut lost = usize::from(!read.source.is_bound()?);
        for binding in &mut read.bindings {
            lost += usize::from(!binding.is_bound()?);
        }
        let from = state.cursor();
        let is_withdrawn = read.withdrawal.as_ref().is_some_and(|it| it.0.is_cancelled());
        if lost > 0 || is_withdrawn {
            // A relist would get 404, and leave the objects in the client's cache.
            if (is_withdrawn || lost >= read.projection.replicas.len()) && read.own.is_none() {
                let all = state.shown_namespaces(EventType::Deleted);
                self.output.send_namespaces(state, &read.projection, all, Some(from)).await?;
                self.output.end_batch(None).await?;
                self.output.flush().await;
            }
            return Err(if lost > 0 {
                Stop::unbound()
            } else {
                Stop::relist("the workspace no longer gets any Share of this type")
            });
        }
        let changed = state.observe(namespaces);
        if !changed.is_empty() {
            self.output.send_namespaces(state, &read.projection, changed, Some(from)).await?;
            if !self.output.end_batch(Some(state.cursor())).await? {
                self.output.bookmark(state.cursor(), false);
            }
            self.output.flush().await;
        }
        Ok(())
    }

    async fn relay(&mut self, input: Input) -> Result<(), Stop> {
        let outcome = async {
            match input {
                Input::Source(changes) => {
                    for change in changes {
                        self.relay_change(change).await?;
                    }
                }
                Input::Own(index, events) => {
                    for event in events {
                        self.output.relay_own(self.read, &mut self.state, index, &event).await?;
                    }
                }
            }
            Ok(())
        };
        let outcome = outcome.await;
        self.output.flush().await;
        outcome
    }

    async fn relay_change(&mut self, change: Change) -> Result<(), Stop> {
        let from = self.state.cursor();
        change.object.iter().try_for_each(|it| check_scope(it.namespace(), &self.state.view.scope))?;
        for event in self.state.apply(&self.read.projection, &change)? {
            self.output.push(event, Some(from)).await?;
        }
        self.output.end_batch(Some(self.state.cursor())).await?;
        if change.kind == EventType::Bookmark {
            self.output.bookmark(self.state.cursor(), false);
        }
        Ok(())
    }

    /// Keeps the revisions in the cursor ahead of compaction, and looks for a type that the consumer has gained.
    async fn tick(&mut self) -> Result<(), Stop> {
        let ViewRead { source, own, projection, resource, .. } = &*self.read;
        if source.origin.should_advance_bookmark(&resource.version) {
            tokio::spawn(source.source_revision());
        }
        let (revisions, since) = &mut self.own_progress;
        if let Some(own) = own.as_ref().filter(|_| since.elapsed() >= ADVANCE_AFTER) {
            tokio::spawn(own.selected.origin.revision(&own.selected.params()));
        }
        if std::mem::replace(revisions, self.state.own) != self.state.own || since.elapsed() >= ADVANCE_AFTER
        {
            *since = Instant::now();
        }
        if let Some(replica) = projection.replicas.first().filter(|it| it.spec.merge && own.is_none()) {
            let (own_types, workspaces) = (&self.replicas.own_types, &self.replicas.services.workspaces);
            let served = own_types.find(workspaces, replica, &source.consumer, Freshness::Cached).await;
            let has_scope = |namespaced: bool| namespaced || resource.namespace.is_none();
            if served
                .ok()
                .flatten()
                .is_some_and(|it| it.version(&resource.version).is_some() && has_scope(it.namespaced))
            {
                return Err(Stop::relist(&format!("the workspace now serves {} itself", replica.resource())));
            }
        }
        Ok(())
    }
}
