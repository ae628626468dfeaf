#!/usr/bin/env bash
# Checks all Rust, C, C++ and shell code. With --fix it formats the code instead.
# The tests compile the C and C++ with warnings as errors.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh lint
mapfile -t c_files < <(git ls-files -co --exclude-standard '*.c' '*.cpp' '*.h' ':!sdk/include/ubdiag/ubdiag.h')
if [ "${1:-}" = --fix ]; then
    cargo fmt --all
    clang-format -i "${c_files[@]}"
    exit
fi
cargo fmt --all --check
clang-format --dry-run -Werror "${c_files[@]}"
shellcheck .ci/run scripts/*.sh
cargo clippy --locked --workspace --all-targets -- -D warnings
cargo clippy --locked -p ubdiag --all-features -- -D warnings
