//! Keeps watches that end together from all listing the provider together.

use std::time::Duration;

use crate::{config::LiveLimits, metrics::METRICS, rate::Bucket};

/// A lone 410 need not wait.
const PROMPT_PER_SECOND: u32 = 10;

pub struct Relists {
    prompt: Bucket,
    limits: LiveLimits,
}

impl Relists {
    pub fn new(limits: LiveLimits) -> Self {
        Self { prompt: Bucket::default(), limits }
    }

    /// How long to hold back one watch's 410.
    pub fn delay(&self) -> Duration {
        METRICS.relists.inc();
        if self.prompt.take(PROMPT_PER_SECOND) {
            Duration::ZERO
        } else {
            Duration::from_secs(self.limits.load().relist_spread_seconds).mul_f64(fastrand::f64())
        }
    }

    pub async fn wait(&self) {
        let delay = self.delay();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
    }
}
