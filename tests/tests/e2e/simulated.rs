//! Diagnosis of large clusters, from stored summaries to the report.

use std::sync::Arc;

use ubdiag_coordinator::history::NodeInfo;
use ubdiag_coordinator::query;
use ubdiag_protocol::batch::Row;
use ubdiag_protocol::report::{DiagnosisQuery, GroupBy, Labels, Place, PointQuery, PointsQuery, Scope, Spread};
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

/// One point with this many links is shared among threads.
#[test]
fn among_all_links_of_100_nodes_the_slow_one_stands_out_and_each_node_has_all_its_calls() {
    let peers = Vec::from_iter((0..100).map(|peer| series("Send", &format!("n{peer}"))));
    let [usual, slow] = [100_000, 2_000_000].map(|ns| Row::new(0, &Stats::of([ns; 10])));
    let mut cluster = Simulation::new(100, |_| Default::default());
    for _ in 0..20 {
        cluster.advance(1, |node, report| {
            (0..)
                .zip(&peers)
                .for_each(|(peer, series)| report(series, if (node, peer) == (7, 3) { &slow } else { &usual }))
        });
    }
    let (view, scope) = (cluster.view(), Scope::last(300));
    let question = DiagnosisQuery { scope: scope.clone(), programs: Default::default(), point: None };
    let outliers = query::outliers(&view, &cluster.context, &question).unwrap().outliers;
    assert_eq!(
        Vec::from_iter(outliers.into_iter().map(|outlier| outlier.place)),
        [Place::Link { from: "n7".into(), to: "n3".into() }]
    );
    let points = |by| {
        query::points(&view, &cluster.context, &PointsQuery { scope: scope.clone(), selection: Default::default(), by })
            .unwrap()
            .points
    };
    assert_eq!(Vec::from_iter(points(GroupBy::Node).iter().map(|row| row.figures.ticks)), [20_000; 100]);
    assert_eq!(points(GroupBy::Nothing)[0].spread, Some(Spread { nodes: 100, slowest: Some(("n7".into(), 119_000)) }));
}

#[test]
fn correlate_goes_by_the_labels_of_the_time() {
    let (mut cluster, point) = (Simulation::new(2, |_| Default::default()), series("Read", ""));
    let labels = Labels::from([("track".into(), "canary".into())]);
    for second in 0..30 {
        if second == 10 {
            cluster.context.members[0].node = Arc::new(NodeInfo { name: "n0".into(), labels: labels.clone() });
        }
        cluster.advance(1, |_, report| report(&point, &Row::new(0, &Stats::of([1000 + second % 7; 50]))));
    }
    let question = PointQuery {
        point: "Store.Read".into(),
        programs: Default::default(),
        scope: Scope { labels, ..Scope::last(300) },
    };
    assert_eq!(query::correlate(&cluster.view(), &cluster.context, &question).unwrap().pairs, 0);
}
