//! Spreads out the 410s of watches that end at the same time, so that their clients do not all list the
//! provider at once.

use std::time::Duration;

use crate::{config::LiveLimits, metrics::METRICS, rate::Bucket};

/// This many 410s a second are sent without delay.
const UNDELAYED_PER_SECOND: u32 = 10;

pub struct Relists {
    undelayed: Bucket,
    limits: LiveLimits,
}

impl Relists {
    pub fn new(limits: LiveLimits) -> Self {
        Self { undelayed: Bucket::default(), limits }
    }

    /// Counts one 410, and returns how long to delay it.
    pub fn delay(&self) -> Duration {
        METRICS.relists.inc();
        if self.undelayed.take(UNDELAYED_PER_SECOND) {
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
