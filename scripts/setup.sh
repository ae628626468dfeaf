#!/usr/bin/env bash
# Installs what a job needs and this machine lacks. Usage: setup.sh test|lint|bench|packages|rollout|aarch64
set -euo pipefail

# Each entry is a command or a file, and the Debian package that has it.
common=(make:make g++:g++ cmake:cmake)
packing=(rpmbuild:rpm createrepo_c:createrepo-c dpkg-scanpackages:dpkg-dev readelf:binutils)
case $1 in
test) needs=("${common[@]}" "${packing[@]}" dnf:dnf clang++:clang pkg-config:pkg-config ip:iproute2 nft:nftables nm:binutils
    unshare:util-linux mount:mount faketime:faketime perf:linux-perf
    chromium:chromium chromedriver:chromium-driver tmux:tmux prometheus:prometheus promtool:prometheus
    musl-gcc:musl-tools go:golang-go heaptrack:heaptrack
    redis-server:redis-server sqlite3:sqlite3 /usr/bin/python3:python3 bpftrace:bpftrace callgrind_annotate:valgrind
    /usr/include/jemalloc/jemalloc.h:libjemalloc-dev /usr/include/gperftools/tcmalloc.h:libgoogle-perftools-dev) ;;
lint) needs=(clang-format:clang-format shellcheck:shellcheck ansible-lint:ansible-lint npx:npm) ;;
packages) needs=("${common[@]}" "${packing[@]}" /usr/share/doc/python3-venv:python3-venv) ;;
rollout) needs=("${common[@]}" "${packing[@]}" debootstrap:debootstrap systemd-nspawn:systemd-container ansible-playbook:ansible-core
    ssh:openssh-client ip:iproute2 jq:jq) ;;
aarch64) needs=("${common[@]}" aarch64-linux-gnu-g++:g++-aarch64-linux-gnu qemu-aarch64:qemu-user cpio:cpio jq:jq
    /usr/share/doc/python3-venv:python3-venv) ;;
bench) needs=("${common[@]}" /usr/include/prometheus/histogram.h:prometheus-cpp-dev prometheus:prometheus python3:python3
    heaptrack:heaptrack bpftrace:bpftrace redis-server:redis-server perf:linux-perf sqlite3:sqlite3
    chromium:chromium chromedriver:chromium-driver) ;;
*) echo "usage: $0 test|lint|bench|packages|rollout|aarch64" >&2 && exit 1 ;;
esac

missing=()
for need in "${needs[@]}"; do
    [[ ${need%%:*} = /* && -e ${need%%:*} ]] || PATH=$PATH:/usr/sbin:/sbin command -v "${need%%:*}" >/dev/null || missing+=("${need##*:}")
done
[ ${#missing[@]} -gt 0 ] || exit 0
if ! command -v apt-get >/dev/null; then
    echo "Install what Debian calls ${missing[*]}, and run this again." >&2
    exit 1
fi
as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
