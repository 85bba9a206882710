#!/usr/bin/env bash
# Installs the Go clients as .tools/bin/clients, and the Python client as .tools/python.
# shellcheck source=.ci/lib.sh
source "$(dirname "$0")/../../../.ci/lib.sh"

install_python python "$repo/proxy/tests/clients/python/requirements.txt"
install_go clients "$repo/proxy/tests/clients/go" . "" 2
