#!/usr/bin/env bash
# One ConfigMap, shared with every tenant that creates its namespace.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:tenants root:tenants:acme
apply_in root:provider "$here/provider.yaml"
start_vwproxy
at_kcp provider admin root:provider
at_vwproxy tenant admin root:tenants:acme
bundle=(get configmap ca-bundle -n platform-trust -o 'custom-columns=NAME:.metadata.name,CA:.data.ca\.crt')

say "The tenant has no bundle until it creates the namespace."
show_refusal "not found" tenant get configmap ca-bundle -n platform-trust
show tenant create namespace platform-trust
say "It then sees what is labelled shared, and not the provider's other ConfigMap."
show tenant get configmaps -n platform-trust && expect 1 "ca-bundle"
say "A rotation reaches it at once, and it cannot change the bundle."
show provider patch configmap ca-bundle -n platform-trust -p '{"data":{"ca.crt":"second-ca"}}'
show tenant "${bundle[@]}" && expect 2 "second-ca"
show_refusal "read-only replica" tenant delete configmap ca-bundle -n platform-trust
say "In every other namespace, ConfigMaps are the tenant's own."
show tenant create configmap mine

finish tenant get configmaps -n platform-trust --watch
