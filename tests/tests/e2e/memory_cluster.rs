//! Memory across nodes: jobs, standing rules, and growth.

use serde_json::{Value, json};
use ubdiag_tests::heap::{self, obey, start};
use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Network, Process, list, needs_root, number, wait_for, wait_until};

use crate::mempoint;

/// Runs `test` on a cluster of the nodes a, b and c.
pub fn on_three_nodes(test: impl FnOnce(&Cluster, &[Host; 3], &mut Option<Process>)) {
    let network = Network::new();
    let (head, nodes) = (network.host("head"), ["a", "b", "c"].map(|name| network.host(name)));
    let (cluster, coordinator) = Cluster::found(&head);
    let _agents = nodes.each_ref().map(|node| cluster.add_agent(node, ""));
    test(&cluster, &nodes, &mut Some(coordinator));
}

fn heap_on(node: &Host) -> Process {
    heap::with_glibc();
    start(&mut node.command(&node.installed("heap")))
}

fn notes(report: &Value) -> String {
    report["notes"].to_string()
}

#[test]
fn cluster_memstat_finds_a_leak_on_one_node_in_a_busy_unmodified_program_and_keeps_to_its_budget() {
    needs_root!();
    on_three_nodes(|cluster, nodes, _| {
        let mut programs = nodes.each_ref().map(heap_on);
        for (program, period) in programs.iter_mut().zip([0, 2000, 0]) {
            obey(program, &[&format!("churn {period}")]);
        }
        let report = cluster.json("memstat --program heap --duration 1h");
        let leak = &report["rows"][0];
        assert_eq!(
            (&leak["stack"][0], &leak["node"], &leak["processes"]),
            (&json!("site_leak"), &json!("b"), &json!(1)),
            "{report}"
        );
        assert_eq!(
            (&heap::row(&report, "site_churn")["processes"], &report["coverage"]["reporting"]),
            (&json!(3), &json!(3))
        );
        assert!(
            notes(&report).contains("and 2 more: the observation stopped early")
                && notes(&report).contains("raise --max-overhead"),
            "{report}"
        );
        let raised =
            run(&mut cluster.command("memstat --node b --program heap --duration 1s --max-overhead 200% --json"))
                .json();
        assert_eq!((notes(&raised), &raised["rows"][0]["stack"][0]), ("[]".into(), &json!("site_leak")));
    });
}

#[test]
fn a_job_on_a_node_reports_as_on_this_host_and_is_for_admins() {
    needs_root!();
    on_three_nodes(|cluster, nodes, _| {
        let mut program = heap_on(&nodes[0]);
        let observer = Process::attached(
            &mut cluster.command("memstat --node a --program heap --group-by frame --json --duration 1h"),
        );
        let ledger = obey(&mut program, &["family", "overlap"]);
        assert_eq!(heap::sites(&observer.terminate().json()), ledger);

        let killed = Process::attached(&mut cluster.command("memstat --node a --program heap"));
        assert!(killed.line().contains("CallStack"));
        drop(killed);
        assert!(crate::memstat_probes::has_breakpoints(&program));
        wait_until(|| !crate::memstat_probes::has_breakpoints(&program));

        run(&mut cluster.command("memstat --node b --program heap")).fails_with("no running process matches");
        run(&mut cluster.command("memstat --node b --pid 99999"))
            .fails_with("the node b: there is no process with the pid 99999");
        let viewer = Cluster { host: cluster.host, file: cluster.host.path("viewer.toml") };
        viewer.run(&format!("login {}", cluster.token("viewer"))).success();
        viewer.run("memstat --program heap --duration 1s").fails_with("permission denied");
        viewer.run("collect add --program heap").fails_with("permission denied");
        assert!(notes(&viewer.json("memstat")).contains("the agents have nothing"));
    });
}

#[test]
fn a_rule_probes_matching_programs_and_lists_its_failures() {
    needs_root!();
    on_three_nodes(|cluster, nodes, _| {
        heap::build("heap_stripped", "musl-gcc", None, &["-static", "-s"]);
        let (mut program, _stripped) =
            (heap_on(&nodes[0]), start(&mut nodes[1].command(&nodes[1].installed("heap_stripped"))));
        cluster.run("collect add --program heap* --collectors memstat").success();
        let failures = || {
            let rules = cluster.json("collect list");
            Vec::from_iter(
                list(&rules["rules"][0], "nodes")
                    .iter()
                    .map(|node| (node["node"].to_string(), node["failures"].to_string().contains("no malloc"))),
            )
        };
        wait_for(vec![("\"a\"".to_owned(), false), ("\"b\"".to_owned(), true)], failures);
        let ledger = obey(&mut program, &["family"]);
        wait_for(ledger, || heap::sites(&cluster.json("memstat")));
        let by_thread = cluster.json("memstat --group-by raw");
        assert!(list(&by_thread, "rows").iter().all(|row| row["processes"] == 1), "{by_thread}");
        assert!(notes(&cluster.json("memstat")).contains("on b: not observed: no malloc"));
        cluster.run("collect remove heap*").success();
        wait_until(|| !crate::memstat_probes::has_breakpoints(&program));
        cluster.run("collect remove heap*").fails_with("there is no rule");
    });
}

#[test]
fn growth_names_the_node_the_rate_the_key_and_the_stack_and_outlives_a_restart() {
    needs_root!();
    on_three_nodes(|cluster, nodes, coordinator| {
        let launch = |node: &Host| {
            start(&mut node.ubdiag_command(&format!("run --heap --sample-bytes 64KiB {}", mempoint::program(node))))
        };
        let mut programs = nodes.each_ref().map(launch);
        programs.iter_mut().zip([10, 20, 30]).for_each(|(program, count)| drop(program.ask(&format!("hold {count}"))));
        let merged = cluster.json("mempoint");
        let row = mempoint::row(&merged, "Buffer");
        assert_eq!(
            [&row["current"], &row["peak"], &row["processes"], &row["node"]],
            [&json!(60 * 4096), &json!(30 * 4096), &json!(3), &json!("c")]
        );
        assert_eq!(list(&cluster.json("mempoint --by node --node a,b"), "rows").len(), 2);
        assert_eq!(
            run(&mut cluster.command("mempoint --node b --program mempoint --json --duration 1ms")).json()["rows"][0]["allocs"],
            20
        );

        let _group = ubdiag_tests::cgroup::Group::with_memory_limit(&programs[1], 1 << 30);
        programs[1].ask("drip 20000");
        let mut report = Value::Null;
        wait_until(|| {
            report = cluster.json("growth");
            report["judged"] == 3 && report["growing"][0]["frame"].is_string()
        });
        let [grower] = list(&report, "growing") else { panic!("{report}") };
        assert_eq!(
            [&grower["node"], &grower["verdict"], &grower["key"], &grower["stack"][0]],
            ["b", "unlike_peers", "Own.Buffer", "Drip"]
        );
        // It sleeps 10 ms a block, or longer on a busy machine.
        assert!(
            (500_000..2_400_000).contains(&number(&grower["bytes_per_second"]))
                && grower["limit"] == 1 << 30
                && (400..2200).contains(&(number(&grower["limit_reached_in_ns"]) / 1_000_000_000)),
            "{grower}"
        );
        assert!(cluster.run("growth").success().contains("Key Own.Buffer holds"));
        let watched = &cluster.json("node b")["watched"][0];
        assert!(watched["keys"][0]["key"] == "Own.Buffer" && watched["sites"][0]["stack"][0] == "Drip", "{watched}");

        coordinator.take().unwrap().terminate().success();
        *coordinator = Some(cluster.host.coordinator(""));
        assert_eq!(cluster.json("growth")["judged"], 3);
    });
}
