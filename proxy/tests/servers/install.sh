#!/usr/bin/env bash
# Builds the named servers from their pinned Go modules into .tools/bin.
# A server is rebuilt only when its module or this script has changed.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
bin=$(cd "$here/../../.." && pwd)/.tools/bin

# Without these variables a server reports v0.0.0, and `kubectl version` fails.
version_flags() {
  local version=$1 minor package
  minor=$(cut -d. -f2 <<<"$version")
  for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
    printf -- '-X %s.%s ' "$package" "gitVersion=$version" "$package" gitMajor=1 "$package" "gitMinor=$minor"
  done
}

install() {
  local name=$1 module package version minutes stamp
  case $name in
    kcp) module=kcp package=github.com/kcp-dev/kcp/cmd/kcp minutes=5 ;;
    kcp-front-proxy) module=kcp package=github.com/kcp-dev/kcp/cmd/kcp-front-proxy minutes=4 ;;
    kube-apiserver) module=kubernetes package=k8s.io/kubernetes/cmd/kube-apiserver minutes=5 ;;
    kubectl) module=kubernetes package=k8s.io/kubernetes/cmd/kubectl minutes=2 ;;
    etcd) module=kubernetes package=go.etcd.io/etcd/server/v3 minutes=1 ;;
    *) echo "install.sh: unknown server '$name'" >&2; exit 2 ;;
  esac
  case $module in
    kcp) version=v1.31.0+kcp-v0.26.0 ;;
    kubernetes) version=v1.37.2 ;;
  esac

  stamp=$(cat "$here/install.sh" "$here/$module/go.mod" "$here/$module/go.sum" | cksum)
  if [[ -x $bin/$name && $(cat "$bin/.$name.stamp" 2>/dev/null) == "$stamp" ]]; then
    return
  fi
  if ! command -v go >/dev/null; then
    echo "install.sh: building $name needs Go 1.26 or later on PATH" >&2
    exit 1
  fi
  echo "Building $name into .tools/bin (up to $minutes min the first time, seconds after that)" >&2
  mkdir -p "$bin"
  CGO_ENABLED=0 go -C "$here/$module" build -buildvcs=false -trimpath \
    -ldflags "-s -w $(version_flags "$version")" -o "$bin/$name" "$package"
  echo "$stamp" >"$bin/.$name.stamp"
}

if (($# == 0)); then
  echo "usage: install.sh {kcp|kcp-front-proxy|kube-apiserver|etcd|kubectl}..." >&2
  exit 2
fi
for name in "$@"; do
  install "$name"
done
