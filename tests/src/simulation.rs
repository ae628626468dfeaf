//! A coordinator's stored history, made directly from summaries, for more nodes and more time than a test can run.

use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use ubdiag_coordinator::history::{Accepted, Attendance, History, NodeInfo, Timeliness, View};
use ubdiag_coordinator::query::{Context, Member};
use ubdiag_protocol::batch::Row;
use ubdiag_protocol::report::{Labels, Series};

pub struct Simulation {
    history: History,
    pub context: Context,
    second: u64,
    _directory: TempDir,
}

pub fn series(point: &str, peer: &str) -> Arc<Series> {
    Arc::new(Series { program: "store".into(), module: "Store".into(), point: point.into(), peer: peer.into() })
}

pub fn log_normal_ns(median_ns: f64, sigma: f64, random: &mut fastrand::Rng) -> u64 {
    let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
    (median_ns * (sigma * normal).exp()) as u64
}

impl Simulation {
    /// The nodes are named `n0`, `n1` and so on.
    pub fn new(nodes: usize, labels: impl Fn(usize) -> Labels) -> Self {
        let member = |number| Member {
            node: Arc::new(NodeInfo { name: format!("n{number}"), labels: labels(number) }),
            aliases: Arc::default(),
            enrolled_at: 0,
            round_trip: Some(Duration::from_micros(100)),
        };
        let directory = tempfile::tempdir().unwrap();
        Self {
            history: History::open(directory.path(), u64::MAX).unwrap(),
            context: Context { members: (0..nodes).map(member).collect(), ..Context::default() },
            second: 20_000 * 86_400,
            _directory: directory,
        }
    }

    /// Lets `seconds` pass. Each node then reports the rows that `rows` gives for its number, all in one batch.
    pub fn advance(&mut self, seconds: u32, mut rows: impl FnMut(usize, &mut dyn FnMut(&Arc<Series>, &Row))) {
        self.second += u64::from(seconds);
        let attendance = Attendance { until: self.second, seconds, ..Attendance::default() };
        for (number, member) in self.context.members.iter().enumerate() {
            let mut batch = Accepted::new(member.node.clone(), 1, self.second, attendance);
            rows(number, &mut |series, row| batch.push(series.clone(), 1, row).unwrap());
            self.history.accept(batch, Timeliness::Live).unwrap();
        }
        self.history.seal(self.second);
        self.history.roll_up(&[]);
    }

    pub fn view(&self) -> View {
        self.history.view()
    }
}
