#!/usr/bin/env bash
# Starts a local kcp with vwproxy in front, and shows what the proxy does.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:consumer
apply_in root:provider "$here/provider.yaml"
apply_in root:provider "$here/instancetypes.yaml"
apply_in root:consumer "$here/consumer.yaml"
start_vwproxy
at_kcp provider admin root:provider
at_vwproxy consumer admin root:consumer

say "The provider has two instance types."
show provider get instancetypes -A && expect 2 "small large"
say "Through vwproxy, the consumer sees the one whose namespace it has."
show consumer get instancetypes -A && expect 2 "small"
say "The other appears with its namespace, and goes with it."
show consumer create namespace exists-only-in-provider
show consumer get instancetypes -A && expect 2 "small large"
show consumer delete namespace exists-only-in-provider
# kcp finishes the deletion itself, and the proxy follows within a second.
sleep 1
show consumer get instancetypes -A && expect 2 "small"

say "kcp.io/path on the consumer's APIBinding. kcp stores it since 0.30, but copies a path that a tenant has forged."
path_of_binding=(get apibinding catalog -o 'jsonpath={.metadata.annotations.kcp\.io/path}')
stored=$(direct root:consumer "${path_of_binding[@]}")
stamped=$(with consumer "${path_of_binding[@]}")
printf 'from kcp:         %s\nthrough vwproxy:  %s\n' "${stored:-(none)}" "${stamped:-(none)}"
[[ $stamped == root:consumer ]] || fail "expected the path root:consumer"

finish consumer get instancetypes -A --watch
