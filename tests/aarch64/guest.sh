#!/bin/sh
# The guest's init. Each line that it prints is a name and a JSON report.
/bin/busybox --install -s /bin
export PATH=/bin LD_LIBRARY_PATH=/lib
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
mount -t tmpfs shm /dev/shm
report() { echo "@$1 $(tr -d '\n')"; }

# Usage: attached NAME PROGRAM COMMAND OPTION... The program gets its command once ubdiag is measuring.
attached() {
    name=$1 program=$2 command=$3
    shift 3
    rm -f /log
    (until grep -qs attached /log; do sleep 0.01; done; echo "$command") | $program >/dev/null &
    sleep 0.05
    ubdiag "$@" --pid $! --json --duration 1h 2>/log | report "$name"
}

attached once busy 'work 20000000' cachestat
attached twice busy 'work 40000000' cachestat
attached cycles busy 'split 6' profile -e cycles -F 999
attached heap 'memstat_demo --mode leak --count 200 --wait' '' memstat --group-by frame
ubdiag start >/dev/null
echo 'split 3' | busy >/dev/null
ubdiag show --json | report points
poweroff -f
