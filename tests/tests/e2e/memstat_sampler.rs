//! The heap sampler, against the ledgers that the programs keep and against heaptrack.

use std::collections::HashMap;

use serde_json::Value;
use ubdiag_tests::heap::{self, obey, row, sites, start_sampled};
use ubdiag_tests::{Host, Process, list, needs_root, number, stage, wait_until};

fn look(host: &Host, pid: impl std::fmt::Display) -> Value {
    host.ubdiag(&format!("memstat --group-by frame --pid {pid} --json --duration 1ms")).json()
}

#[test]
fn with_every_block_sampled_the_figures_are_exact_under_each_allocator() {
    let host = Host::local("here");
    for (name, library) in
        [("heap", None), ("heap_jemalloc", Some("-ljemalloc")), ("heap_tcmalloc", Some("-ltcmalloc_minimal"))]
    {
        let mut program =
            start_sampled(&host, "--sample-bytes 1", &heap::build(name, "gcc", Some(library.as_slice()), &[]));
        let mut ledger =
            obey(&mut program, &["threads", "overlap", "throw", "new", "fibers 1000", "fork", "chain 100"]);
        let report = look(&host, program.pid());
        assert_eq!(sites(&report), ledger, "{name}");
        assert_eq!(list(row(&report, "chain5"), "stack")[..5], ["chain5", "chain4", "chain3", "chain2", "chain1"]);
        ledger = obey(&mut program, &["family"]);
        // A block of no bytes is never sampled.
        let bytes = |ledger: &heap::Ledger| {
            Vec::from_iter(ledger.iter().map(|(site, figures)| (site.clone(), figures[0], figures[1])))
        };
        assert_eq!(bytes(&sites(&look(&host, program.pid()))), bytes(&ledger), "{name}");
        assert_eq!(program.finish().code, Some(0));
    }
}

#[test]
fn estimates_have_no_bias_and_are_within_their_printed_error() {
    let host = Host::local("here");
    let (mut outside, mut sums) = (0, HashMap::<_, [u64; 2]>::new());
    for _ in 0..20 {
        let mut program = start_sampled(&host, "", &heap::with_glibc());
        let ledger = obey(&mut program, &["mix 400000"]);
        let report = look(&host, program.pid());
        assert_eq!((&report["exact"], &report["processes"][0]["source"]), (&false.into(), &"sampler".into()));
        for (site, key, place) in
            [("site_small", "current", 0), ("site_large", "current", 0), ("site_churn", "total", 1)]
        {
            let (row, truth) = (row(&report, site), ledger[site]);
            outside += usize::from(number(&row["current"]).abs_diff(truth[0]) > number(&row["error"]));
            let sum = sums.entry(site).or_default();
            *sum = [sum[0] + number(&row[key]), sum[1] + truth[place]];
        }
    }
    // Each is five standard deviations or more from failing.
    assert!(outside <= 3, "{outside} of 60");
    assert!(sums.values().all(|[estimate, truth]| estimate.abs_diff(*truth) < truth / 6), "{sums:?}");
}

#[test]
fn a_forked_child_begins_with_the_blocks_that_it_inherited() {
    let host = Host::local("here");
    let mut program = start_sampled(&host, "--sample-bytes 1", &heap::with_glibc());
    let of_parent = obey(&mut program, &["keep 1000"]);
    let child = program.ask("become_child");
    let of_child = obey(&mut program, &["release 400", "chain 7"]);
    assert_eq!((sites(&look(&host, program.pid())), sites(&look(&host, child))), (of_parent, of_child));
}

#[test]
fn programs_that_fork_while_their_threads_allocate_or_that_load_cpp_later_are_unharmed() {
    let host = Host::local("here");
    let mut program = start_sampled(&host, "--sample-bytes 1", &heap::with_glibc());
    obey(&mut program, &[&["churn 0"; 2][..], &["fork"; 200]].concat());
    assert_eq!(program.finish().code, Some(0));
    let options = ["-O2", "-shared", "-fPIC", "-static-libstdc++", "-DNAME=first_plugin", "heap_plugin.cpp"];
    let plugin = stage::build("self_contained_plugin", stage::compiler("g++").args(options));
    let mut program = start_sampled(&host, "", &heap::build("heap_c", "gcc", None, &[]));
    obey(&mut program, &[&format!("plugin {plugin}")]);
    assert_eq!(row(&look(&host, program.pid()), "first_plugin")["current"], 50 << 20);
    assert_eq!(
        host.shell("ulimit -f 1; $UBDIAG run --heap sh -c 'seq 100000 | sort -rn | sed -n 1p' --version").success(),
        "100000\n"
    );
}

#[test]
fn sandboxes_raw_forks_and_scripts_with_descriptors_of_their_own_are_unharmed() {
    let host = Host::local("here");
    let mut program = start_sampled(&host, "--sample-bytes 1", &heap::with_glibc());
    let ledger = obey(&mut program, &["sandbox", "keep 10", "raw_fork", "new", "threads"]);
    let report = look(&host, program.pid());
    assert!(sites(&report) == ledger && !report.to_string().contains("dlerror"), "{report}");
    assert_eq!(
        host.shell("$UBDIAG run --heap bash -c 'exec 200>a 10>b; echo 1 >&200; echo 2 >&10'; cat a b").success(),
        "1\n2\n"
    );
}

#[test]
fn the_rust_allocator_names_rust_functions() {
    let host = Host::local("here");
    let program = Process::spawn(&mut host.command(env!("CARGO_BIN_EXE_rust_heap")));
    assert_eq!(program.line(), "ok");
    let report = look(&host, program.pid());
    let (cache, grown) = (row(&report, "rust_heap::fill_cache"), row(&report, "rust_heap::grow_and_drop"));
    assert!(number(&cache["current"]).abs_diff(200_000_000) < 2 * number(&cache["error"]), "{cache}");
    assert_eq!([&grown["current"], &grown["peak"]], [0, 8 << 24]);
}

/// By the function that called the allocator, and its caller: those with the most calls first.
fn busiest(stacks: impl Iterator<Item = (String, u64)>) -> Vec<(String, u64)> {
    let mut sums = HashMap::<String, u64>::new();
    stacks.for_each(|(site, calls)| *sums.entry(site).or_default() += calls);
    let mut sites = Vec::from_iter(sums);
    sites.sort_by(|a, b| (b.1, &b.0).cmp(&(a.1, &a.0)));
    sites
}

/// Debian's programs are stripped, so a site is the innermost function that has a name.
#[test]
fn real_programs_have_the_same_top_sites_as_under_heaptrack() {
    needs_root!();
    let host = Host::local("here");
    let python = "import json,sys\nsys.stdin.readline()\nkept = [json.loads(json.dumps({'k': ['x' * 900] * 9})) for _ in range(3000)]\nkept += [bytes(5000) for _ in range(9000)]\n";
    let sql = "create table t(a,b); create index i on t(b); with recursive n(x) as (select 1 union all select x+1 from n limit 30000) insert into t select x, hex(zeroblob(700))||x from n; select count(distinct upper(b)) from t;\n";
    std::fs::write(host.path("work.py"), python).unwrap();
    let redis = "redis-server --port 0 --unixsocket redis.sock --save ''";
    for (command, work) in [("/usr/bin/python3 work.py", "go\n"), ("/usr/bin/sqlite3", sql), (redis, "")] {
        let drive = |mut program: Process| {
            program.send(work);
            if work.is_empty() {
                wait_until(|| host.path("redis.sock").exists());
                host.shell("redis-benchmark -s redis.sock -q -n 20000 -r 5000 -c 4 -t set,lpush -d 300; redis-cli -s redis.sock shutdown").success();
            }
            assert_eq!(program.finish().code, Some(0));
        };
        let launch =
            |prefix: &str| Process::spawn(host.command("sh").args(["-c", &format!("exec {prefix} {command}")]));
        drive(launch("heaptrack -o tracked"));
        let folded = host.shell("heaptrack_print tracked.* -F folded >/dev/null; rm tracked.*; cat folded").success();
        let named = |name: &&str| !name.is_empty() && !name.contains("0x") && !name.starts_with("<unres");
        let theirs = busiest(folded.lines().filter_map(|line| {
            let (stack, calls) = line.rsplit_once(' ')?;
            Some((stack.rsplit(';').find(named)?.split(' ').next()?.to_owned(), calls.parse().ok()?))
        }));
        for prefix in [String::new(), format!("{} run --heap --sample-bytes 1", host.installed("ubdiag"))] {
            let program = launch(&prefix);
            let is_waiting = || std::fs::read_to_string(format!("/proc/{}/wchan", program.pid())).unwrap();
            wait_until(|| ["pipe_read", "ep_poll", "epoll"].iter().any(|call| is_waiting().contains(call)));
            let observer = host.observe("memstat --group-by raw", &program);
            drive(program);
            let report = observer.finish().json();
            let site = |row: &Value| {
                Some((
                    list(row, "stack").iter().flat_map(Value::as_str).find(named)?.to_owned(),
                    number(&row["allocs"]),
                ))
            };
            let ours = busiest(list(&report, "rows").iter().filter_map(site));
            // Sites with about as many calls may change places.
            for (site, calls) in theirs[..3].iter().filter(|(_, calls)| *calls > theirs[0].1 / 100) {
                let found = ours.iter().take(5).find(|(name, _)| name == site);
                assert!(
                    found.is_some_and(|(_, own)| own.abs_diff(*calls) <= calls / 10 + 500),
                    "{command}: {ours:?}, {:?}",
                    &theirs[..5]
                );
            }
        }
    }
}
