//! Detects idle connections.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use crate::sync::lock;

/// The number of a connection's open requests, and when the last one ended.
#[derive(Default)]
pub struct Activity(Mutex<(usize, Option<Instant>)>);

/// Counts as an open request until dropped.
pub struct OpenRequestGuard(Arc<Activity>);

impl Activity {
    pub fn begin(self: &Arc<Self>) -> OpenRequestGuard {
        lock(&self.0).0 += 1;
        OpenRequestGuard(self.clone())
    }

    /// Returns once no request has been open for `limit`, or if the first request does not arrive within `first`.
    pub async fn idle(&self, first: Duration, limit: Duration) {
        let start = Instant::now();
        loop {
            let deadline = match *lock(&self.0) {
                (0, None) => start + first,
                (0, Some(since)) => since + limit,
                _ => Instant::now() + limit,
            };
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline).await;
        }
    }
}

impl Drop for OpenRequestGuard {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.0);
        *activity = (activity.0 - 1, Some(Instant::now()));
    }
}
