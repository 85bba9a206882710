//! Caps the lists of one source, so that clients who all start at once reach the provider in turn.

use std::{sync::Arc, time::Duration};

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

#[derive(Clone)]
pub struct Lists(Arc<Semaphore>);

impl Lists {
    pub(super) fn new(at_once: usize) -> Self {
        Self(Arc::new(Semaphore::new(at_once)))
    }

    pub async fn in_turn(&self, list: impl Future<Output = Result<Chunks, Error>>) -> Result<Chunks, Error> {
        let Ok(turn) = timeout(MAX_WAIT, self.0.clone().acquire_owned()).await else {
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
