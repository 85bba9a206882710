#!/usr/bin/env bash
# Installs the servers and clients, and runs every test.
# KCP_BIN=/path/to/kcp runs them on another release, with the kcp-front-proxy beside it if there is one.
# With arguments, runs only the scenarios that they select, as in: ./test.sh watching
set -euo pipefail

if [[ -n ${KCP_BIN:-} ]]; then
  kcp=$(command -v "$KCP_BIN") || { echo "KCP_BIN is $KCP_BIN, which is not a program" >&2 && exit 1; }
  # The tests start it from other folders.
  KCP_BIN=$(cd "$(dirname "$kcp")" && pwd)/${kcp##*/}
fi
cd "$(dirname "$0")"
proxy/tests/servers/install.sh kubectl kube-apiserver etcd
if [[ -z ${KCP_BIN:-} ]]; then
  proxy/tests/servers/install.sh kcp
fi
if [[ -z ${KCP_BIN:-} || ! -e ${KCP_BIN%/*}/kcp-front-proxy ]]; then
  proxy/tests/servers/install.sh kcp-front-proxy
fi
proxy/tests/clients/install.sh

# Always both packages, so that all share one build of the dependencies.
run=(cargo test --locked -p vwproxy -p vwproxy-loadtest)
if (($# == 0)); then
  "${run[@]}" --no-run
  "${run[@]}" --lib --bin vwproxy-loadtest
fi
exec "${run[@]}" --test e2e -- "$@"
