//! When a list or a watch that has failed is tried again.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, sleep},
};

use super::Error;

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// Neither a waiting request nor the server's recovery shortens a delay below this.
const SHORTEST_CUT: Duration = Duration::from_secs(2);
/// The bounds on the time between two retries to a server that is down. It grows with the outage.
const MIN_TURN: Duration = Duration::from_millis(100);
const MAX_TURN: Duration = Duration::from_secs(2);
/// The retries that have waited for a server's recovery are spread over this time.
const RECOVERY_SPREAD: Duration = Duration::from_millis(500);

/// Delays that double up to a bound. Each is random, so that those who failed together do not retry together.
#[derive(Clone, Copy)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

/// Whether a server is down, which all of one client's retries share.
#[derive(Default)]
pub struct Outage {
    /// Whether `state` has a start. Every response reads this, so it takes no lock.
    is_down: AtomicBool,
    state: watch::Sender<State>,
    turn: Mutex<()>,
}

#[derive(Clone, Copy, Default)]
struct State {
    since: Option<Instant>,
    /// The outages that have ended. One that is shorter than `SHORTEST_CUT` does not count, since a single
    /// shard that is down makes failures and successes alternate.
    recoveries: u64,
}

impl Backoff {
    pub const fn up_to(longest: Duration) -> Self {
        Self { next: FIRST_DELAY, longest }
    }

    pub fn reset(&mut self) {
        self.next = FIRST_DELAY;
    }

    pub fn next(&mut self) -> Duration {
        let delay = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = self.longest.min(self.next * 2);
        delay
    }

    /// The next delay, which is at least the error's `Retry-After`.
    pub fn after(&mut self, error: &Error) -> Duration {
        self.next() + error.retry_after()
    }
}

impl Outage {
    pub(super) fn record(&self, is_down: bool) {
        if self.is_down.load(Relaxed) == is_down {
            return;
        }
        self.state.send_modify(|state| {
            self.is_down.store(is_down, Relaxed);
            let has_lasted = state.since.is_some_and(|since| since.elapsed() >= SHORTEST_CUT);
            state.recoveries += u64::from(has_lasted && !is_down);
            state.since = is_down.then(|| state.since.unwrap_or_else(Instant::now));
        });
    }

    /// Waits for the next attempt after `error`. A request that needs the result notifies `needed`.
    /// While the server is down, the retries take turns, so their rate does not grow with the number of tenants.
    pub async fn wait(&self, backoff: &mut Backoff, error: &Error, needed: &Notify) {
        let (mut state, delay) = (self.state.subscribe(), backoff.next());
        let recoveries = state.borrow().recoveries;
        sleep(error.retry_after() + delay.min(SHORTEST_CUT)).await;
        let has_recovered = tokio::select! {
            biased;
            () = sleep(delay.saturating_sub(SHORTEST_CUT)) => false,
            () = needed.notified() => false,
            _ = state.wait_for(|state| state.recoveries != recoveries) => true,
        };
        let since = state.borrow().since;
        let Some(since) = since else {
            return sleep(RECOVERY_SPREAD.mul_f64(if has_recovered { fastrand::f64() } else { 0.0 })).await;
        };
        let turn = async {
            let _turn = self.turn.lock().await;
            sleep((since.elapsed() / 10).clamp(MIN_TURN, MAX_TURN)).await;
        };
        let recovery = async {
            drop(state.wait_for(|state| state.since.is_none()).await);
        };
        tokio::select! {
            biased;
            () = turn => {}
            () = recovery => sleep(RECOVERY_SPREAD.mul_f64(fastrand::f64())).await,
        }
    }
}
