#!/usr/bin/env bash
# vwproxy with kcp-front-proxy's flags: it checks tokens, drops system:masters, and adds a policy. It needs openssl.
# shellcheck source=examples/lib.sh
source "$(dirname "$0")/../lib.sh"

has openssl || die "This example needs openssl on PATH."
# Writes $work/NAME.crt, which is its own CA, and its key: self_signed NAME EXTENSION
self_signed() {
  quietly openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj "/CN=$1" -addext "$2" -keyout "$work/$1.key" -out "$work/$1.crt"
}
self_signed tls subjectAltName=IP:127.0.0.1
self_signed front extendedKeyUsage=clientAuth

# kcp takes the user from X-Remote-* headers if the client shows front.crt.
kcp_flags=(--requestheader-client-ca-file "$work/front.crt" --requestheader-username-headers X-Remote-User)
kcp_flags+=(--requestheader-group-headers X-Remote-Group --requestheader-extra-headers-prefix X-Remote-Extra-)
add_user front-proxy system:masters && add_user olga system:masters
start_kcp root:team
write_kubeconfig masters front-proxy "$kcp_url" kcp/apiserver.crt
at_kcp olga-at-kcp olga root

echo "Starting vwproxy"
grep -E ',(admin|olga),' "$work/tokens.csv" >"$work/users.csv"
cp "$here/mapping.yaml" "$here/proxy.yaml" "$work"
next_port && echo "admin: {address: \"127.0.0.1:$port\"}" >>"$work/proxy.yaml" && admin_url=http://127.0.0.1:$port
next_port && vwproxy_url=https://127.0.0.1:$port
flags=(--bind-address=127.0.0.1 "--secure-port=$port" --tls-cert-file=tls.crt --tls-private-key-file=tls.key)
flags+=(--root-kubeconfig=masters.kubeconfig --mapping-file=mapping.yaml --token-auth-file=users.csv --config=proxy.yaml)
printf '\n$ vwproxy front-proxy %s\n' "${flags[*]}"
cd "$work" || exit
start vwproxy "$vwproxy_bin" front-proxy "${flags[@]}"
write_kubeconfig olga olga "$vwproxy_url/clusters/root" tls.crt
write_kubeconfig alice alice "$vwproxy_url/clusters/root" tls.crt
write_kubeconfig team admin "$vwproxy_url/clusters/root:team" tls.crt
retry "vwproxy to serve root:team" with team api-versions

say "At the shard, olga's token is in system:masters."
show olga-at-kcp auth whoami
[[ $seen == *system:masters* ]] || fail "expected the group system:masters"
say "Through vwproxy, that group is dropped."
show olga auth whoami
[[ $seen == *olga* && $seen != *system:masters* ]] || fail "expected olga without system:masters"
show_refusal "forbidden" olga get secrets
say "The shard knows alice's token, and users.csv does not."
show_refusal "must be logged in" alice auth whoami
say "The config file hides an API."
show team get namespace default && expect 1 "default"
show_refusal "doesn't have a resource type" team get apiexports

finish team auth whoami
