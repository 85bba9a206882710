#!/usr/bin/env bash
# A catalog for all tenants, with one reader role and no role or copy in any of them.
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

say "The provider has published one instance type, and is working on another."
show provider get instancetypes -L published && expect 1 "draft small"
say "Alice has access to the workspace acme, and no other role in it. She reads what is published."
show alice-in-acme get instancetypes && expect 1 "small"
show_refusal "not found" alice-in-acme get instancetype draft
say "A label publishes the other."
show provider label instancetype draft published=true
show alice-in-acme get instancetypes && expect 1 "draft small"
say "The reader role does not give her access to another workspace."
instance_types=apis/cloud.example.com/v1/instancetypes
# The same URL works in her own workspace.
show alice-in-acme --server "$vwproxy_url" get --raw /clusters/root:tenants:acme/$instance_types >/dev/null
show_refusal Forbidden alice-in-acme --server "$vwproxy_url" get --raw /clusters/root:tenants:globex/$instance_types
say "The proxy's log says who read what."
grep -m1 ' access .*user="alice"' "$work/vwproxy.log" || fail "expected a line of the access log"

finish alice-in-acme get instancetypes --watch
