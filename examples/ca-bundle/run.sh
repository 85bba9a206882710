#!/usr/bin/env bash
# One ConfigMap of the provider, in every namespace of every tenant.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:tenants root:tenants:acme
apply_in root:provider "$here/provider.yaml"
start_vwproxy
at_kcp provider admin root:provider
at_vwproxy tenant admin root:tenants:acme
# Only some releases of kcp make kube-system.
bundles=(get configmaps -A --field-selector 'metadata.name=ca-bundle,metadata.namespace!=kube-system' -o 'custom-columns=NAMESPACE:.metadata.namespace,CA:.data.ca\.crt')

say "Each namespace has the bundle, a new one too."
show tenant create namespace shop
show tenant "${bundles[@]}" && expect 1 "default shop"
say "A rotation reaches all of them, and the tenant cannot change the bundle."
show provider patch configmap ca-bundle -n platform-trust -p '{"data":{"ca.crt":"second-ca"}}'
retry "the rotation" with tenant wait configmap/ca-bundle --for 'jsonpath={.data.ca\.crt}=second-ca' --timeout 10s
show tenant "${bundles[@]}" && expect 2 "second-ca second-ca"
show_refusal "read-only replica" tenant delete configmap ca-bundle -n shop
say "A ConfigMap of the tenant's own wins, for as long as it exists."
show tenant create configmap ca-bundle -n shop --from-literal ca.crt=own-ca
show tenant "${bundles[@]}" && expect 2 "second-ca own-ca"
show tenant delete configmap ca-bundle -n shop
show tenant "${bundles[@]}" && expect 2 "second-ca second-ca"
say "Why does the tenant not see the provider's other ConfigMap?"
show_why "FAIL  labels" root:tenants:acme configmaps/rotation-plan -n shop

finish tenant get configmaps -A --watch
