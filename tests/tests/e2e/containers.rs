//! The host's agent and programs in containers: each has its own mounts, pids and `/dev/shm`.

use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Process, busy, list, needs_root, number, points, wait_for, wait_until};

/// The program is pid 1 there, at `/opt/service`.
fn contain(host: &Host, program: &str, unshare: &str) -> Process {
    let script =
        r#"mount -t tmpfs shm /dev/shm && mount -t tmpfs opt /opt && cp "$0" /opt/service && exec /opt/service"#;
    let mut command = host.command(unshare.split(' ').next().unwrap());
    command.args(unshare.split(' ').skip(1)).args([
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
    ]);
    Process::spawn(command.args([script, program]).env("LD_LIBRARY_PATH", "/mnt/lib").env("DRIVER_NAME", "driven"))
}

fn wait_until_recording(driver: &mut Process) {
    wait_until(|| driver.ask("init").starts_with('1'));
}

fn ticks(cluster: &Cluster, program: &str) -> u64 {
    points(&cluster.json(&format!("show --program {program}"))).iter().map(|row| number(&row["ticks"])).sum()
}

#[test]
fn two_containers_with_pid_1_and_one_path_are_told_apart_and_outlast_the_agent() {
    needs_root!();
    let host = Host::isolated("node", 0);
    let (cluster, _coordinator) = Cluster::found(&host);
    let agent = cluster.add_agent(&host, "");
    let (mut driver, mut busy) =
        (contain(&host, &host.driver_path(), "unshare"), contain(&host, &busy::path(&host), "unshare"));
    assert_eq!(driver.ask("pid"), "1");
    busy.ask("loop 1");
    wait_until_recording(&mut driver);
    driver.ask("threads 4 250");
    wait_for(1000, || ticks(&cluster, "driven"));
    wait_until(|| ticks(&cluster, "service") > 0 && list(&cluster.json("node node"), "watched").len() == 2);
    let node = cluster.json("node node");
    let pids = ["driven", "service"].map(|program| {
        number(&list(&node, "processes").iter().find(|process| process["program"] == program).unwrap()["pid"])
    });
    assert!(pids[0] > 1 && pids[1] > 1 && pids[0] != pids[1], "{node}");

    let profile = run(&mut cluster
        .command(&format!("profile --node node --pid {} --point Busy.Inner -F 999 --duration 2s --json", pids[1])))
    .json();
    assert!(busy::share(&profile, "Ten") > 95.0, "{profile}");

    agent.terminate().success();
    driver.ask("threads 1 500");
    let _agent = host.agent("");
    wait_for(1500, || ticks(&cluster, "driven"));
    driver.ask("threads 1 7");
    driver.finish().success();
    wait_for(1507, || ticks(&cluster, "driven"));
}

#[test]
fn a_rootless_container_is_measured() {
    needs_root!();
    let host = Host::isolated("node", 0);
    let (cluster, _coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    let mut driver =
        contain(&host, &host.driver_path(), "setpriv --reuid=1000 --regid=1000 --clear-groups unshare --map-root-user");
    wait_until_recording(&mut driver);
    driver.ask("threads 2 50");
    wait_for(100, || ticks(&cluster, "driven"));
}

#[test]
fn a_link_in_a_container_leads_nowhere_on_the_host() {
    needs_root!();
    let host = Host::isolated("node", 0);
    let (cluster, _coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    host.shell("mount -t tmpfs srv /srv").success();
    let script = r#"mount -t tmpfs inner /srv && mount -t tmpfs dev /dev && ln -s /srv /dev/shm && exec "$0""#;
    let mut driver = Process::spawn(
        host.command("unshare").args(["--mount", "sh", "-c", script, &host.driver_path()]).env("DRIVER_NAME", "driven"),
    );
    wait_until_recording(&mut driver);
    driver.ask("threads 1 5");
    wait_for(5, || ticks(&cluster, "driven"));
    assert_eq!(host.shell("ls -A /srv").success(), "");
}
