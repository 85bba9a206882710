//! Limits the concurrent lists of one source workspace, so that clients who start together do not overload it.

use std::time::Duration;

use http::StatusCode;
use tokio::{sync::oneshot, time::timeout};

use crate::{
    fair_semaphore::FairSemaphore,
    metrics::METRICS,
    upstream::{Chunks, Error},
};

const QUEUE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a list counts once its body has begun. Without this bound, a slow reader would hold up others.
const MAX_STREAMING: Duration = Duration::from_secs(2);

pub struct ListLimit(FairSemaphore);

impl ListLimit {
    /// One consumer gets a quarter of `concurrent` at most.
    pub(super) fn new(concurrent: usize) -> Self {
        Self(FairSemaphore::new(concurrent, concurrent.div_ceil(4)))
    }

    pub async fn run(
        &self,
        consumer: &str,
        list: impl Future<Output = Result<Chunks, Error>>,
    ) -> Result<Chunks, Error> {
        let Ok(permit) = timeout(QUEUE_TIMEOUT, self.0.acquire(consumer)).await else {
            METRICS.throttled.of("sourceLists").inc();
            return Err(Error::refused(StatusCode::TOO_MANY_REQUESTS, "other lists fill limits.sourceLists"));
        };
        let chunks = list.await?;
        let (reading, finished) = oneshot::channel::<()>();
        tokio::spawn(async move { drop((timeout(MAX_STREAMING, finished).await, permit)) });
        Ok(chunks.with_guard(reading))
    }
}
