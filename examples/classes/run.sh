#!/usr/bin/env bash
# One manifest, and another class behind it in each workspace.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:on-gcp root:on-aws
apply_in root:provider "$here/../system-bindings/provider.yaml"
for workspace in root:on-gcp root:on-aws; do
  apply_in $workspace "$here/../admission/binding.yaml"
  retry direct $workspace get databases
done
start_vwproxy
at_vwproxy on-gcp admin root:on-gcp
at_vwproxy on-aws admin root:on-aws
cp "$here/claims.yaml" "$work" && cd "$work"
classes=(get databases -o "custom-columns=NAME:.metadata.name,KIND:.spec.classRef.kind,CLASS:.spec.classRef.name")

say "One claim asks for premium, and one for nothing."
show on-gcp apply -f claims.yaml
show on-gcp "${classes[@]}" && expect 3 "regional small"
say "The same file, elsewhere."
show on-aws apply -f claims.yaml
show on-aws "${classes[@]}" && expect 2 "AuroraClass RDSClass"
say "The stored claims do not differ from their manifest."
show on-aws diff -f claims.yaml
say "An unknown name gets the choices."
show_refusal "premium, standard" on-aws patch database orders --type merge -p '{"spec":{"classRef":{"name":"gold"}}}'

finish on-aws get --raw /vwproxy/classes
