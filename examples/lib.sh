# shellcheck shell=bash
# What the examples share: local servers, vwproxy and kubectl. Each run.sh sources it.
set -euo pipefail

usage="usage: run.sh [--once]
  --once       exit after the demonstration; 0 only if all of it was seen
  KCP_BIN      the kcp to run (default: the one on PATH, else built into .tools/bin)
  VWPROXY_BIN  the vwproxy to run (default: built from this checkout)
  FIRST_PORT   where the search for free ports starts (default: 16443)"
case $* in
  "") once=false ;;
  --once) once=true ;;
  -h | --help) echo "$usage" && exit ;;
  *) echo "$usage" >&2 && exit 2 ;;
esac

here=$(cd "$(dirname "$0")" && pwd)
repo=$(cd "$here/../.." && pwd)
work=$(mktemp -d "${TMPDIR:-/tmp}/vwproxy.XXXXXX")
port=$((${FIRST_PORT:-16443} - 1))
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
  echo "${here##*/} failed: $1" >&2
  for log in "$work"/*.log; do
    if [[ -s $log ]]; then
      echo "--- the end of ${log##*/}" >&2
      tail -n 10 "$log" | cut -c1-300 >&2
    fi
  done
  exit 1
}

# Runs a server until the example ends: start NAME COMMAND...
start() {
  "${@:2}" >"$work/$1.log" 2>&1 &
  pids+=($!)
}

assert_running() {
  for pid in "${pids[@]}"; do
    kill -0 "$pid" 2>/dev/null || fail "a server has exited"
  done
}

# Repeats a command quietly until it succeeds.
retry() {
  local deadline=$((SECONDS + 240))
  until "$@" >"$work/command.log" 2>&1; do
    assert_running
    ((SECONDS < deadline)) || fail "gave up on: $*"
    sleep 0.5
  done
}

find_or_install() {
  command -v "$1" || { "$repo/proxy/tests/servers/install.sh" "$1" && echo "$repo/.tools/bin/$1"; }
}

# Moves $port on to the next on which nothing listens.
next_port() {
  port=$((port + 1))
  while (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do port=$((port + 1)); done
}

# Adds a user with a random token to the servers' token file: add_user NAME [GROUP]
add_user() {
  echo "$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n'),$1,$1${2:+,$2}" >>"$work/tokens.csv"
}

# Writes $work/NAME.kubeconfig, which points straight at a server: write_kubeconfig NAME USER URL CA_FILE
write_kubeconfig() {
  cat >"$work/$1.kubeconfig" <<EOF
apiVersion: v1
kind: Config
current-context: $1
contexts: [{name: $1, context: {cluster: $1, user: $2}}]
clusters: [{name: $1, cluster: {server: "$3", certificate-authority: $4}}]
users: [{name: $2, user: {token: "$(awk -F, -v user="$2" '$2 == user { print $1 }' "$work/tokens.csv")"}}]
EOF
}

# The same for a workspace of kcp: at_kcp NAME USER WORKSPACE
at_kcp() { write_kubeconfig "$1" "$2" "$kcp_url/clusters/$3" kcp/apiserver.crt; }

# Writes $work/NAME.kubeconfig, which points at vwproxy: at_vwproxy NAME FROM WORKSPACE
at_vwproxy() {
  "$vwproxy_bin" kubeconfig --config "$work/proxy.yaml" --from "$work/$2.kubeconfig" --workspace "$3" >"$work/$1.kubeconfig"
  retry with "$1" get --raw /api
}

# kubectl with $work/NAME.kubeconfig: with NAME ARGUMENT...
with() { "$kubectl_bin" --cache-dir "$work/cache" --kubeconfig "$work/$1.kubeconfig" "${@:2}"; }
# kubectl as the admin, straight at a workspace: direct WORKSPACE ARGUMENT...
direct() { with admin --server "$kcp_url/clusters/$1" "${@:2}"; }
apply_in() { retry direct "$1" apply --validate=false -f "$2"; }
# What holds in system:admin holds in every workspace of the shard.
apply_everywhere() { retry with kcp/admin --context system:admin apply --validate=false -f "$1"; }

# Each is a path, or PATH=TYPE for a type other than universal.
add_workspaces() {
  local path type
  for path in "$@"; do
    IFS='=' read -r path type <<<"$path"
    echo "{apiVersion: tenancy.kcp.io/v1alpha1, kind: Workspace, metadata: {name: ${path##*:}},
      spec: {type: {name: ${type:-universal}, path: root}}}" >"$work/workspace.yaml"
    apply_in "${path%:*}" "$work/workspace.yaml"
    retry direct "${path%:*}" wait "workspace/${path##*:}" --for 'jsonpath={.status.phase}=Ready'
  done
}

# Starts kcp with these workspaces, and the users admin, alice and vwproxy, each with a kubeconfig.
start_kcp() {
  local kcp_bin flags user
  kcp_bin=${KCP_BIN:-$(find_or_install kcp)}
  command -v "$kcp_bin" >/dev/null || fail "KCP_BIN is $kcp_bin, which is not a program"
  echo "Starting kcp with ${*%=*} (about 35 s)"
  add_user admin system:kcp:admin && add_user alice && add_user vwproxy
  flags=(--root-directory "$work/kcp" --token-auth-file "$work/tokens.csv" --bind-address 127.0.0.1)
  next_port && flags+=(--secure-port "$port") && kcp_url=https://127.0.0.1:$port
  next_port && flags+=(--embedded-etcd-client-port "$port")
  next_port && flags+=(--embedded-etcd-peer-port "$port")
  # Without it, old releases publish and dial the machine's outward address.
  if [[ $("$kcp_bin" start options 2>&1) == *--external-hostname* ]]; then
    flags+=(--external-hostname 127.0.0.1)
  fi
  start kcp "$kcp_bin" start "${flags[@]}"
  for user in admin alice vwproxy; do at_kcp "$user" "$user" root; done
  retry with admin get --raw /readyz
  apply_everywhere "$repo/config/rbac.yaml"
  add_workspaces "$@"
}

# Runs vwproxy with the example's proxy.yaml, on free ports.
start_vwproxy() {
  echo "Starting vwproxy"
  next_port && sed "s/127.0.0.1:9443/127.0.0.1:$port/" "$here/proxy.yaml" >"$work/proxy.yaml"
  next_port && echo "listen: {address: \"127.0.0.1:$port\"}" >>"$work/proxy.yaml"
  next_port && echo "admin: {address: \"127.0.0.1:$port\"}" >>"$work/proxy.yaml"
  admin_url=http://127.0.0.1:$port
  retry "$vwproxy_bin" check --config "$work/proxy.yaml"
  start vwproxy "$vwproxy_bin" serve --config "$work/proxy.yaml"
  retry "$vwproxy_bin" status --admin "$admin_url"
}

say() { printf '\n# %s\n' "$1"; }

# Prints a kubectl command and its output, which it leaves in $seen: show NAME ARGUMENT...
show() {
  seen=$(with "$@" 2>&1) || fail "kubectl ${*:2}: $seen"
  printf '%s$ kubectl %s\n%s\n' "$1" "${*:2}" "$seen"
}

# The same for a command that has to fail with this text: show_refusal TEXT NAME ARGUMENT...
show_refusal() {
  if seen=$(with "${@:2}" 2>&1) || [[ $seen != *"$1"* ]]; then fail "expected '$1' from kubectl ${*:3}: $seen"; fi
  printf '%s$ kubectl %s\n%s\n' "$2" "${*:3}" "$seen"
}

# Fails unless the table just shown has these values in a column: expect COLUMN VALUES
expect() {
  [[ $(awk -v column="$1" 'NR > 1 { print $column }' <<<"$seen" | xargs) == "$2" ]] || fail "expected to see: $2"
}

# Stays up for a try of one's own, unless --once: finish NAME ARGUMENT...
finish() {
  if $once; then exit; fi
  cat <<EOF

Try it in another terminal. Ctrl-C here stops everything and removes these files.
  export KUBECONFIG=$work/$1.kubeconfig
  $kubectl_bin ${*:2}
The other kubeconfigs are in that folder too. Changes to $work/proxy.yaml apply at once:
  $vwproxy_bin status --admin $admin_url
EOF
  while sleep 1; do assert_running; done
}

vwproxy_bin=${VWPROXY_BIN:-}
if [[ -z $vwproxy_bin ]]; then
  command -v cargo >/dev/null || fail "building vwproxy needs Rust 1.95 or later on PATH"
  echo "Building vwproxy (about 3 min the first time)"
  target=${CARGO_TARGET_DIR:-$repo/target}
  cargo build --quiet --locked --manifest-path "$repo/proxy/Cargo.toml" --target-dir "$target"
  vwproxy_bin=$target/debug/vwproxy
fi
kubectl_bin=$(find_or_install kubectl)
# Some examples change their folder.
[[ $vwproxy_bin != */* ]] || vwproxy_bin=$(cd "$(dirname "$vwproxy_bin")" && pwd)/${vwproxy_bin##*/}
