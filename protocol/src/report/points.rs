//! Reports on PerfPoints.

use serde::{Deserialize, Serialize};

use super::Selection;
use crate::summary::Figures;

/// What calls are merged under.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Series {
    pub program: String,
    pub module: String,
    pub point: String,
    /// The host that the calls talk to. It is empty if they have none, and in rows that merge all peers.
    pub peer: String,
}

impl From<[&str; 4]> for Series {
    fn from(names: [&str; 4]) -> Self {
        let [program, module, point, peer] = names.map(String::from);
        Self { program, module, point, peer }
    }
}

impl Series {
    /// Stands for all the names that went past a cap.
    pub fn other() -> Self {
        Self { program: "(other)".into(), module: "(other)".into(), point: "(other)".into(), peer: String::new() }
    }

    /// Whether the SDK could have written these names.
    pub fn is_of_usual_length(&self) -> bool {
        [&self.program, &self.module, &self.point, &self.peer]
            .iter()
            .all(|name| name.len() <= crate::batch::NameSet::LONGEST_NAME)
    }

    pub fn without_peer(self) -> Self {
        Self { peer: String::new(), ..self }
    }

    /// `Module.Point`.
    pub fn name(&self) -> String {
        format!("{}.{}", self.module, self.point)
    }
}

/// Which part of a point's calls a row stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Group {
    #[default]
    All,
    Core(u16),
    Node(String),
    /// The pid is unknown for calls of processes that came and went too fast to tell apart.
    Process {
        node: String,
        pid: Option<u32>,
    },
    /// `None` for the nodes without the label.
    Label(Option<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PointRow {
    pub series: Series,
    pub group: Group,
    pub level: u8,
    pub figures: Figures,
    /// Only in rows that merge nodes.
    pub spread: Option<Spread>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spread {
    /// How many nodes made calls.
    pub nodes: u32,
    /// The node with the highest mean, and that mean in nanoseconds.
    pub slowest: Option<(String, u64)>,
}

/// One call in PerfLog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogLine {
    pub series: Series,
    pub wall_ns: u64,
    pub pid: u32,
    pub tid: u32,
    pub cpu: u16,
    pub level: u8,
    pub duration_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum View {
    #[default]
    Summary,
    PerCore,
    PerfLog,
}

/// `ubdiag show`, on whichever host runs it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShowRequest {
    pub view: View,
    pub selection: Selection,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShowReport {
    pub points: Vec<PointRow>,
    pub log: Vec<LogLine>,
    /// What the report leaves out, and why.
    pub notes: Vec<String>,
}

/// A process that uses the SDK.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessRow {
    pub pid: u32,
    pub program: String,
    pub running: bool,
    pub points: u32,
    pub shared_bytes: u64,
    pub lost_calls: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessReport {
    pub processes: Vec<ProcessRow>,
    pub notes: Vec<String>,
}
