//! `outliers`, `why`, `diff` and the heat maps.

use serde::{Deserialize, Serialize};

use super::{Coverage, Globs, GrowthRow, Scope, Selection, Series, Window};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiagnosisQuery {
    pub scope: Scope,
    pub programs: Globs,
    /// `Module.Point`
    pub point: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    Node(String),
    /// A peer, as its callers see it. It need not be a node.
    Target(String),
    Link {
        from: String,
        to: String,
    },
    /// The nodes with these labels.
    Labelled(String),
    /// All the nodes that have the point.
    Everywhere,
}

impl Place {
    /// The node to look at first.
    pub fn node(&self) -> Option<&str> {
        match self {
            Self::Node(node) | Self::Target(node) | Self::Link { to: node, .. } => Some(node),
            Self::Labelled(_) | Self::Everywhere => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outlier {
    pub place: Place,
    pub series: Series,
    pub is_busy: bool,
    pub when: Window,
    pub is_over: bool,
    /// Its own, and the usual.
    pub mean_ns: [f32; 2],
    pub calls_per_second: [f32; 2],
    /// With none, the usual is its own past.
    pub peers: u32,
    /// Where the outlier is that accounts for this one.
    pub victim_of: Option<(Place, Series)>,
}

impl Outlier {
    pub fn factor(&self) -> f32 {
        let [own, usual] = if self.is_busy { self.calls_per_second } else { self.mean_ns };
        own / usual
    }

    /// What the slowness costs, in nanoseconds a second.
    pub fn excess(&self) -> f32 {
        (self.mean_ns[0] - self.mean_ns[1]).max(0.0) * self.calls_per_second[0]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutliersReport {
    pub window: Window,
    pub coverage: Coverage,
    /// Culprits first.
    pub outliers: Vec<Outlier>,
    /// The points that could be compared across nodes, and those that could not.
    pub compared: u32,
    pub too_little: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    /// As its outlier says.
    Latency,
    /// It has hung or exited, or nobody calls it.
    Stopped,
    Throttled,
    WaitsForCpu,
    /// The slow nodes have this build of the program, and the others have not.
    Build(u64),
    Leak(Box<GrowthRow>),
    /// The share of calls that fail there, and the usual: on the other nodes, or before.
    Errors {
        series: Series,
        shares: [f32; 2],
    },
}

/// A program on a node. Shares are of one core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub running: Option<f32>,
    pub runnable: Option<f32>,
    pub throttled: Option<f32>,
    pub faults_per_second: Option<f32>,
    pub ipc: Option<f32>,
    /// Between its node and the coordinator.
    pub round_trip_ns: Option<f32>,
}

/// Sums over TCP connections, since they began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TcpPath {
    pub connections: u64,
    /// Of each connection's smoothed round trip.
    pub round_trips_ns: u64,
    /// With data.
    pub segments: u64,
    pub resent: u64,
}

impl TcpPath {
    pub fn merge(&mut self, other: &Self) {
        self.connections = self.connections.saturating_add(other.connections);
        self.round_trips_ns = self.round_trips_ns.saturating_add(other.round_trips_ns);
        self.segments = self.segments.saturating_add(other.segments);
        self.resent = self.resent.saturating_add(other.resent);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub fault: Fault,
    pub nodes: Vec<String>,
    pub program: String,
    pub since: u64,
    /// What it accounts for, the innermost first.
    pub outliers: Vec<Outlier>,
    /// The node's, and the median of its peers.
    pub loads: [Load; 2],
    /// The program's points on that node that are no outliers.
    pub usual_points: u32,
    /// With the point that was asked about, and the share of that point's tail.
    pub correlation: Option<f32>,
    pub tail_share: Option<f32>,
    /// Of a link or a target: its own connections, and for a link those of its two nodes to others.
    pub tcp: [TcpPath; 2],
}

impl Finding {
    /// Whether it is a slow link or target, which nothing on a node accounts for.
    pub fn is_seen_by_callers(&self) -> bool {
        let is_so = |first: &Outlier| !first.is_busy && matches!(first.place, Place::Target(_) | Place::Link { .. });
        self.fault == Fault::Latency && self.outliers.first().is_some_and(is_so)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WhyReport {
    /// Without its outliers, which are in the findings.
    pub basis: OutliersReport,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeatMapQuery {
    pub scope: Scope,
    pub programs: Globs,
    /// `Module.Point`
    pub point: Option<String>,
    /// A row for each peer of the first point that matches, and not for each point.
    pub is_of_links: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeatRow {
    pub series: Series,
    /// The median of the nodes' means, and for links the median of that over all peers.
    pub usual_ns: f32,
    /// Each node's calls, and their nanoseconds.
    pub cells: Vec<[f32; 2]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeatMap {
    pub window: Window,
    pub coverage: Coverage,
    pub nodes: Vec<String>,
    pub rows: Vec<HeatRow>,
    pub rows_left_out: u32,
    pub points_with_peers: Vec<Series>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Side {
    pub scope: Scope,
    /// The first hexadecimal digits of a build id.
    pub build: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiffQuery {
    pub sides: [Side; 2],
    pub selection: Selection,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub values: [f64; 2],
    /// Of a time, the relative change; of the error rate, the difference. `None` if there is too little to compare.
    pub interval: Option<[f64; 2]>,
}

impl Change {
    pub fn is_certain(self) -> bool {
        self.interval.is_some_and(|[low, high]| low > 0.0 || high < 0.0)
    }

    pub fn relative(self) -> f64 {
        self.values[1] / self.values[0] - 1.0
    }

    pub fn rise(self) -> f64 {
        self.values[1] - self.values[0]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiffRow {
    pub series: Series,
    pub calls: [u64; 2],
    /// In the order of [`DiffRow::FIGURES`]. `None` if a side has no calls.
    pub changes: Option<[Change; 4]>,
}

impl DiffRow {
    pub const FIGURES: [&str; 4] = ["avg", "p50", "p99", "error_rate"];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiffReport {
    pub sides: [(Window, Coverage); 2],
    pub rows: Vec<DiffRow>,
}

impl DiffReport {
    /// The point whose P99 has risen most, and the innermost one whose own rise makes up at least half of that.
    pub fn tail_stage(&self) -> Option<[&DiffRow; 2]> {
        let risen = || {
            self.rows
                .iter()
                .filter_map(|row| Some((row, row.changes?[2])))
                .filter(|(_, p99)| p99.is_certain() && p99.rise() > 0.0)
        };
        let (outer, most) = risen().max_by(|a, b| a.1.rise().total_cmp(&b.1.rise()))?;
        let inner = risen()
            .filter(|(_, p99)| 2.0 * p99.rise() >= most.rise())
            .max_by(|a, b| a.1.relative().total_cmp(&b.1.relative()))?;
        Some([outer, inner.0])
    }
}
