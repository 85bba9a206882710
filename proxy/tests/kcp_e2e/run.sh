#!/usr/bin/env bash
# Starts kcp and vwproxy, and runs kcp's own end-to-end tests against each. docs/compatibility.md has the results.
if [[ $# -gt 1 || ${1:-} == -* ]]; then
  echo "usage: run.sh [PATTERN]
  PATTERN      only the tests whose <package>/<name> matches this regular expression
  VWPROXY_BIN  the vwproxy to run (default: built from this checkout)
  FIRST_PORT   where the search for free ports starts (default: 17443)" >&2
  exit 2
fi
pattern=("$@")
set --
FIRST_PORT=${FIRST_PORT:-17443}
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../../../examples/lib.sh"
# With GOGC, kcp spends less time on garbage collection.
export GOGC=${GOGC:-300} UNSAFE_E2E_HACK_DISABLE_ETCD_FSYNC=true

# Writes $work/NAME.crt and its key: certificate NAME OPENSSL_ARGUMENT...
certificate() {
  quietly openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj "/CN=${1##*/}" \
    -keyout "$work/$1.key" -out "$work/$1.crt" "${@:2}"
}

# The tests take the nearest folder with a go.mod for kcp's repository, and sign users' certificates with the CA in its .kcp.
write_credentials() {
  mkdir "$work/.kcp" && touch "$work/go.mod"
  certificate .kcp/client-ca
  certificate relay-ca
  certificate relay -CA "$work/relay-ca.crt" -CAkey "$work/relay-ca.key" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth
  # kcp's file has no newline at its end.
  awk 1 "$tools/kcp-e2e/auth-tokens.csv" >"$work/tokens.csv"
  # kcp cannot initialize a workspace that the file's own admin, who is in system:masters, has created.
  add_user owner system:kcp:admin && add_user vwproxy
}

# Always the pinned kcp, since the tests belong to that release.
start_pinned_kcp() {
  local flags=(
    --root-directory "$work/kcp" --bind-address 127.0.0.1 --external-hostname 127.0.0.1
    --token-auth-file "$work/tokens.csv" --client-ca-file "$work/.kcp/client-ca.crt"
    --requestheader-client-ca-file "$work/relay-ca.crt" --requestheader-username-headers X-Remote-User
    --requestheader-group-headers X-Remote-Group --requestheader-extra-headers-prefix X-Remote-Extra-
  )
  next_port && flags+=(--secure-port "$port") && kcp_url=https://127.0.0.1:$port
  next_port && flags+=(--embedded-etcd-client-port "$port")
  next_port && flags+=(--embedded-etcd-peer-port "$port")
  echo "Starting kcp"
  start kcp "$tools/bin/kcp" start "${flags[@]}"
  retry "kcp's kubeconfig" test -s "$work/kcp/admin.kubeconfig"
  retry "kcp to be ready" with kcp/admin --context shard-base get --raw /readyz
  apply_everywhere "$repo/config/rbac.yaml"
  at_kcp vwproxy vwproxy root
  at_kcp admin owner root
  add_workspaces root:provider
  apply_in root:provider "$repo/examples/quickstart/provider.yaml"
}

# The replica keeps the proxy from merely forwarding: it verifies each workspace, and edits its discovery and OpenAPI.
start_proxy() {
  local address admin
  next_port && address=127.0.0.1:$port && vwproxy_url=https://$address
  next_port && admin=127.0.0.1:$port
  cat >"$work/proxy.yaml" <<EOF
apiVersion: vwproxy/v1
kind: ProxyConfig
listen: {address: "$address", clientCAFile: .kcp/client-ca.crt}
admin: {address: "$admin"}
upstream:
  kubeconfig: vwproxy.kubeconfig
  requestHeader: {certFile: relay.crt, keyFile: relay.key}
replicas:
  - name: instance-types
    group: cloud.example.com
    resource: instancetypes
    source: {workspace: "root:provider"}
    consumers: {paths: ["root:**"]}
EOF
  retry "vwproxy check to pass" "$vwproxy_bin" check --config "$work/proxy.yaml"
  start vwproxy "$vwproxy_bin" serve --config "$work/proxy.yaml"
  retry "vwproxy to be ready" "$vwproxy_bin" status --admin "http://$admin"
}

# The copy trusts vwproxy's CA alone, so a test fails if a URL leads it around the proxy.
write_proxied_kubeconfig() {
  local cluster
  sed "s|$kcp_url|$vwproxy_url|" "$work/kcp/admin.kubeconfig" >"$work/proxied.kubeconfig"
  for cluster in $(with proxied config view -o 'jsonpath={.clusters[*].name}'); do
    quietly with proxied config set-cluster "$cluster" --embed-certs --certificate-authority "$work/.vwproxy/ca.crt"
  done
}

"$repo/proxy/tests/servers/install.sh" kcp
"$here/install.sh"
prepare
write_credentials
start_pinned_kcp
start_proxy
write_proxied_kubeconfig

logs=$target/kcp-e2e
rm -rf "$logs"
status=0
background python3 "$here/compare.py" --tests "$tools/kcp-e2e" --folder "$work" --logs "$logs" \
  --direct "$work/kcp/admin.kubeconfig" --proxied "$work/proxied.kubeconfig" \
  --differences "$repo/docs/compatibility.md" ${pattern[@]+"${pattern[@]}"}
wait_for_background || status=$?
cp "$work"/*.log "$logs"
assert_running
((status == 0)) || die "The tests' and the servers' logs are in $logs."
