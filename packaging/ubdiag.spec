# scripts/package.sh lays out the files, and defines release_version, least_glibc and staged.
%global __os_install_post %{nil}
%global _build_id_links none
%global debug_package %{nil}

Name: ubdiag
Version: %{release_version}
Release: 1
Summary: Cluster-wide performance diagnosis
License: MIT OR Apache-2.0
AutoReqProv: no
Provides: libubdiag.so.3()(64bit)
Requires: glibc >= %{least_glibc}
Requires(post): /usr/sbin/useradd

%description
The ubdiag command, its agent and coordinator, and the library that instrumented programs load.

%package devel
Summary: Headers and CMake package of ubdiag
AutoReqProv: no
Requires: ubdiag = %{version}-%{release}

%description devel
What C and C++ programs need to build with ubdiag.

%package static
Summary: Static library of ubdiag
AutoReqProv: no
Requires: ubdiag-devel = %{version}-%{release}

%description static
libubdiag.a, for UbDiag::ubdiag_static.

%install
cp -a %{staged}/. %{buildroot}

%post -f %{_sourcedir}/after-install.sh

%preun -f %{_sourcedir}/before-removal.sh

%postun -p /sbin/ldconfig

%files
%dir /etc/ubdiag
%config(noreplace) /etc/ubdiag/*
/usr/bin/ubdiag
/usr/lib64/libubdiag.so.3
/usr/lib64/libubdiag_heap.so
/usr/lib/systemd/system/*.service
/usr/share/man/man1/*
/usr/share/bash-completion/completions/ubdiag
/usr/share/zsh/site-functions/_ubdiag
/usr/share/fish/vendor_completions.d/ubdiag.fish
/usr/share/doc/ubdiag

%files devel
/usr/include/ubdiag
/usr/lib64/libubdiag.so
/usr/lib64/cmake/UbDiag
/usr/lib64/pkgconfig/ubdiag.pc

%files static
/usr/lib64/libubdiag.a
