#!/usr/bin/env bash
# One set of rules, for writes through the proxy and for those that go around it.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:acme
apply_in root:provider "$here/../system-bindings/provider.yaml"
apply_in root:acme "$here/binding.yaml"
retry direct root:acme get databases
start_vwproxy
at_vwproxy acme admin root:acme
at_kcp acme-direct admin root:acme
at_kcp provider admin root:provider
cp "$here/../system-bindings/database.yaml" "$work" && cd "$work"
cores() { echo "{\"spec\":{\"cores\":$1}}"; }

say "A rule can warn."
show acme apply -f database.yaml
[[ $seen == *"should name their owner"* ]] || fail "expected a warning"
say "Or refuse, whatever the form of the write."
show_refusal "at most 8 cores" acme patch database orders --type merge -p "$(cores 64)"
show_refusal "cannot shrink" acme patch database orders --type merge -p "$(cores 1)"
say "A client that reaches kcp directly is not judged."
show acme-direct patch database orders --type merge -p "$(cores 64)" --dry-run=server
say "Until the export's workspace has what \`vwproxy webhook\` prints."
"$vwproxy_bin" webhook --config proxy.yaml >webhook.yaml
show provider apply -f webhook.yaml
is_refused() { ! with acme-direct patch database orders --type merge -p "$(cores 64)" --dry-run=server; }
retry is_refused
show_refusal "at most 8 cores" acme-direct patch database orders --type merge -p "$(cores 64)"
show acme get databases -o custom-columns=NAME:.metadata.name,CORES:.spec.cores && expect 2 "2"

finish acme edit database orders
