#!/usr/bin/env bash
# Tests the Dockerfile with no container engine. Runs its build stage's COPY and RUN lines in an empty
# folder, and then an example with the binary as the image's user, in a root that has the image's files alone.
# Needs root, for chroot. With --build, it stops before the example.
set -euo pipefail
repo=$(cd "$(dirname "$0")/../../.." && pwd)
src=$(mktemp -d)
trap 'rm -rf "$src"' EXIT
cd "$src"
# One build folder, as the image has one cache.
target=${CARGO_TARGET_DIR:-$repo/target}
unset CARGO_TARGET_DIR
# The same commands and libraries, without the minutes that optimizing takes.
export CARGO_PROFILE_RELEASE_LTO=off RUSTFLAGS="-C opt-level=0 -C codegen-units=16" CFLAGS=-O0
mkdir -p "$target" && ln -s "$target" target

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
        grep -qxF "!$from" "$repo/.dockerignore" || { echo ".dockerignore leaves out $from" >&2 && exit 1; }
        if [[ -d $repo/$from ]]; then cp -Rp "$repo/$from/." "$to"; else cp -p "$repo/$from" "$to"; fi
      done
      ;;
    "RUN "*) echo "RUN $rest" && CARGO_TERM_QUIET=true sh -c "$rest" </dev/null ;;
    "USER "*) user=$rest ;;
    "ENTRYPOINT "*) entrypoint=$(tr -d '[]"' <<<"$rest") ;;
  esac
done <"$repo/Dockerfile"
echo "The image has $(find "$root" -type f | wc -l) files, $(du -sm "$root" | cut -f1) MB"
[[ ${1:-} != --build ]] || exit 0

# An engine mounts these: a hosts file, and a volume. The link gives its paths one meaning inside and outside.
echo "127.0.0.1 kcp.test" >"$root/etc/hosts"
mkdir -p "$root/volume" "$root$src" && ln -s / "$root$root"
chmod -R a+rX "$root"
cat >vwproxy <<EOF
#!/bin/sh
chown -R $user $root/volume 2>/dev/null
exec chroot --userspec=$user $root $entrypoint "\$@"
EOF
chmod +x vwproxy

refusal=$(./vwproxy status --admin kcp.test:1 2>&1 || true)
[[ $refusal == *"Connection refused"* ]] || { echo "a host name did not resolve: $refusal" >&2 && exit 1; }
VWPROXY_BIN=$src/vwproxy TMPDIR=$root/volume PATH=$repo/.tools/bin:$PATH "$repo/examples/plain-clusters/run.sh" --once
