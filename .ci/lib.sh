# shellcheck shell=bash
# Shared by the repository's scripts: the cache folder, cargo's flags, background jobs and timed steps.
set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Holds compiled dependencies and installed programs for all checkouts. It is safe to delete.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/vwproxy
# Holds this checkout's links to the installed programs.
tools=$repo/.tools
target=${CARGO_TARGET_DIR:-$repo/target}
[[ $target == /* ]] || target=$PWD/$target

die() { echo "$1" >&2 && exit 1; }

has() { command -v "$1" >/dev/null; }

# Runs a program, and shows the end of its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) && return
  tail -n 40 <<<"$output" >&2
  return 1
}

# Prints the absolute path of the program that a variable names: program_in VARIABLE
program_in() {
  local path
  path=$(command -v "${!1}") || die "$1 is ${!1}, which is not a program."
  echo "$(cd "$(dirname "$path")" && pwd)/${path##*/}"
}

## Cargo

# Makes sure that cargo runs with the version in rust-toolchain.toml.
select_rust() {
  local version
  version=$(sed -n 's/^channel = "\(.*\)"/\1/p' "$repo/rust-toolchain.toml")
  has cargo || die "Building vwproxy needs Rust $version on PATH."
  if [[ -n ${RUSTUP_TOOLCHAIN:-} ]] || ! has rustup || [[ $(cd / && rustup toolchain list) == *"$version-"* ]]; then
    return
  fi
  # rustup would download the version again even if it is installed under another name, such as "stable".
  if [[ $(cd / && rustc --version) == "rustc $version "* ]]; then
    RUSTUP_TOOLCHAIN=$(cd / && rustup show active-toolchain | cut -d' ' -f1)
    export RUSTUP_TOOLCHAIN
  else
    (cd "$repo" && rustup toolchain install)
  fi
}

# Runs a cargo command in the dev profile, with its build folder in the cache: cached_cargo COMMAND ARGUMENT...
#
# Cargo gives this workspace's crates the same file names in every checkout and compares only modification times, so it
# would take another checkout's build for this one's. The file names also depend on the profile. Each checkout therefore
# sets its own limit on codegen units for those crates, derived from its path and too high to have any other effect.
cached_cargo() {
  local limit package flags=(--locked --target-dir "$target" --config "build.build-dir='$cache/target'")
  select_rust
  limit=$(($(cksum <<<"$repo" | cut -d' ' -f1) / 2 + 256))
  for package in vwproxy vwproxy-loadtest vwproxy-fuzz; do
    flags+=(--config "profile.dev.package.$package.codegen-units=$limit")
  done
  (cd "$repo" && cargo "$1" "${flags[@]}" "${@:2}")
}

# The next two functions select the same packages, so that cargo enables the same features and compiles each dependency once.
cargo_test() { cached_cargo test -p vwproxy -p vwproxy-loadtest "$@"; }

# Builds $target/debug/NAME. There are no Rust examples: asking for them enables the dev-dependencies' features.
build_debug() { cached_cargo build --quiet -p vwproxy -p vwproxy-loadtest --bin "$1" --examples; }

## Installed programs

# Sets $installed to a folder in the cache, and runs COMMAND to create it unless that was done before. The folder is
# named after KEY, so checkouts that pin different versions do not overwrite each other: install_once NAME KEY COMMAND...
install_once() {
  installed=$cache/tools/$1-$(cksum <<<"$2" | cut -d' ' -f1)
  [[ ! -e $installed/.complete ]] || return 0
  mkdir -p "$cache/tools"
  (
    if has flock; then flock 9; fi
    [[ ! -e $installed/.complete ]] || exit 0
    rm -rf "$installed"
    "${@:3}"
    touch "$installed/.complete"
  ) 9>"$installed.lock"
}

# Points .tools/NAME at a path in the cache: link_tool NAME PATH
link_tool() {
  [[ $(readlink "$tools/$1") != "$2" ]] || return 0
  mkdir -p "$(dirname "$tools/$1")"
  rm -rf "${tools:?}/$1"
  ln -s "$2" "$tools/$1"
}

# Builds a Go program into .tools/bin: install_go NAME MODULE_FOLDER PACKAGE LINKER_FLAGS MINUTES
install_go() {
  install_once "$1" "$3 $4 $(cat "$2"/*)" build_go "$@"
  link_tool "bin/$1" "$installed/$1"
}

build_go() {
  has go || die "Building $1 needs Go 1.26 or later on PATH."
  echo "Building $1 (about $5 min, once)" >&2
  # The compiler is faster when it collects garbage less often.
  CGO_ENABLED=0 GOGC=400 quietly go -C "$2" build -buildvcs=false -trimpath -ldflags "-s -w $4" -o "$installed/$1" "$3"
}

# Installs packages from conda-forge, and links their programs' folder as .tools/NAME: install_conda NAME PACKAGE=VERSION...
install_conda() {
  install_once "$1" "${*:2}" create_conda_environment "${@:2}"
  link_tool "$1" "$installed/bin"
}

create_conda_environment() {
  has micromamba || die "Installing $* needs micromamba on PATH."
  echo "Installing $*" >&2
  quietly micromamba create --yes --prefix "$installed" --override-channels --channel conda-forge "$@"
}

# Creates a Python virtual environment, and links it as .tools/NAME: install_python NAME REQUIREMENTS_FILE
install_python() {
  has python3 || die "The tests need Python 3.11 or later on PATH."
  install_once "$1" "$(python3 --version && cat "$2")" create_python_environment "$2"
  link_tool "$1" "$installed"
}

create_python_environment() {
  echo "Installing ${1#"$repo"/}" >&2
  python3 -m venv "$installed"
  quietly "$installed/bin/pip" install --no-compile --requirement "$1"
}

# Sets $kcp_bin and $front_proxy_bin: KCP_BIN and the kcp-front-proxy beside it, or else the pinned ones.
# `tool` in proxy/tests/e2e/harness/process.rs makes the same choice.
choose_kcp() {
  kcp_bin=$tools/bin/kcp front_proxy_bin=$tools/bin/kcp-front-proxy
  [[ -n ${KCP_BIN:-} ]] || return 0
  # The tests start kcp from other folders.
  KCP_BIN=$(program_in KCP_BIN)
  kcp_bin=$KCP_BIN
  if [[ -e ${KCP_BIN%/*}/kcp-front-proxy ]]; then front_proxy_bin=${KCP_BIN%/*}/kcp-front-proxy; fi
}

# Builds whichever of the two programs that choose_kcp chose are the pinned ones.
install_kcp() {
  local path
  for path in "$kcp_bin" "$front_proxy_bin"; do
    if [[ $path == "$tools/bin/${path##*/}" ]]; then "$repo/proxy/tests/servers/install.sh" "${path##*/}"; fi
  done
}

# Installs the servers and clients that a tier of the tests runs: install_test_tools default|full
install_test_tools() {
  local install=$repo/proxy/tests/servers/install.sh
  install_kcp
  if has micromamba; then "$install" oldest-kubectl helm; fi
  if [[ $1 == default ]] && has micromamba; then "$install" prebuilt; else "$install" kube-apiserver etcd kubectl; fi
  "$repo/proxy/tests/clients/install.sh"
  if [[ $1 == full ]]; then "$repo/proxy/tests/clients/install.sh" java; fi
}

## Background jobs and steps

background_jobs=()

# Starts a command in its own process group, so that stop_background also ends its children.
background() {
  set -m
  "$@" </dev/null &
  background_jobs+=($!)
  set +m
}

# Waits for all background jobs, and fails as soon as one of them has failed.
wait_for_background() {
  local job running
  while ((${#background_jobs[@]} > 0)); do
    sleep 0.2
    running=()
    for job in "${background_jobs[@]}"; do
      if kill -0 "$job" 2>/dev/null; then running+=("$job"); else wait "$job" || return; fi
    done
    background_jobs=(${running[@]+"${running[@]}"})
  done
}

stop_background() {
  local job
  for job in ${background_jobs[@]+"${background_jobs[@]}"}; do kill -- "-$job" 2>/dev/null || true; done
}
trap stop_background EXIT

# Runs a command, and then prints its result and how long it took: step NAME COMMAND...
step() {
  local status TIMEFORMAT="=== $1: %0R s (CPU: %0U s user, %0S s system)"
  # `command || …` would turn off `set -e` inside the command too.
  set +e
  time (set -e && "${@:2}")
  status=$?
  set -e
  ((status == 0)) || die "=== $1 FAILED"
}
