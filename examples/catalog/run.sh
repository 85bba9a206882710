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
say "Alice may enter acme, and nothing more. She reads what is published."
show alice-in-acme get instancetypes && expect 1 "small"
show_refusal "not found" alice-in-acme get instancetype draft
say "A label publishes the other."
show provider label instancetype draft published=true
show alice-in-acme get instancetypes && expect 1 "draft small"
say "The reader role lets nobody into a workspace."
sed 's/root:tenants:acme/root:tenants:globex/' "$work/alice-in-acme.kubeconfig" >"$work/alice-in-globex.kubeconfig"
show_refusal Forbidden alice-in-globex get --raw /apis/cloud.example.com/v1/instancetypes
say "The proxy's log says who read what."
grep -m1 ' access .*user="alice"' "$work/vwproxy.log" || fail "expected a line of the access log"

finish alice-in-acme get instancetypes --watch
