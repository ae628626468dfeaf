//! The SDK never harms the program that links it.

use ubdiag_tests::process::run;
use ubdiag_tests::{Host, Process, columns, needs_root, number, row, sleep_ms, stage, sum};

#[test]
fn it_allocates_nothing_keeps_no_descriptor_and_starts_no_thread_even_after_dlopen() {
    let host = Host::started();
    let mut compile = host.command("gcc");
    compile
        .args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", "guest", "-I"])
        .arg(stage::prefix().join("include"));
    run(compile.arg(stage::source("guest.c")).arg("-ldl")).success();
    let printed = run(host.command("./guest").arg(stage::prefix().join("lib/libubdiag.so"))).success();
    assert_eq!(printed, "descriptors=0 threads=0 allocations_or_errno_changes=0\n");
    assert_eq!(sum(&host.show(""), "good"), 4000);
}

#[test]
fn points_work_in_signal_handlers_that_interrupt_other_points() {
    let host = Host::started();
    let answers = host.drive("app", &["signals 20000"]);
    assert_eq!(columns(&host.show(""), &["good"]).join(" "), answers[0]);
    assert!(host.shm_bytes() < 1 << 20);
}

#[test]
fn a_fiber_may_end_on_another_thread_and_the_program_may_close_all_descriptors() {
    let host = Host::started();
    host.drive("app", &["fiber", "close-descriptors", "many 1000"]);
    let report = host.show("");
    assert_eq!((sum(&report, "good"), number(&row(&report, "Point0")["good"])), (1001, 1));
}

#[test]
fn forks_that_race_with_the_sdk_hang_neither_parent_nor_child() {
    let host = Host::started();
    host.drive("app", &["contended-forks 300"]);
    assert_eq!(columns(&host.show(""), &["point", "good"]), ["Point0 600", "Point3 300"]);
}

#[test]
fn it_takes_little_address_space_so_that_mlockall_still_works() {
    let host = Host::local("here");
    let mut driver = host.driver("app");
    driver.ask("record 0 5");
    let before = driver.memory("VmSize");
    host.ubdiag("start").success();
    sleep_ms(1050);
    driver.ask("record 0 5");
    assert!(host.segments().len() == 1 && driver.memory("VmSize") - before < 1 << 20);
}

#[test]
fn a_thousand_killed_writers_pile_nothing_up_and_harm_no_other() {
    let host = Host::started();
    host.drive("app", &["massacre 1000"]);
    let report = host.show("");
    assert_eq!((&row(&report, "Point0")["good"], &report["notes"]), (&1000.into(), &serde_json::json!([])));
    assert!(host.segments().len() <= 6 && host.shm_bytes() < 8 << 20, "{:?}", host.shm_files());
    host.ubdiag("stop").success();
    assert_eq!(host.segments().len(), 0);
}

#[test]
fn restarts_continue_the_counters_of_their_predecessors() {
    let host = Host::started();
    for run in 0..20 {
        // Each run uses its points in another order.
        host.drive("", &[&format!("record {} 100", run % 3), "record 7 100 2"]);
    }
    let report = host.show("");
    assert_eq!((sum(&report, "good"), sum(&host.show("--filter *7"), "good"), host.segments().len()), (60, 40, 5));
    assert_eq!(columns(&host.show("--program *+15 --filter *7"), &["good"]), ["32"]);
}

#[test]
fn limits_on_file_size_and_address_space_kill_nobody() {
    for (limit, lost) in [("-f 64", true), ("-f 0", false), ("-v 200000", false)] {
        let host = Host::started();
        let printed = host.shell(&format!("ulimit {limit}; echo many 1000 | {} | cat", host.driver_path())).success();
        let report = host.show("");
        assert_eq!((&*printed, report["notes"].to_string().contains("could not record")), ("ok\n", lost), "{limit}");
        assert_eq!(sum(&report, "good") == 1000, limit.starts_with("-v"));
    }
}

#[test]
fn damage_to_its_own_segment_or_the_control_page_does_not_fault_it() {
    let host = Host::started();
    let mut driver = host.driver("app");
    for seed in 0..20 {
        driver.ask("many 200 3");
        for segment in host.segments() {
            let mut noise = vec![0; segment.metadata().unwrap().len() as usize];
            let mut random = fastrand::Rng::with_seed(seed);
            // Small numbers, which look like unit numbers.
            noise.chunks_mut(4).for_each(|word| word.copy_from_slice(&(random.u32(..) >> (seed + 12)).to_ne_bytes()));
            std::os::unix::fs::FileExt::write_all_at(
                &std::fs::File::options().write(true).open(segment).unwrap(),
                &noise,
                0,
            )
            .unwrap();
        }
        driver.ask("threads 3 100");
        host.ubdiag("restart").success();
    }
    std::fs::write(host.shm().join(&host.region), "").unwrap();
    sleep_ms(1050);
    driver.ask("threads 3 100");
    driver.finish().success();
}

#[test]
fn a_full_or_read_only_dev_shm_is_survived_and_recording_resumes() {
    needs_root!();
    let host = Host::isolated("small", 0);
    host.shell("mount -o remount,size=2m /dev/shm; $UBDIAG start").success();
    let mut running = host.driver("running");
    running.ask("record 0 5");
    host.shell("! cat /dev/zero >/dev/shm/filler").success();
    let mut late = host.driver("late");
    for driver in [&mut running, &mut late] {
        driver.ask("many 1000");
        driver.ask("record 0 5");
    }
    let (report, notes) = (host.show(""), host.show("")["notes"].to_string());
    let lost = 1002 - sum(&report, "good");
    assert!(
        lost > 900 && notes.contains("/dev/shm is full") && notes.contains(&format!("could not record {lost} calls")),
        "{notes}"
    );
    running.ask("threads 20 1000");

    host.shell("rm /dev/shm/filler; $UBDIAG clear").success();
    sleep_ms(1050);
    for driver in [&mut running, &mut late] {
        driver.ask("many 300");
    }
    assert_eq!(sum(&host.show(""), "good"), 600);

    running.finish().success();
    late.finish().success();
    host.shell("$UBDIAG clear; mount -o remount,ro /dev/shm").success();
    let mut driver: Process = host.driver("app");
    driver.ask("record 0 5");
    host.shell("mount -o remount,rw /dev/shm").success();
    sleep_ms(1050);
    driver.ask("record 0 5 3");
    assert_eq!(sum(&host.show(""), "good"), 3);
}
