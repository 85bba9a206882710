//! Prometheus metrics. Label values are constants, status codes or config names, so requests cannot add unbounded series.

mod front_proxy;

use std::{
    sync::{LazyLock, atomic::AtomicU64},
    time::Duration,
};

use front_proxy::FrontProxyMetrics;
use http::StatusCode;
use prometheus_client::{
    encoding::{
        EncodeLabelSet,
        text::{encode, encode_registry},
    },
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

const LATENCY_BUCKETS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RequestLabels {
    route: &'static str,
    code: u16,
}

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// A family of metrics with one label.
pub struct By<M>(&'static str, Family<Labels<1>, M>);

pub struct Metrics {
    registry: Registry,
    requests: Family<RequestLabels, Counter>,
    latency: Family<Labels<2>, Histogram, fn() -> Histogram>,
    pub in_flight: Gauge,
    pub watches: By<Gauge>,
    pub source_watches: Gauge,
    pub unread_bytes: Gauge,
    pub unread_cut: Counter,
    pub tunnels: Gauge,
    pub throttled: By<Counter>,
    pub hidden: Counter,
    pub stamped: By<Counter>,
    pub synthetic: By<Counter>,
    pub relists: Counter,
    pub admissions: By<Counter>,
    refusals: Family<[(&'static str, String); 3], Counter>,
    pub system_bindings: Counter,
    pub shares: By<Gauge>,
    pub shares_unknown: Gauge,
    pub shares_compiled: Counter,
    pub share_copies: Gauge,
    pub share_bytes: Gauge,
    pub share_writes: By<Counter>,
    pub tracked: Gauge,
    pub index_age: Gauge<f64, AtomicU64>,
    pub connections: Gauge,
    pub streams: Gauge,
    pub dials: By<Counter>,
    pub retries: Counter,
    pub reloads: By<Counter>,
    pub reload_errors: Gauge,
    pub certificate_expiry: Gauge,
    pub front_proxy: FrontProxyMetrics,
}

/// One replica's figures at the time of a scrape. They are not stored, so a removed replica leaves no series.
pub struct ReplicaSample {
    pub name: String,
    pub is_ready: bool,
    /// Whether a copy is being served. `None` for a replica without `cache`.
    pub is_cached: Option<bool>,
    pub objects: usize,
    pub bytes: usize,
    pub age: Duration,
    pub hits: u64,
    pub misses: u64,
}

/// Adds one to a gauge until it is dropped.
pub struct Counted(Gauge);

pub const ROUTES: [&str; 5] = ["pass", "replica", "stamp", "endpoints", "discovery"];
pub const SHARE_STATES: [&str; 4] = ["Ready", "NotReady", "NotAccepted", "Unchecked"];
const LIMITS: [&str; 9] = [
    "perCaller.requestsPerSecond",
    "perCaller.inFlight",
    "perCaller.watches",
    "perWorkspace.requestsPerSecond",
    "perWorkspace.inFlight",
    "perWorkspace.watches",
    "unprovenPerSecond",
    "sourceLists",
    "bufferedBodies",
];

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("vwproxy");
        macro_rules! metric {
            ($name:literal, $help:literal) => {
                add(&mut registry, $name, $help, Default::default())
            };
            // Create every series at startup, so that its first increase shows in `rate()`.
            ($name:literal, $help:literal, $label:literal: $values:expr) => {{
                let by = By($label, metric!($name, $help));
                $values.into_iter().for_each(|value| drop(by.of(value)));
                by
            }};
        }
        let histogram: fn() -> Histogram = || Histogram::new(LATENCY_BUCKETS);
        Self {
            requests: metric!("requests", "Requests"),
            latency: add(
                &mut registry,
                "request_duration_seconds",
                "Time until a response's headers",
                Family::new_with_constructor(histogram),
            ),
            in_flight: metric!("requests_in_flight", "Open requests other than watches and tunnels"),
            watches: metric!("open_watches", "Watches that clients have open", "route": ROUTES),
            source_watches: metric!(
                "source_watches",
                "Watches on sources with a history, which clients share"
            ),
            unread_bytes: metric!(
                "unread_bytes",
                "An estimate of what watches hold whose clients are not reading"
            ),
            unread_cut: metric!("unread_cut", "Watches that were closed for limits.unreadMegabytes"),
            tunnels: metric!("open_tunnels", "Upgraded connections"),
            throttled: metric!("throttled", "Requests that met a limit", "limit": LIMITS),
            hidden: metric!("objects_hidden", "Objects and events left out for their namespace"),
            stamped: metric!("objects_stamped", "APIBindings sent", "path": ["verified", "unknown"]),
            synthetic: metric!("synthetic_events", "Events that the proxy made", "type": ["ADDED", "MODIFIED", "DELETED"]),
            relists: metric!("relists", "Watches that were told to list again"),
            admissions: metric!("admissions", "Writes that admission evaluated", "outcome": ["allowed", "warned", "denied"]),
            refusals: metric!("policy_refusals", "Requests that a rule denied or warned about"),
            system_bindings: metric!("system_bindings", "APIBindings made at a first create"),
            shares: metric!("shares", "Shares that providers have made", "state": SHARE_STATES),
            shares_unknown: metric!("shares_unknown", "Whether the Shares of some shard cannot be watched"),
            shares_compiled: metric!(
                "shares_compiled",
                "New and changed Shares that were turned into replicas"
            ),
            share_copies: metric!("share_copies", "Copies of the objects of Shares"),
            share_bytes: metric!("share_copy_bytes", "The memory of those copies"),
            share_writes: metric!("share_status_writes", "Writes of a Share's status", "outcome": ["ok", "conflict", "failed"]),
            tracked: metric!("tracked_workspaces", "Workspaces that the proxy watches"),
            index_age: metric!(
                "index_age_seconds",
                "How long the longest-broken watch of a workspace has been down"
            ),
            connections: metric!("upstream_connections", "Open connections to upstream"),
            streams: metric!("upstream_streams", "Open requests to upstream"),
            dials: metric!("upstream_dials", "Attempts to connect", "outcome": ["ok", "failed"]),
            retries: metric!("upstream_retries", "Requests sent again"),
            reloads: metric!("reloads", "Reloads of the config and its files", "outcome": ["ok", "failed"]),
            reload_errors: metric!(
                "reload_errors",
                "Errors because of which the last good config or file is still in use"
            ),
            certificate_expiry: metric!(
                "serving_certificate_expiry_timestamp_seconds",
                "When the serving certificate expires"
            ),
            front_proxy: FrontProxyMetrics::new(),
            registry,
        }
    }

    pub fn count_response(&self, route: &'static str, verb: &'static str, code: StatusCode, after: Duration) {
        self.requests.get_or_create(&RequestLabels { route, code: code.as_u16() }).inc();
        self.latency.get_or_create(&[("route", route), ("verb", verb)]).observe(after.as_secs_f64());
    }

    pub fn count_refusal(&self, policy: &str, rule: &str, action: &str) {
        self.refusals.get_or_create(&refusal_labels(policy, rule, action)).inc();
    }

    pub fn refusals(&self, policy: &str, rule: &str, action: &str) -> u64 {
        self.refusals.get(&refusal_labels(policy, rule, action)).map_or(0, |counter| counter.get())
    }

    pub fn open_watches(&self) -> i64 {
        ROUTES.into_iter().map(|route| self.watches.of(route).get()).sum()
    }

    /// `clusters` has the number of logical clusters on each shard.
    pub fn encode(&self, replicas: &[ReplicaSample], clusters: &[(String, usize)]) -> String {
        let mut text = String::new();
        let written = encode_registry(&mut text, &self.registry)
            .and(encode_registry(&mut text, &self.front_proxy.registry(clusters)))
            .and(encode(&mut text, &replica_metrics(replicas)));
        written.expect("writing to a String cannot fail");
        text
    }
}

fn replica_metrics(replicas: &[ReplicaSample]) -> Registry {
    type ByReplica<M> = Family<[(&'static str, String); 1], M>;
    let mut registry = Registry::with_prefix("vwproxy_replica");
    let label = |replica: &ReplicaSample| [("replica", replica.name.clone())];
    let mut gauge = |name, help, value: fn(&ReplicaSample) -> Option<u64>| {
        let family = ByReplica::<Gauge>::default();
        for (replica, value) in replicas.iter().filter_map(|replica| Some((replica, value(replica)?))) {
            family.get_or_create(&label(replica)).set(value as i64);
        }
        registry.register(name, help, family);
    };
    gauge("ready", "Whether the source can be read", |it| Some(it.is_ready.into()));
    gauge("cached", "Whether a replica with cache is served from a copy", |it| it.is_cached.map(u64::from));
    gauge("objects", "Objects in the copy", |it| it.is_cached.map(|_| it.objects as u64));
    gauge("bytes", "The memory of the replica's copies", |it| it.is_cached.map(|_| it.bytes as u64));
    gauge("age_seconds", "How long the copy has been stale", |it| it.is_cached.map(|_| it.age.as_secs()));
    let [hits, misses] = [(); 2].map(|()| ByReplica::<Counter>::default());
    for replica in replicas {
        hits.get_or_create(&label(replica)).inc_by(replica.hits);
        misses.get_or_create(&label(replica)).inc_by(replica.misses);
    }
    registry.register("hits", "Reads that a copy answered", hits);
    registry.register("misses", "Reads that went to the source", misses);
    registry
}

fn refusal_labels(policy: &str, rule: &str, action: &str) -> [(&'static str, String); 3] {
    [("policy", policy), ("rule", rule), ("action", action)].map(|(label, value)| (label, value.to_owned()))
}

impl<M: Clone + Default> By<M> {
    pub fn of(&self, value: &'static str) -> M {
        self.1.get_or_create(&[(self.0, value)]).clone()
    }
}

impl Counted {
    pub fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
