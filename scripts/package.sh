#!/usr/bin/env bash
# Packs a finished build as .deb, .rpm and a tarball, and indexes OUT for apt and yum.
# Usage: package.sh BUILT ARCH OUT. BUILT has release/, sdk/ and preload/.
# UBDIAG is a ubdiag that runs here, to write the man pages. PACKAGE_VERSION replaces the version.
set -euo pipefail
umask 022
built=$(realpath "$1") arch=$2 out=$(realpath -m "$3")
cd "$(dirname "$0")/.."
version=${PACKAGE_VERSION:-$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)}
case $arch in
x86_64) deb_arch=amd64 ;;
aarch64) deb_arch=arm64 ;;
*) echo "ARCH is x86_64 or aarch64, not $arch" >&2 && exit 1 ;;
esac
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"
glibc=$(readelf -VW "$built"/{release/ubdiag,sdk/libubdiag_capi.so,preload/libubdiag_heap.so} |
    sed -n 's/.*Name: GLIBC_\([0-9.]*\) *Flags: none.*/\1/p' | sort -V | tail -1)
"${UBDIAG:-$built/release/ubdiag}" manual "$work/manual"
gzip -9n "$work"/manual/man1/*

# Usage: lay_out ROOT LIBDIR ZSH_DIR
lay_out() {
    CARGO_TARGET_DIR=$built scripts/install.sh "$1" /usr "$2" >/dev/null
    install -D -m 644 -t "$1/etc/ubdiag" packaging/*.toml
    install -D -m 644 -t "$1/usr/lib/systemd/system" packaging/*.service
    install -D -m 644 -t "$1/usr/share/man/man1" "$work"/manual/man1/*
    install -D -m 644 "$work/manual/ubdiag.bash" "$1/usr/share/bash-completion/completions/ubdiag"
    install -D -m 644 -t "$1/usr/share/zsh/$3" "$work/manual/_ubdiag"
    install -D -m 644 -t "$1/usr/share/fish/vendor_completions.d" "$work/manual/ubdiag.fish"
    install -D -m 644 -t "$1/usr/share/doc/ubdiag" README.md CHANGELOG.md LICENSE-*
    install -D -m 644 -t "$1/usr/share/doc/ubdiag/docs" docs/*.md docs/*.png
    install -D -m 644 -t "$1/usr/share/doc/ubdiag/packaging" packaging/prometheus-rules.yml
}

lay_out "$work/rpm" lib64 site-functions
tar -czf "$out/ubdiag-$version-$arch.tar.gz" --owner=0 --group=0 -C "$work/rpm" etc usr
rpmbuild --quiet -bb --target "$arch" -D "_topdir $work/rpmbuild" -D "_sourcedir $PWD/packaging" -D "_rpmdir $out" \
    -D '_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm' -D '_binary_payload w6.gzdio' \
    -D "release_version $version" -D "least_glibc $glibc" -D "staged $work/rpm" packaging/ubdiag.spec >/dev/null

# Usage: make_deb NAME DEPENDS SUMMARY PATH... The paths are moved out of the main package.
make_deb() {
    local root=$work/$1 path
    for path in "${@:4}"; do
        mkdir -p "$(dirname "$root/$path")"
        mv "$work/ubdiag/$path" "$root/$path"
    done
    mkdir -p "$root/DEBIAN"
    printf '%s\n' "Package: $1" "Version: $version-1" "Architecture: $deb_arch" "Maintainer: The ubdiag project" \
        "Installed-Size: $(du -sk "$root" | cut -f1)" "Depends: $2" "Section: devel" "Priority: optional" \
        "Description: $3" >"$root/DEBIAN/control"
    dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$out" >/dev/null
}

lib=usr/lib/$arch-linux-gnu
lay_out "$work/ubdiag" "${lib#usr/}" vendor-completions
make_deb ubdiag-static "ubdiag-devel (= $version-1)" "Static library of ubdiag" "$lib/libubdiag.a"
make_deb ubdiag-devel "ubdiag (= $version-1)" "Headers and CMake package of ubdiag" \
    usr/include "$lib"/{libubdiag.so,cmake,pkgconfig}
install -D packaging/after-install.sh "$work/ubdiag/DEBIAN/postinst"
install packaging/before-removal.sh "$work/ubdiag/DEBIAN/prerm"
find "$work/ubdiag/etc" -type f -printf '/etc/%P\n' >"$work/ubdiag/DEBIAN/conffiles"
make_deb ubdiag "libc6 (>= $glibc), passwd" "Cluster-wide performance diagnosis"

createrepo_c --quiet "$out"
(cd "$out" && dpkg-scanpackages --multiversion . 2>/dev/null >Packages)
echo "packed ubdiag $version for $arch and glibc $glibc in $out"
