//! A token bucket in one atomic integer. Each call passes the rate, so a reload can change it without new
//! buckets.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

const SECOND: u64 = 1_000_000_000;
/// The largest burst: a full bucket holds the tokens for this many nanoseconds.
const BURST: u64 = 2 * SECOND;

/// Stores the time at which the bucket will be full again. In all methods, a rate of 0 means no limit.
#[derive(Default)]
pub struct Bucket(AtomicU64);

impl Bucket {
    pub fn take(&self, per_second: u32) -> bool {
        per_second == 0
            || self.0.fetch_update(Relaxed, Relaxed, |full_at| after_taking(full_at, per_second)).is_ok()
    }

    pub fn has_token(&self, per_second: u32) -> bool {
        per_second == 0 || after_taking(self.0.load(Relaxed), per_second).is_some()
    }

    pub fn give_back(&self, per_second: u32) {
        let cost = SECOND.checked_div(per_second.into()).unwrap_or(0);
        self.0.update(Relaxed, Relaxed, |full_at| full_at.saturating_sub(cost));
    }
}

/// Returns when the bucket will be full again if one more token is taken, or `None` if it has no token.
fn after_taking(full_at: u64, per_second: u32) -> Option<u64> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let now = tokio::time::Instant::now().into_std().saturating_duration_since(*START).as_nanos() as u64;
    Some(full_at.max(now) + SECOND / u64::from(per_second)).filter(|full_at| *full_at <= now + BURST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn bursts_are_two_seconds_worth_and_refill_at_the_rate() {
        let bucket = Bucket::default();
        let drain = || (0..100).take_while(|_| bucket.take(10)).count();
        assert_eq!(drain(), 20);
        bucket.give_back(10);
        assert_eq!(drain(), 1);
        tokio::time::sleep(std::time::Duration::from_millis(550)).await;
        assert_eq!(drain(), 5);
        assert!(!bucket.has_token(10) && bucket.take(0));
    }
}
