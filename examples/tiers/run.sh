#!/usr/bin/env bash
# A base catalog for all tenants, more for a premium tenant, and a private offer for one.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:tenants root:tenants:acme root:tenants:globex
apply_in root:provider "$here/../quickstart/provider.yaml"
apply_in root:provider "$here/catalog.yaml"
apply_everywhere "$repo/config/reader.yaml"
apply_in root:tenants:acme "$here/member.yaml"
start_vwproxy
at_kcp provider admin root:provider
at_vwproxy alice-in-acme alice root:tenants:acme
at_vwproxy globex admin root:tenants:globex

say "The provider has an instance type in each tier."
show provider get instancetypes -L tier && expect 1 "custom large small"
say "Alice has access to the workspace acme, and no other role in it. She reads the base catalog."
show alice-in-acme get instancetypes && expect 1 "small"
say "The premium tenant gets the objects of two replicas."
show globex get instancetypes && expect 1 "large small"
say "A label with acme's logical cluster name offers the third type to acme alone."
acme=$(direct root:tenants get workspace acme -o 'jsonpath={.spec.cluster}')
show provider label instancetype custom "cloud.example.com/offered-to=$acme"
retry "the offer" with alice-in-acme get instancetype custom
show alice-in-acme get instancetypes && expect 1 "custom small"
show_refusal "not found" globex get instancetype custom
say "The reader role does not give her access to another workspace."
instance_types=apis/cloud.example.com/v1/instancetypes
# The same URL works in her own workspace.
show alice-in-acme --server "$vwproxy_url" get --raw /clusters/root:tenants:acme/$instance_types >/dev/null
show_refusal Forbidden alice-in-acme --server "$vwproxy_url" get --raw /clusters/root:tenants:globex/$instance_types
say "The proxy's log says who read what."
grep -m1 ' access .*user="alice"' "$work/vwproxy.log" || fail "expected a line of the access log"

finish alice-in-acme get instancetypes --watch
