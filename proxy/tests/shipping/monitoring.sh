#!/usr/bin/env bash
# Checks the alerts, their tests and the dashboard's queries with promtool.
# shellcheck source=.ci/lib.sh
source "$(dirname "$0")/../../../.ci/lib.sh"
cd "$repo"

# Unpacks Debian's package, because installing it would start a server.
unpack_prometheus() {
  mkdir "$installed" && cd "$installed"
  quietly apt-get update
  quietly apt-get download prometheus
  dpkg-deb --extract prometheus_*.deb .
  rm prometheus_*.deb
}

if has promtool; then
  promtool=promtool
else
  install_once prometheus debian unpack_prometheus
  promtool=$installed/usr/bin/promtool
fi

quietly "$promtool" check rules config/monitoring/alerts.yaml
quietly "$promtool" test rules proxy/tests/shipping/alerts.yaml

# promtool checks only rule files, so each of the dashboard's queries becomes a recording rule.
queries=$(mktemp)
trap 'rm "$queries"' EXIT
{
  echo "groups: [{name: dashboard, rules: ["
  grep -oE '"expr": "([^"\]|\\.)*"' config/monitoring/dashboard.json | sed 's/[$]__rate_interval/5m/g' |
    awk '{ print "  {record: query" NR ", " $0 "}," }'
  echo "  ]}]"
} >"$queries"
quietly "$promtool" check rules "$queries"
