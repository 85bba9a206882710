set positional-arguments := true

# List the recipes
default:
    @just --list --unsorted

# Run an example, and keep it running until Ctrl-C
example name="quickstart":
    "examples/$1/run.sh"

# Run the unit tests, which need no server, or those whose names contain a filter
unit *filter:
    @bash -c 'source .ci/lib.sh && cargo_test --lib --bins -- "$@"' unit "$@"

# Run the default tier, the full tier with --full, or the scenarios whose names contain a filter
test *arguments:
    ./test.sh "$@"

# Run kcp's end-to-end tests directly and through vwproxy, or those that match a pattern
kcp-e2e *pattern:
    proxy/tests/kcp_e2e/run.sh "$@"

# Format the Rust and Go code
fmt:
    cargo fmt --all
    gofmt -w proxy/tests/clients/go

# Run all linters, or the named ones
lint *names:
    .ci/lint "$@"

# Run what CI runs, or everything with --full
ci *arguments:
    .ci/run "$@"

# Compare vwproxy with HAProxy, nginx and kcp-front-proxy
loadtest *arguments:
    loadtest/run.sh "$@"
