#!/usr/bin/env bash
# Builds vwproxy and the driver, and compares vwproxy with its peers. See docs/performance.md, or --help.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$repo/target}
# Debian has the peers in sbin.
export PATH=$PATH:/usr/sbin

flag=--release folder=release
# With all targets, the dependencies are those that test.sh builds.
[[ " $* " != *" --check "* ]] || flag=--all-targets folder=debug
cargo build --locked --manifest-path "$repo/Cargo.toml" $flag -p vwproxy -p vwproxy-loadtest
driver=$target/$folder/vwproxy-loadtest
[[ " $* " != *" --help "* && " $* " != *" -h "* ]] || exec "$driver" compare --help

for peer in haproxy nginx; do
  command -v $peer >/dev/null || { echo "$peer is missing: apt-get install haproxy nginx-light" >&2 && exit 1; }
done
kcp=${KCP_BIN:-$repo/.tools/bin/kcp}
[[ -n ${KCP_BIN:-} ]] || "$repo/proxy/tests/servers/install.sh" kcp
front_proxy=$(dirname "$kcp")/kcp-front-proxy
if [[ ! -x $front_proxy || -z ${KCP_BIN:-} ]]; then
  "$repo/proxy/tests/servers/install.sh" kcp-front-proxy
  front_proxy=$repo/.tools/bin/kcp-front-proxy
fi
exec "$driver" compare --vwproxy "${VWPROXY_BIN:-$target/$folder/vwproxy}" --kcp "$kcp" --front-proxy "$front_proxy" "$@"
