#!/usr/bin/env bash
# Rebuilds ebpf/objects/ from ebpf/programs/. It needs Rust 1.95 with its sources (`rustup component add rust-src`, or
# RUST_SRC=DIR for a copy of their library folder), and `cargo install bpf-linker@0.10.3 --locked`.
set -euo pipefail
cd "$(dirname "$0")/../ebpf/programs"
built=$(realpath -m "${CARGO_TARGET_DIR:-../../target}/ebpf")
sources=${RUST_SRC:-$(rustc --print sysroot)/lib/rustlib/src/rust/library}
export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$sources
for arch in x86_64 aarch64; do
    export RUSTFLAGS="--cfg bpf_target_arch=\"$arch\" -Cstrip=debuginfo -Zlocation-detail=none"
    options=(--locked --release --target bpfel-unknown-none -Zbuild-std=core --target-dir "$built/$arch")
    cargo clippy "${options[@]}" -- -D warnings
    cargo build "${options[@]}"
    install -m 644 "$built/$arch/bpfel-unknown-none/release/programs" "../objects/$arch.o"
done
cd ..
sha256sum src/shared.rs programs/Cargo.* programs/src/*.rs objects/*.o >objects/sha256
