//! What profiles, timelines and counters cost, and how soon a profile is there, beside perf.

use std::time::Instant;

use ubdiag_tests::{Cluster, Host, Process, busy, has_root, sleep_ms};

use crate::{at_least, at_most, cpu_share, figure, median};

const QUERY: &str =
    "with recursive n(x) as (select 1 union all select x+1 from n) select count(distinct x % 9973) from n";

pub fn run() {
    if has_root() {
        let host = Host::local("here");
        costs(&host);
        report_time(&host);
        agent(&host);
    }
}

fn costs(host: &Host) {
    let mut program = busy::start(host);
    // The least of several turns, since the machine's other work only ever adds.
    let mut cpu_ns = |observer: &str, work: &str| {
        let mut least = [f64::MAX; 2];
        for turn in 0..10 {
            let observing = (turn % 2 == 1).then(|| host.observe(observer, &program));
            for _ in 0..5 {
                least[turn % 2] = least[turn % 2].min(program.ask(work).parse().unwrap());
            }
            observing.map(Process::terminate);
        }
        least
    };
    let [plain, sampled] = cpu_ns("profile", "work 500000000");
    at_most("a target's slowdown under profile at 99 Hz", 100.0 * (sampled / plain - 1.0), "%", 1.0);
    let [plain, traced] = cpu_ns("timeline", "rally 5000");
    figure("added by timeline to a thread that wakes another and waits", (traced - plain) / 5e6, "us");
}

fn report_time(host: &Host) {
    let program = Process::spawn(host.command("/usr/bin/sqlite3").args([":memory:", QUERY]));
    let ours = Process::attached(
        &mut host.ubdiag_command(&format!("profile --pid {} -F 999 --json --duration 1h", program.pid())),
    );
    host.shell(&format!(
        "perf record -q -o perf.data -e cpu-clock -F 999 --call-graph dwarf -p {} -- sleep 10",
        program.pid()
    ))
    .success();
    let milliseconds = |work: Box<dyn FnOnce() + '_>| {
        let began = Instant::now();
        work();
        began.elapsed().as_secs_f64() * 1e3
    };
    // The report is written in one piece.
    let own = milliseconds(Box::new(|| {
        ours.signal(rustix::process::Signal::TERM);
        ours.line();
    }));
    drop(program);
    let perf = || milliseconds(Box::new(|| drop(host.shell("perf report -i perf.data --stdio >/dev/null").success())));
    let perf = median(vec![perf(), perf(), perf()]);
    figure("from the end of 10 s at 999 Hz to the report", own, "ms");
    figure("perf report on --call-graph dwarf data of that run", perf, "ms");
    at_least("  times faster", perf / own, "x", 5.0);
}

fn agent(host: &Host) {
    let (cluster, _coordinator) = Cluster::found(host);
    let agent = cluster.add_agent(host, "");
    let percent = || {
        sleep_ms(5000);
        100.0 * cpu_share(&agent, || sleep_ms(10_000))
    };
    let (alone, mut programs) = (percent(), [(); 10].map(|()| busy::start(host)));
    programs.iter_mut().for_each(|program| drop([program.ask("split 1"), program.ask("crowd 15")]));
    at_most("agent CPU for each watched process of 16 threads", (percent() - alone) / 10.0, "%", 0.1);
}
