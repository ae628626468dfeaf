//! Profiles, of programs with known answers and beside perf.

use rustix::process::Signal;
use serde_json::Value;
use ubdiag_tests::busy::{self, assert_shares, share};
use ubdiag_tests::process::run;
use ubdiag_tests::{Host, Process, heap, list, needs_root, number, stage};

use crate::memory_cluster::on_three_nodes;
use crate::memory_reports::cells;

const SPLIT: [(&str, f64); 3] = [("Seventy", 70.0), ("Twenty", 20.0), ("Ten", 10.0)];

fn profile(host: &Host, program: &mut Process, words: &str, command: &str) -> Value {
    let observer = host.observe(&format!("profile {words}"), program);
    program.ask(command);
    observer.terminate().json()
}

#[test]
fn a_split_of_cpu_time_reads_true_with_whole_stacks() {
    needs_root!();
    let host = Host::local("here");
    let report = profile(&host, &mut busy::start(&host), "-F 999", "split 60");
    assert_shares(&report, &SPLIT, 2.0);
    assert!(share(&report, "_start") > 99.0 && report["lost"] == 0);
    assert_eq!(
        report["stacks"][0]["stack"].as_array().unwrap()[..7],
        ["Burn", "Seventy", "Descend", "Descend", "Descend", "Split", "main"]
    );
    assert!(number(&report["weight"]).abs_diff(3_000_000_000) < 300_000_000, "{}", report["weight"]);
}

#[test]
fn threads_that_live_a_millisecond_are_sampled_and_one_thread_can_be_chosen() {
    needs_root!();
    let host = Host::local("here");
    let mut program = busy::start(&host);
    let report = profile(&host, &mut program, "", "brief 1500");
    assert!(share(&report, "Brief") > 70.0 && number(&report["samples"]) > 70, "{report}");
    program.ask("extra 1");
    let main_only = format!("--tid {} -F 999", program.pid());
    let report = profile(&host, &mut program, &main_only, "split 5");
    assert!(share(&report, "Split") > 95.0 && share(&report, "Extra") == 0.0);
}

#[test]
fn a_launched_command_has_its_name_and_all_that_its_brief_children_do() {
    needs_root!();
    let host = Host::local("here");
    let launch = |words: &str| {
        let script = format!("echo brief 1000 | {0}; echo nap 5 | {0}; true", busy::path(&host));
        run(host.ubdiag_command(&format!("{words} --json -- sh -c")).arg(script)).json()
    };
    let report = launch("profile");
    assert!(share(&report, "Brief") > 60.0 && number(&report["samples"]) > 50, "{report}");
    let timeline = launch("timeline");
    assert!(timeline.to_string().contains(r#""program":"sh""#));
    let calls = |name: &str| {
        list(&timeline, "syscalls").iter().find(|row| row["name"] == name).map(|row| number(&row["calls"]))
    };
    assert_eq!([calls("clock_nanosleep"), calls("exit_group")], [Some(5); 2]);
    assert!(number(&timeline["page_faults"]) > 10_000);
}

#[test]
fn a_burst_of_faults_has_its_true_weight() {
    needs_root!();
    let host = Host::local("here");
    let script =
        "import mmap, time\ntime.sleep(0.3)\nfor _ in range(50): m = mmap.mmap(-1, 4096000); m[::4096] = bytes(1000)";
    let report = run(host.ubdiag_command("profile -e page-faults --json -- /usr/bin/python3 -c").arg(script)).json();
    let faults = number(&report["weight"]) + 61 * number(&report["lost"]);
    assert!((49_500..53_000).contains(&faults), "{faults}");
}

#[test]
fn a_point_keeps_only_the_samples_inside_its_stage() {
    needs_root!();
    let host = Host::isolated("here", 5000);
    let _program = {
        let mut program = busy::start(&host);
        program.ask("loop 1");
        program
    };
    let inside =
        |point: &str| host.ubdiag(&format!("profile --program busy --point {point} -F 999 --duration 3s --json"));
    inside("Busy.Outer").fails_with("only after 'ubdiag start'");
    host.ubdiag("start").success();
    let report = inside("Busy.Outer").json();
    assert_shares(&report, &[("Twenty", 66.7), ("Ten", 33.3)], 6.0);
    assert!(share(&report, "Seventy") < 0.5 && number(&report["outside"]) > number(&report["samples"]));
    assert!(share(&inside("Busy.Inner").json(), "Ten") > 98.0);
    inside("Busy.outer").fails_with("there were calls of Busy.");
}

#[test]
fn the_half_and_half_program_is_even_in_time_and_faults_only_in_its_walker() {
    needs_root!();
    let host = Host::local("here");
    let launch =
        |words: &str| host.ubdiag(&format!("profile {words} --json -- {} --seconds 2", stage::example("profile_demo")));
    let with_kernel = launch("-F 999 --kernel").json();
    assert_shares(&with_kernel, &[("WalkMemory", 50.0), ("Spin", 50.0)], 4.0);
    assert!(share(&with_kernel, "handle_mm_fault") > 5.0, "{}", with_kernel["functions"]);
    assert!(share(&launch("--event page-faults").json(), "WalkMemory") > 99.0);
    let events = host.ubdiag("profile --list-events --json").json();
    match list(&events, "events").iter().find(|event| event["name"] == "cache-misses").unwrap()["unavailable"].as_str()
    {
        Some(why) => launch("--event cache-misses").fails_with(why),
        None => assert!(share(&launch("--event cache-misses").json(), "WalkMemory") > 99.0),
    }
    launch("--event cache-mises").fails_with("--list-events");
}

#[test]
fn a_real_program_reads_as_under_perf() {
    needs_root!();
    let host = Host::local("here");
    let sql = "with recursive n(x) as (select 1 union all select x+1 from n limit 4000000) select count(distinct x * 7919 % 100003) from n";
    let script =
        format!("exec perf record -q -e cpu-clock:u -F 1999 -o perf.data -- /usr/bin/sqlite3 :memory: '{sql}'");
    let ours = run(host.ubdiag_command("profile -F 1999 --json -- sh -c").arg(script)).json();
    let theirs = host.shell("perf report -q --stdio --comm sqlite3 --sort symbol").success();
    let is_sqlite = |stack: &&Value| list(stack, "stack").last().unwrap() == "sqlite3";
    let stacks = Vec::from_iter(list(&ours, "stacks").iter().filter(is_sqlite));
    let weight = |name: Option<&str>| {
        stacks
            .iter()
            .filter(|stack| name.is_none_or(|name| stack["stack"][0] == name))
            .map(|stack| number(&stack["weight"]))
            .sum::<u64>() as f64
    };
    let rows =
        theirs.lines().filter_map(|line| line.split_once("%  [.] ")).filter(|(_, name)| name.starts_with("sqlite3"));
    assert!(
        rows.take(5)
            .inspect(|(share, name)| {
                let own = 100.0 * weight(name.split_whitespace().next()) / weight(None);
                assert!((own - share.trim().parse::<f64>().unwrap()).abs() < 5.0, "{name}: {own}, {share}");
            })
            .count()
            == 5
    );
}

#[test]
fn the_views_and_the_files_say_the_same() {
    let host = Host::local("here");
    let view = |words: &str| {
        host.shell(&format!("echo split 10 | $UBDIAG profile -F 999 {words} -- {}", busy::path(&host))).success()
    };
    let flat = view("--sort cumulative --filter 'S*,T*' -o cpu.pb.gz");
    let table = cells(flat.split_once("\n\n").unwrap().1);
    assert_eq!(table[0], ["#", "Self(%)", "Cum(%)", "Self", "Samples", "Module", "Function"]);
    assert_eq!([2, 3, 4, 5].map(|row| table[row][6]), ["Split", "Seventy", "Twenty", "Ten"]);
    let pprof = host.shell("HOME=. go tool pprof -top -cum cpu.pb.gz | grep Seventy").success();
    let cumulative = pprof.split_whitespace().nth(4).unwrap().trim_end_matches('%').parse::<f64>().unwrap();
    assert!((cumulative - table[3][2].parse::<f64>().unwrap()).abs() < 0.02, "{pprof}{flat}");

    let callers = view("--view callers --filter Split -o cpu.callgrind");
    let roles = Vec::from_iter(
        cells(&callers)
            .into_iter()
            .filter(|row| row.first() == Some(&"1"))
            .map(|row| format!("{} {}", row[1], row[row.len() - 1])),
    );
    assert_eq!(roles[..5], ["caller main", "▶ Split", "callee Descend", "callee Twenty", "callee Ten"]);
    let annotated =
        host.shell("callgrind_annotate --auto=no --inclusive=yes cpu.callgrind | grep -o '(.*%).*:Descend'").success();
    assert!((55.0..85.0).contains(&annotated[1..6].parse::<f64>().unwrap()), "a recursion counts once: {annotated}");
    assert!(cells(view("--view lines").split_once("\n\n").unwrap().1)[2][6].starts_with("Burn @ busy.cpp:"));
    host.ubdiag("profile -- ./none").fails_with("there is no such program");
    assert!(host.ubdiag("profile -- false").success().contains("the command ended with exit status: 1"));
}

#[test]
fn samples_that_the_reader_misses_are_counted() {
    needs_root!();
    let host = Host::local("here");
    let mut program = busy::start(&host);
    let observer = host.observe("profile -F 999", &program);
    observer.signal(Signal::STOP);
    program.ask("split 30");
    observer.signal(Signal::CONT);
    let report = observer.terminate().json();
    let (samples, lost) = (number(&report["samples"]), number(&report["lost"]));
    assert!(lost > 500 && (1350..2000).contains(&(samples + lost)), "{samples} + {lost}");
}

#[test]
fn two_thousand_threads_fit_a_small_limit_on_descriptors() {
    needs_root!();
    let host = Host::isolated("here", 0);
    let mut program = heap::start(&mut host.command_as(1000, &busy::path(&host)));
    program.ask("crowd 2000");
    program.ask("extra 1");
    let observe = |user: u32, words: &str| {
        host.shell(&format!("ulimit -n 256; setpriv --reuid={user} --regid={user} --clear-groups $UBDIAG {words} --program busy --duration 500ms --json")).json()
    };
    assert!(share(&observe(0, "profile -F 999"), "Extra") > 95.0);
    assert_eq!(list(&observe(0, "timeline"), "threads").len(), 2002);
    for user in [0, 1000] {
        assert!(number(&observe(user, "cachestat")["software"]["task_clock_ns"]) > 10_000_000);
    }
    let report = observe(1000, "profile -F 999");
    assert!(share(&report, "Extra") > 95.0 && report["notes"].to_string().contains("only the busiest"), "{report}");
    let report = observe(1000, "timeline");
    assert!(
        list(&report, "threads").len() < 256 && report["notes"].to_string().contains("only the busiest"),
        "{}",
        report["notes"]
    );
}

#[test]
fn an_ordinary_user_gets_what_the_kernel_allows_and_is_told_the_rest() {
    needs_root!();
    let host = Host::isolated("here", 0);
    let as_user = |words: &str| {
        host.shell(&format!(
            "echo -e 'split 20\\nnap 20' | setpriv --reuid=1000 --regid=1000 --clear-groups $UBDIAG {words}"
        ))
    };
    let launch = |words: &str| as_user(&format!("{words} --json -- {}", busy::path(&host)));
    let report = launch("profile -F 999").json();
    assert_shares(&report, &SPLIT, 3.0);
    assert!(report["notes"].to_string().contains("in the kernel is left out"));
    let report = launch("timeline").json();
    assert!(number(&report["threads"][0]["blocked_ns"]) > 190_000_000 && report["syscalls"].is_null(), "{report}");
    assert!(report["notes"].to_string().contains("they need eBPF"));
    launch("profile --kernel").fails_with("kernel stacks are denied");
    launch("profile --off-cpu").fails_with("need eBPF");
    as_user("profile --all").fails_with("cannot record the whole host: permission denied");
    as_user("cachestat --all").fails_with("cannot count: permission denied");
    as_user("profile --pid 1").fails_with("permission to read the process is denied");
}

#[test]
fn the_whole_host_has_each_program_under_its_name() {
    needs_root!();
    let host = Host::isolated("here", 0);
    let mut early = busy::start(&host);
    let observer = Process::attached(&mut host.ubdiag_command("profile --all -F 999 --json --duration 1h"));
    early.ask("split 6");
    host.shell(&format!("cp {} late; echo brief 300 | LD_LIBRARY_PATH=/mnt/lib ./late; rm late", busy::path(&host)))
        .success();
    let report = observer.terminate().json();
    let weight = |function: &str, program: &str| {
        let is_it = |stack: &&Value| {
            list(stack, "stack").contains(&function.into()) && list(stack, "stack").last().unwrap() == program
        };
        list(&report, "stacks").iter().filter(is_it).map(|stack| number(&stack["samples"])).sum::<u64>()
    };
    assert!(weight("Split", "busy") > 200 && weight("Brief", "late") > 200, "{report}");
}

#[test]
fn cluster_profiles_merge_and_one_node_shows_against_its_peers() {
    needs_root!();
    on_three_nodes(|cluster, nodes, _| {
        let mut programs = nodes.each_ref().map(busy::start);
        programs.iter_mut().for_each(|program| drop(program.ask("loop 1")));
        let merged = cluster.json("profile --program busy --duration 3s -F 999");
        assert_shares(&merged, &SPLIT, 5.0);
        assert_eq!(merged["processes"][0]["processes"], 3);
        let staged =
            run(&mut cluster.command("profile --node a --program busy --point Busy.Inner -F 999 --duration 2s --json"))
                .json();
        assert!(share(&staged, "Ten") > 95.0);
        programs[1].ask("extra 1");
        let contrast =
            cluster.json("profile --program busy --duration 2s -F 999 --node b --against-peers --filter Extra,Seventy");
        let [more, less] = list(&contrast, "differences") else { panic!("{contrast}") };
        assert_eq!(
            [&more["function"], &more["peers_cumulative_share"], &less["function"], &contrast["peers"]],
            [&"Extra".into(), &0.0.into(), &"Seventy".into(), &Value::from(2)]
        );
        cluster
            .run("profile --program busy --duration 1ms --node nowhere --against-peers")
            .fails_with("no matching process runs on that node");
        let costly =
            run(&mut cluster
                .command("profile --node a --program busy -F 20000 --max-overhead 0.1% --duration 1h --json"))
            .json();
        assert!(costly["notes"].to_string().contains("stopped early"));
        assert!(run(&mut cluster.command("profile --node a --list-events")).success().contains("page-faults"));
    });
}
