#!/usr/bin/env bash
# Installs what the tests need, and runs them. Arguments go to the test binaries.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
make build
# The end-to-end tests mostly wait for seconds to pass, so more run at once than there are cores.
cargo test --locked --workspace --no-fail-fast -- --test-threads=4 "$@"
