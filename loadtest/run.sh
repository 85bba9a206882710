#!/usr/bin/env bash
# Builds vwproxy and the load driver, and compares vwproxy with other proxies. See docs/performance.md, or --help.
# shellcheck source=.ci/lib.sh
source "$(dirname "$0")/../.ci/lib.sh"
# Debian has HAProxy and nginx in sbin.
export PATH=$PATH:/usr/sbin

if [[ " $* " == *" --check "* ]]; then folder=debug; else folder=release; fi
driver=$target/$folder/vwproxy-loadtest

build() {
  echo "Building vwproxy and the load driver ($folder)" >&2
  if [[ $folder == debug ]]; then
    build_debug vwproxy
    build_debug vwproxy-loadtest
  else
    # Outside the cache: cached_cargo separates checkouts by a setting that would change the code being measured.
    select_rust
    (cd "$repo" && cargo build --quiet --locked --release --target-dir "$target" -p vwproxy -p vwproxy-loadtest)
  fi
}

if [[ " $* " == *" --help "* || " $* " == *" -h "* ]]; then
  build
  exec "$driver" compare --help
fi
for peer in haproxy nginx; do
  has $peer || die "$peer is missing: apt-get install haproxy nginx-light"
done
choose_kcp
background build
background install_kcp
wait_for_background
exec "$driver" compare --vwproxy "${VWPROXY_BIN:-$target/$folder/vwproxy}" --kcp "$kcp_bin" --front-proxy "$front_proxy_bin" "$@"
