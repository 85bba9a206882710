#!/usr/bin/env bash
# Prices for the tenants, without the provider's cost and margin.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

start_kcp root:provider root:tenants root:tenants:acme
apply_in root:provider "$here/provider.yaml"
apply_in root:provider "$here/prices.yaml"
retry "the type's OpenAPI" direct root:provider explain prices
start_vwproxy
at_kcp provider admin root:provider
at_vwproxy tenant admin root:tenants:acme

# Fails unless what was just shown has the price, and neither of the other two fields.
expect_price_only() { [[ $seen == *hourly* && $seen != *cost* && $seen != *margin* ]] || fail "expected the price alone"; }

say "The provider sees three fields."
show provider get prices && expect 4 "25% 40%"
say "The tenant sees one."
show tenant get prices && expect 2 "2.00 0.10" && expect 3 ""
say "The others are not in kubectl's last-applied annotation, in managedFields or in the schema."
show tenant get price small -o yaml --show-managed-fields && expect_price_only
show tenant explain prices.spec && expect_price_only

finish tenant get prices --watch
