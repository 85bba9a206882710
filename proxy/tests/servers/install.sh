#!/usr/bin/env bash
# Installs the named servers into the user's cache folder, and links them from .tools/.
# shellcheck source=.ci/lib.sh
source "$(dirname "$0")/../../../.ci/lib.sh"

usage="usage: install.sh NAME...
  kcp, kcp-front-proxy           kcp 0.26.0, built with Go into .tools/bin
  kube-apiserver, kubectl, etcd  Kubernetes 1.37 and etcd 3.7, built with Go into .tools/bin
  prebuilt                       Kubernetes 1.34 and etcd 3.4, from conda-forge into .tools/prebuilt
  oldest-kubectl                 kubectl 1.31, from conda-forge into .tools/oldest-kubectl
  helm                           Helm 4.2, from conda-forge into .tools/bin"

# Builds a program from one of the Go modules beside this script: build NAME MODULE PACKAGE MINUTES
build() {
  local version minor package ldflags=""
  case $2 in
    kcp) version=v1.31.0+kcp-v0.26.0 ;;
    kubernetes) version=v1.37.2 ;;
  esac
  minor=$(cut -d. -f2 <<<"$version")
  # Without these variables a server reports v0.0.0, and `kubectl version` fails.
  for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
    ldflags+="-X $package.gitVersion=$version -X $package.gitMajor=1 -X $package.gitMinor=$minor "
  done
  install_go "$1" "$repo/proxy/tests/servers/$2" "$3" "$ldflags" "$4"
}

(($# > 0)) || { echo "$usage" >&2 && exit 2; }
# One at a time: each Go build uses every core, and reuses the packages that the one before it compiled.
for name in "$@"; do
  case $name in
    kcp) build kcp kcp github.com/kcp-dev/kcp/cmd/kcp 5 ;;
    kcp-front-proxy) build kcp-front-proxy kcp github.com/kcp-dev/kcp/cmd/kcp-front-proxy 1 ;;
    kube-apiserver) build kube-apiserver kubernetes k8s.io/kubernetes/cmd/kube-apiserver 5 ;;
    kubectl) build kubectl kubernetes k8s.io/kubernetes/cmd/kubectl 2 ;;
    etcd) build etcd kubernetes go.etcd.io/etcd/server/v3 1 ;;
    prebuilt) install_conda prebuilt kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 ;;
    oldest-kubectl) install_conda oldest-kubectl kubernetes-client=1.31.4 ;;
    helm) install_conda helm kubernetes-helm=4.2.0 && link_tool bin/helm "$installed/bin/helm" ;;
    -h | --help) echo "$usage" ;;
    *) printf 'install.sh: unknown name "%s"\n%s\n' "$name" "$usage" >&2 && exit 2 ;;
  esac
done
