# Prometheus rules. For the Prometheus Operator, make this file the spec of a PrometheusRule.
groups:
  - name: vwproxy
    rules:
      - alert: VwproxyDown
        expr: absent(up{job="vwproxy"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No instance of vwproxy can be scraped.
      - alert: VwproxyErrors
        expr: |
          sum by (job, route) (rate(vwproxy_requests_total{code=~"5.."}[5m]))
            / sum by (job, route) (rate(vwproxy_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of {{ $labels.route }} requests fail. The log and vwproxy status say why.
      - alert: VwproxyUpstreamUnreachable
        expr: rate(vwproxy_upstream_dials_total{outcome="failed"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot connect to an upstream or a shard."
      - alert: VwproxySharesUnknown
        expr: vwproxy_shares_unknown > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot watch a shard's Shares, and answers 503 where they may apply."
      - alert: VwproxyIndexStale
        expr: vwproxy_index_age_seconds > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a workspace's watch, and answers 503 for its replicas."
      - alert: VwproxyReplicaNotReady
        expr: vwproxy_replica_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read the source of {{ $labels.replica }}. See vwproxy status."
      - alert: VwproxyReplicaStale
        expr: vwproxy_replica_age_seconds > 60
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a stale copy of {{ $labels.replica }}, until limits.staleSeconds is reached."
      - alert: VwproxyReplicaNotCached
        expr: vwproxy_replica_cached == 0 and vwproxy_replica_ready == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no copy of {{ $labels.replica }}, and reads its source. See vwproxy status."
      - alert: VwproxyReloadFailing
        expr: vwproxy_reload_errors > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on a last good config or file, and may not start again. See vwproxy status."
      - alert: VwproxyThrottling
        expr: sum by (job, limit) (rate(vwproxy_throttled_total[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Callers keep meeting limits.{{ $labels.limit }}.
      - alert: VwproxyCertificateExpiring
        expr: vwproxy_serving_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The serving certificate of {{ $labels.instance }} expires within a week.
