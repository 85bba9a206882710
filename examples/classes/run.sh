#!/usr/bin/env bash
# One manifest whose claims get different classes in different workspaces.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:on-gcp root:on-aws
apply_in root:provider "$here/../system-bindings/provider.yaml"
for workspace in root:on-gcp root:on-aws; do
  apply_in $workspace "$here/../admission/binding.yaml"
  retry "$workspace to serve databases" direct $workspace get databases
done
start_vwproxy
at_vwproxy on-gcp admin root:on-gcp
at_vwproxy on-aws admin root:on-aws
cp "$here/claims.yaml" "$work" && cd "$work"
classes=(get databases -o "custom-columns=NAME:.metadata.name,KIND:.spec.classRef.kind,CLASS:.spec.classRef.name")

say "One claim asks for premium, and one for nothing."
show on-gcp apply -f claims.yaml
show on-gcp "${classes[@]}" && expect 3 "regional small"
say "In another workspace, the same file gets other classes."
show on-aws apply -f claims.yaml
show on-aws "${classes[@]}" && expect 2 "AuroraClass RDSClass"
say "The stored claims do not differ from their manifest."
show on-aws diff -f claims.yaml
say "An unknown name is refused, with a list of the choices."
show_refusal "premium, standard" on-aws patch database orders --type merge -p '{"spec":{"classRef":{"name":"gold"}}}'
say "Anyone with access to a workspace can read its choices."
show on-aws --server "$vwproxy_url" get --raw /clusters/root:on-aws/vwproxy/classes
[[ $seen == *AuroraClass* ]] || fail "expected the choices of root:on-aws"

finish on-aws get databases -o yaml
