//! Caps the lists of one source, so that clients who all start at once reach the provider in turn.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use http::StatusCode;
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

use crate::{
    metrics::METRICS,
    upstream::{Chunks, Error},
};

const MAX_WAIT: Duration = Duration::from_secs(20);
/// How long a list keeps its turn once its answer has begun. Longer, and a slow reader would hold up others.
const MAX_STREAMING: Duration = Duration::from_secs(2);
/// Workspaces share these by hash, so that their number is fixed.
const CONSUMERS: usize = 1_024;

#[derive(Clone)]
pub struct Lists {
    all: Arc<Semaphore>,
    /// A quarter of `all` each, so that no workspace can fill it.
    by_consumer: Arc<[Arc<Semaphore>]>,
    keys: RandomState,
}

impl Lists {
    pub(super) fn new(at_once: usize) -> Self {
        let turns = |count| Arc::new(Semaphore::new(count));
        let by_consumer = (0..CONSUMERS).map(|_| turns(at_once.div_ceil(4))).collect();
        Self { all: turns(at_once), by_consumer, keys: RandomState::new() }
    }

    pub async fn in_turn(
        &self,
        consumer: &str,
        list: impl Future<Output = Result<Chunks, Error>>,
    ) -> Result<Chunks, Error> {
        let own = self.by_consumer[self.keys.hash_one(consumer) as usize % CONSUMERS].clone();
        let turn = async { (own.acquire_owned().await, self.all.clone().acquire_owned().await) };
        let Ok(turn) = timeout(MAX_WAIT, turn).await else {
            METRICS.throttled.of("sourceLists").inc();
            let message = "other lists fill limits.sourceLists".into();
            return Err(Error::Refused { code: StatusCode::TOO_MANY_REQUESTS, message });
        };
        let chunks = list.await?;
        let (reading, read) = oneshot::channel::<()>();
        tokio::spawn(async move { drop((timeout(MAX_STREAMING, read).await, turn)) });
        Ok(chunks.holding(reading))
    }
}
