#!/usr/bin/env bash
# Two Kubernetes API servers and no kcp: the edge reads the hub's objects. Needs openssl.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

prepare etcd kube-apiserver
echo "Starting two kube-apiservers (about 15 s)"
add_user admin system:masters && add_user vwproxy
openssl genrsa -out "$work/sa.key" 2048 2>"$work/openssl.log" || fail "openssl did not make a key"
next_port && etcd=http://127.0.0.1:$port
next_port && peer=http://127.0.0.1:$port
start etcd etcd --data-dir "$work/etcd" --listen-client-urls "$etcd" --advertise-client-urls "$etcd" \
  --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer" --initial-cluster "default=$peer"
for cluster in hub edge; do
  next_port
  start "$cluster" kube-apiserver --etcd-servers "$etcd" --etcd-prefix "/$cluster" --cert-dir "$work/$cluster" \
    --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port "$port" --endpoint-reconciler-type none \
    --token-auth-file "$work/tokens.csv" --authorization-mode RBAC --service-account-issuer "$cluster" \
    --service-account-key-file "$work/sa.key" --service-account-signing-key-file "$work/sa.key"
  write_kubeconfig "$cluster" admin "https://127.0.0.1:$port" "$cluster/apiserver.crt"
  write_kubeconfig "vwproxy-in-$cluster" vwproxy "https://127.0.0.1:$port" "$cluster/apiserver.crt"
done
for cluster in hub edge; do
  retry "the API server $cluster to be ready" with "$cluster" apply -f "$repo/config/rbac.yaml"
done
retry "hub to accept hub.yaml" with hub apply -f "$here/hub.yaml"
start_vwproxy
at_vwproxy through-vwproxy edge edge

say "The hub has settings for two teams. The edge has neither namespace."
show hub get configmaps -A -l shared=true && expect 1 "team-a team-b"
show_refusal "not found" through-vwproxy get configmap settings -n team-a
say "A team gets its settings when its namespace is created on the edge."
show through-vwproxy create namespace team-a
show through-vwproxy get configmaps -n team-a && expect 1 "settings"
say "Nothing was copied to the edge."
show_refusal "not found" edge get configmap settings -n team-a

finish through-vwproxy get configmaps -n team-a --watch
