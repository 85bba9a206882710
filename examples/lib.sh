# shellcheck shell=bash
# Shared by the examples: starts local servers and vwproxy, and runs kubectl. Each run.sh sources it.
# shellcheck source=.ci/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../.ci/lib.sh"

usage="usage: run.sh [--once]
  --once       exit after the demonstration, with 0 only if every step gave the expected result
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
work=$(mktemp -d "${TMPDIR:-/tmp}/vwproxy.XXXXXX")
port=$((${FIRST_PORT:-16443} - 1))
pids=()
names=()
# The programs that an example needs besides kcp and kubectl.
needs=()
# The flags that an example adds to those of kcp.
kcp_flags=()

cleanup() {
  stop_background
  # SIGKILL, because kcp is slow to shut down and all the servers' state is in $work.
  for pid in ${pids[@]+"${pids[@]}"}; do
    { kill -9 "$pid" && wait "$pid"; } 2>/dev/null || true
  done
  rm -rf "$work"
}
trap cleanup EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

# Ends the example. The cause comes last, below the servers' logs, where it stays on the screen.
fail() {
  local log
  for log in "$work"/*.log; do
    if [[ -s $log ]]; then
      echo "--- the end of ${log##*/}" >&2
      tail -n 10 "$log" | cut -c1-300 >&2
    fi
  done
  printf '\n%s failed: %s\n' "${here##*/}" "$1" >&2
  exit 1
}

# Runs a server until the example ends: start NAME COMMAND...
start() {
  "${@:2}" >"$work/$1.log" 2>&1 &
  pids+=($!)
  names+=("$1")
}

assert_running() {
  local index
  for ((index = 0; index < ${#pids[@]}; index++)); do
    kill -0 "${pids[index]}" 2>/dev/null || fail "${names[index]} has exited: $(tail -n 1 "$work/${names[index]}.log")"
  done
}

# kubectl's messages for a wrong command line, manifest or token, which no wait can fix. Forbidden and NotFound are not
# among them, because a workspace that is still initializing responds with those.
permanent_errors='error parsing|error validating data|unable to decode|no objects passed|the path ".*" does not exist'
permanent_errors+='|unknown (shorthand )?flag|unknown command|\((BadRequest|Invalid)\)| is invalid: |must be logged in'

# Repeats a command quietly until it succeeds, for up to four minutes: retry WHAT_IT_WAITS_FOR COMMAND...
retry() {
  local started=$SECONDS notice=$((SECONDS + 20)) status output
  while true; do
    "${@:2}" >"$work/output" 2>&1 && return
    status=$?
    output=$(tail -n 10 "$work/output")
    # 126 and 127 are the shell's statuses for a program that it cannot run.
    if ((status == 126 || status == 127)) || [[ $output =~ $permanent_errors ]]; then
      fail "an error ended the wait for $1:"$'\n'"$output"
    fi
    assert_running
    ((SECONDS - started < 240)) || fail "waited $((SECONDS - started)) s for $1:"$'\n'"$output"
    if ((SECONDS >= notice)); then
      # Errors are normal while a server starts, so the last one is shown only once the wait is unusually long.
      if ((SECONDS - started < 60)); then output=""; else output=$(tail -n 1 <<<"$output" | cut -c1-120); fi
      echo "Still waiting for $1 ($((SECONDS - started)) s)${output:+: $output}" >&2
      notice=$((SECONDS + 30))
    fi
    sleep 0.5
  done
}

# Makes vwproxy, kubectl and these servers available. Those that are not on PATH are built at the same time as vwproxy.
prepare() {
  local name missing=()
  for name in "$@" kubectl; do has "$name" || missing+=("$name"); done
  if has kubectl && [[ $(kubectl version --client 2>&1) =~ v1\.([0-9]+) ]] && ((BASH_REMATCH[1] < 31)); then
    echo "Warning: the examples are tested with kubectl 1.31 and later, and this is ${BASH_REMATCH[0]}." >&2
  fi
  if [[ -n ${VWPROXY_BIN:-} ]]; then
    vwproxy_bin=$(program_in VWPROXY_BIN)
  else
    echo "Building vwproxy (about 3 min the first time)"
    vwproxy_bin=$target/debug/vwproxy
    background build_debug vwproxy
  fi
  if ((${#missing[@]} > 0)); then background "$repo/proxy/tests/servers/install.sh" "${missing[@]}"; fi
  wait_for_background
  PATH=$PATH:$tools/bin
  kubectl_bin=$(command -v kubectl)
}

# Advances $port to the next port on which nothing listens.
next_port() {
  port=$((port + 1))
  while (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do port=$((port + 1)); done
}

# Adds a user with a random token to the servers' token file: add_user NAME [GROUP]
add_user() {
  echo "$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n'),$1,$1${2:+,$2}" >>"$work/tokens.csv"
}

# Writes $work/NAME.kubeconfig, which points directly at a server: write_kubeconfig NAME USER URL CA_FILE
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
  retry "vwproxy to serve $3" with "$1" api-versions
}

# Runs kubectl with $work/NAME.kubeconfig: with NAME ARGUMENT...
with() { "$kubectl_bin" --cache-dir "$work/cache" --kubeconfig "$work/$1.kubeconfig" "${@:2}"; }
# Runs kubectl as the admin in a workspace of kcp, without vwproxy: direct WORKSPACE ARGUMENT...
direct() { with admin --server "$kcp_url/clusters/$1" "${@:2}"; }
apply_in() { retry "$1 to accept ${2##*/}" direct "$1" apply --validate=false -f "$2"; }
# Applies roles in system:admin, where they are in effect for every workspace of the shard.
apply_everywhere() { retry "system:admin to accept ${1##*/}" with kcp/admin --context system:admin apply --validate=false -f "$1"; }

# Creates workspaces. Each argument is a path, or PATH=TYPE for a type other than universal.
add_workspaces() {
  local path type
  for path in "$@"; do
    IFS='=' read -r path type <<<"$path"
    # In block style: before 1.33, kubectl parses a file that starts with a brace as JSON.
    cat >"$work/workspace.yaml" <<EOF
apiVersion: tenancy.kcp.io/v1alpha1
kind: Workspace
metadata: {name: ${path##*:}}
spec: {type: {name: ${type:-universal}, path: root}}
EOF
    apply_in "${path%:*}" "$work/workspace.yaml"
    retry "the workspace $path to be ready" \
      direct "${path%:*}" wait "workspace/${path##*:}" --for 'jsonpath={.status.phase}=Ready' --timeout 10s
  done
}

# Starts kcp with these workspaces, and the users admin, alice and vwproxy, each with a kubeconfig.
start_kcp() {
  local kcp_bin=kcp flags user
  [[ -z ${KCP_BIN:-} ]] || kcp_bin=$(program_in KCP_BIN)
  prepare "$kcp_bin" ${needs[@]+"${needs[@]}"}
  echo "Starting kcp with ${*%=*} (about 35 s)"
  add_user admin system:kcp:admin && add_user alice && add_user vwproxy
  flags=(--root-directory "$work/kcp" --token-auth-file "$work/tokens.csv" --bind-address 127.0.0.1)
  next_port && flags+=(--secure-port "$port") && kcp_url=https://127.0.0.1:$port
  next_port && flags+=(--embedded-etcd-client-port "$port")
  next_port && flags+=(--embedded-etcd-peer-port "$port")
  # Without this flag, old releases publish and dial the machine's external address.
  if [[ $("$kcp_bin" start options 2>&1) == *--external-hostname* ]]; then
    flags+=(--external-hostname 127.0.0.1)
  fi
  start kcp "$kcp_bin" start "${flags[@]}" ${kcp_flags[@]+"${kcp_flags[@]}"}
  for user in admin alice vwproxy; do at_kcp "$user" "$user" root; done
  retry "kcp to be ready" with admin --server "$kcp_url" get --raw /readyz
  apply_everywhere "$repo/config/rbac.yaml"
  add_workspaces "$@"
}

# Runs vwproxy with the example's proxy.yaml, on free ports.
start_vwproxy() {
  echo "Starting vwproxy"
  next_port && sed "s/127.0.0.1:9443/127.0.0.1:$port/" "$here/proxy.yaml" >"$work/proxy.yaml"
  next_port && echo "listen: {address: \"127.0.0.1:$port\"}" >>"$work/proxy.yaml"
  # `get --raw` needs --server with this URL, and a path that starts with /clusters/. Before 1.34, kubectl drops the
  # workspace in the kubeconfig's URL from a raw request, and later versions keep it.
  # shellcheck disable=SC2034
  vwproxy_url=https://127.0.0.1:$port
  next_port && echo "admin: {address: \"127.0.0.1:$port\"}" >>"$work/proxy.yaml"
  admin_url=http://127.0.0.1:$port
  # An error in the file itself ends the example at once, while kcp may need a moment to serve new types and roles.
  seen=$("$vwproxy_bin" check --offline --config "$work/proxy.yaml" 2>&1) || fail "$seen"
  retry "vwproxy check to pass" "$vwproxy_bin" check --config "$work/proxy.yaml"
  start vwproxy "$vwproxy_bin" serve --config "$work/proxy.yaml"
  retry "vwproxy to be ready" "$vwproxy_bin" status --admin "$admin_url"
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

# Prints what `vwproxy why` says, which has to have this text: show_why TEXT ARGUMENT...
show_why() {
  seen=$("$vwproxy_bin" why "${@:2}" --config "$work/proxy.yaml" 2>&1) || true
  [[ $seen == *"$1"* ]] || fail "expected '$1' from vwproxy why ${*:2}: $seen"
  printf '$ vwproxy why %s --config proxy.yaml\n%s\n' "${*:2}" "$seen"
}

# Fails unless the table just shown has these values in a column: expect COLUMN VALUES
expect() {
  [[ $(awk -v column="$1" 'NR > 1 { print $column }' <<<"$seen" | xargs) == "$2" ]] || fail "expected to see: $2"
}

# Suggests a kubectl command and keeps the servers running, or exits if --once was given: finish NAME ARGUMENT...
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
