//! What scripts written for UbDiag see: messages, exit codes, tables and files.

use std::path::PathBuf;

use ubdiag_tests::process::run;
use ubdiag_tests::{Host, Process, columns, points, sum, wait_until};

fn with_data() -> Host {
    let host = Host::started();
    host.drive("app", &["pin 0", "each 0 100 300", "record 0 200 1 -1", "record 9 123400000000000", "sequence 17 A 3"]);
    host
}

fn files(directory: PathBuf) -> Vec<PathBuf> {
    let mut files =
        Vec::from_iter(std::fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()));
    files.sort();
    files
}

#[test]
fn the_life_cycle_has_the_known_messages_and_exit_codes() {
    let host = Host::local("here");
    let (name, page) = (format!("(SHM: /{})\n", host.region), host.shm().join(&host.region));
    let status = host.ubdiag("status");
    assert_eq!((status.code, &*status.stdout), (Some(1), "ubdiag is not running\n"));
    for command in ["stop", "clear"] {
        host.ubdiag(command).fails_with("ubdiag is not running");
    }
    for command in ["show", "watch"] {
        host.ubdiag(command).fails_with("ubdiag is not running. Please run 'ubdiag start' first.");
    }
    assert_eq!(host.ubdiag("history").success(), "No dump history available\n");
    assert_eq!(host.ubdiag("start").success(), format!("ubdiag started {name}"));
    assert!(page.is_file());
    host.ubdiag("start").fails_with("ubdiag is already running");
    assert_eq!(host.ubdiag("status").success(), format!("ubdiag is running {name}"));
    assert_eq!(host.ubdiag("clear").success(), "ubdiag: performance data cleared\n");
    assert_eq!(host.ubdiag("restart").success(), format!("ubdiag restarted {name}"));
    assert_eq!(host.ubdiag("stop").success(), "ubdiag stopped\n");
    assert!(!page.exists());
    assert_eq!(host.ubdiag("restart").success(), format!("ubdiag restarted {name}"));
}

#[test]
fn the_grammar_is_ubdiags() {
    let host = with_data();
    for words in ["", "-h", "--help", "show --help", "cluster show -h"] {
        let help = host.ubdiag(words);
        assert!(help.code == Some(0) && help.stdout.is_empty() && help.stderr.contains("Usage: "), "{help:?}");
    }
    let version = host.ubdiag("--version").success();
    assert!(version.starts_with(&format!("ubdiag version {}\nbuild: ", ubdiag_protocol::RELEASE)), "{version}");
    let expected = host.ubdiag("show -s ticks --filter show,*").success();
    assert_eq!(host.ubdiag("--filter show,* -s ticks show").success(), expected);
    let implied = host.ubdiag("-s ticks");
    assert!(implied.stdout == expected && implied.stderr.contains("no command"));
    for (words, message) in [
        ("bogus", "Unknown argument: bogus"),
        ("show --bogus", "Unknown argument: --bogus"),
        ("show stop", "Multiple commands specified"),
        ("start --detail", "Option not applicable to 'start' command"),
        ("show --interval 5", "Option not applicable to 'show' command"),
        ("watch --interval 0", "Invalid value for --interval: 0"),
        ("watch --interval -5", "Invalid value for --interval: -5"),
        ("show -c 3-1", "Invalid value for --core: 3-1"),
        ("show --level 9", "Invalid value for --level: 9"),
        ("show --sort speed", "Invalid value for --sort: speed"),
        ("show --sort", "Invalid value for --sort"),
        ("show --config x", "--config is not supported"),
        ("--shm x show", "--shm is not supported"),
        ("start --shm-path /tmp/x", "Invalid value for --shm-path"),
        ("cluster show --last 5", "Invalid value for --last: 5"),
        ("cluster token", "--role"),
    ] {
        let outcome = host.ubdiag(words);
        assert!(outcome.stderr.contains("Usage: "), "{outcome:?}");
        outcome.fails_with(message);
    }
}

#[test]
fn tables_have_ubdiags_layout() {
    let host = with_data();
    let expected = " #     Program   Module    Point     Lvl  Ticks     Good      Bad       Not       Total(ns)       Avg(ns)       Min(ns)       Max(ns)       P99(ns)       P999(ns)      P9999(ns)
 ----  --------  --------  --------  ---  --------  --------  --------  --------  --------------  ------------  ------------  ------------  ------------  ------------  ------------
    1  app       Module0   Point0      1         3         2         1         0             600           200           100           300           300           300           300
    2  app       Module1   Point9      1         1         1         0         0        1.23e+14      1.23e+14      1.23e+14      1.23e+14      1.23e+14      1.23e+14      1.23e+14
    3  app       Module2   Point17     3         1         0         0         1               0           N/A           N/A           N/A           N/A           N/A           N/A

";
    assert_eq!(host.ubdiag("show").success(), expected);
    let header =
        |words| Vec::from_iter(host.ubdiag(words).success().lines().next().unwrap().split_whitespace()).join(" ");
    let counts = "Lvl Ticks Good Bad Not Total(ns) Avg(ns) Min(ns) Max(ns)";
    assert_eq!(header("show --detail"), format!("# Core Program Name {counts} P99(ns) P999(ns) P9999(ns)"));
    assert_eq!(header("show --core 0-4000"), format!("# Core Program Name {counts}"));
    assert_eq!(header("history"), "# Timestamp(ns) Module.Point Lvl DeltaTicks Avg(ns) P99(ns) P999(ns) P9999(ns)");
    host.ubdiag("restart --perflog").success();
    assert_eq!(host.ubdiag("show").success().lines().count(), 3, "with no data only the header prints");
    host.drive("app", &["record 0 77"]);
    let log = host.ubdiag("show --perflog").success();
    assert_eq!(
        log.lines().next().unwrap(),
        " Datetime                            PID     TID       CPU    Level  Program         Module.Point                  Cost(ns)"
    );
    let line = log.lines().nth(2).unwrap();
    assert!(
        line[1..30].parse::<jiff::civil::DateTime>().is_ok()
            && line.ends_with("1  app             Module0.Point0                        77"),
        "{line}"
    );
}

#[test]
fn filters_levels_and_sorts_work_in_every_view() {
    let host = with_data();
    for view in ["", "--detail", "--core 0-4000"] {
        let order = |words: &str| columns(&host.show(&format!("{view} {words}")), &["point"]).join(" ");
        assert_eq!(order("--sort max"), "Point9 Point0 Point17");
        assert_eq!(order("--sort p99:asc"), "Point0 Point9 Point17");
        assert_eq!(order("--sort lvl:desc,ticks:asc"), "Point17 Point9 Point0");
        assert_eq!(order("--filter Module?.Point9,*17"), "Point9 Point17");
        assert_eq!(
            (order("--level 2"), order("-l =3"), order("--program other")),
            ("Point0 Point9".into(), "Point17".into(), String::new())
        );
    }
}

#[test]
fn csv_has_exactly_the_tables_cells() {
    let host = with_data();
    let table = host.ubdiag("show --csv").success();
    let [file] = &files(host.path("results"))[..] else { panic!("one file a report") };
    let (name, text) = (file.file_name().unwrap().to_str().unwrap(), std::fs::read_to_string(file).unwrap());
    assert!(jiff::civil::DateTime::strptime("ubdiag_perfpoint_summary_%Y%m%d_%H%M%S.csv", name).is_ok(), "{name}");
    let words = |text: &str| {
        Vec::from_iter(text.split([',', ' ', '\n']).filter(|word| !word.trim_matches('-').is_empty()).map(String::from))
    };
    assert_eq!(words(&text), words(&table));
    assert!(text.ends_with(",         N/A\n") && !text.contains('\r'));
    for (words, prefix) in [
        ("show -d", "perfpoint_detail"),
        ("show -c 0", "rawtable"),
        ("history", "history"),
        ("history -i 0", "history_detail"),
    ] {
        host.ubdiag(&format!("{words} --csv deep/{prefix}")).success();
        assert!(
            files(host.path(&format!("deep/{prefix}")))[0].to_str().unwrap().contains(&format!("/ubdiag_{prefix}_2"))
        );
    }
    host.shell("$UBDIAG show --csv again; $UBDIAG show --csv again; $UBDIAG show --csv again").success();
    assert_eq!(files(host.path("again")).len(), 3, "no file is overwritten");
    let unwritable = host.ubdiag("show --csv ubdiag.conf");
    assert!(unwritable.code == Some(0) && unwritable.stdout == table && unwritable.stderr.contains("warning"));
}

#[test]
fn watch_keeps_one_file_which_is_whole_after_sigterm() {
    let host = with_data();
    let watch = Process::spawn(&mut host.ubdiag_command("watch --interval 50 --csv out"));
    let text =
        || files(host.path("out")).first().map(|file| std::fs::read_to_string(file).unwrap()).unwrap_or_default();
    wait_until(|| text().matches("#,Program").count() >= 3);
    watch.terminate().success();
    assert_eq!((files(host.path("out")).len(), text().lines().count()), (1, 4 * text().matches("#,Program").count()));
    assert!(host.ubdiag("watch --json --duration 10ms").success().starts_with("{\"points\""));
}

#[test]
fn history_has_the_changes_between_shows() {
    let host = Host::started();
    let mut driver = host.driver("app");
    for (calls, view) in [("record 0 100 5", "--filter nothing"), ("record 0 400 2", "--detail"), ("record 1 7", "")] {
        driver.ask(calls);
        host.show(view);
    }
    host.ubdiag("clear").success();
    driver.ask("record 0 50 9");
    host.show("");
    host.ubdiag("stop").success();
    let records = |words: &str| {
        let report = host.ubdiag(&format!("history --json {words}")).json();
        Vec::from_iter(
            report["records"]
                .as_array()
                .unwrap()
                .iter()
                .map(|record| columns(record, &["point", "ticks", "avg_ns", "min_ns"]).join(";")),
        )
    };
    assert_eq!(records(""), ["Point0 9 50 50", "Point1 1 7 7", "Point0 2 400 100", "Point0 5 100 100"]);
    assert_eq!((records("-n 1"), records("-i 2")), (vec!["Point0 9 50 50".into()], vec!["Point0 2 400 100".into()]));
    assert!(host.ubdiag("history -i 1 -H").success().starts_with("Dump Record - Timestamp: "));
    host.ubdiag("history -i 4").fails_with("Invalid history index: 4");
    host.shell("$UBDIAG start; $UBDIAG show --history-size 2").success();
    assert_eq!(records("").len(), 2);
    assert_eq!((host.shell("echo n | $UBDIAG clear -H").code, records("").len()), (Some(1), 2));
    let cleared = host.shell("echo y | $UBDIAG clear -H").success();
    assert_eq!(cleared, "Clear history files? [y/n] ubdiag: performance data cleared\nubdiag: history files cleared\n");
    assert_eq!(records("").len(), 0);
}

#[test]
fn the_region_comes_from_the_flag_the_variable_or_the_file_in_that_order() {
    let host = Host::local("here");
    let region = &host.region;
    std::fs::write(host.path("ubdiag.conf"), format!("[shm]\nname = /{region}_passed_over\n")).unwrap();
    host.shell(&format!(
        "mkdir config; printf '\\xef\\xbb\\xbf[SHM]\\r\\nName = /{region}_file ; x\\r\\n' >config/ubdiag.conf"
    ))
    .success();
    let started = |variable: &str, words: &str| {
        run(host.ubdiag_command(&format!("start {words}")).env("UBDIAG_SHM_PATH", variable)).success()
    };
    assert!(started("", "").contains("_file)"));
    assert!(started(&format!("/dev/shm/{region}_variable"), "").contains("_variable)"));
    assert!(started(region, &format!("--shm-path {region}_flag")).contains("_flag)"));
    assert!(started(region, &format!("--export UBDIAG_SHM_PATH=/{region}_export")).contains("_export)"));
    run(host.ubdiag_command("start").env("UBDIAG_SHM_PATH", "/tmp/x")).fails_with("Invalid value for UBDIAG_SHM_PATH");
}

#[test]
fn a_program_keeps_its_region_when_it_clears_its_environment() {
    let host = Host::started();
    let mut driver = host.driver("app");
    for command in ["record 0 5", "clear-environment", "record 0 5"] {
        driver.ask(command);
        ubdiag_tests::sleep_ms(1100);
    }
    assert_eq!(ubdiag_tests::sum(&host.show(""), "ticks"), 2);
}

#[test]
fn a_list_that_is_given_twice_has_both_parts() {
    let host = Host::started();
    ["a", "b", "c"].iter().for_each(|name| drop(host.drive(name, &["record 0 5"])));
    assert_eq!(ubdiag_tests::sum(&host.show("--program a --program b"), "ticks"), 2);
}

#[test]
fn names_stay_text_in_tables_csv_and_json() {
    let host = Host::started();
    let names = ["存储.读", "a,\"b\"", "=1+1", "@x", "\x1b[2Jx\ny", "\u{9b}\u{202e}z", "قراءة"];
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let mut driver = host.driver("-2+3");
    for name in names.map(str::as_bytes).into_iter().chain([&b"bad\xff"[..], "长".repeat(30).as_bytes()]) {
        driver.ask(&format!("named {} {}", hex(name), hex(b"P")));
    }
    let (outcome, json) = (host.ubdiag("show --csv out"), host.ubdiag("show --json").success());
    assert!(
        !(outcome.stdout.clone() + &json).contains(['\x1b', '\u{9b}', '\u{202e}'])
            && outcome.stdout.lines().count() == 12
    );
    let mut expected =
        Vec::from_iter(names.into_iter().map(String::from).chain(["bad\u{fffd}".into(), "长".repeat(21)]));
    expected.sort();
    assert_eq!(columns(&serde_json::from_str(&json).unwrap(), &["module"]), expected);
    let rows: Vec<_> =
        csv::Reader::from_path(&files(host.path("out"))[0]).unwrap().into_records().map(Result::unwrap).collect();
    let modules = Vec::from_iter(rows.iter().map(|row| &row[2]));
    assert!(
        ["a,\"b\"", "'=1+1", "'@x", "存储.读"].iter().all(|name| modules.contains(name)) && &rows[0][1] == "'-2+3",
        "{rows:?}"
    );
    assert_eq!(points(&host.show("--filter 存?.*")).len(), 1);
}

#[test]
fn a_reader_that_leaves_ends_the_report_quietly() {
    let host = Host::started();
    host.drive("app", &["many 3000"]);
    for command in ["show", "show --json", "watch --interval 1"] {
        let outcome = host.shell(&format!("$UBDIAG {command} | head -c 1"));
        assert_eq!((outcome.code, &*outcome.stderr), (Some(0), ""));
    }
    host.shell("$UBDIAG show >/dev/full").fails_with("No space left");
    assert_eq!(sum(&host.show(""), "ticks"), 3000);
}
