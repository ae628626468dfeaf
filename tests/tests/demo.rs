//! A test binary of its own, so that it runs alone: beside other tests, waiting for a core would be a larger fault than
//! the planted one.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, Signal, kill_process};
use ubdiag_tests::browser::Browser;
use ubdiag_tests::demo::Demo;
use ubdiag_tests::{Cluster, Host, Process, columns, wait_for, wait_until};

/// A browser beside a demo would be such a fault too.
fn alone() -> MutexGuard<'static, ()> {
    static ALONE: Mutex<()> = Mutex::new(());
    ALONE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A copy of the binary alone, so that its processes and files can be told from those of other tests.
fn demo(host: &Host, words: &str) -> Process {
    host.shell("mkdir -p tmp; test -e alone || cp $UBDIAG alone").success();
    Process::spawn(host.command("./alone").args(words.split(' ')).env("TMPDIR", host.path("tmp")))
}

fn processes(host: &Host) -> Vec<std::path::PathBuf> {
    let all = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    all.filter(|process| process.join("exe").read_link().is_ok_and(|exe| exe == host.path("alone"))).collect()
}

/// The prefix of the demo's regions, once its store is running.
fn regions(host: &Host) -> String {
    wait_for(12, || processes(host).len().min(12));
    let environments =
        processes(host).into_iter().flat_map(|process| std::fs::read(process.join("environ")).unwrap_or_default());
    let text = String::from_utf8_lossy(&Vec::from_iter(environments)).into_owned();
    text[text.find("ubdiag_demo_").unwrap()..][..20].to_owned()
}

#[track_caller]
fn assert_nothing_is_left(host: &Host, regions: &str) {
    let in_shm = std::fs::read_dir("/dev/shm")
        .unwrap()
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(regions));
    assert_eq!(
        (processes(host).len(), std::fs::read_dir(host.path("tmp")).unwrap().count(), in_shm.count()),
        (0, 0, 0)
    );
}

#[test]
fn the_demo_finds_its_fault_and_leaves_nothing_behind() {
    let (_alone, host) = (alone(), Host::local("here"));
    let (running, regions) = (demo(&host, "demo"), regions(&host));
    // It runs for longer than the harness waits.
    ubdiag_tests::sleep_ms(30_000);
    let printed = running.finish().success();
    let first_of = |command| {
        printed.split(command).nth(1).unwrap().lines().find(|line| line.starts_with("    1 ")).unwrap_or_default()
    };
    let [blamed, related] = ["$ ubdiag cluster tail", "$ ubdiag cluster correlate"].map(first_of);
    assert!(blamed.contains("node-2") && blamed.contains("Store.Read") && related.contains("node-2"), "{printed}");
    assert!(printed.contains("Nodes: 3 of 3 reporting") && printed.contains("(network and queueing)"), "{printed}");
    assert!(printed.contains("Store.Read of kv_store on node-2 takes"), "{printed}");
    assert_nothing_is_left(&host, &regions);

    let (killed, regions) = (demo(&host, "demo --duration 1m"), self::regions(&host));
    drop(killed);
    wait_until(|| processes(&host).is_empty());
    assert_nothing_is_left(&host, &regions);
}

#[test]
fn a_kept_demo_answers_the_commands_that_it_suggests() {
    let (_alone, host) = (alone(), Host::local("here"));
    let printed = demo(&host, "demo --keep --duration 2m").finish().success();
    let (regions, after) =
        (regions(&host), |prefix| printed.lines().filter_map(move |line: &str| line.trim().strip_prefix(prefix)));
    let cluster = Cluster { host: &host, file: after("export UBDIAG_CLUSTER=").next().unwrap().into() };
    let alone = host.path("alone");
    for words in after(alone.to_str().unwrap()) {
        let limit = if words.contains("watch") || words.contains(" ui") { "--duration 1s" } else { "" };
        assert!(
            !host
                .shell(&format!("UBDIAG_CLUSTER={} ./alone {words} {limit}", cluster.file.display()))
                .success()
                .is_empty()
        );
    }
    assert_eq!(columns(&cluster.json("show --filter Store.Read"), &["nodes", "slowest_node"]), ["3 node-2"]);
    kill_process(Pid::from_raw(after("kill ").next().unwrap().parse().unwrap()).unwrap(), Signal::TERM).unwrap();
    wait_until(|| processes(&host).is_empty());
    assert_nothing_is_left(&host, &regions);
}

#[test]
fn the_page_leads_from_the_finding_to_the_planted_faults_waterfall_live_and_offline() {
    let (_alone, host, browser) = (alone(), Host::local("here"), Browser::start());
    let demo = Demo::start(&host);
    let (server, address) = demo.cluster.ui();
    let to_the_waterfall = |page: &str| {
        browser.open(page);
        assert!(browser.text(".finding").contains("Store.Read of kv_store on node-2"), "{}", browser.text("main"));
        assert!(browser.count(".heat canvas") == 1 && browser.text("#coverage").contains("3 of 3 nodes"));
        browser.click(".finding .actions a");
        browser.click(".examples a");
        let slowest = browser.text(".waterfall tr:has(i.bad)");
        assert!(slowest.contains("Store.Read") && slowest.contains("node-2"), "{}", browser.text("main"));
        let views = [
            ("point?program=kv_store&point=Store.Read", ".uplot", 3),
            ("node?node=node-2", "table:not(.u-legend)", 2),
            ("links", ".names a", 3),
            ("memory", "section", 3),
        ];
        for (view, selector, count) in views {
            browser.open(&format!("{page}#/{view}"));
            assert_eq!((browser.count(selector), browser.count(".error")), (count, 0), "{}", browser.text("main"));
            assert!(browser.text("#coverage").contains(" reporting"));
        }
    };
    wait_until(|| demo.cluster.json("why")["findings"][0]["node"] == "node-2");
    to_the_waterfall(&address);

    // A range that is chosen on a chart holds in the other views.
    browser.open(&format!("{address}#/point?program=kv_store&point=Store.Read"));
    let whole = browser.text("#coverage");
    browser.drag(".u-over", 300);
    let chosen = browser.text("#coverage");
    browser.click("nav a");
    assert!(chosen != whole && chosen == browser.text("#coverage"), "{whole} {chosen} {}", browser.text("#coverage"));

    if ubdiag_tests::has_root() {
        browser
            .open(&format!("{address}#/profile?program=kv_store&node=node-2&point=Store.Read&off_cpu=true&seconds=2"));
        browser.click("button.primary");
        assert!(browser.text(".flame").contains("sleep"), "{}", browser.text("main"));
    }
    demo.cluster.run("report -o report.html").success();
    drop((server, demo));
    to_the_waterfall(&format!("file://{}", host.path("report.html").display()));
    assert_eq!(browser.errors(), [serde_json::Value::Null; 0]);
}
