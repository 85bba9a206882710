#!/usr/bin/env bash
# Has promtool check the alerts, their tests and the dashboard's queries.
set -euo pipefail
cd "$(dirname "$0")/../../.."

promtool=$(command -v promtool || echo .tools/prometheus/usr/bin/promtool)
if [[ ! -x $promtool ]]; then
  # Unpacked, since installing Debian's package would start a server.
  apt-get update -qq
  mkdir -p .tools/prometheus
  (cd .tools/prometheus && apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb . && rm prometheus_*.deb)
fi

"$promtool" check rules config/monitoring/alerts.yaml
"$promtool" test rules proxy/tests/shipping/alerts.yaml

queries=$(mktemp)
trap 'rm "$queries"' EXIT
{
  echo "groups: [{name: dashboard, rules: ["
  grep -oE '"expr": "([^"\]|\\.)*"' config/monitoring/dashboard.json | sed 's/[$]__rate_interval/5m/g' |
    awk '{ print "  {record: query" NR ", " $0 "}," }'
  echo "  ]}]"
} >"$queries"
"$promtool" check rules "$queries"
