//! The two metrics of kcp-front-proxy that dashboards use, under its names.

use std::time::Duration;

use http::{Method, StatusCode};
use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

const BUCKETS: [f64; 21] = [
    0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 15.0, 20.0, 30.0,
    45.0, 60.0,
];
const METHODS: [&str; 7] = ["get", "post", "put", "patch", "delete", "head", "options"];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Labels {
    code: u16,
    method: &'static str,
}

pub struct FrontProxyMetrics {
    durations: Family<Labels, Histogram, fn() -> Histogram>,
}

impl FrontProxyMetrics {
    pub(super) fn new() -> Self {
        Self { durations: Family::new_with_constructor(|| Histogram::new(BUCKETS)) }
    }

    pub fn count_response(&self, method: &Method, code: StatusCode, after: Duration) {
        let method =
            METHODS.into_iter().find(|name| name.eq_ignore_ascii_case(method.as_str())).unwrap_or("unknown");
        self.durations.get_or_create(&Labels { code: code.as_u16(), method }).observe(after.as_secs_f64());
    }

    /// `clusters` has the number of logical clusters on each shard.
    pub(super) fn registry(&self, clusters: &[(String, usize)]) -> Registry {
        let (mut registry, indexed) = (Registry::default(), Family::<_, Gauge>::default());
        for (shard, count) in clusters {
            indexed.get_or_create(&[("shard", shard.clone())]).set(*count as i64);
        }
        registry.register(
            "proxy_request_duration_seconds",
            "Time until a response's headers",
            self.durations.clone(),
        );
        registry.register("kcp_indexed_logicalclusters", "Logical clusters that the proxy knows of", indexed);
        registry
    }
}
