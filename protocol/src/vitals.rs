//! What an agent says all the time about the processes that it watches, and the rules that add to those.
//!
//! Each figure is a level or a running total, so a message that is missed loses only detail, and none is spooled.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::report::{Counters, Globs};

pub const INTERVAL_SECONDS: u64 = 2;
/// On one node.
pub const MOST_PROCESSES: usize = 64;
/// Of each process: as many MemPoint keys as heap sites.
pub const MOST_HOLDERS: usize = 16;
pub const MOST_RULES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vitals {
    pub processes: Vec<ProcessVitals>,
    /// Processes beyond [`MOST_PROCESSES`].
    pub unwatched: u32,
    pub rules: Vec<RuleStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessVitals {
    pub pid: u32,
    /// Tells apart the programs that have had this pid.
    pub life: u32,
    pub program: String,
    /// The first 8 bytes of its executable's build id.
    pub build: Option<u64>,
    pub levels: Levels,
    pub ceiling: Option<Ceiling>,
    /// They begin anew when the agent does.
    pub counters: Option<Counters>,
    /// The largest and the fastest growing.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Levels {
    pub resident_bytes: u64,
    /// Resident or swapped out, and in no file. Reading files makes the first grow, and is no leak.
    pub private_bytes: u64,
}

/// The limit on memory that the process will meet first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ceiling {
    pub limit_bytes: u64,
    pub free_bytes: u64,
    /// Or else the host's.
    pub is_of_cgroup: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub id: u32,
    pub bytes: u64,
    /// Left out if the last message on this connection had the holder.
    pub name: Option<Arc<HolderName>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HolderName {
    /// `Category.Key`
    Key(String),
    /// A label, and the functions of its largest stack.
    Site { frame: String, stack: Vec<String> },
}

impl HolderName {
    pub const MOST_BYTES: usize = 4096;

    pub fn bytes(&self) -> usize {
        match self {
            Self::Key(name) => name.len(),
            Self::Site { frame, stack } => frame.len() + stack.iter().map(|name| name.len() + 24).sum::<usize>(),
        }
    }
}

impl Vitals {
    pub fn without_names_in(&self, last: &Self) -> Self {
        let mut vitals = self.clone();
        for process in &mut vitals.processes {
            let same = last.processes.iter().filter(|other| (other.pid, other.life) == (process.pid, process.life));
            for known in same.flat_map(|same| &same.holders) {
                process.holders.iter_mut().filter(|holder| holder.id == known.id).for_each(|holder| holder.name = None);
            }
        }
        vitals
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Collector {
    Memstat,
    MemPoint,
    Cachestat,
}

impl Collector {
    pub const ALL: [Self; 3] = [Self::Memstat, Self::MemPoint, Self::Cachestat];

    pub fn name(self) -> &'static str {
        ["memstat", "mempoint", "cachestat"][self as usize]
    }
}

/// Makes every agent watch the matching programs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    /// As it was typed. It is also the rule's name.
    pub programs: String,
    pub collectors: Vec<Collector>,
    pub max_overhead: f64,
}

impl Rule {
    pub fn globs(&self) -> Result<Globs, String> {
        if self.programs.len() > 256 { Err("a rule's globs may have 256 bytes".into()) } else { self.programs.parse() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleStatus {
    pub programs: String,
    pub pids: Vec<u32>,
    pub failures: Vec<(u32, String)>,
}
