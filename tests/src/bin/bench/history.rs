//! A day of 1,000 nodes, generated directly as summaries.

use std::collections::HashMap;
use std::sync::Arc;

use ubdiag_agent::loadgen::{CALLS_PER_SECOND, POINTS, reference_latency_ns};
use ubdiag_coordinator::history::{Accepted, Attendance, History, NodeInfo, Timeliness};
use ubdiag_protocol::batch::Row;
use ubdiag_protocol::report::Series;
use ubdiag_protocol::summary::Stats;
use ubdiag_tests::{Cluster, Host, sleep_ms};

use crate::{at_most, cpu_share, figure, mib};

const NODES: usize = 1000;
const HOUR: u64 = 3600;
/// Each tier's seconds, and how many of its blocks are kept.
const TIERS: [(u64, u64); 6] = [(1, 960), (10, 186), (60, 370), (600, 42), (HOUR, 72), (24 * HOUR, 30)];

struct Generator {
    nodes: Vec<Arc<NodeInfo>>,
    series: Vec<Arc<Series>>,
    /// By length of time, a row for each of the workload's 20 medians.
    rows: HashMap<u64, Vec<Row>>,
}

impl Generator {
    fn new() -> Self {
        let labels = |number: usize| {
            [("zone".into(), ["a", "b"][number % 2].into()), ("rack".into(), format!("r{}", number / 40))].into()
        };
        let series = |point| Series {
            program: "loadgen".into(),
            module: format!("Module{}", point / 8),
            point: format!("Point{point}"),
            peer: String::new(),
        };
        let mut random = fastrand::Rng::with_seed(1);
        let mut row = |seconds, point| {
            let stats =
                Stats::of((0..seconds * CALLS_PER_SECOND as u64).map(|_| reference_latency_ns(point, &mut random)));
            Row::new(0, &stats)
        };
        Self {
            nodes: (0..NODES)
                .map(|number| Arc::new(NodeInfo { name: format!("node-{number:04}"), labels: labels(number) }))
                .collect(),
            series: (0..POINTS).map(series).map(Arc::new).collect(),
            rows: TIERS
                .into_iter()
                .map(|(seconds, _)| (seconds, (0..20).map(|point| row(seconds, point)).collect()))
                .collect(),
        }
    }

    /// All nodes report `seconds` of the workload at once, in the second before `until`.
    fn report(&self, history: &History, until: u64, seconds: u64) {
        for node in &self.nodes {
            let mut batch = Accepted::new(
                node.clone(),
                1,
                until,
                Attendance { until, seconds: seconds as u32, ..Attendance::default() },
            );
            self.series
                .iter()
                .zip(self.rows[&seconds].iter().cycle())
                .for_each(|(series, row)| batch.push(series.clone(), 1, row).unwrap());
            history.accept(batch, Timeliness::Live).unwrap();
        }
        history.seal(until);
    }
}

pub fn run() {
    let (generator, mut kept_bytes) = (Generator::new(), 0);
    for (seconds, blocks) in TIERS {
        let directory = tempfile::tempdir().unwrap();
        let history = History::open(directory.path(), u64::MAX).unwrap();
        generator.report(&history, 1, seconds);
        let bytes = history.view().catalog.bytes() / NODES as u64;
        figure(&format!("disk per node for a block of {seconds} s"), bytes as f64 / 1e3, "KB");
        kept_bytes += bytes * blocks;
    }
    figure("disk per node with every tier full", mib(kept_bytes), "MiB");

    // The last hour is cut into the 30 blocks that it has at the worst moment, just before it is rolled up. Marks
    // between them keep it so.
    let host = Host::local("bench");
    let (cluster, coordinator) = Cluster::found(&host);
    let lengths =
        [(600, 5), (60, 9), (10, 5), (1, 11)].into_iter().flat_map(|(seconds, count)| [seconds].repeat(count));
    let recent: Vec<_> = lengths.collect();
    (0..recent.len()).for_each(|number| drop(cluster.run(&format!("mark m{number}")).success()));
    let marks = cluster.json("status")["marks"].take();
    let marks = Vec::from_iter(
        marks.as_array().unwrap().iter().map(|mark| ubdiag_tests::number(&mark["time_ns"]) / 1_000_000_000),
    );
    coordinator.terminate().success();
    std::fs::remove_dir_all(host.path("coordinator/history")).unwrap();
    let history = History::open(&host.path("coordinator/history"), u64::MAX).unwrap();
    for hours_ago in (1..=23).rev() {
        generator.report(&history, marks[0] - hours_ago * HOUR, HOUR);
        history.roll_up(&marks);
    }
    marks.iter().zip(recent).for_each(|(&mark, seconds)| generator.report(&history, mark, seconds));
    history.seal(marks[marks.len() - 1]);
    history.roll_up(&marks);
    println!("{NODES} nodes, {} blocks", history.view().catalog.roots().count());
    drop(history);
    let coordinator = host.coordinator("");
    // It first rolls up what has come due, which here is hours of data that would never be due at once.
    while cpu_share(&coordinator, || sleep_ms(12_000)) > 0.01 {}
    crate::cluster::time_queries(&cluster, "24h");
    at_most("coordinator's peak memory", mib(coordinator.memory("VmHWM")), "MiB", 1024.0);
}
