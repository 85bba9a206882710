#!/usr/bin/env bash
# Measures the CPU time and peak memory of `vwproxy check --offline` on generated configs. Needs GNU time.
# Usage: config-check.sh VWPROXY [REPLICAS...]
set -euo pipefail

vwproxy=${1:?usage: config-check.sh VWPROXY [REPLICAS...]}
shift
(($#)) || set -- 1000 10000
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

replica() {
  echo "- {name: $1, group: example.com, resource: widgets, source: {workspace: root}, consumers: {$2}}"
}

# Prints a config of $1 replicas. $2 is their selector, in which @ stands for the replica's number.
# With $3, a last replica selects all workspaces except that pattern for each number.
config() {
  local index patterns=()
  printf 'upstream: {kubeconfig: kcp.kubeconfig}\nreplicas:\n'
  for ((index = 0; index < $1; index++)); do
    replica "r$index" "${2//@/$index}"
    patterns+=("'${3//@/$index}',")
  done
  [[ -z $3 ]] || replica rest "paths: ['root:**'], except: [${patterns[*]}]"
}

printf '%-10s %8s %8s %8s %8s\n' shape replicas cpu_s peak_mb errors
while IFS='|' read -r shape selector except; do
  for count in "$@"; do
    config "$count" "$selector" "$except" >"$folder/config.yaml"
    env time --quiet --output "$folder/time" --format '%U %S %M' \
      "$vwproxy" check --offline --config "$folder/config.yaml" >/dev/null 2>"$folder/errors" || true
    awk -v shape="$shape" -v count="$count" -v errors="$(wc -l <"$folder/errors")" \
      '{ printf "%-10s %8d %8.2f %8.0f %8d\n", shape, count, $1 + $2, $3 / 1024, errors }' "$folder/time"
  done
done <<'SHAPES'
tenants|paths: ['root:t@']|root:t@
wildcards|paths: ['root:t@:**']|root:t@:**
types|types: ['root:t@']|
conflicts|paths: ['root:*']|
SHAPES
