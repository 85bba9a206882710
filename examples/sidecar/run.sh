#!/usr/bin/env bash
# vwproxy beside one application, which gets a kubeconfig and never sees a credential of kcp's.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:consumer
apply_in root:provider "$here/../quickstart/provider.yaml"
apply_in root:provider "$here/../quickstart/instancetypes.yaml"
apply_in root:consumer "$here/consumer.yaml"
start_vwproxy
ln -s .vwproxy/kubeconfig "$work/app.kubeconfig"

say "The application uses the kubeconfig that the sidecar wrote, and runs as alice."
show app auth whoami -o 'jsonpath={.status.userInfo.username}'
[[ $seen == alice ]] || fail "expected to be alice"
show app get instancetypes -A && expect 2 "small"
say "It has her rights, and none of the proxy's."
show_refusal Forbidden app get namespaces
say "A process without that kubeconfig is refused."
show_refusal "must be logged in" app --token guessed get --raw /api

finish app get instancetypes -A --watch
