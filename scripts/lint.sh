#!/usr/bin/env bash
# Checks all Rust, C, C++, JavaScript, CSS, shell and Ansible code. With --fix it formats the code instead.
# The tests compile the C and C++ with warnings as errors.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh lint
mapfile -t c_files < <(git ls-files -co --exclude-standard '*.c' '*.cpp' '*.h' ':!sdk/include/ubdiag/ubdiag.h')
biome=(env -C cli/web npx --yes @biomejs/biome@2.6.12)
if [ "${1:-}" = --fix ]; then
    "${biome[@]}" check --write --linter-enabled=false
    cargo fmt --all
    clang-format -i "${c_files[@]}"
    exit
fi
cargo fmt --all --check
clang-format --dry-run -Werror "${c_files[@]}"
"${biome[@]}" check --error-on-warnings
shellcheck -x .ci/run scripts/*.sh packaging/*.sh tests/*/*.sh
(cd ansible && ansible-lint --offline --profile production </dev/null)
cargo clippy --locked --workspace --all-targets -- -D warnings
cargo clippy --locked -p ubdiag --all-features -- -D warnings
