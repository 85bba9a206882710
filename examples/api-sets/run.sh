#!/usr/bin/env bash
# Different APIs for root, an organization and a team, from three entries in the config.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:acme=organization root:acme:team
start_vwproxy
at_vwproxy root admin root
at_vwproxy organization admin root:acme
at_vwproxy team admin root:acme:team

say "Root has workspaces, and no CRDs."
show root get workspaces && expect 1 "acme"
show_refusal "doesn't have a resource type" root get customresourcedefinitions
say "The organization has four APIs."
show organization api-resources && expect 1 "selfsubjectaccessreviews clusterrolebindings clusterroles workspaces"
say "The team can bind an API, and cannot export one, even by its URL."
show team auth can-i create apibindings
show_refusal "doesn't have a resource type" team get apiexports
apis=/clusters/root:acme:team/apis/apis.kcp.io/v1alpha1
# The same URL works for a resource that is not hidden.
show team --server "$vwproxy_url" get --raw $apis/apibindings >/dev/null
show_refusal "could not find the requested resource" team --server "$vwproxy_url" get --raw $apis/apiexports

finish team api-resources
