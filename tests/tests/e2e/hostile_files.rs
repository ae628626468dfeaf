//! Readers trust nothing that they find in /dev/shm.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ubdiag_tests::{Cluster, Host, columns, sum};

#[test]
fn damaged_segments_are_named_and_the_rest_is_reported() {
    let host = Host::started();
    let (cluster, _coordinator) = Cluster::found(&host);
    let agent = cluster.add_agent(&host, "");
    host.drive("healthy", &["record 0 5 7"]);
    let model = host.segments().remove(0).to_str().unwrap().to_owned();
    std::fs::write(host.path("secret"), "root's own").unwrap();
    let kinds = [
        "head -c 5000 $MODEL >$FILE",
        ": >$FILE",
        "head -c 100000 /dev/urandom >$FILE",
        "(head -c 4096 $MODEL; head -c 100000 /dev/urandom) >$FILE",
        "ln -s $PWD/secret $FILE",
        "mkfifo $FILE",
        "head -c 8 $MODEL >$FILE; truncate -s 100G $FILE",
    ];
    let paths: Vec<_> = (0..kinds.len()).map(|number| format!("{}{number:016x}", &model[..model.len() - 16])).collect();
    for (kind, path) in kinds.iter().zip(&paths) {
        host.shell(&format!("MODEL={model} FILE={path}; {kind}")).success();
    }
    for view in ["", "--detail", "--perflog"] {
        let outcome = host.ubdiag(&format!("show {view}"));
        assert!(outcome.code == Some(0) && paths.iter().all(|path| outcome.stderr.contains(path)), "{outcome:?}");
    }
    assert_eq!(columns(&host.show(""), &["program", "good"]), ["healthy 7"]);
    host.ubdiag("show --strict-snapshot").fails_with("not whole");
    assert!(cluster.expect_ticks(7)["coverage"]["partial_ns"]["here"].is_u64());
    paths.iter().for_each(|path| agent.wait_for_log(path));
    assert_eq!(cluster.json("node here")["notes"].as_array().unwrap().len(), paths.len());
    host.shell("$UBDIAG clear; $UBDIAG restart; $UBDIAG stop").success();
    assert_eq!(std::fs::read_to_string(host.path("secret")).unwrap(), "root's own");
}

#[test]
fn a_segment_that_changes_under_the_readers_stops_none_of_them() {
    let host = Host::started();
    let (cluster, _coordinator) = Cluster::found(&host);
    let mut agent = cluster.add_agent(&host, "");
    host.drive("victim", &["many 2000 3"]);
    let path = host.segments().remove(0);
    let (whole, file) = (std::fs::read(&path).unwrap(), std::fs::File::options().write(true).open(&path).unwrap());
    host.drive("healthy", &["record 0 5 7"]);
    let is_done = AtomicBool::new(false);
    let healthy_rows = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            while !is_done.load(Relaxed) {
                let at = random.u64(..whole.len() as u64);
                match random.u8(..3) {
                    0 => file.set_len(at).unwrap(),
                    1 => file.write_all_at(&Vec::from_iter((0..3000).map(|_| random.u8(..))), at).unwrap(),
                    _ => file.write_all_at(&whole, 0).unwrap(),
                }
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
        });
        let outcomes = Vec::from_iter(
            (0..150).map(|round| host.ubdiag(["show --program healthy", "show -d --program healthy"][round % 2])),
        );
        is_done.store(true, Relaxed);
        outcomes.into_iter().filter(|outcome| outcome.code == Some(0) && outcome.stdout.contains("healthy")).count()
    });
    assert_eq!(healthy_rows, 150);
    ubdiag_tests::wait_for(7, || sum(&cluster.json("show --program healthy"), "ticks"));
    assert!(agent.is_running());
}

#[test]
fn something_else_in_the_place_of_the_control_page_is_removed_only_on_request() {
    let host = Host::local("here");
    std::fs::write(host.path("secret"), "kept").unwrap();
    std::os::unix::fs::symlink(host.path("secret"), host.shm().join(&host.region)).unwrap();
    host.drive("app", &["record 0 5"]);
    for command in ["start", "stop", "restart"] {
        host.ubdiag(command).fails_with("--force-remove");
    }
    host.ubdiag("restart --force-remove").success();
    host.ubdiag("status").success();
    assert_eq!(std::fs::read_to_string(host.path("secret")).unwrap(), "kept");
}
