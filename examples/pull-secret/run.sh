#!/usr/bin/env bash
# A pull Secret in each tenant's default namespace, beside the Secrets in which Helm keeps its releases.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

needs=(helm)
start_kcp root:provider root:tenants root:tenants:acme
apply_in root:provider "$here/provider.yaml"
start_vwproxy
at_vwproxy tenant admin root:tenants:acme

# Prints a Helm command and its output, which it leaves in $seen.
show_helm() {
  seen=$(cd "$here" && KUBECACHEDIR=$work/cache helm --kubeconfig "$work/tenant.kubeconfig" "$@" 2>&1) || fail "helm $*: $seen"
  printf 'tenant$ helm %s\n%s\n' "$*" "$seen"
}

say "The tenant has the provider's Secret, and cannot change it."
show tenant get secrets && expect 1 "registry"
show_refusal "read-only replica" tenant delete secret registry
say "Helm installs, upgrades and lists a release in the same namespace."
show_helm install shop ./chart
show_helm upgrade shop ./chart --set greeting=welcome
show_helm list && expect 3 "2"
show tenant get secrets && expect 1 "registry sh.helm.release.v1.shop.v1 sh.helm.release.v1.shop.v2 shop-settings"
say "Uninstalling it leaves the provider's Secret."
show_helm uninstall shop
show tenant get secrets && expect 1 "registry"

finish tenant get secrets --watch
