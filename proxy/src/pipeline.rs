//! The one path that every request takes. `handle.rs` shows it from top to bottom.

mod access_log;
mod cors;
mod dispatch;
mod generation;
mod gzip;
mod handle;
pub mod health;
mod limiter;
mod locate;
mod mounts;
mod open_watch;
mod respond;
mod rule_set;
#[cfg(test)]
mod tests;
pub mod unread;
mod websocket;

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

pub use generation::Generation;
pub use handle::handle;
use http::HeaderValue;
pub use rule_set::{Handler, Plan, RuleSet};
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    auth::{ClientCertificate, UserCache},
    metrics::METRICS,
};

/// At a shutdown, watches end this far apart on average, if the grace period allows it.
const WATCH_SPACING: Duration = Duration::from_millis(50);

/// The state that lasts as long as the process.
pub struct Pipeline {
    pub generation: watch::Sender<Arc<Generation>>,
    pub shutdown: CancellationToken,
    /// A later outage does not undo this: all instances would leave their Service at once, and clients
    /// would lose the errors that explain the outage.
    pub has_reached_upstream: AtomicBool,
    /// The open connections and tunnels, which a shutdown waits for.
    pub tasks: TaskTracker,
    /// The time over which a shutdown spreads the ends of watches.
    drain: OnceLock<Duration>,
    limiter: limiter::Limiter,
    unread: Arc<unread::Budget>,
    users: UserCache,
}

/// The client at the other end of a connection.
pub struct Peer {
    address: IpAddr,
    address_header: HeaderValue,
    certificate: Option<Arc<ClientCertificate>>,
}

impl Pipeline {
    pub fn new(generation: Generation) -> Arc<Self> {
        Arc::new(Self {
            generation: watch::Sender::new(Arc::new(generation)),
            shutdown: CancellationToken::new(),
            has_reached_upstream: AtomicBool::new(false),
            tasks: TaskTracker::new(),
            drain: OnceLock::new(),
            limiter: limiter::Limiter::new(),
            unread: Arc::default(),
            users: UserCache::default(),
        })
    }

    pub fn current(&self) -> Arc<Generation> {
        self.generation.borrow().clone()
    }

    pub async fn shut_down(&self) {
        let grace = Duration::from_secs(self.current().config.timeouts.shutdown_seconds);
        let watches = METRICS.open_watches();
        // A fifth of the grace period is left for the last watch to finish its event.
        let drain = *self.drain.get_or_init(|| WATCH_SPACING.mul_f64(watches as f64).min(grace.mul_f64(0.8)));
        tracing::info!(
            "shutting down: {watches} watches end within {drain:.1?}, and requests have {grace:?}"
        );
        self.shutdown.cancel();
        self.tasks.close();
        if tokio::time::timeout(grace, self.tasks.wait()).await.is_err() {
            tracing::warn!("cutting {} connections that are still open", self.tasks.len());
        }
    }
}

impl Peer {
    pub fn new(address: IpAddr, certificate: Option<Arc<ClientCertificate>>) -> Self {
        // A socket for both families gives an IPv4 client an IPv6 address.
        let address = address.to_canonical();
        Self {
            address,
            address_header: address.to_string().try_into().expect("an address is ASCII"),
            certificate,
        }
    }
}
