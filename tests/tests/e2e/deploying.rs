//! Packages, the daemons as systemd runs them, and `doctor`. `tests/rollout` has the playbooks.

use std::os::unix::net::UnixDatagram;

use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Process, list, needs_root, stage, wait_until};

/// It stands for the distribution, and for the UbDiag that is to be upgraded.
const SPEC: &str = "Name: ubdiag
Version: 0.5.0
Release: 1
Summary: old
License: none
%description
%package -n base
Summary: base
Provides: glibc = 99, /bin/sh, /sbin/ldconfig, /usr/sbin/useradd
%description -n base
%install
install -D /dev/null %{buildroot}/usr/lib64/libubdiag.so.0.5.0
install -D /dev/null %{buildroot}/etc/ubdiag/ubdiag.conf
%files
/usr/lib64/*
/etc/ubdiag/ubdiag.conf
%files -n base
";

#[test]
fn dnf_upgrades_ubdiag_keeps_its_settings_and_brings_a_cmake_package_that_builds_the_example() {
    needs_root!();
    let (host, source) = (Host::local("here"), stage::repository().display());
    std::fs::write(host.path("old.spec"), SPEC).unwrap();
    let script = format!(
        r#"{source}/scripts/package.sh {} $(uname -m) repo
        rpmbuild --quiet -bb -D "_topdir $PWD/old" old.spec
        dnf=(dnf -qy --installroot "$PWD/root" --releasever 1 --setopt tsflags=noscripts --nogpgcheck --repofrompath "ours,$PWD/repo")
        "${{dnf[@]}}" install old/RPMS/*/*.rpm
        echo 'history_size = 7' >root/etc/ubdiag/ubdiag.conf
        "${{dnf[@]}}" install ubdiag-devel
        grep -qx 'history_size = 7' root/etc/ubdiag/ubdiag.conf
        test ! -e root/usr/lib64/libubdiag.so.0.5.0 -a ! -e root/usr/lib64/libubdiag.a
        test -s root/usr/share/man/man1/ubdiag-cluster-show.1.gz
        bash -n root/usr/share/bash-completion/completions/ubdiag
        cmake -S {source}/examples/cpp-service -B built -D UbDiag_DIR=$PWD/root/usr/lib64/cmake/UbDiag && make -C built
        root/usr/bin/ubdiag start && echo 5 | built/checksum_service
        root/usr/bin/ubdiag show"#,
        stage::target().display()
    );
    let mut shell = stage::build_command("bash");
    let outcome =
        shell.args(["-ec", &script]).current_dir(host.path("")).env("UBDIAG_SHM_PATH", &host.region).output().unwrap();
    assert!(outcome.status.success() && String::from_utf8_lossy(&outcome.stdout).contains("Checksum"), "{outcome:?}");
}

#[test]
fn an_agent_takes_a_file_and_tells_systemd_that_it_is_ready_and_alive() {
    let host = Host::local("here");
    let (cluster, _coordinator) = Cluster::found(&host);
    let systemd = UnixDatagram::bind(host.path("notify")).unwrap();
    systemd.set_read_timeout(Some(std::time::Duration::from_secs(40))).unwrap();
    let text = format!(
        "\u{feff}data-dir = 'own'\r\nname = 'filed'\r\njoin = '{}'\r\n[label]\r\nrack = 7\r\n",
        cluster.token("agent")
    );
    std::fs::write(host.path("agent.toml"), text).unwrap();
    let _agent = Process::spawn(
        host.ubdiag_command("agent --name typed --config agent.toml").env("NOTIFY_SOCKET", host.path("notify")),
    );
    for _ in 0..2 {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..length], b"READY=1\nWATCHDOG=1\n");
    }
    wait_until(|| cluster.json("nodes")["nodes"][0]["labels"]["rack"] == "7");
    let checks = run(&mut cluster.command("doctor --node typed --json")).json();
    assert!(checks["checks"][0]["problem"].is_null(), "{checks}");
    host.ubdiag("coordinator --config agent.toml").fails_with("agent.toml: unknown key label");
    host.ubdiag("coordinator --config none.toml").fails_with("cannot use none.toml");
}

#[test]
fn doctor_tells_a_user_what_is_missing_and_its_fix_works() {
    needs_root!();
    let host = Host::isolated("here", 0);
    let fix = |uid: u32, ability: &str| {
        let report = run(host.command_as(uid, &host.installed("ubdiag")).args(["doctor", "--json"])).json();
        list(&report, "checks").iter().find(|check| check["ability"] == ability).unwrap()["problem"]["fix"]
            .as_str()
            .map(String::from)
    };
    assert!(fix(1000, "memstat by probes").unwrap().starts_with("sudo") && fix(0, "memstat by probes").is_none());
    assert!(fix(0, "PerfPoint: programs record").unwrap().starts_with("ubdiag start"));
    host.shell("$UBDIAG start; mount -o remount,size=1M /dev/shm").success();
    assert_eq!(fix(1000, "PerfPoint: programs record"), None);
    host.shell(&fix(0, "PerfPoint: room in /dev/shm").unwrap()).success();
    assert_eq!(fix(0, "PerfPoint: room in /dev/shm"), None);
}
