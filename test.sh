#!/usr/bin/env bash
# Installs the servers and clients, and runs the tests. docs/testing.md describes the two tiers.
# shellcheck source=.ci/lib.sh
source "$(dirname "$0")/.ci/lib.sh"

usage="usage: ./test.sh [--full] [FILTER]
  --full       every scenario on every topology, on the newest Kubernetes
  FILTER       only the scenarios, of either tier, whose names contain it; --list prints the names
  KCP_BIN      the kcp to run, with the kcp-front-proxy beside it if there is one (default: 0.26.0)
  VWPROXY_BIN  the vwproxy to run (default: built from this checkout)"
# With GOGC, the Go servers spend less time on garbage collection. Without GOMEMLIMIT, that lets the kcp that the full
# tier's scenarios share grow past 12 GB.
export VWPROXY_TIER=default GOGC=${GOGC:-300} GOMEMLIMIT=${GOMEMLIMIT:-8GiB}
arguments=()
for argument in "$@"; do
  case $argument in
    --full) VWPROXY_TIER=full ;;
    -h | --help) echo "$usage" && exit ;;
    *) arguments+=("$argument") ;;
  esac
done
choose_kcp
[[ -z ${VWPROXY_BIN:-} ]] || VWPROXY_BIN=$(program_in VWPROXY_BIN)

if ((${#arguments[@]} == 0)); then selection=(--tests --no-fail-fast); else selection=(--test e2e); fi
echo "Building the tests (about 4 min the first time)" >&2
background install_test_tools "$VWPROXY_TIER"
background cargo_test --quiet --no-run "${selection[@]}"
wait_for_background

cargo_test "${selection[@]}" -- ${arguments[@]+"${arguments[@]}"}
