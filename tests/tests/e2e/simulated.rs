//! Diagnosis of large clusters, from stored summaries to the report.

use ubdiag_coordinator::query;
use ubdiag_protocol::batch::Row;
use ubdiag_protocol::report::{DiagnosisQuery, Place, Scope};
use ubdiag_protocol::summary::Stats;
use ubdiag_tests::simulation::{Simulation, log_normal_ns, series};

/// Node 5 has three times the traffic, node 9 a slow stage, and the last ten slower hardware.
fn verdicts(are_labelled: bool) -> Vec<(Place, String, bool)> {
    let (is_old, points) = (|node| node >= 190, ["Read", "Write"].map(|point| series(point, "")));
    let labels = |node| (are_labelled && is_old(node)).then(|| ("hardware".into(), "old".into())).into_iter().collect();
    let (mut cluster, mut random) = (Simulation::new(200, labels), fastrand::Rng::with_seed(1));
    for _ in 0..30 {
        cluster.advance(1, |node, report| {
            for point in &points {
                let median_ns = if is_old(node) || node == 9 && point.point == "Read" { 3e5 } else { 1e5 };
                let calls = if node == 5 { 150 } else { 50 };
                report(point, &Row::new(0, &Stats::of((0..calls).map(|_| log_normal_ns(median_ns, 0.5, &mut random)))));
            }
        });
    }
    let question = DiagnosisQuery { scope: Scope::last(300), programs: Default::default(), point: None };
    let outliers = query::outliers(&cluster.view(), &cluster.context, &question).unwrap().outliers;
    outliers.into_iter().map(|outlier| (outlier.place, outlier.series.point, outlier.is_busy)).collect()
}

#[test]
fn of_200_nodes_the_busy_and_the_slow_one_stand_out_and_a_slower_labelled_class_does_not() {
    let (mut found, node) = (verdicts(true), |name: &str| Place::Node(name.into()));
    found.sort_by_key(|(_, point, is_busy)| (*is_busy, point.clone()));
    assert_eq!(
        found,
        [(node("n9"), "Read".into(), false), (node("n5"), "Read".into(), true), (node("n5"), "Write".into(), true)]
    );
    assert_eq!(verdicts(false).len(), 3 + 2 * 10);
}
