#!/usr/bin/env bash
# Builds for ARCH and an old glibc, by linking with Zig, into target/ARCH-unknown-linux-gnu. Usage: build-portable.sh ARCH
set -euo pipefail
cd "$(dirname "$0")/.."
target=$1-unknown-linux-gnu tools=${CARGO_TARGET_DIR:-target}/zig
if [ ! -x "$tools/bin/cargo-zigbuild" ]; then
    python3 -m venv "$tools"
    "$tools/bin/pip" install --quiet cargo-zigbuild ziglang==0.14.1
fi
PATH=$(realpath "$tools")/bin:$PATH
# CARGO_UNSTABLE_BUILD_STD compiles the standard library in place of a download.
[ -n "${CARGO_UNSTABLE_BUILD_STD:-}" ] || [ -d "$(rustc --print target-libdir --target "$target")" ] || rustup target add "$target"
make build CARGO_BUILD="cargo-zigbuild zigbuild --target $target.2.17"
