#!/usr/bin/env bash
# Builds the Go clients into .tools/bin, and installs the Python client into .tools/python.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
tools=$(cd "$here/../../.." && pwd)/.tools

if [[ ! -x $tools/bin/clients ]]; then
  echo "Building the Go clients into .tools/bin (up to 5 min the first time)" >&2
fi
CGO_ENABLED=0 go -C "$here/go" build -buildvcs=false -trimpath -o "$tools/bin/clients" .

if ! cmp -s "$here/python/requirements.txt" "$tools/python/requirements.txt"; then
  echo "Installing the Python client into .tools/python" >&2
  python3 -m venv --clear "$tools/python"
  "$tools/python/bin/pip" install --quiet --disable-pip-version-check -r "$here/python/requirements.txt"
  cp "$here/python/requirements.txt" "$tools/python/"
fi
