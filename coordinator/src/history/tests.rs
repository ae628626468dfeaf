//! History in simulated time, against the raw calls that went into it.

use std::collections::BTreeMap;

use ubdiag_protocol::batch::Row;
use ubdiag_protocol::report::{Group, GroupBy, Moment, PointsQuery, PointsReport, Scope, Selection, Series, Window};
use ubdiag_protocol::summary::Stats;

use super::*;
use crate::query::{self, Context, QueryError};

const DAY: u64 = 86_400;
/// A midnight.
const START: u64 = 20_000 * DAY;

/// Makes up what nodes report, the same each time that it is asked.
struct World {
    nodes: Vec<Arc<NodeInfo>>,
    seconds: Vec<u64>,
    directory: tempfile::TempDir,
}

impl World {
    fn new(nodes: usize, seconds: impl IntoIterator<Item = u64>) -> Self {
        let node = |number: usize| {
            let labels = [("zone", number % 2), ("rack", number / 10), ("serial", number)]
                .map(|(key, value)| (key.into(), value.to_string()));
            Arc::new(NodeInfo { name: format!("n{number}"), labels: labels.into() })
        };
        Self {
            nodes: (0..nodes).map(node).collect(),
            seconds: seconds.into_iter().collect(),
            directory: tempfile::tempdir().unwrap(),
        }
    }

    fn open(&self, cap_bytes: u64) -> History {
        History::open(self.directory.path(), cap_bytes).unwrap()
    }

    fn calls(&self, node: usize, second: u64) -> impl Iterator<Item = (Series, u32, Stats)> {
        let mut random = fastrand::Rng::with_seed(second * 1000 + node as u64);
        ["A", "B"].into_iter().take(1 + node % 2).map(move |point| {
            let mut stats = Stats::of(
                (0..random.usize(1..20)).map(|_| 1000 * (node as u64 + 1) + (random.u64(..) >> random.u32(30..64))),
            );
            (stats.counts.bad, stats.counts.abandoned) = (random.u64(..2), random.u64(..2));
            (
                Series { program: "p".into(), module: "M".into(), point: point.into(), peer: String::new() },
                random.u32(1..3),
                stats,
            )
        })
    }

    fn report(&self, history: &History, node: usize, second: u64) {
        let attendance = Attendance { until: second + 1, seconds: 1, ..Attendance::default() };
        let mut batch = Accepted::new(self.nodes[node].clone(), 1, second, attendance);
        self.calls(node, second)
            .for_each(|(series, pid, stats)| batch.push(Arc::new(series), pid, &Row::new(0, &stats)).unwrap());
        history.accept(batch, Timeliness::Live).unwrap();
    }

    /// Lives through all its seconds, sealing and rolling up as a coordinator does.
    fn live(&self, history: &History, marks: &[u64]) {
        for &second in &self.seconds {
            (0..self.nodes.len()).for_each(|node| self.report(history, node, second));
            history.seal(second + 1);
            history.roll_up(marks);
        }
    }

    fn replay_all(&self, history: &History, until: u64) {
        let mut batches: Vec<_> =
            self.seconds.iter().flat_map(|&second| (0..self.nodes.len()).map(move |node| (node, second))).collect();
        fastrand::Rng::with_seed(until).shuffle(&mut batches);
        for part in batches.chunks(batches.len().div_ceil(4)) {
            part.iter().for_each(|&(node, second)| self.report(history, node, second));
            history.seal(until);
            history.roll_up(&[]);
        }
    }

    /// Checks a report against the raw calls of the window that it says it covers, and returns that window.
    #[track_caller]
    fn check(&self, history: &History, query: &PointsQuery) -> Window {
        let answer = |view: &View| {
            query::points(view, &Context::default(), query)
                .map_err(|error| if let QueryError::Read(error) = error { error } else { panic!("{error}") })
        };
        let PointsReport { window, points, .. } = history.read(answer).unwrap();
        let mut expected = BTreeMap::<_, (Stats, BTreeMap<&String, Stats>)>::new();
        for (number, node) in
            self.nodes.iter().enumerate().filter(|(_, node)| query.scope.admits(&node.name, &node.labels))
        {
            for (series, pid, stats) in self
                .seconds
                .iter()
                .filter(|second| (window.from..window.to).contains(second))
                .flat_map(|&second| self.calls(number, second))
            {
                let group = match &query.by {
                    GroupBy::Nothing | GroupBy::Peer => Group::All,
                    GroupBy::Node | GroupBy::Link => Group::Node(node.name.clone()),
                    GroupBy::Process => Group::Process { node: node.name.clone(), pid: Some(pid) },
                    GroupBy::Label(key) => Group::Label(node.labels.get(key).cloned()),
                };
                let (whole, by_node) = expected.entry((series, group)).or_default();
                whole.merge(&stats);
                by_node.entry(&node.name).or_default().merge(&stats);
            }
        }
        assert_eq!(points.len(), expected.len());
        for row in points {
            let (whole, by_node) = &expected[&(row.series, row.group)];
            assert_eq!(row.figures, whole.figures(None, None));
            if let Some(spread) = row.spread {
                let (slowest, avg_ns) = spread.slowest.unwrap();
                assert_eq!(
                    (spread.nodes as usize, Some(avg_ns)),
                    (by_node.len(), by_node.values().flat_map(|stats| stats.counts.avg_ns()).max())
                );
                assert_eq!(by_node[&slowest].counts.avg_ns(), Some(avg_ns));
            }
        }
        window
    }
}

fn between(from: u64, to: u64) -> PointsQuery {
    PointsQuery {
        scope: Scope { from: Moment::At(from), to: Moment::At(to), ..Scope::last(0) },
        selection: Selection::default(),
        by: GroupBy::Nothing,
    }
}

#[test]
fn every_grouping_and_filter_agrees_with_the_raw_calls() {
    let world = World::new(170, START + 40..START + 75);
    let history = world.open(u64::MAX);
    world.live(&history, &[]);
    let label = |key: &str| GroupBy::Label(key.into());
    for by in [GroupBy::Nothing, GroupBy::Node, GroupBy::Process, label("zone"), label("rack"), label("absent")] {
        for (nodes, labels) in [
            ("*", &[][..]),
            ("*", &[("zone", "1")]),
            ("*", &[("rack", "3"), ("zone", "0")]),
            ("n1?,n7", &[]),
            ("*", &[("serial", "9")]),
        ] {
            let mut query = PointsQuery { by: by.clone(), ..between(START + 43, START + 74) };
            (query.scope.nodes, query.scope.labels) =
                (nodes.parse().unwrap(), labels.iter().map(|&(key, value)| (key.into(), value.into())).collect());
            assert_eq!(world.check(&history, &query), Window { from: START + 43, to: START + 74 });
        }
    }
}

#[test]
fn totals_between_marks_stay_exact_through_every_tier_and_other_windows_say_how_they_grew() {
    let marks = [START + 3607, START + 3611];
    let world =
        World::new(2, (START + 3590..START + 3630).chain((1..40).map(|step| START + 3630 + step * step * step * 10)));
    let history = world.open(u64::MAX);
    world.live(&history, &marks);
    for history in [history, world.open(u64::MAX)] {
        history.seal(START + 8 * DAY);
        assert!(
            history.view().catalog.blocks().all(|block| block.index.window.from > START + DAY || block.index.tier == 5)
        );
        assert_eq!(world.check(&history, &between(marks[0], marks[1])), Window { from: marks[0], to: marks[1] });
        assert_eq!(
            world.check(&history, &between(marks[0] + 1, marks[1] - 1)),
            Window { from: marks[0], to: marks[1] }
        );
        assert_eq!(world.check(&history, &between(0, u64::MAX)), Window { from: START + 3590, to: START + 8 * DAY });
    }
    let history = world.open(u64::MAX);
    let bytes = history.view().catalog.bytes();
    history.seal(START + 4000 * DAY);
    assert!(history.view().catalog.bytes() >= bytes, "a start with a clock that is years ahead drops nothing");
    let history = world.open(u64::MAX);
    history.seal(START);
    history.seal(START + 30 * DAY);
    assert_eq!(world.check(&history, &between(0, u64::MAX)).from, START + 3590);
    history.seal(START + 38 * DAY);
    assert_eq!((history.view().catalog.bytes(), std::fs::read_dir(world.directory.path()).unwrap().count()), (0, 0));
}

#[test]
fn seconds_are_kept_for_fifteen_minutes() {
    let world = World::new(1, START..START + 30);
    let history = world.open(u64::MAX);
    world.live(&history, &[]);
    history.seal(START + 15 * 60);
    history.roll_up(&[]);
    assert_eq!(world.check(&history, &between(START + 1, START + 2)).seconds(), 1);
    history.seal(START + 17 * 60);
    assert_eq!(world.check(&history, &between(START + 1, START + 2)).seconds(), 10);
}

#[test]
fn batches_count_once_in_any_order_however_late_and_across_restarts() {
    let world = World::new(3, (0..200).map(|step| START + step * step));
    for round in 0..3 {
        let history = world.open(u64::MAX);
        world.replay_all(&history, START + DAY / 2 + round * DAY);
        assert_eq!(world.check(&history, &between(0, u64::MAX)).from, START);
    }
}

#[test]
fn the_cap_drops_fine_data_first_and_then_the_oldest() {
    let world = World::new(3, (START..START + 7200).step_by(17));
    let history = world.open(200 << 10);
    world.live(&history, &[]);
    let on_disk = || {
        std::fs::read_dir(world.directory.path())
            .unwrap()
            .map(|entry| entry.unwrap().metadata().unwrap().len())
            .sum::<u64>()
    };
    assert!(on_disk() <= 200 << 10);
    assert_eq!(
        world.check(&history, &between(0, u64::MAX)).from,
        START,
        "no call is lost while finer copies are left to drop"
    );
    assert!(world.check(&history, &between(START + 17, START + 18)).seconds() > 60);

    let history = world.open(40 << 10);
    history.seal(START + 7200);
    world.replay_all(&history, START + 7200);
    assert!(on_disk() <= 40 << 10 && world.check(&history, &between(0, u64::MAX)).from > START);
}

#[test]
fn damage_to_any_file_is_never_a_wrong_answer_and_a_replay_mends_it() {
    let world = World::new(2, (START + 50..START + 140).step_by(9));
    world.live(&world.open(u64::MAX), &[]);
    let paths = || std::fs::read_dir(world.directory.path()).unwrap().map(|entry| entry.unwrap().path());
    let whole: BTreeMap<_, _> = paths().map(|path| (path.clone(), std::fs::read(path).unwrap())).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for victim in whole.keys().flat_map(|victim| [victim; 6]) {
        paths().for_each(|path| std::fs::remove_file(path).unwrap());
        for (path, mut bytes) in whole.clone() {
            let at = random.usize(..bytes.len());
            bytes[at] ^= u8::from(path == *victim);
            std::fs::write(path, bytes).unwrap();
        }
        let history = world.open(u64::MAX);
        history.seal(START + 140);
        let by_node = PointsQuery { by: GroupBy::Node, ..between(0, u64::MAX) };
        // The first pass finds the damage, if it lies in what is read.
        for query in [&by_node, &between(0, u64::MAX)] {
            history
                .read(|view| {
                    query::points(view, &Context::default(), query)
                        .map(drop)
                        .map_err(|error| if let QueryError::Read(error) = error { error } else { panic!() })
                })
                .unwrap();
        }
        world.replay_all(&history, START + 140);
        world.replay_all(&history, START + 141);
        assert_eq!(
            (world.check(&history, &by_node).from, world.check(&history, &between(0, u64::MAX)).from),
            (START + 50, START + 50)
        );
    }
}

#[test]
fn a_history_has_each_call_in_one_step_and_grows_steps_where_data_is_coarse() {
    let world = World::new(2, (START..START + 3000).step_by(7));
    let history = world.open(u64::MAX);
    world.live(&history, &[]);
    let asked = ubdiag_protocol::report::HistoryQuery {
        points: between(0, u64::MAX),
        step_seconds: Some(20),
        wants_histograms: false,
    };
    let report = query::history(&history.view(), &Context::default(), &asked).unwrap();
    assert!(
        report.steps.is_sorted_by(|a, b| a.to == b.from)
            && report.steps[0].seconds() > 20
            && report.steps[report.steps.len() - 2].seconds() == 20
    );
    for row in &report.whole.points {
        let steps = &report.series[&(row.series.clone(), Group::All)];
        assert_eq!(steps.iter().flatten().map(|figures| figures.total_ns).sum::<u128>(), row.figures.total_ns);
    }
}
