#!/usr/bin/env bash
# Copies what `make build` made into place. Usage: install.sh DESTDIR PREFIX LIBDIR
set -euo pipefail
prefix=$(realpath -sm "${2/#\~/$HOME}")
root=$1$prefix
lib=$root/$3
cd "$(dirname "$0")/.."
built=${CARGO_TARGET_DIR:-target}
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

install -D "$built/release/ubdiag" "$root/bin/ubdiag"
install -D "$built/sdk/libubdiag_capi.so" "$lib/libubdiag.so.3"
ln -sf libubdiag.so.3 "$lib/libubdiag.so"
install -m 644 "$built/sdk/libubdiag_capi.a" "$lib/libubdiag.a"
install "$built/preload/libubdiag_heap.so" "$lib/libubdiag_heap.so"
install -D -m 644 -t "$root/include/ubdiag" sdk/include/ubdiag/*

fill() {
    local text
    text=$(<"$1")
    text=${text//@VERSION@/"$version"}
    text=${text//@LIBDIR@/"$3"}
    text=${text//@PREFIX@/"${prefix// /\\ }"}
    install -D -m 644 /dev/stdin "$2" <<<"${text//@LIB_TO_PREFIX@/"$(realpath -sm --relative-to="$lib" "$root")"}"
}
fill sdk/cmake/UbDiagConfig.cmake.in "$lib/cmake/UbDiag/UbDiagConfig.cmake" "$3"
fill sdk/cmake/UbDiagConfigVersion.cmake.in "$lib/cmake/UbDiag/UbDiagConfigVersion.cmake" "$3"
fill sdk/cmake/ubdiag.pc.in "$lib/pkgconfig/ubdiag.pc" "$3"

if [ "$prefix" = /usr ]; then conf=$1/etc/ubdiag/ubdiag.conf; else conf=$root/etc/ubdiag/ubdiag.conf; fi
[ -e "$conf" ] || install -D -m 644 sdk/config/ubdiag.conf "$conf"
echo "installed ubdiag $version in $root"
