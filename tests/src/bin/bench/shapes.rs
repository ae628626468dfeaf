//! A coordinator's storage and queries, without the network, on data that nothing was tuned to.

use std::sync::Arc;
use std::time::Instant;

use ubdiag_coordinator::query;
use ubdiag_protocol::batch::Row;
use ubdiag_protocol::report::{
    DiagnosisQuery, DiffQuery, GroupBy, HeatMapQuery, HistoryQuery, Moment, PointQuery, PointsQuery, Scope, Selection,
    Series, Side,
};
use ubdiag_protocol::summary::Stats;
use ubdiag_tests::simulation::{Simulation, log_normal_ns, series};

use crate::{figure, median};

struct Shape {
    name: &'static str,
    series: fn(usize) -> Vec<Arc<Series>>,
    /// In each batch, 120 of the series have this many calls.
    calls: usize,
    batches: u32,
    batch_seconds: u32,
}

fn points(count: usize) -> Vec<Arc<Series>> {
    (0..count).map(|point| series(&format!("P{point}"), "")).collect()
}

const SHAPES: [Shape; 4] = [
    Shape {
        name: "120 points, bimodal and heavy-tailed",
        series: |_| points(120),
        calls: 100,
        batches: 70,
        batch_seconds: 1,
    },
    Shape { name: "4,096 sparse points", series: |_| points(4096), calls: 2, batches: 70, batch_seconds: 1 },
    Shape {
        name: "one point, to every other node",
        series: |nodes| (0..nodes).map(|peer| series("P0", &format!("n{peer}"))).collect(),
        calls: 10,
        batches: 70,
        batch_seconds: 1,
    },
    Shape { name: "30 days", series: |_| points(120), calls: 100_000, batches: 30, batch_seconds: 86_400 },
];

/// A cache's hits and misses, and one call in fifty with a Pareto tail.
fn latency_ns(random: &mut fastrand::Rng) -> u64 {
    let body = log_normal_ns(if random.u8(..10) < 7 { 2e3 } else { 4e5 }, 0.4, random) as f64;
    (body * if random.u8(..50) == 0 { (1.0 - random.f64()).powf(-1.0 / 1.1) } else { 1.0 }) as u64
}

pub fn run() {
    let sizes = SHAPES.iter().flat_map(|shape| [(shape, 100), (shape, 1000)]);
    for (shape, nodes) in sizes.chain([(&SHAPES[0], 10_000)]) {
        let (mut random, all) = (fastrand::Rng::with_seed(1), (shape.series)(nodes));
        let rows =
            Vec::from_iter((0..97).map(|_| Row::new(0, &Stats::of((0..shape.calls).map(|_| latency_ns(&mut random))))));
        let (mut cluster, began) = (Simulation::new(nodes, |_| Default::default()), Instant::now());
        for _ in 0..shape.batches {
            cluster.advance(shape.batch_seconds, |_, report| {
                let stride = (all.len() / 120).max(1);
                all.chunks_exact(stride)
                    .for_each(|some| report(&some[random.usize(..stride)], &rows[random.usize(..rows.len())]));
            });
        }
        let each_us = began.elapsed().as_secs_f64() * 1e6 / f64::from(shape.batches) / nodes as f64;
        figure(&format!("{}, {nodes} nodes: storing a batch", shape.name), each_us, "µs");
        time_queries(&cluster, (shape.batches * shape.batch_seconds).into());
    }
}

fn time_queries(cluster: &Simulation, seconds: u64) {
    let (view, context, scope) = (&cluster.view(), &cluster.context, Scope::last(seconds));
    let all = PointsQuery { scope: scope.clone(), selection: Selection::default(), by: GroupBy::Nothing };
    let one = PointsQuery {
        selection: Selection { names: "Store.P0".parse().unwrap(), ..Selection::default() },
        ..all.clone()
    };
    let history = HistoryQuery { points: one.clone(), step_seconds: None, wants_histograms: true };
    let half =
        |from, to| Side { scope: Scope { from: Moment::Ago(from), to: Moment::Ago(to), ..scope.clone() }, build: None };
    let diff = DiffQuery { sides: [half(seconds, seconds / 2), half(seconds / 2, 0)], selection: Selection::default() };
    let diagnosis = DiagnosisQuery { scope: scope.clone(), programs: Default::default(), point: None };
    let heat =
        |is_of_links| HeatMapQuery { scope: scope.clone(), programs: Default::default(), point: None, is_of_links };
    let about = PointQuery { point: "Store.P0".into(), programs: Default::default(), scope: scope.clone() };
    type Query<'a> = &'a dyn Fn() -> Result<(), query::QueryError>;
    let queries: [(&str, Query); 8] = [
        ("show", &|| query::points(view, context, &all).map(drop)),
        ("by node", &|| query::points(view, context, &PointsQuery { by: GroupBy::Node, ..one.clone() }).map(drop)),
        ("history", &|| query::history(view, context, &history).map(drop)),
        ("heat map", &|| query::heat_map(view, context, &heat(false)).map(drop)),
        ("links", &|| query::heat_map(view, context, &heat(true)).map(drop)),
        ("why", &|| query::why(view, context, &Default::default(), (&[], 0), &diagnosis).map(drop)),
        ("correlate", &|| query::correlate(view, context, &about).map(drop)),
        ("diff", &|| query::diff(view, context, &Default::default(), &diff).map(drop)),
    ];
    let time = |(name, query): (_, Query)| {
        let once = |_| {
            let began = Instant::now();
            query().unwrap();
            began.elapsed().as_secs_f64() * 1e3
        };
        format!("{name} {:.0}", median((0..3).map(once).collect()))
    };
    println!("  ms: {}", queries.map(time).join(", "));
}
