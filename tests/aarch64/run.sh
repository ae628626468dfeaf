#!/usr/bin/env bash
# The aarch64 build: the SDK's tests under qemu-user, then the product in an emulated guest with a PMU. For Debian 12.
set -euo pipefail
cd "$(dirname "$0")/../.."
scripts/setup.sh aarch64
scripts/build-portable.sh aarch64
target=aarch64-unknown-linux-gnu sysroot=/usr/aarch64-linux-gnu
built=$(realpath "${CARGO_TARGET_DIR:-target}/$target")
CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L $sysroot" \
    cargo test --locked --target $target --target-dir "$built/tests" -p ubdiag -p ubdiag-buckets --lib

# These are unpacked and not installed: two are for another architecture, and QEMU may conflict with the host's.
tools=$built/guest
if [ ! -e "$tools/ready" ]; then
    mkdir -p "$tools"/{lists/partial,cache,debs}
    arm64=(-o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State::Lists=$tools/lists"
        -o Dir::State::status=/dev/null -o "Dir::Cache=$tools/cache")
    apt-get -qq "${arm64[@]}" update
    kernel=$(apt-cache "${arm64[@]}" depends linux-image-cloud-arm64 | awk '/Depends/ { print $2; exit }')
    mapfile -t qemu < <(apt-get -s --no-install-recommends install qemu-system-arm | awk '$1 == "Inst" { print $2 }')
    (cd "$tools/debs" && apt-get -qq "${arm64[@]}" download "$kernel" busybox-static && apt-get -qq download qemu-system-arm "${qemu[@]}")
    for deb in "$tools"/debs/*.deb; do dpkg -x "$deb" "$tools"; done
    touch "$tools/ready"
fi

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
mkdir "$root"/{proc,sys,dev,tmp}
CARGO_TARGET_DIR=$built scripts/install.sh "" "$root" lib
cp "$tools/bin/busybox" "$root/bin"
cp -P "$sysroot"/lib/{ld-*,lib{c,m,dl,pthread,rt,util,gcc_s,stdc++}.so.*} "$root/lib"
install tests/aarch64/guest.sh "$root/init"
ln -s busybox "$root/bin/sh"
for source in tests/programs/busy.cpp examples/demos/memstat_demo.cpp; do
    aarch64-linux-gnu-g++ -std=c++17 -O2 -g -fomit-frame-pointer -Wall -Werror -I "$root/include" -I tests/programs "$source" \
        -L "$root/lib" -lubdiag -o "$root/bin/$(basename "$source" .cpp)"
done
(cd "$root" && find . ! -name libubdiag.a | cpio --quiet -o -H newc) >"$tools/initrd"
LD_LIBRARY_PATH=$tools/usr/lib/x86_64-linux-gnu:$tools/lib/x86_64-linux-gnu timeout 900 "$tools/usr/bin/qemu-system-aarch64" \
    -M virt -cpu cortex-a57,pmu=on -icount shift=0,sleep=off -m 1024 -nographic -nic none -no-reboot -kernel "$tools"/boot/vmlinuz-* \
    -initrd "$tools/initrd" -append 'console=ttyAMA0 quiet panic=-1' </dev/null | tr -d '\r' >"$tools/console"

report() { sed -n "s/^@$1 //p" "$tools/console"; }
check() {
    jq -en --argjson once "$(report once)" "input | $2" <<<"$(report "$1")" >/dev/null || { echo "FAILED: $1: $2; see $tools/console" && exit 1; }
}
# A step of the loop is 4 or 5 instructions, and this emulator takes a cycle for each.
# shellcheck disable=SC2016 # The variable is jq's.
check twice '.instructions / $once.instructions | . > 1.95 and . < 2.01'
check once '.instructions > 6e7 and .instructions < 1.3e8 and .ipc > 0.98 and .ipc < 1.02 and (.levels[0].unavailable | test("no such event"))'
check cycles '([.stacks[] | select(.stack | index("Seventy") and index("main")).weight] | add) / .weight | . > 0.66 and . < 0.74'
check heap '[.. | objects | select(.current == 204800)] | tostring | test("WorkloadLeak")'
check points '[.points[].ticks] == [3, 3]'
echo "all passed"
