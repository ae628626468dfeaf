//! One host, with programs that nothing was tuned to: each at a usual size, and at ten times that.

use std::process::Command;
use std::time::Instant;

use ubdiag_tests::process::run as output_of;
use ubdiag_tests::{Cluster, Host, Process, busy, has_root, sleep_ms, stage};

use crate::{command_ms, cpu_share, figure, mib};

pub fn run() {
    many_points_and_threads();
    if has_root() {
        deep_recursion();
        large_debug_information();
    }
}

fn many_points_and_threads() {
    let loads = [
        ("390 points, of which 120 are called each second", ["many 390 20", "scatter 390 120"]),
        ("3,900 points, of which 120 are called each second", ["many 3900 20", "scatter 3900 120"]),
        ("the reference workload on 51 threads", ["pid", "load 100 51"]),
        ("the reference workload on 512 threads", ["pid", "load 100 512"]),
    ];
    for (name, commands) in loads {
        let host = Host::started();
        let (cluster, _coordinator) = Cluster::found(&host);
        let (agent, mut driver) = (cluster.add_agent(&host, ""), host.driver("app"));
        commands.iter().for_each(|command| drop(driver.ask(command)));
        sleep_ms(6000);
        figure(&format!("{name}: agent CPU"), 100.0 * cpu_share(&agent, || sleep_ms(10_000)), "%");
        figure("  its peak memory", mib(agent.memory("VmHWM")), "MiB");
        figure("  shared memory", mib(host.shm_bytes()), "MiB");
        for words in ["show", "show --node here", "cluster show"] {
            figure(&format!("  {words}"), command_ms(5, cluster.command(words)), "ms");
        }
    }
}

/// From the end of 3 s to the report, and the observer's peak memory.
fn observe(host: &Host, words: &str, program: &Process) {
    let observer = host.observe(words, program);
    sleep_ms(3000);
    let (peak, began) = (observer.memory("VmHWM"), Instant::now());
    observer.signal(rustix::process::Signal::TERM);
    observer.line();
    figure(
        &format!("  {words}: from the end to the report, with {:.0} MiB", mib(peak)),
        began.elapsed().as_secs_f64() * 1e3,
        "ms",
    );
}

fn deep_recursion() {
    for depth in [25, 250] {
        let host = Host::local("here");
        let mut program = busy::start(&host);
        program.ask(&format!("wander {depth}"));
        println!("a new stack of {depth} frames at each sample");
        ["profile -F 999", "memstat"].iter().for_each(|words| observe(&host, words, &program));
    }
}

fn large_debug_information() {
    let (host, source) = (Host::local("here"), stage::repository().join("tests/bench/bulky.cpp"));
    let object = stage::build("bulky.o", Command::new("g++").args(["-c", "-g", "-O1"]).arg(&source));
    for copies in [30, 300] {
        let path = host.path("bulky");
        output_of(Command::new("g++").args(["-DMAIN", "-o"]).args([&path, &source]).args(vec![&object; copies]))
            .success();
        println!("a program of {:.0} MiB, nearly all debug information", mib(path.metadata().unwrap().len()));
        let (cluster, _coordinator) = Cluster::found(&host);
        let agent = if copies == 30 { cluster.add_agent(&host, "") } else { host.agent("") };
        let program = Process::spawn(&mut host.ubdiag_command("run --heap -- ./bulky"));
        program.line();
        sleep_ms(6000);
        figure("  agent CPU, with the heap sampler", 100.0 * cpu_share(&agent, || sleep_ms(10_000)), "%");
        figure("  its peak memory", mib(agent.memory("VmHWM")), "MiB");
        ["profile", "memstat"].iter().for_each(|words| observe(&host, words, &program));
        let _others = [(); 3].map(|()| Process::spawn(&mut host.command("./bulky")));
        let observer = Process::attached(&mut host.ubdiag_command("profile --program bulky --json --duration 1h"));
        sleep_ms(3000);
        figure("  peak memory of a profile of four such processes", mib(observer.memory("VmHWM")), "MiB");
    }
}
