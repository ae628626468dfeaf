//! What Memstat, the heap sampler and MemPoint cost a program, beside bpftrace and heaptrack.

use ubdiag_tests::heap::{self, start, start_sampled};
use ubdiag_tests::{Host, Process, has_root, sleep_ms, stage, wait_until};

use crate::{at_least, at_most, command_ms, cpu_ns, figure, median};

fn pair_ns(program: &mut Process, pairs: u64) -> f64 {
    median((0..11).map(|_| program.ask(&format!("time {pairs}")).parse().unwrap()).collect())
}

fn observed(host: &Host, program: &Process) -> Process {
    Process::attached(&mut host.ubdiag_command(&format!("memstat --pid {}", program.pid())))
}

pub fn run() {
    let (host, path) = (Host::local("here"), heap::with_glibc());
    let plain_ns = pair_ns(&mut start(&mut host.command(&path)), 20_000_000);
    figure("malloc(64) and free", plain_ns, "ns");
    let mut sampled = start_sampled(&host, "", &path);
    let observer = observed(&host, &sampled);
    let added_ns = pair_ns(&mut sampled, 20_000_000) - plain_ns;
    at_most("  added by the sampler, while observed", added_ns, "ns", 5.0);
    drop(observer);
    let mut tracked = Process::spawn(host.command("heaptrack").args(["-o", "tracked", &path]));
    tracked.send("ready");
    while tracked.line() != "ok" {}
    let heaptrack_ns = pair_ns(&mut tracked, 500_000) - plain_ns;
    tracked.finish();
    figure("  added by heaptrack", heaptrack_ns, "ns");
    at_least("  heaptrack / sampler", heaptrack_ns / added_ns, "x", 10.0);
    if has_root() {
        probes(&host, &path);
    }
    redis(&host);
    stage::compile("mempoint", &["-g", "mempoint.cpp"]);
    let mut program = start(&mut host.command(&host.installed("mempoint")));
    for threads in [1, 2, 16, 64] {
        let pair_ns = median((0..5).map(|_| program.ask(&format!("time {threads}")).parse().unwrap()).collect());
        at_most(&format!("MemPoint enter and leave, {threads} threads on one key"), pair_ns, "ns", 10.0);
    }
    let report = |command: &str, target: &Process| {
        command_ms(7, host.ubdiag_command(&format!("{command} --pid {} --duration 1ms", target.pid())))
    };
    figure("mempoint, from start to report", report("mempoint", &program), "ms");
    figure("memstat of the sampler, from start to report", report("memstat", &sampled), "ms");
}

fn probes(host: &Host, path: &str) {
    let mut program = start(&mut host.command(path));
    let observer = host.observe("memstat", &program);
    let probed_ns = pair_ns(&mut program, 100_000);
    let report = observer.terminate().json();
    figure(&format!("malloc(64) and free under probes (exact: {})", report["exact"]), probed_ns, "ns");
    figure("  the cost that memstat reports", report["processes"][0]["cost_ns"].as_f64().unwrap() / 1.1e6, "ns");
    // It wants tracefs, which is mounted for it alone.
    let script = "mount -t tracefs none /sys/kernel/tracing 2>/dev/null; exec bpftrace -q -B none -p $0 \"$1\" $0";
    let source = stage::repository().join("tests/bench/malloc.bt");
    let tracer = Process::spawn(
        host.command("env").args(["unshare", "--mount", "sh", "-c", script, &program.pid().to_string()]).arg(source),
    );
    (0..10).for_each(|_| drop(tracer.line()));
    let bpftrace_ns = pair_ns(&mut program, 20_000);
    drop(tracer);
    figure("  under bpftrace", bpftrace_ns, "ns");
    at_least("  bpftrace / probes", bpftrace_ns / probed_ns, "x", 4.0);
    figure(
        "memstat by probes, from start to report",
        command_ms(7, host.ubdiag_command(&format!("memstat --pid {} --duration 1ms", program.pid()))),
        "ms",
    );
}

/// The servers take turns, and their CPU time is compared: throughput on a shared machine varies by more than 1%.
fn redis(host: &Host) {
    let servers = ["plain", "sampled"].map(|name| {
        let prefix = if name == "sampled" { format!("{} run --heap", host.installed("ubdiag")) } else { String::new() };
        let server =
            Process::spawn(host.command("sh").args([
                "-c",
                &format!("exec taskset -c 0 {prefix} redis-server --port 0 --unixsocket {name} --save ''"),
            ]));
        wait_until(|| host.path(name).exists());
        (name, server)
    });
    let _observer = observed(host, &servers[1].1);
    let round = |place: usize| {
        let (name, server) = &servers[place];
        let before = cpu_ns(server.pid());
        host.shell(&format!("taskset -c 1 redis-benchmark -s {name} -q -n 20000 -r 10000 -d 64 -t set,get,lpush,lpop"))
            .success();
        cpu_ns(server.pid()) - before
    };
    sleep_ms(500);
    let ratio = |turn: usize| {
        let (first, second) = (round(turn % 2), round(1 - turn % 2));
        if turn.is_multiple_of(2) { second / first } else { first / second }
    };
    at_most(
        "redis-server's CPU time, added by the sampler",
        100.0 * (median((0..61).map(ratio).collect()) - 1.0),
        "%",
        1.0,
    );
}
