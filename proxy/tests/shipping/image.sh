#!/usr/bin/env bash
# Tests the Dockerfile without a container engine. It runs the build stage's COPY and RUN lines in an empty folder. Then
# it runs an example with the binary as the image's user, in a root that holds only the image's files. chroot needs root.
# shellcheck source=.ci/lib.sh
source "$(dirname "$0")/../../../.ci/lib.sh"

usage="usage: image.sh [--build | --binary PATH]
  --build        stop before the example
  --binary PATH  put this vwproxy into the image, and leave out the Dockerfile's cargo commands"
binary=""
case $#:${1:-} in
  0: | 1:--build) ;;
  2:--binary) binary=$(realpath -e "$2") ;;
  *) echo "$usage" >&2 && exit 2 ;;
esac

src=$(mktemp -d)
trap 'rm -rf "$src"' EXIT
cd "$src"
if [[ -n $binary ]]; then
  mkdir -p target/release && cp "$binary" target/release/vwproxy
else
  # The build folder stays in the cache, as an engine would keep the dependencies' layer. The Dockerfile's `touch`
  # rebuilds vwproxy itself on every run, and the lock keeps another checkout from replacing it meanwhile.
  mkdir -p "$cache/image" && ln -s "$cache/image" target
  exec 8>"$cache/image.lock" && flock 8
  unset CARGO_TARGET_DIR CARGO_BUILD_BUILD_DIR
  select_rust
  cp "$repo/rust-toolchain.toml" .
  # The same commands and libraries, without the minutes that optimizing takes.
  export CARGO_PROFILE_RELEASE_LTO=off RUSTFLAGS="-C opt-level=0 -C codegen-units=16" CFLAGS=-O0
fi

# Without -r, read joins continued lines.
# shellcheck disable=SC2162
while read instruction rest; do
  case "$instruction $rest" in
    "COPY --from=build "*)
      read -r _ from _ <<<"$rest"
      root=$src${from#/src}
      ;;
    "COPY "*)
      read -r -a paths <<<"$rest"
      to=${paths[-1]}
      mkdir -p "$to"
      for from in "${paths[@]:0:${#paths[@]}-1}"; do
        grep -qxF "!$from" "$repo/.dockerignore" || die ".dockerignore leaves out $from"
        if [[ -d $repo/$from ]]; then cp -Rp "$repo/$from/." "$to"; else cp -p "$repo/$from" "$to"; fi
      done
      ;;
    "RUN "*)
      [[ -z $binary || $rest != *"cargo build"* ]] || continue
      echo "RUN $rest"
      CARGO_TERM_QUIET=true sh -c "$rest" </dev/null
      ;;
    "USER "*) user=$rest ;;
    "ENTRYPOINT "*) entrypoint=$(tr -d '[]"' <<<"$rest") ;;
  esac
done <"$repo/Dockerfile"
exec 8>&-
echo "The image has $(find "$root" -type f | wc -l) files, $(du -sm "$root" | cut -f1) MB"
[[ ${1:-} != --build ]] || exit 0

# An engine would mount a hosts file and a volume. With the link, a path in the volume is the same inside and outside the root.
echo "127.0.0.1 kcp.test" >"$root/etc/hosts"
mkdir -p "$root/volume" "$root$src" && ln -s / "$root$root"
chmod -R a+rX "$root"
cat >vwproxy <<EOF
#!/bin/sh
chown -R $user $root/volume 2>/dev/null
exec chroot --userspec=$user $root $entrypoint "\$@"
EOF
chmod +x vwproxy

error=$(./vwproxy status --admin kcp.test:1 2>&1 || true)
[[ $error == *"Connection refused"* ]] || die "a host name did not resolve: $error"
error=$(chroot --userspec="$user" "$root" /kcp-front-proxy --secure-port=6443 2>&1 || true)
[[ $error == *"required arguments"*--mapping-file* ]] || die "/kcp-front-proxy does not take kcp-front-proxy's flags: $error"
VWPROXY_BIN=$src/vwproxy TMPDIR=$root/volume PATH=$tools/prebuilt:$tools/bin:$PATH "$repo/examples/plain-clusters/run.sh" --once
