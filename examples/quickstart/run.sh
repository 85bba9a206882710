#!/usr/bin/env bash
# Starts a local kcp with vwproxy in front, and shows what the proxy does.
set -euo pipefail

usage="usage: run.sh [--once]
  --once       exit after the demonstration; 0 only if all of it was seen
  KCP_BIN      the kcp to run (default: the one on PATH, else built into .tools/bin)
  VWPROXY_BIN  the vwproxy to run (default: built from this checkout)"
case $* in
  "") once=false ;;
  --once) once=true ;;
  -h | --help) echo "$usage" && exit ;;
  *) echo "$usage" >&2 && exit 2 ;;
esac

here=$(cd "$(dirname "$0")" && pwd)
repo=$(cd "$here/../.." && pwd)
work=$(mktemp -d "${TMPDIR:-/tmp}/vwproxy.XXXXXX")
pids=()

cleanup() {
  # SIGKILL: all their state is in $work, and kcp takes long to stop by itself.
  for pid in ${pids[@]+"${pids[@]}"}; do
    { kill -9 "$pid" && wait "$pid"; } 2>/dev/null || true
  done
  rm -rf "$work"
}
trap cleanup EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

fail() {
  echo "quickstart failed: $1" >&2
  for log in "$work"/*.log; do
    if [[ -s $log ]]; then
      echo "--- the end of ${log##*/}" >&2
      tail -n 10 "$log" | cut -c1-300 >&2
    fi
  done
  exit 1
}

assert_running() {
  for pid in "${pids[@]}"; do
    kill -0 "$pid" 2>/dev/null || fail "a server has exited"
  done
}

# Repeats a command quietly until it succeeds.
retry() {
  local deadline=$((SECONDS + 180))
  until "$@" >"$work/command.log" 2>&1; do
    assert_running
    ((SECONDS < deadline)) || fail "gave up on: $*"
    sleep 0.3
  done
}

find_or_install() {
  command -v "$1" || { "$repo/proxy/tests/servers/install.sh" "$1" && echo "$repo/.tools/bin/$1"; }
}

# The first port from $1 up on which nothing listens.
free_port() {
  local port=$1
  while (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do port=$((port + 1)); done
  echo "$port"
}

random_token() { od -An -N16 -tx1 /dev/urandom | tr -d ' \n'; }

# Writes $work/<user>.kubeconfig, which points straight at kcp.
write_kubeconfig() {
  cat >"$work/$1.kubeconfig" <<EOF
apiVersion: v1
kind: Config
current-context: kcp
contexts: [{name: kcp, context: {cluster: kcp, user: $1}}]
clusters: [{name: kcp, cluster: {server: "$kcp_url/clusters/root", certificate-authority: kcp/apiserver.crt}}]
users: [{name: $1, user: {token: "$2"}}]
EOF
}

with() { "$kubectl_bin" --cache-dir "$work/cache" --kubeconfig "$work/$1.kubeconfig" "${@:2}"; }
direct() { with admin --server "$kcp_url/clusters/$1" "${@:2}"; }
consumer() { with consumer "$@"; }

# Prints a command and its output, and leaves the output in $seen.
show() {
  local prompt=$1
  shift
  case $prompt in
    consumer) seen=$(consumer "$@" 2>&1) ;;
    provider) seen=$(direct root:provider "$@" 2>&1) ;;
  esac || fail "kubectl $*: $seen"
  printf '%s$ kubectl %s\n%s\n' "$prompt" "$*" "$seen"
}

show_instance_types() {
  show "$1" get instancetypes -A
  [[ $(awk 'NR > 1 { print $2 }' <<<"$seen" | xargs) == "$2" ]] || fail "expected to see: $2"
}

vwproxy_bin=${VWPROXY_BIN:-}
if [[ -z $vwproxy_bin ]]; then
  command -v cargo >/dev/null || fail "building vwproxy needs Rust 1.95 or later on PATH"
  echo "Building vwproxy (about 3 min the first time)"
  target=${CARGO_TARGET_DIR:-$repo/target}
  cargo build --quiet --locked --manifest-path "$repo/proxy/Cargo.toml" --target-dir "$target"
  vwproxy_bin=$target/debug/vwproxy
fi
kcp_bin=${KCP_BIN:-$(find_or_install kcp)}
kubectl_bin=$(find_or_install kubectl)
command -v "$kcp_bin" >/dev/null || fail "KCP_BIN is $kcp_bin, which is not a program"

echo "Starting kcp with root:provider and root:consumer (about 35 s)"
kcp_port=$(free_port 16443)
kcp_url=https://127.0.0.1:$kcp_port
admin_token=$(random_token) proxy_token=$(random_token)
printf '%s\n' "$admin_token,admin,1,system:kcp:admin" "$proxy_token,vwproxy,2" >"$work/tokens.csv"
write_kubeconfig admin "$admin_token"
write_kubeconfig vwproxy "$proxy_token"
kcp_flags=(
  --root-directory "$work/kcp" --token-auth-file "$work/tokens.csv"
  --bind-address 127.0.0.1 --secure-port "$kcp_port"
  --embedded-etcd-client-port "$(free_port 12379)" --embedded-etcd-peer-port "$(free_port 12480)"
)
# Without it, old releases publish and dial the machine's outward address.
if [[ $("$kcp_bin" start options 2>&1) == *--external-hostname* ]]; then
  kcp_flags+=(--external-hostname 127.0.0.1)
fi
"$kcp_bin" start "${kcp_flags[@]}" >"$work/kcp.log" 2>&1 &
pids+=($!)

retry with admin get --raw /readyz
retry with kcp/admin --context system:admin apply --validate=false -f "$repo/config/rbac.yaml"
retry direct root apply --validate=false -f "$here/workspaces.yaml"
retry direct root wait workspace/provider workspace/consumer --for 'jsonpath={.status.phase}=Ready'
retry direct root:provider apply --validate=false -f "$here/provider.yaml"
retry direct root:provider apply --validate=false -f "$here/instancetypes.yaml"
retry direct root:consumer apply --validate=false -f "$here/consumer.yaml"

echo "Starting vwproxy"
admin_address=127.0.0.1:$(free_port 9090)
{
  cat "$here/proxy.yaml"
  echo "listen: {address: \"127.0.0.1:$(free_port 8443)\"}"
  echo "admin: {address: \"$admin_address\"}"
} >"$work/proxy.yaml"
retry "$vwproxy_bin" check --config "$work/proxy.yaml"
"$vwproxy_bin" kubeconfig --config "$work/proxy.yaml" --workspace root:consumer \
  --from "$work/admin.kubeconfig" >"$work/consumer.kubeconfig"
"$vwproxy_bin" serve --config "$work/proxy.yaml" >"$work/vwproxy.log" 2>&1 &
pids+=($!)
retry consumer get namespaces

printf '\n# The provider has two instance types.\n'
show_instance_types provider "small large"
printf '\n# Through vwproxy, the consumer sees the one whose namespace it has.\n'
show_instance_types consumer "small"
printf '\n# The other appears with its namespace, and goes with it.\n'
show consumer create namespace exists-only-in-provider
show_instance_types consumer "small large"
show consumer delete namespace exists-only-in-provider
# kcp finishes the deletion itself, and the proxy follows within a second.
sleep 1
show_instance_types consumer "small"

printf "\n# kcp.io/path on the consumer's APIBinding.\n"
path_of_binding=(get apibinding catalog -o 'jsonpath={.metadata.annotations.kcp\.io/path}')
stored=$(direct root:consumer "${path_of_binding[@]}")
stamped=$(consumer "${path_of_binding[@]}")
printf 'from kcp:         %s\nthrough vwproxy:  %s\n' "${stored:-(none)}" "${stamped:-(none)}"
[[ $stamped == root:consumer ]] || fail "expected the path root:consumer"

if $once; then exit; fi
cat <<EOF

Try it in another terminal. Ctrl-C here stops everything and removes these files.
  export KUBECONFIG=$work/consumer.kubeconfig
  $kubectl_bin get instancetypes -A --watch
The provider, straight at kcp:
  $kubectl_bin --kubeconfig $work/admin.kubeconfig --server $kcp_url/clusters/root:provider get instancetypes -A
The proxy's config is $work/proxy.yaml, and its status is at http://$admin_address/status
EOF
while sleep 1; do assert_running; done
