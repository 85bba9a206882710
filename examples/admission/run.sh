#!/usr/bin/env bash
# One set of rules, for writes through vwproxy and for writes that reach kcp directly.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:acme
apply_in root:provider "$here/../system-bindings/provider.yaml"
apply_in root:acme "$here/binding.yaml"
retry "root:acme to serve databases" direct root:acme get databases
start_vwproxy
at_vwproxy acme admin root:acme
at_kcp acme-direct admin root:acme
at_kcp provider admin root:provider
cp "$here/../system-bindings/database.yaml" "$work" && cd "$work"
cores() { echo "{\"spec\":{\"cores\":$1}}"; }

say "A rule can warn."
show acme apply -f database.yaml
[[ $seen == *"should name their owner"* ]] || fail "expected a warning"
say "A rule can also deny a write, here a patch."
show_refusal "at most 8 cores" acme patch database orders --type merge -p "$(cores 64)"
show_refusal "cannot shrink" acme patch database orders --type merge -p "$(cores 1)"
say "The rules do not apply to a client that reaches kcp directly."
show acme-direct patch database orders --type merge -p "$(cores 64)" --dry-run=server
say "They do once the provider applies the configuration that \`vwproxy webhook\` prints."
"$vwproxy_bin" webhook --config proxy.yaml >webhook.yaml
show provider apply -f webhook.yaml
is_refused() { ! with acme-direct patch database orders --type merge -p "$(cores 64)" --dry-run=server; }
retry "kcp to call the webhook" is_refused
show_refusal "at most 8 cores" acme-direct patch database orders --type merge -p "$(cores 64)"
show acme get databases -o custom-columns=NAME:.metadata.name,CORES:.spec.cores && expect 2 "2"

finish acme edit database orders
