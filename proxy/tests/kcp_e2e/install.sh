#!/usr/bin/env bash
# Builds kcp's end-to-end tests from the Go module cache, as .tools/kcp-e2e/<package>.test, with kcp's token file.
# shellcheck source=.ci/lib.sh
source "$(dirname "$0")/../../../.ci/lib.sh"

module=$repo/proxy/tests/servers/kcp
# Folders of kcp's test/e2e. docs/compatibility.md says why the others are missing.
packages=(
  apibinding authorizer conformance customresourcedefinition openapi watchcache workspacetype
  reconciler/{apiexport,apiexportendpointslice,workspace,workspacedeletion}
  virtual/{apiexport,initializingworkspaces}
)

build_tests() {
  local package
  has go || die "Building kcp's end-to-end tests needs Go 1.26 or later on PATH."
  echo "Building kcp's end-to-end tests (about 2 min after kcp itself, once)" >&2
  for package in "${packages[@]}"; do
    # With build_go's flags, so that Go reuses the packages that it compiled for kcp.
    CGO_ENABLED=0 GOGC=400 quietly go -C "$module" test -c -vet=off -buildvcs=false -trimpath -ldflags "-s -w" \
      -o "$installed/$package.test" "github.com/kcp-dev/kcp/test/e2e/$package"
  done
  install -m 644 "$(go -C "$module" list -f '{{.Dir}}' github.com/kcp-dev/kcp/test/e2e/framework)/auth-tokens.csv" "$installed"
}

install_once kcp-e2e "${packages[*]} $(cat "$module"/*)" build_tests
link_tool kcp-e2e "$installed"
