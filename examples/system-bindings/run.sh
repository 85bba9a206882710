#!/usr/bin/env bash
# Tenants have an export's API, and get an APIBinding only when they use it.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:acme root:globex
apply_in root:provider "$here/provider.yaml"
apply_everywhere "$repo/config/system-bindings.yaml"
start_vwproxy
at_vwproxy acme admin root:acme
at_vwproxy globex admin root:globex
cp "$here/database.yaml" "$work" && cd "$work"
made=(get apibindings -l app.kubernetes.io/managed-by=vwproxy -o "custom-columns=EXPORT:.spec.reference.export.name,PHASE:.status.phase")

say "Both tenants have the type, and neither has a binding."
show acme explain database.spec.cores
show acme get databases && expect 1 ""
show acme "${made[@]}" && expect 1 ""
say "The first create makes the APIBinding. An export's first binding takes about five seconds."
show acme apply -f database.yaml
show acme get databases && expect 1 "orders"
show acme "${made[@]}" && expect 2 "Bound"
say "The other tenant still has no APIBinding."
show globex get databases && expect 1 ""
show globex "${made[@]}" && expect 1 ""

finish globex get databases --watch
