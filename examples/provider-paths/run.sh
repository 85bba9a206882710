#!/usr/bin/env bash
# A provider's controller learns the path of each workspace that binds its APIExport.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:acme root:acme:staging
apply_in root:provider "$here/provider.yaml"
apply_in root:acme "$here/../quickstart/consumer.yaml"
apply_in root:acme:staging "$here/../quickstart/consumer.yaml"
start_vwproxy
at_vwproxy controller alice root:provider

say "The controller reads its endpoint slice. Through vwproxy, the URL leads back to vwproxy."
retry "the endpoint slice to have a URL" \
  with controller wait apiexportendpointslice/consumers --for 'jsonpath={.status.endpoints[0].url}' --timeout 5s
show controller get apiexportendpointslice consumers -o 'jsonpath={.status.endpoints[0].url}'
[[ $seen == */shards/root/services/* ]] || fail "expected a URL of the proxy"
sed "s|server: .*|server: \"$seen/clusters/*\"|" "$work/controller.kubeconfig" >"$work/endpoint.kubeconfig"

say "There it sees each consumer's APIBinding with its path, and has no rights in any of them."
paths=(get apibindings --sort-by '.metadata.annotations.kcp\.io/path'
  -o 'custom-columns=CLUSTER:.metadata.annotations.kcp\.io/cluster,PATH:.metadata.annotations.kcp\.io/path')
has_both() { [[ $(with endpoint "${paths[@]}") == *root:acme*root:acme* ]]; }
retry "both APIBindings to appear at the endpoint" has_both
show endpoint "${paths[@]}" && expect 2 "root:acme root:acme:staging"

finish endpoint get apibindings -o yaml
