#!/usr/bin/env bash
# A provider publishes objects with kubectl, and a tenant reads them. Each has only its own workspace.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

add_user bob
start_kcp root:vwproxy root:provider root:tenant
at_kcp operator admin root:vwproxy
at_kcp provider alice root:provider
at_kcp bob bob root:tenant
direct root:provider create clusterrolebinding owner --clusterrole cluster-admin --user alice >/dev/null
direct root:tenant create clusterrolebinding owner --clusterrole cluster-admin --user bob >/dev/null
cd "$repo"

# kcp needs a moment before it admits an object that refers to a new export, type or role.
show_apply() {
  retry "kcp to accept $2" with "$1" apply -f "$2"
  printf '%s$ kubectl apply -f %s\n%s\n' "$1" "$2" "$(<"$work/output")"
}
await_reason() {
  retry "the Share to be $1" with provider wait share/plans --for "jsonpath={.status.conditions[3].reason}=$1" --timeout 10s
}

say "The operator turns Shares on, and lets alice publish."
show_apply operator config/shares/
show operator create clusterrolebinding alice --clusterrole vwproxy-share-provider --user alice
start_vwproxy
at_vwproxy tenant bob root:tenant

say "alice, the provider, publishes her plans without their cost. The Share says what it lacks."
for file in provider plans share; do show_apply provider "examples/shares/$file.yaml"; done
await_reason Forbidden
show provider get shares -o wide
show provider apply -f examples/shares/grant.yaml
await_reason Ready
show provider get shares && expect 5 True

say "bob, the tenant, gets the plans once he has bound her export."
show_why "FAIL  share" root:tenant plans
show_apply tenant examples/shares/binding.yaml
retry "the binding" with tenant get plans.catalog.example.com
show tenant get plans && expect 2 "64 2"
[[ $seen != *COST* ]] || fail "expected no cost"

finish tenant get plans --watch
