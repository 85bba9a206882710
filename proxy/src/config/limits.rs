//! `limits`: quotas for callers and workspaces, and bounds on the load that the proxy puts on kcp.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    /// The quota of one credential in one workspace. Default: 500 requests a second, 500 in flight, 2000 watches.
    per_caller: QuotaKeys,
    /// The quota of all callers in one workspace. Default: 2000 requests a second, 2000 in flight, 10000 watches.
    per_workspace: QuotaKeys,
    /// Failed requests a second that a credential may send to workspaces where it has not succeeded yet. 0 is no limit.
    #[schemars(range(min = 0, max = 1_000_000))]
    pub unproven_per_second: u32,
    /// How many lists of one source workspace run at once.
    #[schemars(range(min = 1, max = 10_000))]
    pub source_lists: usize,
    /// When many watches get 410 at once, the errors are spread over this time, and so are the lists that follow.
    #[schemars(range(min = 0, max = 30))]
    pub relist_spread_seconds: u64,
    /// The most workspaces that are watched at once.
    #[schemars(range(min = 2, max = 1_000_000))]
    pub tracked_workspaces: usize,
    /// An unused workspace stops being watched after this long.
    #[schemars(range(min = 1, max = 86_400))]
    pub workspace_idle_seconds: u64,
    /// A workspace's namespaces are listed again when their watch makes no progress for this long.
    #[schemars(range(min = 1, max = 240))]
    pub resync_seconds: u64,
    /// How long an allowed access review is reused, and how often an open watch is reviewed. Default: 15 and 55.
    #[schemars(range(min = 1, max = 20))]
    review_seconds: Option<u64>,
    /// The memory of all copies together. A replica that does not fit is read from its source, so 0 turns copies off.
    #[schemars(range(min = 0, max = 1_000_000))]
    pub cache_megabytes: usize,
    /// The memory of the objects that all open reads of views hold. Beyond it, such a read gets 503.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub view_megabytes: usize,
    /// The most Shares of one provider. Later ones get Accepted=False.
    #[schemars(range(min = 1, max = 500))]
    pub shares_per_provider: usize,
    /// The size of the objects in all Shares of one provider, as JSON. A Share that exceeds it gets Accepted=False.
    #[schemars(range(min = 1, max = 100_000))]
    pub share_megabytes: usize,
    /// How long a copy is still served while its source is unreachable.
    #[schemars(range(min = 0, max = 86_400))]
    pub stale_seconds: u64,
    /// The memory that all watches may hold whose clients have stopped reading.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub unread_megabytes: usize,
    /// How often healthy servers and sources are probed for /status and the metrics.
    #[schemars(range(min = 1, max = 3_600))]
    pub probe_seconds: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct QuotaKeys {
    /// Requests a second, with bursts of twice as many. 0 is no limit.
    #[schemars(range(min = 0, max = 10_000_000))]
    requests_per_second: Option<u32>,
    /// Requests whose response has not been sent in full. 0 is no limit.
    #[schemars(range(min = 0, max = 10_000_000))]
    in_flight: Option<u32>,
    /// Open watches, logs and upgraded connections. 0 is no limit.
    #[schemars(range(min = 0, max = 10_000_000))]
    watches: Option<u32>,
}

/// A quota with its defaults filled in. 0 is no limit.
#[derive(Clone, Copy)]
pub struct Quota {
    pub requests_per_second: u32,
    pub in_flight: u32,
    pub watches: u32,
}

/// The `limits` in effect, for the caches and watches that outlive a reload.
pub type LiveLimits = Arc<ArcSwap<Limits>>;

impl Limits {
    pub fn review_ttl(&self) -> Duration {
        Duration::from_secs(self.review_seconds.unwrap_or(15))
    }

    /// The default leaves a review five seconds of the 60 within which a denial has to end a watch.
    pub fn watch_review_interval(&self) -> Duration {
        Duration::from_secs(self.review_seconds.unwrap_or(55))
    }

    pub fn per_caller(&self) -> Quota {
        self.per_caller.or(Quota { requests_per_second: 500, in_flight: 500, watches: 2_000 })
    }

    pub fn per_workspace(&self) -> Quota {
        self.per_workspace.or(Quota { requests_per_second: 2_000, in_flight: 2_000, watches: 10_000 })
    }
}

impl QuotaKeys {
    fn or(self, default: Quota) -> Quota {
        Quota {
            requests_per_second: self.requests_per_second.unwrap_or(default.requests_per_second),
            in_flight: self.in_flight.unwrap_or(default.in_flight),
            watches: self.watches.unwrap_or(default.watches),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            per_caller: QuotaKeys::default(),
            per_workspace: QuotaKeys::default(),
            unproven_per_second: 100,
            source_lists: 16,
            relist_spread_seconds: 10,
            tracked_workspaces: 20_000,
            workspace_idle_seconds: 600,
            resync_seconds: 75,
            review_seconds: None,
            cache_megabytes: 256,
            view_megabytes: 128,
            shares_per_provider: 100,
            share_megabytes: 16,
            stale_seconds: 300,
            unread_megabytes: 64,
            probe_seconds: 60,
        }
    }
}
