# For `promtool test rules`: each alert is quiet at first, and then fires.
rule_files: [../../../config/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="vwproxy", instance="a"}', values: 1x10 0x20}
    alert_rule_test:
      - {alertname: VwproxyDown, eval_time: 10m}
      - alertname: VwproxyDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No instance of vwproxy can be scraped."}
  - interval: 1m
    input_series:
      - {series: 'vwproxy_requests_total{route="replica", code="200"}', values: 0+100x40}
      - {series: 'vwproxy_requests_total{route="replica", code="503"}', values: 0+1x20 20+50x20}
    alert_rule_test:
      - {alertname: VwproxyErrors, eval_time: 20m}
      - alertname: VwproxyErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: {route: replica, severity: warning}
            exp_annotations: {summary: "Over 5% of replica requests fail. The log and vwproxy status say why."}
  - interval: 1m
    input_series:
      - {series: 'vwproxy_upstream_dials_total{instance="a", outcome="failed"}', values: 0 1x19 1+5x20}
    alert_rule_test:
      - {alertname: VwproxyUpstreamUnreachable, eval_time: 15m}
      - alertname: VwproxyUpstreamUnreachable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, outcome: failed, severity: critical}
            exp_annotations: {summary: "a cannot connect to an upstream or a shard."}
  - interval: 1m
    input_series:
      - {series: 'vwproxy_index_age_seconds{instance="a"}', values: 5x10 60+60x10}
    alert_rule_test:
      - {alertname: VwproxyIndexStale, eval_time: 10m}
      - alertname: VwproxyIndexStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a has lost a workspace's watch, and answers 503 for its replicas."}
  - interval: 1m
    input_series:
      - {series: 'vwproxy_reload_errors{instance="a"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: VwproxyReloadFailing, eval_time: 10m}
      - alertname: VwproxyReloadFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a runs on a last good config or file, and may not start again. See vwproxy status."}
  - interval: 1m
    input_series:
      - {series: 'vwproxy_throttled_total{limit="perCaller.watches"}', values: 0+1x20 20+600x20}
    alert_rule_test:
      - {alertname: VwproxyThrottling, eval_time: 20m}
      - alertname: VwproxyThrottling
        eval_time: 40m
        exp_alerts:
          - exp_labels: {limit: perCaller.watches, severity: warning}
            exp_annotations: {summary: "Callers keep meeting limits.perCaller.watches."}
  - interval: 1m
    input_series:
      - {series: 'vwproxy_serving_certificate_expiry_timestamp_seconds{instance="a"}', values: 612000x200}
    alert_rule_test:
      - {alertname: VwproxyCertificateExpiring, eval_time: 100m}
      - alertname: VwproxyCertificateExpiring
        eval_time: 190m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The serving certificate of a expires within a week."}
  - interval: 1m
    input_series:
      - {series: 'vwproxy_replica_ready{instance="a", replica="r"}', values: 1x20 0x20}
      - {series: 'vwproxy_replica_cached{instance="a", replica="r"}', values: 1x5 0x35}
      - {series: 'vwproxy_replica_age_seconds{instance="a", replica="r"}', values: 0 30 90 0x38}
    alert_rule_test:
      - {alertname: VwproxyReplicaStale, eval_time: 1m}
      - alertname: VwproxyReplicaStale
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, replica: r, severity: warning}
            exp_annotations: {summary: "a serves a stale copy of r, until limits.staleSeconds is reached."}
      - {alertname: VwproxyReplicaNotCached, eval_time: 10m}
      - alertname: VwproxyReplicaNotCached
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, replica: r, severity: warning}
            exp_annotations: {summary: "a has no copy of r, and reads its source. See vwproxy status."}
      - {alertname: VwproxyReplicaNotCached, eval_time: 40m}
      - {alertname: VwproxyReplicaNotReady, eval_time: 20m}
      - alertname: VwproxyReplicaNotReady
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, replica: r, severity: warning}
            exp_annotations: {summary: "a cannot read the source of r. See vwproxy status."}
