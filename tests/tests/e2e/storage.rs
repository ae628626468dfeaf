//! Disks that fill up, files that are damaged, and spools that overrun.

use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, needs_root, number, sleep_ms, sum, wait_until};

use crate::coordinators::{expect_totals, unload};

#[test]
fn full_disks_are_reported_and_lose_nothing() {
    needs_root!();
    let host = Host::isolated("n1", 0);
    host.shell("mkdir -p agent coordinator/history; mount -t tmpfs -o size=4m disk agent; mount -t tmpfs -o size=8m disk coordinator/history").success();
    let (cluster, coordinator) = Cluster::found(&host);
    let (agent, mut driver) = (cluster.add_agent(&host, ""), host.driver("app"));
    driver.ask("load 100");
    wait_until(|| sum(&cluster.json("show"), "ticks") > 0);
    host.shell("! cat /dev/zero >agent/filler; ! cat /dev/zero >coordinator/history/filler").success();
    agent.wait_for_log("No space left");
    coordinator.wait_for_log("No space left");
    assert!(
        cluster.run("status").success().contains("No space left")
            && cluster.run("show").success().contains("No space left")
    );
    let totals = unload(&mut driver);
    expect_totals(&cluster, totals);

    host.shell("rm agent/filler coordinator/history/filler").success();
    wait_until(|| !cluster.run("status").success().contains("No space left"));
    drop(agent);
    let _agent = host.agent("");
    expect_totals(&cluster, totals);
    // What was only in memory is on disk once it has been rolled up.
    sleep_ms(14_000);
    drop(coordinator);
    let _coordinator = host.coordinator("");
    expect_totals(&cluster, totals);
}

#[test]
fn a_full_disk_under_control_state_refuses_changes_and_keeps_answering() {
    needs_root!();
    let host = Host::isolated("n1", 0);
    host.shell("mkdir coordinator; mount -t tmpfs -o size=16m disk coordinator").success();
    let coordinator = host.coordinator("");
    host.shell("cp coordinator/admin.toml .").success();
    let cluster = Cluster { host: &host, file: host.path("admin.toml") };
    let _agent = cluster.add_agent(&host, "");
    host.drive("app", &["record 0 5 10"]);
    host.shell("! cat /dev/zero >coordinator/filler").success();
    let failure = (0..2000).map(|_| cluster.run("token --role agent")).find(|outcome| outcome.code != Some(0));
    failure.expect("the database has to grow at last").fails_with("No space left");
    cluster.expect_ticks(10);
    drop(coordinator);
    host.shell("rm coordinator/filler").success();
    let _coordinator = host.coordinator("");
    cluster.token("agent");
    cluster.expect_ticks(10);
}

#[test]
fn damaged_history_is_set_aside_and_refilled_from_the_spool() {
    let host = Host::local("n1");
    let (cluster, coordinator) = Cluster::found(&host);
    let (_agent, mut driver) = (cluster.add_agent(&host, ""), host.driver("app"));
    driver.ask("load 100");
    wait_until(|| sum(&cluster.json("show"), "ticks") > 48_000);
    let totals = unload(&mut driver);
    expect_totals(&cluster, totals);
    coordinator.terminate().success();
    // One file loses its end, which is found at the start. All others get noise that only a query finds.
    let damage = "cd coordinator/history; files=($(find . -size +10k)); truncate -s 999 ${files[0]}; \
                  for file in ${files[@]:1}; do dd if=/dev/urandom of=$file bs=1 seek=100 count=2000 conv=notrunc; done";
    host.shell(damage).success();
    let coordinator = host.coordinator("");
    assert!(expect_totals(&cluster, totals)["coverage"]["notes"][0].as_str().unwrap().contains("the file is damaged"));
    coordinator.terminate().success();

    for (file, cause) in [
        ("control.redb", "control.redb"),
        ("authority.key", "authority.key: the file is damaged"),
        ("identity.toml", "identity.toml"),
    ] {
        host.shell(&format!(
            "cp coordinator/{file} saved; dd if=/dev/urandom of=coordinator/{file} bs=64 count=1 conv=notrunc"
        ))
        .success();
        run(&mut host.coordinator_command("")).fails_with(cause);
        host.shell(&format!("cp saved coordinator/{file}")).success();
    }
    host.shell("cp coordinator/control.redb saved; truncate -s 0 coordinator/control.redb").success();
    run(&mut host.coordinator_command("")).fails_with("control.redb is missing or empty");
    host.shell("cp saved coordinator/control.redb").success();
    host.shell(
        "file=$(ls coordinator/history/*.blocks | head -1); printf '\\x09\\x00\\xf6' | dd of=$file bs=1 seek=8 conv=notrunc",
    )
    .success();
    run(&mut host.coordinator_command("")).fails_with("the file has format 9");
}

#[test]
fn a_damaged_spool_repeats_no_call() {
    let host = Host::local("n1");
    let (cluster, _coordinator) = Cluster::found(&host);
    let (mut agent, mut driver) = (cluster.add_agent(&host, ""), host.driver("app"));
    for (round, file) in [(1, "$(ls agent/spool/*.batches | tail -1)"), (2, "agent/spool/checkpoint")] {
        sleep_ms(1100);
        driver.ask("record 0 5 10");
        cluster.expect_ticks(10 * round);
        drop(agent);
        host.shell(&format!("printf noise | dd of={file} bs=1 seek=14 conv=notrunc")).success();
        agent = host.agent("");
        assert!(agent.log().contains("damaged"), "{}", agent.log());
    }
    driver.ask("record 0 5");
    cluster.expect_ticks(21);
}

#[test]
fn an_overrun_spool_shows_as_a_counted_gap() {
    let host = Host::local("n1");
    let (cluster, coordinator) = Cluster::found(&host);
    let (_agent, mut driver) = (cluster.add_agent(&host, "--spool-bytes 64KiB"), host.driver("app"));
    sleep_ms(3000);
    coordinator.terminate().success();
    driver.ask("load 1000");
    sleep_ms(9000);
    let (calls, _) = unload(&mut driver);
    assert!(
        host.shell("du -sb agent/spool --exclude checkpoint")
            .success()
            .split('\t')
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
            < 100 << 10
    );
    let _coordinator = host.coordinator("");
    wait_until(|| {
        cluster.json("show")["coverage"]["missing"] == serde_json::json!([]) && sum(&cluster.json("show"), "ticks") > 0
    });
    let report = cluster.json("show");
    assert!(
        sum(&report, "ticks") < calls && number(&report["coverage"]["gap_ns"]["n1"]) >= 2_000_000_000,
        "{}",
        report["coverage"]
    );
    assert!(cluster.run("show").success().contains("Gaps, with no data: n1 ("));
}
