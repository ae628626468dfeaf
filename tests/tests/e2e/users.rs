//! Several users on one host.

use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Outcome, Process, columns, needs_root, sum};

const SERVICE: u32 = 61_001;
const OPERATOR: u32 = 61_002;

fn ubdiag(host: &Host, uid: u32, words: &str) -> Outcome {
    run(host.command_as(uid, &host.installed("ubdiag")).args(words.split(' ')))
}

fn driver(host: &Host, uid: u32, name: &str) -> Process {
    Process::spawn(host.command_as(uid, &host.driver_path()).env("DRIVER_NAME", name))
}

#[test]
fn local_views_take_nothing_from_each_other_or_from_the_cluster() {
    needs_root!();
    let host = Host::isolated("shared", 0);
    let (cluster, _coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    let (mut service, mut own) = (driver(&host, SERVICE, "service"), driver(&host, OPERATOR, "own"));
    let mut calls = 0;
    let mut work = || {
        [&mut service, &mut own].into_iter().for_each(|driver| drop(driver.ask("record 0 5 10")));
        driver(&host, SERVICE, "brief").ask("record 0 5");
        calls += 21;
    };
    let shown = |uid| columns(&ubdiag(&host, uid, "show --json").json(), &["program", "ticks"]);
    work();
    for uid in [OPERATOR, SERVICE] {
        ubdiag(&host, uid, "show").fails_with("not running");
        assert_eq!(ubdiag(&host, uid, "start").success(), "ubdiag started (SHM: /ubdiag_shm_default)\n");
        work();
    }
    assert_eq!((shown(OPERATOR), shown(SERVICE)), (vec!["own 20".into()], vec!["brief 1".into(), "service 10".into()]));
    assert!(ubdiag(&host, OPERATOR, "show").stderr.contains(&format!("it belongs to uid {SERVICE}")));
    for command in ["clear", "restart", "stop"] {
        ubdiag(&host, OPERATOR, command).success();
        work();
    }
    assert_eq!(shown(SERVICE), ["brief 4", "service 40"]);
    ubdiag(&host, SERVICE, "stop").success();
    work();
    cluster.expect_ticks(calls);
    assert!(ubdiag(&host, OPERATOR, "history").success().contains("Module0.Point0"));
}

#[test]
fn one_user_can_neither_steer_nor_alter_anothers_recording() {
    needs_root!();
    let host = Host::isolated("shared", 0);
    ubdiag(&host, OPERATOR, "start").success();
    driver(&host, SERVICE, "service").ask("record 0 5");
    assert_eq!(host.segments().len(), 0, "an ordinary user's page is for that user's programs");

    host.ubdiag("start").success();
    let mut service = driver(&host, SERVICE, "service");
    service.ask("record 0 5 3");
    host.ubdiag("clear").success();
    service.ask("record 0 5 4");
    assert_eq!(sum(&ubdiag(&host, SERVICE, "show --json").json(), "ticks"), 4, "root's view serves everyone");
    ubdiag(&host, SERVICE, "clear").fails_with("only root");
    let attack = "cd /dev/shm; for file in *.seg.* *.0; do ! (echo >>$file || mv $file x || rm -f $file) || exit 1; done; ! cat *.seg.*";
    run(host.command_as(OPERATOR, "sh").args(["-c", attack])).success();
    ubdiag(&host, OPERATOR, "stop").success();
    assert_eq!(sum(&host.show(""), "ticks"), 4);
}

#[test]
fn root_writes_through_no_link_that_a_user_has_planted() {
    needs_root!();
    let host = Host::isolated("shared", 0);
    // It begins as a segment does, so that only the link gives it away.
    host.shell("mkdir private; printf 'ubdiagSG%0100d' 7 >private/secret; cp private/secret original").success();
    let plant = "ln -s $PWD/private history; for name in '' .0 .agent .agent.lock .seg.0.00000000.0000000000000001; \
                 do ln -s $PWD/private/secret /dev/shm/ubdiag_shm_default$name; done";
    run(host.command_as(OPERATOR, "sh").args(["-ec", plant])).success();
    let (cluster, _coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    host.ubdiag("start").success();
    host.drive("app", &["record 0 5"]);
    assert_eq!(sum(&host.show(""), "ticks"), 1);
    cluster.expect_ticks(1);
    host.shell("$UBDIAG clear; $UBDIAG stop; cmp original private/secret; test $(ls private) = secret").success();
}
