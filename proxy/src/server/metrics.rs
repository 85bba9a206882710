//! Prometheus metrics. No label holds a user or a workspace, so their number is fixed.

use http::StatusCode;
use prometheus_client::{
    encoding::{EncodeLabelSet, text::encode},
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Answer {
    route: &'static str,
    code: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Route {
    route: &'static str,
}

pub struct Metrics {
    registry: Registry,
    requests: Family<Answer, Counter>,
    watches: Family<Route, Gauge>,
    all_watches: Gauge,
    tracked: Gauge,
}

/// Counts as an open watch until dropped.
pub struct OpenWatch([Gauge; 2]);

impl Metrics {
    pub fn new() -> Self {
        let (requests, watches, tracked) = (Family::default(), Family::default(), Gauge::default());
        let mut registry = Registry::with_prefix("vwproxy");
        registry.register("requests", "Requests answered", requests.clone());
        registry.register("open_watches", "Watches that clients have open", watches.clone());
        registry.register("tracked_workspaces", "Workspaces that the proxy watches", tracked.clone());
        Self { registry, requests, watches, all_watches: Gauge::default(), tracked }
    }

    pub fn count(&self, route: &'static str, code: StatusCode) {
        self.requests.get_or_create(&Answer { route, code: code.as_u16() }).inc();
    }

    pub fn watch_opened(&self, route: &'static str) -> OpenWatch {
        let gauges = [self.watches.get_or_create(&Route { route }).clone(), self.all_watches.clone()];
        for gauge in &gauges {
            gauge.inc();
        }
        OpenWatch(gauges)
    }

    pub fn open_watches(&self) -> i64 {
        self.all_watches.get()
    }

    pub fn encode(&self, tracked_workspaces: usize) -> String {
        self.tracked.set(tracked_workspaces as i64);
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a String cannot fail");
        text
    }
}

impl Drop for OpenWatch {
    fn drop(&mut self) {
        for gauge in &self.0 {
            gauge.dec();
        }
    }
}
