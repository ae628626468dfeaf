//! What `memstat` and `mempoint` print and write, as UbDiag's scripts and other tools read it.

use ubdiag_tests::heap::{self, obey, start, start_sampled};
use ubdiag_tests::{Host, Process, needs_root, stage, wait_until};

/// The cells of each line, which are two spaces or more apart.
pub fn cells(text: &str) -> Vec<Vec<&str>> {
    text.lines().map(|line| line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()).collect()
}

pub fn only_csv(host: &Host, prefix: &str) -> Vec<Vec<String>> {
    let files = std::fs::read_dir(host.path("results")).unwrap().flatten();
    let [file] = &Vec::from_iter(files.filter(|file| file.file_name().to_str().unwrap().starts_with(prefix)))[..]
    else {
        panic!()
    };
    let reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_path(file.path()).unwrap();
    reader.into_deserialize().map(Result::unwrap).collect()
}

#[test]
fn the_memstat_demo_shows_its_leak_in_ubdiags_table() {
    needs_root!();
    let host = Host::local("here");
    let mut demo = Process::spawn(
        host.command(&stage::example("memstat_demo")).args(["--mode", "leak", "--count", "200", "--wait"]),
    );
    demo.line();
    let pid = demo.pid().to_string();
    let observer = Process::attached(
        &mut host.ubdiag_command(&format!("--pid {pid} memstat --csv --interval 100 --libc-path /none")),
    );
    demo.ask("");
    wait_until(|| {
        observer.log().matches("groups=1 (from 1 raw records), sum=200 KiB, allocs=200, frees=100\n").count() >= 2
    });
    let text = observer.terminate().success();
    let header = " #     PID    TID      CallStack                                      Current    Total      Allocs      Frees       Peak       AvgSize    MaxSize    FirstSeen";
    assert_eq!(text.lines().next(), Some(header));
    let row = cells(&text).into_iter().rfind(|row| row.first() == Some(&"1")).unwrap();
    assert!(row[3].starts_with("WorkloadLeak @ memstat_demo.cpp:"));
    assert_eq!(
        [&row[1..3], &row[4..11]].concat(),
        [&pid, &pid, "200 KiB", "400 KiB", "200", "100", "202 KiB", "2.00 KiB", "2.00 KiB"]
    );
    assert!(
        text.lines().last().unwrap().starts_with("* Peak in aggregated views is the true peak")
            && text.contains("Cost to the target")
    );
    let csv = only_csv(&host, "ubdiag_memstat_");
    assert!(csv.iter().filter(|line| line[0] == "#").count() > 2 && *csv.last().unwrap() == row);
}

#[test]
fn the_mempoint_demo_shows_its_leak_its_spike_and_its_fields() {
    let host = Host::local("here");
    let mut demo = Process::spawn(host.command(&stage::example("mempoint_demo")).arg("--wait"));
    demo.line();
    let pid = demo.pid();
    let mempoint = |words: &str| host.ubdiag(&format!("mempoint --pid {pid} --duration 1ms {words}")).success();
    assert_eq!(mempoint(""), "", "nothing until an event arrives");
    demo.ask("");
    let text = mempoint("--csv");
    let lines = cells(&text);
    assert_eq!(lines[0], [format!("MemPoint Status (pid: {pid})")]);
    assert_eq!(
        lines[3][..10],
        ["1", "Transaction", "Leak", "400 KiB", "400 KiB", "100", "0", "400 KiB", "4.00 KiB", "4.00 KiB"]
    );
    assert_eq!(lines[6][1..8], ["Rpc", "Spike", "0 B", "10.0 MiB", "1", "1", "10.0 MiB"]);
    assert_eq!(
        lines[8..10],
        [vec!["Struct Memory Breakdown:"], vec!["Type", "Field", "Static Size", "Heap Size", "Note"]]
    );
    assert_eq!(
        lines[12..16],
        [
            &["ResultSet", "table", "32 B", "0 B", "SSO"][..],
            &["ResultSet", "rows", "24 B", "1.00 KiB", "heap"],
            &["ResultSet", "Padding", "7 B", "0 B"],
            &["ResultSet", "TOTAL", "64 B", "1.00 KiB", "S:5.9% H:94.1%"]
        ]
    );
    assert_eq!(*only_csv(&host, "ubdiag_mempoint_").last().unwrap(), lines[15]);
    let text = mempoint(
        "--bytes --show peak,leaked,alloc_rate --sort peak --filter Rpc.*,Transaction.L??k --top 1 --group-by raw",
    );
    assert_eq!(
        [&cells(&text)[1], &cells(&text)[3]],
        [&["#", "Category", "Key", "Peak(B)", "Leaked", "AllocRate"], &["1", "Rpc", "Spike", "10,485,760 B", "0", "?"]]
    );
}

#[test]
fn names_stay_text_and_old_objects_are_listed() {
    needs_root!();
    let host = Host::local("here");
    let mut program = start(&mut host.command(&crate::mempoint::program(&host)));
    let observer = Process::attached(
        &mut host.ubdiag_command(&format!("mempoint --pid {} --leak-age 1ms --csv --interval 3600000", program.pid())),
    );
    program.ask("hostile");
    ubdiag_tests::sleep_ms(200);
    let text = observer.terminate().success();
    let leaks = cells(text.split_once("Leak Detection:\n").unwrap().1);
    assert_eq!(
        [&leaks[0], &leaks[3]],
        [&["Category", "Key", "Objects", "Max Age (min)"], &["=cmd()", "\\u{1b}[2J", "1", leaks[3][3]]]
    );
    assert_eq!(
        only_csv(&host, "ubdiag_mempoint_")[1..3].iter().map(|row| &row[1]).collect::<Vec<_>>(),
        ["unknown", "'=cmd()"]
    );
}

#[test]
fn memstat_groups_sorts_filters_and_sums_up_as_asked() {
    let host = Host::local("here");
    let mut program = start_sampled(&host, "--sample-bytes 1", &heap::with_glibc());
    obey(&mut program, &["threads", "overlap", "new"]);
    let memstat = |words: &str| host.ubdiag(&format!("memstat --pid {} --duration 1ms {words}", program.pid()));
    let rows = |words: &str| {
        let text = memstat(words).success();
        Vec::from_iter(cells(&text).iter().skip(2).take_while(|row| !row.is_empty()).map(|row| row[2..].join("|")))
    };
    assert_eq!(rows("--filter site_thread --show allocs").len(), 4);
    assert!(
        matches!(&rows("--filter site_thr* --group-by frame --show allocs,churn")[..], [row] if row.starts_with("(4 threads)|site_thread @ heap.c:") && row.ends_with("|4,000|958 KiB"))
    );
    let raw = memstat("--filter site_shared* --group-by raw --bytes");
    assert!(
        raw.stderr.ends_with("[aggregator] 3 records, sum bytes=0 allocs=3 frees=3\n")
            && !raw.stdout.contains("* Peak"),
        "{raw:?}"
    );
    let whole = rows("--filter *holds_inlined* --no-filter --show current");
    assert!(
        whole[0].contains("allocate @ ")
            && whole[0].contains(" <- site_inlined @ heap_new.cpp:")
            && whole[0].ends_with(" <- _start|4.88 KiB"),
        "{whole:?}"
    );
    let tree = memstat("--filter site_inlined --detail").success();
    assert!(tree.contains("├─ ▶ site_inlined") && tree.contains("└─   _start"), "{tree}");
    let top = memstat("--filter site_new* --sort frame:desc --top 1");
    assert!(
        top.stdout.contains("site_new_nothrow")
            && top.stderr.contains(
                "[others] (3 groups)  current=7.34 MiB  total=18.4 MiB  allocs=1,200  frees=800  peak*=3.70 MiB\n"
            ),
        "{top:?}"
    );
    for (words, cause) in [
        ("--sort size", "choose from current"),
        ("--top 0", "above 0"),
        ("-o heap.png", "must end in"),
        ("-o none/heap.svg", "none cannot be written to: No such file"),
    ] {
        memstat(words).fails_with(cause);
    }
    host.ubdiag("memstat").fails_with("--pid");
}

#[test]
fn real_readers_open_the_files() {
    let host = Host::local("here");
    let mut program = start_sampled(&host, "--sample-bytes 1", &heap::with_glibc());
    obey(&mut program, &["chain 50000", "overlap"]);
    for name in ["heap.pb.gz", "heap.svg", "heap.folded", "heap.callgrind"] {
        host.ubdiag(&format!("memstat --pid {} --duration 1ms -o {name}", program.pid())).success();
    }
    let line = |script: &str| Vec::from_iter(host.shell(script).success().split_whitespace().map(String::from));
    assert_eq!(line("HOME=. go tool pprof -top -unit=B heap.pb.gz | grep chain5")[0], "1600000B");
    assert_eq!(
        line("HOME=. go tool pprof -top -nodefraction=0 -sample_index=alloc_objects heap.pb.gz | grep site_shared")[0],
        "3"
    );
    assert_eq!(line("callgrind_annotate --auto=no --inclusive=yes heap.callgrind | grep chain2")[0], "1,600,000");
    assert_eq!(
        line("grep -o 'main;obey;chain1;.*' heap.folded"),
        ["main;obey;chain1;chain2;chain3;chain4;chain5", "1600000"]
    );
    let titles = "/usr/bin/python3 -c \"import xml.etree.ElementTree as x; print(*(t.text for t in x.parse('heap.svg').iterfind('.//{*}title')))\"";
    assert!(line(titles).join(" ").contains("chain5 (1,600,000 bytes"));
}

#[test]
fn rows_that_share_a_frame_have_no_rate_while_idle_and_the_file_outlives_a_reader_that_leaves() {
    let host = Host::local("here");
    let mut program = start_sampled(&host, "--sample-bytes 1", &heap::with_glibc());
    obey(&mut program, &["overlap", "chain 10", "new", "family"]);
    let memstat = format!("memstat --pid {} --interval 100 --duration 1s", program.pid());
    let text = host.ubdiag(&format!("{memstat} --group-by raw --show alloc_rate --top 1000")).success();
    let rates = Vec::from_iter(text.split_whitespace().filter(|word| word.ends_with("/s")));
    assert!(!rates.is_empty() && rates.iter().all(|&rate| rate == "0/s"), "{text}");
    let began = std::time::Instant::now();
    host.shell(&format!("$UBDIAG {memstat} -o heap.folded | head -1; grep chain5 heap.folded")).success();
    assert!(began.elapsed().as_secs() >= 1, "it measures for the whole duration");
}
