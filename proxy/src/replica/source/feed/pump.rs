//! Runs one watch on a source, and fills a ring buffer for as long as it has readers.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Topic,
    ring::{Change, Ring, STEP_BYTES},
};
use crate::{
    api::request::Verb,
    metrics::{Counted, METRICS},
    rewrite::{Event, EventType, WatchSplitter},
    sync::lock,
    upstream::{Error, Reader},
};

/// The source's watch is renewed this often, which also replaces one that has gone silent.
const RENEW_SECONDS: u64 = 300;
/// The timeout of a watch that only fetches a bookmark. The server sends one two seconds before a timeout.
const BRIEF_SECONDS: u64 = 4;
const OVERDUE: Duration = Duration::from_secs(3);
const HEALTHY_WATCH: Duration = Duration::from_secs(1);
/// The bounds on a ring's capacity, which is `STEP_BYTES` for each reader.
const MIN_RING_BYTES: u64 = 256 << 10;
const MAX_RING_BYTES: u64 = 8 << 20;

/// One watch on a source. Dropping it closes the watch.
pub struct Feed {
    pub shared: Arc<Shared>,
    _pumping: AbortOnDropHandle<()>,
}

pub struct Shared {
    pub ring: Mutex<Ring>,
    /// The feed's state. Each reader has a receiver, which is also notified of new events.
    pub phase: watch::Sender<Phase>,
    pub room: Notify,
    pub columns: OnceLock<Bytes>,
}

#[derive(Clone)]
pub enum Phase {
    Opening,
    Open,
    Refused(Error),
    Ended(Result<(), Error>),
}

impl Feed {
    /// With `is_brief`, the watch is short and is not renewed.
    pub fn start(topic: Arc<Topic>, from: u64, is_brief: bool) -> Arc<Self> {
        let shared = Arc::new(Shared {
            ring: Mutex::new(Ring::after(from)),
            phase: watch::Sender::new(Phase::Opening),
            room: Notify::new(),
            columns: OnceLock::new(),
        });
        let pumping = tokio::spawn(shared.clone().pump(topic, is_brief));
        Arc::new(Self { shared, _pumping: AbortOnDropHandle::new(pumping) })
    }
}

impl Shared {
    async fn pump(self: Arc<Self>, topic: Arc<Topic>, is_brief: bool) {
        /// Tells the readers that the feed has ended, even after a panic.
        struct End<'a>(&'a Shared, Result<(), Error>);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.phase.send_modify(|phase| {
                    *phase = match (&*phase, self.1.clone()) {
                        (Phase::Opening, Err(error)) => Phase::Refused(error),
                        (_, outcome) => Phase::Ended(outcome),
                    }
                });
            }
        }
        let mut end = End(&self, Err(Error::Broken("the watch on the source was dropped".into())));
        let _counted = Counted::new(&METRICS.source_watches);
        end.1 = loop {
            let started = Instant::now();
            match self.watch(&topic, if is_brief { BRIEF_SECONDS } else { RENEW_SECONDS }).await {
                // An early end can mean that the type has changed, so the feed and its columns end too.
                Ok(()) if started.elapsed() + OVERDUE > Duration::from_secs(RENEW_SECONDS) => {}
                outcome => break outcome,
            }
        };
    }

    async fn watch(&self, topic: &Topic, seconds: u64) -> Result<(), Error> {
        let from = lock(&self.ring).head();
        let query = topic.query.clone().with("resourceVersion", from).with("timeoutSeconds", seconds);
        let target = format!("{}{query}", topic.collection);
        let chunks =
            Box::pin(topic.origin.send(&topic.version, &target, topic.format.accept(Verb::Watch))).await?;
        let (mut events, opened) = (Reader::<WatchSplitter>::new(chunks), Instant::now());
        self.phase.send_replace(Phase::Open);
        let overdue = opened + Duration::from_secs(seconds) + OVERDUE;
        while let Ok(next) = timeout_at(overdue, events.wait()).await
            && let Some(batch) = next?
        {
            batch.iter().try_for_each(|raw| self.take(raw, topic))?;
            self.phase.send_modify(|_| {});
            while !lock(&self.ring).has_room() {
                self.room.notified().await;
            }
        }
        match opened.elapsed() > HEALTHY_WATCH {
            true => Ok(()),
            false => Err(Error::Broken("the source ended the watch at once".into())),
        }
    }

    fn take(&self, raw: &[u8], topic: &Topic) -> Result<(), Error> {
        let event = Event::parse(raw)?;
        if event.kind == EventType::Error {
            return Err(Error::refusal(StatusCode::INTERNAL_SERVER_ERROR, event.object));
        }
        let (change, columns) = Change::parse(event, topic.format.is_table(), &topic.edits)?;
        if let Some(columns) = columns {
            self.columns.get_or_init(|| Bytes::copy_from_slice(columns));
        }
        let capacity = STEP_BYTES * self.phase.receiver_count() as u64;
        lock(&self.ring).push(change, capacity.clamp(MIN_RING_BYTES, MAX_RING_BYTES));
        Ok(())
    }
}
