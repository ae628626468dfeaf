#!/usr/bin/env bash
# Plants each of nine faults ten times. `why` must name it first in nine, within 10 s of its onset, or 60 s for the leak.
# It needs root, and a machine with nothing else to do. Arguments choose among the tests of tests/tests/faults.rs.
set -euo pipefail
cd "$(dirname "$0")/.."
faults=("$@")
[ $# -gt 0 ] || faults=(cpu_hog throttled lock_contention slow_disk lossy_link one_sided hot_shard leak bad_build)
status=0
for fault in "${faults[@]}"; do
    times=()
    for _ in {1..10}; do
        printed=$(cargo test --quiet --locked -p ubdiag-tests --test faults -- --nocapture "$fault" 2>&1) && passed=true || passed=false
        seconds=$(sed -n 's/.* after \([0-9.]*\) s$/\1/p' <<<"$printed")
        if ! $passed; then
            echo "$printed" >&2
            # A fault that is never named counts among the ten. Any other failure fails the soak.
            [ -z "$seconds" ] || status=1
        fi
        times+=("${seconds:-never}")
    done
    limit=10
    [ "$fault" != leak ] || limit=60
    in_time=$(printf '%s\n' "${times[@]}" | awk -v limit=$limit '$1 != "never" && $1 <= limit' | wc -l)
    echo "$fault: $in_time of 10 within $limit s (${times[*]})"
    [ "$in_time" -ge 9 ] || status=1
done
exit $status
